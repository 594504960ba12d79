//! Grafana, which cannot federate: a service account for each identity, with a token in SSM.

mod account;
mod plan;
mod rotation;
mod settings;

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use keywell_model::event::Access;
use keywell_model::state::Resource;
use keywell_model::{Name, Problem, Reason, Result};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::json;

use self::account::Account;
use self::plan::Write;
use self::rotation::{NewToken, StoredToken};
use self::settings::token_parameter;
pub use self::settings::{GrafanaConnection, GrafanaRole, GrafanaSettings};
use crate::io::cache::{Cache, Freshness};
use crate::io::http::{Method, Repeat};
use crate::io::store::{Labels, Values};
use crate::party::contract::rest::{Rest, nullable, required};
use crate::party::contract::{
    Caller, Desired, Found, OVERLAP, Observed, Party, Query, Scope, Services, Verdict,
};

const ACCOUNTS: &str = "serviceaccounts";
const MAX_PAGES: usize = 1000;

pub(crate) struct Grafana {
    api: Rest,
    services: Services,
    /// By ID.
    accounts: Cache<BTreeMap<u64, Account>>,
}

impl Party for Grafana {
    type Connection = GrafanaConnection;
    type Outputs = BTreeMap<String, String>;

    async fn connect(services: &Services, connection: GrafanaConnection) -> Result<(Self, Access)> {
        let GrafanaConnection { url, ca_pem, token } = connection;
        let mut api = Rest::new(&services.http, &url, ca_pem.as_deref(), "/api")?;
        api.authenticate(required(token.as_ref(), "token")?.clone());
        let access = api.access();
        let grafana = Self { api, services: services.clone(), accounts: Cache::default() };
        grafana.accounts.get(Freshness::Cached, grafana.list()).await?;
        Ok((grafana, access))
    }

    async fn observe(&self, query: &Query<'_, Self>) -> Result<Observed<Self>> {
        let &Query { scope, desired, freshness } = query;
        let listed = self.accounts.get(freshness, self.list()).await?;
        let adopted = Vec::from_iter(desired.iter().filter_map(|it| it.grant.adopt.clone()));
        let accounts = listed.values().filter(|account| {
            scope.may_own(&account.proof(), &account.name)
                || adopted.contains(&account.id.to_string())
        });
        let found = stream::iter(accounts).map(|account| self.with_tokens(account));
        let stored = stream::iter(desired).map(|identity| self.stored_token(scope, identity));
        let (found, stored): (_, Vec<_>) = tokio::try_join!(
            found.buffered(OVERLAP).try_collect(),
            stored.buffered(OVERLAP).try_collect()
        )?;
        Ok(Observed { shared: stored.into_iter().flatten().collect(), found })
    }

    async fn apply(&self, write: &Write) -> Result<Option<Resource>> {
        let api = &self.api;
        match write {
            Write::Create(account, ownership, token) => {
                let request = api.request(Method::POST, ACCOUNTS).json(account);
                let reply = api.send(request, Repeat::Unsafe, "create the service account").await?;
                let created: Account = reply.json()?;
                self.issue(created.id, token).await?;
                return Ok(Some(Resource::new(&created.proof(), *ownership, ())));
            }
            Write::Update(account) => {
                let request = api.request(Method::PATCH, &format!("{ACCOUNTS}/{}", account.id));
                api.send(request.json(account), Repeat::Safe, "update the service account").await?;
            }
            Write::Delete(id) => {
                api.delete(&format!("{ACCOUNTS}/{id}"), "delete the service account").await?;
            }
            Write::Issue(id, token) => self.issue(*id, token).await?,
            Write::DeleteToken { account, token } => {
                api.delete(&format!("{ACCOUNTS}/{account}/tokens/{token}"), "delete a token")
                    .await?;
            }
        }
        Ok(None)
    }

    async fn exchange(_: &Caller<'_>, _: Self::Outputs) -> Result<Verdict> {
        let hint = "give the workload the token that SSM holds";
        Err(Problem::new(Reason::Refused, "Grafana takes no issuer's tokens", hint))
    }
}

impl Grafana {
    async fn list(&self) -> Result<BTreeMap<u64, Account>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            total_count: usize,
            #[serde(deserialize_with = "nullable")]
            service_accounts: Vec<Account>,
        }
        let action = "list service accounts";
        let mut accounts = BTreeMap::new();
        for number in 1..=MAX_PAGES {
            let page: Page = self
                .api
                .get(&format!("{ACCOUNTS}/search?perpage=500&page={number}"), action)
                .await?;
            let is_last = page.service_accounts.is_empty();
            accounts.extend(page.service_accounts.into_iter().map(|account| (account.id, account)));
            if is_last || accounts.len() >= page.total_count {
                return Ok(accounts);
            }
        }
        let message = format!("cannot {action}: there are more than {MAX_PAGES} pages");
        Err(Problem::new(Reason::LimitExceeded, message, "use an organisation with fewer"))
    }

    async fn with_tokens(&self, account: &Account) -> Result<Found<Account>> {
        let id = account.id;
        let tokens = self.api.get(&format!("{ACCOUNTS}/{id}/tokens"), "list tokens").await?;
        Ok(Found {
            address: id.to_string(),
            id: account.proof(),
            marker: account.name.clone(),
            title: format!("Grafana service account {id}"),
            object: Ok(Account { tokens, ..account.clone() }),
        })
    }

    async fn stored_token(
        &self,
        scope: &Scope<'_>,
        identity: &Desired<Self>,
    ) -> Result<Option<(Name, StoredToken)>> {
        let parameters = &self.services.cloud()?.secrets.parameters;
        let name = token_parameter(scope, identity);
        let Some(latest) = parameters.history(&name, Values::Encrypted).await?.pop() else {
            return Ok(None);
        };
        let is_ours = identity.grant.parameters.is_empty()
            || parameters.marker(&name).await? == Some(scope.stack.issuer_marker(scope.issuer));
        let stored = StoredToken {
            version: latest.version,
            written_at: latest.written_at,
            is_exposed: latest.is_exposed,
            is_ours,
        };
        Ok(Some((identity.name.clone(), stored)))
    }

    async fn issue(&self, account: u64, token: &NewToken) -> Result<()> {
        #[derive(Deserialize)]
        struct Created {
            key: SecretString,
        }
        let secrets = &self.services.cloud()?.secrets;
        let kms_key = secrets.key().await?;
        let body = json!({"name": token.name, "secondsToLive": token.seconds_to_live});
        let request =
            self.api.request(Method::POST, &format!("{ACCOUNTS}/{account}/tokens")).json(&body);
        let Created { key } =
            self.api.send(request, Repeat::Unsafe, "create a token").await?.json()?;
        if token.clears_history {
            // Nothing is deleted until a write under the key is known to work.
            secrets.parameters.put_secret(&token.parameter, &key, Some(&kms_key), None).await?;
            secrets.parameters.delete(&token.parameter).await?;
        }
        let labels = token.marker.as_deref().map(Labels::marker);
        secrets.parameters.put_secret(&token.parameter, &key, Some(&kms_key), labels).await
    }
}
