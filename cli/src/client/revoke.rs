//! Withdrawing a key for good, and what that does not reach.

use keywell_model::keys::Fingerprint;
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{Condition, ConditionType, KeyState, KeyStatus, Status};
use keywell_model::{Name, Period, Problem, Reason};
use keywell_shared::party::Kind;
use keywell_shared::party::vault::own_mount;
use serde::Serialize;

use super::stack::Issuer;
use super::upload::Upload;
use super::wait::{self, Verdict};
use crate::base::{Error, Result, suggest, unknown_parties};

/// A revocation that has taken effect.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Revocation {
    pub revoked: Fingerprint,
    pub keys: Vec<KeyStatus>,
    pub sign_in_again: Vec<SignOut>,
    pub still_exposed: Vec<String>,
}

/// What a revocation ends of one identity's.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct SignOut {
    pub identity: Name,
    pub connection: Name,
    pub ended: &'static str,
}

impl Issuer<'_> {
    /// Succeeds once the issuer's URL no longer serves the key.
    pub async fn revoke(
        &self,
        before: &Status,
        key: Fingerprint,
        timeout: Period,
    ) -> Result<Revocation> {
        let receipt = Upload::new(Input::Revoke(key.as_str()), []).send(self).await?;
        self.progress.note("The revocation is uploaded, and stands even if this is interrupted.");
        let judge = |status: &Status| match Verdict::on(status, &[ConditionType::Published]) {
            _ if status.revoked_keys().all(|revoked| revoked.fingerprint != key) => {
                Verdict::waiting_for("the key to leave the key set")
            }
            // The key set is served as it should be, which is empty.
            Verdict::Stuck(error) if error.problem.reason == Reason::NoKeys => Verdict::Done,
            verdict => verdict,
        };
        let status = wait::until(self, &[receipt], timeout, judge).await?;

        if status.url.is_some() && status.key_source.is_none() {
            let message = format!(
                "{key} is revoked and not served, but Vault keeps it until it is told, and keywell \
                 has lost the manifest of {}",
                self.name
            );
            let hint = "apply the manifest, which finishes the revocation";
            return Err(Error::not_ready(Problem::new(Reason::NoManifest, message, hint)));
        }
        let sign_in_again = sign_outs(&self.stack.name, before, &key);
        // The revocation may have overtaken a job that lets go of objects.
        let reached = Status { left_behind: status.left_behind.clone(), ..before.clone() };
        let mut still_exposed = exposure(&self.stack.name, &reached);
        for issuer in self.minting_issuers(&status).await {
            still_exposed.push(format!(
                "{issuer} mints from this issuer: what was got with its tokens is not ended."
            ));
        }
        let registered = status.conditions.iter().find(|it| it.kind == ConditionType::Registered);
        if let Some(Problem { reason, message, hint }) = registered.and_then(Condition::problem)
            && reason != Reason::NoKeys
            && !reason.is_shortfall()
            // That is other work, which the revocation has overtaken.
            && !(reason == Reason::Pending && status.progress.is_some())
        {
            still_exposed.push(format!(
                "A party may not have heard, and keeps the key or what it issued until it does: {message} ({hint})."
            ));
        }
        Ok(Revocation { revoked: key, keys: status.keys, sign_in_again, still_exposed })
    }

    /// With no status to check against or to wait for, a revocation is still uploaded and acted on.
    /// `cause` is why there is none. The result is why the revocation cannot be confirmed.
    pub async fn revoke_blindly(&self, key: &Fingerprint, cause: Problem) -> Problem {
        if let Err(problem) = Upload::new(Input::Revoke(key.as_str()), []).send(self).await {
            return problem;
        }
        let cause = self.reconcile().await.err().unwrap_or(cause);
        cause.about("the revocation is uploaded and stands, but its effect cannot be confirmed")
    }
}

/// The key with this fingerprint or key ID. A mistyped one must not pass for a revocation.
pub fn key_to_revoke(status: &Status, wanted: &str, allows_unseen: bool) -> Result<Fingerprint> {
    let Status { name, keys, .. } = status;
    if status.key_source == Some(KeySource::External) {
        let message =
            format!("someone else hosts the keys of {name}, so keywell cannot withdraw one");
        let hint = "`keywell suspend` closes the identities that trust it";
        return Err(Error::failed(Reason::InvalidInput, message, hint));
    }
    let by_fingerprint = keys.iter().find(|key| key.fingerprint.as_str() == wanted);
    if let Some(key) = by_fingerprint.or_else(|| keys.iter().find(|key| key.kid == wanted)) {
        return Ok(key.fingerprint.clone());
    }
    if allows_unseen || status.retired_keys.iter().any(|key| key.as_str() == wanted) {
        return Ok(wanted.parse()?);
    }
    let known = suggest(wanted, keys.iter().map(|key| &key.fingerprint));
    let hint = format!("{} (or pass --unseen)", known.as_deref().unwrap_or("it has no keys"));
    Err(Error::failed(Reason::NotFound, format!("{name} has no key `{wanted}`"), hint))
}

/// The workloads that have to sign in again once `key` is revoked. `stack` is the stack's `Name`.
pub fn sign_outs(stack: &str, status: &Status, key: &Fingerprint) -> Vec<SignOut> {
    let is_held = |held: &KeyStatus| held.fingerprint == *key && held.state != KeyState::Revoked;
    if !status.keys.iter().any(is_held) && !status.retired_keys.contains(key) {
        return Vec::new();
    }
    let sign_out = |(identity, connection, reach): (&Name, &Name, Reach)| {
        let Reach::Ends(ended) = reach else { return None };
        Some(SignOut { identity: identity.clone(), connection: connection.clone(), ended })
    };
    reaches(stack, status).filter_map(sign_out).collect()
}

/// What becomes of the credentials that one object has given out.
enum Reach {
    Ends(&'static str),
    Misses(&'static str),
}

fn reaches<'a>(
    stack: &str,
    status: &'a Status,
) -> impl Iterator<Item = (&'a Name, &'a Name, Reach)> {
    let own_mount = own_mount(stack, &status.name);
    let grants = status.outputs.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it)));
    grants.filter_map(move |(identity, (connection, outputs))| {
        let reach = match Kind::of(status, connection)? {
            Kind::Aws => Reach::Ends("its role's sessions are denied"),
            Kind::Entra => Reach::Misses(
                "Entra access tokens last up to 24 hours for a managed identity, and 90 minutes for an application.",
            ),
            Kind::Google => Reach::Misses("Google's federated tokens last as long as the traded one, up to a day, unless `keywell suspend` disables the pool."),
            Kind::Grafana => Reach::Ends("its token is replaced"),
            Kind::Tailscale => Reach::Misses(
                "Tailscale API tokens last up to an hour; auth keys and devices made with them stay.",
            ),
            Kind::Vault if outputs.get("mount") == Some(&own_mount) => {
                Reach::Ends("its tokens are revoked")
            }
            Kind::Vault => Reach::Misses(
                "Vault tokens from a mount that keywell did not make last for their TTL: run `vault lease revoke -prefix auth/MOUNT`.",
            ),
        };
        Some((identity, connection, reach))
    })
}

/// What a revocation does not reach.
pub fn exposure(stack: &str, status: &Status) -> Vec<String> {
    let caching =
        status.keys.iter().filter_map(|key| Some(key.trusted_at?.duration_since(key.seen_at?)));
    let caching = caching.max().map(|longest| Period::from_secs(longest.as_secs().unsigned_abs()));
    let caching = caching.map_or("`cacheFor`".to_owned(), |period| period.to_string());
    let is_stopped = status.suspensions.stop(None);
    let remedy = if is_stopped { "" } else { " To cut them off now, run `keywell suspend`." };
    let mut exposure = vec![format!(
        "Verifiers accept the key until they fetch the key set again: within {caching} if they \
         honour Cache-Control.{remedy}"
    )];
    for (_, _, reach) in reaches(stack, status) {
        if let Reach::Misses(what) = reach
            && !exposure.iter().any(|said| said == what)
        {
            exposure.push(what.to_owned());
        }
    }
    exposure.extend(status.left_behind.iter().map(|left| {
        format!("keywell no longer manages {}, and ends nothing that it issued.", left.object)
    }));
    for (_, Problem { message, hint, .. }) in unknown_parties(status) {
        exposure.push(format!("More may stay exposed: {message} ({hint})."));
    }
    if matches!(status.key_source, Some(KeySource::Upload | KeySource::Url)) {
        exposure.push(
            "The cluster itself trusts the key until every API server is rid of it.".to_owned(),
        );
    }
    if !status.due.is_empty() {
        exposure.push("`keywell node rotate --now` on the key's node sees to that.".to_owned());
    }
    exposure
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    #[test]
    fn an_unknown_fingerprint_needs_a_flag() {
        let (status, other) = (samples::ready(), samples::public_key(1).fingerprint().clone());
        let (refusing, allowing) = (false, true);
        let refusal = key_to_revoke(&status, other.as_str(), refusing).unwrap_err();
        assert_eq!(refusal.problem.reason, Reason::NotFound);
        assert_eq!(key_to_revoke(&status, other.as_str(), allowing), Ok(other));
        assert!(key_to_revoke(&status, "../destroy", allowing).is_err());
    }

    #[test]
    fn only_a_key_that_was_served_signs_workloads_out() {
        let (mut status, other) = (samples::ready(), samples::public_key(1).fingerprint().clone());
        assert_eq!(sign_outs("keywell", &status, &other), []);
        status.retired_keys.push(other.clone());
        let ended = sign_outs("keywell", &status, &other);
        assert_eq!(Vec::from_iter(ended.iter().map(|it| it.connection.as_str())), ["aws", "vault"]);
    }

    #[test]
    fn a_party_is_known_by_the_status_and_never_by_its_outputs() {
        let says = |status: &Status, what| exposure("other", status).concat().contains(what);
        let mut status = samples::with_vault_named("prod");
        assert!(says(&status, "upgrade the stack") && !says(&status, "Vault tokens"));
        status.parties.insert("prod".parse().unwrap(), Kind::Vault.name());
        assert!(says(&status, "Vault tokens") && !says(&status, "`prod`"));
    }
}
