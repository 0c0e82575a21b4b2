//! Kafka's wire format, for both ends of a connection. No I/O.
//!
//! Invariant: no input makes a decoder panic, or allocate by a number that it has only been
//! told. What is advertised is what is declared in [`ApiKey`], and nothing else decodes.
//!
//! That is why the `kafka-protocol` crate serves only as the tests' second opinion: its decoders
//! allocate whatever a length claims.
//!
//! Each request has a module with a `Request` and a `Response`, whose fields have the names
//! of Kafka's protocol guide. A field that a version lacks is not sent, and decodes to its
//! default. Tagged fields that are not declared are skipped.
//!
//! This crate is implementation, and may change in any release.
//!
//! ```
//! use asof_kafka::{AnyRequest, decode_request, encode_request, metadata};
//!
//! let request = metadata::Request { topics: None, ..Default::default() };
//! let frame = encode_request(&request, 12, 7, "example").into_bytes();
//! let (header, decoded) = decode_request(frame.slice(4..))?;
//! assert_eq!((header.correlation_id, decoded), (7, AnyRequest::Metadata(request)));
//! # Ok::<(), asof_kafka::DecodeError>(())
//! ```

mod api;
mod code;
mod frame;
mod messages;
pub mod sample;
mod values;
mod wire;

pub use api::{AnyRequest, ApiKey, Request, Visitor};
pub use code::ErrorCode;
pub use frame::{
    Header, MAX_REQUEST_BYTES, MAX_REQUEST_ELEMENTS, decode_request, decode_response,
    encode_request, encode_response, request_bytes,
};
pub use messages::{
    access::*, admin::*, cluster::*, consumers::*, groups::*, offsets::*, operations::*,
    records::*, transactions::*,
};
pub use values::{Float, Secret};
pub use wire::{DecodeError, Frame, Uuid};
