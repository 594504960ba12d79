use keywell::base::Result;
use keywell_shared::Name;

use crate::commands::common::{Context, Timeout};
use crate::ui;

const EXAMPLES: &str = "\
Examples:
  keywell keys rotate stable";

/// Have a KMS issuer move on to its standby key now
///
/// No valid token is refused: the old key stays published for `retain`, and a standby that has not
/// been served for `publishAhead` yet takes over only once it has.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, Args { issuer, timeout }: &Args) -> Result<()> {
    ui::keys::show(&context.ui, &context.issuer(issuer).await?.rotate(timeout.limit).await?)
}
