use jiff::Timestamp;
use keywell::base::{Result, relative};
use keywell::client::problem_of;
use keywell_model::state::{KeyState, Lifecycle, Status};
use keywell_model::{Name, Reason};

use super::common::{Context, Exit};
use crate::ui::{Span, Text, accent, bad, bold, caution, dim, good, keys, outputs, spans};

/// Show all issuers at a glance, or one in depth
///
/// Exits with 4 if an issuer that it shows is not ready.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell status               # every issuer, one line each
  keywell status home          # its stages, keys and identities, and what to do next
  keywell status home --json   # status/home.json from the control bucket")]
pub(crate) struct Args {
    /// The issuer to show in depth
    issuer: Option<Name>,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    if let Some(name) = &args.issuer {
        let status = context.issuer(name).await?.status_or_tombstone().await?;
        context.ui.show(&status, in_depth(&status, Timestamp::now()))?;
        return Ok(if status.ready { Exit::Fine } else { Exit::NotReady });
    }
    let (statuses, problems) = context.stack().await?.statuses().await?;
    for problem in &problems {
        context.ui.problem(bad("error"), problem);
    }
    context.ui.show(&statuses, at_a_glance(&statuses))?;
    if !problems.is_empty() {
        return Ok(Exit::Failed);
    }
    Ok(if statuses.iter().all(|status| status.ready) { Exit::Fine } else { Exit::NotReady })
}

fn at_a_glance(statuses: &[Status]) -> Text {
    if statuses.is_empty() {
        return "No issuer yet. Write a manifest with `keywell init`, and `keywell apply` it."
            .into();
    }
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
    let mut text = Text::listing(&["NAME", "STATE", "KEYS", "IDENTITIES", "URL"], rows);
    text.gap();
    for status in statuses {
        if let Some(problem) = status.conditions.iter().find_map(problem_of) {
            text.push(spans![bold(&status.name), ": ", problem.message]);
        }
    }
    text
}

fn in_depth(status: &Status, now: Timestamp) -> Text {
    let mut text = Text::from(spans![bold(&status.name), " is ", state(status)]);
    if status.lifecycle == Lifecycle::Destroyed {
        text.section("Revoked for good", status.keys.iter().map(|key| keys::row(key, now)));
        text.append(outputs::left_behind(status));
        return text;
    }
    text.facts(2, &[("URL", status.url.clone()), ("IAM provider", status.provider_arn.clone())]);

    let stages = status.conditions.iter().map(|condition| {
        let mark = match problem_of(condition).map(|problem| problem.reason) {
            None => good("ok"),
            Some(why) if why.is_transient() || why == Reason::Destroying => caution("waiting"),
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

    let repairs = status.repairs.iter().map(|it| spans![dim(relative(it.at, now)), &it.change]);
    let restrictions = status.restrictions.iter().map(|it| {
        let identity = it.identity.as_ref().map(|name| format!("{name}/")).unwrap_or_default();
        spans![dim(format!("{identity}{}", it.connection)), &it.restriction]
    });
    text.section("Restricted by others, and left so", restrictions);
    text.append(outputs::left_behind(status));
    text.section("Repairs", repairs);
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
