//! The batches of Kafka's transactions, and the markers that end them.

use bytes::Bytes;

use super::{
    Batch, BatchBuilder, BatchError, CONTROL_BIT, Compression, Record, Stamp, TRANSACTIONAL_BIT,
    at, field, put, sign,
};

/// A marker's key is a version and a type, and its value a version and a coordinator's epoch.
const ABORT_KEY: &[u8] = &[0, 0, 0, 0];
const COMMIT_KEY: &[u8] = &[0, 0, 0, 1];
const VALUE: &[u8] = &[0; 6];

/// The end of a producer's transaction in one partition. It takes one offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    /// The producer's id.
    pub producer: i64,
    /// The lowest epoch with which the producer may write after it.
    pub epoch: i16,
    /// Whether the transaction committed.
    pub is_commit: bool,
}

impl Marker {
    /// The control batch that holds it.
    pub fn into_batch(self, timestamp: i64) -> Result<Batch, BatchError> {
        let key = Bytes::from_static(if self.is_commit { COMMIT_KEY } else { ABORT_KEY });
        let (key, value) = (Some(key), Some(Bytes::from_static(VALUE)));
        let mut builder = BatchBuilder::new();
        builder.push(&Record { timestamp, key, value, headers: Vec::new() });
        let stamp = Stamp { id: self.producer, epoch: self.epoch, sequence: -1 };
        let batch = builder.finish(Compression::None, Some(stamp))?;
        Ok(batch.with_attributes(TRANSACTIONAL_BIT | CONTROL_BIT))
    }
}

impl Batch {
    /// A copy of the batch that is part of its producer's transaction, with a fresh checksum.
    #[must_use]
    pub fn in_transaction(&self) -> Self {
        self.with_attributes(TRANSACTIONAL_BIT)
    }

    /// A copy of the batch that is part of no transaction and has no producer.
    #[must_use]
    pub fn outside_transaction(&self) -> Self {
        let mut bytes = self.bytes.to_vec();
        let attributes = u16::from_be_bytes(field(&bytes, at::ATTRIBUTES)) & !TRANSACTIONAL_BIT;
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        sign(&mut bytes, None);
        Self { bytes: bytes.into(), compression: self.compression }
    }

    /// The marker that the batch holds, if it is a control batch.
    pub fn marker(&self) -> Option<Marker> {
        let Stamp { id: producer, epoch, .. } = self.stamp().filter(|_| self.is_control())?;
        let (_, record) = self.records().ok()?.next()?.ok()?;
        let is_commit = match record.key.as_deref()? {
            COMMIT_KEY => true,
            ABORT_KEY => false,
            _ => return None,
        };
        Some(Marker { producer, epoch, is_commit })
    }

    fn with_attributes(&self, bits: u16) -> Self {
        let mut bytes = self.bytes.to_vec();
        let attributes = u16::from_be_bytes(field(&bytes, at::ATTRIBUTES)) | bits;
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        sign(&mut bytes, self.stamp());
        Self { bytes: bytes.into(), compression: self.compression }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_is_a_valid_batch_of_one_offset() {
        for is_commit in [false, true] {
            let marker = Marker { producer: 7, epoch: 3, is_commit };
            let batch = marker.into_batch(1000).unwrap();
            assert!(batch.is_control() && batch.is_transactional());
            assert_eq!((batch.validate(), batch.count()), (Ok(1000), 1));
            assert_eq!(batch.marker(), Some(marker));
        }
    }
}
