//! What a topic with `schema.validation` demands of a batch, judged by this node's replica of
//! the registry. Keys are not checked, and a null value always passes.

use std::{collections::BTreeMap, sync::Arc};

use asof_proto::v1::{Reason, RecordFault, Refusal};
use asof_registry::{Schema, unframe};
use tokio::time::Instant;

use super::Registry;
use crate::{call::quoted, wire::TopicRecord};

/// The setting's name, and its values with the default first.
pub(crate) const VALIDATION: (&str, &[&str]) = ("schema.validation", &["none", "id", "payload"]);
/// The records after this many bad ones are not looked at.
const MAX_FAULTS: usize = 8;
/// Several values of this size are checked between two looks at the clock.
const SMALL_BYTES: usize = 1 << 10;
/// A batch that names many schemas must not hold them all in memory.
const HELD_SCHEMAS: usize = 4;

/// The judgement of one batch.
pub(crate) struct Contract {
    registry: Arc<Registry>,
    subject: String,
    /// If so, judging may take long and belongs on a thread of its own.
    pub reads_payloads: bool,
    /// No payload is read after this, since its sender has given up.
    until: Instant,
    is_late: bool,
    /// The ids that were met and are the subject's, with their schemas if payloads are read.
    accepted: BTreeMap<u32, Option<Schema>>,
    /// Each with its id if that is all that is wrong: this node may just be behind.
    faults: Vec<(RecordFault, Option<u32>)>,
}

impl Contract {
    /// `None` if the topic takes any record.
    pub(crate) fn of(
        topic: &TopicRecord,
        registry: &Arc<Registry>,
        until: Instant,
    ) -> Option<Self> {
        let (name, values) = VALIDATION;
        let value = topic.settings.get(name).filter(|value| *value != values[0])?;
        Some(Self {
            registry: registry.clone(),
            subject: format!("{}-value", topic.name),
            reads_payloads: value != values[1],
            until,
            is_late: false,
            accepted: BTreeMap::new(),
            faults: Vec::new(),
        })
    }

    /// Judges the batch's next record.
    pub(crate) fn judge(&mut self, index: u32, key: Option<&[u8]>, value: Option<&[u8]>) {
        let is_due = index.is_multiple_of(8) || value.is_some_and(|it| it.len() > SMALL_BYTES);
        self.is_late |= self.reads_payloads && is_due && Instant::now() > self.until;
        let Some(value) = value.filter(|_| !self.is_late && self.faults.len() < MAX_FAULTS) else {
            return;
        };
        if let Err((cause, stranger)) = self.check(value) {
            let key = key.map(|key| quoted(&String::from_utf8_lossy(&key[..key.len().min(260)])));
            let key = key.map_or_else(String::new, |key| format!(", key {key}"));
            let message = format!("the record at index {index} of its batch{key}: {cause}");
            self.faults.push((RecordFault { index, message }, stranger));
        }
    }

    fn check(&mut self, value: &[u8]) -> Result<(), (String, Option<u32>)> {
        let (id, body) = unframe(value).map_err(|error| (error.to_string(), None))?;
        let schema = match self.accepted.get(&id) {
            Some(schema) => schema,
            None if !self.is_live(id) => {
                let subject = &self.subject;
                return Err((
                    format!("schema {id} is not a live version of {subject:?}"),
                    Some(id),
                ));
            }
            None => {
                let schema = self.reads_payloads.then(|| self.registry.schema(id)).transpose();
                let schema = schema.map_err(|error| (error.message, None))?;
                if schema.is_some() && self.accepted.len() >= HELD_SCHEMAS {
                    self.accepted.clear();
                }
                self.accepted.entry(id).or_insert(schema)
            }
        };
        let checked = schema.as_ref().map_or(Ok(()), |schema| schema.validate(body));
        checked.map_err(|error| (format!("it does not match schema {id}: {error}"), None))
    }

    fn is_live(&self, id: u32) -> bool {
        self.registry.read(|store| store.is_live(&self.subject, id))
    }

    /// Whether the batch failed only for ids that this node does not know the subject to have.
    pub(crate) fn is_in_doubt(&self) -> bool {
        !self.faults.is_empty() && self.faults.iter().all(|(_, stranger)| stranger.is_some())
    }

    /// Whether any of those ids has become known since. If so, the judgement starts again.
    pub(crate) fn reopen(&mut self) -> bool {
        let has_learned = self.faults.iter().filter_map(|(_, id)| *id).any(|id| self.is_live(id));
        if has_learned {
            self.faults.clear();
        }
        has_learned
    }

    /// The verdict. Unless this node `is_current`, it blames no record for an unknown id.
    pub(crate) fn conclude(self, topic: &str, is_current: bool) -> Result<(), Refusal> {
        let certain = self.faults.into_iter().filter(|(_, id)| is_current || id.is_none());
        let faults: Vec<_> = certain.map(|(fault, _)| fault).collect();
        let Some(first) = faults.first() else {
            let late = || Refusal::new(Reason::Busy, "the batch could not be validated in time");
            return if self.is_late { Err(late()) } else { Ok(()) };
        };
        let message = format!("{topic:?} has schema.validation, and refused {}", first.message);
        Err(Refusal { faults, ..Refusal::new(Reason::SchemaViolation, message) })
    }
}
