//! Which nodes a producer can use, with no I/O.
//!
//! Invariant: a batch is handed only to a stream that its node has accepted,
//! and a retry only to a node that has been heard from since the failure. A
//! node that was dead or paused beforehand thus cannot put a batch in doubt.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use asof_proto::{NodeId, v1};

use super::machine::Effect;
use crate::{
    call::{GRACE, HEDGE, QUIET, SILENCE, backoff},
    connection::Server,
};

/// One append stream. Each stream to a server has a new generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub server: usize,
    generation: u64,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Closed { retry_at: Option<Instant> },
    Opening { since: Instant },
    Open(Open),
}

#[derive(Clone, Copy, Debug)]
struct Open {
    /// The node's last sign of life, on the stream or in answer to a probe.
    heard: Instant,
    /// When the probe that is under way was sent.
    probed: Option<Instant>,
    unanswered: u32,
    /// Since when the stream has owed an answer and given none.
    owing_since: Instant,
}

#[derive(Debug)]
struct Link {
    server: Server,
    generation: u64,
    state: State,
    /// Streams that have failed since one last gave an answer.
    failures: u32,
}

/// What a lane asks of the node for its next attempt.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wish {
    pub leader: Option<NodeId>,
    /// The server to try first if the leader is not to be had.
    pub fallback: usize,
    /// On which server and when the previous attempt failed, if it did.
    pub failed: Option<(usize, Instant)>,
}

#[derive(Debug)]
pub struct Links {
    links: Vec<Link>,
    servers_by_node: BTreeMap<NodeId, usize>,
    /// Why the last stream closed.
    pub trouble: Option<String>,
}

impl Links {
    pub fn new(servers: Vec<Server>) -> Self {
        let mut links = Self { links: vec![], servers_by_node: BTreeMap::new(), trouble: None };
        for server in &servers {
            links.index_of(server);
        }
        links
    }

    pub fn index_of(&mut self, server: &Server) -> usize {
        self.links.iter().position(|link| link.server == *server).unwrap_or_else(|| {
            let state = State::Closed { retry_at: None };
            self.links.push(Link { server: server.clone(), generation: 0, state, failures: 0 });
            self.links.len() - 1
        })
    }

    /// Notes where the nodes are. An address that has worked beats an advertised one.
    pub fn learn(&mut self, from: usize, description: &v1::DescribeTopicResponse, others: bool) {
        for node in description.nodes.iter().filter(|_| others) {
            let known = self.servers_by_node.get(&NodeId(node.id));
            if known.is_none_or(|&index| self.links[index].failures > 0)
                && let Ok(server) = Server::parse(&node.address)
            {
                let index = self.index_of(&server);
                self.servers_by_node.insert(NodeId(node.id), index);
            }
        }
        self.servers_by_node.insert(NodeId(description.node), from);
    }

    pub fn knows(&self, node: NodeId) -> bool {
        self.servers_by_node.contains_key(&node)
    }

    /// The link for an attempt, or when to ask again. Opens and probes links as needed.
    pub fn choose(
        &mut self,
        now: Instant,
        wish: Wish,
        effects: &mut VecDeque<Effect>,
    ) -> Result<LinkId, Instant> {
        let count = self.links.len();
        let leader = wish.leader.and_then(|node| self.servers_by_node.get(&node).copied());
        let (failed_on, failed_at) = wish.failed.unzip();
        let leader = leader.filter(|&leader| Some(leader) != failed_on);
        let others = (0..count).map(|step| (wish.fallback + step) % count);
        let mut again = now + HEDGE;
        for index in leader.into_iter().chain(others) {
            let link = &mut self.links[index];
            let waiting_since = match link.state {
                State::Open(open) if Some(open.heard) >= failed_at => {
                    return Ok(self.id(index));
                }
                State::Open(_) => self.probe(now, self.id(index), effects),
                State::Opening { since } => since,
                State::Closed { retry_at: Some(retry_at) } if now < retry_at => {
                    again = again.min(retry_at);
                    continue;
                }
                State::Closed { .. } => {
                    link.generation += 1;
                    link.state = State::Opening { since: now };
                    let server = link.server.clone();
                    effects.push_back(Effect::Open { link: self.id(index), server });
                    now
                }
            };
            if self.links[index].failures == 0 && now < waiting_since + HEDGE {
                return Err(waiting_since + HEDGE);
            }
        }
        Err(again)
    }

    /// Asks the node for a sign of life, unless that is under way. Returns since when it is.
    pub fn probe(&mut self, now: Instant, id: LinkId, effects: &mut VecDeque<Effect>) -> Instant {
        let server = self.links[id.server].server.clone();
        let Some(open) = self.open(id) else { return now };
        *open.probed.get_or_insert_with(|| {
            effects.push_back(Effect::Probe { link: id, server });
            now
        })
    }

    pub fn handle_opened(&mut self, now: Instant, id: LinkId) {
        if self.is_current(id) {
            let open = Open { heard: now, probed: None, unanswered: 0, owing_since: now };
            self.links[id.server].state = State::Open(open);
        }
    }

    pub fn handle_sent(&mut self, now: Instant, id: LinkId) {
        if let Some(open) = self.open(id) {
            if open.unanswered == 0 {
                open.owing_since = now;
            }
            open.unanswered += 1;
        }
    }

    pub fn handle_answer(&mut self, now: Instant, id: LinkId) {
        if let Some(open) = self.open(id) {
            open.unanswered = open.unanswered.saturating_sub(1);
            (open.heard, open.owing_since) = (now, now);
            self.links[id.server].failures = 0;
        }
    }

    pub fn handle_probed(&mut self, now: Instant, id: LinkId) {
        if let Some(open) = self.open(id) {
            (open.heard, open.probed) = (now, None);
        }
    }

    /// Returns whether the link was in use until now.
    pub fn close(&mut self, now: Instant, id: LinkId, why: &str) -> bool {
        if !self.is_current(id) {
            return false;
        }
        let link = &mut self.links[id.server];
        link.failures = link.failures.saturating_add(1);
        link.state = State::Closed { retry_at: Some(now + backoff(link.failures)) };
        self.trouble = Some(format!("{}: {why}", link.server));
        true
    }

    /// Probes the quiet links, and returns those to give up on.
    pub fn check(
        &mut self,
        now: Instant,
        timeout: Duration,
        effects: &mut VecDeque<Effect>,
    ) -> Vec<LinkId> {
        let mut silent = Vec::new();
        for index in 0..self.links.len() {
            let (probe_at, give_up_at) = self.links[index].timers(timeout);
            if give_up_at.is_some_and(|time| time <= now) {
                silent.push(self.id(index));
            } else if probe_at.is_some_and(|time| time <= now) {
                self.probe(now, self.id(index), effects);
            }
        }
        silent
    }

    /// When [`Self::check`] next has something to do.
    pub fn next_check(&self, timeout: Duration) -> Option<Instant> {
        let timers = self.links.iter().map(|link| link.timers(timeout));
        timers.flat_map(|(probe_at, give_up_at)| [probe_at, give_up_at]).flatten().min()
    }

    fn id(&self, server: usize) -> LinkId {
        LinkId { server, generation: self.links[server].generation }
    }

    fn is_current(&self, id: LinkId) -> bool {
        self.id(id.server) == id && !matches!(self.links[id.server].state, State::Closed { .. })
    }

    fn open(&mut self, id: LinkId) -> Option<&mut Open> {
        let link = &mut self.links[id.server];
        match &mut link.state {
            State::Open(open) if link.generation == id.generation => Some(open),
            _ => None,
        }
    }
}

impl Link {
    /// When to probe the node, and when to give the stream up.
    ///
    /// A node may rightly hold a write for the whole timeout, so a quiet stream
    /// is kept for that long, provided that the node answers probes.
    fn timers(&self, timeout: Duration) -> (Option<Instant>, Option<Instant>) {
        match self.state {
            State::Closed { .. } => (None, None),
            State::Opening { since } => (None, Some(since + SILENCE * self.failures.clamp(1, 4))),
            State::Open(Open { heard, probed, unanswered, owing_since }) => {
                let owing = unanswered > 0;
                let probe_at = (owing && probed.is_none()).then(|| heard.max(owing_since) + QUIET);
                let silent_at = probed.map(|at| (at + SILENCE - QUIET).max(heard + SILENCE));
                let stuck_at = owing.then(|| owing_since + timeout + GRACE);
                (probe_at, silent_at.into_iter().chain(stuck_at).min())
            }
        }
    }
}
