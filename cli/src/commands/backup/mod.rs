//! `asof backup` and `asof restore`.
