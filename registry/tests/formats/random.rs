//! Seeded properties: damage never panics, and verdicts agree with the libraries' own.

use asof_registry::{Format, Schema};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::protobuf::{LEGACY, SHOP};
use crate::{breaks, encode, parse, try_parse};

struct Dice(u64);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % sides
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.roll(among.len())]
    }

    fn damage(&mut self, original: &[u8]) -> Vec<u8> {
        let mut bytes = original.to_vec();
        let (at, from) = (self.roll(bytes.len()), self.roll(bytes.len()));
        let end = |start: usize, length: usize| original.len().min(start + 1 + length);
        match self.roll(4) {
            0 => bytes[at] = original[from],
            1 => bytes[at] ^= 1 << self.roll(8),
            2 => drop(bytes.drain(at..end(at, self.roll(12)))),
            _ => drop(bytes.splice(at..at, original[from..end(from, self.roll(24))].to_vec())),
        }
        bytes
    }

    fn value(&mut self, depth: usize) -> Value {
        match self.roll(if depth == 0 { 4 } else { 7 }) {
            0 => Value::Null,
            1 => json!(self.roll(4)),
            2 => json!(1.5),
            3 => json!(self.pick(&["", "a", "ab"])),
            4 => (0..self.roll(3)).map(|_| self.value(depth - 1)).collect(),
            _ => (0..self.roll(3))
                .map(|_| (self.pick(&["a", "b", "ab"]), self.value(depth - 1)))
                .collect(),
        }
    }

    /// A draft 7 schema without `default` and `oneOf`, for which the rules make allowances.
    fn schema(&mut self, depth: usize) -> Value {
        let mut schema = json!({});
        for _ in 0..=self.roll(2) {
            let name = self.pick(&["a", "b"]);
            let types = ["null", "integer", "number", "string", "array", "object"];
            let bounds = ["maximum", "minimum", "exclusiveMaximum", "maxLength", "minItems"];
            let (keyword, value) = match self.roll(if depth == 0 { 6 } else { 14 }) {
                0 | 1 => ("type", json!(self.pick(&types))),
                2 => ("enum", json!([self.value(1), name.repeat(3)])),
                3 => (self.pick(&bounds), json!(self.roll(3))),
                4 => ("required", json!([name])),
                5 => (self.pick(&["additionalProperties", "additionalItems"]), json!(false)),
                6 | 7 => ("properties", json!({name: self.schema(depth - 1)})),
                8 => ("patternProperties", json!({name: self.schema(depth - 1)})),
                9 => (self.pick(&["items", "additionalProperties"]), json!({"$ref": "#"})),
                10 => {
                    (self.pick(&["items", "additionalProperties", "not"]), self.schema(depth - 1))
                }
                _ => {
                    let keyword = self.pick(&["anyOf", "anyOf", "allOf", "items"]);
                    (keyword, json!([self.schema(depth - 1), self.schema(depth - 1)]))
                }
            };
            schema[keyword] = value;
        }
        schema
    }
}

const AVRO: &str = r#"{"type":"record","name":"R","namespace":"n","aliases":["S"],"fields":[
    {"name":"a","type":{"type":"array","items":["int","string","R"]},"default":[1]},
    {"name":"m","type":{"type":"map","values":{"type":"enum","name":"E","symbols":["A","B"]}}},
    {"name":"f","type":["null",{"type":"fixed","name":"x.F","size":2}],"default":null},
    {"name":"d","type":"double"},{"name":"b","type":"boolean"},{"name":"y","type":"bytes"}]}"#;
const AVRO_VALUE: &str = r#"{"a":[1,"é",{"m":{},"d":0,"b":false,"y":""}],"m":{"k":"B"},"f":"ab","d":1.5,"b":true,"y":"z"}"#;
const JSON: &str = r##"{"$id":"http://x.test/a","properties":{"a":{"$ref":"#/definitions/n"},
    "b":{"items":[{"pattern":"^a+$"},{"$ref":"#"}]}},"patternProperties":{"^c":{"enum":[1,[2]]}},
    "required":["a"],"definitions":{"n":{"oneOf":[{"type":"null"},{"multipleOf":0.5}]}}}"##;
const SHOP_VALUE: &str =
    r#"{"id":1,"note":"é","lines":{"a":{"sizes":[1,2]}},"at":"2020-01-02T03:04:05Z"}"#;

#[test]
fn damaged_schemas_and_records_never_panic() {
    let mut dice = Dice(1);
    for (format, text, value) in [
        (Format::Avro, AVRO, AVRO_VALUE),
        (Format::Json, JSON, r#"{"a":1,"b":["aa",{"a":2}],"c":[2]}"#),
        (Format::Protobuf, SHOP, SHOP_VALUE),
        (Format::Protobuf, LEGACY, r#"{"name":"n","result":[{"code":1}]}"#),
    ] {
        let original = parse(format, text);
        let body = encode(&original, value);
        let descriptor = original.serialized().map(|text| STANDARD.decode(text).unwrap());
        let mut survivors = 0;
        for round in 0..200 {
            let damaged = match &descriptor {
                Some(bytes) if round % 2 == 0 => STANDARD.encode(dice.damage(bytes)),
                _ => String::from_utf8_lossy(&dice.damage(text.as_bytes())).into_owned(),
            };
            if let Ok(schema) = try_parse(format, &damaged, &[]) {
                assert_eq!(try_parse(format, schema.text(), &[]).unwrap().text(), schema.text());
                let _ = (breaks(&schema, &original), schema.decode(&body));
                let _ = schema.encode(1, value.as_bytes());
                survivors += 1;
            }
            let _ = original.decode(&dice.damage(&body));
            let _ = original.encode(1, &dice.damage(value.as_bytes()));
        }
        assert!(survivors > 0);
    }
}

#[test]
fn apache_avro_reads_every_record_that_passes() {
    let mut dice = Dice(2);
    let schema = parse(Format::Avro, AVRO);
    let theirs = apache_avro::Schema::parse_str(AVRO).unwrap();
    let reader = apache_avro::reader::datum::GenericDatumReader::builder(&theirs).build().unwrap();
    let body = encode(&schema, AVRO_VALUE);
    let records = (0..2000).map(|_| dice.damage(&body));
    let passed: Vec<_> = records.filter(|record| schema.validate(record).is_ok()).collect();
    assert!((100..1900).contains(&passed.len()));
    for record in passed {
        let mut rest = &record[..];
        reader.read_value(&mut rest).unwrap();
        assert!(rest.is_empty());
    }
}

#[test]
fn a_compatible_json_reader_accepts_all_that_its_writer_does() {
    let mut dice = Dice(3);
    let values: Vec<_> = (0..150).map(|_| dice.value(2)).collect();
    let mut schemas: Vec<(Schema, Vec<bool>)> = Vec::new();
    for _ in 0..120 {
        let source = dice.schema(2);
        let schema = try_parse(Format::Json, &source.to_string(), &[]).unwrap();
        let oracle = jsonschema::draft7::new(&source).unwrap();
        let takes: Vec<_> = values.iter().map(|value| oracle.is_valid(value)).collect();
        for (value, &takes) in values.iter().zip(&takes) {
            assert_eq!(
                schema.validate(value.to_string().as_bytes()).is_ok(),
                takes,
                "{source} {value}"
            );
        }
        schemas.push((schema, takes));
    }
    let mut compatible = 0;
    for (writer, sends) in &schemas {
        for (reader, takes) in
            schemas.iter().filter(|(reader, _)| breaks(reader, writer).is_empty())
        {
            let lost = (0..values.len()).find(|&at| sends[at] && !takes[at]);
            assert_eq!(lost.map(|at| &values[at]), None, "{reader:?} cannot read {writer:?}");
            compatible += 1;
        }
    }
    assert!(compatible > 2 * schemas.len());
}
