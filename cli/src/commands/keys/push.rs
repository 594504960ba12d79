use jiff::Timestamp;
use keywell_model::event::PreviewRequest;
use keywell_model::state::{ConditionType, KeyState, KeyStatus, Status};
use keywell_model::{Name, Period, Reason};

use super::{list, watch};
use crate::commands::plan;
use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::source::{Keys, SourceArgs, check_takes_uploads};
use crate::ui::{count, moment};
use crate::wait::{self, Timeout, Verdict};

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

pub(super) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    if let Some(cluster) = args.source.context.as_ref().filter(|_| args.watch) {
        let push = async |keys: &Keys| push(context, args, keys).await;
        return watch::run(context, cluster, args.interval, push).await;
    }
    let keys = args.source.fetch(&context.ui).await?;
    let keys =
        keys.ok_or_else(|| Error::usage("no keys were named", "pass --context or --keys"))?;
    let status = push(context, args, &keys).await?;

    let trusted_at = pushed(&status, &keys).filter_map(|key| key.trusted_at).max();
    let delay = trusted_at.and_then(|at| at.duration_since(Timestamp::now()).try_into().ok());
    if let Some((at, delay)) = trusted_at.zip(delay).filter(|_| args.wait) {
        let _progress =
            context.ui.progress(&format!("waiting for verifiers' caches, until {}", moment(at)));
        tokio::time::sleep(delay).await;
    }
    list::show(context, &status)
}

/// Returns the first status in which the keys are served.
async fn push(context: &Context, args: &Args, keys: &Keys) -> Result<Status> {
    let Args { issuer, source: SourceArgs { source, replace, .. }, timeout, .. } = args;
    let stack = context.stack().await?;
    let status = stack.status(issuer).await?;
    status.key_source.map_or(Ok(()), |kind| check_takes_uploads(issuer, kind))?;
    let upload = keys.prepare(stack, issuer, Some(&status), source, *replace).await?;

    if upload.is_needed() {
        // A refused upload would leave the issuer not ready, so ask first, if this user may.
        let files = [(source.clone(), keys.to_json())].into();
        let request =
            PreviewRequest::Uploads { issuer: issuer.clone(), manifest: None, keys: files };
        match plan::accepted(stack, &request).await {
            Err(problem) if problem.reason != Reason::Denied => return Err(problem.into()),
            _ => {}
        }
    }
    let verb = if upload.is_needed() { "now holds" } else { "already holds" };
    let receipt = upload.send(stack, issuer).await?;
    let news =
        format!("The source `{source}` of {issuer} {verb} {}.", count(keys.set.keys.len(), "key"));
    context.ui.note(news);

    let judge = |status: &Status| {
        let (revoked, wanted): (Vec<_>, Vec<_>) =
            pushed(status, keys).partition(|key| key.state == KeyState::Revoked);
        if wanted.is_empty() && !revoked.is_empty() {
            let hint = "a revoked key is never published again; give the cluster a new one";
            return Verdict::Stuck(Error::failed(
                Reason::InvalidKeys,
                "these keys are revoked",
                hint,
            ));
        }
        match Verdict::on(status, &[ConditionType::Published]) {
            Verdict::Done if wanted.iter().any(|key| key.seen_at.is_none()) => {
                Verdict::waiting_for("the public URL to serve the keys")
            }
            verdict => verdict,
        }
    };
    let status = wait::until(context, issuer, &[receipt], *timeout, judge).await?;
    for key in pushed(&status, keys).filter(|key| key.state == KeyState::Revoked) {
        context.ui.warn(format!("{} is revoked, and stays unpublished", key.fingerprint));
    }
    Ok(status)
}

fn pushed<'a>(status: &'a Status, keys: &'a Keys) -> impl Iterator<Item = &'a KeyStatus> {
    let known = status.keys.iter();
    known.filter(|known| keys.set.keys.iter().any(|key| *key.fingerprint() == known.fingerprint))
}
