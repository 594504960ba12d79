//! Grafana, which cannot federate: a service account for each identity, with a token in SSM.

mod plan;
mod rotation;
mod settings;

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::json;

use self::plan::{Account, Action, Assignment, Observed, Wanted};
use self::rotation::{NewToken, StoredToken};
pub use self::settings::{GrafanaRole, GrafanaSettings};
use super::rest::{Rest, nullable, required};
use super::{OVERLAP, Party, Plan, Services};
use crate::connection::{Access, Connection};
use crate::http::{Method, Repeat};
use crate::memo::{Memo, Recency};
use crate::state::Holding;
use crate::store::Labels;
use crate::{Name, Problem, Reason, Result};

const ACCOUNTS: &str = "serviceaccounts";
const MAX_PAGES: usize = 1000;

pub(super) struct Grafana {
    api: Rest,
    access: Access,
    services: Services,
    /// By ID.
    accounts: Memo<BTreeMap<String, Account>>,
}

#[derive(Deserialize)]
struct Listed {
    id: u64,
    #[serde(flatten)]
    account: Account,
}

impl Party for Grafana {
    type Settings = GrafanaSettings;
    type Observed = Observed;
    type Action = Action;

    async fn connect(services: &Services, connection: &Connection) -> Result<Self> {
        let mut api = Rest::new(&services.http, connection, "/api")?;
        api.authenticate(required(connection.token.as_ref(), "token")?.clone());
        let access = api.access(connection);
        let grafana = Self { api, access, services: services.clone(), accounts: Memo::default() };
        grafana.accounts.get(Recency::ThisRun, grafana.list()).await?;
        Ok(grafana)
    }

    fn access(&self) -> Access {
        self.access.clone()
    }

    async fn observe(&self, assignment: &Assignment<'_>, recency: Recency) -> Result<Observed> {
        let listed = self.accounts.get(recency, self.list()).await?;
        let matters = |(id, account): &(&String, &Account)| {
            assignment.owner(&account.proof(id), &account.name).is_some()
                || assignment.wanted.values().any(|wanted| wanted.grant.adopt.as_ref() == Some(id))
        };
        let with_tokens = async |(id, account): (&String, &Account)| {
            let tokens = self.api.get(&format!("{ACCOUNTS}/{id}/tokens"), "list tokens").await?;
            Ok::<_, Problem>((id.clone(), (account.clone(), tokens)))
        };
        let accounts = stream::iter(listed.iter().filter(matters)).map(with_tokens);
        let stored = stream::iter(assignment.wanted.values())
            .map(|wanted| self.stored_token(assignment, wanted));
        let (accounts, stored): (_, Vec<_>) = tokio::try_join!(
            accounts.buffered(OVERLAP).try_collect(),
            stored.buffered(OVERLAP).try_collect()
        )?;
        Ok(Observed { accounts, parameters: stored.into_iter().flatten().collect() })
    }

    fn plan(assignment: &Assignment<'_>, observed: &Observed) -> Plan<Action> {
        plan::plan(assignment, observed)
    }

    async fn apply(&self, action: &Action) -> Result<Option<Holding>> {
        match action {
            Action::Create(account, tenure, token) => {
                let request = self.api.request(Method::POST, ACCOUNTS).json(account);
                let reply =
                    self.api.send(request, Repeat::Unsafe, "create the service account").await?;
                let Listed { id, account } = reply.json()?;
                let id = id.to_string();
                self.issue(&id, token).await?;
                return Ok(Some(Holding::new(&account.proof(&id), *tenure, [])));
            }
            Action::Update(id, account) => {
                let request =
                    self.api.request(Method::PATCH, &format!("{ACCOUNTS}/{id}")).json(account);
                self.api.send(request, Repeat::Safe, "update the service account").await.map(drop)
            }
            Action::Delete(id) => {
                self.api.delete(&format!("{ACCOUNTS}/{id}"), "delete the service account").await
            }
            Action::Issue(id, token) => self.issue(id, token).await,
            Action::DeleteToken(id, token) => {
                self.api.delete(&format!("{ACCOUNTS}/{id}/tokens/{token}"), "delete a token").await
            }
        }
        .map(|()| None)
    }
}

impl Grafana {
    async fn list(&self) -> Result<BTreeMap<String, Account>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            total_count: usize,
            #[serde(deserialize_with = "nullable")]
            service_accounts: Vec<Listed>,
        }
        let action = "list service accounts";
        let mut accounts = BTreeMap::new();
        for number in 1..=MAX_PAGES {
            let page: Page = self
                .api
                .get(&format!("{ACCOUNTS}/search?perpage=500&page={number}"), action)
                .await?;
            let is_last = page.service_accounts.is_empty();
            accounts.extend(
                page.service_accounts
                    .into_iter()
                    .map(|found| (found.id.to_string(), found.account)),
            );
            if is_last || accounts.len() >= page.total_count {
                return Ok(accounts);
            }
        }
        let message = format!("cannot {action}: there are more than {MAX_PAGES} pages");
        Err(Problem::new(Reason::LimitExceeded, message, "use an organisation with fewer"))
    }

    async fn stored_token(
        &self,
        assignment: &Assignment<'_>,
        wanted: &Wanted<'_>,
    ) -> Result<Option<(Name, StoredToken)>> {
        let parameters = &self.services.aws()?.1.parameters;
        let name = plan::parameter(assignment, wanted);
        let Some(latest) = parameters.history(&name, false).await?.pop() else {
            return Ok(None);
        };
        let is_ours = wanted.grant.parameters.is_empty()
            || parameters.marker(&name).await?
                == Some(assignment.stack.issuer_marker(assignment.issuer));
        let stored = StoredToken {
            version: latest.version,
            written_at: latest.written_at,
            is_exposed: latest.is_exposed,
            is_ours,
        };
        Ok(Some((wanted.name.clone(), stored)))
    }

    async fn issue(&self, account: &str, token: &NewToken) -> Result<()> {
        #[derive(Deserialize)]
        struct Created {
            key: SecretString,
        }
        let secrets = &self.services.aws()?.1;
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
