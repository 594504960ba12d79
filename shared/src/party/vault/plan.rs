//! What to write in Vault.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::state::{Claim, Ownership, Resource};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, Result};

use super::mount::{self, Config, Mount, Mounts, WholeConfig};
use super::refetch::{self, KeyCache, Staleness};
use super::role::{Role, split};
use super::{Vault, desired, suspension};
use crate::party::contract::{
    Desired, Disposal, Effect, Issued, ObjectPlan, Observed, Pair, Pairing, Planner, Removal,
    SUSPENDED, Scope, Step, Writes, foreign, names_for,
};

/// Recorded of a role that is closed for a revoked key, which the end of a suspension does not undo.
const EXPOSED: &str = "exposed";

#[derive(Debug)]
pub(crate) enum Write {
    Enable {
        mount: String,
        marker: String,
        keys_as_of: Option<Timestamp>,
        at: Timestamp,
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
        config: WholeConfig,
        closed: Option<BTreeMap<String, Role>>,
    },
    /// Returns the resource, which is to be recorded although the identity is not well.
    Close(Box<Role>, Resource),
    /// First writes `closing`, by ID, so that no token comes of those roles afterwards.
    RevokeTokens {
        mount: String,
        closing: BTreeMap<String, Role>,
    },
    Disable {
        mount: String,
    },
    PutRole(String, Box<Role>),
    DeleteRole(String),
}

impl Planner for Vault {
    type Shared = Mounts;
    type Object = Role;
    type Write = Write;

    /// A role that was deleted comes back under its name, which a rename did not change.
    fn homes(scope: &Scope<'_>, _: &Mounts, desired: &Desired<Vault>) -> Vec<String> {
        let recorded = scope.recorded.identities.get(&desired.name);
        let recorded = recorded.filter(|recorded| recorded.ownership != Ownership::Adopted);
        let usual =
            names_for(&desired.name).map(|name| format!("{}/{name}", mount::own_path(scope)));
        recorded.map(|recorded| recorded.id.clone()).into_iter().chain(usual).collect()
    }

    /// A role's ID is its path, which any Vault may have.
    fn recognises(scope: &Scope<'_>, Observed { shared, found }: &Observed<Self>) -> bool {
        match &scope.recorded.shared {
            Some(recorded) => shared.own.as_ref().is_some_and(|own| own.accessor == recorded.id),
            None => found.iter().any(|role| role.marker.starts_with(&scope.marker)),
        }
    }

    /// The issuer's own mount.
    fn plan_shared(plan: &mut ObjectPlan<Write>, pairing: &Pairing<'_, Self>) -> Result<()> {
        let (scope, mounts) = (pairing.scope, pairing.shared);
        let path = mount::own_path(scope);
        let cache = KeyCache::of(scope, scope.recorded.shared.as_ref());
        let paired = pairing.pairs.values().flatten();
        let paired = paired.filter_map(|pair| Some((pair.address.as_str(), pair.current?)));
        // One that is to go may have to wait for its successor.
        let going = pairing.removals.iter().filter(|removal| removal.disposal == Disposal::Delete);
        let going = going.map(|removal| (removal.found.address.as_str(), removal.object));
        let roles = Vec::from_iter(paired.chain(going).filter(|(id, _)| split(id).0 == path));
        let has_roles = !roles.is_empty() || has_staying_roles(&path, pairing);
        let refetch = refetch_step(mounts, &path, cache, roles);
        let resource = |found: &Mount| {
            let algorithms = join(mounts.config(&path).jwt_supported_algs);
            let limit =
                (!algorithms.is_empty()).then(|| format!("jwt_supported_algs: {algorithms}"));
            let restrictions = limit.into_iter().collect();
            Resource { restrictions, ..found.resource(cache.as_of, mount::ended_at(scope)) }
        };
        if !is_desired(&path, pairing) {
            // Roles that were retained, or that others made, still trust this issuer's keys.
            if let Some(found) = mounts.ours(scope)
                && has_roles
                && scope.manifest.is_some()
            {
                plan.resource = Some(resource(found));
                plan.steps.extend(refetch);
            }
            return Ok(());
        }

        let (object, marker) = (mount::describe(&path), scope.marker.clone());
        match &mounts.own {
            None => {
                let write = Write::Enable {
                    mount: path.clone(),
                    marker,
                    keys_as_of: cache.as_of,
                    at: scope.now,
                };
                plan.steps.push(Step::widening(Change::new(Action::Create, &object), write));
            }
            Some(found) if found.is_ours(scope) => {
                plan.resource = Some(resource(found));
                if found.description != marker {
                    let change = Change::new(Action::Update, &object);
                    let change = change.field("description", &found.description, &marker);
                    plan.steps
                        .push(Step::narrowing(change, Write::Mark { mount: path.clone(), marker }));
                }
            }
            Some(_) if pairing.pairs.values().flatten().all(|pair| pair.adopted().is_some()) => {
                return Ok(());
            }
            Some(found) => {
                if let Some(other) = scope.sibling(&found.description) {
                    let message = format!(
                        "{object} is in use through {other}, which leads to the same Vault"
                    );
                    let hint = "give all of the issuer's identities there the same `connection`";
                    return Err(Problem::new(Reason::Claimed, message, hint));
                }
                let hint = "move that mount, or manage a role on it with `adopt: MOUNT/ROLE`";
                return Err(foreign(&object).with_hint(hint));
            }
        }
        plan.claims.push(Claim::new("Vault mount", format_args!("{path} at {}", scope.connection)));
        match configure(scope, mounts, path) {
            // While the right configuration has to wait, the wrong one must still forget a key.
            Some((change, write)) => {
                let effect = Effect::Widens { narrowing: refetch.map(|step| step.write) };
                plan.steps.push(Step { change, effect, write });
            }
            None => plan.steps.extend(refetch),
        }
        Ok(())
    }

    fn plan_object(plan: &mut ObjectPlan<Write>, pair: &Pair<'_, Self>) -> Result<()> {
        let (scope, mounts) = (pair.scope, pair.shared);
        let id = &pair.address;
        let (path, _) = split(id);
        let is_own_mount = path == mount::own_path(scope) && mounts.ours(scope).is_some();
        if pair.adopted().is_some() && !is_own_mount {
            check_trusts_issuer(scope, mounts, path)?;
        }
        if pair.ownership == Ownership::Adopted {
            plan.claims
                .push(Claim::new("Vault role", format_args!("{id} at {}", scope.connection)));
        }
        let (desired, mut resource) = desired::role(pair)?;
        let write = |role: &Role| Write::PutRole(id.clone(), Box::new(role.clone()));
        let Some(current) = pair.current else {
            let change = Role::default().diff(&desired, Action::Create, id);
            plan.steps.push(Step::widening(change, write(&desired)));
            plan.resource = Some(resource);
            return Ok(());
        };

        // The own mount's record says how old its keys are. On another's mount, the role's record does.
        let mut cache = KeyCache::of(scope, scope.recorded.shared.as_ref());
        if !is_own_mount {
            cache = KeyCache::of(scope, pair.recorded);
            resource.keys_as_of = cache.as_of;
            let config = mounts.whole_config(path);
            let was_closed =
                current.is_closed() && (pair.has_set(EXPOSED) || !pair.has_set(SUSPENDED));
            if let Some(problem) = refetch::reason_to_close(scope, &config, id, was_closed, cache) {
                let closed = desired.closed();
                resource.own.insert(EXPOSED.to_owned());
                if cache.staleness == Staleness::Revoked || *current != closed {
                    let change = current.diff(&closed, Action::Update, id);
                    plan.steps.push(Step::upkeep(change, Write::Close(Box::new(closed), resource)));
                }
                return Err(problem);
            }
            if refetch::is_possible(&config) {
                plan.steps.extend(refetch_step(mounts, path, cache, [(id.as_str(), current)]));
            }
        }
        plan.resource = Some(resource);
        if *current != desired {
            let change = current.diff(&desired, Action::Update, id);
            plan.steps.push(match cache.staleness {
                // Even a narrower role would undo the closing, if it comes to that.
                Staleness::Revoked => Step::widening(change, write(&desired)),
                _ => Step::replacing(change, [current, &current.common(&desired), &desired], write),
            });
        }
        Ok(())
    }

    fn remove(_: &Scope<'_>, removal: &Removal<'_, Self>) -> Writes<Self> {
        let (object, id) = (&removal.found.title, removal.found.address.clone());
        match removal.disposal {
            Disposal::Delete => {
                let change = Change::new(Action::Delete, object);
                vec![(change.note("its tokens last until they expire"), Write::DeleteRole(id))]
            }
            Disposal::Release if removal.is_marked => {
                let unmarked = Box::new(removal.object.unmarked());
                vec![(Change::new(Action::Release, object), Write::PutRole(id, unmarked))]
            }
            Disposal::Release => Vec::new(),
        }
    }

    /// Vault files tokens by their mount, not by their role.
    fn end_issued(_: &Scope<'_>, _: &Name, _: &Role, _: Timestamp) -> Writes<Self> {
        Vec::new()
    }

    fn end_shared(pairing: &Pairing<'_, Self>) -> Writes<Self> {
        suspension::end_tokens(pairing)
    }

    fn close(_: &Scope<'_>, id: &str, role: &Role, _: Ownership) -> Writes<Self> {
        if role.is_closed() {
            return Vec::new();
        }
        let change = role.diff(&role.closed(), Action::Update, id);
        vec![(change, Write::PutRole(id.to_owned(), Box::new(role.closed())))]
    }

    fn unended(pairing: &Pairing<'_, Self>, id: &str, role: &Role) -> Option<Issued> {
        let what = "Vault tokens (Vault revokes them only with all others of their mount)";
        (!suspension::reaches(pairing, id)).then(|| Issued { what, lifetime: role.lifetime() })
    }

    /// Its record does not move on, so this is due in every run until the role goes.
    fn secure(pairing: &Pairing<'_, Self>, removal: &Removal<'_, Self>) -> Writes<Self> {
        let (scope, mounts) = (pairing.scope, pairing.shared);
        let (id, role) = (&removal.found.address, removal.object);
        let (path, _) = split(id);
        let cache = KeyCache::of(scope, scope.recorded.with_id(id).map(|(_, recorded)| recorded));
        let is_own_mount = path == mount::own_path(scope) && mounts.ours(scope).is_some();
        if is_own_mount || cache.staleness != Staleness::Revoked || role.is_closed() {
            return Vec::new();
        }
        let config = mounts.whole_config(path);
        if refetch::reason_to_close(scope, &config, id, role.is_closed(), cache).is_some() {
            return Self::close(scope, id, role, Ownership::Adopted);
        }
        let refetch = refetch_step(mounts, path, cache, [(id.as_str(), role)]);
        let refetch = refetch.filter(|_| refetch::is_possible(&config));
        refetch.map(|step| (step.change, step.write)).into_iter().collect()
    }

    fn remove_shared(pairing: &Pairing<'_, Self>) -> Option<ObjectPlan<Write>> {
        let (scope, mounts) = (pairing.scope, pairing.shared);
        let path = mount::own_path(scope);
        if mounts.ours(scope).is_none() || is_desired(&path, pairing) {
            return None;
        }
        if has_staying_roles(&path, pairing) {
            let leftovers = vec![mount::describe(&path)];
            return scope
                .manifest
                .is_none()
                .then(|| ObjectPlan { leftovers, ..ObjectPlan::default() });
        }
        let change = Change::new(Action::Delete, mount::describe(&path))
            .note("this revokes every Vault token that was issued through it");
        let steps = vec![Step::narrowing(change, Write::Disable { mount: path })];
        Some(ObjectPlan { steps, ..ObjectPlan::default() })
    }
}

fn is_desired(path: &str, pairing: &Pairing<'_, Vault>) -> bool {
    pairing.in_use.iter().any(|id| split(id).0 == path)
}

fn has_staying_roles(path: &str, pairing: &Pairing<'_, Vault>) -> bool {
    pairing.staying.iter().any(|id| split(id).0 == path)
}

/// `None` if the own mount is configured as it should be.
fn configure(scope: &Scope<'_>, mounts: &Mounts, path: String) -> Option<(Change, Write)> {
    let current = mounts.config(&path);
    let configs = Vec::from_iter(mounts.issuer_cas.iter().map(|ca| Config {
        oidc_discovery_url: scope.url.to_owned(),
        oidc_discovery_ca_pem: ca.clone(),
        bound_issuer: scope.url.to_owned(),
        jwt_supported_algs: current.jwt_supported_algs.clone(),
    }));
    if configs.contains(&current) {
        return None;
    }
    let config = configs.first()?;
    let size = |pem: &str| {
        if pem.is_empty() { String::new() } else { format!("{} bytes of PEM", pem.len()) }
    };
    let change = Change::new(Action::Update, mount::describe(&path))
        .field("discovery URL", &current.oidc_discovery_url, &config.oidc_discovery_url)
        .field("issuer", &current.bound_issuer, &config.bound_issuer)
        .field("CA", size(&current.oidc_discovery_ca_pem), size(&config.oidc_discovery_ca_pem));
    Some((change, Write::Configure { mount: path, configs }))
}

/// For a mount that may have a key that has left. `roles` are closed if it fails after a revocation.
fn refetch_step<'a>(
    mounts: &Mounts,
    path: &str,
    cache: KeyCache,
    roles: impl IntoIterator<Item = (&'a str, &'a Role)>,
) -> Option<Step<Write>> {
    let open = roles.into_iter().filter(|(_, role)| !role.is_closed());
    let closed = match cache.staleness {
        Staleness::Fresh => return None,
        Staleness::Retired => None,
        Staleness::Revoked => Some(open.map(|(id, role)| (id.to_owned(), role.closed())).collect()),
    };
    let config = refetch::same_again(mounts.configs.get(path)?);
    let change =
        Change::new(Action::Update, mount::describe(path)).note("so that it forgets a key");
    Some(Step::upkeep(change, Write::Refetch { mount: path.to_owned(), config, closed }))
}

fn check_trusts_issuer(scope: &Scope<'_>, mounts: &Mounts, path: &str) -> Result<()> {
    let config = mounts.config(path);
    if config.oidc_discovery_url == scope.url || config.bound_issuer == scope.url {
        return Ok(());
    }
    Err(Problem::new(
        Reason::Foreign,
        format!("{} does not trust {}", mount::describe(path), scope.url),
        "keywell does not configure a mount that it did not make; do that, or adopt another role",
    ))
}
