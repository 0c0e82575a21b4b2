//! `asof node`.
