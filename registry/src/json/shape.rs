//! The structure of a flattened schema: where its subschemas are, and how many meet one value.

use serde_json::{Value, json};

use super::Json;
use crate::SchemaError;
use crate::graph::dependency_order;
use crate::limits::{MAX_CHAIN, MAX_EXPANSION};

const DEFS: &str = "#/$defs/";

/// The keywords that apply their subschemas to the same value, not to a part of it.
pub(super) const IN_PLACE: [&str; 9] =
    ["$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"];

/// How a keyword's value holds subschemas.
#[derive(Clone, Copy)]
pub(super) enum Holds {
    Nothing,
    One,
    List,
    Named,
}

pub(super) fn holds(keyword: &str) -> Holds {
    match keyword {
        "additionalProperties"
        | "contains"
        | "else"
        | "if"
        | "items"
        | "not"
        | "propertyNames"
        | "then"
        | "unevaluatedItems"
        | "unevaluatedProperties" => Holds::One,
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Holds::List,
        "dependentSchemas" | "patternProperties" | "properties" => Holds::Named,
        _ => Holds::Nothing,
    }
}

impl Holds {
    pub fn subschemas(self, value: &Value) -> impl Iterator<Item = &Value> {
        let one = matches!(self, Self::One).then_some(value);
        let list = value.as_array().filter(|_| matches!(self, Self::List));
        let named = value.as_object().filter(|_| matches!(self, Self::Named));
        let named = named.into_iter().flat_map(|members| members.values());
        one.into_iter().chain(list.into_iter().flatten()).chain(named)
    }
}

pub(super) fn reference(number: usize) -> Value {
    json!({"$ref": format!("{DEFS}{number}")})
}

/// The number of the definition that `schema` refers to.
fn target(schema: &Value) -> Option<usize> {
    schema.get("$ref")?.as_str()?.strip_prefix(DEFS)?.parse().ok()
}

/// Roughly the work of copying or comparing `value`. At least 1.
pub(super) fn weight(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / 64,
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(members) => members.iter().map(|(key, v)| key.len() / 64 + weight(v)).sum(),
        _ => 0,
    }
}

/// A subschema, and the schema it is part of.
#[derive(Clone, Copy)]
pub(super) struct Sub<'a> {
    pub value: &'a Value,
    pub of: &'a Json,
}

impl<'a> Sub<'a> {
    pub fn with(self, value: &'a Value) -> Self {
        Self { value, of: self.of }
    }

    pub fn get(self, keyword: &str) -> Option<Self> {
        self.value.get(keyword).map(|value| self.with(value))
    }

    /// The subschema under `keyword`. Where there is none, anything goes.
    pub fn or_any(self, keyword: &str) -> Self {
        self.get(keyword).unwrap_or(self.with(&Value::Bool(true)))
    }

    pub fn all(self, keyword: &str) -> Vec<Self> {
        holds(keyword).subschemas(&self.value[keyword]).map(|value| self.with(value)).collect()
    }

    pub fn named(self, keyword: &str) -> impl Iterator<Item = (&'a String, Self)> + use<'a> {
        let members = self.value[keyword].as_object().into_iter().flatten();
        members.map(move |(name, value)| (name, self.with(value)))
    }

    /// The subschema that this one stands for, if it is just a `$ref`.
    pub fn followed(self) -> Self {
        let is_bare = self.value.as_object().is_some_and(|members| members.len() == 1);
        self.target().filter(|_| is_bare).map_or(self, Self::followed)
    }

    pub fn target(self) -> Option<Self> {
        self.of.defs.get(target(self.value)?).map(|value| self.with(value))
    }
}

/// What applies to one value through `$ref`s and combinators.
#[derive(Clone, Copy, Default)]
pub(super) struct Reach {
    /// The longest chain of subschemas.
    pub chain: usize,
    count: usize,
    /// The subschemas that decide without looking at the value.
    pub idle: usize,
}

/// The greatest reach of any subschema, unless one is endless or passes a limit.
pub(super) fn measure(defs: &[Value], origins: &[String]) -> Result<Reach, SchemaError> {
    let edges = defs.iter().map(|def| {
        let mut targets = Vec::new();
        targets_in_place(def, &mut targets);
        targets
    });
    let order = dependency_order(&edges.collect::<Vec<_>>()).map_err(|number| {
        SchemaError::new(format_args!(
            "the $ref to {} is circular: it leads back to itself without entering a property or \
             an item",
            origins[number]
        ))
    })?;
    let mut known = vec![Reach::default(); defs.len()];
    for number in order {
        known[number] = reach(&defs[number], &known);
    }

    let mut most = Reach::default();
    let mut rest: Vec<_> = defs.iter().collect();
    while let Some(schema) = rest.pop() {
        let Reach { chain, count, idle } = reach(schema, &known);
        if count > MAX_EXPANSION {
            return Err(SchemaError::new(format_args!(
                "more than the limit of {MAX_EXPANSION} subschemas apply to one value"
            )));
        }
        if chain > MAX_CHAIN {
            return Err(SchemaError::new(format_args!(
                "a chain of $refs and combinators is longer than the limit of {MAX_CHAIN}"
            )));
        }
        most = Reach { chain: most.chain.max(chain), count: 0, idle: most.idle.max(idle) };
        let members = schema.as_object().into_iter().flatten();
        rest.extend(members.flat_map(|(keyword, value)| holds(keyword).subschemas(value)));
    }
    Ok(most)
}

fn in_place(schema: &Value) -> impl Iterator<Item = &Value> {
    let members = schema.as_object().into_iter().flatten();
    let members = members.filter(|(keyword, _)| IN_PLACE.contains(&keyword.as_str()));
    members.flat_map(|(keyword, value)| holds(keyword).subschemas(value))
}

fn targets_in_place(schema: &Value, targets: &mut Vec<usize>) {
    targets.extend(target(schema));
    in_place(schema).for_each(|inner| targets_in_place(inner, targets));
}

fn reach(schema: &Value, known: &[Reach]) -> Reach {
    let is_idle = schema.as_object().is_none_or(|all| all.keys().all(|key| key == "default"));
    let inner = in_place(schema).map(|inner| reach(inner, known));
    let inner = inner.chain(target(schema).map(|number| known[number]));
    inner.fold(Reach { chain: 1, count: 1, idle: is_idle.into() }, |all, one| Reach {
        chain: all.chain.max(one.chain + 1),
        count: all.count.saturating_add(one.count),
        idle: all.idle.saturating_add(one.idle),
    })
}
