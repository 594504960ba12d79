//! The `tailscale` block of an identity.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::manifest::Flaw;
use crate::party::grant::text_flaw;
use crate::party::rest::is_path_safe;
use crate::party::{Grant, Settings};

pub(super) const CLIENT_ID: &str = "client-id";
pub(super) const AUDIENCE: &str = "audience";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Tailscale")]
pub struct TailscaleSettings {
    /// The API scopes that the workload gets.
    pub scopes: BTreeSet<String>,
    /// The tags that it may give to devices and keys.
    #[serde(default)]
    pub tags: BTreeSet<String>,
    /// Entries that must be in the tailnet policy's `tagOwners` first.
    #[serde(default)]
    pub tag_owners: BTreeMap<String, BTreeSet<String>>,
    /// The token's audience. Default: one that Tailscale generates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
    /// Further claims that the token must have, each with a pattern.
    #[serde(default, alias = "customClaimRules")]
    pub claims: BTreeMap<String, String>,
}

impl Settings for TailscaleSettings {
    const FIELDS: &'static [&'static str] = &[CLIENT_ID, AUDIENCE];

    fn flaws(grant: &Grant<Self>) -> Vec<Flaw> {
        let Self { scopes, tags, tag_owners, audience, claims } = &grant.settings;
        let mut flaws = Vec::new();
        if scopes.is_empty() {
            let hint = "the Kubernetes operator needs [auth_keys, devices:core, services]";
            flaws.push(Flaw::new(&["scopes"], "an identity needs at least one scope", hint));
        }
        flaws.extend(scopes.iter().filter_map(|scope| text_flaw(&["scopes"], scope)));
        if let Some(scope) =
            scopes.iter().find(|scope| needs_tags(scope)).filter(|_| tags.is_empty())
        {
            let message = format!("the scope {scope} needs at least one tag");
            flaws.push(Flaw::new(&["scopes"], message, "add `tags`, such as [tag:k8s-operator]"));
        }
        flaws.extend(tags.iter().filter_map(|tag| tag_flaw(&["tags"], tag)));
        for (tag, owners) in tag_owners {
            let path = ["tagOwners", tag];
            flaws.extend(tag_flaw(&path, tag));
            flaws.extend(owners.iter().filter_map(|owner| text_flaw(&path, owner)));
        }
        flaws.extend(audience.iter().filter_map(|audience| text_flaw(&["audience"], audience)));
        for claim in claims.keys().filter(|claim| ["iss", "sub", "aud"].contains(&claim.as_str())) {
            let message = format!("Tailscale reserves the claim `{claim}`");
            flaws.push(Flaw::new(&["claims", claim], message, "use `subject` or `audience`"));
        }
        if grant.adopt.as_ref().is_some_and(|id| id.contains('/') || !is_path_safe(id)) {
            let hint = "give the client ID that the admin console shows";
            flaws.push(Flaw::new(&["adopt"], "this is not a Tailscale client ID", hint));
        }
        flaws
    }
}

pub(super) fn needs_tags(scope: &str) -> bool {
    matches!(scope, "auth_keys" | "devices:core")
}

fn tag_flaw(path: &[&str], tag: &str) -> Option<Flaw> {
    let is_tag = tag.strip_prefix("tag:").is_some_and(|name| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    });
    let hint = "write `tag:`, a letter, and then letters, digits or hyphens";
    (!is_tag).then(|| Flaw::new(path, format!("`{tag}` is not a tag"), hint))
}
