//! Reads every stored byte now and then, so that damage is found and mended while other
//! copies are still intact.

use std::time::Duration;

use asof_log::LogIndex;
use asof_proto::GroupId;
use tokio::{sync::watch, time::sleep};

use crate::{Host, Replica, Unreadable, env::blocking};

const STEP_BYTES: usize = 2 << 20;
/// The background scrub's pace.
const BYTES_PER_SECOND: u64 = 8 << 20;
/// A step is paced as at least this much, or thousands of small logs would keep an idle node busy.
const MIN_STEP_BYTES: u64 = 1 << 20;
const FIRST_PASS_AFTER: Duration = Duration::from_secs(30);
const BETWEEN_PASSES: Duration = Duration::from_secs(60 * 60);

/// How far a scrub has come.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScrubProgress {
    /// Bytes checked so far.
    pub checked_bytes: u64,
    /// What could not be read or mended: in a group's log, or in the files that all share.
    pub problems: Vec<(Option<GroupId>, String)>,
}

impl Host {
    /// Checks and mends all of this node's files, at full speed.
    pub async fn scrub(&self, progress: &watch::Sender<ScrubProgress>) {
        self.scrub_all(progress, false).await;
    }

    pub(crate) async fn scrub_for_ever(self) {
        sleep(FIRST_PASS_AFTER).await;
        loop {
            self.scrub_all(&watch::Sender::default(), true).await;
            sleep(BETWEEN_PASSES).await;
        }
    }

    async fn scrub_all(&self, progress: &watch::Sender<ScrubProgress>, paced: bool) {
        let store = self.shared.store.clone();
        let shared = blocking(&*self.shared.env, move || store.scrub_shared()).await;
        progress.send_modify(|progress| match shared {
            Ok(bytes) => progress.checked_bytes += bytes,
            Err(error) => progress.problems.push((None, error.to_string())),
        });
        for replica in self.replicas() {
            match scrub_log(&replica, progress, paced).await {
                Ok(()) | Err(Unreadable::Removed) => {}
                Err(error) => progress.send_modify(|progress| {
                    progress.problems.push((Some(replica.group()), error.to_string()));
                }),
            }
        }
    }
}

async fn scrub_log(
    replica: &Replica,
    progress: &watch::Sender<ScrubProgress>,
    paced: bool,
) -> Result<(), Unreadable> {
    let local = replica.local();
    // Entries written during the pass wait for the next, or a busy log would never end.
    let last = local.log.last_id().map(|id| id.index);
    let mut next = Some(LogIndex(0));
    while let Some(from) = next.filter(|&from| Some(from) <= last) {
        let step = local.mending(move |log| log.scrub(from, STEP_BYTES)).await?;
        progress.send_modify(|progress| progress.checked_bytes += step.bytes);
        next = step.next;
        if paced {
            sleep(Duration::from_millis(step.bytes.max(MIN_STEP_BYTES) * 1000 / BYTES_PER_SECOND))
                .await;
        }
    }
    local.mend().await.map_err(Unreadable::Damaged)
}
