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
fn an_adopted_identity_keeps_what_the_manifest_leaves_out() {
    let scene = scene(json!({"adopt": "b"}));
    let custom_claim_rules = [("site".to_owned(), "office".to_owned())].into();
    let kept = Federated { custom_claim_rules, ..made(&scene, &["users"]) };
    let plan = plan(&scene, [("b", Federated { description: String::new(), ..kept.clone() })]);
    let marked = Federated { description: scene.marker("app", Ownership::Adopted), ..kept };
    assert_eq!(plan.steps().next().unwrap().write, Write::Update("b".to_owned(), marked));
}

#[test]
fn only_a_claim_rule_of_keywells_own_is_lifted() {
    let stating = scene(json!({"scopes": ["dns"], "claims": {"own": "a"}}));
    let custom_claim_rules = ["own", "theirs"].map(|name| (name.to_owned(), "a".to_owned())).into();
    let both = || {
        [(
            "a",
            Federated {
                custom_claim_rules: Clone::clone(&custom_claim_rules),
                ..made(&stating, &["dns"])
            },
        )]
    };
    let mut later = scene(json!({"scopes": ["dns"]}));
    later.record_planned(&plan(&stating, both()));
    let plan = plan(&later, both());
    let Write::Update(_, identity) = &plan.steps().next().unwrap().write else { panic!() };
    assert!(identity.custom_claim_rules.keys().eq(["theirs"]));
}

#[test]
fn a_dot_in_a_claims_name_descends_unless_it_is_quoted() {
    let rule = settings::claim_rule(r#""kubernetes.io".pod.name"#, "web-*");
    assert_eq!(rule.path, ["kubernetes.io", "pod", "name"]);
}
