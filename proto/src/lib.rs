//! What Asof's nodes and clients share: gRPC messages, identifiers, limits and
//! the record batch.
//!
//! This crate is implementation, and may change in any release. What is public is the `.proto`
//! files, and the few types that `asof-client` re-exports.

mod access;
pub mod batch;
mod codec;
pub mod consumer;
mod decision;
mod ids;
pub mod limits;
mod objection;
mod refusal;

pub use decision::{DECISION_HEADER, DECISIONS_TOPIC, DecisionId};
pub use ids::{GroupId, NodeId, Offset, TopicId};

/// The gRPC API, generated from `proto/asof/v1`.
#[allow(missing_docs, clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("asof.v1");

    /// The API's encoded `FileDescriptorSet`, for server reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
}
