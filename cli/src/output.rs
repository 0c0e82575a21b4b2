//! Standard output and standard error.
//!
//! Invariant: no text from a user or a node reaches a terminal with its control
//! characters intact, and a closed pipe never causes a panic.

use std::{
    borrow::Cow,
    fmt::Display,
    io::{self, BufWriter, IsTerminal, Stdout, Write},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use rustix::fs::{FileType, fstat};
use serde::Serialize;

use crate::failure::Failure;

/// `text` with its control characters escaped.
pub fn plain(text: &str) -> Cow<'_, str> {
    replace_controls(text, |c| c.escape_default().to_string())
}

fn replace_controls(text: &str, escape: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    text.chars().map(|c| if c.is_control() { escape(c) } else { c.into() }).collect()
}

/// A value for a terminal: tabs stay, other controls and bytes that are not UTF-8 are escaped.
fn displayable(bytes: &[u8]) -> String {
    let escape = |c: char| if c == '\t' { c.into() } else { c.escape_default().to_string() };
    let chunks = bytes.utf8_chunks().map(|chunk| {
        format!("{}{}", replace_controls(chunk.valid(), escape), chunk.invalid().escape_ascii())
    });
    chunks.collect()
}

/// Writes one line to standard error.
pub fn say(message: impl Display) {
    writeln!(io::stderr(), "{}", plain(&message.to_string())).ok();
}

/// Writes a line of the program's own commentary to standard output, for `dev` and `demo`. A
/// reader that has gone away stops nothing.
pub fn narrate(line: impl Display) {
    writeln!(io::stdout(), "{line}").ok();
}

/// Asks a person whether to go on. `deed` completes "pass --yes to".
pub fn confirm(question: impl Display, deed: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::usage(format!(
            "there is no terminal to ask on: pass --yes to {deed}"
        )));
    }
    write!(io::stderr(), "{} [y/N] ", plain(&question.to_string())).ok();
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).ok();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::other("nothing was removed")),
    }
}

/// The start of a long text, and how long it is.
pub fn abridged(text: &str, max_chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}... ({} bytes)", &text[..end], text.len()).into(),
        None => text.into(),
    }
}

/// "1 record", "2 records".
pub fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A cell of a table, for a value that may be missing.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Milliseconds since the Unix epoch, as a time in UTC.
pub fn time(time_ms: i64) -> String {
    jiff::Timestamp::from_millisecond(time_ms).map_or(time_ms.to_string(), |it| format!("{it:.3}"))
}

/// A progress bar on standard error. It draws nothing unless that is a terminal.
pub fn progress_bar(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("templates are constants");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

/// A bar for work on a known number of `things`.
pub fn counting_bar(doing: &'static str, total: u64, things: &str) -> ProgressBar {
    let template =
        format!("{{msg}} {{wide_bar}} {{human_pos}}/{{human_len}} {things}, {{eta}} left");
    progress_bar(Some(total), &template).with_message(doing)
}

/// Shows that work of unknown length goes on, until it is dropped.
pub fn spinner(doing: &'static str) -> ProgressBar {
    let bar = progress_bar(None, "{spinner} {elapsed} {wide_msg}").with_message(doing);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(120));
    }
    bar
}

/// Buffered standard output.
pub struct Output {
    stdout: BufWriter<Stdout>,
    is_terminal: bool,
}

impl Output {
    pub fn new() -> Self {
        let stdout = io::stdout();
        Self {
            is_terminal: stdout.is_terminal(),
            stdout: BufWriter::with_capacity(256 << 10, stdout),
        }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Whether it goes to a file, and so to no program that may be drawing on the terminal.
    pub fn is_file(&self) -> bool {
        fstat(self.stdout.get_ref()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
    }

    pub fn line(&mut self, text: impl Display) -> io::Result<()> {
        writeln!(self.stdout, "{}", plain(&text.to_string()))
    }

    /// A record's value on a line: as it is, except on a terminal.
    pub fn value(&mut self, value: &[u8]) -> io::Result<()> {
        if self.is_terminal {
            return writeln!(self.stdout, "{}", displayable(value));
        }
        self.stdout.write_all(value)?;
        self.stdout.write_all(b"\n")
    }

    pub fn json(&mut self, object: &impl Serialize) -> io::Result<()> {
        if self.is_terminal {
            // JSON's own escapes leave out DEL and the C1 controls.
            let text = serde_json::to_string(object)?;
            let text = replace_controls(&text, |c| format!("\\u{:04x}", u32::from(c)));
            return writeln!(self.stdout, "{text}");
        }
        serde_json::to_writer(&mut self.stdout, object)?;
        self.stdout.write_all(b"\n")
    }

    /// Rows under a heading, in aligned columns.
    pub fn table<const N: usize>(
        &mut self,
        heading: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
        let widths: [usize; N] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        rows.iter().try_for_each(|row| {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            self.line(cells.collect::<String>().trim_end())
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stdout.flush()
    }
}

/// Prints a command's whole answer. If nobody reads it, the command still ends with its own status.
pub fn print(write: impl FnOnce(&mut Output) -> io::Result<()>) -> Result<(), Failure> {
    let mut output = Output::new();
    unless_closed(write(&mut output).and_then(|()| output.flush()))
}

/// For a command that has more to do than print: a reader that has left is no failure, and no
/// reason to end with status 0 either.
pub fn unless_closed(written: io::Result<()>) -> Result<(), Failure> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(cannot_write(error)),
        _ => Ok(()),
    }
}

/// The end of a command whose only job is to print.
pub fn cannot_write(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::CLOSED_PIPE,
        _ => Failure::other(format!("cannot write to standard output: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_is_cut_between_characters() {
        assert_eq!(abridged("ééé", 3), "ééé");
        assert_eq!(abridged("éééé", 3), "ééé... (8 bytes)");
    }

    #[test]
    fn nothing_drives_a_terminal() {
        assert_eq!(plain("é\x1b[2J\r\n"), r"é\u{1b}[2J\r\n");
        assert_eq!(displayable(b"a\tb\x1b\xff\xc2\x9b\n"), "a\tb\\u{1b}\\xff\\u{9b}\\n");
    }
}
