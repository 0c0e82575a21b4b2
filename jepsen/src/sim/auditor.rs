//! A client that has the topic mirrored and keeps changing its trail, and the trails' final reads.
//!
//! Invariant: a partition is noted as required to be mirrored only after the alter has returned.

use std::sync::Arc;

use asof_node::{Caller, Node};
use futures_util::TryStreamExt;
use rand::RngExt;

use super::{Simulation, TOPIC, Violation, client::Client, net::CLIENTS, workload::Habits};
use crate::{
    check::Anomaly,
    history::Note,
    trail::{self, Change},
};

const WAIT_MS: u32 = 1_500;

pub async fn change_trails(mut habits: Habits) {
    loop {
        habits.net.sleep(CLIENTS, habits.dice.random_range(50..1200)).await;
        let change = Change::random(&mut habits.dice, TOPIC, WAIT_MS);
        habits.any_node().change_trail(change, habits.setup.partitions).await;
    }
}

impl Client {
    /// Says whether it succeeded.
    async fn change_trail(&self, change: Change, partitions: u32) -> bool {
        let requires = matches!(change, Change::Require(_));
        let send = |node: Arc<Node>| async move {
            match change {
                Change::Create(request) => node.create_topic(&Caller::ANONYMOUS, request).await,
                Change::Grow(request) | Change::Require(request) => {
                    node.alter_topic(&Caller::ANONYMOUS, request).await
                }
            }
        };
        let succeeded = matches!(self.call(WAIT_MS, send).await, Ok(Ok(_)));
        if succeeded && requires {
            (0..partitions)
                .for_each(|partition| self.recorder.note(Note::AuditRequired { partition }));
        }
        succeeded
    }
}

impl Simulation {
    /// Has one node turn `audit.required` on, until it says that it has.
    pub fn require_audit(&mut self, node: u32) -> Result<(), Violation> {
        self.until(Anomaly::NoProgress, "audit.required was not turned on", |sim| {
            let (client, partitions) = (sim.client(node), sim.cluster.setup.partitions);
            let change = Change::require(TOPIC, trail::TRAILS[0], WAIT_MS);
            let succeeded =
                sim.wait(async move { client.change_trail(change, partitions).await })?;
            Ok(succeeded.then_some(()).ok_or(format!("by node {node}")))
        })
    }

    /// The leader of the metadata group, as `witness` sees it.
    pub fn metadata_leader(&mut self, witness: u32) -> Result<u32, Violation> {
        self.until(Anomaly::NoProgress, "the metadata group lacks a leader", |sim| {
            let leader =
                sim.status(witness)?.map(|status| status.metadata.and_then(|it| it.leader));
            Ok(leader.and_then(|leader| leader.ok_or(format!("says node {witness}"))))
        })
    }

    /// Waits for the relay to deliver everything, and reads every trail.
    pub(super) fn read_trails(&mut self) -> Result<(), Violation> {
        let reads = self.until(Anomaly::NoProgress, "the relay did not catch up", |sim| {
            Ok(sim.status(1)?.and_then(|status| trail::final_reads(&status)))
        })?;
        for request in reads {
            let entries = self.until(Anomaly::NoProgress, "a trail could not be read", |sim| {
                let request = request.clone();
                sim.ask(1, |node| async move {
                    let responses =
                        async { node.read(&Caller::ANONYMOUS, request).await?.try_collect().await };
                    let responses: Result<Vec<_>, _> = responses.await;
                    let responses = responses.map_err(|refusal| refusal.to_string())?;
                    let records = responses.iter().flat_map(|response| &response.records);
                    Ok(records.map(|it| trail::identify(it, |_, partition| partition)).collect())
                })
            })?;
            self.recorder.note(Note::Trail {
                name: request.topic,
                lane: request.partition,
                entries,
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        history::Step,
        schedule::{Action, Cut},
        sim::{Setup, simulate},
    };

    #[test]
    fn a_node_that_cannot_hear_of_audit_required_writes_nothing_unmirrored() {
        let mut setup = Setup::new(11);
        (setup.nodes, setup.replicas, setup.partitions) = (3, 3, 3);
        (setup.mirrors, setup.churns_topics, setup.forms_in_a_storm) = (false, false, false);
        let outcome = simulate(setup, |sim| {
            sim.stop_clients();
            let (keeper, leaders) = (sim.metadata_leader(1)?, sim.leaders(1)?);
            let (partition, leader) = (0..).zip(leaders).find(|&(_, node)| node != keeper).unwrap();
            // It still reaches the partition's leader, and no longer the metadata's.
            let stale = 6 - keeper - leader;
            let links = vec![(keeper, stale), (stale, keeper)];
            sim.act([Action::Cut(Cut::Refuse, links), Action::Hold(3000)])?;
            sim.commit(stale, partition)?;
            sim.require_audit(leader)?;
            let (_, outcome) = sim.append(stale, partition, 1500)?;
            let is_fenced =
                matches!(&outcome, Step::Fail { error, .. } if error.contains("settings changed"));
            assert!(is_fenced, "{outcome:?}");
            sim.commit(leader, partition).map(drop)
        });
        let verdict = outcome.unwrap().verdict;
        assert!(verdict.passed() && verdict.evidence.audit_entries > 0, "{verdict}");
    }
}
