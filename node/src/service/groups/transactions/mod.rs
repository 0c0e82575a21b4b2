//! Kafka's transactions: what a producer asks of its coordinator, and what is asked on its behalf
//! before a write opens a transaction in a partition or a group.

mod markers;
mod orphans;

use asof_proto::{
    GroupId, NodeId, TopicId,
    batch::Stamp,
    v1::{self, Reason, Refusal},
};
use asof_raft::Bug;
use futures_util::future::try_join_all;

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, effectless, unexpected, view_failed},
    groups::{self, Described, Transactor, shard_of},
    service::route::Target,
    wire::{
        EndTransaction, Enlistment, Participants, ProducerEpoch, TransactionAnswer,
        TransactionCall, TransactionRecord, TransactionalCommit, group_answer::Kind as Answer,
        group_call, transaction_call::Kind as Call,
    },
};

/// How often a commit of pointers asks the coordinator, if the group's shard wants a fresher word.
const COMMIT_ATTEMPTS: usize = 3;

fn shard_id(name: &str) -> GroupId {
    GroupId { topic: groups::TOPIC, partition: shard_of(name) }
}

fn adding(participants: impl IntoIterator<Item = GroupId>) -> Call {
    Call::Add(Participants { participants: participants.into_iter().map(Into::into).collect() })
}

fn call(id: &str, producer: Option<ProducerEpoch>, kind: Call) -> group_call::Kind {
    group_call::Kind::Transaction(TransactionCall { id: id.to_owned(), producer, kind: Some(kind) })
}

fn outcome(answer: Answer) -> Result<TransactionAnswer, CallError> {
    match answer {
        Answer::Transaction(TransactionAnswer { refusal: Some(why), .. }) => Err(why.into()),
        Answer::Transaction(answer) => Ok(answer),
        _ => Err(unexpected()),
    }
}

impl Node {
    /// The node that coordinates a transactional id. Asking it saves a hop, but any node will do.
    pub(crate) async fn transaction_coordinator(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<NodeId, CallError> {
        self.authorize(caller, Operation::Describe, Resource::TransactionalId(id))?;
        let deadline = Deadline::after_ms(0);
        Ok(self.find_leader(&self.shard_for(id, deadline).await?, deadline).await?)
    }

    /// Gives a transactional id to a new producer, or a new epoch to the one that `had` it.
    pub(crate) async fn init_transactions(
        &self,
        caller: &Caller,
        id: &str,
        had: Option<ProducerEpoch>,
        timeout_ms: u32,
    ) -> Result<ProducerEpoch, CallError> {
        self.authorize_transactor(caller, id)?;
        let answer = self.transact(id, had, Call::Init(timeout_ms), Deadline::after_ms(0)).await?;
        answer.producer.ok_or_else(unexpected)
    }

    pub(crate) fn authorize_transactor(&self, caller: &Caller, id: &str) -> Result<(), Refusal> {
        self.authorize(caller, Operation::Write, Resource::TransactionalId(id))
    }

    /// Adds all the partitions to a transaction, or else none, and says what is wrong with each.
    pub(crate) async fn add_partitions(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        partitions: &[(&str, i32)],
    ) -> Result<Result<(), Vec<Option<Refusal>>>, CallError> {
        self.authorize_transactor(caller, who.id)?;
        let deadline = Deadline::after_ms(0);
        let known = self.look_up(caller, Operation::Write, partitions.to_vec(), deadline).await;
        let find = |&(name, partition): &(&str, i32)| Ok(known.target(name, partition)?.group);
        let found: Vec<Result<GroupId, Refusal>> = partitions.iter().map(find).collect();
        if found.iter().any(Result::is_err) {
            return Ok(Err(found.into_iter().map(Result::err).collect()));
        }
        let add = adding(found.into_iter().flatten());
        self.transact(who.id, Some(who.producer), add, deadline).await.map(|_| Ok(()))
    }

    /// Lets a transaction move a group's pointers.
    pub(crate) async fn add_group(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        group: &str,
    ) -> Result<(), CallError> {
        self.authorize_transactor(caller, who.id)?;
        self.authorize(caller, Operation::Read, Resource::Group(group))?;
        let add = adding([shard_id(group)]);
        self.transact(who.id, Some(who.producer), add, Deadline::after_ms(0)).await.map(drop)
    }

    /// Commits or aborts, and gives the producer's epoch from now on. It returns once readers
    /// can see the outcome, or after a moment if some participant is frozen.
    pub(crate) async fn end_transaction(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        is_commit: bool,
    ) -> Result<ProducerEpoch, CallError> {
        self.authorize_transactor(caller, who.id)?;
        let (mut producer, deadline) = (Some(who.producer), Deadline::after_ms(0));
        let ignores_epoch = |bug: Bug| bug.is_planted(self.host.env());
        if ignores_epoch(Bug::LateEndTxn) || (is_commit && ignores_epoch(Bug::CommitWhenFenced)) {
            let now = self.transact(who.id, None, Call::Describe(true), deadline).await?.records;
            let open =
                now.first().filter(|it| it.state() == crate::wire::TransactionState::Ongoing);
            producer = open.map_or(producer, |record| record.producer);
        }
        let end = Call::End(EndTransaction { is_commit, is_last_of_epoch: who.is_v2 });
        self.transact(who.id, producer, end, deadline).await?.producer.ok_or_else(unexpected)
    }

    /// Moves a group's pointers if the transaction commits. Each is judged by itself.
    pub(crate) async fn commit_in_transaction(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        mut commit: v1::CommitRequest,
    ) -> Result<Vec<v1::Pointer>, CallError> {
        self.authorize_transactor(caller, who.id)?;
        self.authorize(caller, Operation::Read, Resource::Group(&commit.group))?;
        let (shard, deadline) = (shard_id(&commit.group), Deadline::after_ms(commit.timeout_ms));
        commit.pointers = self.checked_pointers(caller, commit.pointers, deadline).await?;
        if commit.pointers.iter().all(|pointer| pointer.topic_id == 0) {
            return Ok(commit.pointers);
        }
        let mut mark = self.shard(shard).map_or(0, |held| held.endings());
        let mut attempts = 0;
        let objection = loop {
            let enlistment = Some(self.enlist_in(who, shard, mark, deadline).await?);
            let pending = TransactionalCommit { commit: Some(commit.clone()), enlistment };
            let call = call("", Some(who.producer), Call::Commit(pending));
            attempts += 1;
            match outcome(self.coordinate(&commit.group, call, deadline).await?) {
                Err(CallError::Refused(why))
                    if why.reason() == Reason::TransactionUnchecked
                        && attempts < COMMIT_ATTEMPTS =>
                {
                    mark = why.mark();
                }
                answer => break answer?.objection,
            }
        };
        // A member that has lost its place must hear that first, unless the partition is no more.
        for pointer in commit.pointers.iter_mut().filter(|pointer| pointer.topic_id != 0) {
            pointer.objection = objection.clone().or(pointer.objection.take());
        }
        Ok(commit.pointers)
    }

    /// What a transactional batch needs to pass a partition's gate. That is nothing once its
    /// transaction is open there, unless the gate has `asked` for more, with its mark.
    pub(in crate::service) async fn enlist_batch(
        &self,
        (id, is_v2): (&str, bool),
        stamp: Stamp,
        target: &Target,
        asked: Option<u64>,
        deadline: Deadline,
    ) -> Result<Option<Enlistment>, Refusal> {
        let producer = ProducerEpoch { id: stamp.id, epoch: stamp.epoch.into() };
        let held = self.partition(target.group);
        let open = held.as_ref().and_then(|held| held.open_transaction(stamp.id));
        if asked.is_none() && open.is_some_and(|open| open.epoch == producer.epoch) {
            return Ok(None);
        }
        let mark = asked.max(held.map(|held| held.endings())).unwrap_or(0);
        let who = Transactor { id, producer, is_v2 };
        match self.enlist_in(who, target.group, mark, deadline).await {
            Err(_) if Bug::UnverifiedTransaction.is_planted(self.host.env()) => {
                Ok(Some(Enlistment { serial: u64::MAX, mark }))
            }
            word => word.map(Some).map_err(effectless),
        }
    }

    /// The coordinator's word that `participant`, which has had `mark` endings, is in the
    /// producer's open transaction.
    async fn enlist_in(
        &self,
        who: Transactor<'_>,
        participant: GroupId,
        mark: u64,
        deadline: Deadline,
    ) -> Result<Enlistment, CallError> {
        let ask = if who.is_v2 { adding([participant]) } else { Call::Verify(participant.into()) };
        let serial = self.transact(who.id, Some(who.producer), ask, deadline).await?.serial;
        Ok(Enlistment { serial, mark })
    }

    /// A transactional id, if it is known, with the partitions that the caller may describe.
    pub(crate) async fn describe_transaction(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<Option<Described>, CallError> {
        self.authorize(caller, Operation::Describe, Resource::TransactionalId(id))?;
        let deadline = Deadline::after_ms(0);
        if self.all_shards(deadline).await?.is_empty() {
            return Ok(None);
        }
        let mut answer = self.transact(id, None, Call::Describe(true), deadline).await?;
        let Some(record) = answer.records.pop() else { return Ok(None) };
        let mut topics = self.catalog.topics().map_err(view_failed)?;
        topics.retain(|it| {
            TopicId(it.id) >= TopicId::FIRST
                && self.allows(caller, Operation::Describe, Resource::Topic(&it.name))
        });
        let partitions = topics.iter().flat_map(|topic| {
            let from = record.participants.partition_point(|it| it.topic < topic.id);
            let its = record.participants[from..].iter().take_while(|it| it.topic == topic.id);
            its.map(|it| (topic.name.clone(), it.partition))
        });
        Ok(Some(Described { partitions: partitions.collect(), record }))
    }

    /// The transactional ids that the caller may describe: all, or those that this node
    /// coordinates. They are without their participants.
    pub(crate) async fn list_transactions(
        &self,
        caller: &Caller,
        is_local: bool,
    ) -> Result<Vec<TransactionRecord>, CallError> {
        self.check_login(caller)?;
        let deadline = Deadline::after_ms(0);
        self.require_level(2, "a transaction", deadline).await?;
        let list = |shard: Target| async move {
            // Even for a local list: a shard without a leader would be in nobody's.
            if self.find_leader(&shard, deadline).await? != self.id() && is_local {
                return Ok(Vec::new());
            }
            let answer =
                self.call_shard(&shard, call("", None, Call::List(true)), deadline).await?;
            outcome(answer).map(|answer| answer.records)
        };
        let lists = try_join_all(self.all_shards(deadline).await?.into_iter().map(list)).await?;
        let mut records: Vec<_> = lists.into_iter().flatten().collect();
        records.retain(|it| {
            self.allows(caller, Operation::Describe, Resource::TransactionalId(&it.id))
        });
        records.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(records)
    }

    async fn transact(
        &self,
        id: &str,
        producer: Option<ProducerEpoch>,
        kind: Call,
        deadline: Deadline,
    ) -> Result<TransactionAnswer, CallError> {
        self.require_level(2, "a transaction", deadline).await?;
        outcome(Box::pin(self.coordinate(id, call(id, producer, kind), deadline)).await?)
    }
}
