//! The account's OIDC providers, and the roles that take a token.

mod policy;

use std::collections::BTreeMap;

use aws_config::{Region, SdkConfig};
use aws_sdk_iam::Client;
use aws_sdk_iam::types::Role;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use keywell_model::event::{Survey, Trust, concerns};
use keywell_model::iam::Policy;
use keywell_model::stack::MARKER_TAG;
use keywell_model::{Problem, Reason, Result};

use super::account::role_title;
use super::policy::GUARD_POLICY;
use crate::io::sdk::SdkResult;

const ROLES_AT_ONCE: usize = 4;
const HINT: &str = "allow iam:ListOpenIDConnectProviders, iam:ListRoles, iam:GetRole, iam:ListRolePolicies and iam:ListAttachedRolePolicies, as the policy SecurityAudit does";

/// With a user's credentials. It reads only what is for `issuer`, if one is given.
pub async fn survey_own_account(aws: &SdkConfig, issuer: Option<&str>) -> Survey {
    // IAM is global, so any Region will do.
    let region = aws.region().cloned().unwrap_or(Region::from_static("us-east-1"));
    read(&Client::new(&aws.to_builder().region(region).build()), None, issuer).await
}

pub(super) async fn read(iam: &Client, spoke: Option<&str>, issuer: Option<&str>) -> Survey {
    let (providers, roles) = tokio::join!(providers(iam), roles(iam));
    let mut unread =
        Vec::from_iter(providers.as_ref().err().into_iter().chain(roles.as_ref().err()).cloned());
    let mut providers = providers.unwrap_or_default();
    providers.retain(|_, url| concerns(url, issuer));

    let mut federated = Vec::new();
    for role in roles.unwrap_or_default() {
        let Some(document) = role.assume_role_policy_document().and_then(Policy::decode) else {
            let message = format!("the trust policy of {} was not understood", role.role_name);
            unread.push(Problem::new(Reason::Refused, message, "read it yourself"));
            continue;
        };
        let mut trusts = policy::trusts(&document);
        trusts.retain(|trust| concerns(&trust.issuer, issuer));
        federated.extend((!trusts.is_empty()).then_some((role, trusts)));
    }
    let mut trusts = Vec::new();
    let read = stream::iter(federated).map(|(role, trusts)| complete(iam, spoke, role, trusts));
    for (entries, problems) in read.buffered(ROLES_AT_ONCE).collect::<Vec<_>>().await {
        trusts.extend(entries);
        unread.extend(problems);
    }
    let explain = |it: Problem| if it.reason == Reason::Denied { it.with_hint(HINT) } else { it };
    Survey { trusts, providers, unread: unread.into_iter().map(explain).collect() }
}

async fn providers(iam: &Client) -> Result<BTreeMap<String, String>> {
    let reply =
        iam.list_open_id_connect_providers().send().await.or_cannot("list the OIDC providers")?;
    let arns = reply.open_id_connect_provider_list.into_iter().flatten().filter_map(|it| it.arn);
    Ok(arns.map(|arn| (arn.clone(), policy::issuer_of(&arn))).collect())
}

async fn roles(iam: &Client) -> Result<Vec<Role>> {
    iam.list_roles().into_paginator().items().send().try_collect().await.or_cannot("list the roles")
}

/// The list leaves out a role's tags, its boundary and its last use.
async fn complete(
    iam: &Client,
    spoke: Option<&str>,
    listed: Role,
    trusts: Vec<Trust>,
) -> (Vec<Trust>, Vec<Problem>) {
    let name = &listed.role_name;
    let (role, attached, inline) = tokio::join!(
        iam.get_role().role_name(name).send(),
        iam.list_attached_role_policies()
            .role_name(name)
            .into_paginator()
            .items()
            .send()
            .try_collect(),
        iam.list_role_policies().role_name(name).into_paginator().items().send().try_collect(),
    );
    let role = role.unless(&["NoSuchEntity"], format!("read the role {name}"));
    let role = match role.map(|reply| reply?.role) {
        Ok(None) => return Default::default(),
        role => role,
    };
    let attached = attached.or_cannot(format!("list the policies of {name}"));
    let inline = inline.or_cannot(format!("list the inline policies of {name}"));
    let problems = [role.as_ref().err(), attached.as_ref().err(), inline.as_ref().err()];
    let problems = Vec::from_iter(Problem::merge(problems.into_iter().flatten().cloned()));

    let (role, inline) = (role.ok().flatten(), inline.unwrap_or_default());
    let boundary =
        role.iter().filter_map(|it| it.permissions_boundary()?.permissions_boundary_arn());
    let rights = (attached.unwrap_or_default().into_iter().filter_map(|it| it.policy_arn))
        .chain(inline.iter().map(|name| format!("inline policy {name}")))
        .chain(boundary.map(|arn| format!("within {arn}")));
    let rights = Vec::from_iter(rights);
    let managed = role.iter().flat_map(Role::tags).any(|tag| tag.key == MARKER_TAG);
    let idle_since = role.as_ref().and_then(|role| {
        let used = role.role_last_used().and_then(|it| it.last_used_date());
        Timestamp::from_second(used.unwrap_or(&role.create_date).secs()).ok()
    });
    let released = role.is_some() && !managed && inline.iter().any(|name| name == GUARD_POLICY);
    let whole = |trust| Trust {
        object: role_title(name, spoke),
        rights: rights.clone(),
        managed,
        released,
        idle_since,
        ..trust
    };
    (trusts.into_iter().map(whole).collect(), problems)
}
