//! Changes to the registry. Invariant: one that is refused leaves everything as it was.

use std::sync::Arc;

use super::{
    Code, Definition, Error, MAX_IMPORTED_ID, MAX_NUMBER, MAX_RESERVED_ID, Mode, Settings, Store,
    Version, Which, definition_bytes, name_bytes,
    read::{no_subject, no_version},
    types::Quoted,
};
use crate::Level;

/// How large a registry may grow. They travel with each change, so that replicas of
/// different releases decide alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Texts and names, and 64 bytes for each schema, version, reference and configured subject.
    pub bytes: u64,
    /// Versions of one subject, soft-deleted ones included.
    pub versions: u32,
    /// Permanently deleted ids that can be imported again.
    pub retired_ids: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 24 << 20, versions: 10_000, retired_ids: 10_000 }
    }
}

/// What a new version must be compatible with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Basis {
    /// In which way.
    pub level: Level,
    /// Versions and their ids, the newest first.
    pub earlier: Vec<(u32, u32)>,
}

/// A change. Where the subject is optional, `None` is the whole registry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Change {
    /// Adds a version that was found compatible with `basis`, unless the subject has it.
    Register { subject: String, definition: Arc<Definition>, basis: Basis },
    /// Adds a version with a given id, and number if there is one.
    Import {
        subject: String,
        definition: Arc<Definition>,
        id: u32,
        number: Option<u32>,
        is_deleted: bool,
    },
    /// Deletes one version, or all.
    Delete { subject: String, which: Option<Which>, is_permanent: bool },
    /// Changes the settings that are given. Forcing allows IMPORT where there are versions.
    Set { subject: Option<String>, settings: Settings, is_forced: bool },
    /// Unsets the level and normalisation.
    ResetConfig { subject: Option<String> },
    /// Unsets the mode.
    ResetMode { subject: Option<String> },
    /// Gives out no id up to this one, as another registry has used them.
    ReserveIds(u32),
}

impl Change {
    /// The subject that it changes.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::Register { subject, .. }
            | Self::Import { subject, .. }
            | Self::Delete { subject, .. } => Some(subject),
            Self::Set { subject, .. }
            | Self::ResetConfig { subject }
            | Self::ResetMode { subject } => subject.as_deref(),
            Self::ReserveIds(_) => None,
        }
    }
}

/// What a change did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The id of the schema that was added or found.
    pub id: u32,
    /// The versions that were added, found or deleted.
    pub numbers: Vec<u32>,
    /// The settings that applied before.
    pub before: Settings,
}

fn scope(subject: Option<&str>) -> String {
    subject.map_or("the registry".to_owned(), |it| format!("the subject {}", Quoted(it)))
}

impl Store {
    /// Makes a change, or refuses it.
    pub fn apply(&mut self, change: &Change, limits: Limits) -> Result<Outcome, Error> {
        let subject = change.subject();
        let (own, before) = (self.own_settings(subject), self.settings(subject));
        let mut outcome = Outcome { before, ..Outcome::default() };
        let mut note =
            |version: Version| (outcome.id, outcome.numbers) = (version.id, vec![version.number]);
        match change {
            Change::Register { subject, definition, basis } => {
                note(self.register(subject, definition, basis, limits)?);
            }
            Change::Import { subject, definition, id, number, is_deleted } => {
                let (subject, definition) = (subject.as_str().into(), definition.clone());
                let (id, number, is_deleted) = (*id, number.unwrap_or(0), *is_deleted);
                note(self.import(Version { subject, number, id, is_deleted, definition }, limits)?);
            }
            Change::Delete { subject, which, is_permanent } => {
                outcome.numbers = self.delete(subject, *which, *is_permanent, limits)?;
            }
            Change::Set { settings, .. } if settings.or(own) == own => {}
            Change::Set { settings, is_forced, .. } => {
                self.check_settings(subject, *settings, *is_forced, limits)?;
                self.set(subject, settings.or(own));
            }
            Change::ResetConfig { .. } => {
                self.check_mode(subject, &[Mode::ReadWrite, Mode::Import])?;
                check_is_set(subject, own.has_config(), "configuration")?;
                self.set(subject, Settings { mode: own.mode, ..Settings::default() });
            }
            Change::ResetMode { .. } => {
                check_is_set(subject, own.mode.is_some(), "mode")?;
                self.set(subject, Settings { mode: None, ..own });
            }
            Change::ReserveIds(last_id) => {
                self.check_mode(None, &[Mode::Import])?;
                self.check_headroom(*last_id, MAX_RESERVED_ID)?;
                self.last_id = self.last_id.max(check_number("an id", *last_id)?);
            }
        }
        Ok(outcome)
    }

    /// Checks that the mode which applies to `subject` is one of `allowed`.
    pub fn check_mode(&self, subject: Option<&str>, allowed: &[Mode]) -> Result<(), Error> {
        let mode = self.settings(subject).mode.unwrap_or_default();
        let consequence = match mode {
            _ if allowed.contains(&mode) => return Ok(()),
            Mode::ReadOnly => "nothing in it can change",
            Mode::Import => "a schema must come with its id",
            Mode::ReadWrite => "ids cannot be chosen: that needs IMPORT",
        };
        let message = format!("{} is in {} mode, so {consequence}", scope(subject), mode.as_str());
        Err(Code::NotPermitted.because(message))
    }

    fn register(
        &mut self,
        subject: &str,
        definition: &Arc<Definition>,
        basis: &Basis,
        limits: Limits,
    ) -> Result<Version, Error> {
        if let Some(existing) = self.find(subject, definition, false) {
            return Ok(existing);
        }
        self.check_mode(Some(subject), &[Mode::ReadWrite])?;
        if *basis != self.basis(subject) {
            return Err(stale());
        }
        let id = match self.ids_of(definition).next() {
            Some(id) => id,
            None if self.last_id < MAX_NUMBER => self.last_id + 1,
            None => return Err(Code::TooLarge.because("the registry has used its last id")),
        };
        let (number, definition) = (self.next_number(subject), definition.clone());
        let version =
            Version { subject: subject.into(), number, id, is_deleted: false, definition };
        self.add(version, false, limits)
    }

    /// A version numbered 0 gets the next number.
    fn import(&mut self, mut new: Version, limits: Limits) -> Result<Version, Error> {
        let (subject, id) = (new.subject.clone(), check_number("an id", new.id)?);
        let existing = match new.number {
            0 => self.uses(id).filter(|it| it.subject == subject && !it.is_deleted).last(),
            number => self.at(&subject, number),
        };
        let is_same = |it: &&Version| it.id == id && it.definition.digest == new.definition.digest;
        if let Some(same) = existing.as_ref().filter(is_same)
            && same.is_deleted == new.is_deleted
        {
            return Ok(same.clone());
        }
        self.check_mode(Some(&subject), &[Mode::Import])?;
        self.check_headroom(id, MAX_IMPORTED_ID)?;
        let meaning = self.definition(id).ok().map(|it| &it.digest).or(self.retired.get(&id));
        let taken = |why: String| Err(Code::NotPermitted.because(why));
        match (meaning, existing) {
            (Some(digest), _) if *digest != new.definition.digest => {
                return taken(format!("the id {id} has been given to a different schema"));
            }
            (None, _) if id <= self.forgotten_through => {
                let last = self.forgotten_through;
                return taken(format!("ids up to {last} may have been given to other schemas"));
            }
            (_, Some(Version { number, is_deleted, .. })) => {
                let (scope, kind) =
                    (scope(Some(&subject)), if is_deleted { "deleted " } else { "" });
                return taken(format!("{scope} already has a {kind}version {number}"));
            }
            _ => {}
        }
        if new.number == 0 {
            new.number = self.next_number(&subject);
        }
        self.add(new, true, limits)
    }

    fn check_headroom(&self, id: u32, limit: u32) -> Result<(), Error> {
        if id <= limit.max(self.last_id) {
            return Ok(());
        }
        Err(Code::NotPermitted.because(format!(
            "the id {id} would leave too few for new schemas, whose ids follow the highest; the \
             limit is {limit}"
        )))
    }

    fn next_number(&self, subject: &str) -> u32 {
        self.versions_of(subject, true).next_back().map_or(1, |last| last.number + 1)
    }

    fn add(
        &mut self,
        new: Version,
        may_link_deleted: bool,
        limits: Limits,
    ) -> Result<Version, Error> {
        check_number("a version", new.number)?;
        for link in &new.definition.links {
            let slot = self.slot(&link.subject, link.version).filter(|slot| slot.id == link.id);
            slot.filter(|slot| may_link_deleted || !slot.is_deleted).ok_or_else(stale)?;
        }
        if self.subjects.get(&new.subject).map_or(0, |it| it.len()) >= limits.versions as usize {
            return Err(Code::TooLarge.because(format!(
                "{} has {} versions, which is the limit; delete some permanently",
                scope(Some(&new.subject)),
                limits.versions
            )));
        }
        let is_known = self.schemas.contains_key(&new.id);
        let text_bytes = if is_known { 0 } else { definition_bytes(&new.definition) };
        self.check_room(name_bytes(&new.subject) + text_bytes, limits)?;
        self.insert(new.clone());
        Ok(new)
    }

    fn check_room(&self, bytes: u64, limits: Limits) -> Result<(), Error> {
        if self.bytes + bytes <= limits.bytes {
            return Ok(());
        }
        Err(Code::TooLarge.because(format!(
            "the registry holds {} bytes, and its limit is {}; delete some versions permanently",
            self.bytes, limits.bytes
        )))
    }

    fn delete(
        &mut self,
        subject: &str,
        which: Option<Which>,
        is_permanent: bool,
        limits: Limits,
    ) -> Result<Vec<u32>, Error> {
        let numbers = self.doomed(subject, which, is_permanent)?;
        self.check_mode(Some(subject), &[Mode::ReadWrite, Mode::Import])?;
        // A soft-deleted schema is still read by its id, and so still needs its references.
        let stays = |it: &Version| {
            (is_permanent || !it.is_deleted)
                && !(*it.subject == *subject && numbers.binary_search(&it.number).is_ok())
        };
        for &number in &numbers {
            if let Some(referrer) = self.referrers(subject, number).find(stays) {
                return Err(Code::Referenced.because(format!(
                    "version {} of {} refers to version {number} of {}; delete that {}first",
                    referrer.number,
                    Quoted(&referrer.subject),
                    Quoted(subject),
                    if is_permanent { "permanently " } else { "" },
                )));
            }
        }
        for &number in &numbers {
            if is_permanent {
                self.remove(subject, number);
            } else if let Some(slot) = self.slot_mut(subject, number) {
                slot.is_deleted = true;
            }
        }
        if !is_permanent && self.versions_of(subject, false).next().is_none() {
            self.set(Some(subject), Settings::default());
        }
        while self.retired.len() > limits.retired_ids as usize
            && let Some((id, _)) = self.retired.pop_first()
        {
            self.forgotten_through = self.forgotten_through.max(id);
        }
        Ok(numbers)
    }

    /// The versions that a delete is about, in order.
    fn doomed(
        &self,
        subject: &str,
        which: Option<Which>,
        is_permanent: bool,
    ) -> Result<Vec<u32>, Error> {
        let all = self.versions(subject, true)?;
        let live: Vec<u32> = all.iter().filter(|it| !it.is_deleted).map(|it| it.number).collect();
        let (what, numbers, codes) = match which {
            None => {
                let numbers = all.iter().map(|version| version.number).collect();
                (scope(Some(subject)), numbers, [Code::SubjectDeleted, Code::SubjectNotDeleted])
            }
            Some(which) => {
                let number = match which {
                    Which::Number(number) => Some(number),
                    Which::Latest if is_permanent => all.last().map(|version| version.number),
                    Which::Latest => live.last().copied(),
                };
                let number = number.ok_or_else(|| no_subject(subject))?;
                self.slot(subject, number).ok_or_else(|| no_version(subject, number))?;
                let what = format!("version {number} of {}", Quoted(subject));
                (what, vec![number], [Code::VersionDeleted, Code::VersionNotDeleted])
            }
        };
        let live: Vec<u32> =
            live.into_iter().filter(|n| numbers.binary_search(n).is_ok()).collect();
        match (is_permanent, live.is_empty()) {
            (false, false) => Ok(live),
            (true, true) => Ok(numbers),
            (false, true) => Err(codes[0]
                .because(format!("{what} is soft-deleted already; a permanent delete removes it"))),
            (true, false) => Err(codes[1]
                .because(format!("{what} must be soft-deleted before it is deleted permanently"))),
        }
    }

    fn check_settings(
        &self,
        subject: Option<&str>,
        new: Settings,
        is_forced: bool,
        limits: Limits,
    ) -> Result<(), Error> {
        if new.has_config() && new.mode.is_none_or(|mode| mode == Mode::ReadOnly) {
            self.check_mode(subject, &[Mode::ReadWrite, Mode::Import])?;
        }
        let has_versions = || match subject {
            Some(subject) => self.versions_of(subject, false).next().is_some(),
            None => self.all().any(|version| !version.is_deleted),
        };
        let starts_import =
            new.mode == Some(Mode::Import) && self.settings(subject).mode != new.mode;
        if starts_import && !is_forced && has_versions() {
            let message =
                format!("{} has versions; to import beside them, use force", scope(subject));
            return Err(Code::NotPermitted.because(message));
        }
        match subject.filter(|subject| !self.settings.contains_key(*subject)) {
            Some(subject) => self.check_room(name_bytes(subject), limits),
            None => Ok(()),
        }
    }
}

fn stale() -> Error {
    Code::Stale.because("the subject kept changing while the schema was checked; try again")
}

fn check_number(what: &str, number: u32) -> Result<u32, Error> {
    let message = || format!("{what} must be from 1 to {MAX_NUMBER}, not {number}");
    let is_valid = (1..=MAX_NUMBER).contains(&number);
    is_valid.then_some(number).ok_or_else(|| Code::NotPermitted.because(message()))
}

fn check_is_set(subject: Option<&str>, is_set: bool, what: &str) -> Result<(), Error> {
    if is_set || subject.is_none() {
        return Ok(());
    }
    Err(Code::NoSubject.because(format!("{} has no {what} of its own", scope(subject))))
}
