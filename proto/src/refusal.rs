//! Refusals as errors, and their trip through a gRPC status.

use std::fmt;

use prost::Message;
use tonic::{Code, Status, metadata::MetadataValue};

use crate::v1::{Reason, Refusal};

const TRAILER: &str = "asof-refusal-bin";

impl Refusal {
    /// A refusal with a message for people.
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), ..Self::default() }
    }

    /// The refusal behind a failed call. Without one, the call may have taken effect.
    pub fn from_status(status: &Status) -> Option<Self> {
        Self::decode(status.metadata().get_bin(TRAILER)?.to_bytes().ok()?).ok()
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.reason() {
            Reason::Unspecified => Code::Unknown,
            Reason::Frozen
            | Reason::Busy
            | Reason::TransactionEnding
            | Reason::TransactionUnchecked => Code::Unavailable,
            Reason::UnknownTopic
            | Reason::UnknownPartition
            | Reason::UnknownSchema
            | Reason::UnknownCut => Code::NotFound,
            Reason::TopicExists | Reason::CutExists => Code::AlreadyExists,
            Reason::Invalid
            | Reason::InvalidTimestamp
            | Reason::CorruptBatch
            | Reason::SchemaViolation
            | Reason::TooLarge
            | Reason::TransactionTimeout => Code::InvalidArgument,
            Reason::OutOfRange => Code::OutOfRange,
            Reason::OutOfSequence
            | Reason::ProducerSealed
            | Reason::ProducerForgotten
            | Reason::UnexpectedOffset
            | Reason::WriterFenced
            | Reason::Undelivered
            | Reason::IncompatibleSchema
            | Reason::WorkerFenced
            | Reason::NotAtPointer
            | Reason::GroupActive
            | Reason::Immutable
            | Reason::HeldByCut
            | Reason::TransactionState
            | Reason::UnknownTransactionalId => Code::FailedPrecondition,
            Reason::DiskFull | Reason::TooManyTransactions => Code::ResourceExhausted,
            Reason::Damaged => Code::DataLoss,
            Reason::Unauthenticated => Code::Unauthenticated,
            Reason::Denied => Code::PermissionDenied,
        };
        let mut status = Self::new(code, &refusal.message);
        let encoded = MetadataValue::from_bytes(&refusal.encode_to_vec());
        status.metadata_mut().insert_bin(TRAILER, encoded);
        status
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_survives_a_status() {
        let refusal = Refusal { end: Some(7), ..Refusal::new(Reason::Frozen, "no quorum") };
        let status = Status::from(refusal.clone());
        assert_eq!((status.code(), status.message()), (Code::Unavailable, "no quorum"));
        assert_eq!(Refusal::from_status(&status), Some(refusal));
    }

    #[test]
    fn a_transport_error_is_not_a_refusal() {
        assert_eq!(Refusal::from_status(&Status::unavailable("connection reset")), None);
    }
}
