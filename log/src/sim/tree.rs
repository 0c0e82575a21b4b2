//! The simulated file system: what is visible, and what would survive a power cut.
//!
//! Invariant: a synced byte or name survives every cut. Each unsynced sector, and each unsynced
//! change of names, survives or not by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};

const SECTOR_BYTES: usize = 512;

pub(super) type Inode = u64;
const ROOT: Inode = 0;

#[derive(Clone, Default)]
pub(super) struct File {
    pub bytes: Vec<u8>,
    synced_bytes: usize,
    /// The synced content of each sector that has changed since.
    undo: BTreeMap<usize, Vec<u8>>,
    /// Blocks that cannot be read, or written in part, until they are written whole.
    pub unreadable: BTreeSet<u64>,
    pub handles: usize,
}

impl File {
    fn remember(&mut self, start: usize, end: usize) {
        for sector in start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES) {
            let at = sector * SECTOR_BYTES;
            let old_end = (at + SECTOR_BYTES).min(self.synced_bytes).min(self.bytes.len());
            self.undo
                .entry(sector)
                .or_insert_with(|| self.bytes.get(at..old_end).unwrap_or(&[]).into());
        }
    }

    fn grow(&mut self, bytes: usize) {
        if bytes > self.bytes.len() {
            self.bytes.extend_from_slice(&vec![0; bytes - self.bytes.len()]);
        }
    }

    pub fn write(&mut self, position: usize, bytes: &[u8]) {
        let end = position + bytes.len();
        self.remember(position, end);
        self.grow(end);
        self.bytes[position..end].copy_from_slice(bytes);
    }

    pub fn resize(&mut self, bytes: usize) {
        if bytes < self.bytes.len() {
            self.remember(bytes, self.bytes.len());
        }
        self.bytes.truncate(bytes);
        self.grow(bytes);
    }

    pub fn sync(&mut self) {
        self.undo.clear();
        self.synced_bytes = self.bytes.len();
    }

    fn cut(&mut self, keep: &mut impl FnMut() -> bool) {
        let changed = self.bytes.len() != self.synced_bytes;
        let length = if changed && keep() { self.bytes.len() } else { self.synced_bytes };
        self.grow(length);
        self.bytes.truncate(length);
        for (sector, old) in std::mem::take(&mut self.undo) {
            let at = sector * SECTOR_BYTES;
            if at < length && !keep() {
                let mut restored = [0; SECTOR_BYTES];
                restored[..old.len()].copy_from_slice(&old);
                let bytes = SECTOR_BYTES.min(length - at);
                self.bytes[at..at + bytes].copy_from_slice(&restored[..bytes]);
            }
        }
        self.sync();
    }
}

/// A directory, and a name in it.
type Name = (Inode, String);

#[derive(Clone, Default)]
pub(super) struct Tree {
    /// Any other inode is a directory.
    pub files: BTreeMap<Inode, File>,
    names: BTreeMap<Name, Inode>,
    synced_names: BTreeMap<Name, Inode>,
    /// Unsynced changes of names, each atomic.
    changes: Vec<Vec<(Name, Option<Inode>)>>,
    last_inode: Inode,
}

fn apply(names: &mut BTreeMap<Name, Inode>, change: &[(Name, Option<Inode>)]) {
    for (name, inode) in change {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

impl Tree {
    fn name(&self, path: &str) -> io::Result<Name> {
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.find(dir)?, name.to_owned()))
    }

    pub fn find(&self, path: &str) -> io::Result<Inode> {
        if path.is_empty() {
            return Ok(ROOT);
        }
        self.names.get(&self.name(path)?).copied().ok_or(ErrorKind::NotFound.into())
    }

    pub fn file(&mut self, inode: Inode) -> io::Result<&mut File> {
        self.files.get_mut(&inode).ok_or(ErrorKind::IsADirectory.into())
    }

    pub fn children(&self, dir: Inode) -> impl Iterator<Item = (&str, Inode)> {
        let names = self.names.range((dir, String::new())..(dir + 1, String::new()));
        names.map(|((_, name), inode)| (name.as_str(), *inode))
    }

    fn change(&mut self, change: Vec<(Name, Option<Inode>)>) {
        apply(&mut self.names, &change);
        self.changes.push(change);
    }

    pub fn create(&mut self, path: &str, is_file: bool) -> io::Result<Inode> {
        let name = self.name(path)?;
        self.last_inode += 1;
        if is_file {
            self.files.insert(self.last_inode, File::default());
        }
        self.change(vec![(name, Some(self.last_inode))]);
        Ok(self.last_inode)
    }

    pub fn remove(&mut self, path: &str) -> io::Result<()> {
        if self.children(self.find(path)?).next().is_some() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.change(vec![(self.name(path)?, None)]);
        Ok(())
    }

    /// Removes a name as though it had never been there.
    pub fn erase(&mut self, path: &str) -> io::Result<()> {
        self.find(path)?;
        let name = self.name(path)?;
        self.changes.iter_mut().for_each(|change| change.retain(|(changed, _)| *changed != name));
        self.names.remove(&name);
        self.synced_names.remove(&name);
        Ok(())
    }

    pub fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.change(vec![(self.name(from)?, None), (self.name(to)?, Some(self.find(from)?))]);
        Ok(())
    }

    pub fn sync_dir(&mut self, dir: Inode) {
        let in_dir = |change: &mut Vec<(Name, _)>| change.iter().any(|((at, _), _)| *at == dir);
        for change in self.changes.extract_if(.., in_dir) {
            apply(&mut self.synced_names, &change);
        }
        self.collect_garbage();
    }

    fn collect_garbage(&mut self) {
        let pending = self.changes.iter().flatten().filter_map(|(_, inode)| inode.as_ref());
        let named: BTreeSet<_> = self.synced_names.values().chain(pending).collect();
        self.files.retain(|inode, file| file.handles > 0 || named.contains(inode));
    }

    pub fn cut(&mut self, mut keep: impl FnMut() -> bool) {
        for change in std::mem::take(&mut self.changes).iter().filter(|_| keep()) {
            apply(&mut self.synced_names, change);
        }
        self.names = self.synced_names.clone();
        self.collect_garbage();
        self.files.values_mut().for_each(|file| file.cut(&mut keep));
    }

    /// Every file below `dir`, with its length.
    pub fn walk(&self, dir: Inode, prefix: &str, out: &mut Vec<(String, u64)>) {
        for (name, inode) in self.children(dir) {
            match self.files.get(&inode) {
                Some(file) => out.push((format!("{prefix}{name}"), file.bytes.len() as u64)),
                None => self.walk(inode, &format!("{prefix}{name}/"), out),
            }
        }
    }

    pub fn used_bytes(&self) -> u64 {
        let files = self.names.values().filter_map(|inode| self.files.get(inode));
        files.map(|file| file.bytes.len() as u64).sum()
    }
}
