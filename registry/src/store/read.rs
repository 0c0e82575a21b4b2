//! Questions about the registry. Lists are in order of subject, then version.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Basis, Code, Definition, Error, Link, MAX_SUBJECT_BYTES, Settings, Slot, Store, Version, Which,
    types::Quoted,
};
use crate::{Format, Level, Reference, Schema, limits::MAX_REFERENCES};

/// Everything that a schema refers to, directly or not, by the names that it is known by.
#[derive(Debug)]
pub struct Closure(BTreeMap<(String, u32), Arc<Definition>>);

impl Closure {
    /// Parses a schema that has these references. This may take a second.
    pub fn parse(&self, format: Format, text: &str) -> Result<Schema, Error> {
        if let Some(((name, _), other)) = self.0.iter().find(|(_, it)| it.format != format) {
            let (name, other) = (Quoted(name), other.format);
            let message = format!("the reference {name} is {other}, and the schema is {format}");
            return Err(Code::InvalidSchema.because(message));
        }
        let references = self.0.iter().map(|((name, _), it)| Reference { name, text: &it.text });
        Schema::parse(format, text, &references.collect::<Vec<_>>())
            .map_err(|error| Code::InvalidSchema.because(error))
    }

    /// The size of the texts.
    pub fn text_bytes(&self) -> usize {
        self.0.values().map(|definition| definition.text.len()).sum()
    }
}

pub(super) fn no_subject(subject: &str) -> Error {
    Code::NoSubject.because(format!("there is no subject {}", Quoted(subject)))
}

pub(super) fn no_version(subject: &str, number: u32) -> Error {
    Code::NoVersion.because(format!("the subject {} has no version {number}", Quoted(subject)))
}

impl Store {
    pub(super) fn slot(&self, subject: &str, number: u32) -> Option<&Slot> {
        self.subjects.get(subject)?.get(&number)
    }

    fn describe(&self, subject: &Arc<str>, number: u32, slot: &Slot) -> Option<Version> {
        let (id, is_deleted, subject) = (slot.id, slot.is_deleted, subject.clone());
        let definition = self.schemas.get(&id)?.definition.clone();
        Some(Version { subject, number, id, is_deleted, definition })
    }

    pub(super) fn at(&self, subject: &str, number: u32) -> Option<Version> {
        let (subject, slots) = self.subjects.get_key_value(subject)?;
        self.describe(subject, number, slots.get(&number)?)
    }

    pub(super) fn versions_of(
        &self,
        subject: &str,
        with_deleted: bool,
    ) -> impl DoubleEndedIterator<Item = Version> {
        self.subjects.get_key_value(subject).into_iter().flat_map(move |(subject, slots)| {
            let shown = slots.iter().filter(move |(_, slot)| with_deleted || !slot.is_deleted);
            shown.filter_map(|(&number, slot)| self.describe(subject, number, slot))
        })
    }

    /// Every version of every subject, soft-deleted ones included.
    pub fn all(&self) -> impl Iterator<Item = Version> {
        self.subjects.keys().flat_map(|subject| self.versions_of(subject, true))
    }

    /// A subject's versions, of which there is at least one.
    pub fn versions(&self, subject: &str, with_deleted: bool) -> Result<Vec<Version>, Error> {
        let versions: Vec<_> = self.versions_of(subject, with_deleted).collect();
        if versions.is_empty() { Err(no_subject(subject)) } else { Ok(versions) }
    }

    /// One version. The latest is never a deleted one.
    pub fn version(
        &self,
        subject: &str,
        which: Which,
        with_deleted: bool,
    ) -> Result<Version, Error> {
        match which {
            Which::Latest => {
                self.versions_of(subject, false).next_back().ok_or_else(|| no_subject(subject))
            }
            Which::Number(number) => match self.at(subject, number) {
                Some(version) if with_deleted || !version.is_deleted => Ok(version),
                _ if self.versions_of(subject, with_deleted).next().is_none() => {
                    Err(no_subject(subject))
                }
                _ => Err(no_version(subject, number)),
            },
        }
    }

    /// What an id stands for, even if its versions are soft-deleted.
    pub fn definition(&self, id: u32) -> Result<&Arc<Definition>, Error> {
        let entry = self.schemas.get(&id).ok_or_else(|| Self::no_schema(id))?;
        Ok(&entry.definition)
    }

    /// The error for an id that stands for nothing.
    fn no_schema(id: u32) -> Error {
        Code::NoSchema.because(format!("there is no schema with the id {id}"))
    }

    /// The versions that have an id, soft-deleted ones included.
    pub fn uses(&self, id: u32) -> impl Iterator<Item = Version> {
        let uses = self.schemas.get(&id).into_iter().flat_map(|entry| &entry.uses);
        uses.flat_map(move |(subject, all)| all.iter().filter_map(move |&n| self.at(subject, n)))
    }

    fn numbers(&self, subject: &str, id: u32) -> impl Iterator<Item = u32> {
        self.schemas.get(&id).and_then(|it| it.uses.get(subject)).into_iter().flatten().copied()
    }

    /// Whether a version of the subject that is not deleted has this id.
    pub fn is_live(&self, subject: &str, id: u32) -> bool {
        self.numbers(subject, id).any(|n| self.slot(subject, n).is_some_and(|it| !it.is_deleted))
    }

    pub(super) fn ids_of(&self, definition: &Definition) -> impl Iterator<Item = u32> {
        let digest = definition.digest;
        self.ids.range((digest, 0)..=(digest, u32::MAX)).map(|&(_, id)| id)
    }

    /// The subject's highest version that has this definition.
    pub fn find(
        &self,
        subject: &str,
        definition: &Definition,
        with_deleted: bool,
    ) -> Option<Version> {
        let numbers = self.ids_of(definition).flat_map(|id| self.numbers(subject, id));
        (numbers.filter_map(|number| self.at(subject, number)))
            .filter(|version| with_deleted || !version.is_deleted)
            .max_by_key(|version| (!version.is_deleted, version.number))
    }

    /// The versions whose schemas refer to this one, soft-deleted ones included.
    pub fn referrers(&self, subject: &str, number: u32) -> impl Iterator<Item = Version> {
        let ids = self.slot(subject, number).into_iter().flat_map(|slot| &slot.referrers);
        ids.flat_map(|&id| self.uses(id))
    }

    /// Resolves one reference of a new schema.
    pub fn resolve(
        &self,
        name: &str,
        subject: &str,
        which: Which,
        with_deleted: bool,
    ) -> Result<Link, Error> {
        let invalid =
            |why| Code::InvalidSchema.because(format!("the reference {}: {why}", Quoted(name)));
        if !(1..=MAX_SUBJECT_BYTES).contains(&name.len()) {
            return Err(invalid(format!("a name has 1 to {MAX_SUBJECT_BYTES} bytes")));
        }
        let Version { number: version, id, .. } =
            self.version(subject, which, with_deleted).map_err(|error| invalid(error.message))?;
        Ok(Link { name: name.to_owned(), subject: subject.to_owned(), version, id })
    }

    /// Follows references to their ends.
    pub fn closure(&self, links: &[Link]) -> Result<Closure, Error> {
        let (mut found, mut followed) = (BTreeMap::new(), BTreeSet::new());
        let mut waiting: Vec<&Link> = links.iter().collect();
        while let Some(link) = waiting.pop() {
            let definition = self.definition(link.id)?;
            found.insert((link.name.clone(), link.id), definition.clone());
            if found.len().max(links.len()) > MAX_REFERENCES {
                return Err(Code::InvalidSchema.because(format!(
                    "the schema has more than {MAX_REFERENCES} references, counting theirs"
                )));
            }
            if followed.insert(link.id) {
                waiting.extend(&definition.links);
            }
        }
        Ok(Closure(found))
    }

    /// What is set on a subject itself, or with `None`, on the whole registry.
    pub fn own_settings(&self, subject: Option<&str>) -> Settings {
        subject.map_or(self.global, |it| self.settings.get(it).copied().unwrap_or_default())
    }

    /// What applies to a subject. Whatever is still `None` has its default.
    pub fn settings(&self, subject: Option<&str>) -> Settings {
        self.own_settings(subject).or(self.global)
    }

    /// The subjects that have settings of their own.
    pub fn configured(&self) -> impl Iterator<Item = (&str, Settings)> {
        self.settings.iter().map(|(subject, settings)| (subject.as_str(), *settings))
    }

    /// What a new version of the subject must be compatible with.
    pub fn basis(&self, subject: &str) -> Basis {
        let level = self.settings(Some(subject)).level.unwrap_or_default();
        let count = match level {
            Level::None => 0,
            _ if level.is_transitive() => usize::MAX,
            _ => 1,
        };
        let earlier = self.versions_of(subject, false).rev().take(count);
        Basis { level, earlier: earlier.map(|version| (version.number, version.id)).collect() }
    }

    /// The highest id that has been used.
    pub fn last_id(&self) -> u32 {
        self.last_id
    }
}
