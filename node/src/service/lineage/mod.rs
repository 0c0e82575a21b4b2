//! Lineage: what a record was made from.

mod sources;

pub(super) use self::sources::Source;
