//! The flags for IAM Roles Anywhere.

use std::path::PathBuf;

use keywell::base::{Error, Result};
use keywell::client::SignIn;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Sign-in to IAM Roles Anywhere, in place of AWS credentials")]
pub(crate) struct SignInArgs {
    /// From node.yaml's stack, whose output SignInFlags has all three
    #[arg(long, value_name = "ARN", value_parser = arn("rolesanywhere", "trust-anchor/"))]
    #[arg(requires_all = ["profile_arn", "role_arn"])]
    trust_anchor_arn: Option<String>,
    /// Its profile
    #[arg(long, value_name = "ARN", value_parser = arn("rolesanywhere", "profile/"))]
    #[arg(requires = "trust_anchor_arn")]
    profile_arn: Option<String>,
    /// Its role
    #[arg(long, value_name = "ARN", value_parser = arn("iam", "role/"), requires = "trust_anchor_arn")]
    role_arn: Option<String>,
    /// The certificate of the trust anchor's CA
    #[arg(long, value_name = "FILE", value_parser = absolute, requires_all = ["trust_anchor_arn", "ca_key"])]
    ca_cert: Option<PathBuf>,
    /// Its key, which signs a ten-minute certificate for each session
    #[arg(long, value_name = "FILE", value_parser = absolute, requires = "ca_cert")]
    ca_key: Option<PathBuf>,
}

impl SignInArgs {
    /// `usual` is the CA's certificate and key if no flag names them.
    pub(crate) fn read(&self, usual: Option<(PathBuf, PathBuf)>) -> Result<Option<SignIn>> {
        let arns =
            self.trust_anchor_arn.clone().zip(self.profile_arn.clone()).zip(self.role_arn.clone());
        let Some(((trust_anchor_arn, profile_arn), role_arn)) = arns else { return Ok(None) };
        let (ca_cert, ca_key) =
            self.ca_cert.clone().zip(self.ca_key.clone()).or(usual).ok_or_else(|| {
                Error::usage("which CA does the trust anchor hold?", "pass --ca-cert and --ca-key")
            })?;
        Ok(Some(SignIn { trust_anchor_arn, profile_arn, role_arn, ca_cert, ca_key }))
    }
}

/// A timer runs in another folder.
pub(crate) fn absolute(path: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(path)
}

/// The Region in it becomes part of a host name.
fn arn(
    service: &'static str,
    kind: &'static str,
) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| match Vec::from_iter(text.trim().splitn(6, ':'))[..] {
        ["arn", _, found, region, _, resource]
            if found == service
                && resource.starts_with(kind)
                && region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') =>
        {
            Ok(text.trim().to_owned())
        }
        _ => Err(format!("it should look like arn:aws:{service}:…:{kind}…")),
    }
}
