//! The requests of a transactional producer, and those that describe transactions.
//!
//! Every one is safe to repeat, so a client is told to repeat one whose outcome is unknown.

use std::collections::BTreeSet;

use asof_kafka::{
    ErrorCode, add_offsets_to_txn, add_partitions_to_txn, describe_transactions, end_txn,
    init_producer_id, list_transactions, txn_offset_commit,
};
use asof_proto::v1::{self, Reason};

use super::{
    Door, distinct, each,
    errors::{Failure, coordinator_lost, objected},
};
use crate::{
    call::CallError,
    groups::{Described, Transactor},
    wire::{ProducerEpoch, TransactionRecord, TransactionState},
};

/// The first versions of Produce and TxnOffsetCommit whose senders know TRANSACTION_ABORTABLE.
/// The next version of each is that of transactions v2.
pub(super) const ABORTABLE_PRODUCE: i16 = 11;
const ABORTABLE_OFFSET_COMMIT: i16 = 4;
const FIRST_END_TXN_OF_V2: i16 = 5;
/// The first versions whose senders know PRODUCER_FENCED.
const FENCED_INIT: i16 = 4;
const FENCED_OTHERS: i16 = 2;

/// The last two never last long enough to be seen.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

fn state_name(record: &TransactionRecord) -> String {
    STATES[record.state() as usize].to_owned()
}

fn transactor(id: &str, producer_id: i64, epoch: i16, is_v2: bool) -> Transactor<'_> {
    Transactor { id, producer: ProducerEpoch { id: producer_id, epoch: epoch.into() }, is_v2 }
}

fn code(error: CallError, knows_fenced: bool) -> ErrorCode {
    match &error {
        CallError::Refused(why) if why.reason() == Reason::ProducerSealed && knows_fenced => {
            ErrorCode::PRODUCER_FENCED
        }
        CallError::Refused(why) if why.reason() == Reason::TransactionEnding => {
            ErrorCode::CONCURRENT_TRANSACTIONS
        }
        _ => coordinator_lost(error),
    }
}

fn producer_or(outcome: Result<ProducerEpoch, ErrorCode>) -> (ErrorCode, i64, i16) {
    outcome.map_or_else(|code| (code, -1, -1), |it| (ErrorCode::NONE, it.id, it.epoch as i16))
}

impl Door {
    pub(super) async fn init_transactions(
        &self,
        id: &str,
        request: &init_producer_id::Request,
        version: i16,
    ) -> init_producer_id::Response {
        let had = ProducerEpoch { id: request.producer_id, epoch: request.producer_epoch.into() };
        let timeout_ms = request.transaction_timeout_ms.try_into().unwrap_or(0);
        let outcome = match (had.id, had.epoch) {
            (-1, 0..) | (0.., -1) => Err(ErrorCode::INVALID_REQUEST),
            (producer_id, _) => {
                let had = Some(had).filter(|_| producer_id != -1);
                let outcome = self.node.init_transactions(&self.caller, id, had, timeout_ms).await;
                outcome.map_err(|error| code(error, version >= FENCED_INIT))
            }
        };
        let (error_code, producer_id, producer_epoch) = producer_or(outcome);
        init_producer_id::Response { throttle_time_ms: 0, error_code, producer_id, producer_epoch }
    }

    pub(super) async fn add_partitions_to_txn(
        &self,
        request: add_partitions_to_txn::Request,
        version: i16,
    ) -> add_partitions_to_txn::Response {
        use add_partitions_to_txn::{PartitionResponse, Request, Response, TopicResponse};
        let Request { transactional_id, producer_id, producer_epoch, topics } = request;
        let who = transactor(&transactional_id, producer_id, producer_epoch, false);
        let wanted: Vec<(&str, i32)> = (topics.iter())
            .flat_map(|topic| topic.partitions.iter().map(|&p| (topic.name.as_str(), p)))
            .collect();
        let (faults, otherwise) = match self.node.add_partitions(&self.caller, who, &wanted).await {
            Ok(Ok(())) => (Vec::new(), ErrorCode::NONE),
            Ok(Err(faults)) => (faults, ErrorCode::OPERATION_NOT_ATTEMPTED),
            Err(error) => (Vec::new(), code(error, version >= FENCED_OTHERS)),
        };
        let mut faults = faults.into_iter();
        let results = topics.into_iter().map(|topic| {
            let results = topic.partitions.into_iter().map(|partition_index| {
                let fault = faults.next().flatten().map(|why| Failure::of_group(why.into()).code);
                PartitionResponse {
                    partition_index,
                    partition_error_code: fault.unwrap_or(otherwise),
                }
            });
            TopicResponse { name: topic.name, results: results.collect() }
        });
        Response { throttle_time_ms: 0, results: results.collect() }
    }

    pub(super) async fn add_offsets_to_txn(
        &self,
        request: add_offsets_to_txn::Request,
        version: i16,
    ) -> add_offsets_to_txn::Response {
        let add_offsets_to_txn::Request { transactional_id, producer_id, producer_epoch, group_id } =
            request;
        let who = transactor(&transactional_id, producer_id, producer_epoch, false);
        let failure = self.node.add_group(&self.caller, who, &group_id).await.err();
        let error_code = failure.map_or(ErrorCode::NONE, |it| code(it, version >= FENCED_OTHERS));
        add_offsets_to_txn::Response { throttle_time_ms: 0, error_code }
    }

    pub(super) async fn end_txn(
        &self,
        request: end_txn::Request,
        version: i16,
    ) -> end_txn::Response {
        let end_txn::Request { transactional_id, producer_id, producer_epoch, committed } = request;
        let is_v2 = version >= FIRST_END_TXN_OF_V2;
        let who = transactor(&transactional_id, producer_id, producer_epoch, is_v2);
        let outcome = self.node.end_transaction(&self.caller, who, committed).await;
        let (error_code, producer_id, producer_epoch) =
            producer_or(outcome.map_err(|error| code(error, version >= FENCED_OTHERS)));
        end_txn::Response { throttle_time_ms: 0, error_code, producer_id, producer_epoch }
    }

    pub(super) async fn txn_offset_commit(
        &self,
        request: txn_offset_commit::Request,
        version: i16,
    ) -> txn_offset_commit::Response {
        use txn_offset_commit::{PartitionResponse, Response, TopicResponse};
        let (id, is_v2) = (&request.transactional_id, version > ABORTABLE_OFFSET_COMMIT);
        let who = transactor(id, request.producer_id, request.producer_epoch, is_v2);
        let pointers = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|asked| v1::Pointer {
                topic: topic.name.clone(),
                partition: asked.partition_index.cast_unsigned(),
                offset: asked.committed_offset.try_into().ok(),
                leader_epoch: Some(asked.committed_leader_epoch).filter(|&epoch| epoch >= 0),
                metadata: asked.committed_metadata.clone().unwrap_or_default(),
                ..v1::Pointer::default()
            })
        });
        let commit = v1::CommitRequest {
            group: request.group_id,
            member: Some(v1::Membership {
                member_id: request.member_id,
                instance_id: request.group_instance_id,
                generation: request.generation_id,
            }),
            pointers: pointers.collect(),
            ..v1::CommitRequest::default()
        };
        let (pointers, otherwise) =
            match self.node.commit_in_transaction(&self.caller, who, commit).await {
                Ok(pointers) => (pointers, ErrorCode::NOT_COORDINATOR),
                Err(error) => (Vec::new(), code(error, false)),
            };
        let mut codes = pointers.iter().map(|pointer| objected(pointer.objection.as_ref()));
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|asked| {
                let error_code = match codes.next().unwrap_or(otherwise) {
                    ErrorCode::CONCURRENT_TRANSACTIONS => ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
                    ErrorCode::STALE_MEMBER_EPOCH => ErrorCode::ILLEGAL_GENERATION,
                    ErrorCode::INVALID_TXN_STATE if version >= ABORTABLE_OFFSET_COMMIT => {
                        ErrorCode::TRANSACTION_ABORTABLE
                    }
                    code => code,
                };
                PartitionResponse { partition_index: asked.partition_index, error_code }
            });
            TopicResponse { partitions: partitions.collect(), name: topic.name }
        });
        Response { throttle_time_ms: 0, topics: topics.collect() }
    }

    pub(super) async fn describe_transactions(
        &self,
        request: describe_transactions::Request,
    ) -> describe_transactions::Response {
        use describe_transactions::{Response, Topic, Transaction};
        let describe = |id: String| async move {
            let described = Box::pin(self.node.describe_transaction(&self.caller, &id)).await;
            let none = Transaction { transactional_id: id, ..Transaction::default() };
            let Described { record, partitions } = match described {
                Ok(Some(described)) => described,
                Ok(None) => {
                    return Transaction {
                        error_code: ErrorCode::TRANSACTIONAL_ID_NOT_FOUND,
                        ..none
                    };
                }
                Err(error) => return Transaction { error_code: coordinator_lost(error), ..none },
            };
            let topics = partitions.chunk_by(|a, b| a.0 == b.0).map(|its| Topic {
                topic: its[0].0.clone(),
                partitions: its.iter().map(|(_, partition)| partition.cast_signed()).collect(),
            });
            let (_, producer_id, producer_epoch) =
                producer_or(Ok(record.producer.unwrap_or_default()));
            let has_begun = record.state() != TransactionState::Empty && record.serial > 0;
            Transaction {
                transaction_state: state_name(&record),
                transaction_timeout_ms: record.timeout_ms.cast_signed(),
                transaction_start_time_ms: if has_begun { record.started_ms } else { -1 },
                producer_id,
                producer_epoch,
                topics: topics.collect(),
                ..none
            }
        };
        let described = distinct(request.transactional_ids).into_iter().map(describe);
        Response { transaction_states: each(described.collect()).await, throttle_time_ms: 0 }
    }

    /// Clients ask every broker and merge the answers, so each lists only its own.
    pub(super) async fn list_transactions(
        &self,
        request: list_transactions::Request,
    ) -> list_transactions::Response {
        use list_transactions::{Request, Response, Transaction};
        let Request { state_filters, producer_id_filters, duration_filter } = request;
        let is_local = !self.options.is_single_address;
        let Ok(records) = self.node.list_transactions(&self.caller, is_local).await else {
            let error_code = ErrorCode::COORDINATOR_LOAD_IN_PROGRESS;
            return Response { error_code, ..Response::default() };
        };
        let (states, unknown_state_filters): (Vec<_>, Vec<_>) =
            distinct(state_filters).into_iter().partition(|state| STATES.contains(&state.as_str()));
        let is_any_state = states.is_empty() && unknown_state_filters.is_empty();
        let producers: BTreeSet<_> = producer_id_filters.into_iter().collect();
        let now_ms = self.node.host.env().wall_clock_ms();
        let listed = records.into_iter().filter_map(|record| {
            let (transaction_state, producer_id) = (state_name(&record), record.producer?.id);
            let is_wanted = (is_any_state || states.contains(&transaction_state))
                && (producers.is_empty() || producers.contains(&producer_id))
                && (duration_filter < 0
                    || now_ms.saturating_sub(record.started_ms) > duration_filter);
            is_wanted.then_some(Transaction {
                transactional_id: record.id,
                producer_id,
                transaction_state,
            })
        });
        Response { unknown_state_filters, transaction_states: listed.collect(), ..<_>::default() }
    }
}
