//! Avro, as a table of types that refer to each other by index.
//!
//! apache-avro judges a schema's grammar. The rest walks this table, because that library follows
//! defaults and records without bound, builds every value it reads, and cannot name the field that
//! breaks compatibility.

mod compat;
mod parse;
mod print;
mod read;
mod write;

use std::collections::BTreeMap;

use serde_json::Value;

/// A position in [`Avro::types`].
type TypeId = usize;

pub(crate) struct Avro {
    types: Vec<Type>,
    root: TypeId,
}

enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes(Option<Decimal>),
    String,
    Array(TypeId),
    Map(TypeId),
    /// `tagged` if two branches look alike in JSON, which then has to name the branch.
    Union {
        branches: Vec<TypeId>,
        tagged: bool,
    },
    Record(Name, Vec<Field>),
    Enum {
        name: Name,
        symbols: Vec<String>,
        positions: BTreeMap<String, usize>,
        has_default: bool,
    },
    Fixed {
        name: Name,
        size: u64,
        decimal: Option<Decimal>,
    },
}

#[derive(Clone, Copy, PartialEq)]
struct Decimal {
    precision: u64,
    scale: u64,
}

struct Name {
    full: String,
    /// Full names too.
    aliases: Vec<String>,
}

struct Field {
    name: String,
    aliases: Vec<String>,
    of: TypeId,
    default: Option<Value>,
}

impl Type {
    fn primitive(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::Null,
            "boolean" => Self::Boolean,
            "int" => Self::Int,
            "long" => Self::Long,
            "float" => Self::Float,
            "double" => Self::Double,
            "bytes" => Self::Bytes(None),
            "string" => Self::String,
            _ => return None,
        })
    }

    fn name(&self) -> Option<&Name> {
        match self {
            Self::Record(name, _) | Self::Enum { name, .. } | Self::Fixed { name, .. } => {
                Some(name)
            }
            _ => None,
        }
    }

    /// What Avro's JSON encoding calls this type as a branch of a union.
    fn label(&self) -> &str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Int => "int",
            Self::Long => "long",
            Self::Float => "float",
            Self::Double => "double",
            Self::Bytes(_) => "bytes",
            Self::String => "string",
            Self::Array(_) => "array",
            Self::Map(_) => "map",
            Self::Union { .. } => "union",
            Self::Record(name, _) | Self::Enum { name, .. } | Self::Fixed { name, .. } => {
                &name.full
            }
        }
    }

    /// The kind of JSON value that stands for this type, in the words of `json_text::kind`.
    fn json_kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Int | Self::Long | Self::Float | Self::Double => "a number",
            Self::Bytes(_) | Self::String | Self::Enum { .. } | Self::Fixed { .. } => "a string",
            Self::Array(_) => "an array",
            Self::Map(_) | Self::Record(..) | Self::Union { .. } => "an object",
        }
    }
}

impl Avro {
    /// The first few branches of a union, for a message.
    fn list(&self, branches: &[TypeId]) -> String {
        let labels: Vec<_> = branches.iter().take(8).map(|&id| self.types[id].label()).collect();
        format!("[{}{}]", labels.join(", "), if branches.len() > 8 { ", ..." } else { "" })
    }
}

/// A full name's namespace and its last part.
fn split(full: &str) -> (&str, &str) {
    full.rsplit_once('.').unwrap_or(("", full))
}

/// The full name that `name` has inside `namespace`.
fn qualify(name: &str, namespace: &str) -> String {
    match name.strip_prefix('.') {
        Some(bare) if !bare.contains('.') => bare.to_owned(),
        _ if name.contains('.') || namespace.is_empty() => name.to_owned(),
        _ => format!("{namespace}.{name}"),
    }
}

/// The full name that a record, enum or fixed declares inside `namespace`.
fn declared_name(schema: &Value, namespace: &str) -> Option<String> {
    Some(qualify(schema["name"].as_str()?, schema["namespace"].as_str().unwrap_or(namespace)))
}
