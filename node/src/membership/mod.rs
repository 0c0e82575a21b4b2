//! Which nodes there are, and where replicas belong.
