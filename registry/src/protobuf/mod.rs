//! Protobuf, from `.proto` text or from the descriptor that some serializers send instead.
//!
//! Invariant: the pool is compiled from the canonical text, so what a node checks records against
//! is what clients are given, down to the numbering of messages.

mod builtin;
mod compat;
mod compile;
mod convert;
mod guard;
mod print;
mod read;
mod reflect;
mod scope;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost_reflect::FileDescriptor;

use self::print::Style;
use crate::schema::{Model, Parsed, check_size};
use crate::{Reference, SchemaError};

pub(crate) struct Protobuf {
    file: FileDescriptor,
    layout: read::Layout,
}

impl Protobuf {
    pub fn parse(source: &str, references: &[Reference<'_>]) -> Result<Parsed, SchemaError> {
        let mut file = compile::compile(source, references)?;
        let text = print::compiled(&file, Style::Canonical)?;
        if text != source {
            check_size("the schema's canonical form", &text)?;
            file = compile::compile(&text, references)?;
        }
        let normalized = print::compiled(&file, Style::Normalized)?;
        let layout = read::Layout::of(&file);
        Ok(Parsed { text, normalized, model: Model::Protobuf(Self { file, layout }) })
    }

    pub fn serialized(&self) -> String {
        STANDARD.encode(self.file.encode_to_vec())
    }
}

/// `name` inside `scope`, which is empty at the root.
fn join(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.to_owned() } else { format!("{scope}.{name}") }
}

/// A full name without `package`, if it lies inside it.
fn relative<'a>(full: &'a str, package: &str) -> &'a str {
    full.strip_prefix(package).and_then(|rest| rest.strip_prefix('.')).unwrap_or(full)
}
