//! A file system of its own under one node, to cut off, fill or hang.
//!
//! Invariant: shutting down, freezing and filling hit whichever file system
//! holds a path, so each first checks that the path is on this disk's image.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use super::sandbox::{Sandbox, tool};

/// The image is sparse: it takes only what is written.
const IMAGE_BYTES: u64 = 4 << 30;
/// Well below the free space at which a node refuses writes, but not nothing.
const LEFT_WHEN_FULL_BYTES: u64 = 96 << 20;

/// An ext4 image and where it is mounted. Dropping it thaws and unmounts it.
pub struct Disk {
    image: PathBuf,
    mount: PathBuf,
    freezer: Option<Child>,
}

impl Disk {
    /// Makes an empty file system and mounts it on the new directory `mount`.
    pub fn create(_: &Sandbox, mount: &Path) -> Result<Self> {
        fs::create_dir(mount)?;
        let mount = mount.canonicalize()?;
        let image = mount.with_extension("img");
        File::create_new(&image)?.set_len(IMAGE_BYTES)?;
        let options =
            ["-qF", "-m0", "-N4096", "-Elazy_itable_init=1,lazy_journal_init=1,nodiscard"];
        tool("mkfs.ext4", options.iter().map(OsStr::new).chain([image.as_os_str()]))?;
        let disk = Self { image, mount, freezer: None };
        disk.mount()?;
        Ok(disk)
    }

    /// Loses everything that was not synced. Its node must be dead.
    pub fn cut_power(&self) -> Result<()> {
        self.expect_own_image()?;
        // Without `-f`, so that the file system's own journal is not flushed first.
        tool("xfs_io", [OsStr::new("-x"), "-cshutdown".as_ref(), self.mount.as_ref()])?;
        tool("umount", [&self.mount])?;
        self.mount()
    }

    pub fn fill(&self) -> Result<()> {
        self.expect_own_image()?;
        let space = rustix::fs::statvfs(&self.mount)?;
        let bytes = (space.f_bavail * space.f_frsize).saturating_sub(LEFT_WHEN_FULL_BYTES);
        tool("fallocate", [OsStr::new("-l"), bytes.to_string().as_ref(), self.filler().as_ref()])
            .map(drop)
    }

    pub fn free(&self) -> Result<()> {
        fs::remove_file(self.filler())?;
        // The blocks count as free only once their release is committed.
        Ok(File::open(&self.mount)?.sync_all()?)
    }

    /// Makes every write wait until [`Self::thaw`].
    pub fn hang(&mut self) -> Result<()> {
        self.expect_own_image()?;
        // A process that waits on a frozen disk cannot even be killed. So the
        // thaw is left to a shell that outlives us, and sees its input close.
        let script = r#"trap '' PIPE; fsfreeze -f "$1" || exit; echo; read -r _; fsfreeze -u "$1""#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh"]).arg(&self.mount).process_group(0);
        let freezer =
            self.freezer.insert(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let frozen = freezer.stdout.as_mut().context("no pipe")?.read_exact(&mut [0]);
        frozen.context("fsfreeze failed")
    }

    pub fn thaw(&mut self) -> Result<()> {
        if let Some(mut freezer) = self.freezer.take() {
            ensure!(freezer.wait()?.success(), "fsfreeze could not thaw {:?}", self.mount);
        }
        Ok(())
    }

    fn filler(&self) -> PathBuf {
        self.mount.join("filler")
    }

    fn mount(&self) -> Result<()> {
        // A long commit interval, so that only a sync makes anything durable.
        let options = OsStr::new("-oloop,commit=300,noinit_itable,noatime");
        tool("mount", [options, self.image.as_ref(), self.mount.as_ref()])?;
        self.expect_own_image()
    }

    fn expect_own_image(&self) -> Result<()> {
        let device =
            tool("findmnt", [OsStr::new("-noSOURCE"), "-T".as_ref(), self.mount.as_ref()])?;
        let backing = match device.strip_prefix("/dev/loop") {
            Some(number) => {
                fs::read_to_string(format!("/sys/block/loop{number}/loop/backing_file"))?
            }
            None => String::new(),
        };
        let own = backing.strip_suffix('\n').is_some_and(|file| Path::new(file) == self.image);
        ensure!(own, "{:?} is on {device:?}, not on the image {:?}", self.mount, self.image);
        Ok(())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // If these fail, the mount still ends with the process's namespace.
        let _ = self.thaw();
        let _ = tool("umount", [&self.mount]);
    }
}
