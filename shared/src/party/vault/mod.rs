//! Vault and OpenBao: one JWT auth mount for the issuer, and one role for each identity.

mod plan;
mod refetch;
mod role;
mod settings;

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::plan::{Action, Assignment, Config, Mount, Observed, split};
pub use self::settings::VaultSettings;
use super::rest::{Rest, is_path_safe, required};
use super::{OVERLAP, Party, Plan, Services};
use crate::connection::{Access, Connection};
use crate::http::{Method, Repeat};
use crate::memo::{Memo, Recency};
use crate::state::Holding;
use crate::{Problem, Reason, Result};

pub(super) struct Vault {
    api: Rest,
    access: Access,
    issuer_cas: Vec<String>,
    mounts: Memo<Mounts>,
}

/// By path, with a trailing slash.
type Mounts = BTreeMap<String, Mount>;

#[derive(Deserialize)]
struct Envelope<T> {
    data: T,
}

impl Party for Vault {
    type Settings = VaultSettings;
    type Observed = Observed;
    type Action = Action;

    async fn connect(services: &Services, connection: &Connection) -> Result<Self> {
        let mut api = Rest::new(&services.http, connection, "/v1")?;
        if let Some(namespace) = &connection.namespace {
            api.always_send("x-vault-namespace", namespace.clone());
        }
        let token = match &connection.token {
            Some(token) => token.clone(),
            None => log_in(&mut api, services, connection).await?,
        };
        api.authenticate(token);
        let vault = Self {
            access: api.access(connection),
            api,
            issuer_cas: issuer_cas(connection),
            mounts: Memo::default(),
        };
        vault.mounts.get(Recency::ThisRun, vault.list_mounts()).await?;
        Ok(vault)
    }

    fn access(&self) -> Access {
        self.access.clone()
    }

    async fn observe(&self, assignment: &Assignment<'_>, recency: Recency) -> Result<Observed> {
        let mounts = self.mounts.get(recency, self.list_mounts()).await?;
        let find_mount = |path: &str| mounts.get(&format!("{path}/"));
        let path = plan::mount_path(assignment);
        let mount = find_mount(&path).cloned();

        let adopted = assignment.wanted.values().filter_map(|wanted| wanted.grant.adopt.clone());
        let held = assignment.held.identities.values().map(|holding| holding.id.clone());
        let mut ids: BTreeSet<_> = adopted.chain(held).collect();
        ids.retain(|id| is_path_safe(id) && find_mount(split(id).0).is_some());
        let mut paths: BTreeSet<_> = ids.iter().map(|id| split(id).0.to_owned()).collect();
        if mount.as_ref().is_some_and(|mount| plan::is_ours(assignment, mount)) {
            ids.extend(self.role_names(&path).await?.iter().map(|name| format!("{path}/{name}")));
            paths.insert(path);
        }
        let configs = self.read_all(
            paths,
            |path| format!("auth/{path}/config"),
            "read a mount's configuration",
        );
        let (configs, roles) =
            tokio::try_join!(configs, self.read_all(ids, role_path, "read a role"))?;
        Ok(Observed { mount, configs, roles, issuer_cas: self.issuer_cas.clone() })
    }

    fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
        plan::plan(assignment, observed)
    }

    async fn apply(&self, action: &Action) -> Result<Option<Holding>> {
        match action {
            Action::Enable { mount, marker, keys_as_of } => {
                let body = json!({"type": "jwt", "description": marker});
                self.post(&format!("sys/auth/{mount}"), &body, Repeat::Unsafe, "enable the mount")
                    .await?;
                let enabled = self.list_mounts().await?.remove(&format!("{mount}/"));
                return Ok(enabled.map(|mount| mount.holding(*keys_as_of)));
            }
            Action::Mark { mount, marker } => {
                let body = json!({"description": marker});
                self.post(&format!("sys/auth/{mount}/tune"), &body, Repeat::Safe, "mark the mount")
                    .await
            }
            Action::Configure { mount, configs } => self.configure(mount, configs).await,
            Action::Refetch { mount, settings, closed } => {
                let path = format!("auth/{mount}/config");
                let outcome = self.post(&path, settings, Repeat::Safe, "configure the mount").await;
                let (Err(cause), Some(closed)) = (&outcome, closed) else {
                    return outcome.map(|()| None);
                };
                for (id, role) in closed {
                    self.post(&role_path(id), role, Repeat::Safe, "close the role").await?;
                }
                Err(refetch::closed_meanwhile(mount, cause.clone()))
            }
            Action::Close(role, holding) => {
                self.post(&role_path(&holding.id), role, Repeat::Safe, "close the role").await?;
                return Ok(Some(holding.clone()));
            }
            Action::Disable { mount } => {
                self.api.delete(&format!("sys/auth/{mount}"), "disable the mount").await
            }
            Action::WriteRole(id, role) => {
                self.post(&role_path(id), role, Repeat::Safe, "write the role").await
            }
            Action::DeleteRole(id) => self.api.delete(&role_path(id), "delete the role").await,
        }
        .map(|()| None)
    }
}

impl Vault {
    async fn list_mounts(&self) -> Result<Mounts> {
        Ok(self.api.get::<Envelope<_>>("sys/auth", "list auth mounts").await?.data)
    }

    async fn role_names(&self, mount: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            keys: Vec<String>,
        }
        // An empty list is a 404.
        let listing = self
            .api
            .find::<Envelope<Listing>>(&format!("auth/{mount}/role?list=true"), "list roles")
            .await?;
        Ok(listing
            .into_iter()
            .flat_map(|found| found.data.keys)
            .filter(|name| is_path_safe(name))
            .collect())
    }

    /// Reads what exists of `names`. Their mounts are known to exist, and a denial is a 403.
    async fn read_all<T: DeserializeOwned>(
        &self,
        names: BTreeSet<String>,
        path: impl Fn(&str) -> String,
        action: &str,
    ) -> Result<BTreeMap<String, T>> {
        let read = async |name: String| {
            let found = self.api.find::<Envelope<T>>(&path(&name), action).await?;
            Ok::<_, Problem>(found.map(|found| (name, found.data)))
        };
        let found: Vec<_> = stream::iter(names).map(read).buffered(OVERLAP).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Vault fetches discovery during the write, and refuses a configuration that fails.
    async fn configure(&self, mount: &str, configs: &[Config]) -> Result<()> {
        let path = format!("auth/{mount}/config");
        let mut outcome = Ok(());
        for config in configs {
            match self.post(&path, config, Repeat::Safe, "configure the mount").await {
                Err(problem) if problem.reason == Reason::Refused => outcome = Err(problem),
                other => return other,
            }
        }
        let hint = "Vault must reach the issuer and trust its CA; name a private one in the connection's `issuerCaPem`";
        outcome.map_err(|problem| problem.with_hint(hint))
    }

    async fn post(
        &self,
        path: &str,
        body: &impl Serialize,
        repeat: Repeat,
        action: &str,
    ) -> Result<()> {
        self.api
            .send(self.api.request(Method::POST, path).json(body), repeat, action)
            .await
            .map(drop)
    }
}

async fn log_in(
    api: &mut Rest,
    services: &Services,
    connection: &Connection,
) -> Result<SecretString> {
    #[derive(Deserialize)]
    struct Login {
        auth: Auth,
    }
    #[derive(Deserialize)]
    struct Auth {
        client_token: SecretString,
    }
    let mount = connection
        .mount
        .as_deref()
        .map(|mount| mount.trim_matches('/'))
        .filter(|mount| is_path_safe(mount));
    let mount = required(mount.as_ref(), "token` and no valid `mount")?;
    let role = required(connection.role.as_ref(), "role")?;
    let jwt = services.own_token(connection.audience.as_ref().unwrap_or(&connection.url)).await?;
    api.conceal(&jwt);
    let body = json!({"role": role, "jwt": jwt.expose_secret()});
    let request = api.request(Method::POST, &format!("auth/{mount}/login")).json(&body);
    Ok(api.send(request, Repeat::Safe, "log in to Vault").await?.json::<Login>()?.auth.client_token)
}

/// A CA replaces Vault's own roots, so Vault's CA is tried for the issuer only if those fail.
fn issuer_cas(connection: &Connection) -> Vec<String> {
    match &connection.issuer_ca_pem {
        Some(stated) => vec![stated.clone()],
        None => [String::new()].into_iter().chain(connection.ca_pem.clone()).collect(),
    }
}

fn role_path(id: &str) -> String {
    let (mount, name) = split(id);
    format!("auth/{mount}/role/{name}")
}
