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
    sync::Arc,
    time::Duration,
};

use asof_log::Term;
use asof_proto::{
    GroupId, Offset,
    v1::{Reason, Refusal},
};
use asof_raft::{Bug, Command, Host, Members, NoQuorum, Replica, ReplicaId};
use prost::Message;
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Caller, MarkerOrder,
    coordinator::{Coordinator, Moment, Work},
    ledger::{DECISION_DISCOUNT, ShardMachine},
    limits::{MAX_FOLDED_BYTES, MAX_REQUEST_BYTES},
};
use crate::{
    call::{
        CallError, Deadline, no_quorum,
        ticket::{self, Patience, Ticket},
    },
    catalog::Catalog,
    wire::{
        DecisionCall, ShardCommand, decision_call, group_answer::Kind as Answer,
        group_call::Kind as Call,
    },
};

/// Requests that may wait for one shard. Apart from the budget for records, so that busy
/// producers cannot cost a member its heartbeats.
const QUEUE_BYTES: usize = 2 * MAX_REQUEST_BYTES;
/// The part of the queue that decisions leave free, for the same reason.
const RESERVED_BYTES: usize = 8 << 20;
/// What a request costs besides its bytes.
const REQUEST_BYTES: usize = 1 << 10;
/// An entry takes no more changes once it is this large.
const ENTRY_BYTES: usize = 2 << 20;
/// The log is folded once it weighs this much, and twice as much as the state.
const FOLD_BYTES: usize = 256 << 10;
/// A leader whose round failed takes over again this soon, since timers and markers wait for it.
const RESUME_DELAY: Duration = Duration::from_millis(250);

type Reply = Ticket<Result<Answer, Refusal>>;
/// With what is cancelled when the order passes to another coordinator.
type Order = (MarkerOrder, CancellationToken);

struct Waiting {
    call: Call,
    reply: Reply,
    _room: OwnedSemaphorePermit,
}

pub(crate) struct Shard {
    pub replica: Replica,
    pub(super) machine: Arc<ShardMachine>,
    queue: mpsc::UnboundedSender<Waiting>,
    room: Arc<Semaphore>,
    /// At most one for each transactional id, in each tenure.
    orders: Mutex<mpsc::UnboundedReceiver<Order>>,
}

impl Call {
    fn is_decision(&self) -> bool {
        matches!(self, Self::Decision(DecisionCall { kind: Some(decision_call::Kind::Decide(_)) }))
    }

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
        let (ordered, orders) = mpsc::unbounded_channel();
        let machine = Arc::new(ShardMachine::default());
        let members = Members::new(founders.iter().copied(), []);
        let preference = founders.iter().map(|founder| founder.node).collect();
        let replica = host.open(group, &members, preference, machine.clone());
        let (queue, arrivals) = mpsc::unbounded_channel();
        let task = Task {
            ordered,
            host: host.clone(),
            replica: replica.clone(),
            catalog,
            machine: machine.clone(),
        };
        host.spawn(task.run(arrivals));
        Self {
            replica,
            machine,
            queue,
            orders: Mutex::new(orders),
            room: Arc::new(Semaphore::new(QUEUE_BYTES)),
        }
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

    /// The next markers that this replica, as coordinator, wants written.
    pub(crate) async fn next_order(&self) -> Option<Order> {
        self.orders.lock().await.recv().await
    }

    /// The mark for an enlistment in a transaction that is about to be asked for.
    pub(crate) fn endings(&self) -> u64 {
        self.machine.0.lock().ledger.transactions.endings.count()
    }

    pub(crate) async fn call(&self, call: Call, deadline: Deadline) -> Result<Answer, CallError> {
        let cost = (REQUEST_BYTES + call.encoded_len()).min(QUEUE_BYTES) as u32;
        let room = self.room.clone().try_acquire_many_owned(cost).ok();
        let room =
            room.filter(|_| !call.is_decision() || self.room.available_permits() >= RESERVED_BYTES);
        let room = room.ok_or_else(|| {
            Refusal::new(Reason::Busy, "the group's coordinator has too many requests; try again")
        })?;
        let patience =
            if call.is_held() { Patience::UntilAnswered } else { Patience::UntilDeadline };
        let (reply, stub) = ticket::issue(deadline);
        drop(self.queue.send(Waiting { call, reply, _room: room }));
        let lost = || CallError::Unknown("the group's coordinator lost its quorum".to_owned());
        Ok(stub.wait(patience).await?.ok_or_else(lost)??)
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
    /// Stops the markers that were ordered in it.
    over: DropGuard,
}

struct Task {
    ordered: mpsc::UnboundedSender<Order>,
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
            let wake_at = tenure.as_ref().and_then(|Tenure { coordinator, .. }| {
                coordinator.wake_at().into_iter().chain(coordinator.agenda.wake_at()).min()
            });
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
                () = sleep(RESUME_DELAY), if tenure.is_none() && self.replica.leading().is_some() => {}
            }
            let mut waiting = VecDeque::from(arrived);
            tenure = self.serve(tenure, &mut waiting).await.ok();
            for request in waiting {
                request.reply.answer(Err(no_quorum(NoQuorum::Unconfirmed)));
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
        while tenure.coordinator.agenda.wake_at().is_some_and(|at| at <= now) {
            tenure.coordinator.handle_transaction_timeout(self.moment());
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
        coordinator.first_position = crate::relay::position(term, 0);
        let bugs = [Bug::DecideAnyWindow, Bug::DecideWhenFenced, Bug::MisplacedLineage];
        coordinator.bug = bugs.into_iter().find(|bug| bug.is_planted(self.host.env()));
        coordinator.resume_transactions(self.moment());
        let over = CancellationToken::new().drop_guard();
        Ok(Tenure {
            term,
            coordinator,
            over,
            callers: BTreeMap::new(),
            callers_seen: 0,
            swept: None,
        })
    }

    fn admit(&self, tenure: &mut Tenure, request: Waiting) {
        let Waiting { call, reply, .. } = request;
        if !reply.admit() {
            return reply.answer(Err(no_quorum(NoQuorum::Unconfirmed)));
        }
        tenure.callers_seen += 1;
        let caller = Caller(tenure.callers_seen);
        tenure.callers.insert(caller, reply);
        tenure.coordinator.handle(self.moment(), caller, call);
    }

    fn moment(&self) -> Moment {
        let env = self.host.env();
        let nonce = u128::from(env.random()) << 64 | u128::from(env.random());
        Moment { now: Instant::now(), wall_clock_ms: env.wall_clock_ms(), nonce }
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
        let Work { changes, answers, markers, .. } = std::mem::take(&mut tenure.coordinator.work);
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
        for order in markers {
            drop(self.ordered.send((order, tenure.over.token().clone())));
        }
        for (caller, answer) in answers {
            if let Some(reply) = tenure.callers.remove(&caller) {
                reply.answer(Ok(answer));
            }
        }
        if folding {
            self.replica.fold(tenure.term, None).await?;
        }
        Ok(())
    }
}
