//! IAM policy documents, compared by what they mean rather than how they are written.

use std::collections::BTreeSet;
use std::fmt;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use wildmatch::WildMatch;

use crate::hash::short_hash;
use crate::json::one_or_many;

pub const WEB_IDENTITY: &str = "sts:AssumeRoleWithWebIdentity";

pub fn is_account_id(text: &str) -> bool {
    text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The partition that a Region lies in.
pub fn partition_of(region: &str) -> &'static str {
    let others = [("cn-", "aws-cn"), ("us-gov-", "aws-us-gov"), ("eusc-", "aws-eusc")];
    others
        .iter()
        .find(|(prefix, _)| region.starts_with(prefix))
        .map_or("aws", |(_, partition)| partition)
}

/// Keeps the document as it was written. Equality ignores order, and the other differences that
/// AWS brings in when it stores one.
#[derive(Debug, Clone, Default)]
pub struct Policy(Map<String, Value>);

impl Policy {
    pub fn of(statements: impl IntoIterator<Item = Value>) -> Self {
        Self(Map::from_iter([("Version".to_owned(), "2012-10-17".into())])).with(statements)
    }

    /// The same document with other statements.
    pub fn with(mut self, statements: impl IntoIterator<Item = Value>) -> Self {
        self.0.insert("Statement".to_owned(), statements.into_iter().collect());
        self
    }

    pub fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().map(Self)
    }

    /// Parses a document as IAM returns it, percent-encoded.
    pub fn decode(encoded: &str) -> Option<Self> {
        Self::parse(&percent_decode_str(encoded).decode_utf8_lossy())
    }

    pub fn statements(&self) -> impl Iterator<Item = Statement<'_>> {
        self.0.get("Statement").into_iter().flat_map(one_or_many).map(Statement)
    }

    /// Whether this allows all that `other` does, going by whole statements.
    pub fn includes(&self, other: &Self) -> bool {
        let (own, others) = (self.meaning(), other.meaning());
        other.statements().all(|theirs| !theirs.allows() || own.contains(&theirs.meaning()))
            && self.statements().all(|ours| ours.allows() || others.contains(&ours.meaning()))
    }

    pub fn denies(&self) -> impl Iterator<Item = Statement<'_>> {
        self.statements().filter(|statement| !statement.allows())
    }

    /// Whether this denies something, and allows nothing.
    pub fn only_denies(&self) -> bool {
        self.denies().next().is_some() && !self.statements().any(Statement::allows)
    }

    pub fn has(&self, statement: Statement<'_>) -> bool {
        let meaning = statement.meaning();
        self.statements().any(|own| own.meaning() == meaning)
    }

    /// The values of all condition keys that end in `suffix`.
    pub fn condition_values(&self, suffix: &str) -> Vec<String> {
        let conditions = self.statements().flat_map(Statement::conditions);
        conditions.filter(|test| test.key.ends_with(suffix)).flat_map(|test| test.values).collect()
    }

    fn meaning(&self) -> BTreeSet<String> {
        self.statements().map(Statement::meaning).collect()
    }
}

impl From<Map<String, Value>> for Policy {
    fn from(document: Map<String, Value>) -> Self {
        Self(document)
    }
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        self.meaning() == other.meaning()
    }
}

/// Compact JSON; nothing at all for the default, which stands for no policy. IAM has been seen to
/// refuse a lone statement that comes before `Version`.
impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        f.write_str("{")?;
        for name in ["Version", "Id"] {
            if let Some(value) = self.0.get(name) {
                write!(f, "\"{name}\":{value},")?;
            }
        }
        write!(f, "\"Statement\":{}}}", Value::from_iter(self.statements().map(|it| it.0.clone())))
    }
}

/// One statement of a policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Statement<'a>(pub &'a Value);

/// One key under one operator of a statement's `Condition`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition<'a> {
    pub operator: &'a str,
    pub key: &'a str,
    pub values: Vec<String>,
}

impl<'a> Statement<'a> {
    pub fn sid(self) -> Option<&'a str> {
        self.0["Sid"].as_str().filter(|sid| !sid.is_empty())
    }

    pub fn allows(self) -> bool {
        strings(&self.0["Effect"]) == ["Allow"]
    }

    /// The values of a member such as `Action` or `Resource`.
    pub fn values(self, member: &str) -> Vec<String> {
        strings(&self.0[member])
    }

    /// The principals of a kind such as `AWS` or `Federated`.
    pub fn principals(self, kind: &str) -> Vec<String> {
        strings(&self.0["Principal"][kind])
    }

    pub fn names_anyone(self) -> bool {
        self.0["Principal"] == "*" || self.principals("AWS").iter().any(|who| who == "*")
    }

    /// Whether `Action` or `NotAction` takes in `action`.
    pub fn covers(self, action: &str) -> bool {
        let lists = |member| {
            let patterns = self.values(member);
            patterns.iter().any(|pattern| WildMatch::new_case_insensitive(pattern).matches(action))
        };
        if self.0.get("NotAction").is_some() { !lists("NotAction") } else { lists("Action") }
    }

    pub fn conditions(self) -> impl Iterator<Item = Condition<'a>> {
        let members = |value: &'a Value| value.as_object().into_iter().flatten();
        members(&self.0["Condition"]).flat_map(move |(operator, keys)| {
            members(keys).map(|(key, values)| Condition { operator, key, values: strings(values) })
        })
    }

    /// The same for statements that mean the same.
    pub fn hash(self) -> String {
        short_hash(&self.meaning(), 16)
    }

    fn meaning(self) -> String {
        normalise(self.0).to_string()
    }
}

fn strings(value: &Value) -> Vec<String> {
    let text = |leaf: &Value| leaf.as_str().map_or_else(|| leaf.to_string(), str::to_owned);
    one_or_many(value).iter().map(text).collect()
}

/// Turns every leaf into a sorted list of strings, and drops what says nothing.
fn normalise(value: &Value) -> Value {
    let Value::Object(members) = value else {
        return BTreeSet::from_iter(strings(value)).into_iter().collect();
    };
    let members = members.iter().filter_map(|(name, value)| match (name.as_str(), value) {
        ("Sid", sid) if sid == "" => None,
        ("Condition", Value::Object(tests)) if tests.is_empty() => None,
        ("Principal", anyone) if anyone == "*" => {
            Some((name.clone(), serde_json::json!({"AWS": ["*"]})))
        }
        _ => Some((name.clone(), normalise(value))),
    });
    let mut members: Map<_, _> = members.collect();
    members.sort_keys();
    Value::Object(members)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(statements: &str) -> Policy {
        Policy::parse(&format!(r#"{{"Statement": {statements}}}"#)).unwrap()
    }

    #[test]
    fn order_and_normalised_forms_are_no_difference() {
        let written = r#"{"Effect":"Allow","Principal":"*","Action":["b","a"],"Resource":["r"],"Condition":{"Bool":{"k":true}}}"#;
        let stored = r#"[{"Sid":"","Resource":"r","Action":["a","b"],"Principal":{"AWS":"*"},"Effect":"Allow","Condition":{"Bool":{"k":"true"}}}]"#;
        assert_eq!(policy(written), policy(stored));
        assert_ne!(policy(written), policy(&stored.replace("\"r\"", "\"*\"")));
    }

    #[test]
    fn dropping_an_allow_narrows_and_dropping_a_deny_widens() {
        let [a, b, deny] = [("Allow", "a"), ("Allow", "b"), ("Deny", "c")]
            .map(|(effect, action)| format!(r#"{{"Effect":"{effect}","Action":"{action}"}}"#));
        assert!(policy(&format!("[{a},{b}]")).includes(&policy(&a)));
        assert!(!policy(&a).includes(&policy(&format!("[{a},{b}]"))));
        assert!(!policy(&format!("[{a},{deny}]")).includes(&policy(&a)));
    }
}
