//! The "Schema Resolution" section of Avro's specification, applied to every value a writer has.
//!
//! Resolution never backtracks, so each pair of types is compared once, from a queue. That also
//! ends the comparison of recursive types.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::mem::discriminant;

use super::{Avro, Decimal, Field, Name, Type, TypeId, split};
use crate::compat::{Finding, MAX_FINDINGS};
use crate::limits::{Budget, MAX_COMPARISON_STEPS};

impl Avro {
    pub fn reads(&self, writer: &Self) -> Vec<Finding> {
        let mut comparison = Comparison {
            reader: self,
            writer,
            pairs: vec![Pair { reader: self.root, writer: writer.root, parent: 0, segment: "" }],
            seen: BTreeSet::from([(self.root, writer.root)]),
            current: 0,
            findings: Vec::new(),
            budget: Budget::new(MAX_COMPARISON_STEPS),
        };
        while comparison.current < comparison.pairs.len() {
            comparison.compare();
            comparison.current += 1;
            if !comparison.budget.spend(4) {
                return vec![Finding::too_costly()];
            }
        }
        comparison.findings
    }
}

struct Pair<'a> {
    reader: TypeId,
    writer: TypeId,
    /// The pair that led here, through `segment`.
    parent: usize,
    segment: &'a str,
}

struct Comparison<'a> {
    reader: &'a Avro,
    writer: &'a Avro,
    pairs: Vec<Pair<'a>>,
    seen: BTreeSet<(TypeId, TypeId)>,
    current: usize,
    findings: Vec<Finding>,
    budget: Budget,
}

impl<'a> Comparison<'a> {
    fn queue(&mut self, reader: TypeId, writer: TypeId, segment: &'a str) {
        if self.seen.insert((reader, writer)) {
            self.pairs.push(Pair { reader, writer, parent: self.current, segment });
        }
    }

    fn report(&mut self, field: &str, rule: &'static str, detail: impl Display) {
        if self.findings.len() == MAX_FINDINGS {
            return;
        }
        let mut segments = vec![field];
        let mut at = self.current;
        while at != 0 {
            segments.push(self.pairs[at].segment);
            at = self.pairs[at].parent;
        }
        let segments = segments.into_iter().filter(|segment| !segment.is_empty());
        self.findings.push(segments.fold(Finding::new(rule, detail), Finding::under));
    }

    fn compare(&mut self) {
        let Pair { reader: reader_id, writer: writer_id, .. } = self.pairs[self.current];
        let (reader, writer) = (&self.reader.types[reader_id], &self.writer.types[writer_id]);
        if let (Some(ours), Some(theirs)) = (reader.name(), writer.name()) {
            self.budget.spend(ours.aliases.len());
            if discriminant(reader) == discriminant(writer) && !answers_to(ours, theirs) {
                let (ours, theirs) = (&ours.full, &theirs.full);
                let detail = format!("the reader's {ours} has no alias for the writer's {theirs}");
                self.report("", "NAME_MISMATCH", detail);
            }
        }
        match (reader, writer) {
            (_, Type::Union { branches, .. }) => {
                self.budget.spend(branches.len());
                branches.iter().for_each(|&branch| self.queue(reader_id, branch, ""));
            }
            (Type::Union { branches, .. }, _) => self.choose(branches, writer_id),
            (Type::Array(ours), Type::Array(theirs)) | (Type::Map(ours), Type::Map(theirs)) => {
                self.queue(*ours, *theirs, "[]");
            }
            (Type::Record(_, ours), Type::Record(_, theirs)) => self.fields(ours, theirs),
            (Type::Enum { positions, has_default, .. }, Type::Enum { symbols, .. }) => {
                self.budget.spend(symbols.len());
                let lacking = symbols.iter().filter(|symbol| !positions.contains_key(*symbol));
                let lacking: Vec<_> = lacking.take(20).map(String::as_str).collect();
                if !lacking.is_empty() && !has_default {
                    let detail = format!(
                        "the reader's enum has no default and lacks {}",
                        lacking.join(", ")
                    );
                    self.report("", "MISSING_ENUM_SYMBOLS", detail);
                }
            }
            (
                Type::Fixed { size, decimal: ours, .. },
                Type::Fixed { size: written, decimal: theirs, .. },
            ) => {
                if size != written {
                    let detail = format!("the reader has {size} bytes and the writer {written}");
                    self.report("", "FIXED_SIZE_MISMATCH", detail);
                }
                self.decimals(*ours, *theirs);
            }
            (Type::Bytes(ours), Type::Bytes(theirs)) => self.decimals(*ours, *theirs),
            _ if discriminant(reader) == discriminant(writer) || promotes(writer, reader) => {}
            _ => {
                let (ours, theirs) = (reader.label(), writer.label());
                let detail = format!("the reader's {ours} cannot read the writer's {theirs}");
                self.report("", "TYPE_MISMATCH", detail);
            }
        }
    }

    /// Picks the branch of a reader's union that reads `writer_id`, the closest match first.
    fn choose(&mut self, branches: &[TypeId], writer_id: TypeId) {
        let (reader, writer) = (self.reader, &self.writer.types[writer_id]);
        let mut steps = 0;
        let mut find = |fits: &dyn Fn(&Type) -> bool| {
            branches.iter().copied().find(|&branch| {
                let branch = &reader.types[branch];
                steps += 1 + branch.name().map_or(0, |name| name.aliases.len());
                fits(branch)
            })
        };
        let alike = |branch: &Type| discriminant(branch) == discriminant(writer);
        let renamed = |branch: &Type| {
            branch.name().zip(writer.name()).is_some_and(|(ours, theirs)| answers_to(ours, theirs))
        };
        let chosen = find(&|branch| alike(branch) && branch.label() == writer.label())
            .or_else(|| find(&|branch| alike(branch) && renamed(branch)))
            .or_else(|| find(&|branch| promotes(writer, branch)));
        self.budget.spend(steps / 4);
        match chosen {
            Some(branch) => self.queue(branch, writer_id, ""),
            None => {
                let (ours, theirs) = (reader.list(branches), writer.label());
                let detail = format!("the reader's {ours} has no branch for the writer's {theirs}");
                self.report("", "MISSING_UNION_BRANCH", detail);
            }
        }
    }

    fn fields(&mut self, ours: &'a [Field], theirs: &[Field]) {
        self.budget.spend(theirs.len());
        let theirs: BTreeMap<_, _> = theirs.iter().map(|field| (&field.name, field.of)).collect();
        for field in ours {
            self.budget.spend(1 + field.aliases.len());
            let names = std::iter::once(&field.name).chain(&field.aliases);
            let written: Vec<_> = names.filter_map(|name| theirs.get(name)).collect();
            if written.is_empty() && field.default.is_none() {
                let detail = "the writer lacks this field and the reader gives it no default";
                self.report(&field.name, "READER_FIELD_MISSING_DEFAULT_VALUE", detail);
            }
            written.into_iter().for_each(|&of| self.queue(field.of, of, &field.name));
        }
    }

    fn decimals(&mut self, ours: Option<Decimal>, theirs: Option<Decimal>) {
        if let Some((ours, theirs)) = ours.zip(theirs).filter(|(ours, theirs)| ours != theirs) {
            let detail = format!(
                "the reader has decimal({}, {}) and the writer decimal({}, {})",
                ours.precision, ours.scale, theirs.precision, theirs.scale
            );
            self.report("", "DECIMAL_MISMATCH", detail);
        }
    }
}

fn answers_to(reader: &Name, writer: &Name) -> bool {
    split(&reader.full).1 == split(&writer.full).1 || reader.aliases.contains(&writer.full)
}

fn promotes(writer: &Type, reader: &Type) -> bool {
    matches!(
        (writer, reader),
        (Type::Int, Type::Long | Type::Float | Type::Double)
            | (Type::Long, Type::Float | Type::Double)
            | (Type::Float, Type::Double)
            | (Type::String, Type::Bytes(_))
            | (Type::Bytes(_), Type::String)
    )
}
