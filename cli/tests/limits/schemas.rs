//! Schemas, the registry that holds them, and the records that are checked against them.

use asof_proto::v1::{
    ConfigureSchemasRequest, configure_schemas_request::Change, schemas_client::SchemasClient,
};
use serde_json::{Value, json};

use crate::{
    case::{Answer, Case, case},
    node::{Node, TIMEOUT_MS, call, text},
    support::append_request,
};

/// Gives the schema's id.
pub fn register(
    node: &Node,
    subject: &str,
    format: &str,
    schema: impl ToString,
    references: &[Value],
) -> Result<u32, String> {
    let body =
        json!({ "schemaType": format, "schema": schema.to_string(), "references": references });
    let answer = node.rest(&format!("POST /subjects/{subject}/versions"), &body)?;
    Ok(answer["id"].as_u64().unwrap() as u32)
}

fn avro(node: &Node, schema: impl ToString) -> Answer {
    register(node, &node.fresh(), "AVRO", schema, &[]).map(drop)
}

fn json_schema(node: &Node, schema: impl ToString) -> Answer {
    register(node, &node.fresh(), "JSON", schema, &[]).map(drop)
}

fn protobuf(node: &Node, schema: impl ToString) -> Answer {
    register(node, &node.fresh(), "PROTOBUF", schema, &[]).map(drop)
}

fn reference(name: impl ToString, subject: &str) -> Value {
    json!({ "name": name.to_string(), "subject": subject, "version": 1 })
}

fn nest(open: &str, close: &str, depth: usize) -> String {
    open.repeat(depth) + &close.repeat(depth)
}

/// A JSON Schema of this size, unlike any other.
fn described(node: &Node, bytes: usize) -> String {
    let start = format!(r#"{{"description":"{}"#, node.fresh());
    format!(r#"{start}{}"}}"#, text(bytes - start.len() - 2))
}

fn with_references(node: &Node, bytes: usize) -> Answer {
    let (part, share) = (node.fresh(), bytes / 10);
    register(node, &part, "JSON", described(node, share), &[]).unwrap();
    let references: Vec<_> = (0..9).map(|n| reference(n, &part)).collect();
    register(node, &node.fresh(), "JSON", described(node, bytes - 9 * share), &references).map(drop)
}

fn references(node: &Node, count: usize) -> Answer {
    register(node, "anything", "JSON", "{}", &[]).unwrap();
    let references: Vec<_> = (0..count).map(|n| reference(n, "anything")).collect();
    register(node, &node.fresh(), "JSON", "{}", &references).map(drop)
}

/// One file passes on 50 empty ones. The schema passes on that, and some of them again.
fn public_imports(node: &Node, routes: usize) -> Answer {
    let import = |name: &str| format!("import public \"{name}\";");
    let names: Vec<_> = (0..50).map(|n| format!("{n}.proto")).collect();
    let imports = |count| names.iter().take(count).map(|name| import(name)).collect::<String>();
    let mut references: Vec<_> = names.iter().map(|name| reference(name, "empty")).collect();
    register(node, "empty", "PROTOBUF", "syntax = \"proto3\";", &[]).unwrap();
    register(node, "all", "PROTOBUF", imports(50), &references).unwrap();
    references.push(reference("all.proto", "all"));
    let schema = import("all.proto") + &imports(routes - 51);
    register(node, &node.fresh(), "PROTOBUF", schema, &references).map(drop)
}

/// `length` subschemas, of which each but the `last` is a `link` to the next.
fn chain(length: usize, link: fn(Value) -> Value, last: Value) -> Value {
    let to = |n: usize| link(json!({ "$ref": format!("#/definitions/{n}") }));
    let links = (2..length).map(|n| (n.to_string(), to(n + 1)));
    let mut schema = to(2);
    schema["definitions"] = links.chain([(length.to_string(), last)]).collect();
    schema
}

fn evolve(node: &Node, versions: [Value; 2]) -> Answer {
    let subject = node.fresh();
    versions.iter().try_for_each(|it| register(node, &subject, "JSON", it, &[]).map(drop))
}

/// Comparing these in full would take 2^40 steps.
fn forks(node: &Node, _: usize) -> Answer {
    let fork = |n: u32| json!({ "anyOf": [{ "minimum": n }, { "maxLength": n }] });
    let forks: Value = (0..40).map(fork).collect();
    evolve(node, [1, 2].map(|most| json!({ "maxItems": most, "allOf": forks })))
}

fn deep_change(node: &Node, depth: usize) -> Answer {
    let link = |next: Value| json!({ "properties": { "a": next } });
    evolve(node, ["integer", "string"].map(|last| chain(depth + 1, link, json!({ "type": last }))))
}

pub fn framed(id: u32, body: &[u8]) -> Vec<u8> {
    [&[0][..], &id.to_be_bytes(), body].concat()
}

fn validate(node: &Node, schema: Value, body: &str) -> Answer {
    let topic = node.topic("--set schema.validation=payload");
    let id = register(node, &format!("{topic}-value"), "JSON", schema, &[]).unwrap();
    node.append(append_request(&topic, 0, &[framed(id, body.as_bytes())]))
}

/// Small objects take the most room once parsed.
fn values(node: &Node, count: usize) -> Answer {
    let (objects, numbers) = ((count - 2) / 2, count % 2);
    let body = format!("[{}{}0]", r#"{"":0},"#.repeat(objects), "0,".repeat(numbers));
    validate(node, json!({ "type": "array" }), &body)
}

fn costly_record(node: &Node, steps: usize) -> Answer {
    let all: Value = (0..2000).map(|n| json!({ "not": { "const": n } })).collect();
    let body = json!(vec![-1; 1000]).to_string();
    let refusal = validate(node, json!({ "items": { "allOf": all } }), &body).unwrap_err();
    let allowed = steps - 1 + 100 * body.len();
    assert!(refusal.contains(&format!("the limit of {allowed} steps")), "{refusal}");
    Err(refusal)
}

fn import(node: &Node, id: usize) -> Answer {
    let subject = node.fresh();
    node.rest(&format!("PUT /mode/{subject}"), &json!({ "mode": "IMPORT" })).unwrap();
    let body = json!({ "schemaType": "JSON", "schema": described(node, 50), "id": id });
    node.rest(&format!("POST /subjects/{subject}/versions"), &body).map(drop)
}

fn reserve(node: &Node, last_id: usize) -> Answer {
    let set_mode =
        |mode: &str| node.rest("PUT /mode?force=true", &json!({ "mode": mode })).unwrap();
    set_mode("IMPORT");
    let change = Some(Change::ReserveIds(last_id as u32));
    let request = ConfigureSchemasRequest { change, timeout_ms: TIMEOUT_MS, ..Default::default() };
    let answer = call(SchemasClient::new(node.channel()).configure_schemas(request));
    set_mode("READWRITE");
    answer.map(drop)
}

const LARGE_BYTES: usize = 1_000_000;

/// One schema under many subjects is stored once, and listed for each.
fn list(node: &Node, bytes: usize) -> Answer {
    // Escaped once more in the list, it takes twice its size there.
    let schema = json!({ "description": "\\".repeat(LARGE_BYTES / 2) });
    for _ in 0..bytes.div_ceil(2 * LARGE_BYTES) {
        register(node, &node.fresh(), "JSON", &schema, &[]).unwrap();
    }
    node.rest("GET /schemas", &Value::Null).map(drop)
}

fn fill(node: &Node, bytes: usize) -> Answer {
    (0..bytes.div_ceil(LARGE_BYTES))
        .try_for_each(|_| json_schema(node, described(node, LARGE_BYTES)))
}

pub fn cases() -> Vec<Case> {
    let limit_of = "the limit of {}";
    vec![
        case("A subject's name", "{} bytes", |node, n| {
            register(node, &text(n), "JSON", "{}", &[]).map(drop)
        }),
        case("A schema, as sent and in canonical form", "the limit is {}", |node, n| {
            json_schema(node, described(node, n))
        }),
        case("A schema with all its references", limit_of, with_references),
        case("References, counting theirs", "the limit, {}", references),
        case(
            "Types, fields, symbols, listed values and subschemas, references included",
            limit_of,
            |node, n| {
                let symbols: Value = (1..n).map(|n| format!("s{n}")).collect();
                avro(node, json!({ "type": "enum", "name": "E", "symbols": symbols }))
            },
        )
        .give_or_take(2),
        case("A full name, a property's name or a URI", limit_of, |node, n| {
            avro(node, json!({ "type": "fixed", "name": text(n), "size": 1 }))
        }),
        case("Nesting of a schema's JSON", limit_of, |node, n| {
            json_schema(node, r#"{"items":"#.repeat(n - 1) + "{" + &"}".repeat(n))
        })
        .and(100_000),
        case("Nesting of brackets in Protobuf", limit_of, |node, n| {
            protobuf(node, nest("message M {", "}", n))
        })
        .and(80_000),
        case("Parts of a dotted name in Protobuf", limit_of, |node, n| {
            protobuf(node, format!("package a{};", ".a".repeat(n - 1)))
        })
        .and(100_000),
        case("Reserved and extension ranges of a Protobuf type", limit_of, |node, n| {
            let numbers: Vec<_> = (1..=n).map(|n| n.to_string()).collect();
            protobuf(node, format!("message M {{ reserved {}; }}", numbers.join(",")))
        }),
        case("An `extensions` statement", limit_of, |node, n| {
            protobuf(node, format!("message M {{ {:n$}; }}", "extensions 1"))
        }),
        case("Files that `import public` passes on, once for each route", limit_of, public_imports),
        case("Subschemas that apply to one JSON value", limit_of, |node, n| {
            json_schema(node, json!({ "allOf": vec![true; n - 1] }))
        }),
        case("A chain of `$ref`s and combinators", limit_of, |node, n| {
            json_schema(node, chain(n, |next| next, json!({})))
        })
        .and(5_000),
        case("Distinct patterns in a JSON Schema", limit_of, |node, n| {
            let patterns: Value = (0..n).map(|n| json!({ "pattern": format!("a{n}") })).collect();
            json_schema(node, json!({ "anyOf": patterns }))
        }),
        case("A pattern once compiled; with over 16, its share of 64 MiB", limit_of, |node, _| {
            json_schema(node, json!({ "pattern": "((a{1000}){1000}){1000}" }))
        })
        .stated(),
        case("[Steps](schema-rules.md#limits) in comparing two schemas", limit_of, forks).stated(),
        case("Depth in comparing two JSON Schemas", limit_of, deep_change).stated().and(3_000),
        case("Nesting of a record", limit_of, |node, n| {
            validate(node, json!({ "items": { "$ref": "#" } }), &nest("[", "]", n))
        })
        .and(1_000_000),
        case("Nesting of a JSON record, times its schema's longest chain", "deeper", |node, n| {
            validate(node, chain(10, |next| next, json!({})), &nest("[", "]", n.div_ceil(10)))
        }),
        case("Values in a JSON record, at any depth", limit_of, values).and(2_000_000),
        case("Steps in checking a record, besides 100 for each byte", "steps", costly_record)
            .climbed(),
    ]
}

pub fn registry_cases() -> Vec<Case> {
    vec![
        case("An imported id above the highest so far", "the limit is {}", import),
        case("The ids that a restore reserves", "the limit is {}", reserve),
        case("The answer to `GET /schemas`", "passes {} bytes", list).stated(),
        case("The whole registry", "its limit is {}", fill).stated(),
    ]
}
