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
    #[serde(default, skip_serializing)]
    pub(super) org_id: u64,
    pub(super) role: GrafanaRole,
    pub(super) is_disabled: bool,
    /// Read by a call of their own.
    #[serde(skip)]
    pub(super) tokens: Vec<Token>,
}

impl Account {
    /// One that is yet to be made.
    pub(super) fn new(name: String, role: GrafanaRole, is_disabled: bool) -> Self {
        Self { id: 0, name, login: String::new(), org_id: 0, role, is_disabled, tokens: Vec::new() }
    }

    /// What the record holds of an account. Its number alone would match a stranger's in a rebuilt
    /// Grafana; its login outlasts a rename.
    pub(super) fn proof(&self) -> String {
        format!("{} {}", self.id, self.login)
    }

    /// Whether Grafana would refuse a new account of this name. A login outlasts a rename.
    pub(super) fn takes_name(&self, name: &str) -> bool {
        self.login.ends_with(&name.replace(' ', "-"))
    }
}

/// The number in a [proof](Account::proof).
pub(super) fn id_in(proof: &str) -> Option<u64> {
    proof.split(' ').next()?.parse().ok()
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
