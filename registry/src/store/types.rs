//! What the registry holds, and how it says no. Plain data.

use std::{fmt, str::FromStr, sync::Arc};

use sha2::{Digest as _, Sha256};

use super::{MAX_NUMBER, MAX_SUBJECT_BYTES};
use crate::{Format, Level};

pub(super) type Digest = [u8; 32];

/// A reference to another schema, with the id that its subject and version stand for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    /// What the referring schema calls it.
    pub name: String,
    /// The subject that holds it.
    pub subject: String,
    /// Its version there.
    pub version: u32,
    /// Its id.
    pub id: u32,
}

/// What an id stands for.
#[derive(Debug, PartialEq, Eq)]
pub struct Definition {
    /// The schema's language.
    pub format: Format,
    /// Its canonical text.
    pub text: String,
    /// The schemas that it refers to directly.
    pub links: Vec<Link>,
    pub(super) digest: Digest,
}

impl Definition {
    /// Two definitions are the same schema if all three arguments are equal.
    pub fn new(format: Format, text: String, links: Vec<Link>) -> Arc<Self> {
        let mut hash = Sha256::new();
        let mut add = |part: &[u8]| {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        };
        add(format.as_str().as_bytes());
        add(text.as_bytes());
        for link in &links {
            add(link.name.as_bytes());
            add(link.subject.as_bytes());
            add(&link.version.to_be_bytes());
            add(&link.id.to_be_bytes());
        }
        Arc::new(Self { format, text, links, digest: hash.finalize().into() })
    }
}

/// One version of a subject.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    /// The subject.
    pub subject: Arc<str>,
    /// Its number within the subject.
    pub number: u32,
    /// Its schema's id, which other subjects may share.
    pub id: u32,
    /// Whether it is soft-deleted.
    pub is_deleted: bool,
    /// Its schema.
    pub definition: Arc<Definition>,
}

/// A choice among a subject's versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Which {
    /// The highest.
    Latest,
    /// The one with this number.
    Number(u32),
}

impl FromStr for Which {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().parse() {
            Ok(number @ 1..=MAX_NUMBER) => Ok(Self::Number(number)),
            _ if text == "-1" || text.eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            _ => Err(Code::InvalidVersion.because(format!(
                "{} is not a version: give a number from 1 to {MAX_NUMBER}, or \"latest\"",
                Quoted(text)
            ))),
        }
    }
}

/// Which changes a subject takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The registry gives ids and versions, and checks compatibility.
    #[default]
    ReadWrite,
    /// Nothing changes but the mode.
    ReadOnly,
    /// The caller gives ids and versions, and compatibility is not checked.
    Import,
}

impl Mode {
    /// Confluent's name for it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ReadWrite => "READWRITE",
            Self::ReadOnly => "READONLY",
            Self::Import => "IMPORT",
        }
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut all = [Self::ReadWrite, Self::ReadOnly, Self::Import].into_iter();
        all.find(|mode| mode.as_str().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let message = format!("{} is not READWRITE, READONLY or IMPORT", Quoted(text));
            Code::InvalidMode.because(message)
        })
    }
}

/// The settings of a subject, or of the whole registry. `None` is not set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// What a new version must be compatible with.
    pub level: Option<Level>,
    /// Whether schemas are normalised without being asked.
    pub normalize: Option<bool>,
    /// Which changes are taken.
    pub mode: Option<Mode>,
}

impl Settings {
    /// These settings, with `fallback`'s where they have none.
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        Self {
            level: self.level.or(fallback.level),
            normalize: self.normalize.or(fallback.normalize),
            mode: self.mode.or(fallback.mode),
        }
    }

    /// Whether anything but the mode is set.
    pub fn has_config(self) -> bool {
        self.level.is_some() || self.normalize.is_some()
    }
}

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        /// Why a request was refused. The numbers are Confluent's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Code {
            $($(#[$doc])* $name = $number,)*
        }

        impl Code {
            pub(super) const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

codes! {
    /// The subject has no versions.
    NoSubject = 40401,
    /// The subject has no such version.
    NoVersion = 40402,
    /// There is no such schema.
    NoSchema = 40403,
    /// The subject is soft-deleted already.
    SubjectDeleted = 40404,
    /// The subject must be soft-deleted first.
    SubjectNotDeleted = 40405,
    /// The version is soft-deleted already.
    VersionDeleted = 40406,
    /// The version must be soft-deleted first.
    VersionNotDeleted = 40407,
    /// The subject has no configuration of its own.
    NoConfig = 40408,
    /// The subject has no mode of its own.
    NoMode = 40409,
    /// The schema breaks the subject's compatibility level.
    Incompatible = 409,
    /// The schema or its references make no sense.
    InvalidSchema = 42201,
    /// Not a version.
    InvalidVersion = 42202,
    /// Not a compatibility level.
    InvalidLevel = 42203,
    /// Not a mode.
    InvalidMode = 42204,
    /// The mode forbids it, or an id or version is taken.
    NotPermitted = 42205,
    /// Another schema refers to what would be deleted.
    Referenced = 42206,
    /// Not a subject's name.
    InvalidSubject = 42208,
    /// The schema, the subject or the registry would pass its limit.
    TooLarge = 42209,
    /// What a change was checked against has changed. Check it again.
    Stale = 50003,
}

impl Code {
    /// An error with this code.
    pub fn because(self, message: impl ToString) -> Error {
        Error { code: self, message: message.to_string() }
    }
}

/// A request that changed nothing, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// For programs.
    pub code: Code,
    /// For people.
    pub message: String,
}

/// Checks a subject's name.
pub fn check_subject(name: &str) -> Result<(), Error> {
    if (1..=MAX_SUBJECT_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(Code::InvalidSubject.because(format!(
        "{} is not a valid subject: use 1 to {MAX_SUBJECT_BYTES} bytes, with no control characters",
        Quoted(name)
    )))
}

/// A user's text in a message: escaped, and cut if it is longer than a subject may be.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.0[..self.0.floor_char_boundary(MAX_SUBJECT_BYTES)];
        write!(f, "{shown:?}{}", if shown.len() < self.0.len() { "..." } else { "" })
    }
}
