//! Fetch from version 13, which names topics by id.
//!
//! Invariant: records are served under an id only if their topic had it both before and after
//! they were read. A name never returns to an earlier id, so it had it throughout.

use std::collections::BTreeMap;

use asof_kafka::{
    ErrorCode, Uuid,
    fetch::{PartitionResponse, Request, Response},
};

use super::{Door, fetch::refused, hints::Hints};
use crate::{call::Deadline, service::Fetcher};

const FIRST_VERSION_WITH_IDS: i16 = 13;
const FIRST_VERSION_WITH_HINTS: i16 = 16;

/// What one connection keeps from fetch to fetch.
#[derive(Default)]
pub(super) struct Reader {
    fetcher: Fetcher,
    /// The names of ids that it has asked for, and which existed when it last met a new one.
    names: BTreeMap<Uuid, String>,
}

impl Door {
    pub(super) async fn fetch_at(
        &self,
        mut request: Request,
        version: i16,
        reader: &mut Reader,
    ) -> Response {
        if version < FIRST_VERSION_WITH_IDS {
            return self.fetch(request, &mut reader.fetcher).await;
        }
        let unknown = self.learn_names(&request, &mut reader.names).await;
        let mut epochs = BTreeMap::new();
        for topic in &mut request.topics {
            let id = topic.topic_id;
            // No topic can have a name like this.
            topic.topic = reader.names.get(&id).map_or_else(|| format!("#{}", id.0), String::clone);
            let partitions = topic.partitions.iter();
            epochs.extend(partitions.map(|it| ((id, it.partition), it.current_leader_epoch)));
        }

        let mut response = self.fetch(request, &mut reader.fetcher).await;
        let mut hints = Hints::new(self);
        for topic in &mut response.responses {
            let id = topic.topic_id;
            let record = self.node.known_topic(&topic.topic);
            let Some(record) = record.filter(|record| self.topic_uuid(record.id) == id) else {
                reader.names.remove(&id);
                for partition in &mut topic.partitions {
                    let partition_index = partition.partition_index;
                    *partition = PartitionResponse { partition_index, ..refused(unknown) };
                }
                continue;
            };
            for partition in &mut topic.partitions {
                let index = partition.partition_index;
                if version >= FIRST_VERSION_WITH_HINTS {
                    let known_epoch = epochs.get(&(id, index)).copied().unwrap_or(-1);
                    hints.direct_reader(
                        record.group(index.cast_unsigned()),
                        known_epoch,
                        partition,
                    );
                }
            }
        }
        response.node_endpoints = hints.endpoints();
        response
    }

    /// Returns the code for an id that has no topic: it is unknown only after a quorum check.
    async fn learn_names(
        &self,
        request: &Request,
        names: &mut BTreeMap<Uuid, String>,
    ) -> ErrorCode {
        let asked = || request.topics.iter().map(|topic| topic.topic_id);
        let learn = |names: &mut BTreeMap<Uuid, String>| {
            if asked().any(|id| !names.contains_key(&id)) {
                let all = self.node.topic_names().into_iter();
                let mut all: BTreeMap<_, _> =
                    all.map(|(id, name)| (self.topic_uuid(id), name)).collect();
                let wanted = std::mem::take(names).into_keys().chain(asked());
                *names = wanted.filter_map(|id| all.remove_entry(&id)).collect();
            }
            asked().all(|id| names.contains_key(&id))
        };
        if !learn(names) {
            if Box::pin(self.node.sync_metadata(Deadline::after_ms(0))).await.is_err() {
                return ErrorCode::NOT_LEADER_OR_FOLLOWER;
            }
            learn(names);
        }
        ErrorCode::UNKNOWN_TOPIC_ID
    }
}
