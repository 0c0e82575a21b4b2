//! `asof node refound`. Invariant: only the partitions that were listed and agreed to are changed.

use serde_json::json;

use super::list::partition_name;
use crate::{
    commands::Connection,
    failure::Failure,
    output::{confirm, count, print, say},
};

#[derive(clap::Args)]
#[command(after_help = "\
It is refused for a partition that has a leader, or of which any node may still hold something. \
The disks that held it are refused from then on. The name (groups) stands for the consumer \
groups' coordinator.

Examples:
  asof node refound ledger --dry-run
  asof node refound '(groups)'")]
pub struct Refound {
    /// The topic, or (groups)
    topic: String,

    /// Only these partitions [default: all that have no copy left]
    #[arg(long, value_name = "P,...", value_delimiter = ',')]
    partition: Vec<u32>,

    /// Only say what would happen
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    connection: Connection,
}

impl Refound {
    pub async fn run(self) -> Result<(), Failure> {
        let Self { topic, partition, dry_run, yes, connection } = self;
        let client = connection.client()?;
        let plan = client.plan_refounding(&topic, &partition).await?;
        let lost = plan.lost.iter().map(|&it| (it, None));
        let kept = plan.kept.iter().map(|(&it, why)| (it, Some(why)));
        let rows: Vec<_> = lost.chain(kept).collect();
        if rows.is_empty() {
            say("Nothing of that is frozen, so there is nothing to refound.");
            return Ok(());
        }
        print(|output| match connection.json {
            true => rows.iter().try_for_each(|(partition, why)| {
                let lost = why.is_none();
                let line =
                    json!({"topic": topic, "partition": partition, "lost": lost, "detail": why});
                output.json(&line)
            }),
            false => {
                let rows = rows.iter().map(|&(partition, why)| {
                    let fate = match why {
                        None => "has no copy left, and begins again empty".to_owned(),
                        Some(why) => format!("is left alone: {why}"),
                    };
                    [partition_name(&topic, partition), fate]
                });
                output.table(["PARTITION", "FATE"], rows)
            }
        })?;
        if plan.lost.is_empty() {
            return Err(Failure::other("nothing was refounded, since a copy may be left"));
        }
        let partitions = count(plan.lost.len() as u64, "partition");
        say(format_args!(
            "Everything that was in {partitions} is gone: records, or groups' pointers. Offsets \
             start from 0 again, so consumers that had read further must be moved back."
        ));
        if dry_run {
            return Ok(());
        }
        if !yes {
            confirm(format_args!("Begin {partitions} again, empty?"), "accept that loss")?;
        }
        client.refound(&topic, &plan.lost).await?;
        say("Refounded. `asof node moves --wait` returns once they have all their replicas.");
        Ok(())
    }
}
