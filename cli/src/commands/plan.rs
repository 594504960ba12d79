use keywell::base::Result;

use super::common::{Context, DesiredArgs, Exit};
use crate::ui;

const EXAMPLES: &str = "\
Examples:
  keywell plan home.yaml
  keywell plan home.yaml --context home   # with that cluster's keys
  keywell plan home.yaml --json           # in CI: exit code 3 means changes";

/// Show what applying a manifest would change, in order, and write nothing
///
/// The functions work it out, so you need no party's credential. Exits with 3 if there are
/// changes, and with 1 if something would be refused.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    desired: DesiredArgs,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let desired = args.desired.read(&context.ui).await?;
    let plan = context.issuer(&desired.manifest.name).await?.propose(&desired).await?.plan;
    context.ui.show(&plan, ui::plan::render(&plan))?;
    Ok(if plan.failure().is_some() {
        Exit::Failed
    } else if plan.changes.is_empty() {
        Exit::Fine
    } else {
        Exit::Changes
    })
}
