//! The schema registry's part of the metadata group, of which every node has a replica.
//!
//! Invariant: applying a command parses no schema. Parsing happens off the runtime's workers,
//! a few at a time, and its results are only a cache.

mod contract;
mod parsed;
mod validators;

use std::{io, sync::Arc};

use asof_registry::{
    Schema,
    store::{Change, Error, Outcome, Store},
};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

pub(crate) use self::contract::{Contract, VALIDATION};
use self::{parsed::Parsed, validators::Validators};

/// Requests that may be parsing or comparing schemas at once.
const PARSERS: usize = 2;

pub(crate) struct Registry {
    store: RwLock<Store>,
    parsed: Mutex<Parsed>,
    pub parsers: Arc<Semaphore>,
    pub validators: Validators,
}

impl Default for Registry {
    fn default() -> Self {
        Self {
            store: RwLock::default(),
            parsed: Mutex::default(),
            parsers: Arc::new(Semaphore::new(PARSERS)),
            validators: Validators::default(),
        }
    }
}

impl Registry {
    /// Asks this node's replica, which may be behind.
    pub(crate) fn read<T>(&self, question: impl FnOnce(&Store) -> T) -> T {
        question(&self.store.read())
    }

    /// Applies an encoded change, and returns its encoded outcome.
    pub(crate) fn apply(&self, command: &[u8]) -> io::Result<Bytes> {
        let (change, limits) = Change::decode(command).map_err(io::Error::other)?;
        Ok(Outcome::encode(self.store.write().apply(&change, limits)).into())
    }

    pub(crate) fn save(&self) -> Bytes {
        self.store.read().save().into()
    }

    /// Reads a saved state, and returns the step that puts it in place.
    pub(crate) fn load(&self, saved: &[u8]) -> io::Result<impl FnOnce() + use<'_>> {
        let store = Store::load(saved).map_err(io::Error::other)?;
        Ok(|| *self.store.write() = store)
    }

    /// The schema that has this id. If it is not cached, this blocks while it is parsed.
    pub(crate) fn schema(&self, id: u32) -> Result<Schema, Error> {
        if let Some(schema) = self.parsed.lock().get(id) {
            return Ok(schema);
        }
        let (definition, closure) = self.read(|store| {
            let definition = store.definition(id)?.clone();
            store.closure(&definition.links).map(|closure| (definition, closure))
        })?;
        let schema = closure.parse(definition.format, &definition.text)?;
        self.parsed.lock().put(id, schema.clone(), definition.text.len() + closure.text_bytes());
        Ok(schema)
    }
}
