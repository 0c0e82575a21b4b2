//! `asof dev`: a local cluster to try things on.
//!
//! Invariant: the addresses are printed only once the cluster is healthy, and
//! from then on no single node's end stops the others.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsStr,
    io::ErrorKind,
    net::TcpListener,
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use asof_local::Spec;
use clap::Args;

use crate::{
    failure::Failure,
    output::{narrate, say},
    sandbox::{Sandbox, ending},
    signals::Stop,
    values::{
        Address, DEFAULT_HTTP_LISTEN, DEFAULT_KAFKA_LISTEN, DEFAULT_LISTEN, parse_partitions,
    },
};

const DEFAULT_NODES: u32 = 3;
const MAX_NODES: u32 = 15;
/// Long, as kept data may need recovery or repair. Ctrl-C ends the wait.
const START_PATIENCE: Duration = Duration::from_secs(120);
const STOP_PATIENCE: Duration = Duration::from_secs(10);
const WATCH_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = "\
Kafka clients create topics by using them, which `asof serve` allows only with --auto-create-topics.

Examples:
  asof dev
  asof dev --data ./cluster --default-partitions 3
  asof dev --nodes 1 --listen 127.0.0.1:7410")]
pub struct Dev {
    /// How many nodes to run [default: 3, or as many as --data holds]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_NODES)))]
    nodes: Option<u32>,

    /// Keep the data here, and start from what is here [default: a directory that is removed]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,

    /// Where the first node takes clients. The others get free ports
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_LISTEN)]
    listen: Address,

    /// Where the first node takes Kafka clients [default: 127.0.0.1:9092, or a free port if
    /// --listen is changed]
    #[arg(long, value_name = "HOST:PORT")]
    kafka_listen: Option<Address>,

    /// Where the first node serves HTTP [default: 127.0.0.1:8081, or a free port if --listen is
    /// changed]
    #[arg(long, value_name = "HOST:PORT")]
    http_listen: Option<Address>,

    /// Show Kafka clients one broker that leads everything
    #[arg(long)]
    kafka_single_address: bool,

    /// Let the first node listen beyond loopback, where anyone can do anything to the cluster
    #[arg(long)]
    allow_unauthenticated: bool,

    /// Partitions of a topic that a Kafka client creates without saying how many
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_partitions)]
    default_partitions: u32,
}

impl Dev {
    pub async fn run(self) -> Result<(), Failure> {
        let mut stop = Stop::listen()?;
        let size = self.size()?;
        if !self.listen.has_any_port() {
            expect_free(&self.listen, "--listen")?;
        }
        let kafka_listen =
            self.fixed(&self.kafka_listen, DEFAULT_KAFKA_LISTEN, "--kafka-listen")?;
        let http_listen = self.fixed(&self.http_listen, DEFAULT_HTTP_LISTEN, "--http-listen")?;
        let mut sandbox = match &self.data {
            Some(dir) => Sandbox::kept(&path::absolute(dir).context("--data")?, size)?,
            None => Sandbox::temporary(&env::temp_dir(), size)?,
        };
        if !self.listen.has_any_port() {
            sandbox.cluster.node_mut(1).spec.listen = self.listen.to_string();
        }
        if let Some(address) = kafka_listen {
            sandbox.cluster.node_mut(1).spec.kafka_listen = address.to_string();
        }
        if let Some(address) = http_listen {
            sandbox.cluster.node_mut(1).spec.http_listen = address.to_string();
        }
        for node in sandbox.cluster.nodes_mut() {
            let flags = &mut node.spec.flags;
            flags.push("--auto-create-topics".into());
            flags.extend(self.allow_unauthenticated.then(|| "--allow-unauthenticated".into()));
            flags.push(format!("--default-partitions={}", self.default_partitions).into());
            flags.extend(self.kafka_single_address.then(|| "--kafka-single-address".into()));
        }
        tokio::select! {
            outcome = self.host(&mut sandbox) => outcome?,
            () = stop.requested() => {}
        }
        sandbox.cluster.stop_all(STOP_PATIENCE).context("cannot stop the nodes")?;
        Ok(())
    }

    /// The address of another of the first node's listeners, unless any free port will do.
    fn fixed(&self, asked: &Option<Address>, usual: &str, flag: &str) -> Result<Option<Address>> {
        let usual = usual.parse().ok().filter(|_| self.listen.to_string() == DEFAULT_LISTEN);
        let address = asked.clone().or(usual).filter(|at| !at.has_any_port());
        address.iter().try_for_each(|address| expect_free(address, flag))?;
        Ok(address)
    }

    /// The number of nodes, which cannot differ from that of the cluster in `--data`.
    fn size(&self) -> Result<u32, Failure> {
        // A node's log counts too, so that one whose directory was deleted can rejoin.
        let holds = |dir: &Path, id| {
            [format!("node-{id}"), format!("node-{id}.log")]
                .iter()
                .any(|name| dir.join(name).exists())
        };
        let kept = self.data.as_ref().and_then(|dir| (1..=MAX_NODES).rfind(|&id| holds(dir, id)));
        match (self.nodes, kept) {
            (Some(asked), Some(kept)) if asked != kept => Err(Failure::usage(format!(
                "--data holds a cluster of {kept} nodes, not {asked}; leave --nodes out, or use another directory"
            ))),
            (asked, kept) => Ok(asked.or(kept).unwrap_or(DEFAULT_NODES)),
        }
    }

    /// Starts the cluster and reports on it. Returns only with an error.
    async fn host(&self, sandbox: &mut Sandbox) -> Result<()> {
        sandbox.heal(START_PATIENCE).await?;
        self.announce(sandbox);
        let mut running = BTreeSet::from_iter(sandbox.cluster.ids());
        while !running.is_empty() {
            tokio::time::sleep(WATCH_EVERY).await;
            for node in sandbox.cluster.nodes_mut() {
                if let Some(ending) = ending(node)
                    && running.remove(&node.spec.id)
                {
                    say(format!("Node {ending}. Nodes still running: {}.", running.len()));
                    say(format!("To run it by hand: {}", command_line(&node.spec)));
                }
            }
        }
        bail!("every node has ended")
    }

    fn announce(&self, sandbox: &Sandbox) {
        let (cluster, first) = (&sandbox.cluster, &sandbox.cluster.node(1).spec);
        narrate("The cluster is up.\n");
        for node in cluster.nodes() {
            let Spec { id, listen, .. } = &node.spec;
            narrate(format!("  node {id}  {listen:<15}  pid {}", node.pid().unwrap_or_default()));
        }
        narrate(format!("\nKafka clients: {}", cluster.kafka_addresses().join(",")));
        narrate(format!("Console: http://{}/console", first.http_listen));
        narrate(format!("Schema registry and /metrics: http://{}", first.http_listen));
        let fate = if self.data.is_some() { "kept" } else { "removed" };
        let dir = quoted(first.data.parent().unwrap_or(&first.data).as_os_str());
        narrate(format!("\nData and logs are in {dir}, which is {fate} at the end."));
        narrate("Try this in another terminal, and kill a node while you do:\n");
        narrate(format!("  export ASOF_SERVERS={}", cluster.addresses().join(",")));
        let asof = env::args_os().next().map_or("asof".into(), |name| quoted(&name));
        narrate(format!("  {asof} topic create events"));
        narrate(format!("  echo hello | {asof} produce events"));
        narrate(format!("  {asof} consume events --to-end"));
        narrate("\nCtrl-C stops all nodes.");
    }
}

/// Without this check, a cluster that is on the port already would pass for ours.
fn expect_free(address: &Address, flag: &str) -> Result<()> {
    TcpListener::bind(address.to_string()).map(drop).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "{address} is in use, perhaps by another `asof dev`; stop that, or choose a port with {flag}"
        ),
        _ => anyhow!("cannot listen on {address}: {error}"),
    })
}

fn command_line(spec: &Spec) -> String {
    let words = [spec.binary.clone().into_os_string()].into_iter().chain(spec.arguments());
    words.map(|word| quoted(&word)).collect::<Vec<_>>().join(" ")
}

/// One word for a shell, with no control characters for the terminal.
fn quoted(word: &OsStr) -> String {
    let word = word.to_string_lossy().replace(char::is_control, "\u{fffd}");
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,".contains(c)) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_word_of_text() {
        assert_eq!(quoted("--data=/tmp/a".as_ref()), "--data=/tmp/a");
        assert_eq!(quoted("it's $HOME\x1b".as_ref()), "'it'\\''s $HOME\u{fffd}'");
    }
}
