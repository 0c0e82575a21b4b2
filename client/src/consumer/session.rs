//! The task behind a consumer, which keeps its place in the group.
//!
//! Invariant: the member does not join a new generation until the consumer has let go of the
//! old one, so a commit made before that is never too late because of this member.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_proto::{
    consumer::{PROTOCOL_TYPE, decode_assignment, encode_subscription},
    v1::{self, Ground, Membership},
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep},
};

use super::{ConsumerBuilder, range};
use crate::{
    Error, Reason, Refusal, Stop,
    call::{ELECTION, backoff, timeout_ms},
    objection::sustain,
};

/// Heartbeats also bring word of a rebalance, so they are frequent even in a long session.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How often the group's leader looks for new partitions.
const GROWTH_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// One generation's assignment. Dropping it lets the member join the next.
#[derive(Debug)]
pub struct Grant {
    pub member: Membership,
    /// The assigned partitions, each with its topic's id and the group's pointer.
    pub pointers: Vec<v1::Pointer>,
    /// Closes when the partitions must be given up.
    pub revoked: oneshot::Receiver<()>,
    _held: oneshot::Sender<()>,
}

/// How many partitions each topic had when this member, as leader, shared them out.
type Sizes = BTreeMap<String, u32>;

pub struct Session {
    pub options: ConsumerBuilder,
    /// Empty until the coordinator has given one.
    pub member_id: Arc<Mutex<String>>,
}

impl Session {
    pub async fn run(self, grants: mpsc::Sender<Result<Grant, Error>>) {
        let mut failures = 0;
        loop {
            let Err(error) = self.generation(&grants).await else {
                failures = 0;
                continue;
            };
            let waits = self.options.stop == Stop::Never && error.is_outage();
            if !waits && error.reason() != Some(Reason::Rebalanced) {
                return drop(grants.send(Err(error)).await);
            }
            tracing::debug!(group = self.options.group, %error, "the consumer joins again");
            failures += 1;
            sleep(backoff(failures)).await;
        }
    }

    /// Joins, and holds the assignment until it is time to join again.
    async fn generation(&self, grants: &mpsc::Sender<Result<Grant, Error>>) -> Result<(), Error> {
        let joined = self.join().await?;
        let member = Membership {
            member_id: joined.member_id,
            instance_id: self.options.instance_id.clone(),
            generation: joined.generation,
        };
        // Only the leader is told the members.
        let sizes = self.sizes(range::topics(&joined.members)).await?;
        let pointers = self.sync(&member, range::assign(&joined.members, &sizes)).await?;

        let ((revoke, revoked), (held, released)) = (oneshot::channel(), oneshot::channel());
        let grant = Grant { member: member.clone(), pointers, revoked, _held: held };
        drop(grants.send(Ok(grant)).await);
        let ended = tokio::select! {
            error = self.beat_until_trouble(&member) => error,
            () = self.until_grown(&sizes) => Refusal::new(Reason::Rebalanced, "new partitions").into(),
        };
        drop(revoke);
        let keep_place = async {
            loop {
                self.beat_until_trouble(&member).await;
            }
        };
        tokio::select! {
            _ = released => {}
            () = keep_place => {}
        }
        if ended.is_outage() || ended.reason() == Some(Reason::Rebalanced) {
            Ok(())
        } else {
            Err(ended)
        }
    }

    async fn join(&self) -> Result<v1::JoinResponse, Error> {
        let options = &self.options;
        let metadata = encode_subscription(&options.topics);
        loop {
            let request = v1::JoinRequest {
                group: options.group.clone(),
                member_id: self.member_id.lock().clone(),
                instance_id: options.instance_id.clone(),
                session_timeout_ms: timeout_ms(options.session_timeout),
                rebalance_timeout_ms: timeout_ms(options.rebalance_timeout),
                protocol_type: PROTOCOL_TYPE.into(),
                protocols: vec![v1::Protocol {
                    name: range::NAME.into(),
                    metadata: metadata.clone(),
                }],
                client_id: options.client_id.clone(),
                require_member_id: true,
                can_skip_assignment: true,
                ..v1::JoinRequest::default()
            };
            let joined = options.client.hold(|connection, timeout_ms| {
                let request = v1::JoinRequest { timeout_ms, ..request.clone() };
                async move { connection.groups().join(request).await }
            });
            let mut joined = joined.await?.into_inner();
            match joined.objection.as_ref().map(v1::Objection::ground) {
                Some(Ground::MemberIdRequired) => *self.member_id.lock() = joined.member_id,
                Some(Ground::UnknownMember) if !request.member_id.is_empty() => {
                    self.member_id.lock().clear();
                }
                _ => {
                    sustain(joined.objection.take())?;
                    self.member_id.lock().clone_from(&joined.member_id);
                    return Ok(joined);
                }
            }
        }
    }

    /// Gets the assignment and then its pointers, which their last owners can no longer move.
    async fn sync(
        &self,
        member: &Membership,
        assignments: Vec<v1::Assignment>,
    ) -> Result<Vec<v1::Pointer>, Error> {
        let ConsumerBuilder { client, group, .. } = &self.options;
        let synced = client.hold(|connection, timeout_ms| {
            let request = v1::SyncRequest {
                group: group.clone(),
                member: Some(member.clone()),
                assignments: assignments.clone(),
                timeout_ms,
                ..v1::SyncRequest::default()
            };
            async move { connection.groups().sync(request).await }
        });
        let synced = synced.await?.into_inner();
        sustain(synced.objection)?;
        let assignment = decode_assignment(&synced.assignment).ok_or_else(|| {
            Refusal::new(Reason::Invalid, "the group's leader sent a malformed assignment")
        })?;
        let partitions: Vec<_> = (assignment.iter())
            .flat_map(|(topic, partitions)| partitions.iter().map(move |&p| (topic, p)))
            .map(|(topic, partition)| v1::TopicPartition { topic: topic.clone(), partition })
            .collect();
        let fetched = client.ask(client.plan(), |connection, timeout_ms| {
            let (group, partitions) = (group.clone(), partitions.clone());
            let request = v1::FetchPointersRequest { group, partitions, all: false, timeout_ms };
            async move { connection.groups().fetch_pointers(request).await }
        });
        let fetched = fetched.await?.0.into_inner();
        sustain(fetched.objection).map(|()| fetched.pointers)
    }

    /// Sends heartbeats until one is turned down, or none has been answered for a whole session.
    async fn beat_until_trouble(&self, member: &Membership) -> Error {
        let ConsumerBuilder { client, group, session_timeout, .. } = &self.options;
        let mut answered_at = Instant::now();
        loop {
            sleep(HEARTBEAT_INTERVAL.min(*session_timeout / 4)).await;
            let left = session_timeout.saturating_sub(answered_at.elapsed()).max(ELECTION);
            let beat = client.ask(client.plan().within(left), |connection, timeout_ms| {
                let (group, member) = (group.clone(), Some(member.clone()));
                let request = v1::HeartbeatRequest { group, member, timeout_ms };
                async move { connection.groups().heartbeat(request).await }
            });
            match beat.await.and_then(|(answer, _)| sustain(answer.into_inner().objection)) {
                Ok(()) => answered_at = Instant::now(),
                Err(error) => return error,
            }
        }
    }

    /// A topic that does not exist has no partitions.
    async fn sizes(&self, topics: impl IntoIterator<Item = String>) -> Result<Sizes, Error> {
        let (client, mut sizes) = (&self.options.client, Sizes::new());
        for topic in topics {
            let size = match client.describe(&topic, client.plan()).await {
                Ok((described, _)) => described.topic.map_or(0, |topic| topic.partitions),
                Err(error) if error.is_outage() => return Err(error),
                Err(_) => 0,
            };
            sizes.insert(topic, size);
        }
        Ok(sizes)
    }

    async fn until_grown(&self, sizes: &Sizes) {
        loop {
            sleep(GROWTH_CHECK_INTERVAL).await;
            if self
                .sizes(Vec::from_iter(sizes.keys().cloned()))
                .await
                .is_ok_and(|now| now != *sizes)
            {
                return;
            }
        }
    }
}
