//! A client that talks to one node only, straight over gRPC.
//!
//! Invariant: each operation is one request, never retried and never sent
//! elsewhere, so the history says exactly which node was asked and for how long.

use std::{error::Error, io, iter, time::Duration};

use anyhow::{Context, Result, anyhow};
use asof_proto::{
    limits::MAX_MESSAGE_BYTES,
    v1::{
        self, Reason, Refusal, admin_client::AdminClient, append_request::Payload,
        append_response::Outcome, groups_client::GroupsClient, log_client::LogClient, read_request,
    },
};
use tokio::time::timeout;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use super::{GROUP, TOPIC, TRIMMED_TOPIC, recorder::Recorder, workload::Load};
use crate::{
    history::{Call, Mirrored, Reply, Step},
    payload, trail,
};

/// How much longer than it told the node a client waits for the node's refusal.
pub const SLACK: Duration = Duration::from_millis(100);

/// How long a writer waits.
#[derive(Clone, Copy)]
pub enum Patience {
    /// It tells the node, which should refuse in time.
    Stated(Duration),
    /// It tells the node that it will wait much longer, and leaves.
    Unstated(Duration),
}

#[derive(Clone)]
pub struct Pinned {
    pub node: u32,
    channel: Channel,
    recorder: Recorder,
    /// The trimmed partition's number in the history.
    trimmed: u32,
}

impl Pinned {
    /// Connects when first used, and again whenever the connection is lost.
    pub fn new(node: u32, load: &Load) -> Result<Self> {
        let address = &load.addresses[node as usize - 1];
        let channel = Endpoint::from_shared(format!("http://{address}"))?.connect_lazy();
        Ok(Self { node, channel, recorder: load.recorder.clone(), trimmed: load.trimmed() })
    }

    /// Appends a new batch.
    pub async fn append(
        &self,
        partition: u32,
        count: usize,
        large: bool,
        patience: Patience,
    ) -> Step {
        let values = self.recorder.values(count, large);
        let records = values.iter().copied().map(payload::record).collect();
        let (told, wait) = match patience {
            Patience::Stated(wait) => (wait, wait + SLACK),
            Patience::Unstated(wait) => (Duration::from_secs(30), wait),
        };
        let (topic, index) = self.place(partition);
        let request = v1::AppendRequest {
            topic,
            partition: index,
            payload: Some(Payload::Records(v1::Records { records, producer: None })),
            timeout_ms: told.as_millis() as u32,
            ..Default::default()
        };
        self.operation(partition, Call::Append { values }, wait, async {
            Ok(match self.log().append(request).await?.into_inner().outcome {
                Some(Outcome::Committed(at)) => {
                    Step::Ok(Reply::Appended { offset: at.offset, count: at.count.into() })
                }
                Some(Outcome::Refused(refusal)) => refused(refusal),
                Some(Outcome::Unknown(unknown)) => Step::info(unknown.message),
                None => Step::info("an answer without an outcome"),
            })
        })
        .await
    }

    pub async fn end(&self, partition: u32, wait: Duration) -> Step {
        self.bound(partition, Call::End, wait, |at| Reply::End { end: at.end }).await
    }

    pub async fn start(&self, partition: u32, wait: Duration) -> Step {
        self.bound(partition, Call::Start, wait, |at| Reply::Start { start: at.start }).await
    }

    pub async fn trim(&self, partition: u32, before: u64, wait: Duration) -> Step {
        let ((topic, index), timeout_ms) = (self.place(partition), wait.as_millis() as u32);
        let request = v1::TrimRequest {
            topic,
            partition: index,
            before: Some(before),
            timeout_ms,
            topic_id: 0,
        };
        self.operation(partition, Call::Trim { before }, wait + SLACK, async {
            Ok(Step::Ok(Reply::Start {
                start: self.admin().trim(request).await?.into_inner().start,
            }))
        })
        .await
    }

    pub async fn pointer(&self, partition: u32, wait: Duration) -> Step {
        let request = v1::FetchPointersRequest {
            group: GROUP.into(),
            partitions: vec![v1::TopicPartition { topic: TOPIC.into(), partition }],
            all: false,
            timeout_ms: wait.as_millis() as u32,
        };
        self.operation(partition, Call::Pointer, wait + SLACK, async {
            let found =
                GroupsClient::new(self.channel.clone()).fetch_pointers(request).await?.into_inner();
            Ok(match (found.objection, found.pointers.into_iter().next()) {
                (Some(objection), _)
                | (_, Some(v1::Pointer { objection: Some(objection), .. })) => {
                    Step::fail(objection.message)
                }
                (None, pointer) => Step::Ok(Reply::Pointer {
                    offset: pointer.and_then(|it| it.offset).unwrap_or(0),
                }),
            })
        })
        .await
    }

    /// Reads a range, or to the end if `until` is absent.
    pub async fn read(
        &self,
        partition: u32,
        from: u64,
        until: Option<u64>,
        wait: Duration,
    ) -> Step {
        let reading = self.records(partition, Some(from), until, wait);
        self.operation(partition, Call::Read { from, until }, wait + SLACK, reading).await
    }

    pub async fn final_read(&self, partition: u32, wait: Duration) -> Step {
        self.operation(
            partition,
            Call::FinalRead,
            wait + SLACK,
            self.records(partition, None, None, wait),
        )
        .await
    }

    pub async fn create_topic(&self, request: v1::CreateTopicRequest) -> Result<()> {
        let wait = Duration::from_millis(request.timeout_ms.into()) + SLACK;
        within(wait, self.admin().create_topic(request)).await.map(drop)
    }

    pub async fn alter_topic(&self, request: v1::AlterTopicRequest) -> Result<()> {
        let wait = Duration::from_millis(request.timeout_ms.into()) + SLACK;
        within(wait, self.admin().alter_topic(request)).await.map(drop)
    }

    /// Reads one partition of an audit trail.
    pub async fn trail(&self, request: v1::ReadRequest, wait: Duration) -> Result<Vec<Mirrored>> {
        let place = |topic: &str, partition| match topic {
            TOPIC => partition,
            TRIMMED_TOPIC => self.trimmed + partition,
            _ => u32::MAX,
        };
        within(wait, async {
            let (mut responses, mut entries) =
                (self.log().read(request).await?.into_inner(), vec![]);
            while let Some(response) = responses.message().await? {
                entries.extend(response.records.iter().map(|it| trail::identify(it, place)));
            }
            Ok(entries)
        })
        .await
    }

    pub async fn describe(&self, topic: &str, wait: Duration) -> Result<v1::DescribeTopicResponse> {
        let request = v1::DescribeTopicRequest { name: topic.into(), timeout_ms: 50 };
        Ok(within(wait, self.admin().describe_topic(request)).await?.into_inner())
    }

    pub async fn status(&self, all: bool, wait: Duration) -> Result<v1::StatusResponse> {
        Ok(within(wait, self.admin().status(v1::StatusRequest { all })).await?.into_inner())
    }

    pub async fn order(&self, request: crate::schedule::Request, wait: Duration) -> Result<()> {
        use crate::schedule::Request;
        let mut nodes = v1::nodes_client::NodesClient::new(self.channel.clone());
        match request {
            Request::Move(it) => within(wait, nodes.move_partition(it)).await.map(drop),
            Request::Drain(it) => within(wait, nodes.drain_nodes(it)).await.map(drop),
            Request::Remove(it) => within(wait, nodes.remove_nodes(it)).await.map(drop),
        }
    }

    /// As of a quorum check, without which the node might not know of the latest moves.
    pub async fn list_nodes(&self, wait: Duration) -> Result<v1::ListNodesResponse> {
        within(wait, self.admin().list_topics(v1::ListTopicsRequest::default())).await?;
        let mut nodes = v1::nodes_client::NodesClient::new(self.channel.clone());
        Ok(within(wait, nodes.list_nodes(v1::ListNodesRequest {})).await?.into_inner())
    }

    /// Has every node check its files, and returns the last word on each.
    pub async fn verify(&self, wait: Duration) -> Result<Vec<v1::NodeVerification>> {
        within(wait, async {
            let mut reports = self.admin().verify(v1::VerifyRequest {}).await?.into_inner();
            let mut last = Vec::new();
            while let Some(report) = reports.message().await? {
                last = report.nodes;
            }
            Ok(last)
        })
        .await
    }

    async fn bound(
        &self,
        partition: u32,
        call: Call,
        wait: Duration,
        reply: fn(&v1::PartitionOffsets) -> Reply,
    ) -> Step {
        let ((topic, index), timeout_ms) = (self.place(partition), wait.as_millis() as u32);
        let request = v1::OffsetsRequest { topic, partitions: vec![index], timeout_ms };
        self.operation(partition, call, wait + SLACK, async {
            Ok(match self.log().offsets(request).await?.into_inner().partitions.first() {
                Some(live) if live.leader.is_some() => Step::Ok(reply(live)),
                Some(frozen) => Step::Fail { error: "frozen".into(), known_end: Some(frozen.end) },
                None => Step::info("an answer without the partition"),
            })
        })
        .await
    }

    async fn records(
        &self,
        partition: u32,
        from: Option<u64>,
        until: Option<u64>,
        wait: Duration,
    ) -> Result<Step, Status> {
        let (topic, index) = self.place(partition);
        let request = v1::ReadRequest {
            topic,
            partition: index,
            from: from.map(read_request::From::FromOffset),
            until: Some(
                until.map_or(read_request::Until::UntilEnd(true), read_request::Until::UntilOffset),
            ),
            timeout_ms: wait.as_millis() as u32,
            ..Default::default()
        };
        let (mut records, mut as_of, mut start, mut end) = (Vec::new(), 0, None, None);
        let reading = async {
            let mut responses = self.log().read(request).await?.into_inner();
            while let Some(response) = responses.message().await? {
                records.extend(response.records.iter().map(payload::identify));
                start = start.or(Some(response.next_offset));
                (as_of, end) = (as_of.max(response.as_of), end.or(response.until));
            }
            Ok::<(), Status>(())
        };
        if let Err(status) = reading.await {
            let refusal =
                Refusal::from_status(&status).filter(|it| it.reason() == Reason::OutOfRange);
            return match refusal.map(|it| (it.start(), it.end())) {
                Some((start, _)) if start > from.unwrap_or(0) => {
                    Ok(Step::Ok(Reply::Gone { start }))
                }
                // "Beyond the end" states the end as exact, and is held to that.
                Some((_, end)) => Ok(Step::Ok(Reply::End { end })),
                None => Err(status),
            };
        }
        Ok(match (from, until, start, end) {
            (_, None, _, None) => Step::info("a read to the end that never named the end"),
            (None, _, Some(start @ 1..), Some(end)) => {
                Step::Ok(Reply::Retained { start, records, end })
            }
            // An abandoned write may commit during a final read, and no one is left to read it.
            (None, _, _, Some(as_of)) => Step::Ok(Reply::Records { records, as_of, end }),
            _ => Step::Ok(Reply::Records { records, as_of, end: end.filter(|_| until.is_none()) }),
        })
    }

    /// The topic and partition that a partition of the history stands for.
    fn place(&self, partition: u32) -> (String, u32) {
        if partition == self.trimmed {
            (TRIMMED_TOPIC.into(), 0)
        } else {
            (TOPIC.into(), partition)
        }
    }

    /// Records one request as a process of its own.
    async fn operation(
        &self,
        partition: u32,
        call: Call,
        wait: Duration,
        request: impl Future<Output = Result<Step, Status>>,
    ) -> Step {
        let pending = self.recorder.invoke(self.recorder.actor(Some(self.node), partition), call);
        let outcome = match timeout(wait, request).await {
            Ok(Ok(step)) => step,
            Ok(Err(status)) => match Refusal::from_status(&status) {
                Some(refusal) => refused(refusal),
                None if never_sent(&status) => Step::fail("connection refused"),
                None => Step::info(status.message()),
            },
            Err(_) => Step::info("timed out"),
        };
        pending.complete(outcome.clone());
        outcome
    }

    fn log(&self) -> LogClient<Channel> {
        LogClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone())
    }
}

fn refused(refusal: Refusal) -> Step {
    Step::Fail { error: format!("{:?}: {refusal}", refusal.reason()), known_end: refusal.end }
}

pub fn never_sent(status: &Status) -> bool {
    iter::successors(status.source(), |&error| error.source())
        .filter_map(|error| error.downcast_ref::<io::Error>())
        .any(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

async fn within<T>(wait: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T> {
    timeout(wait, call)
        .await
        .context("no answer")?
        .map_err(|status| anyhow!("{}", status.message()))
}
