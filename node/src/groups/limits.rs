//! The bounds on what a shard holds. Together they keep its state within what a fold can carry.

use std::ops::RangeInclusive;

use asof_proto::v1::{Ground, Objection};

/// Group, client and instance ids, and the names of protocols.
pub(super) const MAX_NAME_BYTES: usize = 1024;
pub(super) const MAX_PROTOCOLS: usize = 16;
pub(super) const MAX_PATTERN_BYTES: usize = 16 << 10;
/// How long a member of a group may be silent, at least and at most.
pub const SESSION_TIMEOUT_MS: RangeInclusive<u32> = 1_000..=30 * 60 * 1_000;
/// In one group, those that only hold an id included.
pub(super) const MAX_MEMBERS: usize = 2_000;
/// One group's members, with their subscriptions and assignments.
pub(super) const MAX_GROUP_BYTES: usize = 8 << 20;
pub(super) const MAX_GROUPS: usize = 20_000;
/// All of a shard's groups and their members. Pointers have their own room, so that neither
/// can crowd out the other.
pub(super) const MAX_ROSTER_BYTES: usize = 10 << 20;
pub(super) const MAX_POINTER_BYTES: usize = 16 << 20;
/// Transactional ids, with the participants of their open transactions.
pub(super) const MAX_ID_BYTES: usize = 3 << 20;
/// Pointers that open transactions would move.
pub(super) const MAX_PENDING_BYTES: usize = 2 << 20;
pub(crate) const MAX_METADATA_BYTES: usize = 4096;
pub(crate) const MAX_POINTERS_PER_REQUEST: usize = 100_000;
/// A request must fit in a shard's queue, and with its answer in a message between nodes.
pub(crate) const MAX_REQUEST_BYTES: usize = 16 << 20;
pub(super) const MAX_LEASES: usize = 20_000;
/// One decision's outputs.
pub(crate) const MAX_OUTPUT_BYTES: usize = 10 << 20;
/// A shard takes no decision while it holds this much of undelivered ones. Neither does it take
/// outputs for a topic that is owed the lesser amount, which leaves room for the other topics.
pub(super) const MAX_OWED_BYTES: usize = 16 << 20;
pub(super) const MAX_OWED_BYTES_PER_TOPIC: usize = 4 << 20;
/// A shard that is larger than this, with its undelivered decisions, is folded once it has shrunk.
pub(super) const MAX_FOLDED_BYTES: usize = 31 << 20;
/// What a member or a pointer is charged besides its text. More than it takes when stored.
pub(super) const ITEM_BYTES: usize = 64;

pub(super) fn check_group_id(group: &str) -> Result<(), Objection> {
    if (1..=MAX_NAME_BYTES).contains(&group.len()) {
        return Ok(());
    }
    let message = format!("a group's name has 1 to {MAX_NAME_BYTES} bytes, not {}", group.len());
    Err(Objection::new(Ground::InvalidGroupId, message))
}

pub(super) fn too_many_members() -> Objection {
    Objection::new(Ground::GroupFull, format!("a group has at most {MAX_MEMBERS} members"))
}

/// Whether a group of `weight` may grow by `bytes`, in a shard that has `room_bytes` to spare.
pub(super) fn check_growth(
    weight: usize,
    bytes: usize,
    room_bytes: usize,
) -> Result<(), Objection> {
    if bytes > MAX_GROUP_BYTES.saturating_sub(weight) {
        let most = MAX_GROUP_BYTES >> 20;
        let message = format!("a group's subscriptions and assignments must fit in {most} MiB");
        return Err(Objection::new(Ground::InvalidRequest, message));
    }
    if bytes > room_bytes { Err(full("members")) } else { Ok(()) }
}

pub(super) fn full(of: &str) -> Objection {
    let message = format!(
        "this group's coordinator has no room for more {of}; `asof group delete` frees the room \
         that unused groups take"
    );
    Objection::new(Ground::CoordinatorFull, message)
}
