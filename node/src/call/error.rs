//! Why a call gave no answer, and the refusals that every layer gives.

use std::io;

use asof_proto::v1::{Reason, Refusal};
use asof_raft::NoQuorum;

/// Why a call gave no answer, in terms of what it did.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// It had no effect, and never will.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// It may have taken effect, or may yet.
    #[error("{0}")]
    Unknown(String),
}

impl CallError {
    pub(crate) fn lost_quorum() -> Self {
        Self::Unknown("the leader lost its quorum while the write was under way".to_owned())
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::Invalid, message)
}

pub(crate) fn busy(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::Busy, message)
}

pub(crate) fn no_quorum(cause: NoQuorum) -> Refusal {
    match cause {
        NoQuorum::Unconfirmed => {
            Refusal::new(Reason::Frozen, "a majority of the replicas did not confirm the leader")
        }
        NoQuorum::DiskFull => Refusal::new(
            Reason::DiskFull,
            "the disk of the leader, or of a majority of the replicas, is nearly full; \
             writes resume when space is freed",
        ),
    }
}

pub(crate) fn view_failed(error: io::Error) -> Refusal {
    busy(format!("this node cannot read its metadata: {error}"))
}

/// For a reply of the wrong kind to a request that may have had an effect.
pub(crate) fn unexpected() -> CallError {
    CallError::Unknown("another node's answer could not be understood".to_owned())
}

/// The same, for a question.
pub(crate) fn misunderstood() -> Refusal {
    effectless(unexpected())
}

/// For a step that leaves what the caller asked for undone, whatever became of it.
pub(crate) fn effectless(error: CallError) -> Refusal {
    match error {
        CallError::Refused(refusal) => refusal,
        CallError::Unknown(message) => busy(message),
    }
}

/// A user's text, safe and short enough to put in a message.
pub(crate) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(64).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
