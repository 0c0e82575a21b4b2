//! Groups, their members and pointers, and a transaction's first request.

use asof_kafka::{ErrorCode, consumer_group_heartbeat, init_producer_id, join_group};
use asof_proto::v1::{
    CommitRequest, FetchPointersRequest, Ground, JoinRequest, LeaveRequest, Leaver, Pointer,
    Protocol, TopicPartition, groups_client::GroupsClient,
};
use tonic::transport::Channel;

use crate::{
    case::{Answer, Case, case, climb},
    node::{Node, TIMEOUT_MS, call, coded, objected, text},
    support::eventually,
};

const SESSION_MS: u32 = 600_000;

pub fn client(node: &Node) -> GroupsClient<Channel> {
    GroupsClient::new(node.channel()).max_decoding_message_size(usize::MAX)
}

/// Waits until the node has made its shards.
fn coordinating(node: &Node) -> GroupsClient<Channel> {
    eventually("there is a coordinator", || join(&mut client(node), joining(node.fresh())));
    client(node)
}

/// A first request, which is checked in full and answered at once with an id.
pub fn joining(group: String) -> JoinRequest {
    JoinRequest {
        group,
        session_timeout_ms: SESSION_MS,
        protocol_type: "test".into(),
        protocols: vec![Protocol { name: "p".into(), ..Protocol::default() }],
        require_member_id: true,
        timeout_ms: TIMEOUT_MS,
        ..JoinRequest::default()
    }
}

pub fn join(client: &mut GroupsClient<Channel>, request: JoinRequest) -> Answer {
    let objection = call(client.join(request))?.objection;
    objected(objection.filter(|it| it.ground() != Ground::MemberIdRequired))
}

fn join_with(node: &Node, change: impl FnOnce(&mut JoinRequest)) -> Answer {
    let mut request = joining(node.fresh());
    change(&mut request);
    join(&mut coordinating(node), request)
}

fn long_ids(node: &Node, bytes: usize) -> Answer {
    let answer = join_with(node, |it| it.client_id = text(bytes));
    assert_eq!(join_with(node, |it| it.instance_id = Some(text(bytes))), answer);
    assert_eq!(join_with(node, |it| it.protocols[0].name = text(bytes)), answer);
    answer
}

fn members(node: &Node, count: usize) -> Answer {
    let (mut client, request) = (coordinating(node), joining(node.fresh()));
    climb(count, |_| join(&mut client, request.clone()))
}

fn leavers(node: &Node, count: usize) -> Answer {
    let members = vec![Leaver::default(); count];
    let request = LeaveRequest { group: node.fresh(), members, timeout_ms: TIMEOUT_MS };
    objected(call(client(node).leave(request))?.objection)
}

fn subscription(node: &Node, bytes: usize) -> Answer {
    let protocol = join_group::Protocol { name: "p".into(), metadata: vec![0; bytes].into() };
    let response = node.kafka().call(&join_group::Request {
        group_id: node.fresh(),
        session_timeout_ms: SESSION_MS.cast_signed(),
        protocol_type: "test".into(),
        protocols: vec![protocol],
        ..Default::default()
    });
    match response.error_code {
        ErrorCode::MEMBER_ID_REQUIRED => Ok(()),
        code => coded(code, None),
    }
}

fn pattern(node: &Node, pattern: String) -> Answer {
    let response = node.kafka().call(&consumer_group_heartbeat::Request {
        group_id: node.fresh(),
        member_id: "m".into(),
        rebalance_timeout_ms: 60_000,
        subscribed_topic_regex: Some(pattern),
        topic_partitions: Some(Vec::new()),
        ..Default::default()
    });
    coded(response.error_code, response.error_message)
}

pub fn pointer(topic: &str, partition: usize, metadata_bytes: usize) -> Pointer {
    let (topic, partition, metadata) = (topic.into(), partition as u32, text(metadata_bytes));
    Pointer { topic, partition, offset: Some(0), metadata, ..Pointer::default() }
}

pub fn commit(node: &Node, group: String, pointers: Vec<Pointer>) -> Answer {
    let request = CommitRequest { group, pointers, timeout_ms: TIMEOUT_MS, ..Default::default() };
    call(client(node).commit(request))?
        .pointers
        .into_iter()
        .try_for_each(|it| objected(it.objection))
}

fn fetch(node: &Node, count: usize) -> Answer {
    let request = FetchPointersRequest {
        group: node.fresh(),
        partitions: vec![TopicPartition { topic: "t".into(), partition: 0 }; count],
        timeout_ms: TIMEOUT_MS,
        ..Default::default()
    };
    objected(call(client(node).fetch_pointers(request))?.objection)
}

pub fn init(node: &Node, id: String, timeout_ms: usize) -> init_producer_id::Response {
    node.kafka().call(&init_producer_id::Request {
        transactional_id: Some(id),
        transaction_timeout_ms: timeout_ms as i32,
        ..Default::default()
    })
}

pub fn cases() -> Vec<Case> {
    vec![
        case("A group's name", "1 to {} bytes", |node, n| join_with(node, |it| it.group = text(n))),
        case("A client id, an instance id or a protocol's name", "at most {} bytes", long_ids),
        case("Protocols of a member", "at most {} protocols", |node, n| {
            join_with(node, |it| it.protocols = vec![it.protocols[0].clone(); n])
        }),
        case("A session timeout", "to {} ms", |node, n| {
            join_with(node, |it| it.session_timeout_ms = n as u32)
        }),
        case("Members of a group", "at most {} members", members).climbed(),
        case("Members that leave in one request", "at most {} members", leavers),
        case("A group's subscriptions and assignments", "", subscription).give_or_take(1024),
        case("A subscription pattern", "at most {} bytes", |node, n| pattern(node, text(n))),
        case("A subscription pattern once compiled", "limit of {} bytes", |node, _| {
            pattern(node, "((a{1000}){1000}){1000}".into())
        })
        .stated(),
        case("A pointer's metadata", "at most {} bytes", |node, n| {
            commit(node, node.fresh(), vec![pointer("t", 0, n)])
        }),
        case("Partitions in a request about pointers", "at most {} partitions", fetch),
        case("A Kafka request to a group", "", subscription).give_or_take(1024).passed(),
        case("A transactional id", "", |node, n| coded(init(node, text(n), 1).error_code, None)),
        case("`transaction.timeout.ms`", "", |node, n| {
            coded(init(node, node.fresh(), n).error_code, None)
        }),
    ]
}
