//! The async Rust client for Asof.
