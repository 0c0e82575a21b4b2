//! The audit mirror: one entry in a *trail* for each mirrored record.
//!
//! The request to mirror is an intent that commits with its batch, and names the trail and the
//! principal. From there on it is the relay's. The rules for trails are in `catalog::audit`, and
//! what they ask of a request is in `service::audit`.

mod entry;

use std::{io, sync::Arc};

use asof_proto::{
    GroupId, Offset, TopicId,
    batch::Survey,
    limits::MAX_MIRRORED_RECORD_BYTES,
    v1::{Reason, Refusal},
};
use asof_raft::Replica;
use prost::Message;
use tokio::sync::watch;

use self::entry::Origin;
pub(crate) use self::entry::{Place, trail_bytes};
use crate::{
    Node,
    call::CallError,
    partition::{Intended, Partition},
    relay::{self, Debt, Output, Outputs, Progress, Source, Stretch},
    wire::{Intent, Mirror, TopicRecord},
};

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

/// A partition, as the source of its audit entries.
struct Mirrored {
    node: Arc<Node>,
    partition: Arc<Partition>,
    topic: String,
}

impl Node {
    /// Has the relay look after a replica that was just opened.
    pub(crate) fn keep_mirrored(self: &Arc<Self>, topic: &str, partition: Arc<Partition>) {
        let source = Mirrored { node: self.clone(), partition, topic: topic.to_owned() };
        self.host.spawn(relay::attend(self.clone(), source));
    }
}

impl Source for Mirrored {
    type Books = Debt;

    fn replica(&self) -> &Replica {
        &self.partition.replica
    }

    fn books(&self) -> watch::Receiver<Debt> {
        self.partition.debt()
    }

    fn debt(&self, books: &Debt) -> Debt {
        *books
    }

    async fn read(&self, from: u64) -> io::Result<Stretch> {
        let found = self.partition.intents(Offset(from)).await;
        let (found, end) = found.map_err(|error| io::Error::other(error.to_string()))?;
        let (mut batches, mut is_heavy, mut withdrawn) = (Vec::new(), false, 0);
        for intended in found {
            if intended.is_aborted {
                withdrawn += u64::from(intended.batch.count());
                continue;
            }
            let mirror = Mirror::decode(intended.intent.detail.clone())?;
            is_heavy |= mirror.is_heavy;
            let origin =
                Origin::new(&self.topic, self.replica().group().partition, &mirror.principal);
            batches.push((intended, origin));
        }
        let outputs = batches.into_iter().flat_map(|(intended, origin)| entries(intended, origin));
        Ok(Stretch { is_heavy, withdrawn, ..Stretch::new(Box::new(outputs), end.0) })
    }

    async fn settle(&self, to: Progress) -> Result<(), CallError> {
        self.node.settle_debt(&self.partition, to).await
    }
}

/// Inflates the batch, and makes each entry only when it is drawn.
fn entries(Intended { batch, intent, time_ms, term, .. }: Intended, origin: Origin) -> Outputs {
    let target = GroupId { topic: TopicId(intent.topic), partition: intent.partition };
    match batch.records() {
        Ok(records) => Box::new(records.map(move |record| {
            let (offset, record) = record.map_err(io::Error::other)?;
            let position = relay::position(term, offset.0);
            Ok(Output { position, target, record: origin.entry(offset, record, time_ms) })
        })),
        Err(error) => Box::new(std::iter::once(Err(io::Error::other(error)))),
    }
}
