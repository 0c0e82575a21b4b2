//! Accepting connections, for every door.
//!
//! Invariant: a door is given only connections that have a seat and have finished TLS, if the
//! listener has it. A slow handshake holds up no other.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{Instant, Interval, MissedTickBehavior, interval, sleep},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::transport::server::TcpIncoming;

use super::{
    Certificates, Security, Socket,
    seats::Room,
    socket::{Seated, Shared},
    tls::Port,
};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Notices a client that vanished without closing its connection.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
/// Peers are not held to the limit for clients, so that a low one cannot split the cluster.
const MAX_PEER_CONNECTIONS: usize = 10_000;

pub(crate) struct Listener {
    incoming: TcpIncoming,
    port: Port,
    certificates: Arc<Certificates>,
    room: Arc<Room>,
    /// Whether a connection stays a stranger until someone logs in on it.
    awaits_login: bool,
    idle_timeout: Option<Duration>,
    handshakes: JoinSet<Option<Socket>>,
    sweeps: Interval,
}

impl Listener {
    pub(crate) fn new(
        port: Port,
        tcp: TcpListener,
        security: &Security,
        certificates: &Arc<Certificates>,
    ) -> Self {
        let (kind, capacity) = match port {
            Port::Grpc => ("a gRPC client", security.max_connections),
            Port::Kafka => ("a Kafka client", security.max_connections),
            Port::Http => ("an HTTP client", security.max_connections),
            Port::Peer => ("a peer", MAX_PEER_CONNECTIONS),
        };
        let mut sweeps = interval(SWEEP_INTERVAL);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let incoming = TcpIncoming::from(tcp).with_nodelay(Some(true));
        Self {
            incoming: incoming.with_keepalive(Some(TCP_KEEPALIVE)),
            port,
            certificates: certificates.clone(),
            room: Room::new(kind, capacity),
            awaits_login: security.admin.is_some() && port != Port::Peer,
            // The Kafka door keeps its own time, since it knows when a request is being held.
            idle_timeout: matches!(port, Port::Grpc | Port::Http).then_some(security.idle_timeout),
            handshakes: JoinSet::new(),
            sweeps,
        }
    }

    /// The next connection. The limits in time are kept only while this is awaited.
    async fn accept(&mut self) -> Socket {
        loop {
            let is_crowded = self.room.is_crowded(Instant::now());
            tokio::select! {
                biased;
                _ = self.sweeps.tick() => self.room.sweep(Instant::now(), self.idle_timeout),
                Some(shaken) = self.handshakes.join_next() => {
                    if let Ok(Some(socket)) = shaken {
                        return socket;
                    }
                }
                () = sleep(ACCEPT_RETRY_DELAY), if is_crowded => {}
                Some(accepted) = self.incoming.next(), if !is_crowded => match accepted {
                    Ok(tcp) => {
                        let Ok(peer) = tcp.peer_addr() else { continue };
                        if let Some(socket) = self.seat(tcp, peer) {
                            return socket;
                        }
                    }
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        sleep(ACCEPT_RETRY_DELAY).await;
                    }
                },
            }
        }
    }

    /// Gives the socket, unless it is turned away or has TLS to go through.
    fn seat(&mut self, tcp: TcpStream, peer: SocketAddr) -> Option<Socket> {
        let Some(seat) = self.room.enter(peer, Instant::now()).map(Arc::new) else {
            self.room.complain(peer, "the listener is full (--max-connections)");
            return None;
        };
        let awaits_login = self.awaits_login;
        let greet = move |socket: Socket| {
            if !awaits_login {
                socket.seat().welcome();
            }
            socket
        };
        let Some(tls) = self.certificates.acceptor(self.port) else {
            return Some(greet(Socket::Plain(Seated { io: tcp, seat })));
        };
        let io = Seated { io: Shared(Arc::new(tcp)), seat: seat.clone() };
        self.handshakes.spawn(async move {
            let shaken = tls.accept(io).await;
            // A check that the port is open says nothing and leaves.
            if let Some(error) = shaken.as_ref().err().filter(|error| !is_a_close(error)) {
                seat.complain(&format!("TLS failed: {error}"));
            }
            Some(greet(Socket::Tls(Box::new(shaken.ok()?))))
        });
        None
    }

    /// Every connection, as tonic takes them.
    pub(crate) fn into_stream(self) -> impl Stream<Item = io::Result<Socket>> + Send {
        stream::unfold(self, |mut listener| async { Some((Ok(listener.accept().await), listener)) })
    }

    /// Serves each connection in a task of its own until `closing`, and then waits for them.
    pub(crate) async fn serve_each<F: Future<Output = ()> + Send + 'static>(
        mut self,
        closing: &CancellationToken,
        serve: impl Fn(Socket) -> F,
    ) {
        let connections = TaskTracker::new();
        while let Some(socket) = closing.run_until_cancelled(self.accept()).await {
            connections.spawn(serve(socket));
        }
        drop(self);
        connections.close();
        connections.wait().await;
    }
}

fn is_a_close(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
}
