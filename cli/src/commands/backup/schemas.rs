//! The schema registry's part of a backup.
//!
//! Invariant: a restore changes no setting that the registry has already.

use anyhow::Result;
use asof_client::{Client, RegistryExport};

use super::files::{Archive, Draft, Sum};
use crate::{failure::Failure, output::say};

const FILE: &str = "schemas.json";

/// Also says how many schemas there are.
pub async fn save(client: &Client, draft: &Draft) -> Result<(u64, Sum), Failure> {
    let export = client.export_schemas().await?;
    let text = serde_json::to_vec_pretty(&export).map_err(Failure::other)?;
    Ok((export.schemas.len() as u64, draft.write(FILE, &text)?))
}

pub fn read(archive: &Archive) -> Result<RegistryExport> {
    archive.read(FILE, |bytes| Ok(serde_json::from_slice(bytes)?))
}

/// Says how many schemas were new to the registry. One in use is left alone, unless `may_merge`.
pub async fn restore(
    client: &Client,
    mut export: RegistryExport,
    may_merge: bool,
) -> Result<u64, Failure> {
    if export.is_empty() {
        return Ok(0);
    }
    let present = client.export_schemas().await?;
    if present == export {
        return Ok(0);
    } else if !may_merge && is_in_use(&present, &export) {
        say("Skipping the schemas, since the registry is in use. --with-schemas adds them all.");
        return Ok(0);
    }
    let added = export.schemas.keys().filter(|&id| !present.schemas.contains_key(id)).count();
    let (kept, global) = (present.global, &mut export.global);
    global.level = kept.level.or(global.level.take());
    global.normalize = kept.normalize.or(global.normalize);
    // An import that was interrupted leaves this mode behind.
    global.mode = kept.mode.filter(|mode| mode != "IMPORT").or(global.mode.take());
    export.subjects.extend(present.subjects);
    client.import_schemas(&export).await.map_err(|error| {
        Failure::from(error).note("No topic was touched. --no-schemas leaves the schemas out.")
    })?;
    Ok(added as u64)
}

/// Whether the registry holds anything but an interrupted import of `export`.
fn is_in_use(present: &RegistryExport, export: &RegistryExport) -> bool {
    let is_interrupted = present.global.mode.as_deref() == Some("IMPORT")
        && present.schemas.iter().all(|(id, schema)| export.schemas.get(id) == Some(schema));
    !is_interrupted && !present.is_empty()
}
