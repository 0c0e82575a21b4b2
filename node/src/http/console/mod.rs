//! The web console: the files of `node/console`, and the JSON that its pages ask for.
//!
//! Invariant: it only reads, and only through the service layer as its caller. Its pages may load
//! nothing but these files, and the browser refuses any attempt of theirs to make markup of text.
//! The JSON is private to those pages, and changes with them.

mod cluster;
mod files;
mod groups;
mod lineage;
mod records;
mod topics;

use std::{net::IpAddr, sync::Arc};

use asof_proto::v1::{Reason, Refusal};
use axum::{
    Json,
    extract::Query,
    http::{HeaderMap, StatusCode, Uri, header, uri::Authority},
    response::{IntoResponse, Redirect, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{NodeState, Route, error, refused};
use crate::{Node, access::Caller, call::CallError};

/// How long a page waits for a quorum before it shows something as frozen.
const TIMEOUT_MS: u32 = 1_500;

type Answer = Result<Value, CallError>;

/// The query of a request that takes none.
#[derive(serde::Deserialize)]
struct Nothing {}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/console", files::page),
        Route::get("/console/", async || Redirect::permanent("../console")),
        Route::get("/console/{file}", files::file),
        Route::get("/console/api/session", serve(session)),
        Route::get("/console/api/cluster", serve(cluster::show)),
        Route::get("/console/api/topics", serve(topics::list)),
        Route::get("/console/api/topic", serve(topics::show)),
        Route::get("/console/api/records", serve(records::page)),
        Route::get("/console/api/groups", serve(groups::list)),
        Route::get("/console/api/group", serve(groups::show)),
        Route::get("/console/api/lineage", serve(lineage::show)),
    ]
}

async fn session(node: Arc<Node>, caller: Caller, _: Nothing) -> Answer {
    let user = node.requires_credentials().then(|| caller.principal());
    Ok(json!({ "user": user, "node": node.id().0, "version": env!("CARGO_PKG_VERSION") }))
}

/// Makes a handler of a function from a query to JSON.
fn serve<Q: DeserializeOwned + Send + 'static, F: Future<Output = Answer> + Send + 'static>(
    answer: fn(Arc<Node>, Caller, Q) -> F,
) -> impl Fn(NodeState, Caller, Uri, HeaderMap) -> BoxFuture<'static, Response> + Clone {
    move |node, caller, uri, headers| {
        let respond = async move {
            if !node.requires_credentials() && is_rebound(node.host.client_address(), &headers) {
                let message = "without --auth, this node's console answers only at localhost";
                return error(StatusCode::FORBIDDEN, message);
            }
            let query = match Query::try_from_uri(&uri) {
                Ok(Query(query)) => query,
                Err(rejection) => return error(StatusCode::BAD_REQUEST, rejection.body_text()),
            };
            match answer(node.0, caller, query).await {
                Ok(value) => ([(header::CACHE_CONTROL, "no-store")], Json(value)).into_response(),
                Err(CallError::Refused(refusal)) => explain(refusal),
                Err(CallError::Unknown(why)) => error(StatusCode::SERVICE_UNAVAILABLE, why),
            }
        };
        respond.boxed()
    }
}

/// Whether a node that only this machine reaches was asked for under some other name. Any web site
/// can point a name of its own at loopback, and would then read records through the browser.
fn is_rebound(own_address: &str, headers: &HeaderMap) -> bool {
    let is_loopback = |address: &str| {
        address.parse::<Authority>().is_ok_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        })
    };
    let asked = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    is_loopback(own_address) && !asked.is_some_and(is_loopback)
}

fn explain(refusal: Refusal) -> Response {
    match refusal.reason() {
        Reason::UnknownTopic | Reason::UnknownPartition => {
            error(StatusCode::NOT_FOUND, refusal.message)
        }
        Reason::Invalid | Reason::OutOfRange => error(StatusCode::BAD_REQUEST, refusal.message),
        _ => refused(refusal),
    }
}

/// The last word or words of an enumeration's name, as in `current` for `REPLICA_STATE_CURRENT`.
fn state_name(constant: &str) -> String {
    constant.split_once("_STATE_").map_or(constant, |it| it.1).to_lowercase().replace('_', " ")
}
