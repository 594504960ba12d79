//! A role's trust policy.

use std::collections::BTreeSet;

use keywell_model::iam::{Condition, Policy, Statement};
use keywell_model::pattern;
use keywell_model::stack::Stack;
use serde_json::{Value, json};

const ASSUME: &str = "sts:AssumeRoleWithWebIdentity";

/// An issuer's OIDC provider, as policies name it.
pub(super) struct Principal {
    pub arn: String,
    /// What begins its condition keys.
    name: String,
}

impl Principal {
    pub(super) fn new(stack: &Stack, url: &str) -> Self {
        let name = url.strip_prefix("https://").unwrap_or(url).to_owned();
        Self { arn: stack.iam_arn(&format!("oidc-provider/{name}")), name }
    }

    /// Whether the statement lets in this provider's tokens, and no one else.
    pub(super) fn is_alone_in(&self, statement: Statement<'_>) -> bool {
        let kinds = statement.0["Principal"].as_object().map_or(0, |kinds| kinds.len());
        statement.allows() && kinds == 1 && statement.principals("Federated") == [&*self.arn]
    }

    pub(super) fn statement(&self, subject: &str, audiences: &[String]) -> Value {
        let key = |claim| format!("{}:{claim}", self.name);
        let audiences = match audiences {
            [only] => json!(literal(only)),
            several => several.iter().map(|audience| literal(audience)).collect(),
        };
        let mut condition = json!({"StringEquals": {key("aud"): audiences}});
        if subject.contains('*') {
            condition["StringLike"] = json!({key("sub"): literal(subject).replace('?', "${?}")});
        } else {
            condition["StringEquals"][key("sub")] = literal(subject).into();
        }
        json!({
            "Effect": "Allow",
            "Principal": {"Federated": self.arn},
            "Action": ASSUME,
            "Condition": condition,
        })
    }

    /// The tests in a statement besides those for the subject and the audience. Each restricts.
    pub(super) fn further_tests<'a>(
        &self,
        statement: Statement<'a>,
    ) -> impl Iterator<Item = Condition<'a>> {
        statement
            .conditions()
            .filter(|test| !self.selects(test, "sub") && !self.selects(test, "aud"))
    }

    /// The subjects and the audiences that a statement lets in.
    pub(super) fn selection(&self, statement: Statement<'_>) -> [BTreeSet<String>; 2] {
        ["sub", "aud"].map(|claim| {
            let tests = statement.conditions().filter(|test| self.selects(test, claim));
            tests.flat_map(|test| test.values).collect()
        })
    }

    /// The audiences that a policy names in full.
    pub(super) fn audiences(&self, policy: &Policy) -> Vec<String> {
        let tests =
            policy.statements().filter(|&it| self.is_alone_in(it)).flat_map(Statement::conditions);
        let values = tests.filter(|test| self.selects(test, "aud")).flat_map(|test| test.values);
        let mut audiences = Vec::from_iter(values.filter(|it| !it.contains(['*', '?', '$'])));
        audiences.sort();
        audiences.dedup();
        audiences
    }

    /// Whether a token with this audience might get past `policy`. In doubt it might.
    pub(super) fn could_use(&self, policy: &Policy, audience: &str) -> bool {
        let may_match = |value: &String| {
            value.contains(['?', '$'])
                || pattern::matches(&value.to_lowercase(), &audience.to_lowercase())
        };
        policy
            .statements()
            .filter(|it| it.allows() && it.principals("Federated").contains(&self.arn))
            .any(|it| {
                it.conditions()
                    .all(|test| !self.selects(&test, "aud") || test.values.iter().any(may_match))
            })
    }

    /// Whether the test lists the values that a claim may have.
    fn selects(&self, test: &Condition<'_>, claim: &str) -> bool {
        test.key.eq_ignore_ascii_case(&format!("{}:{claim}", self.name))
            && test.operator.contains("String")
            && !test.operator.contains("Not")
    }
}

pub(super) fn lets_tokens_in(statement: Statement<'_>) -> bool {
    statement.covers(ASSUME)
}

/// Whether `current` already trusts every token that a role for `subject` would.
pub(super) fn covers(current: &Policy, trust: impl Fn(&str) -> Policy, subject: &str) -> bool {
    let subjects = current.condition_values(":sub");
    subjects.iter().any(|old| pattern::covers(old, subject) && current.includes(&trust(old)))
}

/// Keeps `${…}` in a user's text from being read as a policy variable.
fn literal(text: &str) -> String {
    text.replace("${", "${$}{")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn principal() -> Principal {
        Principal::new(&Stack::example(), "https://id.example/home")
    }

    fn trusting(subject: &str) -> Policy {
        Policy::of([principal().statement(subject, &["sts".to_owned()])])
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
        assert!(covers(&trusting("a:*"), trusting, "a:b"));
        assert!(!covers(&trusting("a:b"), trusting, "a:*"));
    }

    #[test]
    fn only_a_test_that_lists_other_audiences_rules_one_out() {
        let key = "id.example/home:aud";
        for (condition, could_use) in [
            (json!({"StringEquals": {key: "other"}}), false),
            (json!({"ForAnyValue:StringLike": {key: ["x", "ot*"]}}), false),
            (json!({"StringEquals": {key: ["other", "ci"]}}), true),
            (json!({"StringLike": {key: "c*"}}), true),
            (json!({"StringNotEquals": {key: "other"}}), true),
            (json!({}), true),
        ] {
            let mut statement = principal().statement("a", &[]);
            statement["Condition"] = condition.clone();
            assert_eq!(
                principal().could_use(&Policy::of([statement]), "ci"),
                could_use,
                "{condition}"
            );
        }
    }
}
