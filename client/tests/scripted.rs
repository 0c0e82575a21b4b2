//! The client against scripted nodes, for the faults that real ones do not show on demand.

use std::{ops::Range, sync::Arc, time::Duration};

use asof_client::{Client, Error, NodeId, Offset, Reader, Reason, Stop};
use asof_proto::{
    batch::{BatchBuilder, Compression, Record},
    v1::{
        self,
        log_server::{Log, LogServer},
        read_request::{From, Until},
    },
};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tonic::{
    Request, Response, Status, Streaming,
    codegen::BoxStream,
    transport::{Server, server::TcpIncoming},
};

const END: u64 = 9;
const TOPIC_ID: u64 = 21;
const PATIENT: Duration = Duration::from_secs(60);

/// What a node does once it has served the log up to its `good_until`.
#[derive(Clone, Copy, Debug)]
enum Fault {
    Breaks,
    FallsSilent,
    Freezes,
    Lags,
    FlipsABit,
    Skips,
    Refuses(v1::Reason),
}

/// Holds offsets `0..END`, in batches of three.
#[derive(Clone)]
struct Node {
    good_until: u64,
    fault: Fault,
    /// Takes only reads that began elsewhere.
    is_standby: bool,
    /// Each partition's end, and its leader if it has one.
    partitions: Vec<(u64, Option<u32>)>,
    reads: Arc<Mutex<Vec<v1::ReadRequest>>>,
}

fn node(good_until: u64, fault: Fault) -> Node {
    Node { good_until, fault, is_standby: false, partitions: Vec::new(), reads: Arc::default() }
}

fn batch(offsets: Range<u64>) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    for offset in offsets.clone() {
        builder.push(&Record { value: Some(offset.to_string().into()), ..Record::default() });
    }
    let mut bytes = Vec::new();
    let batch = builder.finish(Compression::None, None).unwrap();
    batch.write_stamped(&mut bytes, Offset(offsets.start), 0);
    bytes
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Log for Node {
    type AppendStreamStream = BoxStream<v1::AppendResponse>;
    type ReadStream = BoxStream<v1::ReadResponse>;

    async fn read(&self, request: Request<v1::ReadRequest>) -> Answer<Self::ReadStream> {
        let request = request.into_inner();
        if self.is_standby && request.from.is_none() {
            return Err(v1::Refusal::new(v1::Reason::Busy, "standing by").into());
        }
        let from = if let Some(From::FromOffset(offset)) = request.from { offset } else { 0 };
        let until = request.until.map(|_| END);
        self.reads.lock().push(request);
        let empty = move |frozen| v1::ReadResponse {
            next_offset: from,
            as_of: END,
            topic_id: TOPIC_ID,
            until,
            frozen,
            ..Default::default()
        };
        let with = move |bytes: Vec<u8>| {
            Ok(v1::ReadResponse { batches: vec![bytes.into()], ..empty(false) })
        };
        // A status that follows at once can overtake the responses before it.
        let later = |item| {
            stream::once(async {
                tokio::time::sleep(Duration::from_millis(20)).await;
                item
            })
        };
        let next = self.good_until.max(from);
        let good = (from..next).step_by(3).map(move |base| with(batch(base..base + 3)));
        let fault = match self.fault {
            Fault::Breaks => later(Err(Status::unavailable("reset"))).boxed(),
            Fault::FallsSilent => stream::pending().boxed(),
            Fault::Freezes => later(Ok(empty(true))).chain(stream::pending()).boxed(),
            Fault::Lags => stream::repeat(Ok(empty(false))).flat_map(later).boxed(),
            Fault::FlipsABit => {
                let mut bytes = batch(next..next + 3);
                *bytes.iter_mut().nth_back(1).unwrap() ^= 1;
                later(with(bytes)).boxed()
            }
            Fault::Skips => later(with(batch(next + 1..next + 3))).boxed(),
            Fault::Refuses(reason) => later(Err(v1::Refusal::new(reason, "no").into())).boxed(),
        };
        let responses = stream::iter([Ok(empty(false))]).chain(stream::iter(good)).chain(fault);
        Ok(Response::new(responses.boxed()))
    }

    async fn offsets(&self, _: Request<v1::OffsetsRequest>) -> Answer<v1::OffsetsResponse> {
        let partitions = (0..).zip(&self.partitions).map(|(partition, &(end, leader))| {
            v1::PartitionOffsets { partition, start: 0, end, leader, ..<_>::default() }
        });
        Ok(Response::new(v1::OffsetsResponse { partitions: partitions.collect() }))
    }

    async fn claim(&self, _: Request<v1::ClaimRequest>) -> Answer<v1::ClaimResponse> {
        Err(Status::unimplemented("not in the script"))
    }

    async fn release(&self, _: Request<v1::ReleaseRequest>) -> Answer<v1::ClaimResponse> {
        Err(Status::unimplemented("not in the script"))
    }

    async fn append(&self, _: Request<v1::AppendRequest>) -> Answer<v1::AppendResponse> {
        Err(Status::unimplemented("not in the script"))
    }

    async fn append_stream(
        &self,
        _: Request<Streaming<v1::AppendRequest>>,
    ) -> Answer<Self::AppendStreamStream> {
        Err(Status::unimplemented("not in the script"))
    }

    async fn settle(&self, _: Request<v1::SettleRequest>) -> Answer<v1::SettleResponse> {
        Err(Status::unimplemented("not in the script"))
    }
}

async fn client(nodes: &[Node], timeout: Duration) -> Client {
    let mut servers = Vec::new();
    for node in nodes {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        servers.push(listener.local_addr().unwrap().to_string());
        let server = Server::builder().add_service(LogServer::new(node.clone()));
        tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    }
    Client::builder(servers).only_listed_servers(true).timeout(timeout).build().unwrap()
}

/// How many records came, each of which must be the next one, and the error that followed them.
async fn drain(mut reader: Reader) -> (u64, Option<Error>) {
    let mut count = 0;
    while let Some(record) = reader.next().await {
        match record {
            Ok(record) => {
                assert_eq!(
                    (record.offset.0, record.value),
                    (count, Some(count.to_string().into()))
                );
            }
            Err(error) => {
                assert!(reader.next().await.is_none());
                return (count, Some(error));
            }
        }
        count += 1;
    }
    (count, None)
}

async fn read_to_end(nodes: &[Node], timeout: Duration) -> (u64, Option<Error>) {
    drain(client(nodes, timeout).await.reader("t", 0).until(Stop::End).open().await.unwrap()).await
}

#[tokio::test]
async fn a_read_carries_on_from_the_next_node_whatever_ails_the_first() {
    use Fault::*;
    let [damaged, busy] = [v1::Reason::Damaged, v1::Reason::Busy].map(Refuses);
    for fault in [Breaks, FallsSilent, Freezes, Lags, FlipsABit, Skips, damaged, busy] {
        let nodes = [node(3, fault), Node { is_standby: true, ..node(END, Breaks) }];
        assert_eq!(read_to_end(&nodes, PATIENT).await, (END, None), "{fault:?}");
        let resumed = nodes[1].reads.lock().pop().unwrap();
        assert_eq!(
            (resumed.from, resumed.until, resumed.topic_id),
            (Some(From::FromOffset(3)), Some(Until::UntilOffset(END)), TOPIC_ID)
        );
    }
}

#[tokio::test]
async fn damage_on_every_node_is_an_error_even_for_a_follower() {
    let nodes = [node(3, Fault::FlipsABit), node(6, Fault::Refuses(v1::Reason::Damaged))];
    let reader = client(&nodes, PATIENT).await.reader("t", 0).open().await.unwrap();
    let (count, error) = drain(reader).await;
    assert_eq!((count, error.unwrap().reason()), (6, Some(Reason::Damaged)));
}

#[tokio::test]
async fn a_reader_never_jumps_over_a_lost_range() {
    let nodes = [
        node(3, Fault::Refuses(v1::Reason::OutOfRange)),
        node(3, Fault::Refuses(v1::Reason::OutOfRange)),
    ];
    let (count, error) = read_to_end(&nodes, PATIENT).await;
    assert_eq!((count, error.unwrap().reason()), (3, Some(Reason::OutOfRange)));
}

#[tokio::test]
async fn a_bounded_read_gives_up_on_a_freeze() {
    let nodes = [node(3, Fault::Freezes), node(6, Fault::Freezes)];
    let (count, error) = read_to_end(&nodes, Duration::from_secs(2)).await;
    assert_eq!((count, error.unwrap().reason()), (6, Some(Reason::Frozen)));
}

#[tokio::test]
async fn offsets_take_a_live_answer_from_any_node_or_else_the_furthest_known_end() {
    let nodes = [[(4, Some(1)), (2, None), (7, None)], [(3, None), (5, Some(2)), (6, None)]]
        .map(|partitions| Node { partitions: partitions.into(), ..node(0, Fault::Breaks) });
    let offsets = client(&nodes, PATIENT).await.offsets("t").await.unwrap();
    let found: Vec<_> = offsets.iter().map(|offsets| (offsets.end.0, offsets.leader)).collect();
    assert_eq!(found, [(4, Some(NodeId(1))), (5, Some(NodeId(2))), (7, None)]);
}
