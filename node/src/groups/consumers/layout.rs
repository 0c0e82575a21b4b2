//! The topics that a group subscribes to, as far as any of its coordinators has known them.
//!
//! Invariant: a layout never goes back. A coordinator's catalog may be behind its predecessor's,
//! so a topic that it lacks is dropped only once it is known to be deleted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use asof_proto::{TopicId, consumer};
use bytes::Bytes;

use crate::{
    catalog::Catalog,
    groups::{ledger::Key, limits::ITEM_BYTES},
    wire::{Layout, TopicShape},
};

/// Which topics there are.
pub(in crate::groups) trait Directory {
    /// Changes whenever a topic does, or anyone's right to one.
    fn version(&self) -> u64;
    fn shape(&self, name: &str) -> Option<TopicShape>;
    fn has_deleted(&self, topic: TopicId) -> bool;
}

impl Directory for Option<Arc<Catalog>> {
    fn version(&self) -> u64 {
        self.as_ref().map_or(0, |catalog| *catalog.version.borrow())
    }

    fn shape(&self, name: &str) -> Option<TopicShape> {
        let topic = self.as_ref()?.topic(name).ok()?;
        let topic = topic.filter(|topic| TopicId(topic.id) >= TopicId::FIRST)?;
        Some(TopicShape { id: topic.id, partitions: topic.partitions })
    }

    fn has_deleted(&self, topic: TopicId) -> bool {
        self.as_ref().is_some_and(|catalog| catalog.is_deleted(topic).unwrap_or(false))
    }
}

impl TopicShape {
    fn weight(&self, name: &str) -> usize {
        name.len() + ITEM_BYTES * (1 + self.partitions as usize)
    }
}

impl Layout {
    pub(super) fn revised(&self, names: BTreeSet<&str>, directory: &dyn Directory) -> Self {
        let latest = |name: &str| {
            let known = self.topics.get(name).filter(|it| !directory.has_deleted(TopicId(it.id)));
            let shapes = known.copied().into_iter().chain(directory.shape(name));
            Some((name.to_owned(), shapes.max_by_key(|shape| (shape.id, shape.partitions))?))
        };
        Self { topics: names.into_iter().filter_map(latest).collect() }
    }

    pub(super) fn weight(&self) -> usize {
        self.topics.iter().map(|(name, shape)| shape.weight(name)).sum()
    }

    /// What `next` adds. What it drops frees nothing until members have given it up.
    pub(super) fn growth_to(&self, next: &Self) -> usize {
        let growth = |(name, shape): (&String, &TopicShape)| {
            let old = self.topics.get(name).filter(|old| old.id == shape.id);
            shape.weight(name).saturating_sub(old.map_or(0, |old| old.weight(name)))
        };
        next.topics.iter().map(growth).sum()
    }

    /// How many partitions each of these topics has, if it exists.
    pub(super) fn sizes<'a>(&self, names: impl Iterator<Item = &'a str>) -> BTreeMap<TopicId, u32> {
        let shapes = names.filter_map(|name| self.topics.get(name));
        shapes.map(|shape| (TopicId(shape.id), shape.partitions)).collect()
    }

    /// The partitions of `assignment` that are in the layout.
    pub(super) fn keys(&self, assignment: &consumer::Assignment) -> BTreeSet<Key> {
        let known = assignment.iter().filter_map(|(name, it)| Some((self.topics.get(name)?, it)));
        let keys = known.flat_map(|(shape, partitions)| {
            partitions.range(..shape.partitions).map(|&partition| (TopicId(shape.id), partition))
        });
        keys.collect()
    }

    pub(super) fn names(&self) -> Names<'_> {
        Names(self.topics.iter().map(|(name, shape)| (TopicId(shape.id), name)).collect())
    }
}

pub(super) struct Names<'a>(BTreeMap<TopicId, &'a String>);

impl Names<'_> {
    /// These partitions as a classic assignment, but for those of topics that are not named.
    pub(super) fn encode<'k>(&self, keys: impl Iterator<Item = &'k Key>) -> Bytes {
        let mut assignment = consumer::Assignment::new();
        for (topic, partition) in keys {
            if let Some(&name) = self.0.get(topic) {
                assignment.entry(name.clone()).or_default().insert(*partition);
            }
        }
        consumer::encode_assignment(&assignment)
    }
}
