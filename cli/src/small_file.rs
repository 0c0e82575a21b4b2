//! A user's file that is read whole. Invariant: no more of it is held than its reader allows.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// The file's contents, or `None` if there are more than `max_bytes`. `-` is standard input.
pub fn read(path: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>, String> {
    let mut bytes = Vec::new();
    let mut read = |from: &mut dyn Read| from.take(max_bytes as u64 + 1).read_to_end(&mut bytes);
    let size = match path == Path::new("-") {
        true => read(&mut io::stdin()),
        false => File::open(path).and_then(|mut file| read(&mut file)),
    };
    let size = size.map_err(|error| format!("cannot read {path:?}: {error}"))?;
    Ok((size <= max_bytes).then_some(bytes))
}
