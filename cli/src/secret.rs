//! Passwords, from a file or a variable.
//!
//! Invariant: a password is never a flag's value, so it is in no process list and no `--help`,
//! and no message quotes it.

use std::{env, path::Path};

use crate::small_file;

const MAX_FILE_BYTES: usize = 1 << 20;

/// The contents of a small file. `-` is standard input.
pub fn read_small(path: &Path) -> Result<Vec<u8>, String> {
    small_file::read(path, MAX_FILE_BYTES)?
        .ok_or_else(|| format!("{path:?} is too large for a password or a certificate"))
}

/// The one line in `file`, which `flag` named, or without a file, the value of `variable`.
pub fn password(file: Option<&Path>, flag: &str, variable: &str) -> Result<String, String> {
    let (source, bytes) = match (file, env::var_os(variable)) {
        (Some(path), _) => (format!("{path:?}"), read_small(path)?),
        (None, Some(value)) => (variable.to_owned(), value.into_encoded_bytes()),
        (None, None) => {
            return Err(format!("a password is needed: give {flag}, or set {variable}"));
        }
    };
    one_line(&bytes).map_err(|fault| format!("the password in {source} {fault}"))
}

/// What an editor adds around a line is not part of a password. A space at either end may or
/// may not be, and nobody can see it.
fn one_line(bytes: &[u8]) -> Result<String, &'static str> {
    let text = str::from_utf8(bytes).map_err(|_| "is not UTF-8")?;
    let mut lines = text.trim_start_matches('\u{feff}').lines().filter(|it| !it.trim().is_empty());
    match lines.next().ok_or("is empty")? {
        line if line.trim() != line => Err("begins or ends with a space"),
        line if line.contains(char::is_control) || lines.next().is_some() => {
            Err("is not one line of plain text")
        }
        line => Ok(line.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_one_line_however_it_was_saved() {
        for saved in ["é: 1", "é: 1\n  \n", "\u{feff}é: 1\r\n\r\n"] {
            assert_eq!(one_line(saved.as_bytes()).as_deref(), Ok("é: 1"));
        }
        for bad in [&b""[..], b"\n", b"a\nb", b"a \n", b"\xff\xfea\0", b"a\0"] {
            assert!(one_line(bad).is_err(), "{bad:?}");
        }
    }
}
