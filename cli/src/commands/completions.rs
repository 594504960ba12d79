use clap_complete::Shell;
use keywell::base::Result;

use super::common::Context;

const EXAMPLES: &str = "\
Examples:
  source <(keywell completions bash)
  keywell completions zsh > ~/.zfunc/_keywell
  keywell completions fish > ~/.config/fish/completions/keywell.fish";

/// Print a completion script for a shell
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The shell to complete in
    shell: Shell,
}

pub(crate) fn run(context: &Context, args: &Args, mut cli: clap::Command) -> Result<()> {
    // clap_complete panics when a write fails, so it does not get stdout.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "keywell", &mut script);
    context.ui.verbatim(&String::from_utf8_lossy(&script))
}
