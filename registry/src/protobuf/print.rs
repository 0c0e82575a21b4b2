//! Writes a file's descriptor as `.proto` text.
//!
//! Invariant: messages keep their positions, because records name them by position. A map's entry
//! and a group take a position too, so other nested messages are written around their fields.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Display;

use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::{DescriptorPool, DynamicMessage, FileDescriptor, Value};

use super::join;
use super::reflect::{Part, quote, repeated_name_bytes};
use super::scope::{shortest, symbols};
use crate::SchemaError;
use crate::limits::MAX_SCHEMA_BYTES;

const MAX_FIELD_NUMBER: i32 = (1 << 29) - 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    /// In the order declared, with types' names as the descriptor has them.
    Qualified,
    /// In the order declared, with the shortest names that mean the same.
    Canonical,
    /// The same, but sorted.
    Normalized,
}

pub(super) fn compiled(file: &FileDescriptor, style: Style) -> Result<String, SchemaError> {
    descriptor(file.parent_pool(), &file.encode_to_vec(), style)
}

/// Options that `pool` does not declare are left out.
pub(super) fn descriptor(
    pool: &DescriptorPool,
    encoded: &[u8],
    style: Style,
) -> Result<String, SchemaError> {
    let of = pool.get_message_by_name("google.protobuf.FileDescriptorProto");
    let of = of.ok_or_else(|| SchemaError::new("descriptor.proto is missing"))?;
    let file = DynamicMessage::decode(of, encoded).map_err(SchemaError::new)?;
    if repeated_name_bytes(&file) > MAX_SCHEMA_BYTES {
        return Err(SchemaError::new(format_args!(
            "the options as text pass the limit of {MAX_SCHEMA_BYTES} bytes"
        )));
    }
    let file = Part(&file);
    let mut printer = Printer {
        style,
        package: file.text("package").unwrap_or_default(),
        proto3: file.text("syntax") == Some("proto3"),
        symbols: if style == Style::Qualified { BTreeSet::new() } else { symbols(pool) },
        depth: 0,
        out: String::new(),
    };
    printer.file(file)?;
    Ok(printer.out)
}

struct Printer<'a> {
    style: Style,
    package: &'a str,
    proto3: bool,
    /// Empty to leave names as they are.
    symbols: BTreeSet<String>,
    depth: usize,
    out: String,
}

/// The messages of one scope that are still to be written.
struct Pending<'a> {
    /// In order of position. `None` holds the place of a map's entry or a group.
    queue: VecDeque<Option<Part<'a>>>,
    /// The entries and groups, by the name of the field that declares each.
    inline: BTreeMap<&'a str, Part<'a>>,
}

impl<'a> Pending<'a> {
    fn new(scope: &str, messages: Vec<Part<'a>>, fields: &[Part<'a>]) -> Self {
        let mut positions: BTreeMap<_, _> =
            messages.iter().map(|one| format!(".{}", join(scope, one.name()))).zip(0..).collect();
        let mut queue: VecDeque<_> = messages.iter().copied().map(Some).collect();
        let mut inline = BTreeMap::new();
        for &field in fields {
            let type_name = field.text("type_name").unwrap_or_default();
            let Some(&at) = positions.get(type_name) else { continue };
            let message: Part<'a> = messages[at];
            let is_map = message.is_map_entry()
                && field.number("label") == Some(Label::Repeated as i32)
                && field.text("extendee").is_none()
                && message.name() == camel_case(field.name(), true) + "Entry";
            if is_map || is_group(field) {
                positions.remove(type_name);
                queue[at] = None;
                inline.insert(field.name(), message);
            }
        }
        Self { queue, inline }
    }
}

type Printed = Result<(), SchemaError>;

impl<'a> Printer<'a> {
    fn line(&mut self, text: impl Display) {
        self.out += &format!("{:1$}{text}\n", "", 2 * self.depth);
    }

    /// Leaves a blank line, unless one is there or a block has just opened.
    fn gap(&mut self) {
        if !self.out.ends_with("\n\n") && !self.out.ends_with("{\n") {
            self.out.push('\n');
        }
    }

    fn block(&mut self, head: impl Display, body: impl FnOnce(&mut Self) -> Printed) -> Printed {
        self.line(format_args!("{head} {{"));
        self.depth += 1;
        body(self)?;
        self.depth -= 1;
        self.line("}");
        Ok(())
    }

    fn sorted<T, K: Ord>(&self, mut items: Vec<T>, key: impl FnMut(&T) -> K) -> Vec<T> {
        if self.style == Style::Normalized {
            items.sort_by_cached_key(key);
        }
        items
    }

    fn options(&mut self, part: Part<'_>) {
        part.options().iter().for_each(|option| self.line(format_args!("option {option};")));
    }

    fn file(&mut self, file: Part<'a>) -> Printed {
        let scope = self.package;
        self.line(format_args!("syntax = \"proto{}\";", 2 + u8::from(self.proto3)));
        if !scope.is_empty() {
            self.line(format_args!("package {scope};"));
        }
        let marked = |list| file.values(list).iter().filter_map(Value::as_i32).collect();
        let (public, weak): (BTreeSet<_>, BTreeSet<_>) =
            (marked("public_dependency"), marked("weak_dependency"));
        let imports = file.values("dependency").iter().filter_map(Value::as_str).zip(0..);
        self.gap();
        for (path, at) in self.sorted(imports.collect(), |&(path, _)| path) {
            let mark = [(&public, "public "), (&weak, "weak ")];
            let mark = mark.iter().find(|(set, _)| set.contains(&at)).map_or("", |(_, mark)| mark);
            self.line(format_args!("import {mark}{};", quote(path.as_bytes())));
        }
        self.gap();
        self.options(file);
        let mut pending = Pending::new(scope, file.parts("message_type"), &file.parts("extension"));
        self.definitions(scope, file, &mut pending)?;
        for service in file.parts("service") {
            self.service(service)?;
        }
        self.out.truncate(self.out.trim_end().len() + 1);
        Ok(())
    }

    /// The messages, enums and extensions of a file or a message.
    fn definitions(&mut self, scope: &str, of: Part<'a>, pending: &mut Pending<'a>) -> Printed {
        while !pending.queue.is_empty() {
            self.messages_before_inline(scope, pending)?;
        }
        for one in self.sorted(of.parts("enum_type"), |one| one.name()) {
            self.enumeration(one)?;
        }
        let key = |field: &Part<'a>| (field.text("extendee"), field.number("number"));
        let extensions = self.sorted(of.parts("extension"), key);
        for fields in extensions.chunk_by(|a, b| a.text("extendee") == b.text("extendee")) {
            let head = format!("extend {}", self.type_name(scope, fields[0], "extendee"));
            self.gap();
            self.block(head, |this| {
                fields.iter().try_for_each(|&field| this.field(scope, field, pending))
            })?;
        }
        Ok(())
    }

    fn messages_before_inline(&mut self, scope: &str, pending: &mut Pending<'a>) -> Printed {
        while let Some(Some(message)) = pending.queue.pop_front() {
            self.gap();
            self.block(format_args!("message {}", message.name()), |this| {
                this.body(scope, message)
            })?;
        }
        Ok(())
    }

    fn body(&mut self, scope: &str, message: Part<'a>) -> Printed {
        let scope = &join(scope, message.name());
        self.options(message);
        self.reserved(message, 1, MAX_FIELD_NUMBER);
        for range in self.sorted(message.parts("extension_range"), |range| range.number("start")) {
            let (span, options) = (span(range, 1, MAX_FIELD_NUMBER), bracketed(&range.options()));
            self.line(format_args!("extensions {span}{options};"));
        }

        let fields = self.sorted(message.parts("field"), |field| field.number("number"));
        let declarers = [&fields[..], &message.parts("extension")].concat();
        let mut pending = Pending::new(scope, message.parts("nested_type"), &declarers);
        let oneofs = message.parts("oneof_decl");
        let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &field in &fields {
            members.entry(oneof_of(field)).or_default().push(field);
        }
        for field in fields {
            let index = oneof_of(field);
            let together = if index.is_some() { members.remove(&index) } else { Some(vec![field]) };
            let Some(together) = together else { continue };
            for field in &together {
                if pending.inline.contains_key(field.name()) {
                    self.messages_before_inline(scope, &mut pending)?;
                }
            }
            let Some(index) = index else {
                self.field(scope, field, &mut pending)?;
                continue;
            };
            let oneof = usize::try_from(index).ok().and_then(|index| oneofs.get(index));
            let oneof = *oneof.ok_or_else(|| malformed(scope, field, "oneof"))?;
            self.block(format_args!("oneof {}", oneof.name()), |this| {
                this.options(oneof);
                together.iter().try_for_each(|&field| this.field(scope, field, &mut pending))
            })?;
        }
        self.definitions(scope, message, &mut pending)
    }

    fn field(&mut self, scope: &str, field: Part<'a>, pending: &mut Pending<'a>) -> Printed {
        let label = match field.number("label").and_then(|label| label.try_into().ok()) {
            Some(Label::Repeated) => "repeated ",
            Some(Label::Required) => "required ",
            _ if field.flag("proto3_optional") => "optional ",
            _ if self.proto3 || oneof_of(field).is_some() => "",
            _ => "optional ",
        };
        let mut options = field.options();
        if let Some(name) =
            field.text("json_name").filter(|n| *n != camel_case(field.name(), false))
        {
            options.insert(0, format!("json_name = {}", quote(name.as_bytes())));
        }
        if let Some(text) = field.text("default_value") {
            let value = default(field, text).ok_or_else(|| malformed(scope, field, "default"))?;
            options.insert(0, format!("default = {value}"));
        }
        let tail = format!("= {}{}", field.number("number").unwrap_or(0), bracketed(&options));
        let of = match (pending.inline.remove(field.name()), is_group(field)) {
            (Some(group), true) => {
                let head = format!("{label}group {} {tail}", group.name());
                return self.block(head, |this| this.body(scope, group));
            }
            (None, true) => return Err(malformed(scope, field, "group")),
            (Some(entry), false) => {
                let (inner, sides) = (join(scope, entry.name()), entry.parts("field"));
                let sides: Vec<_> = sides.iter().map(|&side| self.type_of(&inner, side)).collect();
                format!("map<{}>", sides.join(", "))
            }
            (None, false) => format!("{label}{}", self.type_of(scope, field)),
        };
        self.line(format_args!("{of} {} {tail};", field.name()));
        Ok(())
    }

    fn type_of(&self, scope: &str, field: Part<'_>) -> String {
        match kind(field) {
            None | Some(Type::Message | Type::Enum) => self.type_name(scope, field, "type_name"),
            Some(scalar) => scalar.as_str_name().trim_start_matches("TYPE_").to_lowercase(),
        }
    }

    /// The type that `part` names under `key`, spelt to mean the same from inside `scope`.
    fn type_name(&self, scope: &str, part: Part<'_>, key: &str) -> String {
        let absolute = part.text(key).unwrap_or_default();
        shortest(absolute, scope, self.package, &self.symbols).to_owned()
    }

    /// A message's ranges end one `past` their last number, and an enum's do not.
    fn reserved(&mut self, of: Part<'a>, past: i32, max: i32) {
        for range in self.sorted(of.parts("reserved_range"), |range| range.number("start")) {
            self.line(format_args!("reserved {};", span(range, past, max)));
        }
        let names = of.values("reserved_name").iter().filter_map(Value::as_str).collect();
        for name in self.sorted(names, |&name| name) {
            self.line(format_args!("reserved {};", quote(name.as_bytes())));
        }
    }

    fn enumeration(&mut self, one: Part<'a>) -> Printed {
        // The first value is the default, so it stays first.
        let values = one.parts("value").into_iter().enumerate().collect();
        let values = self.sorted(values, |&(at, value)| (at > 0, value.number("number")));
        self.gap();
        self.block(format_args!("enum {}", one.name()), |this| {
            this.options(one);
            this.reserved(one, 0, i32::MAX);
            for (_, value) in values {
                let (number, options) = (value.number("number").unwrap_or(0), value.options());
                this.line(format_args!("{} = {number}{};", value.name(), bracketed(&options)));
            }
            Ok(())
        })
    }

    fn service(&mut self, service: Part<'a>) -> Printed {
        let scope = &join(self.package, service.name());
        self.gap();
        self.block(format_args!("service {}", service.name()), |this| {
            this.options(service);
            for method in service.parts("method") {
                let side = |streams, key| {
                    let stream = if method.flag(streams) { "stream " } else { "" };
                    format!("({stream}{})", this.type_name(scope, method, key))
                };
                let input = side("client_streaming", "input_type");
                let output = side("server_streaming", "output_type");
                let head = format!("rpc {} {input} returns {output}", method.name());
                if method.options().is_empty() {
                    this.line(head + ";");
                    continue;
                }
                this.block(head, |this| {
                    this.options(method);
                    Ok(())
                })?;
            }
            Ok(())
        })
    }
}

fn kind(field: Part<'_>) -> Option<Type> {
    field.number("type")?.try_into().ok()
}

fn is_group(field: Part<'_>) -> bool {
    kind(field) == Some(Type::Group)
}

/// The oneof that the source put `field` in, as opposed to the one that `optional` makes.
fn oneof_of(field: Part<'_>) -> Option<i32> {
    field.number("oneof_index").filter(|_| !field.flag("proto3_optional"))
}

fn default(field: Part<'_>, text: &str) -> Option<String> {
    match kind(field) {
        Some(Type::String) => Some(quote(text.as_bytes())),
        // A descriptor holds these already escaped.
        Some(Type::Bytes) => {
            let bare = text.replace("\\\\", "").replace("\\\"", "");
            (!bare.contains('"') && !bare.ends_with('\\')).then(|| format!("\"{text}\""))
        }
        _ => {
            let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
            plain.then(|| text.to_owned())
        }
    }
}

fn span(range: Part<'_>, past: i32, max: i32) -> String {
    let start = range.number("start").unwrap_or(0);
    match range.number("end").unwrap_or(0).saturating_sub(past) {
        end if end == start => start.to_string(),
        end if end >= max => format!("{start} to max"),
        end => format!("{start} to {end}"),
    }
}

fn bracketed(options: &[String]) -> String {
    if options.is_empty() { String::new() } else { format!(" [{}]", options.join(", ")) }
}

fn camel_case(name: &str, mut upper: bool) -> String {
    let mut camel = String::new();
    for c in name.chars() {
        if c != '_' {
            camel.push(if upper { c.to_ascii_uppercase() } else { c });
        }
        upper = c == '_';
    }
    camel
}

fn malformed(scope: &str, field: Part<'_>, what: &str) -> SchemaError {
    SchemaError::new(format_args!("{} has an invalid {what}", join(scope, field.name())))
}
