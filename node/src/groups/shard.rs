//! This node's replica of a shard, and the task that coordinates its groups while it leads.
//!
//! Invariant: a request is decided only after a quorum has answered a question asked after it
//! arrived, and only while its sender still waits. Everything that is waiting shares that check
//! and one entry.
//!
//! The task is the shard's only proposer, and waits for each entry to be applied. After the
//! check, its state therefore holds all that was ever committed, which is what a barrier
//! establishes: a deposed coordinator answers nothing, not even a fetch or a heartbeat.

use std::{
    collections::{BTreeMap, VecDeque},
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use asof_log::Term;
use asof_proto::{
    GroupId, Offset,
    v1::{Reason, Refusal},
};
use asof_raft::{Bug, Command, Host, Members, NoQuorum, Replica, ReplicaId};
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    Caller,
    coordinator::{Coordinator, Moment, Work},
    ledger::{DECISION_DISCOUNT, ShardMachine},
    limits::{MAX_FOLDED_BYTES, MAX_REQUEST_BYTES},
};
use crate::{
    catalog::Catalog,
    partition::no_quorum,
    service::{CallError, Deadline},
    wire::{ShardCommand, group_answer::Kind as Answer, group_call::Kind as Call},
};

/// Requests that may wait for one shard. Apart from the budget for records, so that busy
/// producers cannot cost a member its heartbeats.
const QUEUE_BYTES: usize = 2 * MAX_REQUEST_BYTES;
/// What a request costs besides its bytes.
const REQUEST_BYTES: usize = 1 << 10;
/// An entry takes no more changes once it is this large.
const ENTRY_BYTES: usize = 2 << 20;
/// The log is folded once it weighs this much, and twice as much as the state.
const FOLD_BYTES: usize = 256 << 10;

type Reply = oneshot::Sender<Result<Answer, Refusal>>;

struct Waiting {
    call: Call,
    /// Settles the race between admitting the request and giving up on it: the first to set it wins.
    is_taken: Arc<AtomicBool>,
    admit_by: Instant,
    reply: Reply,
    _room: OwnedSemaphorePermit,
}

pub(crate) struct Shard {
    pub replica: Replica,
    pub(super) machine: Arc<ShardMachine>,
    queue: mpsc::UnboundedSender<Waiting>,
    room: Arc<Semaphore>,
}

impl Call {
    /// Whether the answer waits for other members, for as long as the group's own timeouts allow.
    pub(crate) fn is_held(&self) -> bool {
        matches!(self, Self::Join(_) | Self::Sync(_))
    }
}

impl Shard {
    pub(crate) fn open(
        host: &Host,
        catalog: Arc<Catalog>,
        group: GroupId,
        founders: &[ReplicaId],
    ) -> Self {
        let machine = Arc::new(ShardMachine::default());
        let members = Members::new(founders.iter().copied(), []);
        let preference = founders.iter().map(|founder| founder.node).collect();
        let replica = host.open(group, &members, preference, machine.clone());
        let (queue, arrivals) = mpsc::unbounded_channel();
        let task = Task {
            host: host.clone(),
            replica: replica.clone(),
            catalog,
            machine: machine.clone(),
        };
        host.spawn(task.run(arrivals));
        Self { replica, machine, queue, room: Arc::new(Semaphore::new(QUEUE_BYTES)) }
    }

    /// Shows `visit` each group's committed pointers, without a quorum check.
    pub(crate) fn for_each_group(
        &self,
        mut visit: impl FnMut(&str, &mut dyn Iterator<Item = (GroupId, Offset)>),
    ) {
        for (name, stored) in &self.machine.0.lock().ledger.groups {
            let mut pointers = (stored.pointers.iter())
                .map(|(&(topic, partition), at)| (GroupId { topic, partition }, Offset(at.offset)));
            visit(name, &mut pointers);
        }
    }

    pub(crate) async fn call(&self, call: Call, deadline: Deadline) -> Result<Answer, CallError> {
        let cost = (REQUEST_BYTES + call.encoded_len()).min(QUEUE_BYTES) as u32;
        let room = self.room.clone().try_acquire_many_owned(cost).map_err(|_| {
            Refusal::new(Reason::Busy, "the group's coordinator has too many requests; try again")
        })?;
        let is_held = call.is_held();
        let is_taken = Arc::new(AtomicBool::new(false));
        let (reply, mut answer) = oneshot::channel();
        let admit_by = deadline.refuse_at;
        drop(self.queue.send(Waiting {
            call,
            is_taken: is_taken.clone(),
            admit_by,
            reply,
            _room: room,
        }));
        let answer = match timeout_at(admit_by, &mut answer).await {
            Ok(Ok(answer)) => Ok(answer),
            _ if !is_taken.swap(true, Ordering::AcqRel) => {
                Ok(Err(no_quorum(NoQuorum::Unconfirmed)))
            }
            Ok(Err(dropped)) => Err(dropped),
            Err(_) if is_held => answer.await,
            Err(_) => deadline.or_unknown(answer).await?,
        };
        let lost = |_| CallError::Unknown("the group's coordinator lost its quorum".to_owned());
        Ok(answer.map_err(lost)??)
    }
}

/// One spell of leading. Dropping it tells every caller that still waits that its outcome is unknown.
struct Tenure {
    term: Term,
    coordinator: Coordinator,
    /// At most a Join and a Sync for each member, between rounds.
    callers: BTreeMap<Caller, Reply>,
    callers_seen: u64,
    /// The version of the catalog that was last searched for deleted topics.
    swept: Option<u64>,
}

struct Task {
    host: Host,
    replica: Replica,
    catalog: Arc<Catalog>,
    machine: Arc<ShardMachine>,
}

impl Task {
    async fn run(self, mut arrivals: mpsc::UnboundedReceiver<Waiting>) {
        let mut routes = self.host.watch_routes();
        let mut catalog = self.catalog.version.subscribe();
        let mut tenure: Option<Tenure> = None;
        loop {
            let mut arrived = Vec::new();
            let wake_at = tenure.as_ref().and_then(|tenure| tenure.coordinator.wake_at());
            let timer = async {
                match wake_at {
                    Some(at) => sleep_until(at).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                count = arrivals.recv_many(&mut arrived, usize::MAX) => if count == 0 { return },
                () = self.replica.not_leading(), if tenure.is_some() => {}
                () = timer => {}
                _ = catalog.changed(), if tenure.is_some() => {}
                // A new leader starts its members' sessions without waiting to be asked anything.
                _ = routes.changed(), if tenure.is_none() => {}
            }
            let mut waiting = VecDeque::from(arrived);
            tenure = self.serve(tenure, &mut waiting).await.ok();
            for request in waiting {
                drop(request.reply.send(Err(no_quorum(NoQuorum::Unconfirmed))));
            }
        }
    }

    /// One round. After a failure, what is left in `waiting` has had no effect.
    async fn serve(
        &self,
        tenure: Option<Tenure>,
        waiting: &mut VecDeque<Waiting>,
    ) -> Result<Tenure, NoQuorum> {
        let term = self.replica.leading().ok_or(NoQuorum::Unconfirmed)?;
        let mut tenure = match tenure.filter(|tenure| tenure.term == term) {
            Some(tenure) => tenure,
            None => self.take_over(term).await?,
        };
        // Not as a write: a full disk is relieved by consumers that go on, and this log is small.
        self.replica.confirm(term, false).await?;
        while let Some(request) = waiting.pop_front() {
            self.admit(&mut tenure, request);
            self.flush_if_large(&mut tenure).await?;
        }
        // After the requests, among which may be the heartbeat that saves a member.
        let now = Instant::now();
        while tenure.coordinator.handle_timeout(now) {
            self.flush_if_large(&mut tenure).await?;
        }
        self.sweep(&mut tenure);
        self.flush(&mut tenure).await?;
        Ok(tenure)
    }

    async fn take_over(&self, term: Term) -> Result<Tenure, NoQuorum> {
        self.replica.apply_whole_log().await?;
        let ledger = self.machine.0.lock().ledger.clone();
        let mut coordinator = Coordinator::new(Instant::now(), ledger);
        coordinator.catalog = Some(self.catalog.clone());
        let bugs = [Bug::DecideAnyWindow, Bug::DecideWhenFenced, Bug::MisplacedLineage];
        coordinator.bug = bugs.into_iter().find(|bug| bug.is_planted(self.host.env()));
        Ok(Tenure { term, coordinator, callers: BTreeMap::new(), callers_seen: 0, swept: None })
    }

    fn admit(&self, tenure: &mut Tenure, request: Waiting) {
        let Waiting { call, is_taken, admit_by, reply, .. } = request;
        let now = Instant::now();
        if reply.is_closed() || now >= admit_by || is_taken.swap(true, Ordering::AcqRel) {
            return drop(reply.send(Err(no_quorum(NoQuorum::Unconfirmed))));
        }
        let env = self.host.env();
        let nonce = u128::from(env.random()) << 64 | u128::from(env.random());
        tenure.callers_seen += 1;
        let caller = Caller(tenure.callers_seen);
        tenure.callers.insert(caller, reply);
        let moment = Moment { now, wall_clock_ms: env.wall_clock_ms(), nonce };
        tenure.coordinator.handle(moment, caller, call);
    }

    /// Drops the pointers into deleted topics.
    fn sweep(&self, tenure: &mut Tenure) {
        let version = *self.catalog.version.borrow();
        if tenure.swept.replace(version) == Some(version) {
            return;
        }
        for topic in tenure.coordinator.topics() {
            if self.catalog.is_deleted(topic).unwrap_or(false) {
                tenure.coordinator.handle_topic_deleted(topic);
            }
        }
    }

    async fn flush_if_large(&self, tenure: &mut Tenure) -> Result<(), NoQuorum> {
        match tenure.coordinator.work.change_bytes >= ENTRY_BYTES {
            true => self.flush(tenure).await,
            false => Ok(()),
        }
    }

    /// Commits the changes so far, then sends the answers so far.
    async fn flush(&self, tenure: &mut Tenure) -> Result<(), NoQuorum> {
        let Work { changes, answers, .. } = std::mem::take(&mut tenure.coordinator.work);
        let (kept, owed) = (tenure.coordinator.state_bytes(), tenure.coordinator.owed_bytes());
        let fold_at = FOLD_BYTES.max(2 * (kept + owed / DECISION_DISCOUNT)) as u64;
        let fits = owed == 0 || kept + owed <= MAX_FOLDED_BYTES;
        let folding =
            !changes.is_empty() && fits && self.machine.0.lock().unfolded_bytes >= fold_at;
        if !changes.is_empty() {
            let body = ShardCommand { changes, folding }.encode_to_vec();
            let proposal =
                self.replica.propose(tenure.term, Command::new(body.into(), None)).await?;
            proposal.committed().await.ok_or(NoQuorum::Unconfirmed)?;
        }
        for (caller, answer) in answers {
            if let Some(reply) = tenure.callers.remove(&caller) {
                drop(reply.send(Ok(answer)));
            }
        }
        if folding {
            self.replica.fold(tenure.term, None).await?;
        }
        Ok(())
    }
}
