//! Operations that bring a schema, or change the registry.
//!
//! Invariant: a version is added only on condition that its subject is still what it was found
//! compatible with. If it is not, the check is made again.

use std::sync::Arc;

use asof_proto::v1::{self, Refusal};
use asof_registry::{
    Format, Level, Schema, check,
    limits::{MAX_REFERENCES, MAX_SCHEMA_BYTES},
    store::{
        Basis, Change, Code, Definition, Limits, Link, Mode, Outcome, Settings, Store, Version,
        Which,
    },
};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};

use super::listed;
use crate::{
    Node,
    access::{Caller, Operation},
    call::{CallError, Deadline, unexpected},
    wire::metadata_command::Kind,
};

/// A schema as its sender gave it.
pub(crate) struct Draft {
    pub subject: String,
    pub format: Format,
    pub text: Arc<str>,
    /// The name, subject and version of each.
    pub references: Vec<(String, String, Which)>,
    /// `None` leaves it to the subject's settings.
    pub normalize: Option<bool>,
}

/// A draft that parsed.
struct Candidate {
    schema: Schema,
    definition: Arc<Definition>,
    /// If `definition` is normalised: what it would be otherwise.
    as_given: Option<Arc<Definition>>,
}

impl Candidate {
    fn find(&self, store: &Store, subject: &str, with_deleted: bool) -> Option<Version> {
        let mut forms = [&self.definition].into_iter().chain(&self.as_given);
        forms.find_map(|definition| store.find(subject, definition, with_deleted))
    }
}

/// How a draft stands to its subject.
pub(crate) struct Verdict {
    pub level: Level,
    pub incompatibilities: Vec<String>,
    /// The version that it is already.
    pub existing: Option<Version>,
}

fn is_stale(refusal: &Refusal) -> bool {
    refusal.registry_code == Code::Stale as u32
}

impl Node {
    /// The checks that need no quorum. The draft counts against the node's memory from here on.
    fn admit_draft(
        &self,
        caller: &Caller,
        operation: Operation,
        draft: &Draft,
    ) -> Result<OwnedSemaphorePermit, CallError> {
        self.authorize_subject(caller, operation, Some(&draft.subject))?;
        let (bytes, references) = (draft.text.len(), draft.references.len());
        if bytes > MAX_SCHEMA_BYTES {
            let message =
                format!("the schema is {bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}");
            return Err(Code::TooLarge.because(message).into());
        }
        if references > MAX_REFERENCES {
            let message =
                format!("{references} references are more than the limit, {MAX_REFERENCES}");
            return Err(Code::InvalidSchema.because(message).into());
        }
        for (_, subject, _) in &draft.references {
            self.authorize_subject(caller, Operation::Read, Some(subject))?;
        }
        Ok(self.memory.try_reserve(bytes)?)
    }

    /// Brings this node up to date, and parses the draft with its references as they now are.
    async fn parse_draft(
        &self,
        draft: &Draft,
        may_link_deleted: bool,
        deadline: Deadline,
    ) -> Result<Candidate, CallError> {
        let resolved = self.ask_registry(deadline, |store| {
            let links: Vec<Link> = (draft.references.iter())
                .map(|(name, subject, which)| {
                    store.resolve(name, subject, *which, may_link_deleted)
                })
                .collect::<Result<_, _>>()?;
            let normalize = draft.normalize.or(store.settings(Some(&draft.subject)).normalize);
            Ok((store.closure(&links)?, links, normalize == Some(true)))
        });
        let (closure, mut links, normalize) = resolved.await?;
        let (format, text) = (draft.format, draft.text.clone());
        let parse = move || {
            let schema = closure.parse(format, &text)?;
            let as_given = Definition::new(format, schema.text().to_owned(), links.clone());
            if !normalize {
                return Ok(Candidate { schema, definition: as_given, as_given: None });
            }
            links.sort();
            links.dedup();
            let definition = Definition::new(format, schema.normalized().to_owned(), links);
            Ok(Candidate { schema, definition, as_given: Some(as_given) })
        };
        self.with_parser(deadline, parse).await
    }

    /// What is wrong with a schema, against the newest version that it does not suit.
    async fn incompatibilities(
        &self,
        schema: &Schema,
        basis: &Basis,
        deadline: Deadline,
    ) -> Result<Vec<String>, CallError> {
        // One at a time, so that a long history neither fills memory nor keeps others waiting.
        for &(number, id) in &basis.earlier {
            let (registry, schema, level) =
                (self.catalog.schemas.clone(), schema.clone(), basis.level);
            let compare = move || {
                let earlier = registry.schema(id).map_err(|error| match error.code {
                    Code::NoSchema => Code::Stale.because("a version was deleted during the check"),
                    _ => error,
                })?;
                Ok(check(level, &schema, &[(number, earlier)]))
            };
            let found = self.with_parser(deadline, compare).await?;
            if !found.is_empty() {
                return Ok(found.iter().map(ToString::to_string).collect());
            }
        }
        Ok(Vec::new())
    }

    /// The version of its subject that a draft is.
    pub(crate) async fn look_up_schema(
        &self,
        caller: &Caller,
        draft: Draft,
        with_deleted: bool,
        deadline: Deadline,
    ) -> Result<Version, CallError> {
        let _memory = self.admit_draft(caller, Operation::Read, &draft)?;
        let (parsed, subject) = (self.parse_draft(&draft, true, deadline).await, &draft.subject);
        let check_subject = |store: &Store| store.versions(subject, with_deleted).map(drop);
        // An unknown subject outranks a schema that makes no sense, as with Confluent.
        if !matches!(&parsed, Err(CallError::Refused(it)) if it.registry_code == 0) {
            self.catalog.schemas.read(check_subject)?;
        }
        let candidate = parsed?;
        let found = self.catalog.schemas.read(|store| candidate.find(store, subject, with_deleted));
        let missing = || format!("no version of the subject {subject:?} has this schema");
        Ok(found.ok_or_else(|| Code::NoSchema.because(missing()))?)
    }

    /// Compares a draft with one version, or with those that its subject's level names.
    pub(crate) async fn check_schema(
        &self,
        caller: &Caller,
        draft: Draft,
        against: Option<Which>,
        deadline: Deadline,
    ) -> Result<Verdict, CallError> {
        let _memory = self.admit_draft(caller, Operation::Read, &draft)?;
        let (candidate, subject) =
            (self.parse_draft(&draft, false, deadline).await?, &draft.subject);
        let (mut basis, chosen, existing) = self.catalog.schemas.read(|store| {
            let chosen = against.map(|which| store.version(subject, which, false));
            (store.basis(subject), chosen, candidate.find(store, subject, false))
        });
        match chosen {
            Some(Ok(version)) => basis.earlier = vec![(version.number, version.id)],
            Some(Err(error)) if against != Some(Which::Latest) => {
                return Err(Code::NoVersion.because(error).into());
            }
            Some(Err(_)) | None => {}
        }
        let incompatibilities = self.incompatibilities(&candidate.schema, &basis, deadline).await?;
        Ok(Verdict { level: basis.level, incompatibilities, existing })
    }

    /// Adds a draft to its subject, or finds it there. With a `place`, imports it.
    pub(crate) async fn register_schema(
        &self,
        caller: &Caller,
        draft: Draft,
        place: Option<v1::SchemaPlace>,
        deadline: Deadline,
    ) -> Result<v1::SubjectVersion, CallError> {
        let _memory = self.admit_draft(caller, Operation::Write, &draft)?;
        let mut doubt = None;
        loop {
            let attempt = self.try_register(caller, &draft, place, deadline).await;
            let has_time = Instant::now() < deadline.refuse_at;
            match attempt {
                Ok(version) => return Ok(version),
                Err(CallError::Refused(refusal)) if is_stale(&refusal) && has_time => {}
                // A repeat is harmless, and learns what happened.
                Err(unknown @ CallError::Unknown(_)) if doubt.is_none() && has_time => {
                    doubt = Some(unknown);
                }
                Err(error) => return Err(doubt.unwrap_or(error)),
            }
        }
    }

    async fn try_register(
        &self,
        caller: &Caller,
        draft: &Draft,
        place: Option<v1::SchemaPlace>,
        deadline: Deadline,
    ) -> Result<v1::SubjectVersion, CallError> {
        let candidate = self.parse_draft(draft, place.is_some(), deadline).await?;
        let (subject, definition) = (draft.subject.clone(), candidate.definition.clone());
        let change = if let Some(v1::SchemaPlace { id, version, deleted }) = place {
            // All subjects draw on the ids above the last, which never falls.
            if id > self.catalog.schemas.read(Store::last_id) {
                self.authorize_subject(caller, Operation::AlterConfigs, None)?;
            }
            let number = version.filter(|&number| number > 0);
            Change::Import { subject, definition, id, number, is_deleted: deleted }
        } else {
            let (existing, writable, basis) = self.catalog.schemas.read(|store| {
                let writable = store.check_mode(Some(&subject), &[Mode::ReadWrite]);
                (candidate.find(store, &subject, false), writable, store.basis(&subject))
            });
            if let Some(existing) = existing {
                return Ok(listed(&existing));
            }
            writable?;
            let found = self.incompatibilities(&candidate.schema, &basis, deadline).await?;
            if !found.is_empty() {
                let (level, found) = (basis.level, found.join("; "));
                let message =
                    format!("the schema is incompatible with {subject:?} ({level}): {found}");
                return Err(Code::Incompatible.because(message).into());
            }
            Change::Register { subject, definition, basis }
        };
        let Outcome { id, numbers, .. } = self.change_registry(&change, deadline).await?;
        Ok(v1::SubjectVersion {
            subject: draft.subject.clone(),
            version: *numbers.first().ok_or_else(unexpected)?,
            id,
            format: draft.format.to_string(),
            deleted: place.is_some_and(|place| place.deleted),
        })
    }

    /// Deletes one version of a subject, or all, and returns their numbers.
    pub(crate) async fn delete_schemas(
        &self,
        caller: &Caller,
        subject: String,
        which: Option<Which>,
        is_permanent: bool,
        deadline: Deadline,
    ) -> Result<Vec<u32>, CallError> {
        self.authorize_subject(caller, Operation::Delete, Some(&subject))?;
        let change = Change::Delete { subject, which, is_permanent };
        Ok(self.change_registry(&change, deadline).await?.numbers)
    }

    /// Changes the settings of a subject or of the registry, and returns what applied before.
    pub(crate) async fn configure_schemas(
        &self,
        caller: &Caller,
        change: Change,
        deadline: Deadline,
    ) -> Result<Settings, CallError> {
        if let Change::Register { .. } | Change::Import { .. } | Change::Delete { .. } = change {
            return Err(Code::NotPermitted.because("that is not a change of settings").into());
        }
        self.authorize_subject(caller, Operation::AlterConfigs, change.subject())?;
        Ok(self.change_registry(&change, deadline).await?.before)
    }

    async fn change_registry(
        &self,
        change: &Change,
        deadline: Deadline,
    ) -> Result<Outcome, CallError> {
        let command = Kind::Schemas(change.encode(Limits::default()).into());
        let changed = self.commit_metadata(command, deadline).await?;
        Ok(Outcome::decode(&changed.schemas).map_err(|_| unexpected())??)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_stop_at_the_documented_limit() {
        let mut store = Store::default();
        let mut register = |n: usize| {
            let definition = Definition::new(Format::Avro, n.to_string(), Vec::new());
            let change =
                Change::Register { subject: "s".into(), definition, basis: store.basis("s") };
            store.apply(&change, Limits::default()).map(drop).map_err(|error| error.code)
        };
        let most = crate::documented("Versions of a subject, soft-deleted ones included");
        assert_eq!((0..most).try_for_each(&mut register), Ok(()));
        assert_eq!(register(most), Err(Code::TooLarge));
    }
}
