//! Reading as a member of a group.
//!
//! Invariant: a pointer moves only when the program commits, and only over records that it has
//! been given. Whatever happens, the group's next reader starts at or before the first record
//! that was not committed.

mod feed;
mod range;
mod session;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use asof_proto::v1;
use parking_lot::Mutex;
use tokio::{sync::mpsc, task::JoinHandle};

use crate::{
    Client, Error, Gap, Item, Reason, Refusal, Start, Stop, StoredRecord, connection::Connection,
};
use feed::Feed;
use session::{Grant, Session};

const DEFAULT_SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_REBALANCE_TIMEOUT: Duration = Duration::from_secs(60);

/// Options for a [`Consumer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ConsumerBuilder {
    client: Client,
    group: String,
    topics: BTreeSet<String>,
    start: Start,
    /// How many partitions each topic had at the opening. `start` applies to those alone.
    partitions_at_open: BTreeMap<String, usize>,
    stop: Stop,
    session_timeout: Duration,
    rebalance_timeout: Duration,
    instance_id: Option<String>,
    client_id: String,
}

impl Client {
    /// Prepares to read `topics` as a member of `group`.
    pub fn consumer(
        &self,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> ConsumerBuilder {
        ConsumerBuilder {
            client: self.clone(),
            group: group.into(),
            topics: topics.into_iter().map(Into::into).collect(),
            start: Start::default(),
            partitions_at_open: BTreeMap::new(),
            stop: Stop::default(),
            session_timeout: DEFAULT_SESSION_TIMEOUT,
            rebalance_timeout: DEFAULT_REBALANCE_TIMEOUT,
            instance_id: None,
            client_id: "asof".into(),
        }
    }
}

impl ConsumerBuilder {
    /// Sets where to begin in a partition for which the group has no pointer.
    /// A pointer always wins, even one whose records have been removed.
    pub fn from(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Sets where each assigned partition ends. A consumer with a stop gives up after the
    /// client's timeout without a quorum; by default it has none, and waits through any outage.
    pub fn until(self, stop: Stop) -> Self {
        Self { stop, ..self }
    }

    /// How long after this member falls silent its partitions go to others:
    /// from 1 second to 30 minutes, and 10 seconds by default.
    pub fn session_timeout(self, session_timeout: Duration) -> Self {
        Self { session_timeout, ..self }
    }

    /// How long a rebalance waits for this member to call [`Consumer::next`] and let go of
    /// its partitions, before going on without it. 60 seconds by default.
    pub fn rebalance_timeout(self, rebalance_timeout: Duration) -> Self {
        Self { rebalance_timeout, ..self }
    }

    /// Makes the member static. One that restarts within its session timeout gets its
    /// partitions back without a rebalance, and the one that it replaces ends with
    /// [`Reason::Fenced`].
    pub fn instance_id(self, instance_id: impl Into<String>) -> Self {
        Self { instance_id: Some(instance_id.into()), ..self }
    }

    /// Names the member in descriptions of the group.
    pub fn client_id(self, client_id: impl Into<String>) -> Self {
        Self { client_id: client_id.into(), ..self }
    }

    /// Checks that the topics exist, and starts joining the group.
    pub async fn open(mut self) -> Result<Consumer, Error> {
        if self.topics.is_empty() {
            return Err(Error::InvalidInput("a consumer needs at least one topic".into()));
        }
        for topic in &self.topics {
            let (described, _) = self.client.describe(topic, self.client.plan()).await?;
            self.partitions_at_open.insert(topic.clone(), described.routes.len());
        }
        let member_id = Arc::<Mutex<String>>::default();
        let (sender, grants) = mpsc::channel(1);
        let session = Session { options: self.clone(), member_id: member_id.clone() };
        Ok(Consumer {
            options: Arc::new(self),
            member_id,
            session: tokio::spawn(session.run(sender)),
            grants,
            holding: None,
            failure: None,
        })
    }
}

/// What [`Consumer::next`] brings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// These partitions, each a topic and a number, are now this member's. There may be none.
    Assigned(Vec<(String, u32)>),
    /// The next record of one of them.
    Record(StoredRecord),
    /// The next offsets of one of them hold no record. A commit moves the pointer past them.
    Gap(Gap),
    /// The partitions are about to be taken away. Commit now: whatever is not committed by the
    /// next call of [`Consumer::next`] is delivered again, to this member or another.
    Revoking,
}

/// A member of a consumer group, which shares the partitions of its topics with the other
/// members. These may be Kafka clients, provided that they offer the `range` assignor.
///
/// Delivery is at least once: handle a record, then [commit](Self::commit). Heartbeats are sent
/// in the background. A pointer that has fallen below its log's start is an error, with
/// [`Reason::OutOfRange`], that names the lost offsets: the consumer never jumps ahead.
///
/// ```no_run
/// # use asof_client::{Client, Error, Event};
/// # async fn example(client: Client) -> Result<(), Error> {
/// let mut consumer = client.consumer("billing", ["orders"]).open().await?;
/// while let Some(event) = consumer.next().await? {
///     if let Event::Record(record) = event {
///         println!("{:?}", record.value);
///         consumer.commit().await?;
///     }
/// }
/// consumer.close().await
/// # }
/// ```
pub struct Consumer {
    options: Arc<ConsumerBuilder>,
    member_id: Arc<Mutex<String>>,
    session: JoinHandle<()>,
    grants: mpsc::Receiver<Result<Grant, Error>>,
    holding: Option<Holding>,
    failure: Option<Error>,
}

struct Holding {
    grant: Grant,
    feed: Feed,
    /// The program has been told to let go.
    is_revoked: bool,
}

impl Consumer {
    /// The next event, or `None` once every assigned partition has reached its stop.
    ///
    /// It is cancel-safe. After an error it only repeats that error, but what it gave before
    /// can still be committed.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let event = self.advance().await;
        event.inspect_err(|error| self.failure = Some(error.clone()))
    }

    async fn advance(&mut self) -> Result<Option<Event>, Error> {
        self.holding.take_if(|holding| holding.is_revoked);
        let Some(Holding { grant, feed, is_revoked }) = &mut self.holding else {
            let stopped = || Refusal::new(Reason::Other, "the consumer's task has stopped");
            let mut grant = self.grants.recv().await.ok_or_else(stopped)??;
            let pointers = std::mem::take(&mut grant.pointers);
            let assigned = pointers.iter().map(|it| (it.topic.clone(), it.partition)).collect();
            let feed = Feed::new(self.options.clone(), pointers);
            self.holding = Some(Holding { grant, feed, is_revoked: false });
            return Ok(Some(Event::Assigned(assigned)));
        };
        let record = async {
            match feed.next().await? {
                // A member with no partitions stands by for some.
                None if self.options.stop == Stop::Never => std::future::pending().await,
                None => Ok(None),
                Some(Item::Record(record)) => Ok(Some(Event::Record(record))),
                Some(Item::Gap(gap)) => Ok(Some(Event::Gap(gap))),
            }
        };
        tokio::select! {
            biased;
            _ = &mut grant.revoked => {
                *is_revoked = true;
                Ok(Some(Event::Revoking))
            }
            record = record => record,
        }
    }

    /// Moves the group's pointers past every record that [`Self::next`] has given since the
    /// last assignment, and returns once a majority has them on disk. It never moves one back.
    ///
    /// [`Reason::Rebalanced`] means that the group has gone on without this member, and that
    /// those records will be delivered again. Keep calling [`Self::next`] to join it again.
    /// Each partition is judged by itself: if only some pointers moved, the error is
    /// [`Error::Unknown`].
    pub async fn commit(&mut self) -> Result<(), Error> {
        let Some(Holding { grant, feed, .. }) = &mut self.holding else { return Ok(()) };
        let pointers = feed.uncommitted();
        if pointers.is_empty() {
            return Ok(());
        }
        let ConsumerBuilder { client, group, .. } = &*self.options;
        let member = &grant.member;
        let some_moved = Mutex::new(false);
        let attempt = |connection: Connection, timeout_ms| {
            let (group, member, pointers) = (group.clone(), Some(member.clone()), pointers.clone());
            let request = v1::CommitRequest { group, member, pointers, rewind: false, timeout_ms };
            let some_moved = &some_moved;
            async move {
                let response = connection.groups().commit(request).await?;
                let pointers = &response.get_ref().pointers;
                *some_moved.lock() |= pointers.iter().any(|it| it.objection.is_none());
                Ok(response)
            }
        };
        let first_objection =
            |it: &v1::CommitResponse| it.pointers.iter().find_map(|it| it.objection.clone());
        let outcome = client.change_group(attempt, first_objection).await;
        outcome.map_err(|error| match error {
            Error::Refused(_) | Error::Unreachable(_) if *some_moved.lock() => {
                Error::Unknown(format!("only some pointers moved: {error}"))
            }
            error => error,
        })?;
        feed.committed();
        Ok(())
    }

    /// Leaves the group without committing, so that the others take over at once. A static
    /// member keeps its place instead. A consumer that is merely dropped keeps its partitions
    /// until its session times out.
    pub async fn close(mut self) -> Result<(), Error> {
        self.session.abort();
        drop((&mut self.session).await);
        let ConsumerBuilder { client, group, instance_id, .. } = &*self.options;
        let member_id = self.member_id.lock().clone();
        if member_id.is_empty() || instance_id.is_some() {
            return Ok(());
        }
        let attempt = |connection: Connection, timeout_ms| {
            let members = vec![v1::Leaver { member_id: member_id.clone(), ..Default::default() }];
            let request = v1::LeaveRequest { group: group.clone(), members, timeout_ms };
            async move { connection.groups().leave(request).await }
        };
        // A member that the group does not know has left already.
        client.change_group(attempt, |response| response.objection.clone()).await.map(drop)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.session.abort();
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("group", &self.options.group)
            .field("member_id", &*self.member_id.lock())
            .finish_non_exhaustive()
    }
}
