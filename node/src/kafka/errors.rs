//! Outcomes as Kafka's error codes. KafkaJS knows none above 88, so none is used here.

use asof_kafka::ErrorCode;
use asof_proto::v1::{Objection, Reason, Refusal, ResourceType};

use crate::call::CallError;

/// An error code, and what it means in this case.
#[derive(Clone, Debug, Default)]
pub(super) struct Failure {
    pub code: ErrorCode,
    pub message: Option<String>,
}

impl Failure {
    pub(super) fn new(code: ErrorCode, message: impl ToString) -> Self {
        Self { code, message: Some(message.to_string()) }
    }

    /// Of a request to a partition.
    pub(super) fn of_partition(error: impl Into<CallError>) -> Self {
        Self::translate(error.into(), ErrorCode::NOT_LEADER_OR_FOLLOWER, ErrorCode::INVALID_RECORD)
    }

    /// Of a change to a topic. `invalid` is the code for a value that is refused.
    pub(super) fn of_topic(error: impl Into<CallError>, invalid: ErrorCode) -> Self {
        Self::translate(error.into(), ErrorCode::NOT_CONTROLLER, invalid)
    }

    /// Of a change to a group's offsets, or its deletion.
    pub(super) fn of_group(error: CallError) -> Self {
        Self::translate(error, ErrorCode::NOT_COORDINATOR, ErrorCode::INVALID_REQUEST)
    }

    pub(super) fn named_twice() -> Self {
        Self::new(ErrorCode::INVALID_REQUEST, "the request names this more than once")
    }

    fn translate(error: CallError, unavailable: ErrorCode, invalid: ErrorCode) -> Self {
        match error {
            CallError::Unknown(message) => Self::new(ErrorCode::REQUEST_TIMED_OUT, message),
            CallError::Refused(refusal) => Self::new(code(&refusal, unavailable, invalid), refusal),
        }
    }
}

fn code(refusal: &Refusal, unavailable: ErrorCode, invalid: ErrorCode) -> ErrorCode {
    match refusal.reason() {
        Reason::Frozen | Reason::Busy => unavailable,
        Reason::Invalid | Reason::UnknownSchema | Reason::IncompatibleSchema => invalid,
        Reason::UnknownTopic | Reason::UnknownPartition => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
        Reason::WorkerFenced | Reason::NotAtPointer | Reason::GroupActive => invalid,
        Reason::TopicExists => ErrorCode::TOPIC_ALREADY_EXISTS,
        Reason::CorruptBatch | Reason::SchemaViolation => ErrorCode::INVALID_RECORD,
        Reason::TooLarge => ErrorCode::MESSAGE_TOO_LARGE,
        Reason::OutOfRange => ErrorCode::OFFSET_OUT_OF_RANGE,
        // No client retries these two, or takes them for trouble with its own sequence or epoch.
        Reason::UnexpectedOffset => ErrorCode::OFFSET_OUT_OF_RANGE,
        Reason::WriterFenced => ErrorCode::POLICY_VIOLATION,
        Reason::OutOfSequence => ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
        Reason::ProducerSealed => ErrorCode::INVALID_PRODUCER_EPOCH,
        Reason::ProducerForgotten => ErrorCode::UNKNOWN_PRODUCER_ID,
        Reason::DiskFull | Reason::Damaged => ErrorCode::KAFKA_STORAGE_ERROR,
        Reason::Immutable | Reason::Undelivered => ErrorCode::POLICY_VIOLATION,
        Reason::HeldByCut => ErrorCode::POLICY_VIOLATION,
        Reason::UnknownCut | Reason::CutExists => invalid,
        Reason::TransactionState => ErrorCode::INVALID_TXN_STATE,
        Reason::UnknownTransactionalId => ErrorCode::INVALID_PRODUCER_ID_MAPPING,
        Reason::TransactionTimeout => ErrorCode::INVALID_TRANSACTION_TIMEOUT,
        Reason::TransactionEnding | Reason::TransactionUnchecked => unavailable,
        Reason::TooManyTransactions => ErrorCode::POLICY_VIOLATION,
        Reason::InvalidTimestamp => ErrorCode::INVALID_TIMESTAMP,
        // The connection is closed at its next request, and logging in again says why.
        Reason::Unauthenticated => unavailable,
        Reason::Denied => match refusal.denied() {
            ResourceType::Topic => ErrorCode::TOPIC_AUTHORIZATION_FAILED,
            ResourceType::Group => ErrorCode::GROUP_AUTHORIZATION_FAILED,
            ResourceType::TransactionalId => ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
            _ => ErrorCode::CLUSTER_AUTHORIZATION_FAILED,
        },
        Reason::Unspecified => ErrorCode::UNKNOWN_SERVER_ERROR,
    }
}

/// For a group request that the client should simply send again, whatever became of it.
pub(super) fn coordinator_lost(error: CallError) -> ErrorCode {
    match Failure::of_group(error).code {
        ErrorCode::REQUEST_TIMED_OUT => ErrorCode::NOT_COORDINATOR,
        code => code,
    }
}

/// A coordinator's grounds are numbered as Kafka's codes.
pub(super) fn objected(objection: Option<&Objection>) -> ErrorCode {
    objection.map_or(ErrorCode::NONE, |objection| {
        let code = i16::try_from(objection.ground).ok().filter(|&code| code > 0);
        code.map_or(ErrorCode::UNKNOWN_SERVER_ERROR, ErrorCode)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unknown_outcome_times_out_and_kafkajs_knows_every_code() {
        let all = |error: CallError| {
            let topic = Failure::of_topic(error.clone(), ErrorCode::INVALID_CONFIG);
            [Failure::of_partition(error.clone()), topic, Failure::of_group(error)].map(|f| f.code)
        };
        assert_eq!(all(CallError::lost_quorum()), [ErrorCode::REQUEST_TIMED_OUT; 3]);
        for reason in (1..100).filter_map(|number| Reason::try_from(number).ok()) {
            for code in all(Refusal::new(reason, "").into()) {
                assert!((1..=88).contains(&code.0), "{reason:?}: {code}");
                assert_ne!(code, ErrorCode::REQUEST_TIMED_OUT, "{reason:?}");
            }
        }
    }
}
