//! The service layer: every request, whichever door it came by. Limits and validation live
//! here, once.

mod access;
mod append;
mod audit;
mod compaction;
mod conditions;
mod cuts;
mod decisions;
mod deliver;
mod fetch;
mod groups;
mod lineage;
mod lookup;
mod memory;
mod ordered;
mod read;
mod ready;
mod remote;
mod restore;
mod retention;
mod route;
mod schemas;
mod status;
mod topics;
mod verify;

pub(crate) use self::{
    access::MAX_ACLS_PER_REQUEST,
    cuts::CutsDoor,
    decisions::DecisionsDoor,
    fetch::{Fetched, Fetcher, Limits, Want},
    groups::GroupsDoor,
    lineage::LineageDoor,
    lookup::{Dated, Topics},
    memory::Memory,
    ordered::{Append, Lanes},
    ready::Readiness,
    restore::RestoreDoor,
    route::Target,
    schemas::{Draft, SchemasDoor, Verdict},
    status::group_of,
    verify::Scrubs,
};
