//! JSON as text: parsing within a depth, and dropping white space without reordering anything.

use std::{cell::Cell, fmt};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value, map::Entry};

use crate::limits::MAX_JSON_VALUES;

/// Parses `text` unless it nests deeper than `depth`, has too many values or repeats a member.
/// The error is the cause.
pub(crate) fn parse(text: &[u8], depth: usize) -> Result<Value, String> {
    check_depth(text, depth)?;
    let (values, mut input) = (Cell::new(0), serde_json::Deserializer::from_slice(text));
    let parsed = Builder { values: &values }.deserialize(&mut input);
    parsed.and_then(|value| input.end().map(|()| value)).map_err(|error| {
        if values.get() > MAX_JSON_VALUES {
            format!("the JSON has more than the limit of {MAX_JSON_VALUES} values")
        } else {
            format!("not valid JSON: {error}")
        }
    })
}

/// Builds a value in which no object has a member twice. Parsers differ on which of the two counts,
/// so a consumer could see the one that was not checked.
#[derive(Clone, Copy)]
struct Builder<'a> {
    values: &'a Cell<usize>,
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        self.values.set(self.values.get() + 1);
        if self.values.get() > MAX_JSON_VALUES {
            return Err(D::Error::custom("too many values"));
        }
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = input.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Value, A::Error> {
        let mut members = Map::new();
        while let Some(name) = input.next_key::<String>()? {
            match members.entry(name) {
                Entry::Vacant(member) => member.insert(input.next_value_seed(self)?),
                Entry::Occupied(member) => {
                    let message = format!("the member \"{:.100}\" appears twice", member.key());
                    return Err(A::Error::custom(message));
                }
            };
        }
        Ok(Value::Object(members))
    }
}

/// Whether the arrays and objects of a JSON text nest at most `depth` levels.
pub fn json_nests_within(text: &[u8], depth: usize) -> bool {
    check_depth(text, depth).is_ok()
}

pub(crate) fn check_depth(text: &[u8], depth: usize) -> Result<(), String> {
    // Counting is far quicker than scanning, and settles most records.
    if text.iter().filter(|&&byte| byte == b'[' || byte == b'{').count() <= depth {
        return Ok(());
    }
    let mut level = 0usize;
    for (byte, _) in scan(text).filter(|(_, quoted)| !quoted) {
        match byte {
            b'[' | b'{' => level += 1,
            b']' | b'}' => level = level.saturating_sub(1),
            _ => {}
        }
        if level > depth {
            return Err(format!("the JSON nests deeper than the limit of {depth} levels"));
        }
    }
    Ok(())
}

/// Valid JSON on one line, with its members in their order and its numbers as written.
pub(crate) fn compact(text: &[u8]) -> String {
    let kept = scan(text).filter(|(byte, quoted)| *quoted || !byte.is_ascii_whitespace());
    String::from_utf8_lossy(&kept.map(|(byte, _)| byte).collect::<Vec<_>>()).into_owned()
}

/// Each byte, and whether it lies inside a string.
fn scan(text: &[u8]) -> impl Iterator<Item = (u8, bool)> {
    let (mut quoted, mut escaped) = (false, false);
    text.iter().map(move |&byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = quoted && byte == b'\\' && !escaped;
        (byte, quoted)
    })
}

/// What kind of value this is, for a message.
pub(crate) fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "an array",
        Value::Object(_) => "an object",
    }
}
