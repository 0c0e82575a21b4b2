//! What processes and the machine use, from Linux's `/proc`.

use std::{fs, process, thread, time::Instant};

use anyhow::{Context, Result};

/// `USER_HZ`, which is part of the kernel's interface.
const TICKS_PER_SECOND: f64 = 100.0;

/// Counters at one moment.
pub struct Snapshot {
    pub at: Instant,
    pub servers_cpu_s: Vec<f64>,
    /// The part of that which went to the compiler threads of JVMs.
    compilers_cpu_s: f64,
    pub generator_cpu_s: f64,
    /// Time that the machine's cores were idle or waiting for the disk.
    pub idle_s: f64,
    /// What the page cache has yet to write.
    pub dirty_mb: f64,
    /// What the servers have read from the disk itself.
    pub read_mb: f64,
}

impl Snapshot {
    pub fn take(pids: &[u32]) -> Result<Self> {
        let times = read("stat")?;
        let idle = times.split_whitespace().skip(4).take(2).flat_map(str::parse::<f64>);
        let memory = read("meminfo")?;
        let read_bytes = |pid| field(&read(&format!("{pid}/io"))?, "read_bytes");
        Ok(Self {
            at: Instant::now(),
            servers_cpu_s: pids.iter().map(|&pid| cpu_seconds(pid)).collect::<Result<_>>()?,
            compilers_cpu_s: pids.iter().map(|&pid| compiler_seconds(pid)).sum::<Result<_>>()?,
            generator_cpu_s: cpu_seconds(process::id())?,
            idle_s: idle.sum::<f64>() / TICKS_PER_SECOND,
            dirty_mb: (field(&memory, "Dirty")? + field(&memory, "Writeback")?) * 1024e-6,
            read_mb: pids.iter().map(read_bytes).sum::<Result<f64>>()? / 1e6,
        })
    }

    pub fn seconds_since(&self, earlier: &Self) -> f64 {
        (self.at - earlier.at).as_secs_f64()
    }

    pub fn compiler_cores_since(&self, earlier: &Self) -> f64 {
        // A compiler thread that has no work may end, and take its count with it.
        (self.compilers_cpu_s - earlier.compilers_cpu_s).max(0.0) / self.seconds_since(earlier)
    }

    /// How many cores each server has kept busy.
    pub fn cores_since(&self, earlier: &Self) -> impl Iterator<Item = f64> {
        let seconds = self.seconds_since(earlier);
        let pairs = self.servers_cpu_s.iter().zip(&earlier.servers_cpu_s);
        pairs.map(move |(now, then)| (now - then) / seconds)
    }
}

/// Of the process that has the most.
pub fn resident_mib(pids: &[u32]) -> Result<f64> {
    most(pids, |pid| Ok(field(&read(&format!("{pid}/status"))?, "VmRSS")? / 1024.0))
}

/// Of the process that has the most.
pub fn open_files(pids: &[u32]) -> Result<f64> {
    most(pids, |pid| Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64))
}

pub fn threads(pid: u32) -> Result<f64> {
    field(&read(&format!("{pid}/status"))?, "Threads")
}

pub fn machine() -> Result<String> {
    let processors = read("cpuinfo")?;
    Ok(format!(
        "{} cores of {}, {:.0} GiB, Linux {}",
        thread::available_parallelism()?,
        text(&processors, "model name").unwrap_or("an unnamed processor"),
        field(&read("meminfo")?, "MemTotal")? / f64::from(1 << 20),
        read("sys/kernel/osrelease")?.trim(),
    ))
}

fn most(pids: &[u32], of: impl Fn(u32) -> Result<f64>) -> Result<f64> {
    pids.iter().try_fold(0.0, |most, &pid| Ok(of(pid)?.max(most)))
}

fn cpu_seconds(pid: u32) -> Result<f64> {
    ticks(&read(&format!("{pid}/stat"))?).map(|ticks| ticks / TICKS_PER_SECOND)
}

/// The id and CPU seconds of each of a JVM's compiler threads.
pub fn compilers(pid: u32) -> Result<Vec<(i32, f64)>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    let compiler = |stat: String| {
        let id = stat.split(' ').next().unwrap_or_default().parse()?;
        Ok((id, ticks(&stat)? / TICKS_PER_SECOND))
    };
    stats.filter(|stat| stat.contains(" CompilerThre")).map(compiler).collect()
}

fn compiler_seconds(pid: u32) -> Result<f64> {
    Ok(compilers(pid)?.iter().map(|(_, seconds)| seconds).sum())
}

/// User and system time. They follow the command's name, which may hold anything.
fn ticks(stat: &str) -> Result<f64> {
    let (_, fields) = stat.rsplit_once(')').context("a process's stat has no name")?;
    fields.split_whitespace().skip(11).take(2).map(|it| Ok(it.parse::<f64>()?)).sum()
}

fn read(name: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/{name}")).with_context(|| format!("cannot read /proc/{name}"))
}

fn text<'a>(file: &'a str, name: &str) -> Option<&'a str> {
    let mut lines = file.lines().filter_map(|line| line.split_once(':'));
    lines.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn field(file: &str, name: &str) -> Result<f64> {
    let number = text(file, name).and_then(|value| value.trim_end_matches(" kB").parse().ok());
    number.with_context(|| format!("/proc does not give {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_by_place_and_by_whole_name() {
        let stat = "7 (a) b) S 1 7 7 0 -1 4194560 90 0 0 0 120 35 9 9 20 0 4 0 100";
        assert_eq!(ticks(stat).unwrap(), 155.0);
        assert_eq!(field("WritebackTmp:  1 kB\nWriteback:\t 42 kB\n", "Writeback").unwrap(), 42.0);
    }
}
