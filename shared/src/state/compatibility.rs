//! What format 1 stored opens in every release. The files in `tests/format-1/` never change.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Keyring, Published, Registered, Status, decode};
use crate::Reason;
use crate::manifest::Manifest;

/// Checks that the fixture loads as a `T`, and that none of it is lost on the way.
pub(crate) fn assert_opens_whole<T: Serialize + DeserializeOwned>(name: &str) {
    let bytes = fixture(name);
    let loaded: T = decode(name, &bytes).unwrap();
    assert_kept(&serde_json::from_slice(&bytes).unwrap(), &json!(loaded), name);
}

#[test]
fn format_1_records_open_whole() {
    for name in ["keyring.json", "keyring-kms.json", "keyring-tombstone.json"] {
        assert_opens_whole::<Keyring>(name);
    }
    assert_opens_whole::<Published>("published.json");
    assert_opens_whole::<Registered>("registered.json");
    assert_opens_whole::<Status>("status.json");
}

#[test]
fn format_1_manifests_mean_what_they_did() {
    let parse = |name| Manifest::parse(&fixture(name)).unwrap().0;
    for (yaml, json) in [("upload.yaml", "keyring.json"), ("kms.yaml", "keyring-kms.json")] {
        let keyring: Keyring = decode(json, &fixture(json)).unwrap();
        assert_eq!(keyring.manifest, Some(parse(yaml)));
    }
    assert_eq!(parse("url.yaml").path(), "");
    assert_eq!(parse("external.yaml").identities["deploy"].subject(), "repo:example/infra:*");
}

#[test]
fn a_later_format_is_refused() {
    let problem = decode::<Keyring>("keyring", br#"{"format": 2}"#).unwrap_err();
    assert_eq!(problem.reason, Reason::NewerFormat);
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/format-1/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A later release may add members.
fn assert_kept(stored: &Value, loaded: &Value, path: &str) {
    match stored {
        Value::Object(members) => {
            for (name, member) in members {
                assert_kept(member, &loaded[name], &format!("{path}/{name}"));
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                assert_kept(item, &loaded[index], &format!("{path}/{index}"));
            }
        }
        leaf => assert_eq!(leaf, loaded, "{path}"),
    }
}
