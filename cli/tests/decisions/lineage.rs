//! What comes of recording decisions: `asof why`, `asof pipe --check`, and cuts along lineage.

use asof_client::{Client, Offset, Record, Start, Verdict, Window};
use futures_util::{TryStreamExt, future::try_join_all};
use serde_json::{Value, json};

use crate::{
    client, patiently,
    support::{Finished, TestCluster, block_on, eventually},
    wait_for_archive,
};

#[track_caller]
fn run(cluster: &TestCluster, command: &str) -> Finished {
    patiently(cluster, command).run()
}

fn create(cluster: &TestCluster, topics: &[&str]) {
    for topic in topics {
        run(cluster, &format!("topic create {topic}")).exits(0);
    }
}

/// Decides on the next `count` records of `topic`, and waits for the outputs.
fn decide(client: &Client, group: &str, topic: &str, count: u32, work: impl FnOnce(&mut Window)) {
    block_on(async {
        let mut worker = client.worker(group, [topic]).max_records(count).open().await.unwrap();
        let mut window = worker.next().await.unwrap().unwrap();
        work(&mut window);
        assert!(matches!(window.decide().await, Ok(Verdict::Decided(_))));
        client.await_delivery().await.unwrap();
    });
}

/// Each step as "PARENT TOPIC START..END CAUSE", and its group or the step that it repeats.
#[track_caller]
fn why(cluster: &TestCluster, args: &str) -> Vec<String> {
    let word = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let steps = run(cluster, &format!("why {args} --json")).exits(0).json();
    let line = |step: &Value| {
        let [parent, topic, start, end, cause] =
            ["parent", "topic", "start", "end", "cause"].map(|field| word(&step[field]));
        let more = step.get("group").or(step.get("same_as")).map(word).unwrap_or_default();
        format!("{parent} {topic} {start}..{end} {cause} {more}").trim_end().to_owned()
    };
    steps.iter().map(line).collect()
}

#[test]
fn why_and_check() {
    let cluster = TestCluster::start(1);
    a_check_shows_what_would_change_and_writes_nothing(&cluster);
    an_audit_entry_leads_to_its_record(&cluster);
    the_tree_says_why_each_branch_ends(&cluster);
}

fn the_tree_says_why_each_branch_ends(cluster: &TestCluster) {
    create(cluster, &["raw", "left", "right", "sum"]);
    let client = client(cluster);
    cluster.grpc(1).commit("raw", 0, &["a", "b\x1b[2J", "c", "d"]);
    decide(&client, "split", "raw", 2, |window| {
        window.emit("left", Record::new("l0"));
        window.emit("right", Record::new("r0"));
    });
    let stolen = run(cluster, "consume left --to-end --json").exits(0).stdout;
    cluster.asof("produce left --format records --timeout 60s").input(stolen).ok();
    decide(&client, "split", "raw", 2, |window| window.emit("left", Record::new("l2")));
    decide(&client, "join", "left", 3, |window| {
        window.relied_on("right", 0, Offset(0)..Offset(1));
        window.emit("sum", Record::new("total"));
    });

    let mut tree = vec![
        "null sum 0..1 decided join",
        "0 left 0..1 decided split",
        "0 left 1..2 produced", // whatever its header says
        "0 left 2..3 decided split",
        "0 right 0..1 decided 1",
        "1 raw 0..2 produced",
        "3 raw 2..4 produced",
    ];
    assert_eq!(why(cluster, "sum/0@0"), tree);
    let text = run(cluster, "why sum/0@0").exits(0).lines();
    for (number, line) in [
        (0, "sum/0@0 = total"),
        (2, "├─ left/0@0 = l0"),
        (4, r"│  └─ raw/0@0..2 = a | b\u{1b}[2J"),
        (5, "│     written by a producer"),
        (12, "└─ relied on right/0@0 = r0"),
    ] {
        assert_eq!(text[number], line, "{text:#?}");
    }
    let shallow = why(cluster, "sum/0@0 --depth 1");
    assert_eq!(shallow[5..], ["1 raw 0..2 unexplored", "3 raw 2..4 unexplored"]);
    assert_eq!(why(cluster, "sum/0@0 --width 1")[2], "0 left 1..3 unexplored");
    let short = why(cluster, "sum/0@0 --steps 1");
    assert_eq!(short[1..], ["0 left 0..3 unexplored", "0 right 0..1 unexplored"]);

    run(cluster, "topic trim raw --before 3 --yes").exits(0);
    run(cluster, "topic delete right --yes").exits(0);
    create(cluster, &["right"]);
    cluster.grpc(1).commit("right", 0, &["another"]);
    tree.truncate(4);
    tree.extend(["0 right 0..1 deleted", "1 raw 0..2 removed"]);
    tree.extend(["3 raw 2..3 removed", "3 raw 3..4 produced"]);
    assert_eq!(why(cluster, "sum/0@0"), tree);
    wait_for_archive(cluster, "join");
    run(cluster, "topic trim asof.decisions --before end --yes").exits(0);
    eventually("the shard lets go", || match why(cluster, "sum/0@0") {
        steps if steps == ["null sum 0..1 expired"] => Ok(()),
        steps => Err(steps),
    });

    run(cluster, "why raw/0@0").exits(3).says("are gone");
    run(cluster, "why raw/0@4").exits(3).says("ends at 4");
    run(cluster, &format!("why raw/0@{}", u64::MAX)).exits(3).says("ends at 4");
    run(cluster, "why raw/1@0").exits(3).says("no partition 1");
    run(cluster, "why raw").exits(2).says("TOPIC/PARTITION@OFFSET");
}

fn an_audit_entry_leads_to_its_record(cluster: &TestCluster) {
    create(cluster, &["bills", "paid --set audit.required=true --set audit.topic=trail"]);
    cluster.grpc(1).commit("bills", 0, &["bill"]);
    cluster.grpc(1).commit("paid", 0, &["by hand"]);
    run(cluster, "pipe bills paid --group paying --to-end -- cat").exits(0);
    run(cluster, "consume trail --count 2").exits(0);
    let tree = ["null trail 1..2 mirrored", "0 paid 1..2 decided paying", "1 bills 0..1 produced"];
    assert_eq!(why(cluster, "trail/0@1"), tree);
}

fn a_check_shows_what_would_change_and_writes_nothing(cluster: &TestCluster) {
    create(cluster, &["words", "shouts", "rejects"]);
    cluster.grpc(1).commit("words", 0, &["ab", "cd", "ef", "gh", "two\nlines"]);
    let pipe = "pipe words shouts --group shouting --window 2 --dead-letter rejects";
    run(cluster, &format!("{pipe} --to-end -- tr a-z A-Z")).exits(0);
    wait_for_archive(cluster, "shouting");
    let state = || {
        ["offsets shouts", "offsets rejects", "offsets asof.decisions", "group describe shouting"]
            .map(|command| run(cluster, &format!("{command} --json")).exits(0).json())
    };
    let (before, check) = (state(), |rest: &str| run(cluster, &format!("{pipe} --check {rest}")));

    assert_eq!(check("-- tr a-z A-Z").exits(0).says("Checked 3 windows").text(), "");
    let changed = check("-- tr a-g A-G").exits(1).says("1 of 3 windows would change").lines();
    assert!(changed[0].starts_with("words/0@2..4, decision "), "{changed:?}");
    assert_eq!(changed[1..], ["- GH", "+ Gh"]);
    let changes = |rest: &str| -> Value {
        let lines = check(&format!("--json {rest}")).exits(1).json();
        lines.iter().map(|line| line["change"].clone()).collect()
    };
    assert_eq!(changes("-- false"), json!(["fails", "fails"]));
    assert_eq!(changes("--format records -- cat"), json!(["outputs", "outputs", "succeeds"]));
    check("--since 2999-01-01T00:00:00Z -- cat").exits(1).says("no decision");
    check("-- no-such-program").exits(1).says("cannot run");
    assert_eq!(state(), before);

    run(cluster, "topic trim words --before 1 --yes").exits(0);
    let partial = check("-- tr a-z A-Z").exits(0).says("1 window could not be checked");
    assert!(partial.text().contains("its inputs have been removed"), "{partial:?}");
}

/// Copies each record of `from` to `to`, for ever.
async fn copy(client: &Client, from: &str, to: &str) -> Result<(), asof_client::Error> {
    let mut worker = client.worker(to, [from]).open().await?;
    while let Some(mut window) = worker.next().await? {
        for record in window.records().iter() {
            window.emit(to, Record::new(record.value.clone().unwrap_or_default()));
        }
        window.decide().await?;
    }
    Ok(())
}

#[test]
fn a_cut_has_every_decided_output_and_none_without_its_input() {
    let mut cluster = TestCluster::start(3);
    create(&cluster, &["first", "between", "last", "asked"]);
    let client = client(&cluster);
    let stages = [("first", "between"), ("between", "last")];
    let pipeline = try_join_all(stages.map(|(from, to)| copy(&client, from, to)));
    let load = async {
        let producer = client.producer("first").open().await.unwrap();
        loop {
            producer.send(Record::new("work")).await.await;
        }
    };
    let cuts = async {
        let mut reached = Offset(0);
        for number in 0..6 {
            let reader = client.reader("last", 0).from(Start::Offset(reached));
            reader.open().await.unwrap().try_next().await.unwrap();
            let cut = client.create_cut(&format!("c{number}"), ["first", "last"]).await.unwrap();
            // Each stage keeps the count, so a record's input has the same offset.
            reached = cut.topics["last"][0].end;
            assert!(reached <= cut.topics["first"][0].end, "{cut:?}");
        }
    };
    block_on(async {
        tokio::select! {
            ended = pipeline => panic!("{ended:?}"),
            () = load => {}
            () = cuts => {}
        }
    });

    // Outputs for a partition that is down are committed long before they can be delivered.
    create(&cluster, &["lone --replicas 1"]);
    cluster.grpc(1).commit("asked", 0, &["question"]);
    let holder = cluster.leader("lone");
    cluster.kill(&[holder]);
    block_on(async {
        let mut worker = client.worker("answers", ["asked"]).open().await.unwrap();
        loop {
            let mut window = worker.next().await.unwrap().unwrap();
            window.emit("lone", Record::new("answer"));
            if matches!(window.decide().await, Ok(Verdict::Decided(_))) {
                break;
            }
        }
    });
    cluster.launch(&[holder]);
    let cut = block_on(client.create_cut("answered", ["lone"])).unwrap();
    assert_eq!(cut.topics["lone"][0].end, Offset(1));
}
