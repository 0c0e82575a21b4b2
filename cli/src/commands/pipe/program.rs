//! Running a program on one window.
//!
//! Invariant: outputs are returned only if the program ended well and all that it wrote was
//! understood. A run that is abandoned kills the program and whatever that started.

use std::{
    ffi::OsString,
    io::{self, Write},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use asof_client::{Record, StoredRecord};
use bytes::Bytes;
use indicatif::ProgressBar;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::timeout,
};

use crate::{
    commands::record_json::{self, Format, Printed},
    values::parse_duration,
};

/// Far more than a decision can hold, even spelled as JSON.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// How much of the end of standard error is kept, for a reason.
const LAST_WORDS_BYTES: usize = 512;
/// What a shell exits with when it cannot run a command, which is no record's fault.
const NOT_RUN: [i32; 2] = [126, 127];

#[derive(clap::Args)]
pub struct Program {
    /// What the command reads and writes
    #[arg(long, value_enum, default_value = "lines")]
    format: Format,

    /// The exit statuses that mean success, such as 0,1 for grep
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "0")]
    success: Vec<u8>,

    /// Kill the command, and count that as a failure, if a window takes longer
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time_limit: Option<Duration>,

    /// The program and its arguments. No shell is involved
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Why a run gave no outputs.
#[derive(Debug, PartialEq, Eq)]
pub enum Trouble {
    /// No window would fare better.
    CannotRun(String),
    /// It may be a record's fault.
    Failed(String),
    /// A smaller window may do.
    TooLarge(String),
}

impl std::fmt::Display for Trouble {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::CannotRun(why) | Self::Failed(why) | Self::TooLarge(why)) = self;
        f.write_str(why)
    }
}

/// A child that leads a process group of its own, so that Ctrl-C is not mistaken for its failure.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // There is an id only until the child is reaped, so it cannot be another process's.
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process_group(pid, Signal::KILL).ok();
        }
    }
}

impl Program {
    /// The outputs for `records`. Without records the program is not run. `bar` makes way for
    /// what it says.
    pub async fn run(
        &self,
        records: &[StoredRecord],
        bar: &ProgressBar,
    ) -> Result<Vec<Record>, Trouble> {
        let Some(first) = records.first() else { return Ok(Vec::new()) };
        let run = self.execute(first, self.encode(records)?, bar);
        let output = match self.time_limit {
            None => run.await?,
            Some(limit) => timeout(limit, run).await.map_err(|_| {
                let limit = humantime::format_duration(limit);
                Trouble::Failed(format!("the command took longer than {limit}"))
            })??,
        };
        self.decode(&output)
    }

    fn encode(&self, records: &[StoredRecord]) -> Result<Vec<u8>, Trouble> {
        let mut input = Vec::new();
        for record in records {
            let value = record.value.as_deref().unwrap_or_default();
            match self.format {
                Format::Lines if value.contains(&b'\n') => {
                    return Err(Trouble::Failed(format!(
                        "the value at offset {} has a line feed; use --format records",
                        record.offset
                    )));
                }
                Format::Lines => input.extend_from_slice(value),
                Format::Records => serde_json::to_writer(&mut input, &Printed(record))
                    .map_err(|error| Trouble::CannotRun(error.to_string()))?,
            }
            input.push(b'\n');
        }
        Ok(input)
    }

    fn decode(&self, output: &Bytes) -> Result<Vec<Record>, Trouble> {
        let lines = output.split(|&byte| byte == b'\n');
        let lines = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line)).zip(1..);
        let record = |(line, number): (&[u8], u64)| match self.format {
            Format::Lines => Ok(Record::new(output.slice_ref(line))),
            Format::Records => record_json::parse(line).map_err(|why| {
                Trouble::Failed(format!("line {number} of the command's output: {why}"))
            }),
        };
        let mut records: Vec<Record> =
            lines.filter(|(line, _)| !line.is_empty()).map(record).collect::<Result<_, _>>()?;
        // A program that passes records on repeats their partition, which OUT need not have.
        records.iter_mut().for_each(|record| record.partition = None);
        Ok(records)
    }

    async fn execute(
        &self,
        first: &StoredRecord,
        input: Vec<u8>,
        bar: &ProgressBar,
    ) -> Result<Bytes, Trouble> {
        let name = self.command.first().cloned().unwrap_or_default();
        let cannot_run =
            |error: io::Error| Trouble::CannotRun(format!("cannot run {name:?}: {error}"));
        let mut command = Command::new(&name);
        command.args(self.command.iter().skip(1)).process_group(0);
        command.env("ASOF_PIPE_PARTITION", first.partition.to_string());
        command.env("ASOF_PIPE_OFFSET", first.offset.to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut running = Running(command.spawn().map_err(cannot_run)?);
        let child = &mut running.0;
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(cannot_run(io::Error::other("it has no pipes")));
        };
        let feed = async move {
            // A program may rightly stop reading. Its status says how it went.
            stdin.write_all(&input).await.ok();
            Ok(())
        };
        let gather = async {
            let mut output = Vec::new();
            let mut stdout = stdout.take(MAX_OUTPUT_BYTES as u64 + 1);
            if stdout.read_to_end(&mut output).await.map_err(cannot_run)? > MAX_OUTPUT_BYTES {
                let limit = MAX_OUTPUT_BYTES >> 20;
                return Err(Trouble::TooLarge(format!("the command wrote more than {limit} MiB")));
            }
            Ok(output)
        };
        let listen = async { pass_on(stderr, bar).await.map_err(cannot_run) };
        let ((), output, last_words) = tokio::try_join!(feed, gather, listen)?;
        self.judge(child.wait().await.map_err(cannot_run)?, &last_words)?;
        Ok(output.into())
    }

    fn judge(&self, status: ExitStatus, last_words: &str) -> Result<(), Trouble> {
        let code = status.code();
        if self.success.iter().any(|&good| code == Some(good.into())) {
            return Ok(());
        }
        let colon = if last_words.is_empty() { "" } else { ": " };
        let why = format!("the command ended with {status}{colon}{last_words}");
        match code.is_some_and(|code| NOT_RUN.contains(&code)) {
            true => Err(Trouble::CannotRun(why)),
            false => Err(Trouble::Failed(why)),
        }
    }
}

/// Copies a program's standard error to ours, and returns its last line.
async fn pass_on(mut stderr: impl AsyncRead + Unpin, bar: &ProgressBar) -> io::Result<String> {
    let (mut block, mut tail) = (vec![0; 8192], Vec::new());
    loop {
        let bytes = stderr.read(&mut block).await?;
        if bytes == 0 {
            let tail = String::from_utf8_lossy(&tail);
            return Ok(tail.trim_end().lines().next_back().unwrap_or_default().to_owned());
        }
        bar.suspend(|| io::stderr().write_all(&block[..bytes]).ok());
        tail.extend_from_slice(&block[..bytes]);
        tail.drain(..tail.len().saturating_sub(LAST_WORDS_BYTES));
    }
}
