//! Who is calling, and what a request is about.

use std::{convert::Infallible, fmt, sync::Arc};

use asof_proto::v1::ResourceType;
use axum::{
    extract::FromRequestParts,
    http::{Extensions, request::Parts},
};
use bytes::Bytes;

use crate::call::quoted;

pub(super) const ANONYMOUS: &str = "anonymous";
pub(super) const NODE: &str = "asof";

/// Whom a request is served for. A front door obtains it, and the service layer judges by it.
#[derive(Clone)]
pub struct Caller(pub(super) Who);

#[derive(Clone)]
pub(super) enum Who {
    Anonymous,
    Node,
    Admin(Arc<Login>),
    User(Arc<Login>),
}

pub(super) struct Login {
    pub user: String,
    /// The client's IP address.
    pub host: String,
    /// Of the credential that was shown. The login lasts while the user has it.
    pub stored_key: Bytes,
}

impl Caller {
    /// Has shown no credentials. May do everything if none are required, and otherwise nothing.
    pub const ANONYMOUS: Self = Self(Who::Anonymous);
    /// The node itself, at work of its own. May do everything.
    pub const NODE: Self = Self(Who::Node);

    /// The caller of a gRPC or HTTP request. One that was never identified is anonymous.
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or(Self::ANONYMOUS)
    }

    /// A gRPC request's caller, and its message.
    pub(crate) fn and<T>(request: tonic::Request<T>) -> (Self, T) {
        (Self::of(request.extensions()), request.into_inner())
    }

    /// The user's name, or a name that no user can have.
    pub fn principal(&self) -> &str {
        match &self.0 {
            Who::Anonymous => ANONYMOUS,
            Who::Node => NODE,
            Who::Admin(login) | Who::User(login) => &login.user,
        }
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Caller").field(&self.principal()).finish()
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::of(&parts.extensions))
    }
}

/// What a right applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource<'a> {
    /// The cluster as a whole.
    Cluster,
    /// A topic, by name.
    Topic(&'a str),
    /// A consumer group.
    Group(&'a str),
    /// A Kafka producer's transactional id.
    TransactionalId(&'a str),
    /// A subject of the schema registry.
    Subject(&'a str),
}

impl<'a> Resource<'a> {
    /// Empty for the cluster.
    pub(super) fn name(self) -> &'a str {
        match self {
            Self::Cluster => "",
            Self::Topic(name)
            | Self::Group(name)
            | Self::TransactionalId(name)
            | Self::Subject(name) => name,
        }
    }

    pub(crate) fn kind(self) -> ResourceType {
        match self {
            Self::Cluster => ResourceType::Cluster,
            Self::Topic(_) => ResourceType::Topic,
            Self::Group(_) => ResourceType::Group,
            Self::TransactionalId(_) => ResourceType::TransactionalId,
            Self::Subject(_) => ResourceType::Subject,
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => f.write_str("the cluster"),
            Self::Topic(name) => write!(f, "the topic {}", quoted(name)),
            Self::Group(name) => write!(f, "the group {}", quoted(name)),
            Self::TransactionalId(name) => write!(f, "the transactional id {}", quoted(name)),
            Self::Subject(name) => write!(f, "the subject {}", quoted(name)),
        }
    }
}
