//! The `aws` block of an identity.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use url::Url;

use crate::Name;
use crate::manifest::{Flaw, Manifest};
use crate::name::shorten;
use crate::party::grant::text_flaw;
use crate::party::{Grant, Settings};

pub const DEFAULT_AUDIENCE: &str = "sts.amazonaws.com";
pub(super) const ROLE_ARN: &str = "role-arn";
pub(super) const AUDIENCE: &str = "audience";
const MAX_ROLE_NAME: usize = 64;
/// IAM's limit on all inline policies of a role together.
pub(super) const MAX_INLINE_POLICY: usize = 10_240;
/// About what keywell's own inline policies take of that, at most.
const OWN_POLICIES: usize = 2_800;
/// IAM's limit on the client IDs of one provider.
pub(crate) const MAX_AUDIENCES: usize = 100;
/// IAM's quota, unless the account has had it raised.
const USUAL_MANAGED_POLICIES: usize = 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Aws")]
pub struct AwsSettings {
    /// ARNs of managed policies to attach.
    #[serde(default)]
    pub policies: BTreeSet<String>,
    /// An IAM policy document.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inline_policy: Option<Map<String, Value>>,
    /// Default: the stack's, the issuer's and the identity's names, joined by hyphens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role_name: Option<String>,
    /// The token's audience. Default: sts.amazonaws.com.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
}

impl AwsSettings {
    pub fn audience(&self) -> &str {
        self.audience.as_deref().unwrap_or(DEFAULT_AUDIENCE)
    }
}

impl Grant<AwsSettings> {
    pub(super) fn role_name(&self, stack: &str, issuer: &Name, identity: &Name) -> String {
        let standard = || shorten(&format!("{stack}-{issuer}-{identity}"), MAX_ROLE_NAME);
        self.stated_role_name().map_or_else(standard, str::to_owned)
    }

    /// `adopt` takes a name or an ARN.
    fn stated_role_name(&self) -> Option<&str> {
        let adopted = self.adopt.as_deref().and_then(|role| role.rsplit('/').next());
        adopted.or(self.settings.role_name.as_deref())
    }
}

impl Settings for AwsSettings {
    const FIELDS: &'static [&'static str] = &[ROLE_ARN, AUDIENCE];

    fn flaws(grant: &Grant<Self>) -> Vec<Flaw> {
        let Self { policies, inline_policy, role_name, audience } = &grant.settings;
        let mut flaws = Vec::new();
        let mut flaw =
            |field, message: &str, hint: &str| flaws.push(Flaw::new(&[field], message, hint));
        if grant.view().connection != super::connection_name() {
            flaw(
                "connection",
                "aws takes no connection",
                "remove it: roles are made in the stack's account",
            );
        }
        for arn in policies.iter().filter(|arn| !is_policy_arn(arn)) {
            let hint =
                "write it as arn:aws:iam::aws:policy/NAME, or with your account's ID for `aws`";
            flaw("policies", &format!("`{arn}` is not a policy's ARN"), hint);
        }
        if let Some(policy) = inline_policy {
            if !policy.contains_key("Statement") {
                flaw(
                    "inlinePolicy",
                    "the policy has no `Statement`",
                    "write an IAM policy document",
                );
            } else if Value::from(policy.clone()).to_string().len() > MAX_INLINE_POLICY {
                flaw(
                    "inlinePolicy",
                    "the policy is over IAM's 10,240 characters",
                    "use a managed policy",
                );
            }
        }
        let stated = grant.stated_role_name();
        if stated.is_some_and(|name| !is_role_name(name)) {
            let field = if grant.adopt.is_some() { "adopt" } else { "roleName" };
            flaw(
                field,
                "this is not an IAM role's name",
                "use up to 64 letters, digits and `_+=,.@-`",
            );
        } else if role_name.as_deref().is_some_and(|name| Some(name) != stated) {
            flaw("roleName", "`adopt` names another role", "remove `roleName`");
        }
        flaws.extend(audience.iter().filter_map(|audience| text_flaw(&["audience"], audience)));
        flaws
    }
}

/// The mistakes that no single identity shows.
pub(in crate::party) fn manifest_flaws(manifest: &Manifest) -> Vec<Flaw> {
    let audiences = manifest.aws.iter().flat_map(|provider| &provider.audiences);
    let mut flaws: Vec<_> =
        audiences.filter_map(|text| text_flaw(&["aws", "audiences"], text)).collect();
    let count = super::plan::audiences(manifest).len();
    let is_stated = manifest.aws.as_ref().is_some_and(|aws| aws.audiences.len() > MAX_AUDIENCES);
    if count > MAX_AUDIENCES && !is_stated {
        let message =
            format!("they need {count} audiences at AWS, and the limit is {MAX_AUDIENCES}");
        flaws.push(Flaw::new(&["identities"], message, "let roles share an `audience`"));
    }
    if external_url(manifest).is_some_and(|url| url.host_str() == Some("accounts.google.com")) {
        flaws.push(Flaw::new(
            &["keys", "issuer"],
            "AWS has Google built in, with other rules than for a provider, so an `aws` block cannot work",
            "remove `aws`, and give a role of your own the principal accounts.google.com",
        ));
    }
    let mut names = BTreeMap::new();
    for (identity, settings) in &manifest.identities {
        let name = settings.grants.aws.as_ref().and_then(Grant::stated_role_name);
        if let Some(first) = name.and_then(|name| names.insert(name.to_lowercase(), identity)) {
            let message = format!("the identity {first} has the same role");
            flaws.push(Flaw::new(
                &["identities", identity.as_str(), "aws"],
                message,
                "give each its own",
            ));
        }
    }
    flaws
}

/// What IAM may refuse, depending on the account and the stack.
pub(crate) fn manifest_warnings(manifest: &Manifest) -> Vec<Flaw> {
    let mut warnings = Vec::new();
    if external_url(manifest).is_some_and(|url| url.port().is_some()) {
        let message = "IAM wants no port in a provider's URL";
        warnings.push(Flaw::new(&["keys", "issuer"], message, "serve the issuer on port 443"));
    }
    for (name, identity) in &manifest.identities {
        let Some(Grant { settings, .. }) = &identity.grants.aws else {
            continue;
        };
        let field = |field| ["identities", name.as_str(), "aws", field];
        if settings.policies.len() > USUAL_MANAGED_POLICIES {
            let message = format!("IAM's default quota is {USUAL_MANAGED_POLICIES} for a role");
            warnings.push(Flaw::new(&field("policies"), message, "merge some, or have it raised"));
        }
        let size = settings
            .inline_policy
            .clone()
            .map_or(0, |policy| Value::from(policy).to_string().len());
        if (MAX_INLINE_POLICY - OWN_POLICIES..=MAX_INLINE_POLICY).contains(&size) {
            let message = "with keywell's own inline policies, it may pass IAM's 10,240 characters";
            warnings.push(Flaw::new(&field("inlinePolicy"), message, "use a managed policy"));
        }
    }
    warnings
}

/// The URL of an issuer that someone else hosts, if AWS is to trust it.
fn external_url(manifest: &Manifest) -> Option<Url> {
    let url = Url::parse(manifest.keys.issuer.as_ref()?).ok();
    url.filter(|_| !super::plan::audiences(manifest).is_empty())
}

fn is_role_name(name: &str) -> bool {
    (1..=MAX_ROLE_NAME).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c))
}

fn is_policy_arn(arn: &str) -> bool {
    let parts: Vec<_> = arn.splitn(6, ':').collect();
    matches!(parts[..], ["arn", _, "iam", "", _, resource] if resource.starts_with("policy/"))
        && arn.bytes().all(|byte| byte.is_ascii_graphic())
}
