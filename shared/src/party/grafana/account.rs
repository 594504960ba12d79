//! A service account, as Grafana stores it. It has no field for a marker, so its name carries it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::settings::GrafanaRole;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Account {
    #[serde(skip_serializing)]
    pub(super) id: u64,
    pub(super) name: String,
    #[serde(default, skip_serializing)]
    pub(super) login: String,
    pub(super) role: GrafanaRole,
    pub(super) is_disabled: bool,
    /// Read by a call of their own.
    #[serde(skip)]
    pub(super) tokens: Vec<Token>,
}

impl Account {
    /// What the record holds of an account. Its number alone would match a stranger's in a rebuilt
    /// Grafana; its login outlasts a rename.
    pub(super) fn proof(&self) -> String {
        format!("{} {}", self.id, self.login)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Token {
    pub id: u64,
    pub name: String,
    pub created: Option<Timestamp>,
    pub expiration: Option<Timestamp>,
    pub last_used_at: Option<Timestamp>,
    pub is_revoked: Option<bool>,
}

impl Token {
    pub(super) fn has_spent_three_quarters(&self, now: Timestamp) -> bool {
        self.created.zip(self.expiration).is_some_and(|(created, expiration)| {
            expiration.duration_since(now) <= expiration.duration_since(created) / 4
        })
    }
}
