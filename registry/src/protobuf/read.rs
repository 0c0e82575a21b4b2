//! Checks a Protobuf record against a table of its messages, without building values.
//!
//! A field that the schema lacks passes if it is well formed, as it does in every Protobuf parser.

use std::collections::BTreeMap;

use prost_reflect::{Cardinality, FileDescriptor, Kind, MessageDescriptor};

use super::Protobuf;
use crate::PayloadError;
use crate::limits::{MAX_DEPTH, MAX_PROTO_DEPTH};
use crate::wire::{Cursor, utf8};

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const SIZED: u64 = 2;
const GROUP: u64 = 3;
const END_GROUP: u64 = 4;
const FIXED32: u64 = 5;

/// Every message in a pool. They refer to each other by index.
pub(super) struct Layout {
    messages: Vec<Message>,
    /// Those at the top level of the schema's own file.
    top: Vec<usize>,
}

struct Message {
    descriptor: MessageDescriptor,
    /// In order of number.
    fields: Vec<Field>,
    required: Vec<u64>,
    nested: Vec<usize>,
}

struct Field {
    number: u64,
    name: String,
    wire_type: u64,
    holds: Holds,
}

#[derive(Clone, Copy)]
enum Holds {
    Opaque,
    /// Numbers, which may come packed.
    Numbers,
    Text,
    Message(usize),
}

impl Layout {
    pub fn of(file: &FileDescriptor) -> Self {
        let all: Vec<_> = file.parent_pool().all_messages().collect();
        let ids: BTreeMap<_, _> = all.iter().map(MessageDescriptor::full_name).zip(0..).collect();
        let id = |message: MessageDescriptor| ids[message.full_name()];
        let field = |number: u32, name: &str, kind: Kind, is_list: bool, is_group: bool| {
            let wire_type = if is_group { GROUP } else { kind.wire_type() as u64 };
            let holds = match kind {
                Kind::Message(message) => Holds::Message(id(message)),
                Kind::String => Holds::Text,
                _ if is_list && wire_type != SIZED => Holds::Numbers,
                _ => Holds::Opaque,
            };
            Field { number: number.into(), name: name.to_owned(), wire_type, holds }
        };
        let message = |of: &MessageDescriptor| {
            let own = of.fields();
            let own = own.map(|f| field(f.number(), f.name(), f.kind(), f.is_list(), f.is_group()));
            let extensions = of.extensions();
            let extensions = extensions
                .map(|f| field(f.number(), f.name(), f.kind(), f.is_list(), f.is_group()));
            let mut fields: Vec<_> = own.chain(extensions).collect();
            fields.sort_by_key(|field| field.number);
            let required = of.fields().filter(|f| f.cardinality() == Cardinality::Required);
            let mut required: Vec<_> = required.map(|field| field.number().into()).collect();
            required.sort_unstable();
            let nested = of.child_messages().map(id).collect();
            Message { descriptor: of.clone(), fields, required, nested }
        };
        Self { messages: all.iter().map(message).collect(), top: file.messages().map(id).collect() }
    }

    /// Reads the message indexes that `input` starts with.
    fn select(&self, input: &mut Cursor<'_>) -> Result<&Message, PayloadError> {
        let unknown =
            || PayloadError::new("no message index follows the schema id, or it names no message");
        let count = input.zigzag().map_err(|_| unknown())?;
        if !(0..=MAX_PROTO_DEPTH as i64).contains(&count) {
            return Err(unknown());
        }
        let mut among = &self.top;
        let mut left = count.max(1);
        loop {
            // No indexes is short for the first message.
            let index = if count == 0 { 0 } else { input.zigzag().map_err(|_| unknown())? };
            let index = usize::try_from(index).map_err(|_| unknown())?;
            let mut message = &self.messages[*among.get(index).ok_or_else(unknown)?];
            // Java's serializer does not count maps' entries, and none can be a record.
            if message.descriptor.is_map_entry() {
                let all = among.iter().map(|&id| &self.messages[id]);
                let mut written = all.filter(|message| !message.descriptor.is_map_entry());
                message = written.nth(index).ok_or_else(unknown)?;
            }
            among = &message.nested;
            left -= 1;
            if left == 0 {
                return Ok(message);
            }
        }
    }

    /// Reads fields up to the end of `input`, or of the `group` of that number.
    fn fields(
        &self,
        message: Option<&Message>,
        input: &mut Cursor<'_>,
        group: Option<u64>,
        depth: usize,
    ) -> Result<(), PayloadError> {
        if depth == MAX_DEPTH {
            return Err(PayloadError::too_deep());
        }
        let required = message.map_or(&[][..], |message| &message.required);
        let mut present = Vec::new();
        while group.is_some() || !input.0.is_empty() {
            let key = input.varint()?;
            let (number, wire_type) = (key >> 3, key & 7);
            if !(1..1 << 29).contains(&number) {
                return Err(PayloadError::new(format_args!("{number} is not a field number")));
            }
            if wire_type == END_GROUP && group == Some(number) {
                break;
            }
            match message.and_then(|message| message.field(number)) {
                Some(field) => self
                    .value(field, wire_type, input, depth)
                    .map_err(|error| error.in_field(&field.name))?,
                None if wire_type == GROUP => self.fields(None, input, Some(number), depth + 1)?,
                None => skip(wire_type, input)?,
            }
            if required.binary_search(&number).is_ok() {
                present.push(number);
            }
        }
        present.sort_unstable();
        let absent = required.iter().find(|number| present.binary_search(number).is_err());
        match absent.and_then(|&number| message?.field(number)) {
            Some(field) => Err(PayloadError::new("required, but missing").in_field(&field.name)),
            None => Ok(()),
        }
    }

    #[inline]
    fn value(
        &self,
        field: &Field,
        wire_type: u64,
        input: &mut Cursor<'_>,
        depth: usize,
    ) -> Result<(), PayloadError> {
        match field.holds {
            Holds::Numbers if wire_type == SIZED => {
                let mut packed = Cursor(sized(input)?);
                while !packed.0.is_empty() {
                    skip(field.wire_type, &mut packed)?;
                }
                Ok(())
            }
            _ if wire_type != field.wire_type => Err(PayloadError::new(format_args!(
                "expected wire type {}, found {wire_type}",
                field.wire_type
            ))),
            Holds::Opaque | Holds::Numbers => skip(wire_type, input),
            Holds::Text => utf8(sized(input)?).map(drop),
            Holds::Message(id) if wire_type == GROUP => {
                self.fields(Some(&self.messages[id]), input, Some(field.number), depth + 1)
            }
            Holds::Message(id) => {
                self.fields(Some(&self.messages[id]), &mut Cursor(sized(input)?), None, depth + 1)
            }
        }
    }
}

impl Message {
    #[inline]
    fn field(&self, number: u64) -> Option<&Field> {
        // Most messages number their fields from 1 without gaps.
        self.fields.get(number as usize - 1).filter(|field| field.number == number).or_else(|| {
            let at = self.fields.binary_search_by_key(&number, |field| field.number).ok()?;
            self.fields.get(at)
        })
    }
}

impl Protobuf {
    pub fn validate(&self, body: &[u8]) -> Result<(), PayloadError> {
        self.open(body).map(drop)
    }

    /// The type and the bytes of the valid message in `body`.
    pub(super) fn open<'a>(
        &self,
        body: &'a [u8],
    ) -> Result<(&MessageDescriptor, &'a [u8]), PayloadError> {
        let mut input = Cursor(body);
        let message = self.layout.select(&mut input)?;
        let bytes = input.0;
        self.layout.fields(Some(message), &mut input, None, 0)?;
        Ok((&message.descriptor, bytes))
    }
}

#[inline]
fn sized<'a>(input: &mut Cursor<'a>) -> Result<&'a [u8], PayloadError> {
    let length = input.varint()?;
    input.take(length)
}

#[inline]
fn skip(wire_type: u64, input: &mut Cursor<'_>) -> Result<(), PayloadError> {
    match wire_type {
        VARINT => input.varint().map(drop),
        FIXED64 => input.take(8).map(drop),
        SIZED => sized(input).map(drop),
        FIXED32 => input.take(4).map(drop),
        _ => Err(PayloadError::new(format_args!("unexpected wire type {wire_type}"))),
    }
}
