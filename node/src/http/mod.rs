//! The HTTP front door. It only translates: every rule is in the service layer.
//!
//! Invariant: a handler is reached only through a [`Route`] in [`routes::all`], and only with
//! a whole body of bounded size.

mod console;
mod listener;
mod metrics;
mod probes;
mod registry;
mod routes;

use std::sync::Arc;

use asof_proto::v1::{Reason, Refusal};
use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};

pub use self::routes::http_routes;
pub(crate) use self::{listener::serve, routes::Route};
use crate::Node;

/// What a handler takes to reach its node.
pub(crate) type NodeState = axum::extract::State<Arc<Node>>;

/// An error in the form that a schema registry's clients expect.
pub(crate) fn error(status: StatusCode, message: impl AsRef<str>) -> Response {
    let body = serde_json::json!({ "error_code": status.as_u16(), "message": message.as_ref() });
    (status, Json(body)).into_response()
}

/// The answer to a caller that could not log in, or lacks a right.
pub(crate) fn refused(refusal: Refusal) -> Response {
    match refusal.reason() {
        Reason::Unauthenticated => {
            let challenge = HeaderValue::from_static("Basic realm=\"asof\", charset=\"UTF-8\"");
            let response = error(StatusCode::UNAUTHORIZED, refusal.message);
            ([(header::WWW_AUTHENTICATE, challenge)], response).into_response()
        }
        Reason::Denied => error(StatusCode::FORBIDDEN, refusal.message),
        _ => error(StatusCode::SERVICE_UNAVAILABLE, refusal.message),
    }
}
