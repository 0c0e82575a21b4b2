//! The questions that are asked of the topic and of the group.

use std::collections::BTreeSet;

use asof_kafka::{ErrorCode, fetch, list_offsets, offset_fetch};
use asof_proto::{batch::Batch, v1};
use rand::RngExt;

use super::{Call, GROUP, Page, Reader, Reply, TOPIC, Txn, WAIT_MS};
use crate::{
    check::Anomaly,
    payload,
    workloads::{Miss, Site},
};

const READ_COMMITTED: i8 = 1;
const LATEST: i64 = -1;
const WORKERS: &str = "ledger-workers";

/// Reads a partition from an offset that it has reached, on one node.
pub async fn read(
    site: &mut Site,
    reader: Reader,
    node: u32,
    partition: u32,
    from: u64,
) -> Result<Page, Miss> {
    let pending = site.invoke(Call::Read(reader));
    let page = match reader {
        Reader::Native => read_natively(site, node, partition, from).await,
        _ => fetch(site, node, partition, from).await,
    };
    pending.record(page, |page| Reply::Page(page.clone()))
}

async fn read_natively(site: &Site, node: u32, partition: u32, from: u64) -> Result<Page, Miss> {
    let responses = site.read(node, WAIT_MS, (TOPIC, partition), from, None).await?;
    let records = responses.iter().flat_map(|it| &it.records).map(payload::identify).collect();
    Ok(Page { partition, from, next: responses.last().map_or(from, |it| it.next_offset), records })
}

async fn fetch(site: &mut Site, node: u32, partition: u32, from: u64) -> Result<Page, Miss> {
    let asked = fetch::Partition {
        partition: partition.cast_signed(),
        fetch_offset: from.cast_signed(),
        // Sometimes so little that a transaction's marker is in another response than its records.
        partition_max_bytes: if from > 0 && site.dice.random_ratio(1, 4) {
            1 << 10
        } else {
            256 << 10
        },
        ..Default::default()
    };
    let topic = fetch::Topic { topic: TOPIC.into(), partitions: vec![asked], ..Default::default() };
    let request = fetch::Request {
        isolation_level: READ_COMMITTED,
        topics: vec![topic],
        ..Default::default()
    };
    let response = site.kafka(node, WAIT_MS, 12, request).await?;
    let answer = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
    let answer = served(answer, |it| it.error_code)?;
    committed(answer, Page { partition, from, next: from, records: Vec::new() }).map_err(|error| {
        let message =
            format!("a fetch of {TOPIC}/{partition} at offset {from} is damaged: {error}");
        site.violation(Anomaly::AlteredRecord, message.clone());
        Miss::Unknown(message)
    })
}

/// Drops aborted transactions as Kafka's consumers do, by the list in the order given.
fn committed(answer: fetch::PartitionResponse, mut page: Page) -> anyhow::Result<Page> {
    let mut listed = answer.aborted_transactions.unwrap_or_default().into_iter().peekable();
    let mut aborted = BTreeSet::new();
    for batch in Batch::split(answer.records.unwrap_or_default()) {
        let batch = batch?;
        page.next = batch.end_offset().0;
        while let Some(it) = listed.next_if(|it| it.first_offset < page.next.cast_signed()) {
            aborted.insert(it.producer_id);
        }
        let producer = batch.stamp().filter(|_| batch.is_transactional()).map(|stamp| stamp.id);
        if let Some(marker) = batch.marker() {
            aborted.retain(|&id| marker.is_commit || id != marker.producer);
        } else if !producer.is_some_and(|id| aborted.contains(&id)) {
            let records = payload::identify_batch(&batch)?;
            page.records.extend(records.into_iter().filter(|seen| seen.offset >= page.from));
        }
    }
    Ok(page)
}

/// Takes a window as a worker, and decides on it with no outputs.
pub async fn take(site: &mut Site) -> Result<(), Miss> {
    let request = v1::TakeRequest {
        group: WORKERS.into(),
        topics: vec![TOPIC.into()],
        lease_ms: WAIT_MS,
        wait_ms: 1,
        timeout_ms: WAIT_MS,
        ..Default::default()
    };
    let (node, pending) = (site.any_node(), site.invoke(Call::Read(Reader::Worker)));
    let taken = pending.record(site.call(node, WAIT_MS, request).await, |taken| {
        let Some(span) = taken.window.as_ref().and_then(|it| it.span.as_ref()) else {
            return Reply::Done;
        };
        let records = taken.records.iter().map(payload::identify).collect();
        Reply::Page(Page { partition: span.partition, from: span.start, next: span.end, records })
    })?;
    if let window @ Some(_) = taken.window {
        let request = v1::DecideRequest { window, timeout_ms: WAIT_MS, ..Default::default() };
        site.call(node, WAIT_MS, request).await?;
    }
    Ok(())
}

/// The group's offset, unless it is unstable.
pub async fn position(site: &mut Site, partition: u32) -> Result<Option<u64>, Miss> {
    let partition_indexes = vec![partition.cast_signed()];
    let request = offset_fetch::Request {
        group_id: GROUP.into(),
        topics: Some(vec![offset_fetch::Topic { name: TOPIC.into(), partition_indexes }]),
        require_stable: true,
        ..Default::default()
    };
    let (node, pending) = (site.any_node(), site.invoke(Call::Position(partition)));
    let reply = site.kafka(node, WAIT_MS, 7, request).await.and_then(|response| {
        let response = served(Some(response), |it| it.error_code)?;
        let answer = response.topics.into_iter().flat_map(|topic| topic.partitions).next();
        if answer.as_ref().is_some_and(|it| it.error_code == ErrorCode::UNSTABLE_OFFSET_COMMIT) {
            return Ok(Reply::Unstable);
        }
        let answer = served(answer, |it| it.error_code)?;
        let by = answer.metadata.and_then(|name| name.parse().ok()).map(Txn);
        Ok(Reply::Position(answer.committed_offset.max(0).cast_unsigned(), by))
    });
    Ok(match pending.record(reply, Reply::clone)? {
        Reply::Position(offset, _) => Some(offset),
        _ => None,
    })
}

/// The last stable offset, and then the end.
pub async fn stability(site: &mut Site, partition: u32) -> Result<(u64, u64), Miss> {
    let (node, pending) = (site.any_node(), site.invoke(Call::Stability(partition)));
    let site = &*site;
    let latest = |isolation_level| async move {
        let partition_index = partition.cast_signed();
        let asked =
            list_offsets::Partition { partition_index, timestamp: LATEST, ..<_>::default() };
        let topics = vec![list_offsets::Topic { name: TOPIC.into(), partitions: vec![asked] }];
        let request = list_offsets::Request { isolation_level, topics, ..Default::default() };
        let response = site.kafka(node, WAIT_MS, 5, request).await?;
        let answer = response.topics.into_iter().flat_map(|topic| topic.partitions).next();
        served(answer, |it| it.error_code).map(|it| it.offset.cast_unsigned())
    };
    let bounds = match latest(READ_COMMITTED).await {
        Ok(stable) => latest(0).await.map(|end| (stable, end)),
        Err(miss) => Err(miss),
    };
    pending.record(bounds, |&(stable, end)| Reply::Stability(stable, end))
}

fn served<T>(answer: Option<T>, code: fn(&T) -> ErrorCode) -> Result<T, Miss> {
    let answer = answer.ok_or_else(|| Miss::Unknown("an empty response".into()))?;
    match code(&answer) {
        ErrorCode::NONE => Ok(answer),
        code => Err(Miss::Unknown(code.to_string())),
    }
}
