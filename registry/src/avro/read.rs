//! Walks an Avro datum, to check it or to render it as JSON. Checking allocates nothing.
//!
//! Invariant: each value costs a step, so values of no bytes cannot be claimed without end.

use serde::Serialize;

use super::{Avro, Field, Type, TypeId};
use crate::PayloadError;
use crate::limits::{Budget, MAX_CONVERTED_BYTES, MAX_DEPTH, payload_steps};
use crate::wire::{Cursor, utf8};

impl Avro {
    pub fn validate(&self, body: &[u8]) -> Result<(), PayloadError> {
        Walk::<false>::run(self, body).map(drop)
    }

    pub fn decode(&self, body: &[u8]) -> Result<String, PayloadError> {
        String::from_utf8(Walk::<true>::run(self, body)?).map_err(PayloadError::new)
    }
}

struct Walk<'a, const RENDER: bool> {
    types: &'a [Type],
    input: Cursor<'a>,
    bytes: usize,
    budget: Budget,
    json: Vec<u8>,
}

impl<'a, const RENDER: bool> Walk<'a, RENDER> {
    fn run(avro: &'a Avro, body: &'a [u8]) -> Result<Vec<u8>, PayloadError> {
        let mut walk = Self {
            types: &avro.types,
            input: Cursor(body),
            bytes: body.len(),
            budget: Budget::new(payload_steps(body.len())),
            json: Vec::new(),
        };
        // Confluent's serializers write a schema of just "bytes" without the length.
        if let Type::Bytes(_) = avro.types[avro.root] {
            walk.render_bytes(body)?;
            return Ok(walk.json);
        }
        walk.value(avro.root, 0)?;
        match walk.input.0.len() {
            0 => Ok(walk.json),
            left => {
                Err(PayloadError::new(format_args!("{left} bytes follow the end of the value")))
            }
        }
    }

    fn value(&mut self, id: TypeId, depth: usize) -> Result<(), PayloadError> {
        if !self.budget.spend(1) {
            return Err(PayloadError::too_costly(self.bytes));
        }
        let types = self.types;
        match &types[id] {
            Type::Record(..) | Type::Array(_) | Type::Map(_) if depth == MAX_DEPTH => {
                Err(PayloadError::too_deep())
            }
            Type::Record(_, fields) => self.record(fields, depth + 1),
            Type::Array(item) => self.blocks(*item, false, depth + 1),
            Type::Map(value) => self.blocks(*value, true, depth + 1),
            Type::Union { branches, tagged } => {
                let branch = *self.pick(branches, "the union has no branch")?;
                if !RENDER || !tagged || matches!(types[branch], Type::Null) {
                    return self.value(branch, depth);
                }
                self.mark(b'{');
                self.key(types[branch].label())?;
                self.value(branch, depth)?;
                self.mark(b'}');
                Ok(())
            }
            scalar => self.scalar(scalar),
        }
    }

    #[inline]
    fn scalar(&mut self, of: &Type) -> Result<(), PayloadError> {
        match of {
            Type::Boolean => match self.input.array()? {
                [byte @ (0 | 1)] => self.render(&(byte == 1)),
                [byte] => Err(PayloadError::new(format_args!("{byte} is not a boolean"))),
            },
            Type::Int | Type::Long => {
                let number = self.input.zigzag()?;
                if matches!(of, Type::Int) && i32::try_from(number).is_err() {
                    return Err(PayloadError::new(format_args!("{number} does not fit an int")));
                }
                self.render(&number)
            }
            Type::Float => {
                let number = f32::from_le_bytes(self.input.array()?);
                self.render_float(&number, number.into())
            }
            Type::Double => {
                let number = f64::from_le_bytes(self.input.array()?);
                self.render_float(&number, number)
            }
            Type::String => {
                let text = utf8(self.sized()?)?;
                self.render(text)
            }
            Type::Bytes(_) => {
                let bytes = self.sized()?;
                self.render_bytes(bytes)
            }
            Type::Fixed { size, .. } => {
                let bytes = self.input.take(*size)?;
                self.render_bytes(bytes)
            }
            Type::Enum { symbols, .. } => {
                let symbol = self.pick(symbols, "the enum has no symbol")?;
                self.render(symbol)
            }
            _ => self.render(&()),
        }
    }

    fn record(&mut self, fields: &[Field], depth: usize) -> Result<(), PayloadError> {
        self.mark(b'{');
        for (index, field) in fields.iter().enumerate() {
            if index > 0 {
                self.mark(b',');
            }
            self.key(&field.name)?;
            self.value(field.of, depth).map_err(|error| error.in_field(&field.name))?;
        }
        self.mark(b'}');
        Ok(())
    }

    /// The blocks of an array, or of a map if `keyed`.
    fn blocks(&mut self, item: TypeId, keyed: bool, depth: usize) -> Result<(), PayloadError> {
        self.mark(if keyed { b'{' } else { b'[' });
        let mut index = 0;
        loop {
            let count = self.input.zigzag()?;
            if count == 0 {
                self.mark(if keyed { b'}' } else { b']' });
                return Ok(());
            }
            // A negative count comes with the block's size, by which readers skip it.
            let declared = if count < 0 { Some(self.input.zigzag()?) } else { None };
            let before = self.input.0.len();
            for _ in 0..count.unsigned_abs() {
                if index > 0 {
                    self.mark(b',');
                }
                if keyed {
                    let key = utf8(self.sized()?)?;
                    self.key(key)?;
                    self.value(item, depth).map_err(|error| error.in_field(key))?;
                } else {
                    self.value(item, depth).map_err(|error| error.in_item(index))?;
                }
                index += 1;
            }
            let size = before - self.input.0.len();
            if let Some(declared) = declared.filter(|&bytes| usize::try_from(bytes) != Ok(size)) {
                return Err(PayloadError::new(format_args!(
                    "a block declares {declared} bytes and holds {size}"
                )));
            }
        }
    }

    fn pick<'t, T>(&mut self, among: &'t [T], lack: &str) -> Result<&'t T, PayloadError> {
        let index = self.input.zigzag()?;
        let found = usize::try_from(index).ok().and_then(|index| among.get(index));
        found.ok_or_else(|| PayloadError::new(format_args!("{lack} number {index}")))
    }

    fn sized(&mut self) -> Result<&'a [u8], PayloadError> {
        let length = self.input.zigzag()?;
        let negative = |_| PayloadError::new(format_args!("a length is negative: {length}"));
        self.input.take(length.try_into().map_err(negative)?)
    }

    fn mark(&mut self, punctuation: u8) {
        if RENDER {
            self.json.push(punctuation);
        }
    }

    fn key(&mut self, key: &str) -> Result<(), PayloadError> {
        self.render(key)?;
        self.mark(b':');
        Ok(())
    }

    fn render<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), PayloadError> {
        if RENDER {
            serde_json::to_writer(&mut self.json, value).map_err(PayloadError::new)?;
            if self.json.len() > MAX_CONVERTED_BYTES {
                return Err(PayloadError::too_large());
            }
        }
        Ok(())
    }

    fn render_float(&mut self, number: &impl Serialize, wide: f64) -> Result<(), PayloadError> {
        match wide {
            f64::INFINITY => self.render("Infinity"),
            f64::NEG_INFINITY => self.render("-Infinity"),
            _ if wide.is_nan() => self.render("NaN"),
            _ => self.render(number),
        }
    }

    /// Avro's JSON has one character, U+0000 to U+00FF, for each byte.
    fn render_bytes(&mut self, bytes: &[u8]) -> Result<(), PayloadError> {
        if RENDER {
            self.render(&bytes.iter().copied().map(char::from).collect::<String>())?;
        }
        Ok(())
    }
}
