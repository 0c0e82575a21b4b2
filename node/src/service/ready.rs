//! Whether this node should take clients, and whether the next one may be restarted.
//!
//! Invariant: after it starts, and after it loses its quorum, a node is not ready until it has
//! applied what the others had. From then on it is ready for as long as it has a quorum, so
//! that load cannot take it out of service.

use std::{collections::BTreeMap, time::Duration};

use asof_proto::{GroupId, v1::ReplicaState};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::status::group_of;
use crate::{Node, call::Deadline, wire::ReplicaReport};

const QUORUM_TIMEOUT_MS: u32 = 1_500;
/// Under writes, followers always trail a little.
const CATCH_UP_ALLOWANCE: Duration = Duration::from_millis(250);
/// How long a partition with no leader holds a node back. One that stays frozen must not
/// keep every node from serving the rest.
const FROZEN_PATIENCE: Duration = Duration::from_secs(15);

/// Why a node is not ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum NotReady {
    #[error("the cluster has not formed, or this node has not joined it")]
    Unformed,
    #[error("this node has been removed from the cluster")]
    Removed,
    #[error("this node has no quorum, or is catching up with the metadata")]
    NoQuorum,
    #[error("{0} of this node's replicas are catching up")]
    Behind(usize),
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Alone,
    CatchingUp(Instant),
    Ready,
}

/// How far a node has come since it last had no quorum.
#[derive(Default)]
pub(crate) struct Readiness(Mutex<Stage>);

impl Node {
    pub(crate) async fn readiness(&self) -> Result<(), NotReady> {
        self.host.founding().ok_or(NotReady::Unformed)?;
        (!self.host.is_removed()).then_some(()).ok_or(NotReady::Removed)?;
        let quorum = self.sync_metadata(Deadline::after_ms(QUORUM_TIMEOUT_MS)).await;
        let mut stage = self.readiness.0.lock().await;
        let since = match (quorum, *stage) {
            (Err(_), _) => {
                *stage = Stage::Alone;
                return Err(NotReady::NoQuorum);
            }
            (_, Stage::Ready) => return Ok(()),
            (_, Stage::Alone) => Instant::now(),
            (_, Stage::CatchingUp(since)) => since,
        };
        *stage = Stage::CatchingUp(since);

        let reports = self.gather_reports().await;
        let leaders: BTreeMap<GroupId, u64> = (reports.iter())
            .flat_map(|(&node, report)| report.replicas.iter().map(move |replica| (node, replica)))
            .filter(|(node, replica)| self.host.leader(group_of(replica)) == Some(*node))
            .map(|(_, replica)| (group_of(replica), replica.applied))
            .collect();
        let behind = || {
            let is_behind = |own: &&ReplicaReport| {
                holds_back(own, leaders.get(&group_of(own)).copied(), since.elapsed())
            };
            self.report().replicas.iter().filter(is_behind).count()
        };
        if behind() > 0 {
            sleep(CATCH_UP_ALLOWANCE).await;
        }
        match behind() {
            0 => *stage = Stage::Ready,
            count => return Err(NotReady::Behind(count)),
        }
        Ok(())
    }
}

fn holds_back(own: &ReplicaReport, leader_applied: Option<u64>, waited: Duration) -> bool {
    match (own.state(), leader_applied) {
        // Waiting does not mend it.
        (ReplicaState::Damaged, _) => false,
        (ReplicaState::Current, Some(applied)) => own.applied < applied,
        (_, Some(_)) => true,
        (_, None) => waited < FROZEN_PATIENCE,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_holds_its_node_back_while_waiting_can_help() {
        let (soon, late) = (Duration::ZERO, FROZEN_PATIENCE);
        for (state, leader_applied, waited, expected) in [
            (ReplicaState::Current, Some(7), soon, false),
            (ReplicaState::Current, Some(8), late, true),
            (ReplicaState::Rejoining, Some(7), late, true),
            (ReplicaState::Repairing, Some(7), late, true),
            (ReplicaState::Current, None, soon, true),
            (ReplicaState::Rejoining, None, late, false),
            (ReplicaState::Damaged, Some(8), soon, false),
        ] {
            let own = ReplicaReport { state: state.into(), applied: 7, ..<_>::default() };
            let held = holds_back(&own, leader_applied, waited);
            assert_eq!(held, expected, "{state:?} {leader_applied:?} {waited:?}");
        }
    }
}
