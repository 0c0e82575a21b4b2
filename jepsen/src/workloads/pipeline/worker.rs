//! Workers: ones that do as they should, and ones that die, stall, or ask for what they may not.
//!
//! Invariant: a decision is recorded as refused only if every attempt at it was.

use std::sync::Arc;

use asof_proto::v1::{self, decide_response::Outcome};
use rand::RngExt;

use super::{
    Call, Clients, DEAD_LETTERS, Lane, Proposal, Reply, Span, TOPICS,
    clients::{DECIDED, WAIT_MS},
    wire,
};
use crate::{
    history::{Seen, Step},
    payload,
    workloads::{Miss, Site},
};

/// Short, so that a stage soon goes on without a worker that has died.
const LEASE_MS: u32 = 400;
const TAKE_WAIT_MS: u32 = 700;
const ATTEMPTS: u32 = 3;
/// Further than any log of a run reaches.
const FAR: u64 = 1 << 30;

/// A window that a worker has been given.
pub struct Held {
    window: v1::Window,
    span: Span,
    records: Vec<Seen>,
}

/// What a worker finds.
pub enum Found {
    Window(Held),
    Nothing,
    CaughtUp,
}

pub async fn work(mut site: Site, clients: Arc<Clients>, stage: usize) {
    let mut name = new_name(&site);
    loop {
        site.rest(1).await;
        let most = site.dice.random_range(1..=12);
        let Ok(Found::Window(held)) = take(&mut site, stage, &name, most, false).await else {
            continue;
        };
        let whole = held.span;
        let mut proposal = held.propose(&mut site, whole);
        if site.dice.random_ratio(1, 4) {
            proposal.reads.extend(clients.latest_input(&mut site));
        }
        match site.dice.random_range(0..40) {
            // It dies with the window in hand, or with its decision on the way.
            0 => name = new_name(&site),
            1 => {
                let wait_ms = site.dice.random_range(1..20);
                let mut dying = site.another();
                tokio::select! {
                    biased;
                    _ = decide(&mut dying, &held, proposal) => {}
                    () = site.sleep(wait_ms) => {}
                }
                name = new_name(&site);
            }
            // It stalls until its lease has run out, and another worker may have taken over.
            2 => {
                let stall_ms = u64::from(LEASE_MS) + site.dice.random_range(0..4 * site.pace_ms);
                site.spawn(|mut site| async move {
                    site.sleep(stall_ms).await;
                    decide(&mut site, &held, proposal).await
                });
                name = new_name(&site);
            }
            // It is restarted under its name, and wakes before its successor has decided.
            3..=4 => {
                let taken = take(&mut site, stage, &name, most, false).await;
                decide(&mut site, &held, proposal).await;
                if let Ok(Found::Window(next)) = taken {
                    let proposal = next.propose(&mut site, next.span);
                    decide(&mut site, &next, proposal).await;
                }
            }
            5..=7 => {
                let wrong = held.mistake(&mut site);
                decide(&mut site, &held, wrong).await;
                decide(&mut site, &held, proposal).await;
            }
            8..=9 => {
                let outputs = held.records.iter().map(|seen| (DEAD_LETTERS, seen.value)).collect();
                decide(&mut site, &held, Proposal { outputs, gave_up: true, ..proposal }).await;
            }
            10..=13 if whole.end - whole.start > 1 => {
                let middle = site.dice.random_range(whole.start + 1..whole.end);
                for part in [Span { end: middle, ..whole }, Span { start: middle, ..whole }] {
                    let proposal = held.propose(&mut site, part);
                    decide(&mut site, &held, proposal).await;
                }
            }
            _ => _ = decide(&mut site, &held, proposal).await,
        }
    }
}

fn new_name(site: &Site) -> String {
    format!("worker-{}", site.value().0)
}

impl Held {
    pub fn span(&self) -> Span {
        self.span
    }

    /// A decision on `window`, with up to three outputs.
    pub fn propose(&self, site: &mut Site, window: Span) -> Proposal {
        let next = window.lane.0 + 1;
        let count = [0, 1, 1, 1, 2, 2, 3][site.dice.random_range(0..7)];
        let output = |_| (Lane(next, site.dice.random_range(0..TOPICS[next].1)), site.value());
        let outputs = (0..count).map(output).collect();
        Proposal { window, lease: self.window.lease, reads: Vec::new(), outputs, gave_up: false }
    }

    /// A decision that skips an input, takes one again, or relies on what is not committed.
    fn mistake(&self, site: &mut Site) -> Proposal {
        let Span { lane, start, end } = self.span;
        match site.dice.random_range(0..5) {
            0..=1 if end - start > 1 => self.propose(site, Span { lane, start: start + 1, end }),
            0..=2 if start > 0 => self.propose(site, Span { lane, start: start - 1, end }),
            3 => self.propose(site, Span { lane, start, end: FAR }),
            // Its window is one that the worker does not go on to propose.
            _ if end - start > 1 => Proposal {
                reads: vec![Span { lane, start, end: FAR }],
                ..self.propose(site, Span { lane, start, end: end - 1 })
            },
            _ => self.propose(site, Span { lane, start, end: FAR }),
        }
    }
}

pub async fn take(
    site: &mut Site,
    stage: usize,
    worker: &str,
    max_records: u32,
    until_caught_up: bool,
) -> Result<Found, Miss> {
    let request = v1::TakeRequest {
        group: wire::group(stage),
        topics: vec![TOPICS[stage].0.into()],
        worker: worker.into(),
        max_records,
        lease_ms: LEASE_MS,
        wait_ms: TAKE_WAIT_MS,
        until_caught_up,
        timeout_ms: WAIT_MS,
    };
    let (node, pending) = (site.any_node(), site.invoke(Call::Take(stage)));
    let taken = match site.call(node, TAKE_WAIT_MS + WAIT_MS, request).await {
        Ok(taken) => taken,
        Err(miss) => {
            pending.complete(miss.clone());
            return Err(miss);
        }
    };
    let Some(window) = taken.window else {
        pending.complete(Reply::Nothing);
        return Ok(if taken.caught_up { Found::CaughtUp } else { Found::Nothing });
    };
    let span = Span::from(window.span.clone().unwrap_or_default());
    let records = wire::seen(taken.records);
    pending.complete(Reply::Window(span, window.lease, records.clone()));
    // The checker reports a window that is not of this stage.
    let is_usable = span.lane.0 == stage && span.start < span.end;
    Ok(if is_usable { Found::Window(Held { window, span, records }) } else { Found::Nothing })
}

/// Sends a decision until it is answered, and now and then once more. Says whether it committed.
pub async fn decide(site: &mut Site, held: &Held, proposal: Proposal) -> bool {
    let (request, stage) = (request(held, &proposal), proposal.window.lane.0);
    let pending = site.invoke(Call::Decide(proposal));
    let (mut is_in_doubt, mut last) = (false, String::new());
    for _ in 0..ATTEMPTS {
        let node = site.any_node();
        match site.call(node, WAIT_MS, request.clone()).await.map(|answer| answer.outcome) {
            Ok(Some(Outcome::Decided(id))) => {
                pending.complete(Reply::Decided(id.into()));
                site.achieve(DECIDED[stage]);
                if site.dice.random_ratio(1, 10) {
                    let node = site.any_node();
                    drop(site.call(node, WAIT_MS, request).await);
                }
                return true;
            }
            Ok(Some(Outcome::Superseded(refusal))) => {
                last = Miss::Refused(refusal.into()).into();
                break;
            }
            Ok(None) => (is_in_doubt, last) = (true, "an answer without an outcome".into()),
            Err(Miss::Unknown(why)) => (is_in_doubt, last) = (true, why),
            Err(refused @ Miss::Refused(_)) if !is_in_doubt => {
                last = refused.into();
                break;
            }
            Err(miss) => last = miss.into(),
        }
    }
    pending.complete(if is_in_doubt { Step::info(last) } else { Step::fail(last) });
    false
}

fn request(held: &Held, proposal: &Proposal) -> v1::DecideRequest {
    let Proposal { window, reads, outputs, gave_up, .. } = proposal;
    let output = |&(lane, value): &(Lane, _)| v1::Output {
        topic: lane.topic().into(),
        partition: Some(lane.1),
        record: Some(payload::record(value)),
    };
    let topic_id = held.window.span.as_ref().map_or(0, |span| span.topic_id);
    let span = Some(v1::Span { topic_id, ..(*window).into() });
    v1::DecideRequest {
        window: Some(v1::Window { span, ..held.window.clone() }),
        reads: reads.iter().map(|&read| read.into()).collect(),
        outputs: if *gave_up { Vec::new() } else { outputs.iter().map(output).collect() },
        give_up: gave_up.then(|| v1::GiveUp {
            reason: "by chance".into(),
            dead_letter_topic: DEAD_LETTERS.topic().into(),
        }),
        keep_lease: window.end < held.span.end,
        timeout_ms: WAIT_MS,
    }
}
