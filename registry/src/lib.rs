//! Schema parsing, compatibility and validation, without I/O.
