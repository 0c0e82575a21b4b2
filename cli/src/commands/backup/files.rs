//! A backup's directory. Every call may block.
//!
//! Invariant: `SHA256SUMS` appears, whole, only once every file that it lists is on disk. A
//! directory without it is not a backup.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use asof_proto::{batch::Batch, limits::MAX_MESSAGE_BYTES};
use sha2::{Digest, Sha256};

use super::manifest::Span;

/// In the format of `sha256sum`, so that any machine can check a backup.
const SUMS: &str = "SHA256SUMS";
/// A batch's offset and length, which counts the bytes after these.
const FRAME_BYTES: usize = 12;

/// A file's name and its checksum.
pub type Sum = (String, String);

/// A backup that is being written.
pub struct Draft(PathBuf);

pub struct DraftFile {
    name: String,
    path: PathBuf,
    file: File,
    hash: Sha256,
}

impl Draft {
    pub fn create(dir: &Path) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        let mut entries =
            made.and_then(|()| fs::read_dir(dir)).with_context(|| cannot("use", dir))?;
        if entries.any(|entry| entry.is_ok_and(|entry| entry.file_name() != "lost+found")) {
            bail!("{dir:?} is not empty; a backup needs a new or empty directory");
        }
        Ok(Self(dir.to_owned()))
    }

    /// Fails if the file exists, as when two backups share a directory.
    pub fn file(&self, name: &str) -> Result<DraftFile> {
        let path = self.0.join(name);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let file = file.with_context(|| cannot("create", &path))?;
        Ok(DraftFile { name: name.to_owned(), path, file, hash: Sha256::new() })
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<Sum> {
        let mut file = self.file(name)?;
        file.write(bytes)?;
        file.finish()
    }

    /// Makes it a backup.
    pub fn finish(self, mut sums: Vec<Sum>) -> Result<()> {
        sums.sort();
        let lines: String = sums.iter().map(|(name, sum)| format!("{sum}  {name}\n")).collect();
        let (unfinished, _) = self.write("unfinished", lines.as_bytes())?;
        let sync = |dir: &Path| File::open(dir)?.sync_all();
        let publish = || {
            sync(&self.0)?;
            fs::rename(self.0.join(unfinished), self.0.join(SUMS))?;
            sync(&self.0)?;
            sync(&self.0.join("..")).or_else(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => Ok(()),
                _ => Err(error),
            })
        };
        publish().with_context(|| cannot("finish", &self.0))
    }
}

impl DraftFile {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        self.file.write_all(bytes).with_context(|| cannot("write", &self.path))
    }

    pub fn discard(self) -> Result<()> {
        fs::remove_file(&self.path).with_context(|| cannot("remove", &self.path))
    }

    pub fn finish(self) -> Result<Sum> {
        self.file.sync_all().with_context(|| cannot("write", &self.path))?;
        Ok((self.name, format!("{:x}", self.hash.finalize())))
    }
}

/// A backup that was finished.
pub struct Archive {
    dir: PathBuf,
    sums: BTreeMap<String, String>,
}

impl Archive {
    pub fn open(dir: &Path) -> Result<Self> {
        let text = match fs::read_to_string(dir.join(SUMS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && dir.is_dir() => {
                bail!("{dir:?} has no {SUMS}: it is not a backup, or one that did not finish")
            }
            read => read.with_context(|| cannot("read the backup in", dir))?,
        };
        let sums = text.trim_start_matches('\u{feff}').lines().filter_map(|line| {
            let (sum, name) = line.trim().split_once(' ')?;
            Some((name.trim_start_matches([' ', '*']).to_owned(), sum.to_lowercase()))
        });
        Ok(Self { dir: dir.to_owned(), sums: sums.collect() })
    }

    fn expect_sum(&self, name: &str, hash: Sha256) -> Result<()> {
        let sum = self.sums.get(name).with_context(|| format!("{SUMS} does not list it"))?;
        ensure!(*sum == format!("{:x}", hash.finalize()), "its checksum is not the one in {SUMS}");
        Ok(())
    }

    fn damaged(&self, name: &str) -> String {
        format!("cannot use {:?}", self.dir.join(name))
    }

    /// Gives `parse` a small file, once its checksum has been verified.
    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let read = || {
            let bytes = fs::read(self.dir.join(name))?;
            self.expect_sum(name, Sha256::new_with_prefix(&bytes))?;
            parse(&bytes)
        };
        read().with_context(|| self.damaged(name))
    }

    pub fn batches(&self, name: &str) -> Result<BatchFile> {
        let file = File::open(self.dir.join(name)).with_context(|| self.damaged(name))?;
        Ok(BatchFile(BufReader::with_capacity(1 << 20, file)))
    }

    /// Checks that a file holds exactly the records of `span`, intact.
    pub fn verify(&self, name: &str, span: Span, mut on_records: impl FnMut(u64)) -> Result<()> {
        let mut file = self.batches(name)?;
        let mut verify = || {
            let (mut hash, mut next) = (Sha256::new(), span.start);
            while let Some(batch) = file.next().with_context(|| format!("at offset {next}"))? {
                ensure!(batch.base_offset().0 == next, "the batch for offset {next} is missing");
                hash.update(batch.bytes());
                on_records(batch.offset_count().into());
                next = batch.end_offset().0;
            }
            ensure!(next == span.end, "it ends at offset {next}, not {}", span.end);
            self.expect_sum(name, hash)
        };
        verify().with_context(|| self.damaged(name))
    }
}

/// Record batches, end to end.
pub struct BatchFile(BufReader<File>);

impl BatchFile {
    pub fn next(&mut self) -> Result<Option<Batch>> {
        if self.0.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let cut_short = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => anyhow!("the file is cut short"),
            _ => error.into(),
        };
        let mut frame = [0; FRAME_BYTES];
        self.0.read_exact(&mut frame).map_err(cut_short)?;
        let [top, .., a, b, c, d] = frame;
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        ensure!(top < 0x80 && length <= MAX_MESSAGE_BYTES, "this is not a record batch");
        let mut bytes = frame.to_vec();
        bytes.resize(FRAME_BYTES + length, 0);
        self.0.read_exact(&mut bytes[FRAME_BYTES..]).map_err(cut_short)?;
        let batch = Batch::parse(bytes.into())?;
        batch.verify_checksum()?;
        Ok(Some(batch))
    }
}

fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {path:?}")
}
