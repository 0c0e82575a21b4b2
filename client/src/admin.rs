//! Topics, offsets and status. Invariant: every request here is safe to send twice.

use std::collections::BTreeMap;

use asof_proto::v1;
use parking_lot::Mutex;
use tonic::{Response, Status};

use crate::{
    Client, ClusterStatus, Error, NewTopic, NodeVerification, Offset, PartitionOffsets, Reason,
    Topic, TopicChange, TopicDescription,
    call::{Plan, SILENCE, refusal_in},
    client::{Connection, Server},
    error::root_cause,
};

impl Client {
    /// Creates a topic, and returns once every partition takes writes. That may
    /// outlast the timeout, for as long as more partitions keep getting leaders.
    pub async fn create_topic(&self, topic: NewTopic) -> Result<Topic, Error> {
        let NewTopic { name, partitions, replicas, settings } = topic;
        let request_id = rand::random_range(1..=u64::MAX);
        let request = v1::CreateTopicRequest {
            name,
            partitions,
            replicas,
            settings,
            timeout_ms: 0,
            request_id,
            validate_only: false,
        };
        let create = |connection: Connection, timeout_ms| {
            let request = v1::CreateTopicRequest { timeout_ms, ..request.clone() };
            async move { connection.admin().create_topic(request).await }
        };
        let mut doubt = None;
        let mut most_led = 0;
        loop {
            let unknown = match self.change(create).await {
                Ok(topic) => return Ok(Topic::from_wire(topic.into_inner())),
                Err(unknown @ Error::Unknown(_)) => unknown,
                Err(error) => return Err(doubt.unwrap_or(error)),
            };
            let routes = self.describe_topic(&request.name).await.map_or(vec![], |it| it.routes);
            let led = routes.iter().filter(|route| route.leader.is_some()).count();
            if led <= most_led {
                return Err(unknown);
            }
            (most_led, doubt) = (led, Some(unknown));
        }
    }

    /// Changes the given settings, and leaves the others.
    pub async fn alter_topic(
        &self,
        name: &str,
        settings: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Topic, Error> {
        let set = |change: TopicChange, (key, value)| change.set(key, value);
        self.change_topic(name, settings.into_iter().fold(TopicChange::default(), set)).await
    }

    /// Changes or resets settings, or adds partitions. Returns once those take writes.
    pub async fn change_topic(&self, name: &str, change: TopicChange) -> Result<Topic, Error> {
        let altered = self.change(|connection, timeout_ms| {
            let TopicChange { settings, reset, partitions } = change.clone();
            let request = v1::AlterTopicRequest {
                name: name.into(),
                settings,
                reset,
                partitions,
                timeout_ms,
                validate_only: false,
            };
            async move { connection.admin().alter_topic(request).await }
        });
        Ok(Topic::from_wire(altered.await?.into_inner()))
    }

    /// Removes a partition's records before the offset `before`, and returns where it now starts.
    /// A start never moves back, nor past the end. A newer topic of the same name is never touched.
    pub async fn trim(
        &self,
        topic: &Topic,
        partition: u32,
        before: Offset,
    ) -> Result<Offset, Error> {
        let trimmed = self.change(|connection, timeout_ms| {
            let request = v1::TrimRequest {
                topic: topic.name.clone(),
                topic_id: topic.id.0,
                partition,
                before: Some(before.0),
                timeout_ms,
            };
            async move { connection.admin().trim(request).await }
        });
        Ok(Offset(trimmed.await?.into_inner().start))
    }

    /// Deletes a topic and all its records. A retry never deletes a newer topic of the same name.
    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let topic_id = self.describe_topic(name).await?.topic.id.0;
        let deleted = self.change(|connection, timeout_ms| {
            let request = v1::DeleteTopicRequest { name: name.into(), timeout_ms, topic_id };
            async move { connection.admin().delete_topic(request).await }
        });
        deleted.await.map(drop)
    }

    /// Every topic.
    pub async fn list_topics(&self) -> Result<Vec<Topic>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection.admin().list_topics(v1::ListTopicsRequest { timeout_ms }).await
        });
        Ok(listed.await?.0.into_inner().topics.into_iter().map(Topic::from_wire).collect())
    }

    /// A topic with its replicas and leaders. Works without a quorum.
    pub async fn describe_topic(&self, name: &str) -> Result<TopicDescription, Error> {
        Ok(TopicDescription::from_wire(self.describe(name, self.plan().prompt()).await?.0))
    }

    pub(crate) async fn describe(
        &self,
        name: &str,
        plan: Plan,
    ) -> Result<(v1::DescribeTopicResponse, Server), Error> {
        let described = self.ask(plan, |connection, timeout_ms| {
            let request = v1::DescribeTopicRequest { name: name.into(), timeout_ms };
            async move { connection.admin().describe_topic(request).await.map(Response::into_inner) }
        });
        described.await.inspect(|(response, _)| self.learn(&response.nodes))
    }

    /// Where each partition starts and ends, in order, after a quorum check.
    ///
    /// A partition that one node calls frozen is asked of the others. It is
    /// reported as frozen if none has found a leader within two seconds.
    pub async fn offsets(&self, topic: &str) -> Result<Vec<PartitionOffsets>, Error> {
        self.offsets_of(topic, &[]).await
    }

    /// Like [`Self::offsets`], for one partition.
    pub async fn partition_offsets(
        &self,
        topic: &str,
        partition: u32,
    ) -> Result<PartitionOffsets, Error> {
        let offsets = self.offsets_of(topic, &[partition]).await?.pop();
        offsets.ok_or_else(|| Error::Unreachable("the answer left the partition out".into()))
    }

    async fn offsets_of(&self, topic: &str, of: &[u32]) -> Result<Vec<PartitionOffsets>, Error> {
        if self.has_nodes_to_learn() {
            self.describe_topic(topic).await?;
        }
        let best = Mutex::new(BTreeMap::<u32, PartitionOffsets>::new());
        let still_frozen = || -> Vec<u32> {
            best.lock().values().filter(|it| it.is_frozen()).map(|it| it.partition).collect()
        };
        let asked = self.ask(self.plan().prompt(), |connection, timeout_ms| {
            let partitions = Some(still_frozen()).filter(|frozen| !frozen.is_empty());
            let partitions = partitions.unwrap_or_else(|| of.to_vec());
            let request = v1::OffsetsRequest { topic: topic.into(), partitions, timeout_ms };
            let (best, still_frozen) = (&best, &still_frozen);
            async move {
                let answer = connection.log().offsets(request).await?.into_inner();
                for new in answer.partitions.into_iter().map(PartitionOffsets::from_wire) {
                    let mut best = best.lock();
                    let old = best.entry(new.partition).or_insert(new);
                    if (!new.is_frozen(), new.end) > (!old.is_frozen(), old.end) {
                        *old = new;
                    }
                }
                if still_frozen().is_empty() {
                    return Ok(());
                }
                Err(Status::from(v1::Refusal::new(v1::Reason::Frozen, "a partition is frozen")))
            }
        });
        match asked.await {
            Err(error) if error.reason() != Some(Reason::Frozen) || best.lock().is_empty() => {
                Err(error)
            }
            _ => Ok(best.into_inner().into_values().collect()),
        }
    }

    /// The nodes, and the partitions that need attention. Works without a quorum.
    pub async fn status(&self) -> Result<ClusterStatus, Error> {
        self.status_of(false).await
    }

    /// Like [`Self::status`], with healthy partitions too.
    pub async fn full_status(&self) -> Result<ClusterStatus, Error> {
        self.status_of(true).await
    }

    async fn status_of(&self, all: bool) -> Result<ClusterStatus, Error> {
        let asked = self.ask(self.plan(), |connection, _| async move {
            connection.admin().status(v1::StatusRequest { all }).await
        });
        let status = asked.await?.0.into_inner();
        self.learn(status.nodes.iter().filter_map(|status| status.node.as_ref()));
        Ok(ClusterStatus::from_wire(status))
    }

    /// Has every reachable node check all its files and repair what it can.
    /// Calls `on_progress` at least once a second, and returns the last reports.
    pub async fn verify(
        &self,
        mut on_progress: impl FnMut(&[NodeVerification]),
    ) -> Result<Vec<NodeVerification>, Error> {
        let started = self.ask(self.plan(), |connection, _| async move {
            connection.admin().verify(v1::VerifyRequest {}).await
        });
        let (response, server) = started.await?;
        let mut stream = response.into_inner();
        let mut reports = Vec::new();
        let cut_off = |why: &str| Error::Unreachable(format!("{server} stopped reporting: {why}"));
        loop {
            let message = tokio::time::timeout(self.timeout().max(SILENCE), stream.message()).await;
            match message.map_err(|_| cut_off("it fell silent"))? {
                Ok(Some(progress)) => {
                    reports = progress.nodes.into_iter().map(NodeVerification::from_wire).collect();
                    on_progress(&reports);
                }
                Ok(None) if !reports.is_empty() && reports.iter().all(|it| it.done) => {
                    return Ok(reports);
                }
                Ok(None) => return Err(cut_off("the check is unfinished")),
                Err(status) => {
                    let refusal = refusal_in(&status);
                    return Err(refusal.map_or_else(|| cut_off(&root_cause(&status)), Error::from));
                }
            }
        }
    }
}
