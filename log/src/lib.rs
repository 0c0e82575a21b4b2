//! Asof's storage: one journal and many segmented logs.
