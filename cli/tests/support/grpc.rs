//! The generated gRPC stubs, as a program in any language would use them.
//!
//! Invariant: a call goes to one node, and no client library stands between a
//! test and what that node answered. Only "frozen" and "busy" are ever waited
//! out, since a node that is starved of processor time may rightly say either.

use std::sync::LazyLock;

use asof_proto::{
    limits::MAX_MESSAGE_BYTES,
    v1::{
        AppendRequest, OffsetsRequest, PartitionOffsets, ReadRequest, Reason, Record, Records,
        Refusal, StatusRequest, StatusResponse,
        admin_client::AdminClient,
        append_request::Payload,
        append_response::Outcome,
        log_client::LogClient,
        read_request::{From, Until},
    },
};
use bytes::Bytes;
use tokio::runtime::Runtime;
use tonic::{Status, transport::Channel};

use super::{PATIENCE, eventually};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Runs `future`, for at most [`PATIENCE`].
#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, future).await }).expect("no answer")
}

/// A request to append one plain record for each value.
pub fn append_request(topic: &str, partition: u32, values: &[impl AsRef<[u8]>]) -> AppendRequest {
    let values = values.iter().map(|value| Some(Bytes::copy_from_slice(value.as_ref())));
    let records = values.map(|value| Record { value, ..Record::default() }).collect();
    AppendRequest {
        topic: topic.into(),
        partition,
        payload: Some(Payload::Records(Records { records, producer: None })),
        timeout_ms: 30_000,
        ..AppendRequest::default()
    }
}

fn is_passing(refusal: &Refusal) -> bool {
    matches!(refusal.reason(), Reason::Frozen | Reason::Busy)
}

/// One connection to one node, made at its first use.
#[derive(Clone)]
pub struct Grpc {
    pub channel: Channel,
}

impl Grpc {
    pub fn new(address: &str) -> Self {
        let _runtime = RUNTIME.enter();
        Self { channel: Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy() }
    }

    pub fn log(&self) -> LogClient<Channel> {
        LogClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.channel.clone())
    }

    /// The cluster with all its partitions, as this node sees it.
    pub fn status(&self) -> Result<StatusResponse, Status> {
        Ok(block_on(self.admin().status(StatusRequest { all: true }))?.into_inner())
    }

    pub fn offsets(&self, topic: &str, partition: u32) -> Result<PartitionOffsets, Status> {
        let request =
            OffsetsRequest { topic: topic.into(), partitions: vec![partition], timeout_ms: 2_000 };
        Ok(block_on(self.log().offsets(request))?.into_inner().partitions.remove(0))
    }

    /// The first end that the node gives as exact.
    #[track_caller]
    pub fn end(&self, topic: &str, partition: u32) -> u64 {
        eventually("the partition is live", || {
            let offsets = self.offsets(topic, partition).unwrap();
            offsets.leader.map(|_| offsets.end).ok_or(offsets)
        })
    }

    /// Sends an append once. The node must answer.
    #[track_caller]
    pub fn append_once(&self, request: AppendRequest) -> Outcome {
        block_on(self.log().append(request)).unwrap().into_inner().outcome.unwrap()
    }

    /// The outcome of an append, once its partition is live.
    #[track_caller]
    pub fn append(&self, request: AppendRequest) -> Outcome {
        eventually("the partition is live", || match self.append_once(request.clone()) {
            Outcome::Refused(refusal) if is_passing(&refusal) => Err(refusal),
            outcome => Ok(outcome),
        })
    }

    /// Appends a batch, which must commit, and returns its first offset.
    #[track_caller]
    pub fn commit(&self, topic: &str, partition: u32, values: &[impl AsRef<[u8]>]) -> u64 {
        match self.append(append_request(topic, partition, values)) {
            Outcome::Committed(committed) => committed.offset,
            other => panic!("{topic}/{partition}: {other:?}"),
        }
    }

    /// Like [`read_once`](Self::read_once), but waits until the read can start.
    #[track_caller]
    pub fn read(&self, request: ReadRequest) -> (Vec<Record>, Result<(), Status>) {
        eventually("the partition is live", || {
            let (records, outcome) = self.read_once(request.clone());
            match outcome.as_ref().err().and_then(Refusal::from_status) {
                Some(refusal) if is_passing(&refusal) && records.is_empty() => Err(refusal),
                _ => Ok((records, outcome)),
            }
        })
    }

    /// The records that a bounded read gave, and how it ended.
    #[track_caller]
    pub fn read_once(&self, request: ReadRequest) -> (Vec<Record>, Result<(), Status>) {
        let mut records = Vec::new();
        let outcome = block_on(async {
            let mut stream = self.log().read(request).await?.into_inner();
            while let Some(response) = stream.message().await? {
                records.extend(response.records);
            }
            Ok(())
        });
        (records, outcome)
    }

    /// The values from offset 0 to `until`. Their offsets must count up from 0.
    #[track_caller]
    pub fn values(
        &self,
        topic: &str,
        partition: u32,
        until: Until,
    ) -> (Vec<String>, Result<(), Status>) {
        let (records, outcome) = self.read(ReadRequest {
            topic: topic.into(),
            partition,
            from: Some(From::FromOffset(0)),
            until: Some(until),
            timeout_ms: 30_000,
            ..ReadRequest::default()
        });
        let values = records.into_iter().zip(0..).map(|(record, offset)| {
            assert_eq!(record.offset, offset);
            String::from_utf8(record.value.unwrap().into()).unwrap()
        });
        (values.collect(), outcome)
    }

    /// A partition's values up to its exact end. The read must succeed.
    #[track_caller]
    pub fn history(&self, topic: &str, partition: u32) -> Vec<String> {
        let (values, outcome) = self.values(topic, partition, Until::UntilEnd(true));
        outcome.unwrap();
        values
    }
}
