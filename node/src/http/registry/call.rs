//! A request to the registry, and its answer. Invariant: every failure is Confluent's JSON,
//! and only error 50002 leaves it open whether a change was made.

use std::{collections::BTreeMap, sync::Arc};

use asof_proto::v1::Reason;
use asof_registry::store::{self, Which};
use axum::{
    body::{Bytes, to_bytes},
    extract::{FromRequestParts, Query, RawPathParams, Request, State},
    http::{HeaderMap, HeaderName, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::{
    Node,
    access::Caller,
    call::{CallError, Deadline, quoted},
    http::NodeState,
};

const TIMEOUT_MS: u32 = 15_000;
/// The preferred one first.
const MEDIA_TYPES: [&str; 3] = [
    "application/vnd.schemaregistry.v1+json",
    "application/vnd.schemaregistry+json",
    "application/json",
];

/// The response's body.
pub(super) type Answer = Result<String, Failure>;

/// A code of three digits is an HTTP status, and a longer one begins with it.
pub(super) struct Failure {
    pub code: u32,
    pub message: String,
}

impl Failure {
    pub(super) fn new(code: u32, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    fn status(&self) -> StatusCode {
        let status = if self.code < 1000 { self.code } else { self.code / 100 };
        StatusCode::from_u16(status as u16).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        let refusal = match error {
            CallError::Refused(refusal) => refusal,
            CallError::Unknown(why) => {
                return Self::new(50002, format!("the change may have been made or not: {why}"));
            }
        };
        let code = match refusal.reason() {
            _ if refusal.registry_code != 0 => refusal.registry_code,
            Reason::Unauthenticated => 401,
            Reason::Denied => 40301,
            Reason::Busy => 50003,
            Reason::Frozen => 50004,
            _ => 50001,
        };
        Self { code, message: refusal.message }
    }
}

impl From<store::Error> for Failure {
    fn from(error: store::Error) -> Self {
        CallError::from(error).into()
    }
}

pub(super) struct Call {
    pub node: Arc<Node>,
    pub caller: Caller,
    pub deadline: Deadline,
    path: BTreeMap<String, String>,
    query: BTreeMap<String, String>,
    body: Bytes,
}

/// Makes an axum handler of one of the registry's.
pub(super) fn serve<F: Future<Output = Answer> + Send + 'static>(
    handle: impl Fn(Call) -> F + Copy + Send + Sync + 'static,
) -> impl Fn(NodeState, Request) -> BoxFuture<'static, Response> + Clone + Send + Sync + 'static {
    move |State(node), request| {
        async move {
            let accepted = media_types(request.headers(), header::ACCEPT);
            let known = MEDIA_TYPES.into_iter().find(|it| accepted.iter().any(|ok| ok == it));
            let content_type = [(header::CONTENT_TYPE, known.unwrap_or(MEDIA_TYPES[0]))];
            match async { handle(Call::read(node, request).await?).await }.await {
                Ok(body) => (content_type, body).into_response(),
                Err(failure) => {
                    let body = json!({ "error_code": failure.code, "message": failure.message });
                    (failure.status(), content_type, body.to_string()).into_response()
                }
            }
        }
        .boxed()
    }
}

/// The types that a header lists, without their parameters.
fn media_types(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let types = values.flat_map(|value| value.split(',')).filter_map(|it| it.split(';').next());
    types.map(|it| it.trim().to_ascii_lowercase()).collect()
}

impl Call {
    async fn read(node: Arc<Node>, request: Request) -> Result<Self, Failure> {
        let (mut head, body) = request.into_parts();
        let path = RawPathParams::from_request_parts(&mut head, &()).await;
        let path = path.map_err(|error| Failure::new(400, error))?;
        let Query(query) = Query::try_from_uri(&head.uri).map_err(|it| Failure::new(400, it))?;
        // The listener has bounded it.
        let body = to_bytes(body, usize::MAX).await.map_err(|error| Failure::new(400, error))?;
        // A web page can make a browser send a form anywhere, but not these types.
        let is_json =
            |it: &String| MEDIA_TYPES.contains(&&**it) || it == "application/octet-stream";
        if !body.is_empty() && !media_types(&head.headers, header::CONTENT_TYPE).iter().all(is_json)
        {
            return Err(Failure::new(415, format!("send Content-Type: {}", MEDIA_TYPES[0])));
        }
        Ok(Self {
            node,
            caller: Caller::of(&head.extensions),
            deadline: Deadline::after_ms(TIMEOUT_MS),
            path: path.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            query,
            body,
        })
    }

    /// The path's subject, if it has one.
    pub(super) fn scope(&self) -> Option<&str> {
        self.path.get("subject").map(String::as_str)
    }

    pub(super) fn subject(&self) -> &str {
        self.scope().unwrap_or_default()
    }

    /// The path's version, if it has one.
    pub(super) fn version(&self) -> Result<Option<Which>, Failure> {
        Ok(self.path.get("version").map(|text| text.parse()).transpose()?)
    }

    pub(super) fn id(&self) -> Result<u32, Failure> {
        let text = self.path.get("id").map_or("", String::as_str);
        let unknown = |_| format!("there is no schema with the id {}", quoted(text));
        Ok(text.parse().map_err(|error| store::Code::NoSchema.because(unknown(error)))?)
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.parameter(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// The part of a list that `offset` and `limit` ask for. A negative limit is none.
    pub(super) fn page<T>(&self, all: impl IntoIterator<Item = T>) -> Result<Vec<T>, Failure> {
        let number = |name| {
            let parsed = self.parameter(name).map(str::parse::<i64>).transpose();
            let parsed = parsed.map_err(|_| Failure::new(400, format!("{name} must be a number")));
            parsed.map(|number| number.and_then(|number| usize::try_from(number).ok()))
        };
        let (offset, limit) = (number("offset")?, number("limit")?);
        Ok(all.into_iter().skip(offset.unwrap_or(0)).take(limit.unwrap_or(usize::MAX)).collect())
    }

    pub(super) fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        let body = self.body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.body);
        if !body.trim_ascii_start().starts_with(b"{") {
            return Err(Failure::new(400, "the request's body must be a JSON object"));
        }
        serde_json::from_slice(body).map_err(|error| {
            // The parser repeats a misplaced string, however long.
            let cause: String = error.to_string().chars().take(300).collect();
            Failure::new(400, format!("the request's body is not as expected: {cause}"))
        })
    }
}

/// Whether a field that Asof does not support asks for nothing: it is null, false, or has only
/// such things in it.
pub(super) fn is_blank(value: &RawValue) -> bool {
    use serde_json::Value;
    fn check(value: &Value) -> bool {
        match value {
            Value::Null | Value::Bool(false) => true,
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.values().all(check),
            _ => false,
        }
    }
    value.get().len() < 1024 && serde_json::from_str(value.get()).is_ok_and(|value| check(&value))
}
