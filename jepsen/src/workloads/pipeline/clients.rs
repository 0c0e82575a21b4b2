//! The pipeline's clients other than its workers: one feeds it, one asks why, and one cuts it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use asof_proto::v1::{self, append_request::Payload, read_request::From};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rand::{RngExt, seq::IndexedRandom};

use super::{Call, Lane, Reply, STAGES, Span, TOPICS, survey, wire, worker};
use crate::{
    payload,
    workloads::{Miss, Script, Site, topic},
};

pub const WAIT_MS: u32 = 1_000;
pub const DECIDED: [&str; STAGES] =
    ["a decision in stage 0", "a decision in stage 1", "a decision in stage 2"];
const EXPLAINED: &str = "the lineage of an output";
const CUT: &str = "a cut that was read";

const WORKERS_A_STAGE: usize = 2;
const CUT_WAIT_MS: u32 = 3_000;
/// The wait for a cut grows up to this, for the sake of slow machines.
const LONGEST_CUT_WAIT_MS: u32 = 12_000;
const CUTS_KEPT: usize = 3;
/// How many of a cut's last records are read.
const TAIL: u64 = 6;

#[derive(Default)]
pub struct Clients {
    /// Where the last acknowledged batch ends, in each lane of the first topic.
    fed: Mutex<BTreeMap<Lane, u64>>,
    /// The cuts that may exist, oldest first, and what each holds if that is known.
    cuts: Mutex<VecDeque<(String, Vec<Span>)>>,
}

impl Script for Clients {
    fn topics(&self) -> Vec<v1::CreateTopicRequest> {
        TOPICS.iter().map(|&(name, partitions)| topic(name, partitions)).collect()
    }

    fn feats(&self) -> &'static [&'static str] {
        const FEATS: [&str; 5] = [DECIDED[0], DECIDED[1], DECIDED[2], EXPLAINED, CUT];
        &FEATS
    }

    fn start(self: Arc<Self>, mut site: Site) {
        site.spawn(|site| self.clone().feed(site));
        site.spawn(|site| self.clone().cut(site));
        site.spawn(ask_why);
        for stage in (0..STAGES).flat_map(|stage| [stage; WORKERS_A_STAGE]) {
            site.spawn(|site| worker::work(site, self.clone(), stage));
        }
    }

    fn finish(self: Arc<Self>, mut site: Site) -> BoxFuture<'static, Result<(), String>> {
        async move {
            survey::drain(&mut site).await?;
            survey::survey(&mut site).await?;
            let cuts = self.cuts.lock().clone();
            for (name, spans) in cuts {
                for span in spans {
                    read_cut(&mut site, &name, span.lane, span.start).await?;
                }
            }
            Ok(())
        }
        .boxed()
    }
}

impl Clients {
    /// The last record that is known to be in one lane of the first topic.
    pub fn latest_input(&self, site: &mut Site) -> Option<Span> {
        let lane = any_lane(site, 0);
        let end = *self.fed.lock().get(&lane)?;
        Some(Span { lane, start: end - 1, end })
    }

    async fn feed(self: Arc<Self>, mut site: Site) {
        loop {
            site.rest(2).await;
            let (lane, count) = (any_lane(&mut site, 0), site.dice.random_range(1..=3));
            let values: Vec<_> = (0..count).map(|_| site.value()).collect();
            let mut records: Vec<_> = values.iter().copied().map(payload::record).collect();
            // As a record has that is copied from another cluster. Lineage must not believe it.
            if site.dice.random_ratio(1, 8) {
                let value = Some(format!("{}.0", site.dice.random_range(0..6)).into());
                records[0].headers.push(v1::Header { key: wire::HEADER.into(), value });
            }
            let request = v1::AppendRequest {
                topic: lane.topic().into(),
                partition: lane.1,
                payload: Some(Payload::Records(v1::Records { records, ..Default::default() })),
                timeout_ms: WAIT_MS,
                ..Default::default()
            };
            let (node, pending) = (site.any_node(), site.invoke(Call::Feed(lane, values)));
            let fed = site.call(node, WAIT_MS, request).await;
            if let Ok(at) = pending.record(fed, |at| Reply::Fed(at.offset)) {
                self.fed.lock().insert(lane, at.offset + count);
            }
        }
    }

    /// Makes cuts, reads the latest few again and again, and deletes the others.
    async fn cut(self: Arc<Self>, mut site: Site) {
        let mut wait_ms = CUT_WAIT_MS;
        loop {
            site.rest(3).await;
            if let Some(name) = self.surplus_cut() {
                let request = v1::DeleteCutRequest { name, id: 0, timeout_ms: WAIT_MS };
                let node = site.any_node();
                drop(site.call(node, WAIT_MS, request).await);
            }
            let is_made = self.make_cut(&mut site, wait_ms).await;
            wait_ms = if is_made { CUT_WAIT_MS } else { LONGEST_CUT_WAIT_MS.min(2 * wait_ms) };
            let cuts = Vec::from(self.cuts.lock().clone());
            let Some((name, spans)) = cuts.choose(&mut site.dice) else { continue };
            let request = v1::DescribeCutRequest { name: name.clone(), timeout_ms: WAIT_MS };
            let (node, pending) = (site.any_node(), site.invoke(Call::DescribeCut(name.clone())));
            let described = site.call(node, WAIT_MS, request).await;
            drop(pending.record(described, |cut| Reply::Cut(wire::held_by(cut))));
            if let Some(span) = spans.choose(&mut site.dice)
                && read_cut(&mut site, name, span.lane, span.end.saturating_sub(TAIL)).await.is_ok()
            {
                site.achieve(CUT);
            }
        }
    }

    fn surplus_cut(&self) -> Option<String> {
        let mut cuts = self.cuts.lock();
        let is_surplus = cuts.len() > CUTS_KEPT;
        cuts.pop_front_if(|_| is_surplus).map(|(name, _)| name)
    }

    async fn make_cut(&self, site: &mut Site, wait_ms: u32) -> bool {
        let choices: [&[usize]; 5] = [&[0, 1, 2, 3], &[0, 1, 2, 3], &[0, 1], &[1, 2, 3], &[0, 3]];
        let topics = choices[site.dice.random_range(0..choices.len())];
        let request_id = site.value().0;
        let name = format!("cut-{request_id}");
        let request = v1::CreateCutRequest {
            name: name.clone(),
            topics: topics.iter().map(|&topic| TOPICS[topic].0.into()).collect(),
            request_id,
            timeout_ms: wait_ms,
        };
        let (node, pending) = (site.any_node(), site.invoke(Call::Cut(name.clone())));
        let made = site.call(node, wait_ms, request).await;
        let is_made = made.is_ok();
        match pending.record(made, |cut| Reply::Cut(wire::held_by(cut))) {
            Ok(cut) => self.cuts.lock().push_back((name, wire::held_by(&cut))),
            Err(Miss::Unknown(_)) => self.cuts.lock().push_back((name, Vec::new())),
            Err(_) => {}
        }
        is_made
    }
}

async fn read_cut(site: &mut Site, name: &str, lane: Lane, from: u64) -> Result<(), Miss> {
    let request = v1::ReadRequest {
        topic: lane.topic().into(),
        partition: lane.1,
        from: Some(From::FromOffset(from)),
        cut: name.into(),
        timeout_ms: CUT_WAIT_MS,
        ..Default::default()
    };
    let (node, pending) = (site.any_node(), site.invoke(Call::ReadCut(name.into(), lane, from)));
    let read = site.call(node, CUT_WAIT_MS, request).await;
    let records = read.map(|read| wire::seen(read.into_iter().flat_map(|it| it.records)));
    pending.record(records, |records| Reply::Records(records.clone())).map(drop)
}

/// Asks about the newest records, whose lineage may still be on its way.
async fn ask_why(mut site: Site) {
    loop {
        site.rest(4).await;
        let topic = site.dice.random_range(0..TOPICS.len());
        let (lane, node) = (any_lane(&mut site, topic), site.any_node());
        let request = v1::OffsetsRequest {
            topic: lane.topic().into(),
            partitions: vec![lane.1],
            timeout_ms: WAIT_MS,
        };
        let offsets = site.call(node, WAIT_MS, request).await.unwrap_or_default();
        let Some(offset) = offsets.partitions.first().and_then(|at| at.end.checked_sub(1)) else {
            continue;
        };
        let pending = site.invoke(Call::Why(lane, offset));
        let decision = why(&mut site, Span { lane, start: offset, end: offset + 1 }).await;
        if let Ok(Some(_)) =
            pending.record(decision, |it| Reply::Because(it.clone().map(Into::into)))
        {
            site.achieve(EXPLAINED);
        }
    }
}

async fn why(site: &mut Site, record: Span) -> Result<Option<v1::Decision>, Miss> {
    let (first, second) = (site.any_node(), site.any_node());
    let request = v1::OriginsRequest { span: Some(record.into()), timeout_ms: WAIT_MS };
    let origins = site.call(first, WAIT_MS, request).await?.origins;
    let Some(id) = origins.first().and_then(|origin| origin.decision) else { return Ok(None) };
    let request = v1::GetDecisionRequest { id: Some(id), timeout_ms: WAIT_MS };
    site.call(second, WAIT_MS, request).await.map(Some)
}

fn any_lane(site: &mut Site, topic: usize) -> Lane {
    Lane(topic, site.dice.random_range(0..TOPICS[topic].1))
}
