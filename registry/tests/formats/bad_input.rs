//! What holds for every format: sizes, files as editors save them, and no reading of anything.

use std::io::ErrorKind;
use std::net::TcpListener;

use asof_registry::Format;
use asof_registry::limits::MAX_SCHEMA_BYTES;

use crate::{assert_refused, join, nest, parse, try_parse};

const SAMPLES: [(Format, &str); 3] = [
    (Format::Avro, "{\n  \"type\": \"array\",\n  \"items\": \"int\"\n}\n"),
    (Format::Protobuf, "// A note.\nsyntax = \"proto3\";\nmessage M {\n  int32 a = 1;\n}\n"),
    (Format::Json, "{\n  \"type\": \"object\"\n}\n"),
];

#[test]
fn a_bom_and_crlf_change_nothing() {
    for (format, text) in SAMPLES {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(parse(format, &saved).text(), parse(format, text).text());
    }
}

#[test]
fn sizes_and_counts_stop_at_their_limits() {
    let names: Vec<_> = (0..101).map(|n| n.to_string()).collect();
    for (format, text) in SAMPLES {
        let largest = text.to_owned() + &" ".repeat(MAX_SCHEMA_BYTES - text.len());
        parse(format, &largest);
        assert_refused(try_parse(format, &format!("{largest} "), &[]), "over the limit of 1048576");
        assert_refused(try_parse(format, "\u{feff} \r\n", &[]), "the schema is empty");

        let references =
            |count, text| -> Vec<_> { names[..count].iter().map(|n| (&**n, text)).collect() };
        try_parse(format, text, &references(100, text)).unwrap();
        assert_refused(try_parse(format, text, &references(101, text)), "the limit of 100 others");
        assert_refused(try_parse(format, text, &references(4, &largest)), "the limit of 4194304");
    }

    let symbols = join(50_001, ",", |n| format!("\"s{n}\""));
    let long = "n".repeat(513);
    let cases = [
        (Format::Avro, format!(r#"{{"type":"enum","name":"E","symbols":[{symbols}]}}"#), "50000"),
        (Format::Json, format!(r#"{{"enum":[{symbols}]}}"#), "50000"),
        (Format::Protobuf, format!("message M {{ reserved {symbols}; }}"), "50000"),
        (Format::Avro, format!(r#"{{"type":"fixed","name":"{long}","size":1}}"#), "512 bytes"),
        (Format::Json, format!(r#"{{"$id":"{long}"}}"#), "512 bytes"),
        (Format::Protobuf, format!("message {long} {{}}"), "512 bytes"),
        (Format::Avro, nest(r#"{"type":"array","items":"#, "\"int\"", "}", 101), "100 levels"),
        (Format::Json, nest(r#"{"not":"#, "{}", "}", 100_000), "100 levels"),
    ];
    for (format, text, limit) in cases {
        assert_refused(try_parse(format, &text, &[]), &format!("the limit of {limit}"));
    }
    let deepest = parse(Format::Avro, &nest(r#"{"type":"array","items":"#, "\"int\"", "}", 100));
    deepest.encode(1, nest("[", "1", "]", 100).as_bytes()).unwrap();
}

#[test]
fn an_error_is_one_short_line_whatever_it_quotes() {
    let name = format!("\\n\\u001b[2J{}", "x".repeat(100_000));
    let error = try_parse(Format::Avro, &format!("\"{name}\""), &[]).unwrap_err();
    assert!(error.starts_with("unknown type \\n\\u{1b}[2J") && error.len() < 700, "{error}");
}

#[test]
fn a_schema_cannot_make_anything_be_read() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}/schema.json", listener.local_addr().unwrap());
    let directory = env!("CARGO_TARGET_TMPDIR");
    let (json, proto) = (format!("{directory}/unread.json"), format!("{directory}/unread.proto"));
    std::fs::write(&json, r#"{"type":"null"}"#).unwrap();
    std::fs::write(&proto, "message Unread {}").unwrap();

    for uri in [&url, &format!("file://{json}")] {
        let refer = |text: String| try_parse(Format::Json, &text, &[]);
        assert_refused(refer(format!(r#"{{"$ref":"{uri}"}}"#)), "files and URLs are never read");
        assert_refused(refer(format!(r#"{{"$id":"{uri}","items":{{"$ref":"b"}}}}"#)), "never read");
        let own_draft = refer(format!(r#"{{"$schema":"{uri}","items":{{"$schema":"{uri}"}}}}"#));
        own_draft.unwrap().validate(b"[1]").unwrap();

        // A reference of that name is what counts, not what the name points to.
        let named = try_parse(Format::Json, &format!(r#"{{"$ref":"{uri}"}}"#), &[(uri, "true")]);
        named.unwrap().validate(b"1").unwrap();
    }
    for path in [&proto, &url] {
        let import = format!("// é\r\n/* é */ import public \"{path}\";");
        assert_refused(try_parse(Format::Protobuf, &import, &[]), "must be a relative path");
    }
    let group = try_parse(Format::Protobuf, "message M { optional group g = 1 {} }", &[]);
    assert_refused(group, "invalid group name");
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
