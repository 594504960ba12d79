//! Evaluates a role's trust policy for a token, as IAM would, and says why it refuses.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use wildmatch::WildMatch;

use super::condition::{self, Verdict};
use crate::doctor::check::Check;
use crate::doctor::difference::{aside, nearest, quote, quote_all};
use crate::doctor::token::Token;

const NAME: &str = "trust-policy";
const WEB_IDENTITY: &str = "sts:AssumeRoleWithWebIdentity";
const SESSION_TAGS_CLAIM: &str = "https://aws.amazon.com/tags";

#[derive(Debug)]
pub(super) struct TrustPolicy(Vec<Statement>);

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Statement {
    sid: String,
    effect: String,
    principal: Value,
    action: Value,
    not_action: Option<Value>,
    /// Values by operator and key.
    condition: BTreeMap<String, BTreeMap<String, Value>>,
    /// How messages name it.
    #[serde(skip)]
    label: String,
}

/// A token on its way to a role.
pub(super) struct Attempt<'a> {
    pub token: &'a Token,
    /// The issuer without `https://`: the start of its condition keys.
    pub provider: &'a str,
    pub provider_arn: &'a str,
}

impl TrustPolicy {
    pub(super) fn parse(json: &str) -> serde_json::Result<Self> {
        let document: Value = serde_json::from_str(json)?;
        let statements = items(&document["Statement"]).iter().zip(1..).map(|(json, number)| {
            let statement = Statement::deserialize(json)?;
            let label = match statement.sid.as_str() {
                "" => format!("statement {number}"),
                sid => format!("statement {}", quote(sid)),
            };
            Ok(Statement { label, ..statement })
        });
        statements.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn judge(&self, attempt: &Attempt) -> Vec<Check> {
        let mut checks = self.judge_action(attempt, WEB_IDENTITY);
        if attempt.token.claim(SESSION_TAGS_CLAIM).is_some() && checks.iter().all(Check::is_ok) {
            let tagging = self.judge_action(attempt, "sts:TagSession");
            checks.extend(tagging.into_iter().filter(|check| !check.is_ok()));
        }
        checks
    }

    /// Whether a session of the role may call `sts:AssumeRole` on the same role.
    pub(super) fn trusts_itself(&self, role_arn: &str, account: &str) -> bool {
        let root = format!(":{account}:root");
        let is_self =
            |arn: &String| ["*", role_arn, account].contains(&&**arn) || arn.ends_with(&root);
        self.with_effect("Allow").any(|statement| {
            statement.covers("sts:AssumeRole") && statement.principals("AWS").iter().any(is_self)
        })
    }

    fn judge_action(&self, attempt: &Attempt, action: &str) -> Vec<Check> {
        let applies = |statement: &&Statement| statement.names(attempt) && statement.covers(action);
        let allows = self.with_effect("Allow").filter(applies).map(|allow| allow.allow(attempt));
        // The statement that comes closest is the one that was meant.
        let closest = allows.min_by_key(|checks| {
            let failures = checks.iter().filter(|check| !check.is_ok()).count();
            (failures, checks.len())
        });
        let denials =
            self.with_effect("Deny").filter(applies).filter_map(|deny| deny.deny(attempt));
        denials.chain(closest.unwrap_or_else(|| vec![self.no_statement(attempt, action)])).collect()
    }

    fn no_statement(&self, attempt: &Attempt, action: &str) -> Check {
        if let Some(statement) = self.with_effect("Allow").find(|allow| allow.names(attempt)) {
            let (label, allowed) = (&statement.label, quote_all(strings(&statement.action)));
            let message = format!(
                "{label} names the provider, but its Action ({allowed}) leaves out `{action}`"
            );
            return Check::fail(NAME, message, format!("add {action} to its Action"));
        }
        let arn = attempt.provider_arn;
        let federated: Vec<_> =
            self.with_effect("Allow").flat_map(|allow| allow.principals("Federated")).collect();
        let found = match nearest(arn, &federated) {
            Some(other) => format!("the nearest is {}{}", quote(other), aside(arn, other)),
            None => "it has no Federated principal".to_owned(),
        };
        Check::fail(
            NAME,
            format!("the trust policy does not allow the principal {}: {found}", quote(arn)),
            format!("allow {action} for \"Principal\": {{\"Federated\": \"{arn}\"}}"),
        )
    }

    fn with_effect(&self, effect: &str) -> impl Iterator<Item = &Statement> {
        self.0.iter().filter(move |statement| statement.effect == effect)
    }
}

impl Statement {
    fn allow(&self, attempt: &Attempt) -> Vec<Check> {
        let label = &self.label;
        let mut checks = Vec::new();
        for (condition, verdict) in self.verdicts(attempt) {
            match verdict {
                Verdict::Holds => {}
                Verdict::Fails { why, fix } => {
                    checks.push(Check::fail(
                        NAME,
                        format!("{label}: {condition} fails: {why}"),
                        fix,
                    ));
                }
                Verdict::Unknown => checks.push(Check::warn(
                    NAME,
                    format!("{label}: {condition} depends on more than the token"),
                    "if the exchange is refused, check that condition by hand",
                )),
            }
        }
        if checks.is_empty() {
            checks.push(Check::pass(NAME, format!("{label} allows this token")));
        }
        let mut keys = self.condition.values().flat_map(BTreeMap::keys);
        if keys.all(|key| key.ends_with(":aud")) && checks.iter().all(Check::is_ok) {
            checks.push(Check::warn(
                NAME,
                format!("{label} does not test the subject, so every workload of the issuer gets this role"),
                format!("add a condition on {}:sub", attempt.provider),
            ));
        }
        checks
    }

    fn deny(&self, attempt: &Attempt) -> Option<Check> {
        let (conditions, verdicts): (Vec<_>, Vec<_>) = self.verdicts(attempt).unzip();
        if verdicts.iter().any(|verdict| matches!(verdict, Verdict::Fails { .. })) {
            return None;
        }
        let when = if conditions.is_empty() {
            "always".to_owned()
        } else {
            format!("through {}", conditions.join(" and "))
        };
        let hint = "an explicit Deny wins over every Allow: narrow it or remove it";
        Some(if verdicts.contains(&Verdict::Unknown) {
            Check::warn(NAME, format!("{} may deny this token, {when}", self.label), hint)
        } else {
            Check::fail(
                NAME,
                format!("{} is a Deny that matches this token, {when}", self.label),
                hint,
            )
        })
    }

    fn verdicts(&self, attempt: &Attempt) -> impl Iterator<Item = (String, Verdict)> {
        self.condition.iter().flat_map(move |(operator, keys)| {
            keys.iter().map(move |(key, values)| {
                let verdict = condition::evaluate(operator, key, &strings(values), attempt);
                (format!("{} on {}", quote(operator), quote(key)), verdict)
            })
        })
    }

    fn names(&self, attempt: &Attempt) -> bool {
        let is_anyone =
            self.principal == "*" || self.principals("AWS").iter().any(|arn| arn == "*");
        let is_provider = |name: &String| {
            name == attempt.provider_arn || (name == attempt.provider && super::is_built_in(name))
        };
        is_anyone || self.principals("Federated").iter().any(is_provider)
    }

    fn covers(&self, action: &str) -> bool {
        let lists = |patterns: &Value| {
            strings(patterns)
                .iter()
                .any(|pattern| WildMatch::new_case_insensitive(pattern).matches(action))
        };
        self.not_action.as_ref().map_or_else(|| lists(&self.action), |except| !lists(except))
    }

    fn principals(&self, kind: &str) -> Vec<String> {
        strings(&self.principal[kind])
    }
}

/// In a policy, one value stands for a list of one.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

fn strings(value: &Value) -> Vec<String> {
    let text = |item: &Value| item.as_str().map_or_else(|| item.to_string(), str::to_owned);
    items(value).iter().map(text).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::doctor::fixtures::{SUBJECT, changed, findings, token};

    const ARN: &str = "arn:aws:iam::111122223333:oidc-provider/id.example/home";
    const SUB: &str = "id.example/home:sub";

    fn statement(changes: Value) -> Value {
        let sound = json!({
            "Effect": "Allow",
            "Principal": {"Federated": ARN},
            "Action": WEB_IDENTITY,
            "Condition": {"StringEquals": {SUB: SUBJECT}},
        });
        changed(sound, changes)
    }

    fn judge(statements: Value, claims: Value) -> String {
        let policy = TrustPolicy::parse(&json!({"Statement": statements}).to_string()).unwrap();
        let attempt =
            Attempt { token: &token(claims), provider: "id.example/home", provider_arn: ARN };
        findings(policy.judge(&attempt))
    }

    #[test]
    fn policies_that_allow() {
        let other = json!({"StringEquals": {SUB: "other"}});
        for statements in [
            statement(json!({})),
            statement(json!({"Action": ["STS:Assume*"], "Principal": {"Federated": ["x", ARN]}})),
            statement(json!({"Action": null, "NotAction": "sts:AssumeRole"})),
            json!([statement(json!({"Condition": other})), statement(json!({}))]),
            json!([statement(json!({})), statement(json!({"Effect": "Deny", "Condition": other}))]),
        ] {
            assert_eq!(judge(statements.clone(), json!({})), "", "{statements}");
        }
    }

    #[test]
    fn policies_that_refuse_or_trust_too_much() {
        let deny = |condition: Value| {
            let deny =
                json!({"Sid": "Fence", "Effect": "Deny", "Principal": "*", "Condition": condition});
            json!([statement(json!({})), statement(deny)])
        };
        let mut verdicts = [
            statement(json!({"Action": "sts:AssumeRole"})),
            statement(json!({"Principal": {"AWS": ARN}})),
            statement(json!({"Principal": {"Federated": ARN.replace("1111", "9999")}})),
            statement(
                json!({"Principal": {"Federated": ARN.replace("provider/", "provider/https://")}}),
            ),
            statement(json!({"Condition": {}})),
            statement(json!({"Condition": {"IpAddress": {"aws:SourceIp": "192.0.2.0/24"}}})),
            deny(json!({})),
            deny(json!({"StringNotLike": {SUB: "system:serviceaccount:apps:*"}})),
            deny(json!({"Bool": {"aws:SecureTransport": false}})),
        ]
        .map(|statements| judge(statements, json!({})))
        .to_vec();
        verdicts.push(judge(statement(json!({})), json!({SESSION_TAGS_CLAIM: {}})));
        insta::assert_snapshot!(verdicts.join("\n"));
    }

    #[test]
    fn a_role_trusts_itself_only_when_it_says_so() {
        const ROLE: &str = "arn:aws:iam::111122223333:role/app";
        for (principal, trusts) in [
            (json!({"Federated": ARN}), false),
            (json!({"AWS": "arn:aws:iam::999922223333:root"}), false),
            (json!({"AWS": "arn:aws:iam::111122223333:root"}), true),
            (json!({"AWS": [ROLE]}), true),
        ] {
            let only = statement(json!({"Principal": principal, "Action": "sts:AssumeRole"}));
            let policy = TrustPolicy::parse(&json!({"Statement": only}).to_string()).unwrap();
            assert_eq!(policy.trusts_itself(ROLE, "111122223333"), trusts, "{principal}");
        }
    }
}
