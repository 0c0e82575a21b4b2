//! The HTTP front door. It only translates: every rule is in the service layer.
//!
//! Invariant: a handler is reached only through a [`Route`] in [`routes::all`], and only with
//! a whole body of bounded size.

mod listener;
mod probes;
mod routes;

use std::sync::Arc;

use axum::{
    Json,
    http::StatusCode,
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
