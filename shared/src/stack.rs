//! What the template tells a function about its stack.

use crate::name::short_hash;
use crate::{Name, Problem, Reason, Result};

#[derive(Debug, Clone)]
pub(crate) struct Stack {
    pub name: String,
    pub partition: String,
    pub account: String,
    pub region: String,
    pub control_bucket: String,
    pub public_bucket: String,
    /// Has no trailing slash.
    pub base_url: String,
    pub manages_public_access: bool,
    /// Has no trailing slash.
    pub extra_parameter_prefix: Option<String>,
    pub role_boundary_arn: String,
    pub rotate_role_arn: String,
    pub register_role_arn: String,
    pub mint_role_arn: String,
}

impl Stack {
    pub(crate) fn from_env() -> Result<Self> {
        let optional = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let required = |name| {
            optional(name).ok_or_else(|| {
                let hint = "deploy the function with keywell's template";
                Problem::new(Reason::InvalidStack, format!("{name} is not set"), hint)
            })
        };
        let without_slash = |text: String| text.trim_end_matches('/').to_owned();
        Ok(Self {
            name: required("KEYWELL_NAME")?,
            partition: required("KEYWELL_PARTITION")?,
            account: required("KEYWELL_ACCOUNT")?,
            region: required("AWS_REGION")?,
            control_bucket: required("KEYWELL_CONTROL_BUCKET")?,
            public_bucket: required("KEYWELL_PUBLIC_BUCKET")?,
            base_url: without_slash(required("KEYWELL_BASE_URL")?),
            manages_public_access: required("KEYWELL_MANAGE_PUBLIC_ACCESS")? == "true",
            extra_parameter_prefix: optional("KEYWELL_EXTRA_PARAMETER_PREFIX").map(without_slash),
            role_boundary_arn: required("KEYWELL_ROLE_BOUNDARY_ARN")?,
            rotate_role_arn: required("KEYWELL_ROTATE_ROLE_ARN")?,
            register_role_arn: required("KEYWELL_REGISTER_ROLE_ARN")?,
            mint_role_arn: required("KEYWELL_MINT_ROLE_ARN")?,
        })
    }

    /// Marks what belongs to the stack as a whole. It is derived, never stored, so it outlives
    /// both the state and a reinstall.
    pub(crate) fn marker(&self) -> String {
        self.marker_for("")
    }

    /// Marks what belongs to one issuer.
    pub(crate) fn issuer_marker(&self, issuer: &Name) -> String {
        self.marker_for(issuer.as_str())
    }

    /// Marks what one issuer has at one party.
    pub(crate) fn connection_marker(&self, issuer: &Name, connection: &Name) -> String {
        self.marker_for(&format!("{issuer}/{connection}"))
    }

    /// Whether a manifest may choose this name for a parameter.
    pub(crate) fn allows_parameter(&self, name: &str) -> bool {
        let is_under =
            |prefix: &str| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('/'));
        self.extra_parameter_prefix.as_deref().is_some_and(is_under)
            && !is_under(&format!("/{}", self.name))
    }

    fn marker_for(&self, owner: &str) -> String {
        let Self { account, region, name, .. } = self;
        format!("keywell-{}", short_hash(&format!("{account}/{region}/{name}/{owner}"), 12))
    }

    pub(crate) fn iam_arn(&self, resource: &str) -> String {
        format!("arn:{}:iam::{}:{resource}", self.partition, self.account)
    }

    pub(crate) fn s3_arn(&self, resource: &str) -> String {
        format!("arn:{}:s3:::{resource}", self.partition)
    }

    pub(crate) fn parameter_arn(&self, name: &str) -> String {
        let Self { partition, region, account, .. } = self;
        format!("arn:{partition}:ssm:{region}:{account}:parameter{name}")
    }

    #[cfg(test)]
    pub(crate) fn example() -> Self {
        let iam = |resource| format!("arn:aws:iam::111122223333:{resource}");
        Self {
            name: "keywell".into(),
            partition: "aws".into(),
            account: "111122223333".into(),
            region: "eu-west-1".into(),
            control_bucket: "control".into(),
            public_bucket: "public".into(),
            base_url: "https://id.example".into(),
            manages_public_access: true,
            extra_parameter_prefix: Some("/lab".into()),
            role_boundary_arn: iam("policy/boundary"),
            rotate_role_arn: iam("role/rotate"),
            register_role_arn: iam("role/register"),
            mint_role_arn: iam("role/mint"),
        }
    }
}

/// The tag that holds a marker on IAM, KMS and SSM objects.
pub(crate) const MARKER_TAG: &str = "keywell:marker";
/// Holds the stack's name on signing keys and the stack's own resources. No workload may touch those.
pub(crate) const STACK_TAG: &str = "keywell:stack";
/// Holds the stack's name on the key of its secrets, which a workload needs for its own token.
pub(crate) const SECRETS_TAG: &str = "keywell:secrets";
