//! `asof user` and `asof acl`.
