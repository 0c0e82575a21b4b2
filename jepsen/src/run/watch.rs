//! What the harness demands of a cluster, and waits for.
//!
//! Invariant: every wait is on a condition and has one generous bound. It ends
//! in a violation that says what was last seen, or at once if a node has crashed.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use asof_proto::v1::{CreateTopicRequest, PartitionStatus, StatusResponse};
use futures_util::future::{join_all, select_ok, try_join_all};
use tokio::{runtime::Runtime, time::sleep};

use super::{
    Options, TOPIC, TRIMMED_TOPIC, Violation,
    pinned::{Patience, Pinned},
    recorder::Recorder,
    testbed::Testbed,
    venue::Processes,
    workload::Load,
};
use crate::{
    check::Anomaly,
    history::{Note, Reply, Step},
    schedule::{Order, World, check_settled},
    trail,
    workloads::{Company, Venue},
};

const POLL: Duration = Duration::from_millis(40);
const ANSWER: Duration = Duration::from_secs(3);
/// The first wait for a probing write. It grows, for the sake of slow machines.
const PROBE: Duration = Duration::from_millis(500);
/// A cut may unseat a group's leader once, and balancing may move it once more.
const CALM_ELECTIONS: u32 = 2;

pub struct Watch<'a> {
    runtime: &'a Runtime,
    nodes: Vec<Pinned>,
    /// Not counting the trimmed one, which follows them.
    partitions: u32,
    patience: Duration,
    company: Company,
    venue: Arc<dyn Venue>,
}

impl<'a> Watch<'a> {
    pub fn new(runtime: &'a Runtime, load: &Load, patience: Duration) -> Result<Self> {
        let _entered = runtime.enter();
        let nodes = (1..=load.addresses.len() as u32).map(|id| Pinned::new(id, load));
        Ok(Self {
            runtime,
            nodes: nodes.collect::<Result<_>>()?,
            partitions: load.partitions,
            patience,
            company: load.company.clone(),
            venue: Processes::reach(load)?,
        })
    }

    /// Waits for the cluster to form, and creates the topics. Returns each partition's replicas.
    pub fn set_up(&self, testbed: &mut Testbed<'_>, options: &Options) -> Result<Vec<Vec<u32>>> {
        self.health(testbed)?;
        let mut replicas = Vec::new();
        for (request_id, name, partitions) in
            [(1, TOPIC, options.partitions), (2, TRIMMED_TOPIC, 1)]
        {
            let request = CreateTopicRequest {
                name: name.into(),
                partitions: Some(partitions),
                replicas: Some(options.replicas),
                timeout_ms: ANSWER.as_millis() as u32,
                request_id,
                ..Default::default()
            };
            let routes =
                self.until(testbed, Anomaly::NoProgress, "a topic was not created", async || {
                    self.nodes[0].create_topic(request.clone()).await?;
                    Ok(self.nodes[0].describe(name, ANSWER).await?.routes)
                })?;
            replicas.extend(routes.into_iter().map(|route| route.replicas));
        }
        for request in self.company.topics(ANSWER.as_millis() as u32) {
            let create = async || self.nodes[0].create_topic(request.clone()).await;
            self.until(testbed, Anomaly::NoProgress, "a topic was not created", create)?;
        }
        self.health(testbed)?;
        Ok(replicas)
    }

    /// Every workload succeeds once more.
    pub fn feats(&self, testbed: &mut Testbed<'_>, recorder: &Recorder) -> Result<()> {
        recorder.await_feats();
        self.company.await_feats();
        self.until(testbed, Anomaly::NoProgress, "a workload achieved nothing", async || {
            let (plain, others) = (recorder.awaited_feats(), self.company.awaited_feats());
            ensure!(plain.is_empty() && others.is_empty(), "{plain:?} {others:?}");
            Ok(())
        })
    }

    /// The workloads that have their own checkers make their final reads.
    pub fn finish_workloads(&self, testbed: &mut Testbed<'_>) -> Result<()> {
        self.until(testbed, Anomaly::NoProgress, "a workload could not finish", async || {
            let reads = self.company.clone().finish(self.venue.clone(), rand::random());
            reads.await.map_err(anyhow::Error::msg)
        })
    }

    /// Each partition's leader.
    pub fn leaders(&self, testbed: &mut Testbed<'_>) -> Result<Vec<u32>> {
        self.until(testbed, Anomaly::NoProgress, "a whole cluster lacks a leader", async || {
            self.leaders_seen_by(&self.nodes[0]).await
        })
    }

    /// These nodes have finished starting.
    pub fn started(&self, testbed: &mut Testbed<'_>, ids: &[u32]) -> Result<()> {
        self.until(testbed, Anomaly::NoProgress, "a node did not start", async || {
            let nodes = self.nodes.iter().filter(|node| ids.contains(&node.node));
            try_join_all(nodes.map(|node| node.status(false, ANSWER))).await.map(drop)
        })
    }

    /// With every disk full, a write is refused for that reason.
    pub fn refusal_when_full(&self, testbed: &mut Testbed<'_>) -> Result<()> {
        self.until(testbed, Anomaly::NotFrozen, "full disks refused no write", async || match self
            .nodes[0]
            .append(0, 1, false, Patience::Stated(PROBE))
            .await
        {
            Step::Fail { error, .. } if error.starts_with("DiskFull") => Ok(()),
            other => bail!("{other:?}"),
        })
    }

    /// Every node finds every replica current.
    pub fn health(&self, testbed: &mut Testbed<'_>) -> Result<()> {
        self.until(testbed, Anomaly::NoProgress, "the cluster did not become healthy", async || {
            let asking = self.nodes.iter().map(async |node| {
                let status = node
                    .status(false, ANSWER)
                    .await
                    .with_context(|| format!("node {}", node.node))?;
                ensure!(status.healthy, "node {} says {}", node.node, complaints(&status));
                Ok(())
            });
            try_join_all(asking).await.map(drop)
        })
    }

    /// The cluster takes an order. One that is not due is given once, whatever comes of it.
    pub fn order(
        &self,
        testbed: &mut Testbed<'_>,
        world: &World,
        via: u32,
        order: Order,
    ) -> Result<()> {
        let partitions = (0..).zip(world.replicas()).map(|(p, nodes)| match p < self.partitions {
            true => (TOPIC, p, nodes.as_slice()),
            false => (TRIMMED_TOPIC, 0, nodes.as_slice()),
        });
        for request in order.requests(self.nodes.len() as u32, partitions) {
            self.until(
                testbed,
                Anomaly::NoProgress,
                &format!("{request:?} was not taken"),
                async || {
                    let answer = self.nodes[via as usize - 1].order(request.clone(), ANSWER).await;
                    if order.is_due(world) { answer } else { Ok(()) }
                },
            )?;
        }
        Ok(())
    }

    /// Every move has ended.
    pub fn settled(&self, testbed: &mut Testbed<'_>, via: u32) -> Result<()> {
        self.until(testbed, Anomaly::NoProgress, "the moves did not end", async || {
            let listed = self.nodes[via as usize - 1].list_nodes(ANSWER).await?;
            check_settled(&listed).map_err(anyhow::Error::msg)
        })
    }

    /// Every node has checked all its files, and none is left damaged.
    pub fn repair(&self, testbed: &mut Testbed<'_>) -> Result<()> {
        self.health(testbed)?;
        self.until(testbed, Anomaly::Unrepaired, "verifying the files failed", async || {
            let reports = self.nodes[0].verify(self.patience).await?;
            let sound = reports.iter().filter(|report| report.done && report.problems.is_empty());
            ensure!(sound.count() == self.nodes.len(), "{reports:?}");
            Ok(())
        })?;
        self.health(testbed)
    }

    /// Every partition that surely has a quorum commits a new batch, through any running node.
    pub fn commits(&self, testbed: &mut Testbed<'_>, world: &World) -> Result<()> {
        let running = world.running();
        let commit = async |partition: u32, wait: Duration| {
            let nodes = self.nodes.iter().filter(|node| running.contains(&node.node));
            let attempts = (0..).zip(nodes).map(|(nth, node)| {
                Box::pin(async move {
                    sleep(POLL * nth).await;
                    let outcome = node.append(partition, 1, false, Patience::Stated(wait)).await;
                    if matches!(outcome, Step::Ok(_)) { Ok(()) } else { Err(()) }
                })
            });
            select_ok(attempts).await.is_ok()
        };
        let mut wait = PROBE;
        let mut waiting: Vec<u32> =
            (0..=self.partitions).filter(|&p| world.surely_live(p)).collect();
        self.until(
            testbed,
            Anomaly::NoProgress,
            "no write committed despite a quorum",
            async || {
                let mut committed =
                    join_all(waiting.iter().map(|&p| commit(p, wait))).await.into_iter();
                wait = ANSWER.min(wait + PROBE);
                waiting.retain(|_| committed.next() == Some(false));
                ensure!(waiting.is_empty(), "partitions {waiting:?}");
                Ok(())
            },
        )
    }

    /// The tailing consumers receive all that has been acknowledged so far.
    pub fn consumers(&self, testbed: &mut Testbed<'_>, recorder: &Recorder) -> Result<()> {
        let ends: Vec<u64> = (0..self.partitions).map(|p| recorder.acknowledged_end(p)).collect();
        self.until(testbed, Anomaly::NoProgress, "a consumer did not catch up", async || {
            for (partition, &end) in (0..).zip(&ends) {
                let reached = recorder.polled_end(partition);
                ensure!(reached >= end, "partition {partition} is read to {reached} of {end}");
            }
            Ok(())
        })
    }

    /// Another node finds that `old` leads nothing, and that nothing is frozen.
    pub fn replaced(&self, testbed: &mut Testbed<'_>, old: u32) -> Result<()> {
        let witness = self.nodes.iter().find(|node| node.node != old).context("no other node")?;
        self.until(
            testbed,
            Anomaly::NoProgress,
            &format!("node {old} was not replaced"),
            async || {
                let leaders = self.leaders_seen_by(witness).await?;
                ensure!(!leaders.contains(&old), "the leaders are {leaders:?}");
                Ok(())
            },
        )
    }

    /// No group holds more than a couple of elections in this much time.
    pub fn calm(&self, testbed: &mut Testbed<'_>, duration: Duration) -> Result<()> {
        let before = testbed.elections()?;
        ensure!(
            !before.is_empty(),
            "cannot count elections: the nodes' logs have no `leading` line"
        );
        thread::sleep(duration);
        for (group, total) in testbed.elections()? {
            let count = total - before.get(&group).unwrap_or(&0);
            let message = format!("group {group} had {count} new leaders in {duration:?}");
            ensure!(count <= CALM_ELECTIONS, Violation(Anomaly::ElectionStorm, message));
        }
        Ok(())
    }

    /// Reads every partition whole from each of its replicas, and the group's pointers.
    pub fn final_reads(&self, testbed: &mut Testbed<'_>, replicas: &[Vec<u32>]) -> Result<()> {
        for node in &self.nodes {
            let held = || (0..).zip(replicas).filter(|(_, holders)| holders.contains(&node.node));
            self.until(testbed, Anomaly::NoProgress, "a final read failed", async || {
                try_join_all(held().map(async |(partition, _)| {
                    let mut last = node.final_read(partition, self.patience).await;
                    if let Step::Ok(Reply::Retained { .. }) = last {
                        // The refusal names this replica's own start.
                        last = node.read(partition, 0, Some(1), ANSWER).await;
                    } else if matches!(last, Step::Ok(_)) && partition < self.partitions {
                        last = node.pointer(partition, ANSWER).await;
                    }
                    ensure!(
                        matches!(last, Step::Ok(_)),
                        "partition {partition} on node {}: {last:?}",
                        node.node
                    );
                    Ok(())
                }))
                .await
            })?;
        }
        Ok(())
    }

    /// Waits for the relay to deliver everything, and reads every audit trail.
    pub fn trails(&self, testbed: &mut Testbed<'_>, recorder: &Recorder) -> Result<()> {
        let node = &self.nodes[0];
        let reads =
            self.until(testbed, Anomaly::NoProgress, "the relay did not catch up", async || {
                trail::final_reads(&node.status(true, ANSWER).await?).map_err(anyhow::Error::msg)
            })?;
        for request in reads {
            let read = async || node.trail(request.clone(), self.patience).await;
            let entries =
                self.until(testbed, Anomaly::NoProgress, "a trail could not be read", read)?;
            recorder.note(Note::Trail { name: request.topic, lane: request.partition, entries });
        }
        Ok(())
    }

    async fn leaders_seen_by(&self, node: &Pinned) -> Result<Vec<u32>> {
        let status = node.status(true, ANSWER).await?;
        let ours = status
            .partitions
            .iter()
            .filter(|partition| [TOPIC, TRIMMED_TOPIC].contains(&partition.topic.as_str()));
        let leaders: Vec<u32> = ours.filter_map(|partition| partition.leader).collect();
        ensure!(leaders.len() == self.partitions as usize + 1, "{}", complaints(&status));
        Ok(leaders)
    }

    fn until<T>(
        &self,
        testbed: &mut Testbed<'_>,
        anomaly: Anomaly,
        what: &str,
        mut attempt: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + self.patience;
        loop {
            testbed.expect_no_exit()?;
            match self.runtime.block_on(attempt()) {
                Ok(found) => return Ok(found),
                Err(_) if Instant::now() < deadline => thread::sleep(POLL),
                Err(last) => bail!(Violation(
                    anomaly,
                    format!("{what} within {:?}: {last:#}", self.patience)
                )),
            }
        }
    }
}

fn complaints(status: &StatusResponse) -> String {
    let describe = |group: &PartitionStatus| {
        let replicas =
            group.replicas.iter().map(|r| format!("{} {:?} at {}", r.node, r.state(), r.end));
        let name = match group.topic.as_str() {
            "" => "metadata".into(),
            topic => format!("{topic}/{}", group.partition),
        };
        let leader = group.leader.map_or("frozen".into(), |leader| format!("led by {leader}"));
        format!("{name} {leader} ({})", replicas.collect::<Vec<_>>().join(", "))
    };
    status.metadata.iter().chain(&status.partitions).map(describe).collect::<Vec<_>>().join("; ")
}
