//! Nodes that share one group, whose machine keeps every command.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use asof_log::{LogIndex, Options, Store, Term, sim::SimDisk};
use asof_proto::{GroupId, NodeId, TopicId};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinHandle, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    Application, Command, Env, Frame, Health, Host, HostConfig, Machine, Members, Pipe, Replica,
    wire::Body,
};

pub const GROUP: GroupId = GroupId { topic: TopicId::FIRST, partition: 0 };
const TICK: Duration = Duration::from_millis(1);

type Work = Box<dyn FnOnce() + Send>;
type Hold = Box<dyn Fn(u32, u32, &Body) -> bool + Send>;

#[derive(Default)]
pub struct Net {
    hosts: Mutex<BTreeMap<u32, Host>>,
    hold: Mutex<Option<Hold>>,
    /// Every frame delivered, but for pings and their answers.
    pub seen: Mutex<Vec<Body>>,
    /// The nodes whose reads hang, and the reads that wait.
    pub hung_reads: Mutex<BTreeMap<u32, Vec<Work>>>,
    random: AtomicU64,
}

impl Net {
    /// One direction of a connection.
    fn relay(self: &Arc<Self>, from: u32, to: u32) -> (mpsc::Sender<Frame>, ReceiverStream<Frame>) {
        let ((tx, mut sent), (deliver, rx)) = (mpsc::channel::<Frame>(64), mpsc::channel(64));
        let net = self.clone();
        tokio::spawn(async move {
            while let Some(frame) = sent.recv().await {
                let body = frame.body.clone().unwrap();
                while net.hold.lock().as_ref().is_some_and(|hold| hold(from, to, &body)) {
                    sleep(10 * TICK).await;
                }
                if !matches!(body, Body::Ping(_) | Body::Yes(_)) {
                    net.seen.lock().push(body);
                }
                if deliver.send(frame).await.is_err() {
                    return;
                }
            }
        });
        (tx, ReceiverStream::new(rx))
    }
}

struct TestEnv(u32, Arc<Net>);

impl Env for TestEnv {
    fn dial(&self, node: Option<NodeId>, _: &str) -> BoxFuture<'static, io::Result<Pipe>> {
        let (me, net, node) = (self.0, &self.1, node.unwrap());
        let pipe = net.hosts.lock().get(&node.0).map(|host| {
            let ((tx, there), (back, rx)) = (net.relay(me, node.0), net.relay(node.0, me));
            host.accept(Pipe { tx: back, rx: there.boxed() }, Arc::new(Recorder::default()));
            Pipe { tx, rx: rx.boxed() }
        });
        std::future::ready(pipe.ok_or_else(|| io::ErrorKind::ConnectionRefused.into())).boxed()
    }

    fn spawn_blocking(&self, work: Work) {
        match self.1.hung_reads.lock().get_mut(&self.0) {
            Some(waiting) => waiting.push(work),
            None => work(),
        }
    }

    fn wall_clock_ms(&self) -> i64 {
        0
    }

    fn random(&self) -> u64 {
        (self.1.random.fetch_add(1, Ordering::Relaxed) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 8
    }
}

#[derive(Default)]
pub struct Recorder(Mutex<Vec<String>>);

impl Machine for Recorder {
    fn apply(&self, _: LogIndex, command: &Command) -> io::Result<Bytes> {
        self.0.lock().push(String::from_utf8(command.body().to_vec()).unwrap());
        Ok(Bytes::new())
    }

    fn save(&self) -> io::Result<Bytes> {
        Ok(self.0.lock().join("\n").into())
    }

    fn restore(&self, state: Bytes) -> io::Result<()> {
        *self.0.lock() = str::from_utf8(&state).unwrap().lines().map(str::to_owned).collect();
        Ok(())
    }
}

impl Application for Recorder {
    fn answer(self: Arc<Self>, request: Bytes) -> BoxFuture<'static, Bytes> {
        std::future::ready(request).boxed()
    }
}

pub struct Node {
    pub host: Host,
    pub machine: Arc<Recorder>,
    /// While set, nothing is written or synced.
    pub disk_hangs: Arc<AtomicBool>,
    tasks: [JoinHandle<()>; 2],
}

/// Starts a node's host. With `opens`, it runs the group once the cluster has formed.
pub async fn start_node(
    id: u32,
    count: u32,
    disk: &SimDisk,
    options: Options,
    net: &Arc<Net>,
    opens: bool,
) -> Node {
    let (store, mut worker) = Store::open(disk.mount(), options).unwrap();
    let disk_hangs = Arc::new(AtomicBool::new(false));
    let hangs = disk_hangs.clone();
    let writer = tokio::spawn(async move {
        loop {
            sleep(TICK).await;
            while !hangs.load(Ordering::Relaxed) && worker.step() {}
        }
    });
    let config = HostConfig {
        node: NodeId(id),
        nodes: (1..=count).map(NodeId).collect(),
        client_address: String::new(),
        kafka_address: String::new(),
        lost_its_files: false,
        contact: <_>::default(),
    };
    let host = Host::start(config, store, Arc::new(TestEnv(id, net.clone()))).await.unwrap();
    net.hosts.lock().insert(id, host.clone());
    let machine = Arc::new(Recorder::default());
    let (opening, recorder) = (host.clone(), machine.clone());
    let opener = tokio::spawn(async move {
        let members = Members::new(opening.formed().await.founders, []);
        if opens {
            opening.open(GROUP, &members, (1..=count).map(NodeId).collect(), recorder);
        }
    });
    Node { host, machine, disk_hangs, tasks: [writer, opener] }
}

/// Polls on simulated time, for up to a simulated minute.
pub async fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    for _ in 0..12_000 {
        if let Some(value) = check() {
            return value;
        }
        sleep(5 * TICK).await;
    }
    panic!("never happened: {what}");
}

pub fn command(text: &str) -> Command {
    Command::new(Bytes::copy_from_slice(text.as_bytes()), None)
}

pub struct Cluster {
    pub net: Arc<Net>,
    pub disks: BTreeMap<u32, SimDisk>,
    pub nodes: BTreeMap<u32, Node>,
    options: Options,
}

impl Cluster {
    /// Three nodes. Returns them with the leader first.
    pub async fn of_three() -> (Self, [u32; 3]) {
        Self::of_three_with(Options::tiny()).await
    }

    pub async fn of_three_with(options: Options) -> (Self, [u32; 3]) {
        let disks = (1..=3).map(|id| (id, SimDisk::new(id.into()))).collect();
        let mut cluster = Self { net: Arc::default(), disks, nodes: BTreeMap::new(), options };
        for id in 1..=3 {
            cluster.start(id).await;
        }
        cluster.write("first").await;
        cluster.agree(&["first"]).await;
        let leader = cluster.leader_among(&[1, 2, 3]).await.0;
        (cluster, [leader, leader % 3 + 1, (leader + 1) % 3 + 1])
    }

    pub async fn start(&mut self, id: u32) {
        let node = start_node(id, 3, &self.disks[&id], self.options.clone(), &self.net, true).await;
        self.nodes.insert(id, node);
    }

    /// Cuts a node's power. It loses whatever was not synced.
    pub async fn crash(&mut self, id: u32) {
        let node = self.nodes.remove(&id).unwrap();
        self.net.hosts.lock().remove(&id);
        node.host.shared.stopped.cancel();
        node.tasks.iter().for_each(JoinHandle::abort);
        self.disks[&id].power_cut_keeping(0.0);
        sleep(TICK).await;
    }

    /// Holds back the frames that match, and so everything behind them on their connections.
    pub fn hold(&self, matches: impl Fn(u32, u32, &Body) -> bool + Send + 'static) {
        *self.net.hold.lock() = Some(Box::new(matches));
    }

    pub fn release(&self) {
        *self.net.hold.lock() = None;
    }

    pub async fn replica(&self, id: u32) -> Replica {
        until("a replica runs", || self.nodes[&id].host.replica(GROUP).filter(Replica::is_running))
            .await
    }

    pub async fn leader_among(&self, ids: &[u32]) -> (u32, Replica, Term) {
        let claim = |&id: &u32| {
            let replica = self.nodes.get(&id)?.host.replica(GROUP)?;
            replica.leading().map(|term| (id, replica, term))
        };
        until("a leader", || ids.iter().filter_map(claim).max_by_key(|leader| leader.2)).await
    }

    pub async fn write(&self, text: &str) {
        self.write_among(&[1, 2, 3], text).await;
    }

    pub async fn write_among(&self, ids: &[u32], text: &str) {
        let (_, leader, term) = self.leader_among(ids).await;
        leader.confirm(term, true).await.unwrap();
        leader.propose(term, command(text)).await.unwrap().committed().await.unwrap();
    }

    /// Waits until every running node is sound and has applied exactly `expected`.
    pub async fn agree(&self, expected: &[&str]) {
        for node in self.nodes.values() {
            let is_sound = || node.host.replica(GROUP).is_some_and(|r| r.health() == Health::Sound);
            let is_caught_up = || is_sound() && node.machine.0.lock().len() >= expected.len();
            until("a replica catches up", || is_caught_up().then_some(())).await;
            assert_eq!(*node.machine.0.lock(), expected);
        }
    }
}
