mod inspect;
mod list;
mod push;
mod retire;
mod revoke;
mod rotate;
mod watch;

use keywell::base::Result;

use crate::commands::common::Context;

const EXAMPLES: &str = "\
Examples:
  keywell keys push home --context home --wait
  keywell keys list home";

/// Upload, list, rotate and revoke an issuer's keys
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Inspect(inspect::Args),
    Push(push::Args),
    List(list::Args),
    Retire(retire::Args),
    Rotate(rotate::Args),
    Revoke(revoke::Args),
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<()> {
    match &args.command {
        Command::Inspect(args) => inspect::run(context, args),
        Command::Push(args) => push::run(context, args).await,
        Command::List(args) => list::run(context, args).await,
        Command::Retire(args) => retire::run(context, args).await,
        Command::Rotate(args) => rotate::run(context, args).await,
        Command::Revoke(args) => revoke::run(context, args).await,
    }
}
