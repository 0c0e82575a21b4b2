//! Why a schema or a record was refused.
//!
//! Invariant: a message is one short line without control characters, whatever it quotes.

use std::fmt::{self, Display};

use crate::limits::{MAX_CONVERTED_BYTES, MAX_DEPTH, payload_steps};

/// A schema is malformed or passes a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SchemaError(String);

impl SchemaError {
    pub(crate) fn new(cause: impl Display) -> Self {
        Self(one_line(cause, 600))
    }

    /// Says in which reference the fault lies.
    pub(crate) fn in_reference(self, name: &str) -> Self {
        Self(format!("in the reference {}: {}", one_line(name, 200), self.0))
    }
}

/// A record does not obey its schema, or passes a limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PayloadError(Box<Fault>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Fault {
    path: String,
    cause: String,
}

impl PayloadError {
    #[cold]
    pub(crate) fn new(cause: impl Display) -> Self {
        Self(Box::new(Fault { path: String::new(), cause: one_line(cause, 400) }))
    }

    pub(crate) fn too_deep() -> Self {
        Self::new(format_args!("values nest deeper than the limit of {MAX_DEPTH} levels"))
    }

    pub(crate) fn too_costly(bytes: usize) -> Self {
        Self::new(format_args!(
            "checking takes more than the limit of {} steps for a record of {bytes} bytes",
            payload_steps(bytes)
        ))
    }

    pub(crate) fn too_large() -> Self {
        Self::new(format_args!(
            "the converted record is larger than the limit of {MAX_CONVERTED_BYTES} bytes"
        ))
    }

    /// Says that the fault lies inside this field.
    #[cold]
    pub(crate) fn in_field(mut self, name: &str) -> Self {
        prefix_path(name, &mut self.0.path);
        self
    }

    /// Says that the fault lies inside this item of an array.
    #[cold]
    pub(crate) fn in_item(self, index: usize) -> Self {
        self.in_field(&format!("[{index}]"))
    }
}

impl Display for PayloadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.path.as_str() {
            "" => f.write_str(&self.0.cause),
            path => write!(f, "field {path}: {}", self.0.cause),
        }
    }
}

impl std::error::Error for PayloadError {}

/// Puts `segment` before a path such as `items[3].price`. A long path keeps its end.
pub(crate) fn prefix_path(segment: &str, path: &mut String) {
    if path.len() > 200 {
        if !path.starts_with("...") {
            path.insert_str(0, "...");
        }
        return;
    }
    if !path.is_empty() && !path.starts_with('[') {
        path.insert(0, '.');
    }
    path.insert_str(0, &one_line(format_args!("{segment:.101}"), 100));
}

/// The first `most` characters of `text`, with control characters escaped.
pub(crate) fn one_line(text: impl Display, most: usize) -> String {
    let mut line = String::new();
    for (count, c) in text.to_string().chars().enumerate() {
        if count == most {
            line.push_str("...");
            break;
        } else if c.is_control() {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}
