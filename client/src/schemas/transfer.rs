//! Copying a whole registry. Invariant: ids and version numbers stay as they are, so records
//! that were written against one registry can be read against the other.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::v1::{self, configure_schemas_request::Change};
use serde::{Deserialize, Serialize};

use super::{Schema, SchemaSettings, SubjectVersion};
use crate::{Client, Error};

/// A whole registry, as of one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RegistryExport {
    /// By id.
    pub schemas: BTreeMap<u32, Schema>,
    /// Soft-deleted ones included.
    pub versions: Vec<SubjectVersion>,
    /// What is set on the whole registry.
    pub global: SchemaSettings,
    /// What is set on subjects.
    pub subjects: BTreeMap<String, SchemaSettings>,
    /// The highest id that was ever given out.
    pub last_id: u32,
}

impl RegistryExport {
    /// Whether the registry had never been used.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The versions with their schemas, each after those that it refers to.
    fn in_order(&self) -> Result<Vec<(&SubjectVersion, &Schema)>, Error> {
        let (mut ordered, mut placed) = (Vec::new(), BTreeSet::new());
        let mut waiting: Vec<_> = self.versions.iter().collect();
        while let Some(SubjectVersion { subject, version, .. }) = waiting.first().copied() {
            let count = waiting.len();
            waiting.retain(|&next| {
                let is_ready = |schema: &&Schema| {
                    schema.references.iter().all(|it| placed.contains(&(&it.subject, it.version)))
                };
                let Some(schema) = self.schemas.get(&next.id).filter(is_ready) else { return true };
                placed.insert((&next.subject, next.version));
                ordered.push((next, schema));
                false
            });
            if waiting.len() == count {
                return Err(Error::InvalidInput(format!(
                    "the export lacks the schema of version {version} of {subject:?}, or a reference"
                )));
            }
        }
        Ok(ordered)
    }
}

impl Client {
    /// The whole registry. Refused unless the caller may read all of it.
    pub async fn export_schemas(&self) -> Result<RegistryExport, Error> {
        let exported = self.hold(|connection, timeout_ms| async move {
            connection.schemas().export_schemas(v1::ExportSchemasRequest { timeout_ms }).await
        });
        let v1::ExportSchemasResponse { schemas, versions, global, subjects, last_id } =
            exported.await?.into_inner();
        Ok(RegistryExport {
            schemas: schemas.into_iter().map(|(id, it)| (id, Schema::from_wire(it))).collect(),
            versions: versions.into_iter().map(SubjectVersion::from_wire).collect(),
            global: SchemaSettings::from_wire(global.unwrap_or_default()),
            subjects: subjects
                .into_iter()
                .map(|(s, it)| (s, SchemaSettings::from_wire(it)))
                .collect(),
            last_id,
        })
    }

    /// Adds an export's versions and settings to this registry. It is refused at the first id or
    /// version that means something else here; what came before stays. Safe to repeat.
    ///
    /// The registry is in `IMPORT` mode meanwhile, and stays so if this is interrupted.
    pub async fn import_schemas(&self, export: &RegistryExport) -> Result<(), Error> {
        let versions = export.in_order()?;
        if export.is_empty() {
            return Ok(());
        }
        let set_mode = |mode: Option<String>| {
            let set = |mode| Change::Set(v1::SchemaSettings { mode: Some(mode), ..<_>::default() });
            self.change_registry(None, mode.map_or(Change::ResetMode(true), set), true)
        };
        let former_mode = self.schema_settings(None).await?.mode;
        set_mode(Some("IMPORT".to_owned())).await?;
        let imported = async {
            // First, since a reservation may reach higher than an import.
            if export.last_id > 0 {
                self.change_registry(None, Change::ReserveIds(export.last_id), false).await?;
            }
            for (&SubjectVersion { ref subject, version, id, deleted, .. }, schema) in versions {
                let place = v1::SchemaPlace { id, version: Some(version), deleted };
                self.add_schema(subject, schema, Some(place)).await?;
            }
            for (subject, settings) in &export.subjects {
                self.configure_schemas(Some(subject), settings, true).await?;
            }
            self.configure_schemas(None, &export.global, true).await
        };
        match imported.await {
            Ok(()) => set_mode(export.global.mode.clone()).await,
            Err(error) => {
                drop(set_mode(former_mode).await);
                Err(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_comes_after_its_references_and_a_missing_one_is_an_error() {
        let version = |subject: &str, id| SubjectVersion {
            subject: subject.into(),
            version: 1,
            id,
            format: "AVRO".into(),
            deleted: false,
        };
        let schemas = [(1, Schema::avro("").reference("B", "b", Some(1))), (2, Schema::avro(""))];
        let versions = vec![version("a", 1), version("b", 2)];
        let mut export = RegistryExport { schemas: schemas.into(), versions, ..<_>::default() };
        let ids: Vec<_> = export.in_order().unwrap().iter().map(|(it, _)| it.id).collect();
        assert_eq!(ids, [2, 1]);
        export.versions.pop();
        assert!(matches!(export.in_order(), Err(Error::InvalidInput(_))));
    }
}
