//! A topic that is being restored. No I/O but the view's.
//!
//! Invariant: a topic is restoring only from its creation, and only until it is finished. Its
//! settings wait until then, so nothing mirrors, trims or validates what is put back, and no
//! source can deliver to a trail that is half there.

use std::io;

use asof_proto::v1::Refusal;

use super::{Catalog, Decision, put, topic::unknown_topic, topic_key};
use crate::{
    call::invalid,
    wire::{FinishRestore, TopicRecord},
};

impl TopicRecord {
    pub(crate) fn is_restoring(&self) -> bool {
        self.awaited.is_some()
    }

    /// Refuses whatever must wait for a restore to finish.
    pub(crate) fn check_not_restoring(&self) -> Result<(), Refusal> {
        match self.is_restoring() {
            false => Ok(()),
            true => Err(invalid(format!(
                "{:?} is being restored; let `asof restore` or `asof import` finish, run it again, or \
                 delete the topic",
                self.name
            ))),
        }
    }

    /// The topic as it will be once it is finished.
    pub(crate) fn finished(mut self) -> Self {
        if let Some(awaited) = self.awaited.take() {
            (self.settings, self.is_trail) = (awaited.settings, awaited.is_trail);
        }
        self
    }
}

impl Catalog {
    pub(super) fn finish_restore(&self, target: &FinishRestore) -> io::Result<Decision> {
        match self.topic(&target.name)?.filter(|topic| topic.id == target.id) {
            None => Ok(Err(unknown_topic(&target.name))),
            Some(topic) if !topic.is_restoring() => Ok(Ok((Some(topic), Vec::new()))),
            Some(topic) => {
                let mut topic = topic.finished();
                topic.revision += 1;
                let changes = vec![put(topic_key(&topic.name), &topic)];
                self.with_audit(Ok((Some(topic), changes)))
            }
        }
    }
}
