//! Schemas and subjects, as the API shows them. Plain data, with no I/O.

use asof_proto::v1;
use serde::{Deserialize, Serialize};

/// A schema's text, and what it refers to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    /// `AVRO`, `PROTOBUF` or `JSON`.
    pub format: String,
    /// The schema itself.
    pub text: String,
    /// The registered schemas that it uses.
    pub references: Vec<SchemaReference>,
}

impl Schema {
    fn new(format: &str, text: impl Into<String>) -> Self {
        Self { format: format.to_owned(), text: text.into(), references: Vec::new() }
    }

    /// An Avro schema.
    pub fn avro(text: impl Into<String>) -> Self {
        Self::new("AVRO", text)
    }

    /// The text of a `.proto` file.
    pub fn protobuf(text: impl Into<String>) -> Self {
        Self::new("PROTOBUF", text)
    }

    /// A JSON Schema.
    pub fn json(text: impl Into<String>) -> Self {
        Self::new("JSON", text)
    }

    /// Says that `name` means a version of `subject`, or with `None`, its latest.
    #[must_use]
    pub fn reference(mut self, name: &str, subject: &str, version: Option<u32>) -> Self {
        let (name, subject, version) = (name.to_owned(), subject.to_owned(), version.unwrap_or(0));
        self.references.push(SchemaReference { name, subject, version, id: 0 });
        self
    }

    pub(super) fn from_wire(v1::Schema { format, text, references }: v1::Schema) -> Self {
        let reference = |v1::SchemaReference { name, subject, version, id }| SchemaReference {
            name,
            subject,
            version,
            id,
        };
        Self { format, text, references: references.into_iter().map(reference).collect() }
    }

    pub(super) fn to_wire(&self) -> v1::Schema {
        let Self { format, text, references } = self.clone();
        let reference = |SchemaReference { name, subject, version, .. }| v1::SchemaReference {
            name,
            subject,
            version,
            id: 0,
        };
        v1::Schema { format, text, references: references.into_iter().map(reference).collect() }
    }
}

/// One schema's use of another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SchemaReference {
    /// An Avro type's full name, a `.proto` import's path, or a JSON `$ref`'s URI.
    pub name: String,
    /// The subject that holds it.
    pub subject: String,
    /// Its version there. In a schema that is not registered yet, 0 is the latest.
    pub version: u32,
    /// Its id, or 0 in a schema that is not registered yet.
    pub id: u32,
}

/// One version of a subject.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SubjectVersion {
    /// The subject. A topic's values belong to `TOPIC-value`.
    pub subject: String,
    /// Its number within the subject.
    pub version: u32,
    /// The id of its schema, which records carry.
    pub id: u32,
    /// `AVRO`, `PROTOBUF` or `JSON`.
    pub format: String,
    /// Whether it is soft-deleted.
    pub deleted: bool,
}

impl SubjectVersion {
    pub(super) fn from_wire(version: v1::SubjectVersion) -> Self {
        let v1::SubjectVersion { subject, version, id, format, deleted } = version;
        Self { subject, version, id, format, deleted }
    }
}

/// How a schema stands to a subject.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SchemaCheck {
    /// The compatibility level that applies to the subject.
    pub level: String,
    /// Each names a version, a field and a rule.
    pub incompatibilities: Vec<String>,
    /// The version that has this schema already.
    pub existing: Option<SubjectVersion>,
}

impl SchemaCheck {
    /// Whether registering it would pass: it is compatible, or there already.
    pub fn passes(&self) -> bool {
        self.incompatibilities.is_empty() || self.existing.is_some()
    }
}

/// The settings of a subject or of the whole registry. `None` is not set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SchemaSettings {
    /// `NONE`, or `BACKWARD`, `FORWARD` or `FULL` with or without `_TRANSITIVE`.
    pub level: Option<String>,
    /// Whether schemas are normalised before they are stored or looked up.
    pub normalize: Option<bool>,
    /// `READWRITE`, `READONLY` or `IMPORT`.
    pub mode: Option<String>,
}

impl SchemaSettings {
    pub(super) fn from_wire(
        v1::SchemaSettings { level, normalize, mode }: v1::SchemaSettings,
    ) -> Self {
        Self { level, normalize, mode }
    }

    pub(super) fn to_wire(&self) -> v1::SchemaSettings {
        let Self { level, normalize, mode } = self.clone();
        v1::SchemaSettings { level, normalize, mode }
    }
}
