//! What to write at Tailscale.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::TailscaleSettings;
use super::policy::{self, TagOwners};
use super::settings::{AUDIENCE, CLIENT_ID, needs_tags};
use crate::party::rest::nullable;
use crate::party::{self, Plan, Step, Tenure, Track};
use crate::preview::{self, Change, join};
use crate::state::Holding;
use crate::store::Claim;
use crate::{Name, Problem, Reason, Result, pattern};

type Assignment<'a> = party::Assignment<'a, TailscaleSettings>;
type Wanted<'a> = party::Wanted<'a, TailscaleSettings>;

pub(crate) struct Observed {
    /// The live federated identities that are marked, held or to be adopted, by client ID.
    pub(super) identities: BTreeMap<String, Federated>,
    /// Empty if no identity asks for any.
    pub(super) tag_owners: Result<Rc<TagOwners>>,
    pub(super) may_edit_policy: bool,
    /// The managing credential's.
    pub(super) scopes: Vec<String>,
}

/// The writable fields of a federated identity. An update replaces them all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Federated {
    pub(super) description: String,
    issuer: String,
    subject: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    audience: String,
    #[serde(deserialize_with = "nullable")]
    scopes: BTreeSet<String>,
    #[serde(deserialize_with = "nullable")]
    tags: BTreeSet<String>,
    #[serde(deserialize_with = "nullable")]
    custom_claim_rules: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    AddTagOwners(TagOwners),
    Create(Federated, Tenure),
    Update(String, Federated),
    Delete(String),
}

pub(super) fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
    let mut ours: BTreeMap<Name, Vec<(&str, Tenure)>> = BTreeMap::new();
    for (id, identity) in &observed.identities {
        if let Some((name, tenure)) = assignment.owner(id, &identity.description) {
            ours.entry(name).or_default().push((id, tenure));
        }
    }

    let mut plan = Plan::default();
    let adopted = assignment.wanted.values().filter_map(|wanted| wanted.grant.adopt.as_deref());
    let mut in_use: BTreeSet<&str> = adopted.collect();
    for (&name, wanted) in &assignment.wanted {
        // Of duplicates, the one whose client ID is already in SSM is kept.
        let held = assignment.held.identities.get(name).map(|holding| holding.id.as_str());
        let candidates = ours.get(name).into_iter().flatten().map(|(id, _)| *id);
        let found = candidates.filter(|id| !in_use.contains(id)).min_by_key(|id| Some(*id) != held);
        let id = wanted.grant.adopt.as_deref().or(found);
        let track = Track::planned(|track| converge(track, assignment, observed, wanted, id));
        // While the object to adopt cannot be had, the one in service stays.
        in_use.extend(found.filter(|_| id == found || track.holding.is_none()));
        plan.identities.insert(name.clone(), track);
    }

    for (name, objects) in &ours {
        for &(id, tenure) in objects.iter().filter(|(id, _)| !in_use.contains(id)) {
            let is_wanted = assignment.wanted.contains_key(name);
            let is_held = assignment.held.identities.get(name).is_some_and(|held| held.id == id);
            let is_duplicate = is_wanted && !is_held && tenure != Tenure::Adopted;
            let step = if tenure == Tenure::Owned || is_duplicate {
                let change = Change::new(preview::Action::Delete, describe(name))
                    .note(format!("{id} stops working"));
                Some(Step::narrowing(change, Action::Delete(id.to_owned())))
            } else {
                release(assignment, name, id, &observed.identities[id])
            };
            plan.track(name).steps.extend(step);
        }
    }
    plan
}

fn converge(
    track: &mut Track<Action>,
    assignment: &Assignment<'_>,
    observed: &Observed,
    wanted: &Wanted<'_>,
    id: Option<&str>,
) -> Result<()> {
    let object = describe(wanted.name);
    let Some((id, current)) = id.and_then(|id| observed.identities.get_key_value(id)) else {
        wanted.check_may_create()?;
        let desired = Federated::wanted(assignment, wanted, wanted.grant.tenure(), "");
        check_scopes(&desired, observed)?;
        track.steps.extend(add_tag_owners(wanted, observed)?);
        let change = Federated::default().diff(&desired, preview::Action::Create, object);
        track.steps.push(Step::widening(change, Action::Create(desired, wanted.grant.tenure())));
        return Ok(());
    };

    let tenure = assignment.take_over(wanted, id, &current.description, id)?;
    if tenure == Tenure::Adopted {
        track.claims.push(Claim::new("Tailscale identity", id));
    }
    let desired = Federated::wanted(assignment, wanted, tenure, &current.audience);
    track.holding = Some(desired.holding(id, tenure));
    // A problem with the policy or the credential must not hold up an update that narrows.
    let policy = add_tag_owners(wanted, observed).map(|step| track.steps.extend(step));
    if *current == desired {
        return policy;
    }
    let change = current.diff(&desired, preview::Action::Update, object);
    let write = |identity: &Federated| Action::Update(id.clone(), identity.clone());
    track.steps.push(Step::replacing(
        change,
        [current, &current.common(&desired), &desired],
        write,
    ));
    policy.and(check_scopes(&desired, observed))
}

fn add_tag_owners(wanted: &Wanted<'_>, observed: &Observed) -> Result<Option<Step<Action>>> {
    let needed = &wanted.grant.settings.tag_owners;
    if needed.is_empty() {
        return Ok(None);
    }
    let missing = policy::missing(needed, &*observed.tag_owners.clone()?);
    if missing.is_empty() {
        return Ok(None);
    }
    if !observed.may_edit_policy {
        let lines =
            missing.iter().map(|(tag, owners)| format!("\"{tag}\": {}", serde_json::json!(owners)));
        return Err(Problem::new(
            Reason::TagOwnersMissing,
            format!("the tailnet policy's tagOwners lacks {}", join(lines)),
            "add that to the policy file, or connect with `editPolicy` so that keywell does",
        ));
    }
    let change = Change::new(preview::Action::Update, "tagOwners in the tailnet policy");
    let change = missing
        .iter()
        .fold(change, |change, (tag, owners)| change.field(tag, "", format!("[{}]", join(owners))));
    Ok(Some(Step::widening(change, Action::AddTagOwners(missing))))
}

/// A credential can grant only the scopes that it has.
fn check_scopes(desired: &Federated, observed: &Observed) -> Result<()> {
    let lacking = join(desired.scopes.iter().filter(|scope| !has_scope(&observed.scopes, scope)));
    if lacking.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        Reason::Denied,
        format!("the connection's credential cannot grant scopes that it lacks: {lacking}"),
        "add them to that credential; `keywell connect tailscale -f` lists all that it needs",
    ))
}

/// Whether holding the scopes `held` includes `scope`.
pub fn has_scope(held: &[String], scope: &str) -> bool {
    let writable = scope.strip_suffix(":read");
    held.iter().any(|held| {
        held == "all"
            || held == scope
            || writable.is_some_and(|writable| held == writable || held == "all:read")
    })
}

fn release(
    assignment: &Assignment<'_>,
    name: &Name,
    id: &str,
    current: &Federated,
) -> Option<Step<Action>> {
    current.description.starts_with(&assignment.marker_prefix).then(|| {
        let description = name.shortened(50).to_string();
        let unmarked = Federated { description, ..current.clone() };
        let change = Change::new(preview::Action::Release, describe(name));
        Step::narrowing(change, Action::Update(id.to_owned(), unmarked))
    })
}

fn describe(identity: &Name) -> String {
    format!("Tailscale identity {identity}")
}

impl Federated {
    /// With no audience in the manifest, the present one stays: workloads are set up with it.
    fn wanted(
        assignment: &Assignment<'_>,
        wanted: &Wanted<'_>,
        tenure: Tenure,
        audience: &str,
    ) -> Self {
        let settings = &wanted.grant.settings;
        let held = assignment.held.identities.get(wanted.name).filter(|_| !audience.is_empty());
        let held = held.filter(|_| {
            wanted.grant.adopt.as_ref().is_none_or(|id| held.is_some_and(|h| &h.id == id))
        });
        let stated =
            settings.audience.as_ref().or(held.and_then(|held| held.outputs.get(AUDIENCE)));
        Self {
            description: assignment.marker_text(wanted.name, tenure),
            issuer: assignment.url.to_owned(),
            subject: wanted.identity.subject(),
            audience: stated.map_or(audience, String::as_str).to_owned(),
            scopes: settings.scopes.clone(),
            tags: settings.tags.clone(),
            custom_claim_rules: settings.claims.clone(),
        }
    }

    pub(super) fn holding(&self, id: &str, tenure: Tenure) -> Holding {
        Holding::new(id, tenure, [(CLIENT_ID, id), (AUDIENCE, &self.audience)])
    }

    /// As much of `desired` as adds no trust to `self`.
    fn common(&self, desired: &Self) -> Self {
        let narrower = |old: &String, new: &String| {
            if pattern::covers(old, new) { new.clone() } else { old.clone() }
        };
        let mut rules = desired.custom_claim_rules.clone();
        for (claim, old) in &self.custom_claim_rules {
            let rule = rules.get(claim).map_or_else(|| old.clone(), |new| narrower(old, new));
            rules.insert(claim.clone(), rule);
        }
        let mut common = Self {
            description: desired.description.clone(),
            subject: narrower(&self.subject, &desired.subject),
            scopes: &self.scopes & &desired.scopes,
            tags: &self.tags & &desired.tags,
            custom_claim_rules: rules,
            ..self.clone()
        };
        // Tailscale takes no identity without a scope, nor some scopes without a tag.
        if common.scopes.is_empty() {
            common.scopes.clone_from(&self.scopes);
        }
        if common.tags.is_empty() && common.scopes.iter().any(|scope| needs_tags(scope)) {
            common.tags.clone_from(&self.tags);
        }
        common
    }

    fn diff(&self, to: &Self, action: preview::Action, object: String) -> Change {
        let Self { description, issuer, subject, audience, scopes, tags, custom_claim_rules } =
            self;
        let rules = |rules: &BTreeMap<_, _>| {
            join(rules.iter().map(|(claim, rule)| format!("{claim}={rule}")))
        };
        Change::new(action, object)
            .field("issuer", issuer, &to.issuer)
            .field("subject", subject, &to.subject)
            .field("audience", audience, &to.audience)
            .field("scopes", join(scopes), join(&to.scopes))
            .field("tags", join(tags), join(&to.tags))
            .field("claims", rules(custom_claim_rules), rules(&to.custom_claim_rules))
            .field("description", description, &to.description)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::party::Effect;
    use crate::party::testing::Scene;

    fn scene(scopes: &str) -> Scene {
        Scene::new(
            "tailscale",
            &format!("{{app: {{subject: app, tailscale: {{scopes: {scopes}}}}}}}"),
        )
    }

    /// The identity as `scene` wants it, or with other scopes.
    fn made(scene: &Scene, scopes: &[&str]) -> Federated {
        let assignment = scene.at(0);
        let wanted = assignment.wanted.values().next().unwrap();
        let scopes = scopes.iter().map(|&scope| scope.to_owned()).collect();
        Federated { scopes, ..Federated::wanted(&assignment, wanted, Tenure::Owned, "audience") }
    }

    fn steps<const N: usize>(
        scene: &Scene,
        identities: [(&str, Federated); N],
    ) -> Vec<Step<Action>> {
        let observed = Observed {
            identities: identities.map(|(id, identity)| (id.to_owned(), identity)).into(),
            tag_owners: Ok(Rc::default()),
            may_edit_policy: false,
            scopes: vec!["all".to_owned()],
        };
        plan(&scene.at(0), &observed)
            .identities
            .into_values()
            .flat_map(|track| track.steps)
            .collect()
    }

    #[test]
    fn of_duplicates_the_one_in_ssm_stays() {
        let mut scene = scene("[dns]");
        let identity = made(&scene, &["dns"]);
        scene.held.identities.insert(Name::literal("app"), identity.holding("b", Tenure::Owned));
        let steps = steps(&scene, [("a", identity.clone()), ("b", identity)]);
        assert_eq!(
            steps.iter().map(|step| &step.action).collect::<Vec<_>>(),
            [&Action::Delete("a".to_owned())]
        );
    }

    #[test]
    fn a_look_alike_is_neither_used_nor_deleted() {
        let scene = scene("[dns]");
        let theirs = Federated { description: "app".to_owned(), ..made(&scene, &["dns"]) };
        assert!(matches!(
            steps(&scene, [("a", theirs)])[..],
            [Step { action: Action::Create(..), .. }]
        ));
    }

    #[test]
    fn swapping_a_scope_can_drop_the_old_one_without_waiting() {
        let scene = scene("[dns, users]");
        let steps = steps(&scene, [("a", made(&scene, &["dns", "webhooks"]))]);
        let narrowed = Action::Update("a".to_owned(), made(&scene, &["dns"]));
        assert!(
            matches!(&steps[0].effect, Effect::Widens { narrowing: Some(action) } if *action == narrowed)
        );
    }
}
