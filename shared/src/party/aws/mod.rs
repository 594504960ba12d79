//! AWS IAM: one OIDC provider for the issuer, and one role for each identity.

mod guard;
mod iam;
mod plan;
mod policy;
mod role;
mod rules;
mod settings;
mod sts;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};
use keywell_model::Result;
use keywell_model::event::Access;
use keywell_model::state::{Keyring, Lifecycle, Published, Record, Resource};
use serde::de::IgnoredAny;

use self::iam::{Iam, Trusting};
use self::plan::{Account, RELEASED, Users, Write};
use self::role::Role;
use self::settings::ROLE_ARN;
pub use self::settings::{AwsOutputs, AwsSettings, DEFAULT_AUDIENCE};
use crate::io::Environment;
use crate::io::cache::Cache;
use crate::party::contract::{
    Caller, Found, OVERLAP, Observed, Party, Query, Scope, Services, Verdict,
};

pub(crate) struct Aws {
    env: Rc<Environment>,
    iam: Iam,
    workload_roles: Cache<Trusting>,
}

impl Party for Aws {
    type Connection = IgnoredAny;
    type Outputs = AwsOutputs;

    async fn connect(services: &Services, _: IgnoredAny) -> Result<(Self, Access)> {
        let env = Rc::clone(&services.cloud()?.env);
        Ok((
            Self { iam: Iam::new(&env.sdk), env, workload_roles: Cache::default() },
            Access::default(),
        ))
    }

    async fn observe(&self, query: &Query<'_, Self>) -> Result<Observed<Self>> {
        let scope = query.scope;
        let arn = policy::provider_arn(scope.stack, scope.url);
        let (provider, roles) = tokio::join!(self.iam.provider(&arn), self.roles(query, &arn));
        let roles = roles?;
        let is_spare = provider.iter().flatten().any(|provider| provider.is_spare(scope));
        // If the documents go too, no one can use the provider, and it must not outlive them.
        let url_ends = scope.manifest.is_none() && scope.owns_url;
        let users = if is_spare && !url_ends {
            Box::pin(self.users(scope, &arn, &roles)).await
        } else {
            Ok(Users::default())
        };
        let found = roles.into_values().flatten().collect();
        Ok(Observed { shared: Account { provider, users }, found })
    }

    async fn apply(&self, write: &Write) -> Result<Option<Resource>> {
        let (iam, stack) = (&self.iam, &self.env.stack);
        match write {
            Write::CreateProvider { url, audiences } => {
                if !iam.create_provider(url, audiences, &stack.marker()).await? {
                    iam.add_audiences(&policy::provider_arn(stack, url), audiences).await?;
                }
            }
            Write::AddAudiences { arn, audiences } => iam.add_audiences(arn, audiences).await?,
            Write::ReleaseProvider { arn } => iam.mark_provider(arn, RELEASED).await?,
            Write::DeleteProvider { arn } => iam.delete_provider(arn).await?,
            Write::CreateRole { role, ownership, audience } => {
                let id = iam.create_role(role).await?;
                return Ok(Some(Resource { id, ..role.resource(*ownership, audience) }));
            }
            Write::DeleteRole(role) => iam.delete_role(role).await?,
            Write::Edit(role, edit) => iam.edit(role, edit).await?,
        }
        Ok(None)
    }

    async fn exchange(caller: &Caller<'_>, outputs: AwsOutputs) -> Result<Verdict> {
        Ok(sts::assume(caller.sdk, &outputs.role_arn, caller.token).await)
    }
}

/// By address. `None` for a role that was looked for, and is not there.
type Roles = BTreeMap<String, Option<Found<Role>>>;

impl Aws {
    /// Those that are recorded or desired, and the workloads' roles that trust `provider`.
    async fn roles(&self, query: &Query<'_, Self>, provider: &str) -> Result<Roles> {
        let &Query { scope, desired, freshness } = query;
        let path = &role::workload_path(scope.stack);
        let recorded = BTreeMap::from_iter(scope.recorded.identities.values().filter_map(|it| {
            Some((role::address(settings::name_in(it.outputs.get(ROLE_ARN)?)), &it.id))
        }));
        let listed = self.workload_roles.get(freshness, self.iam.roles_by_provider(path)).await?;
        let names = (recorded.keys().cloned())
            .chain(listed.get(provider).into_iter().flatten().cloned())
            .chain(desired.iter().map(|desired| settings::role_name(scope, desired)));
        let names: BTreeMap<_, _> = names.map(|name| (role::address(&name), name)).collect();
        let read = async |(address, name): (String, String)| {
            let found = match self.iam.role(&name, path).await {
                Ok(role) => role.map(Role::found),
                Err(problem) => Some(Found {
                    address: address.clone(),
                    id: recorded.get(&address).map(ToString::to_string).unwrap_or_default(),
                    marker: String::new(),
                    title: role::describe(&name),
                    object: Err(problem),
                }),
            };
            (address, found)
        };
        Ok(stream::iter(names).map(read).buffered(OVERLAP).collect().await)
    }

    async fn users(&self, scope: &Scope<'_>, provider: &str, known: &Roles) -> Result<Users> {
        let control = &self.env.control;
        let asks_for_it = |keyring: &Keyring| {
            keyring.lifecycle == Lifecycle::Active
                && keyring.url.as_deref() == Some(scope.url)
                && keyring.manifest().is_some_and(|it| !settings::audiences(it).is_empty())
        };
        let mut others = control.issuers(Published::PREFIX).await?;
        others.remove(scope.issuer);
        let has_issuer = stream::iter(others)
            .map(async |issuer| control.read::<Published>(&issuer).await)
            .buffer_unordered(4 * OVERLAP)
            .try_any(async |record| record.is_some_and(|record| asks_for_it(&record.value.keyring)))
            .await?;
        let listed = self.iam.roles_by_provider("/").await?.remove(provider).unwrap_or_default();
        let mut roles: BTreeSet<_> = listed.iter().map(|name| role::address(name)).collect();
        // IAM lists a deleted role for a while yet.
        roles.retain(|address| !matches!(known.get(address), Some(None)));
        Ok(Users { has_issuer, roles })
    }
}
