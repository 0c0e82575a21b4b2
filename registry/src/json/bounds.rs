//! The types, values and bounds that one subschema's own keywords allow.

use std::cmp::Ordering;
use std::fmt;
use std::ops::BitAnd;

use serde_json::{Number, Value};

/// A set of JSON types. A number is an integer or a fraction.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Types(u8);

/// The name of each bit of [`Types`].
const NAMES: [&str; 7] = ["null", "boolean", "string", "array", "object", "integer", "number"];

impl Types {
    pub const ALL: Self = Self(0x7f);
    pub const STRING: Self = Self(1 << 2);
    pub const ARRAY: Self = Self(1 << 3);
    pub const OBJECT: Self = Self(1 << 4);
    const INTEGER: Self = Self(1 << 5);
    const NUMBER: Self = Self(3 << 5);

    fn named(name: &Value) -> u8 {
        match NAMES.iter().position(|known| name == known) {
            Some(6) => Self::NUMBER.0,
            bit => bit.map_or(0, |bit| 1 << bit),
        }
    }

    fn of(value: &Value) -> u8 {
        1 << match value {
            Value::Null => 0,
            Value::Bool(_) => 1,
            Value::String(_) => 2,
            Value::Array(_) => 3,
            Value::Object(_) => 4,
            Value::Number(number) if number.as_f64().is_some_and(|n| n.fract() == 0.0) => 5,
            Value::Number(_) => 6,
        }
    }

    pub fn include(self, value: &Value) -> bool {
        self.0 & Self::of(value) != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn each(self) -> impl Iterator<Item = Self> {
        (0..NAMES.len()).map(move |bit| Self(self.0 & (1 << bit))).filter(|one| !one.is_empty())
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl fmt::Display for Types {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let implied = |one: &Self| *one == Self::INTEGER && *self & Self::NUMBER == Self::NUMBER;
        let shown = self.each().filter(|one| !implied(one));
        let names: Vec<_> = shown.map(|one| NAMES[one.0.trailing_zeros() as usize]).collect();
        f.write_str(&if names.is_empty() { "nothing".to_owned() } else { names.join(" or ") })
    }
}

/// The types that `schema`'s own keywords allow.
pub(super) fn types(schema: &Value) -> Types {
    let declared = match schema.get("type") {
        _ if schema == false => 0,
        None => Types::ALL.0,
        Some(Value::Array(names)) => names.iter().fold(0, |all, name| all | Types::named(name)),
        Some(name) => Types::named(name),
    };
    let listed = values(schema).map(|all| all.iter().fold(0, |all, one| all | Types::of(one)));
    Types(declared & listed.unwrap_or(Types::ALL.0))
}

/// The only values that `schema` allows, if it lists them.
pub(super) fn values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// A keyword that bounds a value, and the rules that adding or tightening it breaks.
pub(super) struct Bound {
    pub keyword: &'static str,
    pub applies_to: Types,
    pub added: &'static str,
    pub tightened: &'static str,
}

macro_rules! bounds {
    ($($keyword:literal $types:ident $rule:literal $way:literal,)*) => {
        &[$(Bound {
            keyword: $keyword,
            applies_to: Types::$types,
            added: concat!($rule, "_ADDED"),
            tightened: concat!($rule, "_", $way),
        }),*]
    };
}

pub(super) const BOUNDS: &[Bound] = bounds![
    "maxLength" STRING "MAX_LENGTH" "DECREASED",
    "minLength" STRING "MIN_LENGTH" "INCREASED",
    "pattern" STRING "PATTERN" "CHANGED",
    "maxItems" ARRAY "MAX_ITEMS" "DECREASED",
    "minItems" ARRAY "MIN_ITEMS" "INCREASED",
    "uniqueItems" ARRAY "UNIQUE_ITEMS" "ADDED",
    "maxProperties" OBJECT "MAX_PROPERTIES" "DECREASED",
    "minProperties" OBJECT "MIN_PROPERTIES" "INCREASED",
    "maximum" NUMBER "MAXIMUM" "DECREASED",
    "minimum" NUMBER "MINIMUM" "INCREASED",
    "exclusiveMaximum" NUMBER "EXCLUSIVE_MAXIMUM" "DECREASED",
    "exclusiveMinimum" NUMBER "EXCLUSIVE_MINIMUM" "INCREASED",
    "multipleOf" NUMBER "MULTIPLE_OF" "CHANGED",
];

/// Whether `writer` keeps its values within `limit`, the value of a reader's `keyword`.
pub(super) fn keeps(writer: &Value, keyword: &str, limit: &Value) -> bool {
    let is = |key: &str, test: fn(Ordering) -> bool| order(&writer[key], limit).is_some_and(test);
    match keyword {
        "maximum" => is("maximum", Ordering::is_le) || is("exclusiveMaximum", Ordering::is_le),
        "minimum" => is("minimum", Ordering::is_ge) || is("exclusiveMinimum", Ordering::is_ge),
        "exclusiveMaximum" => is("maximum", Ordering::is_lt) || is(keyword, Ordering::is_le),
        "exclusiveMinimum" => is("minimum", Ordering::is_gt) || is(keyword, Ordering::is_ge),
        "maxLength" | "maxItems" | "maxProperties" => is(keyword, Ordering::is_le),
        "minLength" | "minItems" | "minProperties" => limit == 0 || is(keyword, Ordering::is_ge),
        "multipleOf" => {
            let whole = writer[keyword].as_u64().zip(limit.as_u64());
            is(keyword, Ordering::is_eq) || whole.is_some_and(|(a, b)| a.is_multiple_of(b))
        }
        _ => limit == false || writer[keyword] == *limit,
    }
}

/// Orders two numbers exactly, even beyond the integers that a float holds.
fn order(a: &Value, b: &Value) -> Option<Ordering> {
    let (a, b) = (a.as_number()?, b.as_number()?);
    let whole = |n: &Number| n.as_i128().or(n.as_f64().map(|float| float as i128));
    Some(a.as_f64()?.partial_cmp(&b.as_f64()?)?.then(whole(a).cmp(&whole(b))))
}
