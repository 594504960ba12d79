//! Grafana, which cannot federate: a service account for each identity, with a token in SSM.

mod account;
mod plan;
mod rotation;
mod settings;

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use keywell_model::event::Access;
use keywell_model::state::Resource;
use keywell_model::{Name, Period, Problem, Reason, Result};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::json;

use self::account::Account;
use self::plan::{Organisation, Write};
use self::rotation::{NewToken, StoredToken};
use self::settings::token_parameter;
pub use self::settings::{GrafanaConnection, GrafanaRole, GrafanaSettings};
use crate::io::cache::{Cache, Freshness};
use crate::io::http::{Method, Repeat};
use crate::io::store::{Labels, ParameterStore, Values};
use crate::party::contract::rest::{Rest, nullable, required};
use crate::party::contract::{
    Caller, Desired, Found, OVERLAP, Observed, Party, Query, Scope, Services, Verdict,
};

const ACCOUNTS: &str = "serviceaccounts";
const MAX_PAGES: usize = 1000;

pub(crate) struct Grafana {
    api: Rest,
    services: Services,
    /// Its address and number.
    organisation: String,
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
        let accounts = Cache::default();
        // The list has the connection's own account at least.
        let listed = accounts.get(Freshness::Cached, list(&api)).await?;
        let number = listed.values().next().map_or(0, |account: &Account| account.org_id);
        let organisation = format!("organisation {number} at {}", access.url);
        Ok((Self { api, services: services.clone(), organisation, accounts }, access))
    }

    fn server(&self) -> Option<String> {
        Some(self.organisation.clone())
    }

    async fn observe(&self, query: &Query<'_, Self>) -> Result<Observed<Self>> {
        let &Query { scope, desired, freshness } = query;
        let listed = self.accounts.get(freshness, list(&self.api)).await?;
        let unlisted = self.unlisted(scope, &listed).await?;
        let adopted = Vec::from_iter(desired.iter().filter_map(|it| it.grant.adopt.clone()));
        let accounts = listed.values().chain(&unlisted).filter(|account| {
            scope.may_own(&account.proof(), &account.name)
                || adopted.contains(&account.id.to_string())
        });
        let found = stream::iter(accounts).map(|account| self.with_tokens(account));
        let stored = stream::iter(desired).map(|identity| self.stored_token(scope, identity));
        let (found, stored): (_, Vec<_>) = tokio::try_join!(
            found.buffered(OVERLAP).try_collect(),
            stored.buffered(OVERLAP).try_collect()
        )?;
        let made = listed.values().filter(|account| account.login.contains(&scope.marker));
        let (stored, made) = (stored.into_iter().flatten().collect(), made.cloned().collect());
        Ok(Observed { shared: Organisation { stored, made }, found })
    }

    async fn apply(&self, write: &Write) -> Result<Option<Resource>> {
        let api = &self.api;
        match write {
            Write::Create(account, planned, token) => {
                let request = api.request(Method::POST, ACCOUNTS).json(account);
                let reply = api.send(request, Repeat::Unsafe, "create the service account").await?;
                let created: Account = reply.json()?;
                self.issue(created.id, token).await?;
                return Ok(Some(Resource { id: created.proof(), ..Resource::clone(planned) }));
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
    /// The recorded accounts that exist although the list lacks them.
    async fn unlisted(
        &self,
        scope: &Scope<'_>,
        listed: &BTreeMap<u64, Account>,
    ) -> Result<Vec<Account>> {
        let recorded = scope.recorded.objects().filter_map(|(_, it)| account::id_in(&it.id));
        let mut accounts = Vec::new();
        for id in recorded.filter(|id| !listed.contains_key(id)) {
            accounts.extend(
                self.api.find(&format!("{ACCOUNTS}/{id}"), "read a service account").await?,
            );
        }
        Ok(accounts)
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
            name: latest.description,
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
        let reply = self.api.send(request, Repeat::Unsafe, "create a token").await;
        let Created { key } = reply.map_err(|problem| with_lifetime(problem, token))?.json()?;
        let put = |marker| {
            let labels = Labels { description: Some(token.name.clone()), ..Labels::marker(marker) };
            secrets.parameters.put_secret(&token.parameter, &key, Some(&kms_key), labels)
        };
        if token.clears_history {
            // Nothing is deleted until a write under the key is known to work.
            put(None).await?;
            secrets.parameters.delete(&token.parameter).await?;
        }
        put(token.marker.as_deref()).await
    }
}

async fn list(api: &Rest) -> Result<BTreeMap<u64, Account>> {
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
        let Page { total_count, service_accounts } =
            api.get(&format!("{ACCOUNTS}/search?perpage=500&page={number}"), action).await?;
        let is_last = service_accounts.is_empty();
        accounts.extend(service_accounts.into_iter().map(|account| (account.id, account)));
        if accounts.len() >= total_count {
            return Ok(accounts);
        }
        if is_last {
            let message =
                format!("cannot {action}: it ends after {} of {total_count}", accounts.len());
            return Err(Problem::new(Reason::Unavailable, message, "the next run tries again"));
        }
    }
    let message = format!("cannot {action}: there are more than {MAX_PAGES} pages");
    Err(Problem::new(Reason::LimitExceeded, message, "use an organisation with fewer"))
}

/// Grafana's refusal of a lifetime has no code of its own.
fn with_lifetime(problem: Problem, token: &NewToken) -> Problem {
    if problem.reason != Reason::Refused {
        return problem;
    }
    problem.with_hint(format!(
        "keywell asked for a token that lasts {}, twice `rotateEvery` and an hour over it at least; if the server allows less, lower `rotateEvery`",
        Period::from_secs(token.seconds_to_live),
    ))
}
