mod init;
mod view;

use keywell::base::Result;
use keywell::node::{Node, Pace, Report};

use crate::commands::common::{Context, Exit};
use crate::ui::{Text, Ui};

/// Have a control plane node rotate its own signing key
///
/// Run these as root on the node. They exit with 4 while something is waited for.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell node init home kubeadm   # on each control plane node
  keywell node status")]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// Show what would be done, and change nothing
    #[arg(long, global = true)]
    dry_run: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Init(Box<init::Args>),
    /// Take the next step, if one is due; the timer runs this
    #[command(after_help = "\
Examples:
  keywell node rotate --dry-run
  keywell node rotate --now             # this node's key has leaked
  keywell node rotate --drop-original   # no token of sa.key is needed any more")]
    Rotate {
        /// After a leak: drop and revoke this node's keys, and sign with a new one, with no wait
        #[arg(long)]
        now: bool,
        /// Have all nodes stop accepting the key that the cluster came with; with --now, as leaked
        #[arg(long)]
        drop_original: bool,
        /// Do not wait for the window, or for the retry after a failed restart
        #[arg(long)]
        any_time: bool,
    },
    /// Show each node's keys, what keeps the old ones, and what comes next
    #[command(after_help = "\
Examples:
  keywell node status")]
    Status,
    /// Go back to the cluster's original key, or give up a node that is gone
    #[command(after_help = "\
Examples:
  keywell node leave               # on each node, to end rotation
  keywell node leave --node cp-3   # on any one other node")]
    Leave {
        /// A node that is gone for good; the others go on rotating
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
    },
}

pub(crate) async fn run(context: &Context, Args { command, dry_run }: &Args) -> Result<Exit> {
    let (ui, http) = (&context.ui, context.http().await?);
    let open = || Node::open(http, ui);
    let (node, effects, pace) = match command {
        Command::Init(args) => return init::run(context, args, *dry_run).await,
        Command::Status => return show(ui, &open()?.preview(Pace::Routine).await?, "Next"),
        &Command::Rotate { now, drop_original, any_time } => {
            let mut node = open()?;
            let effects = match (now, drop_original) {
                (true, _) => node.declare_leak(drop_original).await?,
                (false, true) => node.drop_original().await?,
                (false, false) => Vec::new(),
            };
            (node, effects, if now || any_time { Pace::AnyTime } else { Pace::Routine })
        }
        Command::Leave { node: gone } => {
            let mut node = open()?;
            let effects = match gone {
                Some(name) => node.forget(name).await?,
                None => node.go_back().await?,
            };
            (node, effects, Pace::Routine)
        }
    };
    explain(ui, &effects);
    if *dry_run {
        return show(ui, &node.preview(pace).await?, "Would");
    }
    if !effects.is_empty() {
        ui.confirm("Go ahead?")?;
    }
    show(ui, &node.run(pace).await?, "Done")
}

fn explain(ui: &Ui, effects: &[String]) {
    ui.tell(Text::from_iter(effects.iter().map(|effect| format!("- {effect}"))));
}

fn show(ui: &Ui, report: &Report, steps_heading: &str) -> Result<Exit> {
    ui.show(report, view::render(report, steps_heading, jiff::Timestamp::now()))?;
    Ok(match report.problems[..] {
        [] => Exit::Fine,
        _ if report.has_fault() => Exit::Failed,
        _ => Exit::NotReady,
    })
}
