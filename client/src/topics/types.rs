//! Topics and their partitions, as the API shows them. Plain data, with no I/O.

use std::collections::BTreeMap;

use asof_proto::{NodeId, TopicId, v1};

/// A topic to create.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct NewTopic {
    pub(crate) name: String,
    pub(crate) partitions: Option<u32>,
    pub(crate) replicas: Option<u32>,
    pub(crate) settings: BTreeMap<String, String>,
}

impl NewTopic {
    /// A topic of one partition and three replicas, or one on a smaller cluster.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), partitions: None, replicas: None, settings: BTreeMap::new() }
    }

    /// Sets the number of partitions.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions: Some(partitions), ..self }
    }

    /// Sets the number of replicas: 1, 3 or 5.
    pub fn replicas(self, replicas: u32) -> Self {
        Self { replicas: Some(replicas), ..self }
    }

    /// Adds a setting, such as `max.message.bytes`.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }
}

/// Changes to a topic, which are made together or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct TopicChange {
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) reset: Vec<String>,
    pub(crate) partitions: Option<u32>,
}

impl TopicChange {
    /// Changes a setting.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    /// Puts a setting back to its default.
    pub fn reset(mut self, key: impl Into<String>) -> Self {
        self.reset.push(key.into());
        self
    }

    /// Adds partitions until there are this many. Keys then choose different partitions,
    /// so one key's records are no longer all in one order.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions: Some(partitions), ..self }
    }
}

/// A topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// Never reused within a cluster, even when the name is.
    pub id: TopicId,
    /// How many partitions it has.
    pub partitions: u32,
    /// How many copies each partition has.
    pub replicas: u32,
    /// Every setting, defaults included.
    pub settings: BTreeMap<String, String>,
    /// Whether it is an audit trail, to which only the cluster writes.
    pub is_trail: bool,
    /// The settings that were set, rather than left at their defaults.
    pub overridden: Vec<String>,
    /// The id of the backup that it was restored from.
    pub restored_from: Option<String>,
    /// Whether that restore is unfinished, so that it takes no writes.
    pub is_restoring: bool,
}

impl Topic {
    pub(crate) fn from_wire(topic: v1::Topic) -> Self {
        let v1::Topic { name, id, partitions, replicas, settings, trail, .. } = topic;
        let v1::Topic { overridden, restored_from, restoring: is_restoring, .. } = topic;
        Self {
            name,
            id: TopicId(id),
            partitions,
            replicas,
            settings,
            is_trail: trail,
            overridden,
            restored_from,
            is_restoring,
        }
    }
}

/// A topic and where its partitions live, as one node knows them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicDescription {
    /// The topic.
    pub topic: Topic,
    /// One for each partition, in order.
    pub routes: Vec<Route>,
}

/// Where a partition lives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The partition.
    pub partition: u32,
    /// Its leader, if the node knows one. A hint, made without a quorum check.
    pub leader: Option<NodeId>,
    /// The nodes that hold it.
    pub replicas: Vec<NodeId>,
}

impl TopicDescription {
    pub(crate) fn from_wire(response: v1::DescribeTopicResponse) -> Self {
        let route = |route: v1::Route| Route {
            partition: route.partition,
            leader: route.leader.map(NodeId),
            replicas: route.replicas.into_iter().map(NodeId).collect(),
        };
        Self {
            topic: Topic::from_wire(response.topic.unwrap_or_default()),
            routes: response.routes.into_iter().map(route).collect(),
        }
    }
}
