//! Schema parsing, compatibility and validation, without I/O.
//!
//! A [`Schema`] is Avro, Protobuf or JSON Schema text, parsed together with the schemas it refers
//! to. [`check`] says whether it may follow earlier versions, and [`Schema::validate`] whether a
//! record obeys it. The rules are in `docs/schema-rules.md`.
//!
//! Invariant: no input makes this crate panic, overflow a 2 MiB stack, or open a file or a URL.
//! Everything is held to [`limits`] before a library sees it.
//!
//! This crate is implementation, and may change in any release.

mod avro;
mod compat;
mod error;
mod graph;
mod json;
mod json_text;
pub mod limits;
mod names;
mod protobuf;
mod schema;
pub mod store;
mod wire;

pub use compat::{Direction, Incompatibility, check};
pub use error::{PayloadError, SchemaError};
pub use json_text::json_nests_within;
pub use names::{Format, Level, UnknownName};
pub use schema::{Reference, Schema};
pub use wire::unframe;
