//! IAM policy documents, compared by what they mean rather than how they are written.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Map, Value};

/// Keeps the document as it was written. Equality ignores order, and the other differences that
/// AWS brings in when it stores one.
#[derive(Debug, Clone, Default)]
pub(crate) struct Policy(Map<String, Value>);

impl Policy {
    pub(crate) fn of(statements: impl IntoIterator<Item = Value>) -> Self {
        Self(Map::from_iter([("Version".to_owned(), "2012-10-17".into())])).with(statements)
    }

    /// The same document with other statements.
    pub(crate) fn with(mut self, statements: impl IntoIterator<Item = Value>) -> Self {
        self.0.insert("Statement".to_owned(), statements.into_iter().collect());
        self
    }

    pub(crate) fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().map(Self)
    }

    pub(crate) fn statements(&self) -> &[Value] {
        self.0.get("Statement").map(one_or_many).unwrap_or_default()
    }

    /// Whether this allows all that `other` does, going by whole statements.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(Self::meaning);
        let is_allow = |statement: &&String| statement.contains(r#""Effect":["Allow"]"#);
        others.difference(&own).filter(is_allow).count() == 0
            && own.difference(&others).all(|statement| is_allow(&statement))
    }

    /// The values of all condition keys that end in `suffix`.
    pub(crate) fn condition_values<'a>(&'a self, suffix: &'a str) -> impl Iterator<Item = &'a str> {
        let members = |value: &'a Value| value.as_object().into_iter().flatten();
        (self.statements().iter())
            .flat_map(move |statement| members(&statement["Condition"]))
            .flat_map(move |(_, tests)| members(tests))
            .filter(move |(key, _)| key.ends_with(suffix))
            .flat_map(|(_, values)| one_or_many(values))
            .filter_map(Value::as_str)
    }

    fn meaning(&self) -> BTreeSet<String> {
        self.statements().iter().map(|statement| normalise(statement).to_string()).collect()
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

/// Compact JSON; nothing at all for the default, which stands for no policy.
impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { Ok(()) } else { Value::Object(self.0.clone()).fmt(f) }
    }
}

pub(crate) fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Turns every leaf into a sorted list of strings, and drops what says nothing.
fn normalise(value: &Value) -> Value {
    let Value::Object(members) = value else {
        let text = |leaf: &Value| leaf.as_str().map_or_else(|| leaf.to_string(), str::to_owned);
        return one_or_many(value).iter().map(text).collect::<BTreeSet<_>>().into_iter().collect();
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
