//! A client's or a peer's connection, with TLS or without.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::server::TlsStream;
use tonic::transport::server::Connected;

use super::{Seat, seats::Side};

pub(crate) type Reader = Box<dyn AsyncRead + Send + Sync + Unpin>;
pub(crate) type Writer = Box<dyn AsyncWrite + Send + Sync + Unpin>;

pub(crate) enum Socket {
    Plain(Seated<TcpStream>),
    Tls(Box<TlsStream<Seated<Shared>>>),
}

impl Socket {
    pub(crate) fn seat(&self) -> &Arc<Seat> {
        match self {
            Self::Plain(plain) => &plain.seat,
            Self::Tls(tls) => &tls.get_ref().0.seat,
        }
    }

    /// Its two halves, and the TCP stream beneath them, which shows a close before it is read.
    pub(crate) fn split(self) -> (Reader, Writer, Arc<TcpStream>) {
        match self {
            Self::Plain(Seated { io, seat }) => {
                let tcp = Arc::new(io);
                let half = || Box::new(Seated { io: Shared(tcp.clone()), seat: seat.clone() });
                (half(), half(), tcp.clone())
            }
            Self::Tls(tls) => {
                let tcp = tls.get_ref().0.io.0.clone();
                let (reader, writer) = tokio::io::split(tls);
                (Box::new(reader), Box::new(writer), tcp)
            }
        }
    }
}

impl Connected for Socket {
    type ConnectInfo = Arc<Seat>;

    fn connect_info(&self) -> Arc<Seat> {
        self.seat().clone()
    }
}

macro_rules! either {
    ($socket:ident.$method:ident($($argument:expr),*)) => {
        match $socket.get_mut() {
            Socket::Plain(io) => Pin::new(io).$method($($argument),*),
            Socket::Tls(io) => Pin::new(io).$method($($argument),*),
        }
    };
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        let seat = self.seat().clone();
        seat.poll_rationed(cx, to, move |cx, to| either!(self.poll_read(cx, to)))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        either!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        either!(self.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        either!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        either!(self.poll_shutdown(cx))
    }
}

/// A stream that works for as long as it has its seat.
pub(crate) struct Seated<T> {
    pub(super) io: T,
    pub(super) seat: Arc<Seat>,
}

impl<T: AsyncRead + Unpin> AsyncRead for Seated<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        let Self { io, seat } = self.get_mut();
        seat.poll(Side::Read, cx, |cx| Pin::new(io).poll_read(cx, to))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Seated<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        let Self { io, seat } = self.get_mut();
        seat.poll(Side::Write, cx, |cx| Pin::new(io).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        let Self { io, seat } = self.get_mut();
        seat.poll(Side::Write, cx, |cx| Pin::new(io).poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

/// A TCP stream that others may watch.
pub(crate) struct Shared(pub(super) Arc<TcpStream>);

/// Tries `attempt` whenever the stream is `ready`, until it does not have to wait.
fn when<T>(
    mut ready: impl FnMut() -> Polled<()>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> Polled<T> {
    loop {
        ready!(ready())?;
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return Poll::Ready(outcome),
        }
    }
}

impl AsyncRead for Shared {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        when(|| self.0.poll_read_ready(cx), || self.0.try_read_buf(to).map(drop))
    }
}

impl AsyncWrite for Shared {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        when(|| self.0.poll_write_ready(cx), || self.0.try_write(bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        when(|| self.0.poll_write_ready(cx), || self.0.try_write_vectored(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(Ok(()))
    }

    /// The stream closes when the last of its holders lets go.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(Ok(()))
    }
}
