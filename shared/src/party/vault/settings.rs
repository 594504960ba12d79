//! The `vault` block of an identity.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Period;
use crate::manifest::Flaw;
use crate::party::grant::text_flaw;
use crate::party::rest::is_path_safe;
use crate::party::{Grant, Settings};

pub(super) const MOUNT: &str = "mount";
pub(super) const ROLE: &str = "role";
pub(super) const AUDIENCE: &str = "audience";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Vault")]
pub struct VaultSettings {
    /// The policies of the Vault tokens that a login gives.
    #[serde(default)]
    pub policies: BTreeSet<String>,
    /// How long those tokens live. Default: the mount's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Period>,
    /// The token's audience. Default: the connection's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
}

impl Settings for VaultSettings {
    const FIELDS: &'static [&'static str] = &[MOUNT, ROLE, AUDIENCE];

    fn flaws(grant: &Grant<Self>) -> Vec<Flaw> {
        let Self { policies, ttl: _, audience } = &grant.settings;
        let mut flaws: Vec<_> =
            policies.iter().filter_map(|name| text_flaw(&["policies"], name)).collect();
        if policies.iter().any(|name| name.eq_ignore_ascii_case("root")) {
            flaws.push(Flaw::new(
                &["policies"],
                "a login cannot give `root`",
                "name a policy of your own",
            ));
        }
        flaws.extend(audience.iter().filter_map(|audience| text_flaw(&["audience"], audience)));
        if grant.adopt.as_ref().is_some_and(|id| !is_path_safe(id) || !id.contains('/')) {
            let hint = "write it as MOUNT/ROLE, such as jwt/deploy";
            flaws.push(Flaw::new(&["adopt"], "this does not name a role on a mount", hint));
        }
        flaws
    }
}
