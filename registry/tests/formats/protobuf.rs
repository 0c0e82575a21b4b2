//! Protobuf against its guide ("Updating A Message Type", "Encoding") and Confluent's framing.

use asof_registry::{Format, Schema, unframe};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;

use crate::{
    assert_changes, assert_refused, breaks, encode, join, nest, parse, parse_with, round_trip,
    try_parse,
};

/// A file's text. Anything but a whole file is taken as the body of a message `M`.
fn text(short: &str) -> String {
    let syntax = if short.contains("required") || short.contains("group") { 2 } else { 3 };
    let whole = ["message ", "package ", "import "].iter().any(|word| short.starts_with(word));
    match whole {
        true => format!("syntax = 'proto{syntax}'; {short}"),
        false => format!("syntax = 'proto{syntax}'; message M {{ {short} }}"),
    }
}

fn proto(short: &str) -> Schema {
    parse(Format::Protobuf, &text(short))
}

#[test]
#[rustfmt::skip]
fn updating_a_message_type() {
    assert_changes(proto, &[
        // Fields match by number, and may come and go.
        ("int32 a = 1;", "int32 a = 1; string b = 2;", "", ""),
        ("int32 a = 1;", "reserved 1;", "", ""),
        ("int32 a = 1;", "int32 renamed = 1;", "", ""),
        ("int32 a = 1;", "optional int32 a = 1;", "", ""),
        ("int32 a = 1;", "string a = 1;", "FIELD_SCALAR_KIND_CHANGED M.a", "FIELD_SCALAR_KIND_CHANGED M.a"),
        ("required int32 a = 1;", "required int32 a = 1; required int32 b = 2;", "REQUIRED_FIELD_ADDED M.b", "REQUIRED_FIELD_REMOVED M.b"),
        ("required int32 a = 1;", "optional int32 a = 1;", "", "REQUIRED_FIELD_ADDED M.a"),
        // Enums are open, and travel as integers.
        ("E e = 1; enum E { A = 0; }", "E e = 1; enum E { A = 0; B = 1; }", "", ""),
        ("E e = 1; enum E { A = 0; }", "int64 e = 1;", "", ""),
        // Only numbers are packed, so only they cannot become repeated.
        ("string a = 1;", "repeated string a = 1;", "", ""),
        ("M a = 1;", "repeated M a = 1;", "", ""),
        ("int32 a = 1;", "repeated int32 a = 1;", "FIELD_NUMERIC_LABEL_CHANGED M.a", "FIELD_NUMERIC_LABEL_CHANGED M.a"),
        // Messages and maps.
        ("M a = 1;", "int32 a = 1;", "FIELD_KIND_CHANGED M.a", "FIELD_KIND_CHANGED M.a"),
        ("message M { M a = 1; } message N {}", "message M { N a = 1; } message N {}", "FIELD_NAMED_TYPE_CHANGED M.a", "FIELD_NAMED_TYPE_CHANGED M.a"),
        ("map<string, int32> a = 1;", "map<string, int64> renamed = 1;", "", ""),
        ("map<string, int32> a = 1;", "map<string, double> a = 1;", "FIELD_SCALAR_KIND_CHANGED M.a", "FIELD_SCALAR_KIND_CHANGED M.a"),
        ("map<string, int32> a = 1;", "", "", ""),
        ("message M {}", "message M {} message N {}", "", "MESSAGE_REMOVED N"),
        ("message M {} message N {}", "message N {} message M {}", "", ""),
        ("package p; message M { message N { sint32 x = 1; } }", "package p; message M { message N { int32 x = 1; } }", "FIELD_SCALAR_KIND_CHANGED M.N.x", "FIELD_SCALAR_KIND_CHANGED M.N.x"),
        ("package a; message M {}", "package b; message M {}", "PACKAGE_CHANGED", "PACKAGE_CHANGED"),
        // One field may move into a new oneof. More, or into an old one, loses data.
        ("int32 a = 1;", "oneof o { int32 a = 1; int32 b = 2; }", "", ""),
        ("int32 a = 1; int32 b = 2;", "oneof o { int32 a = 1; int32 b = 2; }", "MULTIPLE_FIELDS_MOVED_TO_ONEOF M.a; MULTIPLE_FIELDS_MOVED_TO_ONEOF M.b", ""),
        ("oneof o { int32 a = 1; } int32 b = 2;", "oneof o { int32 a = 1; int32 b = 2; }", "FIELD_MOVED_TO_EXISTING_ONEOF M.b", "ONEOF_FIELD_REMOVED M.b"),
        ("oneof o { int32 a = 1; }", "oneof o { int32 a = 1; int32 b = 2; }", "", "ONEOF_FIELD_REMOVED M.b"),
    ]);
}

#[test]
fn scalars_are_interchangeable_within_their_families() {
    let families = "int32 uint32 int64 uint64 bool, sint32 sint64, string bytes, fixed32 sfixed32, \
                    fixed64 sfixed64, float, double";
    let all: Vec<_> = (families.split(',').enumerate())
        .flat_map(|(family, names)| names.split_whitespace().map(move |name| (family, name)))
        .map(|(family, name)| (family, proto(&format!("{name} a = 1;"))))
        .collect();
    for (ours, reader) in &all {
        for (theirs, writer) in &all {
            assert_eq!(breaks(reader, writer).is_empty(), ours == theirs, "{reader:?} {writer:?}");
        }
    }
}

/// Canonical already, and uses most of the language.
pub const SHOP: &str = r#"syntax = "proto3";
package shop.v1;

import "google/protobuf/timestamp.proto";
import "confluent/meta.proto";

option java_package = "com.example.\"é\"";

message Order {
  option deprecated = true;
  reserved 9 to 11;
  reserved "old";
  int64 order_id = 2 [json_name = "id", (confluent.field_meta) = {doc: "key", params: {key: "a", value: "1"}, params: {key: "b", value: "2"}, tags: "PII"}];
  optional string note = 1;

  message Line {
    repeated sint32 sizes = 1 [packed = false];
    .shop.v1.Status status = 2;
  }
  map<string, Line> lines = 3;
  oneof payment {
    string card = 4;
    Refund refund = 5;
  }
  google.protobuf.Timestamp at = 6;

  message Status {
  }

  message shop {
  }
}

message Refund {
  Order.Line line = 1;
}

enum Status {
  option allow_alias = true;
  reserved 5 to max;
  NEW = 0;
  PAID = 1;
  SETTLED = 1 [deprecated = true];
}

service Shop {
  rpc Watch (Order) returns (stream Refund);
}
"#;

pub const LEGACY: &str = r#"syntax = "proto2";

message Legacy {
  extensions 100 to max;
  required string name = 1 [default = "a\"b\n"];
  optional bytes raw = 2 [default = "\001\377\\"];
  optional double ratio = 3 [default = -inf];
  repeated group Result = 4 {
    required int32 code = 5 [default = -3];
  }
}

extend Legacy {
  optional int32 extra = 100;
}
"#;

fn descriptor(schema: &Schema) -> FileDescriptorProto {
    FileDescriptorProto::decode(&STANDARD.decode(schema.serialized().unwrap()).unwrap()[..])
        .unwrap()
}

#[test]
fn text_and_descriptor_give_the_same_canonical_text() {
    for source in [SHOP, LEGACY] {
        let schema = parse(Format::Protobuf, source);
        assert_eq!(schema.text(), source);
        assert_eq!(parse(Format::Protobuf, &schema.serialized().unwrap()).text(), source);
        let untidy = source.replace('\n', " /* a/* */ // it's {\r\n\t");
        assert_eq!(parse(Format::Protobuf, &untidy).text(), source);
    }
    let file = descriptor(&parse(Format::Protobuf, SHOP));
    let nested: Vec<_> = file.message_type[0].nested_type.iter().map(|one| one.name()).collect();
    assert_eq!(nested, ["Line", "LinesEntry", "Status", "shop"]);
    assert_eq!(file.message_type[1].field[0].type_name(), ".shop.v1.Order.Line");
    assert!(file.source_code_info.is_none());
}

#[test]
fn an_entry_written_out_as_confluent_exports_it_is_a_map() {
    let exported = "repeated .M.TagsEntry tags = 1;
        message TagsEntry { option map_entry = true; string key = 1; int32 value = 2; }";
    assert_eq!(proto(exported).text(), proto("map<string, int32> tags = 1;").text());
}

#[test]
fn normalizing_sorts_all_but_messages() {
    let one = proto(
        "import 'google/type/date.proto'; import 'google/type/money.proto';
        message B { int32 x = 1; B y = 2; } message A {}",
    );
    let other = proto(
        "import 'google/type/money.proto'; import 'google/type/date.proto';
        message B { .B y = 2; int32 x = 1; } message A {}",
    );
    assert_ne!(one.text(), other.text());
    assert_eq!(other.normalized(), one.text());
}

#[test]
fn well_known_imports_need_no_reference() {
    let types = "calendar_period color date datetime dayofweek decimal expr fraction interval latlng \
                 localized_text money month phone_number postal_address quaternion timeofday";
    let imports: String =
        types.split(' ').map(|t| format!("import 'google/type/{t}.proto';")).collect();
    let schema = proto(&format!(
        "{imports} import 'confluent/type/decimal.proto'; import 'google/protobuf/any.proto';
         message M {{ google.type.Money m = 1; confluent.type.Decimal d = 2; }}"
    ));
    assert_eq!(encode(&schema, r#"{"m":{"units":1}}"#), [0, 0x0a, 2, 0x10, 1]);
}

#[test]
fn imports_come_from_references_in_either_form() {
    let money = text("package m; message Money { int64 cents = 1; }");
    let main = text("import 'a/money.proto'; message M { m.Money price = 1; }");
    let old = parse_with(Format::Protobuf, &main, &[("a/money.proto", &money)]);
    let changed = parse(Format::Protobuf, &money.replace("int64", "string")).serialized().unwrap();
    let new =
        parse_with(Format::Protobuf, &old.serialized().unwrap(), &[("a/money.proto", &changed)]);
    assert_eq!(new.text(), old.text());
    assert_eq!(breaks(&new, &old), "FIELD_SCALAR_KIND_CHANGED m.Money.cents");

    assert_refused(try_parse(Format::Protobuf, &main, &[]), "unknown import \"a/money.proto\"");
    let circle = [("a/money.proto", "import 'b.proto';"), ("b.proto", "import 'a/money.proto';")];
    assert_refused(try_parse(Format::Protobuf, &main, &circle), "is circular");

    // Each file passes on all those before it.
    let files: Vec<_> = (0..40)
        .map(|n| {
            (format!("{n}.proto"), join(n, "", |m| format!("import public '{m}.proto';")) + ";")
        })
        .collect();
    let files: Vec<_> = files.iter().map(|(name, text)| (&**name, &**text)).collect();
    assert_refused(
        try_parse(Format::Protobuf, "import '39.proto';", &files),
        "the limit of 100 files",
    );
}

#[test]
fn records_name_their_message_by_position() {
    let schema = parse(Format::Protobuf, SHOP);
    let body = |message, json: &str| {
        let record = schema.encode_message(1, message, json.as_bytes()).unwrap();
        unframe(&record).unwrap().1.to_vec()
    };
    assert_eq!(body("Order", r#"{"id":"150"}"#), [0, 0x10, 0x96, 1]);
    assert_eq!(body("shop.v1.Refund", "{}"), [2, 2]);
    assert_eq!(body("Order.Status", "{}"), [4, 0, 4]);
    assert_eq!(schema.decode(&[4, 0, 0, 0x10, 1]).unwrap(), r#"{"sizes":[],"status":"PAID"}"#);
    schema.validate(&[2, 0, 0x10, 1]).unwrap();
    assert_refused(schema.encode_message(1, "Absent", b"{}"), "no message Absent");

    // Java does not count the map's entry, which is at position 0 here.
    let skewed = proto("map<int32, int32> m = 1; message N { bool n = 1; }");
    assert_eq!(skewed.decode(&[4, 0, 0, 8, 1]).unwrap(), r#"{"n":true}"#);

    // KafkaJS writes no index. Such a record can be shown, but other clients cannot read it.
    let plain = proto("string s = 1;");
    assert_eq!(plain.decode(b"\x0a\x02hi").unwrap(), r#"{"s":"hi"}"#);
    assert_refused(plain.validate(b"\x0a\x02hi"), "no message index");
}

#[test]
fn json_round_trips() {
    let order = r#"{"note":"é","order_id":9007199254740993,"lines":{"a":{"sizes":[-1,2],"status":"NEW"}},"card":"x","at":"2020-01-02T03:04:05Z"}"#;
    let shop = parse(Format::Protobuf, SHOP);
    assert_eq!(round_trip(&shop, order), order);
    assert_refused(shop.encode(1, br#"{"nope":1}"#), "nope");
    let legacy = parse(Format::Protobuf, LEGACY);
    let json = r#"{"name":"n","result":[{"code":1}]}"#;
    assert_eq!(round_trip(&legacy, json), json);
    assert_refused(
        legacy.encode(1, br#"{"name":"n","result":[{}]}"#),
        "field result.code: required",
    );
}

#[test]
fn bad_records_are_refused_with_their_field() {
    let schema = proto("string s = 1; M m = 2; repeated fixed32 f = 3; int32 far = 500;");
    schema.validate(&[0, 0x48, 1, 0x53, 0x08, 1, 0x54, 0x1d, 1, 2, 3, 4]).unwrap();
    let cases: &[(&[u8], &str)] = &[
        (&[], "no message index"),
        (&[2, 2], "no message index"),
        (&[0xfe, 0xff, 0xff, 0xff, 0x0f], "no message index"),
        (&[0, 0], "0 is not a field number"),
        (&[0, 0x08, 1], "field s: expected wire type 2, found 0"),
        (&[0, 0xa2, 0x1f, 0], "field far: expected wire type 0, found 2"),
        (&[0, 0x12, 3, 0x0a, 1, 0xff], "field m.s: a string is not UTF-8"),
        (&[0, 0x0a, 0xff, 0xff, 0xff, 0xff, 0x7f], "34359738367 bytes are due"),
        (&[0, 0x1a, 5, 1, 2, 3, 4, 5], "field f: the record ends early"),
        (&[0, 0x4f], "unexpected wire type 7"),
        (&[0, 0x53, 0x5c], "unexpected wire type 4"),
        (&[&[0][..], &[0x53; 100_000]].concat(), "the limit of 100 levels"),
    ];
    for &(body, cause) in cases {
        assert_refused(schema.validate(body), cause);
    }
}

#[test]
fn nesting_in_records_is_bounded_even_through_any() {
    let wrap = |head: &[u8], depth| {
        let body = (0..depth).fold(Vec::new(), |inner: Vec<u8>, _| {
            let mut outer = head.to_vec();
            prost::encoding::encode_varint(inner.len() as u64, &mut outer);
            [outer, inner].concat()
        });
        [vec![0], body].concat()
    };
    let schema = proto("M m = 2;");
    let deepest = nest("{\"m\":", "{}", "}", 99);
    assert_eq!(encode(&schema, &deepest), wrap(&[0x12], 99));
    assert_eq!(schema.decode(&wrap(&[0x12], 99)).unwrap(), deepest);
    assert_refused(schema.validate(&wrap(&[0x12], 100)), "the limit of 100 levels");

    let schema = proto(
        "import 'google/protobuf/any.proto';
        message M { string pad = 1; google.protobuf.Any any = 2; }",
    );
    let head = b"\x0a\x27type.googleapis.com/google.protobuf.Any\x12";
    assert_refused(schema.decode(&wrap(head, 2000)), "the limit of 100 levels");
}

#[test]
fn malformed_schemas_are_refused() {
    let option = |setting: &str| {
        format!(
            "import 'google/protobuf/descriptor.proto'; message O {{ O o = 1; int32 n = 2; }}
             extend google.protobuf.FileOptions {{ O o = 5000; }} option (o){setting};"
        )
    };
    parse(Format::Protobuf, &text(&option(".o.o.n = 1")));
    for (schema, cause) in [
        ("int32 a = 1\n\n int32 b = 2;", "line 3, column 2: expected"),
        ("\n Absent a = 1;", "line 2, column 2: name 'Absent' is not defined"),
        ("int32 a = 1; int32 b = 1;", "field number '1' is already used"),
        ("/* open", "the comment never ends"),
        ("reserved 'a\\q';", "invalid escape"),
        ("} }", "unexpected '}'"),
        ("reserved 1 to 5, 5;", "ranges that overlap"),
        (
            "message E { option map_entry = true; } message M { repeated E e = 1; }",
            "sets map_entry",
        ),
        (
            "package google.protobuf; message FileOptions { int32 java_package = 1; }",
            "already defined",
        ),
        (&nest("message M {", "", "}", 32), "the limit of 31 levels"),
        (
            &nest("message M { /* } */ option deprecated = '}';", "", "}", 5000),
            "the limit of 31 levels",
        ),
        (&option(&format!(" = {{ {} }}", nest("o <", "", ">", 50_000))), "the limit of 31 levels"),
        (&option(&format!("{}.n = 1", ".o".repeat(50_000))), "the limit of 48 parts"),
        (&option(&format!("{}.n = 1", ".o".repeat(40))), "the limit of 31 levels"),
        (
            &format!("extensions {};", join(200, ",", |n| (n + 1).to_string())),
            "the limit of 512 bytes",
        ),
    ] {
        assert_refused(try_parse(Format::Protobuf, &text(schema), &[]), cause);
    }
    let (name, ones) = ("n".repeat(400), join(5000, ",", |_| "1".to_owned()));
    let wordy = option(&format!(" = {{ {name}: [{ones}] }}"));
    let wordy = text(&wordy.replace("int32 n =", &format!("repeated int32 {name} =")));
    assert_refused(try_parse(Format::Protobuf, &wordy, &[]), "the options as text pass the limit");
    assert_refused(try_parse(Format::Protobuf, "edition = \"2023\";", &[]), "editions are not");
    assert_refused(try_parse(Format::Protobuf, "////", &[]), "neither .proto text nor");
    proto(&nest("message M {", "", "}", 31));
}

#[test]
fn malformed_descriptors_are_refused() {
    let refuse = |damage: fn(&mut FileDescriptorProto), cause| {
        let mut file = descriptor(&proto("int32 a = 1;"));
        damage(&mut file);
        assert_refused(
            try_parse(Format::Protobuf, &STANDARD.encode(file.encode_to_vec()), &[]),
            cause,
        );
    };
    refuse(|file| file.message_type[0].field[0].oneof_index = Some(3), "M.a has an invalid oneof");
    refuse(|file| file.message_type[0].name = Some("M {} message N".into()), "not a valid name");
    refuse(|file| file.syntax = Some("editions".into()), "proto2 and proto3");
    refuse(
        |file| {
            for _ in 0..40 {
                let message = &mut file.message_type[0];
                message.nested_type = vec![message.clone()];
            }
        },
        "the limit of 31 levels",
    );
}
