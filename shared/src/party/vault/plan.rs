//! What to write in Vault. A role's ID is `<mount>/<role>`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::VaultSettings;
use super::refetch::{self, Settings, Staleness};
use super::role::{Role, describe};
use super::settings::{AUDIENCE, MOUNT, ROLE};
use crate::party::marker::Marker;
use crate::party::rest::nullable;
use crate::party::{self, Effect, Plan, Step, Tenure, Track};
use crate::preview::Action::{Create, Delete, Release, Update};
use crate::preview::{Change, join};
use crate::state::Holding;
use crate::store::Claim;
use crate::{Problem, Reason, Result};

pub(super) type Assignment<'a> = party::Assignment<'a, VaultSettings>;
pub(super) type Wanted<'a> = party::Wanted<'a, VaultSettings>;

pub(crate) struct Observed {
    /// The issuer's own mount.
    pub(super) mount: Option<Mount>,
    /// By mount.
    pub(super) configs: BTreeMap<String, Settings>,
    /// All on the issuer's own mount, and those held or to be adopted on others.
    pub(super) roles: BTreeMap<String, Role>,
    /// The CAs with which Vault may reach the issuer, to be tried in order. Empty text is none.
    pub(super) issuer_cas: Vec<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Mount {
    description: String,
    /// New each time a mount is enabled.
    accessor: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    oidc_discovery_url: String,
    oidc_discovery_ca_pem: String,
    bound_issuer: String,
    #[serde(deserialize_with = "nullable")]
    jwt_supported_algs: Vec<String>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Enable {
        mount: String,
        marker: String,
        keys_as_of: Option<Timestamp>,
    },
    Mark {
        mount: String,
        marker: String,
    },
    /// The first that Vault accepts stays.
    Configure {
        mount: String,
        configs: Vec<Config>,
    },
    /// Writes the configuration as it is. If that fails, it writes `closed`, by ID, in its place.
    Refetch {
        mount: String,
        settings: Settings,
        closed: Option<BTreeMap<String, Role>>,
    },
    /// Returns the holding, which is to be kept although the identity is not well.
    Close(Box<Role>, Holding),
    Disable {
        mount: String,
    },
    WriteRole(String, Box<Role>),
    DeleteRole(String),
}

pub(super) fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
    let mount = mount_path(assignment);
    let on_mount = |id: &str| split(id).0 == mount;
    let wanted_ids: BTreeSet<_> =
        assignment.wanted.values().map(|wanted| role_id(assignment, wanted)).collect();
    let needs_mount = wanted_ids.iter().any(|id| on_mount(id));

    let mut plan = Plan::default();
    if needs_mount {
        plan.shared = Track::planned(|track| converge_mount(track, assignment, observed));
    }
    for (&name, wanted) in &assignment.wanted {
        let track = Track::planned(|track| converge_role(track, assignment, observed, wanted));
        plan.identities.insert(name.clone(), track);
    }

    let mut others_remain = false;
    for (id, role) in observed.roles.iter().filter(|(id, _)| !wanted_ids.contains(*id)) {
        let owner = assignment.owner(id, role.marker());
        others_remain |= on_mount(id) && !matches!(owner, Some((_, Tenure::Owned)));
        match owner {
            Some((name, Tenure::Owned)) => {
                let change =
                    Change::new(Delete, describe(id)).note("its tokens last until they expire");
                plan.track(&name).steps.push(assignment.removal(
                    &name,
                    change,
                    Action::DeleteRole(id.clone()),
                ));
            }
            Some((name, _)) if role.marker().starts_with(&assignment.marker_prefix) => {
                let unmarked = Box::new(role.unmarked());
                let change = Change::new(Release, describe(id));
                plan.track(&name).steps.push(assignment.removal(
                    &name,
                    change,
                    Action::WriteRole(id.clone(), unmarked),
                ));
            }
            _ => {}
        }
    }

    match observed.mount.as_ref().filter(|found| !needs_mount && is_ours(assignment, found)) {
        // Roles that were retained, or that others made, still trust this issuer's keys.
        Some(found) if others_remain && assignment.manifest.is_some() => {
            let keys_as_of = refetch::staleness(assignment, assignment.held.shared.as_ref()).1;
            plan.shared.holding = Some(found.holding(keys_as_of));
            plan.shared.steps.extend(refetch_own(assignment, observed, &mount));
        }
        Some(_) if !others_remain => {
            let change = Change::new(Delete, describe_mount(&mount))
                .note("this revokes every Vault token that was issued through it");
            plan.cleanup.push(Step::narrowing(change, Action::Disable { mount }));
        }
        _ => {}
    }
    plan
}

pub(super) fn mount_path(assignment: &Assignment<'_>) -> String {
    format!("{}-{}", assignment.stack.name, assignment.issuer)
}

pub(super) fn role_id(assignment: &Assignment<'_>, wanted: &Wanted<'_>) -> String {
    let standard = || format!("{}/{}", mount_path(assignment), wanted.name);
    wanted.grant.adopt.clone().unwrap_or_else(standard)
}

/// The mount and the role's name.
pub(super) fn split(id: &str) -> (&str, &str) {
    id.rsplit_once('/').unwrap_or(("", id))
}

pub(super) fn is_ours(assignment: &Assignment<'_>, mount: &Mount) -> bool {
    let is_held = assignment.held.shared.as_ref().is_some_and(|held| held.id == mount.accessor);
    is_held || mount.description == assignment.marker_prefix
}

impl Mount {
    pub(super) fn holding(&self, keys_as_of: Option<Timestamp>) -> Holding {
        Holding { keys_as_of, ..Holding::new(&self.accessor, Tenure::Owned, []) }
    }
}

impl Observed {
    fn config(&self, mount: &str) -> Config {
        let settings = self.configs.get(mount).cloned().unwrap_or_default();
        serde_json::from_value(settings.into()).unwrap_or_default()
    }
}

fn converge_mount(
    track: &mut Track<Action>,
    assignment: &Assignment<'_>,
    observed: &Observed,
) -> Result<()> {
    let mount = mount_path(assignment);
    let marker = assignment.marker_prefix.clone();
    let object = describe_mount(&mount);
    let keys_as_of = refetch::staleness(assignment, assignment.held.shared.as_ref()).1;
    match &observed.mount {
        None => {
            let action = Action::Enable { mount: mount.clone(), marker, keys_as_of };
            track.steps.push(Step::widening(Change::new(Create, &object), action));
        }
        Some(found) if !is_ours(assignment, found) => {
            let hint = "move that mount, or manage a role on it with `adopt: MOUNT/ROLE`";
            let is_only_adopted =
                assignment.wanted.values().all(|wanted| wanted.grant.adopt.is_some());
            return if is_only_adopted {
                Ok(())
            } else {
                Err(party::plan::foreign(&object).with_hint(hint))
            };
        }
        Some(found) => {
            track.holding = Some(found.holding(keys_as_of));
            if found.description != marker {
                let change =
                    Change::new(Update, &object).field("description", &found.description, &marker);
                track
                    .steps
                    .push(Step::narrowing(change, Action::Mark { mount: mount.clone(), marker }));
            }
        }
    }
    track
        .claims
        .push(Claim::new("Vault mount", format_args!("{mount} at {}", assignment.connection)));

    let current = observed.config(&mount);
    let config = |ca: &String| Config {
        oidc_discovery_url: assignment.url.to_owned(),
        oidc_discovery_ca_pem: ca.clone(),
        bound_issuer: assignment.url.to_owned(),
        jwt_supported_algs: Vec::new(),
    };
    let configs: Vec<_> = observed.issuer_cas.iter().map(config).collect();
    if let Some(config) = configs.first().filter(|_| !configs.contains(&current)) {
        let size = |pem: &str| {
            if pem.is_empty() { String::new() } else { format!("{} bytes of PEM", pem.len()) }
        };
        let change = Change::new(Update, object)
            .field("discovery URL", &current.oidc_discovery_url, &config.oidc_discovery_url)
            .field("issuer", &current.bound_issuer, &config.bound_issuer)
            .field("algorithms", join(&current.jwt_supported_algs), "")
            .field("CA", size(&current.oidc_discovery_ca_pem), size(&config.oidc_discovery_ca_pem));
        // While the right configuration has to wait, the wrong one must still forget a key.
        let narrowing = refetch_own(assignment, observed, &mount).map(|step| step.action);
        let action = Action::Configure { mount, configs };
        track.steps.push(Step { change, effect: Effect::Widens { narrowing }, action });
    } else {
        track.steps.extend(refetch_own(assignment, observed, &mount));
    }
    Ok(())
}

/// For the issuer's own mount, if it may have a key that has left.
fn refetch_own(
    assignment: &Assignment<'_>,
    observed: &Observed,
    mount: &str,
) -> Option<Step<Action>> {
    let (staleness, _) = refetch::staleness(assignment, assignment.held.shared.as_ref());
    let is_wanted =
        |id: &String| assignment.wanted.values().any(|wanted| role_id(assignment, wanted) == *id);
    let roles = observed.roles.iter().filter(|(id, role)| {
        split(id).0 == mount && is_wanted(id) && assignment.owner(id, role.marker()).is_some()
    });
    let is_due = staleness != Staleness::Fresh && observed.configs.contains_key(mount);
    is_due.then(|| refetch_step(observed, mount, staleness, roles))
}

/// `roles` are those to close if it fails after a revocation.
fn refetch_step<'a>(
    observed: &Observed,
    mount: &str,
    staleness: Staleness,
    roles: impl Iterator<Item = (&'a String, &'a Role)>,
) -> Step<Action> {
    let open = roles.filter(|(_, role)| !role.is_closed());
    let action = Action::Refetch {
        mount: mount.to_owned(),
        settings: observed.configs.get(mount).map(refetch::same_again).unwrap_or_default(),
        closed: (staleness == Staleness::Revoked)
            .then(|| open.map(|(id, role)| (id.clone(), role.closed())).collect()),
    };
    let change = Change::new(Update, describe_mount(mount)).note("so that it forgets a key");
    Step { change, effect: Effect::Upkeep, action }
}

fn converge_role(
    track: &mut Track<Action>,
    assignment: &Assignment<'_>,
    observed: &Observed,
    wanted: &Wanted<'_>,
) -> Result<()> {
    let id = role_id(assignment, wanted);
    let (mount, name) = split(&id);
    let current = observed.roles.get(&id);
    let tenure = match current {
        Some(role) => assignment.take_over(wanted, &id, role.marker(), &describe(&id))?,
        None => wanted.check_may_create().map(|()| wanted.grant.tenure())?,
    };
    let Config { oidc_discovery_url, bound_issuer, .. } = observed.config(mount);
    let trusts_issuer = [oidc_discovery_url, bound_issuer].iter().any(|url| url == assignment.url);
    let is_own_mount = mount == mount_path(assignment)
        && observed.mount.as_ref().is_some_and(|found| is_ours(assignment, found));
    if wanted.grant.adopt.is_some() && !is_own_mount && !trusts_issuer {
        return Err(Problem::new(
            Reason::Foreign,
            format!("{} does not trust {}", describe_mount(mount), assignment.url),
            "keywell does not configure a mount that it did not make; do that, or remove `adopt`",
        ));
    }

    let audience =
        wanted.grant.settings.audience.as_deref().unwrap_or(assignment.connection.as_str());
    let marker = Marker::new(wanted.name, tenure).text(&assignment.marker_prefix);
    let desired = Role::wanted(wanted, audience, &marker);
    let mut holding =
        Holding::new(&id, tenure, [(MOUNT, mount), (ROLE, name), (AUDIENCE, audience)]);
    if tenure == Tenure::Adopted {
        track
            .claims
            .push(Claim::new("Vault role", format_args!("{id} at {}", assignment.connection)));
    }
    let mut staleness = refetch::staleness(assignment, assignment.held.shared.as_ref()).0;
    if let Some(current) = current.filter(|_| !is_own_mount) {
        let held = assignment.held.identities.get(wanted.name).filter(|held| held.id == id);
        (staleness, holding.keys_as_of) = refetch::staleness(assignment, held);
        let settings = observed.configs.get(mount).cloned().unwrap_or_default();
        let is_revoked = staleness == Staleness::Revoked;
        let closure =
            match (refetch::lists_revoked_key(assignment, &settings), refetch::obstacle(&settings))
            {
                (Some(is_listed), _) => is_listed.then(|| refetch::closed_while_listed(mount)),
                // A key that merely retired is not worth an outage.
                (None, Some(obstacle)) => (is_revoked || current.is_closed())
                    .then(|| refetch::closed_for_good(mount, name, obstacle)),
                (None, None) => {
                    let role = [(&id, current)].into_iter();
                    let is_due = staleness != Staleness::Fresh;
                    track
                        .steps
                        .extend(is_due.then(|| refetch_step(observed, mount, staleness, role)));
                    None
                }
            };
        if let Some(problem) = closure {
            let closed = desired.closed();
            if is_revoked || *current != closed {
                let change = current.diff(&closed, Update, &id);
                let action = Action::Close(Box::new(closed), holding);
                track.steps.push(Step { change, effect: Effect::Upkeep, action });
            }
            return Err(problem);
        }
    }
    track.holding = Some(holding);

    let write = |role: &Role| Action::WriteRole(id.clone(), Box::new(role.clone()));
    match current {
        None => track
            .steps
            .push(Step::widening(Role::default().diff(&desired, Create, &id), write(&desired))),
        Some(current) if *current != desired => {
            let change = current.diff(&desired, Update, &id);
            track.steps.push(match staleness {
                // Even a narrower role would undo the closing, if it comes to that.
                Staleness::Revoked => Step::widening(change, write(&desired)),
                _ => Step::replacing(change, [current, &current.common(&desired), &desired], write),
            });
        }
        Some(_) => {}
    }
    Ok(())
}

pub(super) fn describe_mount(mount: &str) -> String {
    format!("Vault auth mount {mount}")
}
