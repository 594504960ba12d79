//! What to write in IAM.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::state::{Claim, Resource};
use keywell_model::{Name, Problem, Reason, Result};

use super::desired::{self, Target};
use super::policy::{self, SESSIONS_POLICY};
use super::provider::{self, Account};
use super::role::{self, Edit, Role, Trust};
use super::settings::{self, MAX_INLINE_POLICY};
use super::{Aws, trust};
use crate::party::contract::{
    Desired, Disposal, ObjectPlan, Pair, Pairing, Planner, Removal, Scope, Step, Writes,
};

#[derive(Debug)]
pub(crate) enum Write {
    CreateProvider {
        url: String,
        audiences: BTreeSet<String>,
    },
    AddAudiences {
        arn: String,
        audiences: BTreeSet<String>,
    },
    RemoveAudiences {
        arn: String,
        audiences: BTreeSet<String>,
    },
    ReleaseProvider {
        arn: String,
    },
    DeleteProvider {
        arn: String,
    },
    /// The resource is complete but for the ID.
    CreateRole(Box<Role>, Resource),
    DeleteRole(Box<Role>),
    Edit(String, Edit),
}

impl Planner for Aws {
    type Shared = Account;
    type Object = Role;
    type Write = Write;

    fn stated_address(desired: &Desired<Aws>) -> Option<String> {
        settings::stated_role_name(&desired.grant).map(role::address)
    }

    fn homes(scope: &Scope<'_>, desired: &Desired<Aws>) -> Vec<String> {
        settings::role_names(scope, desired).iter().map(|name| role::address(name)).collect()
    }

    fn plan_shared(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Self>) -> Result<()> {
        provider::plan(plan, pairing)
    }

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let (subject, blank) = (&pair.desired.subject, Role::default());
        let target = Target::new(pair, pair.current.unwrap_or(&blank))?;
        let Target { role: desired, resource, disarmed, problem, .. } = &target;
        let edit = |edit| Write::Edit(desired.name.clone(), edit);
        plan.claims.push(Claim::new("role name", &pair.address));
        plan.resource = Some(resource.clone());
        let notices = [provider::lacks_audience(pair, &target.audience()), target.missing_policy()];
        plan.notice = Problem::merge(notices.into_iter().flatten());

        let Some(current) = pair.current else {
            check_size(desired)?;
            let change = Change::new(Action::Create, role::describe(&desired.name));
            let audience = pair.desired.grant.settings.audience();
            let change = change.set("subject", subject).set("audience", audience);
            let bare =
                Role { attached: BTreeSet::new(), inline: BTreeMap::new(), ..desired.clone() };
            let edits = bare.edits(desired, disarmed, Trust::Widens);
            plan.steps
                .push(Step::widening(change, Write::CreateRole(Box::new(bare), resource.clone())));
            // None of these can run unless the role is made, so they wait with it.
            plan.steps
                .extend(edits.into_iter().map(|it| Step::widening(it.change, edit(it.write))));
            return Ok(());
        };
        let is_covered = current.trust == desired.trust
            || trust::covers(&current.trust, |subject| target.trust(subject), subject);
        let trust = if is_covered { Trust::Narrows } else { Trust::Widens };
        plan.steps
            .extend(current.edits(desired, disarmed, trust).into_iter().map(|it| it.map(&edit)));
        Problem::fail_on_any(problem.clone()).and(check_size(desired))
    }

    fn remove(scope: &Scope<'_>, removal: &Removal<'_, Self>) -> Writes<Self> {
        let role = removal.object;
        let change = |action| Change::new(action, role::describe(&role.name));
        if removal.disposal == Disposal::Delete {
            return vec![(change(Action::Delete), Write::DeleteRole(Box::new(role.clone())))];
        }
        let edits = role.edits(&desired::released(scope, role), &BTreeMap::new(), Trust::Narrows);
        let edits = edits.into_iter().map(|step| (step.change, step.write));
        let unmark = removal.is_marked.then(|| (change(Action::Release), Edit::Unmark));
        edits
            .chain(unmark)
            .map(|(change, edit)| (change, Write::Edit(role.name.clone(), edit)))
            .collect()
    }

    fn end_issued(_: &Scope<'_>, _: &Name, role: &Role, cutoff: Timestamp) -> Writes<Self> {
        let present = role.inline_policy(SESSIONS_POLICY);
        if role.created_at > cutoff || policy::ends_sessions(&present, cutoff) {
            return Vec::new();
        }
        let change =
            Change::new(Action::Delete, format!("sessions of {}", role::describe(&role.name)));
        let edit = Edit::PutInline(SESSIONS_POLICY.to_owned(), policy::sessions(cutoff));
        vec![(change.note("workloads must assume it again"), Write::Edit(role.name.clone(), edit))]
    }

    fn remove_shared(pairing: &Pairing<'_, Self>) -> Option<ObjectPlan<Write>> {
        provider::clean_up(pairing)
    }
}

/// Room is kept for ending the role's sessions.
fn check_size(role: &Role) -> Result<()> {
    let mut inline = role.inline.clone();
    inline.insert(SESSIONS_POLICY.to_owned(), policy::sessions(Timestamp::UNIX_EPOCH));
    let size: usize = inline.values().map(|policy| policy.to_string().len()).sum();
    if size <= MAX_INLINE_POLICY {
        return Ok(());
    }
    Err(Problem::new(
        Reason::LimitExceeded,
        format!(
            "with keywell's own, the inline policies have {size} characters; IAM takes {MAX_INLINE_POLICY}"
        ),
        "move statements from `inlinePolicy` to a managed policy",
    ))
}
