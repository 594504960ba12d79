use keywell::base::Result;
use keywell_shared::Name;

use crate::commands::common::Context;
use crate::ui;

const EXAMPLES: &str = "\
Examples:
  keywell keys list home";

/// List an issuer's keys, and what happens to them next
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    ui::keys::show(&context.ui, &context.issuer(&args.issuer).await?.status().await?)
}
