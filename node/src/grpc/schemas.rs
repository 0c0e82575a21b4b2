//! The service for schemas.

use asof_proto::v1::{
    self, configure_schemas_request::Change as Asked, get_schema_request::Key,
    schemas_server::Schemas,
};
use asof_registry::{
    Format,
    store::{Change, Code, Definition, Error, Link, Settings, Which},
};
use tonic::{Request, Response, Status};

use super::{Answer, Door};
use crate::{
    access::Caller,
    call::{CallError, Deadline},
    service::{Draft, Export, listed},
};

fn refused(error: Error) -> Status {
    CallError::from(error).into()
}

fn which(version: u32) -> Which {
    if version == 0 { Which::Latest } else { Which::Number(version) }
}

fn draft(
    subject: String,
    schema: Option<v1::Schema>,
    normalize: Option<bool>,
) -> Result<Draft, Status> {
    let v1::Schema { format, text, references } = schema.unwrap_or_default();
    let format = match format.as_str() {
        "" => Format::default(),
        name => name.parse().map_err(|error| refused(Code::InvalidSchema.because(error)))?,
    };
    let references = references.into_iter().map(|it| (it.name, it.subject, which(it.version)));
    Ok(Draft { subject, format, text: text.into(), references: references.collect(), normalize })
}

fn schema(definition: &Definition) -> v1::Schema {
    let reference =
        |Link { name, subject, version, id }| v1::SchemaReference { name, subject, version, id };
    v1::Schema {
        format: definition.format.to_string(),
        text: definition.text.clone(),
        references: definition.links.iter().cloned().map(reference).collect(),
    }
}

fn shown(settings: Settings) -> v1::SchemaSettings {
    v1::SchemaSettings {
        level: settings.level.map(|level| level.to_string()),
        normalize: settings.normalize,
        mode: settings.mode.map(|mode| mode.as_str().to_owned()),
    }
}

fn settings(given: v1::SchemaSettings) -> Result<Settings, Error> {
    let level = given.level.map(|level| level.parse()).transpose();
    Ok(Settings {
        level: level.map_err(|error| Code::InvalidLevel.because(error))?,
        normalize: given.normalize,
        mode: given.mode.map(|mode| mode.parse()).transpose()?,
    })
}

#[tonic::async_trait]
impl Schemas for Door {
    async fn register_schema(
        &self,
        request: Request<v1::RegisterSchemaRequest>,
    ) -> Answer<v1::SubjectVersion> {
        let (caller, request) = Caller::and(request);
        let deadline = Deadline::after_ms(request.timeout_ms);
        let draft = draft(request.subject, request.schema, request.normalize)?;
        Ok(Response::new(self.0.register_schema(&caller, draft, request.place, deadline).await?))
    }

    async fn check_schema(
        &self,
        request: Request<v1::CheckSchemaRequest>,
    ) -> Answer<v1::CheckSchemaResponse> {
        let (caller, request) = Caller::and(request);
        let deadline = Deadline::after_ms(request.timeout_ms);
        let draft = draft(request.subject, request.schema, request.normalize)?;
        let verdict = self.0.check_schema(&caller, draft, None, deadline).await?;
        Ok(Response::new(v1::CheckSchemaResponse {
            level: verdict.level.to_string(),
            incompatibilities: verdict.incompatibilities,
            existing: verdict.existing.as_ref().map(listed),
        }))
    }

    async fn get_schema(
        &self,
        request: Request<v1::GetSchemaRequest>,
    ) -> Answer<v1::GetSchemaResponse> {
        let (caller, v1::GetSchemaRequest { key, version, deleted, timeout_ms }) =
            Caller::and(request);
        let deadline = Deadline::after_ms(timeout_ms);
        let found = match key.unwrap_or(Key::Id(0)) {
            Key::Id(id) => self.0.schema_by_id(&caller, id, deadline).await?.0,
            Key::Subject(subject) => {
                self.0.schema_version(&caller, &subject, which(version), deleted, deadline).await?
            }
        };
        let (version, schema) = (Some(listed(&found)), Some(schema(&found.definition)));
        Ok(Response::new(v1::GetSchemaResponse { version, schema }))
    }

    async fn list_schemas(
        &self,
        request: Request<v1::ListSchemasRequest>,
    ) -> Answer<v1::ListSchemasResponse> {
        let (caller, request) = Caller::and(request);
        let versions =
            self.0.list_subjects(&caller, Deadline::after_ms(request.timeout_ms)).await?;
        Ok(Response::new(v1::ListSchemasResponse { versions }))
    }

    async fn delete_schemas(
        &self,
        request: Request<v1::DeleteSchemasRequest>,
    ) -> Answer<v1::DeleteSchemasResponse> {
        let (caller, v1::DeleteSchemasRequest { subject, version, permanent, timeout_ms }) =
            Caller::and(request);
        let (which, deadline) = (version.map(Which::Number), Deadline::after_ms(timeout_ms));
        let versions = self.0.delete_schemas(&caller, subject, which, permanent, deadline).await?;
        Ok(Response::new(v1::DeleteSchemasResponse { versions }))
    }

    async fn get_schema_settings(
        &self,
        request: Request<v1::GetSchemaSettingsRequest>,
    ) -> Answer<v1::SchemaSettings> {
        let (caller, request) = Caller::and(request);
        let deadline = Deadline::after_ms(request.timeout_ms);
        let (own, _) =
            self.0.schema_settings(&caller, request.subject.as_deref(), deadline).await?;
        Ok(Response::new(shown(own)))
    }

    async fn configure_schemas(
        &self,
        request: Request<v1::ConfigureSchemasRequest>,
    ) -> Answer<v1::ConfigureSchemasResponse> {
        let (caller, v1::ConfigureSchemasRequest { subject, change, force, timeout_ms }) =
            Caller::and(request);
        let change = match change {
            Some(Asked::Set(given)) => Change::Set {
                subject,
                settings: settings(given).map_err(refused)?,
                is_forced: force,
            },
            Some(Asked::ResetMode(_)) => Change::ResetMode { subject },
            Some(Asked::ReserveIds(last_id)) => Change::ReserveIds(last_id),
            None => return Err(refused(Code::NotPermitted.because("the request has no change"))),
        };
        self.0.configure_schemas(&caller, change, Deadline::after_ms(timeout_ms)).await?;
        Ok(Response::new(v1::ConfigureSchemasResponse {}))
    }

    async fn export_schemas(
        &self,
        request: Request<v1::ExportSchemasRequest>,
    ) -> Answer<v1::ExportSchemasResponse> {
        let (caller, request) = Caller::and(request);
        let Export { versions, global, subjects, last_id } =
            self.0.export_schemas(&caller, Deadline::after_ms(request.timeout_ms)).await?;
        let mut export = v1::ExportSchemasResponse {
            versions: versions.iter().map(listed).collect(),
            global: Some(shown(global)),
            subjects: subjects.into_iter().map(|(name, own)| (name, shown(own))).collect(),
            last_id,
            ..<_>::default()
        };
        for version in &versions {
            export.schemas.entry(version.id).or_insert_with(|| schema(&version.definition));
        }
        Ok(Response::new(export))
    }
}
