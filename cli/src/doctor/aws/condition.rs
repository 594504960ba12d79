//! One condition of a trust policy.

use wildmatch::WildMatch;

use crate::doctor::difference::{aside, nearest, quote, quote_all, wider_pattern};
use crate::doctor::token::Token;

/// A token on its way to a role.
pub(super) struct Attempt<'a> {
    pub token: &'a Token,
    /// The issuer without `https://`: the start of its condition keys.
    pub provider: &'a str,
    pub provider_arn: &'a str,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Holds,
    Fails {
        why: String,
        fix: String,
    },
    /// It turns on something that a token does not show, such as the caller's address.
    Unknown,
}

pub(super) fn evaluate(operator: &str, key: &str, wanted: &[String], attempt: &Attempt) -> Verdict {
    let Some(operator) = Operator::parse(operator) else {
        return Verdict::Unknown;
    };
    if wanted.iter().any(|value| value.contains("${")) {
        return Verdict::Unknown;
    }
    match look_up(key, attempt) {
        Ok(actual) if operator.holds(&actual, wanted) => Verdict::Holds,
        Ok(actual) => mismatch(operator, &actual, wanted),
        // Some operators hold for a key that is absent.
        Err(Verdict::Fails { .. }) if operator.holds(&[], wanted) => Verdict::Holds,
        Err(verdict) => verdict,
    }
}

#[derive(Debug, Clone, Copy)]
struct Operator {
    test: Test,
    negated: bool,
    /// Whether every one of the request's values must pass, or one is enough.
    for_all: bool,
    if_exists: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString)]
enum Test {
    StringEquals,
    StringEqualsIgnoreCase,
    StringLike,
    Null,
}

impl Operator {
    fn parse(name: &str) -> Option<Self> {
        let (quantifier, name) = name.split_once(':').unwrap_or(("", name));
        let base = name.strip_suffix("IfExists").unwrap_or(name);
        let negated = base.contains("Not");
        let test = base.replacen("Not", "", 1).parse().ok()?;
        let for_all = match quantifier {
            "ForAllValues" => true,
            "ForAnyValue" => false,
            // A plain negation is the opposite of "some value matches".
            "" => negated,
            _ => return None,
        };
        Some(Self { test, negated, for_all, if_exists: base != name })
    }

    /// `actual` is empty for a key that the request lacks.
    fn holds(self, actual: &[&str], wanted: &[String]) -> bool {
        let matches = |value: &str, wanted: &str| match self.test {
            Test::StringEquals => value == wanted,
            Test::StringEqualsIgnoreCase | Test::Null => {
                value.to_lowercase() == wanted.to_lowercase()
            }
            Test::StringLike => WildMatch::new(wanted).matches(value),
        };
        let passes =
            |value: &&str| wanted.iter().any(|wanted| matches(value, wanted)) != self.negated;
        match self.test {
            Test::Null => passes(&if actual.is_empty() { "true" } else { "false" }),
            _ if self.if_exists && actual.is_empty() => true,
            _ if self.for_all => actual.iter().all(passes),
            _ => actual.iter().any(passes),
        }
    }
}

/// What STS puts under a condition key, or else the verdict on a test that needs a value there.
/// Keys are compared without regard to case.
fn look_up<'a>(key: &str, attempt: &Attempt<'a>) -> Result<Vec<&'a str>, Verdict> {
    let Attempt { token, provider, .. } = *attempt;
    let (prefix, claim) = key.rsplit_once(':').unwrap_or(("", key));
    let claim = claim.to_lowercase();
    if !prefix.eq_ignore_ascii_case(provider) {
        let service = key.split(':').next().unwrap_or_default().to_lowercase();
        if matches!(service.as_str(), "aws" | "sts" | "iam") {
            return Err(Verdict::Unknown);
        }
        let why = match service.as_str() {
            "arn" => "the key is written as the provider's ARN, so STS never sets it".to_owned(),
            "https" | "http" => "the key has a scheme, so STS never sets it".to_owned(),
            _ => {
                let (issuer, how) = (quote(provider), aside(prefix, provider));
                format!("the key does not start with the token's issuer {issuer}{how}")
            }
        };
        return Err(Verdict::Fails { why, fix: format!("write the key as {provider}:{claim}") });
    }
    let fix = format!("test {provider}:sub and {provider}:aud");
    let has_azp = token.text("azp").is_some();
    let values = match claim.as_str() {
        "aud" if has_azp => token.texts("azp"),
        "oaud" if has_azp => token.texts("aud"),
        "sub" | "aud" | "amr" | "email" => token.texts(&claim),
        "oaud" => return Err(Verdict::Unknown),
        _ if has_keys_of_its_own(provider) => return Err(Verdict::Unknown),
        _ => {
            let why = format!(
                "STS makes no condition key of {}, only of sub, aud, oaud, amr and email",
                quote(&claim)
            );
            return Err(Verdict::Fails { why, fix });
        }
    };
    if values.is_empty() {
        let why = format!("the token has no {} claim", quote(&claim));
        return Err(Verdict::Fails { why, fix });
    }
    Ok(values)
}

/// AWS makes further keys for some well-known issuers, and adds to them.
fn has_keys_of_its_own(provider: &str) -> bool {
    const DOMAINS: [&str; 8] = [
        "accounts.google.com",
        "buildkite.com",
        "circleci.com",
        "cognito-identity.amazonaws.com",
        "ghe.com",
        "githubusercontent.com",
        "gitlab.com",
        "oraclecloud.com",
    ];
    let host = provider.split(['/', ':']).next().unwrap_or_default();
    DOMAINS.iter().any(|domain| host.ends_with(domain))
}

fn mismatch(operator: Operator, actual: &[&str], wanted: &[String]) -> Verdict {
    let (has, listed) = (quote_all(actual), quote_all(wanted));
    let value = actual.first().copied().unwrap_or_default();
    let closest = nearest(value, wanted).unwrap_or_default();
    let mut why = format!("it wants {listed}, and the token has {has}");
    let fix = if operator.test == Test::Null {
        why = format!("it wants no such claim, and the token has {has}");
        "remove the condition"
    } else if operator.negated {
        why = format!("it rules out {listed}, and the token has {has}");
        "narrow what the condition rules out"
    } else if (Operator { test: Test::StringLike, ..operator }).holds(actual, wanted) {
        "StringEquals takes `*` and `?` literally: use StringLike"
    } else if let Some(pattern) = wider_pattern(closest, value) {
        &format!("if the name's ending is generated, use StringLike with {}", quote(&pattern))
    } else {
        why += &aside(closest, value);
        "correct the condition, or give the workload a token that meets it"
    };
    Verdict::Fails { why, fix: fix.to_owned() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::doctor::fixtures::token;

    fn verdict(operator: &str, key: &str, wanted: &[&str]) -> Verdict {
        let token = token(json!({"amr": ["a", "b"], "aud": "api", "azp": "app", "ref": "main"}));
        let attempt = Attempt { token: &token, provider: "id.example/home", provider_arn: "" };
        let wanted: Vec<_> = wanted.iter().map(ToString::to_string).collect();
        evaluate(operator, &key.replace('@', "id.example/home:"), &wanted, &attempt)
    }

    #[test]
    fn operators_follow_iam() {
        for (operator, key, wanted, holds) in [
            ("StringEquals", "@aud", &["x", "app"][..], Some(true)),
            ("StringEquals", "@aud", &["api"], Some(false)),
            ("StringEquals", "@oaud", &["api"], Some(true)),
            ("StringEquals", "ID.example/home:AUD", &["app"], Some(true)),
            ("StringEquals", "@aud", &["APP"], Some(false)),
            ("StringEqualsIgnoreCase", "@aud", &["APP"], Some(true)),
            ("StringNotEqualsIgnoreCase", "@aud", &["APP"], Some(false)),
            ("StringLike", "@aud", &["a?p"], Some(true)),
            ("StringNotLike", "@aud", &["x", "a*"], Some(false)),
            ("StringNotEquals", "@missing", &["x"], Some(true)),
            ("StringEquals", "@missing", &["x"], Some(false)),
            ("StringEqualsIfExists", "@missing", &["x"], Some(true)),
            ("StringEqualsIfExists", "@aud", &["x"], Some(false)),
            ("ForAnyValue:StringEquals", "@amr", &["a"], Some(true)),
            ("ForAllValues:StringEquals", "@amr", &["a"], Some(false)),
            ("ForAllValues:StringEquals", "@amr", &["a", "b", "c"], Some(true)),
            ("ForAllValues:StringEquals", "@missing", &["a"], Some(true)),
            ("ForAnyValue:StringNotEquals", "@amr", &["a"], Some(true)),
            ("ForAnyValue:StringNotEquals", "@missing", &["a"], Some(false)),
            ("ForAllValues:StringNotEquals", "@amr", &["a"], Some(false)),
            ("Null", "@sub", &["false"], Some(true)),
            ("Null", "@sub", &["true"], Some(false)),
            ("Null", "@missing", &["false"], Some(false)),
            ("StringEquals", "@ref", &["main"], Some(false)),
            ("StringEquals", "@sub", &["${aws:username}"], None),
            ("StringEquals", "sts:RoleSessionName", &["x"], None),
            ("DateLessThan", "aws:CurrentTime", &["2030-01-01"], None),
        ] {
            let verdict = verdict(operator, key, wanted);
            let known = (verdict != Verdict::Unknown).then_some(verdict == Verdict::Holds);
            assert_eq!(known, holds, "{operator} {key} {wanted:?}");
        }
    }

    #[test]
    fn a_failure_has_its_cause_and_fix() {
        let verdicts = [
            ("@sub", "system:serviceaccount:crossplane:provider-*"),
            ("@sub", "system:serviceaccount:crossplane:provider-terraform"),
            ("@sub", "system:serviceaccounts:crossplane:provider-terraform-bb61cbfc5270"),
            ("https://@sub", "x"),
            ("arn:aws:iam::111122223333:oidc-provider/@sub", "x"),
            ("id.example/home/:sub", "x"),
            ("@subject", "x"),
        ]
        .map(|(key, wanted)| verdict("StringEquals", key, &[wanted]));
        insta::assert_debug_snapshot!(verdicts);
    }
}
