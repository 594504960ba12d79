//! The `keywell` command.

mod args;
mod cluster;
mod commands;
mod context;
mod error;
mod files;
#[cfg(test)]
mod reference;
#[cfg(test)]
mod samples;
mod secrets;
mod source;
mod stack;
mod ui;
mod upload;
mod wait;

use std::process::ExitCode;

use clap::Parser;

use crate::args::Cli;
use crate::context::Context;
use crate::ui::Ui;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Err(error) = secrets::refuse_in(std::env::args_os().skip(1)) {
        return Ui::new(args::asks_for_json(), false).report(&error).into();
    }
    let Cli { globals, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return args::report(&error).into(),
    };
    let context = Context::new(globals);
    let outcome = command.run(&context).await;
    outcome.unwrap_or_else(|error| context.ui.report(&error)).into()
}
