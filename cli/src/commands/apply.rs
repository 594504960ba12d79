//! `apply`, and `plan`, which is its first half.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use keywell::base::{Error, Result};
use keywell::client::{Desired, check_takes_uploads};
use keywell_model::manifest::Manifest;
use keywell_model::state::Status;
use keywell_shared::party::Kind;
use serde_json::json;

use super::common::{Context, Exit, SourceArgs, Timeout, files};
use crate::ui::{self, Text, Ui, bold, dim, good, spans};

/// Show the plan, upload a manifest, and wait until the issuer is ready
///
/// Keys are uploaded only when `--context` or `--keys` says from where. Nothing is uploaded if the
/// plan has a problem, or if someone else applies after it. Exits with 1 if something is refused,
/// and with 4 if the issuer is not ready in time.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell apply home.yaml --context home                    # with that cluster's public keys
  keywell apply home.yaml --keys /etc/kubernetes/pki/sa.pub
  keywell apply home.yaml --yes --json                      # in CI; the keys stay as they are")]
pub(crate) struct Args {
    #[command(flatten)]
    desired: DesiredArgs,
    /// Confirm a manifest that removes all objects or more than five, looks like a rename, or changes `keys.source`
    #[arg(long)]
    allow_removal: bool,
    /// Upload although the plan has a problem, such as a party that is down
    #[arg(long)]
    allow_problems: bool,
    /// Upload, and do not wait for the result
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
    #[command(flatten)]
    timeout: Timeout,
}

#[derive(Debug, clap::Args)]
pub(crate) struct DesiredArgs {
    /// The manifest, or - for stdin
    file: PathBuf,
    /// Changes nothing, so that `-f FILE` works as it does for kubectl and `connect`
    #[arg(short = 'f', hide = true)]
    _before_file: bool,
    #[command(flatten)]
    source: SourceArgs,
}

impl DesiredArgs {
    async fn read(&self, ui: &Ui) -> Result<Desired> {
        let Self { file, source, .. } = self;
        if files::is_stdin(file) && source.keys.as_deref().is_some_and(files::is_stdin) {
            let message = "stdin cannot hold both the manifest and the keys";
            return Err(Error::usage(message, "give one of them as a file"));
        }
        let (manifest, bytes) = files::read_manifest(ui, file)?;
        if source.context.is_some() || source.keys.is_some() {
            check_takes_uploads(&manifest.name, manifest.keys.source)?;
        }
        Ok(Desired { manifest, bytes, source: source.read(ui).await? })
    }
}

pub(crate) async fn plan(context: &Context, args: &DesiredArgs) -> Result<Exit> {
    let desired = args.read(&context.ui).await?;
    let plan = context.issuer(&desired.manifest.name).await?.propose(&desired).await?.plan;
    let mut text = unchecked(&desired.manifest);
    text.append(ui::plan::render(&plan));
    context.ui.show(&plan, text)?;
    Ok(if plan.failure().is_some() {
        Exit::Failed
    } else if plan.changes.is_empty() {
        Exit::Fine
    } else {
        Exit::Changes
    })
}

fn unchecked(manifest: &Manifest) -> Text {
    let parties =
        manifest.grants().filter_map(|(_, grant)| grant.party.as_str().parse::<Kind>().ok());
    let doubts = BTreeSet::from_iter(
        parties.map(|party| party.info().unchecked).filter(|it| !it.is_empty()),
    );
    let mut text = Text::default();
    doubts.into_iter().for_each(|what| text.push(spans![dim("Not checked: "), what]));
    text.gap();
    text
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<()> {
    let ui = &context.ui;
    let desired = args.desired.read(ui).await?;
    let name = &desired.manifest.name;
    let issuer = context.issuer(name).await?;
    let proposal = issuer.propose_to_apply(&desired).await?;
    let plan = &proposal.plan;
    ui.tell(ui::plan::render(plan));
    if !args.allow_removal
        && let Some(held) = plan.held_removal()
    {
        let hint = "correct the manifest, or pass --allow-removal if that is meant";
        return Err(held.clone().with_hint(hint).into());
    }
    let must_be_sound = proposal.has_uploads() && !args.allow_problems;
    if must_be_sound && let Some(problem) = plan.failure() {
        let hint = format!("{}; or pass --allow-problems, to apply the rest", problem.hint);
        return Err(problem.clone().about("nothing was uploaded").with_hint(hint).into());
    }
    if !plan.changes.is_empty() {
        ui.confirm("Apply this?")?;
    } else if proposal.has_uploads() {
        ui.confirm("Upload it all the same?")?;
    }

    let receipts = issuer.apply(&proposal).await?;
    if args.no_wait {
        let versions: BTreeMap<_, _> = receipts.iter().map(|r| (&r.path, &r.version_id)).collect();
        let text = format!("Uploaded. Follow it with `keywell status {name}`.");
        return ui.show(&json!({"name": name, "versionIds": versions}), text);
    }
    let status = issuer.wait_until_ready(&receipts, args.timeout.limit).await?;
    ui.show(&status, render(&status))
}

fn render(status: &Status) -> Text {
    let mut text = Text::from(spans![bold(&status.name), " is ", good("ready")]);
    text.gap();
    text.append(ui::outputs::render(status));
    text.section("Warnings", status.warnings.iter().map(|warning| spans![warning]));
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_ready_issuer() {
        insta::assert_snapshot!(super::render(&crate::samples::ready()));
    }
}
