//! How long a call may take.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::CallError;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time left for a refusal to reach its sender: this, or a quarter of a short timeout.
const REPLY_MARGIN: Duration = Duration::from_millis(100);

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

    /// For a request whose answer may take this much longer once it has been admitted.
    pub(crate) fn prolonged(self, by: Duration) -> Self {
        Self { give_up_at: self.give_up_at + by, ..self }
    }

    pub(crate) fn remaining(self) -> Duration {
        self.refuse_at.saturating_duration_since(Instant::now())
    }

    /// The timeout for another node that works on this request.
    pub(crate) fn remaining_ms(self) -> u32 {
        u32::try_from(self.remaining().as_millis()).unwrap_or(u32::MAX).max(1)
    }

    /// Runs a step that has no effect if it is cut short. `None` if time ran out.
    pub(crate) async fn within<T>(self, step: impl Future<Output = T>) -> Option<T> {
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
