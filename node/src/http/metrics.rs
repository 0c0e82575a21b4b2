//! Prometheus's scrapes.

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};

use super::{NodeState, Route, refused};
use crate::access::Caller;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/metrics", scrape)]
}

async fn scrape(node: NodeState, caller: Caller) -> Response {
    match node.scrape(&caller).await {
        Ok(page) => ([(CONTENT_TYPE, OPEN_METRICS)], page).into_response(),
        Err(refusal) => refused(refusal),
    }
}
