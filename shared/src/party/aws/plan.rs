//! What to write in IAM.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::iam::Policy;
use keywell_model::stack::Stack;
use keywell_model::stack::layout::PROVIDER_ARN;
use keywell_model::state::{Claim, Ownership, Resource};
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};

use super::policy::{self, GUARD_POLICY, SECRETS_POLICY, STATED_POLICY};
use super::role::{self, Edit, Role, Trust};
use super::settings::{self, MAX_INLINE_POLICY};
use super::{Aws, guard};
use crate::party::contract::{
    Desired, Disposal, ObjectPlan, Pair, Pairing, Planner, Removal, Scope, Step,
};

/// The marker of a provider that its maker has left to other users. The last stack to go deletes it.
pub(super) const RELEASED: &str = "keywell-released";

pub(crate) struct Account {
    pub(super) provider: Result<Option<Provider>>,
    /// Read only if [`Provider::is_spare`], and the URL stays.
    pub(super) users: Result<Users>,
}

pub(super) struct Provider {
    pub audiences: BTreeSet<String>,
    pub marker: String,
}

/// Who else needs a provider.
#[derive(Debug, Clone, Default)]
pub(super) struct Users {
    /// Whether another issuer of this stack asks for it.
    pub has_issuer: bool,
    /// The addresses of the account's roles that trust it, less those known to be gone.
    pub roles: BTreeSet<String>,
}

impl Provider {
    /// Whether it is keywell's, and the issuer no longer needs it.
    pub(super) fn is_spare(&self, scope: &Scope<'_>) -> bool {
        (self.marker == scope.stack.marker() || self.marker == RELEASED)
            && audiences(scope).is_empty()
    }
}

#[derive(Debug)]
pub(crate) enum Write {
    CreateProvider { url: String, audiences: BTreeSet<String> },
    AddAudiences { arn: String, audiences: BTreeSet<String> },
    ReleaseProvider { arn: String },
    DeleteProvider { arn: String },
    CreateRole { role: Box<Role>, ownership: Ownership, audience: String },
    DeleteRole(Box<Role>),
    Edit(String, Edit),
}

impl Planner for Aws {
    type Shared = Account;
    type Object = Role;
    type Write = Write;

    fn address(scope: &Scope<'_>, desired: &Desired<Aws>) -> Option<String> {
        Some(role::address(&settings::role_name(scope, desired)))
    }

    fn plan_shared(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Self>) -> Result<()> {
        let (scope, account) = (pairing.scope, pairing.shared);
        let current = account.provider.as_ref().map_err(Clone::clone)?;
        let audiences = audiences(scope);
        if audiences.is_empty() {
            return Ok(());
        }
        let arn = policy::provider_arn(scope.stack, scope.url);
        plan.resource =
            Some(Resource::new(&arn, Ownership::Owned, BTreeMap::from([(PROVIDER_ARN, &arn)])));
        match current {
            None => {
                let change =
                    provider_change(Action::Create, scope).set("audiences", join(&audiences));
                let url = scope.url.to_owned();
                plan.steps.push(Step::widening(change, Write::CreateProvider { url, audiences }));
            }
            // Others may rely on its audiences, so none is ever removed.
            Some(Provider { audiences: present, .. }) if !audiences.is_subset(present) => {
                let change = provider_change(Action::Update, scope);
                let change = change.field("audiences", join(present), join(present | &audiences));
                let audiences = &audiences - present;
                plan.steps.push(Step::widening(change, Write::AddAudiences { arn, audiences }));
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let scope = pair.scope;
        let Desired { subject, grant, .. } = pair.desired;
        let audience = grant.settings.audience();
        let trust = |subject: &str| policy::trust(scope.stack, scope.url, subject, audience);
        let (name, path) =
            (settings::role_name(scope, pair.desired), role::workload_path(scope.stack));
        let current = pair.current.map(|(_, role)| role);
        if current.is_some_and(|role| role.path != path) {
            return Err(out_of_reach(&name, scope.stack));
        }
        let desired = Role {
            name: name.clone(),
            id: String::new(),
            arn: scope.stack.iam_arn(&format!("role{path}{name}")),
            path,
            marker: pair.marker.clone(),
            boundary: scope.stack.role_boundary_arn.clone(),
            trust: trust(subject),
            attached: grant.settings.policies.clone(),
            inline: inline_policies(scope, pair.desired),
        };
        plan.claims.push(Claim::new("role name", role::address(&name)));
        plan.resource = Some(current.unwrap_or(&desired).resource(pair.ownership, audience));

        let Some(current) = current else {
            check_size(&desired)?;
            let change = Change::new(Action::Create, role::describe(&name));
            let change = change.set("subject", subject).set("audience", audience);
            let bare =
                Role { attached: BTreeSet::new(), inline: BTreeMap::new(), ..desired.clone() };
            let edits = bare.edits(&desired, Trust::Widens);
            let (role, ownership) = (Box::new(bare), pair.ownership);
            let create = Write::CreateRole { role, ownership, audience: audience.to_owned() };
            plan.steps.push(Step::widening(change, create));
            // None of these can run unless the role is made, so they wait with it.
            for step in edits {
                plan.steps.push(Step::widening(step.change, Write::Edit(name.clone(), step.write)));
            }
            return Ok(());
        };
        let is_covered = policy::trust_covers(&current.trust, trust, subject);
        for step in current.edits(&desired, if is_covered { Trust::Narrows } else { Trust::Widens })
        {
            plan.steps.push(step.map(&|edit| Write::Edit(current.name.clone(), edit)));
        }
        check_size(&desired)
    }

    fn remove(_: &Scope<'_>, removal: &Removal<'_, Self>) -> (Change, Write) {
        let role = removal.object;
        let change = |action| Change::new(action, role::describe(&role.name));
        match removal.disposal {
            Disposal::Delete => (change(Action::Delete), Write::DeleteRole(Box::new(role.clone()))),
            Disposal::Release => {
                (change(Action::Release), Write::Edit(role.name.clone(), Edit::Unmark))
            }
        }
    }

    /// Since this is planned again once the issuer's roles are gone, of two issuers that leave at once
    /// at least one finds itself alone.
    fn remove_shared(pairing: &Pairing<'_, Self>) -> Option<ObjectPlan<Write>> {
        let (scope, account) = (pairing.scope, pairing.shared);
        let provider =
            account.provider.iter().flatten().find(|provider| provider.is_spare(scope))?;
        let arn = policy::provider_arn(scope.stack, scope.url);
        Some(ObjectPlan::with(|plan| {
            let Users { has_issuer, mut roles } = account.users.clone()?;
            for removal in pairing.removals.iter().filter(|it| it.disposal == Disposal::Delete) {
                roles.remove(removal.address);
            }
            if has_issuer {
                return Ok(());
            }
            if roles.is_empty() {
                let change = provider_change(Action::Delete, scope);
                plan.steps.push(Step::narrowing(change, Write::DeleteProvider { arn }));
            } else if provider.marker != RELEASED {
                let change =
                    provider_change(Action::Release, scope).note("other roles still use it");
                plan.steps.push(Step::narrowing(change, Write::ReleaseProvider { arn }));
            }
            Ok(())
        }))
    }
}

fn audiences(scope: &Scope<'_>) -> BTreeSet<String> {
    scope.manifest.map(settings::audiences).unwrap_or_default()
}

fn inline_policies(scope: &Scope<'_>, desired: &Desired<Aws>) -> BTreeMap<String, Policy> {
    let guard = guard::policy(scope.stack, scope.url, &desired.secrets);
    let mut policies = BTreeMap::from([(GUARD_POLICY.to_owned(), guard)]);
    if let Some(stated) = &desired.grant.settings.inline_policy {
        policies.insert(STATED_POLICY.to_owned(), policy::inline(stated));
    }
    if !desired.secrets.is_empty() {
        let read = policy::read_parameters(scope.stack, &desired.secrets);
        policies.insert(SECRETS_POLICY.to_owned(), read);
    }
    policies
}

fn check_size(role: &Role) -> Result<()> {
    let size: usize = role.inline.values().map(|policy| policy.to_string().len()).sum();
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

fn out_of_reach(name: &str, stack: &Stack) -> Problem {
    let (role, path) = (role::describe(name), role::workload_path(stack));
    Problem::new(
        Reason::Foreign,
        format!("{role} lies outside {path}, where keywell has no rights"),
        "leave the role where it is managed now, and ask only for the provider with `aws: {}` at the top",
    )
}

fn provider_change(action: Action, scope: &Scope<'_>) -> Change {
    Change::new(action, format!("IAM OIDC provider {}", scope.url))
}
