//! Reads the parts of a descriptor by name, and writes its options and strings as `.proto` text.
//!
//! A descriptor is held as a dynamic message, because the generated types drop custom options.

use prost_reflect::{DynamicMessage, Kind, Value};

/// A file, message, field or any other part of a descriptor.
#[derive(Clone, Copy)]
pub(super) struct Part<'a>(pub &'a DynamicMessage);

impl<'a> Part<'a> {
    fn get(self, name: &str) -> Option<&'a Value> {
        self.0.fields().find(|(field, _)| field.name() == name).map(|(_, value)| value)
    }

    pub fn name(self) -> &'a str {
        self.text("name").unwrap_or_default()
    }

    pub fn text(self, name: &str) -> Option<&'a str> {
        self.get(name)?.as_str()
    }

    pub fn number(self, name: &str) -> Option<i32> {
        self.get(name).and_then(|value| value.as_i32().or(value.as_enum_number()))
    }

    pub fn flag(self, name: &str) -> bool {
        self.get(name).and_then(Value::as_bool).unwrap_or(false)
    }

    pub fn values(self, name: &str) -> &'a [Value] {
        self.get(name).and_then(Value::as_list).unwrap_or_default()
    }

    pub fn parts(self, name: &str) -> Vec<Self> {
        self.values(name).iter().filter_map(Value::as_message).map(Part).collect()
    }

    pub fn is_map_entry(self) -> bool {
        self.get("options").and_then(Value::as_message).is_some_and(|o| Part(o).flag("map_entry"))
    }

    /// Each option as `name = value`, in order of number.
    pub fn options(self) -> Vec<String> {
        let options = self.get("options").and_then(Value::as_message);
        let settings = options.into_iter().flat_map(|options| settings(options, ('(', ')')));
        let settings = settings.filter(|(name, _)| name != "uninterpreted_option");
        settings.map(|(name, value)| format!("{name} = {value}")).collect()
    }
}

/// The name and value of all that `message` sets, with an extension's name between `brackets`.
fn settings(message: &DynamicMessage, brackets: (char, char)) -> Vec<(String, String)> {
    let mut settings = Vec::new();
    for (field, value) in message.fields() {
        let name = match field.kind() {
            Kind::Message(group) if field.is_group() => group.name().to_owned(),
            _ => field.name().to_owned(),
        };
        settings.extend(literals(value, &field.kind()).into_iter().map(|v| (name.clone(), v)));
    }
    for (extension, value) in message.extensions() {
        let name = format!("{}{}{}", brackets.0, extension.full_name(), brackets.1);
        settings.extend(literals(value, &extension.kind()).into_iter().map(|v| (name.clone(), v)));
    }
    settings
}

/// Text spells an option's name out for every value. This is what the long names would add up to.
pub(super) fn repeated_name_bytes(message: &DynamicMessage) -> usize {
    fn of(name: &str, value: &Value) -> usize {
        let own = name.len().saturating_sub(32);
        match value {
            Value::Message(message) => own + repeated_name_bytes(message),
            Value::List(items) => items.iter().map(|item| of(name, item)).sum(),
            Value::Map(entries) => entries.values().map(|value| of(name, value)).sum(),
            _ => own,
        }
    }
    let fields = message.fields().map(|(field, value)| of(field.name(), value));
    fields.chain(message.extensions().map(|(field, value)| of(field.full_name(), value))).sum()
}

/// One literal for each value that a field holds.
fn literals(value: &Value, kind: &Kind) -> Vec<String> {
    let literal = match value {
        Value::Bool(value) => value.to_string(),
        Value::I32(value) => value.to_string(),
        Value::I64(value) => value.to_string(),
        Value::U32(value) => value.to_string(),
        Value::U64(value) => value.to_string(),
        Value::F32(value) => format!("{value:?}").to_lowercase(),
        Value::F64(value) => format!("{value:?}").to_lowercase(),
        Value::String(value) => quote(value.as_bytes()),
        Value::Bytes(value) => quote(value),
        Value::EnumNumber(number) => {
            let known = kind.as_enum().and_then(|of| of.get_value(*number));
            known.map_or_else(|| number.to_string(), |value| value.name().to_owned())
        }
        Value::Message(message) => {
            let members = settings(message, ('[', ']'));
            let members: Vec<_> = members.iter().map(|(k, v)| format!("{k}: {v}")).collect();
            format!("{{{}}}", members.join(", "))
        }
        Value::List(items) => return items.iter().flat_map(|item| literals(item, kind)).collect(),
        Value::Map(entries) => {
            let field = kind.as_message().and_then(|entry| entry.get_field(2));
            let kind = field.map_or(Kind::Int32, |field| field.kind());
            let entries = entries.iter().map(|(key, value)| {
                let key = literals(&key.clone().into(), &kind).concat();
                format!("{{key: {key}, value: {}}}", literals(value, &kind).concat())
            });
            let mut entries: Vec<_> = entries.collect();
            entries.sort();
            return entries;
        }
    };
    vec![literal]
}

/// A string literal.
pub(super) fn quote(bytes: &[u8]) -> String {
    let octal = |bytes: &[u8]| bytes.iter().map(|byte| format!("\\{byte:03o}")).collect::<String>();
    let mut text = String::from('"');
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\\' => text.extend(['\\', c]),
                '\n' => text.push_str("\\n"),
                _ if c.is_control() => text.push_str(&octal(c.to_string().as_bytes())),
                _ => text.push(c),
            }
        }
        text.push_str(&octal(chunk.invalid()));
    }
    text + "\""
}
