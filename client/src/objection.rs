//! A group coordinator's objections, as refusals.
//!
//! Invariant: an objection that follows an attempt in doubt leaves the outcome unknown.

use asof_proto::v1::{self, Ground, Objection};
use parking_lot::Mutex;
use tonic::{Response, Status};

use crate::{Client, Error, Reason, Refusal, connection::Connection};

impl Client {
    /// Like [`Self::change`], where an objection counts as a refusal.
    pub(crate) async fn change_group<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        attempt: impl Fn(Connection, u32) -> F,
        objection_in: fn(&T) -> Option<Objection>,
    ) -> Result<T, Error> {
        let last_word = Mutex::new(None);
        let outcome = self.change(|connection, timeout_ms| {
            let (answer, last_word) = (attempt(connection, timeout_ms), &last_word);
            async move {
                let response = answer.await?.into_inner();
                let Some(objection) = objection_in(&response) else { return Ok(response) };
                if objection.ground() == Ground::Unavailable {
                    return Err(v1::Refusal::new(v1::Reason::Frozen, objection.message).into());
                }
                *last_word.lock() = Some(objection);
                Err(v1::Refusal::new(v1::Reason::Invalid, "").into())
            }
        });
        let outcome = outcome.await;
        if matches!(outcome, Err(Error::Refused(_))) {
            sustain(last_word.into_inner())?;
        }
        outcome
    }
}

/// Fails with the objection, if there is one.
pub(crate) fn sustain(objection: Option<Objection>) -> Result<(), Error> {
    let Some(objection) = objection else { return Ok(()) };
    let reason = match objection.ground() {
        Ground::OutOfRange => Reason::OutOfRange,
        Ground::UnknownTopicOrPartition => Reason::UnknownTopic,
        Ground::Unavailable => Reason::Frozen,
        Ground::IllegalGeneration | Ground::UnknownMember | Ground::RebalanceInProgress => {
            Reason::Rebalanced
        }
        Ground::TopicDenied => Reason::Denied,
        Ground::FencedInstance => Reason::Fenced,
        Ground::NonEmptyGroup | Ground::SubscribedToTopic => Reason::GroupActive,
        Ground::GroupNotFound => Reason::UnknownGroup,
        Ground::MetadataTooLarge
        | Ground::InconsistentProtocol
        | Ground::InvalidGroupId
        | Ground::InvalidSessionTimeout
        | Ground::InvalidRequest => Reason::Invalid,
        Ground::CoordinatorFull
        | Ground::GroupFull
        | Ground::MemberIdRequired
        | Ground::FencedMemberEpoch
        | Ground::UnreleasedInstance
        | Ground::UnsupportedAssignor
        | Ground::StaleMemberEpoch
        | Ground::InvalidPattern
        | Ground::Unspecified => Reason::Other,
    };
    Err(Refusal::new(reason, objection.message).into())
}
