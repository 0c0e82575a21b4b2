//! The end of a run: the pipeline is drained, and then read whole.

use asof_proto::v1;

use super::{
    Call, Lane, Reply, STAGES, Span, Survey, TOPICS, wire,
    worker::{Found, decide, take},
};
use crate::workloads::{Miss, Site};

const WAIT_MS: u32 = 5_000;
const WINDOW_RECORDS: u32 = 500;
/// In one attempt at a stage, so that a stage that never catches up cannot hold up the run.
const MOST_TAKES: usize = 10;

pub async fn drain(site: &mut Site) -> Result<(), String> {
    for stage in 0..STAGES {
        drain_stage(site, stage).await?;
        let node = site.any_node();
        site.call(
            node,
            WAIT_MS,
            v1::AwaitDeliveryRequest { timeout_ms: WAIT_MS, ..Default::default() },
        )
        .await?;
    }
    Ok(())
}

async fn drain_stage(site: &mut Site, stage: usize) -> Result<(), String> {
    for _ in 0..MOST_TAKES {
        match take(site, stage, "drain", WINDOW_RECORDS, true).await? {
            Found::CaughtUp => return Ok(()),
            Found::Nothing => {}
            Found::Window(held) => {
                let proposal = held.propose(site, held.span());
                decide(site, &held, proposal).await;
            }
        }
    }
    Err(format!("stage {stage} has not caught up"))
}

/// Fails if a write whose sender had left has committed since the drain.
pub async fn survey(site: &mut Site) -> Result<(), String> {
    let (node, pending) = (site.any_node(), site.invoke(Call::Survey));
    let found = pending.record(read_all(site, node).await, |it| Reply::Survey(it.clone()))?;
    // Only the last topic has no pointers.
    for (&(lane, pointer), (_, log)) in found.pointers.iter().zip(&found.logs) {
        if pointer < log.len() as u64 {
            return Err(format!("{lane} is decided up to {pointer} of {}", log.len()));
        }
    }
    Ok(())
}

async fn read_all(site: &Site, node: u32) -> Result<Survey, Miss> {
    let mut found = Survey::default();
    for lane in (0..TOPICS.len()).flat_map(Lane::of) {
        let read = site.read(node, WAIT_MS, (lane.topic(), lane.1), 0, None).await?;
        let log = wire::seen(read.into_iter().flat_map(|response| response.records));
        let mut rest = Span { lane, start: 0, end: log.len() as u64 };
        while rest.start < rest.end {
            let request = v1::OriginsRequest { span: Some(rest.into()), timeout_ms: WAIT_MS };
            let page = site.call(node, WAIT_MS, request).await?;
            for v1::Origin { start, end, decision, .. } in page.origins {
                found.origins.push((Span { lane, start, end }, decision.map(Into::into)));
            }
            rest.start = onward(rest.start, page.next)?;
        }
        found.logs.push((lane, log));
    }
    for stage in 0..STAGES {
        found.pointers.extend(pointers(site, node, stage).await?);
        let mut start = 0;
        loop {
            let group = wire::group(stage);
            let request = v1::ListDecisionsRequest { group, start, timeout_ms: WAIT_MS };
            let page = site.call(node, WAIT_MS, request).await?;
            found.decisions.extend(page.decisions.into_iter().map(Into::into));
            if page.next >= page.end {
                break;
            }
            start = onward(start, page.next)?;
        }
    }
    Ok(found)
}

fn onward(start: u64, next: u64) -> Result<u64, Miss> {
    let stuck = || Miss::Unknown(format!("the page from {start} leads on to {next}"));
    Some(next).filter(|&next| next > start).ok_or_else(stuck)
}

async fn pointers(site: &Site, node: u32, stage: usize) -> Result<Vec<(Lane, u64)>, Miss> {
    let wanted = |lane: Lane| v1::TopicPartition { topic: lane.topic().into(), partition: lane.1 };
    let request = v1::FetchPointersRequest {
        group: wire::group(stage),
        partitions: Lane::of(stage).map(wanted).collect(),
        timeout_ms: WAIT_MS,
        ..Default::default()
    };
    let found = site.call(node, WAIT_MS, request).await?;
    let mut objections = found.pointers.iter().flat_map(|it| &it.objection).chain(&found.objection);
    if let Some(objection) = objections.next() {
        return Err(Miss::Unknown(objection.message.clone()));
    }
    Ok(Lane::of(stage).zip(found.pointers.iter().map(v1::Pointer::offset)).collect())
}
