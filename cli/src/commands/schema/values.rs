//! How `produce` and `consume` use a topic's schema.
//!
//! Invariant: whole records (`--json`, `--format records`) are converted only when asked, so
//! that by default any record survives the trip from one command to the other.

use asof_client::{Client, Decoder, Encoder, Error, Reason, StoredRecord, Topic};

use crate::{failure::Failure, output::say};

fn is_validated(topic: &Topic) -> bool {
    topic.settings.get("schema.validation").is_some_and(|value| value != "none")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Schemas")]
pub struct Encoding {
    /// Encode each value, which is JSON, with the latest schema of the subject TOPIC-value
    /// [default for lines, if the topic has schema.validation]
    #[arg(long)]
    schema: bool,

    /// Encode with this version instead of the latest
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    schema_version: Option<u32>,

    /// Encode as this Protobuf message instead of the schema's first
    #[arg(long, value_name = "NAME")]
    message: Option<String>,

    /// Send values as they are
    #[arg(long, conflicts_with_all = ["schema", "schema_version", "message"])]
    raw: bool,
}

impl Encoding {
    /// `None` if values are to go as they are.
    pub async fn encoder(
        &self,
        client: &Client,
        topic: &Topic,
        takes_records: bool,
    ) -> Result<Option<Encoder>, Failure> {
        let is_asked = self.schema || self.schema_version.is_some() || self.message.is_some();
        if !is_asked && (self.raw || takes_records || !is_validated(topic)) {
            return Ok(None);
        }
        let subject = format!("{}-value", topic.name);
        let encoder = client.encoder(&subject, self.schema_version).await.map_err(|error| {
            let note = format!("Values are encoded with a schema of the subject {subject}.");
            Failure::from(error)
                .note(note)
                .note("`asof schema register` adds one; --raw uses none.")
        })?;
        Ok(Some(self.message.iter().fold(encoder, Encoder::message)))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Schemas")]
pub struct Decoding {
    /// Print each value as JSON, decoded with the schema that it names, and stop at one that has
    /// none [default without --json, if the topic has schema.validation, but without stopping]
    #[arg(long)]
    schema: bool,

    /// Print values as they are
    #[arg(long, conflicts_with = "schema")]
    raw: bool,
}

/// Turns values into JSON, if that is wanted.
pub struct Values {
    decoder: Option<Decoder>,
    is_strict: bool,
    /// An audit entry keeps its payload's line breaks, between which a sender could forge another.
    joins_lines: bool,
    has_warned: bool,
}

impl Decoding {
    pub fn values(&self, client: &Client, topic: &Topic, prints_records: bool) -> Values {
        let decodes = self.schema || (!self.raw && !prints_records && is_validated(topic));
        Values {
            decoder: decodes.then(|| client.decoder()),
            is_strict: self.schema,
            joins_lines: topic.is_trail && !self.raw && !prints_records,
            has_warned: false,
        }
    }
}

impl Values {
    pub async fn decode(&mut self, mut record: StoredRecord) -> Result<StoredRecord, Failure> {
        let is_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
        if self.joins_lines
            && let Some(value) = record.value.as_mut().filter(|it| it.iter().any(is_break))
        {
            *value = value.iter().map(|byte| if is_break(byte) { b' ' } else { *byte }).collect();
        }
        let (Some(decoder), Some(value)) = (&mut self.decoder, &record.value) else {
            return Ok(record);
        };
        let error = match decoder.decode_json(value).await {
            Ok(json) => {
                record.value = Some(json.into());
                return Ok(record);
            }
            Err(error) => error,
        };
        let StoredRecord { topic, partition, offset, .. } = &record;
        let trouble = format!("cannot decode offset {offset} of {topic}/{partition}: {error}");
        let hint = "--raw prints values as they are.";
        if !matches!(error, Error::InvalidInput(_)) && error.reason() != Some(Reason::UnknownSchema)
        {
            return Err(
                Failure::from(error).note(format!("Stopped before offset {offset}. {hint}"))
            );
        }
        if self.is_strict {
            return Err(Failure::other(trouble).note(hint));
        }
        // It may be from before the topic had schema.validation.
        if !std::mem::replace(&mut self.has_warned, true) {
            say(format_args!("warning: {trouble}; such values are printed as they are"));
        }
        Ok(record)
    }
}
