//! What every call has, in whichever layer: a deadline, a ticket while it waits for a leader, and
//! an error that says what became of it.

mod deadline;
mod error;
pub(crate) mod ticket;

pub use self::error::CallError;
pub(crate) use self::{
    deadline::Deadline,
    error::{busy, effectless, invalid, misunderstood, no_quorum, quoted, unexpected, view_failed},
};
