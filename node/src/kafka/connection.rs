//! One client's connection.
//!
//! Invariant: replies leave in the order of their requests. Produce requests overlap, within
//! a window; any other request runs alone, as all do in Kafka. Once the client has left,
//! nothing more is done for it, except the writes that it never meant to wait for.

use std::{io, net::SocketAddr, time::Duration};

use asof_kafka::{
    AnyRequest, ApiKey, DecodeError, ErrorCode, Frame, Header, Request, api_versions,
    decode_request, encode_response, produce,
};
use futures_util::FutureExt;
use tokio::{
    io::{AsyncWriteExt, BufWriter, Interest},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{Semaphore, SemaphorePermit, mpsc},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Door,
    brokers::versions,
    frames::{Frames, Share},
    produce::Production,
};
use crate::service::{Fetcher, Lanes};

/// Bytes of produce requests that may be unanswered.
const WINDOW_BYTES: u32 = 16 << 20;
const WINDOW_REQUESTS: u32 = 256;
/// Kafka's `connections.max.idle.ms`.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
/// How often a socket with unread requests is checked for having closed.
const CLOSE_CHECK_INTERVAL: Duration = Duration::from_millis(20);

enum Work {
    /// Already under way.
    Produce(Header, Production),
    Other(Header, Box<AnyRequest>),
    Reply(Frame),
}

/// A request that is to be answered, and the room it takes until then.
struct Job<'a> {
    work: Work,
    _room: (Option<SemaphorePermit<'a>>, Share),
}

struct Connection<'a> {
    door: &'a Door,
    peer: SocketAddr,
    socket: &'a ReadHalf<'a>,
    window: &'a Semaphore,
    left: CancellationToken,
}

pub(super) async fn serve(
    door: &Door,
    mut socket: TcpStream,
    peer: SocketAddr,
    closing: &CancellationToken,
) {
    drop(socket.set_nodelay(true));
    let (socket, writer) = socket.split();
    let (window, left) = (&Semaphore::new(WINDOW_BYTES as usize), CancellationToken::new());
    let _withdraw = left.clone().drop_guard();
    let connection = Connection { door, peer, socket: &socket, window, left };
    let (jobs, queue) = mpsc::channel(WINDOW_REQUESTS as usize);
    let listen = async {
        match closing.run_until_cancelled(connection.read(jobs)).await {
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!(%peer, "closing a Kafka connection: {error}");
            }
            Some(_) => connection.left.cancel(),
            None => {}
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = connection.notice_leaving() => {}
        () = listen => {}
        () = connection.write(queue, writer) => {}
    }
}

impl<'a> Connection<'a> {
    /// Never returns. The reader alone would miss a close that lies behind unread requests.
    async fn notice_leaving(&self) {
        while !self.is_closed().await {
            sleep(CLOSE_CHECK_INTERVAL).await;
        }
        self.left.cancel();
        std::future::pending().await
    }

    /// Resolves when the socket is readable.
    async fn is_closed(&self) -> bool {
        !self.socket.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed())
    }

    /// Reads requests until the connection ends, idles, or brings a bad frame.
    async fn read(&self, jobs: mpsc::Sender<Job<'a>>) -> io::Result<()> {
        let mut frames = Frames::new(self.socket, &self.door.large_frames);
        let mut lanes = Lanes::default();
        loop {
            let size = match timeout(IDLE_TIMEOUT, frames.size()).await {
                Ok(size) => size?,
                Err(_) if self.window.available_permits() < WINDOW_BYTES as usize => continue,
                Err(_) => return Ok(()),
            };
            let (frame, share) = frames.body(size).await?;
            let decoded = decode_request(frame);
            let cost = match decoded {
                Ok((_, AnyRequest::Produce(_))) => size as u32,
                _ => WINDOW_BYTES,
            };
            let cost = cost.clamp(WINDOW_BYTES / WINDOW_REQUESTS, WINDOW_BYTES);
            let room = self.window.acquire_many(cost).await.ok();
            if self.is_closed().now_or_never() == Some(true) {
                self.left.cancel();
            }
            let work = match decoded {
                Ok((header, AnyRequest::Produce(request))) => {
                    let begun = self.door.produce(request, header.version, &mut lanes, &self.left);
                    Work::Produce(header, begun.await)
                }
                Ok((header, request)) => Work::Other(header, Box::new(request)),
                // In the one layout that every client can read, so that it can step down.
                Err(DecodeError::Unsupported { key, correlation_id: id, .. })
                    if key == ApiKey::ApiVersions as i16 =>
                {
                    let response = versions(ErrorCode::UNSUPPORTED_VERSION);
                    Work::Reply(encode_response::<api_versions::Request>(&response, 0, id))
                }
                Err(error) => return Err(io::Error::new(io::ErrorKind::InvalidData, error)),
            };
            let job = Job { work, _room: (room, share) };
            jobs.send(job).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    }

    /// Answers requests until there are no more, or one can be answered only by closing.
    async fn write(&self, mut queue: mpsc::Receiver<Job<'a>>, socket: WriteHalf<'_>) {
        let mut socket = BufWriter::new(socket);
        let mut fetcher = Fetcher::default();
        while let Some(Job { work, _room }) = queue.recv().await {
            let reply = match work {
                Work::Reply(frame) => Ok(Some(frame)),
                Work::Produce(header, production) => production.finish().await.map(|response| {
                    response.map(|response| frame::<produce::Request>(&header, &response))
                }),
                Work::Other(header, request) => {
                    let answer = Box::pin(self.answer(&header, *request, &mut fetcher));
                    self.left.run_until_cancelled(answer).await.transpose()
                }
            };
            match reply {
                Ok(Some(frame)) if !self.left.is_cancelled() => {
                    if !matches!(timeout(WRITE_TIMEOUT, send(&mut socket, frame)).await, Ok(Ok(())))
                    {
                        return;
                    }
                }
                Ok(_) => {}
                Err(why) => {
                    return tracing::warn!(peer = %self.peer, "closing a Kafka connection: {why}");
                }
            }
        }
    }

    async fn answer(
        &self,
        header: &Header,
        request: AnyRequest,
        fetcher: &mut Fetcher,
    ) -> Result<Frame, String> {
        let (door, version) = (self.door, header.version);
        macro_rules! dispatch {
            ($($name:ident($request:ident) => $response:expr,)*) => {
                match request {
                    $(AnyRequest::$name($request) => {
                        let encode = encoder(&$request);
                        encode(header, &$response)
                    })*
                    AnyRequest::Produce(_) => return Err("a produce request is out of turn".into()),
                }
            };
        }
        Ok(dispatch! {
            ApiVersions(r) => versions(ErrorCode::NONE),
            Metadata(r) => door.metadata(r, version).await?,
            DescribeCluster(r) => door.describe_cluster(r).await?,
            InitProducerId(r) => door.init_producer_id(r),
            Fetch(r) => door.fetch(r, fetcher).await,
            ListOffsets(r) => door.list_offsets(r, version).await,
            OffsetForLeaderEpoch(r) => door.offset_for_leader_epoch(r).await,
            DeleteRecords(r) => door.delete_records(r).await,
            CreateTopics(r) => door.create_topics(r).await,
            DeleteTopics(r) => door.delete_topics(r).await,
            CreatePartitions(r) => door.create_partitions(r).await,
            DescribeConfigs(r) => door.describe_configs(r).await,
            AlterConfigs(r) => door.alter_configs(r).await,
            IncrementalAlterConfigs(r) => door.incremental_alter_configs(r).await,
            FindCoordinator(r) => door.find_coordinator(r, version).await,
            JoinGroup(r) => door.join_group(r, header, self.peer).await,
            SyncGroup(r) => door.sync_group(r).await,
            Heartbeat(r) => door.heartbeat(r).await,
            LeaveGroup(r) => door.leave_group(r, version).await,
            OffsetCommit(r) => door.offset_commit(r).await,
            OffsetFetch(r) => door.offset_fetch(r, version).await,
            OffsetDelete(r) => door.offset_delete(r).await,
            DescribeGroups(r) => door.describe_groups(r).await,
            ListGroups(r) => door.list_groups(r).await,
            DeleteGroups(r) => door.delete_groups(r).await,
        })
    }
}

fn frame<R: Request>(header: &Header, response: &R::Response) -> Frame {
    encode_response::<R>(response, header.version, header.correlation_id)
}

/// Lets a request's type choose its response's.
fn encoder<R: Request>(_: &R) -> fn(&Header, &R::Response) -> Frame {
    frame::<R>
}

async fn send(socket: &mut BufWriter<WriteHalf<'_>>, frame: Frame) -> io::Result<()> {
    for chunk in frame.chunks() {
        socket.write_all(chunk).await?;
    }
    socket.flush().await
}
