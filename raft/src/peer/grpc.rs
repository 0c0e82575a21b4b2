//! Pipes over gRPC: each is one long-lived, two-way stream on a connection of its own.

use std::{error::Error, io, time::Duration};

use asof_proto::limits;
use futures_util::{Stream, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Request, Response, Status, Streaming,
    codegen::BoxStream,
    transport::{ClientTlsConfig, Endpoint, Server, server::Connected},
};

use crate::{
    Frame, Pipe,
    wire::{peer_client::PeerClient, peer_server},
};

const QUEUE_FRAMES: usize = 1024;
/// A request of entries stops growing well below this, but holds at least one.
const MAX_FRAME_BYTES: usize = 2 * limits::MAX_MESSAGE_BYTES;
/// Frees the connections of a peer that has vanished. Liveness does not wait for it.
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Connects to the peer listener at `address` (HOST:PORT), resolving the name anew.
pub async fn dial(address: String, tls: Option<ClientTlsConfig>) -> io::Result<Pipe> {
    let endpoint = match tls {
        Some(tls) => {
            Endpoint::from_shared(format!("https://{address}")).and_then(|to| to.tls_config(tls))
        }
        None => Endpoint::from_shared(format!("http://{address}")),
    };
    let channel = endpoint
        .map_err(root_cause)?
        .tcp_nodelay(true)
        .max_frame_size(limits::HTTP2_FRAME_BYTES)
        .initial_stream_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .initial_connection_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .http2_keep_alive_interval(KEEPALIVE)
        .connect()
        .await
        .map_err(root_cause)?;
    let (tx, outgoing) = mpsc::channel(QUEUE_FRAMES);
    let incoming = PeerClient::new(channel)
        .max_decoding_message_size(MAX_FRAME_BYTES)
        .link(ReceiverStream::new(outgoing))
        .await
        .map_err(|_| {
            io::Error::other(
                "that is not a peer listener, or only one of the two has --peer-tls-ca",
            )
        })?;
    Ok(pipe(tx, incoming.into_inner()))
}

/// Serves peers' connections, passing each pipe that they open to `accept`.
pub async fn serve<T: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static>(
    incoming: impl Stream<Item = io::Result<T>>,
    accept: impl Fn(Pipe) + Send + Sync + 'static,
) -> io::Result<()> {
    let service =
        peer_server::PeerServer::new(Acceptor(accept)).max_decoding_message_size(MAX_FRAME_BYTES);
    Server::builder()
        .max_frame_size(limits::HTTP2_FRAME_BYTES)
        .initial_stream_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .initial_connection_window_size(limits::HTTP2_CONNECTION_WINDOW_BYTES)
        .http2_keepalive_interval(Some(KEEPALIVE))
        .serve_with_incoming(service, incoming)
        .await
        .map_err(root_cause)
}

fn pipe(tx: mpsc::Sender<Frame>, incoming: Streaming<Frame>) -> Pipe {
    Pipe { tx, rx: tokio_stream::StreamExt::map_while(incoming, Result::ok).boxed() }
}

/// tonic's own message is only "transport error".
fn root_cause(error: impl Error) -> io::Error {
    let mut cause: &dyn Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    io::Error::other(cause.to_string())
}

struct Acceptor<F>(F);

#[tonic::async_trait]
impl<F: Fn(Pipe) + Send + Sync + 'static> peer_server::Peer for Acceptor<F> {
    type LinkStream = BoxStream<Frame>;

    async fn link(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (tx, outgoing) = mpsc::channel(QUEUE_FRAMES);
        (self.0)(pipe(tx, request.into_inner()));
        Ok(Response::new(ReceiverStream::new(outgoing).map(Ok).boxed()))
    }
}
