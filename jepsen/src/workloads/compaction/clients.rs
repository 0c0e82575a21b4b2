//! The writers and the readers.

use std::{collections::BTreeMap, sync::Arc};

use asof_proto::v1::{self, append_request::Payload};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use rand::RngExt;

use super::{Call, PARTITIONS, Reply, TOMBSTONE_MS, TOPIC, Write};
use crate::{
    check::Anomaly,
    workloads::{Miss, Script, Site, topic},
};

const COMPACTED: &str = "a read of a compacted partition";
const WAIT_MS: u32 = 800;
/// A few keys change all the time, and the others rest for longer than a tombstone lasts.
const HOT_KEYS: u32 = 4;
const KEYS: u32 = 40;

#[derive(Default)]
pub struct Clients;

impl Script for Clients {
    fn topics(&self) -> Vec<v1::CreateTopicRequest> {
        let settings = [
            ("cleanup.policy", "compact".to_owned()),
            ("max.compaction.lag.ms", "1".to_owned()),
            ("delete.retention.ms", TOMBSTONE_MS.to_string()),
        ];
        let settings = settings.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        vec![v1::CreateTopicRequest { settings, ..topic(TOPIC, PARTITIONS) }]
    }

    fn feats(&self) -> &'static [&'static str] {
        &[COMPACTED]
    }

    fn start(self: Arc<Self>, mut site: Site) {
        for _ in 0..2 {
            site.spawn(write);
            site.spawn(read);
        }
    }

    fn finish(self: Arc<Self>, site: Site) -> BoxFuture<'static, Result<(), String>> {
        async move {
            for (partition, node) in
                (0..PARTITIONS).flat_map(|p| (1..=site.nodes).map(move |n| (p, n)))
            {
                let (pending, mut scan) =
                    (site.invoke(Call::FinalScan(partition, node)), Scan::default());
                let outcome = scan.go_on(&site, node, partition, None).await;
                pending.record(outcome, |()| Reply::Scanned(scan.next, scan.records))?;
            }
            Ok(())
        }
        .boxed()
    }
}

fn record(Write { id, key, deletes }: Write) -> v1::Record {
    let text = |text: String| Some(Bytes::from(text));
    // Some are large enough for a batch to be kept whole, and for an entry to bypass the journal.
    let width = if id % 64 == 0 { 20_000 } else { 0 };
    v1::Record {
        key: text(key.to_string()),
        value: text(format!("{id:>width$}")).filter(|_| !deletes),
        headers: vec![v1::Header { key: "id".into(), value: text(id.to_string()) }],
        ..Default::default()
    }
}

/// The write that a record is, byte for byte.
fn recognise(read: &v1::Record) -> Option<Write> {
    let text = |bytes: &Option<Bytes>| String::from_utf8(bytes.as_deref()?.to_vec()).ok();
    let (id, key) = (text(&read.headers.first()?.value)?, text(&read.key)?);
    let write =
        Write { id: id.parse().ok()?, key: key.parse().ok()?, deletes: read.value.is_none() };
    let sent = v1::Record { offset: read.offset, timestamp: read.timestamp, ..record(write) };
    (sent == *read).then_some(write)
}

async fn write(mut site: Site) {
    loop {
        site.rest(2).await;
        let (partition, node) = (site.dice.random_range(0..PARTITIONS), site.any_node());
        let mut writes = Vec::new();
        for _ in 0..site.dice.random_range(1..4) {
            let keys = if site.dice.random_ratio(2, 3) { HOT_KEYS } else { KEYS };
            let (key, deletes) = (site.dice.random_range(0..keys), site.dice.random_ratio(1, 3));
            writes.push(Write { id: site.value().0, key, deletes });
        }
        let records = writes.iter().copied().map(record).collect();
        let request = v1::AppendRequest {
            topic: TOPIC.into(),
            partition,
            payload: Some(Payload::Records(v1::Records { records, producer: None })),
            timeout_ms: WAIT_MS,
            ..Default::default()
        };
        let pending = site.invoke(Call::Put(partition, writes));
        drop(pending.record(site.call(node, WAIT_MS, request).await, |at| Reply::Put(at.offset)));
    }
}

/// Begins each scan with a range that its first node is known to have. That needs no quorum, so a
/// replica that is cut off serves it from whatever it last held.
async fn read(mut site: Site) {
    let mut known_ends = BTreeMap::new();
    loop {
        site.rest(4).await;
        let (partition, first) = (site.dice.random_range(0..PARTITIONS), site.any_node());
        let (last, pause_ms) = (site.any_node(), site.dice.random_range(0..TOMBSTONE_MS / 8));
        let (pending, mut scan) = (site.invoke(Call::Scan(partition)), Scan::default());
        let outcome = async {
            if let Some(&end) = known_ends.get(&(partition, first)) {
                scan.go_on(&site, first, partition, Some(end)).await?;
                site.sleep(pause_ms).await;
            }
            scan.go_on(&site, last, partition, None).await
        };
        let outcome = outcome.await;
        if outcome.is_ok() {
            known_ends.insert((partition, last), scan.next);
            if (scan.records.len() as u64) < scan.next {
                site.achieve(COMPACTED);
            }
        }
        drop(pending.record(outcome, |()| Reply::Scanned(scan.next, scan.records)));
    }
}

#[derive(Default)]
struct Scan {
    next: u64,
    records: Vec<(u64, Write)>,
}

impl Scan {
    /// Reads on, and demands that every offset be a record or in a gap that compaction left.
    async fn go_on(
        &mut self,
        site: &Site,
        node: u32,
        partition: u32,
        until: Option<u64>,
    ) -> Result<(), Miss> {
        let fault = |anomaly, offset, what| {
            site.violation(
                anomaly,
                format!("node {node} {what} at offset {offset} of {TOPIC}/{partition}"),
            );
        };
        for response in site.read(node, WAIT_MS, (TOPIC, partition), self.next, until).await? {
            let gaps = response.gaps.iter().filter(|gap| gap.kind() == v1::GapKind::Compacted);
            let records = response.records.iter().map(|record| (record.offset, record.offset + 1));
            let mut parts: Vec<_> = gaps.map(|gap| (gap.offset, gap.end)).chain(records).collect();
            parts.sort_unstable();
            for (offset, end) in
                parts.into_iter().chain([(response.next_offset, response.next_offset)])
            {
                if offset != self.next {
                    fault(Anomaly::PollSkip, self.next, "gave neither one record nor one gap");
                }
                self.next = end;
            }
            for record in &response.records {
                match recognise(record) {
                    Some(write) => self.records.push((record.offset, write)),
                    None => fault(Anomaly::AlteredRecord, record.offset, "gave a strange record"),
                }
            }
        }
        Ok(())
    }
}
