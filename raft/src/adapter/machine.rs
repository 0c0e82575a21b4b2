//! Applies committed entries to a [`Machine`], and saves its state now and then so that a
//! restart replays only the log's tail.

use std::{collections::VecDeque, io, sync::Arc};

use asof_log::{LogId, LogIndex};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot;

use crate::{
    Command, Members,
    env::{blocking, durably},
    replica::Local,
    types::{self, RaftEntry, Types},
    wire,
};

const MAX_FOLD_BYTES: usize = asof_proto::limits::MAX_BATCH_BYTES;
/// A checkpoint is due after this much log, or eight times its own size if that is more.
const CHECKPOINT_BYTES: usize = 16 << 20;
/// What replaying an entry costs besides its bytes, as a number of bytes.
const ENTRY_COST_BYTES: usize = 4 << 10;

/// A group's state: a function of its committed commands and nothing else.
pub trait Machine: Send + Sync + 'static {
    /// Applies the next command and returns the proposer's answer. An error stops the node.
    fn apply(&self, index: LogIndex, command: &Command) -> io::Result<Bytes>;

    /// The whole state.
    fn save(&self) -> io::Result<Bytes>;

    /// Replaces the state with one that was saved. On an error, nothing has changed.
    fn restore(&self, state: Bytes) -> io::Result<()>;
}

/// An entry's index, and the machine's answer to it.
pub(crate) type Applied = (LogIndex, Bytes);

/// A snapshot that says only where the log starts. A fold further on brings the rest.
pub(crate) fn snapshot_at(id: LogId) -> SnapshotMetaOf<Types> {
    SnapshotMeta { last_log_id: Some(types::raft_id(id)), last_membership: <_>::default() }
}

#[derive(Default)]
struct Progress {
    applied: Option<LogId>,
    membership: StoredMembershipOf<Types>,
    unsaved_bytes: usize,
    state_bytes: usize,
    /// The machine has missed commands, and waits for a fold.
    is_blind: bool,
    /// How far the folds applied so far let the log be dropped.
    folded: Option<LogId>,
    /// What openraft is to take for its next snapshot, and what it has taken.
    offered: Option<LogId>,
    snapshot: Option<SnapshotMetaOf<Types>>,
    /// Proposals in log order, bounded by the memory that the layer above allows its writes.
    expected: VecDeque<(LogId, oneshot::Sender<Applied>)>,
}

#[derive(Clone)]
pub(crate) struct Applier {
    local: Arc<Local>,
    machine: Arc<dyn Machine>,
    /// Held while the machine changes, so that a saved state matches its log id.
    progress: Arc<Mutex<Progress>>,
    _watched: Option<Arc<oneshot::Sender<()>>>,
}

impl Applier {
    pub(crate) fn new(local: Arc<Local>, machine: Arc<dyn Machine>) -> Self {
        Self { local, machine, progress: Arc::default(), _watched: None }
    }

    /// A handle for openraft, and a signal that it and all its clones have been dropped.
    pub(crate) fn watched(&self) -> (Self, oneshot::Receiver<()>) {
        let (alive, dropped) = oneshot::channel();
        (Self { _watched: Some(Arc::new(alive)), ..self.clone() }, dropped)
    }

    /// The outcome of the entry `id`. It fails if another is applied in its place.
    pub(crate) fn expect(&self, id: LogId) -> oneshot::Receiver<Applied> {
        let (answer, applied) = oneshot::channel();
        let expected = &mut self.progress.lock().expected;
        // Any that are not before it were truncated.
        expected.truncate(expected.partition_point(|(earlier, _)| earlier.index < id.index));
        expected.push_back((id, answer));
        applied
    }

    /// The last membership that was applied.
    pub(crate) fn members(&self) -> Members {
        self.progress.lock().membership.membership().into()
    }

    /// Starts from the newest checkpoint. Without a usable one, the log is replayed whole.
    pub(crate) async fn load_checkpoint(&self) {
        let log = self.local.log.clone();
        let purged = log.purged();
        if let Some(purged) = purged {
            self.skip_to(&snapshot_at(purged));
        }
        let load = blocking(&*self.local.shared.env, move || log.load_checkpoint());
        let Some((at, bytes)) = load.await.filter(|(at, _)| Some(*at) >= purged) else { return };
        let restored = wire::Checkpoint::decode(bytes).map_err(io::Error::from).and_then(|saved| {
            let members = Members::from(saved.membership.unwrap_or_default());
            let membership =
                StoredMembership::new(saved.membership_id.map(Into::into), members.into());
            self.restore(Some(at), membership, saved.machine)
        });
        if let Err(error) = restored {
            tracing::warn!(group = %self.local.log.id(), "ignoring a checkpoint: {error}");
        }
    }

    /// Saves the state if it has changed. A failure only makes the next start slower.
    pub(crate) async fn save_checkpoint(&self) {
        if let Err(error) = self.try_save_checkpoint().await {
            tracing::warn!(group = %self.local.log.id(), "cannot save a checkpoint: {error}");
        }
    }

    async fn try_save_checkpoint(&self) -> io::Result<()> {
        let (at, checkpoint) = {
            let mut progress = self.progress.lock();
            let (Some(at), 1..) = (progress.applied, progress.unsaved_bytes) else { return Ok(()) };
            if progress.is_blind {
                return Ok(());
            }
            let machine = self.machine.save()?;
            (progress.unsaved_bytes, progress.state_bytes) = (0, machine.len());
            let members = Members::from(progress.membership.membership());
            let membership_id = progress.membership.log_id().map(Into::into);
            (at, wire::Checkpoint { membership_id, membership: Some((&members).into()), machine })
        };
        let log = self.local.log.clone();
        if log.durable() < Some(at.index) {
            durably(|done| self.local.shared.store.flush(done)).await?;
        }
        let save = move || log.save_checkpoint(at, checkpoint.encode_to_vec().into());
        blocking(&*self.local.shared.env, save).await.map(drop)
    }

    pub(crate) fn is_checkpoint_due(&self) -> bool {
        let progress = self.progress.lock();
        !progress.is_blind
            && progress.unsaved_bytes >= CHECKPOINT_BYTES.max(progress.state_bytes * 8)
    }

    pub(crate) fn apply_entry(&self, entry: RaftEntry) -> io::Result<Bytes> {
        let id = types::log_id(entry.log_id);
        let mut progress = self.progress.lock();
        let mut is_news = progress.applied.is_none_or(|applied| applied.term != id.term);
        let mut answer = Bytes::new();
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(membership) => {
                progress.membership = StoredMembership::new(Some(entry.log_id), membership);
            }
            EntryPayload::Normal(lost) if lost.is_fold && lost.body().is_empty() => {
                progress.is_blind = true;
            }
            EntryPayload::Normal(command) if command.is_fold => {
                let fold = wire::Fold::decode(command.body().clone())?;
                if progress.is_blind {
                    self.machine.restore(fold.machine)?;
                }
                progress.folded = progress.folded.max(fold.through.map(Into::into));
                (progress.is_blind, is_news) = (false, true);
            }
            EntryPayload::Normal(_) if progress.is_blind => {}
            EntryPayload::Normal(command) => {
                answer = self.machine.apply(id.index, &command)?;
                progress.unsaved_bytes += command.body().len();
            }
        }
        progress.unsaved_bytes += ENTRY_COST_BYTES;
        progress.applied = Some(id);
        self.local.applied.send_replace(Some(id));
        while let Some((at, proposer)) =
            progress.expected.pop_front_if(|(at, _)| at.index <= id.index)
        {
            if at == id {
                drop(proposer.send((id.index, answer.clone())));
            }
        }
        drop(progress);
        if is_news || self.is_checkpoint_due() {
            self.local.wake();
        }
        Ok(answer)
    }

    fn restore(
        &self,
        at: Option<LogId>,
        membership: StoredMembershipOf<Types>,
        state: Bytes,
    ) -> io::Result<()> {
        let mut progress = self.progress.lock();
        self.machine.restore(state)?;
        (progress.applied, progress.membership, progress.is_blind) = (at, membership, false);
        self.local.applied.send_replace(at);
        Ok(())
    }

    /// Goes on after entries that will never be seen.
    pub(crate) fn skip_to(&self, snapshot: &SnapshotMetaOf<Types>) {
        let mut progress = self.progress.lock();
        progress.applied = snapshot.last_log_id.map(types::log_id);
        progress.membership = snapshot.last_membership.clone();
        (progress.snapshot, progress.is_blind) = (Some(snapshot.clone()), true);
        self.local.applied.send_replace(progress.applied);
    }

    pub(crate) fn fold_command(&self, through: LogId) -> io::Result<Command> {
        let machine = self.machine.save()?;
        if machine.len() > MAX_FOLD_BYTES {
            return Err(io::Error::other(format!("its state takes {} bytes", machine.len())));
        }
        Ok(Command::fold(&wire::Fold { through: Some(through.into()), machine }))
    }

    /// How far the log may be dropped, if it has not been.
    pub(crate) fn purge_due(&self) -> Option<LogId> {
        let folded = self.progress.lock().folded;
        folded.filter(|&through| self.local.log.purged() < Some(through))
    }

    /// What openraft, which is stopped, is to find when it starts.
    pub(crate) fn set_snapshot(&self, at: LogId) {
        self.progress.lock().snapshot = Some(snapshot_at(at));
    }

    pub(crate) fn offer_snapshot(&self, at: LogId) {
        self.progress.lock().offered = Some(at);
    }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<types::RaftLogId>, StoredMembershipOf<Types>)> {
        let progress = self.progress.lock();
        Ok((progress.applied.map(types::raft_id), progress.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let answer = self.apply_entry(entry)?;
            if let Some(responder) = responder {
                responder.send(answer);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, (): ()) -> io::Result<()> {
        self.skip_to(meta);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(self.progress.lock().snapshot.clone().map(|meta| Snapshot { meta, snapshot: () }))
    }
}

impl RaftSnapshotBuilder<Types> for Applier {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        let mut progress = self.progress.lock();
        // Only openraft's storage suite asks for a snapshot that was not offered.
        let meta = progress.offered.map(snapshot_at).unwrap_or_else(|| SnapshotMeta {
            last_log_id: progress.applied.map(types::raft_id),
            last_membership: progress.membership.clone(),
        });
        if progress.snapshot.as_ref().is_none_or(|current| current.last_log_id < meta.last_log_id) {
            progress.snapshot = Some(meta.clone());
        }
        Ok(Snapshot { meta, snapshot: () })
    }
}
