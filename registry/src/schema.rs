//! A parsed schema of any format.
//!
//! Invariant: [`Schema::text`] and [`Schema::normalized`] parse again, to the same text.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::avro::Avro;
use crate::compat::Finding;
use crate::json::Json;
use crate::limits::{MAX_REFERENCES, MAX_SCHEMA_BYTES, MAX_TOTAL_BYTES, check_name};
use crate::protobuf::Protobuf;
use crate::{Format, PayloadError, SchemaError, wire};

const BOM: &str = "\u{feff}";

/// A schema that another refers to, directly or through others.
#[derive(Clone, Copy, Debug)]
pub struct Reference<'a> {
    /// An Avro full name, a Protobuf import path, or the URI in a `$ref`.
    pub name: &'a str,
    /// Its text, in the format of the schema that refers to it.
    pub text: &'a str,
}

/// A valid schema. Clones share it.
#[derive(Clone)]
pub struct Schema(Arc<Parsed>);

pub(crate) struct Parsed {
    pub text: String,
    pub normalized: String,
    pub model: Model,
}

pub(crate) enum Model {
    Avro(Avro),
    Protobuf(Protobuf),
    Json(Box<Json>),
}

impl Schema {
    /// Parses `text`, given every schema that it or its references refer to, in any order.
    ///
    /// A Protobuf schema is `.proto` text or a base64 `FileDescriptorProto`.
    pub fn parse(
        format: Format,
        text: &str,
        references: &[Reference<'_>],
    ) -> Result<Self, SchemaError> {
        let text = admit(text)?;
        let references = distinct(references)?;
        let referred: usize = references.iter().map(|reference| reference.text.len()).sum();
        let check_total = |text: &str| match referred + text.len() {
            total if total > MAX_TOTAL_BYTES => Err(SchemaError::new(format_args!(
                "the schema and its references take {total} bytes, over the limit of \
                 {MAX_TOTAL_BYTES}"
            ))),
            _ => Ok(()),
        };
        check_total(text)?;
        let parsed = match format {
            Format::Avro => Avro::parse(text, &references)?,
            Format::Protobuf => Protobuf::parse(text, &references)?,
            Format::Json => Json::parse(text, &references)?,
        };
        for stored in [&parsed.text, &parsed.normalized] {
            check_size("the schema's canonical form", stored)?;
            check_total(stored)?;
        }
        Ok(Self(Arc::new(parsed)))
    }

    /// The language it is written in.
    pub fn format(&self) -> Format {
        match self.0.model {
            Model::Avro(_) => Format::Avro,
            Model::Protobuf(_) => Format::Protobuf,
            Model::Json(_) => Format::Json,
        }
    }

    /// The canonical form, to store and return. Layout makes no difference to it.
    pub fn text(&self) -> &str {
        &self.0.text
    }

    /// The canonical form, with all that has no meaningful order sorted.
    pub fn normalized(&self) -> &str {
        &self.0.normalized
    }

    /// A Protobuf schema as a base64 `FileDescriptorProto`.
    pub fn serialized(&self) -> Option<String> {
        match &self.0.model {
            Model::Protobuf(protobuf) => Some(protobuf.serialized()),
            Model::Avro(_) | Model::Json(_) => None,
        }
    }

    /// Checks `body`, the part of a record that [`crate::unframe`] returns.
    pub fn validate(&self, body: &[u8]) -> Result<(), PayloadError> {
        match &self.0.model {
            Model::Avro(avro) => avro.validate(body),
            Model::Protobuf(protobuf) => protobuf.validate(body),
            Model::Json(json) => json.validate(body),
        }
    }

    /// Checks `body` and renders it as one line of JSON.
    pub fn decode(&self, body: &[u8]) -> Result<String, PayloadError> {
        match &self.0.model {
            Model::Avro(avro) => avro.decode(body),
            Model::Protobuf(protobuf) => protobuf.decode(body),
            Model::Json(json) => json.decode(body),
        }
    }

    /// Turns JSON into a valid record framed with `id`. Protobuf uses the file's first message.
    pub fn encode(&self, id: u32, json: &[u8]) -> Result<Vec<u8>, PayloadError> {
        self.encode_as(id, None, json)
    }

    /// Like [`Self::encode`], for the Protobuf message of this name, with or without its package.
    pub fn encode_message(
        &self,
        id: u32,
        message: &str,
        json: &[u8],
    ) -> Result<Vec<u8>, PayloadError> {
        self.encode_as(id, Some(message), json)
    }

    fn encode_as(
        &self,
        id: u32,
        message: Option<&str>,
        json: &[u8],
    ) -> Result<Vec<u8>, PayloadError> {
        let json = json.strip_prefix(BOM.as_bytes()).unwrap_or(json);
        let body = match (&self.0.model, message) {
            (Model::Protobuf(protobuf), _) => protobuf.encode(message, json)?,
            (_, Some(_)) => return Err(PayloadError::new("only Protobuf schemas have messages")),
            (Model::Avro(avro), None) => avro.encode(json)?,
            (Model::Json(_), None) => json.trim_ascii().to_vec(),
        };
        self.validate(&body)?;
        Ok([wire::header(id), body].concat())
    }

    /// What stops this schema from reading all that `writer` may write.
    pub(crate) fn reads(&self, writer: &Self) -> Vec<Finding> {
        match (&self.0.model, &writer.0.model) {
            (Model::Avro(reader), Model::Avro(writer)) => reader.reads(writer),
            (Model::Protobuf(reader), Model::Protobuf(writer)) => reader.reads(writer),
            (Model::Json(reader), Model::Json(writer)) => reader.reads(writer),
            _ => vec![Finding::new(
                "FORMAT_CHANGED",
                format_args!("the reader is {} and the writer {}", self.format(), writer.format()),
            )],
        }
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Schema").field(&self.format()).field(&self.text()).finish()
    }
}

pub(crate) fn check_size(what: &str, text: &str) -> Result<(), SchemaError> {
    if text.len() > MAX_SCHEMA_BYTES {
        return Err(SchemaError::new(format_args!(
            "{what} takes {} bytes, over the limit of {MAX_SCHEMA_BYTES}; split it into references",
            text.len()
        )));
    }
    Ok(())
}

fn admit(text: &str) -> Result<&str, SchemaError> {
    check_size("the schema", text)?;
    let text = text.strip_prefix(BOM).unwrap_or(text);
    if text.trim().is_empty() {
        return Err(SchemaError::new("the schema is empty"));
    }
    Ok(text)
}

/// The references in order of name, each once.
fn distinct<'a>(references: &[Reference<'a>]) -> Result<Vec<Reference<'a>>, SchemaError> {
    let mut texts = BTreeMap::new();
    for &Reference { name, text } in references {
        check_name(name)?;
        let text = admit(text).map_err(|error| error.in_reference(name))?;
        if texts.insert(name, text).is_some_and(|other| other != text) {
            return Err(SchemaError::new(format_args!(
                "two different schemas are referred to as {name}; use one version of it throughout"
            )));
        }
        if texts.len() > MAX_REFERENCES {
            return Err(SchemaError::new(format_args!(
                "the schema refers to more than the limit of {MAX_REFERENCES} others, counting \
                 references of references"
            )));
        }
    }
    Ok(texts.into_iter().map(|(name, text)| Reference { name, text }).collect())
}
