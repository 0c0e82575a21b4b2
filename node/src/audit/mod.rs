//! The audit mirror.
