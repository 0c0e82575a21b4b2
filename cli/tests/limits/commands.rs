//! What the commands read and are told. Each runs under the cap itself.

use std::fs::File;

use serde_json::json;

use crate::{
    case::{Answer, Case, case},
    node::{Node, text},
    schemas::{framed, register},
    support::{Asof, append_request},
};

const FAR_BYTES: usize = 4 << 30;

fn run(command: Asof) -> Answer {
    let finished = command.run();
    match finished.code {
        Some(0) => Ok(()),
        Some(code) => Err(format!("exit {code}: {}", finished.stderr)),
        None => panic!("{finished:?}"),
    }
}

/// Runs `asof ARGS FILE`, where the file is `first` and then a hole.
fn with_file(node: &Node, args: &str, first: &str, bytes: usize) -> Answer {
    let path = node.cluster.dir().join(node.fresh());
    std::fs::write(&path, first).unwrap();
    File::options().write(true).open(&path).unwrap().set_len(bytes as u64).unwrap();
    run(node.asof(args).arg(path))
}

/// The flags are read first, and then the node fails for want of its file.
fn serve(node: &Node, flag: String) -> Answer {
    run(node.asof(&format!("serve {flag} --config")).arg(node.cluster.dir().join("missing")))
}

fn pipe(node: &Node, bytes: usize) -> Answer {
    let (input, output) = (node.topic(""), node.topic(""));
    node.append(append_request(&input, 0, &["one"])).unwrap();
    let args = format!("pipe {input} {output} --group {input} --to-end --");
    let refusal = run(node.asof(&format!("{args} head -c {bytes} /dev/zero"))).unwrap_err();
    // What is within this limit is too large for a node to read, which is a refusal too.
    assert!(
        refusal.contains("wrote more than") || refusal.contains("smaller windows"),
        "{refusal}"
    );
    Err(refusal)
}

/// Each byte of the record becomes a member with a long name.
fn convert(node: &Node, bytes: usize) -> Answer {
    const NAME_BYTES: usize = 500;
    let (topic, count) = (node.topic(""), bytes / NAME_BYTES);
    let fields = json!([{ "name": text(NAME_BYTES), "type": "boolean" }]);
    let items = json!({ "type": "record", "name": "R", "fields": fields });
    let id = register(node, &topic, "AVRO", json!({ "type": "array", "items": items }), &[]);
    let mut body = Vec::new();
    prost::encoding::encode_varint(2 * count as u64, &mut body);
    body.resize(body.len() + count + 1, 0);
    node.append(append_request(&topic, 0, &[framed(id.unwrap(), &body)])).unwrap();
    run(node.asof(&format!("consume {topic} --to-end --schema")))
}

pub fn cases() -> Vec<Case> {
    vec![
        case("A configuration file", "too large", |node, n| {
            with_file(node, "serve --config", "?\n", n)
        })
        .passed()
        .and(FAR_BYTES),
        case("A file with a password or certificates", "too large", |node, n| {
            with_file(node, "status --tls-ca", "", n)
        })
        .passed()
        .and(FAR_BYTES),
        case("An audit checkpoint", "too large", |node, n| with_file(node, "audit verify", "", n))
            .passed()
            .and(FAR_BYTES),
        case("A line of `produce`, unless `max.message.bytes` is set", "is {}", |node, n| {
            with_file(node, &format!("produce {}", node.topic("")), &text(64), n)
        })
        .give_or_take(128)
        .and(FAR_BYTES),
        case("What the command of a `pipe` writes for one record", "wrote more than", pipe)
            .passed()
            .and(FAR_BYTES),
        case("A record converted to or from JSON", "the limit of {} bytes", convert)
            .stated()
            .and(1 << 30),
        case("A node's id", "from 1 to {}", |node, n| serve(node, format!("--id {n}"))).passed(),
        case("`--default-partitions`", "from 1 to {}", |node, n| {
            serve(node, format!("--default-partitions {n}"))
        })
        .passed(),
        case(
            "Nodes of `asof dev`",
            "1..={}",
            |node, n| run(node.asof(&format!("dev --nodes {n}"))),
        )
        .stated(),
        case("A duration", "at most 100 years", |node, n| {
            run(node.asof(&format!("topic list --timeout {n}ms")))
        }),
    ]
}
