//! openraft's own conformance suite, on the real store.

use std::sync::Arc;

use asof_log::{Options, sim::SimDisk};
use asof_proto::NodeId;
use openraft::{
    StorageError,
    testing::log::{StoreBuilder, Suite},
};

use super::cluster::{GROUP, Recorder, start_node};
use crate::{
    ReplicaId,
    adapter::{machine::Applier, storage::Storage},
    replica::Local,
    types::Types,
};

impl From<u64> for ReplicaId {
    fn from(number: u64) -> Self {
        Self { node: NodeId(number as u32), incarnation: 0 }
    }
}

pub async fn empty_storage() -> Storage {
    let host =
        start_node(1, 1, &SimDisk::new(1), Options::tiny(), &Arc::default(), false).await.host;
    let log = host.store().create(GROUP, None, Box::new(drop));
    Storage(Arc::new(Local::new(host.shared.clone(), log)))
}

struct Builder;

impl StoreBuilder<Types, Storage, Applier> for Builder {
    async fn build(&self) -> Result<((), Storage, Applier), StorageError<Types>> {
        let storage = empty_storage().await;
        let applier = Applier::new(storage.0.clone(), Arc::new(Recorder::default()));
        Ok(((), storage, applier))
    }
}

#[tokio::test(start_paused = true)]
async fn the_store_passes_openrafts_suite() {
    Suite::test_all(Builder).await.unwrap();
}
