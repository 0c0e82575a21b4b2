//! Private mount and network namespaces, for the faults that need root.
//!
//! Invariant: mounts and packet filters are made only through a [`Sandbox`],
//! and one exists only in namespaces made for this process. The kernel removes
//! them with the process, however it ends, so nothing is left on the machine.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsStr,
    fs,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::schedule::{Link, Need};

/// Holds the mount namespace that the process had before it entered its own.
const OUTER: &str = "ASOF_JEPSEN_OUTER_MOUNTS";
const UNSHARE: [&str; 4] = ["--mount", "--net", "--propagation=private", "--"];

/// Proof that this process has mounts and a network of its own.
#[derive(Debug)]
pub struct Sandbox(());

impl Sandbox {
    /// Starts this program again in new namespaces, with the same arguments and
    /// process id, and returns there. Call it before starting any thread.
    pub fn enter() -> Result<Self> {
        let mounts = fs::read_link("/proc/self/ns/mnt").context("reading the mount namespace")?;
        let Some(outer) = env::var_os(OUTER) else {
            let mut again = Command::new("unshare");
            again.args(UNSHARE).arg(env::current_exe()?).args(env::args_os().skip(1));
            return Err(again.env(OUTER, mounts).exec()).context("running unshare");
        };
        // Only a new network namespace has every interface down.
        let fresh = outer != mounts && tool("ip", ["-o", "link", "show", "up"])?.is_empty();
        ensure!(fresh, "{OUTER} is set, but this process has no namespaces of its own");
        tool("ip", ["link", "set", "lo", "up"])?;
        Ok(Self(()))
    }

    /// Drops the packets that go along these links, and `percent` of all others between nodes.
    pub(super) fn filter(
        &self,
        proxies: &BTreeMap<Link, SocketAddr>,
        cut: &[Link],
        percent: u32,
    ) -> Result<()> {
        let mut rules = String::new();
        for (&(from, to), address) in proxies {
            for (side, going) in [("dport", (from, to)), ("sport", (to, from))] {
                let port = address.port();
                if cut.contains(&going) {
                    rules += &format!("tcp {side} {port} drop; ");
                } else if percent > 0 {
                    rules += &format!("tcp {side} {port} numgen random mod 100 < {percent} drop; ");
                }
            }
        }
        tool("nft", [format!("flush ruleset; {}", table(&rules))]).map(drop)
    }

    /// Keeps the shared memory that libfaketime leaves behind when killed out of the machine's.
    pub(super) fn hide_shared_memory(&self) -> Result<()> {
        tool("mount", ["-t", "tmpfs", "tmpfs", "/dev/shm"]).map(drop)
    }
}

fn table(rules: &str) -> String {
    format!("table inet faults {{ chain in {{ type filter hook input priority 0; {rules}}}; }}")
}

/// Whether this machine can meet a need, tried in namespaces that end at once.
pub fn probe(need: Need) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "needs Linux");
    ensure!(rustix::process::geteuid().is_root(), "needs root");
    let apart = |command: &[&str]| tool("unshare", UNSHARE.iter().chain(command)).map(drop);
    apart(&["ip", "link", "set", "lo", "up"])?;
    match need {
        Need::Packets => apart(&["nft", &table("numgen random mod 100 < 1 drop; ")]),
        Need::Clocks => faketime_library().map(drop),
        Need::Disks => {
            tool("losetup", ["--find"])?;
            ["mkfs.ext4", "xfs_io", "fsfreeze", "findmnt"]
                .iter()
                .try_for_each(|name| tool(name, ["-V"]).map(drop))
        }
    }
}

pub(super) fn faketime_library() -> Result<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"]
        .iter()
        .map(|dir| Path::new(dir).join("faketime/libfaketimeMT.so.1"))
        .find(|library| library.exists())
        .context("needs libfaketime")
}

/// Runs a program to its end, and returns its output without the last newline.
pub(super) fn tool(
    program: &str,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    if !output.status.success() {
        bail!("{program} failed: {:?}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end_matches('\n').to_owned())
}
