//! The registry's state: subjects, versions, ids and settings. It parses nothing.
//!
//! Invariants:
//! - An id stands for one definition, references included, for ever. A permanent delete
//!   removes the text, and the id can come back only with that same text.
//! - Every reference of a stored schema can be resolved.
//!
//! Whoever wants a change parses and checks first, and states in the change what it was checked
//! against. Applying it is then cheap, and does not depend on any format's rules.

mod change;
mod read;
mod stored;
#[cfg(test)]
mod tests;
mod types;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use self::types::Digest;
pub use self::{
    change::{Basis, Change, Limits, Outcome},
    read::Closure,
    stored::Unreadable,
    types::{Code, Definition, Error, Link, Mode, Settings, Version, Which, check_subject},
};

/// The highest id or version, since clients hold them in signed 32-bit numbers.
const MAX_NUMBER: u32 = i32::MAX.unsigned_abs();
/// The highest id that an import may jump to, so that ids remain for later registrations.
const MAX_IMPORTED_ID: u32 = 2_000_000_000;
/// The same for a reservation. It is higher, so that a registry which has gone on from its highest
/// import can still be restored.
const MAX_RESERVED_ID: u32 = 2_100_000_000;
/// The longest subject, or name of a reference.
pub const MAX_SUBJECT_BYTES: usize = 512;
/// What a schema, version, reference or subject's settings count for, besides their text.
const ROW_BYTES: u64 = 64;

/// A whole registry.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Store {
    schemas: BTreeMap<u32, Entry>,
    /// An import may give one definition several ids.
    ids: BTreeSet<(Digest, u32)>,
    /// No subject here is without versions.
    subjects: BTreeMap<Arc<str>, BTreeMap<u32, Slot>>,
    global: Settings,
    settings: BTreeMap<String, Settings>,
    /// No higher id has been used.
    last_id: u32,
    /// What permanently deleted ids stood for.
    retired: BTreeMap<u32, Digest>,
    /// Up to this id, `retired` has forgotten some.
    forgotten_through: u32,
    bytes: u64,
}

#[derive(Debug, PartialEq, Eq)]
struct Entry {
    definition: Arc<Definition>,
    /// The versions that have this id. The entry goes with the last of them.
    uses: BTreeMap<Arc<str>, BTreeSet<u32>>,
}

#[derive(Debug, PartialEq, Eq)]
struct Slot {
    id: u32,
    is_deleted: bool,
    /// The schemas that refer to this version.
    referrers: BTreeSet<u32>,
}

fn name_bytes(subject: &str) -> u64 {
    ROW_BYTES + subject.len() as u64
}

fn definition_bytes(definition: &Definition) -> u64 {
    let links = definition.links.iter().map(|it| name_bytes(&it.subject) + it.name.len() as u64);
    ROW_BYTES + definition.text.len() as u64 + links.sum::<u64>()
}

/// The only writers of the tables, which keep the indexes and `bytes` in step. They check nothing.
impl Store {
    fn slot_mut(&mut self, subject: &str, number: u32) -> Option<&mut Slot> {
        self.subjects.get_mut(subject)?.get_mut(&number)
    }

    fn link(&mut self, id: u32, definition: &Definition) {
        for link in &definition.links {
            if let Some(slot) = self.slot_mut(&link.subject, link.version) {
                slot.referrers.insert(id);
            }
        }
    }

    fn insert(&mut self, version: Version) {
        let Version { subject, number, id, is_deleted, definition } = version;
        let subject = self.subjects.get_key_value(&subject).map_or(subject, |(it, _)| it.clone());
        if !self.schemas.contains_key(&id) {
            self.bytes += definition_bytes(&definition);
            self.ids.insert((definition.digest, id));
            self.retired.remove(&id);
            self.last_id = self.last_id.max(id);
            self.link(id, &definition);
        }
        let entry = self.schemas.entry(id).or_insert(Entry { definition, uses: BTreeMap::new() });
        entry.uses.entry(subject.clone()).or_default().insert(number);
        self.bytes += name_bytes(&subject);
        let slot = Slot { id, is_deleted, referrers: BTreeSet::new() };
        self.subjects.entry(subject).or_default().insert(number, slot);
    }

    fn remove(&mut self, subject: &str, number: u32) -> Option<()> {
        let versions = self.subjects.get_mut(subject)?;
        let id = versions.remove(&number)?.id;
        if versions.is_empty() {
            self.subjects.remove(subject);
        }
        self.bytes -= name_bytes(subject);
        let uses = &mut self.schemas.get_mut(&id)?.uses;
        let numbers = uses.get_mut(subject)?;
        numbers.remove(&number);
        if numbers.is_empty() {
            uses.remove(subject);
        }
        if uses.is_empty() {
            let definition = self.schemas.remove(&id)?.definition;
            self.bytes -= definition_bytes(&definition);
            self.ids.remove(&(definition.digest, id));
            self.retired.insert(id, definition.digest);
            for link in &definition.links {
                if let Some(slot) = self.slot_mut(&link.subject, link.version) {
                    slot.referrers.remove(&id);
                }
            }
        }
        Some(())
    }

    fn set(&mut self, subject: Option<&str>, settings: Settings) {
        let Some(subject) = subject else {
            self.global = settings;
            return;
        };
        if self.settings.remove(subject).is_some() {
            self.bytes -= name_bytes(subject);
        }
        if settings != Settings::default() {
            self.settings.insert(subject.to_owned(), settings);
            self.bytes += name_bytes(subject);
        }
    }
}
