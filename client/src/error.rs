//! Invariant: an error says what happened to the data. `Refused` and
//! `Unreachable` mean that nothing changed; only `Unknown` leaves that open.

use std::fmt::{self, Write};

use asof_proto::{Offset, v1};

/// Why a call failed. Writes end in an [`Outcome`](crate::Outcome) instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cluster said no. The call had no effect.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No node answered in time. The call had no effect.
    #[error("no node answered: {}", Plain(.0))]
    Unreachable(String),
    /// Contact was lost during a change, which may take effect or not. It is safe to repeat,
    /// though a repeat may be refused because the first did take effect.
    #[error("the outcome is unknown: {}", Plain(.0))]
    Unknown(String),
    /// An address, option, token or value that makes no sense. Nothing was sent.
    #[error("{}", Plain(.0))]
    InvalidInput(String),
}

impl Error {
    /// Why the call was refused, if it was.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Refused(refusal) => Some(refusal.reason),
            _ => None,
        }
    }

    /// Whether the cluster failed to answer, and may yet.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(_)) || self.reason().is_some_and(Reason::is_passing)
    }
}

/// A request that had no effect and never will, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", Plain(.message))]
#[non_exhaustive]
pub struct Refusal {
    /// The cause, for programs.
    pub reason: Reason,
    /// The cause, for people.
    pub message: String,
    /// For [`Reason::OutOfRange`]: where the log starts.
    pub start: Option<Offset>,
    /// For [`Reason::OutOfRange`], [`Reason::UnexpectedOffset`] and [`Reason::WriterFenced`]:
    /// where the log ends. For [`Reason::Frozen`]: the last end known to be committed, which the
    /// true end may exceed.
    pub end: Option<Offset>,
}

impl Refusal {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), start: None, end: None }
    }

    pub(crate) fn from_wire(refusal: v1::Refusal) -> Self {
        let reason = match refusal.reason() {
            v1::Reason::Frozen => Reason::Frozen,
            v1::Reason::Busy => Reason::Busy,
            v1::Reason::UnknownTopic => Reason::UnknownTopic,
            v1::Reason::UnknownPartition => Reason::UnknownPartition,
            v1::Reason::TopicExists => Reason::TopicExists,
            v1::Reason::Invalid | v1::Reason::InvalidTimestamp => Reason::Invalid,
            v1::Reason::CorruptBatch => Reason::CorruptBatch,
            v1::Reason::TooLarge => Reason::TooLarge,
            v1::Reason::OutOfRange => Reason::OutOfRange,
            v1::Reason::DiskFull => Reason::DiskFull,
            v1::Reason::Damaged => Reason::Damaged,
            v1::Reason::SchemaViolation => Reason::SchemaViolation,
            v1::Reason::UnknownSchema => Reason::UnknownSchema,
            v1::Reason::IncompatibleSchema => Reason::IncompatibleSchema,
            v1::Reason::WorkerFenced => Reason::Fenced,
            v1::Reason::NotAtPointer => Reason::NotAtPointer,
            v1::Reason::GroupActive => Reason::GroupActive,
            v1::Reason::UnexpectedOffset => Reason::UnexpectedOffset,
            v1::Reason::WriterFenced => Reason::WriterFenced,
            v1::Reason::Immutable => Reason::Immutable,
            v1::Reason::Undelivered => Reason::Undelivered,
            v1::Reason::UnknownCut => Reason::UnknownCut,
            v1::Reason::CutExists => Reason::CutExists,
            v1::Reason::HeldByCut => Reason::HeldByCut,
            v1::Reason::Unauthenticated => Reason::Unauthenticated,
            v1::Reason::Denied => Reason::Denied,
            v1::Reason::OutOfSequence
            | v1::Reason::ProducerSealed
            | v1::Reason::ProducerForgotten
            | v1::Reason::TransactionState
            | v1::Reason::UnknownTransactionalId
            | v1::Reason::TransactionTimeout
            | v1::Reason::TransactionEnding
            | v1::Reason::TransactionUnchecked
            | v1::Reason::TooManyTransactions
            | v1::Reason::Unspecified => Reason::Other,
        };
        let (start, end) = (refusal.start.map(Offset), refusal.end.map(Offset));
        Self { reason, message: refusal.message, start, end }
    }
}

/// The cause of a [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// No leader has a quorum.
    Frozen,
    /// The nodes are starting, stopping or overloaded.
    Busy,
    /// There is no such topic, or it has been deleted.
    UnknownTopic,
    /// The topic has no such partition.
    UnknownPartition,
    /// A topic has that name already.
    TopicExists,
    /// A bad name, count, setting or timestamp.
    Invalid,
    /// The batch was damaged on its way to the leader.
    CorruptBatch,
    /// The record exceeds the topic's `max.message.bytes`.
    TooLarge,
    /// The offset lies outside the log.
    OutOfRange,
    /// The disk is nearly full.
    DiskFull,
    /// The record is damaged, and no reachable replica has an intact copy.
    Damaged,
    /// The partition does not end where the write expected.
    UnexpectedOffset,
    /// The write does not have the partition's current claim.
    WriterFenced,
    /// The topic is immutable.
    Immutable,
    /// Records that have not reached their audit trail, or outputs that have not reached their
    /// topic, would be lost.
    Undelivered,
    /// Credentials are missing or wrong, or have been revoked.
    Unauthenticated,
    /// The user lacks a right.
    Denied,
    /// A record in the same batch, which the message names, breaks the topic's `schema.validation`.
    SchemaViolation,
    /// There is no such subject, version or schema.
    UnknownSchema,
    /// The schema breaks its subject's compatibility level.
    IncompatibleSchema,
    /// There is no such cut, or the user may not describe all of its topics.
    UnknownCut,
    /// A cut has that name already.
    CutExists,
    /// Records that a cut holds would be lost.
    HeldByCut,
    /// There is no such consumer group.
    UnknownGroup,
    /// The group has members.
    GroupActive,
    /// The group has gone on without this member, which must join it again.
    Rebalanced,
    /// Another member has taken this one's instance id, or a worker's lease is void.
    Fenced,
    /// The window does not start at the group's pointer.
    NotAtPointer,
    /// The producer found no node to send the record to.
    Unreachable,
    /// A [fail-stop](crate::ProducerBuilder::fail_stop) producer has stopped.
    Stopped,
    /// Another cause, which the message gives. A later release may give it a variant of its own.
    Other,
}

impl Reason {
    /// Whether the same request may succeed on another node, or a little later.
    pub(crate) fn is_passing(self) -> bool {
        matches!(self, Self::Frozen | Self::Busy)
    }
}

/// Text from elsewhere, shown with its control characters escaped.
struct Plain<'a>(&'a str);

impl fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// The innermost cause of a failed call, such as "Connection refused".
pub(crate) fn root_cause(status: &tonic::Status) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    match causes.last() {
        Some(cause) => cause.to_string(),
        None if status.message().is_empty() => status.code().to_string(),
        None => status.message().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From 128 bytes on, clippy faults every function of a user's that returns one of these.
    #[test]
    fn errors_leave_room_to_grow() {
        assert!(size_of::<Error>().max(size_of::<crate::PublishError>()) <= 96);
    }

    #[test]
    fn a_message_cannot_drive_a_terminal() {
        let error = Error::from(Refusal::new(Reason::Invalid, "bad é\x1b[2J\n"));
        assert_eq!(error.to_string(), r"bad é\u{1b}[2J\n");
    }
}
