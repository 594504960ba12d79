//! The issuer's OIDC provider, which other issuers, stacks and people may use too.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use keywell_model::change::{Action, Change};
use keywell_model::iam::Policy;
use keywell_model::stack::layout::PROVIDER_ARN;
use keywell_model::state::{Ownership, Resource};
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};

use super::account::{Account, qualify};
use super::plan::Write;
use super::trust::Principal;
use super::{Aws, desired, settings};
use crate::party::contract::{Disposal, ObjectPlan, Pair, Pairing, Scope, Step};

/// The marker of a provider that its maker has left to other users. The last stack to go deletes it.
pub(super) const RELEASED: &str = "keywell-released";

/// What is read of an account, besides the issuer's roles.
pub(crate) struct Findings {
    pub(super) account: Account,
    pub(super) provider: Result<Option<Provider>>,
    /// Read only if [`Provider::depends_on_users`].
    pub(super) users: Result<Users>,
    /// By ARN: the boundary, and the managed policies that the manifest names. Empty if IAM has none.
    pub(super) documents: BTreeMap<String, Result<Rc<Policy>>>,
}

#[derive(Debug, Clone)]
pub(super) struct Provider {
    pub audiences: BTreeSet<String>,
    pub marker: String,
}

/// Who else needs a provider.
#[derive(Debug, Clone, Default)]
pub(super) struct Users {
    /// What the stack's other issuers ask of it.
    pub audiences: BTreeSet<String>,
    /// By address: the trust policies of the account's roles that name it, less those known to be gone.
    pub roles: BTreeMap<String, Policy>,
}

impl Provider {
    /// Whether it or one of its audiences is to go, unless someone else needs that.
    pub(super) fn depends_on_users(&self, scope: &Scope<'_>) -> bool {
        if self.is_spare(scope) {
            // If the documents go too, no one can use the provider, and it must not outlive them.
            return scope.manifest.is_some() || !scope.owns_url;
        }
        !self.surplus(scope).is_empty()
    }

    fn is_spare(&self, scope: &Scope<'_>) -> bool {
        (self.marker == scope.stack.marker() || self.marker == RELEASED) && wanted(scope).is_empty()
    }

    /// The audiences that keywell has added for this issuer, or is about to.
    fn added(&self, scope: &Scope<'_>) -> BTreeSet<String> {
        let recorded = scope.recorded.shared.iter().flat_map(|shared| &shared.own);
        let mut added = wanted(scope);
        if self.marker != scope.stack.marker() {
            added = &added - &self.audiences;
        }
        added.extend(recorded.filter(|it| self.audiences.contains(*it)).cloned());
        added
    }

    fn surplus(&self, scope: &Scope<'_>) -> BTreeSet<String> {
        &self.added(scope) - &wanted(scope)
    }
}

pub(super) fn plan(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Aws>) -> Result<()> {
    let scope = pairing.scope;
    let current = pairing.shared.provider.as_ref().map_err(Clone::clone)?;
    let audiences = wanted(scope);
    if audiences.is_empty() {
        return Ok(());
    }
    let Some(provider) = current else {
        plan.resource = Some(resource(pairing, audiences.clone()));
        let change = change(Action::Create, pairing).set("audiences", join(&audiences));
        let url = scope.url.to_owned();
        plan.steps.push(Step::widening(change, Write::CreateProvider { url, audiences }));
        return Ok(());
    };
    plan.resource = Some(resource(pairing, provider.added(scope)));
    let present = &provider.audiences;
    if !audiences.is_subset(present) {
        let shown = if scope.withholds { &(present & &audiences) } else { present };
        let change = change(Action::Update, pairing);
        let change = change.field("audiences", join(shown), join(shown | &audiences));
        let write = Write::AddAudiences { arn: arn(pairing), audiences: &audiences - present };
        plan.steps.push(Step::widening(change, write));
    }
    Ok(())
}

/// keywell adds only the audiences that the manifest states, and an adopted role may have another.
pub(super) fn lacks_audience(pair: &Pair<'_, Aws>, audience: &str) -> Option<Problem> {
    let provider = pair.shared.provider.as_ref().ok()?;
    let is_there = provider.iter().any(|it| it.audiences.contains(audience));
    (!is_there && desired::keeps_audiences(pair) && !wanted(pair.scope).contains(audience)).then(
        || {
            let message =
                format!("the role takes the audience {audience}, and the OIDC provider does not");
            Problem::new(Reason::Refused, message, "state the `audience` under `aws`")
        },
    )
}

/// Since this is planned again once the issuer's roles are gone, of two issuers that leave at once
/// at least one finds itself alone.
pub(super) fn clean_up(pairing: &Pairing<'_, Aws>) -> Option<ObjectPlan<Write>> {
    let scope = pairing.scope;
    let provider = pairing.shared.provider.iter().flatten().next()?;
    let (is_spare, surplus) = (provider.is_spare(scope), provider.surplus(scope));
    if !is_spare && surplus.is_empty() && scope.manifest.is_some() {
        return None;
    }
    Some(ObjectPlan::with(|plan| {
        let users = others(pairing)?;
        if is_spare && users.audiences.is_empty() {
            if users.roles.is_empty() {
                let write = Write::DeleteProvider { arn: arn(pairing) };
                plan.steps.push(Step::narrowing(change(Action::Delete, pairing), write));
                return Ok(());
            }
            if provider.marker != RELEASED {
                let change = change(Action::Release, pairing).note("other roles still use it");
                plan.steps
                    .push(Step::narrowing(change, Write::ReleaseProvider { arn: arn(pairing) }));
            }
        }
        let principal = Principal::new(&pairing.shared.account, scope.url);
        let mut audiences = &surplus - &users.audiences;
        audiences.retain(|it| !users.roles.values().any(|trust| principal.could_use(trust, it)));

        let staying = &provider.added(scope) - &audiences;
        if scope.manifest.is_none() {
            plan.leftovers.push(describe(pairing));
        } else if !staying.is_empty() || !wanted(scope).is_empty() {
            plan.resource = Some(resource(pairing, staying));
        }
        if !audiences.is_empty() {
            let change = change(Action::Update, pairing).unset("audiences", join(&audiences));
            plan.steps.push(Step::narrowing(
                change,
                Write::RemoveAudiences { arn: arn(pairing), audiences },
            ));
        }
        Ok(())
    }))
}

/// The users, less the roles that will be gone or have a wanted audience by the clean-up.
fn others(pairing: &Pairing<'_, Aws>) -> Result<Users> {
    let mut users = pairing.shared.users.clone()?;
    let deleted = pairing.removals.iter().filter(|it| it.disposal == Disposal::Delete);
    let paired = pairing.pairs.values().flatten().filter(|pair| !desired::keeps_audiences(pair));
    for address in deleted.map(|it| &it.found.address).chain(paired.map(|pair| &pair.address)) {
        users.roles.remove(address);
    }
    Ok(users)
}

fn wanted(scope: &Scope<'_>) -> BTreeSet<String> {
    scope
        .manifest
        .and_then(|it| settings::audiences(it).remove(scope.connection))
        .unwrap_or_default()
}

/// It has no output if it is recorded only so that its audiences can go one day.
fn resource(pairing: &Pairing<'_, Aws>, added: BTreeSet<String>) -> Resource {
    let outputs = BTreeMap::from_iter(
        (!wanted(pairing.scope).is_empty()).then(|| (PROVIDER_ARN, arn(pairing))),
    );
    Resource { own: added, ..Resource::new(&arn(pairing), Ownership::Owned, outputs) }
}

fn arn(pairing: &Pairing<'_, Aws>) -> String {
    Principal::new(&pairing.shared.account, pairing.scope.url).arn
}

fn change(action: Action, pairing: &Pairing<'_, Aws>) -> Change {
    Change::new(action, describe(pairing))
}

fn describe(pairing: &Pairing<'_, Aws>) -> String {
    format!("IAM OIDC provider {}", qualify(pairing.scope.url, pairing.shared.account.spoke()))
}
