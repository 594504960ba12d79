//! The top of the command line: what every command shares.

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use serde_json::json;

use crate::commands::Command;
use crate::error::{Error, Exit};
use crate::ui::Ui;

const AFTER_HELP: &str = "\
Examples:
  keywell connect tailscale -f home.yaml   # once per tailnet
  keywell apply home.yaml --context home   # the manifest, and that cluster's public keys
  keywell snippet home kubeadm             # the API server's flags
  keywell doctor home --context home       # a fresh token, checked end to end

Exit codes: 0 fine, 1 failed, 2 wrong usage, 3 `plan` found changes, 4 not ready yet.";

/// OIDC issuers in S3 and federated identities for workloads, with no long-lived secret
#[derive(Debug, Parser)]
#[command(name = "keywell", version, after_help = AFTER_HELP, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub globals: Globals,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Global options", next_display_order = 100)]
pub(crate) struct Globals {
    /// The CloudFormation stack that keywell was deployed as
    #[arg(long, global = true, value_name = "NAME", default_value = "keywell")]
    #[arg(env = "KEYWELL_STACK", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub stack: String,
    /// The AWS profile to use
    #[arg(long, global = true, value_name = "NAME")]
    pub profile: Option<String>,
    /// The stack's AWS Region
    #[arg(long, global = true)]
    pub region: Option<String>,
    /// Print the result, or the error, as one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    /// Do not ask before making a change
    #[arg(long, short, global = true)]
    pub yes: bool,
}

/// Prints the help, the version, or why the command line is wrong.
pub(crate) fn report(error: &clap::Error) -> Exit {
    // With the stream closed there is nobody left to tell.
    let _ = error.print();
    if !error.use_stderr() {
        return Exit::Fine;
    }
    if asks_for_json() {
        let text = error.to_string();
        let paragraph = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let message = paragraph.split_whitespace().collect::<Vec<_>>().join(" ");
        let Error { problem, .. } = Error::usage(message, "see `keywell --help`");
        let _ = Ui::new(true, false).json(&json!({"error": problem}));
    }
    Exit::Usage
}

/// For an error that comes before the command line is understood.
pub(crate) fn asks_for_json() -> bool {
    std::env::args_os().any(|argument| argument == "--json")
}
