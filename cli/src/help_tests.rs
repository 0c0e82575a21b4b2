//! Every command's `--help` shows it in use, and every example can be typed as it stands.

use clap::{Command, CommandFactory};

use crate::Cli;

/// Each command, with the words that lead to it.
fn commands(command: &Command, mut path: Vec<String>) -> Vec<(Vec<String>, Command)> {
    path.push(command.get_name().to_owned());
    let below = command.get_subcommands().flat_map(|below| commands(below, path.clone()));
    below.chain([(path.clone(), command.clone())]).collect()
}

/// The runs of `asof` in the indented lines of a help text, as a shell would split them.
fn examples(command: &Command) -> Vec<Vec<String>> {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let help = help.replace("\\\n", " ").replace("\"$claim\"", "1").replace("=$(", " ");
    let mut found = Vec::new();
    for line in help.lines().filter(|line| line.starts_with("  ")) {
        let words = shlex::split(line.trim_end_matches(')')).unwrap_or_else(|| panic!("{line}"));
        for run in words.split(|word| ["|", "&&", "<", ">"].contains(&word.as_str())) {
            let start = run.iter().position(|word| word == "asof");
            found.extend(start.map(|start| run[start..].to_vec()));
        }
    }
    found
}

#[test]
fn the_command_line_is_consistent() {
    Cli::command().debug_assert();
}

#[test]
fn every_command_has_an_example_and_every_example_parses() {
    let mut faults = Vec::new();
    for (path, command) in commands(&Cli::command(), Vec::new()) {
        let examples = examples(&command);
        if !examples.iter().any(|example| example.starts_with(&path)) {
            faults.push(format!("`{}` has no example", path.join(" ")));
        }
        for example in examples {
            if let Err(error) = Cli::command().try_get_matches_from(&example) {
                faults.push(format!("`{}`: {error}", example.join(" ")));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
