//! The changes that wait for the writer.
//!
//! Invariant: every item's callback is called once, and never under a lock.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use crate::error::duplicate;
use crate::live::{Group, Ticket};
use crate::record::{Change, Garbage, Record};
use crate::types::Done;

pub(crate) type FailureHandler = Box<dyn Fn(&io::Error) + Send + Sync>;

/// One step of the writer's work.
#[derive(Default)]
pub(crate) struct Item {
    pub record: Option<Record>,
    pub group: Option<Arc<Group>>,
    /// For an appended entry.
    pub ticket: Ticket,
    /// A body that is to follow the frame's descriptors.
    pub body: Option<Bytes>,
    pub done: Option<Done>,
    /// Why `done` is to be told that nothing was changed.
    pub refusal: Option<io::Error>,
}

impl Item {
    pub fn change(group: &Arc<Group>, change: Change) -> Self {
        let record = Some(Record::Change(group.id, change));
        Self { record, group: Some(group.clone()), ..Self::default() }
    }

    /// Changes nothing, and is done when everything before it is.
    pub fn barrier(done: Done) -> Self {
        Self { done: Some(done), ..Self::default() }
    }

    pub fn refused(kind: io::ErrorKind, reason: String, done: Done) -> Self {
        Self { refusal: Some(io::Error::new(kind, reason)), ..Self::barrier(done) }
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.record.as_ref().map_or(0, |record| record.frame_bytes() + record.direct_bytes()) as u64
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    pub items: VecDeque<Item>,
    /// Files that durable records have dropped.
    pub garbage: VecDeque<(Arc<Group>, Garbage)>,
    pub checkpoint_wanted: bool,
    pub journal_lost: bool,
    /// Whether the threads have been asked to end.
    pub stopping: bool,
    /// Whether nobody will take another item.
    pub closed: bool,
    pub failure: Option<io::Error>,
    pub on_failure: Option<FailureHandler>,
    pub waker: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Queue {
    /// What to tell a change that will never be written.
    pub fn error(&self) -> io::Error {
        let closed = || io::Error::new(io::ErrorKind::BrokenPipe, "the store is closed");
        self.failure.as_ref().map_or_else(closed, duplicate)
    }
}

/// The part of a submission that must wait until the caller has released its locks.
#[must_use]
pub(crate) enum Submitted {
    Queued(Option<Arc<dyn Fn() + Send + Sync>>),
    Closed(Vec<Item>, io::Error),
}

impl Submitted {
    pub fn finish(self) {
        match self {
            Self::Queued(waker) => waker.iter().for_each(|wake| wake()),
            Self::Closed(items, error) => {
                let waiting = items.into_iter().filter_map(|item| item.done);
                waiting.for_each(|done| done(Err(duplicate(&error))));
            }
        }
    }
}
