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
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit, mpsc},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Door,
    brokers::versions,
    frames::{Frames, Share},
    produce::Production,
    sasl::{Greeter, handshake_out_of_turn, token_out_of_turn},
    topic_ids::Reader,
};
use crate::{
    access::{Socket, Writer},
    service::Lanes,
};

/// Bytes of produce requests that may be unanswered.
const WINDOW_BYTES: u32 = 16 << 20;
const WINDOW_REQUESTS: u32 = 256;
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
    socket: &'a TcpStream,
    window: &'a Semaphore,
    left: CancellationToken,
}

pub(super) async fn serve(mut door: Door, socket: Socket, closing: CancellationToken) {
    let seat = socket.seat().clone();
    let (reader, writer, socket) = socket.split();
    let mut frames = Frames::new(reader, door.large_frames.clone());
    let mut writer = BufWriter::new(writer);
    if door.node.requires_credentials() {
        let greeter =
            Greeter { node: &door.node, seat: &seat, frames: &mut frames, writer: &mut writer };
        let Some(Some(caller)) = closing.run_until_cancelled(greeter.log_in()).await else {
            return;
        };
        door.caller = caller;
    }
    let (door, peer) = (&door, seat.peer);
    let (window, left) = (&Semaphore::new(WINDOW_BYTES as usize), CancellationToken::new());
    let _withdraw = left.clone().drop_guard();
    let connection = Connection { door, peer, socket: &socket, window, left };
    let (jobs, queue) = mpsc::channel(WINDOW_REQUESTS as usize);
    let listen = async {
        match closing.run_until_cancelled(connection.read(frames, jobs)).await {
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
    async fn read(&self, mut frames: Frames, jobs: mpsc::Sender<Job<'a>>) -> io::Result<()> {
        let mut lanes = Lanes::default();
        loop {
            let size = match timeout(self.door.options.idle_timeout, frames.size()).await {
                Ok(size) => size?,
                Err(_) if self.window.available_permits() < WINDOW_BYTES as usize => continue,
                Err(_) => return Ok(()),
            };
            // The client logs in again, and learns that it cannot.
            (self.door.node.check_login(&self.door.caller))
                .map_err(|revoked| io::Error::new(io::ErrorKind::InvalidData, revoked))?;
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
                Err(error) => match step_down(&error) {
                    Some(reply) => Work::Reply(reply),
                    None => return Err(io::Error::new(io::ErrorKind::InvalidData, error)),
                },
            };
            let job = Job { work, _room: (room, share) };
            jobs.send(job).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    }

    /// Answers requests until there are no more, or one can be answered only by closing.
    async fn write(&self, mut queue: mpsc::Receiver<Job<'a>>, mut socket: BufWriter<Writer>) {
        let mut reader = Reader::default();
        while let Some(Job { work, _room }) = queue.recv().await {
            let reply = match work {
                Work::Reply(frame) => Ok(Some(frame)),
                Work::Produce(header, production) => production.finish().await.map(|response| {
                    let response = response.map(|response| self.door.direct_writer(response));
                    response.map(|response| frame::<produce::Request>(&header, &response))
                }),
                Work::Other(header, request) => {
                    let answer = self.door.answer(self.peer, &header, *request, &mut reader);
                    self.left.run_until_cancelled(Box::pin(answer)).await.transpose()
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
}

impl Door {
    pub(super) async fn answer(
        &self,
        peer: SocketAddr,
        header: &Header,
        request: AnyRequest,
        reader: &mut Reader,
    ) -> Result<Frame, String> {
        let (door, version) = (self, header.version);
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
            InitProducerId(r) => door.init_producer_id(r, version).await,
            AddPartitionsToTxn(r) => door.add_partitions_to_txn(r, version).await,
            AddOffsetsToTxn(r) => door.add_offsets_to_txn(r, version).await,
            TxnOffsetCommit(r) => door.txn_offset_commit(r, version).await,
            EndTxn(r) => door.end_txn(r, version).await,
            Fetch(r) => door.fetch_at(r, version, reader).await,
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
            JoinGroup(r) => door.join_group(r, header, peer).await,
            SyncGroup(r) => door.sync_group(r).await,
            Heartbeat(r) => door.heartbeat(r).await,
            LeaveGroup(r) => door.leave_group(r, version).await,
            ConsumerGroupHeartbeat(r) => door.consumer_group_heartbeat(r, header, peer).await,
            ConsumerGroupDescribe(r) => door.consumer_group_describe(r).await,
            OffsetCommit(r) => door.offset_commit(r).await,
            OffsetFetch(r) => door.offset_fetch(r, version).await,
            OffsetDelete(r) => door.offset_delete(r).await,
            DescribeGroups(r) => door.describe_groups(r).await,
            ListGroups(r) => door.list_groups(r).await,
            DeleteGroups(r) => door.delete_groups(r).await,
            DescribeLogDirs(r) => door.describe_log_dirs(r),
            ElectLeaders(r) => door.elect_leaders(r).await,
            AlterPartitionReassignments(r) => door.alter_reassignments(r).await,
            ListPartitionReassignments(r) => door.list_reassignments(r).await,
            DescribeProducers(r) => door.describe_producers(r).await,
            DescribeTransactions(r) => door.describe_transactions(r).await,
            ListTransactions(r) => door.list_transactions(r).await,
            SaslHandshake(r) => handshake_out_of_turn(),
            SaslAuthenticate(r) => token_out_of_turn(),
            DescribeAcls(r) => door.describe_acls(r).await,
            CreateAcls(r) => door.create_acls(r).await,
            DeleteAcls(r) => door.delete_acls(r).await,
            DescribeUserScramCredentials(r) => door.describe_credentials(r).await,
            AlterUserScramCredentials(r) => door.alter_credentials(r).await,
            DescribeClientQuotas(r) => door.describe_quotas(r).await,
            AlterClientQuotas(r) => door.alter_quotas(r).await,
        })
    }
}

/// Answers an ApiVersions that is too new, in the one layout that every client can read.
pub(super) fn step_down(error: &DecodeError) -> Option<Frame> {
    let &DecodeError::Unsupported { key, correlation_id, .. } = error else { return None };
    let response = versions(ErrorCode::UNSUPPORTED_VERSION);
    (key == ApiKey::ApiVersions as i16)
        .then(|| encode_response::<api_versions::Request>(&response, 0, correlation_id))
}

pub(super) fn frame<R: Request>(header: &Header, response: &R::Response) -> Frame {
    encode_response::<R>(response, header.version, header.correlation_id)
}

/// Lets a request's type choose its response's.
fn encoder<R: Request>(_: &R) -> fn(&Header, &R::Response) -> Frame {
    frame::<R>
}

pub(super) async fn send(socket: &mut BufWriter<Writer>, frame: Frame) -> io::Result<()> {
    for chunk in frame.chunks() {
        socket.write_all(chunk).await?;
    }
    socket.flush().await
}
