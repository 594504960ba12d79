//! The events that a stage takes.

use std::collections::BTreeSet;

use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::preview::PreviewRequest;
use crate::{Name, Problem, Reason, Result, layout};

#[derive(Debug)]
pub(super) enum Event {
    Sweep,
    /// `None` stands for an object that lies in no issuer's place.
    Issuers(BTreeSet<Option<Name>>),
    Preview(PreviewRequest),
    Check(Name),
}

impl Event {
    /// Of an S3 event, only the keys under `prefix` count.
    pub(super) fn parse(event: Value, prefix: &str) -> Result<Self> {
        let mut members = match event {
            Value::Null => return Ok(Self::Sweep),
            Value::Object(members) => members,
            _ => return Err(invalid("the event is not a JSON object")),
        };
        if let Some(Value::Array(records)) = members.get("Records") {
            let keys = records.iter().filter_map(|record| record["s3"]["object"]["key"].as_str());
            // Keys come form-encoded. A `+` can be left, since no issuer's name has a space.
            let issuer =
                |key| layout::issuer_of(prefix, &percent_decode_str(key).decode_utf8_lossy());
            return Ok(Self::Issuers(keys.map(issuer).collect()));
        }
        if members.get("Event").is_some_and(|name| name == "s3:TestEvent") {
            Ok(Self::Issuers(BTreeSet::new()))
        } else if let Some(issuer) = members.remove("issuer") {
            Ok(Self::Issuers([Some(member(issuer)?)].into()))
        } else if let Some(request) = members.remove("plan") {
            member(request).map(Self::Preview)
        } else if let Some(connection) = members.remove("check") {
            member(connection).map(Self::Check)
        } else if members.is_empty() || members.contains_key("detail-type") {
            Ok(Self::Sweep)
        } else {
            Err(invalid("the event is of no known kind"))
        }
    }
}

/// For a request that another stage answers.
pub(super) fn misdirected(kind: &str) -> Problem {
    invalid(&format!("this function does not take this `{kind}` request"))
}

fn member<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value)
        .map_err(|error| invalid(&format!("the event is malformed: {error}")))
}

fn invalid(message: &str) -> Problem {
    Problem::new(
        Reason::InvalidEvent,
        message,
        r#"send an S3 event, {} for a sweep, or {"issuer":"NAME"}"#,
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn an_s3_event_names_each_of_its_issuers_once() {
        let keys = [
            "input/home/keys/my+key",
            "input%2Flab%2Fdestroy",
            "input/home/x",
            "input/Bad/x",
            "status/other.json",
        ];
        let records = keys.map(|key| json!({"s3": {"object": {"key": key}}}));
        let event = Event::parse(json!({"Records": records}), "input/").unwrap();
        assert_eq!(
            format!("{event:?}"),
            r#"Issuers({None, Some(Name("home")), Some(Name("lab"))})"#
        );
    }

    #[test]
    fn a_misspelt_event_is_not_taken_for_a_sweep() {
        assert!(Event::parse(json!({"isuer": "home"}), "input/").is_err());
        assert!(Event::parse(json!({"issuer": "../x"}), "input/").is_err());
    }

    fn mangled_event() -> impl Strategy<Value = Value> {
        const MEMBERS: [&str; 10] = [
            "Records", "s3", "object", "key", "issuer", "plan", "check", "uploads", "keyring",
            "Event",
        ];
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<i64>().prop_map(Value::from),
            "(input/|input%2F)?[a-z%/+.é-]{0,12}".prop_map(Value::from),
        ];
        leaf.prop_recursive(6, 48, 3, |inner| {
            let members =
                prop::collection::vec((prop::sample::select(&MEMBERS[..]), inner.clone()), 0..4);
            prop_oneof![
                prop::collection::vec(inner, 0..3).prop_map(Value::from),
                members.prop_map(Value::from_iter)
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_mangled_event_is_understood_or_refused(event in mangled_event()) {
            if let Err(problem) = Event::parse(event, "input/") {
                prop_assert_eq!(problem.reason, Reason::InvalidEvent);
            }
        }
    }
}
