//! The calls to Google's IAM API.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use keywell_model::text::one_line;
use keywell_model::{Problem, Reason, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::policy::{self, Policy, SET_POLICY};
use super::pool::{Location, Pool, State};
use super::provider::{Edit, Provider};
use super::settings::Account;
use crate::io::http::{Method, Repeat, RequestBuilder, StatusCode};
use crate::io::pace::{Pace, Rate};
use crate::party::contract::elusive;
use crate::party::contract::rest::{MAX_PAGES, Rest, is_path_safe};

/// A project's pools and providers take 600 reads and 60 writes a minute.
pub(super) const CALLS: Rate = Rate::per_second(5, 50);
pub(super) const WRITES: Rate = Rate::per_minute(30, 10);

/// How long the other edits of a provider, a suspension among them, wait for one with no answer.
const LANDS_WITHIN: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// In one run. After so many Google is failing, and more would only hold up the status.
const MAX_VAIN_WAITS: u8 = 2;

pub(super) struct Iam {
    api: Rest,
    writes: Pace,
    /// By name: providers as this run last wrote them. They have no etag, and a read may lag, so
    /// one identity's edit could otherwise undo another's. The lock gives edits their turns.
    written: Mutex<BTreeMap<String, Provider>>,
    vain_waits: Cell<u8>,
    editing_policy: Mutex<()>,
}

#[derive(Deserialize)]
struct Operation {
    name: String,
    #[serde(default)]
    done: bool,
    error: Option<Failure>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Failure {
    code: u8,
    message: String,
}

impl Iam {
    pub(super) fn new(mut api: Rest, writes: Pace) -> Self {
        api.collision = StatusCode::CONFLICT;
        let (written, vain_waits, editing_policy) = Default::default();
        Self { api, writes, written, vain_waits, editing_policy }
    }

    pub(super) async fn pool(&self, name: &str) -> Result<Option<Pool>> {
        self.api.find(name, "read the pool").await
    }

    /// Deleted ones too.
    pub(super) async fn pools(&self, project: &Location) -> Result<Vec<Pool>> {
        let path = format!("{}?showDeleted=true&pageSize=1000", project.pools_name());
        self.list(&path, "workloadIdentityPools", "list the pools").await
    }

    pub(super) async fn provider(&self, at: &Location) -> Result<Option<Provider>> {
        self.api.find(&at.provider_name(), "read the provider").await
    }

    /// Deleted ones too.
    pub(super) async fn providers(&self, pool: &str) -> Result<Vec<Provider>> {
        let path = format!("{pool}/providers?showDeleted=true&pageSize=100");
        self.list(&path, "workloadIdentityPoolProviders", "list the providers").await
    }

    /// Has the next edit start from what Google says.
    pub(super) async fn forget(&self, at: &Location) {
        self.written.lock().await.remove(&at.provider_name());
    }

    pub(super) async fn accounts(&self, project: &str) -> Result<Vec<Account>> {
        let path = format!("projects/{project}/serviceAccounts?pageSize=100");
        let all: Vec<Value> = self.list(&path, "accounts", "list the service accounts").await?;
        Ok(all
            .iter()
            .filter_map(|account| Account::listed(project, account["email"].as_str()?))
            .collect())
    }

    /// `None` if the account does not exist.
    pub(super) async fn policy(&self, account: &Account) -> Result<Option<Policy>> {
        let action = format!("read the policy of {account}");
        let request = self.on_account(account, "getIamPolicy");
        let request = request.query(&[("options.requestedPolicyVersion", policy::VERSION)]);
        // It takes no body, and Google refuses a POST that does not say so.
        let request = request.header("content-length", 0);
        let reply = self.api.send_unchecked(request, Repeat::Safe, &action).await?;
        if reply.status != StatusCode::NOT_FOUND {
            return self.api.check(reply, &action).map_err(if_denied)?.json().map(Some);
        }
        if self.accounts(&account.project).await.map_err(if_denied)?.contains(account) {
            return Err(elusive(&account.to_string()));
        }
        Ok(None)
    }

    pub(super) async fn check_may_bind(&self, account: &Account) -> Result<()> {
        let asked = json!({"permissions": [SET_POLICY]});
        let (request, action) =
            (self.on_account(account, "testIamPermissions"), format!("check {account}"));
        let held: Value = self
            .api
            .send(request.json(&asked), Repeat::Safe, &action)
            .await
            .map_err(if_denied)?
            .json()?;
        if held["permissions"] == asked["permissions"] {
            return Ok(());
        }
        Err(if_denied(Problem::new(
            Reason::Denied,
            format!("keywell may not write the policy of {account}"),
            "",
        )))
    }

    /// Reads and writes anew for as long as someone else writes in between. `false` if the account
    /// does not exist.
    pub(super) async fn edit_policy(
        &self,
        account: &Account,
        edit: impl Fn(Policy) -> Policy,
    ) -> Result<bool> {
        let _turn = self.editing_policy.lock().await;
        let attempt = async || {
            let Some(current) = self.policy(account).await? else { return Ok(false) };
            let edited = edit(current.clone());
            if edited != current {
                let request = self.on_account(account, "setIamPolicy").json(&edited.into_request());
                let action = format!("write the policy of {account}");
                self.api.send(request, Repeat::Safe, &action).await.map_err(if_denied)?;
            }
            Ok(true)
        };
        let is_stale = |problem: &Problem| problem.reason == Reason::Conflict;
        attempt.retry(backoff().with_max_times(5).with_jitter()).when(is_stale).await
    }

    pub(super) async fn create_pool(&self, at: &Location, pool: &Pool) -> Result<()> {
        let request = self.api.request(Method::POST, &at.pools_name()).json(pool);
        let request = request.query(&[("workloadIdentityPoolId", &at.pool)]);
        self.operate(request, Repeat::Unsafe, "create the pool").await
    }

    pub(super) async fn update_pool(&self, pool: &Pool) -> Result<()> {
        let request = self.patch(&pool.name, &["description", "disabled"]).json(pool);
        self.operate(request, Repeat::Safe, "update the pool").await
    }

    /// Creates or undeletes it. One that was deleted comes back closed, since the manifest may have
    /// changed meanwhile.
    pub(super) async fn open_provider(&self, at: &Location, url: &str) -> Result<()> {
        let trust = Edit::Trust(url.to_owned());
        let Some(found) = self.provider(at).await? else {
            let new = Provider { name: at.provider_name(), ..Provider::default() }.edited(&trust);
            let request = self.api.request(Method::POST, &format!("{}/providers", at.pool_name()));
            let request = request.query(&[("workloadIdentityPoolProviderId", &at.provider)]);
            self.operate(request.json(&new), Repeat::Unsafe, "create the provider").await?;
            self.written.lock().await.insert(new.name.clone(), new);
            return Ok(());
        };
        if found.state == State::Deleted {
            self.undelete(&at.provider_name(), "undelete the provider").await?;
        }
        self.edit_provider(at, &Edit::CloseAll).await?;
        self.edit_provider(at, &trust).await
    }

    pub(super) async fn edit_provider(&self, at: &Location, edit: &Edit) -> Result<()> {
        let (name, mut written) = (at.provider_name(), self.written.lock().await);
        let current: Provider = match written.remove(&name) {
            Some(known) => known,
            None => self.api.get(&name, "read the provider").await?,
        };
        let edited = current.edited(edit);
        let mask = current.update_mask(&edited);
        if !mask.is_empty() {
            self.update_provider(&name, &mask, &edited).await?;
        }
        written.insert(name, edited);
        Ok(())
    }

    /// Operations need not end in their order, so one that got no answer could undo the edits after
    /// it. It cannot be polled: its end shows only in the provider.
    async fn update_provider(&self, name: &str, mask: &[&str], edited: &Provider) -> Result<()> {
        let action = "update the provider";
        let shows_edit = async || {
            let found: Result<Provider> = self.api.get(name, action).await;
            found.is_ok_and(|found| found.update_mask(edited).is_empty())
        };
        loop {
            let request = self.patch(name, mask).json(edited);
            match self.follow(request, Repeat::Unsafe, action).await {
                Ok(ended) => return ended,
                Err(unclear) if self.vain_waits.get() >= MAX_VAIN_WAITS => return Err(unclear),
                Err(_) => {}
            }
            let landing = async {
                while !shows_edit().await {
                    sleep(LOOK_EVERY).await;
                }
            };
            if timeout(LANDS_WITHIN, landing).await.is_ok() {
                return Ok(());
            }
            self.vain_waits.update(|count| count + 1);
        }
    }

    pub(super) async fn delete(&self, name: &str, action: &str) -> Result<()> {
        self.operate(self.api.request(Method::DELETE, name), Repeat::Unsafe, action).await
    }

    pub(super) async fn undelete(&self, name: &str, action: &str) -> Result<()> {
        let request = self.api.request(Method::POST, &format!("{name}:undelete")).json(&json!({}));
        self.operate(request, Repeat::Unsafe, action).await
    }

    fn patch(&self, name: &str, mask: &[&str]) -> RequestBuilder {
        self.api.request(Method::PATCH, name).query(&[("updateMask", mask.join(","))])
    }

    /// Starts a long-running operation, and waits for its end.
    async fn operate(&self, request: RequestBuilder, repeat: Repeat, action: &str) -> Result<()> {
        self.follow(request, repeat, action).await?
    }

    /// The outer error leaves open whether the operation has ended, or will.
    async fn follow(
        &self,
        request: RequestBuilder,
        repeat: Repeat,
        action: &str,
    ) -> Result<Result<()>> {
        self.writes.turn().await;
        let reply = self.api.send_unchecked(request, repeat, action).await?;
        if reply.status.is_client_error() {
            return Ok(self.api.check(reply, action).map(drop));
        }
        let mut operation: Operation = self.api.check(reply, action)?.json()?;
        let mut pauses = backoff().with_max_times(20).build();
        while !operation.done {
            let Some(pause) = pauses.next().filter(|_| is_path_safe(&operation.name)) else {
                let message = format!("cannot {action}: Google is still at it");
                return Err(Problem::new(Reason::Unavailable, message, "the next run looks again"));
            };
            sleep(pause).await;
            operation = self.api.get(&operation.name, action).await?;
        }
        Ok(operation.error.map_or(Ok(()), |failure| Err(failure.problem(action))))
    }

    async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        member: &str,
        action: &str,
    ) -> Result<Vec<T>> {
        let (mut all, mut token) = (Vec::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let request = self.api.request(Method::GET, path).query(&[("pageToken", &token)]);
            let page: Value = self.api.send(request, Repeat::Safe, action).await?.json()?;
            let Ok(items) = Option::<Vec<T>>::deserialize(&page[member]) else { break };
            all.extend(items.into_iter().flatten());
            token = page["nextPageToken"].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
            if token.is_none() {
                return Ok(all);
            }
        }
        let message = format!("cannot {action}: the list is malformed, or has no end");
        Err(Problem::new(Reason::Refused, message, "check the connection's endpoint"))
    }

    fn on_account(&self, account: &Account, verb: &str) -> RequestBuilder {
        let path = format!("projects/{}/serviceAccounts/{account}:{verb}", account.project);
        self.api.request(Method::POST, &path)
    }
}

impl Failure {
    /// The numbers are those of `google.rpc.Code`.
    fn problem(&self, action: &str) -> Problem {
        let (reason, hint) = match self.code {
            4 | 8 | 13 | 14 => (Reason::Unavailable, "the next run tries again"),
            6 | 10 => (Reason::Conflict, "the next run tries again"),
            7 | 16 => (
                Reason::Denied,
                "`keywell connect google --print-setup` shows the rights that it needs",
            ),
            _ => (
                Reason::Refused,
                "correct what Google names, which may be a policy of the organization",
            ),
        };
        Problem::new(reason, format!("cannot {action}: {}", one_line(&self.message, 300)), hint)
    }
}

fn backoff() -> ExponentialBuilder {
    let shortest = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100));
    shortest.with_max_delay(Duration::from_secs(2))
}

fn if_denied(problem: Problem) -> Problem {
    problem.if_denied(
        "check the address; `keywell connect google -f MANIFEST --print-setup` prints the commands that give the account to keywell",
    )
}
