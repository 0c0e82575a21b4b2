//! Runs `asof` as a user would.
//!
//! Invariant: a command sees no `ASOF_*` variable but those a test sets.

use std::{
    env,
    ffi::OsStr,
    io::{BufRead, BufReader, Read, Write},
    path::Path,
    process::{Child, ChildStdin, Command, Stdio},
    sync::mpsc::{Receiver, RecvTimeoutError, sync_channel},
    thread::{self, JoinHandle},
    time::Instant,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{BINARY, PATIENCE, eventually};

/// `asof ARGS`, where `args` is split at spaces.
pub fn asof(args: &str) -> Asof {
    asof_under(&[], args)
}

/// The same, as the last arguments of `wrapper`.
pub fn asof_under(wrapper: &[String], args: &str) -> Asof {
    let mut words = wrapper.iter().map(String::as_str).chain([BINARY]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(args.split_whitespace());
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"ASOF_") {
            command.env_remove(name);
        }
    }
    Asof { command, input: Vec::new() }
}

/// A command that has not been started.
#[must_use]
pub struct Asof {
    command: Command,
    input: Vec<u8>,
}

impl Asof {
    /// Adds one argument, as it is.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// The directory to run in.
    pub fn dir(mut self, dir: &Path) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// What [`run`](Self::run) feeds to standard input.
    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Starts the command, with its standard input open.
    pub fn spawn(mut self) -> Running {
        self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.command.spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        let mut stderr = child.stderr.take().unwrap();
        // Bounded, so that a test that does not read is a slow reader.
        let (sender, lines) = sync_channel(1024);
        thread::spawn(move || {
            loop {
                let mut line = Vec::new();
                if stdout.read_until(b'\n', &mut line).unwrap() == 0 || sender.send(line).is_err() {
                    break;
                }
            }
        });
        let stderr = thread::spawn(move || {
            let mut bytes = Vec::new();
            stderr.read_to_end(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let name = format!("{:?}", self.command);
        Running { name, stdin: child.stdin.take(), child, lines, stderr: Some(stderr) }
    }

    /// Runs the command to its end.
    #[track_caller]
    pub fn run(mut self) -> Finished {
        let input = std::mem::take(&mut self.input);
        let mut running = self.spawn();
        let mut stdin = running.take_input();
        // A command may rightly exit before it has read everything.
        thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }

    /// Runs the command with no input, and a standard output whose reader has left.
    pub fn run_unread(mut self) -> Finished {
        let (_, writer) = std::io::pipe().unwrap();
        let output = self.command.stdin(Stdio::null()).stdout(writer).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        let name = format!("{:?}", self.command);
        Finished { name, code: output.status.code(), stdout: Vec::new(), stderr }
    }

    /// Runs the command, which must succeed.
    #[track_caller]
    pub fn ok(self) -> Finished {
        self.run().exits(0)
    }
}

/// A running command. Dropping it kills it.
pub struct Running {
    name: String,
    child: Child,
    stdin: Option<ChildStdin>,
    lines: Receiver<Vec<u8>>,
    stderr: Option<JoinHandle<String>>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn write(&mut self, input: impl AsRef<[u8]>) {
        self.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
    }

    /// Standard input, for another thread to write and close.
    pub fn take_input(&mut self) -> ChildStdin {
        self.stdin.take().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The next line of standard output, without its line feed.
    #[track_caller]
    pub fn line(&mut self) -> String {
        match self.lines.recv_timeout(PATIENCE) {
            Ok(line) => String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(&line)).into(),
            Err(error) => self.give_up(&format!("gave no further line ({error})")),
        }
    }

    /// Closes standard input and waits for the end. Lines already taken are not repeated.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        self.stdin = None;
        let deadline = Instant::now() + 2 * PATIENCE;
        let mut stdout = Vec::new();
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => stdout.extend(line),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => self.give_up("did not end"),
            }
        }
        let status = eventually("it exits", || self.child.try_wait().unwrap().ok_or(()));
        let stderr = self.stderr.take().unwrap().join().unwrap();
        Finished { name: self.name.clone(), code: status.code(), stdout, stderr }
    }

    #[track_caller]
    fn give_up(&mut self, why: &str) -> ! {
        self.child.kill().unwrap();
        panic!("{} {why}; it said:\n{}", self.name, self.stderr.take().unwrap().join().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a command left behind.
pub struct Finished {
    name: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        self
    }

    /// Asserts that standard error holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} from {self:?}");
        self
    }

    /// Standard output, which must be UTF-8.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub fn lines(&self) -> Vec<String> {
        self.text().lines().map(str::to_owned).collect()
    }

    /// Standard output, which must be one JSON value a line.
    pub fn json(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl std::fmt::Debug for Finished {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, code, stdout, stderr } = self;
        let stdout = String::from_utf8_lossy(&stdout[..stdout.len().min(4096)]);
        write!(f, "{name}\nexit: {code:?}\nstdout:\n{stdout}\nstderr:\n{stderr}")
    }
}
