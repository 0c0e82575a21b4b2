//! Produce and InitProducerId.
//!
//! Invariant: `acks` changes only whether there is a reply. Every batch passes the same gate.

use std::sync::Arc;

use asof_kafka::{
    ErrorCode, init_producer_id,
    produce::{PartitionResponse, RecordError, Request, Response, TopicResponse},
};
use asof_proto::{
    batch::{Batch, BatchError, Compression},
    v1::Reason,
};
use bytes::Bytes;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{Door, errors::Failure, timeout_ms, transactions::ABORTABLE_PRODUCE};
use crate::{
    access::Operation,
    call::{CallError, Deadline},
    service::{Append, Lanes},
};

/// Ids from here up belong to native producers, whose sequence rules are stricter.
const PRODUCER_IDS: u64 = 1 << 62;
const FIRST_VERSION_WITH_ZSTD: i16 = 7;

enum Part {
    Refused(Failure),
    /// Gives nothing if its sender left.
    Running(JoinHandle<Option<PartitionResponse>>),
}

/// A produce request whose batches are under way.
pub(super) struct Production {
    topics: Vec<(String, Vec<(i32, Part)>)>,
    is_awaited: bool,
}

impl Door {
    /// Starts a request's batches in order, as fast as the node has room for them.
    pub(super) async fn produce(
        &self,
        request: Request,
        version: i16,
        lanes: &mut Lanes,
        left: &CancellationToken,
    ) -> Production {
        let Request { transactional_id, acks, timeout_ms: asked_ms, topic_data } = request;
        let (deadline, is_awaited) = (Deadline::after_ms(timeout_ms(asked_ms)), acks != 0);
        let left = if is_awaited { left.clone() } else { CancellationToken::new() };
        let allowed = if !(-1..=1).contains(&acks) {
            Err(Failure::new(ErrorCode::INVALID_REQUIRED_ACKS, "acks must be -1, 0 or 1"))
        } else {
            Ok(())
        };
        let transaction =
            transactional_id.map(|id| (Arc::<str>::from(id), version > ABORTABLE_PRODUCE));
        let wanted = (topic_data.iter())
            .flat_map(|t| t.partition_data.iter().map(|p| (t.name.as_str(), p.index)));
        let known =
            self.node.look_up(&self.caller, Operation::Write, wanted.collect(), deadline).await;

        let mut topics = Vec::with_capacity(topic_data.len());
        for topic in topic_data {
            let record = known.get(&topic.name).cloned().map(Arc::new);
            let mut parts = Vec::with_capacity(topic.partition_data.len());
            for partition in topic.partition_data {
                let append = allowed.clone().and_then(|()| {
                    let target = known.target(&topic.name, partition.index);
                    let target = target.map_err(Failure::of_partition)?;
                    let topic = record.clone().map_err(Failure::of_partition)?;
                    let batch = one_batch(partition.records.unwrap_or_default(), version)?;
                    let transaction = transaction.clone().filter(|_| batch.is_transactional());
                    if batch.is_transactional() && transaction.is_none() {
                        let code = ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED;
                        return Err(Failure::new(code, "the request has no transactional id"));
                    }
                    let batch = batch.into_bytes();
                    Ok(Append { target, topic, batch, deadline, is_awaited, transaction })
                });
                let part = match append {
                    Ok(append) => self.start(append, version, lanes, left.clone()).await,
                    Err(failure) => Part::Refused(failure),
                };
                parts.push((partition.index, part));
            }
            topics.push((topic.name, parts));
        }
        Production { topics, is_awaited }
    }

    async fn start(
        &self,
        append: Append,
        version: i16,
        lanes: &mut Lanes,
        left: CancellationToken,
    ) -> Part {
        let (bytes, held) = (append.batch.clone(), self.node.partition(append.target.group));
        let outcome = Box::pin(self.node.append_in_order(&self.caller, lanes, append).await);
        Part::Running(tokio::spawn(async move {
            let outcome = tokio::select! {
                biased;
                () = left.cancelled() => return None,
                outcome = outcome => outcome,
            };
            let response = match outcome {
                Ok(committed) => PartitionResponse {
                    base_offset: committed.offset.cast_signed(),
                    log_append_time_ms: committed.append_time.unwrap_or(-1),
                    ..PartitionResponse::default()
                },
                Err(error) => PartitionResponse {
                    record_errors: record_errors(&error),
                    ..failed(explain(error, bytes, version))
                },
            };
            let log_start_offset = held.map_or(-1, |held| held.position().start.0.cast_signed());
            Some(PartitionResponse { log_start_offset, ..response })
        }))
    }

    /// A producer that asks again gets a new id, as in Kafka when it has no transactional id.
    pub(super) async fn init_producer_id(
        &self,
        request: init_producer_id::Request,
        version: i16,
    ) -> init_producer_id::Response {
        let (error_code, producer_id, producer_epoch) = match &request.transactional_id {
            Some(id) => return self.init_transactions(id, &request, version).await,
            None if let Err(refusal) = self.node.authorize_producer(&self.caller) => {
                (Failure::of_group(refusal.into()).code, -1, -1)
            }
            None => (ErrorCode::NONE, (self.node.host.env().random() % PRODUCER_IDS) as i64, 0),
        };
        init_producer_id::Response { throttle_time_ms: 0, error_code, producer_id, producer_epoch }
    }
}

impl Production {
    /// The response, if one is due. An error is a failure that can be reported only by
    /// closing the connection.
    pub(super) async fn finish(self) -> Result<Option<Response>, String> {
        let mut responses = Vec::with_capacity(self.topics.len());
        for (name, parts) in self.topics {
            let mut partition_responses = Vec::with_capacity(parts.len());
            for (index, part) in parts {
                let outcome = match part {
                    Part::Refused(failure) => Some(failed(failure)),
                    Part::Running(task) => task.await.map_err(|error| error.to_string())?,
                };
                let Some(response) = outcome else { return Ok(None) };
                if !self.is_awaited && response.error_code != ErrorCode::NONE {
                    let (code, why) = (response.error_code, response.error_message);
                    return Err(format!(
                        "a write with acks=0 met {code}: {}",
                        why.unwrap_or_default()
                    ));
                }
                partition_responses.push(PartitionResponse { index, ..response });
            }
            responses.push(TopicResponse { name, partition_responses });
        }
        Ok(self.is_awaited.then_some(Response { responses, ..Response::default() }))
    }
}

fn failed(Failure { code: error_code, message: error_message }: Failure) -> PartitionResponse {
    PartitionResponse { error_code, error_message, base_offset: -1, ..PartitionResponse::default() }
}

fn record_errors(error: &CallError) -> Vec<RecordError> {
    let CallError::Refused(refusal) = error else { return Vec::new() };
    let errors = refusal.faults.iter().map(|fault| RecordError {
        batch_index: fault.index.cast_signed(),
        batch_index_error_message: Some(fault.message.clone()),
    });
    errors.collect()
}

/// Checks what Kafka has codes of its own for.
fn one_batch(records: Bytes, version: i16) -> Result<Batch, Failure> {
    match Batch::parse(records) {
        Ok(b) if b.compression() == Compression::Zstd && version < FIRST_VERSION_WITH_ZSTD => {
            Err(Failure::new(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE, "zstd needs version 7"))
        }
        Ok(batch) => Ok(batch),
        Err(error) => Err(Failure::new(ErrorCode::INVALID_RECORD, error)),
    }
}

/// Kafka tells damage on the way, which a retry may cure, from a batch that was made wrong.
fn explain(error: CallError, records: Bytes, version: i16) -> Failure {
    if matches!(&error, CallError::Refused(refusal) if refusal.reason() == Reason::CorruptBatch)
        && let Err(damage @ BatchError::Checksum { .. }) =
            Batch::parse(records).and_then(|batch| batch.verify_checksum())
    {
        return Failure::new(ErrorCode::CORRUPT_MESSAGE, damage);
    }
    let mut failure = Failure::of_partition(error);
    if failure.code == ErrorCode::INVALID_TXN_STATE && version == ABORTABLE_PRODUCE {
        failure.code = ErrorCode::TRANSACTION_ABORTABLE;
    }
    failure
}
