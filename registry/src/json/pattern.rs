//! Regular expressions, and what matching one may cost.
//!
//! At worst the engine visits each state of a pattern at each position where that state can be
//! reached. `^[a-z]{1,255}$` has one such position for each state, and `a[ab]{9000}c` has them all.
//! Invariant: the cost is known, and is charged, before a match starts.

use std::sync::Arc;

use jsonschema::{Keyword, PatternOptions, ValidationError, Validator};
use regex_syntax::hir::{Hir, HirKind, Look};
use serde_json::{Value, json};

use super::meter::{Metered, Seen};
use crate::SchemaError;

const VISITS_PER_STEP: u64 = 4;
/// Strings are costed by the next power of two, and none is longer than the last.
const LENGTHS: usize = 28;

/// The most visits that a string of 1, 2, 4 and so on bytes can cause.
#[derive(Clone, Copy)]
pub(super) struct Cost([u64; LENGTHS]);

impl Cost {
    pub const NONE: Self = Self([0; LENGTHS]);

    fn of(pattern: &str) -> Self {
        let translated = jsonschema_regex::to_rust_regex(pattern).ok();
        let Some(hir) = translated.and_then(|it| regex_syntax::parse(&it).ok()) else {
            // What compiled and yet cannot be parsed is compared as plain text.
            return Self([pattern.len() as u64; LENGTHS]);
        };
        let is_anchored = hir.properties().look_set_prefix().contains(Look::Start);
        Self(std::array::from_fn(|power| {
            let length = 1 << power;
            Part::of(&hir, length).visits(if is_anchored { 0 } else { length }, length)
        }))
    }

    /// The cost of a property's name, if it may meet `other` too. The validator may go over the
    /// names once for each pattern, and so pay for them all each time. A pattern with few states
    /// alive at once is therefore counted nearer to its true cost, which is far below its worst.
    pub fn and(self, other: Self) -> Self {
        Self(std::array::from_fn(|power| {
            let (visits, few) = (other.0[power], 4 * ((1 << power) + 1));
            self.0[power].saturating_add(visits.saturating_sub(few).max(visits / 16))
        }))
    }

    pub fn steps(&self, text: &str) -> usize {
        let power = text.len().next_power_of_two().trailing_zeros() as usize;
        let power = power.min(LENGTHS - 1);
        let visits = self.0[power].saturating_mul(text.len().max(1) as u64) >> power;
        usize::try_from(visits / VISITS_PER_STEP).unwrap_or(usize::MAX)
    }
}

/// Part of a pattern, as far as a string of some length can get into it.
#[derive(Clone, Copy, Default)]
struct Part {
    /// The fewest and the most characters that it matches.
    least: u64,
    most: u64,
    states: u64,
    /// The visits to them, if it is entered at a single position.
    from_one: u64,
}

impl Part {
    fn of(hir: &Hir, length: u64) -> Self {
        let run = |characters: u64| {
            let states = characters.clamp(1, length + 1);
            Self { least: characters, most: characters, states, from_one: states }
        };
        let part = |inner: &Hir| Self::of(inner, length);
        match hir.kind() {
            HirKind::Empty | HirKind::Look(_) => run(0),
            HirKind::Class(_) => run(1),
            HirKind::Literal(text) => run(String::from_utf8_lossy(&text.0).chars().count() as u64),
            HirKind::Capture(group) => run(0).then(part(&group.sub), length),
            HirKind::Concat(all) => {
                all.iter().map(part).fold(Self::default(), |all, next| all.then(next, length))
            }
            HirKind::Alternation(all) => all.iter().map(part).reduce(Self::or).unwrap_or_default(),
            HirKind::Repetition(it) => part(&it.sub).repeated(it.min, it.max, length),
        }
    }

    /// The visits if it may also be entered up to `slack` positions later.
    fn visits(self, slack: u64, length: u64) -> u64 {
        let visits = self.from_one.saturating_add(self.states.saturating_mul(slack));
        visits.min(self.states.saturating_mul(length + 1))
    }

    fn then(self, next: Self, length: u64) -> Self {
        if self.least > length {
            return self;
        }
        Self {
            least: self.least.saturating_add(next.least),
            most: self.most.saturating_add(next.most),
            states: self.states.saturating_add(next.states),
            from_one: self.from_one.saturating_add(next.visits(self.most - self.least, length)),
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            least: self.least.min(other.least),
            most: self.most.max(other.most),
            states: self.states.saturating_add(other.states),
            from_one: self.from_one.saturating_add(other.from_one),
        }
    }

    /// The engine makes a copy for each count. Without a `max`, the last copy is a loop.
    fn repeated(self, min: u32, max: Option<u32>, length: u64) -> Self {
        let reachable = length.checked_div(self.least).map_or(u64::MAX, |whole| whole + 1);
        let copies = u64::from(max.unwrap_or(min)).clamp(1, reachable);
        let slack = (self.most - self.least).saturating_mul(copies - 1);
        let last = self.visits(if max.is_some() { slack } else { length }, length);
        Self {
            least: self.least.saturating_mul(min.into()),
            most: max.map_or(u64::MAX, |max| self.most.saturating_mul(max.into())),
            states: self.states.saturating_mul(copies),
            from_one: self.visits(slack, length).saturating_mul(copies - 1).saturating_add(last),
        }
    }
}

/// A compiled pattern. It stands in for the validator's own `pattern` keyword.
#[derive(Clone)]
pub(super) struct Pattern {
    matcher: Arc<Validator>,
    pub cost: Cost,
}

impl Pattern {
    pub fn compile(pattern: &str, limit_bytes: usize) -> Result<Self, SchemaError> {
        let linear = PatternOptions::regex().size_limit(limit_bytes);
        let options = jsonschema::options().offline().with_pattern_options(linear);
        let matcher = options.build(&json!({"pattern": pattern})).map_err(|_| {
            SchemaError::new(format_args!(
                "the pattern {pattern:.100} is invalid, uses look-around or a back-reference, \
                 or compiles to more than the limit of {limit_bytes} bytes"
            ))
        })?;
        Ok(Self { matcher: Arc::new(matcher), cost: Cost::of(pattern) })
    }

    /// The caller pays.
    pub fn matches(&self, text: &str) -> bool {
        self.matcher.is_valid(&text.into())
    }
}

impl<'i> Keyword<'i, Metered> for Pattern {
    fn validate(&self, node: Seen<&'i Value>) -> Result<(), ValidationError<'i>> {
        node.string_for(&self.cost).map_or(Ok(()), |string| self.matcher.validate(string))
    }

    fn is_valid(&self, node: Seen<&'i Value>) -> bool {
        node.string_for(&self.cost).is_none_or(|string| self.matcher.is_valid(string))
    }
}
