//! JSON Schema against its validation vocabulary and Confluent's rules of evolution.

use asof_registry::{Format, Schema};

use crate::{
    assert_changes, assert_refused, breaks, join, nest, parse, parse_with, round_trip, try_parse,
};

/// JSON written with single quotes, and with short names for what recurs.
fn text(short: &str) -> String {
    let text = short.replace("CLOSED", "'additionalProperties':false");
    let text = text.replace("INT", "{'type':'integer'}").replace("STR", "{'type':'string'}");
    let text = text.replace("D4", "'$schema':'http://json-schema.org/draft-04/schema#'");
    text.replace("D20", "'$schema':'https://json-schema.org/draft/2020-12/schema'")
        .replace('\'', "\"")
}

fn json(short: &str) -> Schema {
    parse(Format::Json, &text(short))
}

#[test]
#[rustfmt::skip]
fn objects_evolve_by_their_content_model() {
    assert_changes(json, &[
        // Open: a writer may already have used the name for anything.
        ("{}", "{'properties':{'a':INT}}", "PROPERTY_ADDED_TO_OPEN_CONTENT_MODEL a", ""),
        ("{}", "{'properties':{'a':{}}}", "", ""),
        // Closed: a reader refuses a name it does not know.
        ("{CLOSED}", "{'properties':{'a':INT},CLOSED}", "", "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL a"),
        ("{CLOSED}", "{'properties':{'a':false},CLOSED}", "", ""),
        ("{CLOSED}", "{}", "", "ADDITIONAL_PROPERTIES_REMOVED"),
        ("{D20,'unevaluatedProperties':false}", "{D20,'properties':{'a':INT},'unevaluatedProperties':false}", "", "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL a"),
        // Partly open.
        ("{'additionalProperties':STR}", "{'properties':{'a':STR},'additionalProperties':STR}", "", ""),
        ("{'additionalProperties':STR}", "{'properties':{'a':INT},'additionalProperties':STR}", "PROPERTY_ADDED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL a", "PROPERTY_REMOVED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL a"),
        ("{'patternProperties':{'^s_':STR},CLOSED}", "{'properties':{'s_a':STR},'patternProperties':{'^s_':STR},CLOSED}", "", ""),
        ("{CLOSED}", "{'patternProperties':{'^s_':STR},CLOSED}", "", "ADDITIONAL_PROPERTIES_REMOVED"),
        ("{}", "{'additionalProperties':STR}", "ADDITIONAL_PROPERTIES_NARROWED", ""),
        // Required.
        ("{'properties':{'a':INT}}", "{'properties':{'a':INT},'required':['a']}", "REQUIRED_ATTRIBUTE_ADDED a", ""),
        ("{'properties':{'a':INT}}", "{'properties':{'a':{'type':'integer','default':0}},'required':['a']}", "", ""),
        ("{CLOSED}", "{'properties':{'a':INT},'required':['a'],CLOSED}", "REQUIRED_PROPERTY_ADDED_TO_UNOPEN_CONTENT_MODEL a", "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL a"),
        ("{}", "{'dependencies':{'a':['b']}}", "DEPENDENCY_ARRAY_ADDED a", ""),
        ("{'dependencies':{'a':['b']}}", "{D20,'dependentRequired':{'a':['b','c']}}", "DEPENDENCY_ARRAY_EXTENDED a", ""),
        ("{}", "{'dependencies':{'a':{'required':['b']}}}", "DEPENDENCY_SCHEMA_ADDED a", ""),
        ("{}", "{'propertyNames':{'maxLength':3}}", "PROPERTY_NAMES_NARROWED", ""),
        ("{'maxProperties':2}", "{'maxProperties':3}", "", "MAX_PROPERTIES_DECREASED"),
        ("{}", "{'minProperties':1}", "MIN_PROPERTIES_ADDED", ""),
    ]);
}

#[test]
#[rustfmt::skip]
fn types_values_and_bounds_may_only_widen() {
    assert_changes(json, &[
        ("STR", "{'type':'string','title':'t','description':'d','format':'email','default':''}", "", ""),
        ("INT", "STR", "TYPE_CHANGED", "TYPE_CHANGED"),
        ("INT", "{'type':'number'}", "", "TYPE_NARROWED"),
        ("STR", "{'type':['string','null']}", "", "TYPE_NARROWED"),
        ("false", "true", "", "TYPE_CHANGED"),
        ("{'enum':['a']}", "{'enum':['b','a']}", "", "ENUM_ARRAY_NARROWED"),
        ("{'const':1}", "{'enum':[1.0,2]}", "", "ENUM_ARRAY_NARROWED"),
        ("{'enum':['a']}", "STR", "", "ENUM_ARRAY_NARROWED"),
        ("{'maxLength':5}", "{'maxLength':9}", "", "MAX_LENGTH_DECREASED"),
        ("{'minLength':1}", "{'minLength':2}", "MIN_LENGTH_INCREASED", ""),
        ("{}", "{'minLength':0}", "", ""),
        ("{}", "{'pattern':'^a'}", "PATTERN_ADDED", ""),
        ("{'pattern':'^a'}", "{'pattern':'^b'}", "PATTERN_CHANGED", "PATTERN_CHANGED"),
        ("INT", "{'type':'integer','maxLength':1}", "", ""),
        ("{'maximum':9007199254740992}", "{'maximum':9007199254740993}", "", "MAXIMUM_DECREASED"),
        ("{'minimum':0}", "{'minimum':0.5}", "MINIMUM_INCREASED", ""),
        ("{'maximum':5}", "{'exclusiveMaximum':5}", "EXCLUSIVE_MAXIMUM_ADDED", ""),
        ("{D4,'minimum':5,'exclusiveMinimum':true}", "{'exclusiveMinimum':5}", "", ""),
        ("{'multipleOf':10}", "{'multipleOf':5}", "", "MULTIPLE_OF_CHANGED"),
        ("{'items':INT}", "{'items':{'type':'number'}}", "", "TYPE_NARROWED []"),
        ("{'items':[INT],'additionalItems':false}", "{D20,'prefixItems':[INT,STR],'items':false}", "", "TYPE_CHANGED [1]"),
        ("{'items':[INT]}", "{'items':[INT,STR]}", "TYPE_NARROWED [1]", ""),
        ("{'maxItems':1,'minItems':1}", "{'uniqueItems':true}", "UNIQUE_ITEMS_ADDED", "MAX_ITEMS_ADDED; MIN_ITEMS_ADDED"),
    ]);
}

#[test]
#[rustfmt::skip]
fn combinators_and_refs_are_compared_by_what_they_accept() {
    assert_changes(json, &[
        ("STR", "{'oneOf':[STR,INT]}", "", "TYPE_CHANGED"),
        ("{'oneOf':[STR,INT]}", "{'oneOf':[INT,{'type':'null'},STR]}", "", "SUM_TYPE_NARROWED"),
        ("{'oneOf':[STR,INT]}", "{'anyOf':[STR,INT]}", "", "COMBINED_TYPE_CHANGED"),
        ("{'type':['string','integer']}", "{'anyOf':[STR,INT]}", "", ""),
        ("{'allOf':[STR]}", "{'allOf':[STR,{'maxLength':3}]}", "MAX_LENGTH_ADDED", ""),
        ("{'allOf':[{'properties':{'a':INT}},{'properties':{'b':STR}}]}", "{'properties':{'a':INT,'b':STR}}", "", ""),
        ("{'not':INT}", "{'not':{'type':'number'}}", "NOT_TYPE_EXTENDED", ""),
        ("{'if':INT,'then':{'minimum':1},'maxLength':1}", "{'if':INT,'then':{'minimum':1}}", "", "MAX_LENGTH_ADDED"),
        ("{'if':INT,'then':{'minimum':1}}", "{'if':INT,'then':{'minimum':0}}", "CANNOT_COMPARE", "CANNOT_COMPARE"),
        ("{}", "{'contains':INT}", "CANNOT_COMPARE", ""),
        ("{'properties':{'a':INT}}", "{'properties':{'a':{'$ref':'#/definitions/x'}},'definitions':{'x':INT}}", "", ""),
        ("{'items':{'$ref':'#/$defs/x'},'$defs':{'x':INT}}", "{'items':{'$ref':'#/$defs/x'},'$defs':{'x':STR}}", "TYPE_CHANGED []", "TYPE_CHANGED []"),
        ("{'type':'object','properties':{'v':INT,'next':{'anyOf':[{'type':'null'},{'$ref':'#'}]}}}",
         "{'type':'object','properties':{'v':INT,'next':{'anyOf':[{'type':'null'},{'$ref':'#'}]}},'maxLength':1}", "", ""),
        ("{'properties':{'kids':{'items':{'$ref':'#'}},'v':INT}}", "{'properties':{'kids':{'items':{'$ref':'#'}},'v':{'type':'number'}}}", "", "TYPE_NARROWED v"),
        ("{'properties':{'o':{'oneOf':[{'type':'null'},{'type':'object','properties':{'n':INT}}]}}}",
         "{'properties':{'o':{'oneOf':[{'type':'null'},{'type':'object','properties':{'n':STR}}]}}}", "TYPE_CHANGED o.n", "TYPE_CHANGED o.n"),
    ]);
}

#[test]
fn each_draft_validates_by_its_own_rules() {
    for (schema, good, bad) in [
        ("{D4,'maximum':5,'exclusiveMaximum':true,'const':1}", "4", "5"),
        ("{'items':[INT],'additionalItems':STR}", "[1,'a']", "[1,2]"),
        ("{'items':INT,'additionalItems':false}", "[1,2]", "['a']"),
        ("{'$ref':'#/definitions/a','maximum':1,'definitions':{'a':INT}}", "2", "'a'"),
        ("{D20,'$ref':'#/$defs/a','maximum':1,'$defs':{'a':INT}}", "1", "2"),
        ("{D20,'$ref':'#it','$defs':{'a':{'$anchor':'it','type':'null'}}}", "null", "1"),
        (
            "{'items':{'$ref':'#it'},'definitions':{'a':{'$id':'#it','type':'null'}}}",
            "[null]",
            "[1]",
        ),
        ("{'items':{'$ref':'#/definitions/a~1b%20c'},'definitions':{'a/b c':INT}}", "[1]", "[[]]"),
        (
            "{'$id':'http://x.test/a','items':{'$ref':'b'},'definitions':{'b':{'$id':'b','type':'null'}}}",
            "[null]",
            "[1]",
        ),
        (
            "{D20,'allOf':[{'properties':{'a':true}}],'unevaluatedProperties':false}",
            "{'a':1}",
            "{'b':1}",
        ),
        ("{'dependencies':{'a':['b'],'c':{'required':['d']}}}", "{'a':1,'b':1}", "{'c':1}"),
        ("{'properties':{'$ref':INT,'default':STR}}", "{'$ref':1}", "{'default':1}"),
        ("{'type':'string','format':'email','pattern':'^\\\\d+$'}", "'12'", "'a'"),
        ("{'propertyNames':{'maxLength':1},'uniqueItems':true}", "{'a':1}", "[1,1.0]"),
        ("{'$schema':'http://x.test/own','type':'null'}", "null", "1"),
    ] {
        let parsed = json(schema);
        assert_eq!(parsed.validate(text(good).as_bytes()), Ok(()), "{schema}");
        assert!(parsed.validate(text(bad).as_bytes()).is_err(), "{schema} takes {bad}");
    }
}

#[test]
fn records_keep_their_text_and_errors_name_the_field() {
    let schema =
        json("{'properties':{'items':{'items':{'properties':{'n':INT},'required':['n']}}}}");
    assert_eq!(
        round_trip(&schema, "{ \"z\": \"a \\\" b\",\r\n \"a\": 1.50 }\n"),
        r#"{"z":"a \" b","a":1.50}"#
    );
    for (body, cause) in [
        ("{'items':[{'n':1},{'n':'x'}]}", "field items[1].n: the value is not of type \"integer\""),
        ("{'items':[{}]}", "field items[0]: \"n\" is a required property"),
        ("{} {}", "not valid JSON"),
        ("", "not valid JSON"),
        ("{'items':[{'n':'evil','n':1}]}", "the member \"n\" appears twice"),
        ("{'items':7,'\\u0069tems':[]}", "the member \"items\" appears twice"),
        (&"[".repeat(100_000), "the limit of 100 levels"),
    ] {
        assert_refused(schema.validate(text(body).as_bytes()), cause);
    }
}

#[test]
fn canonical_text_keeps_order_and_normalizing_sorts() {
    let schema = json("{ 'type': 'object',\r\n 'properties': {'b': {}, 'a': {}} }");
    assert_eq!(schema.text(), text("{'type':'object','properties':{'b':{},'a':{}}}"));
    assert_eq!(schema.normalized(), text("{'properties':{'a':{},'b':{}},'type':'object'}"));
}

#[test]
fn refs_reach_references_by_name_or_by_id() {
    let main = text(
        "{'$id':'https://x.test/s/main.json','properties':{'a':{'$ref':'a.json'},
        'b':{'$ref':'https://x.test/s/b.json#/definitions/n'},'c':{'$ref':'urn:c'}}}",
    );
    let with = |b: &str| {
        let a = text("{'items':{'$ref':'b.json#/definitions/n'}}");
        let (b, c) = (
            text(&format!("{{'definitions':{{'n':{b}}}}}")),
            text("{'$id':'urn:c','type':'null'}"),
        );
        parse_with(Format::Json, &main, &[("a.json", &a), ("b.json", &b), ("other", &c)])
    };
    let schema = with("INT");
    schema.validate(br#"{"a":[1],"b":2,"c":null}"#).unwrap();
    assert_refused(schema.validate(br#"{"a":["x"]}"#), "field a[0]");
    assert_refused(schema.validate(br#"{"c":1}"#), "field c");
    assert_eq!(breaks(&with("STR"), &schema), "TYPE_CHANGED a[]; TYPE_CHANGED b");
}

/// A schema whose definition `n` is `link` to the next, down to `last`.
fn chain(length: usize, link: &str, last: &str) -> String {
    let next = |n| format!("{{'$ref':'#/$defs/{}'}}", n + 1);
    let defs = join(length, "", |n| format!("'{n}':{},", link.replace("NEXT", &next(n))));
    text(&format!("{{D20,'$ref':'#/$defs/0','$defs':{{{defs}'{length}':{last}}}}}"))
}

#[test]
fn malformed_and_endless_schemas_are_refused() {
    for (schema, cause) in [
        ("[]", "is not of type"),
        ("{'type':'string','type':'null'}", "appears twice"),
        ("{'properties':{'a':{'type':'int'}}}", "#/properties/a/type"),
        ("{'$defs':{'a':{'items':7}}}", "must be an object or a boolean"),
        ("{'$ref':'#/nowhere'}", "points to nothing"),
        ("{'$ref':'#'}", "the $ref to # is circular"),
        ("{'anyOf':[INT,{'not':{'$ref':'#'}}]}", "is circular"),
        (
            "{'definitions':{'a':{'$ref':'#/definitions/b'},'b':{'$ref':'#/definitions/a'}}}",
            "is circular",
        ),
        ("{D20,'$dynamicRef':'#a'}", "not supported"),
        ("{'pattern':'(?=a)b'}", "look-around"),
        ("{'pattern':'((a{1000}){1000}){1000}'}", "the limit of 4194304 bytes"),
        (
            &format!("{{'anyOf':[{}]}}", join(257, ",", |n| format!("{{'pattern':'a{n}'}}"))),
            "the limit of 256",
        ),
        (&chain(5000, "NEXT", "INT"), "the limit of 32"),
        (&chain(14, "{'allOf':[NEXT,NEXT]}", "INT"), "the limit of 10000 subschemas"),
    ] {
        assert_refused(try_parse(Format::Json, &text(schema), &[]), cause);
    }
    let circle = [("a", r#"{"$ref":"b"}"#), ("b", r#"{"$ref":"a"}"#)];
    assert_refused(try_parse(Format::Json, r#"{"$ref":"a"}"#, &circle), "is circular");
}

#[test]
fn the_deepest_schemas_and_records_fit_the_stack() {
    for draft in ["", "D4,", "D20,"] {
        let deep = |core| json(&format!("{{{draft}'items':{}}}", nest("{'items':", core, "}", 98)));
        let (old, new) = (deep("INT"), deep("STR"));
        assert!(breaks(&new, &old).starts_with("TYPE_CHANGED"));
        assert_refused(new.validate(nest("[", "1", "]", 99).as_bytes()), "not of type");
    }
    // Each level of the record opens a chain of subschemas, so a long chain allows fewer levels.
    for (length, depth) in [(1, 100), (14, 18)] {
        let last = "{'type':'array','items':{'$ref':'#'}}";
        for link in ["{'anyOf':[NEXT,STR]}", "{'oneOf':[NEXT,false],'unevaluatedItems':false}"] {
            let schema = parse(Format::Json, &chain(length, link, last));
            schema.validate(nest("[", "", "]", 2).as_bytes()).unwrap();
            assert!(schema.validate(nest("[", "1", "]", depth).as_bytes()).is_err());
            let too_deep = nest("[", "", "]", 101);
            assert_refused(schema.validate(too_deep.as_bytes()), "nests deeper than the limit");
        }
    }
    let long = |last| {
        try_parse(Format::Json, &chain(3000, "{'properties':{'a':NEXT}}", last), &[]).unwrap()
    };
    assert_eq!(breaks(&long("INT"), &long("INT")), "");
    assert_eq!(breaks(&long("INT"), &long("STR")), "TOO_COMPLEX");
}

#[test]
fn costly_validation_and_comparison_stop_at_their_budgets() {
    let wide = json(&format!(
        "{{'items':{{'allOf':[{}]}}}}",
        join(2000, ",", |n| format!("{{'not':{{'const':{n}}}}}"))
    ));
    wide.validate(b"[-1]").unwrap();
    let many = format!("[{}]", join(1000, ",", |_| "-1".to_owned()));
    assert_refused(wide.validate(many.as_bytes()), "steps for a record of 3001 bytes");

    let forks = |limit| {
        let fork = |n| format!("{{'anyOf':[{{'minimum':{n}}},{{'maxLength':{n}}}]}}");
        json(&format!("{{'maxItems':{limit},'allOf':[{}]}}", join(40, ",", fork)))
    };
    assert_eq!(breaks(&forks(2), &forks(1)), "TOO_COMPLEX");
}

#[test]
fn a_pattern_is_charged_by_its_size_wherever_it_applies() {
    let long = "ab".repeat(10_000);
    for pattern in ["a[ab]{9000}c", "^[ab]*a[ab]{9000}c", "^([ab]?){9000}c", "^x|(a[ab]{90}){99}"] {
        for (schema, record) in [
            ("{'pattern':'RE'}", "'LONG'"),
            ("{'items':{'type':'string','pattern':'RE'}}", "['LONG']"),
            ("{'propertyNames':{'pattern':'RE'}}", "{'LONG':1}"),
            ("{'patternProperties':{'RE':INT}}", "{'LONG':1}"),
            ("{'patternProperties':{'RE':INT,'^z':INT},CLOSED}", "{'LONG':1}"),
        ] {
            let (schema, record) = (json(&schema.replace("RE", pattern)), text(record));
            let outcome = schema.validate(record.replace("LONG", &long).as_bytes());
            assert_refused(outcome, "checking takes more than the limit");
        }
    }
    // A string pays only for the patterns that it meets.
    let mixed = json("{'properties':{'a':{'pattern':'a[ab]{9000}c|x'},'b':{'minLength':1}}}");
    mixed.validate(text(&format!("{{'a':'x','b':'{long}'}}")).as_bytes()).unwrap();
    assert_refused(mixed.validate(br#"{"a":"y"}"#), "field a: the value does not match");
}

#[test]
fn ordinary_patterns_pass_large_records() {
    let group = "[0-9a-f]{1,4}";
    let ipv6 = join(7, "|", |n| format!("({group}:){{1,{}}}(:{group}){{1,{}}}", n + 1, 7 - n));
    let codes = join(250, "|", |n| format!("{n:x}[A-Z]"));
    for (pattern, string) in [
        ("^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==)?$", "QUJD".repeat(50_000)),
        (r"^[\s\S]{0,5000}$", "é".repeat(5000)),
        ("^[a-z][a-z0-9]{0,999}$", "a".repeat(1000)),
        (r"^\p{L}[\p{L} -]{0,29}$", "Zoë Åberg".to_owned()),
        (r"\S", "word ".repeat(50_000)),
        (r"^[\w.+-]{1,64}@[a-z0-9.-]{1,255}\.[a-z]{2,63}$", "a.b@example.org".to_owned()),
        (r"https?://[-\w.]{1,256}\.[a-z]{1,6}[-\w/]*", "http://a.org/".repeat(100)),
        (&format!("^({ipv6})$"), "2001:db8:1:2::3:4".to_owned()),
        (&format!("^({codes})$"), "aZ".to_owned()),
    ] {
        let count = 200_000 / (string.len() + 3) + 1;
        let schema = serde_json::json!({"items": {"pattern": pattern}}).to_string();
        let record = serde_json::json!(vec![string; count]).to_string();
        assert_eq!(parse(Format::Json, &schema).validate(record.as_bytes()), Ok(()), "{pattern}");
    }
    let keys = join(20, ",", |n| format!("'^k{n}_[a-z0-9]+$':INT"));
    let record = join(5000, ",", |n| format!("\"k1_name{n}\":1"));
    let schema = json(&format!("{{'patternProperties':{{{keys}}}}}"));
    schema.validate(format!("{{{record}}}").as_bytes()).unwrap();
}
