//! How `asof node` prints the nodes and their moves.

use std::io;

use asof_client::{Layout, Move, NodeId, NodeInfo, NodeState};
use serde_json::json;

use crate::output::{Output, count, or_dash};

pub fn joined(nodes: &[NodeId]) -> String {
    nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(",")
}

pub fn name(moving: &Move) -> String {
    partition_name(&moving.topic, moving.partition)
}

pub fn partition_name(topic: &str, partition: u32) -> String {
    match topic {
        "" => "the metadata group".to_owned(),
        _ => format!("{topic}/{partition}"),
    }
}

fn state(node: &NodeInfo) -> &'static str {
    match node.state {
        NodeState::Draining => "draining",
        NodeState::Drained => "drained",
        _ => "active",
    }
}

pub fn nodes(output: &mut Output, layout: &Layout, is_json: bool) -> io::Result<()> {
    if is_json {
        return layout.nodes.iter().try_for_each(|node| {
            output.json(&json!({
                "id": node.id.0,
                "state": state(node),
                "up": node.up,
                "address": node.address,
                "peer_address": node.peer_address,
                "rack": node.rack,
                "replicas": node.replicas,
                "leads": node.leads,
                "moving": node.moving,
                "votes": node.votes,
                "level": node.level,
                "cluster_level": layout.level,
            }))
        });
    }
    let row = |node: &NodeInfo| {
        [
            node.id.to_string(),
            format!("{}{}", state(node), if node.up { "" } else { ", down" }),
            or_dash(node.address.as_ref()),
            or_dash(node.rack.as_ref()),
            node.replicas.to_string(),
            node.leads.to_string(),
            node.moving.to_string(),
            if node.votes { "votes" } else { "learns" }.to_owned(),
            or_dash(node.level),
        ]
    };
    let heading =
        ["NODE", "STATE", "ADDRESS", "RACK", "REPLICAS", "LEADS", "MOVING", "METADATA", "LEVEL"];
    output.table(heading, layout.nodes.iter().map(row))?;
    output.line(format_args!("The cluster is at level {}.", layout.level))
}

pub fn moves(output: &mut Output, layout: &Layout, is_json: bool) -> io::Result<()> {
    let ids = |nodes: &[NodeId]| nodes.iter().map(|node| node.0).collect::<Vec<_>>();
    if is_json {
        return layout.moves.iter().try_for_each(|it| {
            output.json(&json!({
                "topic": Some(&it.topic).filter(|topic| !topic.is_empty()),
                "partition": it.partition,
                "from": ids(&it.from),
                "to": ids(&it.to),
                "copied": it.copied.0,
                "end": it.end.0,
                "obstacle": it.obstacle,
            }))
        });
    }
    let row = |it: &Move| {
        let (copied, obstacle) = (format!("{} of {}", it.copied, it.end), it.obstacle.clone());
        [name(it), joined(&it.from), joined(&it.to), copied, obstacle.unwrap_or_default()]
    };
    if !layout.moves.is_empty() {
        output
            .table(["PARTITION", "FROM", "TO", "COPIED", "WAITS"], layout.moves.iter().map(row))?;
    }
    let under_way = count(layout.moves.len() as u64, "move");
    output.line(format_args!("{under_way} under way, {} queued.", layout.queued))
}

pub fn balancing(output: &mut Output, layout: &Layout, is_json: bool) -> io::Result<()> {
    let (automatic, rate) = (layout.balancing, layout.move_bytes_per_second);
    if is_json {
        return output.json(&json!({"automatic": automatic, "bytes_per_second": rate}));
    }
    output.line(format_args!("Balancing is {}.", if automatic { "on" } else { "off" }))?;
    match rate {
        0 => output.line("Replicas are copied as fast as they can be."),
        _ => output.line(format_args!("Each node copies at most {rate} bytes a second.")),
    }
}
