//! What a role should be: what the manifest states, and the restrictions that others have put on it.

mod review;
mod trust;

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::hash::short_hash;
use keywell_model::iam::{Policy, Statement};
use keywell_model::stack::PARAMETER_CONTEXT;
use keywell_model::state::{Ownership, Resource};
use keywell_model::{Problem, Reason, Result};

use super::policy::{
    self, FOREVER, GUARD_POLICY, OUTPUTS_POLICY, SECRETS_POLICY, SESSIONS_POLICY, STATED_POLICY,
};
use super::role::{self, Role};
use super::settings::{self, AwsOutputs};
use super::trust::{Principal, lets_tokens_in};
use super::{Aws, guard};
use crate::party::contract::{Custody, Pair, Scope, cutoff};

pub(super) struct Target<'a> {
    pair: &'a Pair<'a, Aws>,
    /// Blank for a role that is yet to be made.
    current: &'a Role,
    pub role: Role,
    pub resource: Resource,
    /// Managed policies that others have attached and that both allow and deny, each with the name
    /// of the inline policy that is to keep its Denies.
    pub disarmed: BTreeMap<String, String>,
    /// Why something stays as it is although it may grant too much.
    pub problem: Option<Problem>,
}

impl<'a> Target<'a> {
    pub(super) fn new(pair: &'a Pair<'a, Aws>, current: &'a Role) -> Result<Self> {
        let (stack, account) = (pair.scope.stack, &pair.shared.account);
        let mut names = pair
            .current
            .map(|role| role.name.clone())
            .into_iter()
            .chain(settings::role_names(pair.scope, pair.desired));
        let name = names.find(|name| role::address(name) == pair.address).unwrap_or_default();
        let path = role::workload_path(stack);
        check_manageable(pair, &path)?;
        let arn = account.arn(&format!("role{path}{name}"));
        let audience = audiences(pair, current).remove(0);
        let outputs = AwsOutputs { role_arn: arn, audience };
        let mut target = Self {
            pair,
            current,
            role: Role {
                account: account.clone(),
                name,
                path,
                marker: pair.marker.clone(),
                ..Role::default()
            },
            resource: Resource::new(&current.id, pair.ownership, outputs),
            disarmed: BTreeMap::new(),
            problem: None,
        };
        target.plan_trust();
        target.plan_settings();
        target.plan_inline();
        target.plan_boundary();
        target.plan_attached();
        target.make_room();
        target.resource.shortfall = target.shortfall().map(Box::new);
        Ok(target)
    }

    /// The one for workloads to use.
    pub(super) fn audience(&self) -> String {
        audiences(self.pair, self.current).remove(0)
    }

    /// What the manifest does not state stays, unless it is keywell's from an earlier one.
    fn plan_settings(&mut self) {
        const SESSION: &str = "session";
        let (pair, settings) = (self.pair, &self.pair.desired.grant.settings);
        let stays = |is_stated: bool, setting: &str| {
            !pair.has_set(setting) || (pair.adopted().is_some() && !is_stated)
        };
        let present = self.current.max_session.filter(|_| stays(false, SESSION));
        self.role.max_session = settings.max_session_duration.or(present);
        self.resource.own.extend(settings.max_session_duration.map(|_| SESSION.to_owned()));

        let tag = |key: &str| format!("tag {key}");
        let stated = settings.tags.clone().unwrap_or_default();
        self.role.tags.clone_from(&self.current.tags);
        // IAM's keys have no case.
        self.role.tags.retain(|key, _| {
            stays(settings.tags.is_some(), &tag(key))
                && !stated.keys().any(|it| it.eq_ignore_ascii_case(key))
        });
        let kept = self.role.tags.keys().filter(|key| pair.has_set(&tag(key)));
        self.resource.own.extend(stated.keys().chain(kept).map(|key| tag(key)));
        self.role.tags.extend(stated);
    }

    fn plan_boundary(&mut self) {
        let (present, stacks) = (&self.current.boundary, &self.pair.shared.account.boundary);
        self.resource.own.insert(boundary(stacks));
        // Unless the role is known to have had the stack's, this may be the stack's last one.
        let is_others =
            self.pair.has_set(&boundary(stacks)) && !self.pair.has_set(&boundary(present));
        let mut stays = present != stacks && self.is_kept(present, "permissions boundary");
        // IAM would not let its Denies be copied to the role before it is replaced.
        if !stays && is_others && self.current.document(present).denies().next().is_some() {
            let message =
                format!("the role's boundary is {present}, whose Denies the stack's would lift");
            let hint = "put those in an inline policy of the role, then take that boundary off";
            (self.problem, stays) = (Some(Problem::new(Reason::Foreign, message, hint)), true);
        }
        self.role.boundary.clone_from(if stays { present } else { stacks });
    }

    fn plan_inline(&mut self) {
        let Pair { scope, desired, .. } = self.pair;
        let account = &self.pair.shared.account;
        let Custody { readable, unseen, .. } =
            if account.is_spoke { Custody::default() } else { self.pair.custody() };
        let allowed =
            self.current.inline_policy(SECRETS_POLICY).condition_values(PARAMETER_CONTEXT);
        let may_read = |name: &String| {
            !unseen.contains(name) || allowed.contains(&scope.stack.parameter_arn(name))
        };
        let secrets = &readable.into_iter().filter(may_read).collect();
        self.resource.reads.clone_from(secrets);
        let stated = desired.grant.settings.inline_policy.as_ref().map(policy::inline);
        self.resource.own.extend(stated.iter().flat_map(Policy::denies).map(deny));
        let own = [
            (GUARD_POLICY, Some(guard::policy(scope.stack, account, scope.url, secrets))),
            (STATED_POLICY, stated),
            (
                OUTPUTS_POLICY,
                (!account.is_spoke).then(|| policy::read_outputs(scope, &desired.name)),
            ),
            (
                SECRETS_POLICY,
                (!secrets.is_empty()).then(|| policy::read_parameters(scope.stack, secrets)),
            ),
        ];
        let is_keywells =
            |name: &str| name == SESSIONS_POLICY || own.iter().any(|(it, _)| *it == name);
        let inline = &mut self.role.inline;
        inline.extend(own.iter().filter_map(|(name, it)| Some(((*name).to_owned(), it.clone()?))));

        for (name, present) in &self.current.inline {
            let is_others = |it: &Statement<'_>| match name.as_str() {
                GUARD_POLICY => !guard::has(*it),
                STATED_POLICY => {
                    !self.pair.has_set(&deny(*it)) && !self.resource.own.contains(&deny(*it))
                }
                _ => true,
            };
            let denies = Vec::from_iter(present.denies().filter(is_others));
            if !denies.is_empty() && name != SESSIONS_POLICY {
                self.resource.restrictions.insert(inline_deny(name));
            }
            let policy = match inline.get(name) {
                // The suspension is over, and the sessions from before it stay denied.
                _ if name == SESSIONS_POLICY && policy::ends_sessions(present, FOREVER) => {
                    policy::sessions(
                        cutoff::<Aws>(scope, &desired.name).unwrap_or_default().max(scope.now),
                    )
                }
                _ if self.pair.adopted().is_some() && !is_keywells(name) => present.clone(),
                own => policy::with_denies(own.unwrap_or(&Policy::default()), denies),
            };
            inline.insert(name.clone(), policy);
        }
        inline.retain(|_, policy| policy.statements().next().is_some());
    }

    fn plan_attached(&mut self) {
        let (pair, current) = (self.pair, self.current);
        // IAM takes an ARN in any letter case, and lists it in its own.
        let spelling = |arn: &String| {
            current.attached.iter().find(|it| it.eq_ignore_ascii_case(arn)).unwrap_or(arn).clone()
        };
        let stated = pair.desired.grant.settings.policies.as_ref();
        let stated = stated.map(|arns| BTreeSet::from_iter(arns.iter().map(spelling)));
        let stated = stated.as_ref();
        let is_own = |arn: &String| match stated {
            Some(stated) => stated.contains(arn),
            None => pair.adopted().is_some() && pair.has_set(&attachment(arn)),
        };
        let mut attached = pair.setting(stated, |role| &role.attached).unwrap_or_default();
        self.resource
            .own
            .extend(attached.iter().filter(|arn| is_own(arn)).map(|arn| attachment(arn)));
        for arn in
            current.attached.iter().filter(|arn| !is_own(arn) && !pair.has_set(&attachment(arn)))
        {
            let document = current.document(arn);
            if attached.contains(arn) && !document.only_denies() {
                continue;
            }
            if self.is_kept(arn, "policy") {
                attached.insert(arn.clone());
            } else if document.denies().next().is_some() {
                let name = format!("keywell-denies-{}", short_hash(arn, 8));
                self.resource.restrictions.insert(inline_deny(&name));
                self.disarmed.insert(arn.clone(), name.clone());
                self.role
                    .inline
                    .insert(name, policy::with_denies(&Policy::default(), document.denies()));
            }
        }
        self.role.attached = attached;
    }

    /// Reading its outputs is not worth refusing a role that would fit without.
    fn make_room(&mut self) {
        if self.role.check_size().is_err() {
            self.role.inline.remove(OUTPUTS_POLICY);
        }
    }

    /// Whether someone else's managed policy stays, since it only denies or may do so.
    fn is_kept(&mut self, arn: &str, kind: &str) -> bool {
        if let Some(Err(problem)) = self.current.documents.get(arn) {
            self.problem = Some(problem.clone());
            return true;
        }
        let locks_down = self.current.document(arn).only_denies();
        self.resource.restrictions.extend(locks_down.then(|| format!("{kind} {arn}")));
        locks_down
    }
}

/// The role, less its way to outputs and secrets: their parameters may pass to another identity.
pub(super) fn released(scope: &Scope<'_>, role: &Role) -> Role {
    let mut role = role.clone();
    for name in [OUTPUTS_POLICY, SECRETS_POLICY] {
        if let Some(present) = role.inline.get_mut(name) {
            *present = policy::with_denies(&Policy::default(), present.denies());
        }
    }
    // IAM lets keywell put no policy under someone else's boundary.
    if role.boundary == role.account.boundary
        && let Some(present) = role.inline.get_mut(GUARD_POLICY)
    {
        let closed = guard::policy(scope.stack, &role.account, scope.url, &BTreeSet::new());
        *present = policy::with_denies(&closed, present.denies().filter(|&it| !guard::has(it)));
    }
    role
}

/// Whether the role's audiences are its own business, and not the manifest's.
pub(super) fn keeps_audiences(pair: &Pair<'_, Aws>) -> bool {
    pair.ownership == Ownership::Adopted && pair.desired.grant.settings.audience.is_none()
}

/// At least one. The first is for workloads to use.
fn audiences(pair: &Pair<'_, Aws>, current: &Role) -> Vec<String> {
    let usual = pair.desired.grant.settings.audience();
    let mut kept = Principal::new(&pair.shared.account, pair.scope.url).audiences(&current.trust);
    if !keeps_audiences(pair) || kept.is_empty() {
        return vec![usual.to_owned()];
    }
    let told = pair.recorded.and_then(|recorded| recorded.outputs.get("audience"));
    kept.sort_by_key(|audience| (Some(audience) != told, audience != usual));
    kept
}

fn check_manageable(pair: &Pair<'_, Aws>, path: &str) -> Result<()> {
    let Some(role) = pair.current else { return Ok(()) };
    let refuse = |why: String| {
        let hint = "leave the role where it is managed now, and ask only for the provider with `aws: {}` at the top";
        Err(Problem::new(Reason::Foreign, format!("{} {why}", role.title()), hint))
    };
    let is_new = pair.recorded.is_none() && !role.marker.starts_with(&pair.scope.marker);
    let principal = Principal::new(&pair.shared.account, pair.scope.url);
    let doors =
        role.trust.statements().filter(|&it| principal.is_alone_in(it) && lets_tokens_in(it));
    let callers = BTreeSet::from_iter(doors.map(|it| principal.selection(it)));
    if role.path != path {
        refuse(format!("lies outside {path}, where keywell has no rights"))
    } else if is_new && !["", &pair.shared.account.boundary].contains(&role.boundary.as_str()) {
        refuse(format!("has the boundary {}, which the stack's would replace", role.boundary))
    } else if is_new && callers.len() > 1 {
        refuse("has statements for several of the issuer's subjects or audiences".to_owned())
    } else {
        Ok(())
    }
}

fn inline_deny(name: &str) -> String {
    format!("Deny in the inline policy {name}")
}

fn attachment(arn: &str) -> String {
    format!("policy {arn}")
}

fn boundary(arn: &str) -> String {
    format!("boundary {arn}")
}

fn deny(statement: Statement<'_>) -> String {
    format!("deny {}", statement.hash())
}
