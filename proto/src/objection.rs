//! A group coordinator's objections, as errors.

use std::fmt;

use crate::v1::{Ground, Objection};

impl Objection {
    /// An objection with a message for people.
    pub fn new(ground: Ground, message: impl Into<String>) -> Self {
        Self { ground: ground.into(), message: message.into() }
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Objection {}
