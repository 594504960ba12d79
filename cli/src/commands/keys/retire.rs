use keywell::base::{Result, count};
use keywell::client::retiring;
use keywell_shared::Name;

use crate::commands::common::{Context, Timeout};
use crate::ui;

const EXAMPLES: &str = "\
Examples:
  keywell keys retire home next       # the cluster itself serves that key now
  keywell keys retire home node-3
  keywell keys retire home imported   # adopted keys that no cluster has";

/// Remove a source of keys
///
/// Keys that no other source holds stay published for the manifest's `retain`, and then go. To
/// withdraw a key at once, revoke it.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
    /// The source, as `keywell keys list` shows it
    source: String,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, Args { issuer, source, timeout }: &Args) -> Result<()> {
    let issuer = context.issuer(issuer).await?;
    let keys = count(retiring(&issuer.status().await?, source)?, "key");
    context.ui.confirm(&format!("Remove the source `{source}`, and retire {keys}?"))?;
    ui::keys::show(&context.ui, &issuer.retire(source, timeout.limit).await?)
}
