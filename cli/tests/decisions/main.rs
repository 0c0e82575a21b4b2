//! Workers and their decisions, on real processes.

#[path = "../support/mod.rs"]
mod support;

mod delivery;
mod gate;
mod lineage;
mod pipe;
mod records;
mod worker;

use asof_client::{Client, Decision};
use asof_proto::v1::{
    DecideRequest, DecisionId, Output, Reason, Record, Refusal, TakeRequest, TakeResponse, Window,
    decide_response::Outcome, decisions_client::DecisionsClient,
};
use support::{Asof, Finished, Grpc, PATIENCE, TestCluster, block_on, eventually, wait_until};

/// Runs a command that must succeed, however slow the machine is.
#[track_caller]
fn run(cluster: &TestCluster, command: &str) -> Finished {
    patiently(cluster, command).ok()
}

fn patiently(cluster: &TestCluster, command: &str) -> Asof {
    match command.split_once(" -- ") {
        Some((flags, program)) => cluster.asof(&format!("{flags} --timeout 60s -- {program}")),
        None => cluster.asof(&format!("{command} --timeout 60s")),
    }
}

fn client(cluster: &TestCluster) -> Client {
    Client::builder(cluster.addresses()).timeout(PATIENCE / 2).build().unwrap()
}

/// Makes the topics `NAME`, with these values, and `NAME-out`. The group is `NAME` too.
#[track_caller]
fn stage(cluster: &TestCluster, name: &str, values: &[&str]) {
    run(cluster, &format!("topic create {name}"));
    run(cluster, &format!("topic create {name}-out"));
    cluster.grpc(1).commit(name, 0, values);
}

/// What a topic's first partition holds once the decisions so far are delivered.
#[track_caller]
fn delivered(cluster: &TestCluster, topic: &str) -> Vec<String> {
    block_on(client(cluster).await_delivery_to([topic])).unwrap();
    run(cluster, &format!("consume {topic} --partition 0 --to-end")).lines()
}

#[track_caller]
fn pointer(cluster: &TestCluster, group: &str) -> Option<u64> {
    let pointers = block_on(client(cluster).group_pointers(group)).unwrap();
    pointers.first().map(|pointer| pointer.offset.0)
}

#[track_caller]
fn history(cluster: &TestCluster, group: &str) -> Vec<Decision> {
    let (client, mut decisions, mut start) = (client(cluster), Vec::new(), 0);
    loop {
        let page = block_on(client.decisions(group, start)).unwrap();
        decisions.extend(page.decisions);
        start = page.next;
        if start >= page.end {
            return decisions;
        }
    }
}

/// A group's decisions reach `asof.decisions` some time after their outputs are delivered.
#[track_caller]
fn wait_for_archive(cluster: &TestCluster, group: &str) {
    let id = history(cluster, group).last().unwrap().id;
    wait_until("it is archived", || cluster.grpc(1).end("asof.decisions", id.shard) > id.number);
}

fn output(topic: &str, value: &str) -> Output {
    let record = Record { value: Some(value.to_owned().into()), ..Record::default() };
    Output { topic: topic.into(), partition: None, record: Some(record) }
}

fn decision(window: &Window, outputs: Vec<Output>) -> DecideRequest {
    DecideRequest { window: Some(window.clone()), outputs, timeout_ms: 30_000, ..<_>::default() }
}

/// `window`, over other offsets.
fn moved(window: &Window, start: u64, end: u64) -> Window {
    let span = window.span.clone().map(|span| asof_proto::v1::Span { start, end, ..span });
    Window { span, ..window.clone() }
}

/// A request for the records of `name`, as the group of that name, with a lease that never runs out.
fn taking(name: &str, worker: &str) -> TakeRequest {
    TakeRequest {
        group: name.into(),
        topics: vec![name.into()],
        worker: worker.into(),
        lease_ms: 3_600_000,
        wait_ms: 1,
        timeout_ms: 30_000,
        ..TakeRequest::default()
    }
}

fn refusal_in(status: &tonic::Status) -> Refusal {
    Refusal::from_status(status).unwrap_or_else(|| panic!("{status:?}"))
}

/// Repeats `attempt` while it is refused for a reason that passes.
#[track_caller]
fn once_served<T>(mut attempt: impl FnMut() -> Result<T, Refusal>) -> Result<T, Refusal> {
    eventually("the coordinator serves it", || match attempt() {
        Err(why) if matches!(why.reason(), Reason::Frozen | Reason::Busy) => Err(why),
        answer => Ok(answer),
    })
}

/// The API for workers, as other languages have it.
impl Grpc {
    fn decisions(&self) -> DecisionsClient<tonic::transport::Channel> {
        DecisionsClient::new(self.channel.clone())
    }

    #[track_caller]
    fn try_take(&self, request: &TakeRequest) -> Result<TakeResponse, Refusal> {
        once_served(|| {
            let taken = block_on(self.decisions().take(request.clone()));
            taken.map(tonic::Response::into_inner).map_err(|status| refusal_in(&status))
        })
    }

    #[track_caller]
    fn take(&self, request: &TakeRequest) -> Window {
        eventually("there is a window", || self.try_take(request).unwrap().window.ok_or(()))
    }

    /// Being superseded counts as a refusal.
    #[track_caller]
    fn decide_once(&self, request: &DecideRequest) -> Result<DecisionId, Refusal> {
        let answer = block_on(self.decisions().decide(request.clone()));
        match answer.map_err(|status| refusal_in(&status))?.into_inner().outcome.unwrap() {
            Outcome::Decided(id) => Ok(id),
            Outcome::Superseded(why) => Err(why),
        }
    }

    #[track_caller]
    fn decide(&self, request: &DecideRequest) -> Result<DecisionId, Refusal> {
        once_served(|| self.decide_once(request))
    }
}

#[test]
fn the_gate() {
    let cluster = TestCluster::start(1);
    gate::a_window_must_start_at_the_pointer_and_be_committed(&cluster);
    gate::a_zombie_is_fenced(&cluster);
    gate::a_decision_that_is_sent_again_counts_once(&cluster);
    gate::one_output_that_is_not_admitted_refuses_the_whole_decision(&cluster);
    gate::malformed_requests_are_told_why(&cluster);
    gate::nothing_moves_a_decided_pointer_unrecorded(&cluster);
    gate::a_worker_never_jumps_over_removed_records(&cluster);
}

#[test]
fn what_is_recorded() {
    let cluster = TestCluster::start(1);
    records::a_decision_says_what_it_read_and_where_its_outputs_went(&cluster);
    records::giving_up_copies_the_window_to_the_dead_letter_topic(&cluster);
    records::outputs_are_mirrored_where_that_is_required(&cluster);
    records::outputs_have_the_kind_of_time_that_their_topic_gives(&cluster);
    records::a_producer_cannot_forge_an_origin(&cluster);
    records::a_restored_group_goes_on_where_it_was(&cluster);
    records::only_the_cluster_writes_the_archive_and_its_owner_may_trim_it(&cluster);
}

#[test]
fn workers_and_pipes() {
    let cluster = TestCluster::start(1);
    worker::a_held_window_keeps_its_lease_and_a_dropped_one_does_not(&cluster);
    worker::a_window_can_be_decided_in_parts(&cluster);
    worker::partitions_take_turns(&cluster);
    pipe::any_program_is_a_worker(&cluster);
    pipe::a_failure_stops_it_and_decides_nothing(&cluster);
    pipe::only_the_records_that_fail_alone_are_given_up_on(&cluster);
    pipe::a_pipe_that_is_paused_mid_window_comes_back_a_zombie(&cluster);
    pipe::a_group_shows_the_worker_that_has_a_window(&cluster);
    pipe::the_benchmark_checks_what_it_counts(&cluster);
}
