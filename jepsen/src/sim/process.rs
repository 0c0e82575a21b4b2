//! A simulated process: a tokio runtime of its own, with a paused clock.
//!
//! Invariant: its tasks run only inside [`Process::run`]. So dropping it is a crash that ends
//! every task, openraft's included, and leaving it alone is a pause, after which it finds
//! that its clock has moved on.

use std::{
    cell::{Cell, RefCell},
    io, panic,
    sync::Once,
    time::Duration,
};

use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, advance, sleep},
};

/// With nothing arriving, a process runs this often. Its own timers may be this late.
const IDLE_TICK_MS: u64 = 8;

thread_local! {
    static RUNNING: Cell<Option<Moment>> = const { Cell::new(None) };
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
    static POLLS: Cell<u32> = const { Cell::new(0) };
}

/// Who is running, and when.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub seed: u64,
    /// A node's id, or 0 for the clients.
    pub process: u32,
    pub now_ms: u64,
}

impl Moment {
    /// The process that this thread is running, if any.
    pub fn current() -> Option<Self> {
        RUNNING.get()
    }
}

pub struct Process {
    runtime: Runtime,
    /// What the runtime's clock read at `born_ms`.
    born: Instant,
    born_ms: u64,
    /// When it runs next, unless something arrives first.
    pub due_ms: u64,
}

impl Process {
    pub fn new(seed: u64, now_ms: u64) -> io::Result<Self> {
        record_panics();
        let runtime = seeded(seed)?.enable_time().start_paused(true).build()?;
        let born = runtime.block_on(async { Instant::now() });
        Ok(Self { runtime, born, born_ms: now_ms, due_ms: now_ms })
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
        self.due_ms = 0;
    }

    /// Sets the clock, and runs until every task waits. An error is a panic's message.
    pub fn run(&mut self, moment: Moment) -> Result<(), String> {
        self.due_ms = moment.now_ms + IDLE_TICK_MS;
        let now = self.born + Duration::from_millis(moment.now_ms - self.born_ms);
        let until_idle = async {
            advance(now.saturating_duration_since(Instant::now())).await;
            // A paused clock moves by itself only once nothing is left to run.
            sleep(Duration::from_millis(1)).await;
        };
        RUNNING.set(Some(moment));
        POLLS.set(0);
        // The hook has the message, whether tokio catches the panic or this does.
        drop(panic::catch_unwind(panic::AssertUnwindSafe(|| self.runtime.block_on(until_idle))));
        RUNNING.set(None);
        PANIC.take().map_or(Ok(()), Err)
    }
}

#[cfg(tokio_unstable)]
fn seeded(seed: u64) -> io::Result<Builder> {
    /// More polls than this with the clock standing still is a loop that never waits.
    const MAX_POLLS: u32 = 1_000_000;

    let mut builder = Builder::new_current_thread();
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    builder.on_before_task_poll(|_| {
        assert!(POLLS.replace(POLLS.get() + 1) < MAX_POLLS, "the tasks spin, and never wait");
    });
    Ok(builder)
}

#[cfg(not(tokio_unstable))]
fn seeded(_seed: u64) -> io::Result<Builder> {
    Err(io::Error::other(
        "this build cannot seed tokio's scheduler, so a seed would not repeat; \
         unset RUSTFLAGS, or add `--cfg tokio_unstable` to it, and build again",
    ))
}

/// A release build aborts at a panic, so the hook also says which seed it was.
fn record_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if let Some(Moment { seed, process, now_ms }) = Moment::current() {
                PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| info.to_string()));
                eprintln!("process {process} panics at {now_ms} ms of `{}`", super::command(seed));
            }
            previous(info);
        }));
    });
}

#[cfg(all(test, tokio_unstable))]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn at(now_ms: u64) -> Moment {
        Moment { seed: 0, process: 1, now_ms }
    }

    #[test]
    fn a_process_that_was_left_alone_finds_its_clock_moved_on() {
        let (mut process, (tx, woke)) = (Process::new(0, 0).unwrap(), mpsc::channel());
        process.spawn(async move {
            let began = Instant::now();
            sleep(Duration::from_millis(10)).await;
            tx.send(began.elapsed()).unwrap();
        });
        process.run(at(0)).unwrap();
        process.run(at(5)).unwrap();
        assert!(woke.try_recv().is_err());
        process.run(at(700)).unwrap();
        assert_eq!(woke.try_recv(), Ok(Duration::from_millis(700)));
    }

    #[test]
    fn a_panic_in_any_task_is_reported() {
        let mut process = Process::new(0, 0).unwrap();
        process.spawn(async { drop(tokio::spawn(async { panic!("on purpose") })) });
        assert!(process.run(at(0)).unwrap_err().contains("on purpose"));
    }

    #[test]
    fn a_task_that_never_waits_is_reported() {
        let mut process = Process::new(0, 0).unwrap();
        process.spawn(std::future::poll_fn(|context| {
            context.waker().wake_by_ref();
            std::task::Poll::Pending
        }));
        assert!(process.run(at(0)).unwrap_err().contains("spin"));
    }
}
