//! The `grafana` block of an identity, and its connection.

use keywell_model::Period;
use keywell_model::manifest::{Flaw, Grant};
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::Grafana;
use crate::io::connection::expose;
use crate::party::contract::{Desired, Info, Rules, Scope};

pub(super) const TOKEN: &str = "token";

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(rename = "Grafana")]
pub struct GrafanaSettings {
    /// The service account's role in its organisation. Default: Viewer.
    pub role: Option<GrafanaRole>,
    /// How often the token is replaced. The old one works for half as long again, and each is made
    /// to last twice as long.
    pub rotate_every: Period,
    /// Keep the account, but refuse its tokens.
    pub disabled: bool,
}

impl Default for GrafanaSettings {
    fn default() -> Self {
        Self { role: None, rotate_every: Period::from_secs(7 * 24 * 3600), disabled: false }
    }
}

/// From the least to the most.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
)]
pub enum GrafanaRole {
    None,
    Viewer,
    Editor,
    Admin,
}

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GrafanaConnection {
    pub url: String,
    pub ca_pem: Option<String>,
    #[serde(serialize_with = "expose")]
    pub token: Option<SecretString>,
}

pub(super) fn token_parameter(scope: &Scope<'_>, identity: &Desired<Grafana>) -> String {
    identity.grant.parameter(&scope.stack.name, scope.issuer, &identity.name, TOKEN)
}

impl Rules for Grafana {
    const INFO: Info = Info {
        secret_output: Some(TOKEN),
        federates: false,
        least_settings: r#"{"role": "None"}"#,
        max_subject: None,
        ..Info::federated("A Grafana service account, with an expiring token in SSM.", &[TOKEN])
    };

    type Settings = GrafanaSettings;

    fn check(grant: &Grant<GrafanaSettings>) -> Vec<Flaw> {
        let mut flaws = Vec::new();
        if grant.settings.rotate_every.as_secs() == 0 {
            flaws.push(Flaw::error(
                &["rotateEvery"],
                "a token needs time to be used",
                "use 7d, say",
            ));
        }
        if let Some(id) = &grant.adopt
            && !id.parse::<u64>().is_ok_and(|number| number.to_string() == *id)
        {
            let hint = "give the number that the API calls `id`, in quotes";
            flaws.push(Flaw::error(&["adopt"], "this is not a service account's ID", hint));
        }
        flaws
    }
}
