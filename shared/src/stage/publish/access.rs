//! The public bucket's access block and policy.

use aws_sdk_s3::types::PublicAccessBlockConfiguration as Block;
use keywell_model::iam::{Policy, Statement};
use keywell_model::keys::discovery::{DISCOVERY_PATH, KEY_SET_PATH};
use keywell_model::stack::Stack;
use keywell_model::state::Site;
use keywell_model::{Problem, Reason, Result, pattern};
use serde_json::{Value, json};

use super::account::WAY_OUT;
use crate::io::Environment;
use crate::io::bucket::s3::S3Bucket;
use crate::io::sdk::SdkResult;

/// The statements that keywell owns, besides one for each distribution.
const OPEN_SID: &str = "KeywellPublicDocuments";
const GUARD_SID: &str = "KeywellNoWorkloads";

/// Whom keywell lets read the documents.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Readers<'a> {
    Anyone,
    /// The CloudFront distribution with this ARN.
    Distribution(&'a str),
}

impl<'a> Readers<'a> {
    /// `None` where that is someone else's business.
    pub(super) fn of(stack: &'a Stack, site: &Site) -> Option<Self> {
        // A distribution that the stack has let go of goes on serving it.
        let is_at_base_url = site.jwks_uri.starts_with(&format!("{}/", stack.base_url));
        let is_at_former_url = !site.adopted && !site.is_direct() && !is_at_base_url;
        match &stack.distribution_arn {
            Some(arn) => Some(Self::Distribution(arn)),
            None => (stack.manages_public_access && !is_at_former_url).then_some(Self::Anyone),
        }
    }

    /// A distribution has its own `Sid`, so that no later setting of the stack locks it out.
    fn statement(self, resources: &[String]) -> Value {
        let mut allow = json!({"Sid": OPEN_SID, "Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": resources});
        if let Self::Distribution(arn) = self {
            let id = arn.rsplit('/').next().unwrap_or_default();
            allow["Sid"] = format!("KeywellCdn{id}").into();
            allow["Principal"] = json!({"Service": "cloudfront.amazonaws.com"});
            allow["Condition"] = json!({"StringEquals": {"AWS:SourceArn": arn}});
        }
        allow
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Access {
    pub block: Option<Block>,
    pub policy: Option<Policy>,
}

impl Access {
    pub(super) async fn observe(env: &Environment, bucket: &str) -> Result<Self> {
        let S3Bucket { client, name, owner } = &in_s3(env, bucket);
        let block = client.get_public_access_block().bucket(name).expected_bucket_owner(owner);
        let policy = client.get_bucket_policy().bucket(name).expected_bucket_owner(owner);
        let (block, policy) = tokio::join!(Box::pin(block.send()), Box::pin(policy.send()));
        let block = block
            .unless(&["NoSuchPublicAccessBlockConfiguration"], "read the public access block")?;
        let policy = policy.unless(&["NoSuchBucketPolicy"], "read the bucket policy")?;
        let parse = |json: String| {
            let hint = "save it again in the S3 console";
            Policy::parse(&json)
                .ok_or_else(|| Problem::new(Reason::Refused, "the bucket policy is not JSON", hint))
        };
        Ok(Self {
            block: block.and_then(|reply| reply.public_access_block_configuration),
            policy: policy.and_then(|reply| reply.policy).map(parse).transpose()?,
        })
    }

    /// The block with its two policy flags off, if they are not. The two for ACLs stay.
    pub(super) fn lifted_block(&self) -> Result<Option<Block>> {
        let Some(mut block) = self.block.clone().filter(blocks_policies) else {
            return Ok(None);
        };
        if let Some(foreign) =
            self.statements().find(|statement| !is_ours(statement) && is_public(statement))
        {
            return Err(Problem::new(
                Reason::Foreign,
                format!(
                    "lifting the access block would bring someone else's public statement to life (Sid {})",
                    foreign.sid().unwrap_or("none"),
                ),
                "remove that statement, or lift BlockPublicPolicy and RestrictPublicBuckets yourself",
            ));
        }
        block.block_public_policy = Some(false);
        block.restrict_public_buckets = Some(false);
        Ok(Some(block))
    }

    /// The policy with keywell's statements set right, if they are not. All others stay.
    pub(super) fn mended_policy(&self, stack: &Stack, readers: Readers<'_>) -> Option<Policy> {
        // Patterns, so that the statement does not grow with the number of issuers.
        let paths = ["", "*/"]
            .map(|folder| [DISCOVERY_PATH, KEY_SET_PATH].map(|path| format!("{folder}{path}")));
        let resources: Vec<_> = paths
            .iter()
            .flatten()
            .map(|path| object_arn(stack, &stack.public_bucket, path))
            .collect();
        let open = readers.statement(&resources);
        let sid = Statement(&open).sid();
        // A workload of any keywell stack that could write here could act as every issuer.
        let bucket = stack.s3_arn(&stack.public_bucket);
        let guard = json!({
            "Sid": GUARD_SID, "Effect": "Deny", "Principal": "*", "Action": "s3:*",
            "Resource": [format!("{bucket}/*"), bucket],
            "Condition": {"ArnLike": {"aws:PrincipalArn": stack.iam_arn("role/*/workloads/*")}},
        });
        let statements = self
            .statements()
            .filter(|statement| !is_ours(statement) && statement.sid() != sid)
            .map(|statement| statement.0.clone())
            .chain([open.clone(), guard]);
        let mended = self.policy.clone().unwrap_or_else(|| Policy::of([])).with(statements);
        (self.policy.as_ref() != Some(&mended)).then_some(mended)
    }

    /// Whether the policy opens both documents, which may otherwise be public only by their ACLs.
    pub(super) fn opens(&self, stack: &Stack, site: &Site) -> bool {
        let public = self.statements().filter(|statement| lets_anyone_read(statement));
        let patterns: Vec<_> = public.flat_map(|statement| statement.values("Resource")).collect();
        [&site.discovery_key, &site.key_set_key].iter().all(|key| {
            patterns
                .iter()
                .any(|text| pattern::matches(text, &object_arn(stack, &site.bucket, key)))
        })
    }

    fn statements(&self) -> impl Iterator<Item = Statement<'_>> {
        self.policy.iter().flat_map(Policy::statements)
    }
}

/// Says what stands between the public and documents that answer 403.
pub(super) fn explain(stack: &Stack, site: &Site, access: Option<&Access>) -> String {
    if let Some(arn) = &stack.distribution_arn {
        return format!(
            "unless the bucket policy is seconds old, see that the URL's host leads to {arn}, and that no policy of the \
             organization keeps CloudFront from the bucket"
        );
    }
    let Site { bucket, discovery_key, key_set_key, .. } = site;
    let objects = format!(
        "{} and {}",
        object_arn(stack, bucket, discovery_key),
        object_arn(stack, bucket, key_set_key)
    );
    let missing = match access {
        None => format!("anyone must be allowed s3:GetObject on {objects}"),
        Some(access) if access.block.as_ref().is_some_and(blocks_policies) => format!(
            "the bucket's own access block is on: turn off BlockPublicPolicy and RestrictPublicBuckets on {bucket}, and allow anyone s3:GetObject on {objects}"
        ),
        Some(access) if !access.statements().any(|statement| is_public(&statement)) => {
            format!(
                "the bucket policy has no public statement: allow anyone s3:GetObject on {objects}"
            )
        }
        Some(_) => format!(
            "the bucket's own block is off, so unless its policy is seconds old, denies the read or leaves out {objects}, {}",
            wider_block(stack)
        ),
    };
    if stack.manages_public_access {
        return missing;
    }
    format!(
        "keywell does not manage this bucket's access; let the CDN at BaseUrl read it, or without one: {missing}"
    )
}

fn wider_block(stack: &Stack) -> String {
    format!(
        "the account's or the organization's Block Public Access is on: see `aws s3control get-public-access-block --account-id {}`; \
         if the account may not change it, {WAY_OUT}",
        stack.account,
    )
}

pub(super) async fn put_block(env: &Environment, bucket: &str, block: &Block) -> Result<()> {
    let S3Bucket { client, name, owner } = in_s3(env, bucket);
    let request = client.put_public_access_block().bucket(name).expected_bucket_owner(owner);
    let reply = Box::pin(request.public_access_block_configuration(block.clone()).send()).await;
    reply.or_cannot("lift the public access block").map(drop)
}

pub(super) async fn put_policy(env: &Environment, bucket: &str, policy: &Policy) -> Result<()> {
    let S3Bucket { client, name, owner } = in_s3(env, bucket);
    let request = client.put_bucket_policy().bucket(name).expected_bucket_owner(owner);
    let reply = Box::pin(request.policy(policy.to_string()).send()).await;
    reply.or_cannot("write the bucket policy").map(drop).map_err(|problem| {
        if problem.reason != Reason::Denied || env.stack.distribution_arn.is_some() {
            return problem;
        }
        // S3 has one code for a block and for a missing permission. By now the bucket's own block
        // is off, and the template grants the call.
        let hint =
            format!("unless a service control policy denies the call, {}", wider_block(&env.stack));
        Problem::new(Reason::NotPublic, problem.message, hint)
    })
}

fn in_s3(env: &Environment, bucket: &str) -> S3Bucket {
    S3Bucket::new(&env.sdk, &env.stack.account, bucket)
}

fn blocks_policies(block: &Block) -> bool {
    block.block_public_policy == Some(true) || block.restrict_public_buckets == Some(true)
}

fn object_arn(stack: &Stack, bucket: &str, key: &str) -> String {
    stack.s3_arn(&format!("{bucket}/{key}"))
}

fn is_ours(statement: &Statement<'_>) -> bool {
    matches!(statement.sid(), Some(OPEN_SID | GUARD_SID))
}

/// Errs towards no: the only condition that every verifier is sure to meet is that of using TLS.
fn lets_anyone_read(statement: &Statement<'_>) -> bool {
    let needs_only_tls = statement.conditions().all(|test| {
        (test.operator, test.key) == ("Bool", "aws:SecureTransport") && test.values == ["true"]
    });
    statement.allows()
        && statement.names_anyone()
        && statement.covers("s3:GetObject")
        && needs_only_tls
}

/// Errs towards yes: a condition does not make a statement private.
fn is_public(statement: &Statement<'_>) -> bool {
    statement.allows() && (statement.names_anyone() || statement.0.get("NotPrincipal").is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn blocked(statement: Value) -> Access {
        let block = Block::builder().block_public_acls(true).block_public_policy(true).build();
        Access { block: Some(block), policy: Some(Policy::of([statement])) }
    }

    #[test]
    fn the_block_is_not_lifted_over_a_foreign_public_statement() {
        let access =
            blocked(json!({"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": "s3:*"}));
        assert_eq!(access.lifted_block().unwrap_err().reason, Reason::Foreign);
    }

    #[test]
    fn only_keywells_own_flags_and_statement_change() {
        let theirs = json!({"Sid": "Tls", "Effect": "Deny", "Principal": "*", "Action": "s3:*"});
        let mut access = blocked(theirs.clone());
        access.block = access.lifted_block().unwrap();
        access.policy = access.mended_policy(&Stack::example(), Readers::Anyone);
        assert_eq!(access.block.as_ref().unwrap().block_public_acls, Some(true));
        assert_eq!(access.statements().next(), Some(Statement(&theirs)));
        assert_eq!(
            (access.lifted_block(), access.mended_policy(&Stack::example(), Readers::Anyone)),
            (Ok(None), None)
        );
    }

    #[test]
    fn only_an_unconditional_read_opens_a_document() {
        let allow = |action, condition: Value| {
            let mut statement = json!({"Effect": "Allow", "Principal": "*", "Action": action});
            statement.as_object_mut().unwrap().extend(condition.as_object().cloned().unwrap());
            lets_anyone_read(&Statement(&statement))
        };
        assert!(allow("s3:Get*", json!({})));
        assert!(allow("s3:*", json!({"Condition": {"Bool": {"aws:SecureTransport": "true"}}})));
        assert!(!allow("s3:GetObjectTagging", json!({})));
        assert!(!allow(
            "s3:*",
            json!({"Condition": {"IpAddress": {"aws:SourceIp": "192.0.2.0/24"}}})
        ));
    }
}
