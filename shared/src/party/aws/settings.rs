//! The `aws` blocks of a manifest, and an identity's outputs.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::hash::shorten;
use keywell_model::manifest::{Claims, Grant, Manifest};
use keywell_model::state::{Ownership, Resource};
use keywell_model::{Name, Period};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Aws;
use crate::party::contract::{Desired, Scope, names_for};

pub const DEFAULT_AUDIENCE: &str = "sts.amazonaws.com";
/// The name of both blocks, and of the connection to the stack's own account.
pub(super) const AWS: &str = "aws";
pub(super) const ROLE_ARN: &str = "role-arn";
pub(super) const MAX_ROLE_NAME: usize = 64;
/// IAM's default for a role's longest session, and the least that it takes.
pub(super) const USUAL_SESSION: Period = Period::from_secs(3600);
/// IAM's limit on all inline policies of a role together.
pub(super) const MAX_INLINE_POLICY: usize = 10_240;

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Aws")]
pub struct AwsSettings {
    /// ARNs of managed policies to attach.
    pub policies: Option<BTreeSet<String>>,
    /// An IAM policy document, as YAML or as a block of JSON.
    #[schemars(extend("type" = ["object", "string", "null"]))]
    pub inline_policy: Option<Map<String, Value>>,
    /// Default: the stack's, the issuer's and the identity's names, joined by hyphens.
    pub role_name: Option<String>,
    /// The token's audience. Default: sts.amazonaws.com.
    pub audience: Option<String>,
    /// Further claims that the token must have, of those that STS knows, each with its patterns.
    pub claims: Option<Claims>,
    /// The longest session that a workload may ask for, from 1h to 12h. Default: 1h.
    pub max_session_duration: Option<Period>,
    /// Tags on the role. Those that others have set stay.
    pub tags: Option<BTreeMap<String, String>>,
}

impl AwsSettings {
    pub fn audience(&self) -> &str {
        self.audience.as_deref().unwrap_or(DEFAULT_AUDIENCE)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub(super) struct ProviderSettings {
    /// The provider's client IDs. Default: sts.amazonaws.com.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub audiences: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct AwsOutputs {
    pub role_arn: String,
    pub audience: String,
}

/// The block at the top.
pub(super) fn provider(manifest: &Manifest) -> Option<ProviderSettings> {
    ProviderSettings::deserialize(manifest.shared.get(AWS)?).ok()
}

/// The identities' blocks.
pub(super) fn roles(manifest: &Manifest) -> impl Iterator<Item = (&Name, Grant<AwsSettings>)> {
    let grants = manifest.grants().filter(|(_, grant)| grant.party.as_str() == AWS);
    grants.filter_map(|(identity, grant)| Some((identity, grant.parse().ok()?)))
}

/// The client IDs that a manifest needs on its provider, at each connection where it needs one.
pub fn audiences(manifest: &Manifest) -> BTreeMap<Name, BTreeSet<String>> {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    for (_, grant) in roles(manifest) {
        all.entry(grant.connection().clone())
            .or_default()
            .insert(grant.settings.audience().to_owned());
    }
    if let Some(ProviderSettings { audiences }) = provider(manifest) {
        let own = all.entry(Name::literal(AWS)).or_default();
        own.extend(audiences.is_empty().then(|| DEFAULT_AUDIENCE.to_owned()));
        own.extend(audiences);
    }
    all
}

/// What a new role may be called, best first. One that was deleted comes back under its name, which
/// a rename did not change.
pub(super) fn role_names(scope: &Scope<'_>, desired: &Desired<Aws>) -> Vec<String> {
    if let Some(stated) = stated_role_name(&desired.grant) {
        return vec![stated.to_owned()];
    }
    let recorded = scope.recorded.identities.get(&desired.name);
    let recorded = recorded.filter(|recorded| recorded.ownership != Ownership::Adopted);
    let usual = names_for(&desired.name).map(|name| {
        shorten(&format!("{}-{}-{name}", scope.stack.name, scope.issuer), MAX_ROLE_NAME)
    });
    recorded.and_then(recorded_name).map(str::to_owned).into_iter().chain(usual).collect()
}

pub(super) fn recorded_name(role: &Resource) -> Option<&str> {
    Some(name_in(role.outputs.get(ROLE_ARN)?))
}

/// `adopt` takes a name or an ARN.
pub(super) fn stated_role_name(grant: &Grant<AwsSettings>) -> Option<&str> {
    grant.adopt.as_deref().map(name_in).or(grant.settings.role_name.as_deref())
}

fn name_in(arn: &str) -> &str {
    arn.rsplit('/').next().unwrap_or(arn)
}
