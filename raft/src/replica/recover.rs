//! Starting a replica: from its checkpoint, through its log.

use std::io;

use asof_log::{LogId, LogIndex};
use openraft::EntryPayload;
use tokio::time::sleep;

use super::{Replica, Unreadable, local::RETRY_DELAY, mend::Found};
use crate::{
    Members,
    adapter::{machine::snapshot_at, storage::READ_BYTES},
    env::durably,
    types,
};

fn after(index: Option<LogIndex>) -> LogIndex {
    LogIndex(index.map_or(0, |index| index.0 + 1))
}

impl Replica {
    /// Loads the checkpoint and replays the rest. Gives the last membership in the log.
    pub(super) async fn recover(&self) -> io::Result<Members> {
        self.0.applier.load_checkpoint().await;
        self.replay().await
    }

    /// Applies what is known to be committed, and checks that the rest can be read.
    pub(super) async fn replay(&self) -> io::Result<Members> {
        let (local, applier) = (&self.0.local, &self.0.applier);
        let committed = local.log.committed().map(|id| id.index);
        let mut from = after(self.applied());
        let mut unapplied = Vec::new();
        loop {
            match local.read(from..LogIndex(u64::MAX), READ_BYTES).await {
                Ok(entries) if entries.is_empty() => break,
                Ok(entries) => {
                    for entry in entries {
                        let (id, entry) = (entry.id, types::raft_entry(entry)?);
                        from = id.index.next();
                        if Some(id.index) <= committed {
                            applier.apply_entry(entry)?;
                        } else if let EntryPayload::Membership(membership) = &entry.payload {
                            unapplied.push((id, Members::from(membership)));
                        }
                    }
                    tokio::task::consume_budget().await;
                }
                Err(Unreadable::Damaged(id)) if self.do_without(id, from).await? => {
                    from = from.max(after(self.applied()));
                }
                Err(Unreadable::Removed) => return Err(io::Error::other(Unreadable::Removed)),
                Err(_) => sleep(RETRY_DELAY).await,
            }
        }
        let is_held = |id: LogId| local.log.id_at(id.index) == Some(id);
        let last = unapplied.into_iter().rfind(|(id, _)| is_held(*id));
        Ok(last.map_or_else(|| applier.members(), |(_, members)| members))
    }

    /// Gets rid of a damaged entry that no peer holds, on proof that it is not needed.
    async fn do_without(&self, id: LogId, unread: LogIndex) -> io::Result<bool> {
        let (local, log) = (&self.0.local, &self.0.local.log);
        match local.ask_peers(id).await {
            Found::Overruled if id.index >= unread => {
                durably(|done| log.truncate_from(id.index, done)).await?;
            }
            Found::Purged(through) => {
                if log.id_at(through.index) != Some(through) {
                    let uncommitted = after(log.committed().map(|id| id.index));
                    durably(|done| log.truncate_from(uncommitted, done)).await?;
                }
                durably(|done| log.purge_through(through, done)).await?;
                self.0.applier.skip_to(&snapshot_at(through));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
