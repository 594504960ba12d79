//! A role's trust policy, as the ways in that it opens for tokens.

use std::collections::BTreeMap;

use keywell_model::event::Trust;
use keywell_model::iam::{Condition, Policy, Statement, WEB_IDENTITY};

use crate::party::aws::trust::Principal;

/// One for each statement and issuer, with only what the policy says. A Deny is taken to leave
/// the way open, unless it is a suspension's.
pub(super) fn trusts(policy: &Policy) -> Vec<Trust> {
    let mut all = Vec::new();
    for statement in policy.statements().filter(|it| it.allows() && it.covers(WEB_IDENTITY)) {
        let mut principals = statement.principals("Federated");
        if statement.names_anyone() || principals.iter().any(|it| it == "*") {
            principals.retain(|it| it != "*");
            // Only a token of the issuer in a condition's key can meet that condition.
            let keys = statement
                .conditions()
                .filter_map(|it| Some(it.key.rsplit_once(':')?.0))
                .filter(|it| it.split([':', '/']).next().is_some_and(|host| host.contains('.')));
            principals.extend(keys.take(1).map(str::to_owned));
            // One for all of STS with other conditions is for callers in AWS.
            let is_for_tokens =
                statement.conditions().next().is_none() || !statement.covers("sts:AssumeRole");
            all.extend((principals.is_empty() && is_for_tokens).then(Trust::default));
        }
        for principal in principals.iter().filter(|it| !it.contains(":saml-provider/")) {
            all.push(Trust {
                issuer: issuer_of(principal),
                claims: claims(statement, provider_name(principal)),
                closed: policy.has(Statement(&Principal::of(principal).suspension())),
                ..Trust::default()
            });
        }
    }
    all
}

pub(super) fn issuer_of(principal: &str) -> String {
    format!("https://{}", provider_name(principal))
}

/// A built-in provider has no ARN.
fn provider_name(principal: &str) -> &str {
    principal.split_once(":oidc-provider/").map_or(principal, |(_, name)| name)
}

fn claims(statement: Statement<'_>, provider: &str) -> BTreeMap<String, Vec<String>> {
    let prefix = format!("{provider}:").to_lowercase();
    let mut claims = BTreeMap::<_, Vec<String>>::new();
    for Condition { operator, key, values } in statement.conditions() {
        let Some(claim) = key.to_lowercase().strip_prefix(&prefix).map(str::to_owned) else {
            continue;
        };
        // These operators hold for a key that is absent, as all but two may be.
        let is_optional = operator.ends_with("IfExists") || operator.starts_with("ForAllValues:");
        let binds = operator.contains("String")
            && !operator.contains("Not")
            && (!is_optional || ["sub", "aud"].contains(&&*claim));
        // All conditions must hold, so of two the one that fixes more counts.
        let fixed =
            |values: &[String]| values.iter().map(|it| it.find('*').unwrap_or(usize::MAX)).min();
        if binds && claims.get(&claim).is_none_or(|other| fixed(other) < fixed(&values)) {
            claims.insert(claim, values);
        }
    }
    claims
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn bound(condition: Value) -> Value {
        let principal =
            json!({"Federated": "arn:aws:iam::111122223333:oidc-provider/id.example/a"});
        let statement = json!({"Effect": "Allow", "Principal": principal, "Action": "sts:*", "Condition": condition});
        json!(trusts(&Policy::of([statement]))[0].claims)
    }

    #[test]
    fn only_a_condition_that_every_token_must_meet_binds_a_claim() {
        let loose = json!({
            "StringNotEquals": {"id.example/a:sub": "x"},
            "ForAllValues:StringEquals": {"id.example/b:sub": "x"},
            "StringEqualsIfExists": {"id.example/a:owner": "x"},
            "Null": {"id.example/a:aud": "false"},
        });
        assert_eq!(bound(loose), json!({}));
        let both = json!({"StringEquals": {"ID.example/a:SUB": "a:b"}, "StringLike": {"id.example/a:sub": "*"}});
        assert_eq!(bound(both), json!({"sub": ["a:b"]}));
    }
}
