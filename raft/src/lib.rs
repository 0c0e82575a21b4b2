//! Many Raft groups on one Asof node.
