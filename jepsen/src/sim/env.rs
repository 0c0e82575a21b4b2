//! The world as one run of one node sees it.
//!
//! Invariant: nothing here reads a real clock, starts a thread or draws unseeded randomness.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use asof_proto::NodeId;
use asof_raft::{Env, Frame, Pipe};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream,
};
use parking_lot::Mutex;
use prost::Message;
use rand::{Rng, RngExt};
use tokio::sync::mpsc;

use super::{
    Dice, Setup,
    disk::Drive,
    net::{Net, Socket},
    trace::Trace,
};

/// The true time when a run begins.
const EPOCH_MS: i64 = 1_800_000_000_000;
const QUEUE_FRAMES: usize = 1024;

pub struct SimEnv {
    pub node: u32,
    pub setup: Setup,
    pub trace: Trace,
    pub net: Net,
    pub drive: Drive,
    pub clock_error_ms: Arc<AtomicI64>,
    pub dice: Mutex<Dice>,
}

impl SimEnv {
    /// Waits as long as one piece of disk work takes, which now and then is much longer.
    pub fn disk_latency(&self) -> impl Future<Output = ()> + use<> {
        let mut dice = self.dice.lock();
        let factor = if dice.random_ratio(1, 50) { 10 } else { 1 };
        let latency_ms = dice.random_range(0..=self.setup.disk_latency_ms * factor);
        let (node, net, drive) = (self.node, self.net.clone(), self.drive.clone());
        async move {
            net.sleep(node, latency_ms).await;
            drive.answering().await;
        }
    }
}

impl Env for SimEnv {
    fn dial(&self, node: Option<NodeId>, _: &str) -> BoxFuture<'static, io::Result<Pipe>> {
        let accept = Box::new(|node: Arc<asof_node::Node>, socket| node.accept(pipe(socket)));
        let socket = node.and_then(|node| self.net.connect(self.node, node.0, accept));
        async { socket.map(pipe).ok_or(io::ErrorKind::ConnectionRefused.into()) }.boxed()
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        let is_cached = self.dice.lock().random_bool(0.5);
        let latency = (!is_cached).then(|| self.disk_latency());
        tokio::spawn(OptionFuture::from(latency).map(|_| work()));
    }

    fn wall_clock_ms(&self) -> i64 {
        EPOCH_MS + self.trace.now_ms() as i64 + self.clock_error_ms.load(Relaxed)
    }

    fn random(&self) -> u64 {
        self.dice.lock().next_u64()
    }

    #[cfg(feature = "planted-bugs")]
    fn planted_bug(&self) -> Option<asof_raft::Bug> {
        self.setup.bug
    }
}

fn pipe(mut socket: Socket) -> Pipe {
    let (tx, mut outgoing) = mpsc::channel::<Frame>(QUEUE_FRAMES);
    let (arrived, mut incoming) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                biased;
                frame = outgoing.recv() => {
                    let Some(frame) = frame else { return };
                    let checksum = crc32c::crc32c(&frame.encode_to_vec());
                    socket.send(frame, checksum);
                }
                frame = socket.receive::<Frame>() => {
                    let Some(frame) = frame else { return };
                    drop(arrived.send(frame));
                }
                () = arrived.closed() => return,
            }
        }
    });
    Pipe { tx, rx: stream::poll_fn(move |context| incoming.poll_recv(context)).boxed() }
}
