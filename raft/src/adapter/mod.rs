//! openraft's traits: the log, the state machine, the network and the runtime.

pub(crate) mod machine;
pub(crate) mod network;
pub(crate) mod runtime;
pub(crate) mod storage;
