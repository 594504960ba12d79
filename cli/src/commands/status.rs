use futures_util::stream::{self, StreamExt};
use jiff::Timestamp;
use keywell_model::state::{KeyState, Lifecycle, Status};
use keywell_model::{Name, Problem, Reason};

use super::{keys, outputs};
use crate::context::Context;
use crate::error::{Exit, Result};
use crate::ui::{Span, Text, accent, bad, bold, caution, dim, good, relative, spans};
use crate::wait::problem_of;

const EXAMPLES: &str = "\
Examples:
  keywell status               # every issuer, one line each
  keywell status home          # its stages, keys and identities, and what to do next
  keywell status home --json   # status/home.json from the control bucket";

const CONCURRENT_READS: usize = 16;

/// Show all issuers at a glance, or one in depth
///
/// Exits with 4 if an issuer that it shows is not ready.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The issuer to show in depth
    issuer: Option<Name>,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let stack = context.stack().await?;
    if let Some(issuer) = &args.issuer {
        let status = stack.status_or_tombstone(issuer).await?;
        context.ui.show(&status, &in_depth(&status, Timestamp::now()))?;
        return Ok(if status.ready { Exit::Fine } else { Exit::NotReady });
    }

    let issuers = stack.issuers().await?;
    let reads = stream::iter(&issuers).map(|issuer| stack.status_if_any(issuer));
    let (mut statuses, mut exit) = (Vec::new(), Exit::Fine);
    for read in reads.buffered(CONCURRENT_READS).collect::<Vec<_>>().await {
        match read {
            Ok(status) => statuses.extend(status),
            Err(problem) => {
                context.ui.problem(bad("error"), &problem);
                exit = Exit::Failed;
            }
        }
    }
    statuses.retain(|status| status.lifecycle != Lifecycle::Destroyed);
    context.ui.show(&statuses, &at_a_glance(&statuses))?;
    let is_waiting = exit == Exit::Fine && statuses.iter().any(|status| !status.ready);
    Ok(if is_waiting { Exit::NotReady } else { exit })
}

fn at_a_glance(statuses: &[Status]) -> Text {
    let mut text = Text::default();
    if statuses.is_empty() {
        text.push("No issuer yet. Write a manifest with `keywell init`, and `keywell apply` it.");
        return text;
    }
    let header = ["NAME", "STATE", "KEYS", "IDENTITIES", "URL"].map(bold).into_iter().collect();
    let rows = statuses.iter().map(|status| {
        let keys = status.keys.iter().filter(|key| key.state != KeyState::Revoked).count();
        spans![
            status.name.as_str(),
            state(status),
            keys.to_string(),
            status.subjects.len().to_string(),
            status.url.as_deref().unwrap_or("-"),
        ]
    });
    text.table(0, std::iter::once(header).chain(rows));
    text.gap();
    for status in statuses {
        if let Some(problem) = first_problem(status) {
            text.push(spans![bold(&status.name), ": ", problem.message]);
        }
    }
    text
}

fn in_depth(status: &Status, now: Timestamp) -> Text {
    let mut text = Text::default();
    text.push(spans![bold(&status.name), " is ", state(status)]);
    if status.lifecycle == Lifecycle::Destroyed {
        text.section("Revoked for good", status.keys.iter().map(|key| keys::row(key, now)));
        return text;
    }
    let facts = [("URL", status.url.as_ref()), ("IAM provider", status.provider_arn.as_ref())];
    text.table(2, facts.into_iter().filter_map(|(label, value)| Some(spans![dim(label), value?])));

    let stages = status.conditions.iter().map(|condition| {
        let mark = match problem_of(condition) {
            None => good("ok"),
            Some(Problem { reason, .. })
                if reason.is_transient() || reason == Reason::Destroying =>
            {
                caution("waiting")
            }
            Some(_) => bad("failed"),
        };
        let since = dim(relative(condition.last_transition_time, now));
        spans![format!("{:?}", condition.kind), mark, since, &condition.message]
    });
    text.section("Stages", stages);

    let inputs = status.inputs.iter().map(|(path, input)| {
        let mark = if input.accepted { good("accepted") } else { bad("refused") };
        spans![path, mark, input.message.as_deref().unwrap_or_default()]
    });
    text.section("Inputs", inputs);
    text.section("Keys", status.keys.iter().map(|key| keys::row(key, now)));

    for (identity, subject) in &status.subjects {
        text.gap();
        text.push(spans![bold(format_args!("Identity {identity}")), "  ", dim(subject)]);
        text.table(2, status.outputs.get(identity).into_iter().flat_map(outputs::rows));
    }

    let repairs = status.repairs.iter();
    text.section(
        "Repairs",
        repairs.map(|repair| spans![dim(relative(repair.at, now)), &repair.change]),
    );
    text.section("Warnings", status.warnings.iter().map(|warning| spans![warning]));

    text.gap();
    let mut hints: Vec<_> =
        status.conditions.iter().filter_map(|each| each.hint.as_ref()).collect();
    hints.dedup();
    for hint in hints {
        text.push(spans![accent("next"), ": ", hint]);
    }
    text
}

fn state(status: &Status) -> Span {
    match status.lifecycle {
        Lifecycle::Active if status.ready => good("ready"),
        Lifecycle::Active => caution("not ready"),
        Lifecycle::Destroying => caution("being destroyed"),
        Lifecycle::Destroyed => dim("destroyed"),
    }
}

fn first_problem(status: &Status) -> Option<Problem> {
    status.conditions.iter().find_map(problem_of)
}

#[cfg(test)]
mod tests {
    use insta::assert_snapshot;

    use super::*;
    use crate::samples;

    #[test]
    fn all_issuers() {
        assert_snapshot!(at_a_glance(&[samples::ready(), samples::troubled()]));
    }

    #[test]
    fn a_ready_issuer() {
        assert_snapshot!(in_depth(&samples::ready(), samples::now()));
    }

    #[test]
    fn a_troubled_issuer() {
        assert_snapshot!(in_depth(&samples::troubled(), samples::now()));
    }
}
