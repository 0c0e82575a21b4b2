//! Creating, changing, deleting and describing topics.

use std::future::ready;

use asof_proto::{
    GroupId, NodeId,
    v1::{self, Reason, Refusal},
};
use futures_util::{StreamExt, future::join_all, stream};

use super::{lookup::FRESHNESS_TIMEOUT_MS, route::Target};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, effectless, unexpected, view_failed},
    catalog::{
        archive::check_not_archive,
        settings::{check_setting_name, check_settings, is_fenced, is_public},
        topic::{check_name, check_size},
    },
    wire::{self, TopicRecord, metadata_command::Kind, reply, request},
};

const CONCURRENT_CHECKS: usize = 64;

impl Node {
    /// Creates a topic, and returns once every partition takes writes.
    pub async fn create_topic(
        &self,
        caller: &Caller,
        request: v1::CreateTopicRequest,
    ) -> Result<v1::Topic, CallError> {
        let (deadline, is_rehearsal) =
            (Deadline::after_ms(request.timeout_ms), request.validate_only);
        let topic = self.plan_topic(caller, request, deadline).await?;
        self.change_topic(caller, Kind::Create(topic), is_rehearsal, true, deadline).await
    }

    /// Checks a request for a topic, and chooses its nodes.
    pub(super) async fn plan_topic(
        &self,
        caller: &Caller,
        request: v1::CreateTopicRequest,
        deadline: Deadline,
    ) -> Result<TopicRecord, CallError> {
        self.authorize_creation(caller, &request.name)?;
        let node_count = self.active_count();
        let partitions = request.partitions.unwrap_or(1);
        let replicas = request.replicas.unwrap_or(self.default_replicas());
        check_name(&request.name)?;
        check_not_archive(&request.name)?;
        check_size(partitions, replicas, node_count)?;
        check_settings(&request.settings)?;
        self.sync_metadata(deadline).await?;
        Ok(TopicRecord {
            name: request.name,
            partitions,
            replicas,
            settings: request.settings,
            nodes: self.nodes_for(replicas),
            request_id: request.request_id,
            ..TopicRecord::default()
        })
    }

    /// Creates a topic that the cluster itself needs, unless one has its name.
    pub(super) async fn provide_topic(
        &self,
        topic: TopicRecord,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        match self.change_metadata(Kind::Create(topic), deadline).await {
            Err(CallError::Refused(refusal)) if refusal.reason() == Reason::TopicExists => Ok(()),
            outcome => outcome.map(drop).map_err(effectless),
        }
    }

    pub(super) fn default_replicas(&self) -> u32 {
        if self.active_count() < 3 { 1 } else { 3 }
    }

    /// Makes or rehearses a change. If it `adds_partitions`, waits until all take writes.
    pub(super) async fn change_topic(
        &self,
        caller: &Caller,
        change: Kind,
        is_rehearsal: bool,
        adds_partitions: bool,
        deadline: Deadline,
    ) -> Result<v1::Topic, CallError> {
        self.provide_trail(caller, &change, is_rehearsal, deadline).await?;
        // Whether or not it changes them, so that repeating a change completes it.
        let must_fence = matches!(change, Kind::FinishRestore(_))
            || matches!(&change, Kind::Alter(alter)
            if alter.settings.keys().chain(&alter.reset).any(|name| is_fenced(name)));
        let topic = match is_rehearsal {
            true => self.catalog.rehearse(change).map_err(view_failed)??,
            false => self.change_metadata(change, deadline).await?,
        };
        let topic = topic.ok_or_else(unexpected)?;
        if !is_rehearsal && adds_partitions {
            self.wait_until_all_led(&topic, deadline).await?;
        }
        if !is_rehearsal && must_fence && topic.revision > 0 {
            self.fence(&topic, deadline).await.map_err(|why| {
                CallError::Unknown(format!(
                    "the change to {:?} is recorded, but may not bind every partition yet: \
                     {why}; repeat it until it succeeds",
                    topic.name
                ))
            })?;
        }
        Ok(self.show(caller, &topic))
    }

    async fn wait_until_all_led(
        &self,
        topic: &TopicRecord,
        deadline: Deadline,
    ) -> Result<(), CallError> {
        let targets = (0..topic.partitions).filter_map(|p| Target::new(topic, p).ok());
        let waits = stream::iter(targets).map(|target| self.wait_until_led(target, deadline));
        let unled = waits.buffer_unordered(CONCURRENT_CHECKS).filter(|&led| ready(!led));
        match unled.boxed().count().await {
            0 => Ok(()),
            count => Err(CallError::Unknown(format!(
                "the topic {:?} exists, but {count} of its partitions have no leader yet",
                topic.name
            ))),
        }
    }

    pub(super) async fn wait_until_led(&self, target: Target, deadline: Deadline) -> bool {
        let led = async {
            let mut routes = self.host.watch_routes();
            while self.checked_position(&target, deadline).await.is_err() {
                drop(routes.changed().await);
            }
        };
        deadline.within(led).await.is_some()
    }

    /// Changes some of a topic's settings, or adds partitions.
    pub async fn alter_topic(
        &self,
        caller: &Caller,
        request: v1::AlterTopicRequest,
    ) -> Result<v1::Topic, CallError> {
        let v1::AlterTopicRequest { name, settings, timeout_ms, reset, partitions, validate_only } =
            request;
        if partitions.is_some() {
            self.authorize(caller, Operation::Alter, Resource::Topic(&name))?;
        }
        if partitions.is_none() || !settings.is_empty() || !reset.is_empty() {
            self.authorize(caller, Operation::AlterConfigs, Resource::Topic(&name))?;
        }
        let deadline = Deadline::after_ms(timeout_ms);
        check_name(&name)?;
        check_settings(&settings)?;
        reset.iter().try_for_each(|name| check_setting_name(name))?;
        self.sync_metadata(deadline).await?;
        let nodes = self.nodes_for(self.find_topic(&name, 0, deadline).await?.replicas);
        let change = Kind::Alter(wire::AlterTopic { name, settings, reset, partitions, nodes });
        self.change_topic(caller, change, validate_only, partitions.is_some(), deadline).await
    }

    /// Deletes a topic and its records.
    pub async fn delete_topic(
        &self,
        caller: &Caller,
        request: v1::DeleteTopicRequest,
    ) -> Result<(), CallError> {
        self.authorize(caller, Operation::Delete, Resource::Topic(&request.name))?;
        check_name(&request.name)?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let delete =
            wire::DeleteTopic { name: request.name, id: request.topic_id, cleared: Vec::new() };
        match self.change_metadata(Kind::Delete(delete.clone()), deadline).await {
            Err(CallError::Refused(refusal)) if refusal.reason() == Reason::Undelivered => {
                Box::pin(self.delete_when_clear(delete, deadline)).await
            }
            outcome => outcome.map(drop),
        }
    }

    /// Like [`Self::commit_metadata`], and gives the topic as it now stands.
    pub(crate) async fn change_metadata(
        &self,
        kind: Kind,
        deadline: Deadline,
    ) -> Result<Option<TopicRecord>, CallError> {
        Ok(self.commit_metadata(kind, deadline).await?.topic)
    }

    /// Commits a change, then waits for it to take effect on every node that is up, so that
    /// the caller's next request finds it wherever it goes.
    pub(super) async fn commit_metadata(
        &self,
        kind: Kind,
        deadline: Deadline,
    ) -> Result<wire::Changed, CallError> {
        let target = self.metadata_target(deadline).await?;
        let command = request::Kind::Metadata(wire::MetadataCommand { kind: Some(kind) });
        let reply::Kind::Changed(changed) =
            self.forward(&target, command, deadline, ready(())).await?
        else {
            return Err(unexpected());
        };
        let catch_up = request::Kind::CatchUp(changed.index);
        // A node that cannot catch up must not use up the time of the steps that follow.
        let patience = Deadline::after_ms(deadline.remaining_ms().div_ceil(2));
        let tell = |node| self.ask(node, GroupId::METADATA, catch_up.clone(), patience);
        join_all(self.node_ids().into_iter().map(tell)).await;
        Ok(*changed)
    }

    /// Every topic that the caller may describe, as of a quorum check.
    pub async fn list_topics(
        &self,
        caller: &Caller,
        request: v1::ListTopicsRequest,
    ) -> Result<v1::ListTopicsResponse, Refusal> {
        self.sync_metadata(Deadline::after_ms(request.timeout_ms)).await?;
        let topics = self.known_topics(caller)?;
        Ok(v1::ListTopicsResponse { topics: topics.iter().map(|t| self.show(caller, t)).collect() })
    }

    /// A topic with its settings, or for a caller who may not see those, with the ones that its
    /// producers and readers cannot do without.
    fn show(&self, caller: &Caller, topic: &TopicRecord) -> v1::Topic {
        let mut shown = topic.describe();
        if !self.allows(caller, Operation::DescribeConfigs, Resource::Topic(&topic.name)) {
            shown.settings.retain(|name, _| is_public(name));
            shown.overridden.retain(|name| shown.settings.contains_key(name));
        }
        shown
    }

    /// A topic's replicas and leaders, as this node knows them.
    pub async fn describe_topic(
        &self,
        caller: &Caller,
        request: v1::DescribeTopicRequest,
    ) -> Result<v1::DescribeTopicResponse, Refusal> {
        self.authorize(caller, Operation::Describe, Resource::Topic(&request.name))?;
        if self.host.leader(GroupId::METADATA).is_some() {
            drop(self.sync_metadata(Deadline::after_ms(FRESHNESS_TIMEOUT_MS)).await);
        }
        let topic =
            self.find_topic(&request.name, 0, Deadline::after_ms(request.timeout_ms)).await?;
        let route = |partition| {
            let leader = self.host.leader_and_term(topic.group(partition));
            v1::Route {
                partition,
                leader: leader.map(|(node, _)| node.0),
                leader_epoch: leader.map_or(0, |(_, term)| term.0),
                replicas: topic.holders(partition).into_iter().map(|node| node.0).collect(),
                mark: self.partition(topic.group(partition)).map_or(0, |held| held.position().mark),
            }
        };
        Ok(v1::DescribeTopicResponse {
            routes: (0..topic.partitions).map(route).collect(),
            topic: Some(self.show(caller, &topic)),
            nodes: self.nodes(),
            node: self.id().0,
        })
    }

    /// Every node, in order of id.
    pub(crate) fn nodes(&self) -> Vec<v1::Node> {
        let address = self.host.client_address().to_owned();
        let mut nodes = vec![v1::Node { id: self.id().0, address, up: true }];
        nodes.extend(self.host.peers().into_iter().map(|peer| v1::Node {
            id: peer.node.0,
            up: peer.live.is_some(),
            address: peer.address,
        }));
        nodes.sort_by_key(|node| node.id);
        nodes
    }

    pub(crate) fn node_ids(&self) -> Vec<NodeId> {
        self.nodes().into_iter().map(|node| NodeId(node.id)).collect()
    }
}
