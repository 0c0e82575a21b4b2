//! HTTP/1.1 connections.
//!
//! Invariant: no client holds a connection for ever, whether it sends nothing, sends slowly
//! or never reads its answer.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::Layer;

use super::routes::router;
use crate::{
    Node,
    access::{Listener, Socket},
};

const MAX_HEAD_BYTES: usize = 32 << 10;
/// How long a connection may go without a whole request line and headers.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// After this, a connection is closed as soon as it is between requests.
const LIFETIME: Duration = Duration::from_secs(10 * 60);
const LAST_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Serves until `closing`, and then until the requests that were read are answered.
pub(crate) async fn serve(node: Arc<Node>, listener: Listener, closing: CancellationToken) {
    let router = router(node);
    listener.serve_each(&closing, |io| connection(io, router.clone(), closing.clone())).await;
}

async fn connection(io: Socket, router: Router, closing: CancellationToken) {
    let router = Extension(io.seat().clone()).layer(router);
    let mut served = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_BYTES)
            .max_header_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(io), TowerToHyperService::new(router))
    );
    tokio::select! {
        biased;
        _ = timeout(LIFETIME, closing.cancelled()) => served.as_mut().graceful_shutdown(),
        _ = served.as_mut() => return,
    }
    drop(timeout(LAST_REQUEST_TIMEOUT, served).await);
}
