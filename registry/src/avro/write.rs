//! Turns JSON into an Avro datum. A default is valid if it can be written this way.
//!
//! A union takes a plain value, or one tagged with its branch as in Avro's JSON encoding.

use serde_json::{Map, Value};

use super::{Avro, Field, Type, TypeId};
use crate::limits::{Budget, MAX_CONVERTED_BYTES, MAX_DEPTH, MAX_SCHEMA_BYTES, payload_steps};
use crate::wire::put_zigzag;
use crate::{PayloadError, SchemaError, json_text};

/// The steps that writing all of a schema's defaults may take.
const DEFAULT_STEPS: usize = MAX_SCHEMA_BYTES;

impl Avro {
    pub fn encode(&self, json: &[u8]) -> Result<Vec<u8>, PayloadError> {
        let value = json_text::parse(json, MAX_DEPTH).map_err(PayloadError::new)?;
        if let (Type::Bytes(_), Value::String(text)) = (&self.types[self.root], &value) {
            return bytes_of(text);
        }
        let mut writer = Writer::new(self, payload_steps(json.len()) + DEFAULT_STEPS);
        writer.value(self.root, &value, 0)?;
        Ok(writer.out)
    }

    pub(super) fn check_defaults(&self) -> Result<(), SchemaError> {
        let mut writer = Writer::new(self, DEFAULT_STEPS);
        writer.takes_tags = false;
        for of in &self.types {
            let Type::Record(record, fields) = of else { continue };
            for Field { name, of, default, .. } in fields {
                let Some(default) = default else { continue };
                writer.out.clear();
                writer.value(*of, default, 0).map_err(|error| {
                    SchemaError::new(format_args!("{}.{name}: bad default: {error}", record.full))
                })?;
            }
        }
        Ok(())
    }
}

struct Writer<'a> {
    avro: &'a Avro,
    out: Vec<u8>,
    takes_tags: bool,
    steps: usize,
    budget: Budget,
}

impl<'a> Writer<'a> {
    fn new(avro: &'a Avro, steps: usize) -> Self {
        Self { avro, out: Vec::new(), takes_tags: true, steps, budget: Budget::new(steps) }
    }

    fn spend(&mut self, steps: usize) -> Result<(), PayloadError> {
        if self.out.len() > MAX_CONVERTED_BYTES {
            return Err(PayloadError::too_large());
        }
        if !self.budget.spend(steps) {
            return Err(PayloadError::new(format_args!(
                "writing takes more than the limit of {} steps",
                self.steps
            )));
        }
        Ok(())
    }

    fn value(&mut self, id: TypeId, value: &Value, depth: usize) -> Result<(), PayloadError> {
        self.spend(1 + value.as_str().map_or(0, |text| text.len() / 16))?;
        match (&self.avro.types[id], value) {
            (Type::Record(..) | Type::Array(_) | Type::Map(_), _) if depth == MAX_DEPTH => {
                return Err(PayloadError::too_deep());
            }
            (Type::Union { branches, tagged }, _) => self.union(branches, *tagged, value, depth)?,
            (Type::Record(_, fields), Value::Object(members)) => {
                self.record(fields, members, depth + 1)?;
            }
            (Type::Array(of), Value::Array(items)) => {
                self.open_block(items.len());
                for (index, item) in items.iter().enumerate() {
                    self.value(*of, item, depth + 1).map_err(|error| error.in_item(index))?;
                }
                self.out.push(0);
            }
            (Type::Map(of), Value::Object(members)) => {
                self.open_block(members.len());
                for (key, member) in members {
                    self.spend(key.len() / 16)?;
                    self.sized(key.as_bytes());
                    self.value(*of, member, depth + 1).map_err(|error| error.in_field(key))?;
                }
                self.out.push(0);
            }
            (of, _) => self.scalar(of, value)?,
        }
        Ok(())
    }

    fn scalar(&mut self, of: &Type, value: &Value) -> Result<(), PayloadError> {
        let mismatch = || {
            let found = match value {
                Value::Number(number) => number.to_string(),
                Value::String(text) => format!("\"{text:.40}\""),
                _ => json_text::kind(value).to_owned(),
            };
            PayloadError::new(format_args!("expected {}, found {found}", of.label()))
        };
        match (of, value) {
            (Type::Null, Value::Null) => {}
            (Type::Boolean, Value::Bool(flag)) => self.out.push((*flag).into()),
            (Type::Int | Type::Long, _) => {
                let fits =
                    |&number: &i64| matches!(of, Type::Long) || i32::try_from(number).is_ok();
                put_zigzag(value.as_i64().filter(fits).ok_or_else(mismatch)?, &mut self.out);
            }
            (Type::Float, _) => {
                let fits = |&wide: &f64| wide.is_finite() == (wide as f32).is_finite();
                let number = float_of(value).filter(fits).ok_or_else(mismatch)? as f32;
                self.out.extend(number.to_le_bytes());
            }
            (Type::Double, _) => {
                self.out.extend(float_of(value).ok_or_else(mismatch)?.to_le_bytes())
            }
            (Type::String, Value::String(text)) => self.sized(text.as_bytes()),
            (Type::Bytes(_), Value::String(text)) => self.sized(&bytes_of(text)?),
            (Type::Fixed { size, .. }, Value::String(text)) => {
                let bytes = bytes_of(text)?;
                if bytes.len() as u64 != *size {
                    let found = bytes.len();
                    return Err(PayloadError::new(format!("expected {size} bytes, found {found}")));
                }
                self.out.extend(bytes);
            }
            (Type::Enum { positions, .. }, Value::String(symbol)) => {
                self.count(*positions.get(symbol).ok_or_else(mismatch)?);
            }
            _ => return Err(mismatch()),
        }
        Ok(())
    }

    fn record(
        &mut self,
        fields: &[Field],
        members: &Map<String, Value>,
        depth: usize,
    ) -> Result<(), PayloadError> {
        let mut given = 0;
        for field in fields {
            let member = members.get(&field.name);
            given += usize::from(member.is_some());
            let written = match member.or(field.default.as_ref()) {
                Some(value) => self.value(field.of, value, depth),
                None => Err(PayloadError::new("missing, and it has no default")),
            };
            written.map_err(|error| error.in_field(&field.name))?;
        }
        if given < members.len() {
            for key in members.keys() {
                self.spend(fields.len() / 16)?;
                if fields.iter().all(|field| field.name != *key) {
                    return Err(PayloadError::new("not in the schema").in_field(key));
                }
            }
        }
        Ok(())
    }

    /// Writes the first branch that takes `value`.
    fn union(
        &mut self,
        branches: &[TypeId],
        tagged: bool,
        value: &Value,
        depth: usize,
    ) -> Result<(), PayloadError> {
        self.spend(branches.len())?;
        let start = self.out.len();
        let mut first_error = None;
        for (index, value) in self.readings(branches, tagged, value) {
            self.count(index);
            match self.value(branches[index], value, depth) {
                Ok(()) => return Ok(()),
                Err(error) if self.budget.is_spent() => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
            self.out.truncate(start);
            // A failure costs far more than a value does.
            self.spend(20)?;
        }
        Err(first_error.unwrap_or_else(|| {
            let (expected, found) = (self.avro.list(branches), json_text::kind(value));
            PayloadError::new(format_args!("expected one of {expected}, found {found}"))
        }))
    }

    /// The branches that `value` may mean, each with what it would hold, likeliest first.
    fn readings<'v>(
        &self,
        branches: &[TypeId],
        tagged: bool,
        value: &'v Value,
    ) -> Vec<(usize, &'v Value)> {
        let types = || branches.iter().map(|&id| &self.avro.types[id]).enumerate();
        let loss = |of: &Type| match of {
            Type::Float => 2,
            Type::Double => 1,
            _ => 0,
        };
        let alike = |of: &Type| {
            of.json_kind() == json_text::kind(value) || (loss(of) > 0 && float_of(value).is_some())
        };
        let mut plain: Vec<_> = types().filter(|(_, of)| alike(of)).collect();
        plain.sort_by_key(|(_, of)| loss(of));
        let mut readings: Vec<_> = plain.into_iter().map(|(index, _)| (index, value)).collect();

        let single = value.as_object().filter(|members| self.takes_tags && members.len() == 1);
        if let Some((tag, inner)) = single.and_then(|members| members.iter().next())
            && let Some((index, _)) = types().find(|(_, of)| of.label() == tag)
        {
            readings.insert(if tagged { 0 } else { readings.len() }, (index, inner));
        }
        readings
    }

    fn count(&mut self, count: usize) {
        put_zigzag(count as i64, &mut self.out);
    }

    fn open_block(&mut self, items: usize) {
        if items > 0 {
            self.count(items);
        }
    }

    fn sized(&mut self, bytes: &[u8]) {
        self.count(bytes.len());
        self.out.extend_from_slice(bytes);
    }
}

fn float_of(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some("NaN") => Some(f64::NAN),
        Some("Infinity") => Some(f64::INFINITY),
        Some("-Infinity") => Some(f64::NEG_INFINITY),
        _ => value.as_f64(),
    }
}

fn bytes_of(text: &str) -> Result<Vec<u8>, PayloadError> {
    let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
    bytes.map_err(|_| PayloadError::new("bytes are written as characters from U+0000 to U+00FF"))
}
