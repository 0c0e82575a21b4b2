//! The client commands, run as a user would against real nodes.

mod support;

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use asof_client::partition_for_key;
use rustix::process::Signal;
use serde_json::{Value, json};
use support::{Asof, BINARY, TestCluster, asof, eventually};

/// A command with time to spare, so that a busy machine fails no test.
fn run(cluster: &TestCluster, args: &str) -> Asof {
    cluster.asof(args).arg("--timeout=60s")
}

/// A cluster with the topic `t`.
fn cluster_with(nodes: u32, topic_flags: &str) -> TestCluster {
    let cluster = TestCluster::start(nodes);
    run(&cluster, &format!("topic create t {topic_flags}")).ok();
    cluster
}

fn values(cluster: &TestCluster, flags: &str) -> Vec<String> {
    run(cluster, &format!("consume t {flags}")).ok().lines()
}

fn json_lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

#[test]
fn a_topic_is_created_described_altered_and_deleted() {
    let cluster = cluster_with(1, "--partitions 2 --set max.message.bytes=4096");
    run(&cluster, "topic create t").run().exits(3).says("exists");
    run(&cluster, "audit checkpoint").run().exits(3).says("audit.required=true");
    run(&cluster, "topic create ../t").run().exits(3);
    run(&cluster, "topic create u --set retention").run().exits(2).says("KEY=VALUE");
    let listed = run(&cluster, "topic list --json").ok().json();
    assert_eq!((listed.len(), &listed[0]["name"]), (1, &json!("t")));

    run(&cluster, "topic alter t --set max.message.bytes=8192").ok();
    let described = run(&cluster, "topic describe t --json").ok().json().remove(0);
    assert_eq!(described["settings"]["max.message.bytes"], "8192");
    assert_eq!(
        described["routes"][1],
        json!({"partition": 1, "leader": 1, "replicas": [1], "audit_lag": 0})
    );

    run(&cluster, "topic delete t").input("y\n").run().exits(2).says("--yes");
    run(&cluster, "offsets t").ok();
    run(&cluster, "topic delete t --yes").ok();
    for command in ["offsets t", "consume t", "produce t", "topic describe t", "topic delete t -y"]
    {
        run(&cluster, command).input("x\n").run().exits(3);
    }
}

#[test]
fn lines_arrive_as_their_bytes_without_their_endings() {
    let cluster = cluster_with(1, "");
    let path = cluster.dir().join("input");
    fs::write(&path, b"\xef\xbb\xbfone\r\n\r\n \n\xff\x00\x1b\n\nlast").unwrap();
    let produced = run(&cluster, "produce t --json").arg(&path).ok().says("2 blank lines");
    let expected = [0, 1, 2, 3].map(|offset| format!(r#"{{"partition":0,"offset":{offset}}}"#));
    assert_eq!(produced.lines(), expected);
    assert_eq!(run(&cluster, "consume t --to-end").ok().stdout, b"one\n \n\xff\x00\x1b\nlast\n");
    assert_eq!(
        run(&cluster, "offsets t --json").ok().lines(),
        [r#"{"partition":0,"start":0,"end":4,"leader":1,"state":"live"}"#]
    );
}

#[test]
fn nulls_empties_headers_and_binary_survive_every_codec_and_a_restart() {
    let fields = [json!(null), json!(""), json!("x")];
    let mut records = Vec::new();
    for key in &fields {
        records
            .extend(fields.iter().map(|value| json!({"key": key, "value": value, "headers": []})));
    }
    records.push(json!({"key_base64": "/w==", "value_base64": "gAoA", "headers": [
        {"key": "a", "value": null}, {"key": "b", "value": ""}, {"key": "a", "value": "x"},
        {"key_base64": "/g==", "value_base64": "/w=="},
    ]}));
    records.push(json!({"key": "é", "value": "two\nlines ".repeat(20_000), "headers": []}));
    for (record, offset) in records.iter_mut().zip(0..) {
        (record["partition"], record["offset"]) = (json!(0), json!(offset));
        record["timestamp"] = json!(1000 - offset);
    }

    let mut cluster = TestCluster::start(1);
    let codecs = ["none", "gzip", "snappy", "lz4", "zstd"];
    let mut input = json_lines(&records).into_bytes();
    // Each topic is filled from what `consume --json` printed of the one before.
    for codec in codecs {
        run(&cluster, &format!("topic create {codec}")).ok();
        let produce = format!("produce {codec} --format records --compression {codec}");
        run(&cluster, &produce).input(input).ok();
        input = run(&cluster, &format!("consume {codec} --to-end --json")).ok().stdout;
    }
    cluster.kill(&[1]);
    cluster.heal();
    for codec in codecs {
        records.iter_mut().for_each(|record| record["topic"] = json!(codec));
        assert_eq!(run(&cluster, &format!("consume {codec} --to-end --json")).ok().json(), records);
    }
}

#[test]
fn keys_choose_partitions_and_acknowledgements_follow_the_input() {
    let cluster = cluster_with(1, "--partitions 40");
    let lines: Vec<_> =
        (0..2000).map(|n| json!({"user": format!("u{}", n % 97), "n": n})).collect();
    let produce = run(&cluster, "produce t --key-field user --json");
    let acknowledged = produce.input(json_lines(&lines)).ok().json();
    assert_eq!(acknowledged.len(), lines.len());
    for flags in ["--to-end", "--count 2000"] {
        let stored = run(&cluster, &format!("consume t --json {flags}")).ok().json();
        let place =
            |it: &Value| (it["partition"].as_u64().unwrap(), it["offset"].as_u64().unwrap());
        let stored: BTreeMap<_, _> = stored.iter().map(|record| (place(record), record)).collect();
        let mut ends = [0; 40];
        for (line, acknowledgement) in lines.iter().zip(&acknowledged) {
            let partition = partition_for_key(line["user"].as_str().unwrap().as_bytes(), 40);
            let end = &mut ends[partition as usize];
            assert_eq!(place(acknowledgement), (partition.into(), *end));
            *end += 1;
            let record = stored[&place(acknowledgement)];
            assert_eq!(
                (&record["key"], &record["value"]),
                (&line["user"], &json!(line.to_string()))
            );
        }
    }
}

#[test]
fn a_bad_line_stops_the_input_there() {
    let cluster = cluster_with(1, "--set max.message.bytes=2048");
    let good = r#"{"value":"ok"}"#;
    let cases = [
        ("--key-field value", "not json".to_owned(), 1, "not a JSON object"),
        ("--key-field value", r#"{"other":1}"#.to_owned(), 1, "no field \"value\""),
        ("--format records", r#"{"vaule":"x"}"#.to_owned(), 1, "unknown field `vaule`"),
        ("--format records", r#"{"value_base64":"?"}"#.to_owned(), 1, "not base64"),
        // Too long as a line, and too long only with its framing.
        ("", "x".repeat(100_000), 3, "max.message.bytes"),
        ("", "x".repeat(2040), 3, "max.message.bytes"),
    ];
    for (done, (flags, bad, status, complaint)) in cases.into_iter().enumerate() {
        let produce = run(&cluster, &format!("produce t --json {flags}"));
        let finished = produce.input(format!("{good}\n\n{good}\n{bad}\n{good}\n")).run();
        let finished = finished.exits(status).says("line 4").says(complaint);
        assert_eq!(finished.says("Committed: lines 1-3 (2 records).").json().len(), 2);
        assert_eq!(values(&cluster, "--to-end").len(), 2 * (done + 1));
    }
}

#[test]
fn input_that_cannot_be_lines_writes_nothing() {
    let cluster = cluster_with(1, "");
    run(&cluster, "produce t").input(b"\xff\xfea\0\n\0").run().exits(1).says("UTF-16");
    run(&cluster, "produce t").arg(cluster.dir()).run().exits(1).says("cannot read");
    run(&cluster, "produce t").arg(cluster.dir().join("none")).run().exits(1).says("cannot read");
    run(&cluster, "produce t --partition 1").input("x\n").run().exits(3).says("no partition 1");
    run(&cluster, "produce t").ok().says("0 records");
    assert!(values(&cluster, "--to-end").is_empty());
}

#[test]
fn a_read_starts_and_stops_where_it_is_told() {
    let cluster = cluster_with(1, "");
    let records: Vec<_> =
        (0..10).map(|n| json!({"value": n.to_string(), "timestamp": n * 2000})).collect();
    run(&cluster, "produce t --format records --compression lz4").input(json_lines(&records)).ok();
    assert_eq!(values(&cluster, "--from 5 --until 8"), ["5", "6", "7"]);
    assert_eq!(values(&cluster, "--count 2"), ["0", "1"]);
    assert_eq!(values(&cluster, "--from 1970-01-01T01:00:15+01:00 --to-end"), ["8", "9"]);
    for nothing in ["--from latest --to-end", "--from 10 --to-end", "--until 0", "--count 0"] {
        assert!(values(&cluster, nothing).is_empty(), "{nothing}");
    }
    run(&cluster, "consume t --from 11").run().exits(3).says("out of range");
    run(&cluster, "consume t --partition 1").run().exits(3);
    run(&cluster, "consume t --from 3 --until 2").run().exits(2);
    run(&cluster, "consume t --from yesterday").run().exits(2);
}

#[test]
fn slow_input_reaches_a_follower_line_by_line_and_an_interrupt_is_accounted_for() {
    let cluster = cluster_with(1, "--partitions 20");
    let mut consumer = run(&cluster, "consume t").spawn();
    let mut producer = run(&cluster, "produce t --partition 19 --json").spawn();
    for (offset, line) in ["one", "two"].into_iter().enumerate() {
        producer.write(format!("{line}\n"));
        assert_eq!(producer.line(), format!(r#"{{"partition":19,"offset":{offset}}}"#));
        assert_eq!(consumer.line(), line);
    }
    let _still_open = producer.take_input();
    producer.signal(Signal::INT);
    producer.finish().exits(1).says("interrupted").says("Committed: lines 1-2");
    run(&cluster, "topic delete t --yes").ok();
    consumer.finish().exits(3).says("deleted");
}

#[test]
fn a_follower_of_many_partitions_goes_from_a_backlog_to_live_records() {
    let cluster = cluster_with(1, "--partitions 40");
    let large = "x".repeat(1_500_000);
    run(&cluster, "produce t --partition 7").input(large.clone()).ok();
    let mut consumer = run(&cluster, "consume t --count 2").spawn();
    assert!(consumer.line() == large);
    run(&cluster, "produce t --partition 7").input("live").ok();
    assert_eq!(consumer.finish().exits(0).lines(), ["live"]);
}

#[test]
fn a_follower_ends_quietly_when_its_pipe_closes() {
    let cluster = cluster_with(1, "");
    run(&cluster, "produce t").input("only\n").ok();
    let mut consume = Command::new(BINARY);
    consume.args(["consume", "t", "--timeout=60s", "--servers", &cluster.addresses()[0]]);
    let mut child = consume.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert_eq!(first.unwrap().unwrap(), "only");
    eventually("it exits", || child.try_wait().unwrap().ok_or(()));
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn a_closed_pipe_is_quiet_and_never_passes_for_finished_work() {
    let cluster = cluster_with(1, "");
    let path = cluster.dir().join("input");
    fs::write(&path, "a\nb\nc\n").unwrap();
    // It may notice the closed pipe before it notices the end of its input.
    let produced = run(&cluster, "produce t --json").arg(&path).run_unread();
    match produced.code {
        Some(0) => produced.says("Committed 3 records"),
        _ => produced.exits(1).says("was closed").says("Committed: lines 1-3"),
    };
    run(&cluster, "topic create u").ok();
    let pipe = run(&cluster, "pipe t u --group g --to-end --window 1 --json").arg("--").arg("cat");
    pipe.run_unread().exits(0).says("Decided on 3 records");
    for command in ["status", "topic list", "consume u --to-end", "group describe g", "why u/0@1"] {
        assert_eq!(run(&cluster, command).run_unread().exits(0).stderr, "", "{command}");
    }
    assert_eq!(asof("completions zsh").run_unread().exits(0).stderr, "");
}

#[test]
fn a_paused_first_server_holds_no_command_up() {
    let cluster = cluster_with(3, "--partitions 3");
    cluster.pause(&[1]);
    for partition in 0..3 {
        cluster.leader_via(2, "t", partition);
        run(&cluster, &format!("produce t --partition {partition}")).input("x\n").ok();
    }
    assert_eq!(values(&cluster, "--to-end"), ["x", "x", "x"]);
    run(&cluster, "topic create u --replicas 1").ok();
}

#[test]
fn status_tells_healthy_from_degraded_from_frozen_from_gone() {
    let mut cluster = cluster_with(3, "");
    let status = run(&cluster, "status --wait --verify --json").ok().json().remove(0);
    assert_eq!((&status["healthy"], &status["partitions"]), (&json!(true), &json!([])));
    assert_eq!(status["nodes"][2]["verification"]["problems"], json!([]));

    for (id, code, text) in [(3, 0, "1 node down"), (2, 3, "1 partition frozen")] {
        cluster.kill(&[id]);
        eventually(text, || match run(&cluster, "status").run() {
            status if status.code == Some(code) && status.text().contains(text) => Ok(()),
            status => Err(status),
        });
    }
    cluster
        .asof("status --wait --timeout 3s")
        .run()
        .exits(1)
        .says("no progress")
        .says("node recover");
    let offsets = run(&cluster, "offsets t --json").run().exits(3).says("`asof status`");
    assert_eq!(
        offsets.lines(),
        [r#"{"partition":0,"start":0,"end":0,"leader":null,"state":"frozen"}"#]
    );

    cluster.kill(&[1]);
    for command in ["status", "topic list", "topic create u", "produce t", "consume t", "offsets t"]
    {
        cluster.asof(command).arg("--timeout=200ms").run().exits(1).says("no node answered");
    }
}

#[test]
fn an_unknown_outcome_names_its_lines_and_is_settled_later() {
    let mut cluster = cluster_with(1, "");
    let mut producer = cluster.asof("produce t --json --timeout 10s").spawn();
    producer.write("first\n");
    producer.line();
    cluster.pause(&[1]);
    producer.write("second\n");
    let finished = producer.finish().exits(4).says("Committed: line 1 ").says("Unknown: line 2.");
    let settle =
        finished.stderr.lines().find_map(|line| line.trim().strip_prefix("asof ")).unwrap();
    cluster.asof(settle).arg("--timeout=200ms").run().exits(4);

    // The node dies with the record unread in its socket.
    cluster.kill(&[1]);
    cluster.heal();
    for _ in 0..2 {
        let settled = run(&cluster, settle).arg("--json").run().exits(3);
        assert_eq!(settled.json(), [json!({"partition": 0, "offset": null, "outcome": "sealed"})]);
    }
    assert_eq!(values(&cluster, "--to-end"), ["first"]);
    run(&cluster, &settle.replace(":t:", ":u:")).run().exits(2).says("not a token");
}

#[test]
fn wrong_usage_is_status_2() {
    for wrong in [
        "status --servers nowhere",
        "status --timeout 5",
        "status --timeout 0s",
        "produce t --compression brotli",
        "produce t --format records --key-field id",
        "consume t --to-end --until 3",
        "topic alter t",
        "produce t --claim 0",
        "claim release t 0",
    ] {
        // Usage is checked before any connection is made.
        asof(wrong).env("ASOF_SERVERS", "127.0.0.1:0").run().exits(2);
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = support::asof("completions bash").ok();
    let complete = |words: &str, last: usize| {
        let ask = format!(
            "{}\nCOMP_WORDS=({words}); COMP_CWORD={last}\n\
             _asof asof \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\"",
            script.text()
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, ask).unwrap();
        let output = std::process::Command::new("bash").arg(file.path()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(complete("asof topic cr", 2), "create\n");
    assert_eq!(complete("asof consume --to-", 2), "--to-end\n");
}
