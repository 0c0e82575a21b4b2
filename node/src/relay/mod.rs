//! Commit here, then appear there, exactly once.
