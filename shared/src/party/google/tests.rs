use keywell_model::Name;
use keywell_model::state::{Leftover, Ownership};
use serde_json::{Value, json};

use super::provider::{Edit, Provider};
use super::*;
use crate::party::contract::testing::{Scene, URL, changes};
use crate::party::contract::{Effect, Plan};

const ACCOUNT: &str = "web@acme.iam.gserviceaccount.com";

fn scene(block: Value) -> Scene {
    Scene::new("google", json!({"app": {"subject": "app", "google": block}}))
}

/// A project with one pool at most.
#[derive(Clone)]
struct Project {
    pool: Option<Pool>,
    provider: Option<Provider>,
    neighbours: Vec<Provider>,
    policy: policy::Policy,
}

impl Project {
    fn empty() -> Self {
        let policy = serde_json::from_value(json!({"etag": ""})).unwrap();
        Self { pool: None, provider: None, neighbours: Vec::new(), policy }
    }

    /// As a run for `scene` leaves it.
    fn after(scene: &Scene) -> Self {
        let mut project = Self::empty();
        project.converge(scene);
        project
    }

    fn plan(&self, scene: &Scene) -> Plan<Write> {
        let scope = scene.scope();
        let (id, ownership) = pool::choose(&scope, self.pool.as_slice());
        let Self { pool, provider, neighbours, policy } = self.clone();
        let pool = pool.filter(|pool| pool.id() == id);
        let site = Site {
            at: Location { project_number: "1".into(), pool: id, provider: scope.marker.clone() },
            endpoint: Endpoint(None),
            ownership,
            provider: provider
                .filter(|_| pool.as_ref().is_some_and(|it| it.state == State::Active)),
            pool,
            neighbours,
            policies: [(ACCOUNT.parse().unwrap(), Ok(Some(policy)))].into(),
        };
        let found = site.found(&scope);
        scene.plan::<Google>(site, found)
    }

    fn converge(&mut self, scene: &Scene) {
        for step in self.plan(scene).steps() {
            match &step.write {
                Write::CreatePool(at, pool) => {
                    self.pool = Some(Pool { name: at.pool_name(), ..pool.clone() })
                }
                Write::UpdatePool(pool) => self.pool = Some(pool.clone()),
                Write::DeletePool(_) => self.pool.as_mut().unwrap().state = State::Deleted,
                Write::UndeletePool(_) => self.pool.as_mut().unwrap().state = State::Active,
                Write::OpenProvider(at, url) => {
                    let new = Provider { name: at.provider_name(), ..Provider::default() };
                    self.provider = Some(new.edited(&Edit::Trust(url.clone())));
                }
                Write::EditProvider(_, edit) | Write::CreateAttribute(_, edit, _) => {
                    self.provider = Some(self.provider.take().unwrap().edited(edit));
                }
                Write::DeleteProvider(_) => self.provider = None,
                Write::AddMember(_, member) => self.policy = self.policy.clone().with(member),
                Write::RemoveMember(_, member) => self.policy = self.policy.clone().without(member),
            }
        }
    }

    fn pool_id(&self) -> String {
        self.pool.as_ref().unwrap().id().to_owned()
    }
}

/// Each step's effect, action and kind of object.
fn outline(plan: &Plan<Write>) -> Vec<String> {
    let kinds = ["pool", "provider", "attribute", "account"];
    let brief = |change: &String| {
        let words = Vec::from_iter(change.split(' '));
        format!("{}{} {}", words[0], words[1], words.iter().find(|it| kinds.contains(it)).unwrap())
    };
    changes(plan).iter().map(brief).collect()
}

#[test]
fn the_attribute_comes_before_its_member_and_goes_after_it() {
    let mut scene = scene(json!({"serviceAccount": ACCOUNT}));
    let made = ["+create pool", "+create provider", "+create attribute", "+update account"];
    assert_eq!(outline(&Project::empty().plan(&scene)), made);
    let project = Project::after(&scene);
    assert_eq!(outline(&project.plan(&scene)), [""; 0]);
    scene.is_teardown = true;
    assert_eq!(
        outline(&project.plan(&scene)),
        ["-update account", "-delete attribute", "-delete pool"]
    );
}

#[test]
fn only_an_issuer_that_was_never_destroyed_gets_the_pool_of_another_uid() {
    let mut scene = scene(json!({}));
    let live = Project::after(&scene);
    let chosen =
        |scene: &Scene, project: &Project| pool::choose(&scene.scope(), project.pool.as_slice()).0;
    scene.is_teardown = true;
    let mut deleted = live.clone();
    deleted.converge(&scene);
    scene.is_teardown = false;
    assert_eq!(outline(&deleted.plan(&scene))[0], "+update pool");

    scene.uid = "another";
    assert_eq!(chosen(&scene, &live), live.pool_id());
    assert_ne!(chosen(&scene, &deleted), live.pool_id());
    scene.leads.insert("principalSet://iam.googleapis.com/projects/1/pools/its-own/a".into());
    assert_ne!(chosen(&scene, &live), live.pool_id());
    scene.leads.clear();
    let object = format!("{}, abandoned", pool::title(&live.pool_id()));
    scene.left_behind.insert(Leftover { connection: Name::literal("google"), object });
    assert_ne!(chosen(&scene, &live), live.pool_id());
}

#[test]
fn a_retained_attribute_keeps_the_pool_which_no_later_issuer_gets() {
    let mut scene = scene(json!({"deletionPolicy": "retain"}));
    let mut project = Project::after(&scene);
    scene.is_teardown = true;
    assert_eq!(outline(&project.plan(&scene)), ["-release attribute", "-release pool"]);
    project.converge(&scene);
    assert_eq!(outline(&project.plan(&scene)), [""; 0]);
    (scene.is_teardown, scene.uid) = (false, "another");
    assert_eq!(outline(&project.plan(&scene))[0], "+create pool");
}

#[test]
fn another_account_gets_another_attribute() {
    let project = Project::after(&scene(json!({})));
    let plan = project.plan(&scene(json!({"serviceAccount": ACCOUNT})));
    assert_eq!(outline(&plan), ["+create attribute", "+update account", "-delete attribute"]);
}

#[test]
fn a_resumption_enables_only_a_pool_that_keywell_disabled() {
    for is_theirs in [false, true] {
        let mut scene = scene(json!({"serviceAccount": ACCOUNT}));
        let mut project = Project::after(&scene);
        project.pool.as_mut().unwrap().disabled = is_theirs;
        scene.request("suspend/x");
        project.converge(&scene);
        assert!(project.pool.as_ref().unwrap().disabled && project.policy.bindings.is_empty());
        assert_eq!(outline(&project.plan(&scene)), [""; 0]);
        scene.suspensions = Default::default();
        project.converge(&scene);
        assert_eq!((project.pool.unwrap().disabled, project.policy.bindings.len()), (is_theirs, 1));
    }
}

#[test]
fn a_provider_that_trusts_another_issuer_is_closed_while_it_cannot_be_mended() {
    let scene = scene(json!({}));
    let mut project = Project::after(&scene);
    project.provider.as_mut().unwrap().oidc.issuer_uri = "https://stranger.example".into();
    let plan = project.plan(&scene);
    let effect = &plan.steps().next().unwrap().effect;
    assert!(matches!(
        effect,
        Effect::Widens { narrowing: Some(Write::EditProvider(_, Edit::CloseAll)) }
    ));
}

#[test]
fn a_pool_is_adopted_only_if_it_trusts_the_issuer_and_is_never_deleted() {
    let mut scene = scene(json!({"pool": "theirs"}));
    let pool = Some(Pool { name: "pools/theirs".into(), ..Pool::default() });
    let with = |issuer: &str, subject: &str, condition: &str| {
        let provider = json!({"oidc": {"issuerUri": issuer}, "attributeMapping": {"google.subject": subject}, "attributeCondition": condition});
        let neighbours = vec![serde_json::from_value(provider).unwrap()];
        Project { pool: pool.clone(), neighbours, ..Project::empty() }
    };
    for project in [
        with("https://sts.example", "assertion.sub", ""),
        with(URL, "'dev:' + assertion.sub", ""),
        with(URL, "assertion.sub", "assertion.sub == 'a'"),
    ] {
        let plan = project.plan(&scene);
        assert_eq!(
            (plan.steps().count(), plan.shared.problem.unwrap().reason),
            (0, Reason::Foreign)
        );
    }

    let mut project = with(URL, "assertion.sub", "");
    assert_eq!(project.plan(&scene).shared.resource.unwrap().ownership, Ownership::Adopted);
    project.converge(&scene);
    scene.is_teardown = true;
    assert_eq!(outline(&project.plan(&scene)), ["-delete attribute", "-delete provider"]);
}
