//! The `entra` block of an identity, its connection and its outputs.

use std::collections::BTreeMap;

use keywell_model::Name;
use keywell_model::keys::Algorithm;
use keywell_model::manifest::{Flaw, Grant, KeySource, Manifest};
use keywell_model::state::Resource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Entra;
use super::address::{Address, Guid, Parent};
use crate::party::contract::{Info, Rules, text_flaw};

pub const DEFAULT_AUDIENCE: &str = "api://AzureADTokenExchange";
/// Entra's limit for one parent.
pub(super) const MAX_CREDENTIALS: usize = 20;
pub(super) const WHEN_FULL: &str = "use another managed identity or application, or have a `mint` rule give several workloads one subject";

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Entra")]
pub struct EntraSettings {
    /// The resource ID of an existing user-assigned managed identity.
    pub managed_identity: Option<String>,
    /// The client ID of an existing application, in place of `managedIdentity`.
    pub application: Option<String>,
    /// The token's audience. Default: api://AzureADTokenExchange.
    pub audience: Option<String>,
}

/// `register` proves itself with its own AWS identity. What is left out is the public cloud's.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EntraConnection {
    pub tenant_id: Guid,
    pub client_id: Guid,
    pub authority_host: Option<String>,
    pub management_url: Option<String>,
    pub graph_url: Option<String>,
    /// That of `register`'s own token.
    pub audience: Option<String>,
    pub ca_pem: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct EntraOutputs {
    pub client_id: Guid,
    pub tenant_id: Guid,
    pub audience: String,
    /// Its address.
    pub credential: String,
}

/// `None` only for a block that `validate` refuses.
pub fn parent_of(grant: &Grant<EntraSettings>) -> Option<Parent> {
    let EntraSettings { managed_identity, application, .. } = &grant.settings;
    match &grant.adopt {
        Some(address) => Some(Address::parse(address)?.parent),
        None => managed_identity.as_ref().or(application.as_ref())?.parse().ok(),
    }
}

/// What a manifest wants of one credential.
pub(super) struct Block<'a> {
    pub identity: &'a Name,
    pub subjects: Vec<String>,
    pub grant: &'a Grant,
    pub parent: Parent,
}

/// At whichever connection.
pub(super) fn blocks(manifest: &Manifest) -> impl Iterator<Item = Block<'_>> {
    let own = manifest.grants().filter(|(_, grant)| grant.party.as_str() == "entra");
    own.filter_map(|(identity, grant)| {
        let subjects = manifest.identities[identity].subjects();
        Some(Block { identity, subjects, grant, parent: parent_of(&grant.parse().ok()?)? })
    })
}

impl Rules for Entra {
    const INFO: Info = Info {
        algorithms: &["RS256"],
        lists_subjects: false,
        lead_output: Some("credential"),
        unchecked: "which roles the managed identities and the applications have",
        ..Info::federated(
            "A federated credential on a managed identity or an application in Microsoft Entra.",
            &["client-id", "tenant-id", "audience", "credential"],
        )
    };

    type Settings = EntraSettings;

    fn check(grant: &Grant<EntraSettings>) -> Vec<Flaw> {
        let EntraSettings { managed_identity, application, audience } = &grant.settings;
        let mut flaws =
            Vec::from_iter(audience.iter().filter_map(|it| text_flaw(&["audience"], it)));
        let mut parents = Vec::new();
        if let Some(text) = managed_identity {
            let parent =
                text.parse().ok().filter(|it| matches!(it, Parent::ManagedIdentity { .. }));
            let hint =
                "give the `id` that `az identity show` prints, which begins with /subscriptions/";
            parents.push(parent.ok_or(Flaw::error(
                &["managedIdentity"],
                "this is not a managed identity's resource ID",
                hint,
            )));
        }
        if let Some(text) = application {
            let refusal = |hint| Flaw::error(&["application"], "this is not a client ID", hint);
            parents.push(text.parse().map(Parent::Application).map_err(refusal));
        }
        if let Some(text) = &grant.adopt {
            let hint = "write the managed identity's resource ID or the application's client ID, a `/`, and the credential's name";
            let parent = Address::parse(text).map(|address| address.parent);
            parents.push(parent.ok_or(Flaw::error(
                &["adopt"],
                "this is not a credential's address",
                hint,
            )));
        }
        flaws.extend(parents.iter().filter_map(|parent| parent.clone().err()));
        parents.dedup();
        if flaws.is_empty() && parents.len() != 1 {
            let message = "it must name one managed identity or application";
            flaws.push(Flaw::error(&[], message, "set either `managedIdentity` or `application`"));
        }
        flaws
    }

    fn check_manifest(manifest: &Manifest) -> Vec<Flaw> {
        let (mut flaws, mut parents) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for Block { identity: name, mut subjects, grant, parent } in blocks(manifest) {
            let Some(subject) = subjects.pop() else { continue };
            let mut refuse = |message: &str, hint: &str| {
                flaws.push(Flaw::error(&[], message, hint).within(&grant.path(name)));
            };
            if subject.contains('*') {
                refuse(
                    "Entra takes one exact subject, with no `*`",
                    &mint_hint(manifest, name, &subject),
                );
            } else if manifest.keys.source == KeySource::Kms
                && manifest.keys.algorithm() != Algorithm::Rs256
            {
                let hint = format!(
                    "set `keys.algorithm: RS256`, or {}",
                    mint_hint(manifest, name, &subject)
                );
                refuse("Entra takes only RS256, and this issuer signs with ES256", &hint);
            }
            let (title, holders) = (parent.title(), parents.entry(parent).or_default());
            if let Some(other) = holders.insert(subject, name) {
                let message = format!("{other} has the same subject on the {title}");
                refuse(&message, "Entra allows one credential for both: keep one of the blocks");
            } else if holders.len() == MAX_CREDENTIALS + 1 {
                refuse(
                    &format!("the {title} has room for {MAX_CREDENTIALS} credentials"),
                    WHEN_FULL,
                );
            }
        }
        flaws
    }

    fn title(recorded: &Resource, _: Option<&str>) -> String {
        Address::parse(&recorded.id).map_or(recorded.id.clone(), |address| address.title())
    }
}

/// The rule is JSON, which is YAML too.
fn mint_hint(manifest: &Manifest, identity: &Name, subject: &str) -> String {
    let from = manifest.keys.issuer.as_deref().unwrap_or(manifest.name.as_str());
    let mut rule = json!({"from": from, "when": {"sub": subject}, "subject": identity, "audiences": [DEFAULT_AUDIENCE]});
    if manifest.keys.single_tenant {
        rule["singleTenant"] = true.into();
    }
    format!(
        "move this block, with `subject: {}`, to a second issuer that has `keys: {{source: kms}}` and `mint: {}`",
        json!(identity),
        json!({identity.as_str(): rule}),
    )
}
