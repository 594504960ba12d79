//! The account that a connection leads to: the stack's own, or a spoke.

use std::str::FromStr;

use aws_config::SdkConfig;
use aws_sdk_sts::config::{Credentials, SharedCredentialsProvider};
use keywell_model::iam::Policy;
use keywell_model::iam::is_account_id;
use keywell_model::stack::Stack;
use keywell_model::state::Claim;
use keywell_model::{Problem, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::iam::Iam;
use crate::io::sdk::SdkResult;

/// On a spoke's role. A copy in the connection could be forgotten, or fall behind.
const BOUNDARY_TAG: &str = "keywell:boundary";

/// The least that STS gives, and longer than any run.
pub(super) const SHORTEST_SESSION_SECONDS: i32 = 900;

/// Where roles are made.
#[derive(Debug, Clone, Default)]
pub(crate) struct Account {
    pub(super) partition: String,
    pub(super) id: String,
    /// The ARN of the permissions boundary that every workload role there must have.
    pub(super) boundary: String,
    /// Whether it is another than the stack's, and so has no way to the stack's parameters.
    pub(super) is_spoke: bool,
}

impl Account {
    pub(super) fn of(stack: &Stack) -> Self {
        Self {
            partition: stack.partition.clone(),
            id: stack.account.clone(),
            boundary: stack.role_boundary_arn.clone(),
            is_spoke: false,
        }
    }

    pub(super) fn arn(&self, resource: &str) -> String {
        format!("arn:{}:iam::{}:{resource}", self.partition, self.id)
    }

    /// Whether a managed policy is AWS's or the account's own, and in its partition.
    pub(super) fn can_attach(&self, policy_arn: &str) -> bool {
        let prefix = |owner: &&str| format!("arn:{}:iam::{owner}:", self.partition);
        ["aws", &self.id].iter().map(prefix).any(|it| policy_arn.starts_with(&it))
    }

    /// CloudFormation takes any ARN for a spoke's boundary. `document` is `None` if it is unreadable,
    /// which is reported where it matters.
    pub(super) fn check_boundary(&self, document: Option<&Policy>) -> Result<()> {
        let is_missing = !self.can_attach(&self.boundary)
            || document.is_some_and(|it| it.statements().next().is_none());
        Problem::fail_on_any((self.is_spoke && is_missing).then(|| {
            Problem::new(
                Reason::NotFound,
                format!("the spoke's boundary `{}` is no policy of that account", self.boundary),
                format!(
                    "correct RoleBoundaryArn in the spoke's stack, which puts it in its role's tag {BOUNDARY_TAG}; \
                     to go back to a boundary that the stack once made, give that one's ARN"
                ),
            )
        }))
    }

    /// Its ID, unless it is the stack's own.
    pub(super) fn spoke(&self) -> Option<&str> {
        self.is_spoke.then_some(&self.id)
    }

    pub(super) fn role_claim(&self, address: &str) -> Claim {
        Claim::new("role name", qualify(address, self.spoke()))
    }
}

/// Tells a name in a spoke from the same one in another account.
pub(super) fn qualify(name: &str, spoke: Option<&str>) -> String {
    spoke.map_or(name.to_owned(), |id| format!("{name} in {id}"))
}

/// Statuses hold this title, and the audit knows a released role by it.
pub(super) fn role_title(name: &str, spoke: Option<&str>) -> String {
    format!("IAM role {}", qualify(name, spoke))
}

/// So that a stored connection whose `roleArn` is misspelt does not lead to the stack's account.
#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Destination {
    Spoke(AwsConnection),
    Own {
        #[serde(rename = "builtIn")]
        _built_in: bool,
    },
}

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AwsConnection {
    pub role_arn: RoleArn,
    pub external_id: Option<String>,
}

impl AwsConnection {
    /// The account, and a client that acts in it.
    pub(super) async fn enter(self, stack: &Stack, sdk: &SdkConfig) -> Result<(Account, Iam)> {
        let role = &self.role_arn;
        let account = spoke(stack, role)?;
        let request = (aws_sdk_sts::Client::new(sdk).assume_role().role_arn(role.as_str()))
            .role_session_name(format!("{}-register", stack.name))
            .duration_seconds(SHORTEST_SESSION_SECONDS)
            .set_external_id(self.external_id);
        let reply = Box::pin(request.send()).await.or_cannot(format_args!("assume {role}"));
        let session = reply.map_err(|it| explain(stack, it))?.credentials.ok_or_else(|| {
            Problem::new(Reason::Unavailable, "STS gave no credentials", "the next run tries again")
        })?;
        let token = Some(session.session_token);
        let keys = Credentials::new(
            session.access_key_id,
            session.secret_access_key,
            token,
            None,
            "spoke",
        );
        let iam = Iam::new(
            &sdk.to_builder().credentials_provider(SharedCredentialsProvider::new(keys)).build(),
        );
        let boundary = iam.role_tag(role.name(), BOUNDARY_TAG).await?.unwrap_or_default();
        Ok((Account { boundary, ..account }, iam))
    }
}

/// The role's account, whose boundary is yet to be read.
fn spoke(stack: &Stack, role: &RoleArn) -> Result<Account> {
    let refuse =
        |message: String, hint: &str| Err(Problem::new(Reason::InvalidConnection, message, hint));
    let (partition, id) = (stack.partition.clone(), role.account.clone());
    let account = Account { partition, id, boundary: String::new(), is_spoke: true };
    let expected = account.arn(&format!("role/{}-spoke", stack.name));
    if account.id == stack.account {
        let message = format!("{role} is in the stack's own account");
        refuse(message, "that needs no connection: leave `connection` out of the manifest")
    } else if role.as_str() != expected {
        let message = format!("this stack may assume only {expected} there");
        refuse(message, &format!("deploy spoke.yaml in that account, with Name={}", stack.name))
    } else {
        Ok(account)
    }
}

/// STS answers alike for a role that is missing and for one that does not trust the caller.
fn explain(Stack { name, account, region, .. }: &Stack, problem: Problem) -> Problem {
    if problem.reason != Reason::Denied {
        return problem;
    }
    problem.with_hint(format!(
        "see that spoke.yaml is deployed in that account with Name={name} and HubAccountId={account}, that its \
         ExternalId is the connection's, that its OrgId is this account's, and that it has enabled {region}"
    ))
}

#[derive(
    Debug, Clone, PartialEq, Eq, derive_more::Display, SerializeDisplay, DeserializeFromStr,
)]
#[display("{text}")]
pub struct RoleArn {
    text: String,
    pub partition: String,
    pub account: String,
}

impl RoleArn {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn name(&self) -> &str {
        self.text.rsplit('/').next().unwrap_or_default()
    }

    /// That of the issuer's OIDC provider in the role's account.
    pub fn provider_arn(&self, issuer: &str) -> String {
        let Self { partition, account, .. } = self;
        format!("arn:{partition}:iam::{account}:oidc-provider/{}", provider_name(issuer))
    }
}

impl FromStr for RoleArn {
    type Err = &'static str;

    fn from_str(arn: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "a role's ARN is arn:aws:iam::ACCOUNT:role/NAME, with a 12-digit account";
        let ["arn", partition, "iam", "", account, resource] =
            arn.trim().splitn(6, ':').collect::<Vec<_>>()[..]
        else {
            return Err(FORM);
        };
        let path = resource.strip_prefix("role/").unwrap_or_default();
        if !is_account_id(account) || path.is_empty() {
            return Err(FORM);
        }
        Ok(Self { text: arn.trim().into(), partition: partition.into(), account: account.into() })
    }
}

/// What IAM calls an issuer, in its provider's ARN and in condition keys.
pub fn provider_name(issuer: &str) -> &str {
    issuer.strip_prefix("https://").unwrap_or(issuer)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entered(role: &str) -> Result<Account> {
        spoke(&Stack::example(), &role.parse().unwrap())
    }

    #[test]
    fn a_spoke_is_another_account_with_the_role_of_this_stack() {
        let account = entered("arn:aws:iam::444455556666:role/keywell-spoke").unwrap();
        assert_ne!(account.role_claim("web"), Account::of(&Stack::example()).role_claim("web"));
        for (role, cause) in [
            ("arn:aws:iam::111122223333:role/keywell-spoke", "own account"),
            ("arn:aws:iam::444455556666:role/Admin", "may assume only"),
            ("arn:aws-cn:iam::444455556666:role/keywell-spoke", "may assume only"),
        ] {
            assert!(entered(role).unwrap_err().message.contains(cause), "{role}");
        }
    }
}
