//! One writer, which acts on what it last heard of the end and the claim.

use asof_kafka::{ErrorCode, produce};
use asof_proto::{
    batch::{self, BatchBuilder, Compression},
    v1::{self, Reason, append_request::Payload},
};
use rand::RngExt;

use super::{COMMITTED, Call, Reply, TOPIC, Terms, WAIT_MS};
use crate::{
    history::{Step, Value},
    workloads::{Miss, Site},
};

const ATTEMPTS: usize = 4;
/// What KafkaJS speaks, and so without the error's message.
const PRODUCE_VERSION: i16 = 7;

pub struct Writer {
    site: Site,
    producer: Option<v1::Producer>,
    end: u64,
    claim: Option<u64>,
}

/// No record that was sent has the value 0.
pub fn value_of(record: &v1::Record) -> Value {
    let text = record.value.as_deref().and_then(|bytes| str::from_utf8(bytes).ok());
    Value(text.and_then(|text| text.parse().ok()).unwrap_or(0))
}

/// A condition's refusal as an answer.
fn answered(miss: Miss) -> Result<Reply, Miss> {
    let Miss::Refused(refusal) = &miss else { return Err(miss) };
    match refusal.reason() {
        Reason::UnexpectedOffset => Ok(Reply::WrongEnd(Some(refusal.end()))),
        Reason::WriterFenced => Ok(Reply::Fenced(refusal.end(), refusal.claim)),
        _ => Err(miss),
    }
}

impl Writer {
    pub fn new(site: Site) -> Self {
        Self { site, producer: None, end: 0, claim: None }
    }

    pub async fn run(mut self) {
        loop {
            self.site.rest(2).await;
            let (call, node) = (self.choose(), self.site.any_node());
            let pending = self.site.invoke(call);
            let outcome = self.perform(node, call).await;
            if let Ok(reply) = &outcome {
                self.learn(call, reply);
            }
            pending.complete(outcome.map_or_else(Step::from, Step::from));
        }
    }

    fn choose(&mut self) -> Call {
        let fresh = self.site.value();
        let terms = Terms { expected: Some(self.end), claim: self.claim, takes: false };
        match (self.site.dice.random_range(0..20), self.claim) {
            (0, _) => Call::Claim(fresh.0),
            (1, _) => Call::Append(fresh, Terms { claim: Some(fresh.0), takes: true, ..terms }),
            (2, Some(claim)) => Call::Release(claim),
            (2..=4, _) => Call::Look,
            (5..=7, _) => Call::Append(fresh, Terms { expected: None, ..terms }),
            (8, _) => Call::Append(fresh, Terms { expected: Some(self.end + 1), ..terms }),
            _ => Call::Append(fresh, terms),
        }
    }

    fn learn(&mut self, call: Call, reply: &Reply) {
        match (call, reply) {
            (Call::Append(_, terms), &Reply::Done(offset)) => {
                (self.end, self.claim) = (offset + 1, terms.claim);
                self.site.achieve(COMMITTED);
            }
            (Call::Claim(number), &Reply::Done(end)) => {
                (self.end, self.claim) = (end, Some(number))
            }
            (_, &Reply::Done(end)) => (self.end, self.claim) = (end, None),
            (_, &Reply::WrongEnd(Some(end))) => self.end = end,
            // Writers share a claim, or only one at a time would reach the race for the end.
            (_, &Reply::Fenced(end, latest)) => {
                (self.end, self.claim) = (end, Some(latest).filter(|_| self.claim != Some(latest)));
            }
            (_, &Reply::Seen(end, claim)) => (self.end, self.claim) = (end, claim),
            _ => {}
        }
    }

    async fn perform(&mut self, node: u32, call: Call) -> Result<Reply, Miss> {
        let (topic, timeout_ms) = (TOPIC.to_owned(), WAIT_MS);
        let changed = match call {
            Call::Append(value, terms) if terms.takes || self.site.dice.random_ratio(1, 4) => {
                return self.produce(node, value, terms).await;
            }
            Call::Append(value, terms) => return self.append(value, terms).await,
            Call::Claim(number) => {
                let number = Some(number);
                let request = v1::ClaimRequest { topic, number, timeout_ms, ..<_>::default() };
                self.site.call(node, WAIT_MS, request).await
            }
            Call::Release(claim) => {
                let request = v1::ReleaseRequest { topic, claim, timeout_ms, ..<_>::default() };
                self.site.call(node, WAIT_MS, request).await
            }
            Call::Look | Call::Read => {
                let request = v1::OffsetsRequest { topic, partitions: vec![0], timeout_ms };
                let offsets = self.site.call(node, WAIT_MS, request).await?.partitions;
                let live = offsets.first().filter(|at| at.leader.is_some());
                let frozen = || Miss::Refused(v1::Refusal::new(Reason::Frozen, "no leader").into());
                return live.map(|at| Reply::Seen(at.end, at.claim)).ok_or_else(frozen);
            }
        };
        changed.map(|changed| Reply::Done(changed.end)).or_else(answered)
    }

    /// Sends a batch again while it is in doubt, and now and then although it is not.
    async fn append(&mut self, value: Value, terms: Terms) -> Result<Reply, Miss> {
        let id = self.site.dice.random_range(1 << 62..=i64::MAX);
        let producer = self.producer.take().unwrap_or(v1::Producer { id, epoch: 0, sequence: 0 });
        let record = v1::Record { value: Some(value.0.to_string().into()), ..<_>::default() };
        let records = v1::Records { records: vec![record], producer: Some(producer) };
        let request = v1::AppendRequest {
            topic: TOPIC.into(),
            payload: Some(Payload::Records(records)),
            timeout_ms: WAIT_MS,
            expected_offset: terms.expected,
            claim: terms.claim,
            // No attempt comes so late that its producer could have been forgotten.
            mark: u64::MAX - 1,
            ..<_>::default()
        };
        let mut doubt = None;
        for _ in 0..ATTEMPTS {
            let node = self.site.any_node();
            let outcome = self.site.call(node, WAIT_MS, request.clone()).await;
            match outcome.map(|at| Reply::Done(at.offset)).or_else(answered) {
                Ok(Reply::Done(_)) if self.site.dice.random_ratio(1, 5) => {
                    doubt = Some(Miss::Unknown("the answer was thrown away".into()));
                    self.site.rest(2).await;
                }
                Ok(done @ Reply::Done(_)) => {
                    self.producer =
                        Some(v1::Producer { sequence: producer.sequence + 1, ..producer });
                    return Ok(done);
                }
                Err(miss @ Miss::Unknown(_)) => doubt = Some(miss),
                // An end that has passed the expected one settles every attempt.
                Ok(Reply::WrongEnd(end)) if doubt.is_some() && end > terms.expected => {
                    return Ok(Reply::WrongEnd(end));
                }
                refused if doubt.is_none() => {
                    self.producer = Some(producer);
                    return refused;
                }
                _ => self.site.rest(1).await,
            }
        }
        Err(doubt.expect("only a batch in doubt is sent again"))
    }

    async fn produce(&self, node: u32, value: Value, terms: Terms) -> Result<Reply, Miss> {
        let claim_header = if terms.takes { "asof.claim.take" } else { "asof.claim" };
        let headers = [("asof.expect.offset", terms.expected), (claim_header, terms.claim)];
        let headers = headers.into_iter().filter_map(|(key, number)| {
            Some(batch::Header { key: key.into(), value: Some(number?.to_string().into()) })
        });
        let (mut builder, value) = (BatchBuilder::new(), Some(value.0.to_string().into()));
        builder.push(&batch::Record { value, headers: headers.collect(), ..<_>::default() });
        let batch = builder.finish(Compression::None, None).expect("it has one small record");
        let partition_data =
            vec![produce::Partition { index: 0, records: Some(batch.into_bytes()) }];
        let request = produce::Request {
            acks: -1,
            timeout_ms: WAIT_MS.cast_signed(),
            topic_data: vec![produce::Topic { name: TOPIC.into(), partition_data }],
            ..<_>::default()
        };
        let response = self.site.kafka(node, WAIT_MS, PRODUCE_VERSION, request).await?;
        let answer = response.responses.iter().flat_map(|it| &it.partition_responses).next();
        match answer.map(|it| (it.error_code, it.base_offset.cast_unsigned())) {
            Some((ErrorCode::NONE, offset)) => Ok(Reply::Done(offset)),
            Some((ErrorCode::OFFSET_OUT_OF_RANGE, _)) => Ok(Reply::WrongEnd(None)),
            None | Some((ErrorCode::REQUEST_TIMED_OUT, _)) => {
                Err(Miss::Unknown("timed out".into()))
            }
            Some((code, _)) => {
                Err(Miss::Refused(v1::Refusal::new(Reason::Unspecified, code.to_string()).into()))
            }
        }
    }
}
