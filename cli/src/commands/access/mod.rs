//! `asof user` and `asof acl`.

pub mod acl;
pub mod user;
