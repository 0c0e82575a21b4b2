//! The list of topics, and one topic's settings and partitions. Neither needs a quorum.

use std::sync::Arc;

use asof_proto::v1;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Nothing, TIMEOUT_MS, cluster::replicas};
use crate::{Node, access::Caller, call::Deadline, wire::TopicRecord};

const PAGE_PARTITIONS: u32 = 25;

pub(super) async fn list(node: Arc<Node>, caller: Caller, _: Nothing) -> Answer {
    node.refresh_metadata(Deadline::after_ms(TIMEOUT_MS)).await?;
    let row = |topic: &TopicRecord| {
        let is_frozen = |&partition: &u32| node.host.leader(topic.group(partition)).is_none();
        json!({
            "name": topic.name,
            "partitions": topic.partitions,
            "replicas": topic.replicas,
            "frozen": (0..topic.partitions).filter(is_frozen).count(),
            "immutable": topic.is_immutable(),
            "trail": topic.is_trail,
        })
    };
    Ok(node.known_topics(&caller)?.iter().map(row).collect())
}

#[derive(Deserialize)]
pub(super) struct Wanted {
    topic: String,
    /// The page of partitions that holds this one is shown.
    #[serde(default)]
    partition: u32,
}

pub(super) async fn show(node: Arc<Node>, caller: Caller, wanted: Wanted) -> Answer {
    let request = v1::DescribeTopicRequest { name: wanted.topic, timeout_ms: TIMEOUT_MS };
    let v1::DescribeTopicResponse { topic, routes, .. } =
        node.describe_topic(&caller, request).await?;
    let topic = topic.unwrap_or_default();
    let page = wanted.partition.min(topic.partitions.saturating_sub(1)) / PAGE_PARTITIONS;
    let request = v1::OffsetsRequest {
        topic: topic.name.clone(),
        partitions: (page * PAGE_PARTITIONS..topic.partitions)
            .take(PAGE_PARTITIONS as usize)
            .collect(),
        timeout_ms: TIMEOUT_MS,
    };
    let offsets = node.offsets(&caller, request).await?;
    // Replicas' positions are for those who may describe the cluster.
    let status = node.status(&caller, v1::StatusRequest { all: true }).await.unwrap_or_default();
    let held: Vec<_> = status.partitions.iter().filter(|it| it.topic == topic.name).collect();
    let row = |it: &v1::PartitionOffsets| {
        let index = it.partition as usize;
        let placed = || {
            let nodes = routes.get(index).into_iter().flat_map(|route| &route.replicas);
            nodes.map(|node| json!({ "node": node })).collect()
        };
        json!({
            "partition": it.partition,
            "start": it.start,
            "end": it.end,
            "leader": it.leader,
            "replicas": held.get(index).map_or_else(placed, |held| replicas(held)),
        })
    };
    Ok(json!({
        "partitions": topic.partitions,
        "replicas": topic.replicas,
        "settings": topic.settings,
        "overridden": topic.overridden,
        "page": offsets.partitions.iter().map(row).collect::<Value>(),
    }))
}
