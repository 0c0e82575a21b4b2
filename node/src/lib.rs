//! An Asof node: state machines, the service layer and its front doors.
