//! The bounds on schemas, records and the work they may cause. A refusal states the one it met.

use crate::SchemaError;

/// The size of one schema, both as sent and as stored.
pub const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// The size of a schema together with all that it refers to.
pub const MAX_TOTAL_BYTES: usize = 4 << 20;
/// The schemas that one refers to, directly or through others.
pub const MAX_REFERENCES: usize = 100;
/// The types, fields, symbols and subschemas in a schema and its references.
pub const MAX_PARTS: usize = 50_000;
/// The length of a full name, of a property's name, or of a URI.
pub const MAX_NAME_BYTES: usize = 512;
/// The nesting of objects and arrays in a JSON text, and of values in a record.
pub const MAX_DEPTH: usize = 100;
/// The values in a JSON text, at any depth. Once parsed, one can take 100 times its size.
pub(crate) const MAX_JSON_VALUES: usize = 250_000;
/// The nesting of brackets in a `.proto` file.
pub const MAX_PROTO_DEPTH: usize = 31;
/// The length of a chain of `$ref`s and combinators that applies to one JSON value.
pub const MAX_CHAIN: usize = 32;
/// The subschemas that apply to one JSON value.
pub const MAX_EXPANSION: usize = 10_000;
/// The distinct regular expressions in a JSON Schema.
pub const MAX_PATTERNS: usize = 256;
/// The steps in one comparison of two schemas.
pub const MAX_COMPARISON_STEPS: usize = 2_000_000;
/// The size of a record converted to or from JSON.
pub const MAX_CONVERTED_BYTES: usize = 64 << 20;

/// The steps that checking a record of this size may take.
pub(crate) fn payload_steps(bytes: usize) -> usize {
    bytes.saturating_mul(100).saturating_add(20_000)
}

/// Counts a schema's parts up to [`MAX_PARTS`].
#[derive(Default)]
pub(crate) struct Parts(usize);

impl Parts {
    pub fn add(&mut self, count: usize) -> Result<(), SchemaError> {
        self.0 += count;
        if self.0 > MAX_PARTS {
            return Err(SchemaError::new(format_args!(
                "the schema and its references pass the limit of {MAX_PARTS} types, fields and \
                 other parts"
            )));
        }
        Ok(())
    }
}

pub(crate) fn check_name(name: &str) -> Result<(), SchemaError> {
    if name.len() > MAX_NAME_BYTES {
        return Err(SchemaError::new(format_args!(
            "the name {name:.40}... is longer than the limit of {MAX_NAME_BYTES} bytes"
        )));
    }
    Ok(())
}

/// The steps left to a piece of work. Once it has refused, it refuses for good.
#[derive(Clone, Copy)]
pub(crate) struct Budget(Option<usize>);

impl Budget {
    pub const fn new(steps: usize) -> Self {
        Self(Some(steps))
    }

    /// Takes `steps`, and says whether the work may go on.
    pub fn spend(&mut self, steps: usize) -> bool {
        self.0 = self.0.and_then(|left| left.checked_sub(steps));
        self.0.is_some()
    }

    pub fn is_spent(self) -> bool {
        self.0.is_none()
    }
}
