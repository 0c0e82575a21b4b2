//! Rewrites a schema of any draft, with its references, as numbered 2020-12 definitions.
//!
//! Invariant: the result has only keywords that assert something, and `default` as a mark. Each
//! `$ref` in it is `#/$defs/N`.

use std::collections::BTreeMap;

use jsonschema::Draft;
use serde_json::{Map, Value};

use super::resolve::{Index, Place};
use super::shape::{self, Holds, IN_PLACE, holds};
use crate::SchemaError;
use crate::limits::{Parts, check_name};

/// A subschema nested deeper becomes a definition, which the validator compiles off the stack.
const MAX_INLINE_DEPTH: usize = 6;

/// The keywords whose values hold no schema.
const ASSERTIONS: [&str; 20] = [
    "const",
    "dependentRequired",
    "enum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "maxContains",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minContains",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "pattern",
    "required",
    "type",
    "uniqueItems",
];

#[derive(Default)]
pub(super) struct Flat {
    pub defs: Vec<Value>,
    /// The `$ref` that first led to each definition.
    pub origins: Vec<String>,
    /// Each regular expression, and whether it is matched against properties' names.
    pub patterns: BTreeMap<String, bool>,
    /// The weight of the largest value that a keyword holds.
    pub largest_list: usize,
}

pub(super) fn flatten(document: &Value, references: &[(&str, Value)]) -> Result<Flat, SchemaError> {
    let (index, root) = Index::new(document, references)?;
    let mut flattener = Flattener {
        index,
        targets: Vec::new(),
        numbers: BTreeMap::new(),
        parts: Parts::default(),
        flat: Flat::default(),
    };
    flattener.target(root.clone(), "#");
    // Definitions that nothing uses yet are checked too, since another schema may refer to them.
    for keyword in ["definitions", "$defs"] {
        for (name, value) in document[keyword].as_object().into_iter().flatten() {
            flattener.target(root.enter(value)?, &format!("#/{keyword}/{name}"));
        }
    }
    while let Some(place) = flattener.targets.get(flattener.flat.defs.len()).cloned() {
        let def = flattener.schema(&place, 0)?;
        flattener.flat.defs.push(def);
    }
    Ok(flattener.flat)
}

struct Flattener<'a> {
    index: Index<'a>,
    targets: Vec<Place<'a>>,
    numbers: BTreeMap<*const Value, usize>,
    parts: Parts,
    flat: Flat,
}

impl<'a> Flattener<'a> {
    /// A `$ref` to the definition that `place` will become.
    fn target(&mut self, place: Place<'a>, origin: &str) -> Value {
        let number = *self.numbers.entry(place.value).or_insert(self.targets.len());
        if number == self.targets.len() {
            self.targets.push(place);
            self.flat.origins.push(format!("{origin:.200}"));
        }
        shape::reference(number)
    }

    fn schema(&mut self, place: &Place<'a>, depth: usize) -> Result<Value, SchemaError> {
        self.parts.add(1)?;
        let members = match place.value {
            Value::Object(members) => members,
            Value::Bool(_) => return Ok(place.value.clone()),
            _ => return Err(SchemaError::new("a subschema must be an object or a boolean")),
        };
        if depth > MAX_INLINE_DEPTH {
            return Ok(self.target(place.clone(), "a nested subschema"));
        }
        let mut out = Map::new();
        if members.contains_key("default") {
            out.insert("default".into(), Value::Null);
        }
        for (keyword, value) in members {
            if place.draft.is_known_keyword(keyword) && (keyword == "$ref" || !place.is_only_ref())
            {
                self.keyword(place, keyword, value, depth, &mut out)?;
            }
        }
        for (flag, bound) in [("exclusiveMaximum", "maximum"), ("exclusiveMinimum", "minimum")] {
            // Draft 4 has a flag that makes the other bound exclusive.
            if let Some(exclusive) = out.get(flag).and_then(Value::as_bool) {
                out.remove(flag);
                if exclusive && let Some(limit) = out.remove(bound) {
                    out.insert(flag.into(), limit);
                }
            }
        }
        // With nothing else to evaluate properties, this is the simpler keyword.
        if !IN_PLACE.iter().any(|&keyword| out.contains_key(keyword))
            && let Some(rest) = out.remove("unevaluatedProperties")
        {
            out.entry("additionalProperties").or_insert(rest);
        }
        Ok(out.into())
    }

    fn keyword(
        &mut self,
        place: &Place<'a>,
        keyword: &str,
        value: &'a Value,
        depth: usize,
        out: &mut Map<String, Value>,
    ) -> Result<(), SchemaError> {
        let is_tuple = place.value["items"].is_array() && place.draft < Draft::Draft202012;
        let keyword = match keyword {
            "$ref" => {
                let reference = value.as_str().ok_or_else(|| malformed(keyword))?;
                let target = self.index.resolve(place, reference)?;
                out.insert(keyword.into(), self.target(target, reference)[keyword].take());
                return Ok(());
            }
            "$dynamicRef" | "$recursiveRef" => {
                return Err(SchemaError::new(format_args!("{keyword} is not supported; use $ref")));
            }
            "dependencies" => {
                for (name, needs) in value.as_object().ok_or_else(|| malformed(keyword))? {
                    check_name(name)?;
                    let (keyword, needs) = match needs {
                        Value::Array(_) => ("dependentRequired", self.data(needs)?),
                        _ => ("dependentSchemas", self.schema(&place.enter(needs)?, depth + 1)?),
                    };
                    if let Value::Object(all) = out.entry(keyword).or_insert(Map::new().into()) {
                        all.insert(name.clone(), needs);
                    }
                }
                return Ok(());
            }
            "items" if is_tuple => "prefixItems",
            "additionalItems" if is_tuple => "items",
            "pattern" => {
                let pattern = value.as_str().ok_or_else(|| malformed(keyword))?;
                self.flat.patterns.entry(pattern.to_owned()).or_insert(false);
                keyword
            }
            "patternProperties" => {
                let patterns = value.as_object().into_iter().flat_map(Map::keys);
                self.flat.patterns.extend(patterns.map(|pattern| (pattern.clone(), true)));
                keyword
            }
            _ => keyword,
        };
        let mut lower = |inner: &'a Value| self.schema(&place.enter(inner)?, depth + 1);
        let lowered = match (holds(keyword), value) {
            (Holds::One, _) => lower(value)?,
            (Holds::List, Value::Array(items)) => {
                items.iter().map(lower).collect::<Result<_, _>>()?
            }
            (Holds::Named, Value::Object(members)) => {
                members.keys().try_for_each(|name| check_name(name))?;
                let member = |(name, inner): (&String, _)| Ok((name.clone(), lower(inner)?));
                Value::Object(members.iter().map(member).collect::<Result<_, SchemaError>>()?)
            }
            (Holds::List | Holds::Named, _) => return Err(malformed(keyword)),
            (Holds::Nothing, _) if ASSERTIONS.contains(&keyword) => self.data(value)?,
            (Holds::Nothing, _) => return Ok(()),
        };
        match (out.get_mut(keyword), lowered) {
            (Some(Value::Object(all)), Value::Object(more)) => all.extend(more),
            (_, lowered) => drop(out.insert(keyword.into(), lowered)),
        }
        Ok(())
    }

    fn data(&mut self, value: &Value) -> Result<Value, SchemaError> {
        let weight = shape::weight(value);
        self.parts.add(weight - 1)?;
        self.flat.largest_list = self.flat.largest_list.max(weight);
        Ok(value.clone())
    }
}

fn malformed(keyword: &str) -> SchemaError {
    SchemaError::new(format_args!("the value of {keyword} has the wrong type"))
}
