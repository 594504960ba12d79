//! Vault and OpenBao: one JWT auth mount for the issuer, and one role for each identity.

mod desired;
mod login;
#[cfg(test)]
pub(super) mod memory;
mod mount;
mod plan;
mod refetch;
mod role;
mod settings;
mod survey;
mod suspension;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use keywell_model::event::{Access, Survey};
use keywell_model::state::Resource;
use keywell_model::{Problem, Reason, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use self::mount::own_mount;
use self::mount::{Config, Mount, Mounts, WholeConfig};
use self::plan::Write;
use self::role::{Role, split};
pub use self::settings::{VaultConnection, VaultOutputs, VaultSettings};
use crate::io::cache::{Cache, Freshness};
use crate::io::http::{Method, Repeat};
use crate::party::contract::rest::{Rest, is_path_safe};
use crate::party::contract::{Caller, OVERLAP, Observed, Party, Query, Services, Verdict, elusive};

const TOKEN_MOUNT: &str = "token/";

pub(crate) struct Vault {
    api: Rest,
    /// That of the built-in token mount, which each Vault and each namespace makes for itself.
    accessor: String,
    issuer_cas: Vec<String>,
    mounts: Cache<MountTable>,
}

/// By path, with a trailing slash.
type MountTable = BTreeMap<String, Mount>;

#[derive(Deserialize)]
struct Envelope<T> {
    data: T,
}

impl Party for Vault {
    type Connection = VaultConnection;
    type Outputs = VaultOutputs;

    async fn connect(services: &Services, connection: VaultConnection) -> Result<(Self, Access)> {
        let api = login::as_keywell(services, &connection).await?;
        let access = Access { namespace: connection.namespace.clone(), ..api.access() };
        let mounts = Cache::default();
        let table = mounts.get(Freshness::Cached, list_mounts(&api)).await?;
        let accessor = table[TOKEN_MOUNT].accessor.clone();
        Ok((Self { api, accessor, issuer_cas: issuer_cas(connection), mounts }, access))
    }

    fn server(&self) -> Option<String> {
        Some(self.accessor.clone())
    }

    /// Finds all roles on the issuer's own mount, and on others those recorded or to be adopted.
    async fn observe(&self, query: &Query<'_, Self>) -> Result<Observed<Self>> {
        let &Query { scope, desired, freshness } = query;
        let table = self.mounts.get(freshness, list_mounts(&self.api)).await?;
        let find_mount = |path: &str| table.get(&format!("{path}/"));
        let path = mount::own_path(scope);
        let own = find_mount(&path).cloned();

        let adopted = desired.iter().filter_map(|desired| desired.grant.adopt.clone());
        let recorded = scope.recorded.objects().map(|(_, resource)| resource.id.clone());
        let mut ids: BTreeSet<_> = adopted.chain(recorded).collect();
        ids.retain(|id| is_path_safe(id) && find_mount(split(id).0).is_some());
        let mut paths: BTreeSet<_> = ids.iter().map(|id| split(id).0.to_owned()).collect();
        let mut listed = None;
        if own.as_ref().is_some_and(|mount| mount.is_ours(scope)) {
            let own = listed.insert(self.role_ids(&path).await?);
            ids.extend(own.iter().filter(|id| is_path_safe(id)).cloned());
            paths.insert(path.clone());
        }
        let (configs, roles) = tokio::join!(
            self.read_all::<WholeConfig>(paths, config_path, "read a mount's configuration"),
            self.read_all::<Role>(ids, role_path, "read a role")
        );
        configs.get(&path).cloned().transpose()?;

        let mut found = Vec::new();
        for (id, role) in roles {
            let listed = listed.as_ref().filter(|_| split(&id).0 == path);
            let role = match (role.transpose(), listed.map(|listed| listed.contains(&id))) {
                // A list that lacks this role may lack others, whose mount would then be deleted.
                (Some(Ok(_)), Some(false)) => return Err(unlisted(&id)),
                (None, Some(true)) => Err(elusive(&role::describe(&id))),
                (Some(role), _) => configs[split(&id).0].clone().and(role),
                (None, _) => continue,
            };
            let rights = "`read` and `update` on the role, and on its mount's `config`";
            found.push(role::found(id, role.map_err(|problem| if_denied(problem, rights))));
        }
        let configs = configs.into_iter().filter_map(|(path, config)| Some((path, config.ok()??)));
        let shared =
            Mounts { own, configs: configs.collect(), issuer_cas: self.issuer_cas.clone() };
        Ok(Observed { shared, found })
    }

    async fn apply(&self, write: &Write) -> Result<Option<Resource>> {
        match write {
            Write::Enable { mount, marker, keys_as_of, at } => {
                let request = self.api.request(Method::POST, &format!("sys/auth/{mount}"));
                let request = request.json(&json!({"type": "jwt", "description": marker}));
                self.api.send(request, Repeat::Unsafe, "enable the mount").await?;
                let enabled = list_mounts(&self.api).await?.remove(&format!("{mount}/"));
                return Ok(enabled.map(|mount| mount.resource(*keys_as_of, Some(*at))));
            }
            Write::Mark { mount, marker } => {
                let body = json!({"description": marker});
                self.post(&format!("sys/auth/{mount}/tune"), &body, "mark the mount").await?;
            }
            Write::Configure { mount, configs } => self.configure(mount, configs).await?,
            Write::Refetch { mount, config, closed } => {
                let outcome = self.post(&config_path(mount), config, "configure the mount").await;
                if let (Err(cause), Some(closed)) = (&outcome, closed) {
                    self.close_all(closed).await?;
                    return Err(refetch::closed_meanwhile(mount, cause.clone()));
                }
                outcome?;
            }
            Write::Close(role, resource) => {
                self.post(&role_path(&resource.id), role, "close the role").await?;
                return Ok(Some(resource.clone()));
            }
            Write::RevokeTokens { mount, closing } => {
                self.close_all(closing).await?;
                let path = format!("sys/leases/revoke-prefix/auth/{mount}/login");
                let outcome =
                    self.post(&path, &json!({"sync": true}), "revoke the mount's tokens").await;
                outcome.map_err(|problem| {
                    if_denied(problem, &format!("`update` and `sudo` on {path}"))
                })?;
            }
            Write::Disable { mount } => {
                self.api.delete(&format!("sys/auth/{mount}"), "disable the mount").await?;
            }
            Write::PutRole(id, role) => self.post(&role_path(id), role, "write the role").await?,
            Write::DeleteRole(id) => self.api.delete(&role_path(id), "delete the role").await?,
        }
        Ok(None)
    }

    async fn survey(&self) -> Result<Survey> {
        survey::take(self).await
    }

    async fn exchange(caller: &Caller<'_>, outputs: VaultOutputs) -> Result<Verdict> {
        login::as_workload(caller, outputs).await
    }
}

impl Vault {
    async fn role_ids(&self, mount: &str) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Listing {
            keys: Vec<String>,
        }
        // An empty list is a 404.
        let path = format!("auth/{mount}/role?list=true");
        let listing: Option<Envelope<Listing>> = self.api.find(&path, "list roles").await?;
        let names = listing.into_iter().flat_map(|found| found.data.keys);
        Ok(names.map(|name| format!("{mount}/{name}")).collect())
    }

    async fn close_all(&self, closed: &BTreeMap<String, Role>) -> Result<()> {
        for (id, role) in closed {
            self.post(&role_path(id), role, "close the role").await?;
        }
        Ok(())
    }

    /// Reads each of `names` by itself. Their mounts are known to exist, and a denial is a 403.
    async fn read_all<T: DeserializeOwned>(
        &self,
        names: BTreeSet<String>,
        path: impl Fn(&str) -> String,
        action: &str,
    ) -> BTreeMap<String, Result<Option<T>>> {
        let read = async |name: String| {
            let found = self.api.find::<Envelope<T>>(&path(&name), action).await;
            (name, found.map(|found| found.map(|found| found.data)))
        };
        stream::iter(names).map(read).buffered(OVERLAP).collect().await
    }

    /// Vault fetches discovery during the write, and refuses a configuration that fails.
    async fn configure(&self, mount: &str, configs: &[Config]) -> Result<()> {
        let mut outcome = Ok(());
        for config in configs {
            match self.post(&config_path(mount), config, "configure the mount").await {
                Err(problem) if problem.reason == Reason::Refused => outcome = Err(problem),
                other => return other,
            }
        }
        let hint = "Vault must reach the issuer and trust its CA; name a private one in the connection's `issuerCaPem`";
        outcome.map_err(|problem| problem.with_hint(hint))
    }

    async fn post(&self, path: &str, body: &impl Serialize, action: &str) -> Result<()> {
        let request = self.api.request(Method::POST, path).json(body);
        self.api.send(request, Repeat::Safe, action).await.map(drop)
    }
}

/// The table has the token mount.
async fn list_mounts(api: &Rest) -> Result<MountTable> {
    let table: MountTable = api.get::<Envelope<_>>("sys/auth", "list auth mounts").await?.data;
    if !table.contains_key(TOKEN_MOUNT) {
        let message = "cannot list auth mounts: the list lacks the one that every Vault has";
        return Err(Problem::new(Reason::Unavailable, message, "the next run tries again"));
    }
    Ok(table)
}

fn unlisted(id: &str) -> Problem {
    let message = format!("{} exists, and yet its mount does not list it", role::describe(id));
    Problem::new(Reason::Unavailable, message, "the next run looks again")
}

fn if_denied(problem: Problem, right: &str) -> Problem {
    problem.if_denied(format!(
        "allow the connection {right}; `keywell connect vault -f MANIFEST --print-setup` prints the whole policy"
    ))
}

/// A CA replaces Vault's own roots, so Vault's CA is tried for the issuer only if those fail.
fn issuer_cas(connection: VaultConnection) -> Vec<String> {
    match connection.issuer_ca_pem {
        Some(stated) => vec![stated],
        None => [String::new()].into_iter().chain(connection.ca_pem).collect(),
    }
}

fn config_path(mount: &str) -> String {
    format!("auth/{mount}/config")
}

fn role_path(id: &str) -> String {
    let (mount, name) = split(id);
    format!("auth/{mount}/role/{name}")
}
