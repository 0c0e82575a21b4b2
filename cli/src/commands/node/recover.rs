//! `asof node recover`. Invariant: what may be lost is said before anything changes, and nothing
//! changes without `--yes` or a person's answer.

use std::path::PathBuf;

use asof_client::NodeId;
use asof_node::Recovery;

use super::{list::partition_name, named};
use crate::{
    failure::Failure,
    output::{confirm, count, print, say},
    values::parse_id,
};

#[derive(clap::Args)]
#[command(after_help = "\
Use it only when the lost nodes' disks will never come back. Stop every node that survives, run \
this on each with the same --lost, and then start them. The lost nodes are refused from then on. \
Start their replacements with --join at a survivor, or they may found a second cluster.

Example:
  asof node recover --data /var/lib/asof --lost 2,3")]
pub struct Recover {
    /// The data directory of a node that survives, and is stopped
    #[arg(long, env = "ASOF_DATA", value_name = "DIR")]
    data: PathBuf,

    /// The nodes that are lost for good
    #[arg(long, required = true, value_name = "ID,...", value_delimiter = ',', value_parser = parse_id)]
    lost: Vec<NodeId>,

    /// Revive this node's copy of a partition that was left alone; it may overwrite longer ones
    #[arg(long, value_name = "TOPIC/PARTITION")]
    trust: Vec<String>,

    /// Only say what would happen
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Recover {
    pub async fn run(self) -> Result<(), Failure> {
        let Self { data, lost, trust, dry_run, yes } = self;
        let failed = |error| Failure::other(format!("cannot recover {data:?}: {error}"));
        let recovery =
            Recovery::plan(&data, &lost.iter().copied().collect(), &trust).map_err(failed)?;
        let revived = recovery.revived.iter().map(|it| {
            let fate = format!("goes on with what is on {}", named(&it.survivors));
            [partition_name(&it.topic, it.partition), fate]
        });
        let gone = (recovery.gone.iter()).map(|(topic, partition)| {
            [partition_name(topic, *partition), "has no copy left".into()]
        });
        let passed_over = (recovery.passed_over.iter()).map(|(topic, partition)| {
            [
                partition_name(topic, *partition),
                "is left alone: this copy may predate a move".into(),
            ]
        });
        let stranded = (recovery.stranded.iter()).map(|(topic, partition)| {
            let fate = "was moving from the lost nodes, and may have no whole copy left";
            [partition_name(topic, *partition), fate.into()]
        });
        let rows = revived.chain(gone).chain(stranded).chain(passed_over);
        print(|output| output.table(["PARTITION", "FATE"], rows))?;
        if !recovery.gone.is_empty() {
            say("A partition with no copy left stays frozen until its topic is deleted, or \
                 `asof node refound` begins it again empty.");
        }
        if !recovery.passed_over.is_empty() {
            say("A partition that is left alone goes on from the other survivors' copies. If it \
                 stays frozen once all are up, stop the node with the longest copy and run this \
                 there again with --trust TOPIC/PARTITION.");
        }
        say(format_args!(
            "On node {}, {} lost a majority. Whatever only {} held is gone, even if it was \
             acknowledged: records, consumer groups' offsets, and changes to topics, schemas and \
             users. New records will reuse the offsets of those that are gone.",
            recovery.node,
            count(recovery.revived.len() as u64, "group"),
            named(&lost),
        ));
        if dry_run {
            return Ok(());
        }
        if !yes {
            confirm(format_args!("Give up {} for good?", named(&lost)), "accept that loss")?;
        }
        recovery.carry_out().await.map_err(failed)?;
        say("Recovered. Do the same on every other node that survives, and then start them all.");
        say("Start every empty node with --join (ASOF_JOIN) and a survivor's peer address. With \
             --peers alone, empty founders that no survivor reaches form a second cluster.");
        Ok(())
    }
}
