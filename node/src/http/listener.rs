//! HTTP/1.1 connections.
//!
//! Invariant: no client holds a connection for ever, whether it sends nothing, sends slowly
//! or never reads its answer.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::routes::router;
use crate::Node;

/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 4_096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_HEAD_BYTES: usize = 32 << 10;
/// How long a connection may go without a whole request line and headers.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// After this, a connection is closed as soon as it is between requests.
const LIFETIME: Duration = Duration::from_secs(10 * 60);
const LAST_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves until `closing`, and then until the requests that were read are answered.
pub(crate) async fn serve(node: Arc<Node>, listener: TcpListener, closing: CancellationToken) {
    let router = router(node);
    let (connections, room) = (TaskTracker::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let accept = async {
        while let Ok(seat) = room.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, _)) => {
                    drop(socket.set_nodelay(true));
                    let (router, closing) = (router.clone(), closing.clone());
                    connections.spawn(async move {
                        connection(socket, router, &closing).await;
                        drop(seat);
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept an HTTP client: {error}");
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    };
    closing.run_until_cancelled(accept).await;
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn connection(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    closing: &CancellationToken,
) {
    let mut served = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(io), TowerToHyperService::new(router))
    );
    tokio::select! {
        biased;
        _ = timeout(LIFETIME, closing.cancelled()) => served.as_mut().graceful_shutdown(),
        _ = served.as_mut() => return,
    }
    drop(timeout(LAST_REQUEST_TIMEOUT, served).await);
}
