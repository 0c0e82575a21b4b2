//! Topics, their settings, and cuts.

use asof_proto::v1::{CreateCutRequest, CreateTopicRequest, cuts_client::CutsClient};

use crate::{
    case::{Answer, Case, case},
    node::{Node, TIMEOUT_MS, call, text},
    records::begin_restore,
};

fn create(node: &Node, change: impl FnOnce(&mut CreateTopicRequest)) -> Answer {
    let mut request =
        CreateTopicRequest { name: node.fresh(), timeout_ms: TIMEOUT_MS, ..Default::default() };
    change(&mut request);
    call(node.cluster.grpc(1).admin().create_topic(request)).map(drop)
}

fn set(node: &Node, name: &str, value: String) -> Answer {
    create(node, |request| drop(request.settings.insert(name.into(), value)))
}

fn cut(node: &Node, name: String, topics: Vec<String>) -> Answer {
    let request = CreateCutRequest { name, topics, timeout_ms: TIMEOUT_MS, ..Default::default() };
    call(CutsClient::new(node.channel()).create_cut(request)).map(drop)
}

pub fn cases() -> Vec<Case> {
    vec![
        case("A topic's name", "1 to {}", |node, n| create(node, |it| it.name = text(n)))
            .and(3 << 20),
        case("A setting's value", "at most {} bytes", |node, n| {
            set(node, "retention.ms", "0".repeat(n))
        }),
        case("`max.message.bytes`", "to {}", |node, n| {
            set(node, "max.message.bytes", n.to_string())
        }),
        case("Replicas in a cluster, for each node that it has", "({} a node)", |node, n| {
            create(node, |it| it.partitions = Some(n as u32))
        })
        .stated()
        .and(u32::MAX as usize),
        case("A backup's id", "1 to {}", |node, n| begin_restore(node, text(n)).map(drop)),
        case("A [cut's](decisions.md#cuts) name", "1 to {}", |node, n| {
            cut(node, text(n), vec!["t".into()])
        }),
        case("Topics in a cut", "1 to {} topics", |node, n| {
            cut(node, node.fresh(), (0..n).map(|n| n.to_string()).collect())
        })
        .passed(),
    ]
}
