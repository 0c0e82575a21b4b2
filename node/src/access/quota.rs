//! Limits on the bytes of records that a user writes and reads each second, on this node.
//!
//! Invariant: a user over its quota is slowed, and nothing is lost. A write waits for its turn
//! before the gate, or is refused as busy. A read is charged afterwards, and the next one waits.
//!
//! What a write adds to an audit trail is known only once its batch has been read. That is counted
//! apart, at the same rate, or a large batch would wait behind its own first charge for ever.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use asof_proto::v1::{Quota, Reason, Refusal};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Caller, acl::EVERY, caller::Who, rules::MAX_USERS};
use crate::{
    Node,
    call::{Deadline, quoted},
};

/// A user that has been quiet may be this far ahead of its rate.
const BURST: Duration = Duration::from_secs(1);
/// How long a read is held before it is answered with nothing.
const READ_PATIENCE: Duration = Duration::from_millis(400);
/// How long a write may wait for its turn at a trail, since it holds memory by then.
const TRAIL_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Flow {
    Write,
    Trail,
    Read,
}

/// What has been used and not yet paid for by the passing of time.
struct Meter {
    owed_bytes: f64,
    as_of: Instant,
}

impl Meter {
    /// How long until more may be used. A change of rate applies to what is owed already.
    fn wait(&mut self, now: Instant, rate: u64) -> Duration {
        let (rate, elapsed) = (rate as f64, now.saturating_duration_since(self.as_of));
        self.owed_bytes = (self.owed_bytes - rate * elapsed.as_secs_f64()).max(0.0);
        self.as_of = self.as_of.max(now);
        let owed = Duration::try_from_secs_f64(self.owed_bytes / rate).unwrap_or(Duration::MAX);
        owed.saturating_sub(BURST)
    }
}

#[derive(Default)]
pub(super) struct Meters(Mutex<BTreeMap<(Flow, String), Meter>>);

impl Node {
    /// Calls `step` with the caller's meter, its wait and its rate, if it has a quota.
    fn meter<T>(
        &self,
        caller: &Caller,
        flow: Flow,
        step: impl FnOnce(&mut Meter, Duration, u64) -> T,
    ) -> Option<T> {
        let Who::User(login) = &caller.0 else { return None };
        let of = |quota: &Quota| match flow {
            Flow::Write | Flow::Trail => quota.write_bytes_per_second,
            Flow::Read => quota.read_bytes_per_second,
        };
        let rules = self.catalog.rules.read();
        let rate = [&login.user, EVERY].into_iter().find_map(|u| of(rules.quotas.get(u)?))?;
        let (mut meters, now) = (self.guard.get()?.meters.0.lock(), Instant::now());
        if meters.len() > 4 * MAX_USERS {
            meters.retain(|(_, user), _| rules.users.contains_key(user));
        }
        let meter = meters.entry((flow, login.user.clone()));
        let meter = meter.or_insert(Meter { owed_bytes: 0.0, as_of: now });
        let wait = meter.wait(now, rate);
        Some(step(meter, wait, rate))
    }

    /// Waits until the caller's quota lets it write `bytes`.
    pub(crate) async fn pace_write(
        &self,
        caller: &Caller,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        match self.meter(caller, Flow::Trail, |_, wait, _| wait) {
            Some(wait) => {
                Box::pin(self.pace(caller, Flow::Write, bytes, wait..Duration::MAX, deadline)).await
            }
            None => Ok(()),
        }
    }

    /// Waits until the caller's quota lets it add `bytes` to audit trails.
    pub(crate) async fn pace_mirroring(
        &self,
        caller: &Caller,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        self.pace(caller, Flow::Trail, bytes, Duration::ZERO..TRAIL_PATIENCE, deadline).await
    }

    /// Books `bytes`, and waits for their turn if it comes within the range of `waits`.
    async fn pace(
        &self,
        caller: &Caller,
        flow: Flow,
        bytes: usize,
        waits: Range<Duration>,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let booked = self.meter(caller, flow, |meter, wait, rate| {
            let wait = wait.max(waits.start);
            // Half of the time is left for the write itself.
            if wait > waits.end.min(deadline.refuse_at.saturating_duration_since(meter.as_of) / 2) {
                return Err(rate);
            }
            meter.owed_bytes += bytes as f64;
            Ok((!wait.is_zero()).then(|| meter.as_of + wait))
        });
        match booked {
            None | Some(Ok(None)) => Ok(()),
            Some(Ok(Some(turn))) => {
                Box::pin(sleep_until(turn)).await;
                Ok(())
            }
            Some(Err(rate)) => {
                // Or a client that tries again at once would send the batch as fast as it can.
                let pause = deadline.refuse_at.saturating_duration_since(Instant::now()) / 2;
                Box::pin(sleep(pause.min(BURST))).await;
                let user = quoted(caller.principal());
                let message = format!("the user {user} is over its quota of {rate} bytes a second");
                Err(Refusal::new(Reason::Busy, message))
            }
        }
    }

    /// Waits a moment for the caller's quota, and says how many bytes it may read now, if any.
    pub(crate) async fn pace_read(&self, caller: &Caller) -> usize {
        let look = || self.meter(caller, Flow::Read, |_, wait, rate| (wait, rate));
        let Some((wait, rate)) = look() else { return usize::MAX };
        if !wait.is_zero() {
            Box::pin(sleep(wait.min(READ_PATIENCE))).await;
            if look().is_some_and(|(wait, _)| !wait.is_zero()) {
                return 0;
            }
        }
        usize::try_from(rate).unwrap_or(usize::MAX)
    }

    pub(crate) fn charge_read(&self, caller: &Caller, bytes: impl FnOnce() -> usize) {
        self.meter(caller, Flow::Read, |meter, _, _| meter.owed_bytes += bytes() as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_by_time_and_idleness_saves_nothing_up() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut meter = Meter { owed_bytes: 5000.0, as_of: start };
        assert_eq!(meter.wait(at(0), 1000), Duration::from_secs(4));
        assert_eq!(meter.wait(at(1), 1000), Duration::from_secs(3));
        assert_eq!(meter.wait(at(1), 2000), Duration::from_secs(1));
        assert_eq!(meter.wait(at(900), 1000), Duration::ZERO);
        meter.owed_bytes += 3000.0;
        assert_eq!(meter.wait(at(900), 1000), Duration::from_secs(2));
    }
}
