//! Finds what a `$ref` points to, among a schema and its registered references and nowhere else.

use std::collections::BTreeMap;

use jsonschema::{Draft, uri};
use serde_json::Value;

use super::shape::{Holds, holds};
use crate::limits::{MAX_DEPTH, Parts, check_name};
use crate::{SchemaError, json_text};

/// The base of a document that declares none. Relative names resolve against it.
const ROOT: &str = "schema:///";

/// Parses a document and checks it against its draft's meta-schema.
pub(super) fn read(text: &str) -> Result<Value, SchemaError> {
    let document = json_text::parse(text.as_bytes(), MAX_DEPTH).map_err(SchemaError::new)?;
    let verdict = match draft_of(&document) {
        Draft::Draft4 => jsonschema::draft4::meta::validate(&document),
        Draft::Draft6 => jsonschema::draft6::meta::validate(&document),
        Draft::Draft7 => jsonschema::draft7::meta::validate(&document),
        Draft::Draft201909 => jsonschema::draft201909::meta::validate(&document),
        _ => jsonschema::draft202012::meta::validate(&document),
    };
    verdict.map_err(|error| {
        SchemaError::new(format_args!("#{}: {}", error.instance_path(), error.masked_with("this")))
    })?;
    Ok(document)
}

/// As in Confluent's registry, a document that names no known draft is draft 7.
fn draft_of(document: &Value) -> Draft {
    match Draft::Draft7.detect(document) {
        Draft::Unknown => Draft::Draft7,
        known => known,
    }
}

/// A subschema, with what is needed to read it.
#[derive(Clone)]
pub(super) struct Place<'a> {
    pub value: &'a Value,
    pub draft: Draft,
    /// The URI that its `$ref` is relative to. It has no fragment.
    base: String,
}

impl<'a> Place<'a> {
    /// The place of `value`, which lies directly inside this one.
    pub fn enter(&self, value: &'a Value) -> Result<Self, SchemaError> {
        let mut place = Self { value, ..self.clone() };
        if let Some(id) = place.id() {
            place.base = locate(&self.base, id)?;
        }
        Ok(place)
    }

    /// Before 2019-09, everything beside a `$ref` is ignored.
    pub fn is_only_ref(&self) -> bool {
        self.draft <= Draft::Draft7 && self.value["$ref"].is_string()
    }

    fn id(&self) -> Option<&'a str> {
        self.value[if self.draft == Draft::Draft4 { "id" } else { "$id" }].as_str()
    }
}

/// The documents, embedded resources and anchors that can be referred to, by URI.
#[derive(Default)]
pub(super) struct Index<'a> {
    places: BTreeMap<(String, String), Place<'a>>,
    /// The references, by the names they were registered under.
    named: BTreeMap<&'a str, Place<'a>>,
    parts: Parts,
}

impl<'a> Index<'a> {
    /// Returns the index, and the place of `document` in it.
    pub fn new(
        document: &'a Value,
        references: &'a [(&'a str, Value)],
    ) -> Result<(Self, Place<'a>), SchemaError> {
        let mut index = Self::default();
        let root = index.add_document(ROOT.to_owned(), document)?;
        for (at, (name, reference)) in references.iter().enumerate() {
            let location = locate(&root.base, name).unwrap_or_else(|_| format!("{ROOT}{at}"));
            let place = index.add_document(location, reference);
            index.named.insert(name, place.map_err(|error| error.in_reference(name))?);
        }
        Ok((index, root))
    }

    fn add_document(&mut self, base: String, value: &'a Value) -> Result<Place<'a>, SchemaError> {
        let place = Place { value, draft: draft_of(value), base: base.clone() }.enter(value)?;
        self.places.entry((base, String::new())).or_insert_with(|| place.clone());
        self.add(&place)?;
        Ok(place)
    }

    fn add(&mut self, place: &Place<'a>) -> Result<(), SchemaError> {
        self.parts.add(1)?;
        let id = place.id().map(|id| id.split_once('#').map_or("", |(_, anchor)| anchor));
        let anchors = ["$anchor", "$dynamicAnchor"].map(|key| place.value[key].as_str());
        for anchor in anchors.into_iter().chain([id]).flatten() {
            let key = (place.base.clone(), anchor.to_owned());
            self.places.entry(key).or_insert_with(|| place.clone());
        }
        for (keyword, value) in place.value.as_object().into_iter().flatten() {
            let holds = match keyword.as_str() {
                "definitions" | "$defs" | "dependencies" => Holds::Named,
                "additionalItems" => Holds::One,
                "items" if value.is_array() => Holds::List,
                _ => holds(keyword),
            };
            for inner in holds.subschemas(value).filter(|inner| inner.is_object()) {
                self.add(&place.enter(inner)?)?;
            }
        }
        Ok(())
    }

    pub fn resolve(&self, from: &Place<'a>, reference: &str) -> Result<Place<'a>, SchemaError> {
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let whole = |base: String| self.places.get(&(base, String::new()));
        let resource = match document {
            "" => whole(from.base.clone()),
            _ => self.named.get(document).or_else(|| whole(locate(&from.base, document).ok()?)),
        };
        let resource = resource.ok_or_else(|| {
            SchemaError::new(format_args!(
                "unknown $ref {reference:.200}; files and URLs are never read, so register that \
                 schema and add a reference with this name"
            ))
        })?;
        let dangling = || SchemaError::new(format_args!("$ref {reference:.200} points to nothing"));
        let fragment = percent_decode(fragment);
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self
                .places
                .get(&(resource.base.clone(), fragment))
                .cloned()
                .ok_or_else(dangling);
        }
        fragment.split('/').skip(1).try_fold(resource.clone(), |place, token| {
            place.enter(place.value.pointer(&format!("/{token}")).ok_or_else(dangling)?)
        })
    }
}

/// The URI that `reference` names from `base`, without its fragment.
fn locate(base: &str, reference: &str) -> Result<String, SchemaError> {
    check_name(reference)?;
    let path = reference.split('#').next().unwrap_or_default();
    let mut location = base.to_owned();
    if !path.is_empty() {
        let base = uri::from_str(base).map_err(SchemaError::new)?;
        let resolved = uri::resolve_against(&base.borrow(), &path.replace(' ', "%20"));
        location = resolved.map_err(SchemaError::new)?.into_string();
        check_name(&location)?;
    }
    Ok(location)
}

fn percent_decode(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let byte = piece.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok());
        bytes.push(byte.unwrap_or(b'%'));
        bytes.extend(&piece.as_bytes()[if byte.is_some() { 2 } else { 0 }..]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
