//! What one keywell identity is given at one party, and whether a token fits it.

use std::collections::BTreeMap;

use keywell_model::manifest::Manifest;
use keywell_model::state::Status;
use keywell_model::{Name, pattern};
use keywell_shared::party::aws::{AwsOutputs, RoleArn};
use keywell_shared::party::{ClaimRule, Kind};
use serde::Deserialize;
use serde_json::{Value, json};

use super::aws;
use super::check::Check;
use super::difference::{aside, distance, quote, quote_all, wider_pattern};
use super::token::Token;
use crate::base::ServiceAccount;

#[derive(Debug, Clone, derive_more::Display)]
#[display("{identity}/{connection}")]
pub(super) struct Grant {
    pub identity: Name,
    pub connection: Name,
    /// A pattern for `sub`. An identity with several has a grant for each.
    pub subject: String,
    pub audience: String,
    claims: Vec<ClaimRule>,
    pub party: Kind,
    pub outputs: BTreeMap<String, String>,
    /// The role whose trust can be read, besides being tried.
    pub role: Option<RoleArn>,
}

impl Grant {
    /// The registered grants for which a token is exchanged.
    pub(super) fn list(status: &Status, manifest: Option<&Manifest>) -> Vec<Self> {
        let grant = |identity: &Name,
                     subject: &String,
                     connection: &Name,
                     outputs: &BTreeMap<String, String>| {
            let party = Kind::of(status, connection)?;
            let role = match party {
                Kind::Aws => AwsOutputs::deserialize(json!(outputs)).ok()?.role_arn.parse().ok(),
                Kind::Entra | Kind::Google | Kind::Tailscale | Kind::Vault => None,
                // It takes no issuer's tokens.
                Kind::Grafana => return None,
            };
            let block = manifest.and_then(|it| it.grant(identity, connection));
            Some(Self {
                identity: identity.clone(),
                connection: connection.clone(),
                subject: subject.clone(),
                audience: outputs.get("audience")?.clone(),
                claims: block.map(|block| party.claim_rules(block)).unwrap_or_default(),
                party,
                outputs: outputs.clone(),
                role,
            })
        };
        let mut grants = Vec::new();
        for (identity, connections) in &status.outputs {
            for subject in status.subjects_of(identity) {
                grants.extend(
                    connections.iter().filter_map(|(name, it)| grant(identity, subject, name, it)),
                );
            }
        }
        grants
    }

    /// The grants that a token fits. If there is none, the one that it was most likely meant for.
    pub(super) fn meant_for<'a>(grants: &'a [Self], token: &Token) -> Vec<&'a Self> {
        let fits = |grant: &&Self| grant.takes_subject(token) && grant.takes_audience(token);
        let fitting: Vec<_> = grants.iter().filter(fits).collect();
        if !fitting.is_empty() {
            return fitting;
        }
        let audience = token.texts("aud").concat();
        let nearest = grants.iter().min_by_key(|grant| {
            let gap = grant.gap_to(token.subject());
            (gap > 0, !grant.takes_audience(token), gap, distance(&grant.audience, &audience))
        });
        nearest.into_iter().collect()
    }

    /// All grants, or those of the identity that `account` belongs to.
    pub(super) fn of_account<'a>(
        grants: &'a [Self],
        account: Option<&ServiceAccount>,
    ) -> Vec<&'a Self> {
        let gap = |grant: &Self| account.map_or(0, |account| grant.gap_to(&account.subject()));
        let least = grants.iter().map(gap).min();
        grants.iter().filter(|grant| Some(gap(grant)) == least).collect()
    }

    pub(super) fn judge(&self, token: &Token) -> Vec<Check> {
        let rules = self.claims.iter().filter_map(|rule| claim_rule(token, rule));
        [self.judge_subject(token), self.judge_audience(token)]
            .into_iter()
            .chain(rules)
            .map(Check::inferred)
            .collect()
    }

    /// Only then may the token be sent to this party.
    pub(super) fn takes_audience(&self, token: &Token) -> bool {
        self.audiences(token).contains(&self.audience.as_str())
    }

    /// What the party takes for the token's audiences.
    fn audiences<'a>(&self, token: &'a Token) -> Vec<&'a str> {
        if self.party == Kind::Aws { aws::audiences(token) } else { token.texts("aud") }
    }

    /// How far a subject is from fitting: 0 if it does.
    fn gap_to(&self, subject: &str) -> usize {
        if pattern::matches(&self.subject, subject) {
            0
        } else if wider_pattern(&self.subject, subject).is_some() {
            1
        } else {
            1 + distance(&self.subject, subject)
        }
    }

    fn takes_subject(&self, token: &Token) -> bool {
        pattern::matches(&self.subject, token.subject())
    }

    fn judge_subject(&self, token: &Token) -> Check {
        let (actual, wanted) = (token.subject(), &self.subject);
        if self.takes_subject(token) {
            return Check::pass("subject", format!("fits {}", quote(wanted)));
        }
        let (has, trusted) = (quote(actual), quote(wanted));
        let message = format!("the token's subject is {has}, but the identity trusts {trusted}");
        if let Some(pattern) = wider_pattern(wanted, actual) {
            return Check::fail("subject", message, widen(&pattern));
        }
        let hint = "run the workload as that subject, or correct the manifest";
        Check::fail("subject", message + &aside(actual, wanted), hint)
    }

    fn judge_audience(&self, token: &Token) -> Check {
        let (actual, wanted) = (self.audiences(token), &self.audience);
        if self.takes_audience(token) {
            return Check::pass("audience", quote(wanted));
        }
        if actual != token.texts("aud") {
            let (has, wanted) = (quote_all(actual), quote(wanted));
            let message = format!(
                "STS takes the token's `azp`, {has}, for its audience, but the identity expects {wanted}"
            );
            return Check::fail(
                "audience",
                message,
                format!("set `aws.audience` to {has} in the manifest"),
            );
        }
        let how = aside(actual.first().copied().unwrap_or_default(), wanted);
        let (has, wanted) = (quote_all(actual), quote(wanted));
        let message =
            format!("the token's audience is {has}, but the identity expects {wanted}{how}");
        let hint =
            "each party has its own audience: put this one in the workload's projected token";
        Check::fail("audience", message, hint)
    }
}

/// The hint for an identity that needs this wider pattern for its subject.
pub(super) fn widen(pattern: &str) -> String {
    let line = match ServiceAccount::of_subject(pattern) {
        Some(ServiceAccount { namespace, name }) => format!("serviceAccount: {namespace}/{name}"),
        None => format!("subject: \"{pattern}\""),
    };
    format!("if the name's ending is generated, write {} in the manifest", quote(&line))
}

/// The check of a rule that the token does not meet.
fn claim_rule(
    token: &Token,
    ClaimRule { name, path, patterns: wanted }: &ClaimRule,
) -> Option<Check> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let actual: Vec<_> = match token.claim_at(path) {
        Some(Value::Array(items)) => items.iter().map(text).collect(),
        one => one.map(text).into_iter().collect(),
    };
    if actual.iter().any(|value| pattern::any_matches(wanted, value)) {
        return None;
    }
    let (name, wanted, has) = (quote(name), quote_all(wanted), quote_all(actual));
    let message = format!("the claim {name} must fit {wanted}, and the token has {has}");
    Some(Check::fail("claims", message, "correct `claims` in the manifest"))
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{findings, token};
    use super::*;

    fn grant(identity: &str, account: &str, audience: &str) -> Grant {
        Grant {
            identity: identity.parse().unwrap(),
            connection: audience.parse().unwrap(),
            subject: format!("system:serviceaccount:{account}"),
            audience: audience.to_owned(),
            claims: Vec::new(),
            party: Kind::Tailscale,
            outputs: BTreeMap::new(),
            role: None,
        }
    }

    #[test]
    fn a_token_is_tried_where_it_fits_or_else_where_it_comes_closest() {
        let grants =
            [grant("a", "ns:app", "one"), grant("a", "ns:app", "two"), grant("b", "jobs:*", "one")];
        for (account, audience, meant) in [
            ("ns:app", "two", "a/two"),
            ("ns:app", "twoo", "a/two"),
            ("jobs:x", "two", "b/one"),
            ("ns:app-1234", "one", "a/one"),
        ] {
            let token =
                token(json!({"sub": format!("system:serviceaccount:{account}"), "aud": audience}));
            let chosen: Vec<_> =
                Grant::meant_for(&grants, &token).iter().map(ToString::to_string).collect();
            assert_eq!(chosen, [meant], "{account} {audience}");
        }
    }

    #[test]
    fn each_disagreement_is_named() {
        let claims = json!({
            "\"kubernetes.io\".namespace": "cross*", "\"kubernetes.io\".pod.name": "*", "ok": "true",
        });
        let block = serde_json::from_value(json!({"scopes": [], "claims": claims})).unwrap();
        let claims = Kind::Tailscale.claim_rules(&block);
        let grant = Grant { claims, ..grant("a", "crossplane:provider-terraform", "vault") };
        let token = token(json!({"kubernetes.io": {"namespace": "crossplane"}, "ok": true}));
        insta::assert_snapshot!(findings(grant.judge(&token)));
    }
}
