use keywell::base::{Error, Result};
use keywell_model::{Name, Period};

use super::watch;
use crate::commands::common::{Context, SourceArgs, Timeout};
use crate::ui;

const EXAMPLES: &str = "\
Examples:
  keywell keys push home --context home
  keywell keys push home --keys new.pub --source next --wait   # before the cluster signs with it
  keywell keys push home --context home --watch                # follow the cluster
  keywell keys push home --context home --replace              # the cluster was rebuilt";

/// Upload a cluster's public keys, and wait until they are published
///
/// They replace what the source held. A key that no source holds any more stays published for the
/// manifest's `retain`. A push must share a key with the source, or come from the cluster that the
/// source first came from.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, mut_group("origin", |group| group.required(true)))]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
    #[command(flatten)]
    source: SourceArgs,
    /// Also wait, past any --timeout, until verifiers' caches have the keys
    #[arg(long)]
    wait: bool,
    /// Keep running; push, and print the result, whenever the cluster's keys change
    #[arg(long, conflicts_with_all = ["keys", "wait", "replace"])]
    watch: bool,
    /// How often --watch asks the cluster
    #[arg(long, value_name = "DURATION", default_value = "30s", requires = "watch")]
    interval: Period,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    let ui = &context.ui;
    if args.watch
        && let Some(cluster) = &args.source.context
    {
        let push = async |keys| {
            let issuer = context.issuer(&args.issuer).await?;
            ui::keys::show(ui, &issuer.push(&args.source.with(keys), args.timeout.limit).await?)
        };
        return watch::run(ui, cluster, args.interval, push).await;
    }
    let source = args.source.read(ui).await?;
    let source = source.ok_or(Error::usage("no keys were named", "pass --context or --keys"))?;
    let issuer = context.issuer(&args.issuer).await?;
    let status = issuer.push(&source, args.timeout.limit).await?;
    if args.wait {
        issuer.wait_for_caches(&source, &status).await;
    }
    ui::keys::show(ui, &status)
}
