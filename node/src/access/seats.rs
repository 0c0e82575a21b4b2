//! Which connections a listener holds, and for how long.
//!
//! Invariant: a *stranger*, which has yet to finish TLS or to log in, holds its seat for seconds
//! at most, and strangers cannot keep a newcomer out. Only so much is read from a stranger: the
//! rest waits until it is welcomed. A connection that has lost its seat fails its next read or
//! write.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use asof_proto::v1::{Reason, Refusal};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::{io::ReadBuf, time::Instant};

use super::login::FailedLogin;
use crate::call::quoted;

const MAX_STRANGERS: usize = 1024;
/// Counted inside TLS. It holds the longest head of a request, and so its credentials.
const STRANGER_BYTES: usize = 32 << 10;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);
/// A stranger makes way for a newcomer only after this, so that a rush of clients gets in.
const STRANGER_GRACE: Duration = Duration::from_secs(1);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// One listener's connections.
pub(super) struct Room {
    /// Whose connections they are, for the log.
    kind: &'static str,
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    count: u64,
    /// Each with when it was last seen to carry something.
    seated: BTreeMap<u64, (Arc<Signals>, Instant)>,
    /// Each with when it came.
    strangers: BTreeMap<u64, Instant>,
    last_complaint: Option<Instant>,
    unsaid: u64,
}

#[derive(Default)]
struct Signals {
    is_evicted: AtomicBool,
    is_welcome: AtomicBool,
    /// What was read while it was a stranger.
    stranger_bytes: AtomicUsize,
    /// Since the last sweep.
    was_used: AtomicBool,
    wakers: [AtomicWaker; 2],
}

impl State {
    fn evict(&mut self, number: u64) {
        self.strangers.remove(&number);
        if let Some((signals, _)) = self.seated.remove(&number) {
            signals.is_evicted.store(true, Ordering::Release);
            signals.wakers.iter().for_each(AtomicWaker::wake);
        }
    }

    fn oldest_stranger(&self, now: Instant, age: Duration) -> Option<u64> {
        let (&number, &came) = self.strangers.first_key_value()?;
        (now.saturating_duration_since(came) >= age).then_some(number)
    }
}

impl Room {
    pub(super) fn new(kind: &'static str, capacity: usize) -> Arc<Self> {
        Arc::new(Self { kind, capacity, state: Mutex::default() })
    }

    fn is_full(&self, state: &State) -> bool {
        state.seated.len() >= self.capacity || state.strangers.len() >= MAX_STRANGERS
    }

    /// Whether a newcomer had better wait: strangers that have just come take the room.
    pub(super) fn is_crowded(&self, now: Instant) -> bool {
        let state = self.state.lock();
        self.is_full(&state)
            && !state.strangers.is_empty()
            && state.oldest_stranger(now, STRANGER_GRACE).is_none()
    }

    /// A stranger's seat, unless all are taken by connections that have been welcomed.
    pub(super) fn enter(self: &Arc<Self>, peer: SocketAddr, now: Instant) -> Option<Seat> {
        let mut state = self.state.lock();
        if self.is_full(&state) {
            let oldest = state.oldest_stranger(now, Duration::ZERO)?;
            state.evict(oldest);
        }
        state.count += 1;
        let (number, signals) = (state.count, Arc::<Signals>::default());
        state.seated.insert(number, (signals.clone(), now));
        state.strangers.insert(number, now);
        let (room, logging_in, counted) = (self.clone(), <_>::default(), <_>::default());
        Some(Seat { peer, logging_in, room, number, signals, counted })
    }

    /// Evicts strangers whose time is up, and connections that have been idle for `idle_timeout`.
    pub(super) fn sweep(&self, now: Instant, idle_timeout: Option<Duration>) {
        let mut state = self.state.lock();
        while let Some(number) = state.oldest_stranger(now, STRANGER_TIMEOUT) {
            state.evict(number);
        }
        let Some(idle_timeout) = idle_timeout else { return };
        let mut idle = Vec::new();
        for (&number, (signals, used)) in &mut state.seated {
            if signals.was_used.swap(false, Ordering::Relaxed) {
                *used = now;
            } else if now.saturating_duration_since(*used) >= idle_timeout {
                idle.push(number);
            }
        }
        idle.into_iter().for_each(|number| state.evict(number));
    }

    /// Logs why a connection was turned away, though not so often that anyone can fill the log.
    pub(super) fn complain(&self, peer: SocketAddr, why: &str) {
        let mut state = self.state.lock();
        if state.last_complaint.is_some_and(|last| last.elapsed() < COMPLAINT_INTERVAL) {
            state.unsaid += 1;
            drop(state);
            return tracing::debug!(%peer, "turning away {}: {why}", self.kind);
        }
        state.last_complaint = Some(Instant::now());
        let others = std::mem::take(&mut state.unsaid);
        drop(state);
        tracing::warn!(%peer, others, "turning away {}: {why}", self.kind);
    }
}

/// A connection's place among a listener's, which it leaves when this is dropped.
pub(crate) struct Seat {
    pub peer: SocketAddr,
    /// Logins take turns, and find here the last one that failed.
    pub(super) logging_in: tokio::sync::Mutex<Option<FailedLogin>>,
    room: Arc<Room>,
    number: u64,
    signals: Arc<Signals>,
    counted: Mutex<Option<Counted>>,
}

/// Reads and writes may be polled by different tasks.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Read,
    Write,
}

impl Seat {
    /// The connection is a stranger no more.
    pub(super) fn welcome(&self) {
        self.room.state.lock().strangers.remove(&self.number);
        if !self.signals.is_welcome.swap(true, Ordering::AcqRel) {
            self.signals.wakers[Side::Read as usize].wake();
        }
    }

    /// Polls `read`, unless this is a stranger that has had its share of bytes.
    pub(super) fn poll_rationed(
        &self,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
        read: impl FnOnce(&mut Context<'_>, &mut ReadBuf<'_>) -> Poll<std::io::Result<()>>,
    ) -> Poll<std::io::Result<()>> {
        let is_welcome = || self.signals.is_welcome.load(Ordering::Acquire);
        if is_welcome() {
            return read(context, to);
        }
        let taken = &self.signals.stranger_bytes;
        let left = STRANGER_BYTES.saturating_sub(taken.load(Ordering::Relaxed));
        if left == 0 {
            // Asks to be woken before it looks again, so that it cannot miss the welcome.
            let paused = self.poll(Side::Read, context, |_| Poll::Pending);
            return if is_welcome() { read(context, to) } else { paused };
        }
        let most = left.min(to.remaining());
        let mut share = ReadBuf::new(to.initialize_unfilled_to(most));
        ready!(read(context, &mut share))?;
        let count = share.filled().len();
        to.advance(count);
        taken.fetch_add(count, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }

    pub(crate) fn complain(&self, why: &str) {
        self.room.complain(self.peer, why);
    }

    /// Polls one side of the connection, for as long as it has this seat.
    pub(super) fn poll<T>(
        &self,
        side: Side,
        context: &mut Context<'_>,
        io: impl FnOnce(&mut Context<'_>) -> Poll<std::io::Result<T>>,
    ) -> Poll<std::io::Result<T>> {
        let is_evicted = || self.signals.is_evicted.load(Ordering::Acquire);
        if !is_evicted() {
            if let Poll::Ready(outcome) = io(context) {
                self.signals.was_used.store(true, Ordering::Relaxed);
                return Poll::Ready(outcome);
            }
            self.signals.wakers[side as usize].register(context.waker());
            if !is_evicted() {
                return Poll::Pending;
            }
        }
        Poll::Ready(Err(std::io::ErrorKind::TimedOut.into()))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.room.state.lock();
        state.strangers.remove(&self.number);
        state.seated.remove(&self.number);
    }
}

type Counts = Arc<Mutex<BTreeMap<String, usize>>>;

/// How many connections each user has, over all listeners.
pub(super) struct Census {
    limit: Option<usize>,
    counts: Counts,
}

struct Counted(Counts, String);

impl Census {
    pub(super) fn new(limit: Option<usize>) -> Self {
        Self { limit, counts: Counts::default() }
    }

    /// Welcomes a connection, as one of the first user that logs in on it.
    pub(super) fn count(&self, seat: &Seat, user: &str) -> Result<(), Refusal> {
        let mut counted = seat.counted.lock();
        if counted.is_some() {
            return Ok(());
        }
        let mut counts = self.counts.lock();
        let count = counts.get(user).copied().unwrap_or(0);
        if self.limit.is_some_and(|limit| count >= limit) {
            drop(counts);
            let message = format!(
                "the user {} has {count} connections to this node (--max-connections-per-user)",
                quoted(user)
            );
            seat.complain(&message);
            return Err(Refusal::new(Reason::Busy, message));
        }
        counts.insert(user.to_owned(), count + 1);
        *counted = Some(Counted(self.counts.clone(), user.to_owned()));
        seat.welcome();
        Ok(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut counts = self.0.lock();
        match counts.get_mut(&self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&self.1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: SocketAddr =
        SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

    fn is_evicted(seat: &Seat) -> bool {
        let context = &mut Context::from_waker(std::task::Waker::noop());
        seat.poll::<()>(Side::Read, context, |_| Poll::Pending).is_ready()
    }

    #[test]
    fn strangers_make_way_and_clients_do_not() {
        let (room, start) = (Room::new("a client", 2), Instant::now());
        let (client, stranger) =
            (room.enter(PEER, start).unwrap(), room.enter(PEER, start).unwrap());
        client.welcome();
        assert!(room.is_crowded(start) && !room.is_crowded(start + STRANGER_GRACE));
        let newcomer = room.enter(PEER, start + STRANGER_GRACE).unwrap();
        assert!(is_evicted(&stranger) && !is_evicted(&client));
        newcomer.welcome();
        assert!(room.enter(PEER, start).is_none());
        drop(client);
        assert!(room.enter(PEER, start).is_some());
    }

    struct Woken(AtomicBool);

    impl std::task::Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// One read from a client that always has more to send.
    fn read_from(seat: &Seat, woken: &Arc<Woken>) -> Poll<Option<usize>> {
        let waker = std::task::Waker::from(woken.clone());
        let mut bytes = vec![0; 2 * STRANGER_BYTES];
        let mut to = ReadBuf::new(&mut bytes);
        let polled = seat.poll_rationed(&mut Context::from_waker(&waker), &mut to, |_, to| {
            let count = to.initialize_unfilled().len();
            to.advance(count);
            Poll::Ready(Ok(()))
        });
        polled.map(|outcome| outcome.is_ok().then_some(to.filled().len()))
    }

    #[test]
    fn a_stranger_is_paused_until_it_is_welcomed_or_evicted() {
        let (room, start) = (Room::new("a client", 9), Instant::now());
        for is_welcomed in [true, false] {
            let seat = room.enter(PEER, start).unwrap();
            let woken = Arc::new(Woken(AtomicBool::new(false)));
            assert_eq!(read_from(&seat, &woken), Poll::Ready(Some(STRANGER_BYTES)));
            assert_eq!(read_from(&seat, &woken), Poll::Pending);
            assert!(!woken.0.load(Ordering::Relaxed));
            match is_welcomed {
                true => seat.welcome(),
                false => room.sweep(start + STRANGER_TIMEOUT, None),
            }
            assert!(woken.0.load(Ordering::Relaxed));
            let expected = is_welcomed.then_some(2 * STRANGER_BYTES);
            assert_eq!(read_from(&seat, &woken), Poll::Ready(expected));
        }
    }

    #[test]
    fn activity_keeps_a_client_seated_but_not_a_stranger() {
        let (room, start) = (Room::new("a client", 9), Instant::now());
        let [busy, idle, stranger] = [(); 3].map(|()| room.enter(PEER, start).unwrap());
        [&busy, &idle].iter().for_each(|seat| seat.welcome());
        [&busy, &stranger]
            .iter()
            .for_each(|seat| seat.signals.was_used.store(true, Ordering::Relaxed));
        room.sweep(start + STRANGER_TIMEOUT, Some(STRANGER_TIMEOUT));
        assert_eq!([&busy, &idle, &stranger].map(is_evicted), [false, true, true]);
    }
}
