//! What the template tells a function about its stack.

pub mod layout;

use crate::Name;
use crate::hash::short_hash;

/// The three reconcilers, in the order in which an upload goes through them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum StageName {
    Rotate,
    Publish,
    Register,
}

impl StageName {
    /// Where the stage records its last sweep.
    pub fn sweep_key(self) -> String {
        format!("state/sweeps/{self}.json")
    }
}

#[derive(Debug, Clone)]
pub struct Stack {
    pub name: String,
    pub partition: String,
    pub account: String,
    pub region: String,
    /// What ends the names of AWS's hosts in the partition.
    pub url_suffix: String,
    pub control_bucket: String,
    pub public_bucket: String,
    /// Has no trailing slash.
    pub base_url: String,
    pub manages_public_access: bool,
    /// That of the stack's own CloudFront distribution.
    pub distribution_arn: Option<String>,
    pub has_mint: bool,
    /// Has no trailing slash.
    pub extra_parameter_prefix: Option<String>,
    pub role_boundary_arn: String,
    pub rotate_role_arn: String,
    pub register_role_arn: String,
    pub mint_role_arn: String,
}

impl Stack {
    /// Marks what belongs to the stack as a whole. It is derived, never stored, so it outlives
    /// both the state and a reinstall.
    pub fn marker(&self) -> String {
        self.marker_for("")
    }

    /// Marks what belongs to one issuer.
    pub fn issuer_marker(&self, issuer: &Name) -> String {
        self.marker_for(issuer.as_str())
    }

    /// Marks what one issuer has at one party.
    pub fn connection_marker(&self, issuer: &Name, connection: &Name) -> String {
        self.marker_for(&format!("{issuer}/{connection}"))
    }

    /// Whether a manifest may choose this name for a parameter.
    pub fn allows_parameter(&self, name: &str) -> bool {
        let is_under =
            |prefix: &str| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('/'));
        self.extra_parameter_prefix.as_deref().is_some_and(is_under)
            && !is_under(&format!("/{}", self.name))
    }

    fn marker_for(&self, owner: &str) -> String {
        let Self { account, region, name, .. } = self;
        format!("keywell-{}", short_hash(&format!("{account}/{region}/{name}/{owner}"), 12))
    }

    pub fn iam_arn(&self, resource: &str) -> String {
        format!("arn:{}:iam::{}:{resource}", self.partition, self.account)
    }

    pub fn s3_arn(&self, resource: &str) -> String {
        format!("arn:{}:s3:::{resource}", self.partition)
    }

    pub fn parameter_arn(&self, name: &str) -> String {
        let Self { partition, region, account, .. } = self;
        format!("arn:{partition}:ssm:{region}:{account}:parameter{name}")
    }

    /// Patterns for the ARNs of all connections, and of all key sources.
    pub fn connection_arns(&self) -> [String; 2] {
        [layout::connections_path(&self.name), layout::key_sources_path(&self.name)]
            .map(|path| self.parameter_arn(&format!("{path}/*")))
    }
}

/// The tag that holds a marker on IAM, KMS and SSM objects.
pub const MARKER_TAG: &str = "keywell:marker";
/// Holds the stack's name on signing keys and the stack's own resources. No workload may touch those.
pub const STACK_TAG: &str = "keywell:stack";
/// Holds the stack's name on the key of its secrets, which a workload needs for its own token.
pub const SECRETS_TAG: &str = "keywell:secrets";
/// The condition key under which SSM tells KMS which parameter it is for.
pub const PARAMETER_CONTEXT: &str = "kms:EncryptionContext:PARAMETER_ARN";
