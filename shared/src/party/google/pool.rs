//! Workload identity pools, which of them is an issuer's, and the names that follow from that.

use keywell_model::hash::{short_hash, shorten};
use keywell_model::state::{Marker, Ownership};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::settings::{Account, ENDPOINT, GoogleOutputs, GoogleSettings};
use crate::party::contract::Scope;

/// Where the pod policy puts the token.
const TOKEN_FILE: &str = "/var/run/secrets/keywell/google/token";
pub(super) const JWT: &str = "urn:ietf:params:oauth:token-type:jwt";
/// Ends the description of a pool that keywell has disabled, and so may enable.
const SUSPENDED: &str = " suspended";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Pool {
    #[serde(skip_serializing)]
    pub(super) name: String,
    #[serde(skip_serializing)]
    pub(super) state: State,
    pub(super) description: String,
    pub(super) disabled: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum State {
    /// It can be undeleted for 30 days, and its ID stays taken.
    Deleted,
    #[default]
    #[serde(other)]
    Active,
}

impl Pool {
    pub(super) fn id(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    pub(super) fn is_disabled_by_others(&self) -> bool {
        self.disabled && !self.description.ends_with(SUSPENDED)
    }

    /// That of the issuer and the connection that have made it, and so may delete it.
    pub(super) fn marker(&self) -> Option<&str> {
        self.description.split(' ').next().filter(|it| Marker::is_anyones_prefix(it))
    }

    /// One of keywell's own, as it should be. If someone else has disabled it, it stays so.
    pub(super) fn converged(&self, scope: &Scope<'_>) -> Self {
        let is_theirs = self.is_disabled_by_others();
        let is_stopped = scope.suspensions.stop(None) && !is_theirs;
        let description = format!("{}{}", mark(scope), if is_stopped { SUSPENDED } else { "" });
        Self { description, disabled: is_theirs || is_stopped, ..self.clone() }
    }
}

pub(super) fn title(id: &str) -> String {
    format!("Google workload identity pool {id}")
}

/// The ID of the issuer's pool, and whether that is keywell's own or adopted. `pools` are the
/// project's: at least the recorded one, and all unless that one is active.
pub(super) fn choose(scope: &Scope<'_>, pools: &[Pool]) -> (String, Ownership) {
    let is_active = |id: &str| pools.iter().any(|it| it.id() == id && it.state == State::Active);
    if let Some(recorded) = &scope.recorded.shared
        && (recorded.ownership == Ownership::Owned || is_active(&recorded.id))
    {
        return (recorded.id.clone(), recorded.ownership);
    }
    let stated = scope.grants::<GoogleSettings>().find_map(|(_, it)| it.settings.pool);
    // An issuer that has lost all its state gets a new `uid` too. A pool that an issuer had when it
    // was destroyed is deleted, released or abandoned.
    let is_in_ssm =
        |pool: &Pool| scope.leads.iter().any(|it| it.contains(&format!("/{}/", pool.name)));
    let is_own = |pool: &&Pool| match pool.state {
        State::Deleted => stated.is_none() && pool.description.starts_with(&mark(scope)),
        State::Active => {
            pool.description.starts_with(&mark(scope))
                || (pool.description.starts_with(&mark_of_url(scope))
                    && (scope.leads.is_empty() || is_in_ssm(pool))
                    && !scope.has_abandoned(&title(pool.id())))
        }
    };
    if let Some(pool) = pools.iter().filter(is_own).min_by_key(|it| it.state == State::Deleted) {
        return (pool.id().to_owned(), Ownership::Owned);
    }
    // Google keeps the prefix `gcp-` to itself, and an issuer's name may have it.
    let own = format!("kw-{}-{}", shorten(scope.issuer.as_str(), 20), short_hash(&mark(scope), 8));
    let moved_into =
        pools.iter().find(|it| it.state == State::Active && it.marker().is_none() && is_in_ssm(it));
    let known = scope.recorded.sought.first().map(String::as_str).or(moved_into.map(Pool::id));
    match stated.or(known.map(str::to_owned)) {
        Some(other) if other != own => (other, Ownership::Adopted),
        _ => (own, Ownership::Owned),
    }
}

fn mark(scope: &Scope<'_>) -> String {
    format!("{} {}", mark_of_url(scope), short_hash(scope.uid, 12))
}

fn mark_of_url(scope: &Scope<'_>) -> String {
    format!("{} {}", scope.marker, short_hash(scope.url, 8))
}

/// Where Google's APIs are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Endpoint(pub Option<String>);

impl Endpoint {
    pub(super) fn of(&self, service: &str) -> String {
        self.0.as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').replace("{service}", service)
    }
}

/// A provider's place, whether it exists or not.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub project_number: String,
    pub pool: String,
    pub provider: String,
}

impl Location {
    pub(super) fn pools_name(&self) -> String {
        format!("projects/{}/locations/global/workloadIdentityPools", self.project_number)
    }

    pub fn pool_name(&self) -> String {
        format!("{}/{}", self.pools_name(), self.pool)
    }

    pub(super) fn provider_name(&self) -> String {
        format!("{}/providers/{}", self.pool_name(), self.provider)
    }

    /// What an exchange is addressed to.
    pub(super) fn target(&self) -> String {
        format!("//iam.googleapis.com/{}", self.provider_name())
    }

    /// What a token is addressed to.
    pub(super) fn audience(&self) -> String {
        format!("https:{}", self.target())
    }

    /// It names the provider too, since an adopted pool may serve another issuer as well.
    pub(super) fn principal(&self, key: &str) -> String {
        let (pool, provider) = (self.pool_name(), &self.provider);
        format!("principalSet://iam.googleapis.com/{pool}/attribute.{key}/{provider}")
    }

    pub(super) fn outputs(
        &self,
        key: &str,
        account: Option<&Account>,
        endpoint: &Endpoint,
    ) -> GoogleOutputs {
        let mut file = json!({
            "type": "external_account",
            "audience": self.target(),
            "subject_token_type": JWT,
            "token_url": format!("{}/v1/token", endpoint.of("sts")),
            "credential_source": {"file": TOKEN_FILE},
        });
        if let Some(account) = account {
            let api = endpoint.of("iamcredentials");
            file["service_account_impersonation_url"] =
                format!("{api}/v1/projects/-/serviceAccounts/{account}:generateAccessToken").into();
        }
        GoogleOutputs {
            audience: self.audience(),
            principal: self.principal(key),
            credential_file: file.to_string(),
        }
    }
}
