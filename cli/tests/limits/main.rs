//! Every row of `docs/limits.md`, on real nodes under a memory cap.
//!
//! Invariant: the values and the refusals' codes come from the page, and from nowhere else.

#![cfg(target_os = "linux")]

mod access;
mod case;
mod commands;
mod decisions;
mod groups;
#[allow(dead_code)]
#[path = "../kafka/client.rs"]
mod kafka;
mod node;
mod page;
mod records;
mod requests;
mod schemas;
mod shards;
mod socket;
#[path = "../support/mod.rs"]
mod support;
mod topics;

use std::{collections::BTreeSet, fs, path::Path};

use case::Case;
use node::Node;

/// Declares a test for each list of cases, with a node of its own.
macro_rules! suites {
    ($($name:ident: $cases:path, $node:expr;)*) => {
        fn all_cases() -> Vec<Case> {
            [$($cases()),*].into_iter().flatten().collect()
        }

        $(#[test]
        fn $name() {
            case::check_all(&$node, &$cases());
        })*
    };
}

suites! {
    of_requests: requests::cases, Node::start(&[]);
    of_records: records::cases, Node::start(&[]);
    of_topics: topics::cases, Node::start(&[]);
    of_groups: groups::cases, Node::start(&[]);
    of_decisions: decisions::cases, Node::start(&[]);
    of_wide_decisions: decisions::wide_cases, Node::roomy();
    of_shards: shards::cases, Node::start(&[]);
    of_schemas: schemas::cases, Node::start(&[]);
    of_the_registry: schemas::registry_cases, Node::start(&[]);
    of_access: access::cases, Node::start(&[&access::few_connections()]);
    of_logins: access::login_cases, Node::secured(&[&access::few_per_user()]);
    of_commands: commands::cases, Node::start(&[]);
}

#[test]
fn every_row_has_a_case_or_names_a_unit_test() {
    let (by_unit, by_case): (Vec<_>, Vec<_>) = page::rows().partition(|row| row.is_left_to_unit);
    let rows: BTreeSet<_> = by_case.iter().map(|row| row.limit).collect();
    assert_eq!(rows.len(), by_case.len(), "two rows have one name");
    let cases: BTreeSet<_> = all_cases().iter().map(|case| case.limit).collect();
    assert_eq!(Vec::from_iter(rows.symmetric_difference(&cases)), [&""; 0]);

    let node = Path::new(env!("CARGO_MANIFEST_DIR")).join("../node/src");
    let files = support::paths_under(&node).into_iter().filter(|path| path.is_file());
    let source: String = files.map(|path| fs::read_to_string(path).unwrap()).collect();
    for row in by_unit {
        let call = format!("documented(\"{}\")", row.limit);
        assert!(source.contains(&call), "no unit test has {call}");
    }
}

/// Otherwise surviving the cap would show nothing.
#[test]
fn a_node_that_passes_its_cap_dies() {
    let mut node = Node::start(&[]);
    let allowed = |node: &Node| requests::padded(node, "asof.v1.Log/Append", 40 << 20);
    assert_eq!(node.cap_bytes(), Some(node::CAP_BYTES as u64));
    node.take_away_its_room();
    assert!(allowed(&node).is_err());
    let status = node.cluster.node_mut(1).wait(support::PATIENCE);
    assert!(status.is_some_and(|status| !status.success()), "{status:?}");
    node.cluster.heal();
    assert_eq!(allowed(&node), Ok(()));
}
