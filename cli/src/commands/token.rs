use std::path::PathBuf;

use clap::ArgGroup;
use keywell::base::{Error, Result, ServiceAccount, ServiceAccounts};
use keywell::client::mint;
use keywell::cluster::Cluster;
use keywell_model::{Name, Reason};
use keywell_shared::io::http::check_private_channel;
use secrecy::SecretString;

use super::common::{Context, files};

/// Trade a token for one that a KMS issuer signs, and print it
///
/// This is RFC 8693 token exchange at the stack's `MintUrl`. The audience of the token that you
/// give must be the URL of the minting issuer.
#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("proof").required(true)))]
#[command(after_help = "\
Examples:
  keywell token stable --context home --service-account crossplane-system/provider-aws
  keywell token stable --token /var/run/secrets/keywell/token --audience sts.amazonaws.com
  keywell token stable --token - --mint-url https://example.lambda-url.eu-west-1.on.aws/")]
pub(crate) struct Args {
    /// The issuer whose `mint` rules apply
    issuer: Name,
    /// Read the token to trade from a file, or - for stdin
    #[arg(long, value_name = "FILE", group = "proof")]
    token: Option<PathBuf>,
    /// Get a fresh token from this kubeconfig context's cluster
    #[arg(long, value_name = "NAME", group = "proof", requires = "service_account")]
    context: Option<String>,
    /// The service account to get that token for
    #[arg(long, value_name = "NAMESPACE/NAME", conflicts_with = "token")]
    service_account: Option<ServiceAccount>,
    /// The new token's audience, if the rule allows several
    #[arg(long)]
    audience: Option<String>,
    /// The stack's `MintUrl`; with it, no AWS credentials are needed
    #[arg(long, value_name = "URL", conflicts_with = "context")]
    mint_url: Option<String>,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<()> {
    let mint_url = match &args.mint_url {
        Some(url) => url,
        None => context.stack().await?.mint_url.as_ref().ok_or_else(|| {
            let hint = "deploy it again with the parameter EnableMint=true";
            Error::failed(Reason::InvalidStack, "the stack has no mint function", hint)
        })?,
    };
    // A wrong address should show before the user goes to find a token.
    check_private_channel(mint_url)?;
    let (proof, http) = (proof(context, args).await?, context.http().await?);
    let reply = mint(http, mint_url, &args.issuer, &proof, args.audience.as_deref()).await?;
    context.ui.show(&reply, reply["access_token"].as_str().unwrap_or_default())
}

async fn proof(context: &Context, args: &Args) -> Result<SecretString> {
    let (Some(cluster), Some(account)) = (&args.context, &args.service_account) else {
        return Ok(files::read_secret(
            args.token.as_deref().unwrap_or(files::STDIN.as_ref()),
            "token",
        )?);
    };
    let issuer = &args.issuer;
    let audience = context.issuer(issuer).await?.status().await?.url.ok_or_else(|| {
        let hint = format!("`keywell status {issuer}` says why");
        Error::failed(Reason::NoManifest, format!("{issuer} has no URL yet"), hint)
    })?;
    Ok(Cluster::open(cluster).await?.token(account, &audience).await?)
}
