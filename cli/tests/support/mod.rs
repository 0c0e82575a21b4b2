//! Real `asof` processes for tests: clusters, commands and plain gRPC.
//!
//! Invariant: every wait is for a condition and has a deadline, so a test fails
//! rather than hangs, and whatever a test starts is killed when the test ends.

// Each test binary uses its own part of this module.
#![allow(dead_code, unused_imports)]

mod cluster;
mod command;
mod grpc;
mod http;

use std::{
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

pub use cluster::TestCluster;
pub use command::{Asof, Finished, Running, asof, asof_under};
pub use grpc::{Grpc, append_request, block_on};
pub use http::{http_agent, http_get};

/// The binary under test.
pub const BINARY: &str = env!("CARGO_BIN_EXE_asof");

/// How long anything may take. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `attempt` until it succeeds. Panics with its last error after [`PATIENCE`].
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) if Instant::now() > deadline => panic!("timed out until {what}: {last:#?}"),
            Err(_) => thread::sleep(Duration::from_millis(25)),
        }
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()).ok_or("it never held"));
}

/// A directory that is removed when dropped. `TMPDIR` chooses the disk.
pub fn scratch_dir() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("asof-test-").tempdir().unwrap()
}

/// Every file and directory below `dir`, sorted.
pub fn paths_under(dir: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            paths.extend(paths_under(&path));
        }
        paths.push(path);
    }
    paths.sort();
    paths
}

/// Waits until `measure` has given the same value for `window`, and returns that value.
#[track_caller]
pub fn settled<T: PartialEq + Copy + Debug>(
    what: &str,
    window: Duration,
    mut measure: impl FnMut() -> T,
) -> T {
    let (mut last, mut since) = (measure(), Instant::now());
    eventually(what, || {
        let now = measure();
        if now != last {
            (last, since) = (now, Instant::now());
        }
        if since.elapsed() >= window { Ok(now) } else { Err(now) }
    })
}
