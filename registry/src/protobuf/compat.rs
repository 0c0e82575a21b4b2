//! The "Updating A Message Type" rules of Protobuf's guide, under Confluent's names.
//!
//! Any message of the writer's file may be a record, so each must be in the reader's file too.
//! Imported messages are compared where fields lead to them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Display;

use prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor, OneofDescriptor};

use super::{Protobuf, relative};
use crate::compat::{Finding, MAX_FINDINGS};

impl Protobuf {
    pub fn reads(&self, writer: &Self) -> Vec<Finding> {
        let (ours, theirs) = (self.file.package_name(), writer.file.package_name());
        if ours != theirs {
            let detail =
                format!("the reader's package is \"{ours}\" and the writer's \"{theirs}\"");
            return vec![Finding::new("PACKAGE_CHANGED", detail)];
        }
        let pool = writer.file.parent_pool();
        let own = pool.all_messages().filter(|message| message.parent_file() == writer.file);
        let mut comparison = Comparison { package: ours, ..Comparison::default() };
        own.filter(|message| !message.is_map_entry()).for_each(|message| comparison.visit(message));
        while let Some(theirs) = comparison.queue.pop_front() {
            let name = theirs.full_name();
            match self.file.parent_pool().get_message_by_name(name) {
                Some(ours) => comparison.message(&ours, &theirs),
                None => comparison.report(name, "MESSAGE_REMOVED", "the reader lacks this message"),
            }
        }
        comparison.findings
    }
}

#[derive(Default)]
struct Comparison<'a> {
    package: &'a str,
    /// The writer's messages that are still to be compared.
    queue: VecDeque<MessageDescriptor>,
    seen: BTreeSet<String>,
    findings: Vec<Finding>,
}

impl Comparison<'_> {
    fn visit(&mut self, message: MessageDescriptor) {
        if self.seen.insert(message.full_name().to_owned()) {
            self.queue.push_back(message);
        }
    }

    fn report(&mut self, name: &str, rule: &'static str, detail: impl Display) {
        if self.findings.len() < MAX_FINDINGS {
            let path = relative(name, self.package).rsplit('.');
            self.findings.push(path.fold(Finding::new(rule, detail), Finding::under));
        }
    }

    fn message(&mut self, reader: &MessageDescriptor, writer: &MessageDescriptor) {
        for ours in reader.fields() {
            let theirs = writer.get_field(ours.number());
            if is_required(&ours) && !theirs.as_ref().is_some_and(is_required) {
                let detail = "the reader requires this field and the writer does not";
                self.report(ours.full_name(), "REQUIRED_FIELD_ADDED", detail);
            }
            if let Some(theirs) = theirs {
                self.field(ours.full_name(), &ours, &theirs);
            }
        }
        let kept: BTreeSet<_> = reader.oneofs().map(|oneof| oneof.name().to_owned()).collect();
        for theirs in writer.fields() {
            let ours = reader.get_field(theirs.number());
            if ours.is_none() && is_required(&theirs) {
                let detail = "the writer requires this field and the reader lacks it";
                self.report(theirs.full_name(), "REQUIRED_FIELD_REMOVED", detail);
            }
            if let Some(oneof) = oneof_of(&theirs).filter(|oneof| kept.contains(oneof.name()))
                && ours.as_ref().and_then(oneof_of).is_none_or(|ours| ours.name() != oneof.name())
            {
                let detail = format!("the reader's oneof {} lacks this field", oneof.name());
                self.report(theirs.full_name(), "ONEOF_FIELD_REMOVED", detail);
            }
        }
        reader.oneofs().for_each(|oneof| self.oneof(&oneof, writer));
    }

    /// A reader keeps one member of a oneof, so the writer must not be able to set two.
    fn oneof(&mut self, oneof: &OneofDescriptor, writer: &MessageDescriptor) {
        let mut origins = BTreeMap::new();
        for ours in oneof.fields() {
            let Some(theirs) = writer.get_field(ours.number()) else { continue };
            let home = oneof_of(&theirs);
            let origin = home.as_ref().map_or(theirs.name(), OneofDescriptor::name);
            origins.entry(origin.to_owned()).or_insert(ours);
        }
        if origins.len() < 2 {
            return;
        }
        let rule = match origins.remove(oneof.name()) {
            Some(_) => "FIELD_MOVED_TO_EXISTING_ONEOF",
            None => "MULTIPLE_FIELDS_MOVED_TO_ONEOF",
        };
        for field in origins.values() {
            let name = oneof.name();
            let detail = format!("the writer may set this along with another member of {name}");
            self.report(field.full_name(), rule, detail);
        }
    }

    fn field(&mut self, name: &str, ours: &FieldDescriptor, theirs: &FieldDescriptor) {
        let rule = match (ours.kind(), theirs.kind()) {
            _ if ours.is_map() != theirs.is_map() || ours.is_group() != theirs.is_group() => {
                "FIELD_KIND_CHANGED"
            }
            (Kind::Message(reader), Kind::Message(writer)) if ours.is_map() => {
                for (ours, theirs) in reader.fields().zip(writer.fields()) {
                    self.field(name, &ours, &theirs);
                }
                return;
            }
            (Kind::Message(reader), Kind::Message(writer)) => {
                if reader.full_name() == writer.full_name() {
                    return self.visit(writer);
                }
                "FIELD_NAMED_TYPE_CHANGED"
            }
            (Kind::Message(_), _) | (_, Kind::Message(_)) => "FIELD_KIND_CHANGED",
            (reader, writer) if family(&reader) != family(&writer) => "FIELD_SCALAR_KIND_CHANGED",
            (Kind::String | Kind::Bytes, _) => return,
            _ if ours.is_list() != theirs.is_list() => "FIELD_NUMERIC_LABEL_CHANGED",
            _ => return,
        };
        let (ours, theirs) = (describe(ours), describe(theirs));
        self.report(name, rule, format!("the reader's {ours} cannot read the writer's {theirs}"));
    }
}

fn is_required(field: &FieldDescriptor) -> bool {
    field.cardinality() == Cardinality::Required
}

fn oneof_of(field: &FieldDescriptor) -> Option<OneofDescriptor> {
    field.containing_oneof().filter(|_| !field.field_descriptor_proto().proto3_optional())
}

/// One type for all those that the guide lets replace each other.
fn family(kind: &Kind) -> Kind {
    match kind {
        Kind::Int64 | Kind::Uint32 | Kind::Uint64 | Kind::Bool | Kind::Enum(_) => Kind::Int32,
        Kind::Sint64 => Kind::Sint32,
        Kind::Sfixed32 => Kind::Fixed32,
        Kind::Sfixed64 => Kind::Fixed64,
        Kind::String => Kind::Bytes,
        other => other.clone(),
    }
}

fn describe(field: &FieldDescriptor) -> String {
    match field.kind() {
        _ if field.is_map() => "map".to_owned(),
        _ if field.is_group() => "group".to_owned(),
        kind if field.is_list() => format!("repeated {kind:?}"),
        kind => format!("{kind:?}"),
    }
}
