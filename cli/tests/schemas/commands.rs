//! `asof schema`, and `produce` and `consume` with a schema.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Asof, TestCluster};

fn asof(cluster: &TestCluster, args: &str) -> Asof {
    cluster.asof(&format!("{args} --timeout 60s"))
}

pub fn schemas_are_managed_from_files(cluster: &TestCluster) {
    let with_file = |args: &str, kind: &str| {
        let path = cluster.dir().join("user.proto");
        let text = format!(
            "\u{feff}syntax = \"proto3\";\r\nmessage User {{\r\n {kind} age = 1;\r\n}}\r\n"
        );
        fs::write(&path, text).unwrap();
        asof(cluster, args).arg(path)
    };
    assert!(with_file("schema check users", "int32").ok().text().contains("no versions"));
    with_file("schema check users --must-exist", "int32").run().exits(3).says("no subject");
    let added = with_file("schema register users --json", "int32").ok().json().remove(0);
    assert_eq!((&added["version"], &added["format"]), (&json!(1), &json!("PROTOBUF")));
    with_file("schema check users", "int64").ok();
    let refused = with_file("schema check users", "string").run().exits(3).says("BACKWARD");
    assert!(refused.text().contains("age"), "{refused:?}");
    with_file("schema register users", "string").run().exits(3).says("age");
    with_file("schema check users", "nonsense").run().exits(3).says("nonsense");
    asof(cluster, "schema register users -").input(r#"{"type":"string"}"#).run().exits(2);

    asof(cluster, "schema config users --compatibility NONE").ok();
    with_file("schema register users", "string").ok();
    assert!(asof(cluster, "schema get users").ok().text().contains("string age = 1;\n"));
    let by_id = asof(cluster, &format!("schema get --id {}", added["id"])).ok();
    assert_eq!(by_id.text(), asof(cluster, "schema get users --version 1").ok().text());
    asof(cluster, "schema delete users --version 1").ok();
    let listed =
        |flags| asof(cluster, &format!("schema list users --json {flags}")).ok().json().len();
    assert_eq!((listed(""), listed("--deleted")), (1, 2));
    asof(cluster, "schema delete users --permanent").run().exits(2).says("--yes");
    assert_eq!(listed(""), 1);
    asof(cluster, "schema delete users --permanent --yes").ok();
    asof(cluster, "schema list users --deleted").run().exits(3);
}

pub fn json_goes_in_and_comes_out(cluster: &TestCluster) {
    let avro = r#"{"type":"record","name":"E","fields":[{"name":"n","type":"int"}]}"#;
    let json = r#"{"type":"object","properties":{"n":{"type":"integer"}}}"#;
    let proto = r#"syntax = "proto3"; message E { int32 n = 1; }"#;
    let values = [json!({ "n": 1 }), json!({ "n": 2 })];
    for (topic, schema) in [("avro", avro), ("json", json), ("proto", proto)] {
        let run = |args: &str| asof(cluster, &args.replace('T', topic));
        run("topic create T --set schema.validation=payload").ok();
        run("produce T").input("{}\n").run().exits(3).says("asof schema register");
        run("schema register T-value -").input(schema).ok();
        let lines = "{\"n\":1}\r\n \n{\"n\":2}\n{\"n\":\"x\"}\n{\"n\":3}\n";
        run("produce T --key-field n").input(lines).run().exits(3).says("line 4");
        run("produce T --raw").input(lines).run().exits(3).says("magic byte");
        assert_eq!(run("consume T --to-end").ok().json(), values);

        let records = run("consume T --to-end --json").ok();
        run("produce T --format records").input(records.stdout).ok();
        let decoded = run("consume T --from 2 --to-end --json --schema").ok().json();
        let value = |record: &Value| serde_json::from_str(record["value"].as_str().unwrap());
        assert_eq!(decoded.iter().map(value).collect::<Result<Vec<Value>, _>>().unwrap(), values);
        assert_eq!(decoded[1]["key"], "2");
    }
    assert_eq!(asof(cluster, "consume avro --group g --count 2").ok().json(), values);

    asof(cluster, "topic create mixed").ok();
    asof(cluster, "schema register mixed-value -").input(avro).ok();
    asof(cluster, "produce mixed").input("from before\n").ok();
    asof(cluster, "produce mixed --schema").input("{\"n\":1}\n").ok();
    asof(cluster, "consume mixed --to-end --schema").run().exits(1).says("offset 0");
    asof(cluster, "topic alter mixed --set schema.validation=id").ok();
    let both = asof(cluster, "consume mixed --to-end").ok().says("offset 0");
    assert_eq!(both.lines(), ["from before", "{\"n\":1}"]);
}
