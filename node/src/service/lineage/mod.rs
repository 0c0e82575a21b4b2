//! Lineage: what a record was made from. `sources` goes one step back, and `why` all the way.

mod sources;
mod why;

pub(super) use self::sources::Source;
