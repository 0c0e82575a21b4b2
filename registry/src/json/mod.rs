//! JSON Schema, from draft 4 to 2020-12.
//!
//! A schema and its references are rewritten as one flat 2020-12 document, which both validation
//! and comparison use. Invariant: the validator sees no URI, so there is nothing it could fetch.

mod bounds;
mod compat;
mod flatten;
mod keywords;
mod meter;
mod pattern;
mod resolve;
mod shape;

use std::collections::BTreeMap;
use std::sync::Arc;

use jsonschema::paths::LocationSegment;
use jsonschema::{Draft, PatternOptions, ValidationError, Validator};
use serde_json::Value;

use self::meter::{Meter, Metered};
use self::pattern::{Cost, Pattern};
use self::shape::Sub;
use crate::limits::{MAX_DEPTH, MAX_PATTERNS, payload_steps};
use crate::schema::{Model, Parsed};
use crate::{PayloadError, Reference, SchemaError, json_text};

/// The subschemas that validation may have open at once, which is what the stack can hold.
const MAX_OPEN: usize = 600;
/// The memory for one compiled regular expression, and for all those of a schema.
const MAX_PATTERN_BYTES: usize = 4 << 20;
const MAX_PATTERNS_BYTES: usize = 64 << 20;

pub(crate) struct Json {
    /// The targets of `$ref`s, by number. The first is the root.
    defs: Vec<Value>,
    validator: Validator<Metered>,
    patterns: Arc<BTreeMap<String, Pattern>>,
    /// What matching a property's name against the keys of `patternProperties` costs.
    name_cost: Cost,
    /// How deep a record may nest.
    depth: usize,
    /// What reaching a value costs, for the subschemas that apply without looking at it.
    toll: usize,
    /// What building an error costs, since it may copy part of the schema.
    error_cost: usize,
}

impl Json {
    pub fn parse(text: &str, references: &[Reference<'_>]) -> Result<Parsed, SchemaError> {
        let mut document = resolve::read(text)?;
        let mut others = Vec::new();
        for &Reference { name, text } in references {
            others.push((name, resolve::read(text).map_err(|error| error.in_reference(name))?));
        }
        let flat = flatten::flatten(&document, &others)?;
        let reach = shape::measure(&flat.defs, &flat.origins)?;
        if flat.patterns.len() > MAX_PATTERNS {
            return Err(SchemaError::new(format_args!(
                "the schema has more than the limit of {MAX_PATTERNS} distinct patterns"
            )));
        }
        let pattern_bytes = MAX_PATTERN_BYTES.min(MAX_PATTERNS_BYTES / flat.patterns.len().max(1));
        let (mut patterns, mut name_cost) = (BTreeMap::new(), Cost::NONE);
        for (text, names_properties) in flat.patterns {
            let pattern = Pattern::compile(&text, pattern_bytes)?;
            if names_properties {
                name_cost = name_cost.and(pattern.cost);
            }
            patterns.insert(text, pattern);
        }
        let patterns = Arc::new(patterns);
        let compiled = patterns.clone();

        let defs = flat.defs.iter().enumerate().map(|(at, def)| (at.to_string(), def.clone()));
        let mut whole = shape::reference(0);
        whole["$defs"] = Value::Object(defs.collect());
        let validator = jsonschema::options_for::<Metered>()
            .offline()
            .with_draft(Draft::Draft202012)
            .with_pattern_options(PatternOptions::regex().size_limit(pattern_bytes))
            .with_keyword("pattern", move |_, text, _| {
                match text.as_str().and_then(|text| compiled.get(text)) {
                    Some(pattern) => Ok(Box::new(pattern.clone())),
                    None => Err(ValidationError::custom("a pattern must be a string")),
                }
            })
            .build(&whole)
            .map_err(SchemaError::new)?;
        let json = Self {
            validator,
            patterns,
            name_cost,
            depth: MAX_DEPTH.min(MAX_OPEN / reach.chain),
            toll: 1 + reach.idle,
            error_cost: 10 + flat.largest_list,
            defs: flat.defs,
        };
        document.sort_all_objects();
        Ok(Parsed {
            text: json_text::compact(text.as_bytes()),
            normalized: document.to_string(),
            model: Model::Json(Box::new(json)),
        })
    }

    pub fn validate(&self, body: &[u8]) -> Result<(), PayloadError> {
        let value = json_text::parse(body, self.depth).map_err(PayloadError::new)?;
        let meter = |steps| Meter::new(steps, self.toll, self.error_cost);
        let steps = payload_steps(body.len());
        match meter(steps).run(&value, &self.name_cost, |node| self.validator.is_valid(node)) {
            Some(true) => Ok(()),
            None => Err(PayloadError::too_costly(body.len())),
            // Explaining keeps an error for every branch that fails, so it gets its own budget.
            Some(false) => Err(meter(200_000 + 4 * body.len())
                .run(&value, &self.name_cost, |node| self.validator.validate(node).err())
                .flatten()
                .map_or_else(|| PayloadError::new("the value does not match the schema"), explain)),
        }
    }

    pub fn decode(&self, body: &[u8]) -> Result<String, PayloadError> {
        self.validate(body).map(|()| json_text::compact(body))
    }

    fn root(&self) -> Sub<'_> {
        Sub { value: &self.defs[0], of: self }
    }
}

fn explain(error: ValidationError<'_>) -> PayloadError {
    let cause = PayloadError::new(error.masked_with("the value"));
    error.instance_path().iter().rev().fold(cause, |cause, segment| match segment {
        LocationSegment::Property(name) => cause.in_field(&name),
        LocationSegment::Index(index) => cause.in_item(index),
    })
}
