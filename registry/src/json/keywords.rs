//! Compares the plain keywords of two subschemas: types, values, bounds, properties and items.
//!
//! Rules have Confluent's names, in which "added" and "removed" describe the reader.

use std::collections::BTreeSet;

use jsonschema::json::cmp;
use serde_json::Value;

use super::bounds::{BOUNDS, Bound, Types, keeps, values};
use super::compat::{Comparison, Findings};
use super::shape::{Sub, weight};
use crate::compat::Finding;

fn under(segment: &str, findings: Findings) -> impl Iterator<Item = Finding> {
    findings.into_iter().map(move |finding| finding.under(segment))
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

impl Comparison {
    /// Why a value of a `possible` type that all the `writers` accept may fail `reader`.
    pub fn plain(&mut self, writers: &[Sub<'_>], possible: Types, reader: Sub<'_>) -> Findings {
        let anything = [reader.with(&Value::Bool(true))];
        let writers = if writers.is_empty() { &anything } else { writers };
        let allowed = self.types(reader);
        if possible & allowed != possible {
            let rule = match values(reader.value) {
                _ if (possible & allowed).is_empty() => "TYPE_CHANGED",
                Some(_) => "ENUM_ARRAY_NARROWED",
                None => "TYPE_NARROWED",
            };
            let detail = format!("the reader takes {allowed} and the writer may send {possible}");
            return vec![Finding::new(rule, detail)];
        }
        let may_be = |types: Types| !(possible & types).is_empty();
        let mut findings = self.any(writers, |this, writer| this.listed(writer, possible, reader));
        for bound in BOUNDS.iter().filter(|bound| may_be(bound.applies_to)) {
            findings.extend(self.bound(writers, bound, reader));
        }
        if may_be(Types::OBJECT) {
            findings.extend(self.required(writers, reader));
            findings.extend(self.properties(writers, reader));
            findings.extend(self.any(writers, |this, writer| this.other_names(writer, reader)));
            findings.extend(self.any(writers, |this, writer| this.dependencies(writer, reader)));
        }
        if may_be(Types::ARRAY) {
            findings.extend(self.any(writers, |this, writer| this.items(writer, reader)));
        }
        if let Some(banned) = reader.get("not") {
            findings.extend(self.any(writers, |this, writer| match writer.get("not") {
                Some(avoided) if this.compare(banned, avoided).is_empty() => Vec::new(),
                _ => vec![Finding::new("NOT_TYPE_EXTENDED", "the reader's \"not\" bans more")],
            }));
        }
        findings.extend(self.any(writers, |this, writer| this.opaque(writer, reader)));
        findings
    }

    /// Passes if `check` does for any of `writers`, since a written value meets them all.
    fn any<'a>(
        &mut self,
        writers: &[Sub<'a>],
        mut check: impl FnMut(&mut Self, Sub<'a>) -> Findings,
    ) -> Findings {
        let mut first = None;
        for &writer in writers {
            let findings = if self.budget.spend(1) { check(self, writer) } else { Vec::new() };
            if findings.is_empty() {
                return findings;
            }
            self.budget.spend(4 * findings.len());
            first = first.or(Some(findings));
        }
        first.unwrap_or_default()
    }

    fn listed(&mut self, writer: Sub<'_>, possible: Types, reader: Sub<'_>) -> Findings {
        let only = reader.value.get("const").map(std::slice::from_ref);
        for allowed in only.into_iter().chain(reader.value["enum"].as_array().map(Vec::as_slice)) {
            let Some(sent) = values(writer.value) else {
                let detail = "the reader lists its values and the writer does not";
                return vec![Finding::new("ENUM_ARRAY_NARROWED", detail)];
            };
            self.budget.spend(allowed.len() + sent.len());
            let texts: BTreeSet<_> = allowed.iter().filter_map(Value::as_str).collect();
            let mut is_allowed = |value: &Value| match value.as_str() {
                Some(text) => texts.contains(text),
                None => {
                    self.budget.spend(weight(value) * allowed.len() / 16)
                        && allowed.iter().any(|one| cmp::equal(one, value))
                }
            };
            let mut sent = sent.iter().filter(|value| possible.include(value));
            if let Some(lost) = sent.find(|value| !is_allowed(value)) {
                self.budget.spend(weight(lost));
                let detail = format!("the reader lacks the writer's value {lost}");
                return vec![Finding::new("ENUM_ARRAY_NARROWED", detail)];
            }
        }
        Vec::new()
    }

    fn bound(&mut self, writers: &[Sub<'_>], bound: &Bound, reader: Sub<'_>) -> Findings {
        let keyword = bound.keyword;
        let Some(limit) = reader.value.get(keyword) else { return Vec::new() };
        self.any(writers, |this, writer| {
            this.budget.spend(weight(limit) + weight(&writer.value[keyword]));
            let (rule, theirs) = match writer.value.get(keyword) {
                _ if keeps(writer.value, keyword, limit) => return Vec::new(),
                Some(theirs) => (bound.tightened, theirs.to_string()),
                None => (bound.added, "none".to_owned()),
            };
            vec![Finding::new(
                rule,
                format!("the reader has {keyword} {limit} and the writer {theirs}"),
            )]
        })
    }

    fn required(&mut self, writers: &[Sub<'_>], reader: Sub<'_>) -> Findings {
        let sent: BTreeSet<_> =
            writers.iter().flat_map(|w| strings(&w.value["required"])).collect();
        self.budget.spend(sent.len() + weight(&reader.value["required"]));
        let mut findings = Vec::new();
        for name in strings(&reader.value["required"]).filter(|name| !sent.contains(name)) {
            let property = reader.with(&reader.value["properties"][name]);
            let mut chain = std::iter::successors(Some(property), |schema| schema.target());
            if chain.any(|schema| schema.get("default").is_some()) || !self.budget.spend(4) {
                continue;
            }
            let is_known = writers.iter().any(|w| w.value["properties"].get(name).is_some());
            let is_open = writers.iter().all(|w| w.or_any("additionalProperties").value == true);
            let rule = match is_known || is_open {
                true => "REQUIRED_ATTRIBUTE_ADDED",
                false => "REQUIRED_PROPERTY_ADDED_TO_UNOPEN_CONTENT_MODEL",
            };
            let detail = "the reader requires this property and the writer may leave it out";
            findings.push(Finding::new(rule, detail).under(name));
        }
        findings
    }

    /// The subschemas that `object` applies to a property of this name. There is at least one.
    fn schemas_for<'a>(&mut self, object: Sub<'a>, name: &str) -> Vec<Sub<'a>> {
        let mut schemas: Vec<_> =
            object.get("properties").and_then(|p| p.get(name)).into_iter().collect();
        for (pattern, schema) in object.named("patternProperties") {
            if let Some(pattern) = object.of.patterns.get(pattern)
                && self.budget.spend(pattern.cost.steps(name).max(1 + name.len() / 4))
                && pattern.matches(name)
            {
                schemas.push(schema);
            }
        }
        if schemas.is_empty() {
            schemas.push(object.or_any("additionalProperties"));
        }
        schemas
    }

    /// The properties that either side names.
    fn properties(&mut self, writers: &[Sub<'_>], reader: Sub<'_>) -> Findings {
        let all = writers.iter().chain([&reader]).flat_map(|one| one.named("properties"));
        let names: BTreeSet<_> = all.map(|(name, _)| name.as_str()).collect();
        let mut findings = Vec::new();
        for name in names {
            if !self.budget.spend(writers.len() + name.len() / 64) {
                break;
            }
            let declares = |one: &Sub<'_>| one.value["properties"].get(name).is_some();
            let (declaring, silent): (Vec<_>, Vec<_>) = writers.iter().partition(|w| declares(w));
            let is_written = !declaring.is_empty();
            let sent = declaring.into_iter().chain(silent);
            let sent: Vec<_> = sent.flat_map(|&writer| self.schemas_for(writer, name)).collect();
            for taken in self.schemas_for(reader, name) {
                let found = self.any(&sent, |this, sent| this.compare(sent, taken));
                if found.is_empty() || (is_written && declares(&reader)) {
                    findings.extend(under(name, found));
                } else {
                    findings.push(one_sided(is_written, sent[0], taken).under(name));
                }
            }
        }
        findings
    }

    /// The properties that neither side names.
    fn other_names(&mut self, writer: Sub<'_>, reader: Sub<'_>) -> Findings {
        let rest = "additionalProperties";
        let (sent, taken) = (writer.or_any(rest), reader.or_any(rest));
        let patterns =
            |of: &Sub<'_>, pattern: &str| of.value["patternProperties"].get(pattern).is_some();
        let mut pairs = vec![(sent, taken)];
        for (pattern, theirs) in writer.named("patternProperties") {
            if !patterns(&reader, pattern) {
                pairs.push((theirs, taken));
            }
        }
        for (pattern, ours) in reader.named("patternProperties") {
            match writer.value["patternProperties"].get(pattern) {
                Some(theirs) => pairs.push((writer.with(theirs), ours)),
                // Patterns may overlap, so anything the writer allows may match this one.
                None => {
                    let all = writer.all("patternProperties").into_iter().chain([sent]);
                    pairs.extend(all.map(|theirs| (theirs, ours)));
                }
            }
        }
        self.budget.spend(pairs.len());
        let mut findings = Vec::new();
        if pairs.into_iter().any(|(sent, taken)| !self.compare(sent, taken).is_empty()) {
            let rule = match taken.value == false {
                true => "ADDITIONAL_PROPERTIES_REMOVED",
                false => "ADDITIONAL_PROPERTIES_NARROWED",
            };
            let detail = "the writer may send undeclared properties that the reader refuses";
            findings.push(Finding::new(rule, detail));
        }
        let names = "propertyNames";
        if !self.compare(writer.or_any(names), reader.or_any(names)).is_empty() {
            let detail = "the reader allows fewer names than the writer";
            findings.push(Finding::new("PROPERTY_NAMES_NARROWED", detail));
        }
        findings
    }

    fn dependencies(&mut self, writer: Sub<'_>, reader: Sub<'_>) -> Findings {
        let mut findings = Vec::new();
        for (name, needs) in reader.named("dependentRequired") {
            let theirs = &writer.value["dependentRequired"][name];
            if !self.budget.spend(weight(theirs) + weight(needs.value)) {
                break;
            }
            let sent: BTreeSet<_> = strings(theirs).collect();
            if let Some(lacking) = strings(needs.value).find(|need| !sent.contains(need)) {
                let rule = match theirs {
                    Value::Null => "DEPENDENCY_ARRAY_ADDED",
                    _ => "DEPENDENCY_ARRAY_EXTENDED",
                };
                let detail = format!("with this property the reader also requires {lacking}");
                findings.push(Finding::new(rule, detail).under(name));
            }
        }
        for (name, ours) in reader.named("dependentSchemas") {
            let theirs = writer.or_any("dependentSchemas").or_any(name);
            if !self.compare(theirs, ours).is_empty() {
                let detail = "with this property the reader demands more than the writer";
                findings.push(Finding::new("DEPENDENCY_SCHEMA_ADDED", detail).under(name));
            }
        }
        findings
    }

    fn items(&mut self, writer: Sub<'_>, reader: Sub<'_>) -> Findings {
        let (theirs, ours) = (writer.all("prefixItems"), reader.all("prefixItems"));
        let (sent, taken) = (writer.or_any("items"), reader.or_any("items"));
        let mut findings = Vec::new();
        for at in 0..theirs.len().max(ours.len()) {
            let (theirs, ours) = (theirs.get(at).copied(), ours.get(at).copied());
            let found = self.compare(theirs.unwrap_or(sent), ours.unwrap_or(taken));
            findings.extend(under(&format!("[{at}]"), found));
        }
        findings.extend(under("[]", self.compare(sent, taken)));
        findings
    }
}

/// The finding for a property that only one side declares.
fn one_sided(is_written: bool, sent: Sub<'_>, taken: Sub<'_>) -> Finding {
    let (rule, detail) = match is_written {
        true if taken.value == false => (
            "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL",
            "the writer may send this property and the reader allows no undeclared ones",
        ),
        true => (
            "PROPERTY_REMOVED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL",
            "the writer may send values that the reader refuses in an undeclared property",
        ),
        false if sent.value == true => (
            "PROPERTY_ADDED_TO_OPEN_CONTENT_MODEL",
            "only the reader declares this property, and the writer may send anything in it \
             because it lacks \"additionalProperties\": false",
        ),
        false => (
            "PROPERTY_ADDED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL",
            "the reader refuses values that the writer allows in an undeclared property",
        ),
    };
    Finding::new(rule, detail)
}
