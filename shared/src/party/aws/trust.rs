//! A role's trust policy.

use std::collections::BTreeSet;

use keywell_model::iam::{Condition, Policy, Statement, WEB_IDENTITY};
use keywell_model::manifest::Claims;
use keywell_model::pattern;
use serde_json::{Value, json};

use super::account::{Account, provider_name};
use super::claims;

const SUSPENDED_SID: &str = "KeywellSuspended";

/// The statement with which a role that keywell does not manage trusts these tokens.
pub fn trust_statement(
    provider_arn: &str,
    subjects: &[String],
    audience: &str,
    claims: &Claims,
) -> Value {
    Principal::of(provider_arn).statement(subjects, &[audience.to_owned()], claims)
}

/// An issuer's OIDC provider, as policies name it.
pub(super) struct Principal {
    pub arn: String,
    /// What begins its condition keys.
    name: String,
}

impl Principal {
    pub(super) fn new(account: &Account, url: &str) -> Self {
        let name = provider_name(url).to_owned();
        Self { arn: account.arn(&format!("oidc-provider/{name}")), name }
    }

    pub(super) fn of(provider_arn: &str) -> Self {
        let (_, name) = provider_arn.split_once(":oidc-provider/").unwrap_or_default();
        Self { arn: provider_arn.to_owned(), name: name.to_owned() }
    }

    /// Whether the statement lets in this provider's tokens, and no one else.
    pub(super) fn is_alone_in(&self, statement: Statement<'_>) -> bool {
        let kinds = statement.0["Principal"].as_object().map_or(0, |kinds| kinds.len());
        statement.allows() && kinds == 1 && statement.principals("Federated") == [&*self.arn]
    }

    pub(super) fn key(&self, claim: &str) -> String {
        format!("{}:{claim}", self.name)
    }

    /// Whatever else a trust policy says, with this it lets none of the provider's tokens in.
    pub(super) fn suspension(&self) -> Value {
        json!({"Sid": SUSPENDED_SID, "Effect": "Deny", "Principal": {"Federated": self.arn}, "Action": WEB_IDENTITY})
    }

    pub(super) fn statement(
        &self,
        subjects: &[String],
        audiences: &[String],
        claims: &Claims,
    ) -> Value {
        let values =
            |texts: Vec<String>| if let [only] = &texts[..] { json!(only) } else { json!(texts) };
        let audiences = values(audiences.iter().map(|it| literal(it)).collect());
        let mut condition = json!({"StringEquals": {self.key("aud"): audiences}});
        let claims = claims.iter().map(|(claim, patterns)| (claim.as_str(), patterns.as_slice()));
        for (claim, patterns) in claims.chain([("sub", subjects)]) {
            let texts = patterns.iter().map(|it| literal(it));
            let (operator, texts) = if patterns.iter().any(|it| it.contains('*')) {
                ("StringLike", texts.map(|it| it.replace('?', "${?}")).collect())
            } else {
                ("StringEquals", texts.collect())
            };
            let quantifier = if claims::is_a_list(claim) { "ForAnyValue:" } else { "" };
            condition[format!("{quantifier}{operator}")][self.key(claim)] = values(texts);
        }
        json!({ "Effect": "Allow",
            "Principal": {"Federated": self.arn},
            "Action": WEB_IDENTITY,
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
        test.key.eq_ignore_ascii_case(&self.key(claim))
            && test.operator.contains("String")
            && !test.operator.contains("Not")
    }
}

pub(super) fn lets_tokens_in(statement: Statement<'_>) -> bool {
    statement.covers(WEB_IDENTITY)
}

/// Whether this is the Deny with which keywell closes a role.
pub fn is_suspension(statement: Statement<'_>) -> bool {
    statement.sid() == Some(SUSPENDED_SID) && !statement.allows()
}

/// Whether `current` already lets in every caller that `desired` does. In doubt it does not.
pub(super) fn covers(current: &Policy, desired: &Policy) -> bool {
    let is_covered = |new| current.statements().any(|old| is_narrower(new, old));
    current.denies().all(|deny| desired.has(deny))
        && desired.statements().filter(|it| it.allows()).all(is_covered)
}

/// `new`, cut to what `old` lets in too. A test of `old`'s that they share no value of stays.
pub(super) fn common(old: Statement<'_>, new: Statement<'_>) -> Value {
    let cut = new.conditions().filter_map(|new| {
        let mut rivals = old.conditions().filter(|old| old.key == new.key).peekable();
        if rivals.peek().is_none() {
            return Some(new);
        }
        rivals.find_map(|old| within(&new, &old)).map(|values| Condition { values, ..new })
    });
    let cut = Vec::from_iter(cut);
    let is_replaced = |old: &Condition<'_>| cut.iter().any(|new| within(new, old).is_some());
    let mut common = new.0.clone();
    common["Condition"] = json!({});
    for test in old.conditions().filter(|old| !is_replaced(old)).chain(cut.iter().cloned()) {
        common["Condition"][test.operator][test.key] = test.values.into();
    }
    common
}

/// Those values of `new` that let in nothing more than `old` does, if there are any.
fn within(new: &Condition<'_>, old: &Condition<'_>) -> Option<Vec<String>> {
    let [old_test, new_test] = [old, new].map(|it| it.operator.trim_start_matches("ForAnyValue:"));
    let fits: fn(&str, &str) -> bool = match (old_test, new_test) {
        _ if new.key != old.key => return None,
        ("StringLike", "StringLike" | "StringEquals") => pattern::covers,
        ("StringEquals", "StringEquals") => |old, new| old == new,
        ("StringEquals", "StringLike") => |old, new| old == new && !new.contains(['*', '?']),
        _ => return None,
    };
    let values = new.values.iter().filter(|new| old.values.iter().any(|old| fits(old, new)));
    Some(Vec::from_iter(values.cloned())).filter(|values| !values.is_empty())
}

/// Whether `new` is `old` with conditions that are no looser.
fn is_narrower(new: Statement<'_>, old: Statement<'_>) -> bool {
    let unconditional = |statement: Statement<'_>| {
        let mut bare = statement.0.clone();
        bare["Condition"] = json!({});
        Statement(&bare).hash()
    };
    let implies = |new: &Condition<'_>, old: &Condition<'_>| {
        new == old || within(new, old) == Some(new.values.clone())
    };
    old.allows()
        && unconditional(old) == unconditional(new)
        && old.conditions().all(|old| new.conditions().any(|new| implies(&new, &old)))
}

/// Keeps `${…}` in a user's text from being read as a policy variable.
fn literal(text: &str) -> String {
    text.replace("${", "${$}{")
}

#[cfg(test)]
impl Principal {
    pub(super) fn plain(&self, subject: &str, audience: &str) -> Value {
        self.statement(&[subject.to_owned()], &[audience.to_owned()], &Claims::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn principal() -> Principal {
        Principal::of("arn:aws:iam::111122223333:oidc-provider/id.example/home")
    }

    fn trusting(subject: &str) -> Policy {
        Policy::of([principal().plain(subject, "sts")])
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
        assert!(covers(&trusting("a:*"), &trusting("a:b")));
        assert!(!covers(&trusting("a:b"), &trusting("a:*")));
        let literally = Policy::parse(&trusting("a:b").to_string().replace("a:b", "a:*")).unwrap();
        assert!(!covers(&literally, &trusting("a:*")));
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
            let mut statement = principal().plain("a", "sts");
            statement["Condition"] = condition.clone();
            assert_eq!(
                principal().could_use(&Policy::of([statement]), "ci"),
                could_use,
                "{condition}"
            );
        }
    }
}
