use std::collections::BTreeMap;

use keywell_model::stack::layout::Input;
use keywell_model::state::ConditionType::{Accepted, KeysReady, Published, Registered};
use keywell_model::state::Status;
use serde_json::json;

use super::outputs;
use super::plan::{Intent, Proposal, ProposalArgs};
use crate::context::Context;
use crate::error::{Exit, Result};
use crate::ui::{Text, bold, good, spans};
use crate::upload::Upload;
use crate::wait::{self, Timeout, Verdict};

const EXAMPLES: &str = "\
Examples:
  keywell apply home.yaml --context home                    # with that cluster's public keys
  keywell apply home.yaml --keys /etc/kubernetes/pki/sa.pub
  keywell apply home.yaml --yes --json                      # in CI; the keys stay as they are";

/// Show the plan, upload a manifest, and wait until the issuer is ready
///
/// Keys are uploaded only when `--context` or `--keys` says from where. Nothing is uploaded if the
/// plan has a problem, or if someone else applies after it. Exits with 1 if something is refused,
/// and with 4 if the issuer is not ready in time.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(flatten)]
    proposal: ProposalArgs,
    /// Confirm a manifest that removes all identities, or more than five, or changes `keys.source`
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

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let proposal = Proposal::new(context, &args.proposal, Intent::Apply).await?;
    let Proposal { manifest, keys, plan, .. } = &proposal;
    let (ui, stack, issuer) = (&context.ui, context.stack().await?, &plan.issuer);
    ui.notes(&plan.render());
    if let Some(held) = plan.held_removal().filter(|_| !args.allow_removal) {
        return Err(held.clone().with_hint("if that is meant, pass --allow-removal").into());
    }
    let has_uploads = manifest.is_needed() || keys.as_ref().is_some_and(Upload::is_needed);
    if let Some(problem) = plan.failure().filter(|_| has_uploads && !args.allow_problems) {
        let hint = format!("{}; or pass --allow-problems, to apply the rest", problem.hint);
        return Err(problem.clone().about("nothing was uploaded").with_hint(hint).into());
    }
    if has_uploads || !plan.changes.is_empty() {
        ui.confirm(if plan.changes.is_empty() {
            "Upload it all the same?"
        } else {
            "Apply this?"
        })?;
    }
    proposal.check_still_holds(stack).await?;

    // The manifest goes first: after a teardown, it is what starts the new issuer.
    let manifest = manifest.send(stack, issuer).await?;
    let confirmation =
        plan.held_removal().map(|_| Upload::new(Input::Confirm, manifest.version_id.clone()));
    let mut receipts = vec![manifest];
    for upload in confirmation.iter().chain(keys) {
        receipts.push(upload.send(stack, issuer).await?);
    }
    let is_settled = plan.changes.is_empty() && plan.problems.is_empty();
    if !has_uploads && !is_settled {
        // The status knows nothing of what the plan has found, and no upload sets the stages off.
        let _progress = ui.progress("running the functions");
        stack.reconcile(issuer).await?;
    }

    if args.no_wait {
        let versions: BTreeMap<_, _> =
            receipts.iter().map(|each| (&each.path, &each.version_id)).collect();
        let text =
            Text::from_iter([format!("Uploaded. Follow it with `keywell status {issuer}`.")]);
        ui.show(&json!({"name": issuer, "versionIds": versions}), &text)?;
        return Ok(Exit::Fine);
    }
    let judge =
        |status: &Status| Verdict::on(status, &[Accepted, KeysReady, Published, Registered]);
    let status = wait::until(context, issuer, &receipts, args.timeout, judge).await?;
    ui.show(&status, &render(&status))?;
    Ok(Exit::Fine)
}

fn render(status: &Status) -> Text {
    let mut text = Text::from_iter([spans![bold(&status.name), " is ", good("ready")]]);
    text.gap();
    text.append(outputs::render(status));
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_ready_issuer() {
        insta::assert_snapshot!(super::render(&crate::samples::ready()));
    }
}
