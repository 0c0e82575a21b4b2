//! `asof audit`.
