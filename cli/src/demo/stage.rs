//! The demo's cluster, and what it has been promised so far.
//!
//! Invariant: `ledger` holds exactly the values that were acknowledged, each at
//! the index of its offset. Every check compares the nodes against it.

use std::{env, ops::Range, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use asof_client::{
    Bytes, Client, NewTopic, Offset, Outcome, PartitionOffsets, Record, Stop, StoredRecord,
};
use futures_util::TryStreamExt;

use crate::{
    output::narrate,
    sandbox::{PATIENCE, Sandbox},
};

pub const TOPIC: &str = "ledger";
pub const NODES: [u32; 3] = [1, 2, 3];

pub struct Stage {
    pub sandbox: Sandbox,
    pub ledger: Vec<Option<Bytes>>,
    /// Every exact end that a node has reported, in order.
    pub ends_seen: Vec<Offset>,
    pub kills: usize,
}

/// Tells what is being done.
pub fn act(what: impl AsRef<str>) {
    narrate(format!("       {}", what.as_ref()));
}

/// Tells what was found, if `holds`, and otherwise fails.
pub fn check(holds: bool, claim: impl AsRef<str>) -> Result<()> {
    ensure!(holds, "it is NOT true that {}", claim.as_ref());
    narrate(format!("   ok  {}", claim.as_ref()));
    Ok(())
}

/// The two nodes that are not `id`.
pub fn others(id: u32) -> [u32; 2] {
    let (a, b) = (id % 3 + 1, (id + 1) % 3 + 1);
    [a.min(b), a.max(b)]
}

impl Stage {
    pub async fn open() -> Result<Self> {
        let mut sandbox = Sandbox::temporary(&env::temp_dir(), NODES.len() as u32)?;
        sandbox.heal(PATIENCE).await?;
        let mut stage = Self { sandbox, ledger: Vec::new(), ends_seen: Vec::new(), kills: 0 };
        stage.client(&NODES)?.create_topic(NewTopic::new(TOPIC).set("immutable", "true")).await?;
        stage.heal().await?;
        let nodes = stage.sandbox.cluster.nodes().iter();
        let pids: Vec<_> = nodes.filter_map(|node| Some(node.pid()?.to_string())).collect();
        narrate(format!(
            "Three real nodes (pids {}) hold one topic, \"{TOPIC}\".",
            pids.join(", ")
        ));
        Ok(stage)
    }

    pub fn client(&self, ids: &[u32]) -> Result<Client> {
        self.sandbox.client_of(ids, PATIENCE)
    }

    /// Restarts what was killed, and waits until every replica has caught up.
    pub async fn heal(&mut self) -> Result<()> {
        self.sandbox.heal(PATIENCE).await
    }

    pub fn kill(&mut self, ids: &[u32]) -> Result<()> {
        self.kills += ids.len();
        Ok(ids.iter().try_for_each(|&id| self.sandbox.cluster.node_mut(id).kill())?)
    }

    /// Asks one of `via` for the end, until the answer is an exact one. Returns it and the leader.
    pub async fn end(&mut self, via: &[u32]) -> Result<(u64, u32)> {
        let client = self.client(via)?;
        let live = async {
            loop {
                if let PartitionOffsets { end, leader: Some(leader), .. } =
                    client.partition_offsets(TOPIC, 0).await?
                {
                    return anyhow::Ok((end, leader));
                }
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
        };
        let (end, leader) = tokio::time::timeout(PATIENCE, live).await.context("no leader")??;
        self.ends_seen.push(end);
        Ok((end.0, leader.0))
    }

    pub async fn leader(&mut self) -> Result<u32> {
        Ok(self.end(&NODES).await?.1)
    }

    /// Writes `count` payments through `via`, and returns the offsets they were given.
    pub async fn pay(&mut self, via: &[u32], count: usize) -> Result<Range<u64>> {
        let numbers = self.ledger.len()..self.ledger.len() + count;
        self.commit(via, numbers.map(|number| Record::new(format!("payment {number}")))).await
    }

    /// Writes records, each of which must get the next offset.
    pub async fn commit(
        &mut self,
        via: &[u32],
        records: impl IntoIterator<Item = Record>,
    ) -> Result<Range<u64>> {
        let producer = self.client(via)?.producer(TOPIC).open().await?;
        let (first, mut sent) = (self.ledger.len() as u64, Vec::new());
        for record in records {
            sent.push((record.value.clone(), producer.send(record).await));
        }
        for ((value, receipt), next) in sent.into_iter().zip(first..) {
            match receipt.await {
                Outcome::Committed { offset, .. } if offset.0 == next => self.ledger.push(value),
                outcome => bail!("a write that should have had offset {next} ended as {outcome:?}"),
            }
        }
        Ok(first..self.ledger.len() as u64)
    }

    /// One node's own copy of the log, to its exact end.
    pub async fn read(&self, id: u32) -> Result<Vec<StoredRecord>> {
        let reader = self.client(&[id])?.reader(TOPIC, 0).until(Stop::End).open().await?;
        let mut records: Vec<_> = reader.try_collect().await?;
        // When a record was read is no part of it.
        records.iter_mut().for_each(|record| record.as_of = Offset::default());
        Ok(records)
    }

    /// Whether `records` are the ledger, with each at its offset.
    pub fn is_ledger(&self, records: &[StoredRecord]) -> bool {
        records.iter().map(|record| (record.offset.0, &record.value)).eq((0..).zip(&self.ledger))
    }

    /// Whether every node holds the ledger and nothing else, beginning with exactly `earlier`.
    pub async fn all_hold(&self, earlier: &[StoredRecord]) -> Result<bool> {
        for id in NODES {
            let records = self.read(id).await?;
            if !self.is_ledger(&records) || !records.starts_with(earlier) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
