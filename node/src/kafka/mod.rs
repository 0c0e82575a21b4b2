//! The Kafka front door. It only translates: every rule is in the service layer.
//!
//! Invariant: an error code means to a Kafka client what the outcome means here. Above all,
//! a write whose outcome is unknown is never answered with a code that says it failed.

mod acls;
mod brokers;
mod configs;
mod connection;
mod consumers;
mod direct;
mod errors;
mod fetch;
mod frames;
mod groups;
mod hints;
mod list_offsets;
mod members;
mod metadata;
mod operations;
mod pointers;
mod produce;
mod sasl;
mod topic_ids;
mod topics;
mod transactions;
mod users;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{
    Node,
    access::{Caller, Listener},
};

/// How many parts of one request are worked on at once.
const CONCURRENT_PARTS: usize = 64;
const DEFAULT_TIMEOUT_MS: u32 = 30_000;
const MAX_TIMEOUT_MS: u32 = 300_000;
/// As Kafka's `group.consumer.session.timeout.ms`.
pub(crate) const DEFAULT_SESSION_TIMEOUT_MS: u32 = 45_000;

/// How Kafka's clients are served.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub auto_create_topics: bool,
    pub default_partitions: u32,
    /// Whether this node presents itself as the only broker.
    pub is_single_address: bool,
    /// Kafka's `connections.max.idle.ms`.
    pub idle_timeout: Duration,
    /// Of members of the consumer protocol, which do not choose their own.
    pub session_timeout_ms: u32,
    /// The data directory.
    pub log_dir: String,
}

/// The door as one connection has it.
#[derive(Clone)]
struct Door {
    node: Arc<Node>,
    caller: Caller,
    options: Options,
    /// Bytes of large requests that may be in memory.
    large_frames: Arc<Semaphore>,
}

/// Serves until `closing`, and then until the requests that were read are answered.
pub(crate) async fn serve(
    node: Arc<Node>,
    options: Options,
    listener: Listener,
    closing: CancellationToken,
) {
    let large_frames = Arc::new(Semaphore::new(frames::LARGE_FRAMES_BYTES));
    let door = Door { node, options, large_frames, caller: Caller::ANONYMOUS };
    let serve = |socket| connection::serve(door.clone(), socket, closing.clone());
    listener.serve_each(&closing, serve).await;
}

/// The results of a request's parts, in order.
fn each<F: Future>(parts: Vec<F>) -> impl Future<Output = Vec<F::Output>> {
    stream::iter(parts).buffered(CONCURRENT_PARTS).collect()
}

/// `items` without repeats, so that a small request cannot ask for a huge response.
fn distinct<T: Ord + Clone>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

/// The keys that occur more than once.
fn repeated<K: Ord + Clone>(keys: impl Iterator<Item = K>) -> BTreeSet<K> {
    let mut seen = BTreeSet::new();
    keys.filter(|key| !seen.insert(key.clone())).collect()
}

/// A request's timeout, for the service layer.
fn timeout_ms(asked_ms: i32) -> u32 {
    let asked_ms = u32::try_from(asked_ms).ok().filter(|&ms| ms > 0);
    asked_ms.map_or(DEFAULT_TIMEOUT_MS, |ms| ms.min(MAX_TIMEOUT_MS))
}
