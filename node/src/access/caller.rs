//! Who is calling, and what a request is about.

use std::{convert::Infallible, fmt};

use asof_proto::v1::ResourceType;
use axum::{
    extract::FromRequestParts,
    http::{Extensions, request::Parts},
};

/// Whom a request is served for. A front door obtains it, and the service layer judges by it.
#[derive(Clone, Debug)]
pub struct Caller(pub(super) Who);

#[derive(Clone, Debug)]
pub(super) enum Who {
    Anonymous,
    Node,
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

    /// The user's name, or a name that no user can have.
    pub fn principal(&self) -> &str {
        match &self.0 {
            Who::Anonymous => "anonymous",
            Who::Node => "asof",
        }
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

impl Resource<'_> {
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
            Self::Topic(name) => write!(f, "the topic {name:?}"),
            Self::Group(name) => write!(f, "the group {name:?}"),
            Self::TransactionalId(name) => write!(f, "the transactional id {name:?}"),
            Self::Subject(name) => write!(f, "the subject {name:?}"),
        }
    }
}
