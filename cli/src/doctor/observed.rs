//! What the stack knows of an issuer: its status, and what its functions would change.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::event::Preview;
use keywell_model::state::{Condition, ConditionType, Keyring, Status};
use keywell_model::{Name, Problem, Reason};

use super::check::{Check, EXCHANGE, Outcome};
use super::difference::quote;
use super::grant::Grant;
use super::mint::Rules;
use super::token::Token;
use crate::base::{Error, Result, Sweeps, moment, suggest, unknown_parties};

pub struct Observed {
    pub(super) status: Status,
    pub(super) grants: Vec<Grant>,
    /// The functions read each party's objects back to work this out.
    plan: Result<Preview, Problem>,
    sweeps: Sweeps,
    /// The URL of each issuer that a mint rule names by its name.
    pub mint_sources: BTreeMap<Name, String>,
}

impl Observed {
    /// With an `identity` or a `connection`, the others are left out.
    pub fn new(
        status: Status,
        mut plan: Result<Preview, Problem>,
        sweeps: Sweeps,
        identity: Option<&Name>,
        connection: Option<&Name>,
    ) -> Result<Self> {
        let unknown = |what: &str, name: &Name, known: Vec<&Name>| {
            let hint = suggest(name.as_str(), known).unwrap_or("see `keywell status`".into());
            Error::usage(format!("{} has no {what} `{name}`", status.name), hint)
        };
        let keyring = plan.as_ref().ok().and_then(|plan| plan.keyring.as_deref());
        let mut grants = Grant::list(&status, keyring.and_then(Keyring::manifest));
        if let Some(only) = identity {
            if !status.subjects.contains_key(only) {
                return Err(unknown("identity", only, status.subjects.keys().collect()));
            }
            grants.retain(|grant| grant.identity == *only);
            if let Ok(plan) = &mut plan {
                plan.changes.retain(|change| change.identity.as_ref().is_none_or(|it| it == only));
            }
        }
        if let Some(only) = connection {
            let known: Vec<_> = grants.iter().map(|grant| &grant.connection).collect();
            if let Some((_, problem)) = unknown_parties(&status).find(|(name, _)| *name == only) {
                return Err(problem.into());
            }
            if !known.contains(&only) {
                return Err(unknown("token exchange registered at", only, known));
            }
            grants.retain(|grant| grant.connection == *only);
        }
        Ok(Self { status, grants, plan, sweeps, mint_sources: BTreeMap::new() })
    }

    /// `None` unless the token is another issuer's, and this one has rules to trade it by.
    pub(super) fn mint_rules(&self, token: &Token) -> Option<Rules<'_>> {
        let (url, rules) = (self.status.url.as_deref()?, &self.status.mint);
        let applies = !rules.is_empty() && token.text("iss") != Some(url);
        applies.then_some(Rules { url, rules, sources: &self.mint_sources })
    }

    /// The failed check, if the identity is suspended. It comes first, since all else then fails too.
    pub(super) fn suspension(&self, identity: &Name) -> Option<Check> {
        let (_, suspension) =
            self.status.suspensions.in_force().find(|(_, it)| it.covers(Some(identity)))?;
        let reason =
            suspension.reason.as_ref().map(|it| format!(": {}", quote(it))).unwrap_or_default();
        let message =
            format!("{identity} has been suspended since {}{reason}", moment(suspension.since));
        let mut command = format!("keywell resume {}", self.status.name);
        if !suspension.identities.is_empty() {
            command += &format!(" --identity {identity}");
        }
        Some(Check::fail("suspension", message, format!("when it is safe, run `{command}`")))
    }

    /// How one identity's objects, or with `None` all objects, differ from the manifest.
    pub(super) fn drift(&self, identity: Option<&Name>) -> Vec<Check> {
        let changes = self.plan.iter().flat_map(|plan| &plan.changes);
        let changes =
            changes.filter(|change| identity.is_none() || change.identity.as_ref() == identity);
        changes.map(drift).collect()
    }

    /// The failed check, if the token's key is revoked. To publish that again is no way out.
    pub(super) fn revoked_key(&self, token: &Token) -> Option<Check> {
        let key = self.status.revoked_keys().find(|key| token.kid() == Some(&key.kid))?;
        let message = format!(
            "the token is signed with key {}, which was revoked at {}",
            quote(&key.kid),
            moment(key.since)
        );
        let hint = "a revoked key is never published again: give the signer a new key, publish that, and get a fresh token";
        Some(Check::fail("key-id", message, hint))
    }

    /// The checks that concern the issuer as a whole.
    pub(super) fn judge(&self) -> Vec<Check> {
        let Status { name, ready, conditions, .. } = &self.status;
        let is_failing =
            conditions.iter().any(|it| it.kind == ConditionType::Registered && !it.status);
        let mut checks = self.drift(None);
        match &self.plan {
            Ok(Preview { problems, warnings, .. }) => {
                // The condition, which is shown below, already tells what `register` cannot do.
                if !is_failing {
                    checks.extend(
                        problems.iter().map(|it| Check::of_problem(Outcome::Warn, "drift", it)),
                    );
                }
                if checks.is_empty() && *ready {
                    checks.push(Check::pass("drift", "nothing differs from the manifest"));
                }
                checks.extend(
                    warnings
                        .iter()
                        .map(|it| Check::of_problem(Outcome::Warn, topic(it.reason), it)),
                );
            }
            Err(problem) => {
                checks.push(Check::unchecked("drift", problem.clone()));
                checks.extend(self.status.warnings.iter().map(|it| Check::warn("status", it, "")));
            }
        }
        for (connection, problem) in unknown_parties(&self.status) {
            checks.push(Check::unchecked(EXCHANGE, problem).within(connection));
        }
        let unchecked = self.grants.iter().map(|grant| grant.party.info().unchecked);
        checks.extend(
            unchecked.filter(|it| !it.is_empty()).map(|it| Check::skip("permissions", it, "")),
        );
        let (sweeps, now) = (&self.sweeps, Timestamp::now());
        let neglect = sweeps.neglect(name, now);
        checks.push(match (&neglect, sweeps.doubts()) {
            (Some(problem), _) => Check::of_problem(Outcome::Fail, "sweeps", problem),
            (None, Some(problem)) => Check::of_problem(Outcome::Warn, "sweeps", &problem),
            (None, None) => {
                Check::pass("sweeps", format!("last checked: {}", sweeps.describe(now)))
            }
        });
        checks.extend(conditions.iter().filter_map(false_condition));
        if *ready && neglect.is_none() {
            checks.push(Check::pass("status", format!("{name} is ready")));
        }
        checks
    }
}

fn drift(change: &Change) -> Check {
    let value = |value: &Option<String>| value.as_deref().map_or("nothing".to_owned(), quote);
    let fields = change.fields.iter().map(|field| {
        format!("{} is {}, not {}", field.field, value(&field.from), value(&field.to))
    });
    let (outcome, what) = match change.action {
        Action::Create => (Outcome::Fail, "is missing".to_owned()),
        Action::Update => (
            Outcome::Fail,
            format!("differs from the manifest: {}", fields.collect::<Vec<_>>().join("; ")),
        ),
        Action::Delete | Action::Release => (Outcome::Warn, "is no longer wanted".to_owned()),
    };
    let hint = "the next sweep mends this if it can, and `keywell apply` does so now";
    let check = Check::new(outcome, "drift", format!("{} {what}", change.object), hint);
    match &change.identity {
        Some(identity) => check.within(identity),
        None => check,
    }
}

fn false_condition(condition: &Condition) -> Option<Check> {
    let Problem { reason, message, hint } = condition.problem()?;
    let outcome = if reason == Reason::Pending { Outcome::Wait } else { Outcome::Fail };
    Some(Check::new(
        outcome,
        topic(reason),
        format!("{:?} is false: {message}", condition.kind),
        hint,
    ))
}

fn topic(reason: Reason) -> &'static str {
    match reason {
        Reason::CutByBoundary => "boundary",
        Reason::Suspended => "suspension",
        _ => "status",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Schedule;

    #[test]
    fn a_connection_of_no_known_party_is_not_passed_over() {
        let observe = |connection| {
            let status = crate::samples::with_vault_named("prod");
            let sweeps =
                Sweeps { last: Vec::new(), schedule: Schedule::new(Timestamp::now(), "", 3600) };
            Observed::new(status, Ok(Preview::default()), sweeps, None, connection)
        };
        let checks = observe(None).unwrap().judge();
        assert!(checks.iter().any(|check| check.name == "prod/exchange"), "{checks:?}");
        let refusal = observe(Some(&"prod".parse().unwrap())).err().unwrap();
        assert!(refusal.problem.hint.starts_with("upgrade the stack"));
    }
}
