//! Every RPC, Kafka request and HTTP route, tried with no identity, a wrong one, too few rights
//! and just enough.
//!
//! Invariant: what is to be tried is taken from the node's own lists, so a new request fails
//! this test until it has a row.

use std::{collections::BTreeSet, thread};

use asof_client::{Acl, Client};
use asof_kafka::{ApiKey, ErrorCode};
use tonic::Code;

use crate::{
    doors::{RPCS, Tls},
    kafka::Kafka,
    rows,
    secured::{ADMIN, Login, Secured, password},
    support::block_on,
};

const USER: &str = "ann";

/// What a request needs. A right is "OPERATION TYPE NAME", and " or " joins those that will
/// each do.
#[derive(Clone, Copy)]
pub enum Guard {
    /// Not even credentials.
    Open,
    /// Credentials, and no right.
    Login,
    /// All of these rights.
    Needs(&'static [&'static str]),
    /// It leaves out this text unless the caller has all of these rights.
    Hides(&'static [&'static str], &'static str),
}

/// Gives the response's `Debug` text, or nothing if the node closed the connection.
pub type KafkaCall = Box<dyn Fn(&mut Kafka<Tls>) -> Option<String> + Sync>;

pub enum Call {
    /// A path, and a message in JSON.
    Grpc(String, &'static str),
    Kafka(ApiKey, KafkaCall),
    /// A method and a route, and a body. Each `{part}` of the route is filled in.
    Http(&'static str, &'static str),
}

pub struct Row(pub Call, pub Guard);

#[derive(Debug, PartialEq)]
enum Outcome {
    Unauthenticated,
    Denied,
    /// It got past the guard, whatever became of it then.
    Served(String),
}

impl Call {
    fn name(&self) -> String {
        match self {
            Self::Grpc(path, _) => path.clone(),
            Self::Kafka(key, _) => format!("Kafka {key:?}"),
            Self::Http(route, _) => (*route).to_owned(),
        }
    }

    fn attempt(&self, cluster: &Secured, login: Option<Login>) -> Outcome {
        let unless = |text: String, denials: &[&str]| match denials.iter().any(|d| text.contains(d))
        {
            true => Outcome::Denied,
            false => Outcome::Served(text),
        };
        match self {
            Self::Grpc(path, json) => match cluster.rpc(1, login, path, json) {
                Ok(json) => unless(json, &["REASON_DENIED", "GROUND_TOPIC_DENIED"]),
                Err(status) if status.code() == Code::Unauthenticated => Outcome::Unauthenticated,
                Err(status) if status.code() == Code::PermissionDenied => Outcome::Denied,
                Err(status) => {
                    assert_ne!(status.code(), Code::Unimplemented, "{path}");
                    Outcome::Served(status.message().to_owned())
                }
            },
            Self::Kafka(_, call) => {
                let mut kafka = cluster.kafka_stranger(1);
                if let Some(code) = login.map(|login| kafka.plain(login)) {
                    let known = [ErrorCode::NONE, ErrorCode::SASL_AUTHENTICATION_FAILED];
                    assert!(known.map(Some).contains(&code), "{code:?}");
                }
                let denials = ["ErrorCode(29)", "ErrorCode(30)", "ErrorCode(31)", "ErrorCode(53)"];
                call(&mut kafka).map_or(Outcome::Unauthenticated, |text| unless(text, &denials))
            }
            Self::Http(route, body) => match cluster.http(1, login, &rows::fill(route), body) {
                (401, _) => Outcome::Unauthenticated,
                (403, _) => Outcome::Denied,
                (_, text) => Outcome::Served(text),
            },
        }
    }
}

fn acl(right: &str, deny: bool) -> Acl {
    let words: Vec<_> = right.split(' ').collect();
    let operation = words[0].replace('_', "-").parse().expect(right);
    let kind = words[1].replace('_', "-").parse().expect(right);
    let mut acl = Acl::allow(USER, operation, kind, words.get(2).copied().unwrap_or_default());
    acl.deny = deny;
    acl
}

/// Every right there is, but for this one.
fn all_but(right: &str) -> Vec<Acl> {
    let all =
        ["all cluster", "all topic *", "all group *", "all subject *", "all transactional_id *"];
    all.map(|all| acl(all, false))
        .into_iter()
        .chain(right.split(" or ").map(|it| acl(it, true)))
        .collect()
}

fn only(rights: &[&str]) -> Vec<Acl> {
    rights.iter().map(|right| acl(right.split(" or ").next().unwrap(), false)).collect()
}

struct Trial<'a> {
    cluster: &'a Secured,
    admin: Client,
}

impl Trial<'_> {
    fn with(&self, acls: &[Acl], call: &Call) -> Outcome {
        block_on(self.admin.create_acls(acls)).unwrap();
        let outcome = call.attempt(self.cluster, Some((USER, &password(USER))));
        block_on(self.admin.delete_acls(acls)).unwrap();
        outcome
    }

    /// What is wrong with how the row's rights are enforced.
    fn faults(&self, Row(call, guard): &Row) -> Vec<String> {
        let mut faults = Vec::new();
        let mut expect = |case: &str, acls: Vec<Acl>, is_right: &dyn Fn(&Outcome) -> bool| {
            let outcome = self.with(&acls, call);
            if !is_right(&outcome) {
                faults.push(format!("{} with {case}: {outcome:?}", call.name()));
            }
        };
        let is_served = |outcome: &Outcome| matches!(outcome, Outcome::Served(_));
        match *guard {
            Guard::Open | Guard::Login => expect("no right", Vec::new(), &is_served),
            Guard::Needs(rights) => {
                let is_denied = |outcome: &Outcome| *outcome == Outcome::Denied;
                expect("no right", Vec::new(), &is_denied);
                for right in rights {
                    expect(&format!("all but {right}"), all_but(right), &is_denied);
                }
                expect("just enough", only(rights), &is_served);
            }
            Guard::Hides(rights, text) => {
                let shows = |wanted| move |outcome: &Outcome| matches!(outcome, Outcome::Served(it) if it.contains(text) == wanted);
                for right in rights {
                    expect(&format!("all but {right}"), all_but(right), &shows(false));
                }
                expect("just enough", only(rights), &shows(true));
            }
        }
        faults
    }
}

fn faults_without_identity(cluster: &Secured, Row(call, guard): &Row) -> Vec<String> {
    let is_open = matches!(guard, Guard::Open);
    // A Kafka connection ends at a failed login, so not even what is open can follow one.
    let is_open_after_failure = is_open && !matches!(call, Call::Kafka(..));
    let cases = [(None, is_open), (Some((ADMIN, "a guess")), is_open_after_failure)];
    let faults = cases.into_iter().filter_map(|(login, is_served)| {
        let outcome = call.attempt(cluster, login);
        let is_right = match is_served {
            true => matches!(outcome, Outcome::Served(_)),
            false => outcome == Outcome::Unauthenticated,
        };
        (!is_right).then(|| format!("{} as {login:?}: {outcome:?}", call.name()))
    });
    faults.collect()
}

#[test]
fn every_request_has_a_row() {
    let rpcs = RPCS.iter().map(|(path, _)| path.clone());
    let requests = ApiKey::ALL.iter().map(|key| format!("Kafka {key:?}"));
    let routes =
        asof_node::http_routes().into_iter().map(|(method, path)| format!("{method} {path}"));
    let served: BTreeSet<_> = rpcs.chain(requests).chain(routes).collect();
    let listed: BTreeSet<_> = rows::all().iter().map(|row| row.0.name()).collect();
    let odd: Vec<_> = served.symmetric_difference(&listed).collect();
    assert!(odd.is_empty(), "served without a row in rows/, or listed and not served: {odd:#?}");
}

#[test]
fn every_request_is_guarded_as_its_row_says() {
    let cluster = &Secured::start(1, &[]);
    cluster.add_user(USER, &[]);
    rows::furnish(cluster);
    let rows = rows::all();
    // A failed login takes a moment on purpose, so they overlap.
    let mut faults: Vec<_> = thread::scope(|scope| {
        let check = |rows: &[Row]| -> Vec<_> {
            rows.iter().flat_map(|row| faults_without_identity(cluster, row)).collect()
        };
        let threads: Vec<_> =
            rows.chunks(16).map(|rows| scope.spawn(move || check(rows))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let trial = Trial { cluster, admin: cluster.client(1, ADMIN) };
    faults.extend(rows.iter().flat_map(|row| trial.faults(row)));
    assert!(faults.is_empty(), "{faults:#?}");
}
