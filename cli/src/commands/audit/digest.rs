//! The SHA-256 of a run of a partition's records. No I/O.
//!
//! Invariant: it covers all that a reader can see of each record, with every length, so no two
//! histories share their input. It covers nothing of how they are batched, compressed or stored.

use asof_client::{Header, Offset};
use sha2::{Digest as _, Sha256};

const DOMAIN: &[u8] = b"asof audit checkpoint 1";
/// In place of a length.
const NULL: u64 = u64::MAX;

pub struct Digest(Sha256);

impl Digest {
    pub fn new(topic: &str, partition: u32) -> Self {
        let mut digest = Self(Sha256::new());
        digest.field(Some(DOMAIN));
        digest.field(Some(topic.as_bytes()));
        digest.number(partition.into());
        digest
    }

    pub fn add(
        &mut self,
        offset: Offset,
        timestamp: i64,
        [key, value]: [Option<&[u8]>; 2],
        headers: &[Header],
    ) {
        self.number(offset.0);
        self.number(timestamp.cast_unsigned());
        self.field(key);
        self.field(value);
        self.number(headers.len() as u64);
        for header in headers {
            self.field(Some(&header.key));
            self.field(header.value.as_deref());
        }
    }

    /// In lower-case hexadecimal.
    pub fn finish(self) -> String {
        format!("{:x}", self.0.finalize())
    }

    fn number(&mut self, number: u64) {
        self.0.update(number.to_be_bytes());
    }

    fn field(&mut self, bytes: Option<&[u8]>) {
        self.number(bytes.map_or(NULL, |bytes| bytes.len() as u64));
        self.0.update(bytes.unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn of(offset: u64, time: i64, fields: [Option<&str>; 2], header: Option<&str>) -> String {
        let mut digest = Digest::new("t", 0);
        let header = header.map(|key| Header { key: key.to_owned().into(), value: None });
        let fields = fields.map(|field| field.map(str::as_bytes));
        digest.add(Offset(offset), time, fields, header.as_slice());
        digest.finish()
    }

    #[test]
    fn every_part_of_a_record_counts() {
        let digests = [
            of(0, 0, [Some("a"), Some("b")], None),
            of(1, 0, [Some("a"), Some("b")], None),
            of(0, 1, [Some("a"), Some("b")], None),
            of(0, 0, [Some("ab"), Some("")], None),
            of(0, 0, [Some("ab"), None], None),
            of(0, 0, [Some("a"), Some("b")], Some("")),
            Digest::new("t", 0).finish(),
            Digest::new("t", 1).finish(),
            Digest::new("u", 0).finish(),
        ];
        assert_eq!(BTreeSet::from_iter(&digests).len(), digests.len());
    }

    /// Checkpoints are kept for years. This one was computed apart, by the recipe in the manual.
    #[test]
    fn the_recipe_does_not_change() {
        assert_eq!(
            of(7, -1, [None, Some("v")], Some("h")),
            "504fb22c727ccbb4ba21ecd08ca3cfefccefa70ac1c08cce722e7ec9dbf541f0"
        );
    }
}
