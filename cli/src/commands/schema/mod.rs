//! `asof schema`.
