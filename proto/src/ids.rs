//! Different numbers get different types.

use std::fmt;

/// A record's position in its partition. Never a position in a Raft log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub u64);

impl Offset {
    /// The offset `count` records further on.
    #[must_use]
    pub fn plus(self, count: u32) -> Self {
        Self(self.0.saturating_add(u64::from(count)))
    }
}

/// A node's `--id`. Never 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u32);

/// A topic's identity, which a cluster never gives out twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub u64);

impl TopicId {
    /// The first id given to a user's topic. Lower ones belong to the cluster.
    #[doc(hidden)]
    pub const FIRST: Self = Self(16);
}

/// A Raft group: one partition of a topic, or the metadata group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId {
    /// The topic.
    pub topic: TopicId,
    /// The partition within it.
    pub partition: u32,
}

impl GroupId {
    /// The group that says which topics exist and where their replicas belong.
    pub const METADATA: Self = Self { topic: TopicId(0), partition: 0 };
}

macro_rules! display_number {
    ($($id:ty),*) => {$(
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
display_number!(Offset, NodeId, TopicId);

/// `TOPIC-PARTITION`, which also names the group's directory.
impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}
