use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::state::{Leftover, Ownership};
use serde_json::{Value, json};

use super::address::Address;
use super::credential::Credential;
use super::*;
use crate::party::contract::testing::{Scene, URL};
use crate::party::contract::{Plan, Scope};

const APP: &str = "aaaaaaaa-0000-0000-0000-000000000000";
const OTHER_APP: &str = "bbbbbbbb-0000-0000-0000-000000000000";
const OWN: &str = "cccccccc-0000-0000-0000-000000000000";

type Credentials = BTreeMap<Address, Credential>;

fn scene(identity: &str, block: Value) -> Scene {
    Scene::new("entra", json!({identity: {"subject": "web", "entra": block}}))
}

fn plan(scene: &Scene, all: &Credentials) -> Plan<Write> {
    let holder = |id: &str| {
        let (client_id, mut credentials): (Guid, _) = (id.parse().unwrap(), all.clone());
        let parent = Parent::Application(client_id.clone());
        credentials.retain(|address, _| address.parent == parent);
        (parent, Ok(Some(Holder { client_id, count: credentials.len(), credentials })))
    };
    let own: Guid = OWN.parse().unwrap();
    let tenant = Tenant { id: own.clone(), own, parents: [APP, OTHER_APP, OWN].map(holder).into() };
    let found = tenant.found(&scene.scope());
    scene.plan::<Entra>(tenant, found)
}

fn writes(scene: &Scene, all: &Credentials) -> Vec<&'static str> {
    let verb = |write: &Write| if matches!(write, Write::Put(..)) { "put" } else { "delete" };
    plan(scene, all).steps().map(|step| verb(&step.write)).collect()
}

fn refusal(scene: &Scene, all: &Credentials) -> Reason {
    plan(scene, all).identities["app"].problem.as_ref().unwrap().reason
}

/// What keywell makes for `app` on `APP`, and its ID.
fn made() -> (Credentials, String) {
    let plan = plan(&scene("app", json!({"application": APP})), &Credentials::new());
    let Write::Put(address, credential) = &plan.steps().next().unwrap().write else { panic!() };
    ([(address.clone(), credential.clone())].into(), address.to_string())
}

fn theirs(name: &str, issuer: &str) -> (Address, Credential) {
    let credential = json!({"issuer": issuer, "subject": "web", "audiences": ["theirs"]});
    (Address::parse(&format!("{APP}/{name}")).unwrap(), serde_json::from_value(credential).unwrap())
}

#[test]
fn an_unwanted_credential_is_deleted_only_on_the_word_of_the_record_or_of_ssm() {
    let (all, id) = made();
    let mut scene = Scene::new("entra", json!({}));
    assert_eq!(writes(&scene, &all), [""; 0]);
    assert_eq!(plan(&scene, &all).identities["app"].leftovers.len(), 1);
    scene.leads.insert(id.clone());
    assert_eq!(writes(&scene, &all), ["delete"]);
    scene.recorded.sought = std::mem::take(&mut scene.leads);
    assert_eq!(writes(&scene, &all), ["delete"]);
    scene.record("app", &id, Ownership::Retained);
    assert_eq!(writes(&scene, &all), [""; 0]);
}

#[test]
fn a_released_credential_is_foreign_despite_its_name() {
    let (all, id) = made();
    let [mut again, mut adopting] =
        [json!({"application": APP}), json!({"adopt": id})].map(|it| scene("app", it));
    let object = format!("Entra credential {id}");
    again.left_behind.insert(Leftover { connection: Name::literal("entra"), object });
    adopting.left_behind.clone_from(&again.left_behind);
    assert_eq!(refusal(&again, &all), Reason::Foreign);
    assert_eq!(
        plan(&adopting, &all).identities["app"].resource.as_ref().unwrap().ownership,
        Ownership::Adopted
    );
}

#[test]
fn a_look_alike_takes_the_credential_over_since_there_cannot_be_two() {
    let (all, id) = made();
    let mut scene = scene("heir", json!({"application": APP}));
    scene.record("app", &id, Ownership::Owned);
    let plan = plan(&scene, &all);
    assert_eq!(
        (plan.steps().count(), &plan.identities["heir"].resource.as_ref().unwrap().id),
        (0, &id)
    );
}

#[test]
fn another_parent_gets_a_new_credential_and_another_connection_does_not() {
    let (all, id) = made();
    for (block, expected) in [
        (json!({"application": OTHER_APP}), &["put", "delete"][..]),
        (json!({"application": APP, "connection": "second"}), &[]),
    ] {
        let mut scene = scene("app", block);
        scene.record("app", &id, Ownership::Owned);
        assert_eq!(writes(&scene, &all), expected);
    }
}

#[test]
fn what_cannot_work_or_must_not_is_refused_before_any_write() {
    let on = |id| scene("app", json!({"application": id}));
    let full =
        (0..20).map(|number| theirs(&format!("ci-{number}"), "https://ci.example")).collect();
    assert_eq!(refusal(&on(APP), &full), Reason::LimitExceeded);
    assert_eq!(refusal(&on(APP), &[theirs("same", URL)].into()), Reason::Foreign);
    assert_eq!(
        refusal(&scene("app", json!({"adopt": format!("{APP}/ci-1")})), &full),
        Reason::Foreign
    );
    assert_eq!(refusal(&on(OWN), &Credentials::new()), Reason::Denied);
}

#[test]
fn creates_count_against_the_limit_before_they_are_made() {
    let identity = |subject| json!({"subject": subject, "entra": {"application": APP}});
    let scene = Scene::new("entra", json!({"another": identity("a"), "app": identity("b")}));
    let taken =
        (0..19).map(|number| theirs(&format!("ci-{number}"), "https://ci.example")).collect();
    assert_eq!(
        (writes(&scene, &taken), refusal(&scene, &taken)),
        (vec!["put"], Reason::LimitExceeded)
    );
}

#[test]
fn an_adopted_credential_keeps_its_audience() {
    let scene = scene("app", json!({"adopt": format!("{APP}/k8s")}));
    let plan = plan(&scene, &[theirs("k8s", URL)].into());
    assert_eq!(plan.steps().count(), 0);
    assert_eq!(plan.identities["app"].resource.as_ref().unwrap().outputs["audience"], "theirs");
}

#[test]
fn the_longest_name_is_one_that_entra_takes() {
    let long = "x".repeat(63);
    let (scene, long) = (scene(&long, json!({"application": APP})), long.parse().unwrap());
    let name =
        credential::name(&Scope { connection: &long, ..scene.scope() }, &long, Ownership::Owned);
    assert!(Address::parse(&format!("{APP}/{name}")).is_some(), "{name}");
}
