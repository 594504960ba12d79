use jiff::Timestamp;
use keywell_model::state::Ownership;
use serde_json::Value;

use super::*;
use crate::party::contract::testing::{Scene, URL, changes};
use crate::party::contract::{Found, KeyRemoval, Plan};

const OWN: &str = "keywell-home";
const REFETCH: &str = "~ update Vault auth mount keywell-home";

fn scene(block: Value) -> Scene {
    Scene::new("vault", json!({"app": {"subject": "a", "vault": block}}))
}

fn trusting() -> Value {
    json!({"oidc_discovery_url": URL, "bound_issuer": URL})
}

/// The issuer's own mount, as keywell makes it.
fn mounts(scene: &Scene) -> Mounts {
    let own = Mount { description: scene.scope().marker, accessor: "accessor".to_owned() };
    Mounts { own: Some(own), ..only(OWN, trusting()) }
}

fn only(path: &str, config: Value) -> Mounts {
    let configs = [(path.to_owned(), serde_json::from_value(config).unwrap())].into();
    Mounts { own: None, configs, issuer_cas: vec![String::new()] }
}

/// The role of `scene`'s identity, as keywell writes it.
fn made(scene: &Scene, ownership: Ownership) -> Found<Role> {
    let desired = &scene.desired::<Vault>()[0];
    let role = Role::desired(desired, "vault", &scene.marker("app", ownership));
    role.found(role::id(&scene.scope(), desired))
}

fn revoke(scene: &mut Scene) {
    let at = Timestamp::UNIX_EPOCH;
    scene.key_removal = Some(KeyRemoval { at, revoked_at: Some(at) });
}

fn problem(plan: &Plan<Write>) -> &Problem {
    plan.objects().find_map(|object| object.problem.as_ref()).unwrap()
}

#[test]
fn the_mount_is_enabled_and_configured_before_a_role_is_written() {
    let scene = scene(json!({}));
    assert_eq!(
        changes(&scene.plan::<Vault>(only("other", json!({})), [])),
        [
            "+ create Vault auth mount keywell-home",
            "+ update Vault auth mount keywell-home (discovery URL, issuer)",
            "+ create Vault role keywell-home/app",
        ]
    );
    let plan = scene.plan::<Vault>(mounts(&scene), [made(&scene, Ownership::Owned)]);
    assert_eq!(changes(&plan), [""; 0]);
}

#[test]
fn a_mount_with_another_stacks_marker_is_foreign() {
    let scene = scene(json!({}));
    let theirs = Mount { description: "keywell-000000000000".to_owned(), ..Mount::default() };
    let plan = scene.plan::<Vault>(Mounts { own: Some(theirs), ..mounts(&scene) }, []);
    assert_eq!((problem(&plan).reason, plan.steps().count()), (Reason::Foreign, 0));
}

#[test]
fn a_role_is_adopted_only_on_a_mount_that_trusts_the_issuer() {
    let scene = scene(json!({"adopt": "jwt/deploy"}));
    let plan = |config| {
        scene.plan::<Vault>(only("jwt", config), [Role::default().found("jwt/deploy".into())])
    };
    assert!(changes(&plan(trusting()))[0].starts_with("+ update Vault role jwt/deploy"));
    let refused = plan(json!({"bound_issuer": "https://other.example"}));
    assert_eq!((problem(&refused).reason, refused.steps().count()), (Reason::Foreign, 0));
}

#[test]
fn dropping_a_policy_does_not_wait() {
    let old = made(&scene(json!({"policies": ["read", "write"]})), Ownership::Owned);
    let new = scene(json!({"policies": ["read"]}));
    assert_eq!(
        changes(&new.plan::<Vault>(mounts(&new), [old])),
        ["- update Vault role keywell-home/app (token_policies)"]
    );
}

#[test]
fn after_a_revocation_the_mount_fetches_again_or_its_roles_close() {
    let mut scene = scene(json!({}));
    revoke(&mut scene);
    let plan = scene.plan::<Vault>(mounts(&scene), [made(&scene, Ownership::Owned)]);
    assert_eq!(changes(&plan), [REFETCH]);
    let Write::Refetch { closed: Some(closed), .. } = &plan.shared.steps[0].write else {
        panic!("nothing is closed if the fetch fails");
    };
    assert!(closed["keywell-home/app"].is_closed());
}

#[test]
fn a_role_closes_where_anothers_mount_cannot_be_made_to_fetch() {
    let mut scene = scene(json!({"adopt": "jwt/deploy"}));
    revoke(&mut scene);
    let mounts = only("jwt", json!({"bound_issuer": URL, "oidc_client_id": "theirs"}));
    let plan = scene.plan::<Vault>(mounts, [made(&scene, Ownership::Adopted)]);
    assert_eq!(changes(&plan), ["~ update Vault role jwt/deploy (token_bound_cidrs)"]);
    assert!(problem(&plan).message.starts_with("the role is closed"));
}

#[test]
fn the_mount_goes_with_its_last_role_and_hears_of_keys_until_then() {
    let before = scene(json!({}));
    let mut after = Scene::new("vault", json!({}));
    revoke(&mut after);
    let plan =
        |ownership| changes(&after.plan::<Vault>(mounts(&after), [made(&before, ownership)]));
    assert_eq!(
        plan(Ownership::Owned),
        ["- delete Vault role keywell-home/app", "- delete Vault auth mount keywell-home"]
    );
    assert_eq!(plan(Ownership::Retained), [REFETCH, "- release Vault role keywell-home/app"]);
}
