//! The policies that keywell writes for a workload's role.

use keywell_model::iam::Policy;
use keywell_model::pattern;
use keywell_model::stack::{PARAMETER_CONTEXT, Stack};
use serde_json::{Map, Value, json};

/// The names of a role's inline policies.
pub(super) const STATED_POLICY: &str = "keywell";
pub(super) const SECRETS_POLICY: &str = "keywell-secrets";
pub(super) const GUARD_POLICY: &str = "keywell-guard";

/// IAM's name for an issuer, in its provider's ARN and in condition keys.
fn provider_name(url: &str) -> &str {
    url.strip_prefix("https://").unwrap_or(url)
}

pub(super) fn provider_arn(stack: &Stack, url: &str) -> String {
    stack.iam_arn(&format!("oidc-provider/{}", provider_name(url)))
}

pub(super) fn trust(stack: &Stack, url: &str, subject: &str, audience: &str) -> Policy {
    let key = |claim| format!("{}:{claim}", provider_name(url));
    let mut condition = json!({"StringEquals": {key("aud"): literal(audience)}});
    if subject.contains('*') {
        condition["StringLike"] = json!({key("sub"): literal(subject).replace('?', "${?}")});
    } else {
        condition["StringEquals"][key("sub")] = literal(subject).into();
    }
    Policy::of([json!({
        "Effect": "Allow",
        "Principal": {"Federated": provider_arn(stack, url)},
        "Action": "sts:AssumeRoleWithWebIdentity",
        "Condition": condition,
    })])
}

/// Whether `current` already trusts every token that a role for `subject` would.
pub(super) fn trust_covers(
    current: &Policy,
    trust: impl Fn(&str) -> Policy,
    subject: &str,
) -> bool {
    let subjects = current.condition_values(":sub");
    subjects.iter().any(|old| pattern::covers(old, subject) && current.includes(&trust(old)))
}

pub(super) fn inline(document: &Map<String, Value>) -> Policy {
    let mut document = document.clone();
    // Without it IAM falls back to the language of 2008.
    document.entry("Version").or_insert_with(|| "2012-10-17".into());
    Policy::from(document)
}

pub(super) fn read_parameters(stack: &Stack, names: &[String]) -> Policy {
    let arns = Vec::from_iter(names.iter().map(|name| stack.parameter_arn(name)));
    Policy::of([
        json!({"Effect": "Allow", "Action": ["ssm:GetParameter", "ssm:GetParameters"], "Resource": arns}),
        // The key may not exist yet, so it is known by what it is asked to decrypt.
        json!({
            "Effect": "Allow", "Action": "kms:Decrypt", "Resource": "*",
            "Condition": {"StringEquals": {PARAMETER_CONTEXT: arns}},
        }),
    ])
}

/// Keeps `${…}` in a user's text from being read as a policy variable.
fn literal(text: &str) -> String {
    text.replace("${", "${$}{")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trusting(subject: &str) -> Policy {
        trust(&Stack::example(), "https://id.example/home", subject, "sts")
    }

    #[test]
    fn only_a_wildcard_brings_string_like() {
        assert!(!trusting("a:b").to_string().contains("StringLike"));
        assert!(
            trusting("a:*").to_string().contains(r#""StringLike":{"id.example/home:sub":"a:*"}"#)
        );
    }

    #[test]
    fn a_subject_stays_text() {
        assert!(trusting("a?${aws:userid}*").to_string().contains("a${?}${$}{aws:userid}*"));
    }

    #[test]
    fn a_tighter_pattern_is_covered() {
        assert!(trust_covers(&trusting("a:*"), trusting, "a:b"));
        assert!(!trust_covers(&trusting("a:b"), trusting, "a:*"));
    }
}
