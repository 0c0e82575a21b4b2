//! The audit mirror: one entry in a *trail* for each mirrored record.
//!
//! The request to mirror is an intent that commits with its batch, and names the trail and the
//! principal. From there on it is the relay's. The rules for trails are in `catalog::audit`, and
//! what they ask of a request is in `service::audit`.

mod entry;

use asof_proto::{
    GroupId,
    batch::Survey,
    limits::MAX_MIRRORED_RECORD_BYTES,
    v1::{Reason, Refusal},
};
use prost::Message;

pub(crate) use self::entry::{Origin, Place, trail_bytes};
use crate::wire::{Intent, Mirror, TopicRecord};

/// A batch that inflates to more than this is heavy work for the relay.
const HEAVY_BYTES: usize = 4 << 20;

/// The intent to mirror a batch of `source` into `trail`, if every entry will fit there.
pub(crate) fn intent(
    source: GroupId,
    trail: &TopicRecord,
    principal: &str,
    survey: Survey,
) -> Result<Intent, Refusal> {
    if survey.largest_record_bytes > MAX_MIRRORED_RECORD_BYTES {
        let message = format!(
            "a record is {} bytes uncompressed, and one that is mirrored to an audit trail may \
             have {MAX_MIRRORED_RECORD_BYTES}",
            survey.largest_record_bytes
        );
        return Err(Refusal::new(Reason::TooLarge, message));
    }
    // Only a proposal: a source keeps to the partition that it first used.
    let turn = source.topic.0 + u64::from(source.partition);
    let partition = turn.checked_rem(trail.partitions.into()).unwrap_or(0) as u32;
    let mirror =
        Mirror { principal: principal.to_owned(), is_heavy: survey.plain_bytes > HEAVY_BYTES };
    Ok(Intent { topic: trail.id, partition, detail: mirror.encode_to_vec().into() })
}
