//! A partition as the source of its audit entries.

use std::{io, sync::Arc};

use asof_proto::{GroupId, Offset, TopicId};
use asof_raft::Replica;
use prost::Message;
use tokio::sync::watch;

use super::courier::attend;
use crate::{
    Node,
    audit::Origin,
    call::CallError,
    partition::{Intended, Partition},
    relay::{self, Debt, Output, Outputs, Progress, Source, Stretch},
    wire::Mirror,
};

struct Mirrored {
    node: Arc<Node>,
    partition: Arc<Partition>,
    topic: String,
}

impl Node {
    /// Has the relay look after a replica that was just opened.
    pub(crate) fn keep_mirrored(self: &Arc<Self>, topic: &str, partition: Arc<Partition>) {
        let source = Mirrored { node: self.clone(), partition, topic: topic.to_owned() };
        self.host.spawn(attend(self.clone(), source));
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
