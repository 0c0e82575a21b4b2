//! The finished runs of a campaign, one JSON line each.
//!
//! Invariant: every line is of one build of `asof`, and a line is synced before
//! its run counts. A failed run stays failed: resuming never repeats it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::run::Summary;

#[derive(Serialize, Deserialize)]
struct Line {
    /// The SHA-256 of the `asof` binary.
    build: String,
    run: Summary,
}

pub struct Ledger {
    file: File,
    build: String,
    /// By seed.
    pub runs: BTreeMap<u64, Summary>,
}

impl Ledger {
    pub fn open(path: &Path, build: &str) -> Result<Self> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        file.try_lock()
            .with_context(|| format!("another campaign, or one of its runs, is using {path:?}"))?;
        let mut text = String::new();
        file.read_to_string(&mut text)?;
        // A line without its newline was cut short by a crash, and its run never counted.
        text.truncate(text.rfind('\n').map_or(0, |at| at + 1));

        let mut runs = BTreeMap::new();
        for (number, line) in (1..).zip(text.lines()) {
            let line: Line =
                serde_json::from_str(line).with_context(|| format!("line {number} of {path:?}"))?;
            ensure!(
                line.build == build,
                "{path:?} is of the build {:?}, and this is {build:?}: use another directory",
                line.build
            );
            runs.insert(line.run.seed, line.run);
        }
        file.set_len(text.len() as u64)?;
        Ok(Self { file, build: build.into(), runs })
    }

    pub fn add(&mut self, run: Summary) -> Result<()> {
        let line = Line { build: self.build.clone(), run };
        self.file.write_all((serde_json::to_string(&line)? + "\n").as_bytes())?;
        self.file.sync_data()?;
        self.runs.insert(line.run.seed, line.run);
        Ok(())
    }

    /// A handle that keeps the ledger locked for as long as it is open.
    pub fn lock(&self) -> Result<File> {
        Ok(self.file.try_clone()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(seed: u64) -> Summary {
        let (faults, anomalies, evidence) = Default::default();
        Summary { seed, nodes: 3, faults, anomalies, evidence }
    }

    #[test]
    fn it_resumes_after_a_torn_line_but_not_with_another_build() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("ledger");
        let mut ledger = Ledger::open(&path, "aa").unwrap();
        ledger.add(run(1)).unwrap();
        assert!(
            Ledger::open(&path, "aa").is_err_and(|e| e.to_string().contains("another campaign"))
        );
        ledger.file.write_all(b"{\"bui").unwrap();
        drop(ledger);

        Ledger::open(&path, "aa").unwrap().add(run(2)).unwrap();
        assert_eq!(
            Ledger::open(&path, "aa").unwrap().runs.into_values().collect::<Vec<_>>(),
            [run(1), run(2)]
        );
        assert!(
            Ledger::open(&path, "bb").is_err_and(|e| e.to_string().contains("another directory"))
        );
    }
}
