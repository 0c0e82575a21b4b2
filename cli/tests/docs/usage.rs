//! Commands that are named and not run: `asof` must know their words, and their files must exist.
//!
//! Invariant: `asof` is always given `--help`, so it parses and does nothing. That finds an unknown
//! command, flag or value, though not a missing argument.

use std::{collections::HashMap, fs};

use crate::{
    page::{Block, root},
    support::{Asof, asof},
};

pub fn check_commands(block: &Block) -> Result<(), String> {
    for command in block.commands() {
        let words = shlex::split(&command.line).ok_or("a quote is not closed")?;
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        for words in words.split(|word| ["|", "&&", "&", ">", "<"].contains(word)) {
            if let Some(script) = words.first().filter(|word| word.contains('/')) {
                check_path(script)?;
            }
            words.iter().copied().filter(|word| is_path(word)).try_for_each(check_path)?;
            arguments_of_asof(words).map_or(Ok(()), parse)?;
        }
    }
    Ok(())
}

pub fn check_pod(yaml: &str) -> Result<(), String> {
    let list = yaml.lines().find_map(|line| line.trim().strip_prefix("args: [")?.strip_suffix(']'));
    let words = list.ok_or("it has no args")?.split(", ").map(|word| word.trim_matches('"'));
    parse(&words.collect::<Vec<_>>())
}

/// What a command passes to `asof`, itself or through Cargo or a container.
fn arguments_of_asof<'a>(words: &'a [&'a str]) -> Option<&'a [&'a str]> {
    let after = |mark: &str| Some(&words[words.iter().position(|word| *word == mark)? + 1..]);
    match words {
        ["asof", arguments @ ..] => Some(arguments),
        ["cargo", "run", ..] if !words.contains(&"-p") => after("--"),
        ["kubectl", ..] => arguments_of_asof(after("--")?),
        ["docker", "compose", "exec", _, command @ ..] => arguments_of_asof(command),
        ["docker", "compose", "run", ..] => after("asof-1"),
        _ => None,
    }
}

fn parse(arguments: &[&str]) -> Result<(), String> {
    let own = arguments.iter().take_while(|word| **word != "--");
    let finished = own.fold(asof(""), Asof::arg).arg("--help").run();
    if finished.code == Some(0) { Ok(()) } else { Err(finished.stderr) }
}

/// Whether a word starts with one of the repository's folders.
fn is_path(word: &str) -> bool {
    let folder = word.split_once('/').map_or("", |(folder, _)| folder);
    !["", ".", ".."].contains(&folder) && root().join(folder).is_dir()
}

/// A path must exist, unless a `.gitignore` says that it is made later.
pub fn check_path(path: &str) -> Result<(), String> {
    let mut reached = root();
    for part in path.split('/') {
        let ignored = fs::read_to_string(reached.join(".gitignore")).unwrap_or_default();
        if ignored.lines().any(|line| line.trim_matches('/') == part) {
            break;
        }
        reached.push(part);
        if !reached.exists() {
            return Err(format!("there is no {path}"));
        }
    }
    Ok(())
}

/// The help of each command that has been asked about.
#[derive(Default)]
pub struct Help(HashMap<String, String>);

impl Help {
    /// Checks code within a sentence, which may have placeholders and leave arguments out.
    pub fn check_mention(&mut self, span: &str) -> Result<(), String> {
        let mut words = span.split(' ').take_while(|word| *word != "--").peekable();
        match words.next() {
            Some("asof") => {}
            Some(word) if is_path(word) && !word.contains(['*', '{', '@']) => {
                return check_path(word);
            }
            _ => return Ok(()),
        }
        let mut command = String::new();
        while self.of(&command)?.contains("\nCommands:\n") {
            let is_name = |word: &&str| word.chars().all(|c| c.is_ascii_lowercase());
            let Some(name) = words.next_if(is_name) else { break };
            command.extend([" ", name]);
        }
        let help = self.of(&command)?;
        let is_listed = |flag: &str| help.split([' ', '\n', ',', '[']).any(|word| word == flag);
        let mut words = words.map(|word| word.trim_matches(['[', ']']));
        match words.find(|word| word.starts_with("--") && !is_listed(word)) {
            Some(flag) => Err(format!("asof{command} has no {flag}")),
            None => Ok(()),
        }
    }

    fn of(&mut self, command: &str) -> Result<&str, String> {
        if !self.0.contains_key(command) {
            let finished = asof(command).arg("--help").run();
            if finished.code != Some(0) {
                return Err(finished.stderr);
            }
            self.0.insert(command.into(), finished.text().into());
        }
        Ok(&self.0[command])
    }
}
