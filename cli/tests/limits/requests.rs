//! The sizes of requests, at each door.

use std::io::{self, Read};

use asof_proto::v1::AppendResponse;
use futures_util::stream;
use prost::Message;
use tonic::{Request, Status, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use crate::{
    case::{Answer, Case, case},
    node::{CAP_BYTES, Node, appended, call, failed, text},
    support::block_on,
};

/// Kafka's ApiVersions and DescribeGroups at version 0, up to their bodies.
pub const API_VERSIONS: [u8; 10] = [0, 18, 0, 0, 0, 0, 0, 1, 0xff, 0xff];
const DESCRIBE_GROUPS: [u8; 10] = [0, 15, 0, 0, 0, 0, 0, 1, 0xff, 0xff];

/// An `AppendRequest` whose records are still encoded, or with only padding, any request.
#[derive(Clone, PartialEq, Message)]
struct Raw {
    #[prost(string, tag = "1")]
    topic: String,
    #[prost(bytes = "vec", tag = "3")]
    records: Vec<u8>,
    #[prost(bytes = "vec", tag = "1000")]
    padding: Vec<u8>,
}

fn of_size(bytes: usize) -> Raw {
    let padding = vec![0; bytes - 2 - prost::length_delimiter_len(bytes)];
    let raw = Raw { padding, ..Raw::default() };
    assert_eq!(raw.encoded_len(), bytes);
    raw
}

async fn ready(channel: Channel) -> Result<Grpc<Channel>, Status> {
    let mut grpc = Grpc::new(channel);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    Ok(grpc)
}

fn send<T: Message + Default + 'static>(
    node: &Node,
    method: &str,
    request: Request<Raw>,
) -> Result<T, String> {
    let (channel, path) = (node.channel(), format!("/{method}").parse().unwrap());
    call(async { ready(channel).await?.unary(request, path, ProstCodec::<Raw, T>::new()).await })
}

pub fn padded(node: &Node, method: &str, bytes: usize) -> Answer {
    send(node, method, Request::new(of_size(bytes)))
}

/// A stream that ends early must say why.
fn streamed(node: &Node, bytes: usize) -> Answer {
    let (channel, path) = (node.channel(), "/asof.v1.Log/AppendStream".parse().unwrap());
    let request = Request::new(stream::iter([of_size(bytes)]));
    let answer: Result<Option<()>, Status> = block_on(async {
        let mut grpc = ready(channel).await?;
        let responses = grpc.streaming(request, path, ProstCodec::<Raw, ()>::new()).await?;
        responses.into_inner().message().await
    });
    answer.map(|response| response.expect("the stream just ended")).map_err(failed)
}

fn large_request(node: &Node, bytes: usize) -> Answer {
    let is_too_large = |answer: &Answer| answer.as_ref().is_err_and(|it| it.contains(TOO_LARGE));
    let answer = streamed(node, bytes);
    for method in ["asof.v1.Decisions/Decide", "asof.v1.Restore/Fill"] {
        assert_eq!(is_too_large(&padded(node, method, bytes)), is_too_large(&answer), "{method}");
    }
    answer
}

fn empty_records(node: &Node, count: usize) -> Answer {
    let raw = Raw { topic: "t".into(), records: [0x0a, 0].repeat(count), ..Raw::default() };
    appended(send::<AppendResponse>(node, "asof.v1.Log/Append", Request::new(raw))?.outcome)
}

fn metadata(node: &Node, bytes: usize) -> Answer {
    let mut request = Request::new(Raw::default());
    request.metadata_mut().insert("padding", text(bytes).parse().unwrap());
    send(node, "asof.v1.Admin/ListTopics", request)
}

fn empty_names(node: &Node, count: usize) -> Answer {
    let head = [&DESCRIBE_GROUPS[..], &(count as u32).to_be_bytes()].concat();
    node.frame(&mut node.kafka(), &head, 2 * count)
}

const GET: &str = "GET /subjects HTTP/1.1\r\nconnection: close\r\n";

fn long_head(node: &Node, bytes: usize) -> Answer {
    let padding = io::repeat(b'x').take((bytes - GET.len() - 7) as u64);
    node.http(GET.as_bytes().chain(&b"a: "[..]).chain(padding).chain(&b"\r\n\r\n"[..]))
}

fn long_body(node: &Node, bytes: usize) -> Answer {
    let head = format!("{GET}content-type: application/json\r\ncontent-length: {bytes}\r\n\r\n");
    node.http(head.as_bytes().chain(io::repeat(b' ').take(bytes as u64)))
}

const TOO_LARGE: &str = "message length too large";

pub fn cases() -> Vec<Case> {
    let limit_is = "the limit is: {} bytes";
    vec![
        case("A gRPC request to `Log`, `Decisions` or `Restore`", limit_is, large_request),
        case("A gRPC request to `Groups`", limit_is, |node, n| {
            padded(node, "asof.v1.Groups/Heartbeat", n)
        }),
        case("A gRPC health check", limit_is, |node, n| {
            padded(node, "grpc.health.v1.Health/Check", n)
        }),
        case("Any other gRPC request", limit_is, |node, n| {
            padded(node, "asof.v1.Admin/ListTopics", n)
        })
        .and(CAP_BYTES),
        case(
            "List elements in a gRPC request, such as records and their headers",
            "at most {} list elements",
            empty_records,
        )
        .and(10_000_000),
        case("A gRPC request's metadata", "", metadata).give_or_take(1024),
        case("A Kafka request", "outside the limits", |node, n| {
            node.frame(&mut node.kafka(), &API_VERSIONS, n - API_VERSIONS.len())
        })
        .and(1 << 30),
        case("List elements in a Kafka request", "too many elements", empty_names).and(30_000_000),
        case("An HTTP request's line and headers", "", long_head).and(1 << 30),
        case("Headers in an HTTP request", "", |node, n| {
            node.http(format!("{GET}{}\r\n", "a: b\r\n".repeat(n - 1)).as_bytes())
        }),
        case("An HTTP request's body", "at most {} bytes", long_body).and(1 << 30),
    ]
}
