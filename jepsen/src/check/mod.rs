//! Judges a history.
//!
//! Invariant: a finding is a proof. Each names the few events that no correct
//! log could have produced together. A history that proves too little, or that
//! a checker could not finish, does not pass either.

mod anomaly;
mod ends;
mod facts;
mod linear;
mod mirror;
mod outage;
mod progress;
mod ratchet;
mod readers;
mod records;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt};

pub use anomaly::{Anomaly, Invariant};
use facts::Facts;
use serde::{Deserialize, Serialize};

use crate::{
    history::{Event, History, Note},
    workloads::Judge,
};

/// What a run must show, and how much doubt its clock allows.
#[derive(Clone, Copy, Debug)]
pub struct Standard {
    /// The fewest acknowledged batches that each partition must have.
    pub least_batches: u64,
    /// How long a node may take to notice that a sender has left. A write given
    /// up closer than this to the end of an outage is not held to be a ghost.
    pub ghost_grace_ns: u64,
    /// The most model steps that the linearizability search of one partition may take.
    pub search_steps: u64,
}

impl Default for Standard {
    fn default() -> Self {
        Self { least_batches: 10, ghost_grace_ns: 0, search_steps: 20_000_000 }
    }
}

/// One thing that is wrong.
#[derive(Clone, Debug)]
pub struct Finding {
    /// Its kind.
    pub anomaly: Anomaly,
    /// Where, unless it concerns the whole cluster.
    pub partition: Option<u32>,
    /// What is wrong, in a sentence.
    pub message: String,
    /// The events that prove it. Reads are cut down to the records that matter.
    pub proof: Vec<Event>,
}

/// How much the checkers had to go on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evidence {
    /// Batches acknowledged.
    pub acknowledged: u64,
    /// Batches refused.
    pub refused: u64,
    /// Batches whose sender gave up without an answer.
    pub unknown: u64,
    /// Unknown batches that were settled.
    pub settled: u64,
    /// Batches sent and given up within an outage, any of which could have been a ghost.
    pub given_up_in_outage: u64,
    /// Records read, counting each time.
    pub records_read: u64,
    /// Records that tailing consumers received.
    pub records_polled: u64,
    /// Records fetched by Kafka's protocol.
    pub records_fetched: u64,
    /// Records that members of a group received.
    pub records_consumed: u64,
    /// Acknowledged moves of a group's pointer.
    pub commits: u64,
    /// Acknowledged trims.
    pub trims: u64,
    /// Records in the final reads, counting each replica.
    pub records_final: u64,
    /// Exact end offsets reported.
    pub ends: u64,
    /// Operations put in one order by the linearizability checker.
    pub linearized: u64,
    /// Entries of audit trails, each compared with its record.
    #[serde(default)]
    pub audit_entries: u64,
    /// What the checkers of the other workloads examined, by name.
    #[serde(default)]
    pub workloads: BTreeMap<String, u64>,
}

/// The result of checking a history.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// The first few findings of each kind.
    pub findings: Vec<Finding>,
    /// How many there were of each kind.
    pub counts: BTreeMap<Anomaly, u64>,
    /// What was examined.
    pub evidence: Evidence,
}

impl Verdict {
    const FINDINGS_OF_A_KIND: u64 = 3;

    /// Whether nothing was found.
    pub fn passed(&self) -> bool {
        self.counts.is_empty()
    }

    /// Whether this anomaly was found.
    pub fn has(&self, anomaly: Anomaly) -> bool {
        self.counts.contains_key(&anomaly)
    }

    /// Whether nothing was found that breaks this invariant.
    pub fn holds(&self, invariant: Invariant) -> bool {
        !invariant.broken_by().iter().any(|&anomaly| self.has(anomaly))
    }

    /// Counts an anomaly, and builds its finding if it is among the first.
    pub(crate) fn add(&mut self, anomaly: Anomaly, finding: impl FnOnce() -> Finding) {
        let count = self.counts.entry(anomaly).or_default();
        *count += 1;
        if *count <= Self::FINDINGS_OF_A_KIND {
            self.findings.push(finding());
        }
    }
}

/// Runs every checker.
pub fn check(history: &History, standard: &Standard) -> Verdict {
    let mut verdict = Verdict::default();
    let mut layout: &[Vec<u32>] = &[];
    let (mut healed_at, mut workloads) = (None, Vec::new());
    for (at, note) in history.notes() {
        match note {
            Note::Setup { replicas } => layout = replicas,
            &Note::Workload { workload } => workloads.push(workload),
            Note::Healed => healed_at = Some(at),
            Note::Action { .. } | Note::AuditRequired { .. } | Note::Trail { .. } => {}
            &Note::Violation { anomaly, ref message } => verdict.add(anomaly, || Finding {
                anomaly,
                partition: None,
                message: message.clone(),
                proof: Vec::new(),
            }),
        }
    }
    if layout.is_empty() {
        let (anomaly, message) = (Anomaly::TooLittle, "the history names no partition".into());
        verdict.add(anomaly, || Finding { anomaly, partition: None, message, proof: Vec::new() });
    }

    mirror::check_origins(history, layout.len(), &mut verdict);
    let operations = history.operations();
    for (partition, replicas) in (0..).zip(layout) {
        let facts = Facts::gather(history, &operations, partition);
        records::check(&facts, &mut verdict);
        readers::check(&facts, &mut verdict);
        ends::check(&facts, &mut verdict);
        mirror::check(history, &facts, partition, &mut verdict);
        ratchet::check(&facts, &mut verdict);
        outage::check(&facts, standard, &mut verdict);
        linear::check(&facts, standard, &mut verdict);
        progress::check(&facts, replicas, healed_at, standard, &mut verdict);
    }
    for workload in workloads {
        let operations = &operations;
        workload.check(&mut Judge { workload, history, operations, verdict: &mut verdict });
    }
    verdict.findings.sort_by_key(|finding| finding.anomaly);
    verdict
}

/// The invariants by name, then each finding with its proof.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for invariant in Invariant::ALL {
            let mark = if self.holds(invariant) { "holds " } else { "BROKEN" };
            writeln!(f, "{mark} {}: {}", invariant.name(), invariant.evidence(&self.evidence))?;
        }
        if self.evidence.audit_entries > 0 {
            writeln!(
                f,
                "{} audit entries compared with their records",
                self.evidence.audit_entries
            )?;
        }
        for (what, times) in &self.evidence.workloads {
            writeln!(f, "{times:>6} {what}")?;
        }
        for finding in &self.findings {
            let count = self.counts.get(&finding.anomaly).copied().unwrap_or(1);
            write!(f, "\n{} ({count} in all)", finding.anomaly)?;
            if let Some(partition) = finding.partition {
                write!(f, ", partition {partition}")?;
            }
            writeln!(f, ": {}", printable(&finding.message))?;
            for event in &finding.proof {
                writeln!(f, "    {}", printable(&event.to_json()))?;
            }
        }
        Ok(())
    }
}

/// Spells out control characters, so that a node's words cannot drive a terminal.
fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(spell).collect()
}
