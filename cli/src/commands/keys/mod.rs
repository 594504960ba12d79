mod inspect;
mod list;
mod push;
mod retire;
mod revoke;
mod rotate;
mod watch;

pub(super) use self::list::row;
use crate::context::Context;
use crate::error::{Exit, Result};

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

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    match &args.command {
        Command::Inspect(args) => inspect::run(context, args),
        Command::Push(args) => push::run(context, args).await,
        Command::List(args) => list::run(context, args).await,
        Command::Retire(args) => retire::run(context, args).await,
        Command::Rotate(args) => rotate::run(context, args).await,
        Command::Revoke(args) => revoke::run(context, args).await,
    }
}
