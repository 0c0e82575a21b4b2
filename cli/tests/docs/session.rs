//! Runs a page's commands as its reader would: in one shell, with a server in another terminal.
//!
//! Invariant: the default addresses are replaced by free ones, so a page meets no other cluster.

use std::{
    env, fs,
    io::{self, Write},
    net::TcpStream,
    os::unix::process::CommandExt,
    path::Path,
    process::{self, Child, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use asof_local::Port;
use regex::Regex;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{
    page::{Command, Kind, Page, root},
    support::{Asof, BINARY, PATIENCE, Running, asof, eventually, scratch_dir},
};

const LISTENERS: [(&str, &str); 3] = [
    ("--listen", "127.0.0.1:7400"),
    ("--kafka-listen", "127.0.0.1:9092"),
    ("--http-listen", "127.0.0.1:8081"),
];

/// Runs the page up to its first fault. One that starts no server gets a fresh `asof dev`.
pub fn run(page: &Page) -> Result<(), String> {
    let mut commands = Vec::new();
    for block in &page.blocks {
        match &block.kind {
            Kind::Run { needs: Some(program), .. } if !is_installed(program) => {
                // Not `eprintln`, which a test that passes keeps to itself.
                let note = format!("{}: not run, since {program} is missing\n", block.place);
                io::stderr().write_all(note.as_bytes()).unwrap();
            }
            Kind::Run { .. } => {
                commands.extend(block.commands().into_iter().map(|it| (&block.place, it)));
            }
            _ => {}
        }
    }
    if !commands.iter().any(|(_, command)| is_server(command)) {
        commands.insert(0, (&page.name, Command { line: "asof dev".into(), output: None }));
    }

    let dir = scratch_dir();
    fs::copy(root().join("README.md"), dir.path().join("README.md")).unwrap();
    let ports = LISTENERS.map(|_| Port::reserve().unwrap());
    let mut shell = Shell::start(dir.path(), &ports[0]);
    let mut server = None;
    let outcome = commands.iter().try_for_each(|(place, command)| {
        if is_server(command) {
            server = Some(start_server(&command.line, dir.path(), &ports));
            return Ok(());
        }
        check(&mut shell, command, &ports)
            .map_err(|why| format!("{place}: {}\n{why}", command.line))
    });
    if let Some(server) = server {
        server.signal(Signal::TERM);
        server.finish().exits(0);
    }
    outcome
}

fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap()).any(|dir| dir.join(program).exists())
}

fn is_server(command: &Command) -> bool {
    command.line.starts_with("asof dev") || command.line.starts_with("asof serve")
}

fn start_server(line: &str, dir: &Path, ports: &[Port; 3]) -> Running {
    let words = shlex::split(line).unwrap();
    let mut command = words[1..].iter().fold(asof("").dir(dir).env("TMPDIR", dir), Asof::arg);
    for ((flag, _), port) in LISTENERS.iter().zip(ports) {
        command = command.arg(flag).arg(port.to_string());
    }
    let mut server = command.spawn();
    if words[1] == "dev" {
        // It prints nothing until the cluster is healthy.
        server.line();
    } else {
        eventually(&format!("`{line}` listens"), || TcpStream::connect(ports[0].address()));
    }
    server
}

/// Runs one command, and compares its status and its output with the page's.
fn check(shell: &mut Shell, command: &Command, ports: &[Port; 3]) -> Result<(), String> {
    static EXITS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"# exits (\d)").unwrap());
    static TIME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\d{4}-\d\d-\d\dT[\d:.]+Z|\b\d{13}\b").unwrap());

    let mut line = command.line.clone();
    for ((_, usual), port) in LISTENERS.iter().zip(ports) {
        line = line.replace(usual, &port.to_string());
    }
    let status = shell.run(&line);
    let (stdout, stderr) = (shell.read("stdout"), shell.read("stderr"));
    let expected: u8 = EXITS.captures(&line).map_or(0, |found| found[1].parse().unwrap());
    let timeless = |text: &str| TIME.replace_all(text.trim_end(), "TIME").replace("\n\n", "\n");
    match (status, &command.output) {
        (None, _) => Err(format!("did not end:\n{stdout}{stderr}")),
        (Some(status), _) if status != expected => {
            Err(format!("exited with {status}:\n{stdout}{stderr}"))
        }
        (_, Some(shown)) if timeless(shown) != timeless(&stdout) => {
            Err(format!("printed:\n{stdout}where the page has:\n{shown}"))
        }
        _ => Ok(()),
    }
}

/// A Bash that is given one line at a time. Dropping it kills all that it started.
struct Shell {
    bash: Child,
    /// Holds what the last line left behind.
    results: tempfile::TempDir,
}

impl Shell {
    fn start(dir: &Path, server: &Port) -> Self {
        let mut path = vec![Path::new(BINARY).parent().unwrap().to_owned()];
        path.extend(env::split_paths(&env::var_os("PATH").unwrap()));
        let results = scratch_dir();
        let bash = process::Command::new("bash")
            .args(["-o", "pipefail"])
            .env_clear()
            .env("PATH", env::join_paths(path).unwrap())
            .env("ASOF_SERVERS", server.to_string())
            .env("results", results.path())
            .current_dir(dir)
            .process_group(0)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        Self { bash, results }
    }

    /// The line's exit status, or that of an earlier part of it that failed. `None` if it hangs.
    fn run(&mut self, line: &str) -> Option<u8> {
        fs::write(self.results.path().join("status"), "").unwrap();
        let script = format!(
            "failed=0; trap 'failed=$?' ERR\n\
             {{ {line}\n}} </dev/null >\"$results/stdout\" 2>\"$results/stderr\"\n\
             last=$?; echo $((last ? last : failed)) >\"$results/status\"\n"
        );
        self.bash.stdin.as_mut().unwrap().write_all(script.as_bytes()).unwrap();
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline && self.bash.try_wait().unwrap().is_none() {
            if let Some(status) = self.read("status").strip_suffix('\n') {
                return Some(status.parse().unwrap());
            }
            thread::sleep(Duration::from_millis(10));
        }
        None
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.results.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.bash), Signal::KILL);
        let _ = self.bash.wait();
    }
}
