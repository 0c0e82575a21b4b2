//! Which pairs of versions a level compares, and how a break is reported.
//!
//! Each format answers one question: can a reader with one schema read all that a writer with
//! another may write? Invariant: a comparison that runs out of steps answers no.

use std::fmt::{self, Display};

use crate::error::{one_line, prefix_path};
use crate::limits::MAX_COMPARISON_STEPS;
use crate::{Level, Schema};

/// The most incompatibilities that one check reports.
pub(crate) const MAX_FINDINGS: usize = 100;

/// Which of two versions is the reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The new schema reads what the earlier one wrote.
    Backward,
    /// The earlier schema reads what the new one writes.
    Forward,
}

/// One reason why a new schema may not follow an earlier version.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Incompatibility {
    /// The earlier version.
    pub version: u32,
    /// Which of the two fails to read the other.
    pub direction: Direction,
    /// The field, such as `items[].price`. Empty for the schema as a whole.
    pub path: String,
    /// The rule's name, such as `TYPE_MISMATCH`.
    pub rule: &'static str,
    /// The cause, in terms of the reader and the writer.
    pub detail: String,
}

impl Display for Incompatibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, direction, path, rule, detail } = self;
        let path = if path.is_empty() { "the top level" } else { path };
        write!(f, "{rule} at {path}: {detail} ")?;
        match direction {
            Direction::Backward => write!(f, "(reader: the new schema, writer: version {version})"),
            Direction::Forward => write!(f, "(reader: version {version}, writer: the new schema)"),
        }
    }
}

/// What stops `new` from following `earlier`, a subject's versions from oldest to latest.
///
/// The result is empty if nothing does. It starts with the latest version and holds at most 100.
pub fn check(level: Level, new: &Schema, earlier: &[(u32, Schema)]) -> Vec<Incompatibility> {
    let directions: &[Direction] = match level {
        Level::None => &[],
        Level::Backward | Level::BackwardTransitive => &[Direction::Backward],
        Level::Forward | Level::ForwardTransitive => &[Direction::Forward],
        Level::Full | Level::FullTransitive => &[Direction::Backward, Direction::Forward],
    };
    let versions = if level.is_transitive() { earlier.len() } else { 1 };
    let mut all = Vec::new();
    for &(version, ref old) in earlier.iter().rev().take(versions) {
        for &direction in directions {
            let findings = match direction {
                Direction::Backward => new.reads(old),
                Direction::Forward => old.reads(new),
            };
            for Finding { path, rule, detail } in findings {
                all.push(Incompatibility { version, direction, path, rule, detail });
                if all.len() == MAX_FINDINGS || rule == TOO_COMPLEX {
                    return all;
                }
            }
        }
    }
    all
}

const TOO_COMPLEX: &str = "TOO_COMPLEX";

/// One reason why a reader cannot read a writer.
#[derive(Clone)]
pub(crate) struct Finding {
    path: String,
    rule: &'static str,
    detail: String,
}

impl Finding {
    pub fn new(rule: &'static str, detail: impl Display) -> Self {
        Self { path: String::new(), rule, detail: one_line(detail, 300) }
    }

    pub fn too_costly() -> Self {
        Self::new(
            TOO_COMPLEX,
            format_args!("comparing takes more than the limit of {MAX_COMPARISON_STEPS} steps"),
        )
    }

    pub fn too_deep(limit: usize) -> Self {
        Self::new(
            TOO_COMPLEX,
            format_args!("comparing goes deeper than the limit of {limit} levels"),
        )
    }

    /// Says that the break lies inside `segment`.
    pub fn under(mut self, segment: &str) -> Self {
        prefix_path(segment, &mut self.path);
        self
    }
}
