//! The cluster's page. A partition in good health costs it one character and one number.

use std::sync::Arc;

use asof_proto::v1::{self, PartitionStatus, ReplicaState};
use serde_json::{Value, json};

use super::{Answer, Nothing, state_name};
use crate::{Node, access::Caller};

/// Partitions that are described in full, the worst first.
const MAX_TROUBLED: usize = 20;

/// The worst first. `map.js` knows each by its initial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
enum Condition {
    Frozen = b'F',
    Repairing = b'R',
    UnderReplicated = b'U',
    Well = b'W',
}

fn condition(partition: &PartitionStatus) -> Condition {
    let states = || partition.replicas.iter().map(|replica| replica.state());
    if partition.leader.is_none() {
        Condition::Frozen
    } else if states().any(|it| matches!(it, ReplicaState::Repairing | ReplicaState::Damaged)) {
        Condition::Repairing
    } else if states().any(|state| state != ReplicaState::Current) {
        Condition::UnderReplicated
    } else {
        Condition::Well
    }
}

fn initial(partition: &PartitionStatus) -> char {
    char::from(condition(partition) as u8)
}

pub(super) fn replicas(partition: &PartitionStatus) -> Value {
    let replica = |it: &v1::ReplicaStatus| json!({ "node": it.node, "state": state_name(it.state().as_str_name()), "end": it.end });
    partition.replicas.iter().map(replica).collect()
}

fn in_full(it: &PartitionStatus) -> Value {
    json!({
        "topic": it.topic,
        "partition": it.partition,
        "condition": initial(it),
        "leader": it.leader,
        "replicas": replicas(it),
    })
}

fn node(status: &v1::NodeStatus) -> Value {
    let v1::Node { id, address, up } = status.node.clone().unwrap_or_default();
    let activity = status.activity.as_ref().map(|it| {
        let v1::Activity { records, bytes, failed_batches, commits } = it;
        json!({ "records": records, "bytes": bytes, "failed": failed_batches, "commits": commits })
    });
    json!({
        "id": id,
        "address": address,
        "up": up,
        "replicas": status.replicas,
        "leaders": status.leads,
        "repaired": status.repaired,
        "activity": activity,
    })
}

pub(super) async fn show(this: Arc<Node>, caller: Caller, _: Nothing) -> Answer {
    let status = this.status(&caller, v1::StatusRequest { all: true }).await?;
    let topic = |partitions: &[PartitionStatus]| {
        json!({
            "name": partitions[0].topic,
            "conditions": partitions.iter().map(initial).collect::<String>(),
            "leaders": partitions.iter().map(|it| it.leader.unwrap_or(0)).collect::<Vec<_>>(),
        })
    };
    let mut troubled: Vec<_> = status.metadata.iter().chain(&status.partitions).collect();
    troubled.retain(|it| condition(it) != Condition::Well);
    troubled.sort_by_key(|it| condition(it));
    Ok(json!({
        "cluster": status.cluster,
        "nodes": status.nodes.iter().map(node).collect::<Value>(),
        "metadata": status.metadata.as_ref().map(initial),
        "topics": status.partitions.chunk_by(|a, b| a.topic == b.topic).map(topic).collect::<Value>(),
        "troubled": troubled.into_iter().take(MAX_TROUBLED).map(in_full).collect::<Value>(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_shows_the_worst_that_is_true_of_it() {
        use ReplicaState::{Behind, Current, Damaged, Down, Rejoining, Repairing};
        for (leader, states, expected) in [
            (Some(1), [Current, Current], 'W'),
            (Some(1), [Current, Down], 'U'),
            (Some(1), [Behind, Rejoining], 'U'),
            (Some(1), [Down, Repairing], 'R'),
            (Some(1), [Current, Damaged], 'R'),
            (None, [Current, Damaged], 'F'),
        ] {
            let replica =
                |it: ReplicaState| v1::ReplicaStatus { state: it.into(), ..<_>::default() };
            let replicas = states.map(replica).into();
            assert_eq!(initial(&PartitionStatus { leader, replicas, ..<_>::default() }), expected);
        }
    }
}
