//! The rule by which a soak passes, with no I/O. `bench/README.md` states it.
//!
//! Invariant: a figure that is missing fails, as one that has risen does.

use std::fmt;

use serde::Serialize;

use super::{
    Minute,
    gauges::{BOUNDED, KEPT},
};
use crate::{
    cluster::NODES,
    report::{Spread, number},
};

/// Retention, caches and bounded tables fill during these, so they are not compared.
pub const SETTLING_MINUTES: usize = 5;
const LEAST_MINUTES: usize = SETTLING_MINUTES + 3;
/// Of what each activity was offered, in each third.
const LEAST_WORK: f64 = 0.9;

/// How much higher a figure may end than it began: by a share of itself, and an amount.
#[derive(Clone, Copy)]
struct Allowance(f64, f64);

const RESOURCE: Allowance = Allowance(0.05, 3.0);
const P50: Allowance = Allowance(0.25, 1.0);
const P99: Allowance = Allowance(1.0, 5.0);

/// One figure's medians over the first and the last third of the settled minutes.
#[derive(Debug, Serialize)]
struct Trend {
    figure: String,
    early: f64,
    late: f64,
    /// `None` for what grows by design.
    limit: Option<f64>,
}

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    /// Empty if the soak passed.
    pub faults: Vec<String>,
    trends: Vec<Trend>,
}

/// `failure` is the error that ended the load, if one did.
pub fn judge(minutes: &[Minute], failure: Option<String>) -> Verdict {
    let mut verdict = Verdict { faults: failure.into_iter().collect(), trends: Vec::new() };
    if minutes.len() < LEAST_MINUTES {
        verdict.faults.push(format!("a verdict needs {LEAST_MINUTES} minutes"));
        return verdict;
    }
    let settled = &minutes[SETTLING_MINUTES..];
    let third = settled.len() / 3;
    let (early, rest) = settled.split_at(third);
    let (middle, late) = rest.split_at(rest.len() - third);
    let mut compare = |figure: String,
                       allowance: Option<Allowance>,
                       of: &dyn Fn(&Minute) -> f64| {
        let [early, late] = [early, late]
            .map(|part| Spread::of(part.iter().map(of).collect()).map_or(f64::NAN, |it| it.median));
        let limit = allowance.map(|Allowance(share, amount)| early * (1.0 + share) + amount);
        verdict.trends.push(Trend { figure, early, late, limit });
    };
    for (names, allowance) in [(&BOUNDED[..], Some(RESOURCE)), (&KEPT[..], None)] {
        for name in names {
            for node in 0..NODES {
                compare(format!("node {} {name}", node + 1), allowance, &|it: &Minute| {
                    it.gauge(node, name)
                });
            }
        }
    }
    let activities = &minutes[0].activities;
    for name in activities.keys() {
        compare(format!("{name} p50_ms"), Some(P50), &|it: &Minute| it.work(name).p50_ms);
        compare(format!("{name} p99_ms"), Some(P99), &|it: &Minute| it.work(name).p99_ms);
    }
    verdict.faults.extend(verdict.trends.iter().filter_map(Trend::fault));

    for (name, work) in activities {
        let shares = [early, middle, late].map(|part| {
            let done: f64 = part.iter().map(|it| it.work(name).done).sum();
            done / (work.offered * part.len() as f64)
        });
        if let Some(share) = shares.into_iter().find(|&share| share < LEAST_WORK) {
            verdict.faults.push(format!("{name} did only {:.0}% of its work", 100.0 * share));
        }
    }
    verdict
}

impl Trend {
    fn fault(&self) -> Option<String> {
        let Self { figure, early, late, limit } = self;
        if !(*early > 0.0 && *late > 0.0) {
            return Some(format!("{figure} was not measured"));
        }
        let has_risen = limit.is_some_and(|limit| *late > limit);
        has_risen.then(|| format!("{figure} rose from {} to {}", number(*early), number(*late)))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Figure | Early | Late | Limit |\n|---|---|---|---|")?;
        for Trend { figure, early, late, limit } in &self.trends {
            let limit = limit.map_or_else(|| "grows by design".into(), number);
            writeln!(f, "| {figure} | {} | {} | {limit} |", number(*early), number(*late))?;
        }
        writeln!(f, "\n{}", if self.faults.is_empty() { "Passed." } else { "FAILED:" })?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "- {fault}"))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::{
        results::{Values, values},
        soak::Work,
    };

    /// Thirty level minutes, each after `change` has had its way with it.
    pub fn soak(change: impl Fn(f64, &mut Values, &mut Work)) -> Vec<Minute> {
        let minute = |count: u32| {
            let level = values(BOUNDED.into_iter().chain(KEPT).map(|name| (name, 100.0)));
            let mut nodes = vec![level; NODES];
            let mut work = Work { offered: 600.0, done: 600.0, p50_ms: 4.0, p99_ms: 20.0 };
            change(count.into(), &mut nodes[1], &mut work);
            Minute { nodes, activities: [("bus", work)].into(), cores: Values::new() }
        };
        (1..=30).map(minute).collect()
    }

    fn faults(change: impl Fn(f64, &mut Values, &mut Work)) -> Vec<String> {
        judge(&soak(change), None).faults
    }

    #[test]
    fn settling_a_bad_minute_and_kept_logs_pass() {
        let minutes = soak(|minute, node, work| {
            node.insert("disk_mb".into(), 20.0 * minute.min(5.0));
            node.insert("audit_trail_mb".into(), 10.0 * minute);
            work.p99_ms = if minute == 28.0 { 900.0 } else { 20.0 };
        });
        let verdict = judge(&minutes, None);
        assert_eq!(verdict.faults, [""; 0]);
        assert!(verdict.to_string().contains("node 2 audit_trail_mb | 95 | 265 | grows by design"));
    }

    #[test]
    fn a_slow_leak_of_anything_on_one_node_fails() {
        for name in BOUNDED {
            let found = faults(|minute, node, _| _ = node.insert(name.into(), 100.0 + minute));
            assert_eq!(found, [format!("node 2 {name} rose from 110 to 126")]);
        }
    }

    #[test]
    fn drifting_latency_fails() {
        let found = faults(|minute, _, work| work.p50_ms += minute / 5.0);
        assert_eq!(found, ["bus p50_ms rose from 5.90 to 9.30"]);
        let found = faults(|minute, _, work| work.p99_ms += minute * 10.0);
        assert_eq!(found, ["bus p99_ms rose from 115 to 285"]);
    }

    #[test]
    fn an_error_a_short_run_a_stall_or_a_missing_figure_fails() {
        let level = soak(|_, _, _| ());
        assert_eq!(judge(&level, Some("a gap".into())).faults, ["a gap"]);
        assert_eq!(judge(&level[..7], None).faults, ["a verdict needs 8 minutes"]);
        let found = faults(|minute, _, work| work.done *= f64::from(minute != 17.0));
        assert_eq!(found, ["bus did only 89% of its work"]);
        let found = faults(|_, node, _| _ = node.remove("threads"));
        assert_eq!(found, ["node 2 threads was not measured"]);
    }
}
