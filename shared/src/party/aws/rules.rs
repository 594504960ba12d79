//! What IAM would refuse in a manifest.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::Period;
use keywell_model::iam::is_account_id;
use keywell_model::manifest::{Flaw, Grant, Manifest, Patterns};
use keywell_model::stack::layout::PROVIDER_ARN;
use keywell_model::state::Resource;
use keywell_model::text::join;
use schemars::{Schema, SchemaGenerator};
use serde_json::json;
use url::Url;

use super::account::role_title;
use super::settings::{
    self, AWS, AwsSettings, MAX_INLINE_POLICY, MAX_ROLE_NAME, ProviderSettings, ROLE_ARN,
    USUAL_SESSION, stated_role_name,
};
use super::{Aws, claims, grammar};
use crate::party::contract::{ClaimRule, Info, Rules, text_flaw};

/// About what keywell's own inline policies take of IAM's limit, at most.
const OWN_POLICIES: usize = 3_100;
/// IAM's limit on the client IDs of one provider.
const MAX_AUDIENCES: usize = 100;
/// IAM's quota, unless the account has had it raised.
const USUAL_MANAGED_POLICIES: usize = 10;

const LONGEST_SESSION: Period = Period::from_secs(12 * 3600);
/// IAM's limit, less the marker.
const MAX_TAGS: usize = 49;
/// About what subjects and claims can have of IAM's default 2,048 characters, beside a suspension.
const USUAL_TRUST: usize = 1_000;

impl Rules for Aws {
    const INFO: Info = Info {
        shared_outputs: &[PROVIDER_ARN],
        reads_secrets: true,
        is_built_in: true,
        algorithms: &["RS256", "RS384", "RS512", "ES256", "ES384", "ES512"],
        unchecked: "that the roles' actions and resources exist, and that no policy of the organization or of a resource denies them",
        ..Info::federated("An IAM role.", &[ROLE_ARN, "audience"])
    };

    type Settings = AwsSettings;

    fn check(grant: &Grant<AwsSettings>) -> Vec<Flaw> {
        let AwsSettings {
            policies,
            inline_policy,
            role_name,
            audience,
            max_session_duration,
            tags,
            ..
        } = &grant.settings;
        let mut flaws = tags.as_ref().map(check_tags).unwrap_or_default();
        if max_session_duration.is_some_and(|it| !(USUAL_SESSION..=LONGEST_SESSION).contains(&it)) {
            let hint = "use 1h to 12h; a workload may always ask for less";
            flaws.push(Flaw::error(&["maxSessionDuration"], "IAM takes no such length", hint));
        }

        for arn in policies.iter().flatten().filter(|arn| !is_policy_arn(arn)) {
            let hint =
                "write it as arn:aws:iam::aws:policy/NAME, or with your account's ID for `aws`";
            flaws.push(Flaw::error(&["policies"], format!("`{arn}` is not a policy's ARN"), hint));
        }
        if policies.iter().flatten().count() > USUAL_MANAGED_POLICIES {
            let message = format!("IAM's default quota is {USUAL_MANAGED_POLICIES} for a role");
            flaws.push(Flaw::warning(&["policies"], message, "merge some, or have it raised"));
        }
        if let Some(policy) = inline_policy {
            let (path, size) = (&["inlinePolicy"], json!(policy).to_string().len());
            flaws.extend(grammar::check(policy).into_iter().map(|flaw| flaw.within(path)));
            if size > MAX_INLINE_POLICY {
                let message = "the policy is over IAM's 10,240 characters";
                flaws.push(Flaw::error(path, message, "use a managed policy"));
            } else if size + OWN_POLICIES >= MAX_INLINE_POLICY {
                let message =
                    "with keywell's own inline policies, it may pass IAM's 10,240 characters";
                flaws.push(Flaw::warning(path, message, "use a managed policy"));
            }
        }
        let stated = stated_role_name(grant);
        if stated.is_some_and(|name| !is_role_name(name)) {
            let field = if grant.adopt.is_some() { "adopt" } else { "roleName" };
            let hint = "use up to 64 letters, digits and `_+=,.@-`";
            flaws.push(Flaw::error(&[field], "this is not an IAM role's name", hint));
        } else if role_name.is_some() && role_name.as_deref() != stated {
            flaws.push(Flaw::error(
                &["roleName"],
                "`adopt` names another role",
                "remove `roleName`",
            ));
        }
        flaws.extend(audience.iter().filter_map(|audience| text_flaw(&["audience"], audience)));
        flaws
    }

    fn check_manifest(manifest: &Manifest) -> Vec<Flaw> {
        let stated = settings::provider(manifest).unwrap_or_default().audiences;
        let path = [AWS, "audiences"];
        let mut flaws = Vec::from_iter(stated.iter().filter_map(|text| text_flaw(&path, text)));
        let count = settings::audiences(manifest).values().map(BTreeSet::len).max().unwrap_or(0);
        if let Some(flaw) = Flaw::limit(&path, stated.len(), MAX_AUDIENCES) {
            flaws.push(flaw);
        } else if count > MAX_AUDIENCES {
            let message =
                format!("they need {count} audiences at AWS, and the limit is {MAX_AUDIENCES}");
            flaws.push(Flaw::error(&["identities"], message, "let roles share an `audience`"));
        }
        if count > 0
            && let Some(Ok(url)) = manifest.keys.issuer.as_deref().map(Url::parse)
        {
            flaws.extend(check_external_issuer(&url));
        }
        let mut names = BTreeMap::new();
        for (identity, grant) in settings::roles(manifest) {
            let trust =
                check_trust(manifest, &manifest.identities[identity].subjects(), &grant.settings);
            flaws.extend(trust.into_iter().map(|it| it.within(&grant.path(identity))));
            let Some(name) = stated_role_name(&grant) else { continue };
            if let Some(first) =
                names.insert((grant.connection().clone(), name.to_lowercase()), identity)
            {
                let message = format!("the identity {first} has the same role");
                flaws.push(
                    Flaw::error(&[], message, "give each its own").within(&grant.path(identity)),
                );
            }
        }
        flaws
    }

    fn taken_names(manifest: &Manifest) -> Vec<String> {
        let names = settings::roles(manifest).map(|(identity, grant)| {
            let usual = || format!("<stack>-{}-{identity}", manifest.name);
            let name = stated_role_name(&grant).map_or_else(usual, str::to_lowercase);
            format!("IAM role {name} at {}", grant.connection())
        });
        names.collect()
    }

    /// Nothing in IAM can be looked up by a role's ID.
    fn title(recorded: &Resource, spoke: Option<&str>) -> String {
        settings::recorded_name(recorded)
            .map_or(recorded.id.clone(), |name| role_title(name, spoke))
    }

    fn claim_rules(settings: &AwsSettings) -> Vec<ClaimRule> {
        let rules = settings.claims.iter().flatten().map(|(name, patterns)| ClaimRule {
            name: name.clone(),
            path: vec![name.clone()],
            patterns: patterns.as_slice().to_vec(),
        });
        rules.collect()
    }

    fn shared_schema(generator: &mut SchemaGenerator) -> Option<Schema> {
        let description = "Ask for the IAM OIDC provider even if no identity has an `aws` block.";
        let mut schema = generator.subschema_for::<Option<ProviderSettings>>();
        schema.insert("description".to_owned(), description.into());
        Some(schema)
    }
}

fn check_trust(manifest: &Manifest, subjects: &[String], settings: &AwsSettings) -> Vec<Flaw> {
    let known = claims::known_to_sts(manifest.keys.issuer.as_deref().unwrap_or_default());
    let mut flaws = Vec::new();
    for (name, patterns) in settings.claims.iter().flatten() {
        let path = ["claims", name];
        if !known.contains(&name.as_str()) {
            let hint = format!(
                "use {}; or have a `mint` rule test the claim, and trust its subject",
                join(&known)
            );
            flaws.push(Flaw::error(
                &path,
                "STS makes no condition key of this issuer's claim",
                hint,
            ));
        }
        flaws.extend(patterns.flaws().into_iter().map(|flaw| flaw.within(&path)));
    }
    let claims = settings.claims.iter().flat_map(BTreeMap::values).flat_map(Patterns::as_slice);
    if subjects.iter().chain(claims).map(|it| it.len() + r#""","#.len()).sum::<usize>()
        > USUAL_TRUST
    {
        let message = "the trust policy may pass IAM's default quota of 2,048 characters";
        flaws.push(Flaw::warning(
            &[],
            message,
            "cover several subjects with a `*`, or have it raised",
        ));
    }
    flaws
}

fn check_tags(tags: &BTreeMap<String, String>) -> Vec<Flaw> {
    let fits = |text: &str, limit| {
        text.chars().count() <= limit
            && text.chars().all(|c| c.is_alphanumeric() || " _.:/=+-@".contains(c))
    };
    let mut flaws = Vec::from_iter(Flaw::limit(&["tags"], tags.len(), MAX_TAGS));
    let mut seen = BTreeSet::new();
    for (key, value) in tags {
        let folded = key.to_lowercase();
        let (message, hint) = if folded.starts_with("aws:") || folded.starts_with("keywell:") {
            ("keys that begin so are reserved", "choose another")
        } else if key.is_empty() || !fits(key, 128) || !fits(value, 256) {
            (
                "IAM takes no such tag",
                "use letters, digits, spaces and `_.:/=+-@`: up to 128 in the key, and 256 in the value",
            )
        } else if !seen.insert(folded) {
            ("IAM takes another key here for the same", "keep one")
        } else {
            continue;
        };
        flaws.push(Flaw::error(&["tags", key], message, hint));
    }
    flaws
}

fn check_external_issuer(url: &Url) -> Option<Flaw> {
    let path = ["keys", "issuer"];
    if url.host_str() == Some("accounts.google.com") {
        Some(Flaw::error(
            &path,
            "AWS has Google built in, with other rules than for a provider, so an `aws` block cannot work",
            "remove `aws`, and give a role of your own the principal accounts.google.com",
        ))
    } else if url.port().is_some() {
        let message = "IAM wants no port in a provider's URL";
        Some(Flaw::warning(&path, message, "serve the issuer on port 443"))
    } else {
        None
    }
}

fn is_role_name(name: &str) -> bool {
    (1..=MAX_ROLE_NAME).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c))
}

fn is_policy_arn(arn: &str) -> bool {
    let parts: Vec<_> = arn.splitn(6, ':').collect();
    let is_account = |id: &str| id == "aws" || is_account_id(id);
    matches!(parts[..], ["arn", partition, "iam", "", account, resource]
        if partition.starts_with("aws") && is_account(account) && resource.starts_with("policy/"))
        && arn.bytes().all(|byte| byte.is_ascii_graphic())
}
