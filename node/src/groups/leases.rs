//! Which worker has which partition. No I/O, and time is an argument.
//!
//! Leases are not replicated: a new coordinator has none, which fences every worker of the old.
//! Time says only when a partition may be leased again, never whether a decision counts.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{ledger::Key, limits::MAX_LEASES};

pub(super) struct Lease {
    pub token: u64,
    pub worker: String,
    /// Where the first window starts, in a partition that has no pointer yet.
    pub start: u64,
    pub duration: Duration,
    pub renewed_at: Instant,
}

impl Lease {
    fn is_live(&self, now: Instant) -> bool {
        now < self.renewed_at + self.duration
    }
}

#[derive(Default)]
pub(super) struct Leases {
    groups: BTreeMap<String, BTreeMap<Key, Lease>>,
    count: usize,
}

impl Leases {
    pub(super) fn is_free(&self, now: Instant, group: &str, key: Key) -> bool {
        !self.groups.get(group).and_then(|held| held.get(&key)).is_some_and(|it| it.is_live(now))
    }

    /// The workers of `group` whose leases have not run out, and what they hold.
    pub(super) fn workers(&self, now: Instant, group: &str) -> impl Iterator<Item = (Key, &str)> {
        let live = self.groups.get(group).into_iter().flatten();
        live.filter(move |(_, it)| it.is_live(now)).map(|(key, it)| (*key, it.worker.as_str()))
    }

    /// The lease with this token, unless it is void. One that has merely run out is not.
    pub(super) fn held(&mut self, group: &str, key: Key, token: u64) -> Option<&mut Lease> {
        self.groups.get_mut(group)?.get_mut(&key).filter(|lease| lease.token == token)
    }

    /// The token of the partition's last lease.
    pub(super) fn latest(&self, group: &str, key: Key) -> Option<u64> {
        Some(self.groups.get(group)?.get(&key)?.token)
    }

    /// Voids the partition's last lease. False if there is no room.
    pub(super) fn grant(&mut self, group: &str, key: Key, lease: Lease) -> bool {
        if self.count >= MAX_LEASES {
            self.groups.retain(|_, held| {
                held.retain(|_, other| other.is_live(lease.renewed_at));
                !held.is_empty()
            });
            self.count = self.groups.values().map(BTreeMap::len).sum();
        }
        let has_room = self.count < MAX_LEASES;
        if has_room && self.groups.entry(group.to_owned()).or_default().insert(key, lease).is_none()
        {
            self.count += 1;
        }
        has_room
    }

    /// Voids those of a group's leases that are `chosen`.
    pub(super) fn void(&mut self, group: &str, chosen: impl Fn(&Lease) -> bool) {
        let Some(held) = self.groups.get_mut(group) else { return };
        self.count -= held.extract_if(.., |_, lease| chosen(lease)).count();
        if held.is_empty() {
            self.groups.remove(group);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leases_stop_at_the_documented_limit_until_some_run_out() {
        let (mut leases, now, duration) =
            (Leases::default(), Instant::now(), Duration::from_secs(1));
        let mut grant = |partition: u32, renewed_at| {
            let lease = Lease { token: 1, worker: String::new(), start: 0, duration, renewed_at };
            leases.grant("g", (asof_proto::TopicId(16), partition), lease)
        };
        let most = crate::documented("Leases in a shard") as u32;
        assert!((0..most).all(|partition| grant(partition, now)));
        assert!(!grant(most, now));
        assert!(grant(most, now + duration));
    }
}
