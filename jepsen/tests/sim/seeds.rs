//! Random seeds pass, and repeat.

use std::{collections::BTreeSet, process::Command};

use asof_jepsen::sim::{campaign, run};

#[test]
fn a_few_dozen_seeds_pass() {
    let totals = campaign(0..36, None, 2, |seed, outcome, _| {
        assert!(outcome.verdict.passed(), "seed {seed}:\n{}", outcome.verdict);
    });
    let totals = totals.unwrap();
    assert_eq!(totals.seeds, 36);
    for exercised in [
        "disk: power cuts between two operations",
        "network: connections that delivered late",
        "reads: audit entries compared",
        "recovery: entries mended from peers",
        "trims: reads refused below the start",
        "writes: given up without a quorum",
        "writes: settled",
    ] {
        assert!(totals.tally.contains_key(exercised), "no {exercised:?} in\n{totals}");
    }
}

#[test]
fn one_seed_gives_one_trace_and_no_two_give_the_same() {
    let seeds = 100..105;
    let trace = |seed| run(seed).unwrap().fingerprint;
    let first: Vec<u64> = seeds.clone().map(trace).collect();
    // On another thread and in another order, so that no state can carry over unnoticed.
    let again = std::thread::spawn(move || seeds.rev().map(trace).collect::<Vec<_>>());
    assert!(first.iter().eq(again.join().unwrap().iter().rev()));
    assert_eq!(first.iter().collect::<BTreeSet<_>>().len(), first.len());
}

#[test]
fn the_command_repeats_a_trace_in_another_process_with_logs_on() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_asof-jepsen"));
    let output =
        command.args(["sim", "--seed", "7", "--logs", "--dir"]).arg(dir.path()).output().unwrap();
    let (said, outcome) = (String::from_utf8(output.stdout).unwrap(), run(7).unwrap());
    assert!(output.status.success(), "{said}");
    assert!(said.contains(&format!("{:016x}", outcome.fingerprint)), "{said}");

    let file = |name| std::fs::read_to_string(dir.path().join(name)).unwrap();
    assert_eq!(file("history.jsonl"), outcome.history.to_json_lines());
    assert!(file("nodes.log").contains("the cluster has formed"));
    assert!(file("report.html").contains("asof-jepsen sim --seed 7"));
}
