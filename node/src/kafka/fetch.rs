//! Fetch. There are no sessions.

use std::{collections::BTreeSet, time::Duration};

use asof_kafka::{
    ErrorCode,
    fetch::{AbortedTransaction, PartitionResponse, Request, Response, TopicResponse},
};
use asof_proto::{Offset, batch::Batch};
use bytes::Bytes;

use super::{Door, errors::Failure};
use crate::{
    access::Operation,
    call::Deadline,
    partition::View,
    service::{Fetched, Fetcher, Limits, Want},
};

const MAX_RESPONSE_BYTES: usize = 16 << 20;
const MAX_WAIT: Duration = Duration::from_secs(300);
pub(super) const READ_COMMITTED: i8 = 1;
/// The session epochs of a request that lists all its partitions.
const FULL_FETCH_EPOCHS: [i32; 2] = [-1, 0];

impl Door {
    pub(super) async fn fetch(&self, mut request: Request, fetcher: &mut Fetcher) -> Response {
        if !FULL_FETCH_EPOCHS.contains(&request.session_epoch) {
            let error_code = ErrorCode::FETCH_SESSION_ID_NOT_FOUND;
            return Response { error_code, ..Response::default() };
        }
        let mut seen = BTreeSet::new();
        for topic in &mut request.topics {
            topic.partitions.retain(|p| seen.insert((topic.topic.as_str(), p.partition)));
        }
        let known = self
            .node
            .look_up(
                &self.caller,
                Operation::Read,
                seen.into_iter().collect(),
                Deadline::after_ms(0),
            )
            .await;

        let count = |number: i32| usize::try_from(number).unwrap_or(0);
        let (mut wants, mut misses) = (Vec::new(), Vec::new());
        for topic in &request.topics {
            for asked in &topic.partitions {
                let want = known.target(&topic.topic, asked.partition).map(|target| Want {
                    target,
                    // A negative offset is beyond any end.
                    offset: Offset(asked.fetch_offset.cast_unsigned().min(1 << 63)),
                    max_bytes: count(asked.partition_max_bytes),
                });
                misses.push(want.map(|want| wants.push(want)).err());
            }
        }
        let may_wait = request.min_bytes > 0 && !wants.is_empty() && wants.len() == misses.len();
        let max_wait = Duration::from_millis(count(request.max_wait_ms) as u64).min(MAX_WAIT);
        let limits = Limits {
            min_bytes: count(request.min_bytes),
            max_bytes: count(request.max_bytes).min(MAX_RESPONSE_BYTES),
            max_wait: if may_wait { max_wait } else { Duration::ZERO },
            view: if request.isolation_level == READ_COMMITTED {
                View::Stable
            } else {
                View::Whole
            },
        };
        let mut fetched = self.node.fetch(&self.caller, fetcher, wants, limits).await.into_iter();
        let mut outcomes =
            misses.into_iter().map_while(|miss| miss.map(Err).or_else(|| fetched.next()));

        let mut responses = Vec::with_capacity(request.topics.len());
        for topic in request.topics {
            let partitions = topic.partitions.iter().zip(&mut outcomes).map(|(asked, outcome)| {
                let mut response = match outcome {
                    Ok(fetched) => self.served(fetched),
                    Err(refusal) => refused(Failure::of_partition(refusal).code),
                };
                response.partition_index = asked.partition;
                response.aborted_transactions = (limits.view == View::Stable)
                    .then(|| response.aborted_transactions.take().unwrap_or_default());
                response
            });
            let (partitions, topic_id) = (partitions.collect(), topic.topic_id);
            responses.push(TopicResponse { topic: topic.topic, topic_id, partitions });
        }
        Response { responses, ..Response::default() }
    }

    /// A frozen partition's end is -1, which is Kafka's "unknown". With nothing to serve, the
    /// client is sent to look for a leader, unless there is nowhere else for it to go.
    fn served(&self, fetched: Fetched) -> PartitionResponse {
        let Fetched { batches, start, end, stable, aborted } = fetched;
        if end.is_none() && batches.is_empty() && !self.options.is_single_address {
            return refused(ErrorCode::NOT_LEADER_OR_FOLLOWER);
        }
        // Their order matters to KafkaJS, which takes up at most one for each record.
        let aborted = aborted.iter().map(|it| AbortedTransaction {
            producer_id: it.producer,
            first_offset: it.first.cast_signed(),
        });
        let last_stable_offset = end.map_or(-1, |_| stable.0.cast_signed());
        let end = end.map_or(-1, |end| end.0.cast_signed());
        PartitionResponse {
            high_watermark: end,
            last_stable_offset,
            aborted_transactions: Some(aborted.collect()),
            log_start_offset: start.0.cast_signed(),
            records: Some(join(&batches)),
            ..PartitionResponse::default()
        }
    }
}

pub(super) fn refused(error_code: ErrorCode) -> PartitionResponse {
    let records = Some(Bytes::new());
    PartitionResponse { error_code, high_watermark: -1, records, ..PartitionResponse::default() }
}

fn join(batches: &[Batch]) -> Bytes {
    match batches {
        [only] => only.bytes().clone(),
        _ => batches.iter().map(|batch| &batch.bytes()[..]).collect::<Vec<_>>().concat().into(),
    }
}
