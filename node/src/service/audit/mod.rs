//! What the audit mirror asks of writes, and of changes to topics.
//!
//! Invariant: every client's write passes [`Node::ready_for`] and [`Node::mirror_note`], and
//! carries the revision of the record that they saw. `catalog::audit` has the rules.

mod holds;

use asof_proto::{
    batch::Survey,
    v1::{Reason, Refusal},
};

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    audit,
    call::{Deadline, busy, effectless, invalid, unexpected, view_failed},
    catalog::{archive::check_not_archive, settings::DEFAULT_TRAIL},
    wire::{AuditChange, TopicRecord, audit_change, metadata_command::Kind, note},
};

impl Node {
    /// Checks that a client may write to `topic`, mirrored if it `asks`. Gives a newer record to
    /// use instead if something had to change first, as for a topic's first mirrored write.
    pub(super) async fn ready_for(
        &self,
        topic: &TopicRecord,
        asks: bool,
        deadline: Deadline,
    ) -> Result<Option<TopicRecord>, Refusal> {
        match is_ready(topic, asks)? {
            true => Ok(None),
            false => Box::pin(self.make_ready(topic, asks, deadline)).await.map(Some),
        }
    }

    async fn make_ready(
        &self,
        old: &TopicRecord,
        asks: bool,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        // Of the writes that arrive together, one does the work.
        let _turn = deadline.within(self.binding.lock()).await;
        let mut topic = self.find_topic(&old.name, old.id, deadline).await?;
        if topic.is_held() {
            topic = self.outlast_hold(&topic, deadline).await?;
        }
        if !is_ready(&topic, asks)? {
            self.sync_metadata(deadline).await?;
            let named = self.catalog.topic(topic.trail_name()).map_err(view_failed)?;
            match named {
                None => self.create_trail(topic.trail_name(), deadline).await?,
                Some(named) if !named.is_trail => return Err(not_a_trail(&named)),
                Some(_) => {}
            }
            topic = self.change_audit(&topic, audit_change::Kind::Bind(true), deadline).await?;
        }
        match is_ready(&topic, asks)? {
            true => Ok(topic),
            false => Err(busy(format!("{:?} is being changed; try again", topic.name))),
        }
    }

    /// What must commit with a batch, if it is to be mirrored.
    pub(super) fn mirror_note(
        &self,
        caller: &Caller,
        topic: &TopicRecord,
        partition: u32,
        asks: bool,
        survey: Survey,
    ) -> Result<Option<Box<note::Kind>>, Refusal> {
        if !asks && !topic.requires_audit() {
            return Ok(None);
        }
        let trail = self.catalog.trail_of(topic).map_err(view_failed)?;
        let trail = trail.filter(|trail| trail.id == topic.trail);
        let trail = trail.ok_or_else(|| busy("the topic's audit trail has changed; try again"))?;
        let intent = audit::intent(topic.group(partition), &trail, caller.principal(), survey)?;
        Ok(Some(Box::new(note::Kind::Intent(intent))))
    }

    /// Sees to it that the trail exists which `change` would have its topic use at once.
    pub(super) async fn provide_trail(
        &self,
        caller: &Caller,
        change: &Kind,
        is_rehearsal: bool,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        // Rehearsed first, so that a change that is refused leaves no immutable trail behind.
        let topic = self.catalog.rehearse(change.clone()).map_err(view_failed)??;
        let Some(topic) = topic.filter(TopicRecord::needs_trail) else { return Ok(()) };
        let (name, old) = (topic.trail_name(), self.catalog.topic(&topic.name));
        let old = old.map_err(view_failed)?;
        if old.as_ref().unwrap_or(&TopicRecord::default()).trail_name() != name {
            self.authorize(caller, Operation::Write, Resource::Topic(name))?;
        }
        match self.catalog.topic(name).map_err(view_failed)? {
            Some(named) if named.is_trail => Ok(()),
            Some(named) => {
                self.authorize(caller, Operation::AlterConfigs, Resource::Topic(name))?;
                self.adopt(&named, is_rehearsal, deadline).await
            }
            None => {
                if name != DEFAULT_TRAIL {
                    self.authorize_creation(caller, name)?;
                }
                if is_rehearsal { Ok(()) } else { self.create_trail(name, deadline).await }
            }
        }
    }

    async fn create_trail(&self, name: &str, deadline: Deadline) -> Result<(), Refusal> {
        check_not_archive(name)?;
        let replicas = self.default_replicas();
        let (name, nodes) = (name.to_owned(), self.nodes_for(replicas));
        let mut trail =
            TopicRecord { name, partitions: 1, replicas, nodes, is_trail: true, ..<_>::default() };
        trail.default_to_immutable();
        // Whether what exists is a trail is judged when a topic is tied to it.
        self.provide_topic(trail, deadline).await
    }

    pub(super) async fn change_audit(
        &self,
        topic: &TopicRecord,
        kind: audit_change::Kind,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        let change = AuditChange { name: topic.name.clone(), id: topic.id, kind: Some(kind) };
        let changed = self.change_metadata(Kind::Audit(change), deadline).await;
        changed.and_then(|topic| topic.ok_or_else(unexpected)).map_err(effectless)
    }
}

pub(super) fn is_ready(topic: &TopicRecord, asks: bool) -> Result<bool, Refusal> {
    check_not_archive(&topic.name)?;
    topic.check_not_restoring()?;
    if topic.is_trail {
        let message = format!("{:?} is an audit trail: only the cluster writes to it", topic.name);
        let denied = Resource::Topic(&topic.name).kind().into();
        return Err(Refusal { denied, ..Refusal::new(Reason::Denied, message) });
    }
    Ok(!topic.is_held() && (topic.trail != 0 || !(asks || topic.requires_audit())))
}

fn not_a_trail(topic: &TopicRecord) -> Refusal {
    if let Err(refusal) = topic.check_not_restoring() {
        return refusal;
    }
    invalid(format!(
        "{:?} cannot be an audit trail, because clients may have written to it; set audit.topic \
         to a new or empty topic",
        topic.name
    ))
}
