//! The metadata group's state machine: which topics exist, and where their replicas belong.
//!
//! Invariant: a deleted topic leaves a tombstone, and only a tombstone or a finished move
//! makes a node delete records. A topic that is merely missing here is never a reason to.

pub(crate) mod archive;
mod audit;
mod cluster;
pub(crate) mod cuts;
mod placement;
mod refound;
mod restore;
pub(crate) mod settings;
pub(crate) mod topic;
mod view;

use std::{io, sync::Arc};

use asof_log::LogIndex;
use asof_proto::{
    TopicId,
    v1::{Reason, Refusal},
};
use asof_raft::{Command, Machine};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::sync::watch;

pub use self::view::View;
use self::{
    topic::{MAX_REPLICAS_PER_NODE, unknown_topic},
    view::Change,
};
use crate::{
    access::rules::Rules,
    call::invalid,
    schemas::Registry,
    wire::{self, Counters, TopicRecord, metadata_command::Kind, reply},
};

const TOPICS: &[u8] = b"topic/";
const TOMBSTONES: &[u8] = b"deleted/";
const COUNTERS: Bytes = Bytes::from_static(b"counters");
const GROUPS_TOPIC: Bytes = Bytes::from_static(b"groups");
/// The id of the topic in that row.
pub(crate) const GROUPS_TOPIC_ID: TopicId = TopicId(1);

/// A command's result: the topic as it now stands, and the rows that change.
type Decision = Result<(Option<TopicRecord>, Vec<Change>), Refusal>;

pub(crate) struct Catalog {
    view: View,
    /// The keys of topics and nodes that have changed, and not been acted on yet.
    news: Mutex<std::collections::BTreeSet<Bytes>>,
    /// The rows of users, ACLs and quotas, which every request consults.
    pub rules: RwLock<Rules>,
    pub schemas: Arc<Registry>,
    /// Rises with every change to the rows.
    pub version: watch::Sender<u64>,
}

fn topic_key(name: &str) -> Bytes {
    [TOPICS, name.as_bytes()].concat().into()
}

fn tombstone_key(id: u64) -> Bytes {
    [TOMBSTONES, &id.to_be_bytes()].concat().into()
}

fn put(key: Bytes, row: &impl Message) -> Change {
    (key, Some(row.encode_to_vec().into()))
}

fn replica_count(topic: &TopicRecord) -> u64 {
    u64::from(topic.partitions) * u64::from(topic.replicas)
}

impl Catalog {
    pub(crate) fn new(view: View) -> Self {
        Self {
            view,
            news: Mutex::default(),
            rules: RwLock::default(),
            schemas: Arc::default(),
            version: watch::Sender::default(),
        }
    }

    pub(crate) fn topic(&self, name: &str) -> io::Result<Option<TopicRecord>> {
        Ok(self.view.get(&topic_key(name))?.map(TopicRecord::decode).transpose()?)
    }

    /// In order of name.
    pub(crate) fn topics(&self) -> io::Result<Vec<TopicRecord>> {
        self.view.scan(TOPICS)?.into_iter().map(|(_, row)| Ok(TopicRecord::decode(row)?)).collect()
    }

    /// The internal topic of consumer groups, once one has been used. It is not among `topics`.
    pub(crate) fn groups_topic(&self) -> io::Result<Option<TopicRecord>> {
        Ok(self.view.get(&GROUPS_TOPIC)?.map(TopicRecord::decode).transpose()?)
    }

    pub(crate) fn is_deleted(&self, topic: TopicId) -> io::Result<bool> {
        Ok(self.view.get(&tombstone_key(topic.0))?.is_some())
    }

    /// What `command` would make of its topic, were it applied now.
    pub(crate) fn rehearse(
        &self,
        command: Kind,
    ) -> io::Result<Result<Option<TopicRecord>, Refusal>> {
        Ok(self.decide(command)?.map(|(topic, _)| topic))
    }

    fn decide(&self, command: Kind) -> io::Result<Decision> {
        let counters = Counters::decode(self.view.get(&COUNTERS)?.unwrap_or_default())?;
        if let Err(refusal) = self.check_deal(&command)?.and_then(|()| archive::check(&command)) {
            return Ok(Err(refusal));
        }
        Ok(match command {
            Kind::Create(topic) => {
                self.with_audit(create(self.topic(&topic.name)?, topic, counters))?
            }
            Kind::CreateShards(topic) => Ok(match self.groups_topic()? {
                Some(existing) => (Some(existing), Vec::new()),
                None => (Some(topic.clone()), vec![put(GROUPS_TOPIC, &topic)]),
            }),
            Kind::Alter(change) => {
                self.with_audit(alter(self.topic(&change.name)?, change, counters))?
            }
            Kind::Delete(target) if self.is_deleted(TopicId(target.id))? => Ok((None, Vec::new())),
            Kind::Delete(target) => {
                self.unless_owed(&target, delete(self.topic(&target.name)?, &target, counters))?
            }
            Kind::Access(change) => self.rules.read().decide(change)?.map(|rows| (None, rows)),
            Kind::Schemas(_) => Err(invalid("the schema registry has no rows")),
            Kind::Membership(command) => self.decide_membership(command)?,
            Kind::Audit(change) => self.decide_audit(change)?,
            Kind::Cut(change) => self.decide_cut(change)?,
            Kind::FinishRestore(target) => self.finish_restore(&target)?,
        })
    }

    fn write(&self, changes: Vec<Change>) -> io::Result<()> {
        self.rules.write().follow(&changes)?;
        let news: Vec<Bytes> = changes
            .iter()
            .map(|(key, _)| key)
            .filter(|key| cluster::is_news(key))
            .cloned()
            .collect();
        self.view.write(changes)?;
        self.news.lock().extend(news);
        self.version.send_modify(|version| *version += 1);
        Ok(())
    }
}

fn create(
    existing: Option<TopicRecord>,
    mut topic: TopicRecord,
    mut counters: Counters,
) -> Decision {
    if let Some(existing) = existing {
        let is_resumed =
            !topic.restored_from.is_empty() && topic.restored_from == existing.restored_from;
        if is_resumed || topic.request_id != 0 && topic.request_id == existing.request_id {
            return Ok((Some(existing), Vec::new()));
        }
        let message = format!("the topic {:?} already exists", topic.name);
        return Err(Refusal::new(Reason::TopicExists, message));
    }
    topic.check_combination()?;
    count_replicas(&mut counters, replica_count(&topic), topic.nodes.len())?;
    topic.id = TopicId::FIRST.0 + counters.topics_created;
    topic.first = counters.partitions_created;
    counters.topics_created += 1;
    counters.partitions_created += u64::from(topic.partitions);
    let changes = vec![put(topic_key(&topic.name), &topic), put(COUNTERS, &counters)];
    Ok((Some(topic), changes))
}

fn count_replicas(counters: &mut Counters, added: u64, nodes: usize) -> Result<(), Refusal> {
    counters.replicas += added;
    let limit = MAX_REPLICAS_PER_NODE * nodes as u64;
    if counters.replicas > limit {
        return Err(invalid(format!(
            "that many partitions would bring the cluster to {} replicas, and its limit is \
             {limit} ({MAX_REPLICAS_PER_NODE} a node)",
            counters.replicas
        )));
    }
    Ok(())
}

fn alter(
    existing: Option<TopicRecord>,
    change: wire::AlterTopic,
    mut counters: Counters,
) -> Decision {
    let mut topic = existing.ok_or_else(|| unknown_topic(&change.name))?;
    topic.check_not_restoring()?;
    let was_immutable = topic.is_immutable();
    topic.settings.retain(|name, _| !change.reset.contains(name));
    topic.settings.extend(change.settings);
    if was_immutable && !topic.is_immutable() {
        let message = format!("the topic {:?} is immutable, which cannot be undone", topic.name);
        return Err(Refusal::new(Reason::Immutable, message));
    }
    topic.check_combination()?;
    let partitions = change.partitions.unwrap_or(topic.partitions);
    let added = partitions.checked_sub(topic.partitions).ok_or_else(|| {
        invalid(format!(
            "{:?} has {} partitions, and cannot lose any",
            topic.name, topic.partitions
        ))
    })?;
    if added > 0 {
        let replicas = u64::from(added) * u64::from(topic.replicas);
        count_replicas(&mut counters, replicas, change.nodes.len())?;
        let replicas = if topic.dealt_replicas == 0 { 0 } else { topic.replicas };
        topic.growths.push(wire::Growth {
            from_partition: topic.partitions,
            nodes: change.nodes,
            replicas,
        });
        topic.partitions = partitions;
    }
    let changes = vec![put(topic_key(&topic.name), &topic), put(COUNTERS, &counters)];
    Ok((Some(topic), changes))
}

fn delete(
    existing: Option<TopicRecord>,
    target: &wire::DeleteTopic,
    mut counters: Counters,
) -> Decision {
    let topic = existing
        .filter(|topic| target.id == 0 || target.id == topic.id)
        .ok_or_else(|| unknown_topic(&target.name))?;
    if topic.is_immutable() {
        let message = format!("the topic {:?} is immutable, and cannot be deleted", topic.name);
        return Err(Refusal::new(Reason::Immutable, message));
    }
    topic.check_not_cut()?;
    counters.replicas = counters.replicas.saturating_sub(replica_count(&topic));
    let tombstone = (tombstone_key(topic.id), Some(Bytes::new()));
    Ok((None, vec![(topic_key(&topic.name), None), tombstone, put(COUNTERS, &counters)]))
}

impl Machine for Catalog {
    fn apply(&self, index: LogIndex, command: &Command) -> io::Result<Bytes> {
        let kind = wire::MetadataCommand::decode(command.body().clone())?.kind;
        let kind = kind.ok_or_else(|| io::Error::other("a metadata command of a newer release"))?;
        let changed = |topic, schemas| {
            reply::Kind::Changed(Box::new(wire::Changed { index: index.0, topic, schemas }))
        };
        let answer = match kind {
            Kind::Schemas(change) => changed(None, self.schemas.apply(&change)?),
            kind => match self.decide(kind)? {
                Ok((topic, changes)) => {
                    self.write(changes)?;
                    changed(topic, Bytes::new())
                }
                Err(refusal) => reply::Kind::Refused(refusal),
            },
        };
        Ok(wire::Reply { kind: Some(answer) }.encode_to_vec().into())
    }

    fn save(&self) -> io::Result<Bytes> {
        let rows = self.view.scan(&[])?.into_iter().map(|(key, value)| wire::Row { key, value });
        Ok(wire::MetadataCheckpoint { rows: rows.collect(), schemas: self.schemas.save() }
            .encode_to_vec()
            .into())
    }

    fn restore(&self, state: Bytes) -> io::Result<()> {
        let wire::MetadataCheckpoint { rows, schemas } = wire::MetadataCheckpoint::decode(state)?;
        let restore_schemas = self.schemas.load(&schemas)?;
        let old = self.view.scan(&[])?.into_iter().map(|(key, _)| (key, None));
        self.write(old.chain(rows.into_iter().map(|row| (row.key, Some(row.value)))).collect())?;
        restore_schemas();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn run(catalog: &Catalog, kind: Kind) -> Result<Option<TopicRecord>, Reason> {
        let body = wire::MetadataCommand { kind: Some(kind) }.encode_to_vec();
        let answer = catalog.apply(LogIndex(1), &Command::new(body.into(), None)).unwrap();
        match wire::Reply::decode(answer).unwrap().kind.unwrap() {
            reply::Kind::Changed(changed) => Ok(changed.topic),
            reply::Kind::Refused(refusal) => Err(refusal.reason()),
            other => panic!("{other:?}"),
        }
    }

    fn create(request_id: u64, partitions: u32) -> Kind {
        let nodes = vec![wire::Member::default()];
        let name = "t".to_owned();
        Kind::Create(TopicRecord {
            name,
            partitions,
            replicas: 1,
            nodes,
            request_id,
            ..<_>::default()
        })
    }

    fn delete(id: u64) -> Kind {
        Kind::Delete(wire::DeleteTopic { name: "t".into(), id, cleared: Vec::new() })
    }

    fn set_immutable(value: &str) -> Kind {
        let settings = [("immutable".into(), value.into())].into();
        Kind::Alter(wire::AlterTopic { name: "t".into(), settings, ..<_>::default() })
    }

    #[test]
    fn repeats_succeed_and_never_touch_a_later_topic_of_the_same_name() {
        let catalog = Catalog::new(View::in_memory());
        let first = run(&catalog, create(7, 1)).unwrap().unwrap();
        assert_eq!(run(&catalog, create(7, 1)), Ok(Some(first.clone())));
        assert_eq!(run(&catalog, create(8, 1)), Err(Reason::TopicExists));
        assert_eq!(run(&catalog, delete(first.id)), Ok(None));
        let second = run(&catalog, create(9, 1)).unwrap().unwrap();
        assert_ne!(second.id, first.id);
        assert_eq!(run(&catalog, delete(first.id)), Ok(None));
        assert_eq!(catalog.topics().unwrap(), std::slice::from_ref(&second));
        assert!(catalog.is_deleted(TopicId(first.id)).unwrap());
        assert!(!catalog.is_deleted(TopicId(second.id)).unwrap());
    }

    #[test]
    fn immutability_is_one_way() {
        let catalog = Catalog::new(View::in_memory());
        run(&catalog, create(0, 1)).unwrap();
        run(&catalog, set_immutable("true")).unwrap();
        assert_eq!(run(&catalog, set_immutable("false")), Err(Reason::Immutable));
        assert_eq!(run(&catalog, delete(0)), Err(Reason::Immutable));
    }

    #[test]
    fn a_mistyped_partition_count_is_refused() {
        let catalog = Catalog::new(View::in_memory());
        assert_eq!(run(&catalog, create(0, u32::MAX)), Err(Reason::Invalid));
    }

    #[test]
    fn schemas_come_back_from_a_checkpoint_and_the_log_after_it() {
        use asof_registry::{Format, store};

        let registration = |catalog: &Catalog, text: &str| {
            let change = store::Change::Register {
                subject: "s".into(),
                definition: store::Definition::new(Format::Avro, text.into(), Vec::new()),
                basis: catalog.schemas.read(|store| store.basis("s")),
            };
            Kind::Schemas(change.encode(store::Limits::default()).into())
        };
        let source = Catalog::new(View::in_memory());
        run(&source, registration(&source, r#""int""#)).unwrap();
        let (checkpoint, later) = (source.save().unwrap(), registration(&source, r#""long""#));
        run(&source, later.clone()).unwrap();

        let restarted = Catalog::new(View::in_memory());
        restarted.restore(checkpoint).unwrap();
        run(&restarted, later).unwrap();
        assert!(restarted.schemas.read(|store| store.is_live("s", 1) && store.is_live("s", 2)));
        assert_eq!(restarted.save().unwrap(), source.save().unwrap());
    }

    #[test]
    fn a_view_on_disk_is_rebuilt_from_a_checkpoint_whatever_was_there() {
        let source = Catalog::new(View::in_memory());
        run(&source, create(0, 3)).unwrap();
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("db"), b"rubbish").unwrap();
        let rebuilt = Catalog::new(View::on_disk(dir.path()).unwrap());
        run(&rebuilt, create(0, 5)).unwrap();
        rebuilt.restore(source.save().unwrap()).unwrap();
        assert_eq!(rebuilt.topic("t").unwrap().unwrap().partitions, 3);
        assert_eq!(rebuilt.save().unwrap(), source.save().unwrap());
    }
}
