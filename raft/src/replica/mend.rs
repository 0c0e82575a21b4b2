//! Mending damaged entries from peers.
//!
//! A log id names the same bytes on every replica, so any one intact copy will do, with no
//! leader and no quorum. The store knows the id of every entry it holds, readable or not.

use std::{sync::atomic::Ordering, time::Duration};

use asof_log::{Entry, LogId, LogIndex};
use asof_proto::GroupId;
use tokio::time::{sleep, timeout};

use super::Local;
use crate::{
    adapter::storage::READ_BYTES,
    env::blocking,
    host::Shared,
    wire::{self, Body},
};

/// Pauses between rounds of asking. A peer may have to mend an earlier entry of its own
/// before it can find the one asked for.
const ROUND_DELAYS_MS: [u64; 4] = [25, 50, 150, 400];
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// What the peers made of a request for one entry.
pub(super) enum Found {
    Copies(Vec<Entry>),
    /// A peer has committed a later term without it, so it can never commit.
    Overruled,
    /// A peer has dropped its log through here, so the entry is no longer needed.
    Purged(LogId),
    Nothing,
}

/// Answers a peer's request for copies of the entries from `id` on.
pub(crate) async fn copies(shared: &Shared, group: GroupId, id: LogId) -> Body {
    let Some(log) = shared.store.group(group) else { return wire::NO };
    // Read in this order, an entry that arrives in between cannot look overruled.
    let committed = log.committed();
    let is_held = log.id_at(id.index) == Some(id);
    if let Some(purged) = log.purged().filter(|purged| purged.index >= id.index) {
        return Body::Copies(wire::Copies { purged: Some(purged.into()), ..<_>::default() });
    } else if !is_held {
        let committed_without = committed.map(Into::into);
        return Body::Copies(wire::Copies { committed_without, ..<_>::default() });
    }
    let read = move || log.read(id.index..LogIndex(u64::MAX), READ_BYTES);
    let entries = blocking(&*shared.env, read).await.unwrap_or_default();
    let entries = entries.into_iter().map(Into::into).collect();
    Body::Copies(wire::Copies { entries, ..<_>::default() })
}

impl Local {
    /// Mends all known damage, or returns the entry of which no copy was found.
    pub(crate) async fn mend(&self) -> Result<(), LogId> {
        let _mender = self.mender.lock().await;
        // Once a search has failed, readers should learn so quickly.
        let rounds = if self.is_broken() { 0 } else { ROUND_DELAYS_MS.len() };
        let mut delays_ms = ROUND_DELAYS_MS[..rounds].iter();
        while let Some(id) = self.log.damaged() {
            if self.mend_from(id).await {
                delays_ms = ROUND_DELAYS_MS.iter();
                self.set_unmended(None);
            } else if let Some(&delay_ms) = delays_ms.next() {
                sleep(Duration::from_millis(delay_ms)).await;
            } else {
                self.set_unmended(Some(id));
                return Err(id);
            }
        }
        self.set_unmended(None);
        Ok(())
    }

    /// Whether the damage at `id` is gone.
    async fn mend_from(&self, id: LogId) -> bool {
        let entries = match self.ask_peers(id).await {
            Found::Copies(entries) => entries,
            Found::Purged(through) => {
                *self.obsolete.lock() = Some(through.index);
                return false;
            }
            Found::Overruled | Found::Nothing => return false,
        };
        let (group, log) = (self.log.id(), self.log.clone());
        match blocking(&*self.shared.env, move || log.repair(&entries)).await {
            Ok(0) => {}
            Ok(count) => {
                tracing::warn!(%group, from = %id, count, "mended damaged entries from a peer");
                self.shared.repaired.fetch_add(count as u64, Ordering::Relaxed);
            }
            Err(error) => tracing::error!(%group, entry = %id, "cannot mend: {error}"),
        }
        self.log.damaged() != Some(id)
    }

    pub(super) async fn ask_peers(&self, id: LogId) -> Found {
        let mut found = Found::Nothing;
        for session in self.shared.peers.all_live() {
            let answer = session.bulk.call(Some(self.log.id()), Body::Fetch(id.into()));
            let Ok(Ok(Body::Copies(copies))) = timeout(FETCH_TIMEOUT, answer).await else {
                continue;
            };
            let entries: Vec<Entry> =
                copies.entries.into_iter().map_while(wire::Entry::checked).collect();
            if entries.first().is_some_and(|first| first.id == id) {
                return Found::Copies(entries);
            }
            if copies.committed_without.is_some_and(|committed| committed.term > id.term.0) {
                found = Found::Overruled;
            } else if let Some(purged) = copies.purged {
                found = Found::Purged(purged.into());
            }
        }
        found
    }

    fn set_unmended(&self, entry: Option<LogId>) {
        if self.unmended.swap(entry.is_some(), Ordering::Relaxed) == entry.is_some() {
            return;
        }
        if let Some(entry) = entry {
            tracing::error!(
                group = %self.log.id(), %entry,
                "an entry is damaged and no reachable peer has an intact copy; \
                 this replica will not lead until one has"
            );
        }
        self.wake();
    }
}
