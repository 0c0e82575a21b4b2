//! Errors that say what happened to the data.

use std::io;

use crate::types::LogId;

/// Why a data directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Another process has it open.
    #[error("another process is using the data directory; stop it, or choose another directory")]
    Locked,
    /// A later release wrote it.
    #[error(
        "the data directory has format {found}, and this release reads up to {supported}; \
         run the release that wrote it, or a later one"
    )]
    NewerFormat {
        /// The directory's format.
        found: u32,
        /// The latest that this build reads.
        supported: u32,
    },
    /// It holds somebody else's files, or, for an inspection, nothing of ours.
    #[error("not an Asof data directory: {reason}")]
    NotADataDirectory {
        /// What was found, and what to do.
        reason: String,
    },
    /// It holds our files, but no readable manifest.
    #[error(
        "neither copy of the data directory's manifest is readable; set its files aside and let \
         the node copy its data from its peers, or restore the whole directory from a backup"
    )]
    ManifestLost,
    /// The operating system refused.
    #[error("cannot use the data directory: {0}; check its permissions, free space and disk")]
    Io(#[from] io::Error),
}

/// Why entries cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The stored form of this entry is wrong or missing. A peer's copy can repair it.
    #[error("entry {0} is damaged on this disk")]
    Damaged(LogId),
    /// The group has been removed.
    #[error("the log has been removed")]
    Removed,
    /// A failure that says nothing about the data, such as too many open files.
    #[error("cannot read the log: {0}")]
    Io(#[from] io::Error),
}

/// `io::Error` is not `Clone`, and one failure is reported to many.
pub(crate) fn duplicate(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

/// Turns "no such file" into `None`.
pub(crate) fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
