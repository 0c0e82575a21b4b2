//! The walk over a batch's records, in which a topic's schemas are enforced too.
//!
//! Invariant: a batch whose ids this node knows needs nothing from the metadata group, and an
//! id is called unknown only after a quorum check.

use asof_proto::{
    batch::{Batch, Compression, Part, Survey},
    v1::Refusal,
};
use asof_raft::blocking;

use crate::{
    Node,
    call::{Deadline, busy},
    schemas::Contract,
    service::{conditions::Headers, prepare::bad_batch},
    wire::{Condition, TopicRecord},
};

/// A compressed batch above this size is inflated away from the request threads.
const INLINE_INFLATE_BYTES: usize = 16 << 10;

impl Node {
    /// Checks a batch's checksum and records, and says what is in it and what its headers ask.
    pub(in crate::service) async fn check_records(
        &self,
        topic: &TopicRecord,
        batch: &Batch,
        deadline: Deadline,
    ) -> Result<(Survey, Option<Condition>), Refusal> {
        let contract = Contract::of(topic, &self.catalog.schemas, deadline.refuse_at);
        let headers = topic.reads_conditions().then(Box::default);
        let (survey, mut contract, headers) =
            self.walk(topic, batch, contract, headers, deadline).await?;
        let condition = headers.map_or(Ok(None), |headers| headers.finish())?;
        let must_ask = contract.as_ref().is_some_and(Contract::is_in_doubt);
        if must_ask {
            Box::pin(self.sync_metadata(deadline)).await.map_err(|refusal| Refusal {
                message: format!("cannot look up a record's schema, as {}", refusal.message),
                ..refusal
            })?;
            // Only a node that was behind inflates a batch twice. Keeping it inflated through
            // the wait would let a frozen metadata group use up the room that others need.
            if contract.as_mut().is_some_and(Contract::reopen) {
                (_, contract, _) = self.walk(topic, batch, contract, None, deadline).await?;
            }
        }
        contract.map_or(Ok(()), |contract| contract.conclude(&topic.name, must_ask))?;
        Ok((survey, condition))
    }

    async fn walk(
        &self,
        topic: &TopicRecord,
        batch: &Batch,
        mut contract: Option<Contract>,
        mut headers: Option<Box<Headers>>,
        deadline: Deadline,
    ) -> Result<(Survey, Option<Contract>, Option<Box<Headers>>), Refusal> {
        let late = || busy("this node is busy checking other batches; try again");
        let (mut turn, mut room) = (None, None);
        if contract.as_ref().is_some_and(|contract| contract.reads_payloads) {
            let wait = deadline.within(self.catalog.schemas.validators.turn(topic.id));
            turn = Box::pin(wait).await.ok_or_else(late)?;
        } else if batch.compression() != Compression::None
            && batch.bytes().len() > INLINE_INFLATE_BYTES
        {
            let wait = deadline.within(self.memory.room_to_inflate());
            room = Box::pin(wait).await.ok_or_else(late)?;
        }
        let (is_slow, batch) = (turn.is_some() || room.is_some(), batch.clone());
        let check = move || {
            let _held = (turn, room);
            let survey = match (&mut contract, &mut headers) {
                (None, None) => batch.survey(),
                (contract, headers) => batch.survey_each(|index, part| {
                    if let Some(headers) = headers {
                        headers.take(index, part);
                    }
                    if let (Some(contract), Part::Body(key, value)) = (contract.as_mut(), part) {
                        contract.judge(index, key, value);
                    }
                }),
            };
            survey.map(|survey| (survey, contract, headers))
        };
        if is_slow { blocking(self.host.env(), check).await } else { check() }.map_err(bad_batch)
    }
}
