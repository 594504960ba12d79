use jiff::Timestamp;
use keywell_model::iam::Policy;
use keywell_model::state::Ownership;
use keywell_model::{Problem, Reason};
use serde_json::{Value, json};

use super::account::Account;
use super::memory::Iam;
use super::provider::Provider;
use super::role::Edit;
use super::*;
use crate::party::contract::Plan;
use crate::party::contract::testing::{Scene, URL, changes};
use crate::party::memory::Server;

const NAME: &str = "keywell-home-app";
const DELETE_ROLE: &str = "- delete IAM role keywell-home-app";
const DELETE_PROVIDER: &str = "- delete IAM OIDC provider https://id.example/home";

fn scene(subject: impl Into<Value>, block: Value) -> Scene {
    Scene::new("aws", json!({"app": {"subject": subject.into(), "aws": block}}))
}

fn allowing(actions: &[&str]) -> Value {
    let statement = |action| json!({"Effect": "Allow", "Action": action, "Resource": "*"});
    json!({"Statement": Vec::from_iter(actions.iter().map(statement))})
}

/// With keywell's provider, which no one else uses.
fn account(scene: &Scene) -> Findings {
    let marker = scene.scope().stack.marker();
    let provider = Provider { audiences: [DEFAULT_AUDIENCE.to_owned()].into(), marker };
    Findings {
        account: Account::of(scene.scope().stack),
        documents: BTreeMap::new(),
        provider: Ok(Some(provider)),
        users: Ok(Users::default()),
    }
}

fn plan(scene: &Scene, role: Role) -> Plan<Write> {
    let findings = account(scene);
    let role = Role { account: findings.account.clone(), ..role };
    scene.plan::<Aws>(findings, [role.found()])
}

/// The role that comes of carrying out `scene`'s plan from nothing.
fn made(scene: &Scene) -> Role {
    after(scene, None)
}

/// The role once `scene`'s plan for it has been carried out.
fn after(scene: &Scene, role: Option<Role>) -> Role {
    let mut iam = Iam::default();
    iam.roles.extend(role.clone().map(|role| (role.name.clone(), role)));
    let mut plan = scene.plan::<Aws>(account(scene), role.map(Role::found));
    for step in plan.identities.remove("app").unwrap().steps {
        iam.apply(step.write);
    }
    iam.roles.pop_first().unwrap().1
}

fn policy(statements: Value) -> Policy {
    Policy::of(statements.as_array().cloned().unwrap())
}

fn statement(effect: &str, action: &str) -> Value {
    json!({"Effect": effect, "Action": action, "Resource": "*"})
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
    let empty = Findings { provider: Ok(None), ..account(&scene) };
    assert_eq!(
        edits(&scene.plan::<Aws>(empty, [])),
        [
            "+ create IAM OIDC provider https://id.example/home",
            "+ create IAM role keywell-home-app",
            "+ (inline policy keywell-guard)",
            "+ (inline policy keywell)",
            "+ (inline policy keywell-outputs)",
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
fn an_audience_is_added_beside_those_of_others() {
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
fn the_provider_goes_with_its_last_user() {
    let role = made(&scene("a", json!({})));
    let scene = Scene::new("aws", json!({}));
    let leaving = |has_issuer: bool, roles: &[&str]| {
        let roles = roles.iter().map(|name| (name.to_string(), role.trust.clone())).collect();
        let audiences = has_issuer.then(|| DEFAULT_AUDIENCE.to_owned()).into_iter().collect();
        let account = Findings { users: Ok(Users { audiences, roles }), ..account(&scene) };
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
        Findings { provider: Ok(Some(theirs)), ..account(&scene) },
        Findings { users: Err(down.clone()), ..account(&scene) },
    ] {
        assert_eq!(changes(&scene.plan::<Aws>(account, [role.clone().found()])), [DELETE_ROLE]);
    }
    scene.record("app", "AROA1", Ownership::Owned);
    let unreadable = Found { object: Err(down), ..role.found() };
    assert_eq!(changes(&scene.plan::<Aws>(account(&scene), [unreadable])), [""; 0]);
}

#[test]
fn a_repair_takes_the_allows_and_leaves_the_denies() {
    let scene = scene("a", json!({}));
    let (allow, deny) = (statement("Allow", "*"), statement("Deny", "s3:*"));
    let (mixed, denying) = (policy(json!([allow, deny])), policy(json!([deny])));
    let mut role = made(&scene);
    let guard = role.inline["keywell-guard"].clone();
    role.inline =
        ["keywell", "keywell-guard", "theirs"].map(|it| (it.to_owned(), mixed.clone())).into();
    let documents =
        [("allows", policy(json!([allow]))), ("denies", denying.clone()), ("mixed", mixed)];
    role.documents = documents.map(|(arn, document)| (arn.to_owned(), Ok(document))).into();
    role.attached = role.documents.keys().cloned().collect();

    let mut repaired = after(&scene, Some(role));
    assert_eq!(changes(&plan(&scene, repaired.clone())), [""; 0]);
    assert!(repaired.attached.iter().eq(["denies"]));
    repaired.inline.remove("keywell-outputs").unwrap();
    let guarded = repaired.inline.remove("keywell-guard").unwrap();
    assert!(
        guard.statements().chain(denying.statements()).all(|it| guarded.has(it))
            && guarded.only_denies()
    );
    assert_eq!(Vec::from_iter(repaired.inline.into_values()), vec![denying; 3]);
}

#[test]
fn lifting_keywells_own_deny_widens() {
    let denying = scene("a", json!({"inlinePolicy": {"Statement": statement("Deny", "s3:*")}}));
    let (role, mut plain) = (made(&denying), scene("a", json!({})));
    plain.record_planned(&plan(&denying, role.clone()));
    assert_eq!(edits(&plan(&plain, role)), ["+ (inline policy keywell)"]);
}

#[test]
fn an_adopted_role_keeps_the_callers_that_it_came_with_and_gains_none() {
    let mut scene = scene("a", json!({"adopt": "theirs"}));
    let service = |name| json!({"Effect": "Allow", "Principal": {"Service": name}, "Action": "sts:AssumeRole"});
    let mut own = Principal::new(&Account::of(scene.scope().stack), URL).plain("a", "ci");
    own["Condition"]["IpAddress"] = json!({"aws:SourceIp": "192.0.2.0/24"});
    let theirs = Role {
        name: "theirs".into(),
        path: role::workload_path(scene.scope().stack),
        trust: policy(json!([own, service("ec2")])),
        attached: ["arn".to_owned()].into(),
        inline: [("old".to_owned(), policy(json!([statement("Allow", "s3:*")])))].into(),
        ..Role::default()
    };
    let adopted = after(&scene, Some(theirs.clone()));
    assert_eq!((&adopted.trust, &adopted.attached), (&theirs.trust, &theirs.attached));
    assert_eq!(adopted.inline["old"], theirs.inline["old"]);

    scene.record_planned(&plan(&scene, theirs.clone()));
    let widened =
        Role { trust: policy(json!([own, service("ec2"), service("lambda")])), ..adopted };
    assert_eq!(after(&scene, Some(widened)).trust, theirs.trust);
}

#[test]
fn sessions_are_denied_once_for_each_cutoff_and_never_allowed_again() {
    let mut scene = scene("a", json!({}));
    let mut role = made(&scene);
    for (second, steps) in [(Some(20), 1), (Some(20), 0), (Some(10), 0), (None, 0), (Some(30), 1)] {
        scene.cutoff = second.map(|second| Timestamp::new(second, 123_456).unwrap());
        assert_eq!(plan(&scene, role.clone()).steps().count(), steps, "{second:?}");
        role = after(&scene, Some(role));
    }
}

#[test]
fn an_audience_that_keywell_added_goes_unless_a_role_could_use_it() {
    let mut scene = scene("a", json!({}));
    let own = ["old".to_owned()].into();
    scene.recorded.shared = Some(Resource { own, ..Resource::new("", Ownership::Owned, ()) });
    let removed = |used: &str| {
        let audiences = [DEFAULT_AUDIENCE, "old", "theirs"].map(str::to_owned).into();
        let trust = Principal::new(&Account::of(scene.scope().stack), URL).plain("b", used);
        let roles = [("theirs".to_owned(), Policy::of([trust]))].into();
        let provider = Ok(Some(Provider { audiences, marker: String::new() }));
        let account = Findings {
            account: Account::of(scene.scope().stack),
            documents: BTreeMap::new(),
            provider,
            users: Ok(Users { roles, ..Users::default() }),
        };
        let steps = scene.plan::<Aws>(account, []).cleanup.unwrap().steps;
        Vec::from_iter(steps.into_iter().filter_map(|step| step.change.fields[0].from.clone()))
    };
    assert_eq!(removed("theirs"), ["old"]);
    assert_eq!(removed("old"), [""; 0]);
}

#[test]
fn a_list_loses_a_subject_and_a_claim_is_added_without_waiting() {
    let old = made(&scene(["a", "b"], json!({})));
    let claims = json!({"claims": {"email": ["*@example.com"]}});
    assert_eq!(edits(&plan(&scene(["b", "a"], claims), old.clone())), ["- (trust policy)"]);
    let swapped = plan(&scene(["a", "c"], json!({})), old);
    assert_eq!(edits(&swapped), ["- (trust policy)", "+ (trust policy)"]);
    let Write::Edit(_, Edit::Trust(first)) = &swapped.identities["app"].steps[0].write else {
        panic!()
    };
    assert_eq!(first.condition_values(":sub"), ["a"]);
}

#[test]
fn settings_that_leave_the_manifest_go_and_those_of_others_stay() {
    let stated =
        json!({"claims": {"email": "a"}, "tags": {"own": "1"}, "maxSessionDuration": "2h"});
    let (before, mut plain) = (scene("a", stated), scene("a", json!({})));
    let mut role = made(&before);
    plain.record_planned(&plan(&before, role.clone()));
    role.tags.insert("theirs".into(), "1".into());
    let role = after(&plain, Some(role));
    assert_eq!((&role.trust, role.max_session().as_secs()), (&made(&plain).trust, 3600));
    assert!(role.tags.keys().eq(["theirs"]));
}

#[test]
fn a_suspended_role_is_frozen_and_reopens_with_its_old_sessions_denied() {
    let open = made(&scene("a", json!({})));
    let mut scene = scene("b", json!({}));
    scene.request("suspend/app/x");
    let closed = after(&scene, Some(open));
    assert!(closed.trust.statements().any(is_suspension));
    assert!(policy::ends_sessions(&closed.inline["keywell-sessions"], policy::FOREVER));
    assert_eq!(closed.trust.condition_values(":sub"), ["a"]);
    assert_eq!(changes(&plan(&scene, closed.clone())), [""; 0]);

    scene.now = Timestamp::from_second(60).unwrap();
    scene.request("resume/x");
    let reopened = after(&scene, Some(closed));
    assert_eq!(reopened.trust, made(&scene).trust);
    assert_eq!(reopened.inline["keywell-sessions"], policy::sessions(scene.now));
    assert_eq!(changes(&plan(&scene, reopened)), [""; 0]);
}
