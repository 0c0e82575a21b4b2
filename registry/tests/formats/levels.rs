//! Which versions each level looks at, how a break reads, and the framing of a record.

use asof_registry::{Format, Level, Schema, check, unframe};

use crate::{assert_refused, parse};

/// Three versions in which each reads and is read by its neighbours, but not the one beyond.
fn histories() -> [[Schema; 3]; 3] {
    let avro = |field: &str| format!(r#"{{"type":"record","name":"R","fields":[{field}]}}"#);
    let json =
        |a: &str| format!(r#"{{"properties":{{"a":{{"default":1}},"b":{{"default":1}}}},{a}}}"#);
    let json_without =
        |name: &str| format!(r#"{{"properties":{{"a":{{}},"b":{{}}}},"required":["{name}"]}}"#);
    [
        [
            avro(r#"{"name":"a","type":"int","default":0}"#),
            avro(""),
            avro(r#"{"name":"a","type":"string","default":""}"#),
        ]
        .map(|text| parse(Format::Avro, &text)),
        ["int32 a = 1;", "", "string a = 1;"].map(|field| {
            parse(Format::Protobuf, &format!("syntax='proto3'; message R {{{field}}}"))
        }),
        [json_without("a"), json(r#""required":["a","b"]"#), json_without("b")]
            .map(|text| parse(Format::Json, &text)),
    ]
}

#[test]
fn only_transitive_levels_look_past_the_latest_version() {
    for [first, second, third] in histories() {
        assert_eq!(check(Level::Full, &second, &[(1, first.clone())]), []);
        let earlier = [(1, first), (4, second)];
        for level in Level::ALL {
            let versions: Vec<_> =
                check(level, &third, &earlier).iter().map(|i| i.version).collect();
            let expected: &[u32] = match level {
                Level::FullTransitive => &[1, 1],
                Level::BackwardTransitive | Level::ForwardTransitive => &[1],
                _ => &[],
            };
            assert_eq!(versions, expected, "{level} {third:?}");
            assert_eq!(check(level, &third, &[]), []);
        }
    }
}

#[test]
fn a_break_names_the_rule_the_field_and_the_version() {
    let [[old, _, new], [other, ..], _] = histories();
    assert_eq!(
        check(Level::Forward, &new, &[(3, old.clone())])[0].to_string(),
        "TYPE_MISMATCH at a: the reader's int cannot read the writer's string \
         (reader: version 3, writer: the new schema)"
    );
    assert_eq!(check(Level::Backward, &other, &[(1, old.clone())])[0].rule, "FORMAT_CHANGED");
    assert_eq!(check(Level::None, &other, &[(1, old)]), []);
}

#[test]
fn names_parse_in_any_case_and_match_serde() {
    for level in Level::ALL {
        assert_eq!(level.as_str().to_lowercase().parse(), Ok(level));
        assert_eq!(serde_json::to_value(level).unwrap(), level.as_str());
    }
    for format in Format::ALL {
        assert_eq!(format.as_str().to_lowercase().parse(), Ok(format));
        assert_eq!(serde_json::to_value(format).unwrap(), format.as_str());
    }
    assert_refused("xml".parse::<Format>(), "\"xml\" is not one of AVRO, PROTOBUF, JSON");
}

#[test]
fn a_record_starts_with_the_magic_byte_and_a_big_endian_id() {
    assert_eq!(unframe(&[0, 0, 0, 1, 2, 9]).unwrap(), (258, &[9][..]));
    assert_eq!(parse(Format::Avro, "\"int\"").encode(258, b"1").unwrap(), [0, 0, 0, 1, 2, 2]);
    assert_refused(unframe(b"{\"a\":1}"), "the first byte is 0x7b");
    assert_refused(unframe(&[0, 0, 0, 1]), "there are 4");
    assert_refused(unframe(&[]), "there are 0");
}
