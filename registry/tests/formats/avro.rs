//! Avro against its specification: "Schema Resolution", "Binary Encoding" and "Names".

use apache_avro::schema_compatibility::{Compatibility, SchemaCompatibility};
use asof_registry::{Format, Schema};

use crate::{
    Change, assert_changes, assert_refused, breaks, encode, join, parse, parse_with, round_trip,
    try_parse,
};

/// A schema written with single quotes. Text that starts with a field is the fields of a record.
fn text(short: &str) -> String {
    let text = short.replace('\'', "\"");
    match short.is_empty() || short.starts_with("{'name'") {
        true => format!(r#"{{"type":"record","name":"R","fields":[{text}]}}"#),
        false => text,
    }
}

fn avro(short: &str) -> Schema {
    parse(Format::Avro, &text(short))
}

const LIST: &str = "{'name':'v','type':'int'},{'name':'next','type':['null','R']}";

#[rustfmt::skip]
const CHANGES: &[Change<'static>] = &[
    // Fields match by name. One that the writer lacks needs a default.
    ("", "{'name':'a','type':'int','default':0}", "", ""),
    ("", "{'name':'a','type':'int'}", "READER_FIELD_MISSING_DEFAULT_VALUE a", ""),
    ("", "{'name':'a','type':['null','int']}", "READER_FIELD_MISSING_DEFAULT_VALUE a", ""),
    ("", "{'name':'a','type':['null','int'],'default':null}", "", ""),
    ("{'name':'a','type':'int'},{'name':'b','type':'string'}", "{'name':'b','type':'string','doc':'x'},{'name':'a','type':'int'}", "", ""),
    ("{'name':'a','type':'int'}", "{'name':'b','type':'int','aliases':['a']}", "", "READER_FIELD_MISSING_DEFAULT_VALUE a"),
    ("{'name':'a','type':'int','default':0}", "{'name':'a','type':'string','default':''}", "TYPE_MISMATCH a", "TYPE_MISMATCH a"),
    // Named types match by unqualified name, or by the reader's alias.
    ("{'type':'record','name':'a.R','fields':[]}", "{'type':'record','name':'b.R','fields':[]}", "", ""),
    ("", "{'type':'record','name':'S','fields':[]}", "NAME_MISMATCH", "NAME_MISMATCH"),
    ("", "{'type':'record','name':'S','aliases':['R'],'fields':[]}", "", "NAME_MISMATCH"),
    ("{'type':'fixed','name':'F','size':4}", "{'type':'fixed','name':'F','size':8}", "FIXED_SIZE_MISMATCH", "FIXED_SIZE_MISMATCH"),
    ("{'type':'fixed','name':'F','size':4}", "{'type':'fixed','name':'G','size':4}", "NAME_MISMATCH", "NAME_MISMATCH"),
    // A symbol that the reader lacks needs the enum's default.
    ("{'type':'enum','name':'E','symbols':['A']}", "{'type':'enum','name':'E','symbols':['B','A']}", "", "MISSING_ENUM_SYMBOLS"),
    ("{'type':'enum','name':'E','symbols':['A'],'default':'A'}", "{'type':'enum','name':'E','symbols':['A','B']}", "", ""),
    ("{'type':'enum','name':'E','symbols':['A']}", "'string'", "TYPE_MISMATCH", "TYPE_MISMATCH"),
    // Arrays and maps resolve their contents.
    ("{'type':'array','items':'int'}", "{'type':'array','items':'long'}", "", "TYPE_MISMATCH []"),
    ("{'type':'map','values':'float'}", "{'type':'map','values':'double'}", "", "TYPE_MISMATCH []"),
    ("{'type':'array','items':'int'}", "{'type':'map','values':'int'}", "TYPE_MISMATCH", "TYPE_MISMATCH"),
    // Every branch that a writer may pick must be readable.
    ("'int'", "['null','int']", "", "TYPE_MISMATCH"),
    ("['null','int']", "['int','null']", "", ""),
    ("['null','int']", "['null','int','string']", "", "MISSING_UNION_BRANCH"),
    ("['null','int']", "['null','long']", "", "MISSING_UNION_BRANCH"),
    ("['int','long']", "'double'", "", "MISSING_UNION_BRANCH"),
    // Logical types resolve as what they annotate, but decimals must agree.
    ("'long'", "{'type':'long','logicalType':'timestamp-millis'}", "", ""),
    ("'string'", "{'type':'string','logicalType':'uuid'}", "", ""),
    ("{'type':'bytes','logicalType':'decimal','precision':9,'scale':2}", "{'type':'bytes','logicalType':'decimal','precision':9,'scale':3}", "DECIMAL_MISMATCH", "DECIMAL_MISMATCH"),
    // Recursion, a type used twice, and paths.
    (LIST, "{'name':'v','type':'long'},{'name':'next','type':['null','R']}", "", "TYPE_MISMATCH v"),
    ("{'name':'a','type':{'type':'fixed','name':'F','size':1}},{'name':'b','type':'F'}", "{'name':'b','type':{'type':'fixed','name':'F','size':1}},{'name':'a','type':'F'}", "", ""),
    ("{'name':'items','type':{'type':'array','items':['null',{'type':'record','name':'I','fields':[]}]}}",
     "{'name':'items','type':{'type':'array','items':['null',{'type':'record','name':'I','fields':[{'name':'price','type':'int'}]}]}}",
     "READER_FIELD_MISSING_DEFAULT_VALUE items[].price", ""),
];

#[test]
fn schema_resolution() {
    assert_changes(avro, CHANGES);
}

#[test]
fn promotions_are_those_of_the_specification_and_of_apache_avro() {
    let primitives = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
    let promotions = "int>long int>float int>double long>float long>double float>double string>bytes bytes>string";
    for (writer, reader) in primitives.iter().flat_map(|w| primitives.map(|r| (*w, r))) {
        let promoted = promotions.split(' ').any(|pair| pair == format!("{writer}>{reader}"));
        let [theirs, ours] = [writer, reader].map(|name| format!("\"{name}\""));
        let reads = breaks(&avro(&ours), &avro(&theirs)).is_empty();
        assert_eq!(reads, writer == reader || promoted, "{writer} as {reader}");
        let [theirs, ours] = [theirs, ours].map(|t| apache_avro::Schema::parse_str(&t).unwrap());
        let verdict = SchemaCompatibility::can_read(&theirs, &ours);
        assert_eq!(reads, matches!(verdict, Ok(Compatibility::Full)), "{writer} as {reader}");
    }
}

#[test]
fn what_apache_avro_calls_partial_is_incompatible() {
    let mut partial = 0;
    for (writer, reader) in CHANGES.iter().flat_map(|&(old, new, ..)| [(old, new), (new, old)]) {
        let [theirs, ours] =
            [writer, reader].map(|t| apache_avro::Schema::parse_str(&text(t)).unwrap());
        if matches!(SchemaCompatibility::can_read(&theirs, &ours), Ok(Compatibility::Partial)) {
            assert_ne!(breaks(&avro(reader), &avro(writer)), "", "{writer} as {reader}");
            partial += 1;
        }
    }
    assert!(partial >= 3);
}

#[test]
fn binary_encoding() {
    let cases: &[(&str, &str, &[u8])] = &[
        ("'null'", "null", &[]),
        ("'boolean'", "true", &[1]),
        ("'int'", "-64", &[0x7f]),
        ("'int'", "64", &[0x80, 1]),
        ("'long'", "-9223372036854775808", &[255, 255, 255, 255, 255, 255, 255, 255, 255, 1]),
        ("'float'", "0.1", &[0xcd, 0xcc, 0xcc, 0x3d]),
        ("'double'", "\"-Infinity\"", &[0, 0, 0, 0, 0, 0, 0xf0, 0xff]),
        ("'string'", "\"foo\"", b"\x06foo"),
        ("'bytes'", "\"aÿ\"", b"a\xff"),
        ("{'name':'b','type':'bytes'}", r#"{"b":"aÿ"}"#, b"\x04a\xff"),
        (
            "{'name':'a','type':'long'},{'name':'b','type':'string'}",
            r#"{"a":27,"b":"foo"}"#,
            b"\x36\x06foo",
        ),
        ("{'type':'enum','name':'E','symbols':['A','B','C','D']}", "\"D\"", &[6]),
        ("{'type':'fixed','name':'F','size':2}", "\"ab\"", b"ab"),
        ("{'type':'array','items':'long'}", "[3,27]", &[4, 6, 0x36, 0]),
        ("{'type':'array','items':'null'}", "[null,null]", &[4, 0]),
        ("{'type':'map','values':'int'}", r#"{"k":1}"#, b"\x02\x02k\x02\x00"),
        ("['null','string']", "null", &[0]),
        ("['null','string']", "\"a\"", b"\x02\x02a"),
        ("['int','long']", r#"{"long":1}"#, &[2, 2]),
        (LIST, r#"{"v":1,"next":{"v":2,"next":null}}"#, &[2, 2, 4, 0]),
    ];
    for &(schema, json, bytes) in cases {
        let schema = avro(schema);
        assert_eq!(encode(&schema, json), bytes, "{json}");
        assert_eq!(schema.decode(bytes).unwrap(), json);
    }
    let blocks = avro("{'type':'array','items':'long'}");
    assert_eq!(blocks.decode(&[3, 4, 6, 0x36, 2, 2, 0]).unwrap(), "[3,27,1]");
}

#[test]
fn json_may_tag_a_union_and_leave_out_defaults() {
    let schema = avro(
        "{'name':'a','type':['null','string'],'default':null},{'name':'n','type':'int','default':5}",
    );
    assert_eq!(round_trip(&schema, "{}"), r#"{"a":null,"n":5}"#);
    assert_eq!(round_trip(&schema, "\u{feff}{\"a\":{\"string\":\"x\"}}\r\n"), r#"{"a":"x","n":5}"#);
    assert_eq!(round_trip(&avro("['float','double','long']"), "0.1"), r#"{"double":0.1}"#);
    for (json, cause) in [
        (r#"{"a":1}"#, "field a: expected one of [null, string], found a number"),
        (r#"{"n":3000000000}"#, "field n: expected int, found 3000000000"),
        (r#"{"m":1}"#, "field m: not in the schema"),
        ("{", "not valid JSON"),
    ] {
        assert_refused(schema.encode(1, json.as_bytes()), cause);
    }
    assert_refused(
        avro(LIST).encode(1, br#"{"v":1,"next":{"next":null}}"#),
        "field next.v: missing",
    );
}

#[test]
fn bad_records_are_refused_with_their_field() {
    let huge = [0xfe, 255, 255, 255, 255, 255, 255, 255, 255, 1];
    let cases: &[(&str, &[u8], &str)] = &[
        ("'boolean'", &[2], "2 is not a boolean"),
        ("'int'", &[2, 0], "1 bytes follow"),
        ("'int'", &[0x80], "ends early"),
        ("'int'", &huge, "does not fit an int"),
        ("'long'", &[0xff; 11], "longer than 64 bits"),
        ("'string'", &huge, "9223372036854775807 bytes are due and 0 are left"),
        ("'string'", &[1], "a length is negative"),
        ("'string'", &[2, 0xff], "not UTF-8"),
        ("['null','int']", &[4], "the union has no branch number 2"),
        ("{'type':'enum','name':'E','symbols':['A']}", &[1], "the enum has no symbol number -1"),
        ("{'type':'fixed','name':'F','size':18446744073709551615}", &[1], "ends early"),
        ("{'type':'array','items':'null'}", &huge, "the limit of 21000 steps"),
        ("{'type':'array','items':'int'}", &[1, 4, 2, 0], "declares 2 bytes and holds 1"),
        ("{'name':'a','type':{'type':'array','items':'boolean'}}", &[4, 1, 7], "field a[1]: 7 is"),
        (LIST, &[2; 100_000], "the limit of 100 levels"),
    ];
    for &(schema, body, cause) in cases {
        assert_refused(avro(schema).validate(body), cause);
        assert_refused(avro(schema).decode(body), cause);
    }
    avro(LIST).decode(&[&[2; 199][..], &[0]].concat()).unwrap();
}

#[test]
fn empty_records_cannot_multiply_without_bound() {
    let field = |n: usize| {
        let half = |name| format!("{{'name':'{name}','type':'T{}'}}", n.wrapping_sub(1));
        let fields = if n == 0 { String::new() } else { format!("{},{}", half("l"), half("r")) };
        format!("{{'name':'f{n}','type':{{'type':'record','name':'T{n}','fields':[{fields}]}}}}")
    };
    let schema = avro(&join(60, ",", field));
    assert_refused(schema.validate(&[]), "the limit of 20000 steps");
    assert_eq!(breaks(&schema, &schema), "");
}

#[test]
fn canonical_text_ignores_layout_and_keeps_meaning() {
    let schema = avro(
        "{ 'fields': [{'default': 1, 'type': {'type': 'int'}, 'name': 'a', 'x': 1, 'doc': 'd'},
           {'name': 'b', 'type': {'symbols': ['A'], 'name': 'shop.E', 'type': 'enum'}},
           {'name': 'c', 'type': ['null', 'shop.E']}], 'name': 'shop.R', 'type': 'record' }",
    );
    let expected = "{'type':'record','name':'R','namespace':'shop','fields':[\
        {'name':'a','type':'int','doc':'d','default':1,'x':1},\
        {'name':'b','type':{'type':'enum','name':'E','symbols':['A']}},\
        {'name':'c','type':['null','E']}]}";
    assert_eq!(schema.text(), text(expected));
}

#[test]
fn references_come_in_any_order() {
    let money =
        text("{'type':'record','name':'z.Money','fields':[{'name':'cents','type':'long'}]}");
    let line =
        text("{'type':'record','name':'a.Line','fields':[{'name':'price','type':'z.Money'}]}");
    let order = text("{'name':'line','type':'a.Line'}");
    let schema = parse_with(Format::Avro, &order, &[("a.Line", &line), ("z.Money", &money)]);
    assert_eq!(encode(&schema, r#"{"line":{"price":{"cents":1}}}"#), [2]);
    assert_eq!(schema.text(), order);

    let narrow = money.replace("long", "int");
    let next = parse_with(Format::Avro, &order, &[("a.Line", &line), ("z.Money", &narrow)]);
    assert_eq!(breaks(&next, &schema), "TYPE_MISMATCH line.price.cents");

    let circular = money.replace("\"long\"", "[\"null\",\"a.Line\"]");
    let refuse = |references: &[_], cause| {
        assert_refused(try_parse(Format::Avro, &order, references), cause)
    };
    refuse(&[("a.Line", &line)], "in the reference a.Line: a.Line.price: unknown type z.Money");
    refuse(&[("a.Line", &line), ("z.Money", &circular)], "is circular");
    refuse(&[("z.Money", &money), ("z.Money", &narrow)], "two different schemas");
}

#[test]
fn malformed_schemas_are_refused() {
    for (schema, cause) in [
        ("{'type':", "not valid JSON"),
        ("7", "expected a type's name"),
        ("'integer'", "unknown type integer"),
        ("{'type':'record','name':'R'}", "needs a valid \"fields\""),
        ("{'type':'record','name':'a-b','fields':[]}", "a-b"),
        ("{'type':'record','name':'int','fields':[]}", "Avro's own types"),
        ("{'type':'array'}", "needs a valid \"items\""),
        ("{'type':'fixed','name':'F','size':-1}", "needs a valid \"size\""),
        ("{'type':'enum','name':'E','symbols':['Twice','Twice']}", "Twice"),
        ("{'type':'enum','name':'E','symbols':['A'],'default':'Absent'}", "Absent"),
        ("['int','int']", "duplicate"),
        ("['int',['null']]", "union"),
        ("{'name':'twice','type':'int'},{'name':'twice','type':'int'}", "twice"),
        ("{'name':'a','type':{'type':'record','name':'R','fields':[]}}", "R: defined twice"),
        ("{'name':'a','type':'int','default':'1'}", "R.a: bad default: expected int"),
        ("{'name':'a','type':'R'}", "the record R is circular"),
        ("{'name':'a','type':['R','null'],'default':{}}", "the limit of 100 levels"),
    ] {
        assert_refused(try_parse(Format::Avro, &text(schema), &[]), cause);
    }
}
