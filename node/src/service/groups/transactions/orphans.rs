//! Transactions that a forced recovery has left open in a partition, by losing their marker or
//! their coordinator's record. Nothing else would end them, so they are aborted.
//!
//! Invariant: a transaction is seen to be open before the coordinators are asked. If none of them
//! then owes it a marker, it is an orphan, or has just ended and takes no second marker.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use asof_proto::GroupId;
use asof_raft::era;
use tokio::time::sleep;

use crate::{
    Node,
    access::Caller,
    call::{CallError, Deadline, no_quorum},
    groups::{self, SHARDS},
    partition::Write,
    wire::{OpenTransaction, TransactionMarker, TransactionRecord, TransactionState},
};

/// After leaders have changed, and after a search that failed.
const SEARCH_DELAY: Duration = Duration::from_secs(2);

/// The producer and serial of the transaction whose markers are still to come, if there is one.
fn owed(record: &TransactionRecord) -> Option<(i64, u64)> {
    let open = record.producer.filter(|_| record.state() == TransactionState::Ongoing);
    let producer = record.marker.map(|marker| marker.producer).or(open.map(|it| it.id));
    Some((producer?, record.serial))
}

impl Node {
    /// Looks for orphans whenever leaders have changed.
    pub(crate) async fn keep_ending_orphans(self: Arc<Self>) {
        let mut routes = self.host.watch_routes();
        while routes.changed().await.is_ok() {
            loop {
                sleep(SEARCH_DELAY).await;
                routes.mark_unchanged();
                if Box::pin(self.end_orphans()).await.is_ok() {
                    break;
                }
            }
        }
    }

    async fn end_orphans(&self) -> Result<(), CallError> {
        let was_recovered =
            |group| self.host.leader_and_term(group).is_some_and(|(_, term)| era(term) > 0);
        let is_any_suspect =
            (0..SHARDS).any(|partition| was_recovered(GroupId { topic: groups::TOPIC, partition }));
        let mut suspects: Vec<_> = self.partitions.read().values().cloned().collect();
        suspects.retain(|held| {
            held.replica.leading().is_some_and(|term| is_any_suspect || era(term) > 0)
        });
        let mut open = Vec::new();
        for held in suspects {
            held.replica.apply_whole_log().await.map_err(no_quorum)?;
            open.extend(held.open_transactions().into_iter().map(|it| (held.clone(), it)));
        }
        if open.is_empty() {
            return Ok(());
        }
        let records = self.list_transactions(&Caller::NODE, false).await?;
        let still_owed: BTreeSet<_> = records.iter().filter_map(owed).collect();
        open.retain(|(_, it)| !still_owed.contains(&(it.producer, it.serial)));
        for (held, OpenTransaction { producer, epoch, serial, first, .. }) in open {
            let group = held.replica.group();
            tracing::warn!(%group, producer, first, "aborting a transaction that has no coordinator");
            let abort = TransactionMarker { producer, epoch, serial, is_commit: false };
            self.order(&held, Write::Marker(abort), Deadline::after_ms(0)).await?;
        }
        Ok(())
    }
}
