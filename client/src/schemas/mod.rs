//! The schema registry. Invariant: every request here is safe to send twice.

#[cfg(feature = "schemas")]
mod codec;
mod transfer;
mod types;

use asof_proto::v1::{self, configure_schemas_request::Change, get_schema_request::Key};

#[cfg(feature = "schemas")]
pub use self::codec::{Decoder, Encoder};
pub use self::{
    transfer::RegistryExport,
    types::{Schema, SchemaCheck, SchemaReference, SchemaSettings, SubjectVersion},
};
use crate::{Client, Error};

impl Client {
    /// Adds a schema to a subject, or finds it there. One that breaks the subject's
    /// compatibility level is refused as [`IncompatibleSchema`](crate::Reason::IncompatibleSchema).
    pub async fn register_schema(
        &self,
        subject: &str,
        schema: &Schema,
    ) -> Result<SubjectVersion, Error> {
        self.add_schema(subject, schema, None).await
    }

    async fn add_schema(
        &self,
        subject: &str,
        schema: &Schema,
        place: Option<v1::SchemaPlace>,
    ) -> Result<SubjectVersion, Error> {
        let added = self.change(|connection, timeout_ms| {
            let request = v1::RegisterSchemaRequest {
                subject: subject.into(),
                schema: Some(schema.to_wire()),
                // What is imported stays as it is.
                normalize: place.map(|_| false),
                timeout_ms,
                place,
            };
            async move { connection.schemas().register_schema(request).await }
        });
        Ok(SubjectVersion::from_wire(added.await?.into_inner()))
    }

    /// Compares a schema with a subject's versions, and changes nothing.
    pub async fn check_schema(&self, subject: &str, schema: &Schema) -> Result<SchemaCheck, Error> {
        let checked = self.hold(|connection, timeout_ms| {
            let (subject, schema) = (subject.into(), Some(schema.to_wire()));
            let request = v1::CheckSchemaRequest { subject, schema, normalize: None, timeout_ms };
            async move { connection.schemas().check_schema(request).await }
        });
        let v1::CheckSchemaResponse { level, incompatibilities, existing } =
            checked.await?.into_inner();
        Ok(SchemaCheck {
            level,
            incompatibilities,
            existing: existing.map(SubjectVersion::from_wire),
        })
    }

    /// A version of a subject, even a soft-deleted one, or with `None`, its latest live one.
    pub async fn schema(
        &self,
        subject: &str,
        version: Option<u32>,
    ) -> Result<(SubjectVersion, Schema), Error> {
        self.get_schema(Key::Subject(subject.into()), version.unwrap_or(0)).await
    }

    /// The schema that has this id, and one of the versions that use it.
    pub async fn schema_by_id(&self, id: u32) -> Result<(SubjectVersion, Schema), Error> {
        self.get_schema(Key::Id(id), 0).await
    }

    async fn get_schema(&self, key: Key, version: u32) -> Result<(SubjectVersion, Schema), Error> {
        let found = self.ask(self.plan().prompt(), |connection, timeout_ms| {
            let request =
                v1::GetSchemaRequest { key: Some(key.clone()), version, deleted: true, timeout_ms };
            async move { connection.schemas().get_schema(request).await }
        });
        let found = found.await?.0.into_inner();
        let version = SubjectVersion::from_wire(found.version.unwrap_or_default());
        Ok((version, Schema::from_wire(found.schema.unwrap_or_default())))
    }

    /// Every version of every subject, soft-deleted ones included, in order.
    pub async fn list_schemas(&self) -> Result<Vec<SubjectVersion>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection.schemas().list_schemas(v1::ListSchemasRequest { timeout_ms }).await
        });
        let versions = listed.await?.0.into_inner().versions;
        Ok(versions.into_iter().map(SubjectVersion::from_wire).collect())
    }

    /// Soft-deletes one version of a subject, or all, and returns their numbers. Their records
    /// can still be decoded, but a topic with `schema.validation` takes no more of them.
    pub async fn delete_schemas(
        &self,
        subject: &str,
        version: Option<u32>,
    ) -> Result<Vec<u32>, Error> {
        self.remove_schemas(subject, version, false).await
    }

    /// Permanently deletes what is soft-deleted. Its records can no longer be decoded, unless
    /// another version has the same schema.
    pub async fn purge_schemas(
        &self,
        subject: &str,
        version: Option<u32>,
    ) -> Result<Vec<u32>, Error> {
        self.remove_schemas(subject, version, true).await
    }

    async fn remove_schemas(
        &self,
        subject: &str,
        version: Option<u32>,
        permanent: bool,
    ) -> Result<Vec<u32>, Error> {
        let deleted = self.change(|connection, timeout_ms| {
            let request = v1::DeleteSchemasRequest {
                subject: subject.into(),
                version,
                permanent,
                timeout_ms,
            };
            async move { connection.schemas().delete_schemas(request).await }
        });
        Ok(deleted.await?.into_inner().versions)
    }

    /// What is set on a subject itself, or with `None`, on the whole registry.
    pub async fn schema_settings(&self, subject: Option<&str>) -> Result<SchemaSettings, Error> {
        let found = self.ask(self.plan().prompt(), |connection, timeout_ms| {
            let request =
                v1::GetSchemaSettingsRequest { subject: subject.map(Into::into), timeout_ms };
            async move { connection.schemas().get_schema_settings(request).await }
        });
        Ok(SchemaSettings::from_wire(found.await?.0.into_inner()))
    }

    /// Changes the settings that are given, on a subject or on the whole registry.
    /// `force` allows `IMPORT` mode where there are versions already.
    pub async fn configure_schemas(
        &self,
        subject: Option<&str>,
        settings: &SchemaSettings,
        force: bool,
    ) -> Result<(), Error> {
        self.change_registry(subject, Change::Set(settings.to_wire()), force).await
    }

    async fn change_registry(
        &self,
        subject: Option<&str>,
        change: Change,
        force: bool,
    ) -> Result<(), Error> {
        let changed = self.change(|connection, timeout_ms| {
            let (subject, change) = (subject.map(Into::into), Some(change.clone()));
            let request = v1::ConfigureSchemasRequest { subject, change, force, timeout_ms };
            async move { connection.schemas().configure_schemas(request).await }
        });
        changed.await.map(drop)
    }
}
