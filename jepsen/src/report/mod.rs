//! A run as one HTML page.
//!
//! Invariant: the page loads nothing and runs nothing, and every piece of text
//! from a history passes through [`Text`], so none of it becomes markup.

mod timeline;

use std::fmt::{self, Display, Write};

use crate::{
    check::{Invariant, Verdict},
    history::{Call, History, Note, Operation, Step},
};

const STYLE: &str = include_str!("style.css");

/// The page for a run. `command` repeats its schedule.
pub fn html(title: &str, command: &str, history: &History, verdict: &Verdict) -> String {
    Page { title, command, history, verdict }.to_string()
}

/// Displays as itself, in an element or a quoted attribute.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            c if c.is_control() => write!(f, "{}", c.escape_default()),
            c => f.write_char(c),
        })
    }
}

/// `ok`, `fail` or `info`.
fn outcome(op: &Operation<'_>) -> &'static str {
    match op.reply() {
        Some(_) => "ok",
        None if op.failed() => "fail",
        None => "info",
    }
}

/// The name of a client's call.
fn client_call(op: &Operation<'_>) -> Option<&'static str> {
    Some(match op.call {
        Call::Append { .. } => "append",
        Call::Settle { .. } => "settle",
        Call::Read { .. } => "read",
        Call::Poll { .. } => "poll",
        Call::End => "end offset",
        Call::Fetch { .. } => "fetch",
        Call::Start => "start offset",
        Call::Trim { .. } => "trim",
        Call::Consume => "consume",
        Call::Commit { .. } => "commit",
        Call::Pointer => "pointer",
        Call::FinalRead => "final read",
        Call::Workload(call) => call.workload().name(),
        Call::Fault { .. } | Call::Outage { .. } => return None,
    })
}

fn latency_ms(op: &Operation<'_>) -> Option<f64> {
    Some(op.completion?.time_ns.saturating_sub(op.invoked_ns) as f64 / 1e6)
}

struct Page<'a> {
    title: &'a str,
    command: &'a str,
    history: &'a History,
    verdict: &'a Verdict,
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (class, word) =
            if self.verdict.passed() { ("ok", "Passed") } else { ("fail", "Failed") };
        let (title, command) = (Text(self.title), Text(self.command));
        writeln!(
            f,
            "<!doctype html>\n<html lang=en><meta charset=utf-8>\
             <meta name=viewport content='width=device-width,initial-scale=1'>\
             <title>{word}: {title}</title><style>{STYLE}</style>\
             <h1><span class={class}>{word}</span>: {title}</h1>\
             <p>To repeat the schedule:</p><pre>{command}</pre>"
        )?;
        let operations = self.history.operations();
        self.findings(f)?;
        self.invariants(f)?;
        timeline::draw(f, self.history, &operations)?;
        outcomes(f, &operations)?;
        self.faults(f)?;
        writeln!(f, "</html>")
    }
}

impl Page<'_> {
    fn findings(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.verdict.findings {
            let count = self.verdict.counts.get(&finding.anomaly).copied().unwrap_or(1);
            write!(f, "<h2 class=fail>{} ({count} in all)</h2><p>", finding.anomaly)?;
            if let Some(partition) = finding.partition {
                write!(f, "Partition {partition}: ")?;
            }
            writeln!(f, "{}</p>", Text(&finding.message))?;
            if !finding.proof.is_empty() {
                writeln!(f, "<pre>")?;
                finding
                    .proof
                    .iter()
                    .try_for_each(|event| writeln!(f, "{}", Text(&event.to_json())))?;
                writeln!(f, "</pre>")?;
            }
        }
        Ok(())
    }

    fn invariants(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "<h2>Invariants</h2><table><tr><th>Invariant<th>Verdict<th>Evidence<th>Broken by"
        )?;
        for invariant in Invariant::ALL {
            let (class, word) =
                if self.verdict.holds(invariant) { ("ok", "holds") } else { ("fail", "broken") };
            let anomalies: Vec<_> = invariant.broken_by().iter().map(ToString::to_string).collect();
            let (name, evidence) = (invariant.name(), invariant.evidence(&self.verdict.evidence));
            writeln!(
                f,
                "<tr><td>{name}<td class={class}>{word}<td>{evidence}<td>{}",
                anomalies.join(", ")
            )?;
        }
        for (what, times) in &self.verdict.evidence.workloads {
            writeln!(f, "<tr><td colspan=2><td colspan=2>{}: {times}", Text(what))?;
        }
        writeln!(f, "</table>")
    }

    fn faults(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "<h2>Faults</h2><table><tr><th class=n>Second<th>Shape<th>Action")?;
        for event in self.history.events() {
            let (shape, action) = match &event.step {
                Step::Invoke(Call::Fault { shape }) => (shape.as_str(), ""),
                Step::Note(Note::Action { what }) => ("", what.as_str()),
                _ => continue,
            };
            let second = event.time_ns as f64 / 1e9;
            writeln!(f, "<tr><td class=n>{second:.3}<td>{}<td>{}", Text(shape), Text(action))?;
        }
        writeln!(f, "</table>")
    }
}

fn outcomes(f: &mut fmt::Formatter<'_>, operations: &[Operation<'_>]) -> fmt::Result {
    writeln!(f, "<h2>Outcomes</h2><table><tr><th>Call")?;
    for heading in ["ok", "fail", "info", "Median ms", "99th percentile ms", "Longest ms"] {
        write!(f, "<th class=n>{heading}")?;
    }
    let mut calls: Vec<_> = operations.iter().filter_map(client_call).collect();
    calls.sort_unstable();
    calls.dedup();
    for call in calls {
        let ops = || operations.iter().filter(|op| client_call(op) == Some(call));
        write!(f, "\n<tr><td>{call}")?;
        for kind in ["ok", "fail", "info"] {
            write!(f, "<td class=n>{}", ops().filter(|op| outcome(op) == kind).count())?;
        }
        let mut latencies: Vec<_> =
            ops().filter(|op| op.reply().is_some()).filter_map(latency_ms).collect();
        latencies.sort_by(f64::total_cmp);
        for percent in [50, 99, 100] {
            match latencies.get(latencies.len().saturating_sub(1) * percent / 100) {
                Some(ms) => write!(f, "<td class=n>{ms:.1}")?,
                None => write!(f, "<td>")?,
            }
        }
    }
    writeln!(f, "</table><p>Latencies are those of calls that succeeded.</p>")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        check::{Anomaly, Standard, check},
        history::{Actor, Reply},
    };

    #[test]
    fn text_from_a_history_stays_text() {
        let hostile = "</title><script>alert('x')</script>\u{1b}";
        let mut history = History::default();
        history.note(0, Note::Setup { replicas: vec![vec![1]] });
        let fault = history.invoke(1, Actor::HARNESS, Call::Fault { shape: hostile.into() });
        history.note(2, Note::Action { what: hostile.into() });
        history.note(3, Note::Violation { anomaly: Anomaly::Crash, message: hostile.into() });
        history.complete(4, fault, Step::Ok(Reply::Over));
        let actor = Actor { process: 1, node: Some(1), partition: Some(0) };
        let read = history.invoke(5, actor, Call::FinalRead);
        history.complete(9, read, Step::fail(hostile));

        let page = html(hostile, hostile, &history, &check(&history, &Standard::default()));
        assert!(!page.contains("<script") && !page.contains('\u{1b}'));
        assert!(page.contains("&#60;script&#62;alert(&#39;x&#39;)"));
        assert!(
            page.contains("<title>Failed: ")
                && page.contains("<td>final read<td class=n>0<td class=n>1")
        );
    }

    #[test]
    fn an_empty_history_has_a_page() {
        let history = History::default();
        let page = html("empty", "", &history, &check(&history, &Standard::default()));
        assert!(page.contains("too little") && !page.contains("NaN"));
    }
}
