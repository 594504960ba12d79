use jiff::Timestamp;
use keywell_model::Name;
use keywell_model::keys::Algorithm;
use keywell_model::state::{KeyState, KeyStatus, Status};
use serde_json::json;

use crate::context::Context;
use crate::error::{Exit, Result};
use crate::ui::{Line, Text, accent, bad, bold, caution, dim, good, moment, relative, spans};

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

pub(super) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    show(context, &context.stack().await?.status(&args.issuer).await?)
}

/// The result of every command that changes keys, too.
pub(super) fn show(context: &Context, status: &Status) -> Result<Exit> {
    context.ui.show(&json!({"keys": status.keys}), &render(status, Timestamp::now()))?;
    Ok(Exit::Fine)
}

pub(crate) fn row(key: &KeyStatus, now: Timestamp) -> Line {
    let state = match key.state {
        KeyState::Next => accent("next"),
        KeyState::Current => good("current"),
        KeyState::Retiring => caution("retiring"),
        KeyState::Revoked => bad("revoked"),
    };
    let is_renamed = key.kid != key.fingerprint.as_str();
    spans![
        key.fingerprint.as_str(),
        state,
        key.alg.map_or("-", Algorithm::as_str),
        relative(key.since, now),
        if key.sources.is_empty() { "-".to_owned() } else { key.sources.join(", ") },
        dim(if is_renamed { format!("kid {}", key.kid) } else { String::new() }),
    ]
}

fn render(status: &Status, now: Timestamp) -> Text {
    let mut text = Text::default();
    if status.keys.is_empty() {
        text.push(format!("keywell holds no key of {}.", status.name));
        return text;
    }
    let header =
        ["FINGERPRINT", "STATE", "ALG", "SINCE", "SOURCES"].map(bold).into_iter().collect();
    text.table(0, std::iter::once(header).chain(status.keys.iter().map(|key| row(key, now))));

    let mut events: Vec<_> = status.keys.iter().flat_map(|key| events(key, now)).collect();
    events.sort();
    let timeline = events.into_iter().map(|(at, what)| match at {
        Some(at) if at > now => spans![relative(at, now), dim(moment(at)), what],
        Some(at) => spans!["next sweep", dim(moment(at)), what],
        None => spans!["now", "", what],
    });
    text.section("What happens next", timeline);
    text
}

fn events(key: &KeyStatus, now: Timestamp) -> impl Iterator<Item = (Option<Timestamp>, String)> {
    let (change, is_wanted) = match key.state {
        KeyState::Next => ("starts to sign", true),
        KeyState::Current => ("stops signing", true),
        KeyState::Retiring | KeyState::Revoked => ("leaves the key set", false),
    };
    let arrival = match key.trusted_at {
        _ if !is_wanted => None,
        Some(at) => (at > now).then_some((Some(at), "is in every cache that obeys `cacheFor`")),
        None => Some((None, "waits to be served at the public URL")),
    };
    let events = arrival.into_iter().chain(key.changes_at.map(|at| (Some(at), change)));
    events.map(|(at, what)| (at, format!("{:.8}… {what}", key.fingerprint)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    #[test]
    fn a_timeline() {
        insta::assert_snapshot!(render(&samples::troubled(), samples::now()));
    }
}
