//! Where the metadata group's rows are kept for queries.
//!
//! A view is never the truth. sled's flush does not promise a sync, so whatever an earlier
//! run left is in doubt: each start begins with an empty view, and fills it from the group's
//! checkpoint and log.

use std::{collections::BTreeMap, fs, io, path::Path};

use bytes::Bytes;
use parking_lot::RwLock;

const CACHE_BYTES: u64 = 16 << 20;

/// A sorted table of keys and values.
pub struct View(Rows);

enum Rows {
    Sled(sled::Db),
    Memory(RwLock<BTreeMap<Bytes, Bytes>>),
}

/// A row to write, or with no value, to remove.
pub(super) type Change = (Bytes, Option<Bytes>);

impl View {
    /// An empty view in the directory `path`, whose contents are discarded.
    pub fn on_disk(path: &Path) -> io::Result<Self> {
        match fs::remove_dir_all(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let config = sled::Config::new().path(path).temporary(true);
        Ok(Self(Rows::Sled(config.cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?)))
    }

    /// An empty view that needs no disk and no threads.
    pub fn in_memory() -> Self {
        Self(Rows::Memory(RwLock::default()))
    }

    pub(super) fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(match &self.0 {
            Rows::Sled(db) => db.get(key)?.map(Bytes::from_owner),
            Rows::Memory(rows) => rows.read().get(key).cloned(),
        })
    }

    pub(super) fn scan(&self, prefix: &[u8]) -> io::Result<Vec<(Bytes, Bytes)>> {
        match &self.0 {
            Rows::Sled(db) => (db.scan_prefix(prefix))
                .map(|row| row.map(|(k, v)| (Bytes::from_owner(k), Bytes::from_owner(v))))
                .map(|row| row.map_err(io::Error::from))
                .collect(),
            Rows::Memory(rows) => Ok((rows.read().range(Bytes::copy_from_slice(prefix)..))
                .take_while(|(key, _)| key.starts_with(prefix))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect()),
        }
    }

    /// Makes all the changes or none.
    pub(super) fn write(&self, changes: Vec<Change>) -> io::Result<()> {
        match &self.0 {
            Rows::Sled(db) => {
                let mut batch = sled::Batch::default();
                for (key, value) in changes {
                    match value {
                        Some(value) => batch.insert(&*key, &*value),
                        None => batch.remove(&*key),
                    }
                }
                db.apply_batch(batch)?;
            }
            Rows::Memory(rows) => {
                let mut rows = rows.write();
                for (key, value) in changes {
                    match value {
                        Some(value) => rows.insert(key, value),
                        None => rows.remove(&key),
                    };
                }
            }
        }
        Ok(())
    }
}
