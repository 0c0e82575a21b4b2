//! The three formats through the crate's public API. Each test's thread has a 2 MiB stack.

mod avro;
mod bad_input;
mod json;
mod levels;
mod protobuf;
mod random;

use asof_registry::{Direction, Format, Level, Reference, Schema, check, unframe};

fn try_parse(format: Format, text: &str, references: &[(&str, &str)]) -> Result<Schema, String> {
    let references: Vec<_> =
        references.iter().map(|&(name, text)| Reference { name, text }).collect();
    Schema::parse(format, text, &references).map_err(|error| error.to_string())
}

/// Parses a schema, and checks that both its stored forms are stable.
#[track_caller]
fn parse_with(format: Format, text: &str, references: &[(&str, &str)]) -> Schema {
    let parse = |text: &str| match try_parse(format, text, references) {
        Ok(schema) => schema,
        Err(error) => panic!("{error}\n{text:.2000}"),
    };
    let schema = parse(text);
    assert_eq!(parse(schema.text()).text(), schema.text());
    let normalized = parse(schema.normalized());
    assert_eq!(normalized.text(), schema.normalized());
    assert_eq!(normalized.normalized(), schema.normalized());
    schema
}

#[track_caller]
fn parse(format: Format, text: &str) -> Schema {
    parse_with(format, text, &[])
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, impl ToString>, cause: &str) {
    match outcome.map_err(|error| error.to_string()) {
        Ok(taken) => panic!("expected \"{cause}\", got {:.300}", format!("{taken:?}")),
        Err(error) => assert!(error.contains(cause), "expected \"{cause}\", got \"{error}\""),
    }
}

/// What stops `reader` from reading `writer`, as `RULE path; RULE path`.
fn breaks(reader: &Schema, writer: &Schema) -> String {
    let found = check(Level::Backward, reader, &[(1, writer.clone())]);
    let found = found.iter().map(|one| format!("{} {}", one.rule, one.path).trim().to_owned());
    found.collect::<Vec<_>>().join("; ")
}

/// An old schema, a new one, and what breaks backward and forward.
type Change<'a> = (&'a str, &'a str, &'a str, &'a str);

/// Checks each change under all seven levels.
fn assert_changes(parse: impl Fn(&str) -> Schema, changes: &[Change<'_>]) {
    let mut wrong = Vec::new();
    for &(old_text, new_text, backward, forward) in changes {
        let (old, new) = (parse(old_text), parse(new_text));
        let found = (breaks(&new, &old), breaks(&old, &new));
        if (&*found.0, &*found.1) != (backward, forward) {
            wrong.push(format!("{old_text} to {new_text}: {found:?}"));
            continue;
        }
        for level in Level::ALL {
            let found = check(level, &new, &[(1, old.clone())]);
            let fails = |direction| found.iter().any(|one| one.direction == direction);
            let looks = |way| level.as_str().starts_with(way) || level.as_str().starts_with("FULL");
            assert_eq!(fails(Direction::Backward), looks("BACKWARD") && !backward.is_empty());
            assert_eq!(fails(Direction::Forward), looks("FORWARD") && !forward.is_empty());
        }
        assert_eq!(breaks(&new, &parse(new_text)), "", "{new_text} does not read itself");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// The body of the record that `json` encodes to.
#[track_caller]
fn encode(schema: &Schema, json: &str) -> Vec<u8> {
    let record = schema.encode(7, json.as_bytes()).unwrap();
    let (id, body) = unframe(&record).unwrap();
    assert_eq!(id, 7);
    body.to_vec()
}

#[track_caller]
fn round_trip(schema: &Schema, json: &str) -> String {
    schema.decode(&encode(schema, json)).unwrap()
}

/// `core` inside `depth` pairs of `open` and `close`.
fn nest(open: &str, core: &str, close: &str, depth: usize) -> String {
    format!("{}{core}{}", open.repeat(depth), close.repeat(depth))
}

fn join(count: usize, separator: &str, item: impl FnMut(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}
