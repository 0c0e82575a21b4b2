//! `asof status`. Invariant: `--wait` goes on only while the cluster keeps
//! getting better than it has yet been, so flapping cannot hold it for ever.

use std::{
    io,
    time::{Duration, Instant},
};

use asof_client::{Client, ClusterStatus, NodeVerification, PartitionStatus, ReplicaState};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::Connection;
use crate::{
    failure::Failure,
    output::{Output, count, or_dash, print, progress_bar, say},
};

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "\
Exit status: 3 if anything is frozen; 1 if --wait gives up or --verify leaves damage.

Example:
  asof status --wait --timeout 30s")]
pub struct Status {
    /// Wait until all nodes are up and every replica is caught up and voting
    #[arg(long)]
    wait: bool,

    /// First have every replica check and repair all its files
    #[arg(long)]
    verify: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Status {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.connection.client()?;
        let mut reports = Vec::new();
        if self.verify {
            if self.wait {
                let all_up =
                    |it: &ClusterStatus| it.cluster.is_some() && it.nodes.iter().all(|n| n.up);
                wait(&client, all_up).await?;
            }
            reports = verify(&client).await?;
        }
        let problems: Vec<_> = (reports.iter())
            .flat_map(|it| it.problems.iter().map(|problem| format!("node {}: {problem}", it.node)))
            .collect();
        let status = match self.wait && problems.is_empty() {
            true => wait(&client, |status| status.healthy).await?,
            false => client.status().await?,
        };
        print(|output| match self.connection.json {
            true => output.json(&to_json(&status, &reports)),
            false => show(output, &status),
        })?;

        if !problems.is_empty() {
            let failure = Failure::other("the check left problems:");
            return Err(problems.iter().fold(failure, Failure::note));
        }
        if self.wait && !status.healthy {
            let timeout = humantime::format_duration(client.timeout());
            let failure =
                Failure::other(format!("no progress for {timeout}: {}", summary(&status)));
            return Err(failure.note(advice(&status)));
        }
        if groups(&status).any(PartitionStatus::is_frozen) {
            return Err(Failure::refused(summary(&status)).note(advice(&status)));
        }
        Ok(())
    }
}

/// Polls until `is_done`, or until the timeout passes without progress. Returns the last status.
async fn wait(
    client: &Client,
    is_done: impl Fn(&ClusterStatus) -> bool,
) -> Result<ClusterStatus, Failure> {
    let bar = progress_bar(None, "{spinner} waiting: {wide_msg}");
    let mut best = [i128::MIN; 4];
    let mut progressed = Instant::now();
    loop {
        let status = client.status().await?;
        for (best, now) in best.iter_mut().zip(measures(&status)) {
            if now > *best {
                (*best, progressed) = (now, Instant::now());
            }
        }
        if is_done(&status) || progressed.elapsed() >= client.timeout() {
            return Ok(status);
        }
        bar.set_message(summary(&status));
        bar.tick();
        tokio::time::sleep(POLL).await;
    }
}

/// Figures that rise as a cluster recovers. Fresh writes to healthy replicas move none of them.
fn measures(status: &ClusterStatus) -> [i128; 4] {
    let ailing = || {
        let replicas = groups(status).flat_map(|group| &group.replicas);
        replicas.filter(|replica| replica.state != ReplicaState::Current)
    };
    let catching_up = ailing().filter(|replica| replica.state != ReplicaState::Down);
    let frozen = groups(status).filter(|group| group.is_frozen()).count();
    let sound = i128::from(status.partition_count) * 6 - (ailing().count() + frozen) as i128;
    [
        status.nodes.iter().filter(|node| node.up).count() as i128,
        sound,
        catching_up.map(|replica| i128::from(replica.end.0)).sum(),
        status.nodes.iter().map(|node| i128::from(node.repaired)).sum(),
    ]
}

async fn verify(client: &Client) -> Result<Vec<NodeVerification>, Failure> {
    let tally = |reports: &[NodeVerification]| {
        let checked = HumanBytes(reports.iter().map(|report| report.checked_bytes).sum());
        let repaired: u64 = reports.iter().map(|report| report.repaired).sum();
        format!("{checked} checked, {repaired} repaired")
    };
    let bar = progress_bar(None, "{spinner} verifying: {wide_msg}");
    let reports = client.verify(|reports| bar.set_message(tally(reports))).await?;
    bar.finish_and_clear();
    let checked =
        reports.iter().filter(|it| it.checked_bytes > 0 || it.problems.is_empty()).count();
    say(format_args!("Verified {}: {}.", count(checked as u64, "node"), tally(&reports)));
    Ok(reports)
}

fn groups(status: &ClusterStatus) -> impl Iterator<Item = &PartitionStatus> {
    [&status.metadata].into_iter().chain(&status.partitions)
}

/// What is wrong, in one line.
fn summary(status: &ClusterStatus) -> String {
    if status.healthy {
        return "healthy".into();
    }
    let mut parts = Vec::new();
    if status.cluster.is_none() {
        parts.push("the cluster has not formed yet".to_owned());
    } else if status.metadata.is_frozen() {
        parts.push("metadata frozen".to_owned());
    }
    let mut tally = |number: usize, noun, state: &dyn std::fmt::Display| {
        parts.extend((number > 0).then(|| format!("{} {state}", count(number as u64, noun))));
    };
    tally(status.partitions.iter().filter(|it| it.is_frozen()).count(), "partition", &"frozen");
    tally(status.nodes.iter().filter(|node| !node.up).count(), "node", &"down");
    use ReplicaState::{Behind, Damaged, Rejoining, Repairing};
    for state in [Damaged, Repairing, Rejoining, Behind] {
        let replicas = groups(status).flat_map(|group| &group.replicas);
        tally(replicas.filter(|replica| replica.state == state).count(), "replica", &state);
    }
    if parts.is_empty() { "not healthy yet".into() } else { parts.join(", ") }
}

/// What to do about a cluster that is not healthy.
fn advice(status: &ClusterStatus) -> &'static str {
    let is_frozen = groups(status).any(PartitionStatus::is_frozen);
    match (status.nodes.iter().all(|node| node.up), is_frozen) {
        _ if status.cluster.is_none() => {
            "Start every node in --peers. If they are running, their logs say why they do not meet."
        }
        (false, true) => {
            "Start the nodes that are down. If their disks are lost for good, see \
             `asof node recover --help`."
        }
        (false, false) => "Start the nodes that are down, or replace them: see `asof node --help`.",
        (true, true) => {
            "If this outlasts an election, `asof consume TOPIC --to-end` says why. For a partition \
             with no copy left, see `asof node refound --help`."
        }
        (true, false) => "The nodes' logs say what holds a replica up. --timeout waits longer.",
    }
}

fn show(output: &mut Output, status: &ClusterStatus) -> io::Result<()> {
    output.line(format_args!(
        "Cluster {}, as node {} sees it: {}",
        status.cluster.as_deref().unwrap_or("-"),
        status.node,
        summary(status),
    ))?;
    let topics = count(status.topic_count, "topic");
    output.line(format_args!("{topics}, {}", count(status.partition_count, "partition")))?;
    output.line("")?;
    let nodes = status.nodes.iter().map(|node| {
        let known = |number: u64| or_dash(node.up.then_some(number));
        [
            node.id.to_string(),
            or_dash(node.address.as_ref()),
            if node.up { "up" } else { "down" }.into(),
            known(node.replicas.into()),
            known(node.leads.into()),
            known(node.repaired),
        ]
    });
    output.table(["NODE", "ADDRESS", "STATE", "REPLICAS", "LEADS", "REPAIRED"], nodes)?;

    if !status.audit_lags.is_empty() {
        let lags = (status.audit_lags.iter())
            .map(|lag| [format!("{}/{}", lag.topic, lag.partition), lag.records.to_string()]);
        output.line("")?;
        output.table(["PARTITION", "AUDIT LAG"], lags)?;
    }

    let is_well = |group: &PartitionStatus| {
        !group.is_frozen() && group.replicas.iter().all(|it| it.state == ReplicaState::Current)
    };
    let rows: Vec<_> = groups(status).filter(|group| !is_well(group)).map(row).collect();
    if rows.is_empty() {
        return Ok(());
    }
    output.line("")?;
    output.table(["PARTITION", "LEADER", "REPLICAS"], rows)
}

fn row(group: &PartitionStatus) -> [String; 3] {
    let is_metadata = group.topic.is_empty();
    let replicas = group.replicas.iter().map(|replica| match replica.state {
        state if state == ReplicaState::Down || is_metadata => format!("{} {state}", replica.node),
        state => format!("{} {state} (end {})", replica.node, replica.end),
    });
    [
        if is_metadata {
            "(metadata)".into()
        } else {
            format!("{}/{}", group.topic, group.partition)
        },
        group.leader.map_or("frozen".into(), |node| node.to_string()),
        replicas.collect::<Vec<_>>().join(", "),
    ]
}

fn to_json(status: &ClusterStatus, reports: &[NodeVerification]) -> Value {
    let group = |group: &PartitionStatus| {
        let replicas = (group.replicas.iter())
            .map(|it| json!({"node": it.node.0, "state": it.state.to_string(), "end": it.end.0}));
        json!({
            "topic": Some(&group.topic).filter(|topic| !topic.is_empty()),
            "partition": group.partition,
            "leader": group.leader.map(|node| node.0),
            "state": if group.is_frozen() { "frozen" } else { "live" },
            "replicas": Value::from_iter(replicas),
        })
    };
    let nodes = status.nodes.iter().map(|node| {
        let report = reports.iter().find(|report| report.node == node.id).map(|it| {
            json!({"checked_bytes": it.checked_bytes, "repaired": it.repaired, "problems": it.problems})
        });
        json!({
            "id": node.id.0,
            "address": node.address,
            "up": node.up,
            "replicas": node.replicas,
            "leads": node.leads,
            "syncs": node.syncs,
            "repaired": node.repaired,
            "verification": report,
        })
    });
    let lags = (status.audit_lags.iter())
        .map(|lag| json!({"topic": lag.topic, "partition": lag.partition, "records": lag.records}));
    json!({
        "audit_lags": Value::from_iter(lags),
        "cluster": status.cluster,
        "node": status.node.0,
        "healthy": status.healthy,
        "topic_count": status.topic_count,
        "partition_count": status.partition_count,
        "nodes": Value::from_iter(nodes),
        "metadata": group(&status.metadata),
        "partitions": Value::from_iter(status.partitions.iter().map(group)),
    })
}
