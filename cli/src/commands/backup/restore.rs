//! `asof restore`.
//!
//! Invariant: nothing is written before every file has been verified and every name found free,
//! and then only to topics that this backup creates. Each step asks the cluster how far it has
//! come, so an interrupted restore carries on when it is run again.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use asof_client::{Client, NewTopic, Offset, Pointer, Topic};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tokio::task::block_in_place;

use super::{
    CONCURRENT_PARTITIONS,
    files::{Archive, BatchFile},
    manifest::{self, Manifest, SavedPointer, SavedTopic, Span, records_file},
    report, report_records, schemas,
};
use crate::{
    commands::Connection,
    failure::Failure,
    output::{counting_bar, say},
};

/// A request takes no more batches once it is this large.
const REQUEST_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Records get their old offsets, and schemas their old ids. A topic that exists is never touched. \
If a restore is interrupted, run it again: its topics take no writes until it has finished.

Examples:
  asof restore /backups/monday --check
  asof restore /backups/monday
  asof restore /backups/monday --topic orders --replicas 1")]
pub struct Restore {
    /// A directory that `asof backup` wrote
    dir: PathBuf,

    /// Only verify the backup. Needs no cluster
    #[arg(long)]
    check: bool,

    /// Only this topic, and its audit trail if the cluster lacks that. May be repeated
    #[arg(long = "topic", value_name = "NAME")]
    topics: Vec<String>,

    /// Give every topic this many replicas [default: as many as it had]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,

    /// Leave the schemas out
    #[arg(long)]
    no_schemas: bool,

    /// With --topic, add all of the backup's schemas even to a registry that is in use
    #[arg(long, conflicts_with = "no_schemas")]
    with_schemas: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Restore {
    pub async fn run(self) -> Result<(), Failure> {
        let archive = Archive::open(&self.dir)?;
        let mut manifest = archive.read(manifest::FILE, Manifest::parse)?;
        let client = self.connection.client()?;
        let existing = if self.check { Vec::new() } else { client.list_topics().await? };
        self.narrow(&mut manifest, &existing)?;
        expect_free(&manifest, &existing)?;
        skip_finished(&client, &mut manifest, &existing).await?;
        let schemas = (!self.no_schemas).then(|| schemas::read(&archive)).transpose()?;
        block_in_place(|| verify(&archive, &manifest))?;
        if self.check {
            return report("Verified", &manifest, self.connection.json);
        }
        self.expect_enough_nodes(&client, &manifest).await?;
        if let Some(schemas) = schemas {
            let may_merge = self.with_schemas || self.topics.is_empty();
            manifest.schemas = schemas::restore(&client, schemas, may_merge).await?;
        }
        let written =
            self.restore_topics(&client, &archive, &manifest).await.map_err(|failure| {
                failure.note("The restore is unfinished. The same command carries on from here.")
            })?;
        report_records("Restored", &manifest, written, self.connection.json)
    }

    fn narrow(&self, manifest: &mut Manifest, existing: &[Topic]) -> Result<(), Failure> {
        if self.no_schemas {
            manifest.schemas = 0;
        }
        let mut names = BTreeSet::new();
        for name in &self.topics {
            let topic = manifest.topics.iter().find(|topic| topic.name == *name);
            let missing = || Failure::usage(format!("the backup has no topic {name:?}"));
            let trail = manifest::needed_trail(&topic.ok_or_else(missing)?.settings);
            let is_live = |trail: &str| existing.iter().any(|it| it.name == trail && it.is_trail);
            names.extend(trail.filter(|&trail| !is_live(trail)).map(str::to_owned));
            names.insert(name.clone());
        }
        if !names.is_empty() {
            manifest.keep(&names);
        }
        Ok(())
    }

    async fn expect_enough_nodes(
        &self,
        client: &Client,
        manifest: &Manifest,
    ) -> Result<(), Failure> {
        let nodes = client.status().await?.nodes.len();
        let most =
            manifest.topics.iter().map(|topic| self.replicas.unwrap_or(topic.replicas)).max();
        match most.filter(|&most| most as usize > nodes) {
            None => Ok(()),
            Some(most) => Err(Failure::refused(format!(
                "{most} replicas need as many nodes, and the cluster has {nodes}; choose fewer \
                 with --replicas"
            ))),
        }
    }

    fn plan(&self, saved: &SavedTopic) -> NewTopic {
        let replicas = self.replicas.unwrap_or(saved.replicas);
        let partitions = u32::try_from(saved.partitions.len()).unwrap_or(u32::MAX);
        let topic = NewTopic::new(&saved.name).partitions(partitions).replicas(replicas);
        // It can be no more than a majority, and a commit takes one whatever it says.
        let applies = |name: &str| replicas >= saved.replicas || name != "min.insync.replicas";
        let settings = saved.settings.iter().filter(|(name, _)| applies(name));
        settings.fold(topic, |topic, (name, value)| topic.set(name, value))
    }

    /// Says how many records it wrote.
    async fn restore_topics(
        &self,
        client: &Client,
        archive: &Archive,
        manifest: &Manifest,
    ) -> Result<u64, Failure> {
        let mut unfinished = Vec::new();
        for saved in &manifest.topics {
            let topic =
                client.begin_restore(self.plan(saved), &manifest.id, saved.is_trail).await?;
            unfinished.extend(topic.is_restoring.then_some((saved, topic)));
        }
        let work: Vec<_> = (unfinished.iter())
            .flat_map(|(saved, topic)| saved.spans().map(move |part| (saved.id, topic, part)))
            .collect();
        let bar = counting_bar(
            "Restoring",
            work.iter().map(|(_, _, (_, span))| span.records()).sum(),
            "records",
        );
        let copy = async |(id, topic, (partition, span))| {
            let file = archive.batches(&records_file(id, partition))?;
            fill(client, topic, partition, span, file, &bar).await
        };
        let copies = stream::iter(work).map(copy).buffer_unordered(CONCURRENT_PARTITIONS);
        let written: Vec<u64> = copies.try_collect().await?;

        // Before retention begins, which may wait for groups.
        restore_groups(client, manifest, unfinished.iter().map(|(_, topic)| topic)).await?;
        // A source that finds no trail makes an empty one.
        unfinished.sort_by_key(|(saved, _)| !saved.is_trail);
        for (_, topic) in &unfinished {
            client.finish_restore(topic).await?;
        }
        Ok(written.iter().sum())
    }
}

fn expect_free(manifest: &Manifest, existing: &[Topic]) -> Result<(), Failure> {
    let names: BTreeSet<_> = manifest.topics.iter().map(|topic| &topic.name).collect();
    let others = existing.iter().filter(|topic| topic.restored_from.as_ref() != Some(&manifest.id));
    let taken: Vec<_> = others.map(|it| &it.name).filter(|name| names.contains(name)).collect();
    match taken.as_slice() {
        [] => Ok(()),
        taken => Err(Failure::refused(format!("these topics exist already: {taken:?}"))
            .note("Nothing was restored. Delete them, choose the others with --topic, or use a new cluster.")),
    }
}

/// Leaves out the topics that an earlier run finished, provided they still hold what it wrote.
async fn skip_finished(
    client: &Client,
    manifest: &mut Manifest,
    existing: &[Topic],
) -> Result<(), Failure> {
    let (mut skipped, mut rest) = (Vec::new(), BTreeSet::new());
    for SavedTopic { name, partitions, .. } in &manifest.topics {
        if !existing.iter().any(|topic| topic.name == *name && !topic.is_restoring) {
            rest.insert(name.clone());
            continue;
        }
        for (at, span) in client.offsets(name).await?.iter().zip(partitions) {
            if at.start.0.min(span.end) > span.start {
                let message = format!(
                    "{name:?} was restored before, but its partition {} now starts at {}, and the \
                     backup's at {}",
                    at.partition, at.start, span.start
                );
                return Err(Failure::refused(message).note(
                    "Nothing was restored. Delete the topic to have those records back, or choose \
                     the others with --topic.",
                ));
            }
        }
        skipped.push(name.clone());
    }
    if !skipped.is_empty() {
        say(format_args!(
            "Skipping topics that were restored from this backup before: {skipped:?}"
        ));
        manifest.keep(&rest);
    }
    Ok(())
}

fn verify(archive: &Archive, manifest: &Manifest) -> anyhow::Result<()> {
    let bar = counting_bar("Verifying", manifest.records(), "records");
    for topic in &manifest.topics {
        for (partition, span) in topic.spans() {
            archive.verify(&records_file(topic.id, partition), span, |count| bar.inc(count))?;
        }
    }
    Ok(())
}

/// Says how many records the partition lacked.
async fn fill(
    client: &Client,
    topic: &Topic,
    partition: u32,
    span: Span,
    mut file: BatchFile,
    bar: &ProgressBar,
) -> Result<u64, Failure> {
    let mut reached = Offset(span.start);
    let mut end = client.fill(topic, partition, reached, <_>::default()).await?;
    let lacked = span.end.saturating_sub(end.0.max(span.start));
    while end > reached || reached.0 < span.end {
        bar.inc(end.0.saturating_sub(reached.0));
        reached = end;
        let batches = block_in_place(|| gather(&mut file, end))?;
        if batches.is_empty() {
            break;
        }
        end = client.fill(topic, partition, end, batches.into()).await?;
    }
    match end.0 == span.end {
        true => Ok(lacked),
        false => Err(Failure::other(format!(
            "{}/{partition} ends at {end}, and the backup at {}; delete the topic",
            topic.name, span.end
        ))),
    }
}

/// A request's worth of batches from `next` on. None if no batch begins there.
fn gather(file: &mut BatchFile, mut next: Offset) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < REQUEST_BYTES
        && let Some(batch) = file.next()?
    {
        if batch.base_offset() == next {
            next = batch.end_offset();
            bytes.extend_from_slice(batch.bytes());
        }
    }
    Ok(bytes)
}

/// A pointer belongs to a topic's id, so those into a new topic replace none.
async fn restore_groups<'a>(
    client: &Client,
    manifest: &Manifest,
    topics: impl Iterator<Item = &'a Topic>,
) -> Result<(), Failure> {
    let topics: BTreeMap<_, _> = topics.map(|topic| (&topic.name, topic)).collect();
    let pointer = |saved: &SavedPointer| {
        let topic = topics.get(&saved.topic)?;
        Some(Pointer::new(topic, saved.partition, Offset(saved.offset)).metadata(&saved.metadata))
    };
    for group in &manifest.groups {
        let pointers: Vec<_> = group.pointers.iter().filter_map(pointer).collect();
        client.advance_group(&group.name, &pointers).await.map_err(|error| {
            let note = format!("The group {:?} must have no members meanwhile.", group.name);
            Failure::from(error).note(note)
        })?;
    }
    Ok(())
}
