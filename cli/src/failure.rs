//! How a command fails. Invariant: status 3 promises that nothing unreported
//! is written or ever will be; wherever that is in doubt, the status is 4.

use std::{fmt::Display, process::ExitCode};

use asof_client::{Error, Reason};

use crate::output::say;

/// Notes longer than this may scroll their message off the screen.
const SCREEN_BYTES: usize = 1500;

/// A message, and the exit status that goes with it.
#[derive(Debug)]
pub struct Failure {
    status: u8,
    message: String,
    /// Further lines.
    notes: Vec<String>,
}

impl Failure {
    /// Not a failure at all: whoever was reading standard output has seen enough.
    pub const CLOSED_PIPE: Self = Self { status: 0, message: String::new(), notes: vec![] };

    fn new(status: u8, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}"), notes: Vec::new() }
    }

    /// Status 1.
    pub fn other(message: impl Display) -> Self {
        Self::new(1, message)
    }

    /// Status 2.
    pub fn usage(message: impl Display) -> Self {
        Self::new(2, message)
    }

    /// Status 3.
    pub fn refused(message: impl Display) -> Self {
        Self::new(3, message)
    }

    /// Status 3, for want of a quorum.
    pub fn frozen(message: impl Display) -> Self {
        Self::refused(message).note("`asof status` shows which replicas are down or damaged.")
    }

    /// Status 4.
    pub fn unknown(message: impl Display) -> Self {
        Self::new(4, message)
    }

    /// Adds a line to the message.
    #[must_use]
    pub fn note(mut self, note: impl Display) -> Self {
        self.notes.push(note.to_string());
        self
    }

    /// Prints the message to standard error.
    pub fn report(self) -> ExitCode {
        if crate::logging::is_json() {
            tracing::error!("{}", self.message);
        } else if self.status != 0 {
            say(format_args!("error: {}", self.message));
            self.notes.iter().for_each(say);
            if self.notes.iter().map(String::len).sum::<usize>() > SCREEN_BYTES {
                say(format_args!("error (as above): {}", self.message));
            }
        }
        ExitCode::from(self.status)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::other(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(_) if error.reason() == Some(Reason::Frozen) => Self::frozen(error),
            Error::Refused(_) => Self::refused(error),
            Error::Unknown(_) => Self::unknown(error).note("It is safe to run the command again."),
            Error::InvalidInput(_) => Self::usage(error),
            Error::Unreachable(_) if error.to_string().contains("invalid peer certificate") => {
                Self::other(error).note(
                    "--tls-ca must name the authority that signed the nodes' certificates. If \
                     those lack the host in --servers, give a name that they have as --tls-name.",
                )
            }
            Error::Unreachable(_) => Self::other(error)
                .note(
                    "Name the nodes with --servers or ASOF_SERVERS, or start some with `asof dev`.",
                )
                .note("The port is that of a node's --listen, usually 7400, and not Kafka's 9092.")
                .note("Give --tls-ca if the nodes use TLS, and only then."),
            _ => Self::other(error),
        }
    }
}
