//! Keeps from protox and prost-reflect what would make them overflow the stack, panic or run long.
//!
//! Text is checked before it is parsed, and a descriptor before it joins a pool.

use std::fmt::Display;

use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
};

use super::join;
use crate::SchemaError;
use crate::limits::{MAX_PROTO_DEPTH, Parts, check_name};

/// The parts of a dotted name. Each part of an option's name may open a nested message.
const MAX_NAME_PARTS: usize = 48;
/// The parser copies an `extensions` statement's options to each of its ranges.
const MAX_EXTENSIONS_BYTES: usize = 512;
/// The reserved and extension ranges of one type. Each field is checked against them all.
const MAX_RANGES: usize = 1_000;

/// `source` with its comments blanked, if its brackets pair up within the limit.
///
/// The parser recovers from errors and reads on, so whatever could make it see strings, comments
/// or brackets in other places than this scan does is refused here.
pub(super) fn check_text(source: &str) -> Result<String, SchemaError> {
    let mut text = source.as_bytes().to_vec();
    let mut closers = Vec::new();
    let (mut at, mut dots) = (0, 0);
    let mut extensions = None;
    while let Some(&byte) = text.get(at) {
        let fault = |cause: &dyn Display| {
            let line = 1 + source.bytes().take(at).filter(|&byte| byte == b'\n').count();
            SchemaError::new(format_args!("line {line}: {cause}"))
        };
        let rest = &source.as_bytes()[at..];
        let mut length = 1;
        match byte {
            b'/' if matches!(rest.get(1), Some(b'/' | b'*')) => {
                length = comment(rest).ok_or_else(|| fault(&"the comment never ends"))?;
                text[at..at + length].iter_mut().filter(|b| **b != b'\n').for_each(|b| *b = b' ');
            }
            b'"' | b'\'' => length = string(rest).map_err(|cause| fault(&cause))?,
            b'{' | b'[' | b'<' if closers.len() == MAX_PROTO_DEPTH => {
                let limit = MAX_PROTO_DEPTH;
                return Err(fault(&format!(
                    "brackets nest deeper than the limit of {limit} levels"
                )));
            }
            b'{' => closers.push(b'}'),
            b'[' => closers.push(b']'),
            b'<' => closers.push(b'>'),
            b'}' | b']' | b'>' if closers.last() != Some(&byte) => {
                return Err(fault(&format!("unexpected '{}'", char::from(byte))));
            }
            b'}' | b']' | b'>' => {
                closers.pop();
                dots = 0;
            }
            b'.' if dots + 1 == MAX_NAME_PARTS => {
                return Err(fault(&format!("a name has over the limit of {MAX_NAME_PARTS} parts")));
            }
            b'.' => dots += 1,
            b'=' | b';' | b',' | b':' => {
                dots = 0;
                if byte == b';' && extensions.is_some_and(|(_, depth)| depth == closers.len()) {
                    extensions = None;
                }
            }
            b'a'..=b'z' | b'A'..=b'Z' | b'_' => {
                length = rest.iter().take_while(|&&byte| is_word(byte)).count();
                let next = rest[length..].trim_ascii_start().first();
                if &rest[..length] == b"extensions"
                    && matches!(next, Some(b'0'..=b'9' | b'/' | 0xb))
                {
                    extensions = extensions.or(Some((at, closers.len())));
                }
            }
            b'#' | 0x7f.. => return Err(fault(&"unexpected character; comments start with //")),
            _ => {}
        }
        if extensions.is_some_and(|(start, _)| at + length - start > MAX_EXTENSIONS_BYTES) {
            let limit = MAX_EXTENSIONS_BYTES;
            return Err(fault(&format!(
                "an extensions statement passes the limit of {limit} bytes"
            )));
        }
        at += length;
    }
    String::from_utf8(text).map_err(SchemaError::new)
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

/// The length of the comment that `text` starts with.
fn comment(text: &[u8]) -> Option<usize> {
    if text.starts_with(b"//") {
        return Some(text.iter().take_while(|&&byte| byte != b'\n').count());
    }
    text[2..].windows(2).position(|pair| pair == b"*/").map(|at| at + 4)
}

/// The length of the string that `text` starts with.
fn string(text: &[u8]) -> Result<usize, &'static str> {
    let mut at = 1;
    loop {
        match text[at..] {
            [] | [b'\n' | 0, ..] => return Err("the string never ends"),
            [b'\\', escape, ref rest @ ..] => {
                let digits = match escape {
                    b'x' | b'X' => 1,
                    b'u' => 4,
                    b'U' => 8,
                    _ if b"01234567abfnrtv?\\'\"".contains(&escape) => 0,
                    _ => return Err("the string has an invalid escape"),
                };
                if !rest.get(..digits).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit)) {
                    return Err("the string has an invalid escape");
                }
                at += 2;
            }
            [quote, ..] if quote == text[0] => return Ok(at + 1),
            _ => at += 1,
        }
    }
}

pub(super) fn check_file(file: &FileDescriptorProto, parts: &mut Parts) -> Result<(), SchemaError> {
    if !matches!(file.syntax(), "" | "proto2" | "proto3") {
        return Err(SchemaError::new("only the syntaxes proto2 and proto3 are supported"));
    }
    let scope = file.package();
    check_dotted(scope)?;
    parts.add(file.dependency.len())?;
    for service in &file.service {
        let scope = declare(scope, service.name(), parts)?;
        for method in &service.method {
            declare(&scope, method.name(), parts)?;
            check_dotted(method.input_type())?;
            check_dotted(method.output_type())?;
        }
    }
    file.extension.iter().try_for_each(|field| check_field(scope, field, parts))?;
    file.enum_type.iter().try_for_each(|one| check_enum(scope, one, parts))?;
    file.message_type.iter().try_for_each(|one| check_message(scope, one, 1, parts))
}

fn check_message(
    scope: &str,
    message: &DescriptorProto,
    depth: usize,
    parts: &mut Parts,
) -> Result<(), SchemaError> {
    if depth > MAX_PROTO_DEPTH {
        return Err(SchemaError::new(format_args!(
            "messages nest deeper than the limit of {MAX_PROTO_DEPTH} levels"
        )));
    }
    let scope = &declare(scope, message.name(), parts)?;
    if is_map_entry(message) && !has_entry_shape(message) {
        return Err(SchemaError::new(format_args!(
            "{scope} sets map_entry, so it must hold just key = 1 and value = 2; write map<K, V>"
        )));
    }
    let reserved = message.reserved_range.iter().map(|range| (range.start(), range.end()));
    let extensions = message.extension_range.iter().map(|range| (range.start(), range.end()));
    let ranges = reserved.chain(extensions).map(|(start, end)| (start, end.saturating_sub(1)));
    check_ranges(scope, ranges.collect())?;
    parts.add(message.reserved_name.len())?;
    for oneof in &message.oneof_decl {
        declare(scope, oneof.name(), parts)?;
    }
    for field in message.field.iter().chain(&message.extension) {
        check_field(scope, field, parts)?;
    }
    message.enum_type.iter().try_for_each(|one| check_enum(scope, one, parts))?;
    message.nested_type.iter().try_for_each(|one| check_message(scope, one, depth + 1, parts))
}

fn is_map_entry(message: &DescriptorProto) -> bool {
    message.options.as_ref().is_some_and(|options| {
        let mut written = options.uninterpreted_option.iter();
        options.map_entry()
            || written.any(|option| {
                option.identifier_value() != "false"
                    && option.name.iter().any(|part| part.name_part == "map_entry")
            })
    })
}

fn has_entry_shape(message: &DescriptorProto) -> bool {
    let [key, value] = &message.field[..] else { return false };
    (key.number(), value.number()) == (1, 2)
        && key.label() == Label::Optional
        && value.label() == Label::Optional
        && key.type_name.is_none()
        && !matches!(key.r#type(), Type::Double | Type::Float | Type::Bytes)
        && message.nested_type.is_empty()
        && message.enum_type.is_empty()
        && message.extension.is_empty()
}

fn check_field(
    scope: &str,
    field: &FieldDescriptorProto,
    parts: &mut Parts,
) -> Result<(), SchemaError> {
    declare(scope, field.name(), parts)?;
    check_dotted(field.type_name())?;
    check_dotted(field.extendee())
}

fn check_enum(
    scope: &str,
    one: &EnumDescriptorProto,
    parts: &mut Parts,
) -> Result<(), SchemaError> {
    let name = declare(scope, one.name(), parts)?;
    parts.add(one.reserved_name.len())?;
    for value in &one.value {
        declare(scope, value.name(), parts)?;
    }
    let ranges = one.reserved_range.iter().map(|range| (range.start(), range.end()));
    check_ranges(&name, ranges.collect())
}

/// Each range includes both its ends.
fn check_ranges(name: &str, mut ranges: Vec<(i32, i32)>) -> Result<(), SchemaError> {
    if ranges.len() > MAX_RANGES {
        return Err(SchemaError::new(format_args!(
            "{name} has more than the limit of {MAX_RANGES} reserved and extension ranges"
        )));
    }
    ranges.sort_unstable();
    if ranges.iter().any(|(start, end)| start > end)
        || ranges.windows(2).any(|pair| pair[0].1 >= pair[1].0)
    {
        return Err(SchemaError::new(format_args!(
            "{name} has ranges that overlap or run backward"
        )));
    }
    Ok(())
}

/// Counts one definition, and returns its full name.
fn declare(scope: &str, name: &str, parts: &mut Parts) -> Result<String, SchemaError> {
    parts.add(1)?;
    let full = join(scope, name);
    check_name(&full)?;
    if name.is_empty() || !name.bytes().all(is_word) {
        return Err(SchemaError::new(format_args!("\"{full}\" is not a valid name")));
    }
    Ok(full)
}

fn check_dotted(name: &str) -> Result<(), SchemaError> {
    check_name(name)?;
    if !name.bytes().all(|byte| is_word(byte) || byte == b'.') {
        return Err(SchemaError::new(format_args!("\"{name}\" is not a valid name")));
    }
    Ok(())
}
