//! One partition's batches, from first attempt to outcome, with no I/O.
//!
//! Invariants:
//! - A batch is refused only if every attempt at it was refused. One attempt
//!   without an answer puts it in doubt, and only a commit ends that, or a condition
//!   that can never hold again.
//! - A batch in doubt never changes its producer id, sequence or mark.
//! - After a failure the id is never used again, and if anything was in doubt,
//!   nothing more is sent until the id is sealed.
//!
//! When an attempt fails, the lane waits for the other answers, then sends its
//! oldest batch alone until that commits.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use asof_proto::{
    NodeId, Offset, TopicId,
    batch::{Batch, Compression, Stamp, next_sequence},
    limits::PRODUCER_WINDOW,
    v1::{self, append_request::Payload, append_response::Outcome as Answer},
};
use rand::{RngExt, rngs::StdRng};

use super::{
    Outcome,
    buffer::{Draft, Ticket, stopped_by},
    conditional::is_for_good,
    links::{LinkId, Links, Wish},
    machine::Effect,
};
use crate::{
    Error, Reason, Refusal, Token,
    call::{GRACE, backoff, shortest_attempt, timeout_ms},
};

/// What holds for all of a producer's lanes.
#[derive(Clone, Debug)]
pub struct Rules {
    pub topic: Arc<str>,
    pub topic_id: TopicId,
    pub timeout: Duration,
    pub compression: Compression,
    pub max_batch_bytes: usize,
    pub fail_stop: bool,
    pub audit: bool,
    /// By partition.
    pub claims: BTreeMap<u32, u64>,
    pub only_listed: bool,
}

/// What lanes share.
#[derive(Debug)]
pub struct Context {
    pub rules: Rules,
    pub links: Links,
    pub effects: VecDeque<Effect>,
    pub rng: StdRng,
    /// Set once a fail-stop producer has failed.
    pub stopped: Option<Refusal>,
}

/// A batch that has been given its sequence.
#[derive(Debug)]
struct Flight {
    batch: Batch,
    ticket: Ticket,
    sequence: i32,
    mark: u64,
    expected: Option<Offset>,
    in_doubt: bool,
    state: State,
}

#[derive(Debug)]
enum State {
    /// To be sent, with the refusal of its last attempt if it got one.
    Waiting(Option<v1::Refusal>),
    Sent {
        request: u64,
        link: LinkId,
    },
    Committed(Offset),
}

#[derive(Debug)]
pub struct Lane {
    partition: u32,
    producer_id: i64,
    next_sequence: i32,
    mark: u64,
    requests: u32,
    /// At most `PRODUCER_WINDOW` batches, from the oldest without an outcome.
    window: VecDeque<Flight>,
    queue: VecDeque<Draft>,
    /// A former id that must be sealed before anything is sent.
    unsealed: Option<Token>,
    sealing: bool,
    /// When the lane last committed, or ceased to be empty.
    progress: Option<Instant>,
    /// Rounds of attempts that have failed since then.
    failures: u32,
    retry_at: Option<Instant>,
    /// The best reason so far for the lack of progress.
    cause: Option<Refusal>,
    wish: Wish,
}

/// The partition that a request's id belongs to.
pub fn partition_of(request: u64) -> u32 {
    (request >> 32) as u32
}

impl Lane {
    pub fn new(partition: u32, route: &v1::Route, fallback: usize, rng: &mut StdRng) -> Self {
        Self {
            partition,
            producer_id: new_producer_id(rng),
            next_sequence: 0,
            mark: route.mark,
            requests: 0,
            window: VecDeque::new(),
            queue: VecDeque::new(),
            unsealed: None,
            sealing: false,
            progress: None,
            failures: 0,
            retry_at: None,
            cause: None,
            wish: Wish { leader: route.leader.map(NodeId), fallback, failed: None },
        }
    }

    pub fn is_empty(&self) -> bool {
        self.window.is_empty() && self.queue.is_empty()
    }

    pub fn handle_draft(&mut self, now: Instant, draft: Draft) {
        self.progress.get_or_insert(now);
        self.queue.push_back(draft);
    }

    pub fn handle_answer(&mut self, now: Instant, link: LinkId, response: v1::AppendResponse) {
        let awaited = |flight: &&mut Flight| matches!(flight.state, State::Sent { request, .. } if request == response.id);
        let Some(flight) = self.window.iter_mut().find(awaited) else { return };
        self.wish.leader = (response.leader != 0).then_some(NodeId(response.leader));
        match response.outcome {
            Some(Answer::Committed(committed)) => {
                flight.state = State::Committed(Offset(committed.offset));
                self.mark = self.mark.max(committed.mark);
                self.wish.fallback = link.server;
                return;
            }
            Some(Answer::Refused(refusal)) => {
                let cause = Refusal::from_wire(refusal.clone());
                flight.state = State::Waiting(Some(refusal));
                if cause.reason == Reason::Frozen {
                    self.wish.leader = None;
                }
                if cause.reason.is_passing() {
                    self.note_cause(cause);
                }
            }
            Some(Answer::Unknown(_)) | None => {
                flight.in_doubt = true;
                flight.state = State::Waiting(None);
            }
        }
        self.note_failure(now, link);
    }

    /// The link will give no more answers.
    pub fn handle_closed(&mut self, now: Instant, closed: LinkId) {
        if self.link_in_use() == Some(closed) {
            self.abandon_attempts();
            self.note_failure(now, closed);
        }
    }

    pub fn handle_sealed(&mut self, now: Instant, result: Result<u64, Error>, cx: &mut Context) {
        self.sealing = false;
        match result {
            Ok(mark) => {
                self.unsealed = None;
                self.mark = self.mark.max(mark);
                return self.note_progress(now);
            }
            Err(Error::Refused(refusal)) if !refusal.reason.is_passing() => {
                return self.fail(refusal, cx);
            }
            Err(Error::Refused(refusal)) => self.note_cause(refusal),
            Err(error) => self.note_cause(Refusal::new(Reason::Unreachable, error.to_string())),
        }
        self.failures += 1;
        self.retry_at = Some(now + backoff(self.failures));
    }

    /// Does all that can be done now. Returns when to call again, if no event comes first.
    pub fn advance(&mut self, now: Instant, cx: &mut Context) -> Option<Instant> {
        while let Some(&Flight { state: State::Committed(offset), .. }) = self.window.front() {
            let ticket = self.window.pop_front()?.ticket;
            let partition = self.partition;
            let outcome = Outcome::Committed { partition, offset };
            cx.effects.push_back(Effect::Report { partition, ticket, outcome });
            self.note_progress(now);
        }
        let deadline = self.progress? + cx.rules.timeout;
        let last_start = deadline - shortest_attempt(cx.rules.timeout);
        let may_send = now <= last_start && cx.stopped.is_none();
        if self.link_in_use().is_some() || (self.sealing && cx.stopped.is_none()) {
            if now < deadline + GRACE {
                let is_smooth = self.failures == 0 && self.retry_at.is_none() && !self.sealing;
                let again = if may_send && is_smooth { self.send(now, deadline, cx) } else { None };
                return again.or(Some(deadline + GRACE));
            }
            self.abandon_attempts();
        }
        if let Err(refusal) = self.weigh_refusal(cx) {
            self.fail(refusal, cx);
            return None;
        }
        if !may_send {
            let trouble = cx.links.trouble.as_deref().unwrap_or("no answer in time");
            let unreachable =
                Refusal::new(Reason::Unreachable, format!("no node answered: {trouble}"));
            self.fail(self.cause.clone().or(cx.stopped.clone()).unwrap_or(unreachable), cx);
            return None;
        }
        if let Some(retry_at) = self.retry_at.filter(|retry_at| now < *retry_at) {
            return Some(retry_at);
        }
        self.retry_at = None;
        if let Some(token) = self.unsealed.clone() {
            self.sealing = true;
            cx.effects.push_back(Effect::Seal { token, timeout: deadline - now });
            return Some(deadline + GRACE);
        }
        self.send(now, deadline, cx).or(Some(deadline + GRACE))
    }

    /// Acts on the oldest batch's refusal. Those of later batches only follow from it.
    fn weigh_refusal(&mut self, cx: &mut Context) -> Result<(), Refusal> {
        let mut refusals = self.window.iter_mut().map(|flight| match &mut flight.state {
            State::Waiting(refusal) => refusal.take(),
            _ => None,
        });
        let oldest = refusals.next().flatten();
        refusals.for_each(drop);
        let Some(refusal) = oldest else { return Ok(()) };
        let expected = self.window.front().and_then(|oldest| oldest.expected);
        if is_for_good(&refusal, expected, cx.rules.claims.get(&self.partition).copied()) {
            // Nor can a later batch commit, without this one's sequence before it.
            self.window.iter_mut().for_each(|flight| flight.in_doubt = false);
        }
        let nothing_written = (self.window.iter())
            .all(|flight| !flight.in_doubt && matches!(flight.state, State::Waiting(_)));
        match refusal.reason() {
            v1::Reason::Frozen | v1::Reason::Busy => {}
            // All earlier batches have committed, so a partition that misses one has forgotten them.
            v1::Reason::ProducerForgotten | v1::Reason::OutOfSequence if nothing_written => {
                self.mark = self.mark.max(refusal.mark.unwrap_or(0));
                self.renew(&mut cx.rng);
            }
            v1::Reason::OutOfSequence => {}
            _ => return Err(Refusal::from_wire(refusal)),
        }
        Ok(())
    }

    /// Sends what the window allows. Returns when to try again if there is no link yet.
    fn send(&mut self, now: Instant, deadline: Instant, cx: &mut Context) -> Option<Instant> {
        let width = if self.failures == 0 { PRODUCER_WINDOW } else { 1 };
        let is_waiting = |flight: &Flight| matches!(flight.state, State::Waiting(_));
        let has_more = self.window.len() < width && !self.queue.is_empty();
        if !has_more && !self.window.iter().take(width).any(is_waiting) {
            return None;
        }
        let link = match cx.links.choose(now, self.wish, &mut cx.effects) {
            Ok(link) => link,
            Err(again) => return Some(again),
        };
        // Only one stream keeps requests in order, so a change of node waits for the answers.
        if self.link_in_use().is_some_and(|in_use| in_use != link) {
            return None;
        }
        while self.window.len() < width
            && let Some(draft) = self.queue.pop_front()
        {
            self.launch(draft, &cx.rules);
        }
        for flight in self.window.iter_mut().take(width).filter(|flight| is_waiting(flight)) {
            self.requests = self.requests.wrapping_add(1);
            let id = u64::from(self.partition) << 32 | u64::from(self.requests);
            flight.state = State::Sent { request: id, link };
            cx.links.handle_sent(now, link);
            let request = v1::AppendRequest {
                topic: cx.rules.topic.to_string(),
                partition: self.partition,
                payload: Some(Payload::Batch(flight.batch.bytes().clone())),
                timeout_ms: timeout_ms(deadline - now),
                id,
                topic_id: cx.rules.topic_id.0,
                mark: flight.mark,
                audit: cx.rules.audit,
                expected_offset: flight.expected.map(|offset| offset.0),
                claim: cx.rules.claims.get(&self.partition).copied(),
            };
            cx.effects.push_back(Effect::Send { link, request });
        }
        None
    }

    fn launch(&mut self, Draft { records, ticket, expected }: Draft, rules: &Rules) {
        let stamp = self.stamp(records.count());
        let batch = (records.finish_within(rules.max_batch_bytes, rules.compression, Some(stamp)))
            .expect("a draft is neither empty nor too large, and codecs write to memory");
        let (sequence, mark, state) = (stamp.sequence, self.mark, State::Waiting(None));
        self.window.push_back(Flight {
            batch,
            ticket,
            sequence,
            mark,
            expected,
            in_doubt: false,
            state,
        });
    }

    fn stamp(&mut self, count: u32) -> Stamp {
        let sequence = self.next_sequence;
        self.next_sequence = next_sequence(sequence, count);
        Stamp { id: self.producer_id, epoch: 0, sequence }
    }

    /// Takes a new id, and gives it to the batches in the window.
    fn renew(&mut self, rng: &mut StdRng) {
        (self.producer_id, self.next_sequence) = (new_producer_id(rng), 0);
        for mut flight in std::mem::take(&mut self.window) {
            let stamp = self.stamp(flight.batch.count());
            flight.batch = flight.batch.with_stamp(stamp);
            (flight.sequence, flight.mark) = (stamp.sequence, self.mark);
            self.window.push_back(flight);
        }
    }

    /// Gives every batch its final outcome. No attempt may be awaiting an answer.
    fn fail(&mut self, cause: Refusal, cx: &mut Context) {
        if self.is_empty() {
            return;
        }
        let partition = self.partition;
        // A wrong offset is the oldest batch's own, and says nothing of the others' conditions.
        let is_own = cause.reason == Reason::UnexpectedOffset;
        let behind = if is_own { stopped_by(&cause) } else { cause.clone() };
        let mut own = Some(cause.clone());
        cx.effects.push_back(Effect::Fail { partition, cause: behind.clone() });
        let token = Token {
            topic: cx.rules.topic.clone(),
            topic_id: cx.rules.topic_id,
            partition,
            producer_id: self.producer_id,
            mark: self.window.front().map_or(self.mark, |oldest| oldest.mark),
            sequence: 0,
        };
        for Flight { ticket, sequence, in_doubt, state, .. } in self.window.drain(..) {
            let cause = own.take().unwrap_or_else(|| behind.clone());
            let outcome = match state {
                State::Committed(offset) => Outcome::Committed { partition, offset },
                State::Waiting(_) if !in_doubt => Outcome::Refused(cause),
                State::Waiting(_) | State::Sent { .. } => {
                    self.unsealed = Some(token.clone());
                    Outcome::Unknown(Token { sequence, ..token.clone() })
                }
            };
            cx.effects.push_back(Effect::Report { partition, ticket, outcome });
        }
        for Draft { ticket, .. } in self.queue.drain(..) {
            let outcome = Outcome::Refused(behind.clone());
            cx.effects.push_back(Effect::Report { partition, ticket, outcome });
        }
        self.renew(&mut cx.rng);
        (self.progress, self.failures, self.retry_at, self.cause) = (None, 0, None, None);
        if cx.rules.fail_stop {
            cx.stopped.get_or_insert_with(|| stopped_by(&cause));
        }
    }

    fn link_in_use(&self) -> Option<LinkId> {
        self.window.iter().find_map(|flight| match flight.state {
            State::Sent { link, .. } => Some(link),
            _ => None,
        })
    }

    fn abandon_attempts(&mut self) {
        for flight in &mut self.window {
            if matches!(flight.state, State::Sent { .. }) {
                (flight.in_doubt, flight.state) = (true, State::Waiting(None));
            }
        }
    }

    fn note_progress(&mut self, now: Instant) {
        self.progress = (!self.is_empty()).then_some(now);
        // A later batch may have failed while this one committed.
        if self.retry_at.is_none() || self.window.is_empty() {
            (self.failures, self.retry_at, self.cause) = (0, None, None);
            self.wish.failed = None;
        }
    }

    fn note_failure(&mut self, now: Instant, link: LinkId) {
        if self.retry_at.is_none() {
            self.failures = self.failures.saturating_add(1);
            self.retry_at = Some(now + backoff(self.failures));
        }
        self.wish.fallback = link.server + 1;
        self.wish.failed = Some((link.server, now));
    }

    /// Keeps "frozen" over any other cause, since it says most.
    fn note_cause(&mut self, cause: Refusal) {
        let is_frozen = |cause: &Refusal| cause.reason == Reason::Frozen;
        if is_frozen(&cause) || !self.cause.as_ref().is_some_and(is_frozen) {
            self.cause = Some(cause);
        }
    }
}

fn new_producer_id(rng: &mut StdRng) -> i64 {
    rng.random_range(1 << 62..=i64::MAX)
}
