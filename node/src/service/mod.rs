//! The service layer: every request, whichever door it came by. Limits and validation live
//! here, once.

mod access;
mod append;
mod audit;
mod compaction;
mod conditions;
mod cuts;
mod decisions;
mod fetch;
mod groups;
mod lineage;
mod lookup;
mod membership;
mod memory;
mod ordered;
mod prepare;
mod read;
mod ready;
mod relay;
mod remote;
mod restore;
mod retention;
mod route;
mod schemas;
mod scrape;
mod status;
mod topics;
mod verify;

pub use self::membership::{Recovery, Revived};
pub(crate) use self::{
    access::MAX_ACLS_PER_REQUEST,
    fetch::{Fetched, Fetcher, Limits, Want},
    lookup::{Dated, Topics},
    membership::Membership,
    memory::Memory,
    ordered::{Append, Lanes},
    ready::Readiness,
    relay::Slots,
    route::Target,
    schemas::{Draft, Export, Verdict, listed},
    verify::Scrubs,
};
