//! The schema registry's operations, whichever door they came by. This file has the questions.
//!
//! Invariant: each is authorised by its subject, and answered from this node's replica only
//! after a quorum check, so that it sees every change that was acknowledged before it.

mod admit;
mod decode;
mod write;

use std::collections::BTreeSet;

use asof_proto::v1::{self, Reason, Refusal};
use asof_raft::blocking;
use asof_registry::{
    Format,
    store::{self, Code, Settings, Store, Version, Which, check_subject},
};

pub(crate) use self::write::{Draft, Verdict};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy},
};

/// A refusal travels in a gRPC trailer, and those are small.
const MAX_MESSAGE_BYTES: usize = 2000;

impl From<store::Error> for CallError {
    fn from(store::Error { code, mut message }: store::Error) -> Self {
        let reason = match code {
            Code::NoSubject | Code::NoVersion | Code::NoSchema => Reason::UnknownSchema,
            Code::SubjectDeleted | Code::VersionDeleted => Reason::UnknownSchema,
            Code::Incompatible => Reason::IncompatibleSchema,
            Code::TooLarge => Reason::TooLarge,
            Code::Stale => Reason::Busy,
            _ => Reason::Invalid,
        };
        if message.len() > MAX_MESSAGE_BYTES {
            message.replace_range(message.floor_char_boundary(MAX_MESSAGE_BYTES).., "...");
        }
        Refusal { registry_code: code as u32, ..Refusal::new(reason, message) }.into()
    }
}

/// A version, without its schema.
pub(crate) fn listed(version: &Version) -> v1::SubjectVersion {
    v1::SubjectVersion {
        subject: version.subject.to_string(),
        version: version.number,
        id: version.id,
        format: version.definition.format.to_string(),
        deleted: version.is_deleted,
    }
}

/// The whole registry, as of one moment.
pub(crate) struct Export {
    pub versions: Vec<Version>,
    pub global: Settings,
    pub subjects: Vec<(String, Settings)>,
    pub last_id: u32,
}

impl Node {
    /// Checks a right on a subject, or with `None`, on the cluster.
    fn authorize_subject(
        &self,
        caller: &Caller,
        operation: Operation,
        subject: Option<&str>,
    ) -> Result<(), CallError> {
        subject.map(check_subject).transpose()?;
        Ok(self.authorize(
            caller,
            operation,
            subject.map_or(Resource::Cluster, Resource::Subject),
        )?)
    }

    async fn ask_registry<T>(
        &self,
        deadline: Deadline,
        question: impl FnOnce(&Store) -> Result<T, store::Error>,
    ) -> Result<T, CallError> {
        self.sync_metadata(deadline).await?;
        Ok(self.catalog.schemas.read(question)?)
    }

    /// Runs something that parses or compares schemas, away from the runtime's workers.
    async fn with_parser<T: Send + 'static>(
        &self,
        deadline: Deadline,
        work: impl FnOnce() -> Result<T, store::Error> + Send + 'static,
    ) -> Result<T, CallError> {
        let done = deadline.within(async {
            let turn = self.catalog.schemas.parsers.clone().acquire_owned().await;
            blocking(self.host.env(), move || (work(), turn).0).await
        });
        Ok(done.await.ok_or_else(|| busy("the schemas could not be checked in time"))??)
    }

    fn permitted(&self, caller: &Caller, operation: Operation, all: &mut Vec<Version>) {
        all.retain(|version| self.allows(caller, operation, Resource::Subject(&version.subject)));
    }

    /// The versions of every subject that the caller may describe, soft-deleted ones included.
    pub(crate) async fn list_subjects(
        &self,
        caller: &Caller,
        deadline: Deadline,
    ) -> Result<Vec<v1::SubjectVersion>, CallError> {
        let mut all = self.ask_registry(deadline, |store| Ok(store.all().collect())).await?;
        self.permitted(caller, Operation::Describe, &mut all);
        Ok(all.iter().map(listed).collect())
    }

    /// The same with their schemas, of every subject that the caller may read.
    pub(crate) async fn list_schemas(
        &self,
        caller: &Caller,
        deadline: Deadline,
    ) -> Result<Vec<Version>, CallError> {
        let mut all = self.ask_registry(deadline, |store| Ok(store.all().collect())).await?;
        self.permitted(caller, Operation::Read, &mut all);
        Ok(all)
    }

    pub(crate) async fn subject_versions(
        &self,
        caller: &Caller,
        subject: &str,
        with_deleted: bool,
        deadline: Deadline,
    ) -> Result<Vec<v1::SubjectVersion>, CallError> {
        self.authorize_subject(caller, Operation::Describe, Some(subject))?;
        let all = self.ask_registry(deadline, |store| store.versions(subject, with_deleted));
        Ok(all.await?.iter().map(listed).collect())
    }

    pub(crate) async fn schema_version(
        &self,
        caller: &Caller,
        subject: &str,
        which: Which,
        with_deleted: bool,
        deadline: Deadline,
    ) -> Result<Version, CallError> {
        self.authorize_subject(caller, Operation::Read, Some(subject))?;
        self.ask_registry(deadline, |store| store.version(subject, which, with_deleted)).await
    }

    /// The versions that have an id and that the caller may read: the first, and all of them.
    pub(crate) async fn schema_by_id(
        &self,
        caller: &Caller,
        id: u32,
        deadline: Deadline,
    ) -> Result<(Version, Vec<Version>), CallError> {
        let uses = |store: &Store| store.definition(id).map(|_| store.uses(id).collect());
        let mut uses = self.ask_registry(deadline, uses).await?;
        self.permitted(caller, Operation::Read, &mut uses);
        let first = uses.iter().min_by_key(|version| version.is_deleted).ok_or_else(|| {
            let message = format!("{:?} may read no subject of schema {id}", caller.principal());
            Refusal::new(Reason::Denied, message)
        })?;
        Ok((first.clone(), uses))
    }

    /// The ids of the live schemas that refer to a version.
    pub(crate) async fn schema_referrers(
        &self,
        caller: &Caller,
        subject: &str,
        which: Which,
        deadline: Deadline,
    ) -> Result<BTreeSet<u32>, CallError> {
        self.authorize_subject(caller, Operation::Read, Some(subject))?;
        let referrers = |store: &Store| {
            let all = store.referrers(subject, store.version(subject, which, true)?.number);
            Ok(all.filter(|version| !version.is_deleted).map(|version| version.id).collect())
        };
        self.ask_registry(deadline, referrers).await
    }

    /// A Protobuf schema that the caller has read, as its descriptor in base64.
    pub(crate) async fn serialized_schema(
        &self,
        version: &Version,
        deadline: Deadline,
    ) -> Result<Option<String>, CallError> {
        if version.definition.format != Format::Protobuf {
            return Ok(None);
        }
        let (registry, id) = (self.catalog.schemas.clone(), version.id);
        self.with_parser(deadline, move || Ok(registry.schema(id)?.serialized())).await
    }

    /// What is set on a subject or the whole registry, and what applies to it.
    pub(crate) async fn schema_settings(
        &self,
        caller: &Caller,
        subject: Option<&str>,
        deadline: Deadline,
    ) -> Result<(Settings, Settings), CallError> {
        self.authorize_subject(caller, Operation::DescribeConfigs, subject)?;
        let both = |store: &Store| Ok((store.own_settings(subject), store.settings(subject)));
        self.ask_registry(deadline, both).await
    }

    /// Everything, or a refusal: a backup must not be silently partial.
    pub(crate) async fn export_schemas(
        &self,
        caller: &Caller,
        deadline: Deadline,
    ) -> Result<Export, CallError> {
        self.authorize_subject(caller, Operation::DescribeConfigs, None)?;
        let export = self.ask_registry(deadline, |store| {
            Ok(Export {
                versions: store.all().collect(),
                global: store.own_settings(None),
                subjects: store.configured().map(|(name, own)| (name.to_owned(), own)).collect(),
                last_id: store.last_id(),
            })
        });
        let export = export.await?;
        for version in &export.versions {
            self.authorize_subject(caller, Operation::Read, Some(&version.subject))?;
        }
        for (subject, _) in &export.subjects {
            self.authorize_subject(caller, Operation::DescribeConfigs, Some(subject))?;
        }
        Ok(export)
    }
}
