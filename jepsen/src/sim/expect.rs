//! What a script can ask of a simulated cluster, and demand of it.
//!
//! Invariant: every wait is on a condition and has one generous bound. It ends in a violation
//! that says what was last seen, or at once if a node has crashed.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use asof_node::{Caller, Node};
use asof_proto::{GroupId, v1};
use futures_util::{
    FutureExt, StreamExt,
    future::{join_all, select_ok},
};

use super::{Simulation, TOPIC, Violation, client::Client};
use crate::{
    check::Anomaly,
    history::{Reply, Step, Value},
};

/// How long the cluster may take over anything that it must do.
pub const PATIENCE_MS: u64 = 20_000;
const POLL_MS: u64 = 50;
pub const ANSWER_MS: u32 = 3_000;
const PROBE_MS: u32 = 500;
/// A cut may unseat a group's leader once, and the election that follows may split once.
const CALM_TERMS: u64 = 2;

/// What an attempt found, or why it must be made again.
pub(super) type Attempt<T> = Result<Result<T, String>, Violation>;

impl Simulation {
    /// Sends one record to one node, once, and waits that long for the outcome.
    pub fn append(
        &mut self,
        node: u32,
        partition: u32,
        wait_ms: u32,
    ) -> Result<(Value, Step), Violation> {
        let (client, value) = (self.client(node), self.recorder.value(false));
        self.wait(
            async move { (value, client.append(partition, vec![value], wait_ms, wait_ms).await) },
        )
    }

    /// Sends new records to one node until one is acknowledged, and returns that one.
    pub fn commit(&mut self, node: u32, partition: u32) -> Result<Value, Violation> {
        self.until(Anomaly::NoProgress, "no write committed", |sim| {
            Ok(match sim.append(node, partition, PROBE_MS)? {
                (value, Step::Ok(_)) => Ok(value),
                (_, outcome) => Err(format!("{outcome:?}")),
            })
        })
    }

    /// Asks one node, once, for the exact end offset.
    pub fn end(&mut self, node: u32, partition: u32) -> Result<Step, Violation> {
        let client = self.client(node);
        self.wait(async move { client.end(partition, PROBE_MS).await })
    }

    /// Reads a stated range from one node, once.
    pub fn read(
        &mut self,
        node: u32,
        partition: u32,
        from: u64,
        until: u64,
    ) -> Result<Step, Violation> {
        let client = self.client(node);
        self.wait(async move { client.read(partition, from, Some(until), ANSWER_MS).await })
    }

    /// Has one node trim all but the last `keep` records, until it says that it has.
    pub fn trim(&mut self, node: u32, partition: u32, keep: u64) -> Result<(), Violation> {
        self.until(Anomaly::NoProgress, "no trim was acknowledged", |sim| {
            let client = sim.client(node);
            let is_trimmed = sim.wait(async move { client.trim(partition, keep).await })?;
            Ok(is_trimmed.then_some(()).ok_or(format!("by node {node}")))
        })
    }

    /// Each partition's leader, once `witness` knows them all.
    pub fn leaders(&mut self, witness: u32) -> Result<Vec<u32>, Violation> {
        self.until(Anomaly::NoProgress, "a partition lacks a leader", |sim| {
            sim.leaders_now(witness)
        })
    }

    /// Demands that a node stops by itself.
    pub fn expect_exit(&mut self, node: u32) -> Result<(), Violation> {
        let has_stopped =
            self.cluster.run_until(PATIENCE_MS, |cluster| !cluster.machine(node).is_up())?;
        has_stopped
            .then_some(())
            .ok_or_else(|| Violation(Anomaly::NoProgress, format!("node {node} did not stop")))
    }

    /// Waits for the cluster to form, and creates the topic. Returns each partition's replicas.
    pub(super) fn create_topic(&mut self) -> Result<Vec<Vec<u32>>, Violation> {
        self.expect_health()?;
        let request = v1::CreateTopicRequest {
            name: TOPIC.into(),
            partitions: Some(self.cluster.setup.partitions),
            replicas: Some(self.cluster.setup.replicas),
            timeout_ms: ANSWER_MS,
            request_id: 1,
            ..Default::default()
        };
        let status = self.until(Anomaly::NoProgress, "the topic was not created", |sim| {
            let request = request.clone();
            sim.ask(1, |node| async move {
                node.create_topic(&Caller::ANONYMOUS, request)
                    .await
                    .map_err(|error| error.to_string())?;
                node.status(&Caller::ANONYMOUS, v1::StatusRequest { all: true })
                    .await
                    .map_err(|error| error.to_string())
            })
        })?;
        let nodes =
            |partition: &v1::PartitionStatus| partition.replicas.iter().map(|r| r.node).collect();
        Ok(status.partitions.iter().map(nodes).collect())
    }

    /// Every node finds every replica current.
    pub(super) fn expect_health(&mut self) -> Result<(), Violation> {
        self.until(Anomaly::NoProgress, "the cluster did not become healthy", |sim| {
            for node in sim.nodes() {
                match sim.status(node)? {
                    Ok(status) if status.healthy => {}
                    Ok(status) => {
                        return Ok(Err(format!("node {node} says {}", describe(&status))));
                    }
                    Err(error) => return Ok(Err(error)),
                }
            }
            Ok(Ok(()))
        })
    }

    /// Every node has checked all its files, and none is left damaged.
    pub(super) fn expect_repair(&mut self) -> Result<(), Violation> {
        self.expect_health()?;
        self.until(Anomaly::Unrepaired, "verifying the files failed", |sim| {
            sim.ask(1, |node| async move {
                let reports = node
                    .verify(&Caller::ANONYMOUS)
                    .expect("no credentials are required")
                    .collect::<Vec<_>>()
                    .await
                    .pop()
                    .unwrap_or_default()
                    .nodes;
                let is_sound =
                    |report: &v1::NodeVerification| report.done && report.problems.is_empty();
                (!reports.is_empty() && reports.iter().all(is_sound))
                    .then_some(())
                    .ok_or(format!("{reports:?}"))
            })
        })?;
        self.expect_health()
    }

    /// Every partition that surely has a quorum commits a new batch, through any running node.
    pub(super) fn expect_commits(&mut self) -> Result<(), Violation> {
        let partitions = 0..self.cluster.setup.partitions;
        let mut waiting: Vec<u32> = partitions.filter(|&p| self.world.surely_live(p)).collect();
        self.until(Anomaly::NoProgress, "no write committed despite a quorum", |sim| {
            let attempt = |client: Client, partition| async move {
                let values = vec![client.recorder.value(false)];
                let outcome = client.append(partition, values, PROBE_MS, PROBE_MS).await;
                matches!(outcome, Step::Ok(_)).then_some(()).ok_or(())
            };
            let through_any = |&partition: &u32| {
                let attempts = sim
                    .world
                    .running()
                    .into_iter()
                    .map(|n| attempt(sim.client(n), partition).boxed());
                select_ok(attempts).map(move |first| first.is_err().then_some(partition))
            };
            waiting = sim
                .wait(join_all(waiting.iter().map(through_any)))?
                .into_iter()
                .flatten()
                .collect();
            Ok(waiting.is_empty().then_some(()).ok_or(format!("partitions {waiting:?}")))
        })
    }

    /// Another node finds that `old` leads nothing, and that nothing is frozen.
    pub(super) fn expect_replaced(&mut self, old: u32) -> Result<(), Violation> {
        let witness = old % self.cluster.setup.nodes + 1;
        self.until(Anomaly::NoProgress, &format!("node {old} was not replaced"), |sim| {
            Ok(sim.leaders_now(witness)?.and_then(|leaders| {
                (!leaders.contains(&old))
                    .then_some(())
                    .ok_or(format!("the leaders are {leaders:?}"))
            }))
        })
    }

    /// No group spends more than a couple of terms in this much time.
    pub(super) fn expect_calm(&mut self, ms: u64) -> Result<(), Violation> {
        let before = self.terms();
        self.cluster.run_until(ms, |_| false)?;
        for (group, term) in self.terms() {
            let spent = term - before.get(&group).unwrap_or(&term);
            if spent > CALM_TERMS {
                let message = format!("group {group} spent {spent} terms in {ms} ms");
                return Err(Violation(Anomaly::ElectionStorm, message));
            }
        }
        Ok(())
    }

    /// Reads again if a write whose sender has left commits meanwhile.
    pub(super) fn read_every_replica(&mut self) -> Result<(), Violation> {
        for (partition, nodes) in (0..).zip(self.replicas.clone()) {
            self.until(Anomaly::NoProgress, "the final reads failed", |sim| {
                let before = sim.end(1, partition)?;
                for &node in &nodes {
                    if let Err(why) = sim.read_replica(node, partition)? {
                        return Ok(Err(format!("partition {partition} on node {node}: {why}")));
                    }
                }
                let after = sim.end(1, partition)?;
                let is_still = matches!(after, Step::Ok(_)) && after == before;
                Ok(is_still.then_some(()).ok_or(format!("the end was {before:?}, then {after:?}")))
            })?;
        }
        Ok(())
    }

    /// The replica serves all that is retained, and refuses the offset before it.
    fn read_replica(&mut self, node: u32, partition: u32) -> Attempt<()> {
        let client = self.client(node);
        let outcome = self.wait(async move { client.final_read(partition, ANSWER_MS).await })?;
        if !matches!(outcome, Step::Ok(Reply::Records { .. })) {
            return Ok(Err(format!("{outcome:?}")));
        }
        let start = self.recorder.trims(partition, |trims| trims.reported);
        let Some(trimmed) = start.checked_sub(1) else { return Ok(Ok(())) };
        Ok(match self.read(node, partition, trimmed, start)? {
            Step::Fail { error, .. } if error.starts_with("OutOfRange") => Ok(()),
            outcome => Err(format!("the trimmed offset {trimmed} gives {outcome:?}")),
        })
    }

    /// The latest term of each group, on the nodes that are up.
    fn terms(&self) -> BTreeMap<GroupId, u64> {
        let mut terms = BTreeMap::new();
        for store in self.cluster.machines().iter().filter_map(|machine| machine.store()) {
            for log in store.groups().into_iter().filter_map(|group| store.group(group)) {
                let term: &mut u64 = terms.entry(log.id()).or_default();
                *term = log.vote().map_or(0, |vote| vote.term.0).max(*term);
            }
        }
        terms
    }

    fn leaders_now(&mut self, witness: u32) -> Attempt<Vec<u32>> {
        Ok(self.status(witness)?.and_then(|status| {
            let ours = status.partitions.iter().filter(|partition| partition.topic == TOPIC);
            let leaders: Vec<u32> = ours.filter_map(|partition| partition.leader).collect();
            (leaders.len() == self.replicas.len())
                .then_some(leaders)
                .ok_or_else(|| describe(&status))
        }))
    }

    pub(super) fn status(&mut self, node: u32) -> Attempt<v1::StatusResponse> {
        let request = v1::StatusRequest { all: true };
        let status = self.ask(node, move |node| async move {
            node.status(&Caller::ANONYMOUS, request).await.map_err(|e| e.to_string())
        })?;
        for report in status.iter().flat_map(|status| &status.nodes) {
            if let Some(&v1::Node { id, up: true, .. }) = report.node.as_ref() {
                self.mended.insert((id, self.cluster.machine(id).starts), report.repaired);
            }
        }
        Ok(status)
    }

    /// Calls a node, leaving no operation in the history.
    pub(super) fn ask<
        T: Send + Sync + 'static,
        F: Future<Output = Result<T, String>> + Send + 'static,
    >(
        &mut self,
        node: u32,
        method: impl FnOnce(Arc<Node>) -> F + Send + 'static,
    ) -> Attempt<T> {
        let client = self.client(node);
        let answer = self.wait(async move { client.call(ANSWER_MS, method).await })?;
        Ok(answer.unwrap_or_else(|lost| Err(format!("node {node} gave no answer: {lost:?}"))))
    }

    /// Runs a client's task, which has timeouts of its own, to its end.
    pub(super) fn wait<T: Send + Sync + 'static>(
        &mut self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Violation> {
        let result = Arc::new(OnceLock::new());
        let slot = result.clone();
        self.cluster.clients.spawn(task.map(move |output| drop(slot.set(output))));
        self.cluster.run_until(u64::MAX, |_| result.get().is_some())?;
        Ok(Arc::into_inner(result).and_then(OnceLock::into_inner).expect("the task has ended"))
    }

    pub(super) fn until<T>(
        &mut self,
        anomaly: Anomaly,
        what: &str,
        mut attempt: impl FnMut(&mut Self) -> Attempt<T>,
    ) -> Result<T, Violation> {
        let deadline_ms = self.cluster.trace.now_ms() + PATIENCE_MS;
        loop {
            match attempt(self)? {
                Ok(found) => return Ok(found),
                Err(_) if self.cluster.trace.now_ms() < deadline_ms => {
                    self.cluster.run_until(POLL_MS, |_| false)?
                }
                Err(last) => {
                    return Err(Violation(
                        anomaly,
                        format!("{what} within {PATIENCE_MS} ms: {last}"),
                    ));
                }
            };
        }
    }
}

fn describe(status: &v1::StatusResponse) -> String {
    let describe = |group: &v1::PartitionStatus| {
        let replicas =
            group.replicas.iter().map(|r| format!("{} {:?} at {}", r.node, r.state(), r.end));
        let replicas = replicas.collect::<Vec<_>>().join(", ");
        let leader = group.leader.map_or("frozen".into(), |leader| format!("led by {leader}"));
        match group.topic.as_str() {
            "" => format!("metadata {leader} ({replicas})"),
            topic => format!("{topic}/{} {leader} ({replicas})", group.partition),
        }
    };
    status.metadata.iter().chain(&status.partitions).map(describe).collect::<Vec<_>>().join("; ")
}
