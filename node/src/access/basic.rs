//! HTTP's Basic scheme, which identifies the callers of both gRPC and HTTP.
//!
//! Invariant: on a node that requires credentials, nothing but a health check gets past
//! [`Identify`] without them, whatever its path. So a handler that forgot to ask for a right
//! would still serve no stranger, and no stranger's body is read.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use asof_proto::v1::{Reason, Refusal};
use axum::http::{Request, Response, header::AUTHORIZATION, request::Parts};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::{BoxFuture, Either};
use tower::{Layer, Service};

use super::{Caller, Seat};
use crate::Node;

pub(super) fn unauthenticated() -> Refusal {
    let message = "this cluster needs a user and a password: see --user and --password-file";
    Refusal::new(Reason::Unauthenticated, message)
}

fn credentials(head: &Parts) -> Option<(String, String)> {
    let (scheme, encoded) = head.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (user.to_owned(), password.to_owned()))
}

/// A layer that gives each request its [`Caller`]. It finds the connection's [`Seat`] among
/// the request's extensions. `B` is the body of a response.
pub(crate) struct Identify<B> {
    pub node: Arc<Node>,
    /// The paths that anyone may ask for.
    pub open: &'static [&'static str],
    pub refuse: fn(Refusal) -> Response<B>,
}

impl<B> Clone for Identify<B> {
    fn clone(&self) -> Self {
        Self { node: self.node.clone(), ..*self }
    }
}

impl<S, B> Layer<S> for Identify<B> {
    type Service = Identifying<S, B>;

    fn layer(&self, inner: S) -> Self::Service {
        Identifying(self.clone(), inner)
    }
}

pub(crate) struct Identifying<S, B>(Identify<B>, S);

impl<S: Clone, B> Clone for Identifying<S, B> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<S, B: 'static, In: Send + 'static> Service<Request<In>> for Identifying<S, B>
where
    S: Service<Request<In>, Response = Response<B>, Future: Send> + Clone + Send + 'static,
{
    type Response = Response<B>;
    type Error = S::Error;
    type Future = Either<S::Future, BoxFuture<'static, Result<Response<B>, S::Error>>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.1.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        if !self.0.node.requires_credentials() || self.0.open.contains(&request.uri().path()) {
            return Either::Left(self.1.call(request));
        }
        // The service that was found ready is the one to call.
        let spare = self.clone();
        let Self(Identify { node, refuse, .. }, mut inner) = std::mem::replace(self, spare);
        Either::Right(Box::pin(async move {
            let (mut head, body) = request.into_parts();
            match identify(&node, &head).await {
                Ok(caller) => {
                    head.headers.remove(AUTHORIZATION);
                    head.extensions.insert(caller);
                    inner.call(Request::from_parts(head, body)).await
                }
                Err(refusal) => Ok(refuse(refusal)),
            }
        }))
    }
}

async fn identify(node: &Node, head: &Parts) -> Result<Caller, Refusal> {
    let seat = head.extensions.get::<Arc<Seat>>().ok_or_else(unauthenticated)?;
    let (user, password) = credentials(head).ok_or_else(unauthenticated)?;
    node.log_in(seat, &user, &password).await
}
