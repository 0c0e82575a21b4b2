//! The clients: a bookkeeper for each partition, producers that come once, and plain ones.

use std::sync::{
    Arc,
    atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use asof_proto::v1::{self, append_request::Payload};
use futures_util::{FutureExt, future::BoxFuture};
use rand::RngExt;

use super::{
    Call, PARTITIONS, Reader, Reply, TOPIC, Txn, WAIT_MS,
    producer::Producer,
    readers::{position, read, stability, take},
};
use crate::{
    payload,
    workloads::{Script, Site, topic},
};

const COMMITTED: &str = "a transaction that committed offsets";
const FETCHED: &str = "a fetch of committed records";
const READ: &str = "a native read of committed records";

/// Short, so that readers soon get past a producer that has vanished.
const TIMEOUT_MS: u32 = 2_000;
const TRANSACTIONS_A_LIFE: std::ops::Range<u32> = 2..12;
/// How far behind the latest write a reader may begin.
const LOOK_BACK: u64 = 30;

#[derive(Default)]
pub struct Clients {
    /// An offset that each partition is known to have reached.
    reached: [AtomicU64; PARTITIONS as usize],
    /// How many lives of bookkeepers have begun since one of them last committed.
    barren_lives: AtomicU32,
}

impl Script for Clients {
    fn topics(&self) -> Vec<v1::CreateTopicRequest> {
        vec![topic(TOPIC, PARTITIONS)]
    }

    fn feats(&self) -> &'static [&'static str] {
        &[COMMITTED, FETCHED, READ]
    }

    fn start(self: Arc<Self>, mut site: Site) {
        for partition in 0..PARTITIONS {
            site.spawn(|site| self.clone().keep_books(site, partition));
        }
        site.spawn(|site| self.clone().visit(site));
        site.spawn(|site| self.clone().read_here_and_there(site));
        site.spawn(append);
    }

    /// Takes no transactional id, so what is open must end by itself.
    fn finish(self: Arc<Self>, mut site: Site) -> BoxFuture<'static, Result<(), String>> {
        async move {
            let mut ends = Vec::new();
            for partition in 0..PARTITIONS {
                let (stable, end) = stability(&mut site, partition).await?;
                if position(&mut site, partition).await?.is_none() || stable < end {
                    return Err(format!("a transaction is open in {TOPIC}/{partition}"));
                }
                ends.push(end);
            }
            for (partition, end) in (0..).zip(ends) {
                for node in 1..=site.nodes {
                    read_whole(&mut site, Reader::Kafka, node, partition, end).await?;
                    read_whole(&mut site, Reader::Native, node, partition, end).await?;
                }
            }
            Ok(())
        }
        .boxed()
    }
}

impl Clients {
    /// Holds one transactional id, life after life.
    async fn keep_books(self: Arc<Self>, mut site: Site, partition: u32) {
        let mut zombie = None;
        loop {
            site.rest(1).await;
            let name = format!("bookkeeper-{partition}");
            // It grows to four times as long, for the sake of slow machines.
            let timeout_ms = TIMEOUT_MS << (self.barren_lives.fetch_add(1, Relaxed) / 3).min(2);
            let Some(producer) = Producer::init(site.another(), name, timeout_ms).await else {
                continue;
            };
            if let Some((zombie, txn)) = zombie.take() {
                site.spawn(|_| self.clone().wake(zombie, txn));
            }
            zombie = self.live(producer, partition).await;
        }
    }

    /// Returns the producer if it has stalled in the middle of a transaction.
    async fn live(&self, mut producer: Producer, partition: u32) -> Option<(Producer, Txn)> {
        let mut offset = loop {
            match position(&mut producer.site, partition).await {
                Ok(Some(offset)) => break offset,
                _ => producer.site.rest(1).await,
            }
        };
        for _ in 0..producer.site.dice.random_range(TRANSACTIONS_A_LIFE) {
            producer.site.rest(2).await;
            let txn = Txn(producer.site.value().0);
            let consumed = self.transact(&mut producer, txn, partition, offset).await;
            let is_over = match (consumed, producer.site.dice.random_range(0..20)) {
                (Some(_), 0..=2) => return Some((producer, txn)),
                (Some(_), 3) => return None,
                (_, 4) => {
                    producer.abort_and_straggle(txn, partition).await;
                    return None;
                }
                (None, _) | (_, 5..=8) => producer.end(txn, false).await,
                (Some(next), _) => {
                    if !producer.end(txn, true).await {
                        // As Java's producer is told to. It succeeds only if the commit did not.
                        producer.end(txn, false).await;
                        return None;
                    } else if next > offset {
                        producer.site.achieve(COMMITTED);
                    }
                    self.barren_lives.store(0, Relaxed);
                    offset = next;
                    true
                }
            };
            if !is_over || !producer.may_go_on() {
                break;
            }
        }
        None
    }

    /// All of a transaction but its end. Gives how far it has consumed, unless it must abort.
    async fn transact(
        &self,
        producer: &mut Producer,
        txn: Txn,
        partition: u32,
        from: u64,
    ) -> Option<u64> {
        self.send(producer, txn).await?;
        if producer.site.dice.random_ratio(1, 2) {
            producer.end_late().await;
        }
        for _ in 0..producer.site.dice.random_range(0..3) {
            self.send(producer, txn).await?;
        }
        // After it has written, so that it could see that, and what others have not committed.
        let node = producer.site.any_node();
        let page = read(&mut producer.site, Reader::Within(txn), node, partition, from).await;
        let next = page.map_or(from, |page| page.next);
        if next > from {
            producer.consume(txn, partition, from, next).await?;
        }
        Some(next)
    }

    async fn send(&self, producer: &mut Producer, txn: Txn) -> Option<()> {
        let partition = producer.site.dice.random_range(0..PARTITIONS);
        let offset = producer.send(txn, partition).await?;
        self.reached[partition as usize].fetch_max(offset, Relaxed);
        Some(())
    }

    /// Carries on as if its id had not been taken.
    async fn wake(self: Arc<Self>, mut zombie: Producer, txn: Txn) {
        if zombie.site.dice.random_bool(0.5) {
            zombie.site.rest(2).await;
        }
        if zombie.site.dice.random_ratio(2, 3) || self.send(&mut zombie, txn).await.is_some() {
            zombie.end(txn, true).await;
        }
    }

    /// Each has an id that is never used again, so nothing but the cluster ends what it leaves open.
    async fn visit(self: Arc<Self>, mut site: Site) {
        loop {
            site.rest(10).await;
            let txn = Txn(site.value().0);
            let name = format!("visitor-{}", txn.0);
            let Some(mut producer) = Producer::init(site.another(), name, TIMEOUT_MS).await else {
                continue;
            };
            let is_sent = self.send(&mut producer, txn).await.is_some();
            match site.dice.random_range(0..8) {
                0 => {}
                1..=4 => {
                    let partition = site.dice.random_range(0..PARTITIONS);
                    producer.abort_and_straggle(txn, partition).await;
                }
                _ => _ = producer.end(txn, is_sent).await,
            }
        }
    }

    async fn read_here_and_there(self: Arc<Self>, mut site: Site) {
        loop {
            site.rest(1).await;
            let (partition, node) = (site.dice.random_range(0..PARTITIONS), site.any_node());
            let reached = self.reached[partition as usize].load(Relaxed);
            let from = reached.saturating_sub(site.dice.random_range(0..LOOK_BACK));
            let (reader, feat) = match site.dice.random_range(0..8) {
                0 => {
                    drop(take(&mut site).await);
                    continue;
                }
                1 => {
                    drop(position(&mut site, partition).await);
                    continue;
                }
                2..=4 => (Reader::Native, READ),
                _ => (Reader::Kafka, FETCHED),
            };
            let page = read(&mut site, reader, node, partition, from).await;
            if page.is_ok_and(|page| !page.records.is_empty()) {
                site.achieve(feat);
            }
        }
    }
}

/// Writes between the transactions' batches.
async fn append(mut site: Site) {
    loop {
        site.rest(6).await;
        let (partition, value) = (site.dice.random_range(0..PARTITIONS), site.value());
        let records = v1::Records { records: vec![payload::record(value)], ..Default::default() };
        let request = v1::AppendRequest {
            topic: TOPIC.into(),
            partition,
            payload: Some(Payload::Records(records)),
            timeout_ms: WAIT_MS,
            ..Default::default()
        };
        let node = site.any_node();
        let pending = site.invoke(Call::Append(Txn(value.0), partition, vec![value]));
        drop(pending.record(site.call(node, WAIT_MS, request).await, |at| Reply::Sent(at.offset)));
    }
}

async fn read_whole(
    site: &mut Site,
    reader: Reader,
    node: u32,
    partition: u32,
    end: u64,
) -> Result<(), String> {
    let mut from = 0;
    while from < end {
        let next = read(site, reader, node, partition, from).await?.next;
        if next <= from {
            return Err(format!("node {node} serves {TOPIC}/{partition} up to {from} of {end}"));
        }
        from = next;
    }
    Ok(())
}
