use jiff::Timestamp;
use keywell_model::Name;
use keywell_model::state::Keyring;
use serde_json::{Value, json};

use super::*;
use crate::stage::rotate::edit::Object;

fn manifest(identities: Value) -> Manifest {
    serde_json::from_value(json!({"version": 1, "name": "home", "identities": identities})).unwrap()
}

fn in_force(identities: Value) -> Draft {
    let keyring = Keyring::new(Name::literal("home"), "uid".to_owned());
    let mut draft = Draft::begin(keyring, None, None, Timestamp::UNIX_EPOCH);
    draft.accept(manifest(identities), Vec::new(), None).unwrap();
    draft
}

/// Empty if the edit passes.
fn held(before: Value, after: Value) -> String {
    in_force(before).hold(&manifest(after)).map(|held| held.message).unwrap_or_default()
}

/// That many identities, each with a subject of its own and these blocks.
fn many(count: usize, blocks: &Value) -> Value {
    let identity = |number: usize| {
        let mut identity = blocks.clone();
        identity["subject"] = number.to_string().into();
        (format!("app-{number}"), identity)
    };
    (0..count).map(identity).collect()
}

#[test]
fn objects_count_and_not_identities() {
    let (both, one) = (json!({"aws": {}, "vault": {}}), json!({"vault": {}}));
    assert!(held(many(8, &both), many(8, &one)).contains("removes 8 of 16 objects"));
    assert_eq!(held(many(5, &both), many(5, &one)), "");
    assert!(held(many(1, &one), json!({})).contains("removes 1 of 1"));
}

#[test]
fn many_moves_are_held_and_their_undoing_is_not() {
    let (right, typo) = (json!({"vault": {}}), json!({"vault": {"connection": "valut"}}));
    assert_eq!(held(many(1, &right), many(1, &typo)), "");
    assert!(held(many(6, &right), many(6, &typo)).contains("removes 6 of 6"));

    let (mut draft, back) = (in_force(many(6, &typo)), manifest(many(6, &right)));
    assert!(draft.hold(&back).is_some());
    draft.in_service = back.grants().map(|(name, it)| Object::new(name, it.connection())).collect();
    assert_eq!(draft.hold(&back), None);
}

#[test]
fn a_move_to_the_default_connection_has_to_name_it() {
    let at = |block| many(1, &json!({"aws": block}));
    let from_prod = |block| held(at(json!({"connection": "prod"})), at(block));
    assert!(from_prod(json!({})).contains("`connection: prod`"));
    assert!(from_prod(json!([{}, {"connection": "analytics"}])).contains("`connection: prod`"));
    assert_eq!(from_prod(json!({"connection": "aws"})), "");
}

#[test]
fn a_rename_passes_only_if_it_keeps_the_objects() {
    let app = |subject, former: Option<&str>| json!({"subject": subject, "renamedFrom": former, "aws": {}});
    let before = || json!({"web": app("a", None), "api": app("b", None)});
    let beside_api = |new| held(before(), json!({"site": new, "api": app("b", None)}));
    assert_eq!(beside_api(app("a", Some("web"))), "");
    assert_eq!(beside_api(app("c", None)), "");
    assert!(beside_api(app("a", None)).contains("`renamedFrom: web`"));
    assert!(beside_api(app("c", Some("wbe"))).contains("names no identity"));
    assert!(held(before(), json!({"api": app("b", Some("web"))})).contains("objects of its own"));
}

#[test]
fn all_objects_of_a_replaced_identity_wait_for_its_heir() {
    let mut draft = in_force(json!({"web": {"subject": "a", "aws": {}, "vault": {}}}));
    let site = json!({"site": {"subject": "a", "aws": {}, "vault": {"connection": "valut"}}});
    draft.accept(manifest(site), Vec::new(), None).unwrap();
    let [web, site, vault] = ["web", "site", "vault"].map(Name::literal);
    assert_eq!(draft.keyring.lineage.heirs(&web, &vault), [&web, &site]);
}
