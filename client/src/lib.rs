//! The async client for Asof, a Raft-replicated log. It runs on tokio.
//!
//! ```no_run
//! use asof_client::{Client, NewTopic, Outcome, Record, Stop};
//! use futures_util::TryStreamExt;
//!
//! # async fn example() -> Result<(), asof_client::Error> {
//! let client = Client::new(["127.0.0.1:7400"])?;
//! client.create_topic(NewTopic::new("orders")).await?;
//!
//! let producer = client.producer("orders").open().await?;
//! let receipt = producer.send(Record::new("paid").key("order-17")).await;
//! match receipt.await {
//!     Outcome::Committed { offset, .. } => println!("at offset {offset}"),
//!     Outcome::Refused(refusal) => println!("not written, and never will be: {refusal}"),
//!     Outcome::Unknown(token) => println!("settled as {:?}", client.settle(&token).await?),
//! }
//!
//! let mut reader = client.reader("orders", 0).until(Stop::End).open().await?;
//! while let Some(record) = reader.try_next().await? {
//!     println!("{}: {:?}", record.offset, record.value);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! - [`Client`] finds a live node, manages topics, and reports offsets and status.
//! - [`Producer`] writes. Every record ends in one of the three [`Outcome`]s,
//!   and retries never duplicate or reorder.
//! - [`Producer::append_at`] writes only at an expected offset, and [`Client::claim`] fences
//!   other writers.
//! - [`Publisher`] writes typed events as JSON, and has them mirrored to an audit trail.
//! - [`Reader`] is a stream of one partition's records that carries on across failover.
//! - [`Consumer`] shares topics with the other members of a group, which remembers its place.
//! - [`Worker`] consumes, processes and emits, with one decision for each input.
//! - [`Client::register_schema`] and its kin use the schema registry. The `schemas` feature adds
//!   `Encoder` and `Decoder`, between serde types and Avro, Protobuf or JSON Schema.
//!
//! # Failure
//!
//! A call tries every node that the client knows, until it has gone the client's
//! [timeout](ClientBuilder::timeout) without progress. Its [`Error`] then says whether anything may
//! have changed. A call that only reads never ends in [`Error::Unknown`]. Dropping the future of
//! one that changes something leaves its outcome unknown.
//!
//! # Compatibility
//!
//! Whatever these pages show keeps working in later releases. They name types of four other
//! libraries: `bytes` 1, `serde` 1, `tracing` 0.1 and the `Stream` of `futures` 0.3.

mod access;
mod call;
mod claim;
mod client;
mod connection;
mod consumer;
mod cuts;
mod decision;
mod error;
mod group;
mod lineage;
mod login;
mod nodes;
mod objection;
mod offsets;
mod pointer;
mod producer;
mod publisher;
mod reader;
mod record;
mod restore;
mod schemas;
mod settle;
mod status;
mod topics;
#[cfg(feature = "trace-context")]
mod trace;
mod worker;

pub use access::{Acl, Operation, Quota, ResourceType, User};
pub use asof_proto::{
    DecisionId, NodeId, Offset, TopicId,
    batch::{Compression, GapKind, Header, partition_for_key},
};
pub use bytes::Bytes;
pub use claim::Claim;
pub use client::{Client, ClientBuilder};
pub use consumer::{Consumer, ConsumerBuilder, Event};
pub use cuts::Cut;
pub use decision::{Decision, DecisionKind, DecisionPage, Origin, Placed, Span};
pub use error::{Error, Reason, Refusal};
pub use group::{Group, GroupDescription, GroupMember, GroupProgress, GroupState};
pub use lineage::{Cause, Decider, Sample, Step, WhyLimits};
pub use nodes::{Layout, Move, NodeInfo, NodeState, Refounding};
pub use offsets::PartitionOffsets;
pub use pointer::Pointer;
pub use producer::{Outcome, Producer, ProducerBuilder, Receipt};
pub use publisher::{PublishError, Published, Publisher};
#[doc(hidden)]
pub use reader::Batches;
pub use reader::{Gap, Item, Reader, ReaderBuilder, Start, Stop};
pub use record::{Record, StoredRecord};
#[cfg(feature = "schemas")]
pub use schemas::{Decoder, Encoder};
pub use schemas::{
    RegistryExport, Schema, SchemaCheck, SchemaReference, SchemaSettings, SubjectVersion,
};
pub use settle::{Settlement, Token, TokenRun};
pub use status::{
    AuditLag, ClusterStatus, NodeStatus, NodeVerification, PartitionStatus, ReplicaState,
    ReplicaStatus,
};
pub use topics::{NewTopic, Route, Topic, TopicChange, TopicDescription};
pub use worker::{Verdict, Window, Worker, WorkerBuilder};
