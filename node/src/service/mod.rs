//! The service layer: every request, whichever door it came by. Limits and validation live
//! here, once.

mod access;
mod append;
mod audit;
mod compaction;
mod conditions;
mod cuts;
mod decisions;
mod deliver;
mod fetch;
mod groups;
mod lineage;
mod lookup;
mod memory;
mod ordered;
mod read;
mod ready;
mod remote;
mod restore;
mod retention;
mod route;
mod schemas;
mod status;
mod topics;
mod verify;

use std::{io, time::Duration};

use asof_proto::v1::{Reason, Refusal};
use tokio::time::{Instant, timeout_at};

pub(crate) use self::{
    access::MAX_ACLS_PER_REQUEST,
    cuts::CutsDoor,
    decisions::DecisionsDoor,
    fetch::{Fetched, Fetcher, Limits, Want},
    groups::GroupsDoor,
    lineage::LineageDoor,
    lookup::{Dated, Topics},
    memory::Memory,
    ordered::{Append, Lanes},
    ready::Readiness,
    restore::RestoreDoor,
    route::Target,
    schemas::{Draft, SchemasDoor, Verdict},
    status::group_of,
    verify::Scrubs,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time left for a refusal to reach its sender: this, or a quarter of a short timeout.
const REPLY_MARGIN: Duration = Duration::from_millis(100);

/// Why a call gave no answer, in terms of what it did.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// It had no effect, and never will.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// It may have taken effect, or may yet.
    #[error("{0}")]
    Unknown(String),
}

impl CallError {
    pub(crate) fn lost_quorum() -> Self {
        Self::Unknown("the leader lost its quorum while the write was under way".to_owned())
    }
}

/// When a request's sender stops waiting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    /// What has not been admitted by now is refused, in time for the sender to hear it.
    pub refuse_at: Instant,
    give_up_at: Instant,
}

impl Deadline {
    pub(crate) fn after_ms(timeout_ms: u32) -> Self {
        let timeout = match timeout_ms {
            0 => DEFAULT_TIMEOUT,
            ms => Duration::from_millis(ms.into()),
        };
        let give_up_at = Instant::now() + timeout;
        Self { refuse_at: give_up_at - REPLY_MARGIN.min(timeout / 4), give_up_at }
    }

    fn remaining(self) -> Duration {
        self.refuse_at.saturating_duration_since(Instant::now())
    }

    /// The timeout for another node that works on this request.
    fn remaining_ms(self) -> u32 {
        u32::try_from(self.remaining().as_millis()).unwrap_or(u32::MAX).max(1)
    }

    /// Runs a step that has no effect if it is cut short. `None` if time ran out.
    async fn within<T>(self, step: impl Future<Output = T>) -> Option<T> {
        timeout_at(self.refuse_at, step).await.ok()
    }

    /// Waits for the outcome of something that has been admitted.
    pub(crate) async fn or_unknown<T>(
        self,
        outcome: impl Future<Output = T>,
    ) -> Result<T, CallError> {
        let late = |_| CallError::Unknown("the write did not commit within the timeout".to_owned());
        timeout_at(self.give_up_at, outcome).await.map_err(late)
    }
}

fn busy(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::Busy, message)
}

/// For a step that leaves what the caller asked for undone, whatever became of it.
fn effectless(error: CallError) -> Refusal {
    match error {
        CallError::Refused(refusal) => refusal,
        CallError::Unknown(message) => busy(message),
    }
}

pub(crate) fn view_failed(error: io::Error) -> Refusal {
    busy(format!("this node cannot read its metadata: {error}"))
}
