//! Records going in and coming out. Invariant: null and empty stay distinct.

use std::sync::Arc;

use asof_proto::{Offset, batch::Header};
use bytes::Bytes;

/// A record to send. [`Record::default`] has a null key and a null value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Chooses the partition, as in Kafka's Java client. `None` is null.
    pub key: Option<Bytes>,
    /// `None` is null, which differs from empty.
    pub value: Option<Bytes>,
    /// Order and repeated keys are kept.
    pub headers: Vec<Header>,
    /// Milliseconds since the Unix epoch. `None` is the time of sending.
    pub timestamp: Option<i64>,
    /// The partition to write to, whatever the key.
    pub partition: Option<u32>,
}

impl Record {
    /// A record with this value and no key.
    pub fn new(value: impl Into<Bytes>) -> Self {
        Self { value: Some(value.into()), ..Self::default() }
    }

    /// Sets the key.
    #[must_use]
    pub fn key(self, key: impl Into<Bytes>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        self.headers.push(Header { key: key.into(), value: Some(value.into()) });
        self
    }

    /// Sets the timestamp, in milliseconds since the Unix epoch.
    #[must_use]
    pub fn timestamp(self, timestamp_ms: i64) -> Self {
        Self { timestamp: Some(timestamp_ms), ..self }
    }

    /// Sets the partition.
    #[must_use]
    pub fn partition(self, partition: u32) -> Self {
        Self { partition: Some(partition), ..self }
    }
}

/// A committed record at its permanent offset.
///
/// Its bytes are slices of the response that brought it, and keep all of that
/// in memory: copy what you mean to hold for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredRecord {
    /// The topic's name.
    pub topic: Arc<str>,
    /// The partition.
    pub partition: u32,
    /// The record's position in the partition.
    pub offset: Offset,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// `None` is null, which differs from empty.
    pub key: Option<Bytes>,
    /// `None` is null, which differs from empty.
    pub value: Option<Bytes>,
    /// The headers, in the order sent.
    pub headers: Vec<Header>,
    /// The partition was committed at least this far when the record was read.
    pub as_of: Offset,
}
