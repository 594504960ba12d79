use keywell_model::keys::Fingerprint;
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{ConditionType, KeyState, Status};
use keywell_model::{Name, Period, Problem, Reason};
use serde_json::json;

use crate::context::Context;
use crate::error::{Error, Exit, Result, suggest};
use crate::ui::{Text, bad, spans};
use crate::upload::Upload;
use crate::wait::{self, Timeout, Verdict, problem_of};

const EXAMPLES: &str = "\
Examples:
  keywell keys revoke home JQJzTtnLR6qxuXvcDgO0DTmYVlbMFXXJnDGkQyaNIu0
  keywell keys revoke home -QJzTtnLR6qxuXvcDgO0DTmYVlbMFXXJnDGkQyaNIu0   # a hyphen is fine";

/// What outlives a revocation at each party, by the output that shows the party is in use.
const SESSIONS: [(&str, &str); 3] = [
    ("role-arn", "AWS role sessions last until they expire: use \"Revoke sessions\" on each role."),
    (
        "client-id",
        "Tailscale API tokens last up to an hour; auth keys and devices made with them stay.",
    ),
    ("mount", "Vault tokens last for their TTL: run `vault lease revoke -prefix auth/MOUNT`."),
];

/// Withdraw a key at once and for good
///
/// Every token that it signed is refused from then on, valid or not, and no later upload brings it
/// back. This succeeds only once the issuer's URL no longer serves it. A KMS issuer moves on to its standby key.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// The issuer's name
    issuer: Name,
    /// The key's fingerprint, or its key ID
    #[arg(allow_hyphen_values = true)]
    key: String,
    /// Revoke a fingerprint that the issuer does not have, so that it never will
    #[arg(long)]
    unseen: bool,
    #[command(flatten)]
    timeout: Timeout,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let (issuer, stack) = (&args.issuer, context.stack().await?);
    stack.recall(issuer).await;
    let before = match stack.status(issuer).await {
        Ok(status) => status,
        Err(problem) => return revoke_blindly(context, args, problem).await,
    };
    if before.key_source == Some(KeySource::External) {
        let message =
            format!("someone else hosts the keys of {issuer}, so keywell cannot withdraw one");
        return Err(Error::failed(
            Reason::InvalidInput,
            message,
            "remove the identities that trust it",
        ));
    }
    let fingerprint = find(&before, &args.key, args.unseen)?;
    let usable =
        before.keys.iter().filter(|key| matches!(key.state, KeyState::Current | KeyState::Next));
    if usable.map(|key| &key.fingerprint).eq([&fingerprint]) {
        context
            .ui
            .warn(format!("{issuer} has no other key to sign with; no new token will be accepted"));
    }
    context.ui.confirm(&format!("Revoke {fingerprint} for good?"))?;

    let receipt = Upload::new(Input::Revoke(fingerprint.as_str()), []).send(stack, issuer).await?;
    context.ui.note("The revocation is uploaded, and stands even if this is interrupted.");
    let judge = |status: &Status| match Verdict::on(status, &[ConditionType::Published]) {
        _ if status.revoked_keys().all(|key| key.fingerprint != fingerprint) => {
            Verdict::waiting_for("the key to leave the key set")
        }
        // The key set is served as it should be, which is empty.
        Verdict::Stuck(error) if error.problem.reason == Reason::NoKeys => Verdict::Done,
        verdict => verdict,
    };
    let status = wait::until(context, issuer, &[receipt], args.timeout, judge).await?;

    if status.url.is_some() && status.key_source.is_none() {
        let message = format!(
            "{fingerprint} is revoked and not served, but Vault keeps it until it is told, and keywell has lost the manifest of {issuer}"
        );
        let hint = "apply the manifest, which finishes the revocation";
        return Err(Error::not_ready(Problem::new(Reason::NoManifest, message, hint)));
    }
    let mut exposure = exposure(&before);
    let registered = status.conditions.iter().filter(|each| each.kind == ConditionType::Registered);
    let failures =
        registered.filter_map(problem_of).filter(|problem| problem.reason != Reason::NoKeys);
    exposure.extend(failures.map(|Problem { message, hint, .. }| {
        format!(
            "A party may not have heard, and Vault keeps a key until it does: {message} ({hint})."
        )
    }));
    let report = json!({"revoked": fingerprint, "keys": status.keys, "stillExposed": exposure});
    context.ui.show(&report, &render(&fingerprint, &exposure))?;
    Ok(Exit::Fine)
}

/// With no status to check against or to wait for, a revocation is still uploaded and acted on.
async fn revoke_blindly(context: &Context, args: &Args, cause: Problem) -> Result<Exit> {
    let (issuer, stack) = (&args.issuer, context.stack().await?);
    let exists = matches!(stack.read(&Input::Manifest.key(issuer)).await, Ok(Some(_)));
    let Some(fingerprint) = args.key.parse::<Fingerprint>().ok().filter(|_| exists) else {
        return Err(cause.into());
    };
    context
        .ui
        .confirm(&format!("{issuer} has no usable status. Revoke {fingerprint} for good?"))?;
    Upload::new(Input::Revoke(fingerprint.as_str()), []).send(stack, issuer).await?;
    let cause = stack.reconcile(issuer).await.err().unwrap_or(cause);
    Err(cause
        .about("the revocation is uploaded and stands, but its effect cannot be confirmed")
        .into())
}

/// A mistyped fingerprint must not pass for a revocation.
fn find(status: &Status, wanted: &str, may_be_unseen: bool) -> Result<Fingerprint> {
    let keys = || status.keys.iter();
    let by_fingerprint = keys().find(|key| key.fingerprint.as_str() == wanted);
    match by_fingerprint.or_else(|| keys().find(|key| key.kid == wanted)) {
        Some(key) => Ok(key.fingerprint.clone()),
        None if may_be_unseen => Ok(wanted.parse()?),
        None => {
            let known = suggest(wanted, keys().map(|key| &key.fingerprint));
            let known = known.unwrap_or_else(|| "it has no keys".to_owned());
            let message = format!("{} has no key `{wanted}`", status.name);
            Err(Error::failed(Reason::NotFound, message, format!("{known} (or pass --unseen)")))
        }
    }
}

/// What a revocation does not reach.
fn exposure(status: &Status) -> Vec<String> {
    let caching =
        status.keys.iter().filter_map(|key| Some(key.trusted_at?.duration_since(key.seen_at?)));
    let caching = caching.max().map(|longest| Period::from_secs(longest.as_secs().unsigned_abs()));
    let caching = caching.map_or("`cacheFor`".to_owned(), |period| period.to_string());
    let mut exposure = vec![format!(
        "Verifiers accept the key until they fetch the key set again: within {caching} if they \
         honour Cache-Control. To cut one off now, remove its identities."
    )];
    let fields: Vec<_> = status.outputs.values().flat_map(|each| each.values()).collect();
    let in_use =
        SESSIONS.iter().filter(|(field, _)| fields.iter().any(|each| each.contains_key(*field)));
    exposure.extend(in_use.map(|&(_, what)| what.to_owned()));
    if matches!(status.key_source, Some(KeySource::Upload | KeySource::Url)) {
        exposure.push(
            "The cluster itself trusts the key until every API server is rid of it.".to_owned(),
        );
    }
    exposure
}

fn render(fingerprint: &Fingerprint, exposure: &[String]) -> Text {
    let mut text =
        Text::from_iter([spans![fingerprint.as_str(), " is ", bad("revoked"), ", and not served"]]);
    text.section("What stays exposed", exposure.iter().map(|what| spans![what]));
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    #[test]
    fn it_says_what_stays_exposed() {
        let status = samples::ready();
        insta::assert_snapshot!(render(&status.keys[0].fingerprint, &exposure(&status)));
    }

    #[test]
    fn an_unknown_fingerprint_needs_a_flag() {
        let (status, other) = (samples::ready(), samples::public_key(1).fingerprint().clone());
        assert_eq!(
            find(&status, other.as_str(), false).unwrap_err().problem.reason,
            Reason::NotFound
        );
        assert_eq!(find(&status, other.as_str(), true), Ok(other));
        assert!(find(&status, "../destroy", true).is_err());
    }
}
