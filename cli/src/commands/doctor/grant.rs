//! What one keywell identity is given at one party, and whether a token fits it.

use std::collections::BTreeMap;
use std::fmt;

use keywell_model::manifest::Manifest;
use keywell_model::state::Status;
use keywell_model::{Name, pattern};
use serde_json::Value;

use super::aws::RoleArn;
use super::check::Check;
use super::difference::{aside, distance, quote, quote_all, wider_pattern};
use super::token::Token;

#[derive(Debug, Clone)]
pub(super) struct Grant {
    pub identity: Name,
    pub connection: Name,
    /// The pattern for `sub`.
    pub subject: String,
    pub audience: String,
    /// Patterns for further claims, by their path.
    claims: BTreeMap<String, String>,
    pub party: Party,
}

#[derive(Debug, Clone)]
pub(super) enum Party {
    Aws(RoleArn),
    Tailscale { client_id: String },
    Vault { mount: String, role: String },
}

impl Grant {
    /// The registered grants for which a token is exchanged.
    pub(super) fn list(status: &Status, manifest: Option<&Manifest>) -> Vec<Self> {
        let grant = |identity: &Name, connection: &Name, fields: &BTreeMap<String, String>| {
            let field = |name| fields.get(name).cloned();
            let mut claims = BTreeMap::new();
            let party = if let Some(arn) = field("role-arn") {
                Party::Aws(arn.parse().ok()?)
            } else if let Some(client_id) = field("client-id") {
                let block = manifest.and_then(|manifest| {
                    manifest
                        .identities
                        .get(identity)?
                        .grants
                        .iter()
                        .find(|it| it.party.as_str() == "tailscale")?
                        .parse::<keywell_shared::party::tailscale::TailscaleSettings>()
                        .ok()
                });
                claims.extend(block.into_iter().flat_map(|block| block.settings.claims.clone()));
                Party::Tailscale { client_id }
            } else {
                Party::Vault { mount: field("mount")?, role: field("role")? }
            };
            let (subject, audience) = (status.subjects.get(identity)?.clone(), field("audience")?);
            Some(Self {
                identity: identity.clone(),
                connection: connection.clone(),
                subject,
                audience,
                claims,
                party,
            })
        };
        let outputs = status.outputs.iter().flat_map(|(identity, connections)| {
            connections.iter().map(move |(connection, fields)| (identity, connection, fields))
        });
        outputs
            .filter_map(|(identity, connection, fields)| grant(identity, connection, fields))
            .collect()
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
            let subject_gap = grant.gap_to(token.subject());
            (
                subject_gap > 0,
                !grant.takes_audience(token),
                subject_gap,
                distance(&grant.audience, &audience),
            )
        });
        nearest.into_iter().collect()
    }

    pub(super) fn judge(&self, token: &Token) -> Vec<Check> {
        let rules = self.claims.iter().filter_map(|(path, wanted)| claim_rule(token, path, wanted));
        [self.judge_subject(token), self.judge_audience(token)].into_iter().chain(rules).collect()
    }

    /// Only then may the token be sent to this party.
    pub(super) fn takes_audience(&self, token: &Token) -> bool {
        token.texts("aud").contains(&self.audience.as_str())
    }

    /// How far a subject is from fitting: 0 if it does.
    pub(super) fn gap_to(&self, subject: &str) -> usize {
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
        let message = format!(
            "the token's subject is {}, but the identity trusts {}",
            quote(actual),
            quote(wanted)
        );
        match wider_pattern(wanted, actual) {
            Some(pattern) => Check::fail("subject", message, widen(&pattern)),
            None => Check::fail(
                "subject",
                format!("{message}{}", aside(actual, wanted)),
                "run the workload as that subject, or correct the manifest",
            ),
        }
    }

    fn judge_audience(&self, token: &Token) -> Check {
        let (actual, wanted) = (token.texts("aud"), &self.audience);
        if self.takes_audience(token) {
            return Check::pass("audience", quote(wanted));
        }
        let how = aside(actual.first().unwrap_or(&""), wanted);
        Check::fail(
            "audience",
            format!(
                "the token's audience is {}, but the identity expects {}{how}",
                quote_all(actual),
                quote(wanted)
            ),
            "each party has its own audience: put this one in the workload's projected token",
        )
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.identity, self.connection)
    }
}

/// The hint for an identity that needs this wider pattern for its subject.
pub(super) fn widen(pattern: &str) -> String {
    let line = match crate::cluster::service_account(pattern) {
        Some((namespace, name)) => format!("serviceAccount: {namespace}/{name}"),
        None => format!("subject: \"{pattern}\""),
    };
    format!("if the name's ending is generated, write {} in the manifest", quote(&line))
}

/// One of Tailscale's claim rules, if it fails. A dot descends, except between double quotes.
fn claim_rule(token: &Token, path: &str, wanted: &str) -> Option<Check> {
    let pieces = path.split('"').zip([false, true].into_iter().cycle());
    let names = pieces.flat_map(|(piece, is_quoted)| piece.split(move |c| c == '.' && !is_quoted));
    let claim = token.claim_at(&names.filter(|name| !name.is_empty()).collect::<Vec<_>>());
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let actual: Vec<_> = match claim {
        Some(Value::Array(items)) => items.iter().map(text).collect(),
        one => one.map(text).into_iter().collect(),
    };
    let message = format!(
        "the claim {} must fit {}, and the token has {}",
        quote(path),
        quote(wanted),
        quote_all(&actual)
    );
    let holds = actual.iter().any(|value| pattern::matches(wanted, value));
    (!holds).then(|| Check::fail("claims", message, "correct `claims` in the manifest"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{findings, token};
    use super::*;

    fn grant(identity: &str, account: &str, audience: &str) -> Grant {
        Grant {
            identity: identity.parse().unwrap(),
            connection: audience.parse().unwrap(),
            subject: format!("system:serviceaccount:{account}"),
            audience: audience.to_owned(),
            claims: BTreeMap::new(),
            party: Party::Tailscale { client_id: String::new() },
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
        let claims = [
            ("\"kubernetes.io\".namespace", "cross*"),
            ("\"kubernetes.io\".pod.name", "*"),
            ("ok", "true"),
        ];
        let claims = claims.map(|(path, pattern)| (path.to_owned(), pattern.to_owned())).into();
        let grant = Grant { claims, ..grant("a", "crossplane:provider-terraform", "vault") };
        let token = token(json!({"kubernetes.io": {"namespace": "crossplane"}, "ok": true}));
        insta::assert_snapshot!(findings(grant.judge(&token)));
    }
}
