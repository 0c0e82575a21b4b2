//! Cuts, while transactions overlap.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use super::{producer::Producer, with_topics};
use crate::support::{TestCluster, wait_until};

pub fn while_two_producers_overlap(cluster: &TestCluster) {
    with_topics(cluster, &["debits", "credits"]);
    let run = |command: &str| cluster.asof(&format!("{command} --json --timeout 60s")).ok().json();
    run("topic alter debits --set audit.required=true");
    let committed = AtomicU64::new(0);
    thread::scope(|scope| {
        let cutting = scope.spawn(|| {
            for name in ["first", "second", "third"] {
                let earlier = committed.load(Ordering::SeqCst);
                wait_until("more has committed", || committed.load(Ordering::SeqCst) > earlier);
                let before = committed.load(Ordering::SeqCst);
                run(&format!("cut create {name} debits credits"));
                let read = |topic: &str| run(&format!("consume {topic} --as-of {name} --gaps"));
                let (debits, credits) = (read("debits"), read("credits"));
                let [paid, received] = [&debits, &credits].map(|lines| {
                    let values = lines.iter().filter_map(|line| line["value"].as_str());
                    values.map(|value| value.parse().unwrap()).collect::<BTreeSet<u64>>()
                });
                assert_eq!(paid, received);
                assert!((0..before).all(|number| paid.contains(&number)), "{before} in {paid:?}");
                assert!(debits.iter().any(|it| it.to_string().contains("absent")), "{debits:?}");
                assert_eq!(read("debits"), debits);
            }
        });
        // Each begins before the last has ended, so no ends would do by themselves.
        let mut producers = ["even", "odd"].map(|id| Producer::new(cluster, 1, id));
        producers[0].write("debits", "0").unwrap();
        for number in (0_u64..).take_while(|_| !cutting.is_finished()) {
            producers[1].write("debits", &(number + 1).to_string()).unwrap();
            producers[0].write("credits", &number.to_string()).unwrap();
            producers[0].end(true).unwrap();
            committed.store(number + 1, Ordering::SeqCst);
            producers.swap(0, 1);
        }
        wait_until("a cut names the transaction that it waits for", || {
            let blocked = cluster.asof("cut create blocked debits --timeout 1s").run();
            assert_ne!(blocked.code, Some(0));
            blocked.stderr.contains("a transaction is open in debits/0")
        });
        producers[0].end(false).unwrap();
    });
}
