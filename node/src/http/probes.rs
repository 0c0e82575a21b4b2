//! What a supervisor or a load balancer asks. The answers name no topic, as anyone may ask.

use axum::http::StatusCode;

use super::{NodeState, Route};

pub(super) fn routes() -> Vec<Route> {
    // A node that cannot go on exits, so one that answers is alive. A lost quorum is no
    // reason to restart it.
    vec![Route::get("/healthz", async || "ok\n"), Route::get("/readyz", ready)]
}

async fn ready(node: NodeState) -> (StatusCode, String) {
    match node.readiness().await {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {cause}\n")),
    }
}
