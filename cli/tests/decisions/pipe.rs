//! `asof pipe`.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    delivered, history, patiently, pointer, run, stage,
    support::{Asof, TestCluster, wait_until},
};

/// A pipe for the stage `name`, through a shell script.
fn script(cluster: &TestCluster, name: &str, flags: &str, script: &str) -> Asof {
    let command = format!("pipe {name} {name}-out --group {name} {flags} -- sh -c");
    patiently(cluster, &command).arg(script)
}

pub fn any_program_is_a_worker(cluster: &TestCluster) {
    stage(cluster, "words", &["one", "two", "three"]);
    let shout = "pipe words words-out --group words --to-end --window 2 --json -- tr a-z A-Z";
    let lines = run(cluster, shout).says("Decided on 3 records, with 3 outputs").json();
    let windows: Vec<_> = lines.iter().map(|it| json!([it["start"], it["end"]])).collect();
    assert_eq!(windows, [json!([0, 2]), json!([2, 3])]);
    run(cluster, shout).says("Decided on 0 records");
    assert_eq!(run(cluster, "consume words-out --to-end").lines(), ["ONE", "TWO", "THREE"]);

    stage(cluster, "sift", &["hay", "needle", "hay"]);
    run(cluster, "pipe sift sift-out --group sift --to-end --window 1 --success 0,1 -- grep ee");
    assert_eq!(delivered(cluster, "sift-out"), ["needle"]);

    stage(cluster, "whole", &["two\nlines"]);
    script(cluster, "whole", "--to-end", "cat").run().exits(1).says("use --format records");
    script(cluster, "whole", "--to-end --format records", r#"sed 's/"key":null/"key":"k"/'"#).ok();
    let copy = run(cluster, "consume whole-out --to-end --json").json().remove(0);
    assert_eq!([&copy["key"], &copy["value"]], ["k", "two\nlines"]);
}

pub fn a_failure_stops_it_and_decides_nothing(cluster: &TestCluster) {
    stage(cluster, "fails", &["a", "b"]);
    let fails = |flags: &str, text: &str| {
        script(cluster, "fails", &format!("--to-end --lease 1h {flags}"), text).run().exits(1)
    };
    fails("", "cat; echo oops >&2; exit 7").says("fails/0@0..2 is undecided").says("7: oops");
    fails("--time-limit 100ms", "cat; sleep 600").says("longer than 100ms");
    fails("--format records", "echo '{\"valeu\":1}'").says("line 1 of the command's output");
    fails("--give-up", "no-such-program").says("127");
    script(cluster, "fails", "--dead-letter fails", "false").run().exits(2).says("cannot be IN");
    let missing = "pipe fails fails-out --group fails --give-up -- no-such-program";
    patiently(cluster, missing).run().exits(1).says("cannot run");
    patiently(cluster, "pipe fails nowhere --group fails -- cat").run().exits(3).says("nowhere");
    assert_eq!((pointer(cluster, "fails"), delivered(cluster, "fails-out")), (None, Vec::new()));
}

pub fn only_the_records_that_fail_alone_are_given_up_on(cluster: &TestCluster) {
    stage(cluster, "mixed", &["a", "b", "bad", "c", "long", "d", "bad"]);
    run(cluster, "topic alter mixed-out --set max.message.bytes=200");
    run(cluster, "topic create rejects");
    let program = r#"while read v; do case $v in
        bad) echo "bad at $ASOF_PIPE_OFFSET" >&2; exit 1;; long) printf '%0300d\n' 0;; *) echo $v;;
        esac; done"#;
    script(cluster, "mixed", "--to-end --dead-letter rejects", program).ok().says("gave up on 3");
    assert_eq!(delivered(cluster, "mixed-out"), ["a", "b", "c", "d"]);
    assert_eq!(delivered(cluster, "rejects"), ["bad", "long", "bad"]);
    let reasons = history(cluster, "mixed").into_iter().map(|decision| decision.reason);
    let reasons: Vec<_> = reasons.filter(|reason| !reason.is_empty()).collect();
    let ends = ["bad at 2", "(max.message.bytes)", "bad at 6"];
    assert!(reasons.iter().zip(ends).all(|(reason, end)| reason.ends_with(end)), "{reasons:?}");
    script(cluster, "mixed", "--check", program).ok().says("1 window could not be checked");
}

pub fn a_pipe_that_is_paused_mid_window_comes_back_a_zombie(cluster: &TestCluster) {
    stage(cluster, "paused", &["a"]);
    let (began, may_end) = (cluster.dir().join("began"), cluster.dir().join("may-end"));
    let waits = r#"touch "$BEGAN"; until [ -e "$MAY_END" ] || [ ! -e "$BEGAN" ]; do sleep 0.05; done
        sed 's/^/zombie /'"#;
    let zombie = script(cluster, "paused", "--lease 1s --json", waits);
    let mut zombie = zombie.env("BEGAN", &began).env("MAY_END", &may_end).spawn();
    wait_until("it has the window", || began.exists());
    zombie.signal(Signal::STOP);
    script(cluster, "paused", "--to-end", "sed 's/^/heir /'").ok();
    std::fs::write(may_end, "").unwrap();
    zombie.signal(Signal::CONT);
    cluster.grpc(1).commit("paused", 0, &["b"]);
    assert!(zombie.line().contains(r#""start":1"#));
    zombie.signal(Signal::TERM);
    zombie.finish().exits(0).says("paused/0@0 is left to others");
    assert_eq!(delivered(cluster, "paused-out"), ["heir a", "zombie b"]);
}

pub fn a_group_shows_the_worker_that_has_a_window(cluster: &TestCluster) {
    stage(cluster, "busy", &["a", "b"]);
    let stalls = r#"[ "$ASOF_PIPE_OFFSET" = 0 ] || sleep 600; cat"#;
    let pipe = script(cluster, "busy", "--name ada --window 1 --lease 1h", stalls).spawn();
    let shown = || {
        let described = patiently(cluster, "group describe busy --json").run().json();
        described.first().map(|it| ["offset", "worker"].map(|key| it["partitions"][0][key].clone()))
    };
    wait_until("it has the second window", || shown() == Some([json!(1), json!("ada")]));
    pipe.signal(Signal::TERM);
    pipe.finish().exits(0);
    script(cluster, "busy", "--name ada --to-end", "cat").ok();
    wait_until("no window is in hand", || shown() == Some([json!(2), json!(null)]));
}

pub fn the_benchmark_checks_what_it_counts(cluster: &TestCluster) {
    let before = run(cluster, "topic list").lines();
    let bench = "bench --workers 2 --window 3 --record-bytes 10 --duration 300ms --json";
    let found = run(cluster, bench).json().remove(0);
    let [decisions, records] = ["decisions", "records"].map(|name| found[name].as_u64().unwrap());
    assert!((2..=records).contains(&decisions) && records <= 3 * decisions, "{found}");
    assert_eq!(run(cluster, "topic list").lines(), before);
}
