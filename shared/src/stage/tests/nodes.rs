//! The sources of nodes that rotate their own keys.

use keywell_model::keys::PublicKey;
use serde_json::json;

use super::{World, new_keys, sorted};

const DUE: &str = "2040-01-01T00:00:00Z";

fn push(world: &World, node: &str, key: &PublicKey, leaked: &[&PublicKey]) {
    let leaked = Vec::from_iter(leaked.iter().map(|key| key.fingerprint()));
    let source = json!({"keys": [key], "keywell": {"due": DUE, "leaked": leaked}});
    world.upload(&format!("keys/{node}"), source.to_string());
}

#[tokio::test(start_paused = true)]
async fn a_source_revokes_only_what_no_source_holds() {
    let [shared, old, new, unseen] = new_keys();
    let world = World::serving(json!({}), &[&shared]).await;
    push(&world, "one", &old, &[]);
    world.settle().await;

    push(&world, "one", &new, &[&old, &shared, &unseen]);
    world.settle().await;
    assert_eq!(world.served(), sorted(&[&shared, &new]));
    assert_eq!(Vec::from_iter(world.keyring().revoked.keys()), [old.fingerprint()]);
    assert!(world.keyring().last_leak().is_some());

    world.remove("keys/cluster");
    world.settle().await;
    assert_eq!(world.served(), sorted(&[&new]));
}

#[tokio::test(start_paused = true)]
async fn a_due_date_goes_with_its_source_and_outlasts_a_refused_upload() {
    let [other, key] = new_keys();
    let world = World::serving(json!({}), &[&other]).await;
    push(&world, "one", &key, &[]);
    world.settle().await;
    let dates = world.keyring().due;
    assert_eq!(dates, [("one".to_owned(), DUE.parse().unwrap())].into());

    world.upload("keys/one", json!({"keys": [other], "keywell": {"due": "soon"}}).to_string());
    world.settle().await;
    assert!(world.refusal("keys/one").unwrap().message.contains("`keywell`"));
    assert_eq!(world.keyring().due, dates);

    world.remove("keys/one");
    world.settle().await;
    assert!(world.keyring().due.is_empty());
}
