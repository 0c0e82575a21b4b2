//! Three model nodes around two model partitions, which keep the protocol's
//! promises and no more: a request may commit long after its stream has gone.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use asof_proto::{
    TopicId,
    batch::{Batch, BatchBuilder, Compression, Record, next_sequence},
    limits::PRODUCER_WINDOW,
    v1::{self, Reason, append_request::Payload, append_response::Outcome as Answer},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    Outcome, Receipt, Refusal, Settlement, Token,
    connection::Server,
    producer::{
        buffer::{Draft, Ticket},
        lane::Rules,
        links::LinkId,
        machine::{Effect, Event, Machine},
        receipt::Slot,
    },
};

pub const TIMEOUT: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    Paused,
    Dead,
}

#[derive(Default)]
struct Partition {
    /// The number of each batch, all of which hold one record.
    log: Vec<usize>,
    producers: BTreeMap<i64, Producer>,
    mark: u64,
    forgotten_before: u64,
}

#[derive(Default)]
struct Producer {
    recent: VecDeque<v1::SettledBatch>,
    sealed: bool,
    too_late: bool,
}

impl Partition {
    fn append(&mut self, request: &v1::AppendRequest) -> Answer {
        let Some(Payload::Batch(bytes)) = request.payload.clone() else { panic!("no batch") };
        let batch = Batch::parse(bytes).unwrap();
        let number = batch.validate().unwrap() as usize;
        let stamp = batch.stamp().unwrap();
        if !self.producers.contains_key(&stamp.id) && request.mark < self.forgotten_before {
            let refusal = v1::Refusal::new(Reason::ProducerForgotten, "forgotten");
            return Answer::Refused(v1::Refusal { mark: Some(self.mark), ..refusal });
        }
        let Producer { recent, sealed, .. } = self.producers.entry(stamp.id).or_default();
        let expected = recent.back().map_or(0, |last| next_sequence(last.sequence, last.count));
        let offset = match recent.iter().find(|it| it.sequence == stamp.sequence) {
            Some(duplicate) => duplicate.offset,
            None if *sealed => return refused(Reason::ProducerSealed),
            None if stamp.sequence != expected => return refused(Reason::OutOfSequence),
            None => {
                let offset = self.log.len() as u64;
                self.log.push(number);
                self.mark += 1;
                recent.push_back(v1::SettledBatch { sequence: expected, count: 1, offset });
                recent.drain(..recent.len().saturating_sub(PRODUCER_WINDOW));
                offset
            }
        };
        Answer::Committed(v1::Committed { offset, count: 1, mark: self.mark, append_time: None })
    }

    fn seal(&mut self, token: &Token) -> v1::SettleResponse {
        let too_late = token.mark < self.forgotten_before;
        let producer = self.producers.entry(token.producer_id);
        let producer = producer.or_insert(Producer { too_late, ..Producer::default() });
        producer.sealed = true;
        let committed = producer.recent.iter().copied().collect();
        v1::SettleResponse { committed, too_late: producer.too_late, mark: self.mark }
    }
}

fn refused(reason: Reason) -> Answer {
    Answer::Refused(v1::Refusal::new(reason, reason.as_str_name()))
}

pub struct World {
    pub health: [Health; 3],
    pub leader: Option<usize>,
    /// How long a node holds a write while there is no leader, if the sender waits that long.
    pub hold: Duration,
    pub lose_answers: bool,
    pub disk_full: bool,
    /// Delays, "busy" and "unknown" at random.
    pub chaos: bool,
    /// How many requests each node was handed.
    pub attempts: [usize; 3],
    machine: Machine,
    partitions: [Partition; 2],
    slots: Vec<Arc<Slot>>,
    open: Vec<LinkId>,
    /// What the nodes have yet to act on, with the time it was sent.
    inbox: Vec<(Instant, Effect)>,
    /// Requests whose answers are lost, and which may commit at any time.
    strays: Vec<v1::AppendRequest>,
    began: Instant,
    now: Instant,
    rng: StdRng,
}

impl World {
    pub fn new(seed: u64, fail_stop: bool) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let node = |id| v1::Node { id, address: format!("node:{id}"), up: true };
        let route = v1::Route { leader: Some(1), ..Default::default() };
        let description = v1::DescribeTopicResponse {
            routes: vec![route; 2],
            nodes: (1..=3).map(node).collect(),
            node: 1,
            topic: None,
        };
        let rules = Rules {
            audit: false,
            claims: <_>::default(),
            topic: "t".into(),
            topic_id: TopicId::FIRST,
            timeout: TIMEOUT,
            compression: Compression::None,
            max_batch_bytes: 1 << 20,
            fail_stop,
            only_listed: false,
        };
        let first = Server::parse("node:1").unwrap();
        let now = Instant::now();
        Self {
            health: [Health::Up; 3],
            leader: Some(0),
            hold: Duration::ZERO,
            lose_answers: false,
            disk_full: false,
            chaos: false,
            attempts: [0; 3],
            machine: Machine::new(rules, vec![first.clone()], &first, &description, rng.random()),
            partitions: Default::default(),
            slots: Vec::new(),
            open: Vec::new(),
            inbox: Vec::new(),
            strays: Vec::new(),
            began: now,
            now,
            rng,
        }
    }

    /// Sends a batch, and returns its number.
    pub fn send(&mut self, partition: u32) -> usize {
        let number = self.slots.len();
        let mut records = BatchBuilder::new();
        records.push(&Record { timestamp: number as i64, ..Record::default() });
        let ticket = Ticket::default();
        self.slots.push(ticket.slot.clone());
        self.machine.handle_draft(self.now, partition, Draft { records, ticket, expected: None });
        number
    }

    /// Runs until the batch has its outcome.
    pub fn outcome(&mut self, batch: usize) -> Outcome {
        let receipt = Receipt::new(self.slots[batch].clone(), 0);
        let deadline = self.now + TIMEOUT * 100;
        while receipt.outcome().is_none() && self.now < deadline {
            self.tick();
        }
        receipt.outcome().expect("the batch is stuck")
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.tick();
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.now - self.began
    }

    pub fn log(&self, partition: u32) -> Vec<usize> {
        self.partitions[partition as usize].log.clone()
    }

    pub fn settle(&mut self, token: &Token) -> Settlement {
        Settlement::of(token.sequence, &self.partitions[token.partition as usize].seal(token))
    }

    pub fn kill(&mut self, node: usize) {
        self.health[node] = Health::Dead;
        for link in self.open.extract_if(.., |link| link.server == node) {
            self.machine.handle(self.now, Event::Closed { link, why: "reset".into() });
        }
    }

    /// The partition drops all that it knows of producers.
    pub fn forget(&mut self, partition: usize) {
        let partition = &mut self.partitions[partition];
        partition.producers.clear();
        partition.mark += 1;
        partition.forgotten_before = partition.mark;
    }

    /// Ends every fault, and lets every stray request try its luck.
    pub fn heal(&mut self) {
        (self.health, self.leader) = ([Health::Up; 3], Some(0));
        (self.chaos, self.disk_full) = (false, false);
        for request in std::mem::take(&mut self.strays) {
            self.partitions[request.partition as usize].append(&request);
        }
    }

    fn tick(&mut self) {
        self.machine.handle_timeout(self.now);
        while let Some(effect) = self.machine.poll_effect(self.now) {
            match effect {
                Effect::Report { ticket, outcome, .. } => ticket.slot.fill(outcome),
                Effect::Close { link } => self.open.retain(|open| *open != link),
                Effect::Describe | Effect::Fail { .. } => {}
                Effect::Send { link, .. } => {
                    self.attempts[link.server] += 1;
                    self.inbox.push((self.now, effect));
                }
                _ => self.inbox.push((self.now, effect)),
            }
        }
        self.now += TICK;
        for (sent, effect) in std::mem::take(&mut self.inbox) {
            if self.chance(3) || !self.deliver(sent, &effect) {
                self.inbox.push((sent, effect));
            }
        }
        if self.leader.is_some() && !self.strays.is_empty() && self.chance(40) {
            let request = self.strays.remove(0);
            self.partitions[request.partition as usize].append(&request);
        }
    }

    fn chance(&mut self, one_in: u32) -> bool {
        self.chaos && self.rng.random_ratio(1, one_in)
    }

    /// Returns false if the effect must wait.
    fn deliver(&mut self, sent: Instant, effect: &Effect) -> bool {
        let waited = self.now - sent;
        let event = match *effect {
            Effect::Open { link, .. } | Effect::Probe { link, .. } | Effect::Send { link, .. }
                if self.health[link.server] == Health::Paused =>
            {
                return false;
            }
            Effect::Open { link, .. } if self.health[link.server] == Health::Dead => {
                Event::Closed { link, why: "connection refused".into() }
            }
            Effect::Open { link, .. } => {
                self.open.push(link);
                Event::Opened { link }
            }
            Effect::Probe { link, .. } if self.health[link.server] == Health::Up => {
                Event::Probed { link }
            }
            Effect::Send { ref request, link } if !self.open.contains(&link) && self.chaos => {
                self.strays.push(request.clone());
                return true;
            }
            Effect::Send { ref request, link } => {
                let patience = Duration::from_millis(request.timeout_ms.into()).mul_f32(0.98);
                let outcome = match self.leader {
                    None if waited < self.hold.min(patience) => return false,
                    None => refused(Reason::Frozen),
                    Some(_) => self.answer(request),
                };
                if self.lose_answers || !self.open.contains(&link) {
                    return true;
                }
                let leader = self.leader.map_or(0, |leader| leader as u32 + 1);
                let response =
                    v1::AppendResponse { id: request.id, outcome: Some(outcome), leader };
                Event::Answered { link, response }
            }
            Effect::Seal { ref token, timeout } => {
                let result = match self.leader {
                    Some(_) => Ok(self.partitions[token.partition as usize].seal(token).mark),
                    None if waited < timeout => return false,
                    None => Err(Refusal::new(crate::Reason::Frozen, "frozen").into()),
                };
                Event::Sealed { partition: token.partition, result }
            }
            _ => return true,
        };
        self.machine.handle(self.now, event);
        true
    }

    fn answer(&mut self, request: &v1::AppendRequest) -> Answer {
        if self.disk_full {
            refused(Reason::DiskFull)
        } else if self.chance(20) {
            refused(Reason::Busy)
        } else if self.chance(20) {
            self.strays.push(request.clone());
            Answer::Unknown(v1::Unknown::default())
        } else {
            self.partitions[request.partition as usize].append(request)
        }
    }
}
