//! `asof topic`. Invariant: nothing is deleted without `--yes` or a person's answer.

mod trim;

use std::{collections::BTreeMap, io};

use asof_client::{NewTopic, PartitionOffsets, Route, TopicChange};
use serde::Serialize;

use self::trim::Trim;
use super::Connection;
use crate::{
    failure::Failure,
    output::{Output, confirm, count, or_dash, print, say, spinner},
    values::parse_setting,
};

pub const EXAMPLES: &str =
    "Examples:\n  asof topic create events --partitions 3\n  asof topic list";

#[derive(clap::Subcommand)]
pub enum Topic {
    /// Create a topic, and return once every partition takes writes
    #[command(
        after_help = "Example:\n  asof topic create ledger --partitions 3 --set immutable=true"
    )]
    Create {
        /// Letters, digits, '.', '_' and '-'
        name: String,
        /// How many partitions [default: 1]
        #[arg(long, value_name = "N")]
        partitions: Option<u32>,
        /// Copies of each partition: 1, 3 or 5 [default: 3, or 1 on a smaller cluster]
        #[arg(long, value_name = "N")]
        replicas: Option<u32>,
        /// A setting, such as immutable=true or max.message.bytes=1048576; may be repeated
        #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting)]
        settings: Vec<(String, String)>,
        #[command(flatten)]
        connection: Connection,
    },
    /// List the topics
    #[command(after_help = "Example:\n  asof topic list --json")]
    List {
        #[command(flatten)]
        connection: Connection,
    },
    /// Show a topic's settings, and where its partitions live
    #[command(after_help = "Example:\n  asof topic describe events")]
    Describe {
        /// The topic
        name: String,
        #[command(flatten)]
        connection: Connection,
    },
    /// Change a topic's settings or its number of replicas, or add partitions
    #[command(
        group = clap::ArgGroup::new("change").required(true).multiple(true),
        after_help = "Examples:\n  asof topic alter events --set retention.ms=86400000\n  \
                      asof topic alter events --reset retention.ms --partitions 6"
    )]
    Alter {
        /// The topic
        name: String,
        /// A setting to change; may be repeated
        #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting, group = "change")]
        settings: Vec<(String, String)>,
        /// A setting to put back to its default; may be repeated
        #[arg(long, value_name = "KEY", group = "change")]
        reset: Vec<String>,
        /// Add partitions until there are this many; keys then choose different partitions
        #[arg(long, value_name = "N", group = "change")]
        partitions: Option<u32>,
        /// Start giving each partition 1, 3 or 5 replicas; `asof node moves` shows the progress
        #[arg(long, value_name = "N", group = "change")]
        replicas: Option<u32>,
        #[command(flatten)]
        connection: Connection,
    },
    /// Remove the oldest records of a topic
    Trim(Trim),
    /// Delete a topic and all its records
    #[command(after_help = "Example:\n  asof topic delete scratch --yes")]
    Delete {
        /// The topic
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Topic {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Create { name, partitions, replicas, settings, connection } => {
                let mut new = NewTopic::new(name);
                new = partitions.into_iter().fold(new, NewTopic::partitions);
                new = replicas.into_iter().fold(new, NewTopic::replicas);
                new = settings.into_iter().fold(new, |new, (key, value)| new.set(key, value));
                let client = connection.client()?;
                let waiting = spinner("waiting until every partition takes writes");
                let topic = client.create_topic(new).await?;
                drop(waiting);
                announce("Created", &topic, &connection)
            }
            Self::List { connection } => {
                let topics = connection.client()?.list_topics().await?;
                print(|output| list(output, &topics, connection.json))
            }
            Self::Describe { name, connection } => {
                let client = connection.client()?;
                let described = client.describe_topic(&name).await?;
                // A description needs no quorum, so without one the lag is left unknown.
                let offsets = match described.routes.iter().any(|route| route.leader.is_some()) {
                    true => client.offsets(&name).await.unwrap_or_default(),
                    false => Vec::new(),
                };
                let routes = described.routes.iter().map(|route| RouteLine::new(route, &offsets));
                print(|output| {
                    describe(output, &described.topic, routes.collect(), connection.json)
                })
            }
            Self::Alter { name, settings, reset, partitions, replicas, connection } => {
                let client = connection.client()?;
                if let Some(replicas) = replicas {
                    client.set_replicas(&name, replicas).await?;
                }
                let mut change = reset.into_iter().fold(TopicChange::default(), TopicChange::reset);
                change = partitions.into_iter().fold(change, TopicChange::partitions);
                change = settings.into_iter().fold(change, |it, (key, value)| it.set(key, value));
                let topic = client.alter_topic(&name, change).await?;
                announce("Altered", &topic, &connection)
            }
            Self::Trim(trim) => trim.run().await,
            Self::Delete { name, yes, connection } => {
                let client = connection.client()?;
                let topic = client.describe_topic(&name).await?.topic;
                if !yes {
                    confirm(
                        format_args!("Delete topic {name} and all its records?"),
                        "delete the topic",
                    )?;
                }
                client.delete_topic(&name).await?;
                announce("Deleted", &topic, &connection)
            }
        }
    }
}

#[derive(Serialize)]
struct Line<'a> {
    name: &'a str,
    id: u64,
    partitions: u32,
    replicas: u32,
    trail: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    restored_from: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    restoring: bool,
    settings: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    routes: Vec<RouteLine>,
}

#[derive(Serialize)]
struct RouteLine {
    partition: u32,
    leader: Option<u32>,
    replicas: Vec<u32>,
    audit_lag: Option<u64>,
}

impl RouteLine {
    fn new(route: &Route, offsets: &[PartitionOffsets]) -> Self {
        Self {
            partition: route.partition,
            leader: route.leader.map(|node| node.0),
            replicas: route.replicas.iter().map(|node| node.0).collect(),
            audit_lag: offsets.get(route.partition as usize).and_then(|it| it.audit_lag),
        }
    }
}

impl<'a> Line<'a> {
    fn new(topic: &'a asof_client::Topic, routes: Vec<RouteLine>) -> Self {
        Self {
            name: &topic.name,
            id: topic.id.0,
            partitions: topic.partitions,
            replicas: topic.replicas,
            settings: &topic.settings,
            trail: topic.is_trail,
            restored_from: topic.restored_from.as_deref(),
            restoring: topic.is_restoring,
            routes,
        }
    }
}

fn summary(topic: &asof_client::Topic) -> String {
    let (partitions, replicas) =
        (count(topic.partitions, "partition"), count(topic.replicas, "replica"));
    format!("{} ({partitions}, {replicas})", topic.name)
}

fn announce(
    verb: &str,
    topic: &asof_client::Topic,
    connection: &Connection,
) -> Result<(), Failure> {
    if connection.json {
        return print(|output| output.json(&Line::new(topic, Vec::new())));
    }
    say(format_args!("{verb} topic {}.", summary(topic)));
    Ok(())
}

fn list(output: &mut Output, topics: &[asof_client::Topic], json: bool) -> io::Result<()> {
    if json {
        return topics.iter().try_for_each(|topic| output.json(&Line::new(topic, Vec::new())));
    }
    if topics.is_empty() {
        say("There are no topics that you may see. `asof topic create NAME` makes one.");
        return Ok(());
    }
    let rows = (topics.iter()).map(|topic| {
        [topic.name.clone(), topic.partitions.to_string(), topic.replicas.to_string()]
    });
    output.table(["NAME", "PARTITIONS", "REPLICAS"], rows)
}

fn describe(
    output: &mut Output,
    topic: &asof_client::Topic,
    routes: Vec<RouteLine>,
    json: bool,
) -> io::Result<()> {
    if json {
        return output.json(&Line::new(topic, routes));
    }
    let kind = if topic.is_trail { "Audit trail" } else { "Topic" };
    output.line(format_args!("{kind} {}, id {}", summary(topic), topic.id))?;
    if let Some(backup) = &topic.restored_from {
        let state = if topic.is_restoring { "Being restored" } else { "Restored" };
        output.line(format_args!("{state} from backup {backup}"))?;
    }
    output.line("")?;
    let settings = topic.settings.iter().map(|(key, value)| [key.clone(), value.clone()]);
    output.table(["SETTING", "VALUE"], settings)?;
    output.line("")?;
    let rows = routes.iter().map(|route| {
        let replicas: Vec<_> = route.replicas.iter().map(ToString::to_string).collect();
        [
            route.partition.to_string(),
            or_dash(route.leader),
            replicas.join(","),
            or_dash(route.audit_lag),
        ]
    });
    output.table(["PARTITION", "LEADER", "REPLICAS", "AUDIT LAG"], rows)
}
