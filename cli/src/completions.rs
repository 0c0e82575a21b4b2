//! `asof completions`: a script with which a shell completes commands and flags.

use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, failure::Failure, output::print};

const AFTER_HELP: &str = "\
Examples:
  asof completions bash > ~/.local/share/bash-completion/completions/asof
  asof completions zsh > ~/.zfunc/_asof
  asof completions fish > ~/.config/fish/completions/asof.fish";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Completions {
    /// The shell to print a script for
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<(), Failure> {
        // The generator panics if it cannot write, so it is kept away from a pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "asof", &mut script);
        let script = String::from_utf8_lossy(&script);
        print(|output| script.lines().try_for_each(|line| output.value(line.as_bytes())))
    }
}
