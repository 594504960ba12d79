//! The `google` block of an identity, its connection and its outputs.

use std::collections::BTreeMap;
use std::str::FromStr;

use keywell_model::manifest::{Flaw, Grant, Manifest};
use keywell_model::state::Resource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Google;
use super::attribute::{self, MAX_ATTRIBUTES};
use crate::party::contract::{Info, Rules};

pub(super) const ENDPOINT: &str = "https://{service}.googleapis.com";
const ACCOUNT_DOMAIN: &str = ".iam.gserviceaccount.com";

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Google")]
pub struct GoogleSettings {
    /// The e-mail address of an existing service account to impersonate. Without it, grant roles to the `principal` output.
    pub service_account: Option<String>,
    /// The ID of an existing pool that trusts this issuer. Default: one that keywell makes.
    pub pool: Option<String>,
}

impl GoogleSettings {
    /// `validate` refuses one that does not parse.
    pub fn account(&self) -> Option<Account> {
        self.service_account.as_ref()?.parse().ok()
    }
}

/// A service account. It is safe as it stands in a URL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{email}")]
pub struct Account {
    email: String,
    pub project: String,
}

impl Account {
    /// For one that a project lists. The address of a default account does not name its project.
    pub(super) fn listed(project: &str, email: &str) -> Option<Self> {
        let is_plain = email.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
        is_plain.then(|| Self { email: email.to_owned(), project: project.to_owned() })
    }
}

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_suffix(ACCOUNT_DOMAIN).and_then(|it| it.split_once('@')) {
            Some((name, project)) if is_id(name) && is_id(project) => {
                Ok(Self { email: text.to_owned(), project: project.to_owned() })
            }
            _ => Err(
                "write it as NAME@PROJECT.iam.gserviceaccount.com, in lowercase; keywell takes no default account",
            ),
        }
    }
}

/// `register` proves itself with its own AWS identity.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GoogleConnection {
    pub project: String,
    pub project_number: String,
    /// `POOL/PROVIDER`, which trusts `register`.
    pub provider: String,
    /// Has `{service}` in the place of an API's name.
    pub endpoint: Option<String>,
    pub ca_pem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct GoogleOutputs {
    pub audience: String,
    pub principal: String,
    pub credential_file: String,
}

impl Rules for Google {
    const INFO: Info = Info {
        algorithms: &["RS256", "ES256"],
        max_subject: Some(127),
        lead_output: Some("principal"),
        unchecked: "which roles the service accounts and the principals have",
        ..Info::federated(
            "A principal at Google Cloud, which may impersonate a service account.",
            &["audience", "principal", "credential-file"],
        )
    };

    type Settings = GoogleSettings;

    fn check(grant: &Grant<GoogleSettings>) -> Vec<Flaw> {
        let GoogleSettings { service_account, pool } = &grant.settings;
        let mut flaws = Vec::new();
        if let Some(Err(hint)) = service_account.as_deref().map(Account::from_str) {
            let message = "this is not the address of a Google service account";
            flaws.push(Flaw::error(&["serviceAccount"], message, hint));
        }
        if pool.as_ref().is_some_and(|pool| !is_id(pool) || !(4..=32).contains(&pool.len())) {
            let hint = "give the last part of its name: 4 to 32 lowercase letters, digits and `-`";
            flaws.push(Flaw::error(&["pool"], "this is not a pool's ID", hint));
        }
        if grant.adopt.as_ref().is_some_and(|key| !attribute::is_key(key)) {
            let hint = "give one that keywell has released, such as id_web; to move into a pool, set `pool`";
            flaws.push(Flaw::error(&["adopt"], "this is not an identity's attribute", hint));
        }
        flaws
    }

    fn check_manifest(manifest: &Manifest) -> Vec<Flaw> {
        let (mut flaws, mut connections) = (Vec::new(), BTreeMap::new());
        for (name, grant) in manifest.grants().filter(|(_, it)| it.party.as_str() == "google") {
            let Ok(Grant { settings, .. }) = grant.parse::<GoogleSettings>() else { continue };
            let mut refuse = |message: String, hint| {
                flaws.push(Flaw::error(&[], message, hint).within(&grant.path(name)));
            };
            let (first, pool, count) =
                connections.entry(grant.connection()).or_insert((name, settings.pool.clone(), 0));
            *count += 1;
            if *pool != settings.pool {
                refuse(
                    format!("{first} is in another pool"),
                    "give all at one connection the same `pool`",
                );
            }
            if *count == MAX_ATTRIBUTES + 1 {
                refuse(
                    format!("a provider has room for {MAX_ATTRIBUTES} identities"),
                    attribute::WHEN_FULL,
                );
            }
            if !attribute::has_room_for(&manifest.identities[name].subjects()) {
                let hint = "cover some with a `*`, or share them out among identities";
                refuse("its subjects are more than one expression at Google can hold".into(), hint);
            }
        }
        flaws
    }

    fn title(recorded: &Resource, _: Option<&str>) -> String {
        match recorded.id.split_once('/') {
            Some((pool, key)) => attribute::title(pool, key),
            None => super::pool::title(&recorded.id),
        }
    }
}

/// The form of the IDs of projects, accounts, pools and providers.
pub(super) fn is_id(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=32).contains(&text.len()) && text.bytes().all(is_allowed) && !text.starts_with('-')
}
