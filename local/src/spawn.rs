//! Starts children from one thread that never ends.
//!
//! Invariant: a child's parent thread lives as long as this process. Linux sends
//! the parent-death signal when the *thread* that forked exits, so a node started
//! from a pool thread would otherwise be killed when that thread is retired.

use std::{
    io,
    process::{Child, Command},
    sync::{
        LazyLock,
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

type Job = (Command, SyncSender<io::Result<Child>>);

static SPAWNER: LazyLock<SyncSender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = sync_channel::<Job>(0);
    // If the thread cannot start, `jobs` is dropped and every `spawn` reports it.
    let _ = thread::Builder::new().name("spawner".into()).spawn(move || {
        for (mut command, reply) in jobs {
            let _ = reply.send(command.spawn());
        }
    });
    sender
});

pub(crate) fn spawn(command: Command) -> io::Result<Child> {
    let no_thread = || io::Error::other("cannot start a thread to spawn nodes from");
    let (reply, child) = sync_channel(1);
    SPAWNER.send((command, reply)).map_err(|_| no_thread())?;
    child.recv().map_err(|_| no_thread())?
}
