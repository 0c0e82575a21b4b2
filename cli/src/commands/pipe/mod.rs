//! `asof pipe`: any program as a worker.
//!
//! Invariant: a window is decided only with the outputs of one whole, successful run on exactly its
//! records. A record is given up on only after it has failed alone.

mod check;
mod program;

use std::time::Duration;

use asof_client::{Client, Error, Reason, Span, Verdict, Window, Worker};
use indicatif::ProgressBar;
use serde::Serialize;

use self::program::{Program, Trouble};
use super::Connection;
use crate::{
    failure::Failure,
    output::{Output, cannot_write, count, say, spinner, unless_closed},
    signals::Stop,
    values::parse_duration,
};

/// A reason has at most 4096 bytes, and a character at most 4.
const MAX_REASON_CHARS: usize = 1024;
/// Begins the reason when the command did its part, and the cluster refused the outputs.
const REFUSED: &str = "refused: ";

#[derive(clap::Args)]
#[command(after_help = "\
COMMAND is run once for each window of IN's records, with one value a line on its standard input. \
Each line that it prints is an output for OUT, unless it is empty. However many pipes share a \
group, and wherever they are killed, each input gets one decision and each output is written \
once. COMMAND itself may see a window again, so its other effects may be repeated.

If COMMAND fails, the pipe stops and the window stays undecided. With --give-up it halves the \
window until one record fails alone, records why, and goes on.

With --check nothing is written. The group's recorded windows are run through COMMAND again, and \
the outputs that would change are shown. The exit status is 1 if any would.

Examples:
  asof pipe words shouts --group shouting -- tr a-z A-Z
  asof pipe words shouts --group shouting --check -- tr a-y A-Y
  asof pipe logs errors --group sifting --success 0,1 --to-end -- grep ERROR
  asof pipe orders totals --group totals --dead-letter rejects -- jq -c '{id, total}'
  asof pipe orders by-user --group rekey --format records -- jq -c '.key = (.value|fromjson.user)'")]
pub struct Pipe {
    /// The topic to read
    #[arg(value_name = "IN")]
    input: String,

    /// The topic to write
    #[arg(value_name = "OUT")]
    output: String,

    /// The group whose pointer says what has been decided
    #[arg(long, value_name = "G")]
    group: String,

    /// Stop once the group has decided on everything, and the outputs are in OUT
    #[arg(long)]
    to_end: bool,

    /// Write nothing: show which of the group's outputs this command would change
    #[arg(long)]
    check: bool,

    /// Check only the decisions made since this RFC 3339 time
    #[arg(long, value_name = "TIME", requires = "check")]
    since: Option<jiff::Timestamp>,

    /// The most records in one run of the command
    #[arg(long, value_name = "N", default_value_t = 500)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    window: u32,

    /// Give up on a record that the command fails on, or whose outputs break OUT's schema or size
    #[arg(long)]
    give_up: bool,

    /// Give up on such a record, and copy it to this topic
    #[arg(long, value_name = "TOPIC")]
    dead_letter: Option<String>,

    /// This worker's name; one that restarts under its name resumes at once [default: random]
    #[arg(long)]
    name: Option<String>,

    /// How long after this worker falls silent its window goes to another
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    lease: Duration,

    #[command(flatten)]
    program: Program,

    #[command(flatten)]
    connection: Connection,
}

/// A `--json` line.
#[derive(Serialize)]
struct Decided<'a> {
    decision: String,
    partition: u32,
    start: u64,
    end: u64,
    outputs: usize,
    gave_up: Option<&'a str>,
}

/// One pipe at work.
struct Run<'a> {
    pipe: &'a Pipe,
    /// The undecided parts of the window in hand, the first last.
    parts: Vec<Window>,
    output: Output,
    bar: ProgressBar,
    inputs: u64,
    outputs: u64,
    given_up: u64,
}

impl Pipe {
    pub async fn run(self) -> Result<(), Failure> {
        if self.dead_letter.as_ref() == Some(&self.input) {
            let why = "--dead-letter cannot be IN: a record that fails would come back for ever";
            return Err(Failure::usage(why));
        }
        let client = self.connection.client()?;
        if self.check {
            return Stop::listen()?.interrupts(self.check(&client)).await;
        }
        let worker = self.open(&client).await?;
        let mut stop = Stop::listen()?;
        let (parts, output) = (Vec::new(), Output::new());
        let bar = match self.to_end && !self.connection.json {
            true => spinner("nothing is decided yet"),
            false => ProgressBar::hidden(),
        };
        let mut run = Run { pipe: &self, parts, output, bar, inputs: 0, outputs: 0, given_up: 0 };
        let outcome = tokio::select! {
            biased;
            () = stop.requested() => match self.to_end {
                true => Err(Failure::other("interrupted; run it again to go on")),
                false => Ok(()),
            },
            outcome = run.work(&client, worker) => outcome,
        };
        run.bar.finish_and_clear();
        if let Some(window) = run.parts.pop()
            && let Err(error) = window.release().await
        {
            say(format_args!("The window will go to another worker when its lease ends: {error}"));
        }
        let (inputs, outputs) = (count(run.inputs, "record"), count(run.outputs, "output"));
        match run.given_up {
            0 => say(format_args!("Decided on {inputs}, with {outputs}.")),
            n => say(format_args!("Decided on {inputs}, with {outputs}; gave up on {n}.")),
        }
        outcome
    }

    fn targets(&self) -> impl Iterator<Item = &String> {
        [&self.output].into_iter().chain(&self.dead_letter)
    }

    async fn open(&self, client: &Client) -> Result<Worker, Failure> {
        for topic in self.targets() {
            client.describe_topic(topic).await?;
        }
        let mut options =
            client.worker(&self.group, [&self.input]).max_records(self.window).lease(self.lease);
        options = self.name.iter().fold(options, |options, name| options.name(name));
        Ok(if self.to_end { options.until_caught_up() } else { options }.open().await?)
    }

    fn explain(&self, error: Error) -> Failure {
        let is_behind = error.reason() == Some(Reason::OutOfRange);
        let (failure, Self { group, input, .. }) = (Failure::from(error), self);
        let seek = format!("asof group seek {group} {input} --partition P --to earliest");
        if is_behind { failure.note(format_args!("To move a pointer: {seek}")) } else { failure }
    }
}

impl Run<'_> {
    async fn work(&mut self, client: &Client, mut worker: Worker) -> Result<(), Failure> {
        while let Some(window) = worker.next().await.map_err(|error| self.pipe.explain(error))? {
            self.parts.push(window);
            while !self.parts.is_empty() {
                self.step().await?;
            }
        }
        client.await_delivery_to(self.pipe.targets()).await.map_err(|error| {
            Failure::other(format_args!("everything is decided, but not yet delivered: {error}"))
        })
    }

    /// Decides on the first part, or halves it.
    async fn step(&mut self) -> Result<(), Failure> {
        let (pipe, Some(window)) = (self.pipe, self.parts.last_mut()) else { return Ok(()) };
        let (records, span) = (window.records(), window.span().clone());
        let trouble = match pipe.program.run(&records, &self.bar).await {
            Ok(outputs) => {
                let count = outputs.len();
                outputs.into_iter().for_each(|record| window.emit(&pipe.output, record));
                match window.decide().await {
                    Ok(verdict) => {
                        return self.conclude(verdict, &span, records.len(), count, None);
                    }
                    Err(error) => blame(error)?,
                }
            }
            Err(trouble) => trouble,
        };
        window.clear();
        let gives_up = pipe.give_up || pipe.dead_letter.is_some();
        let may_halve = match trouble {
            Trouble::CannotRun(why) => return Err(Failure::other(why)),
            Trouble::Failed(_) => gives_up,
            Trouble::TooLarge(_) => true,
        };
        if may_halve && let Some(first) = window.split_first(records.len() / 2) {
            self.parts.push(first);
            return Ok(());
        } else if !gives_up {
            return Err(Failure::other(format_args!("{span} is undecided: {trouble}"))
                .note("--give-up or --dead-letter records such a failure, and goes on."));
        }
        let reason: String = trouble.to_string().chars().take(MAX_REASON_CHARS).collect();
        let verdict = window.give_up(&reason, pipe.dead_letter.as_deref()).await?;
        self.conclude(verdict, &span, records.len(), 0, Some(&reason))
    }

    fn conclude(
        &mut self,
        verdict: Verdict,
        span: &Span,
        inputs: usize,
        outputs: usize,
        gave_up: Option<&str>,
    ) -> Result<(), Failure> {
        let Verdict::Decided(id) = verdict else {
            self.bar.suspend(|| match verdict {
                Verdict::Superseded(why) => say(format_args!("{span} is left to others: {why}")),
                _ => say(format_args!("Contact was lost while deciding on {span}; going on.")),
            });
            self.parts.clear();
            return Ok(());
        };
        self.parts.pop();
        self.inputs += inputs as u64;
        self.outputs += outputs as u64;
        self.bar.set_message(format!("decided on {}", count(self.inputs, "record")));
        if let Some(reason) = gave_up {
            self.given_up += inputs as u64;
            self.bar.suspend(|| say(format_args!("Gave up on {span}: {reason}")));
        }
        if self.pipe.connection.json {
            let (decision, partition) = (id.to_string(), span.partition);
            let (start, end) = (span.start.0, span.end.0);
            let line = Decided { decision, partition, start, end, outputs, gave_up };
            let written = self.output.json(&line).and_then(|()| self.output.flush());
            match self.pipe.to_end {
                true => unless_closed(written)?,
                false => written.map_err(cannot_write)?,
            }
        }
        Ok(())
    }
}

/// A refusal that a record may be to blame for. Any other error ends the pipe.
fn blame(error: Error) -> Result<Trouble, Failure> {
    match error.reason() {
        Some(Reason::TooLarge) => Ok(Trouble::TooLarge(format!("{REFUSED}{error}"))),
        Some(Reason::SchemaViolation) => Ok(Trouble::Failed(format!("{REFUSED}{error}"))),
        _ => Err(error.into()),
    }
}
