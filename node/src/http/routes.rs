//! Every route, and what each request passes on its way to one.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, Bytes, HttpBody},
    extract::{DefaultBodyLimit, Request, State},
    handler::Handler,
    http::{HeaderValue, Method, StatusCode, header},
    middleware::{self, Next},
    response::Response,
    routing::{self, MethodRouter},
};
use futures_util::StreamExt;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use super::{error, probes, refused};
use crate::{Node, access::Identify};

/// The paths that need no credentials.
const OPEN: &[&str] = &["/healthz", "/readyz"];
const MAX_BODY_BYTES: usize = 4 << 20;
/// Bytes of all requests' bodies that may be in memory.
const BODIES_BYTES: usize = 64 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A method, a path in axum's syntax, and their handler.
pub(crate) struct Route {
    method: Method,
    path: &'static str,
    handler: MethodRouter<Arc<Node>>,
}

macro_rules! constructors {
    ($($name:ident $method:ident),*) => {$(
        pub(crate) fn $name<T: 'static>(
            path: &'static str,
            handler: impl Handler<T, Arc<Node>>,
        ) -> Self {
            Self { method: Method::$method, path, handler: routing::$name(handler) }
        }
    )*};
}

impl Route {
    constructors!(get GET, post POST, put PUT, delete DELETE);
}

pub(super) fn all() -> Vec<Route> {
    let mut routes = Vec::new();
    routes.extend(probes::routes());
    routes.extend(super::console::routes());
    routes.extend(super::metrics::routes());
    routes.extend(super::registry::routes());
    routes
}

/// The method and path of everything that the HTTP listener serves.
pub fn http_routes() -> Vec<(String, &'static str)> {
    all().into_iter().map(|route| (route.method.to_string(), route.path)).collect()
}

pub(super) fn router(node: Arc<Node>) -> Router {
    let add = |router: Router<_>, route: Route| router.route(route.path, route.handler);
    (all().into_iter().fold(Router::new(), add))
        .fallback(async || error(StatusCode::NOT_FOUND, "nothing is served at this path"))
        .method_not_allowed_fallback(async || {
            error(StatusCode::METHOD_NOT_ALLOWED, "this path does not take this method")
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::from_fn_with_state(Arc::new(Semaphore::new(BODIES_BYTES)), bounded))
        .layer(Identify { node: node.clone(), open: OPEN, refuse: refused })
        .with_state(node)
}

async fn bounded(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    // Otherwise strangers could take up the room for bodies.
    let body = if OPEN.contains(&head.uri.path()) { Body::empty() } else { body };
    let mut response = match timeout(BODY_TIMEOUT, read(body, &room)).await {
        Ok(Ok((body, _held))) => next.run(Request::from_parts(head, body.into())).await,
        Ok(Err((status, message))) => error(status, message),
        Err(_) => error(StatusCode::REQUEST_TIMEOUT, "the request's body did not arrive in time"),
    };
    // Users' text in a response must not be taken for a page.
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Takes room only for bytes that have come, so that a promise of a large body holds none.
async fn read(
    body: Body,
    room: &Semaphore,
) -> Result<(Bytes, SemaphorePermit<'_>), (StatusCode, String)> {
    let too_large = || {
        let message = format!("a request's body may be at most {MAX_BODY_BYTES} bytes");
        (StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let reserve = |bytes: usize| {
        let message = "this node is reading too many requests; try again";
        (room.try_acquire_many(bytes as u32))
            .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, message.to_owned()))
    };
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let (mut bytes, mut held, mut chunks) =
        (Vec::new(), reserve(0)?, pin!(body.into_data_stream()));
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            (StatusCode::BAD_REQUEST, format!("cannot read the request's body: {error}"))
        })?;
        if bytes.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        held.merge(reserve(chunk.len())?);
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes.into(), held))
}
