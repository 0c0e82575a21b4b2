//! One life of a transactional producer: from its InitProducerId to its first doubt.
//!
//! Invariant: it behaves as Kafka's clients must. It retries with the same sequence, and under
//! the first protocol, whose epoch outlasts a transaction, it begins none after a request that
//! may still be on its way.

use std::collections::{BTreeMap, BTreeSet};

use asof_kafka::{
    ErrorCode, Request, add_offsets_to_txn, add_partitions_to_txn, end_txn, init_producer_id,
    produce, txn_offset_commit,
};
use asof_proto::batch::{Compression, Stamp, next_sequence};
use rand::RngExt;

use super::{Call, GROUP, Reply, TOPIC, Txn, WAIT_MS};
use crate::{
    history::Step,
    payload,
    workloads::{Miss, Site},
};

const ATTEMPTS: u32 = 6;
const BACKOFF_MS: u64 = 15;

/// After one of these, the request is not sent again, and this attempt had no effect.
const FINAL: [ErrorCode; 6] = [
    ErrorCode::PRODUCER_FENCED,
    ErrorCode::INVALID_PRODUCER_EPOCH,
    ErrorCode::INVALID_PRODUCER_ID_MAPPING,
    ErrorCode::INVALID_TXN_STATE,
    ErrorCode::TRANSACTION_ABORTABLE,
    ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
];

pub struct Producer {
    pub site: Site,
    name: String,
    /// KIP-890: each transaction has an epoch of its own, and adds its partitions by writing.
    pub is_v2: bool,
    id: i64,
    epoch: i16,
    node: u32,
    sequences: BTreeMap<u32, i32>,
    /// The partitions of the open transaction.
    added: BTreeSet<u32>,
    /// Some request may yet take effect.
    has_doubts: bool,
    /// The transaction before this one, and the request that ended it.
    ended: Option<(Txn, end_txn::Request)>,
}

/// The step that records a request that did not succeed.
type Failed = Step;

impl Producer {
    pub async fn init(mut site: Site, name: String, timeout_ms: u32) -> Option<Self> {
        let (is_v2, node) = (site.dice.random_ratio(2, 3), site.any_node());
        let (sequences, added, has_doubts, ended) = Default::default();
        let mut producer = Self {
            site,
            name,
            is_v2,
            id: -1,
            epoch: -1,
            node,
            sequences,
            added,
            has_doubts,
            ended,
        };
        let request = init_producer_id::Request {
            transactional_id: Some(producer.name.clone()),
            transaction_timeout_ms: timeout_ms.cast_signed(),
            ..Default::default()
        };
        let pending = producer.site.invoke(Call::Init(producer.name.clone()));
        let given = producer.ask(4, request, |it| it.error_code).await;
        let given = pending.record(given, |it| Reply::Producer(it.producer_id, it.producer_epoch));
        (producer.id, producer.epoch) = given.ok().map(|it| (it.producer_id, it.producer_epoch))?;
        // A late InitProducerId can only fence this producer.
        producer.has_doubts = false;
        Some(producer)
    }

    pub fn may_go_on(&self) -> bool {
        self.is_v2 || !self.has_doubts
    }

    /// Sends a new batch, and gives its offset.
    pub async fn send(&mut self, txn: Txn, partition: u32) -> Option<u64> {
        if !self.is_v2 && self.added.insert(partition) {
            let partitions = vec![partition.cast_signed()];
            let request = add_partitions_to_txn::Request {
                transactional_id: self.name.clone(),
                producer_id: self.id,
                producer_epoch: self.epoch,
                topics: vec![add_partitions_to_txn::Topic { name: TOPIC.into(), partitions }],
            };
            let code = |it: &add_partitions_to_txn::Response| {
                only(it.results.iter().flat_map(|it| &it.results).map(|it| it.partition_error_code))
            };
            self.ask(3, request, code).await.ok()?;
        }
        self.produce(txn, partition, (self.id, self.epoch)).await
    }

    /// Aborts, and then delivers a batch that the transaction had sent long before.
    pub async fn abort_and_straggle(mut self, txn: Txn, partition: u32) {
        let (before, sequences) = ((self.id, self.epoch), self.sequences.clone());
        if self.end(txn, false).await {
            self.sequences = sequences;
            self.site.rest(1).await;
            self.produce(txn, partition, before).await;
        }
    }

    async fn produce(&mut self, txn: Txn, partition: u32, (id, epoch): (i64, i16)) -> Option<u64> {
        let count = self.site.dice.random_range(1..=2);
        let values: Vec<_> = (0..count).map(|_| self.site.value()).collect();
        let sequence = self.sequences.entry(partition).or_default();
        let stamp = Stamp { id, epoch, sequence: *sequence };
        *sequence = next_sequence(*sequence, count);
        let batch = payload::batch(&values, Compression::None, stamp).ok()?.in_transaction();
        let records = Some(batch.into_bytes());
        let partition_data = vec![produce::Partition { index: partition.cast_signed(), records }];
        let request = produce::Request {
            transactional_id: Some(self.name.clone()),
            acks: -1,
            timeout_ms: WAIT_MS.cast_signed(),
            topic_data: vec![produce::Topic { name: TOPIC.into(), partition_data }],
        };
        fn parts(it: &produce::Response) -> impl Iterator<Item = &produce::PartitionResponse> {
            it.responses.iter().flat_map(|topic| &topic.partition_responses)
        }
        let pending = self.site.invoke(Call::Send(txn, partition, values));
        let version = if self.is_v2 { 12 } else { 9 };
        let sent = self.ask(version, request, |it| only(parts(it).map(|it| it.error_code))).await;
        let offset = sent.map(|it| parts(&it).map(|it| it.base_offset.cast_unsigned()).sum());
        pending.record(offset, |&offset| Reply::Sent(offset)).ok()
    }

    /// Has the transaction commit the group's offset `until`, with its own name as the metadata.
    pub async fn consume(&mut self, txn: Txn, partition: u32, from: u64, until: u64) -> Option<()> {
        if !self.is_v2 {
            let request = add_offsets_to_txn::Request {
                transactional_id: self.name.clone(),
                producer_id: self.id,
                producer_epoch: self.epoch,
                group_id: GROUP.into(),
            };
            self.ask(3, request, |it| it.error_code).await.ok()?;
        }
        let partitions = vec![txn_offset_commit::Partition {
            partition_index: partition.cast_signed(),
            committed_offset: until.cast_signed(),
            committed_metadata: Some(txn.0.to_string()),
            ..Default::default()
        }];
        let request = txn_offset_commit::Request {
            transactional_id: self.name.clone(),
            group_id: GROUP.into(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            topics: vec![txn_offset_commit::Topic { name: TOPIC.into(), partitions }],
            ..Default::default()
        };
        let code = |it: &txn_offset_commit::Response| {
            only(it.topics.iter().flat_map(|it| &it.partitions).map(|it| it.error_code))
        };
        let pending = self.site.invoke(Call::Consume(txn, partition, from, until));
        let taken = self.ask(if self.is_v2 { 5 } else { 3 }, request, code).await;
        pending.record(taken, |_| Reply::Done).ok().map(drop)
    }

    /// Says whether the transaction is known to have ended that way.
    pub async fn end(&mut self, txn: Txn, committed: bool) -> bool {
        let request = end_txn::Request {
            transactional_id: self.name.clone(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            committed,
        };
        let pending =
            self.site.invoke(if committed { Call::Commit(txn) } else { Call::Abort(txn) });
        let version = if self.is_v2 { 5 } else { 3 };
        let ended = self.ask(version, request.clone(), |it| it.error_code).await;
        let Ok(ended) = pending.record(ended, |_| Reply::Done) else { return false };
        self.added.clear();
        if self.is_v2 {
            (self.id, self.epoch) = (ended.producer_id, ended.producer_epoch);
            self.sequences.clear();
            self.ended = Some((txn, request));
        }
        true
    }

    /// Delivers a copy of the last transaction's EndTxn, or one to the other effect that its
    /// client had given up before. Only the second protocol promises to withstand that.
    pub async fn end_late(&mut self) {
        let Some((txn, request)) = self.ended.clone() else { return };
        let (committed, node) = (self.site.dice.random_bool(0.5), self.site.any_node());
        let pending = self.site.invoke(Call::LateEnd(txn, committed));
        let answer = self.site.kafka(node, WAIT_MS, 5, end_txn::Request { committed, ..request });
        pending.complete(match answer.await.map(|it| it.error_code) {
            Ok(ErrorCode::NONE) => Reply::Done.into(),
            Ok(code) => Step::fail(code),
            Err(miss) => miss.into(),
        });
    }

    /// Sends a request until it succeeds or is refused for good, on another node after each doubt.
    async fn ask<R: Request + Clone>(
        &mut self,
        version: i16,
        request: R,
        code: impl Fn(&R::Response) -> ErrorCode,
    ) -> Result<R::Response, Failed> {
        let (mut is_in_doubt, mut last) = (false, String::new());
        for attempt in 0..ATTEMPTS {
            self.site.sleep(BACKOFF_MS * u64::from(attempt * attempt)).await;
            let answer = self.site.kafka(self.node, WAIT_MS, version, request.clone()).await;
            match answer.map(|response| (code(&response), response)) {
                Ok((ErrorCode::NONE, response)) => return Ok(response),
                Ok((code, _)) if FINAL.contains(&code) => {
                    last = code.to_string();
                    break;
                }
                Ok((code @ ErrorCode::CONCURRENT_TRANSACTIONS, _)) => {
                    last = code.to_string();
                    continue;
                }
                Ok((code, _)) => (is_in_doubt, last) = (true, code.to_string()),
                Err(Miss::Unknown(why)) => (is_in_doubt, last) = (true, why),
                Err(miss) => last = miss.into(),
            }
            self.has_doubts |= is_in_doubt;
            self.node = self.site.any_node();
        }
        Err(if is_in_doubt { Step::info(last) } else { Step::fail(last) })
    }
}

/// The code of a response's one part.
fn only(mut codes: impl Iterator<Item = ErrorCode>) -> ErrorCode {
    codes.next().unwrap_or(ErrorCode::UNKNOWN_SERVER_ERROR)
}
