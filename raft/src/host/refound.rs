//! Beginning a group again when no copy of its log is left.
//!
//! The new log is the one that a recovery would make of the old log's first entry: that entry,
//! and then a membership of one voter in a far later term. So a blank replica, whether or not it
//! has the first entry, follows it like any other.

use std::io;

use asof_log::{LogId, LogIndex, Term};
use asof_proto::GroupId;

use super::Host;
use crate::{Members, recovery, types};

impl Host {
    /// Whether this node holds nothing of `group` beyond the entry that every founder writes.
    pub fn is_blank(&self, group: GroupId) -> bool {
        let last = self.store().group(group).and_then(|log| log.last_id().max(log.doubt()));
        last.is_none_or(|last| last.index == LogIndex(0))
    }

    /// Replaces a blank replica of `group` with the log of its only voter, which ends at `floor`.
    /// The group must be opened afterwards. If this is interrupted, the replica is still blank.
    pub async fn refound(
        &self,
        group: GroupId,
        founders: &Members,
        floor: LogId,
    ) -> io::Result<()> {
        if !self.is_blank(group) {
            return Err(io::Error::other("this node holds some of its log"));
        }
        self.remove(&[group]).await;
        let first = types::membership_entry(LogId { term: Term(0), index: LogIndex(0) }, founders);
        let log = self.store().create(group, Some(first), Box::new(drop));
        recovery::impose(&log, floor, &Members::new([self.me()], [])).await
    }
}
