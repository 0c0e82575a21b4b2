//! The generated peer and storage messages, and conversions to and from them.

use asof_log as log;
use asof_proto::{GroupId, NodeId, Offset, TopicId};

pub use self::generated::Frame;
pub(crate) use self::generated::{frame::Body, *};
use crate::{
    Members, ReplicaId,
    types::{self, RaftLogId, RaftVote},
};

#[allow(missing_docs, clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("asof.raft");
}

pub(crate) const YES: Body = Body::Yes(Empty {});
pub(crate) const NO: Body = Body::No(Empty {});
pub(crate) const DISK_FULL: Body = Body::DiskFull(Empty {});

impl From<GroupId> for Group {
    fn from(id: GroupId) -> Self {
        Self { topic: id.topic.0, partition: id.partition }
    }
}

impl From<Group> for GroupId {
    fn from(group: Group) -> Self {
        Self { topic: TopicId(group.topic), partition: group.partition }
    }
}

impl From<ReplicaId> for Replica {
    fn from(id: ReplicaId) -> Self {
        Self { node: id.node.0, incarnation: id.incarnation }
    }
}

impl From<Replica> for ReplicaId {
    fn from(replica: Replica) -> Self {
        Self { node: NodeId(replica.node), incarnation: replica.incarnation }
    }
}

impl From<log::LogId> for LogId {
    fn from(id: log::LogId) -> Self {
        Self { term: id.term.0, index: id.index.0 }
    }
}

impl From<LogId> for log::LogId {
    fn from(id: LogId) -> Self {
        Self { term: log::Term(id.term), index: log::LogIndex(id.index) }
    }
}

impl From<RaftLogId> for LogId {
    fn from(id: RaftLogId) -> Self {
        types::log_id(id).into()
    }
}

impl From<LogId> for RaftLogId {
    fn from(id: LogId) -> Self {
        types::raft_id(id.into())
    }
}

impl From<RaftVote> for Vote {
    fn from(vote: RaftVote) -> Self {
        let candidate = Some(vote.leader_id.voted_for.into());
        Self { term: vote.leader_id.term, candidate, committed: vote.committed }
    }
}

impl From<Vote> for RaftVote {
    fn from(vote: Vote) -> Self {
        let candidate = vote.candidate.unwrap_or_default().into();
        Self { committed: vote.committed, ..Self::new(vote.term, candidate) }
    }
}

impl From<&Members> for Membership {
    fn from(members: &Members) -> Self {
        let list = |set: &std::collections::BTreeSet<ReplicaId>| {
            set.iter().copied().map(Replica::from).collect()
        };
        Self {
            configs: members.configs.iter().map(|set| Voters { replicas: list(set) }).collect(),
            learners: list(&members.learners),
        }
    }
}

impl From<Membership> for Members {
    fn from(membership: Membership) -> Self {
        let set = |list: Vec<Replica>| list.into_iter().map(ReplicaId::from).collect();
        Self {
            configs: membership.configs.into_iter().map(|voters| set(voters.replicas)).collect(),
            learners: set(membership.learners),
        }
    }
}

impl From<log::Entry> for Entry {
    fn from(entry: log::Entry) -> Self {
        Self {
            id: Some(entry.id.into()),
            kind: entry.kind.into(),
            records: entry.records.map(|span| Span {
                first: span.first.0,
                end: span.end.0,
                max_timestamp: span.max_timestamp,
            }),
            crc: entry.body.crc(),
            body: entry.body.bytes().clone(),
        }
    }
}

impl Entry {
    /// The entry, unless it is malformed or was damaged on the way.
    pub(crate) fn checked(self) -> Option<log::Entry> {
        Some(log::Entry {
            id: self.id?.into(),
            kind: self.kind.try_into().ok()?,
            records: self.records.map(|span| log::RecordSpan {
                first: Offset(span.first),
                end: Offset(span.end),
                max_timestamp: span.max_timestamp,
            }),
            body: log::Body::checked(self.body, self.crc)?,
        })
    }
}
