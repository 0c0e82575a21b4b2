//! Turns results into `report.md`, `summary.json` and plots.
//!
//! Invariant: every figure that was measured is shown, and so is every failure.

mod plots;
mod spread;
mod targets;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
};

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    results::{Job, Results, Values},
    system::{PAIRS, Workload},
};
pub use spread::{Spread, number};
use targets::Target;

/// A JVM whose compilers take more than this share of its time is not warm.
const COLD_SHARE: f64 = 0.1;

/// Writes the files, and prints the targets that have a verdict.
pub fn write(results: &Results) -> Result<()> {
    let targets = targets::judge(results);
    let mut page = page(results, &targets)?;
    page += "\n## Plots\n";
    for plot in &plots::PLOTS {
        if let Some(svg) = plot.svg(results)? {
            fs::write(results.dir.join(format!("{}.svg", plot.file)), svg)?;
            writeln!(page, "\n![{}]({}.svg)", plot.title, plot.file)?;
        }
    }
    let figures: BTreeMap<_, _> =
        results.rows.iter().map(|row| (row.job.label(), spreads(results, &row.job))).collect();
    let summary = serde_json::json!({ "run": results.run, "targets": targets, "figures": figures });
    fs::write(results.dir.join("summary.json"), serde_json::to_string_pretty(&summary)? + "\n")?;
    let path = results.dir.join("report.md");
    fs::write(&path, page)?;
    print!("{}", verdicts(targets.iter().filter(|target| target.value.is_some())));
    eprintln!("The whole report is {}", path.display());
    Ok(())
}

/// One row's figures, for the progress log.
pub fn line(values: &Values) -> String {
    let pairs = values.iter().map(|(name, &value)| format!("{name}={}", number(value)));
    pairs.collect::<Vec<_>>().join(" ")
}

fn page(results: &Results, targets: &[Target]) -> Result<String> {
    let mut page =
        "# Benchmark\n\nEach figure is a median, with the range of its repeats.\n\n".to_owned();
    for (name, fact) in &results.run.facts {
        writeln!(page, "- {name}: {}", code(fact))?;
    }
    writeln!(page, "- Settings: {}", code(&serde_json::to_string(&results.run.settings)?))?;
    write!(page, "\n## Targets\n\n{}", verdicts(targets.iter()))?;
    let is_cold = |values: &Values| {
        let cores = values.get("compiler_cores").zip(values.get("servers_cores"));
        cores.is_some_and(|(compilers, all)| *compilers > all * COLD_SHARE)
    };
    let cold = results.rows.iter().filter(|row| is_cold(&row.values)).count();
    if cold > 0 {
        let percent = COLD_SHARE * 100.0;
        write!(
            page,
            "\nIn {cold} measurements Kafka spent over {percent:.0}% of its time compiling, "
        )?;
        writeln!(page, "so they understate it: see `compiler_cores`.")?;
    }
    let mut heading = "\n## Failures\n\n";
    for row in &results.rows {
        if let Some(failure) = &row.failure {
            let (heading, job) = (std::mem::take(&mut heading), code(&row.job.label()));
            writeln!(page, "{heading}- {job}, repeat {}: {}", row.repeat, code(failure))?;
        }
    }
    for &workload in Workload::value_variants() {
        let jobs = jobs(results, workload);
        let columns: Vec<_> = jobs.iter().map(|job| spreads(results, job)).collect();
        let names: BTreeSet<_> = columns.iter().flat_map(BTreeMap::keys).collect();
        if names.is_empty() {
            continue;
        }
        let row = |name: &&String| {
            let cell = |it: &BTreeMap<_, Spread>| it.get(*name).map(Spread::to_string);
            let cells = columns.iter().map(cell).map(Option::unwrap_or_default);
            [code(name)].into_iter().chain(cells).collect()
        };
        let count = |it: &BTreeMap<_, Spread>| it.values().map(|it| it.count).max().unwrap_or(0);
        let counts = columns.iter().map(|it| count(it).to_string());
        let mut rows = vec![[String::new()].into_iter().chain(jobs.iter().map(column)).collect()];
        rows.extend(names.iter().map(row));
        rows.push(["measurements".to_owned()].into_iter().chain(counts).collect());
        write!(page, "\n## {workload}\n\n{}", table(&rows))?;
    }
    Ok(page)
}

fn verdicts<'a>(targets: impl Iterator<Item = &'a Target>) -> String {
    let mut rows =
        vec![["Figure", "From", "Result", "Target", "Verdict"].map(String::from).to_vec()];
    rows.extend(targets.map(|target| {
        vec![
            target.name.clone(),
            target.basis.clone(),
            target.value.map(number).unwrap_or_default(),
            target.bound.map(|bound| bound.to_string()).unwrap_or_default(),
            target.bound.map(|_| target.verdict.words().to_owned()).unwrap_or_default(),
        ]
    }));
    table(&rows)
}

/// A workload's jobs by name, or with each pair's side by side.
fn jobs(results: &Results, workload: Workload) -> Vec<Job> {
    let all = results.rows.iter().map(|row| &row.job).filter(|job| job.workload == workload);
    let mut jobs: Vec<_> = all.collect::<BTreeSet<_>>().into_iter().cloned().collect();
    jobs.sort_by_cached_key(|job| {
        let is = |system, rival| *job == Job::new(system, workload, rival);
        let pair = PAIRS.iter().position(|&(a, b)| is(a, b) || is(b, a));
        (pair, job.system.to_string())
    });
    jobs
}

fn column(job: &Job) -> String {
    match job.workload.peak() {
        _ if job.case.is_empty() => job.system.to_string(),
        Some(_) => format!("{} (against {})", job.system, job.case),
        None => format!("{} ({})", job.system, job.case),
    }
}

fn spreads(results: &Results, job: &Job) -> BTreeMap<String, Spread> {
    let rows = results.rows.iter().filter(|row| row.job == *job);
    let spread = |name: &String| Some((name.clone(), Spread::of(results.samples(job, name))?));
    rows.flat_map(|row| row.values.keys()).filter_map(spread).collect()
}

fn table(rows: &[Vec<String>]) -> String {
    let mut lines: Vec<_> = rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
    lines.insert(1, format!("|{}\n", "---|".repeat(rows[0].len())));
    lines.concat()
}

/// Text from elsewhere, as a code span that it cannot break out of.
fn code(text: &str) -> String {
    format!("`{}`", text.replace('`', "'").replace(char::is_control, " "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        results::{Row, tests::row},
        system::System,
    };

    #[test]
    fn the_report_shows_spreads_verdicts_failures_and_plots() {
        let dir = tempfile::tempdir().unwrap();
        let bus = |system, rate| row(Job::new(system, Workload::Bus, ""), "records_per_s", rate);
        let mut rows = [300.0, 100.0, 200.0].map(|rate| bus(System::AsofKafka, rate)).to_vec();
        rows.push(bus(System::Kafka, 160.0));
        rows.push(Row { failure: Some("a `b`\n# c".into()), ..bus(System::Nats, f64::NAN) });
        write(&Results { dir: dir.path().into(), rows, ..Results::default() }).unwrap();

        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        let page = read("report.md");
        for line in [
            "| bus `records_per_s`: asof-kafka / kafka | 200 / 160 | 1.25 | at least 1.5 | **missed** |",
            "| `records_per_s` | 200 (100 to 300) | 160 |  |",
            "- `nats.bus`, repeat 1: `a 'b' # c`",
            "![Event bus: records a second](bus.svg)",
        ] {
            assert!(page.lines().any(|it| it == line), "{line} is not in {page}");
        }
        assert!(read("bus.svg").contains("asof-kafka") && !dir.path().join("bulk.svg").exists());
        let summary: serde_json::Value = serde_json::from_str(&read("summary.json")).unwrap();
        assert_eq!(summary["figures"]["asof-kafka.bus"]["records_per_s"]["median"], 200.0);
    }
}
