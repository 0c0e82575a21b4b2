//! `asof backup`.
//!
//! Invariant: whatever a backup refers to, it holds. Writes go on while it is taken, so it reads
//! in this order: groups' pointers, the records that they point into and that came of them, the
//! trails of those records, and the schemas of all of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use asof_client::{Client, Offset, PartitionOffsets, Pointer, Reason, Topic};
use asof_proto::DECISIONS_TOPIC;
use asof_proto::batch::Batch;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tokio::{task::block_in_place, time::sleep};

use super::{
    CONCURRENT_PARTITIONS,
    files::{Draft, DraftFile, Sum},
    manifest::{self, Manifest, SavedGroup, SavedPointer, SavedTopic, Span},
    report, schemas,
};
use crate::{
    commands::Connection,
    failure::Failure,
    output::{counting_bar, say},
};

/// How often a step is begun again because retention or a deletion overtook it.
const ATTEMPTS: u32 = 5;
const RECHECK_DELAY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "\
It holds every record that was committed when it began, with topics' settings, groups' pointers \
and all schemas. It does not hold users, ACLs or cuts. The cluster stays in use meanwhile.

Examples:
  asof backup /backups/monday
  asof backup /backups/orders --topic orders")]
pub struct Backup {
    /// A new or empty directory
    dir: PathBuf,

    /// Only this topic, and the audit trail that its settings need. May be repeated
    #[arg(long = "topic", value_name = "NAME")]
    topics: Vec<String>,

    #[command(flatten)]
    connection: Connection,
}

impl Backup {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.connection.client()?;
        let topics = self.choose(&client).await?;
        // So that a right which these need is missed now, and not after all the records.
        client.status().await?;
        client.export_schemas().await?;
        Self::mention_cuts(&client, &topics).await;
        let draft = Draft::create(&self.dir)?;
        let manifest = save(&client, &topics, draft).await.map_err(|failure| {
            failure.note(format!("{:?} is not a backup. Remove it, and try again.", self.dir))
        })?;
        report("Saved", &manifest, self.connection.json)
    }

    async fn mention_cuts(client: &Client, topics: &[Topic]) {
        // Only a courtesy, so a cluster that cannot list cuts is backed up all the same.
        let mut cuts = client.list_cuts().await.unwrap_or_default();
        cuts.retain(|cut| topics.iter().any(|topic| cut.topics.contains_key(&topic.name)));
        if !cuts.is_empty() {
            say(format_args!(
                "A backup holds no cuts, and these topics have {}. `asof cut list --json` prints \
                 their offsets, which a restore keeps.",
                cuts.len()
            ));
        }
    }

    async fn choose(&self, client: &Client) -> Result<Vec<Topic>, Failure> {
        if self.topics.iter().any(|name| name == DECISIONS_TOPIC) {
            let why = "its decisions are numbered by this cluster, and no other can take them";
            return Err(Failure::usage(format!("{DECISIONS_TOPIC:?} is never backed up: {why}")));
        }
        let mut topics = match self.topics.is_empty() {
            true => all_topics(client).await?,
            false => named_topics(client, &self.topics).await?,
        };
        topics.retain(|topic| topic.name != DECISIONS_TOPIC);
        // Every setting is listed, defaults included, unless it is hidden from this user.
        let is_hidden = |topic: &&Topic| !topic.settings.contains_key("audit.required");
        if let Some(Topic { name, .. }) = topics.iter().find(is_hidden) {
            return Err(Failure::refused(format!(
                "the settings of {name:?} cannot be saved without the right describe-configs on it"
            )));
        }
        match topics.iter().find(|topic| topic.is_restoring) {
            None => Ok(topics),
            Some(Topic { name, .. }) => Err(Failure::refused(format!(
                "{name:?} is being restored; finish that, delete it, or leave it out with --topic"
            ))),
        }
    }
}

/// A listing leaves out what the user may not describe, and the cluster's count does not.
async fn all_topics(client: &Client) -> Result<Vec<Topic>, Failure> {
    let mut attempt = 1;
    loop {
        let count = client.status().await?.topic_count as usize;
        let topics = client.list_topics().await?;
        if topics.len() >= count {
            return Ok(topics);
        } else if attempt == ATTEMPTS {
            return Err(Failure::refused(format!(
                "this user lacks the right describe on {} of the {count} topics; grant it, or \
                 choose some with --topic",
                count - topics.len()
            )));
        }
        // A topic may have been deleted in between.
        sleep(RECHECK_DELAY).await;
        attempt += 1;
    }
}

/// These topics, and the trails that they need.
async fn named_topics(client: &Client, names: &[String]) -> Result<Vec<Topic>, Failure> {
    let listed = client.list_topics().await?;
    let find = async |name: &str| match listed.iter().find(|topic| topic.name == name) {
        Some(topic) => Ok(topic.clone()),
        // The node says what is missing: the topic, or a right.
        None => client.describe_topic(name).await.map(|described| described.topic),
    };
    let mut topics = BTreeMap::new();
    for name in names {
        let topic = find(name.as_str()).await?;
        if let Some(trail) = manifest::needed_trail(&topic.settings) {
            let trail = find(trail).await.map_err(|error| {
                Failure::from(error).note(format!("A backup of {name:?} needs its audit trail."))
            })?;
            topics.insert(trail.name.clone(), trail);
        }
        topics.insert(topic.name.clone(), topic);
    }
    Ok(topics.into_values().collect())
}

async fn save(client: &Client, topics: &[Topic], draft: Draft) -> Result<Manifest, Failure> {
    let began = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    let id = format!("{began}-{:016x}", rand::random::<u64>());
    let cluster = client.status().await?.cluster.unwrap_or_default();
    let groups = groups(client, topics).await?;
    if !groups.is_empty() {
        client.await_delivery_to(topics.iter().map(|topic| &topic.name)).await?;
    }

    let (trails, sources): (Vec<_>, Vec<_>) = topics.iter().partition(|topic| topic.is_trail);
    let (mut saved, mut sums) = (Vec::new(), Vec::new());
    save_topics(client, &sources, &draft, &mut saved, &mut sums).await?;
    if !trails.is_empty() {
        wait_for_trails(client, &saved).await?;
        save_topics(client, &trails, &draft, &mut saved, &mut sums).await?;
    }
    let (schemas, sum) = schemas::save(client, &draft).await?;

    let manifest =
        Manifest { format: manifest::FORMAT, id, cluster, topics: saved, groups, schemas };
    let text = serde_json::to_vec_pretty(&manifest).map_err(Failure::other)?;
    sums.extend([sum, draft.write(manifest::FILE, &text)?]);
    draft.finish(sums)?;
    Ok(manifest)
}

async fn groups(client: &Client, topics: &[Topic]) -> Result<Vec<SavedGroup>, Failure> {
    let ids: BTreeSet<_> = topics.iter().map(|topic| topic.id).collect();
    let save =
        async |group: asof_client::Group| {
            let pointers = client.group_pointers(&group.name).await?.into_iter();
            let pointers =
                pointers.filter(|pointer| ids.contains(&pointer.topic_id)).map(
                    |Pointer { topic, partition, offset: Offset(offset), metadata, .. }| {
                        SavedPointer { topic, partition, offset, metadata }
                    },
                );
            Ok::<_, Failure>(SavedGroup { name: group.name, pointers: pointers.collect() })
        };
    let groups = stream::iter(client.list_groups().await?).map(save);
    let mut groups: Vec<_> = groups.buffered(CONCURRENT_PARTITIONS).try_collect().await?;
    groups.retain(|group| !group.pointers.is_empty());
    Ok(groups)
}

/// Waits until whatever was saved, and is to be mirrored, is in its trail.
async fn wait_for_trails(client: &Client, saved: &[SavedTopic]) -> Result<(), Failure> {
    for topic in saved {
        let (mut least, mut since) = (u64::MAX, Instant::now());
        loop {
            let offsets = client.offsets(&topic.name).await?;
            let short = |(at, span): (&PartitionOffsets, &Span)| {
                span.end.saturating_sub(at.audited_before.map_or(0, |offset| offset.0))
            };
            match offsets.iter().zip(&topic.partitions).map(short).sum::<u64>() {
                0 => break,
                left if left < least => (least, since) = (left, Instant::now()),
                _ if since.elapsed() < client.timeout() => {}
                _ => {
                    let name = &topic.name;
                    let message = format!("records of {name:?} are not reaching their audit trail");
                    return Err(Failure::refused(message));
                }
            }
            sleep(RECHECK_DELAY).await;
        }
    }
    Ok(())
}

async fn save_topics(
    client: &Client,
    topics: &[&Topic],
    draft: &Draft,
    saved: &mut Vec<SavedTopic>,
    sums: &mut Vec<Sum>,
) -> Result<(), Failure> {
    let mut work = Vec::new();
    for topic in topics {
        for offsets in client.offsets(&topic.name).await? {
            if offsets.is_frozen() {
                let (name, partition) = (&topic.name, offsets.partition);
                let message = format!("{name}/{partition} is frozen, so its end is not known");
                return Err(Failure::frozen(message));
            }
            work.push((saved.len(), *topic, offsets));
        }
        let mut settings = topic.settings.clone();
        settings.retain(|name, _| topic.overridden.contains(name));
        let (name, id, replicas, is_trail) =
            (topic.name.clone(), topic.id.0, topic.replicas, topic.is_trail);
        saved.push(SavedTopic { name, id, replicas, is_trail, settings, partitions: Vec::new() });
    }
    let bar = counting_bar(
        "Saving",
        work.iter().map(|(_, _, at)| at.end.0 - at.start.0).sum(),
        "records",
    );
    let copy = async |(place, topic, offsets)| {
        save_partition(client, topic, offsets, draft, &bar).await.map(|copy| (place, copy))
    };
    let mut copies = stream::iter(work).map(copy).buffered(CONCURRENT_PARTITIONS);
    while let Some((place, (span, sum))) = copies.try_next().await? {
        saved[place].partitions.push(span);
        sums.push(sum);
    }
    Ok(())
}

async fn save_partition(
    client: &Client,
    topic: &Topic,
    PartitionOffsets { partition, end, .. }: PartitionOffsets,
    draft: &Draft,
    bar: &ProgressBar,
) -> Result<(Span, Sum), Failure> {
    let mut attempt = 1;
    loop {
        let mut batches = client.read_batches(topic, partition, end).await?;
        let start = batches.start();
        let mut file = draft.file(&manifest::records_file(topic.id.0, partition))?;
        let mut next = start;
        loop {
            match batches.next().await {
                Ok(Some(some)) => {
                    let reached = block_in_place(|| write(&mut file, some, next, batches.end()))?;
                    bar.inc(reached.0 - next.0);
                    next = reached;
                }
                Ok(None) if next < end => {
                    let message = format!("{}/{partition} ended at {next}, not {end}", topic.name);
                    return Err(Failure::other(message));
                }
                Ok(None) => {
                    let span = Span { start: start.0, end: next.0 };
                    return Ok((span, block_in_place(|| file.finish())?));
                }
                Err(error) if error.reason() == Some(Reason::OutOfRange) && attempt < ATTEMPTS => {
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        file.discard()?;
        bar.dec(next.0 - start.0);
        attempt += 1;
    }
}

/// Writes what the batches hold from `next` to `end`. Returns where that ends.
fn write(
    file: &mut DraftFile,
    batches: Vec<Batch>,
    mut next: Offset,
    end: Offset,
) -> Result<Offset> {
    let mut bytes = Vec::new();
    for batch in batches.into_iter().filter(|batch| batch.base_offset() < end) {
        // What has been trimmed must not live on in a backup.
        let batch = batch.within(next..end)?;
        bytes.extend_from_slice(batch.bytes());
        next = batch.end_offset();
    }
    file.write(&bytes)?;
    Ok(next)
}
