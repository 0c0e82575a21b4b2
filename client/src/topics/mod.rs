//! Making, changing and finding topics. Invariant: every request here is safe to send twice.

mod types;

use asof_proto::v1;
use tonic::Response;

pub use self::types::{NewTopic, Route, Topic, TopicChange, TopicDescription};
use crate::{
    Client, Error, Offset,
    call::Plan,
    connection::{Connection, Server},
};

impl Client {
    /// Creates a topic, and returns once every partition takes writes. That may
    /// outlast the timeout, for as long as more partitions keep getting leaders.
    ///
    /// After [`Error::Unknown`], another call may be refused as
    /// [`TopicExists`](crate::Reason::TopicExists) because this one took effect.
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

    /// Changes or resets settings, or adds partitions. Returns once those take writes.
    pub async fn alter_topic(&self, name: &str, change: TopicChange) -> Result<Topic, Error> {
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
}
