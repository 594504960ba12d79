//! What to write in IAM.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::iam::Statement;
use keywell_model::state::{Ownership, Resource};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Result};

use super::desired::{self, Target};
use super::policy::{self, FOREVER, SESSIONS_POLICY};
use super::provider::{self, Findings};
use super::role::{self, Edit, Role, Trust};
use super::settings;
use super::trust::Principal;
use super::{Aws, trust};
use crate::party::contract::{
    Desired, Disposal, ObjectPlan, Observed, Pair, Pairing, Planner, Removal, Scope, Step, Writes,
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
    type Shared = Findings;
    type Object = Role;
    type Write = Write;

    fn stated_address(desired: &Desired<Aws>) -> Option<String> {
        settings::stated_role_name(&desired.grant).map(role::address)
    }

    fn homes(scope: &Scope<'_>, _: &Self::Shared, desired: &Desired<Aws>) -> Vec<String> {
        settings::role_names(scope, desired).iter().map(|name| role::address(name)).collect()
    }

    /// An account's ID never changes.
    fn recognises(_: &Scope<'_>, _: &Observed<Self>) -> bool {
        false
    }

    fn plan_shared(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Self>) -> Result<()> {
        provider::plan(plan, pairing)?;
        // A failure here stops what would widen trust, and not a suspension or a teardown.
        let Findings { account, documents, .. } = pairing.shared;
        let boundary = documents.get(&account.boundary);
        boundary.map_or(Ok(()), |read| account.check_boundary(read.as_deref().ok()))
    }

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let blank = Role::default();
        let target = Target::new(pair, pair.current.unwrap_or(&blank))?;
        let Target { role: desired, resource, disarmed, problem, .. } = &target;
        let edit = |edit| Write::Edit(desired.name.clone(), edit);
        plan.claims.push(pair.shared.account.role_claim(&pair.address));
        plan.resource = Some(resource.clone());
        let notices = [provider::lacks_audience(pair, &target.audience()), target.missing_policy()];
        plan.notice = Problem::merge(notices.into_iter().flatten());

        let Some(current) = pair.current else {
            desired.check_size()?;
            let change = Change::new(Action::Create, desired.title());
            let audience = pair.desired.grant.settings.audience();
            let claims = pair.desired.grant.settings.claims.iter().flatten();
            let change =
                change.set("subject", join(&pair.desired.subjects)).set("audience", audience);
            let change = claims.fold(change, |change, (name, patterns)| {
                change.set(&format!("claim {name}"), join(patterns.as_slice()))
            });
            let (attached, inline, tags, max_session) = Default::default();
            let bare = Role { attached, inline, tags, max_session, ..desired.clone() };
            let edits = bare.edits(desired, disarmed, Trust::Widens);
            plan.steps
                .push(Step::widening(change, Write::CreateRole(Box::new(bare), resource.clone())));
            // None of these can run unless the role is made, so they wait with it.
            plan.steps
                .extend(edits.into_iter().map(|it| Step::widening(it.change, edit(it.write))));
            return Ok(());
        };
        if let Some(narrower) = target.narrower_trust().map(Edit::Trust) {
            plan.steps.push(Step::narrowing_part(current.describe_edit(&narrower), edit(narrower)));
        }
        let is_covered =
            current.trust == desired.trust || trust::covers(&current.trust, &desired.trust);
        let trust = if is_covered { Trust::Narrows } else { Trust::Widens };
        plan.steps
            .extend(current.edits(desired, disarmed, trust).into_iter().map(|it| it.map(&edit)));
        Problem::fail_on_any(problem.clone()).and(desired.check_size())
    }

    fn remove(scope: &Scope<'_>, removal: &Removal<'_, Self>) -> Writes<Self> {
        let role = removal.object;
        let change = |action| Change::new(action, role.title());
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

    /// Its sessions are all denied, since IAM goes on giving out new ones for a while. A role that
    /// has other callers too must go on serving those.
    fn close(scope: &Scope<'_>, _: &str, role: &Role, ownership: Ownership) -> Writes<Self> {
        let principal = Principal::new(&role.account, scope.url);
        let is_shared = ownership == Ownership::Adopted
            && role.trust.statements().any(|it| it.allows() && !principal.is_alone_in(it));
        let mut edits = Vec::new();
        if !is_shared && !policy::ends_sessions(&role.inline_policy(SESSIONS_POLICY), FOREVER) {
            // IAM lets keywell put a policy only under the stack's boundary.
            if role.boundary.is_empty() {
                edits.push(Edit::Boundary(role.account.boundary.clone()));
            }
            edits.push(Edit::PutInline(SESSIONS_POLICY.to_owned(), policy::sessions(FOREVER)));
        }
        let deny = principal.suspension();
        if !role.trust.has(Statement(&deny)) {
            let others = role.trust.statements().filter(|&it| !trust::is_suspension(it));
            let statements = others.map(|it| it.0.clone()).chain([deny]);
            edits.push(Edit::Trust(role.trust.clone().with(statements)));
            let ending = Edit::PutInline(SESSIONS_POLICY.to_owned(), policy::sessions(scope.now));
            edits.extend(is_shared.then_some(ending));
        }
        let write = |edit| (role.describe_edit(&edit), Write::Edit(role.name.clone(), edit));
        edits.into_iter().map(write).collect()
    }

    fn end_issued(_: &Scope<'_>, _: &Name, role: &Role, cutoff: Timestamp) -> Writes<Self> {
        let present = role.inline_policy(SESSIONS_POLICY);
        if role.created_at > cutoff || policy::ends_sessions(&present, cutoff) {
            return Vec::new();
        }
        let change = Change::new(Action::Delete, format!("sessions of {}", role.title()));
        let edit = Edit::PutInline(SESSIONS_POLICY.to_owned(), policy::sessions(cutoff));
        vec![(change.note("workloads must assume it again"), Write::Edit(role.name.clone(), edit))]
    }

    fn remove_shared(pairing: &Pairing<'_, Self>) -> Option<ObjectPlan<Write>> {
        provider::clean_up(pairing)
    }
}
