//! The steps of an import, over all its partitions.
//!
//! Invariant: a copy takes nothing but its source's records until it is opened, which is the last
//! step and cannot be undone. No topic is touched that another source or a client has made.

use std::{collections::BTreeMap, rc::Rc};

use asof_client::{Client, NewTopic, Offset, Pointer, Topic};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    partition::Partition,
    settings::Settings,
    source::{Edge, Source, SourceGroup, SourceTopic},
};
use crate::{
    failure::Failure,
    output::{counting_bar, say},
};

const CONCURRENT_PARTITIONS: usize = 8;

pub struct Transfer {
    pub source: Source,
    pub client: Client,
    /// The source's topics, as they were at the start.
    pub found: Vec<SourceTopic>,
    /// The copies that are not open yet.
    pub topics: Vec<Rc<Topic>>,
    pub partitions: Vec<Partition>,
}

impl Transfer {
    /// Makes the copies, or finds those of an earlier run. `adjust` has the last word on each.
    pub async fn begin(
        (source, found): (Source, Vec<SourceTopic>),
        client: Client,
        adjust: impl Fn(NewTopic) -> NewTopic,
    ) -> Result<Self, Failure> {
        let existing = client.list_topics().await?;
        let existing: BTreeMap<_, _> = existing.iter().map(|topic| (&topic.name, topic)).collect();
        let is_taken = |it: &&SourceTopic| {
            existing
                .get(&it.name)
                .is_some_and(|copy| copy.restored_from.as_ref() != Some(&it.identity))
        };
        let taken: Vec<_> = found.iter().filter(is_taken).map(|topic| &topic.name).collect();
        if !taken.is_empty() {
            return Err(Failure::refused(format!(
                "these topics exist, and are no copies of Kafka's: {taken:?}"
            ))
            .note("Nothing was imported. Choose the others with --topic, or delete these."));
        }
        let (mut topics, mut partitions) = (Vec::new(), Vec::new());
        for original in &found {
            let (name, earlier) = (&original.name, existing.get(&original.name));
            if earlier.is_some_and(|copy| !copy.is_restoring) {
                say(format_args!("Skipping {name}, whose import is finished."));
                continue;
            }
            let Settings { carried, left, is_compacted } =
                Settings::of(source.settings(name).await?);
            if earlier.is_none() && !left.is_empty() {
                say(format_args!(
                    "warning: these settings of {name} are not carried over: {left:?}"
                ));
            }
            let plan = NewTopic::new(name).partitions(original.partitions);
            let plan =
                adjust(carried.into_iter().fold(plan, |plan, (key, value)| plan.set(key, value)));
            let begun = client.begin_restore(plan, &original.identity, false).await;
            let topic = Rc::new(
                begun.map_err(|error| Failure::from(error).note(format!("That was {name}.")))?,
            );
            if topic.partitions != original.partitions {
                return Err(changed(name));
            }
            partitions.extend((0..topic.partitions).map(|number| Partition {
                topic: topic.clone(),
                number,
                is_compacted,
                end: Offset(0),
                verified: Offset(0),
                copied: 0,
            }));
            topics.push(topic);
        }
        let mut transfer = Self { source, client, found, topics, partitions };
        transfer.locate().await?;
        // A copy that is ahead of its source is found here, and not by a fetch that waits.
        transfer.lagging().await?;
        Ok(transfer)
    }

    /// Has each new copy start where its source does, and learns how far each has got.
    async fn locate(&mut self) -> Result<(), Failure> {
        let (starts, client) = (self.edges(Edge::Start).await?, &self.client);
        let each = stream::iter(self.partitions.iter_mut().zip(starts)).map(Ok);
        each.try_for_each_concurrent(CONCURRENT_PARTITIONS, async |(partition, start)| {
            partition.end =
                client.fill(&partition.topic, partition.number, start, <_>::default()).await?;
            partition.verified = start;
            Ok(())
        })
        .await
    }

    async fn edges(&self, edge: Edge) -> Result<Vec<Offset>, Failure> {
        let places: Vec<_> = self.partitions.iter().map(Partition::place).collect();
        self.source.edges(&places, edge).await
    }

    /// Copies what the source has committed by now. Says which partitions had any.
    pub async fn copy(&mut self) -> Result<Vec<usize>, Failure> {
        let now = self.source.topics().await?;
        if let Some(old) = self.found.iter().find(|old| !now.contains(old)) {
            return Err(changed(&old.name));
        }
        let (ends, source, client) =
            (self.edges(Edge::StableEnd).await?, &self.source, &self.client);
        let all = self.partitions.iter_mut().zip(ends).enumerate();
        let (moved, work): (Vec<_>, Vec<_>) =
            all.filter(|(_, (partition, end))| partition.end < *end).unzip();
        let bar = counting_bar(
            "Copying",
            work.iter().map(|(partition, end)| end.0 - partition.end.0).sum(),
            "offsets",
        );
        let copy = async |(partition, end): (&mut Partition, _)| {
            partition.copy(source, client, end, &bar).await
        };
        stream::iter(work).map(Ok).try_for_each_concurrent(CONCURRENT_PARTITIONS, copy).await?;
        Ok(moved)
    }

    pub async fn verify(&mut self) -> Result<(), Failure> {
        let (source, client) = (&self.source, &self.client);
        let left = self.partitions.iter().map(|it| it.end.0.saturating_sub(it.verified.0));
        let bar = &counting_bar("Verifying", left.sum(), "offsets");
        let each = stream::iter(&mut self.partitions).map(Ok);
        each.try_for_each_concurrent(CONCURRENT_PARTITIONS, |it| it.verify(source, client, bar))
            .await
    }

    /// The groups that have positions in the copies.
    pub async fn groups(&self, names: &[String]) -> Result<Vec<SourceGroup>, Failure> {
        let mut groups = self.source.groups(names).await?;
        for group in &mut groups {
            group.positions.retain(|at| self.topics.iter().any(|topic| topic.name == at.topic));
        }
        groups.retain(|group| !group.positions.is_empty());
        Ok(groups)
    }

    /// A partition whose source has more than the copy, committed or not.
    pub async fn lagging(&self) -> Result<Option<&Partition>, Failure> {
        let mut lagging = None;
        for (partition, end) in self.partitions.iter().zip(self.edges(Edge::End).await?) {
            if end < partition.end {
                return Err(partition.diverged(format!(
                    "Kafka's log ends at {end}, and the copy at {}",
                    partition.end
                )));
            }
            lagging = lagging.or((end > partition.end).then_some(partition));
        }
        Ok(lagging)
    }

    /// Gives a group its positions, and returns them.
    pub async fn move_group(&self, group: SourceGroup) -> Result<Vec<Pointer>, Failure> {
        let copies: BTreeMap<_, _> = self.partitions.iter().map(|it| (it.place(), it)).collect();
        let pointers = group.positions.into_iter().filter_map(|at| {
            let copy = copies.get(&(at.topic.as_str(), at.partition)).copied()?;
            let pointer = Pointer::new(&copy.topic, at.partition, at.offset.min(copy.end));
            Some(pointer.metadata(at.metadata))
        });
        let (name, pointers) = (&group.name, pointers.collect::<Vec<_>>());
        let in_use =
            format!("The group {name:?} must not be used on Asof before the import is finished.");
        let moved = self.client.advance_group(name, &pointers).await;
        moved.map_err(|error| Failure::from(error).note(&in_use))?;
        let stored = self.client.group_pointers(name).await?;
        match pointers.iter().find(|pointer| !stored.contains(pointer)) {
            None => Ok(pointers),
            Some(Pointer { topic, partition, offset, .. }) => Err(Failure::refused(format!(
                "the group {name:?} is past offset {offset} of {topic}/{partition} here; move it back with `asof group seek`"
            ))
            .note(in_use)),
        }
    }

    /// Puts the copies' settings in force, and lets clients write to them.
    pub async fn open(&self) -> Result<(), Failure> {
        for topic in &self.topics {
            self.client.finish_restore(topic).await?;
        }
        Ok(())
    }
}

fn changed(name: &str) -> Failure {
    Failure::other(format!("Kafka's topic {name} has been made anew, or has got more partitions"))
        .note("Delete the copy with `asof topic delete`, and import it again.")
}
