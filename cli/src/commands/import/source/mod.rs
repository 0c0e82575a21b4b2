//! The Kafka cluster that is being imported.
//!
//! Invariant: no request here changes it. A request is tried again, after a new look at the
//! leaders, until it has failed for the whole timeout.

mod connection;
mod groups;
mod options;
mod sasl;

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use asof_kafka::{ErrorCode, Request, describe_configs, fetch, list_offsets, metadata};
use asof_proto::Offset;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep, timeout};

use self::connection::{Connection, Dialer, Fault};
pub use self::{groups::SourceGroup, options::SourceOptions};
use crate::failure::Failure;

const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A page is this large, or one batch.
const PAGE_BYTES: i32 = 2 << 20;
const PAGE_WAIT_MS: i32 = 500;
const READ_UNCOMMITTED: i8 = 0;
const READ_COMMITTED: i8 = 1;
const TOPIC_RESOURCE: i8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceTopic {
    pub name: String,
    pub partitions: u32,
    /// Tells it from topics of other clusters and, from Kafka 2.8 on, from earlier ones of its name.
    pub identity: String,
}

/// A topic's name and one of its partitions.
pub type Place<'a> = (&'a str, u32);

#[derive(Clone, Copy)]
pub enum Edge {
    Start,
    /// No open transaction lies before it.
    StableEnd,
    End,
}

#[derive(Default)]
struct Routes {
    brokers: BTreeMap<i32, String>,
    /// By topic, and then by partition.
    leaders: BTreeMap<String, BTreeMap<i32, i32>>,
}

pub struct Source {
    dialer: Dialer,
    seeds: Vec<String>,
    /// `None`: all but Kafka's own.
    names: Option<Vec<String>>,
    routes: RefCell<Routes>,
    /// By address. As many as there have been requests to that broker at once.
    idle: RefCell<BTreeMap<String, Vec<Connection>>>,
}

impl Source {
    /// Finds these topics, or all. It does not wait for a cluster that cannot be reached.
    pub async fn open(
        options: &SourceOptions,
        names: &[String],
    ) -> Result<(Self, Vec<SourceTopic>), Failure> {
        let mut source = Self {
            dialer: options.dialer()?,
            seeds: options.source.clone(),
            names: (!names.is_empty()).then(|| names.to_vec()),
            routes: RefCell::default(),
            idle: RefCell::default(),
        };
        let listing =
            source.list().await.map_err(|(Fault::Passing(why) | Fault::Final(why))| {
                Failure::other(format!("cannot reach Kafka at {why}"))
                    .note("A cluster may need --source-tls, --source-tls-ca or --source-user.")
            })?;
        let topics = topics_in(&listing, names.is_empty());
        let topics = topics.map_err(|(Fault::Passing(why) | Fault::Final(why))| {
            Failure::other(format!("cannot find a topic in Kafka: {why}"))
        })?;
        source.names = Some(topics.iter().map(|topic| topic.name.clone()).collect());
        Ok((source, topics))
    }

    /// The same topics, as they are now.
    pub async fn topics(&self) -> Result<Vec<SourceTopic>, Failure> {
        self.persist("list topics", async || topics_in(&self.list().await?, false)).await
    }

    pub async fn settings(&self, topic: &str) -> Result<Vec<describe_configs::Config>, Failure> {
        let resource = describe_configs::Resource {
            resource_type: TOPIC_RESOURCE,
            resource_name: topic.into(),
            configuration_keys: None,
        };
        let request = describe_configs::Request { resources: vec![resource], ..<_>::default() };
        let attempt = async || {
            let result = self.call(&self.leader((topic, 0))?, &request).await?.results.pop();
            let result = result.ok_or_else(unanswered)?;
            Fault::check(result.error_code).map(|()| result.configs)
        };
        self.persist(&format!("read the settings of {topic}"), attempt).await
    }

    /// One edge of each partition, in the order asked.
    pub async fn edges(&self, places: &[Place<'_>], edge: Edge) -> Result<Vec<Offset>, Failure> {
        let (timestamp, isolation_level) = match edge {
            Edge::Start => (-2, READ_UNCOMMITTED),
            Edge::StableEnd => (-1, READ_COMMITTED),
            Edge::End => (-1, READ_UNCOMMITTED),
        };
        let attempt = async || {
            let mut by_leader = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
            for &(name, partition) in places {
                let partition_index = partition.cast_signed();
                let wanted =
                    list_offsets::Partition { partition_index, timestamp, ..<_>::default() };
                by_leader
                    .entry(self.leader((name, partition))?)
                    .or_default()
                    .entry(name)
                    .or_default()
                    .push(wanted);
            }
            let mut found = BTreeMap::new();
            for (leader, topics) in by_leader {
                let topic = |(name, partitions): (&str, _)| list_offsets::Topic {
                    name: name.into(),
                    partitions,
                };
                let topics = topics.into_iter().map(topic).collect();
                let request = list_offsets::Request { isolation_level, topics, ..<_>::default() };
                for topic in self.call(&leader, &request).await?.topics {
                    for answer in topic.partitions {
                        let (name, partition) =
                            (topic.name.clone(), answer.partition_index.cast_unsigned());
                        Fault::check(answer.error_code)
                            .map_err(|it| it.at(&format!("{name}/{partition}")))?;
                        found.extend(
                            u64::try_from(answer.offset).map(|at| ((name, partition), Offset(at))),
                        );
                    }
                }
            }
            let each =
                places.iter().map(|&(name, partition)| found.get(&(name.to_owned(), partition)));
            each.map(|offset| offset.copied().ok_or_else(unanswered)).collect()
        };
        self.persist("list offsets", attempt).await
    }

    /// Committed batches from the one that holds `from`, which must be before the stable end.
    /// `None` if the log no longer has that offset.
    pub async fn page(
        &self,
        place: Place<'_>,
        from: Offset,
    ) -> Result<Option<fetch::PartitionResponse>, Failure> {
        let (name, partition) = place;
        let wanted = fetch::Partition {
            partition: partition.cast_signed(),
            fetch_offset: from.0.cast_signed(),
            partition_max_bytes: PAGE_BYTES,
            ..<_>::default()
        };
        let request = fetch::Request {
            max_wait_ms: PAGE_WAIT_MS,
            min_bytes: 1,
            max_bytes: PAGE_BYTES,
            isolation_level: READ_COMMITTED,
            topics: vec![fetch::Topic {
                topic: name.into(),
                partitions: vec![wanted],
                ..<_>::default()
            }],
            ..<_>::default()
        };
        let attempt = async || {
            let response = self.call(&self.leader(place)?, &request).await?;
            Fault::check(response.error_code)?;
            let page = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
            let page = page.ok_or_else(unanswered)?;
            if page.error_code == ErrorCode::OFFSET_OUT_OF_RANGE {
                return Ok(None);
            }
            Fault::check(page.error_code)?;
            // A quota or slow tiered storage gives an empty answer too, so one is never a gap.
            match page.records.as_ref().is_some_and(|records| !records.is_empty()) {
                true => Ok(Some(page)),
                false => Err(Fault::Passing("it sends no records".into())),
            }
        };
        self.persist(&format!("read {name}/{partition} at offset {from}"), attempt).await
    }

    async fn persist<T>(
        &self,
        deed: &str,
        attempt: impl AsyncFn() -> Result<T, Fault>,
    ) -> Result<T, Failure> {
        let deadline = Instant::now() + self.dialer.timeout;
        loop {
            match attempt().await {
                Ok(answer) => return Ok(answer),
                Err(Fault::Passing(_)) if Instant::now() < deadline => {
                    sleep(RETRY_DELAY).await;
                    drop(self.list().await);
                }
                Err(Fault::Passing(why) | Fault::Final(why)) => {
                    return Err(Failure::other(format!("cannot {deed} in Kafka: {why}")));
                }
            }
        }
    }

    /// Asks the first broker that answers about the topics, and notes their leaders.
    async fn list(&self) -> Result<metadata::Response, Fault> {
        let named = |name: &String| metadata::Topic { name: Some(name.clone()), ..<_>::default() };
        let topics = self.names.as_ref().map(|names| names.iter().map(named).collect());
        let request =
            metadata::Request { topics, allow_auto_topic_creation: false, ..<_>::default() };
        let mut fault = unanswered();
        for address in self.brokers().iter().chain(&self.seeds) {
            match self.call(address, &request).await {
                Ok(listing) => {
                    self.routes.replace(Routes::of(&listing));
                    return Ok(listing);
                }
                Err(Fault::Final(why)) => return Err(Fault::Final(why)),
                Err(passing) => fault = passing,
            }
        }
        Err(fault)
    }

    fn brokers(&self) -> Vec<String> {
        self.routes.borrow().brokers.values().cloned().collect()
    }

    fn leader(&self, (name, partition): Place<'_>) -> Result<String, Fault> {
        let routes = self.routes.borrow();
        let leader = routes.leaders.get(name).and_then(|it| it.get(&partition.cast_signed()));
        let address = leader.and_then(|leader| routes.brokers.get(leader)).cloned();
        address.ok_or_else(|| Fault::Passing(format!("{name}/{partition} has no leader")))
    }

    async fn call<R: Request>(&self, address: &str, request: &R) -> Result<R::Response, Fault> {
        let idle = self.idle.borrow_mut().get_mut(address).and_then(Vec::pop);
        let exchange = async {
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.dialer.dial(address).await?,
            };
            let response = connection.call(request).await?;
            self.idle.borrow_mut().entry(address.into()).or_default().push(connection);
            Ok(response)
        };
        // Half, so that there is time to turn to another broker.
        let outcome = timeout(self.dialer.timeout / 2, exchange).await;
        outcome.unwrap_or_else(|_| Err(Fault::Passing("no answer in time".into()))).map_err(
            |fault| {
                self.idle.borrow_mut().remove(address);
                fault.at(address)
            },
        )
    }
}

impl Routes {
    fn of(listing: &metadata::Response) -> Self {
        let address = |metadata::Broker { node_id, host, port, .. }: &metadata::Broker| match host
            .contains(':')
        {
            true => (*node_id, format!("[{host}]:{port}")),
            false => (*node_id, format!("{host}:{port}")),
        };
        let leaders = |topic: &metadata::TopicResponse| {
            let partitions = topic.partitions.iter().map(|it| (it.partition_index, it.leader_id));
            (topic.name.clone().unwrap_or_default(), partitions.collect())
        };
        Self {
            brokers: listing.brokers.iter().map(address).collect(),
            leaders: listing.topics.iter().map(leaders).collect(),
        }
    }
}

/// In order of name.
fn topics_in(
    listing: &metadata::Response,
    skips_internal: bool,
) -> Result<Vec<SourceTopic>, Fault> {
    let mut topics = BTreeMap::new();
    for topic in &listing.topics {
        let name = topic.name.clone().unwrap_or_default();
        if skips_internal && (topic.is_internal || name.starts_with("__")) {
            continue;
        }
        Fault::check(topic.error_code).map_err(|fault| fault.at(&name))?;
        let cluster = listing.cluster_id.as_deref().unwrap_or_default();
        let digest = Sha256::new()
            .chain_update(topic.topic_id.0.to_be_bytes())
            .chain_update(cluster)
            .finalize();
        let digits: String = digest.iter().take(12).map(|byte| format!("{byte:02x}")).collect();
        let (partitions, identity) = (topic.partitions.len() as u32, format!("kafka-{digits}"));
        topics.insert(name.clone(), SourceTopic { name, partitions, identity });
    }
    Ok(topics.into_values().collect())
}

fn unanswered() -> Fault {
    Fault::Passing("its answer leaves out what was asked".into())
}
