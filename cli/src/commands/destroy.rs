use keywell_model::stack::layout::Input;
use keywell_model::state::{ConditionType, Lifecycle, Status};
use keywell_model::{Name, Problem, Reason};

use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::ui::{Text, bad, bold, caution, count, dim, spans};
use crate::upload::Upload;
use crate::wait::{self, Timeout, Verdict, problem_of};

const EXAMPLES: &str = "\
Examples:
  keywell destroy lab
  keywell destroy lab --abandon vault   # that Vault is gone for good";

/// Tear an issuer down: first the trust in it, then its documents and keys
///
/// What was adopted, or has `deletionPolicy: retain`, stays. So do revocations. Run it again to
/// carry on with a teardown that has stalled.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The issuer's name
    issuer: Name,
    /// Forget what cannot be removed at this connection; it may go on trusting the issuer's URL
    #[arg(long, value_name = "CONNECTION")]
    abandon: Vec<Name>,
    #[command(flatten)]
    timeout: Timeout,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let Args { issuer, abandon, timeout } = args;
    let stack = context.stack().await?;
    stack.recall(issuer).await;
    let mut status = stack.status_or_tombstone(issuer).await?;
    if status.lifecycle != Lifecycle::Destroyed {
        if status.lifecycle == Lifecycle::Active || !abandon.is_empty() {
            context.ui.notes(&consequences(&status, abandon));
            context
                .ui
                .confirm_by(&format!("Type `{issuer}` to destroy it:"), &[issuer.as_str()])?;
        }
        let mut receipts = Vec::new();
        for connection in abandon {
            receipts.push(
                Upload::new(Input::Abandon(connection.as_str()), []).send(stack, issuer).await?,
            );
        }
        receipts.push(Upload::new(Input::Destroy, status.uid.clone()).send(stack, issuer).await?);

        // A finished teardown has deleted its inputs, so the receipts may never show.
        let uid = status.uid;
        let judge = |status: &Status| match status.lifecycle {
            Lifecycle::Destroyed => Verdict::Done,
            // The state may have been lost on the way, so this is no proof of a teardown.
            _ if status.uid != uid => Verdict::Stuck(Error::failed(
                Reason::Conflict,
                format!("{issuer} is now another issuer than the one that was to be destroyed"),
                "see what it has with `keywell status`",
            )),
            Lifecycle::Destroying if receipts.iter().all(|each| each.is_in(status)) => {
                progress(status)
            }
            _ => match receipts.iter().find_map(|receipt| receipt.refusal(status)) {
                Some(refusal) => Verdict::Stuck(refusal.into()),
                None => Verdict::waiting_for("the teardown to start"),
            },
        };
        status = wait::until(context, issuer, &[], *timeout, judge).await?;
    }
    context.ui.show(&status, &Text::from_iter([spans![bold(issuer), " is destroyed"]]))?;
    Ok(Exit::Fine)
}

fn progress(status: &Status) -> Verdict {
    let failures = status.conditions.iter().filter_map(|each| Some((each.kind, problem_of(each)?)));
    let mut failures = failures.filter(|(kind, problem)| {
        matches!(kind, ConditionType::Published | ConditionType::Registered)
            && !matches!(problem.reason, Reason::Destroying | Reason::Pending | Reason::Conflict)
    });
    match failures.next_back() {
        None => Verdict::waiting_for("the trust, then the documents, then the keys to go"),
        Some((ConditionType::Registered, Problem { reason, message, hint })) => {
            let hint = format!("{hint}; if the party is gone for good, pass --abandon CONNECTION");
            Verdict::Stuck(Error::failed(reason, message, hint))
        }
        Some((_, problem)) => Verdict::Stuck(problem.into()),
    }
}

fn consequences(status: &Status, abandoned: &[Name]) -> Text {
    let Status { name, url, keys, subjects, outputs, .. } = status;
    let mut text = Text::default();
    text.push(spans![
        "This ",
        bad("destroys"),
        " ",
        bold(name),
        ", with all that keywell made for it:"
    ]);
    let identities = subjects.keys().map(|identity| {
        let connections = outputs.get(identity).into_iter().flat_map(|values| values.keys());
        let connections: Vec<_> = connections.map(Name::as_str).collect();
        spans![format!("identity {identity}"), dim(connections.join(", "))]
    });
    let documents =
        url.iter().map(|url| spans![format!("issuer, {}", count(keys.len(), "key")), dim(url)]);
    text.table(2, identities.chain(documents));
    for connection in abandoned {
        let warning =
            format!(": what cannot be removed at `{connection}` is forgotten; remove it by hand");
        text.push(spans![caution("warning"), warning]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_question_says_what_goes() {
        insta::assert_snapshot!(consequences(
            &crate::samples::ready(),
            &["vault".parse().unwrap()]
        ));
    }
}
