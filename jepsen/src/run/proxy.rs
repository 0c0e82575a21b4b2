//! A TCP proxy on every directed link between nodes.
//!
//! Invariant: every chunk is held against the rules after it was read, so once
//! [`Proxies::change`] returns, nothing sent later crosses a cut. Bytes are
//! delayed or their connection is closed; they are never changed or reordered.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use asof_local::Port;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::schedule::Link;

const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 64;
const CONNECTIONS_A_LINK: usize = 256;

/// What is being done to the links.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// Bytes going this way wait, whichever end opened the connection.
    pub stalled: BTreeSet<Link>,
    /// Connections opened this way are closed.
    pub refused: BTreeSet<Link>,
    pub delay: Duration,
    /// The seed of random stalls and resets.
    pub disruption: Option<u64>,
}

/// The proxies of one cluster. Dropping this closes them.
pub struct Proxies {
    rules: watch::Sender<Rules>,
    ports: BTreeMap<Link, Port>,
    _listeners: JoinSet<()>,
}

impl Proxies {
    /// Proxies for the nodes whose peer listeners are on these loopback ports.
    pub async fn start(peer_ports: &BTreeMap<u32, u16>) -> io::Result<Self> {
        let rules = watch::Sender::new(Rules::default());
        let (mut ports, mut listeners) = (BTreeMap::new(), JoinSet::new());
        for &from in peer_ports.keys() {
            for (&to, &target) in peer_ports.iter().filter(|(to, _)| **to != from) {
                let port = Port::reserve()?;
                let listener = TcpListener::bind(port.address()).await?;
                let target = SocketAddr::from((Ipv4Addr::LOCALHOST, target));
                listeners.spawn(listen(listener, (from, to), target, rules.subscribe()));
                ports.insert((from, to), port);
            }
        }
        Ok(Self { rules, ports, _listeners: listeners })
    }

    /// Where the first node of each link must dial to reach the second.
    pub fn addresses(&self) -> BTreeMap<Link, SocketAddr> {
        self.ports.iter().map(|(&link, port)| (link, port.address())).collect()
    }

    pub fn change(&self, change: impl FnOnce(&mut Rules)) {
        self.rules.send_modify(change);
    }
}

async fn listen(
    listener: TcpListener,
    link: Link,
    target: SocketAddr,
    rules: watch::Receiver<Rules>,
) {
    let mut connections = JoinSet::new();
    for nth in 0.. {
        let accepted = listener.accept().await;
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((near, _)) if connections.len() < CONNECTIONS_A_LINK => {
                connections.spawn(carry(near, link, nth, target, rules.clone()));
            }
            Ok(_) => {}
            Err(_) => sleep(Duration::from_millis(10)).await,
        }
    }
}

/// Carries one connection until either end, or a rule, closes it.
async fn carry(
    mut near: TcpStream,
    link: Link,
    nth: u64,
    target: SocketAddr,
    mut rules: watch::Receiver<Rules>,
) -> Option<()> {
    let mut watcher = rules.clone();
    let both_ways = async {
        rules.wait_for(|rules| !rules.stalled.contains(&link)).await.ok()?;
        let mut far = TcpStream::connect(target).await.ok()?;
        near.set_nodelay(true).and(far.set_nodelay(true)).ok()?;
        let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
        let way = |going| Way { opened: link, going, nth, rules: rules.clone() };
        tokio::select! {
            ended = way(link).pump(near_in, far_out) => ended,
            ended = way((link.1, link.0)).pump(far_in, near_out) => ended,
        }
    };
    tokio::select! {
        biased;
        _ = async { watcher.wait_for(|rules| rules.refused.contains(&link)).await.is_ok() } => None,
        ended = both_ways => ended,
    }
}

/// One direction of one connection.
struct Way {
    opened: Link,
    going: Link,
    nth: u64,
    rules: watch::Receiver<Rules>,
}

impl Way {
    async fn pump(mut self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Option<()> {
        let (queue, mut queued) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let reading = async {
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                // The end of the stream travels as an empty chunk, so a cut hides it too.
                let length = from.read(&mut buffer).await.unwrap_or(0);
                if queue.send((Instant::now(), buffer[..length].to_vec())).await.is_err()
                    || length == 0
                {
                    return std::future::pending().await;
                }
            }
        };
        let writing = async {
            let mut salt =
                self.nth << 48 | u64::from(self.going.0) << 40 | u64::from(self.going.1) << 32;
            loop {
                let (arrived, chunk) = queued.recv().await?;
                salt = salt.wrapping_add(1);
                self.admit(arrived, salt).await?;
                if chunk.is_empty() {
                    return Some(());
                }
                to.write_all(&chunk).await.ok()?;
            }
        };
        tokio::select! {
            ended = reading => ended,
            ended = writing => ended,
        }
    }

    /// Waits until a chunk may pass. `None`: the connection is to be closed.
    async fn admit(&mut self, arrived: Instant, salt: u64) -> Option<()> {
        let (delay, disruption) = {
            let rules = self.rules.borrow();
            (rules.delay, rules.disruption)
        };
        if !delay.is_zero() {
            sleep_until(arrived + delay).await;
        }
        if let Some(seed) = disruption {
            let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed ^ salt);
            match dice.random_range(0..100) {
                0 => return None,
                1..4 => sleep(Duration::from_millis(dice.random_range(20..400))).await,
                _ => {}
            }
        }
        let rules = self.rules.wait_for(|rules| !rules.stalled.contains(&self.going)).await.ok()?;
        (!rules.refused.contains(&self.opened)).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    /// A connection from node 1 to node 2, by both its ends.
    async fn connected() -> (Proxies, TcpStream, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxies = Proxies::start(&BTreeMap::from([(1, port), (2, port)])).await.unwrap();
        let one = TcpStream::connect(proxies.addresses()[&(1, 2)]).await.unwrap();
        let (two, _) = listener.accept().await.unwrap();
        (proxies, one, two)
    }

    #[tokio::test]
    async fn a_stall_holds_one_way_and_delivers_late() {
        let (proxies, mut one, mut two) = connected().await;
        proxies.change(|rules| rules.stalled.extend([(1, 2)]));
        one.write_u8(7).await.unwrap();
        two.write_u8(8).await.unwrap();
        assert_eq!(one.read_u8().await.unwrap(), 8);
        drop(one);
        assert!(timeout(Duration::from_millis(50), two.read_u8()).await.is_err());

        proxies.change(|rules| *rules = Rules::default());
        assert_eq!(two.read_u8().await.unwrap(), 7);
        assert!(two.read_u8().await.is_err());
    }

    #[tokio::test]
    async fn a_refusal_closes_old_and_new_connections() {
        let (proxies, mut one, mut two) = connected().await;
        proxies.change(|rules| rules.refused.extend([(1, 2)]));
        one.write_u8(7).await.unwrap();
        assert!(two.read_u8().await.is_err());
        let mut again = TcpStream::connect(proxies.addresses()[&(1, 2)]).await.unwrap();
        assert!(again.read_u8().await.is_err());
    }

    #[tokio::test]
    async fn a_delay_holds_bytes_at_least_that_long() {
        let (proxies, mut one, mut two) = connected().await;
        let (delay, began) = (Duration::from_millis(30), Instant::now());
        proxies.change(|rules| rules.delay = delay);
        one.write_u8(7).await.unwrap();
        assert_eq!(two.read_u8().await.unwrap(), 7);
        assert!(began.elapsed() >= delay);
    }
}
