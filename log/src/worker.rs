//! Drives the writer and the checkpointer: by hand, or on two threads.
//!
//! Invariant: only this module reads a clock or starts a thread, and only after
//! [`Worker::spawn`]. Every submitted [`Done`](crate::Done) is called, even if the worker is dropped.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::checkpoint::Checkpointer;
use crate::queue::{Item, Queue, Submitted};
use crate::shared::Shared;
use crate::writer::Writer;

/// How long the writer is quiet before it syncs commit hints and the last seal.
const SETTLE_AFTER: Duration = Duration::from_millis(100);
/// How long the journal is quiet before a checkpoint empties it, and how often that may happen.
const CHECKPOINT_AFTER: Duration = Duration::from_secs(2);
const CHECKPOINT_EVERY: Duration = Duration::from_secs(10);
const CHECKPOINTER_TICK: Duration = Duration::from_millis(500);

/// Does a [`Store`](crate::Store)'s writing. Dropping it is like a crash: what is not yet durable
/// fails.
pub struct Worker {
    writer: Writer,
    checkpointer: Checkpointer,
    checkpointer_first: bool,
    lease: Lease,
}

/// Closes the queue when nobody is left to serve it.
struct Lease(Arc<Shared>);

impl Drop for Lease {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.closed = true;
        let abandoned = Submitted::Closed(queue.items.drain(..).collect(), queue.error());
        let callbacks = (queue.waker.take(), queue.on_failure.take());
        drop(queue);
        drop(callbacks);
        self.0.gauges.pending.store(0, Relaxed);
        self.0.gauges.backlog_bytes.store(0, Relaxed);
        abandoned.finish();
    }
}

impl Worker {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self {
            writer: Writer::new(shared.clone()),
            checkpointer: Checkpointer::new(shared.clone()),
            checkpointer_first: false,
            lease: Lease(shared),
        }
    }

    /// Runs the store on a writer thread and a checkpoint thread.
    pub fn spawn(self) -> io::Result<WorkerThreads> {
        let Self { writer, checkpointer, lease, .. } = self;
        let (for_writer, for_checkpointer) = (lease.0.clone(), lease.0.clone());
        let mut threads = WorkerThreads { writer: None, checkpointer: None, lease };
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        threads.writer = Some(named("log-writer").spawn(move || run_writer(&for_writer, writer))?);
        threads.checkpointer = Some(
            named("log-checkpoint")
                .spawn(move || run_checkpointer(&for_checkpointer, checkpointer))?,
        );
        Ok(threads)
    }

    /// Does one group commit or one bounded piece of a checkpoint, by turns. False if there is
    /// nothing to do.
    pub fn step(&mut self) -> bool {
        self.checkpointer_first = !self.checkpointer_first;
        self.checkpointer_first && self.checkpointer.step()
            || self.writer.round()
            || self.checkpointer.step()
    }

    /// Does what the threads do after a short pause: finishes all work, and makes commit hints
    /// and the journal's last seal durable.
    pub fn settle(&mut self) {
        self.lease.0.queue_hints();
        while self.step() {}
        self.writer.settle();
        self.lease.0.refresh_free_bytes();
    }

    /// Does what the threads do after a quiet spell: settles, and empties the journal.
    pub fn idle(&mut self) {
        self.settle();
        if self.lease.0.journal_used_bytes() > 0 {
            self.lease.0.ask_checkpointer(|queue| queue.checkpoint_wanted = true);
            while self.checkpointer.step() {}
        }
    }

    /// Finishes all work and leaves the journal empty. Later changes fail.
    pub fn close(mut self) -> io::Result<()> {
        finish(&self.lease.0, &mut self.writer, &mut self.checkpointer)
    }

    /// Sets what to call, with no lock held, when work arrives for [`step`](Self::step) or
    /// [`settle`](Self::settle).
    pub fn set_waker(&mut self, waker: Box<dyn Fn() + Send + Sync>) {
        self.lease.0.queue.lock().waker = Some(waker.into());
    }
}

fn finish(shared: &Shared, writer: &mut Writer, checkpointer: &mut Checkpointer) -> io::Result<()> {
    shared.queue_hints();
    // Only what waits now, so that a busy caller cannot hold up the end.
    let (sender, drained) = std::sync::mpsc::sync_channel(1);
    let done = Box::new(move |result| drop(sender.send(result)));
    shared.submit([Item::barrier(done)]).finish();
    while drained.try_recv().is_err() && (writer.round() || checkpointer.step()) {}
    checkpointer.close()
}

/// A running [`Worker`]. Dropping it stops it, ignoring any error.
pub struct WorkerThreads {
    writer: Option<JoinHandle<Writer>>,
    checkpointer: Option<JoinHandle<Checkpointer>>,
    lease: Lease,
}

impl WorkerThreads {
    /// Joins the threads, finishes all work and leaves the journal empty. Later changes fail.
    pub fn stop(mut self) -> io::Result<()> {
        self.join()
    }

    fn join(&mut self) -> io::Result<()> {
        let shared = &self.lease.0;
        shared.ask_checkpointer(|queue| queue.stopping = true);
        shared.writer_wanted.notify_one();
        let writer = self.writer.take().map(JoinHandle::join);
        match (writer, self.checkpointer.take().map(JoinHandle::join)) {
            (Some(Ok(mut writer)), Some(Ok(mut checkpointer))) => {
                finish(shared, &mut writer, &mut checkpointer)
            }
            _ => Err(io::Error::other("a storage thread ended early")),
        }
    }
}

impl Drop for WorkerThreads {
    fn drop(&mut self) {
        if self.writer.is_some() {
            // A failure has already gone to the store's handler.
            drop(self.join());
        }
    }
}

fn run_writer(shared: &Shared, mut writer: Writer) -> Writer {
    let ready = |queue: &Queue| {
        !queue.items.is_empty() && (queue.failure.is_some() || shared.journal_has_room())
    };
    loop {
        let mut queue = shared.queue.lock();
        let waiting = |queue: &mut Queue| !queue.stopping && !ready(queue);
        let quiet =
            shared.writer_wanted.wait_while_for(&mut queue, waiting, SETTLE_AFTER).timed_out();
        if queue.stopping {
            return writer;
        }
        drop(queue);
        if quiet {
            writer.settle();
        } else {
            writer.round();
        }
    }
}

fn run_checkpointer(shared: &Shared, mut checkpointer: Checkpointer) -> Checkpointer {
    let (mut head, mut moved_at) = (0, Instant::now());
    let mut emptied_at: Option<Instant> = None;
    loop {
        let mut queue = shared.queue.lock();
        let waiting = |queue: &mut Queue| !queue.stopping && !checkpointer.has_work(queue);
        let ticked = shared
            .checkpointer_wanted
            .wait_while_for(&mut queue, waiting, CHECKPOINTER_TICK)
            .timed_out();
        if queue.stopping {
            return checkpointer;
        }
        let (now, head_now) = (Instant::now(), shared.gauges.journal_head.load(SeqCst));
        if head_now != head {
            (head, moved_at) = (head_now, now);
        } else if ticked
            && shared.journal_used_bytes() > 0
            && now - moved_at >= CHECKPOINT_AFTER
            && emptied_at.is_none_or(|at| now - at >= CHECKPOINT_EVERY)
        {
            queue.checkpoint_wanted = true;
            emptied_at = Some(now);
        }
        drop(queue);
        if !checkpointer.step() {
            shared.refresh_free_bytes();
        }
    }
}
