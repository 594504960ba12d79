use Ownership::{Adopted, Owned, Retained};
use jiff::Timestamp;
use keywell_model::manifest::{Flaw, Grant};
use serde_json::{Value, json};

use super::*;
use crate::party::contract::testing::Scene;
use crate::party::contract::{Info, ObjectPlan, Rules, Writes, check_party, check_server};

/// A party that chooses IDs, unless a block has an `at`, or `named` for names of its own.
struct Plain;

impl Rules for Plain {
    const INFO: Info = Info::federated("", &[]);
    type Settings = BTreeMap<String, String>;

    fn check(_: &Grant<Self::Settings>) -> Vec<Flaw> {
        Vec::new()
    }
}

impl Planner for Plain {
    type Shared = ();
    type Object = ();
    type Write = ();

    fn stated_address(Desired { grant, .. }: &Desired<Self>) -> Option<String> {
        grant.adopt.clone().or(grant.settings.get("at").cloned())
    }

    fn homes(_: &Scope<'_>, _: &Self::Shared, desired: &Desired<Self>) -> Vec<String> {
        let is_named = ["at", "named"].iter().any(|it| desired.grant.settings.contains_key(*it));
        if is_named { names_for(&desired.name).into() } else { Vec::new() }
    }

    fn plan_object(_: &mut ObjectPlan<()>, _: &Pair<'_, Self>) -> Result<()> {
        unreachable!("pairing plans nothing")
    }

    fn remove(_: &Scope<'_>, _: &Removal<'_, Self>) -> Writes<Self> {
        unreachable!("pairing removes nothing")
    }

    fn close(_: &Scope<'_>, _: &str, (): &(), _: Ownership) -> Writes<Self> {
        unreachable!("pairing closes nothing")
    }

    fn end_issued(_: &Scope<'_>, _: &Name, (): &(), _: Timestamp) -> Writes<Self> {
        unreachable!("pairing ends nothing")
    }
}

/// One identity, `app`, with this block.
fn scene(block: Value) -> Scene {
    Scene::new("party", json!({"app": {"party": block}}))
}

fn found(id: &str, marker: &str) -> Found<()> {
    let (id, marker) = (id.to_owned(), marker.to_owned());
    Found { address: id.clone(), title: id.clone(), id, marker, object: Ok(()) }
}

/// What each identity gets, and then what goes.
fn verdicts(scene: &Scene, found: impl Into<Vec<Found<()>>>) -> Vec<String> {
    let (scope, desired) = (scene.scope(), scene.desired());
    let observed = Observed::<Plain> { shared: (), found: found.into() };
    let pairing = pair(&scope, &desired, &observed);
    let pairs = pairing.pairs.iter().map(|(name, pair)| match pair {
        Ok(pair) => {
            format!(
                "{name}: {} {:?}",
                pair.current.map_or("new", |()| &pair.address),
                pair.ownership
            )
        }
        Err(problem) => format!("{name}: {}", problem.reason),
    });
    let removals = pairing.removals.iter().map(|removal| {
        let when = if removal.is_duplicate { "now" } else { "afterwards" };
        format!("{:?} {} {when}", removal.disposal, removal.found.address)
    });
    let unreadable = pairing.unreadable.iter().map(|(identity, _)| {
        format!("unknown for {}", identity.as_ref().map_or("all", Name::as_str))
    });
    pairs.chain(removals).chain(unreadable).collect()
}

#[test]
fn a_look_alike_is_neither_used_nor_deleted() {
    let theirs = [found("a", "app")];
    assert_eq!(verdicts(&scene(json!({})), theirs.as_slice()), ["app: new Owned"]);
    assert_eq!(verdicts(&scene(json!({"at": "a"})), theirs.as_slice()), ["app: Foreign"]);
}

#[test]
fn the_marker_or_the_record_is_enough() {
    let mut scene = scene(json!({}));
    assert_eq!(verdicts(&scene, [found("a", &scene.marker("app", Owned))]), ["app: a Owned"]);
    scene.record("app", "a", Owned);
    assert_eq!(verdicts(&scene, [found("a", "erased")]), ["app: a Owned"]);
}

#[test]
fn another_issuers_marker_outweighs_the_record_and_adopt() {
    let theirs = [found("a", "keywell-000000000000-o app")];
    let mut restored = scene(json!({}));
    restored.record("app", "a", Owned);
    assert_eq!(verdicts(&restored, theirs.as_slice()), ["app: new Owned"]);
    assert_eq!(verdicts(&scene(json!({"adopt": "a"})), theirs.as_slice()), ["app: Claimed"]);
}

#[test]
fn of_duplicates_the_recorded_one_stays() {
    let mut scene = scene(json!({"deletionPolicy": "retain"}));
    scene.record("app", "b", Retained);
    let both = ["a", "b"].map(|id| found(id, &scene.marker("app", Retained)));
    assert_eq!(verdicts(&scene, both), ["app: b Retained", "Delete a now"]);
}

#[test]
fn a_retained_object_at_an_earlier_address_is_no_duplicate() {
    let scene = scene(json!({"at": "b"}));
    let old = [found("a", &scene.marker("app", Retained))];
    assert_eq!(verdicts(&scene, old), ["app: new Owned", "Release a afterwards"]);
}

#[test]
fn the_object_in_service_waits_for_the_one_to_adopt() {
    let scene = scene(json!({"adopt": "b"}));
    let own = || found("a", &scene.marker("app", Owned));
    assert_eq!(verdicts(&scene, [own()]), ["app: NotFound", "Delete a afterwards"]);
    assert_eq!(
        verdicts(&scene, [own(), found("b", "")]),
        ["app: b Adopted", "Delete a afterwards"]
    );
}

#[test]
fn an_adopted_object_stays_so_whatever_a_later_manifest_says() {
    let scene = scene(json!({}));
    assert_eq!(verdicts(&scene, [found("a", &scene.marker("app", Adopted))]), ["app: a Adopted"]);
}

#[test]
fn what_marker_record_or_last_manifest_would_keep_is_kept() {
    for (marked, recorded, policy, verdict) in [
        (Owned, Owned, "delete", "Delete a afterwards"),
        (Retained, Owned, "delete", "Release a afterwards"),
        (Owned, Adopted, "delete", "Release a afterwards"),
        (Owned, Owned, "retain", "Release a afterwards"),
    ] {
        let mut scene = scene(json!({"deletionPolicy": policy}));
        scene.is_teardown = true;
        scene.record("app", "a", recorded);
        assert_eq!(verdicts(&scene, [found("a", &scene.marker("app", marked))]), [verdict]);
    }
}

#[test]
fn an_object_passes_only_from_an_identity_that_needs_none() {
    let new = json!({"party": {"adopt": "a"}});
    let both = Scene::new("party", json!({"new": new, "old": {"party": {}}}));
    let object = [found("a", &both.marker("old", Owned))];
    assert_eq!(verdicts(&both, object.as_slice()), ["new: Claimed", "old: a Owned"]);
    assert_eq!(verdicts(&Scene::new("party", json!({"new": new})), object), ["new: a Adopted"]);
}

#[test]
fn two_identities_never_share_an_address() {
    let block = json!({"party": {"at": "a"}});
    let scene = Scene::new("party", json!({"one": block, "two": block}));
    assert_eq!(verdicts(&scene, []), ["one: new Owned", "two: Claimed"]);
}

#[test]
fn a_long_name_is_found_by_its_shortened_label() {
    const LONG: &str = "an-identity-with-a-name-that-no-marker-has-room-for";
    let scene = Scene::new("party", json!({LONG: {"party": {}}}));
    let object = [found("a", &scene.marker(LONG, Owned))];
    assert_eq!(verdicts(&scene, object), [format!("{LONG}: a Owned")]);
}

#[test]
fn what_cannot_be_read_is_neither_created_nor_deleted() {
    let mut scene = scene(json!({"at": "a"}));
    scene.record("gone", "b", Owned);
    let down = Problem::new(Reason::Unavailable, "", "");
    let unreadable = ["a", "b", "c"].map(|id| Found { object: Err(down.clone()), ..found(id, "") });
    assert_eq!(
        verdicts(&scene, unreadable),
        ["app: Unavailable", "unknown for gone", "unknown for all"]
    );
}

#[test]
fn each_connection_of_a_party_sees_only_its_own_grant() {
    let scene = scene(json!([{"connection": "other", "at": "a"}, {"at": "b"}]));
    assert_eq!(
        verdicts(&scene, [found("a", ""), found("b", &scene.marker("app", Owned))]),
        ["app: b Owned"]
    );
}

#[test]
fn a_rename_keeps_the_object_with_or_without_its_line() {
    let renamed = json!({"new": {"renamedFrom": "old", "party": {"named": ""}}});
    let scene = Scene::new("party", renamed);
    assert_eq!(verdicts(&scene, [found("old", &scene.marker("old", Owned))]), ["new: old Owned"]);
    let later = Scene::new("party", json!({"new": {"party": {"named": ""}}}));
    assert_eq!(verdicts(&later, [found("old", &later.marker("new", Owned))]), ["new: old Owned"]);
}

#[test]
fn a_former_name_that_is_used_again_gets_an_object_of_its_own() {
    let block = json!({"party": {"named": ""}});
    let scene = Scene::new("party", json!({"a": block, "b": block}));
    let object = [found("a", &scene.marker("b", Owned))];
    assert_eq!(verdicts(&scene, object), ["a: new Owned", "b: a Owned"]);
}

#[test]
fn another_server_is_refused_unless_it_shows_a_recorded_object() {
    let mut scene = scene(json!({}));
    scene.recorded.server = Some("first".to_owned());
    scene.recorded.party = Some(Name::literal("party"));
    let check = |scene: &Scene, server, id| {
        let observed = Observed::<Plain> { shared: (), found: vec![found(id, "")] };
        check_server(&scene.scope(), Some(server), &observed).map_err(|problem| problem.reason)
    };
    assert_eq!(check(&scene, "second", "b"), Ok(()), "nothing is left at the first");
    assert_eq!(check_party(&scene.scope(), &Name::literal("other")), Ok(()));
    scene.record("app", "a", Owned);
    assert_eq!(check(&scene, "second", "b"), Err(Reason::OtherServer));
    assert_eq!(check(&scene, "second", "a"), Ok(()));
    assert_eq!(check(&scene, "first", "b"), Ok(()), "it was deleted by hand");
    assert!(check_party(&scene.scope(), &Name::literal("other")).is_err());
}
