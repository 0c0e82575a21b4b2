//! One `asof serve` process.
//!
//! Invariant: signals go only to a process group whose leader is our own child
//! and has not been reaped, so a recycled process id is never hit.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid},
};

use crate::spawn::spawn;

const POLL: Duration = Duration::from_millis(5);
const LOG_TAIL_BYTES: u64 = 64 << 10;

/// How a node is started. A change takes effect at its next start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Spec {
    /// The `asof` binary.
    pub binary: PathBuf,
    /// `--id`.
    pub id: u32,
    /// `--data`.
    pub data: PathBuf,
    /// The file that the node's output is appended to.
    pub log: PathBuf,
    /// `--listen`.
    pub listen: String,
    /// `--kafka-listen`.
    pub kafka_listen: String,
    /// `--http-listen`.
    pub http_listen: String,
    /// `--peer-listen`. Without it the node listens on its own entry in `peers`.
    pub peer_listen: Option<String>,
    /// `--peers`, as this node is to reach them. Empty for a cluster of one.
    pub peers: BTreeMap<u32, String>,
    /// More flags of `serve`, such as `--kafka-single-address`.
    pub flags: Vec<OsString>,
    /// Variables to set. No `ASOF_*` variable is inherited.
    pub env: Vec<(OsString, OsString)>,
    /// A command that execs the node, such as `ip netns exec n1`.
    pub prefix: Vec<OsString>,
}

impl Spec {
    /// The arguments that make `binary` this node.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut data = OsString::from("--data=");
        data.push(&self.data);
        let mut arguments = vec!["serve".into(), format!("--id={}", self.id).into(), data];
        arguments.push(format!("--listen={}", self.listen).into());
        arguments.push(format!("--kafka-listen={}", self.kafka_listen).into());
        arguments.push(format!("--http-listen={}", self.http_listen).into());
        arguments.extend(self.peer_listen.iter().map(|at| format!("--peer-listen={at}").into()));
        if !self.peers.is_empty() {
            let peers: Vec<_> = self.peers.iter().map(|(id, at)| format!("{id}={at}")).collect();
            arguments.push(format!("--peers={}", peers.join(",")).into());
        }
        arguments.extend(self.flags.iter().cloned());
        arguments
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.prefix.first().map_or(self.binary.as_os_str(), |p| p));
        if let Some((_, arguments)) = self.prefix.split_first() {
            command.args(arguments).arg(&self.binary);
        }
        command.args(self.arguments()).arg("--exit-with-parent");
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"ASOF_") {
                command.env_remove(name);
            }
        }
        command.envs(self.env.iter().cloned());
        command
    }
}

/// A node that can be started, signalled and started again. Dropping it kills it.
///
/// Signalling a node that is not running does nothing.
#[derive(Debug)]
pub struct Node {
    /// How it is started.
    pub spec: Spec,
    child: Option<Child>,
    exit: Option<ExitStatus>,
    log_start: u64,
}

impl Node {
    /// A node that is not running yet.
    pub fn new(spec: Spec) -> Self {
        Self { spec, child: None, exit: None, log_start: 0 }
    }

    /// Starts the process, and returns before it listens.
    pub fn start(&mut self) -> io::Result<()> {
        self.expect_stopped()?;
        let log = File::options().create(true).append(true).open(&self.spec.log)?;
        self.log_start = log.metadata()?.len();
        let mut command = self.spec.command();
        // In a group of its own, a terminal's Ctrl-C reaches only the node's owner.
        command.process_group(0).stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
        self.child = Some(spawn(command)?);
        self.exit = None;
        Ok(())
    }

    /// The process id, until the process is seen to have ended.
    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    /// Whether the process exists. A paused one does.
    pub fn is_running(&mut self) -> bool {
        if let Some(Ok(Some(status))) = self.child.as_mut().map(Child::try_wait) {
            (self.child, self.exit) = (None, Some(status));
        }
        self.child.is_some()
    }

    /// How the process ended, if it has, other than by [`kill`](Self::kill).
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        if self.is_running() { None } else { self.exit }
    }

    /// Sends SIGKILL, and returns once the process is gone.
    pub fn kill(&mut self) -> io::Result<()> {
        self.send_kill()?;
        self.child.take().map_or(Ok(()), |mut child| child.wait().map(drop))
    }

    /// Kills the process if it is running, and starts it again.
    pub fn restart(&mut self) -> io::Result<()> {
        self.kill()?;
        self.start()
    }

    /// Sends SIGSTOP, and returns once every thread has stopped.
    pub fn pause(&self) -> io::Result<()> {
        self.signal(Signal::STOP)?;
        let Some(child) = &self.child else { return Ok(()) };
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(Pid::from_child(child)), options))?;
        Ok(())
    }

    /// Sends SIGCONT.
    pub fn resume(&self) -> io::Result<()> {
        self.signal(Signal::CONT)
    }

    /// Sends SIGTERM, and resumes the process if paused. See [`wait`](Self::wait).
    pub fn terminate(&self) -> io::Result<()> {
        self.signal(Signal::TERM)?;
        self.resume()
    }

    /// Blocks until the process ends, or for `patience`, and returns its
    /// [`exit_status`](Self::exit_status).
    pub fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + patience;
        while self.is_running() && Instant::now() < deadline {
            thread::sleep(POLL);
        }
        self.exit_status()
    }

    /// Empties the data directory of a stopped node. The directory stays, as it may be a mount.
    pub fn wipe(&mut self) -> io::Result<()> {
        self.expect_stopped()?;
        let entries = match fs::read_dir(&self.spec.data) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// The last `count` lines that the node has logged since its latest start.
    pub fn log_tail(&self, count: usize) -> String {
        let read = || {
            let mut log = File::open(&self.spec.log)?;
            let start = log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES).max(self.log_start);
            log.seek(SeekFrom::Start(start))?;
            let mut bytes = Vec::new();
            log.take(LOG_TAIL_BYTES).read_to_end(&mut bytes)?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let text = read().unwrap_or_else(|error| format!("(cannot read the log: {error})"));
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(count)..].join("\n")
    }

    pub(crate) fn send_kill(&self) -> io::Result<()> {
        self.signal(Signal::KILL)
    }

    fn signal(&self, signal: Signal) -> io::Result<()> {
        let Some(child) = &self.child else { return Ok(()) };
        match kill_process_group(Pid::from_child(child), signal) {
            // A group of zombies: Linux may say that it is gone, macOS that it is not ours.
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(Errno::PERM) if cfg!(target_os = "macos") => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn expect_stopped(&mut self) -> io::Result<()> {
        if self.is_running() {
            return Err(io::Error::other(format!("node {} is running", self.spec.id)));
        }
        Ok(())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Nothing can be done about a failure here, and closing its input ends the node too.
        let _ = self.kill();
    }
}
