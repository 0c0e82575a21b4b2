//! Rust values and JSON as records in Confluent's framing, which other languages' serializers
//! share. Invariant: what does not match its schema is never encoded.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
};

use asof_registry::{Reference, limits::MAX_REFERENCES, unframe};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::Schema;
use crate::{Client, Error};

/// How many schemas a decoder keeps.
const CACHED_SCHEMAS: usize = 256;

fn invalid(error: impl ToString) -> Error {
    Error::InvalidInput(error.to_string())
}

/// Encodes values with one schema. Needs the `schemas` feature.
///
/// ```no_run
/// # use asof_client::{Client, Record};
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Order {
///     id: i64,
/// }
///
/// # async fn example(client: Client) -> Result<(), asof_client::Error> {
/// let value = client.encoder("orders-value", None).await?.encode(&Order { id: 17 })?;
/// let order: Order = client.decoder().decode(&value).await?;
/// client.producer("orders").open().await?.send(Record::new(value)).await.await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Encoder {
    id: u32,
    schema: asof_registry::Schema,
    message: Option<String>,
}

impl Encoder {
    /// Encodes this message of a Protobuf schema, rather than its first.
    #[must_use]
    pub fn message(self, name: impl Into<String>) -> Self {
        Self { message: Some(name.into()), ..self }
    }

    /// A record's value. `value` must serialise to JSON that matches the schema, or the error is
    /// [`Error::InvalidInput`].
    pub fn encode(&self, value: &impl Serialize) -> Result<Bytes, Error> {
        self.encode_json(&serde_json::to_vec(value).map_err(invalid)?)
    }

    /// A record's value, from JSON text.
    pub fn encode_json(&self, json: &[u8]) -> Result<Bytes, Error> {
        let encoded = match &self.message {
            Some(message) => self.schema.encode_message(self.id, message, json),
            None => self.schema.encode(self.id, json),
        };
        let mismatch = |error| invalid(format!("it does not match schema {}: {error}", self.id));
        encoded.map(Bytes::from).map_err(mismatch)
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder").field("id", &self.id).finish_non_exhaustive()
    }
}

/// Decodes each value with the schema that it was written with. Needs the `schemas` feature.
pub struct Decoder {
    client: Client,
    schemas: BTreeMap<u32, asof_registry::Schema>,
}

impl Decoder {
    /// A record's value as a `T`. Give `#[serde(default)]` to fields that older schemas lack.
    pub async fn decode<T: DeserializeOwned>(&mut self, value: &[u8]) -> Result<T, Error> {
        serde_json::from_str(&self.decode_json(value).await?).map_err(invalid)
    }

    /// A record's value as one line of JSON. Asks the cluster only for an id that is new to it.
    /// A value that has no schema id, or does not match it, is [`Error::InvalidInput`].
    pub async fn decode_json(&mut self, value: &[u8]) -> Result<String, Error> {
        let (id, body) = unframe(value).map_err(invalid)?;
        if !self.schemas.contains_key(&id) {
            let schema = self.client.compile(self.client.schema_by_id(id).await?.1).await?;
            if self.schemas.len() >= CACHED_SCHEMAS {
                self.schemas.pop_first();
            }
            self.schemas.insert(id, schema);
        }
        let decoded = self.schemas[&id].decode(body);
        decoded.map_err(|error| invalid(format!("it does not match schema {id}: {error}")))
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("ids", &self.schemas.keys()).finish_non_exhaustive()
    }
}

impl Client {
    /// An encoder for a version of a subject, or with `None`, for its latest at this moment.
    /// A topic's values belong to the subject `TOPIC-value`.
    pub async fn encoder(&self, subject: &str, version: Option<u32>) -> Result<Encoder, Error> {
        let (version, schema) = self.schema(subject, version).await?;
        Ok(Encoder { id: version.id, schema: self.compile(schema).await?, message: None })
    }

    /// A decoder for the records of any topic.
    pub fn decoder(&self) -> Decoder {
        Decoder { client: self.clone(), schemas: BTreeMap::new() }
    }

    /// Fetches what a registered schema refers to, and parses it.
    async fn compile(&self, schema: Schema) -> Result<asof_registry::Schema, Error> {
        let (mut texts, mut waiting) = (BTreeMap::new(), schema.references);
        while let Some(reference) = waiting.pop().filter(|_| texts.len() <= MAX_REFERENCES) {
            if let Entry::Vacant(entry) = texts.entry((reference.name, reference.id)) {
                let (_, used) = self.schema_by_id(reference.id).await?;
                waiting.extend(used.references);
                entry.insert(used.text);
            }
        }
        let parse = move || {
            let references = texts.iter().map(|((name, _), text)| Reference { name, text });
            let format = schema.format.parse().map_err(invalid)?;
            asof_registry::Schema::parse(format, &schema.text, &references.collect::<Vec<_>>())
                .map_err(invalid)
        };
        tokio::task::spawn_blocking(parse).await.map_err(invalid)?
    }
}
