//! A token at AWS: the provider, its audiences, the role's trust policy, and a real exchange.

mod condition;
mod exchange;
mod policy;
mod thumbprint;

use aws_config::{Region, SdkConfig};
use aws_sdk_iam::types::Role;
use jiff::Timestamp;
use keywell_model::Result;
use keywell_model::event::Access;
use keywell_model::iam::Policy;
use keywell_shared::io::http::Http;
use keywell_shared::io::sdk::SdkResult;
use keywell_shared::party::aws::{RoleArn, provider_name};
use keywell_shared::party::{Caller, Kind};

use self::condition::Attempt;
use self::policy::is_built_in;
use super::check::Check;
use super::difference::{aside, nearest, quote, quote_all};
use super::documents::Documents;
use super::token::Token;

const NO_SUCH_ENTITY: &[&str] = &["NoSuchEntity"];

pub(super) async fn examine(
    http: &Http,
    aws: &SdkConfig,
    role: &RoleArn,
    token: &Token,
    documents: &Documents,
) -> Vec<Check> {
    // IAM is global, and the STS of any Region in the partition gives the same verdict.
    let any_region = match role.partition.as_str() {
        "aws-cn" => "cn-north-1",
        "aws-us-gov" => "us-gov-west-1",
        "aws-eusc" => "eusc-de-east-1",
        _ => "us-east-1",
    };
    let region = aws.region().cloned().unwrap_or(Region::from_static(any_region));
    let aws = aws.to_builder().region(region).build();
    let issuer = token.text("iss").unwrap_or_default();
    let account = Account::observe(&aws, role, issuer).await;
    let mut checks = match &account {
        Ok(account) => account.judge(role, token),
        Err(problem) => vec![Check::skip(
            "iam",
            format!("the provider and the trust policy were not read: {problem}"),
            format!(
                "run `keywell doctor --role-arn {role}` with credentials that may read IAM in account {}",
                role.account
            ),
        )],
    };
    if let Ok(Account { provider: Ok(Provider::Present { thumbprints, .. }), .. }) = &account
        && !thumbprints.is_empty()
        && let Some(url) = documents.key_set_url()
    {
        match Http::private_chain(url).await {
            Ok(chain) => checks.extend(thumbprint::judge(thumbprints, &chain).map(sts_rule)),
            Err(problem) => checks.push(Check::unchecked("thumbprint", problem)),
        }
    }
    // A new role explains a refusal only when nothing else does.
    let is_sound = checks.iter().all(Check::is_ok);
    let created = match account {
        Ok(Account { role: Ok(Some(role)), .. }) if is_sound => {
            Timestamp::from_second(role.create_date.secs()).ok()
        }
        _ => None,
    };
    let caller = Caller { http, sdk: &aws, access: &Access::default(), token: token.secret() };
    checks.push(exchange::attempt(&caller, role.to_string(), created).await);
    checks
}

/// What the user's credentials show of the role's account.
struct Account {
    caller_arn: String,
    provider: Result<Provider>,
    role: Result<Option<Role>>,
}

enum Provider {
    Present {
        client_ids: Vec<String>,
        thumbprints: Vec<String>,
    },
    /// With the issuers that do have one.
    Absent(Vec<String>),
    BuiltIn,
}

impl Account {
    async fn observe(aws: &SdkConfig, role: &RoleArn, issuer: &str) -> Result<Self, String> {
        let caller = aws_sdk_sts::Client::new(aws).get_caller_identity().send().await;
        let caller =
            caller.or_cannot("use your AWS credentials").map_err(|problem| problem.message)?;
        // IAM would answer for the caller's own account, where a role may have the same name.
        let account = caller.account().unwrap_or_default();
        if account != role.account {
            return Err(format!("your credentials are for account {account}"));
        }
        let iam = aws_sdk_iam::Client::new(aws);
        let get_role = iam.get_role().role_name(role.name()).send();
        let (provider, reply) = tokio::join!(Provider::read(&iam, role, issuer), get_role);
        let role = reply.unless(NO_SUCH_ENTITY, "read the role").map(|reply| reply?.role);
        Ok(Self { caller_arn: caller.arn.unwrap_or_default(), provider, role })
    }

    fn judge(&self, arn: &RoleArn, token: &Token) -> Vec<Check> {
        let issuer = token.text("iss").unwrap_or_default();
        let mut checks = match &self.provider {
            Ok(provider) => provider.judge(issuer, token),
            Err(problem) => vec![Check::unchecked("provider", problem.clone())],
        };
        let mut trusts_itself = false;
        match &trust_policy(&self.role, arn) {
            Ok(policy) => {
                let (provider, provider_arn) = (provider_name(issuer), &arn.provider_arn(issuer));
                let attempt = Attempt { token, provider, provider_arn };
                checks.extend(policy::judge(policy, &attempt).into_iter().map(sts_rule));
                trusts_itself = policy::trusts_itself(policy, arn.as_str(), &arn.account);
            }
            Err(check) => checks.push(check.clone()),
        }
        if self.caller_arn.contains(&format!(":assumed-role/{}/", arn.name())) && !trusts_itself {
            checks.push(Check::warn(
                "assume-role",
                "these credentials already hold this role, and a role does not trust itself: \
                 a further sts:AssumeRole on it is denied",
                "drop the extra `assume_role` (or `role_arn`) from the workload's own configuration",
            ));
        }
        checks
    }
}

impl Provider {
    async fn read(iam: &aws_sdk_iam::Client, role: &RoleArn, issuer: &str) -> Result<Self> {
        if is_built_in(provider_name(issuer)) {
            return Ok(Self::BuiltIn);
        }
        let (get, arn) = (iam.get_open_id_connect_provider(), role.provider_arn(issuer));
        let reply = get.open_id_connect_provider_arn(arn).send().await;
        if let Some(found) = reply.unless(NO_SUCH_ENTITY, "read the IAM OIDC provider")? {
            return Ok(Self::Present {
                client_ids: found.client_id_list.unwrap_or_default(),
                thumbprints: found.thumbprint_list.unwrap_or_default(),
            });
        }
        // The list only makes the message better.
        let list = iam.list_open_id_connect_providers().send().await.ok();
        let entries = list.iter().flat_map(|list| list.open_id_connect_provider_list());
        let names = entries.filter_map(|entry| entry.arn()?.split_once(":oidc-provider/"));
        Ok(Self::Absent(names.map(|(_, name)| format!("https://{name}")).collect()))
    }

    fn judge(&self, issuer: &str, token: &Token) -> Vec<Check> {
        match self {
            Self::BuiltIn => Vec::new(),
            Self::Present { client_ids, .. } => {
                let found = Check::pass("provider", "IAM has a provider for the issuer");
                vec![found, client_id(client_ids, token)]
            }
            Self::Absent(others) => {
                let mut message =
                    format!("the account has no IAM OIDC provider for {}", quote(issuer));
                if let Some(other) = nearest(issuer, others) {
                    message +=
                        &format!("; the nearest is for {}{}", quote(other), aside(issuer, other));
                }
                let hint = "create one whose URL is the token's issuer, byte for byte";
                vec![Check::fail("provider", message, hint)]
            }
        }
    }
}

fn trust_policy(role: &Result<Option<Role>>, arn: &RoleArn) -> Result<Policy, Check> {
    let role = role.as_ref().map_err(|it| Check::unchecked("trust-policy", it.clone()))?;
    let Some(role) = role else {
        let message = format!("account {} has no role {}", arn.account, quote(arn.name()));
        let hint = "correct the ARN: STS says `Not authorized` for a missing role too";
        return Err(Check::fail("role", message, hint));
    };
    if role.arn != arn.as_str() {
        let message =
            format!("the role's ARN is {}{}", quote(&role.arn), aside(&role.arn, arn.as_str()));
        return Err(Check::fail("role", message, "give the workload that ARN, with its path"));
    }
    let message = "the trust policy was not understood: it is not a JSON object";
    let policy = role.assume_role_policy_document().and_then(Policy::decode);
    policy.ok_or(Check::warn("trust-policy", message, "check it by hand"))
}

fn sts_rule(check: Check) -> Check {
    check.rule_of(Kind::Aws)
}

/// What STS takes for the token's audiences.
pub(super) fn audiences(token: &Token) -> Vec<&str> {
    token.text("azp").map_or_else(|| token.texts("aud"), |azp| vec![azp])
}

fn client_id(client_ids: &[String], token: &Token) -> Check {
    const NAME: &str = "client-id";
    let claim = if token.text("azp").is_some() {
        "`azp`, which STS takes for its audience,"
    } else {
        "audience"
    };
    let values = audiences(token);
    let [value] = values[..] else {
        let message =
            format!("STS needs one audience, or an `azp`, and the token has {}", quote_all(values));
        return Check::fail(NAME, message, "give the workload a token with one audience");
    };
    if client_ids.iter().any(|id| id == value) {
        return Check::pass(NAME, format!("the provider lists {}", quote(value)));
    }
    let how = nearest(value, client_ids).map(|id| aside(value, id)).unwrap_or_default();
    let (has, ids) = (quote(value), quote_all(client_ids));
    let message =
        format!("the token's {claim} is {has}, but the provider's client IDs are {ids}{how}");
    let hint = "add it to the provider (`aws iam add-client-id-to-open-id-connect-provider`), or \
                give the token an audience that the provider lists";
    Check::fail(NAME, message, hint)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{ISSUER, findings, token};
    use super::*;

    #[test]
    fn only_a_roles_arn_is_one() {
        let arn = "arn:aws-cn:iam::111122223333:role/keywell/workloads/app";
        let role: RoleArn = arn.parse().unwrap();
        assert_eq!((role.name(), role.as_str()), ("app", arn));
        for bad in
            ["app", "arn:aws:iam::1111:role/app", "arn:aws:sts::111122223333:assumed-role/app/s"]
        {
            assert!(bad.parse::<RoleArn>().is_err(), "{bad}");
        }
    }

    #[test]
    fn the_provider_and_the_token_must_agree() {
        let present = |id: &str| Provider::Present {
            client_ids: vec![id.to_owned()],
            thumbprints: Vec::new(),
        };
        let verdicts = [
            (Provider::Absent(vec![]), json!({})),
            (Provider::Absent(vec!["https://a.example".into(), format!("{ISSUER}/")]), json!({})),
            (present("sts.amazon.com"), json!({})),
            (present("a"), json!({"aud": ["a", "b"]})),
            (present("sts.amazonaws.com"), json!({"azp": "console"})),
        ]
        .map(|(provider, claims)| findings(provider.judge(ISSUER, &token(claims))));
        insta::assert_snapshot!(verdicts.join("\n"));
    }
}
