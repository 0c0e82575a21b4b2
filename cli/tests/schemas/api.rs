//! Confluent's REST API. Consecutive requests go to different nodes, and each must see the last.

use serde_json::{Value, json};

use crate::{
    rest::{MEDIA_TYPE, Rest, avro, with_id},
    support::TestCluster,
};

fn nodes(cluster: &TestCluster) -> [Rest; 3] {
    [1, 2, 3].map(|node| Rest::new(cluster, node))
}

pub fn versions_are_registered_found_and_deleted(cluster: &TestCluster) {
    let [a, b, c] = nodes(cluster);
    let (name, subject) = ("eu/é b%", "eu%2F%C3%A9%20b%25");
    let at = |method: &str, rest: &str| format!("{method} /subjects/{subject}{rest}");
    let (old, new) = (with_id("Life", "int"), with_id("Life", "long"));
    a.refuses(&at("POST", ""), &old, 40401);
    assert_eq!([a.register(subject, &old), b.register(subject, &new)], [1, 2]);
    assert_eq!([c.register(subject, &old), c.register("life", &old)], [1, 1]);
    assert_eq!(a.ok("GET /subjects"), json!([name, "life"]));
    assert_eq!(a.ok("GET /subjects?subjectPrefix=eu"), json!([name]));
    assert_eq!(a.ok("GET /subjects?offset=1&limit=5"), json!(["life"]));
    assert_eq!(b.ok(&at("GET", "/versions")), json!([1, 2]));
    let latest = c.ok(&at("GET", "/versions/latest"));
    let text = b.ok("GET /schemas/ids/2")["schema"].clone();
    assert_eq!(latest, json!({ "subject": name, "version": 2, "id": 2, "schema": text }));
    assert_eq!(
        [a.ok(&at("GET", "/versions/-1")), b.send(&at("POST", ""), &new)],
        [&latest; 2].map(Value::clone)
    );
    assert_eq!(a.ok(&at("GET", "/versions/2/schema"))["name"], "Life");
    assert_eq!(a.ok("GET /schemas/ids/2/schema")["fields"][0]["type"], "long");
    assert_eq!(a.ok("GET /schemas/ids/1/subjects"), json!([name, "life"]));
    assert_eq!(a.ok("GET /schemas/ids/2/versions"), json!([{ "subject": name, "version": 2 }]));
    assert_eq!(a.ok("GET /schemas?subjectPrefix=eu&latestOnly=true"), json!([latest]));
    assert_eq!(a.ok("GET /schemas/types"), json!(["JSON", "PROTOBUF", "AVRO"]));
    a.refuses(&at("POST", ""), &with_id("Other", "int"), 40403);
    a.fails("GET /schemas/ids/99", 40403);
    a.fails(&at("GET", "/versions/3"), 40402);
    a.fails(&at("GET", "/versions/0"), 42202);

    a.fails(&at("DELETE", "/versions/2?permanent=true"), 40407);
    assert_eq!(b.ok(&at("DELETE", "/versions/latest")), 2);
    c.fails(&at("DELETE", "/versions/2"), 40406);
    c.fails(&at("GET", "/versions/2"), 40402);
    assert_eq!(a.ok(&at("GET", "/versions/2?deleted=true")), latest);
    assert_eq!(a.send(&at("POST", "?deleted=true"), &new), latest);
    assert_eq!(a.ok(&at("GET", "/versions?deletedOnly=true")), json!([2]));
    a.fails(&at("DELETE", "?permanent=true"), 40405);
    assert_eq!(b.ok(&at("DELETE", "")), json!([1]));
    c.fails(&at("DELETE", ""), 40404);
    assert_eq!(a.ok("GET /subjects"), json!(["life"]));
    assert_eq!(a.ok("GET /subjects?deleted=true"), json!([name, "life"]));
    assert_eq!(a.ok("GET /schemas/ids/2")["schema"], text);
    assert_eq!(b.ok(&at("DELETE", "?permanent=true")), json!([1, 2]));
    c.fails("GET /schemas/ids/2", 40403);
    assert_eq!(c.ok("GET /schemas/ids/1/subjects"), json!(["life"]));
    assert_eq!(a.register(subject, &new), 3);

    let spelled = |fields: &str| json!({ "schemaType": "JSON", "schema": format!("{{{fields}}}") });
    let (one, other) = (r#""type":"string","title":"t""#, r#""title":"t", "type":"string""#);
    let id = a.send("POST /subjects/normal/versions?normalize=true", &spelled(one))["id"].clone();
    assert_eq!(b.send("POST /subjects/normal?normalize=true", &spelled(other))["id"], id);
    c.send("PUT /config/normal", &json!({ "normalize": true }));
    assert_eq!([one, other].map(|it| json!(a.register("normal", &spelled(it)))), [id.clone(), id]);
}

pub fn levels_decide_what_is_compatible(cluster: &TestCluster) {
    let [a, b, c] = nodes(cluster);
    let check = "POST /compatibility/subjects/levels/versions";
    let field = |default: Value| {
        let mut field = json!({ "name": "cents", "type": "int" });
        if !default.is_null() {
            field["default"] = default;
        }
        avro("Level", json!([field]))
    };
    let (none, optional, required) =
        (avro("Level", json!([])), field(json!(0)), field(Value::Null));
    assert_eq!(a.send(&format!("{check}/latest"), &none), json!({ "is_compatible": true }));
    a.refuses(&format!("{check}/1"), &none, 40402);
    a.register("levels", &none);
    let message = b.refuses("POST /subjects/levels/versions", &required, 409);
    assert!(message.contains("cents") && message.contains("MISSING_DEFAULT"), "{message}");
    b.register("levels", &optional);
    assert_eq!(c.send(check, &required), json!({ "is_compatible": true }));
    assert_eq!(c.send(&format!("{check}/1"), &required), json!({ "is_compatible": false }));

    a.fails("GET /config/levels", 40408);
    let level = |name: &str| json!({ "compatibilityLevel": name });
    assert_eq!(a.ok("GET /config/levels?defaultToGlobal=true"), level("BACKWARD"));
    let transitive = json!({ "compatibility": "BACKWARD_TRANSITIVE" });
    assert_eq!(a.send("PUT /config", &transitive), transitive);
    let verdict = b.send(&format!("{check}?verbose=true"), &required);
    assert!(verdict["messages"][0].as_str().unwrap().contains("cents"), "{verdict}");
    b.refuses("POST /subjects/levels/versions", &required, 409);
    c.send("PUT /config/levels", &json!({ "compatibility": "none" }));
    a.register("levels", &required);
    assert_eq!(b.ok("DELETE /config/levels"), level("NONE"));
    assert_eq!(b.ok("DELETE /config"), level("BACKWARD_TRANSITIVE"));
    assert_eq!(c.ok("GET /config"), level("BACKWARD"));
    a.refuses("PUT /config", &json!({ "compatibility": "SIDEWAYS" }), 42203);
    a.refuses("PUT /config", &json!({ "compatibility": "FULL", "alias": "x" }), 42205);
}

pub fn references_are_followed_and_protected(cluster: &TestCluster) {
    let [a, b, c] = nodes(cluster);
    let proto = |text: &str, import: Option<&str>| {
        let line = import.map_or(String::new(), |it| format!("import \"{it}.proto\";"));
        let reference = |it| json!({ "name": format!("{it}.proto"), "subject": it, "version": -1 });
        json!({
            "schemaType": "PROTOBUF",
            "schema": format!("syntax = \"proto3\"; {line} {text}"),
            "references": Vec::from_iter(import.map(reference)),
        })
    };
    let line = proto("message Line { Money price = 1; }", Some("money"));
    a.refuses("POST /subjects/line/versions", &line, 42201);
    a.register("money", &proto("message Money { int64 cents = 1; }", None));
    let line_id = b.register("line", &line);
    let cart_id = c.register("cart", &proto("message Cart { Line line = 1; }", Some("line")));
    assert_eq!(a.ok("GET /subjects/money/versions/1/referencedby"), json!([line_id]));
    let serialized = a.ok(&format!("GET /schemas/ids/{cart_id}?format=serialized"));
    assert!(!serialized["schema"].as_str().unwrap().contains(' '), "{serialized}");
    assert_eq!(
        serialized["references"],
        json!([{ "name": "line.proto", "subject": "line", "version": 1 }])
    );
    assert_eq!(b.send("POST /subjects/cart", &serialized)["id"], cart_id);
    assert!(b.refuses("DELETE /subjects/money", &Value::Null, 42206).contains("line"));
    c.ok("DELETE /subjects/cart");
    c.ok("DELETE /subjects/line");
    a.fails("DELETE /subjects/line?permanent=true", 42206);
}

pub fn bad_requests_are_refused_in_confluents_form(cluster: &TestCluster) {
    let [a, ..] = nodes(cluster);
    let (register, good) = ("POST /subjects/bad/versions", with_id("Bad", "int"));
    let with = |name: &str, value: Value| {
        let mut body = good.clone();
        body[name] = value;
        body
    };
    let deep = format!("{}\"int\"{}", r#"{"type":"array","items":"#.repeat(9999), "}".repeat(9999));
    let itself = json!([{ "name": "Bad", "subject": "bad", "version": 1 }]);
    for (body, code) in [
        (json!({}), 42201),
        (with("schema", json!("{")), 42201),
        (with("schema", json!(deep)), 42201),
        (with("schema", json!(" ".repeat(1 << 20) + "\"int\"")), 42209),
        (with("schema", json!({ "type": "int" })), 400),
        (with("schemaType", json!("XML")), 42201),
        (with("references", itself), 42201),
        (with("ruleSet", json!({ "domainRules": [{ "name": "encrypt" }] })), 42201),
        (with("id", json!(500)), 42205),
    ] {
        assert!(a.refuses(register, &body, code).len() < 500);
    }
    assert_eq!(a.raw(register, MEDIA_TYPE, "not JSON").0, 400);
    assert_eq!(a.raw(register, "text/plain", &good.to_string()).0, 415);
    a.refuses("POST /subjects/a%1Bb/versions", &good, 42208);
    a.fails("GET /subjects/%FF/versions", 400);
    a.fails("GET /schemas/ids/one", 40403);
    a.fails("GET /subjects/bad/versions", 40401);
    let saved = format!("\u{feff}{}\r\n", with("metadata", json!({ "properties": {} })));
    assert_eq!(a.raw(register, "application/json; charset=utf-8", &saved).0, 200);
}

pub fn an_import_keeps_its_ids(cluster: &TestCluster) {
    let [a, b, c] = nodes(cluster);
    let (register, mode) = ("POST /subjects/moved/versions", |name| json!({ "mode": name }));
    let placed = |kind, id, version| {
        let mut body = with_id("Moved", kind);
        (body["id"], body["version"]) = (json!(id), json!(version));
        body
    };
    a.refuses("PUT /mode", &mode("IMPORT"), 42205);
    a.refuses("PUT /mode", &mode("SLEEP"), 42204);
    a.fails("GET /mode/moved", 40409);
    assert_eq!(a.send("PUT /mode/moved", &mode("IMPORT")), mode("IMPORT"));
    b.refuses(register, &with_id("Moved", "int"), 42205);
    b.refuses(register, &placed("int", 1, 1), 42205);
    assert_eq!(b.register("moved", &placed("string", 1000, 7)), 1000);
    assert_eq!(c.register("moved", &placed("int", 900, 3)), 900);
    assert_eq!(a.ok("GET /subjects/moved/versions"), json!([3, 7]));
    a.send("PUT /mode/moved", &mode("READONLY"));
    b.refuses(register, &with_id("Moved", "bytes"), 42205);
    b.fails("DELETE /subjects/moved", 42205);
    assert_eq!(c.ok("DELETE /mode/moved"), mode("READONLY"));
    assert_eq!(a.ok("GET /mode/moved?defaultToGlobal=true"), mode("READWRITE"));
    assert_eq!(a.register("moved", &with_id("Moved", "bytes")), 1001);
    assert_eq!(b.ok("GET /subjects/moved/versions/latest")["version"], 8);
}
