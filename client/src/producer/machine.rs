//! A producer's decisions, with no I/O: events and the time go in, effects come out.
//!
//! Invariant: a lane that has work is either due or covered by `wake_at`.
//! Ordinary traffic touches only its own lane, so idle partitions cost nothing.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use asof_proto::{NodeId, v1};
use rand::{SeedableRng, rngs::StdRng};

use super::{
    Outcome,
    buffer::{Draft, Ticket},
    lane::{Context, Lane, Rules, partition_of},
    links::{LinkId, Links},
};
use crate::{Error, Refusal, Token, call::SILENCE, connection::Server};

/// Something for the driver to do, in order.
#[derive(Debug)]
pub enum Effect {
    /// Open an append stream. Leads to `Opened` or `Closed`.
    Open {
        link: LinkId,
        server: Server,
    },
    Close {
        link: LinkId,
    },
    Send {
        link: LinkId,
        request: v1::AppendRequest,
    },
    /// Ask for a sign of life, apart from the stream. Leads to `Probed`, or to nothing.
    Probe {
        link: LinkId,
        server: Server,
    },
    /// Ask where the nodes are. Leads to `Described`, or to nothing.
    Describe,
    /// Seal a producer id. Leads to `Sealed`.
    Seal {
        token: Token,
        timeout: Duration,
    },
    /// Refuse the partition's records that the machine has not been given yet.
    /// Comes before the reports of the failure.
    Fail {
        partition: u32,
        cause: Refusal,
    },
    /// Announce the outcome of a batch's first record.
    Report {
        partition: u32,
        ticket: Ticket,
        outcome: Outcome,
    },
}

#[derive(Debug)]
pub enum Event {
    Opened {
        link: LinkId,
    },
    Closed {
        link: LinkId,
        why: String,
    },
    Answered {
        link: LinkId,
        response: v1::AppendResponse,
    },
    Probed {
        link: LinkId,
    },
    Described {
        server: Server,
        description: v1::DescribeTopicResponse,
    },
    /// Brings the partition's mark, on success.
    Sealed {
        partition: u32,
        result: Result<u64, Error>,
    },
}

#[derive(Debug)]
pub struct Machine {
    lanes: Vec<Lane>,
    cx: Context,
    due: BTreeSet<u32>,
    lanes_wake_at: Option<Instant>,
    described_at: Option<Instant>,
}

impl Machine {
    /// `description` came from the server `from`.
    pub fn new(
        rules: Rules,
        servers: Vec<Server>,
        from: &Server,
        description: &v1::DescribeTopicResponse,
        seed: [u8; 32],
    ) -> Self {
        let mut rng = StdRng::from_seed(seed);
        let mut links = Links::new(servers);
        let from = links.index_of(from);
        links.learn(from, description, !rules.only_listed);
        let routes = (0..).zip(&description.routes);
        let lanes = routes.map(|(index, route)| Lane::new(index, route, from, &mut rng)).collect();
        let cx = Context { rules, links, effects: VecDeque::new(), rng, stopped: None };
        Self { lanes, cx, due: BTreeSet::new(), lanes_wake_at: None, described_at: None }
    }

    /// Whether the partition has nothing queued or in flight.
    pub fn is_idle(&self, partition: u32) -> bool {
        self.lanes[partition as usize].is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.lanes.iter().all(Lane::is_empty)
    }

    pub fn handle_draft(&mut self, now: Instant, partition: u32, draft: Draft) {
        self.lanes[partition as usize].handle_draft(now, draft);
        self.due.insert(partition);
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        match event {
            Event::Answered { link, response } => {
                self.cx.links.handle_answer(now, link);
                if response.leader != 0 && !self.cx.links.knows(NodeId(response.leader)) {
                    self.describe(now);
                }
                let partition = partition_of(response.id);
                if let Some(lane) = self.lanes.get_mut(partition as usize) {
                    lane.handle_answer(now, link, response);
                    self.due.insert(partition);
                }
                return;
            }
            Event::Opened { link } => self.cx.links.handle_opened(now, link),
            Event::Probed { link } => self.cx.links.handle_probed(now, link),
            Event::Closed { link, why } => self.close(now, link, &why),
            Event::Described { server, description } => {
                let from = self.cx.links.index_of(&server);
                self.cx.links.learn(from, &description, !self.cx.rules.only_listed);
            }
            Event::Sealed { partition, result } => {
                self.lanes[partition as usize].handle_sealed(now, result, &mut self.cx);
            }
        }
        self.wake_all();
    }

    /// When [`Self::handle_timeout`] next has something to do.
    pub fn wake_at(&self) -> Option<Instant> {
        self.cx.links.next_check(self.cx.rules.timeout).into_iter().chain(self.lanes_wake_at).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.wake_at().is_some_and(|wake_at| wake_at <= now) {
            for link in self.cx.links.check(now, self.cx.rules.timeout, &mut self.cx.effects) {
                self.close(now, link, "it fell silent");
            }
            self.wake_all();
        }
    }

    /// The next thing to do. Call it until there is nothing, after any input.
    pub fn poll_effect(&mut self, now: Instant) -> Option<Effect> {
        while self.cx.effects.is_empty() {
            let partition = self.due.pop_first()?;
            let again = self.lanes[partition as usize].advance(now, &mut self.cx);
            self.lanes_wake_at = self.lanes_wake_at.into_iter().chain(again).min();
        }
        let effect = self.cx.effects.pop_front();
        if self.cx.stopped.is_some() && matches!(effect, Some(Effect::Fail { .. })) {
            self.wake_all();
        }
        effect
    }

    fn close(&mut self, now: Instant, link: LinkId, why: &str) {
        if self.cx.links.close(now, link, why) {
            self.cx.effects.push_back(Effect::Close { link });
            self.lanes.iter_mut().for_each(|lane| lane.handle_closed(now, link));
            // The node may have come back at another address.
            self.describe(now);
        }
    }

    fn describe(&mut self, now: Instant) {
        if !self.cx.rules.only_listed && self.described_at.is_none_or(|at| now >= at + SILENCE) {
            self.described_at = Some(now);
            self.cx.effects.push_back(Effect::Describe);
        }
    }

    fn wake_all(&mut self) {
        self.lanes_wake_at = None;
        let busy = (0..).zip(&self.lanes).filter(|(_, lane)| !lane.is_empty());
        self.due.extend(busy.map(|(partition, _)| partition));
    }
}
