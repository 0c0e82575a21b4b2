//! openraft's three traits: the log, the state machine and the network.

pub(crate) mod machine;
pub(crate) mod network;
pub(crate) mod storage;
