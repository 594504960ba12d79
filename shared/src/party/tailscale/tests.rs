use keywell_model::state::Ownership;
use serde_json::json;

use super::*;
use crate::party::contract::testing::{Scene, URL, changes};
use crate::party::contract::{Effect, Plan};

fn scene(block: Value) -> Scene {
    Scene::new("tailscale", json!({"app": {"subject": "app", "tailscale": block}}))
}

/// The identity `app`, as keywell would have made it with these scopes.
fn made(scene: &Scene, scopes: &[&str]) -> Federated {
    let description = scene.marker("app", Ownership::Owned);
    let fields = json!({"description": description, "issuer": URL, "subject": "app", "audience": "aud", "scopes": scopes});
    serde_json::from_value(fields).unwrap()
}

/// With a credential that may grant `dns` and `users`.
fn plan<const N: usize>(scene: &Scene, identities: [(&str, Federated); N]) -> Plan<Write> {
    let scopes = vec!["dns".to_owned(), "users".to_owned()];
    let tailnet = Tailnet { tag_owners: Ok(Rc::default()), may_edit_policy: false, scopes };
    scene.plan::<Tailscale>(tailnet, identities.map(|(id, identity)| identity.found(id.to_owned())))
}

#[test]
fn of_duplicates_the_one_in_ssm_stays() {
    let mut scene = scene(json!({"scopes": ["dns"]}));
    scene.record("app", "b", Ownership::Owned);
    let plan = plan(&scene, [("a", made(&scene, &["dns"])), ("b", made(&scene, &["dns"]))]);
    assert_eq!(Vec::from_iter(plan.steps().map(|step| &step.write)), [&Write::Delete("a".into())]);
}

#[test]
fn a_look_alike_is_neither_used_nor_deleted() {
    let scene = scene(json!({"scopes": ["dns"]}));
    let theirs = Federated { description: "app".to_owned(), ..made(&scene, &["dns"]) };
    assert_eq!(changes(&plan(&scene, [("a", theirs)])), ["+ create Tailscale identity app"]);
}

#[test]
fn swapping_a_scope_can_drop_the_old_one_without_waiting() {
    let scene = scene(json!({"scopes": ["dns", "users"]}));
    let plan = plan(&scene, [("a", made(&scene, &["dns", "webhooks"]))]);
    let narrowed = Write::Update("a".to_owned(), made(&scene, &["dns"]));
    let effect = &plan.steps().next().unwrap().effect;
    assert!(matches!(effect, Effect::Widens { narrowing: Some(write) } if *write == narrowed));
}

#[test]
fn an_adoption_that_cannot_be_finished_deletes_nothing() {
    let scene = scene(json!({"scopes": ["dns", "webhooks"], "adopt": "b"}));
    let theirs = Federated { description: String::new(), ..made(&scene, &["dns"]) };
    let plan = plan(&scene, [("a", made(&scene, &["dns"])), ("b", theirs)]);
    assert_eq!(plan.identities["app"].problem.as_ref().unwrap().reason, Reason::Denied);
    assert!(plan.steps().all(|step| !matches!(step.write, Write::Delete(_))));
}

#[test]
fn a_dot_in_a_claims_name_descends_unless_it_is_quoted() {
    let rule = settings::claim_rule(r#""kubernetes.io".pod.name"#, "web-*");
    assert_eq!(rule.path, ["kubernetes.io", "pod", "name"]);
}
