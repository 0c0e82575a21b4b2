//! What Asof is meant to reach, and whether it did.
//!
//! Invariant: a target is met only by measurements. One that lacks a figure is left open, and
//! one whose workload failed on Asof, in any repeat, is missed.

use std::fmt;

use serde::Serialize;

use super::{Spread, number};
use crate::{
    cluster::NODES,
    results::{Job, Results},
    system::{
        Server,
        System::{self, *},
        Workload::{self, *},
    },
    workloads::{LARGE, SMALL, WINDOWS},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

use Bound::{AtLeast, AtMost};

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            AtLeast(bound) => write!(f, "at least {bound}"),
            AtMost(bound) => write!(f, "at most {bound}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    /// By the other of its two ways.
    MetAtDiskLimit,
    Missed,
    Open,
}

impl Verdict {
    pub fn words(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::MetAtDiskLimit => "met, by the disk's limit",
            Self::Missed => "**missed**",
            Self::Open => "not measured",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Target {
    pub name: String,
    /// The figures that `value` comes from.
    pub basis: String,
    pub value: Option<f64>,
    /// None for a figure that is only reported.
    pub bound: Option<Bound>,
    pub verdict: Verdict,
}

/// One figure's measurements.
#[derive(Clone, Copy)]
struct Figure {
    value: Option<f64>,
    worst: Option<f64>,
    asof_failed: bool,
}

struct Judge<'a> {
    results: &'a Results,
    targets: Vec<Target>,
}

impl Judge<'_> {
    fn figure(&self, system: System, workload: Workload, case: &str, name: &str) -> Figure {
        let job = Job::new(system, workload, case);
        let spread = Spread::of(self.results.samples(&job, name));
        let failed = self.results.rows.iter().any(|row| row.job == job && row.failure.is_some());
        let asof_failed = failed && system.server() == Server::Asof;
        Figure { value: spread.map(|it| it.median), worst: spread.map(|it| it.max), asof_failed }
    }

    fn judge(&mut self, name: &str, basis: String, figure: Figure, bound: Option<Bound>) {
        let verdict = match (figure.value, bound) {
            _ if figure.asof_failed => Verdict::Missed,
            (Some(value), Some(AtLeast(bound))) if value >= bound => Verdict::Met,
            (Some(value), Some(AtMost(bound))) if value <= bound => Verdict::Met,
            (Some(_), Some(_)) => Verdict::Missed,
            _ => Verdict::Open,
        };
        self.targets.push(Target { name: name.into(), basis, value: figure.value, bound, verdict });
    }

    fn limit(&mut self, name: &str, figure: Figure, bound: f64) {
        self.judge(name, String::new(), figure, Some(AtMost(bound)));
    }

    fn ratio(&mut self, name: &str, ours: Figure, theirs: Figure, bound: Option<Bound>) {
        let both = ours.value.zip(theirs.value).filter(|&(_, theirs)| theirs > 0.0);
        let basis = both.map(|(a, b)| format!("{} / {}", number(a), number(b)));
        let (value, asof_failed) = (both.map(|(a, b)| a / b), ours.asof_failed);
        self.judge(
            name,
            basis.unwrap_or_default(),
            Figure { value, worst: None, asof_failed },
            bound,
        );
    }

    /// The ratio of one figure of two systems. Latencies are those at the pair's own rate.
    fn versus(
        &mut self,
        pair: (System, System),
        workload: Workload,
        name: &str,
        bound: Option<Bound>,
    ) {
        let figure = |system, rival: System| {
            let case = workload.peak().map(|_| rival.to_string()).unwrap_or_default();
            self.figure(system, workload, &case, name)
        };
        let (ours, theirs) = (figure(pair.0, pair.1), figure(pair.1, pair.0));
        self.ratio(&format!("{workload} `{name}`: {} / {}", pair.0, pair.1), ours, theirs, bound);
    }

    fn against_kafka(&mut self) {
        let (shipped, syncing) = ((AsofKafka, Kafka), (AsofKafka, KafkaSync));
        let bulk = self.figure(AsofKafka, Bulk, "", "mb_per_s");
        let disk = self.figure(AsofKafka, Bulk, "", "disk_limit_mb_per_s");
        let third = Figure { value: disk.value.map(|limit| limit / NODES as f64), ..disk };
        self.ratio("bulk `mb_per_s`: asof-kafka / a third of the disk's limit", bulk, third, None);
        let is_at_limit = self.targets[0].value.is_some_and(|share| share >= 0.8);
        for (pair, bound) in [(shipped, 1.5), (syncing, 2.0)] {
            self.versus(pair, Bulk, "mb_per_s", Some(AtLeast(bound)));
            let missed = self.targets.last_mut().filter(|it| it.verdict != Verdict::Met);
            if let Some(target) = missed.filter(|_| is_at_limit && !bulk.asof_failed) {
                target.verdict = Verdict::MetAtDiskLimit;
            }
        }
        self.versus(shipped, Bus, "records_per_s", Some(AtLeast(1.5)));
        self.versus(shipped, BusKept, "records_per_s", None);
        self.versus(syncing, Bus, "records_per_s", Some(AtLeast(5.0)));
        for workload in [BulkLatency, BusLatency] {
            self.versus(shipped, workload, "p99_ms", Some(AtMost(1.5)));
            self.versus(syncing, workload, "p99_ms", Some(AtMost(0.5)));
        }
        self.versus(shipped, Replay, "cold_mb_per_s", Some(AtLeast(1.0)));
        self.versus(shipped, Replay, "warm_mb_per_s", Some(AtLeast(1.0)));
        self.versus(shipped, Kill, "resume_s", Some(AtMost(0.1)));
        let [kill, cut] = [Kill, Cut].map(|fault| self.figure(AsofKafka, fault, "", "resume_s"));
        self.limit("kill `resume_s`: median", kill, 0.5);
        self.limit("kill `resume_s`: worst", Figure { value: kill.worst, ..kill }, 1.0);
        self.limit("cut `resume_s`: worst", Figure { value: cut.worst, ..cut }, 2.0);
        self.versus(shipped, Bulk, "resident_mib", Some(AtMost(0.2)));
        self.versus(shipped, Bus, "resident_mib", Some(AtMost(0.2)));
        self.versus(shipped, Start, "first_commit_s", Some(AtMost(0.1)));
    }

    fn exactly_once(&mut self) {
        for window in WINDOWS.map(|window| window.to_string()) {
            for (ours, theirs) in [(AsofKafka, Kafka), (AsofGrpc, Kafka), (AsofGrpc, AsofKafka)] {
                let name = format!("pipeline of {window} `records_per_s`: {ours} / {theirs}");
                let [ours, theirs] =
                    [ours, theirs].map(|it| self.figure(it, Pipeline, &window, "records_per_s"));
                self.ratio(&name, ours, theirs, None);
            }
        }
    }

    fn over_grpc(&mut self) {
        for workload in [Bulk, Bus] {
            self.versus((AsofGrpc, AsofKafka), workload, "records_per_s", Some(AtLeast(1.0)));
        }
        self.speed((AsofGrpc, NatsSync), Some(1.0));
        self.speed((AsofGrpc, Nats), None);
    }

    fn speed(&mut self, pair: (System, System), bound: Option<f64>) {
        for (peak, latency) in [(Bulk, BulkLatency), (Bus, BusLatency)] {
            self.versus(pair, peak, "records_per_s", bound.map(AtLeast));
            self.versus(pair, latency, "p99_ms", bound.map(AtMost));
        }
    }

    fn at_scale(&mut self) {
        let limits = [
            ("idle_cpu_percent", 5.0),
            ("down_idle_cpu_percent", 5.0),
            ("resident_mib", 1024.0),
            ("down_resident_mib", 1024.0),
            ("most_open_files", 4096.0),
            ("down_write_all_s", 10.0),
        ];
        let count = self.results.run.settings.partitions;
        for (name, bound) in limits {
            let figure = self.figure(AsofKafka, Partitions, LARGE, name);
            self.limit(&format!("{count} partitions `{name}`"), figure, bound);
        }
        for name in ["restart_s", "resident_mib"] {
            let [all, tenth] =
                [LARGE, SMALL].map(|it| self.figure(AsofKafka, Partitions, it, name));
            self.ratio(&format!("partitions `{name}`: 10× / 1×"), all, tenth, Some(AtMost(10.0)));
        }
        for (name, unit) in
            [("restart", "s"), ("resident", "mib"), ("by_offset", "ms"), ("by_time", "ms")]
        {
            let at = |size| self.figure(AsofKafka, Growth, "", &format!("{name}_{size}_{unit}"));
            let (large, small) = (at("10x"), at("1x"));
            self.ratio(
                &format!("growth `{name}_{unit}`: 10× / 1×"),
                large,
                small,
                Some(AtMost(2.0)),
            );
        }
    }
}

pub fn judge(results: &Results) -> Vec<Target> {
    let mut judge = Judge { results, targets: Vec::new() };
    judge.against_kafka();
    judge.over_grpc();
    judge.exactly_once();
    judge.at_scale();
    judge.speed((AsofKafkaSet, AsofKafka), None);
    judge.speed((AsofGrpcSet, AsofGrpc), None);
    judge.targets.retain(|target| target.bound.is_some() || target.value.is_some());
    judge.targets
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::{Row, tests::row};

    fn verdict(rows: &[Row], name: &str) -> Verdict {
        let targets = judge(&Results { rows: rows.to_vec(), ..Results::default() });
        targets.into_iter().find(|target| target.name == name).unwrap().verdict
    }

    #[test]
    fn without_results_nothing_is_met() {
        let targets = judge(&Results::default());
        assert!(targets.len() > 30 && targets.iter().all(|it| it.verdict == Verdict::Open));
    }

    #[test]
    fn bulk_is_met_by_the_ratio_of_medians_or_by_the_disk_and_never_after_a_failure() {
        let name = "bulk `mb_per_s`: asof-kafka / kafka";
        let bulk = |system, name, value| row(Job::new(system, Bulk, ""), name, value);
        let mut rows = [100.0, 149.0, 900.0].map(|it| bulk(AsofKafka, "mb_per_s", it)).to_vec();
        rows.push(bulk(Kafka, "mb_per_s", 100.0));
        rows.push(bulk(AsofKafka, "disk_limit_mb_per_s", 560.0));
        assert_eq!(verdict(&rows, name), Verdict::Missed);
        rows[4] = bulk(AsofKafka, "disk_limit_mb_per_s", 550.0);
        assert_eq!(verdict(&rows, name), Verdict::MetAtDiskLimit);
        rows[1] = bulk(AsofKafka, "mb_per_s", 150.0);
        assert_eq!(verdict(&rows, name), Verdict::Met);
        rows.push(Row { failure: Some("lost".into()), ..bulk(AsofKafka, "", f64::NAN) });
        assert_eq!(verdict(&rows, name), Verdict::Missed);
    }

    #[test]
    fn latency_is_compared_at_the_pairs_own_rate() {
        let p99 =
            |system, rival: System, ms| row(Job::new(system, BusLatency, rival), "p99_ms", ms);
        let rows = [
            p99(AsofKafka, Kafka, 16.0),
            p99(Kafka, AsofKafka, 10.0),
            p99(AsofKafka, KafkaSync, 5.0),
            p99(KafkaSync, AsofKafka, 10.0),
        ];
        assert_eq!(verdict(&rows, "bus-latency `p99_ms`: asof-kafka / kafka"), Verdict::Missed);
        assert_eq!(verdict(&rows, "bus-latency `p99_ms`: asof-kafka / kafka-sync"), Verdict::Met);
    }

    #[test]
    fn one_slow_failover_misses_the_worst_case_alone() {
        let rows = [0.1, 0.2, 1.1].map(|s| row(Job::new(AsofKafka, Kill, ""), "resume_s", s));
        assert_eq!(verdict(&rows, "kill `resume_s`: median"), Verdict::Met);
        assert_eq!(verdict(&rows, "kill `resume_s`: worst"), Verdict::Missed);
    }
}
