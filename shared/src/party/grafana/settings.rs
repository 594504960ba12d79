//! The `grafana` block of an identity.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Period;
use crate::manifest::Flaw;
use crate::party::{Grant, Settings};

pub(super) const TOKEN: &str = "token";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(rename = "Grafana")]
pub struct GrafanaSettings {
    /// The service account's role in its organisation.
    pub role: GrafanaRole,
    /// How often the token is replaced. The old one works for half as long again.
    pub rotate_every: Period,
    /// Keep the account, but refuse its tokens.
    pub disabled: bool,
}

impl Default for GrafanaSettings {
    fn default() -> Self {
        Self {
            role: GrafanaRole::Viewer,
            rotate_every: Period::from_secs(7 * 24 * 3600),
            disabled: false,
        }
    }
}

/// From the least to the most.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum GrafanaRole {
    None,
    Viewer,
    Editor,
    Admin,
}

impl Settings for GrafanaSettings {
    const FIELDS: &'static [&'static str] = &[TOKEN];
    const SECRET_FIELD: Option<&'static str> = Some(TOKEN);
    const FEDERATES: bool = false;

    fn flaws(grant: &Grant<Self>) -> Vec<Flaw> {
        let mut flaws = Vec::new();
        if grant.settings.rotate_every.as_secs() == 0 {
            flaws.push(Flaw::new(&["rotateEvery"], "a token needs time to be used", "use 7d, say"));
        }
        if grant
            .adopt
            .as_ref()
            .is_some_and(|id| !id.parse::<u64>().is_ok_and(|number| number.to_string() == *id))
        {
            let hint = "give the number that the API calls `id`, in quotes";
            flaws.push(Flaw::new(&["adopt"], "this is not a service account's ID", hint));
        }
        flaws
    }
}
