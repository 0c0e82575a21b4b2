//! The real network, threads, clock and randomness.

use std::{io, sync::Arc, time::SystemTime};

use asof_proto::NodeId;
use asof_raft::{Env, Pipe};
use futures_util::{FutureExt, future::BoxFuture};

use crate::access::Certificates;

/// It has the certificates to show a peer.
pub(super) struct System(pub Arc<Certificates>);

impl Env for System {
    fn dial(&self, _: Option<NodeId>, address: &str) -> BoxFuture<'static, io::Result<Pipe>> {
        if address.is_empty() {
            return std::future::ready(Err(io::Error::other("its address is not known yet")))
                .boxed();
        }
        asof_raft::grpc::dial(address.to_owned(), self.0.dialler()).boxed()
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }

    fn wall_clock_ms(&self) -> i64 {
        let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        i64::try_from(elapsed.as_millis()).unwrap_or(i64::MAX)
    }

    fn random(&self) -> u64 {
        rand::random()
    }
}
