//! Turns input into records, on a thread of its own.
//!
//! Invariant: what has been read is handed over before waiting for more, and
//! nothing after a bad line is handed over at all.

use std::{borrow::Cow, collections::BTreeMap, io::Read};

use asof_client::{Encoder, Record};
use bytes::Bytes;
use serde_json::value::RawValue;
use tokio::sync::mpsc;

use super::lines::{LineError, Lines};
use crate::{
    commands::record_json::{self, Format},
    failure::Failure,
};

const CHUNK_RECORDS: usize = 4096;
/// JSON may spell one byte with six, as `\u0000`.
const JSON_EXPANSION: usize = 6;

pub struct Parser {
    /// For values that are JSON, and are to be sent in a schema's encoding.
    pub encoder: Option<Encoder>,
    pub format: Format,
    pub key_field: Option<String>,
    /// The partition for every record, if one was asked for.
    pub partition: Option<u32>,
    pub partitions: u32,
    pub max_message_bytes: usize,
}

#[derive(Default)]
pub struct Chunk {
    /// With their line numbers, counted from 1.
    pub records: Vec<(u64, Record)>,
    pub blank_lines: u64,
    pub position_bytes: u64,
}

impl Parser {
    /// Reads until the input ends, a line is bad, or nobody takes the chunks.
    pub fn run(self, input: impl Read, chunks: &mpsc::Sender<Result<Chunk, Failure>>) {
        let max_line_bytes = match self.format {
            Format::Lines => self.max_message_bytes,
            Format::Records => self.max_message_bytes * JSON_EXPANSION + 4096,
        };
        let mut lines = Lines::new(input, max_line_bytes);
        let mut number = 1;
        loop {
            let mut chunk = Chunk::default();
            let more = self.fill(&mut lines, &mut number, &mut chunk);
            chunk.position_bytes = lines.position_bytes;
            if chunks.blocking_send(Ok(chunk)).is_err() {
                return;
            }
            match more {
                Ok(true) => {}
                Ok(false) => return,
                Err(failure) => return drop(chunks.blocking_send(Err(failure))),
            }
        }
    }

    /// Returns whether there may be more.
    fn fill(
        &self,
        lines: &mut Lines<impl Read>,
        number: &mut u64,
        chunk: &mut Chunk,
    ) -> Result<bool, Failure> {
        while chunk.records.len() < CHUNK_RECORDS {
            let Some(line) = lines.next_buffered().map_err(|it| self.explain(*number, it))? else {
                if !chunk.records.is_empty() {
                    break;
                }
                if !lines.fill().map_err(|error| self.explain(*number, error))? {
                    return Ok(false);
                }
                continue;
            };
            match self.parse(line) {
                Ok(Some(record)) => chunk.records.push((*number, self.encode(*number, record)?)),
                Ok(None) => chunk.blank_lines += 1,
                Err(why) => return Err(Failure::other(format!("line {number}: {why}"))),
            }
            *number += 1;
        }
        Ok(true)
    }

    /// `None` for a blank line. Spaces are a value like any other, except where JSON is due.
    fn parse(&self, line: Bytes) -> Result<Option<Record>, String> {
        let is_json =
            self.format == Format::Records || self.key_field.is_some() || self.encoder.is_some();
        if line.is_empty() || (is_json && line.trim_ascii().is_empty()) {
            return Ok(None);
        }
        let mut record = match self.format {
            Format::Records => record_json::parse(&line)?,
            Format::Lines => {
                let key = self.key_field.as_ref().map(|field| key_in(&line, field)).transpose()?;
                let mut record = Record::new(line);
                record.key = key.flatten();
                record
            }
        };
        // Keyless records that shared a partition share one again, which keeps their order.
        let source = record.partition.filter(|_| record.key.is_none());
        record.partition = self.partition.or(source.map(|source| source % self.partitions));
        Ok(Some(record))
    }

    fn encode(&self, number: u64, mut record: Record) -> Result<Record, Failure> {
        if let (Some(encoder), Some(json)) = (&self.encoder, &record.value) {
            let refused = |why| Failure::refused(format!("line {number} was refused: {why}"));
            record.value = Some(encoder.encode_json(json).map_err(refused)?);
        }
        Ok(record)
    }

    fn explain(&self, number: u64, error: LineError) -> Failure {
        match error {
            LineError::TooLong => Failure::refused(format!(
                "line {number} is too large: the topic's max.message.bytes is {}",
                self.max_message_bytes
            )),
            LineError::Wide(encoding) => Failure::other(format!(
                "the input is {encoding} text; convert it first: iconv -f {encoding} -t UTF-8"
            )),
            LineError::BareCarriageReturns => Failure::other(
                r"the input's lines end in CR, not LF or CRLF; convert it first: tr '\r' '\n'",
            ),
            LineError::Read(error) => Failure::other(format!("cannot read line {number}: {error}")),
        }
    }
}

/// A string's text, or a number or boolean exactly as it is written. JSON's null is no key.
fn key_in(line: &[u8], field: &str) -> Result<Option<Bytes>, String> {
    let object: BTreeMap<Cow<str>, &RawValue> = record_json::parse_object(line)
        .map_err(|why| format!("--key-field needs JSON, but {why}"))?;
    let text = object.get(field).ok_or_else(|| format!("it has no field {field:?}"))?.get();
    match text.as_bytes().first() {
        Some(b'n') => Ok(None),
        Some(b'{' | b'[') => Err(format!("the field {field:?} is not a string or a number")),
        Some(b'"') => match serde_json::from_str::<String>(text) {
            Ok(key) => Ok(Some(key.into())),
            Err(_) => Err(format!("the field {field:?} is not valid Unicode")),
        },
        _ => Ok(Some(Bytes::copy_from_slice(text.as_bytes()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_fields_text() {
        for (line, key) in [
            (r#"{"id":"caf\u00e9"}"#, Some("café")),
            (
                r#" {"x":{"id":1}, "id" : 123456789012345678901234567890 }"#,
                Some("123456789012345678901234567890"),
            ),
            (r#"{"id":1.50}"#, Some("1.50")),
            (r#"{"id":""}"#, Some("")),
            (r#"{"id":null}"#, None),
        ] {
            assert_eq!(key_in(line.as_bytes(), "id"), Ok(key.map(Bytes::from)));
        }
        for line in [r#"{"ID":1}"#, r#"{"id":[1]}"#, "[1]", r#"{"id":1"#, r#"{"id":1} x"#, "id,1"] {
            assert!(key_in(line.as_bytes(), "id").is_err(), "{line}");
        }
    }
}
