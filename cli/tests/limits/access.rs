//! Users, rights, connections and quotas.

use asof_kafka::{
    Secret, alter_user_scram_credentials as scram, delete_acls, describe_acls, sasl_authenticate,
    sasl_handshake,
};
use asof_proto::v1::{
    Acl, CreateAclsRequest, Operation, ResourceType, SetPasswordRequest,
    access_client::AccessClient,
};

use crate::{
    case::{Answer, Case, case, climb},
    node::{Node, PASSWORD, TIMEOUT_MS, basic, call, coded, text},
    requests::API_VERSIONS,
    support::append_request,
};

const CONNECTIONS: usize = 32;
const PER_USER: usize = 4;
const BYTES_PER_SECOND: usize = 1_000;

pub fn few_connections() -> String {
    format!("--max-connections={CONNECTIONS}")
}

pub fn few_per_user() -> String {
    format!("--max-connections-per-user={PER_USER}")
}

fn create_user(node: &Node, user: String, password: String) -> Answer {
    let request =
        SetPasswordRequest { user, password, create: true, request_id: 0, timeout_ms: TIMEOUT_MS };
    call(AccessClient::new(node.channel()).set_password(request)).map(drop)
}

fn credential(node: &Node, iterations: usize, salt_bytes: usize) -> Answer {
    let upsertion = scram::Upsertion {
        name: node.fresh(),
        mechanism: 1,
        iterations: iterations as i32,
        salt: vec![0; salt_bytes].into(),
        salted_password: Secret(vec![0; 32].into()),
    };
    let request = scram::Request { deletions: Vec::new(), upsertions: vec![upsertion] };
    let result = node.kafka().call(&request).results.remove(0);
    coded(result.error_code, result.error_message)
}

fn allow(node: &Node, topics: impl Iterator<Item = String>) -> Answer {
    let acl = |name| Acl {
        user: "ann".into(),
        resource_type: ResourceType::Topic.into(),
        name,
        operation: Operation::Read.into(),
        ..Acl::default()
    };
    let request = CreateAclsRequest { acls: topics.map(acl).collect(), timeout_ms: TIMEOUT_MS };
    call(AccessClient::new(node.channel()).create_acls(request)).map(drop)
}

fn filters(node: &Node, count: usize) -> Answer {
    let request = delete_acls::Request { filters: vec![describe_acls::Request::default(); count] };
    let result = node.kafka().call(&request).filter_results.remove(0);
    coded(result.error_code, result.error_message)
}

fn connections(node: &Node, count: usize) -> Answer {
    let mut held = Vec::new();
    climb(count, |_| {
        held.push(node.kafka());
        node.frame(held.last_mut().unwrap(), &API_VERSIONS, 0)
    })
}

pub fn cases() -> Vec<Case> {
    vec![
        // First, while no other connection is closing.
        case("Connections to each listener for clients", "--max-connections", connections)
            .set_to(CONNECTIONS)
            .climbed(),
        case("A user's name", "1 to {} bytes", |node, n| create_user(node, text(n), text(8))),
        case("A password", "1 to {} bytes", |node, n| create_user(node, node.fresh(), text(n))),
        case("Iterations of a SCRAM credential", "{} iterations", |node, n| credential(node, n, 8))
            .and(i32::MAX as usize),
        case("The salt of a SCRAM credential", "1 to {}", |node, n| credential(node, 4096, n)),
        case("The name in an ACL", "1 to {} bytes", |node, n| allow(node, [text(n)].into_iter())),
        case("Filters in a DeleteAcls request", "at most {} filters", filters),
        case("ACLs in a request", "at most {} ACLs", |node, n| {
            allow(node, (0..n).map(|n| n.to_string()))
        }),
    ]
}

fn add_user(node: &Node, user: &str) {
    node.asof(&format!("user create {user} --new-password-file -")).input(PASSWORD).ok();
    node.asof(&format!("acl allow {user} --operation write --topic t")).ok();
}

/// All over Kafka, but for the last.
fn logins(node: &Node, count: usize) -> Answer {
    add_user(node, "many");
    let log_in = |_| {
        let mut kafka = node.kafka();
        kafka.call(&sasl_handshake::Request { mechanism: "PLAIN".into() });
        let auth_bytes = Secret(format!("\0many\0{PASSWORD}").into());
        coded(kafka.call(&sasl_authenticate::Request { auth_bytes }).error_code, None).unwrap();
        kafka
    };
    let _held: Vec<_> = (1..count).map(log_in).collect();
    let login = format!("connection: close\r\nauthorization: {}\r\n", basic("many"));
    node.http(format!("GET /subjects HTTP/1.1\r\n{login}\r\n").as_bytes())
}

/// The first batch is allowed, and leaves a debt of a quarter of an hour.
fn flood(node: &Node, _: usize) -> Answer {
    add_user(node, "slow");
    node.asof(&format!("user quota slow --write {BYTES_PER_SECOND}")).ok();
    climb(2, |_| node.append_as("slow", append_request("t", 0, &[text(1 << 20)])))
}

pub fn login_cases() -> Vec<Case> {
    vec![
        case("A Kafka frame before logging in", "without logging in", |node, n| {
            node.frame(&mut node.kafka(), &API_VERSIONS, n - API_VERSIONS.len())
        }),
        case("Connections of one user to a node", "has {} connections", logins)
            .set_to(PER_USER)
            .climbed(),
        case("Bytes that a user writes each second on a node", "quota of {} bytes", flood)
            .set_to(BYTES_PER_SECOND)
            .stated(),
    ]
}
