//! Builds the table of types from an Avro schema and its references.
//!
//! apache-avro sees only an outline, without defaults, aliases and attributes, and rules on names,
//! symbols, duplicates and unions.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde_json::{Value, json};

use super::{Avro, Decimal, Field, Name, Type, TypeId, declared_name, print, qualify, split};
use crate::graph::dependency_order;
use crate::limits::{MAX_DEPTH, Parts, check_name};
use crate::schema::{Model, Parsed};
use crate::{Reference, SchemaError, json_text};

impl Avro {
    pub fn parse(text: &str, references: &[Reference<'_>]) -> Result<Parsed, SchemaError> {
        let document = read(text)?;
        let mut builder = Builder::default();
        let mut outlines = Vec::new();
        for (name, reference) in in_order(references)? {
            let lowered = builder.lower(&reference, "", "");
            outlines.push(lowered.map_err(|error| error.in_reference(name))?.1);
        }
        let (root, outline) = builder.lower(&document, "", "")?;
        outlines.push(outline);
        check_grammar(outlines)?;

        let avro = Self { types: builder.types, root };
        avro.check_finite()?;
        avro.check_defaults()?;
        let text = print::canonical(&document);
        Ok(Parsed { normalized: text.clone(), text, model: Model::Avro(avro) })
    }

    /// Refuses a record that holds itself with no union, array or map in between.
    fn check_finite(&self) -> Result<(), SchemaError> {
        let holds = |of: &Type| match of {
            Type::Record(_, fields) => fields.iter().map(|field| field.of).collect(),
            _ => Vec::new(),
        };
        let edges: Vec<_> = self.types.iter().map(holds).collect();
        dependency_order(&edges).map(drop).map_err(|id| {
            SchemaError::new(format_args!(
                "the record {} is circular: every value would contain another; make the field a \
                 union with null",
                self.types[id].label()
            ))
        })
    }
}

fn read(text: &str) -> Result<Value, SchemaError> {
    json_text::parse(text.as_bytes(), MAX_DEPTH).map_err(SchemaError::new)
}

fn check_grammar(outlines: Vec<Value>) -> Result<(), SchemaError> {
    let field = |(index, of): (usize, Value)| json!({"name": format!("f{index}"), "type": of});
    let fields: Value = outlines.into_iter().enumerate().map(field).collect();
    let mut all = json!({"type": "record", "name": "asof.registry.Outline"});
    all["fields"] = fields;
    apache_avro::Schema::parse(all).map(drop).map_err(SchemaError::new)
}

/// The references, each after those whose names it uses.
fn in_order<'a>(references: &[Reference<'a>]) -> Result<Vec<(&'a str, Value)>, SchemaError> {
    let mut texts = BTreeSet::new();
    let mut documents = Vec::new();
    let mut all_uses = Vec::new();
    let mut homes = BTreeMap::new();
    let mut parts = Parts::default();
    for reference in references.iter().filter(|reference| texts.insert(reference.text)) {
        let blame = |error: SchemaError| error.in_reference(reference.name);
        let document = read(reference.text).map_err(blame)?;
        let mut names = Names::default();
        names.collect(&document, "", &mut parts).map_err(blame)?;
        homes.extend(names.defined.into_iter().map(|name| (name, documents.len())));
        all_uses.push(names.used);
        documents.push((reference.name, document));
    }
    let needs = |(index, uses): (usize, &Vec<[String; 2]>)| {
        let homes = uses.iter().filter_map(|names| names.iter().find_map(|name| homes.get(name)));
        homes.copied().filter(|&home| home != index).collect()
    };
    let edges: Vec<_> = all_uses.iter().enumerate().map(needs).collect();
    let order = dependency_order(&edges).map_err(|index| {
        SchemaError::new(format_args!("the reference {} is circular", documents[index].0))
    })?;
    Ok(order.into_iter().map(|index| (documents[index].0, documents[index].1.take())).collect())
}

/// The full names that one document defines and uses.
#[derive(Default)]
struct Names {
    defined: Vec<String>,
    used: Vec<[String; 2]>,
}

impl Names {
    fn collect(&mut self, of: &Value, space: &str, parts: &mut Parts) -> Result<(), SchemaError> {
        parts.add(1)?;
        if let Value::Array(branches) = of {
            return branches.iter().try_for_each(|branch| self.collect(branch, space, parts));
        }
        match of.as_str().or(of["type"].as_str()) {
            Some("array") => self.collect(&of["items"], space, parts)?,
            Some("map") => self.collect(&of["values"], space, parts)?,
            Some("record" | "enum" | "fixed") => {
                let full = declared_name(of, space).unwrap_or_default();
                check_name(&full)?;
                for field in of["fields"].as_array().into_iter().flatten() {
                    self.collect(&field["type"], split(&full).0, parts)?;
                }
                self.defined.push(full);
            }
            Some(name) => self.used.push(meanings(name, space)),
            None => {}
        }
        Ok(())
    }
}

/// What a name may mean, best first. As in Java, it may be one that has no namespace.
fn meanings(name: &str, namespace: &str) -> [String; 2] {
    [qualify(name, namespace), name.to_owned()]
}

#[derive(Default)]
struct Builder {
    types: Vec<Type>,
    named: BTreeMap<String, TypeId>,
    parts: Parts,
}

/// A type's place in the table, and its outline.
type Lowered = Result<(TypeId, Value), SchemaError>;

impl Builder {
    /// `at` names the field that `schema` is the type of, if any.
    fn lower(&mut self, schema: &Value, namespace: &str, at: &str) -> Lowered {
        self.parts.add(1)?;
        if let Value::Array(branches) = schema {
            return self.union(branches, namespace, at);
        }
        let Some(kind) = schema.as_str().or(schema["type"].as_str()) else {
            let expected = "expected a type's name, a union, or an object whose \"type\" is a name";
            return Err(fault(at, expected));
        };
        match kind {
            "array" | "map" => {
                let key = if kind == "array" { "items" } else { "values" };
                let inner = schema.get(key).ok_or_else(|| missing(at, kind, key))?;
                let (id, outline) = self.lower(inner, namespace, at)?;
                let of = if kind == "array" { Type::Array(id) } else { Type::Map(id) };
                Ok((self.push(of), json!({"type": kind, key: outline})))
            }
            "record" | "enum" | "fixed" => self.define(kind, schema, namespace, at),
            "bytes" => Ok((self.push(Type::Bytes(decimal(schema))), kind.into())),
            _ => match Type::primitive(kind) {
                Some(of) => Ok((self.push(of), kind.into())),
                None => self.refer(kind, namespace, at),
            },
        }
    }

    fn push(&mut self, of: Type) -> TypeId {
        self.types.push(of);
        self.types.len() - 1
    }

    fn refer(&self, name: &str, namespace: &str, at: &str) -> Lowered {
        let known = |full: &String| Some((*self.named.get(full)?, absolute(full).into()));
        meanings(name, namespace).iter().find_map(known).ok_or_else(|| {
            fault(
                at,
                format_args!("unknown type {name}; define it first, or add a reference to it"),
            )
        })
    }

    fn union(&mut self, schemas: &[Value], namespace: &str, at: &str) -> Lowered {
        let (mut branches, mut outlines) = (Vec::new(), Vec::new());
        for schema in schemas {
            let (id, outline) = self.lower(schema, namespace, at)?;
            branches.push(id);
            outlines.push(outline);
        }
        let kinds: BTreeSet<_> = branches.iter().map(|&id| self.types[id].json_kind()).collect();
        let tagged = kinds.len() < branches.len();
        Ok((self.push(Type::Union { branches, tagged }), outlines.into()))
    }

    fn define(&mut self, kind: &str, schema: &Value, namespace: &str, at: &str) -> Lowered {
        let full = declared_name(schema, namespace).ok_or_else(|| missing(at, kind, "name"))?;
        check_name(&full)?;
        let (namespace, short) = split(&full);
        let reserved = matches!(short, "record" | "enum" | "fixed" | "array" | "map");
        if Type::primitive(short).is_some() || (reserved && namespace.is_empty()) {
            return Err(fault(&full, "the name belongs to one of Avro's own types"));
        }
        let id = self.types.len();
        if self.named.insert(full.clone(), id).is_some() {
            return Err(fault(&full, "defined twice; after the first time, give just its name"));
        }
        let aliases = self.strings(schema, "aliases", &full)?;
        let aliases = aliases.iter().map(|alias| qualify(alias, namespace)).collect();
        let name = Name { full: full.clone(), aliases };
        let mut outline = json!({"type": kind, "name": absolute(&full)});
        match kind {
            "record" => {
                // In the table first, because its fields may refer to it.
                self.push(Type::Record(name, Vec::new()));
                let (lowered, outlines) = self.fields(schema, &full)?;
                outline["fields"] = outlines.into();
                if let Type::Record(_, fields) = &mut self.types[id] {
                    *fields = lowered;
                }
            }
            "enum" => {
                let symbols = self.strings(schema, "symbols", &full)?;
                for key in ["symbols", "default"] {
                    if let Some(value) = schema.get(key) {
                        outline[key] = value.clone();
                    }
                }
                let positions = symbols.iter().cloned().zip(0..).collect();
                let has_default = schema.get("default").is_some();
                self.push(Type::Enum { name, symbols, positions, has_default });
            }
            _ => {
                let size = schema["size"].as_u64().ok_or_else(|| missing(&full, kind, "size"))?;
                outline["size"] = size.into();
                self.push(Type::Fixed { name, size, decimal: decimal(schema) });
            }
        }
        Ok((id, outline))
    }

    fn fields(
        &mut self,
        schema: &Value,
        of: &str,
    ) -> Result<(Vec<Field>, Vec<Value>), SchemaError> {
        let (mut fields, mut outlines) = (Vec::new(), Vec::new());
        for field in schema["fields"].as_array().ok_or_else(|| missing(of, "record", "fields"))? {
            let name = field["name"].as_str().ok_or_else(|| missing(of, "field", "name"))?;
            check_name(name)?;
            let at = format!("{of}.{name}");
            let schema = field.get("type").ok_or_else(|| missing(&at, "field", "type"))?;
            let order = field.get("order").map_or(Some("ascending"), Value::as_str);
            if !matches!(order, Some("ascending" | "descending" | "ignore")) {
                return Err(fault(&at, "\"order\" must be ascending, descending or ignore"));
            }
            let (id, outline) = self.lower(schema, split(of).0, &at)?;
            outlines.push(json!({"name": name, "type": outline}));
            fields.push(Field {
                name: name.to_owned(),
                aliases: self.strings(field, "aliases", &at)?,
                of: id,
                default: field.get("default").cloned(),
            });
        }
        Ok((fields, outlines))
    }

    /// The names listed under `key`, if it is there.
    fn strings(&mut self, schema: &Value, key: &str, at: &str) -> Result<Vec<String>, SchemaError> {
        let Some(list) = schema.get(key) else { return Ok(Vec::new()) };
        let wrong = || fault(at, format_args!("\"{key}\" must be an array of strings"));
        let list = list.as_array().ok_or_else(wrong)?;
        self.parts.add(list.len())?;
        let name = |item: &Value| {
            let name = item.as_str().ok_or_else(wrong)?;
            check_name(name).map(|()| name.to_owned())
        };
        list.iter().map(name).collect()
    }
}

/// A spelling of a full name that no enclosing namespace changes.
fn absolute(full: &str) -> String {
    if full.contains('.') { full.to_owned() } else { format!(".{full}") }
}

/// The decimal that `schema` declares. The specification has an invalid one ignored.
fn decimal(schema: &Value) -> Option<Decimal> {
    let precision = schema["precision"].as_u64()?;
    let scale = schema.get("scale").map_or(Some(0), Value::as_u64)?;
    let valid = schema["logicalType"] == "decimal" && precision > 0 && scale <= precision;
    valid.then_some(Decimal { precision, scale })
}

fn missing(at: &str, kind: &str, key: &str) -> SchemaError {
    fault(at, format_args!("the {kind} needs a valid \"{key}\""))
}

fn fault(at: &str, cause: impl Display) -> SchemaError {
    match at {
        "" => SchemaError::new(cause),
        _ => SchemaError::new(format_args!("{at}: {cause}")),
    }
}
