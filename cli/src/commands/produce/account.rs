//! What became of each line, with no I/O.
//!
//! Invariant: a line that the account calls neither committed nor unknown is
//! not written and never will be.

use std::{collections::BTreeMap, fmt};

use asof_client::{Offset, Outcome, Reason, Refusal, Settlement, TokenRun};

use crate::{failure::Failure, output::count};

/// Line numbers, as ranges. A range may span blank lines, which are no records.
#[derive(Debug, Default)]
struct LineSet {
    ranges: Vec<(u64, u64)>,
    /// The place, among all records, that would extend the last range.
    next_place: u64,
    len: u64,
}

impl LineSet {
    fn add(&mut self, place: u64, line: u64) {
        match self.ranges.last_mut() {
            Some((_, last)) if place == self.next_place => *last = line,
            _ => self.ranges.push((line, line)),
        }
        self.next_place = place + 1;
        self.len += 1;
    }
}

impl fmt::Display for LineSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.len == 1 { "line" } else { "lines" })?;
        for (index, (first, last)) in self.ranges.iter().enumerate() {
            write!(f, "{} {first}", if index == 0 { "" } else { "," })?;
            if last > first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

/// Gathers the tokens among `outcomes` into runs. Also gives each token's run, in order.
pub fn runs_in(outcomes: &[(u64, Outcome)]) -> (Vec<TokenRun>, Vec<usize>) {
    let (mut runs, mut run_of_each) = (Vec::<TokenRun>::new(), Vec::new());
    let mut newest = BTreeMap::new();
    for (_, outcome) in outcomes {
        let Outcome::Unknown(token) = outcome else { continue };
        let extended =
            newest.get(&token.partition()).copied().filter(|&run: &usize| runs[run].extend(token));
        let run = extended.unwrap_or_else(|| {
            runs.push(token.clone().into());
            runs.len() - 1
        });
        newest.insert(token.partition(), run);
        run_of_each.push(run);
    }
    (runs, run_of_each)
}

/// A record's end, after settling has been tried.
pub enum Fate {
    Committed {
        partition: u32,
        offset: Offset,
    },
    Refused(Refusal),
    Sealed,
    TooLate,
    /// With the index of the run that covers it.
    Unknown(usize),
}

impl Fate {
    pub fn settled(partition: u32, settlement: Settlement) -> Self {
        match settlement {
            Settlement::Committed(offset) => Self::Committed { partition, offset },
            Settlement::Sealed => Self::Sealed,
            Settlement::TooLate => Self::TooLate,
        }
    }
}

#[derive(Debug, Default)]
pub struct Account {
    records: u64,
    committed: LineSet,
    too_late: LineSet,
    /// By the index of their run.
    unknown: BTreeMap<usize, LineSet>,
    /// The first line that is not written, or the first that has a cause of its own.
    unwritten: Option<(u64, Option<Refusal>)>,
}

impl Account {
    /// Records must be added in input order.
    pub fn add(&mut self, line: u64, fate: Fate) {
        match fate {
            Fate::Committed { .. } => self.committed.add(self.records, line),
            Fate::TooLate => self.too_late.add(self.records, line),
            Fate::Unknown(run) => self.unknown.entry(run).or_default().add(self.records, line),
            Fate::Sealed => drop(self.unwritten.get_or_insert((line, None))),
            Fate::Refused(refusal) => {
                let is_knock_on = |it: &Refusal| it.reason == Reason::Stopped;
                let replaces = self.unwritten.as_ref().is_none_or(|(_, first)| {
                    first.as_ref().is_some_and(is_knock_on) && !is_knock_on(&refusal)
                });
                if replaces {
                    self.unwritten = Some((line, Some(refusal)));
                }
            }
        }
        self.records += 1;
    }

    pub fn committed(&self) -> u64 {
        self.committed.len
    }

    /// The command's result. `stopped` is why the input was not read to its end, if it was not.
    pub fn conclude(self, stopped: Option<Failure>, runs: &[TokenRun]) -> Result<(), Failure> {
        let in_doubt =
            self.unknown.values().map(|lines| lines.len).sum::<u64>() + self.too_late.len;
        let mut failure = match (&self.unwritten, stopped) {
            _ if in_doubt > 0 => Failure::unknown(format!(
                "contact was lost, and the outcome of {} is unknown",
                count(in_doubt, "line")
            )),
            (Some((line, Some(refusal))), _) => {
                let message = format!("line {line} was refused: {refusal}");
                match refusal.reason {
                    Reason::Frozen => Failure::frozen(message),
                    _ => Failure::refused(message),
                }
            }
            (Some((line, None)), _) => {
                Failure::refused(format!("contact was lost, and line {line} did not commit"))
            }
            (None, Some(failure)) => failure,
            (None, None) => return Ok(()),
        };
        failure = failure.note(match self.committed.len {
            0 => "Committed: nothing.".to_owned(),
            records => format!("Committed: {} ({}).", self.committed, count(records, "record")),
        });
        if self.too_late.len > 0 {
            let lines = &self.too_late;
            failure = failure.note(format!("Unknown: {lines}. Only reading the topic can tell."));
        }
        for (&run, lines) in &self.unknown {
            failure = failure.note(format!("Unknown: {lines}. Once a quorum is back, run:"));
            failure = failure.note(format!("  asof settle {}", runs[run]));
        }
        Err(failure.note("No other line is written, or ever will be."))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_span_blank_lines_but_not_other_records() {
        let mut lines = LineSet::default();
        lines.add(0, 1);
        assert_eq!(lines.to_string(), "line 1");
        for (place, line) in [(1, 2), (2, 5), (4, 7), (6, 9), (7, 10)] {
            lines.add(place, line);
        }
        assert_eq!((lines.to_string().as_str(), lines.len), ("lines 1-5, 7, 9-10", 6));
    }
}
