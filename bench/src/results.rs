//! A run's directory: `run.json`, and a line of `results.jsonl` for each measurement.
//!
//! Invariant: rows are only ever added, failures too, and all come from the same settings
//! and the same programs.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    options::Settings,
    system::{System, Workload},
};

const FORMAT: u32 = 1;
const RUN: &str = "run.json";
const ROWS: &str = "results.jsonl";

/// Figures by name. A name ends in its unit.
pub type Values = BTreeMap<String, f64>;

pub fn values<'a>(pairs: impl IntoIterator<Item = (&'a str, f64)>) -> Values {
    let finite = pairs.into_iter().filter(|(_, value)| value.is_finite());
    finite.map(|(name, value)| (name.to_owned(), value)).collect()
}

/// What the rows have in common.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Run {
    format: u32,
    pub settings: Settings,
    /// The machine, and each program's version.
    pub facts: BTreeMap<String, String>,
}

/// One thing that is measured.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Job {
    pub workload: Workload,
    /// For latency, the rival's name. For the workloads that come in two sizes, which.
    pub case: String,
    pub system: System,
}

impl Job {
    pub fn new(system: System, workload: Workload, case: impl ToString) -> Self {
        Self { system, workload, case: case.to_string() }
    }

    pub fn label(&self) -> String {
        format!("{}.{}.{}", self.system, self.workload, self.case).trim_end_matches('.').into()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub repeat: u32,
    #[serde(flatten)]
    pub job: Job,
    pub values: Values,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

#[derive(Debug, Default)]
pub struct Results {
    pub dir: PathBuf,
    pub run: Run,
    pub rows: Vec<Row>,
}

impl Results {
    pub fn read(dir: &Path) -> Result<Self> {
        let read = |name| {
            let path = dir.join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let run: Run = serde_json::from_str(&read(RUN)?).context("run.json is not a run's")?;
        ensure!(run.format == FORMAT, "run.json has format {}, not {FORMAT}", run.format);
        let mut rows = Vec::new();
        for (number, line) in (1..).zip(read(ROWS)?.lines()) {
            let row = serde_json::from_str(line);
            rows.push(row.with_context(|| format!("line {number} of {ROWS} is bad: remove it"))?);
        }
        Ok(Self { dir: dir.into(), run, rows })
    }

    /// Begins a run, or carries on with the one in `dir`.
    pub fn open(dir: &Path, settings: &Settings, facts: BTreeMap<String, String>) -> Result<Self> {
        let mut results = Self { dir: dir.into(), ..Self::default() };
        if dir.join(RUN).exists() {
            results = Self::read(dir)?;
            let advice = "choose another --out";
            ensure!(results.run.settings == *settings, "{RUN} has other settings: {advice}");
            for (name, fact) in &facts {
                let old = results.run.facts.get(name).unwrap_or(fact);
                ensure!(old == fact, "{name} was {old} and is now {fact}: {advice}");
            }
        }
        (results.run.format, results.run.settings) = (FORMAT, settings.clone());
        results.run.facts.extend(facts);
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        File::options().create(true).append(true).open(dir.join(ROWS))?;
        fs::write(dir.join(RUN), serde_json::to_string_pretty(&results.run)? + "\n")?;
        Ok(results)
    }

    pub fn add(&mut self, rows: Vec<Row>) -> Result<()> {
        let mut lines = String::new();
        for row in &rows {
            lines += &(serde_json::to_string(row)? + "\n");
        }
        File::options().append(true).open(self.dir.join(ROWS))?.write_all(lines.as_bytes())?;
        self.rows.extend(rows);
        Ok(())
    }

    pub fn has(&self, repeat: u32, job: &Job) -> bool {
        self.rows.iter().any(|row| row.repeat == repeat && row.job == *job && row.failure.is_none())
    }

    /// Every measurement of one figure, oldest first.
    pub fn samples(&self, job: &Job, name: &str) -> Vec<f64> {
        let rows = self.rows.iter().filter(|row| row.job == *job);
        rows.filter_map(|row| row.values.get(name).copied()).collect()
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn row(job: Job, name: &str, value: f64) -> Row {
        Row { repeat: 1, job, values: values([(name, value)]), failure: None }
    }

    #[test]
    fn a_run_resumes_only_with_its_own_settings_and_programs() {
        let dir = tempfile::tempdir().unwrap();
        let open = |seconds, version: &str| {
            let facts = [("Asof".into(), version.into())].into();
            Results::open(dir.path(), &Settings { seconds, ..Settings::default() }, facts)
        };
        let [done, failed] = [Workload::Bulk, Workload::Bus].map(|w| Job::new(System::Nats, w, ""));
        let failure = Row { failure: Some("lost".into()), ..row(failed.clone(), "x", f64::NAN) };
        open(5.0, "a").unwrap().add(vec![row(done.clone(), "x", 7.0), failure]).unwrap();

        let resumed = open(5.0, "a").unwrap();
        assert_eq!(resumed.samples(&done, "x"), [7.0]);
        assert!(resumed.has(1, &done) && !resumed.has(2, &done) && !resumed.has(1, &failed));
        assert!(open(6.0, "a").unwrap_err().to_string().contains("other settings"));
        assert!(open(5.0, "b").unwrap_err().to_string().contains("was a and is now b"));
    }
}
