use keywell_model::state::Ownership;
use keywell_model::{Problem, Reason};
use serde_json::{Value, json};

use super::plan::Provider;
use super::role::Edit;
use super::*;
use crate::party::contract::Plan;
use crate::party::contract::testing::{Scene, changes};

const NAME: &str = "keywell-home-app";
const DELETE_ROLE: &str = "- delete IAM role keywell-home-app";
const DELETE_PROVIDER: &str = "- delete IAM OIDC provider https://id.example/home";

fn scene(subject: &str, block: Value) -> Scene {
    Scene::new("aws", json!({"app": {"subject": subject, "aws": block}}))
}

fn allowing(actions: &[&str]) -> Value {
    let statement = |action| json!({"Effect": "Allow", "Action": action, "Resource": "*"});
    json!({"Statement": Vec::from_iter(actions.iter().map(statement))})
}

/// With keywell's provider, which no one else uses.
fn account(scene: &Scene) -> Account {
    let marker = scene.scope().stack.marker();
    let provider = Provider { audiences: [DEFAULT_AUDIENCE.to_owned()].into(), marker };
    Account { provider: Ok(Some(provider)), users: Ok(Users::default()) }
}

fn plan(scene: &Scene, role: Role) -> Plan<Write> {
    scene.plan::<Aws>(account(scene), [role.found()])
}

/// The role that comes of carrying out `scene`'s plan from nothing.
fn made(scene: &Scene) -> Role {
    let mut made = Role::default();
    for step in scene.plan::<Aws>(account(scene), []).steps() {
        match &step.write {
            Write::CreateRole { role, .. } => made = Role { id: "ID".into(), ..*role.clone() },
            Write::Edit(_, Edit::Attach(arn)) => drop(made.attached.insert(arn.clone())),
            Write::Edit(_, Edit::PutInline(name, policy)) => {
                made.inline.insert(name.clone(), policy.clone());
            }
            other => panic!("{other:?}"),
        }
    }
    made
}

/// The changes, without the role's name.
fn edits(plan: &Plan<Write>) -> Vec<String> {
    let name = format!("update IAM role {NAME} ");
    changes(plan).iter().map(|change| change.replace(&name, "")).collect()
}

fn problem(plan: &Plan<Write>) -> &Problem {
    plan.objects().find_map(|object| object.problem.as_ref()).unwrap()
}

#[test]
fn the_provider_comes_first_and_the_guard_before_any_right() {
    let scene = scene("a", json!({"policies": ["arn"], "inlinePolicy": allowing(&["s3:*"])}));
    let empty = Account { provider: Ok(None), ..account(&scene) };
    assert_eq!(
        edits(&scene.plan::<Aws>(empty, [])),
        [
            "+ create IAM OIDC provider https://id.example/home",
            "+ create IAM role keywell-home-app",
            "+ (inline policy keywell-guard)",
            "+ (inline policy keywell)",
            "+ (policy)",
        ]
    );
    assert_eq!(changes(&plan(&scene, made(&scene))), [""; 0]);
}

#[test]
fn a_new_subject_never_has_the_old_ones_rights() {
    let old = made(&scene("a", json!({"policies": ["old"], "inlinePolicy": allowing(&["s3:*"])})));
    let new = scene("b", json!({"policies": ["new"], "inlinePolicy": allowing(&["ec2:*"])}));
    let plan = plan(&new, old);
    let inline = "+ (inline policy keywell)";
    assert_eq!(edits(&plan), ["- (policy)", inline, "+ (trust policy)", inline, "+ (policy)"]);
    assert!(matches!(plan.identities["app"].steps[1].write, Write::Edit(_, Edit::DeleteInline(_))));
}

#[test]
fn a_tighter_subject_and_fewer_statements_do_not_wait() {
    let old = made(&scene("a:*", json!({"inlinePolicy": allowing(&["s3:*", "ec2:*"])})));
    let new = scene("a:b", json!({"inlinePolicy": allowing(&["s3:*"])}));
    assert_eq!(edits(&plan(&new, old)), ["- (inline policy keywell)", "- (trust policy)"]);
}

#[test]
fn an_audience_is_added_and_none_is_removed() {
    let scene = scene("a", json!({"audience": "other"}));
    let plan = scene.plan::<Aws>(account(&scene), []);
    let write = &plan.shared.steps[0].write;
    assert!(
        matches!(write, Write::AddAudiences { audiences, .. } if audiences.iter().eq(["other"]))
    );
}

#[test]
fn a_role_outside_the_workload_path_cannot_be_adopted() {
    let theirs = Role { name: "Admin".into(), path: "/".into(), ..Role::default() };
    let plan = plan(&scene("a", json!({"adopt": "arn:aws:iam::1:role/admin"})), theirs);
    assert!(problem(&plan).message.contains("/keywell/workloads/"));
    assert_eq!((problem(&plan).reason, plan.steps().count()), (Reason::Foreign, 0));
}

#[test]
fn keywells_own_inline_policies_count_towards_the_limit() {
    let of_size = |size| {
        let scene = scene("a", json!({"inlinePolicy": allowing(&[&"s".repeat(size)])}));
        scene.plan::<Aws>(account(&scene), [])
    };
    assert_eq!(of_size(2_000).identities["app"].problem, None);
    let plan = of_size(9_900);
    assert_eq!((problem(&plan).reason, plan.steps().count()), (Reason::LimitExceeded, 0));
    assert!(problem(&plan).message.contains("with keywell's own"));
}

#[test]
fn a_renamed_role_goes_only_after_its_successor_is_whole() {
    let old = made(&scene("a", json!({})));
    let steps = changes(&plan(&scene("a", json!({"roleName": "new"})), old));
    assert_eq!(steps.first().unwrap(), "+ create IAM role new");
    assert_eq!(steps.last().unwrap(), "+ delete IAM role keywell-home-app");
}

#[test]
fn the_provider_goes_with_its_last_user() {
    let role = made(&scene("a", json!({})));
    let scene = Scene::new("aws", json!({}));
    let leaving = |has_issuer, roles: &[&str]| {
        let roles = roles.iter().map(ToString::to_string).collect();
        let account = Account { users: Ok(Users { has_issuer, roles }), ..account(&scene) };
        changes(&scene.plan::<Aws>(account, [role.clone().found()]))
    };
    let release = "- release IAM OIDC provider https://id.example/home";
    assert_eq!(leaving(false, &[NAME]), [DELETE_ROLE, DELETE_PROVIDER]);
    assert_eq!(leaving(false, &[NAME, "theirs"]), [DELETE_ROLE, release]);
    assert_eq!(leaving(true, &[NAME]), [DELETE_ROLE]);
}

#[test]
fn a_provider_stays_if_it_is_anothers_or_its_users_are_unknown() {
    let role = made(&scene("a", json!({})));
    let mut scene = Scene::new("aws", json!({}));
    let down = Problem::new(Reason::Unavailable, "", "");
    let theirs = Provider { audiences: BTreeSet::new(), marker: String::new() };
    for account in [
        Account { provider: Ok(Some(theirs)), ..account(&scene) },
        Account { users: Err(down.clone()), ..account(&scene) },
    ] {
        assert_eq!(changes(&scene.plan::<Aws>(account, [role.clone().found()])), [DELETE_ROLE]);
    }
    scene.record("app", "ID", Ownership::Owned);
    let unreadable = Found { object: Err(down), ..role.found() };
    assert_eq!(changes(&scene.plan::<Aws>(account(&scene), [unreadable])), [""; 0]);
}
