//! `asof group`. Invariant: a lag is called live only if a quorum has just confirmed its end.

use std::io;

use asof_client::{GroupDescription, GroupProgress, GroupState, Start};
use serde_json::{Value, json};

use super::Connection;
use crate::{
    failure::Failure,
    output::{Output, confirm, count, or_dash, print, say},
    values::parse_start,
};

pub const EXAMPLES: &str = "\
Examples:
  asof consume events --group billing
  asof group describe billing
  asof group seek billing events --to earliest";

#[derive(clap::Subcommand)]
pub enum Group {
    /// List the groups
    #[command(after_help = "Example:\n  asof group list --json")]
    List {
        #[command(flatten)]
        connection: Connection,
    },
    /// Show a group's members or busy workers, its pointers and its lag
    #[command(after_help = "Example:\n  asof group describe billing")]
    Describe {
        /// The group
        name: String,
        #[command(flatten)]
        connection: Connection,
    },
    /// Move the pointers of a group that has no members, back or forward
    #[command(after_help = "Example:\n  asof group seek billing events --to 2026-01-31T09:00:00Z")]
    Seek {
        /// The group, which is created if need be
        name: String,
        /// The topic
        topic: String,
        /// Only this partition [default: all]
        #[arg(long, value_name = "P")]
        partition: Option<u32>,
        /// The next record to read: earliest, latest, an offset or an RFC 3339 time
        #[arg(long, value_name = "WHERE", value_parser = parse_start)]
        to: Start,
        #[command(flatten)]
        connection: Connection,
    },
    /// Delete a group that has no members, and its pointers
    #[command(after_help = "Example:\n  asof group delete billing --yes")]
    Delete {
        /// The group
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Group {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::List { connection } => {
                let groups = connection.client()?.list_groups().await?;
                print(|output| list(output, &groups, connection.json))
            }
            Self::Describe { name, connection } => {
                let described = connection.client()?.describe_group(&name).await?;
                print(|output| match connection.json {
                    true => output.json(&description_json(&described)),
                    false => describe(output, &described),
                })
            }
            Self::Seek { name, topic, partition, to, connection } => {
                let client = connection.client()?;
                let moved = client.seek_group(&name, &topic, partition.as_slice(), to).await?;
                print(|output| match connection.json {
                    true => moved.iter().try_for_each(|(partition, offset)| {
                        let line =
                            json!({"topic": topic, "partition": partition, "offset": offset.0});
                        output.json(&line)
                    }),
                    false => {
                        let rows = moved.iter().map(|(p, at)| [p.to_string(), at.to_string()]);
                        output.table(["PARTITION", "OFFSET"], rows)
                    }
                })
            }
            Self::Delete { name, yes, connection } => {
                let client = connection.client()?;
                if !yes {
                    client.describe_group(&name).await?;
                    confirm(
                        format_args!("Delete group {name} and its pointers?"),
                        "delete the group",
                    )?;
                }
                client.delete_group(&name).await?;
                if connection.json {
                    return print(|output| output.json(&json!({"name": name})));
                }
                say(format_args!("Deleted group {name}."));
                Ok(())
            }
        }
    }
}

fn state_name(state: GroupState) -> &'static str {
    match state {
        GroupState::Empty => "empty",
        GroupState::Stable => "stable",
        _ => "rebalancing",
    }
}

fn protocol_name(group: &asof_client::Group) -> &'static str {
    if group.coordinator_assigns { "consumer" } else { "classic" }
}

fn list(output: &mut Output, groups: &[asof_client::Group], json: bool) -> io::Result<()> {
    if json {
        return groups.iter().try_for_each(|group| {
            output.json(&json!({
                "name": group.name,
                "state": state_name(group.state),
                "members": group.members,
                "coordinator": group.coordinator.0,
            }))
        });
    }
    if groups.is_empty() {
        say("There are no groups. `asof consume TOPIC --group NAME` makes one.");
        return Ok(());
    }
    let rows = groups.iter().map(|group| {
        let (members, coordinator) = (group.members.to_string(), group.coordinator.to_string());
        [group.name.clone(), state_name(group.state).into(), members, coordinator]
    });
    output.table(["NAME", "STATE", "MEMBERS", "COORDINATOR"], rows)
}

/// "overtaken": records that the group has not read were removed.
fn condition(progress: &GroupProgress) -> &'static str {
    match progress.pointer {
        _ if progress.is_frozen => "frozen",
        Some(pointer) if pointer < progress.start => "overtaken",
        _ => "live",
    }
}

fn total_lag(described: &GroupDescription) -> u64 {
    described.partitions.iter().filter_map(|progress| progress.lag).sum()
}

fn description_json(described: &GroupDescription) -> Value {
    let members = described.members.iter().map(|member| {
        json!({
            "id": member.id,
            "instance": member.instance_id,
            "client": member.client_id,
            "host": member.host,
            "epoch": member.epoch,
        })
    });
    let partitions = described.partitions.iter().map(|progress| {
        json!({
            "topic": progress.topic,
            "partition": progress.partition,
            "offset": progress.pointer.map(|offset| offset.0),
            "start": progress.start.0,
            "end": progress.end.0,
            "lag": progress.lag,
            "state": condition(progress),
            "member": progress.member,
            "worker": progress.worker,
        })
    });
    json!({
        "name": described.group.name,
        "state": state_name(described.group.state),
        "coordinator": described.group.coordinator.0,
        "protocol": protocol_name(&described.group),
        "generation": described.generation,
        "assignor": described.assignor,
        "lag": total_lag(described),
        "members": members.collect::<Vec<_>>(),
        "partitions": partitions.collect::<Vec<_>>(),
    })
}

fn describe(output: &mut Output, described: &GroupDescription) -> io::Result<()> {
    let GroupDescription { group, generation, members, partitions, .. } = described;
    output.line(format_args!(
        "Group {} is {}: {}, generation {generation}, lag {}, coordinated by node {}",
        group.name,
        state_name(group.state),
        count(group.members, "member"),
        total_lag(described),
        group.coordinator
    ))?;
    if let Some(assignor) = described.assignor.as_ref().filter(|_| group.coordinator_assigns) {
        output.line(format_args!("It uses the consumer protocol, with the {assignor} assignor"))?;
    }
    if !members.is_empty() {
        output.line("")?;
        let rows = members.iter().map(|member| {
            let (instance, epoch) = (or_dash(member.instance_id.as_ref()), or_dash(member.epoch));
            [member.id.clone(), instance, member.client_id.clone(), member.host.clone(), epoch]
        });
        output.table(["MEMBER", "INSTANCE", "CLIENT", "HOST", "EPOCH"], rows)?;
    }
    if !partitions.is_empty() {
        output.line("")?;
        let rows = partitions.iter().map(|progress| {
            [
                progress.topic.clone(),
                progress.partition.to_string(),
                or_dash(progress.pointer),
                progress.end.to_string(),
                or_dash(progress.lag),
                condition(progress).into(),
                or_dash(progress.member.as_ref().or(progress.worker.as_ref())),
            ]
        });
        let has_workers = partitions.iter().any(|progress| progress.worker.is_some());
        let reader = if has_workers { "WORKER" } else { "MEMBER" };
        output.table(["TOPIC", "PARTITION", "OFFSET", "END", "LAG", "STATE", reader], rows)?;
    }
    Ok(())
}
