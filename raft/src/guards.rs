//! How openraft 0.10.0-alpha.37 is set up, and what keeps each of its known faults out.
//! `tests/guards.rs` has a test for each. Check them all again when the version changes.
//!
//! | Fault | Guard |
//! |---|---|
//! | A leader that crashed before its own flush resumes its term and reuses a log id | `enable_leader_restore` is off, unless the leader was elected in this process |
//! | A deposed leader passes ReadIndex when a late reply is credited to a later request | ReadIndex and leases are never used: [`crate::Replica::confirm`] is our own check |
//! | Writes are refused once a lease lapses, which only openraft's own traffic renews | The lease outlasts the process, and [`ballot`] passes it. A leader whose openraft starts again gets one before it is used |
//! | A stale stream pairs an old vote with a newer leader's commit index | [`commit_within_term`] |
//! | A membership change can run before the leader's first entry commits | Changes need a claim, which needs that entry applied |
//! | A transfer to a dead node wedges the leader | Transfers are never used: a leader gives up its claim, and the others elect |
//! | Small notification channels deadlock | They keep their default sizes |
//! | A changed address keeps old streams | Members have no address; each request looks up its node's session |
//! | A stream that fails at once is retried in a hot loop | It waits for its peer's session |
//! | A purge races with a closed stream's read | A read for replication whose start is gone returns nothing |
//! | A checkpoint ahead of the durable log makes start-up purge the log | The store refuses such a checkpoint or commit index |
//! | A wiped follower is never repaired, and still counts | It has a new id, and joins as a learner |
//! | A follower that is sent a snapshot drops the log before it | A snapshot stands where the log was folded, never at its tip |
//! | A stream that waits for its peer holds back a purge | The wait ends when a purge is due |
//! | Installing a snapshot races with appends and applies | They finish first, the reply waits for the flush, and one that the log holds is skipped |
//! | Start-up misses a snapshot older than the purge point | The purge point is the snapshot |

use std::sync::Arc;

use openraft::{Config, SnapshotPolicy, raft::VoteRequest};

use crate::types::{RaftLogId, RaftVote, Types};

/// Ten years. openraft takes its lease from the longest election timeout.
const LEASE_MS: u64 = 10 * 365 * 24 * 60 * 60 * 1000;

/// A leader `keeps_lead` if its process has run ever since it was elected.
pub(crate) fn config(keeps_lead: bool) -> Arc<Config> {
    Arc::new(Config {
        // With the timers off, these two only limit how long a heartbeat and a ballot may take.
        heartbeat_interval: 2_000,
        election_timeout_min: 10_000,
        election_timeout_max: LEASE_MS,
        enable_tick: false,
        enable_heartbeat: false,
        enable_elect: false,
        enable_leader_restore: Some(keeps_lead),
        // A follower whose last write was ambiguous comes back with a shorter log, and must be
        // sent the rest again. Until then it votes as if it held it, so this is safe.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    })
}

/// A vote request that passes the receiver's lease. The canvass that comes before every
/// election does the lease's job of protecting a working leader.
pub(crate) fn ballot(vote: RaftVote, last_log_id: Option<RaftLogId>) -> VoteRequest<Types> {
    VoteRequest { vote, last_log_id, leadership_transfer: true }
}

/// The commit index that a request under `vote` may carry.
pub(crate) fn commit_within_term(vote: &RaftVote, commit: Option<RaftLogId>) -> Option<RaftLogId> {
    commit.filter(|commit| commit.leader_id.term <= vote.leader_id.term)
}
