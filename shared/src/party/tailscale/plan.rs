//! What to write at Tailscale.

use std::rc::Rc;

use keywell_model::change::{Action, Change};
use keywell_model::state::{Claim, Ownership};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, Result};

use super::Tailscale;
use super::identity::Federated;
use super::policy::{self, TagOwners};
use super::settings::{AUDIENCE, has_scope};
use crate::party::contract::{Disposal, ObjectPlan, Pair, Planner, Removal, Scope, Step};

/// Tailscale's limit on a description.
const MAX_DESCRIPTION: usize = 50;

pub(crate) struct Tailnet {
    /// Empty if no identity asks for any.
    pub(super) tag_owners: Result<Rc<TagOwners>>,
    pub(super) may_edit_policy: bool,
    /// The managing credential's.
    pub(super) scopes: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Write {
    AddTagOwners(TagOwners),
    Create(Federated, Ownership),
    Update(String, Federated),
    Delete(String),
}

impl Planner for Tailscale {
    type Shared = Tailnet;
    type Object = Federated;
    type Write = Write;

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let tailnet = pair.shared;
        let object = describe(&pair.desired.name);
        let tag_owners = &pair.desired.grant.settings.tag_owners;
        let desired = desired(pair);
        let Some((id, current)) = pair.current else {
            check_scopes(&desired, tailnet)?;
            add_tag_owners(plan, tag_owners, tailnet)?;
            let change = Federated::default().diff(&desired, Action::Create, object);
            plan.steps.push(Step::widening(change, Write::Create(desired, pair.ownership)));
            return Ok(());
        };

        if pair.ownership == Ownership::Adopted {
            plan.claims.push(Claim::new("Tailscale identity", id));
        }
        plan.resource = Some(desired.resource(id, pair.ownership));
        // A problem with the policy or the credential must not hold up an update that narrows.
        let policy = add_tag_owners(plan, tag_owners, tailnet);
        if *current == desired {
            return policy;
        }
        let change = current.diff(&desired, Action::Update, object);
        let write = |identity: &Federated| Write::Update(id.to_owned(), identity.clone());
        plan.steps.push(Step::replacing(
            change,
            [current, &current.common(&desired), &desired],
            write,
        ));
        policy.and(check_scopes(&desired, tailnet))
    }

    fn remove(_: &Scope<'_>, removal: &Removal<'_, Self>) -> (Change, Write) {
        let (object, id) = (describe(&removal.identity), removal.address.to_owned());
        match removal.disposal {
            Disposal::Delete => {
                let change =
                    Change::new(Action::Delete, object).note(format!("{id} stops working"));
                (change, Write::Delete(id))
            }
            Disposal::Release => {
                let description = removal.identity.shortened(MAX_DESCRIPTION).to_string();
                let unmarked = Federated { description, ..removal.object.clone() };
                (Change::new(Action::Release, object), Write::Update(id, unmarked))
            }
        }
    }
}

fn desired(pair: &Pair<'_, Tailscale>) -> Federated {
    let settings = &pair.desired.grant.settings;
    Federated {
        description: pair.marker.clone(),
        issuer: pair.scope.url.to_owned(),
        subject: pair.desired.subject.clone(),
        audience: settings.audience.clone().unwrap_or_else(|| audience_in_use(pair)),
        scopes: settings.scopes.clone(),
        tags: settings.tags.clone(),
        custom_claim_rules: settings.claims.clone(),
    }
}

/// The one that workloads are set up with. Empty for a new identity: Tailscale then generates one.
fn audience_in_use(pair: &Pair<'_, Tailscale>) -> String {
    let Some((id, current)) = pair.current else {
        return String::new();
    };
    let recorded = pair.scope.recorded.identities.get(&pair.desired.name);
    let recorded = recorded.filter(|resource| resource.id == id);
    recorded
        .and_then(|resource| resource.outputs.get(AUDIENCE))
        .unwrap_or(&current.audience)
        .clone()
}

fn add_tag_owners(
    plan: &mut ObjectPlan<Write>,
    needed: &TagOwners,
    tailnet: &Tailnet,
) -> Result<()> {
    if needed.is_empty() {
        return Ok(());
    }
    let missing = policy::missing(needed, &*tailnet.tag_owners.clone()?);
    if missing.is_empty() {
        return Ok(());
    }
    if !tailnet.may_edit_policy {
        let lines =
            missing.iter().map(|(tag, owners)| format!("\"{tag}\": {}", serde_json::json!(owners)));
        return Err(Problem::new(
            Reason::TagOwnersMissing,
            format!("the tailnet policy's tagOwners lacks {}", join(lines)),
            "add that to the policy file, or connect with `editPolicy` so that keywell does",
        ));
    }
    let mut change = Change::new(Action::Update, "tagOwners in the tailnet policy");
    for (tag, owners) in &missing {
        change = change.set(tag, format!("[{}]", join(owners)));
    }
    plan.steps.push(Step::widening(change, Write::AddTagOwners(missing)));
    Ok(())
}

/// A credential can grant only the scopes that it has.
fn check_scopes(desired: &Federated, tailnet: &Tailnet) -> Result<()> {
    let lacking = join(desired.scopes.iter().filter(|scope| !has_scope(&tailnet.scopes, scope)));
    if lacking.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        Reason::Denied,
        format!("the connection's credential cannot grant scopes that it lacks: {lacking}"),
        "add them to that credential; `keywell connect tailscale -f` lists all that it needs",
    ))
}

fn describe(identity: &Name) -> String {
    format!("Tailscale identity {identity}")
}
