//! The simulated network: connections that behave as TCP's do.
//!
//! Invariant: a connection delivers a prefix of what was sent, in order. Faults decide only
//! when, and where the prefix ends. Those of links leave the clients' connections alone.

use std::{
    any::Any,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque},
    sync::Arc,
    time::Duration,
};

use asof_node::Node;
use parking_lot::Mutex;
use rand::RngExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Dice, trace::Trace};
use crate::schedule::{Cut, Link};

/// The process that the clients run in. Nodes are numbered from 1.
pub const CLIENTS: u32 = 0;
/// The longest way between a client and a node.
pub const CLIENT_HOP_MS: u64 = 3;
/// TCP's shortest wait before it sends a lost packet again.
const RESEND_MS: u64 = 200;

type Message = Box<dyn Any + Send>;
/// What a node does with a new connection.
pub type Service = Box<dyn FnOnce(Arc<Node>, Socket) + Send>;

/// A connection, and one of its ends: 0 dialled, and 1 accepted.
type Side = (u64, usize);

enum Packet {
    Open(Incoming),
    /// With a checksum of its content, for the trace.
    Data(Message, u32),
    Close,
}

/// A connection that waits to be accepted.
pub struct Incoming {
    side: Side,
    inbox: UnboundedReceiver<Message>,
    service: Service,
}

impl Incoming {
    pub fn accept(self, net: &Net, node: Arc<Node>) {
        (self.service)(node, Socket { net: net.clone(), side: self.side, inbox: self.inbox });
    }
}

struct End {
    process: u32,
    /// Absent once this end is gone.
    inbox: Option<UnboundedSender<Message>>,
    /// False until a listener has it.
    is_owned: bool,
    /// On its way to the other end, each with its time of arrival.
    sent: VecDeque<(u64, Packet)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrive(Side),
    Wake(u32),
}

/// What is wrong with the links between nodes.
#[derive(Default)]
pub struct Weather {
    pub delay_ms: u64,
    pub loss_percent: u32,
    /// Connections stall and reset at random.
    pub is_disrupted: bool,
    stalled: BTreeSet<Link>,
    refused: BTreeSet<Link>,
}

struct State {
    trace: Trace,
    dice: Dice,
    latency_ms: u64,
    weather: Weather,
    connections: BTreeMap<u64, [End; 2]>,
    opened: u64,
    agenda: BinaryHeap<Reverse<(u64, Event)>>,
    listeners: BTreeMap<u32, UnboundedSender<Incoming>>,
    /// Machines that do not even refuse.
    unpowered: BTreeSet<u32>,
    /// One bit for each process that has something new to do.
    woken: u32,
}

#[derive(Clone)]
pub struct Net(Arc<Mutex<State>>);

impl Net {
    /// A packet between nodes takes from 1 ms to `latency_ms`.
    pub fn new(trace: Trace, dice: Dice, latency_ms: u64) -> Self {
        let (weather, connections, agenda, listeners, unpowered) = Default::default();
        Self(Arc::new(Mutex::new(State {
            trace,
            dice,
            latency_ms,
            weather,
            connections,
            opened: 0,
            agenda,
            listeners,
            unpowered,
            woken: 0,
        })))
    }

    pub fn listen(&self, node: u32) -> UnboundedReceiver<Incoming> {
        let (mut state, (listener, incoming)) = (self.0.lock(), unbounded_channel());
        state.unpowered.remove(&node);
        state.listeners.insert(node, listener);
        incoming
    }

    /// `None` if the connection is refused. One that cannot get through just stays silent.
    pub fn connect(&self, from: u32, to: u32, service: Service) -> Option<Socket> {
        let state = &mut *self.0.lock();
        let is_silent =
            state.unpowered.contains(&to) || state.weather.stalled.contains(&(to, from));
        if state.weather.refused.contains(&(from, to))
            || !(is_silent || state.listeners.contains_key(&to))
        {
            return None;
        }
        let end = |process, is_owned| {
            let (sender, inbox) = unbounded_channel();
            (End { process, inbox: Some(sender), is_owned, sent: VecDeque::new() }, inbox)
        };
        let ((near, inbox), (far, far_inbox)) = (end(from, true), end(to, false));
        state.opened += 1;
        let id = state.opened;
        state.connections.insert(id, [near, far]);
        state.send((id, 0), Packet::Open(Incoming { side: (id, 1), inbox: far_inbox, service }));
        Some(Socket { net: self.clone(), side: (id, 0), inbox })
    }

    /// Sleeps in `process`, which is run on time rather than at its next idle tick.
    pub async fn sleep(&self, process: u32, ms: u64) {
        if ms > 0 {
            let now_ms = self.0.lock().trace.now_ms();
            self.0.lock().agenda.push(Reverse((now_ms + ms, Event::Wake(process))));
            tokio::time::sleep(Duration::from_millis(ms)).await;
        }
    }

    pub fn next_event_ms(&self) -> Option<u64> {
        self.0.lock().agenda.peek().map(|&Reverse((at_ms, _))| at_ms)
    }

    /// Delivers what is due, and returns one bit for each process that should run.
    pub fn deliver(&self, now_ms: u64) -> u32 {
        let state = &mut *self.0.lock();
        while let Some(&Reverse((at_ms, event))) = state.agenda.peek()
            && at_ms <= now_ms
        {
            state.agenda.pop();
            match event {
                Event::Arrive(side) => while state.deliver_one(side, now_ms).is_some() {},
                Event::Wake(process) => state.woken |= 1 << process,
            }
        }
        std::mem::take(&mut state.woken)
    }

    /// Ends a node's connections. Its peers are told only if the machine still has power.
    /// Call this before dropping its tasks, which tokio does in no fixed order.
    pub fn disconnect(&self, node: u32, has_power: bool) {
        let state = &mut *self.0.lock();
        state.listeners.remove(&node);
        if !has_power {
            state.unpowered.insert(node);
        }
        for side in state.sides(|ends, at| ends[at].process == node && ends[at].is_owned) {
            state.close(side);
        }
    }

    pub fn cut(&self, cut: Cut, links: &[Link]) {
        let state = &mut *self.0.lock();
        if cut != Cut::Refuse {
            return state.weather.stalled.extend(links);
        }
        state.weather.refused.extend(links);
        for (id, _) in state.sides(|ends, at| at == 0 && links.contains(&link(ends, at))) {
            state.reset(id);
        }
    }

    pub fn change_weather(&self, change: impl FnOnce(&mut Weather)) {
        change(&mut self.0.lock().weather);
    }

    /// Each stalled connection resumes in its own time, so an old one may deliver after the
    /// one that replaced it.
    pub fn heal(&self) {
        let state = &mut *self.0.lock();
        let stalled = std::mem::take(&mut state.weather).stalled;
        for side @ (id, at) in state.sides(|ends, at| stalled.contains(&link(ends, at))) {
            let longest_ms = if state.dice.random_bool(0.7) { 10 } else { 3 * RESEND_MS };
            let resumes_ms = state.trace.now_ms() + state.dice.random_range(1..=longest_ms);
            let first = state.connections.get_mut(&id).and_then(|ends| ends[at].sent.front_mut());
            if let Some((due_ms, _)) = first {
                *due_ms = resumes_ms.max(*due_ms);
                state.agenda.push(Reverse((*due_ms, Event::Arrive(side))));
                state.trace.count("network: connections that delivered late", 1);
            }
        }
    }
}

/// The link that the end `at` sends on.
fn link(ends: &[End; 2], at: usize) -> Link {
    (ends[at].process, ends[1 - at].process)
}

impl State {
    fn sides(&self, wanted: impl Fn(&[End; 2], usize) -> bool) -> Vec<Side> {
        let both = self.connections.iter().flat_map(|(&id, ends)| [(id, ends, 0), (id, ends, 1)]);
        both.filter(|&(_, ends, at)| wanted(ends, at)).map(|(id, _, at)| (id, at)).collect()
    }

    fn send(&mut self, side @ (id, at): Side, packet: Packet) {
        let Some(ends) = self.connections.get_mut(&id) else { return };
        let (dice, weather) = (&mut self.dice, &self.weather);
        let mut due_ms = self.trace.now_ms();
        if ends[0].process == CLIENTS {
            due_ms += dice.random_range(1..=CLIENT_HOP_MS);
        } else if weather.is_disrupted && dice.random_ratio(1, 60) {
            self.trace.count("network: connections reset", 1);
            return self.reset(id);
        } else {
            due_ms += weather.delay_ms + dice.random_range(1..=self.latency_ms);
            if weather.is_disrupted && dice.random_ratio(1, 30) {
                due_ms += dice.random_range(0..7 * RESEND_MS);
            }
            let losses = (0..4).take_while(|_| dice.random_ratio(weather.loss_percent, 100));
            due_ms += losses.map(|nth| RESEND_MS << nth).sum::<u64>();
        }
        ends[at].sent.push_back((due_ms, packet));
        self.agenda.push(Reverse((due_ms, Event::Arrive(side))));
    }

    /// `None` if the next packet cannot arrive yet.
    fn deliver_one(&mut self, (id, at): Side, now_ms: u64) -> Option<()> {
        let ends = self.connections.get_mut(&id)?;
        let link @ (_, to) = link(ends, at);
        if self.weather.stalled.contains(&link) {
            return None;
        }
        let (_, packet) = ends[at].sent.pop_front_if(|(due_ms, _)| *due_ms <= now_ms)?;
        let end = &mut ends[1 - at];
        self.woken |= 1 << to;
        let is_taken = match packet {
            Packet::Open(incoming) => {
                end.is_owned = self.listeners.get(&to).is_some_and(|l| l.send(incoming).is_ok());
                end.is_owned
            }
            Packet::Data(message, checksum) => {
                self.trace.record((id, link, checksum));
                end.inbox.as_ref().is_some_and(|inbox| inbox.send(message).is_ok())
            }
            Packet::Close => {
                self.trace.record((id, link));
                self.connections.remove(&id);
                return None;
            }
        };
        if !is_taken {
            end.inbox = None;
            self.announce_end((id, 1 - at));
        }
        Some(())
    }

    fn close(&mut self, side @ (id, at): Side) {
        if self.connections.get_mut(&id).and_then(|ends| ends[at].inbox.take()).is_some() {
            self.announce_end(side);
        }
    }

    /// Tells the other end that this one is gone, if there is anyone to tell and power to do it.
    fn announce_end(&mut self, side @ (id, at): Side) {
        let Some(ends) = self.connections.get(&id) else { return };
        if ends[1 - at].inbox.is_none() {
            self.connections.remove(&id);
        } else if !self.unpowered.contains(&ends[at].process) {
            self.send(side, Packet::Close);
        }
    }

    /// Ends a connection at both ends at once, losing whatever is on its way.
    fn reset(&mut self, id: u64) {
        for end in self.connections.remove(&id).into_iter().flatten() {
            self.woken |= 1 << end.process;
        }
    }
}

/// One end of a connection. Dropping it closes the connection.
pub struct Socket {
    net: Net,
    side: Side,
    inbox: UnboundedReceiver<Message>,
}

impl Socket {
    pub fn send(&self, message: impl Any + Send, checksum: u32) {
        self.net.0.lock().send(self.side, Packet::Data(Box::new(message), checksum));
    }

    /// `None` once the connection has closed.
    pub async fn receive<T: Any>(&mut self) -> Option<T> {
        Some(*self.inbox.recv().await?.downcast().expect("both ends agree on what they exchange"))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.net.0.lock().close(self.side);
    }
}
