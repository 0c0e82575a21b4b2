//! Lineage: what a record was made from. `sources` goes one step back, and `why` all the way.

mod door;
mod sources;
mod why;

pub(crate) use self::door::LineageDoor;
pub(super) use self::sources::Source;
