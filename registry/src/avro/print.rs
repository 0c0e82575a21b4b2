//! The canonical text of a valid Avro schema.
//!
//! Like Confluent's, it is one line with attributes in the order of Avro's Java library, and keeps
//! the docs, defaults and aliases that Avro's own Parsing Canonical Form drops.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{declared_name, split};

pub(super) fn canonical(schema: &Value) -> String {
    print(schema, "")
}

fn print(schema: &Value, namespace: &str) -> String {
    if let Value::Array(branches) = schema {
        return list(branches.iter().map(|branch| print(branch, namespace)));
    }
    let kind = schema.as_str().or(schema["type"].as_str()).unwrap_or_default();
    let mut members = Members::of(schema);
    match kind {
        "array" | "map" => {
            let key = if kind == "array" { "items" } else { "values" };
            members.keep(&["type"]);
            members.set(key, print(&schema[key], namespace));
        }
        "record" | "enum" | "fixed" => {
            let full = declared_name(schema, namespace).unwrap_or_default();
            let (own, name) = split(&full);
            members.keep(&["type"]);
            members.set("name", quote(name));
            members.rest.remove("namespace");
            if own != namespace {
                members.set("namespace", quote(own));
            }
            members.keep(&["doc"]);
            if let ("record", Some(fields)) = (kind, schema["fields"].as_array()) {
                members.set("fields", list(fields.iter().map(|one| field(one, own))));
            }
            members.keep(&["symbols", "default", "size"]);
        }
        _ => {
            let (own, name) = split(kind);
            let keyword = matches!(name, "array" | "map" | "record" | "enum" | "fixed");
            let name = quote(if own == namespace && !keyword { name } else { kind });
            if members.rest.len() <= 1 {
                return name;
            }
            members.set("type", name);
        }
    }
    members.finish()
}

fn field(field: &Value, namespace: &str) -> String {
    let mut members = Members::of(field);
    members.keep(&["name"]);
    members.set("type", print(&field["type"], namespace));
    if field["order"] == "ascending" {
        members.rest.remove("order");
    }
    members.keep(&["doc", "default", "order", "aliases"]);
    members.finish()
}

/// An object's members: those printed so far, and the rest, which follow in order of name.
struct Members<'a> {
    printed: Vec<String>,
    rest: BTreeMap<&'a str, &'a Value>,
}

impl<'a> Members<'a> {
    fn of(object: &'a Value) -> Self {
        let members = object.as_object().into_iter().flatten();
        Self { printed: Vec::new(), rest: members.map(|(key, v)| (key.as_str(), v)).collect() }
    }

    fn set(&mut self, key: &str, json: String) {
        self.rest.remove(key);
        self.printed.push(format!("{}:{json}", quote(key)));
    }

    fn keep(&mut self, keys: &[&str]) {
        for &key in keys {
            if let Some(value) = self.rest.remove(key) {
                self.set(key, value.to_string());
            }
        }
    }

    fn finish(mut self) -> String {
        let rest: Vec<_> = self.rest.keys().copied().collect();
        self.keep(&rest);
        format!("{{{}}}", self.printed.join(","))
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(","))
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
