//! The `tailscale` block of an identity, its connection and its outputs.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::manifest::{Flaw, Grant};
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::Tailscale;
use crate::io::connection::expose;
use crate::party::contract::rest::is_path_safe;
use crate::party::contract::{ClaimRule, Info, Rules, text_flaw};

pub(super) const AUDIENCE: &str = "audience";

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Tailscale")]
pub struct TailscaleSettings {
    /// The API scopes that the workload gets. Required, except with `adopt`.
    pub scopes: Option<BTreeSet<String>>,
    /// The tags that it may give to devices and keys.
    pub tags: Option<BTreeSet<String>>,
    /// Entries that must be in the tailnet policy's `tagOwners` first.
    #[serde(default)]
    pub tag_owners: BTreeMap<String, BTreeSet<String>>,
    /// The token's audience. Default: one that Tailscale generates.
    pub audience: Option<String>,
    /// Further claims that the token must have, each with a pattern.
    pub claims: Option<BTreeMap<String, String>>,
}

/// With no secret in it, `register` proves itself with its own AWS identity.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TailscaleConnection {
    pub url: String,
    pub ca_pem: Option<String>,
    pub client_id: Option<String>,
    #[serde(serialize_with = "expose")]
    pub client_secret: Option<SecretString>,
    /// Whether keywell may add `tagOwners` entries to the tailnet policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub edit_policy: bool,
    /// The audience of `register`'s own token.
    pub audience: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct TailscaleOutputs {
    pub client_id: String,
    pub audience: String,
}

impl Rules for Tailscale {
    const INFO: Info = Info {
        lists_subjects: false,
        // An identity needs a scope, and this is the least that every connection can pass on.
        least_settings: r#"{"scopes": ["federated_keys:read"]}"#,
        ..Info::federated("A Tailscale federated identity.", &["client-id", AUDIENCE])
    };

    type Settings = TailscaleSettings;

    fn check(grant: &Grant<TailscaleSettings>) -> Vec<Flaw> {
        let TailscaleSettings { scopes, tags, tag_owners, audience, claims } = &grant.settings;
        let mut flaws = Vec::new();
        let is_none = |field: &Option<BTreeSet<String>>| {
            field.as_ref().map_or(grant.adopt.is_none(), BTreeSet::is_empty)
        };
        if is_none(scopes) {
            let hint = "the Kubernetes operator needs [auth_keys, devices:core, services]";
            flaws.push(Flaw::error(&["scopes"], "an identity needs at least one scope", hint));
        }
        flaws.extend(scopes.iter().flatten().filter_map(|scope| text_flaw(&["scopes"], scope)));
        if is_none(tags)
            && let Some(scope) = scopes.iter().flatten().find(|scope| needs_tags(scope))
        {
            let message = format!("the scope {scope} needs at least one tag");
            flaws.push(Flaw::error(&["scopes"], message, "add `tags`, such as [tag:k8s-operator]"));
        }
        flaws.extend(tags.iter().flatten().filter_map(|tag| tag_flaw(&["tags"], tag)));
        for (tag, owners) in tag_owners {
            let path = ["tagOwners", tag];
            flaws.extend(tag_flaw(&path, tag));
            flaws.extend(owners.iter().filter_map(|owner| text_flaw(&path, owner)));
        }
        flaws.extend(audience.iter().filter_map(|audience| text_flaw(&["audience"], audience)));
        let claims = claims.iter().flat_map(BTreeMap::keys);
        for claim in claims.filter(|claim| ["iss", "sub", "aud"].contains(&claim.as_str())) {
            let message = format!("Tailscale reserves the claim `{claim}`");
            flaws.push(Flaw::error(&["claims", claim], message, "use `subject` or `audience`"));
        }
        if grant.adopt.as_ref().is_some_and(|id| id.contains('/') || !is_path_safe(id)) {
            let hint = "give the client ID that the admin console shows";
            flaws.push(Flaw::error(&["adopt"], "this is not a Tailscale client ID", hint));
        }
        flaws
    }

    fn claim_rules(settings: &TailscaleSettings) -> Vec<ClaimRule> {
        settings.claims.iter().flatten().map(|(name, pattern)| claim_rule(name, pattern)).collect()
    }
}

/// In a claim's name a dot descends, except between double quotes.
pub(super) fn claim_rule(name: &str, pattern: &str) -> ClaimRule {
    let mut path = Vec::new();
    for (index, piece) in name.split('"').enumerate() {
        let is_quoted = index % 2 == 1;
        let members = piece.split(|c| c == '.' && !is_quoted);
        path.extend(members.filter(|member| !member.is_empty()).map(str::to_owned));
    }
    ClaimRule { name: name.to_owned(), path, patterns: vec![pattern.to_owned()] }
}

/// Whether holding the scopes `held` includes `scope`.
pub fn has_scope(held: &[String], scope: &str) -> bool {
    let writable = scope.strip_suffix(":read");
    held.iter().any(|held| {
        held == "all"
            || held == scope
            || writable.is_some_and(|writable| held == writable || held == "all:read")
    })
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
    (!is_tag).then(|| Flaw::error(path, format!("`{tag}` is not a tag"), hint))
}
