//! Whether a reader's JSON Schema accepts every value that a writer's does.
//!
//! A subschema is a list of terms that all hold. The writer's is split by branch and by type, and
//! each case must then imply every term of the reader's. What cannot be shown is incompatible,
//! except for two allowances that Confluent makes: a `default` excuses a new required property,
//! and the branches of a `oneOf` are taken not to overlap.

use std::collections::{BTreeMap, BTreeSet};

use jsonschema::json::cmp;
use serde_json::Value;

use super::Json;
use super::bounds::{Types, types};
use super::shape::{Holds, Sub, holds, weight};
use crate::compat::Finding;
use crate::limits::{Budget, MAX_COMPARISON_STEPS};

/// The comparisons that may be open at once, which is what the stack can hold.
const MAX_OPEN: usize = 300;
/// The findings kept for one subschema.
const MAX_KEPT: usize = 20;

/// Keywords that are compared only for having stayed the same. Each list acts as one.
const OPAQUE: [&[&str]; 2] = [&["if", "then", "else"], &["contains", "minContains", "maxContains"]];

pub(super) type Findings = Vec<Finding>;
type Pair = (*const Value, *const Value);

impl Json {
    pub fn reads(&self, writer: &Self) -> Findings {
        let mut comparison = Comparison {
            budget: Budget::new(MAX_COMPARISON_STEPS),
            open: 0,
            too_deep: false,
            assumed: BTreeSet::new(),
            trail: Vec::new(),
            failed: BTreeMap::new(),
        };
        if comparison.same(writer.root(), self.root()) {
            return Vec::new();
        }
        let findings = comparison.compare(writer.root(), self.root());
        match comparison {
            Comparison { too_deep: true, .. } => vec![Finding::too_deep(MAX_OPEN)],
            Comparison { budget, .. } if budget.is_spent() => vec![Finding::too_costly()],
            _ => findings,
        }
    }
}

/// One demand that a subschema makes.
#[derive(Clone, Copy)]
enum Term<'a> {
    /// Its own keywords, such as `type` and `properties`.
    Plain(Sub<'a>),
    /// Its `anyOf` or `oneOf`.
    Union(Sub<'a>, &'static str),
}

pub(super) struct Comparison {
    pub budget: Budget,
    open: usize,
    too_deep: bool,
    /// The pairs that passed or are being compared. Meeting one again ends a recursion.
    assumed: BTreeSet<Pair>,
    /// The same in order. A failure undoes what was concluded while it was assumed to pass.
    trail: Vec<Pair>,
    failed: BTreeMap<Pair, Findings>,
}

impl Comparison {
    pub fn compare(&mut self, writer: Sub<'_>, reader: Sub<'_>) -> Findings {
        let (writer, reader) = (writer.followed(), reader.followed());
        let pair = (writer.value as *const _, reader.value as *const _);
        if let Some(findings) = self.failed.get(&pair) {
            self.budget.spend(findings.len());
            return findings.clone();
        }
        if !self.budget.spend(1) || !self.assumed.insert(pair) {
            return Vec::new();
        }
        let mark = self.trail.len();
        self.trail.push(pair);
        let (written, read) = (self.terms(writer), self.terms(reader));
        let mut findings = self.implies(&written, Types::ALL, read);
        if !findings.is_empty() {
            findings.truncate(MAX_KEPT);
            self.budget.spend(4 * findings.len());
            for undone in self.trail.drain(mark..) {
                self.assumed.remove(&undone);
            }
            self.failed.insert(pair, findings.clone());
        }
        findings
    }

    /// The terms of `schema`, and of all that its `$ref` and `allOf` bring in.
    fn terms<'a>(&mut self, schema: Sub<'a>) -> Vec<Term<'a>> {
        let (mut terms, mut rest) = (Vec::new(), vec![schema]);
        while let Some(schema) = rest.pop().filter(|_| self.budget.spend(1)) {
            rest.extend(schema.target().into_iter().chain(schema.all("allOf")));
            let joins = |key: &String| matches!(&**key, "$ref" | "allOf" | "anyOf" | "oneOf");
            let asserts = |key: &String| !joins(key) && key != "default";
            if schema.value == false
                || schema.value.as_object().is_some_and(|m| m.keys().any(asserts))
            {
                terms.push(Term::Plain(schema));
            }
            let unions = ["anyOf", "oneOf"].into_iter().filter(|key| schema.get(key).is_some());
            terms.extend(unions.map(|keyword| Term::Union(schema, keyword)));
        }
        terms
    }

    /// Why a value of type `among` that meets the `written` terms may fail the `read` ones.
    fn implies<'a>(&mut self, written: &[Term<'a>], among: Types, read: Vec<Term<'a>>) -> Findings {
        self.too_deep |= self.open == MAX_OPEN;
        if self.too_deep || read.is_empty() || !self.budget.spend(written.len() + read.len()) {
            return Vec::new();
        }
        self.open += 1;
        let union = written.iter().enumerate().find_map(|(at, term)| match *term {
            Term::Union(schema, keyword) => Some((at, schema.all(keyword))),
            Term::Plain(_) => None,
        });
        let findings = match union {
            Some((at, branches)) => self.each_branch(written, at, branches, among, read),
            None => self.each_type(written, among, &read),
        };
        self.open -= 1;
        findings
    }

    /// Splits the writer's term `at` into its `branches`.
    fn each_branch<'a>(
        &mut self,
        written: &[Term<'a>],
        at: usize,
        branches: Vec<Sub<'a>>,
        among: Types,
        mut read: Vec<Term<'a>>,
    ) -> Findings {
        self.budget.spend(branches.len() / 8);
        read.retain(|&ours| !written.iter().any(|&theirs| self.same_union(theirs, ours)));
        let forks = |terms: &[Term<'_>], kind: &str| {
            terms.iter().any(|term| match *term {
                Term::Union(of, keyword) => keyword == kind && of.value[kind].get(1).is_some(),
                Term::Plain(_) => false,
            })
        };
        if forks(written, "anyOf") && !forks(written, "oneOf") && forks(&read, "oneOf") {
            let detail = "the reader has oneOf where the writer has anyOf";
            return vec![Finding::new("COMBINED_TYPE_CHANGED", detail)];
        }
        let mut findings = Vec::new();
        for branch in branches {
            let case = [&written[..at], &written[at + 1..], &self.terms(branch)].concat();
            findings.extend(self.implies(&case, among, read.clone()));
            if findings.len() >= MAX_KEPT || self.budget.is_spent() {
                break;
            }
        }
        findings
    }

    fn each_type<'a>(&mut self, written: &[Term<'a>], among: Types, read: &[Term<'a>]) -> Findings {
        let plain = |term: &Term<'a>| match *term {
            Term::Plain(schema) => Some(schema),
            Term::Union(..) => None,
        };
        let written_plain: Vec<_> = written.iter().filter_map(plain).collect();
        let possible = written_plain.iter().fold(among, |all, &one| all & self.types(one));
        let mut findings = Vec::new();
        for &term in read.iter().filter(|_| !possible.is_empty()) {
            match term {
                Term::Plain(reader) => {
                    findings.extend(self.plain(&written_plain, possible, reader));
                }
                Term::Union(reader, keyword) => {
                    let branches = reader.all(keyword);
                    self.budget.spend(branches.len() / 8);
                    let lost = possible.each().map(|one| self.some_branch(written, one, &branches));
                    findings
                        .extend(lost.into_iter().find(|lost| !lost.is_empty()).unwrap_or_default());
                }
            }
            if findings.len() >= MAX_KEPT || self.budget.is_spent() {
                break;
            }
        }
        findings
    }

    /// Looks for a branch of the reader's union that takes the writer's values of type `one`.
    fn some_branch<'a>(&mut self, written: &[Term<'a>], one: Types, of: &[Sub<'a>]) -> Findings {
        let mut closest: Option<Findings> = None;
        for &branch in of {
            let terms = self.terms(branch);
            let admits = |term: &Term<'_>| match *term {
                Term::Plain(schema) => !(self.types(schema) & one).is_empty(),
                Term::Union(..) => true,
            };
            if !terms.iter().all(admits) {
                continue;
            }
            let findings = self.implies(written, one, terms);
            if findings.is_empty() {
                return findings;
            }
            if closest.as_ref().is_none_or(|closest| findings.len() < closest.len()) {
                closest = Some(findings);
            }
        }
        closest.unwrap_or_else(|| {
            let detail = format!("no branch of the reader's union takes the writer's {one}");
            vec![Finding::new("SUM_TYPE_NARROWED", detail)]
        })
    }

    pub fn types(&mut self, schema: Sub<'_>) -> Types {
        self.budget.spend(1 + schema.value["enum"].as_array().map_or(0, |all| all.len() / 8));
        types(schema.value)
    }

    /// The keywords of `reader` that are beyond comparing, and that `writer` does not repeat.
    pub fn opaque(&mut self, writer: Sub<'_>, reader: Sub<'_>) -> Findings {
        let mut changed = Vec::new();
        for keywords in OPAQUE.into_iter().filter(|keywords| reader.get(keywords[0]).is_some()) {
            if !keywords.iter().all(|keyword| self.same_keyword(writer, reader, keyword)) {
                changed.push(keywords[0]);
            }
        }
        // What these apply to depends on everything beside them.
        for keyword in ["unevaluatedItems", "unevaluatedProperties"] {
            if reader.get(keyword).is_some_and(|rest| rest.value != true)
                && !self.same(writer, reader)
            {
                changed.push(keyword);
            }
        }
        let finding = |keyword| {
            let detail =
                format!("the reader's \"{keyword}\" is new, or what it depends on changed");
            Finding::new("CANNOT_COMPARE", detail)
        };
        changed.into_iter().map(finding).collect()
    }

    fn same_union(&mut self, writer: Term<'_>, reader: Term<'_>) -> bool {
        self.budget.spend(1)
            && matches!((writer, reader), (Term::Union(writer, theirs), Term::Union(reader, ours))
                if theirs == ours && self.same_keyword(writer, reader, ours))
    }

    fn same_keyword(&mut self, a: Sub<'_>, b: Sub<'_>, keyword: &str) -> bool {
        let mut pairs = Vec::new();
        self.align(a, b, keyword, &mut pairs) && self.all_same(pairs)
    }

    /// Whether two subschemas are written alike, through any `$ref`s.
    fn same(&mut self, a: Sub<'_>, b: Sub<'_>) -> bool {
        self.all_same(vec![(a, b)])
    }

    fn all_same<'a>(&mut self, mut pairs: Vec<(Sub<'a>, Sub<'a>)>) -> bool {
        let mut seen: BTreeSet<Pair> = BTreeSet::new();
        while let Some((a, b)) = pairs.pop() {
            let alike = match (a.value, b.value) {
                _ if !seen.insert((a.value, b.value)) => true,
                (Value::Object(ours), Value::Object(theirs)) => {
                    ours.keys().eq(theirs.keys())
                        && ours.keys().all(|keyword| self.align(a, b, keyword, &mut pairs))
                }
                (ours, theirs) => ours == theirs,
            };
            if !alike || !self.budget.spend(1) {
                return false;
            }
        }
        true
    }

    /// Whether `keyword` has the same outline in both. Its subschemas are added to `pairs`.
    fn align<'a>(
        &mut self,
        a: Sub<'a>,
        b: Sub<'a>,
        keyword: &str,
        pairs: &mut Vec<(Sub<'a>, Sub<'a>)>,
    ) -> bool {
        let (Some(ours), Some(theirs)) = (a.value.get(keyword), b.value.get(keyword)) else {
            return a.get(keyword).is_none() && b.get(keyword).is_none();
        };
        if keyword == "$ref" {
            pairs.extend(a.target().zip(b.target()));
            return true;
        }
        if let Holds::Nothing = holds(keyword) {
            return self.budget.spend(weight(ours)) && cmp::equal(ours, theirs);
        }
        let (ours, theirs) = (a.all(keyword), b.all(keyword));
        let names = |of: Sub<'a>| of.named(keyword).map(|(name, _)| name);
        let alike = self.budget.spend(ours.len() + theirs.len())
            && ours.len() == theirs.len()
            && (!matches!(holds(keyword), Holds::Named) || names(a).eq(names(b)));
        pairs.extend(ours.into_iter().zip(theirs));
        alike
    }
}
