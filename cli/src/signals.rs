//! Requests to stop.
//!
//! Invariant: once a [`Stop`] exists, these signals no longer end the process
//! and none is missed, so create it before anything that needs cleaning up.

use std::{
    future::pending,
    io::{self, IsTerminal},
};

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGINT, SIGTERM, and the hang-up of our terminal.
pub struct Stop {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
}

impl Stop {
    /// Takes over the signals.
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        // `nohup` takes the terminal away and ignores SIGHUP, which a handler would undo.
        let on_terminal = io::stderr().is_terminal();
        Ok(Self {
            interrupt: listen(SignalKind::interrupt())?,
            terminate: listen(SignalKind::terminate())?,
            hangup: on_terminal.then(|| listen(SignalKind::hangup())).transpose()?,
        })
    }

    /// Waits for the next request.
    pub async fn requested(&mut self) {
        let hangup = async {
            match &mut self.hangup {
                Some(hangup) => hangup.recv().await,
                None => pending().await,
            }
        };
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            _ = hangup => {}
        }
    }

    /// Runs `work`, but drops it and fails if a request comes first.
    pub async fn interrupts<T, E>(
        &mut self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E>
    where
        E: From<anyhow::Error>,
    {
        tokio::select! {
            outcome = work => outcome,
            () = self.requested() => Err(anyhow!("interrupted").into()),
        }
    }
}
