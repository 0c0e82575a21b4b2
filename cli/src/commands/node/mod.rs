//! `asof node`. Invariant: a command returns once the cluster has recorded it, and what it set
//! going carries on whether or not anyone waits.

mod list;
mod recover;
mod refound;

use std::time::Duration;

use asof_client::{Client, Layout, NodeId, NodeState};
use tokio::time::{Instant, sleep};

use super::Connection;
use crate::{
    failure::Failure,
    output::{confirm, count, print, progress_bar, say},
    values::parse_id,
};

pub const EXAMPLES: &str = "\
A node is added by starting it: see --join in `asof serve --help`.

Examples:
  asof node list
  asof node drain 3 --wait && asof node remove 3 --yes";

const POLL: Duration = Duration::from_millis(250);
/// How often a wait says what holds it up.
const REMINDER: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Node {
    /// List the nodes, and what each holds
    #[command(after_help = "Example:\n  asof node list")]
    List {
        #[command(flatten)]
        connection: Connection,
    },
    /// Move every replica off some nodes, which may be up or down
    #[command(after_help = "Examples:\n  asof node drain 4 5 --wait\n  asof node drain 4 --undo")]
    Drain {
        /// The nodes' ids
        #[arg(required = true, value_name = "ID", value_parser = parse_id)]
        nodes: Vec<NodeId>,
        /// Return only when they hold nothing
        #[arg(long)]
        wait: bool,
        /// Let them have replicas again
        #[arg(long, conflicts_with = "wait")]
        undo: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Take drained nodes out of the cluster for good
    #[command(after_help = "Example:\n  asof node remove 4 5 --yes")]
    Remove {
        /// The nodes' ids
        #[arg(required = true, value_name = "ID", value_parser = parse_id)]
        nodes: Vec<NodeId>,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Put a partition on the nodes that you choose
    #[command(
        group = clap::ArgGroup::new("where").required(true),
        after_help = "Examples:\n  asof node move events 0 --to 4,1,2 --wait\n  \
                      asof node move events 0 --cancel"
    )]
    Move {
        /// The topic
        topic: String,
        /// The partition
        partition: u32,
        /// 1, 3 or 5 nodes, the preferred leader first; balancing then leaves the partition alone
        #[arg(long, value_name = "ID,...", value_delimiter = ',', value_parser = parse_id, group = "where")]
        to: Vec<NodeId>,
        /// Call off its move, if any, and leave it to balancing again
        #[arg(long, group = "where")]
        cancel: bool,
        /// Return only when it is there
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// List the moves under way, and how far each has come
    #[command(after_help = "Example:\n  asof node moves --wait")]
    Moves {
        /// Return only when there are none
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        connection: Connection,
    },
    /// Show or change whether the nodes are evened out, and how fast replicas are copied
    #[command(
        after_help = "Example:\n  asof node balance --automatic false --bytes-per-second 10000000"
    )]
    Balance {
        /// Move replicas and leaders to even out the nodes and racks
        #[arg(long, value_name = "BOOL")]
        automatic: Option<bool>,
        /// The most that one node sends to replicas that are moving in, or 0 for no limit
        #[arg(long, value_name = "N")]
        bytes_per_second: Option<u64>,
        #[command(flatten)]
        connection: Connection,
    },
    /// Let a stopped node go on without a majority that is lost for good; this can lose records
    Recover(recover::Recover),
    /// Begin again, empty, the partitions of which no copy is left
    Refound(refound::Refound),
}

fn named(nodes: &[NodeId]) -> String {
    format!("node{} {}", if nodes.len() == 1 { "" } else { "s" }, list::joined(nodes))
}

impl Node {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::List { connection } => {
                let layout = connection.client()?.layout().await?;
                print(|output| list::nodes(output, &layout, connection.json))
            }
            Self::Drain { nodes, wait, undo, connection } => {
                let client = connection.client()?;
                client.set_draining(&nodes, !undo).await?;
                let outcome = match (undo, wait) {
                    (true, _) => "Stopped draining",
                    (_, false) => "Draining",
                    (_, true) => {
                        wait_for(&client, |it| is_drained(it, &nodes)).await.map(|()| "Drained")?
                    }
                };
                say(format_args!("{outcome} {}.", named(&nodes)));
                Ok(())
            }
            Self::Remove { nodes, yes, connection } => {
                if !yes {
                    confirm(format_args!("Remove {} for good?", named(&nodes)), "remove them")?;
                }
                connection.client()?.remove_nodes(&nodes).await?;
                say(format_args!("Removed {}.", named(&nodes)));
                Ok(())
            }
            Self::Move { topic, partition, to, cancel, wait, connection } => {
                let client = connection.client()?;
                client.move_partition(&topic, partition, &to).await?;
                if wait {
                    let is_it =
                        |it: &asof_client::Move| it.topic == topic && it.partition == partition;
                    wait_for(&client, |layout| Ok(!layout.moves.iter().any(is_it))).await?;
                }
                match (cancel, wait) {
                    (true, _) => say(format_args!("{topic}/{partition} is left to balancing.")),
                    (_, true) => say(format_args!("{topic}/{partition} has moved.")),
                    (_, false) => {
                        say(format_args!("Moving {topic}/{partition} to {}.", named(&to)))
                    }
                }
                Ok(())
            }
            Self::Moves { wait, connection } => {
                let client = connection.client()?;
                if wait {
                    return wait_for(&client, |it| Ok(it.moves.is_empty() && it.queued == 0)).await;
                }
                let layout = client.layout().await?;
                print(|output| list::moves(output, &layout, connection.json))
            }
            Self::Balance { automatic, bytes_per_second, connection } => {
                let client = connection.client()?;
                if automatic.is_some() || bytes_per_second.is_some() {
                    client.set_balancing(automatic, bytes_per_second).await?;
                }
                let layout = client.layout().await?;
                print(|output| list::balancing(output, &layout, connection.json))
            }
            Self::Recover(recover) => recover.run().await,
            Self::Refound(refound) => refound.run().await,
        }
    }
}

fn is_drained(layout: &Layout, nodes: &[NodeId]) -> Result<bool, Failure> {
    let states = || layout.nodes.iter().filter(|it| nodes.contains(&it.id)).map(|it| it.state);
    match states().any(|state| state == NodeState::Active) {
        true => Err(Failure::other("the drain was undone")),
        false => Ok(states().all(|state| state == NodeState::Drained)),
    }
}

/// Shows the progress of the moves until `is_done`, however long that takes.
async fn wait_for(
    client: &Client,
    is_done: impl Fn(&Layout) -> Result<bool, Failure>,
) -> Result<(), Failure> {
    let bar = progress_bar(None, "{spinner} {msg}");
    let mut remind_at = Instant::now() + REMINDER;
    loop {
        let layout = client.layout().await?;
        if is_done(&layout)? {
            return Ok(());
        }
        let behind: u64 = layout.moves.iter().map(|it| it.end.0.saturating_sub(it.copied.0)).sum();
        let progress = format!(
            "{} under way with {} to copy, {} queued",
            count(layout.moves.len() as u64, "move"),
            count(behind, "record"),
            layout.queued
        );
        if Instant::now() >= remind_at {
            remind_at = Instant::now() + REMINDER;
            match layout.moves.iter().find_map(|it| Some((it, it.obstacle.as_ref()?))) {
                Some((stuck, why)) => bar.suspend(|| {
                    say(format_args!("{progress}; {} waits: {why}", list::name(stuck)));
                }),
                None if bar.is_hidden() => say(&progress),
                None => {}
            }
        }
        bar.set_message(progress);
        sleep(POLL).await;
    }
}
