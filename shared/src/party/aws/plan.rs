//! What to write in IAM.

use std::collections::{BTreeMap, BTreeSet};

use super::settings::{AUDIENCE, DEFAULT_AUDIENCE, MAX_INLINE_POLICY, ROLE_ARN};
use super::{AwsSettings, guard, policy, workload_path};
use crate::iam_policy::Policy;
use crate::manifest::Manifest;
use crate::party::{self, PROVIDER_ARN, Plan, Step, Tenure, Track};
use crate::preview::Action::{Create, Delete, Release, Update};
use crate::preview::{Change, join};
use crate::state::Holding;
use crate::store::Claim;
use crate::{Problem, Reason, Result};

pub(super) type Assignment<'a> = party::Assignment<'a, AwsSettings>;
type Wanted<'a> = party::Wanted<'a, AwsSettings>;

const INLINE_POLICY: &str = "keywell";
const SECRETS_POLICY: &str = "keywell-secrets";
const GUARD_POLICY: &str = "keywell-guard";
/// The marker of a provider that its maker has left to other users. The last stack to go deletes it.
pub(super) const RELEASED: &str = "keywell-released";

pub(crate) struct Observed {
    pub(super) provider: Result<Option<Provider>>,
    /// By name in lower case, as IAM tells roles apart.
    pub(super) roles: BTreeMap<String, Result<Option<Role>>>,
}

pub(super) struct Provider {
    pub audiences: BTreeSet<String>,
    pub marker: String,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Role {
    pub(super) name: String,
    /// Unlike the name, this is new each time a role is created.
    pub(super) id: String,
    pub(super) arn: String,
    pub(super) path: String,
    pub(super) marker: String,
    pub(super) boundary: String,
    pub(super) trust: Policy,
    /// These two are read only under the workload path.
    pub(super) attached: BTreeSet<String>,
    pub(super) inline: BTreeMap<String, Policy>,
}

#[derive(Debug)]
pub(crate) enum Action {
    CreateProvider { url: String, audiences: BTreeSet<String> },
    AddAudiences { arn: String, audiences: BTreeSet<String> },
    DeleteProvider(Leaving),
    CreateRole { role: Box<Role>, tenure: Tenure, audience: String },
    DeleteRole(Box<Role>),
    Edit(String, Edit),
}

#[derive(Debug)]
pub(crate) enum Edit {
    Mark(String),
    Unmark,
    Boundary(String),
    Trust(Policy),
    Attach(String),
    Detach(String),
    PutInline(String, Policy),
    DeleteInline(String),
}

/// An issuer that no longer needs a provider. Who else does is looked at last, after its roles
/// are gone, so that of two issuers leaving at once at least one finds itself alone.
#[derive(Debug)]
pub(crate) struct Leaving {
    pub(super) arn: String,
    pub(super) url: String,
    /// If the documents go too, no one can use the provider, and it must not outlive them.
    pub(super) url_ends: bool,
    /// IAM may list these for a while yet.
    pub(super) deleted_roles: BTreeSet<String>,
}

pub(super) fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
    let audiences = assignment.manifest.map(audiences).unwrap_or_default();
    let shared = Track::planned(|track| provider(track, assignment, observed, &audiences));
    let mut plan = Plan { shared, ..Plan::default() };

    let mut unwanted: BTreeMap<_, _> = observed.roles.iter().collect();
    for (&identity, wanted) in &assignment.wanted {
        let name = role_name(assignment, wanted);
        let track = Track::planned(|track| {
            let current =
                unwanted.remove(&name.to_lowercase()).ok_or_else(|| shared_name(&name))?;
            converge(track, assignment, wanted, &name, current.clone()?)
        });
        plan.identities.insert(identity.clone(), track);
    }

    let mut deleted_roles = BTreeSet::new();
    for (name, role) in unwanted {
        let role = match role {
            Ok(Some(role)) => role,
            Ok(None) => continue,
            Err(problem) => {
                // It is not known to be gone, so nothing that depends on that may go on.
                let mut held = assignment.held.identities.iter();
                let holder = held.find(|(_, holding)| held_name(holding).as_ref() == Some(name));
                let track = match holder {
                    Some((identity, _)) => plan.track(identity),
                    None => &mut plan.shared,
                };
                track.problem = Some(problem.clone());
                continue;
            }
        };
        let Some((identity, tenure)) = assignment.owner(&role.id, &role.marker) else {
            continue;
        };
        let steps = &mut plan.track(&identity).steps;
        if tenure == Tenure::Owned {
            deleted_roles.insert(role.name.clone());
            let change = Change::new(Delete, describe(&role.name));
            steps.push(assignment.removal(
                &identity,
                change,
                Action::DeleteRole(Box::new(role.clone())),
            ));
        } else if !role.marker.is_empty() {
            let change = Change::new(Release, describe(&role.name));
            steps.push(assignment.removal(
                &identity,
                change,
                Action::Edit(role.name.clone(), Edit::Unmark),
            ));
        }
    }

    let is_ours =
        |provider: &Provider| [&assignment.stack.marker(), RELEASED].contains(&&*provider.marker);
    if audiences.is_empty() && observed.provider.iter().flatten().any(is_ours) {
        let leaving = Leaving {
            arn: policy::provider_arn(assignment.stack, assignment.url),
            url: assignment.url.to_owned(),
            url_ends: assignment.manifest.is_none() && assignment.owns_url,
            deleted_roles,
        };
        let mut change = Change::new(Delete, describe_provider(assignment));
        if !leaving.url_ends {
            change = change.note("it stays if another role or issuer uses it");
        }
        plan.cleanup.push(Step::narrowing(change, Action::DeleteProvider(leaving)));
    }
    plan
}

/// The client IDs that a manifest needs on its provider. Empty if it needs no provider.
pub(super) fn audiences(manifest: &Manifest) -> BTreeSet<String> {
    let roles = manifest.identities.values().filter_map(|identity| identity.grants.aws.as_ref());
    let mut audiences: BTreeSet<_> =
        roles.map(|role| role.settings.audience().to_owned()).collect();
    match manifest.aws.as_ref().map(|provider| &provider.audiences[..]) {
        Some([]) => audiences.extend([DEFAULT_AUDIENCE.to_owned()]),
        stated => audiences.extend(stated.into_iter().flatten().cloned()),
    }
    audiences
}

pub(super) fn role_name(assignment: &Assignment<'_>, wanted: &Wanted<'_>) -> String {
    wanted.grant.role_name(&assignment.stack.name, assignment.issuer, wanted.name)
}

/// In lower case.
pub(super) fn held_name(holding: &Holding) -> Option<String> {
    holding.outputs.get(ROLE_ARN)?.rsplit('/').next().map(str::to_lowercase)
}

fn provider(
    track: &mut Track<Action>,
    assignment: &Assignment<'_>,
    observed: &Observed,
    audiences: &BTreeSet<String>,
) -> Result<()> {
    let current = observed.provider.as_ref().map_err(Clone::clone)?;
    if audiences.is_empty() {
        return Ok(());
    }
    let arn = policy::provider_arn(assignment.stack, assignment.url);
    track.holding = Some(Holding::new(&arn, Tenure::Owned, [(PROVIDER_ARN, &arn)]));
    let object = describe_provider(assignment);
    match current {
        None => {
            let change = Change::new(Create, object).field("audiences", "", join(audiences));
            let (url, audiences) = (assignment.url.to_owned(), audiences.clone());
            track.steps.push(Step::widening(change, Action::CreateProvider { url, audiences }));
        }
        // Others may rely on its audiences, so none is ever removed.
        Some(Provider { audiences: present, .. }) if !audiences.is_subset(present) => {
            let change = Change::new(Update, object).field(
                "audiences",
                join(present),
                join(present | audiences),
            );
            let audiences = audiences - present;
            track.steps.push(Step::widening(change, Action::AddAudiences { arn, audiences }));
        }
        Some(_) => {}
    }
    Ok(())
}

fn converge(
    track: &mut Track<Action>,
    assignment: &Assignment<'_>,
    wanted: &Wanted<'_>,
    name: &str,
    current: Option<Role>,
) -> Result<()> {
    let audience = wanted.grant.settings.audience();
    let subject = wanted.identity.subject();
    let trust = |subject: &str| policy::trust(assignment.stack, assignment.url, subject, audience);
    let path = workload_path(assignment.stack);
    let tenure = match &current {
        Some(role) => assignment.take_over(wanted, &role.id, &role.marker, &describe(name))?,
        None => wanted.check_may_create().map(|()| wanted.grant.tenure())?,
    };
    let desired = Role {
        name: name.to_owned(),
        id: String::new(),
        arn: assignment.stack.iam_arn(&format!("role{path}{name}")),
        path,
        marker: assignment.marker_text(wanted.name, tenure),
        boundary: assignment.stack.role_boundary_arn.clone(),
        trust: trust(&subject),
        attached: wanted.grant.settings.policies.clone(),
        inline: inline_policies(assignment, wanted),
    };
    if current.as_ref().is_some_and(|role| role.path != desired.path) {
        return Err(Problem::new(
            Reason::Foreign,
            format!(
                "{} lies outside {}, where keywell has no rights",
                describe(name),
                desired.path
            ),
            "leave the role where it is managed now, and ask only for the provider with `aws: {}` at the top",
        ));
    }
    track.claims.push(Claim::new("role name", name.to_lowercase()));
    track.holding = Some(current.as_ref().unwrap_or(&desired).holding(tenure, audience));

    let Some(current) = current else {
        let change = Change::new(Create, describe(name))
            .field("subject", "", &subject)
            .field("audience", "", audience);
        let action = Action::CreateRole {
            role: Box::new(desired.clone()),
            tenure,
            audience: audience.to_owned(),
        };
        check_size(&desired)?;
        track.steps.push(Step::widening(change, action));
        let bare = Role { attached: BTreeSet::new(), inline: BTreeMap::new(), ..desired.clone() };
        // None of these can run unless the role is made, so they wait with it.
        let edits = edits(&bare, &desired, false).into_iter();
        track.steps.extend(edits.map(|step| Step::widening(step.change, step.action)));
        return Ok(());
    };
    let trust_narrows = policy::trust_covers(&current.trust, trust, &subject);
    track.steps.extend(edits(&current, &desired, trust_narrows));
    check_size(&desired)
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

/// Rights are taken away before trust changes, and given only after it: at no moment does a
/// subject have rights that neither the old nor the new role gives it.
fn edits(current: &Role, desired: &Role, trust_narrows: bool) -> Vec<Step<Action>> {
    let mut steps = Vec::new();
    let mut edit = |narrows, field: &str, from: &dyn ToString, to: &dyn ToString, edit| {
        let change = Change::new(Update, describe(&current.name)).field(
            field,
            from.to_string(),
            to.to_string(),
        );
        let step = if narrows { Step::narrowing } else { Step::widening };
        steps.push(step(change, Action::Edit(current.name.clone(), edit)));
    };
    if current.boundary != desired.boundary {
        edit(
            true,
            "boundary",
            &current.boundary,
            &desired.boundary,
            Edit::Boundary(desired.boundary.clone()),
        );
    }
    if current.marker != desired.marker {
        edit(true, "marker", &current.marker, &desired.marker, Edit::Mark(desired.marker.clone()));
    }
    for arn in current.attached.difference(&desired.attached) {
        edit(true, "policy", arn, &"", Edit::Detach(arn.clone()));
    }
    for (name, policy) in
        current.inline.iter().filter(|(name, _)| !desired.inline.contains_key(*name))
    {
        edit(true, &format!("inline policy {name}"), policy, &"", Edit::DeleteInline(name.clone()));
    }
    let (narrower, wider): (Vec<_>, Vec<_>) = (desired.inline.iter())
        .map(|(name, new)| (name, current.inline.get(name).cloned().unwrap_or_default(), new))
        .filter(|(_, old, new)| old != *new)
        // The guard must never be missing, as it would be while a wider policy waits.
        .partition(|(name, old, new)| *name == GUARD_POLICY || old.includes(new));
    for (name, old, new) in narrower {
        edit(
            true,
            &format!("inline policy {name}"),
            &old,
            new,
            Edit::PutInline(name.clone(), new.clone()),
        );
    }
    if current.trust != desired.trust {
        for (name, old, _) in
            wider.iter().filter(|(name, ..)| !trust_narrows && current.inline.contains_key(*name))
        {
            edit(
                false,
                &format!("inline policy {name}"),
                old,
                &"",
                Edit::DeleteInline((*name).clone()),
            );
        }
        edit(
            trust_narrows,
            "trust policy",
            &current.trust,
            &desired.trust,
            Edit::Trust(desired.trust.clone()),
        );
    }
    for (name, old, new) in wider {
        edit(
            false,
            &format!("inline policy {name}"),
            &old,
            new,
            Edit::PutInline(name.clone(), new.clone()),
        );
    }
    for arn in desired.attached.difference(&current.attached) {
        edit(false, "policy", &"", arn, Edit::Attach(arn.clone()));
    }
    steps
}

fn inline_policies(assignment: &Assignment<'_>, wanted: &Wanted<'_>) -> BTreeMap<String, Policy> {
    let secrets = wanted.identity.grants.iter().filter_map(|grant| {
        Some(grant.parameter(
            &assignment.stack.name,
            assignment.issuer,
            wanted.name,
            grant.secret_field?,
        ))
    });
    let secrets: Vec<_> = secrets.collect();
    let read_secrets =
        (!secrets.is_empty()).then(|| policy::read_parameters(assignment.stack, &secrets));
    let stated = wanted.grant.settings.inline_policy.as_ref().map(policy::inline);
    let guard = Some(guard::policy(assignment.stack, assignment.url, &secrets));
    let policies = [(INLINE_POLICY, stated), (SECRETS_POLICY, read_secrets), (GUARD_POLICY, guard)];
    policies.into_iter().filter_map(|(name, policy)| Some((name.to_owned(), policy?))).collect()
}

impl Role {
    pub(super) fn holding(&self, tenure: Tenure, audience: &str) -> Holding {
        Holding::new(&self.id, tenure, [(ROLE_ARN, &self.arn), (AUDIENCE, audience)])
    }
}

fn shared_name(name: &str) -> Problem {
    let message = format!("two identities have the role name {name}");
    Problem::new(Reason::Claimed, message, "change one `roleName`")
}

fn describe(role: &str) -> String {
    format!("IAM role {role}")
}

fn describe_provider(assignment: &Assignment<'_>) -> String {
    format!("IAM OIDC provider {}", assignment.url)
}
