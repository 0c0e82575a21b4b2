//! A node's main task: what `asof serve` does, on a simulated disk and network.
//!
//! Invariant: the node and the store are the real ones. Only their threads, sockets and
//! clocks are replaced.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use asof_log::{OpenError, Store, Worker};
use asof_node::{Node, View};
use asof_proto::NodeId;
use asof_raft::{Env, HostConfig};
use tokio::{
    sync::{Notify, mpsc::UnboundedReceiver},
    time::timeout,
};

use super::{env::SimEnv, net::Incoming};

/// The store's threads settle after this much quiet, and empty the journal after many such spells.
const QUIET: Duration = Duration::from_millis(100);
const SPELLS_UNTIL_IDLE: u32 = 20;

/// One run of a node, as seen from outside.
#[derive(Default)]
pub struct Life {
    /// Asks for a clean stop.
    pub stop: Notify,
    pub store: OnceLock<Store>,
    pub exit: OnceLock<Result<()>>,
}

pub async fn serve(
    env: Arc<SimEnv>,
    life: &Life,
    mut listener: UnboundedReceiver<Incoming>,
) -> Result<()> {
    let (store, mut worker, lost_its_files) = open_store(&env)?;
    life.store.get_or_init(|| store.clone());
    let config = HostConfig {
        node: NodeId(env.node),
        nodes: (1..=env.setup.nodes).map(NodeId).collect(),
        client_address: format!("node-{}:7400", env.node),
        kafka_address: format!("node-{}:9092", env.node),
        lost_its_files,
        contact: <_>::default(),
    };
    let run = async {
        let node = Node::start(config, store, View::in_memory(), env.clone()).await?;
        let accept = async {
            while let Some(incoming) = listener.recv().await {
                incoming.accept(&env.net, node.clone());
            }
        };
        let stop = async {
            life.stop.notified().await;
            node.stop().await;
        };
        tokio::select! {
            biased;
            fault = node.fault() => Err(fault.into()),
            () = stop => Ok(()),
            () = accept => anyhow::bail!("the listener closed"),
        }
    };
    tokio::select! {
        biased;
        ended = run => ended?,
        never = drive(&env, &mut worker) => match never {},
    }
    Ok(worker.close()?)
}

/// Also says whether the node's files had to be set aside.
fn open_store(env: &SimEnv) -> Result<(Store, Worker, bool)> {
    let disk = env.drive.mount();
    let open = || {
        let mut options = env.setup.store.clone();
        options.seed = env.random();
        Store::open(disk.clone(), options)
    };
    let ((store, worker), lost_its_files) = match open() {
        Err(OpenError::ManifestLost) => {
            Store::set_aside(&*disk)?;
            (open()?, true)
        }
        opened => (opened?, false),
    };
    let logs = || store.groups().into_iter().filter_map(|group| store.group(group));
    let count = |what, times: usize| env.trace.count(what, times as u64);
    count("recovery: torn tails held in doubt", logs().filter_map(|log| log.doubt()).count());
    count("recovery: logs found damaged", logs().filter_map(|log| log.damaged()).count());
    count("recovery: logs with their front dropped", logs().filter_map(|log| log.purged()).count());
    count("recovery: files set aside", lost_its_files.into());
    Ok((store, worker, lost_its_files))
}

/// Does the work of the store's threads, each step after a seeded delay.
async fn drive(env: &SimEnv, worker: &mut Worker) -> Infallible {
    let work = Arc::new(Notify::new());
    let arrived = work.clone();
    worker.set_waker(Box::new(move || arrived.notify_one()));
    let mut spells = 0;
    loop {
        env.disk_latency().await;
        if worker.step() {
            spells = 0;
            continue;
        }
        while timeout(QUIET, work.notified()).await.is_err() {
            env.drive.answering().await;
            spells += 1;
            if spells == SPELLS_UNTIL_IDLE { worker.idle() } else { worker.settle() }
        }
    }
}
