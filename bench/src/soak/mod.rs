//! A long, steady, mixed load on Asof, to show that nothing leaks and nothing slows down.
//!
//! `mix` is the load, with its `chores` and `followers`. `gauges` reads the nodes. Both go into a
//! [`Minute`], and from the minutes alone come the `verdict` and the `chart`.
//!
//! Invariant: however the load ends, the minutes so far are written, with the reason.

mod chart;
mod chores;
mod followers;
mod gauges;
mod mix;
mod verdict;

use std::{collections::BTreeMap, fs, time::Duration};

use anyhow::{Result, ensure};
use serde::Serialize;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

use crate::{
    cluster::{Cluster, NODES, Programs, usage::Snapshot},
    options::{Peers, Soak},
    report::number,
    results::{Values, values},
    system::System,
};
use mix::Mix;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES_A_MINUTE: u32 = 30;

#[derive(Clone, Debug, Default, Serialize)]
struct Minute {
    /// For each node, the mean of each gauge.
    nodes: Vec<Values>,
    activities: BTreeMap<&'static str, Work>,
    cores: Values,
}

/// What one activity got done in a minute: batches, or chores.
#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Work {
    offered: f64,
    done: f64,
    p50_ms: f64,
    p99_ms: f64,
}

pub async fn run(options: &Soak) -> Result<()> {
    let out = options.site.out();
    let programs = Programs::new(&options.site, &out, &Peers::default(), &[])?;
    let facts = programs.facts(&[System::AsofKafka])?;
    let mut cluster = programs.cluster(System::AsofKafka)?;
    cluster.start()?;
    eprintln!("The nodes have pids {:?}. Results go to {}", cluster.pids(), out.display());

    let mut minutes = Vec::new();
    let outcome = observe(options, &cluster, &mut minutes).await;
    let failure = cluster.check().and(outcome).err().map(|error| format!("{error:#}"));
    drop(cluster);

    let verdict = verdict::judge(&minutes, failure);
    let summary = serde_json::json!({
        "facts": facts, "scale": options.scale, "verdict": verdict, "minutes": minutes,
    });
    fs::write(out.join("soak.json"), serde_json::to_string_pretty(&summary)? + "\n")?;
    print!("{verdict}");
    fs::write(out.join("soak.svg"), chart::svg(&minutes)?)?;
    ensure!(verdict.faults.is_empty(), "the soak failed: see {}", out.display());
    Ok(())
}

async fn observe(options: &Soak, cluster: &Cluster, minutes: &mut Vec<Minute>) -> Result<()> {
    let mut mix = Mix::start(&cluster.addresses, options.scale).await?;
    let (kept, pids) = (mix.kept_topics().await?, cluster.pids());
    mix.take_minute()?;
    let mut due = Instant::now();
    for count in 1..=options.minutes {
        let (before, mut nodes) = (Snapshot::take(&pids)?, vec![Values::new(); NODES]);
        for _ in 0..SAMPLES_A_MINUTE {
            due += SAMPLE_INTERVAL;
            mix.during(async {
                sleep_until(due).await;
                for (index, (means, &pid)) in nodes.iter_mut().zip(&pids).enumerate() {
                    let dir = cluster.dir().join(format!("node-{}", index + 1));
                    let sample = spawn_blocking(move || gauges::read(pid, &dir, kept)).await??;
                    for (name, value) in sample {
                        *means.entry(name).or_default() += value / f64::from(SAMPLES_A_MINUTE);
                    }
                }
                anyhow::Ok(())
            })
            .await?;
        }
        let after = Snapshot::take(&pids)?;
        let generator_s = after.generator_cpu_s - before.generator_cpu_s;
        let cores = values([
            ("servers", after.cores_since(&before).sum::<f64>()),
            ("generator", generator_s / after.seconds_since(&before)),
        ]);
        let minute = Minute { nodes, activities: mix.take_minute()?, cores };
        eprintln!("Minute {count} of {}: {}", options.minutes, minute.progress());
        minutes.push(minute);
    }
    mix.finish().await
}

impl Minute {
    fn gauge(&self, node: usize, name: &str) -> f64 {
        self.nodes.get(node).and_then(|it| it.get(name)).copied().unwrap_or(f64::NAN)
    }

    fn work(&self, activity: &str) -> Work {
        self.activities.get(activity).copied().unwrap_or_default()
    }

    fn progress(&self) -> String {
        let gauge = |name: &str| {
            let each: Vec<_> = (0..NODES).map(|node| number(self.gauge(node, name))).collect();
            format!("{name} {}", each.join("/"))
        };
        let Work { p50_ms, p99_ms, .. } = self.work(mix::MAIN);
        let shares = self.activities.values().map(|work| work.done / work.offered);
        format!(
            "{}, p50 {} ms, p99 {} ms, least work {:.0}%, {:.2} cores",
            gauges::BOUNDED.map(gauge).join(", "),
            number(p50_ms),
            number(p99_ms),
            100.0 * shares.fold(f64::INFINITY, f64::min),
            self.cores.values().sum::<f64>(),
        )
    }
}
