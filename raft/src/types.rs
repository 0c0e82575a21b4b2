//! openraft's type parameters, and the conversions between its values and the store's.

use std::{fmt, io, sync::Arc};

use asof_log::{Body, Entry, LogId, LogIndex, RecordSpan, Term, Vote};
use bytes::Bytes;
use openraft::{EntryPayload, impls::leader_id_std::LeaderId, type_config::alias};
use prost::Message;
use tokio::sync::OwnedSemaphorePermit;

use crate::{Members, ReplicaId, wire};

openraft::declare_raft_types!(
    pub Types:
        D = Command,
        R = Bytes,
        NodeId = ReplicaId,
        Node = (),
        LeaderId = LeaderId<u64, ReplicaId>,
        AsyncRuntime = crate::adapter::runtime::Runtime,
);

pub(crate) type Raft = openraft::Raft<Types, crate::adapter::machine::Applier>;
pub(crate) type RaftEntry = alias::EntryOf<Types>;
pub(crate) type RaftLogId = alias::LogIdOf<Types>;
pub(crate) type RaftVote = alias::VoteOf<Types>;
pub(crate) type RaftMembership = openraft::Membership<ReplicaId, ()>;

const KIND_BLANK: u8 = 0;
const KIND_MEMBERSHIP: u8 = 1;
const KIND_COMMAND: u8 = 2;
const KIND_FOLD: u8 = 3;

/// What a leader proposes and every replica applies.
#[derive(Clone, Debug)]
pub struct Command {
    body: Body,
    records: Option<RecordSpan>,
    /// The body is a [`wire::Fold`], which the machine never sees as a command.
    pub(crate) is_fold: bool,
    /// Counts a command that was read for a lagging follower against the node's bound,
    /// for as long as it is in memory.
    pub(crate) reservation: Option<Arc<OwnedSemaphorePermit>>,
}

impl Command {
    /// A command, and the offsets of the records in it, if any.
    pub fn new(body: Bytes, records: Option<RecordSpan>) -> Self {
        Self { body: Body::new(body), records, is_fold: false, reservation: None }
    }

    pub(crate) fn fold(fold: &wire::Fold) -> Self {
        Self { is_fold: true, ..Self::new(fold.encode_to_vec().into(), None) }
    }

    /// The bytes that were proposed.
    pub fn body(&self) -> &Bytes {
        self.body.bytes()
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.body().len())
    }
}

pub(crate) fn raft_id(id: LogId) -> RaftLogId {
    RaftLogId::new(id.term.0.into(), id.index.0)
}

pub(crate) fn log_id(id: RaftLogId) -> LogId {
    LogId { term: Term(id.leader_id.term), index: LogIndex(id.index) }
}

pub(crate) fn raft_vote(vote: Vote) -> RaftVote {
    let voted_for = ReplicaId { node: vote.node, incarnation: vote.incarnation };
    RaftVote { leader_id: LeaderId { term: vote.term.0, voted_for }, committed: vote.committed }
}

pub(crate) fn log_vote(vote: &RaftVote) -> Vote {
    let ReplicaId { node, incarnation } = vote.leader_id.voted_for;
    Vote { term: Term(vote.leader_id.term), node, incarnation, committed: vote.committed }
}

impl From<&RaftMembership> for Members {
    fn from(membership: &RaftMembership) -> Self {
        Self {
            configs: membership.get_joint_config().clone(),
            learners: membership.learner_ids().collect(),
        }
    }
}

impl From<Members> for RaftMembership {
    fn from(members: Members) -> Self {
        Self::new_with_defaults(members.configs, members.learners)
    }
}

pub(crate) fn membership_entry(id: LogId, members: &Members) -> Entry {
    let body = Body::new(wire::Membership::from(members).encode_to_vec().into());
    Entry { id, kind: KIND_MEMBERSHIP, records: None, body }
}

pub(crate) fn command_entry(id: LogId, Command { body, records, is_fold, .. }: Command) -> Entry {
    Entry { id, kind: if is_fold { KIND_FOLD } else { KIND_COMMAND }, records, body }
}

/// Whether an entry's body is that of a [`Command`].
pub fn is_command(entry: &Entry) -> bool {
    entry.kind == KIND_COMMAND
}

pub(crate) fn is_membership(entry: &Entry) -> bool {
    entry.kind == KIND_MEMBERSHIP
}

/// Whether this version can apply an entry of its kind.
pub(crate) fn is_known(entry: &Entry) -> bool {
    entry.kind <= KIND_FOLD
}

/// Stands in for an entry that cannot be read and will be folded away: a fold of nothing.
/// It is only ever applied, never stored or sent.
pub(crate) fn lost_entry(id: LogId) -> Entry {
    Entry { id, kind: KIND_FOLD, records: None, body: Body::new(Bytes::new()) }
}

pub(crate) fn log_entry(entry: RaftEntry) -> Entry {
    let id = log_id(entry.log_id);
    match entry.payload {
        EntryPayload::Blank => {
            Entry { id, kind: KIND_BLANK, records: None, body: Body::new(Bytes::new()) }
        }
        EntryPayload::Membership(membership) => membership_entry(id, &(&membership).into()),
        EntryPayload::Normal(command) => command_entry(id, command),
    }
}

pub(crate) fn raft_entry(entry: Entry) -> io::Result<RaftEntry> {
    let Entry { id, kind, records, body } = entry;
    let payload = match kind {
        KIND_BLANK => EntryPayload::Blank,
        KIND_MEMBERSHIP => {
            let members = Members::from(wire::Membership::decode(body.bytes().clone())?);
            EntryPayload::Membership(members.into())
        }
        KIND_COMMAND | KIND_FOLD => {
            let is_fold = kind == KIND_FOLD;
            EntryPayload::Normal(Command { body, records, is_fold, reservation: None })
        }
        _ => return Err(io::Error::other(format!("entry {id} is of an unknown kind, {kind}"))),
    };
    Ok(RaftEntry { log_id: raft_id(id), payload })
}
