//! Each server's command and settings. `bench/README.md` gives the reasons.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use asof_local::{Port, disk};
use tempfile::TempDir;

use super::{Addresses, Cluster, NODES, Node, usage};
use crate::{
    options::{Peers, Site},
    system::{Server, System},
};

/// Those of Kafka's own start script.
const JVM_FLAGS: [&str; 9] = [
    "-Xms1G",
    "-Xmx1G",
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
    "-Djava.awt.headless=true",
];

const KAFKA_SETTINGS: &str = "\
process.roles=broker,controller
controller.listener.names=CONTROLLER
default.replication.factor=3
min.insync.replicas=2
socket.send.buffer.bytes=-1
socket.receive.buffer.bytes=-1
replica.socket.receive.buffer.bytes=-1
log.retention.check.interval.ms=1000
log.initial.task.delay.ms=1000
log.segment.delete.delay.ms=1000
add.partitions.to.txn.retry.backoff.ms=2
";

pub struct Programs {
    asof: PathBuf,
    peers: Peers,
    kafka_set: String,
    data: PathBuf,
    logs: PathBuf,
    keep_data: bool,
    /// Kafka's freshly formatted directories, which every cluster copies.
    formatted: TempDir,
}

type Plan = (Addresses, Vec<Vec<OsString>>, Box<dyn Send>);

impl Programs {
    pub fn new(
        site: &Site,
        out: &Path,
        peers: &Peers,
        kafka_set: &[(String, String)],
    ) -> Result<Self> {
        let (data, logs) = (site.data.as_deref().unwrap_or(out), out.join("logs"));
        for dir in [data, logs.as_path()] {
            fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        ensure!(
            !disk::is_in_memory(data),
            "{} is in memory: name a disk with --data",
            data.display()
        );
        let line = |(key, value): &(String, String)| format!("{key}={value}\n");
        Ok(Self {
            asof: site.asof.clone().unwrap_or(env::current_exe()?.with_file_name("asof")),
            peers: peers.clone(),
            kafka_set: kafka_set.iter().map(line).collect(),
            data: data.canonicalize()?,
            logs,
            keep_data: site.keep_data,
            formatted: TempDir::with_prefix_in("formatted-", data)?,
        })
    }

    /// Describes the machine, and the servers that `systems` need. Fails if one is missing.
    pub fn facts(&self, systems: &[System]) -> Result<BTreeMap<String, String>> {
        let mut facts = BTreeMap::from([("Machine".to_owned(), usage::machine()?)]);
        let version = |program: &Path| output(&[program.into(), "--version".into()]);
        for server in [Server::Asof, Server::Kafka, Server::Nats] {
            let fact = match server {
                _ if !systems.iter().any(|system| system.server() == server) => continue,
                Server::Asof => {
                    let version = version(&self.asof)?;
                    format!("{version}, CRC-32C {:08x}", crc32c::crc32c(&fs::read(&self.asof)?))
                }
                Server::Nats => version(&self.peers.nats)?,
                Server::Kafka => {
                    let jars = fs::read_dir(&self.peers.kafka_jars).into_iter().flatten().flatten();
                    let mut names = jars.filter_map(|jar| jar.file_name().into_string().ok());
                    let jar = names.find(|name| name.starts_with("kafka_2"));
                    let jar = jar.context("--kafka-jars has no Kafka: bench/run installs it")?;
                    format!("{jar} on {}", version(Path::new("java"))?)
                }
            };
            facts.insert(format!("{server:?}"), fact);
        }
        Ok(facts)
    }

    /// A cluster that is ready to be started.
    pub fn cluster(&self, system: System) -> Result<Cluster> {
        let mut dir = TempDir::with_prefix_in(format!("{system}-"), &self.data)?;
        dir.disable_cleanup(self.keep_data);
        let (addresses, commands, _ports) = match system.server() {
            Server::Asof => self.asof(dir.path())?,
            Server::Kafka => self.kafka(dir.path())?,
            Server::Nats => self.nats(dir.path(), system == System::NatsSync)?,
        };
        let log = |id| self.logs.join(format!("{system}-{id}.log"));
        let node = |(id, command)| Node { command, log: log(id), child: None };
        Ok(Cluster { addresses, nodes: (1..).zip(commands).map(node).collect(), dir, _ports })
    }

    fn asof(&self, dir: &Path) -> Result<Plan> {
        let plan = asof_local::Cluster::new(&self.asof, dir, NODES as u32)?;
        let prefix = ["prlimit".into(), "--nofile=4096".into(), self.asof.clone().into()];
        let commands =
            plan.nodes().iter().map(|it| [prefix.to_vec(), it.spec.arguments()].concat());
        let http = plan.nodes().iter().map(|it| it.spec.http_listen.clone()).collect();
        let addresses = Addresses { kafka: plan.kafka_addresses(), native: plan.addresses(), http };
        Ok((addresses, commands.collect(), Box::new(plan)))
    }

    fn kafka(&self, dir: &Path) -> Result<Plan> {
        let (brokers, controllers) = (reserve()?, reserve()?);
        let voters: Vec<_> = (1..).zip(&controllers).map(|(id, at)| format!("{id}@{at}")).collect();
        let (mut commands, mut formats) = (Vec::new(), Vec::new());
        for (id, (broker, controller)) in (1..).zip(brokers.iter().zip(&controllers)) {
            let file = dir.join(format!("node-{id}.properties"));
            let own = [
                format!("node.id={id}\n"),
                format!("controller.quorum.voters={}\n", voters.join(",")),
                format!("listeners=PLAINTEXT://{broker},CONTROLLER://{controller}\n"),
                format!("advertised.listeners=PLAINTEXT://{broker}\n"),
                format!("log.dirs={}/node-{id}\n", dir.display()),
            ];
            fs::write(&file, [&own.concat(), KAFKA_SETTINGS, &self.kafka_set].concat())?;
            let format =
                ["kafka.tools.StorageTool", "format", "-t", "AAAAAAAAAAAAAAAAAAAAAw", "-c"];
            formats.push(self.java(&["-XX:TieredStopAtLevel=1"], &format, &file));
            commands.push(self.java(&JVM_FLAGS, &["kafka.Kafka"], &file));
        }

        let copy = |from: &Path, to: &Path| {
            let nodes = (1..=NODES).map(|id| from.join(format!("node-{id}")).into());
            let words = ["cp".into(), "-r".into()].into_iter().chain(nodes).chain([to.into()]);
            output(&words.collect::<Vec<OsString>>())
        };
        if self.formatted.path().join("node-1").exists() {
            copy(self.formatted.path(), dir)?;
        } else {
            thread::scope(|scope| {
                let runs: Vec<_> = formats.iter().map(|it| scope.spawn(|| output(it))).collect();
                runs.into_iter()
                    .try_for_each(|run| run.join().expect("it returns errors").map(drop))
            })?;
            copy(dir, self.formatted.path())?;
        }
        let kafka = brokers.iter().map(Port::to_string).collect();
        Ok((
            Addresses { kafka, ..Addresses::default() },
            commands,
            Box::new((brokers, controllers)),
        ))
    }

    fn java(&self, flags: &[&str], words: &[&str], file: &Path) -> Vec<OsString> {
        let mut command =
            vec!["java".into(), "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn".into()];
        command.extend(flags.iter().map(OsString::from));
        command.extend(["-cp".into(), self.peers.kafka_jars.join("*").into()]);
        command.extend(words.iter().map(OsString::from).chain([file.into()]));
        command
    }

    fn nats(&self, dir: &Path, syncs: bool) -> Result<Plan> {
        let (clients, peers) = (reserve()?, reserve()?);
        let routes: Vec<_> = peers.iter().map(|peer| format!("nats://{peer}")).collect();
        let mut commands = Vec::new();
        for (id, (client, peer)) in (1..).zip(clients.iter().zip(&peers)) {
            let mut settings = serde_json::json!({
                "server_name": id.to_string() + "-node",
                "listen": client.to_string(),
                "jetstream": { "store_dir": dir.join(format!("node-{id}")) },
                "cluster": { "name": "bench", "listen": peer.to_string(), "routes": routes },
            });
            if syncs {
                settings["jetstream"]["sync_interval"] = "always".into();
            }
            let file = dir.join(format!("node-{id}.conf"));
            fs::write(&file, serde_json::to_string_pretty(&settings)?)?;
            commands.push(vec![self.peers.nats.clone().into(), "--config".into(), file.into()]);
        }
        let native = clients.iter().map(Port::to_string).collect();
        Ok((Addresses { native, ..Addresses::default() }, commands, Box::new((clients, peers))))
    }
}

fn reserve() -> Result<Vec<Port>> {
    (0..NODES).map(|_| Ok(Port::reserve()?)).collect()
}

/// The first line that a command prints.
fn output(command: &[OsString]) -> Result<String> {
    let name = command[0].display();
    let output = Command::new(&command[0]).args(&command[1..]).output();
    let output = output.with_context(|| format!("cannot run {name}: bench/run installs it"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{name} failed: {text}");
    Ok(text.lines().next().unwrap_or_default().into())
}
