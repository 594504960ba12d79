use std::path::PathBuf;

use clap::ArgGroup;
use keywell_model::{Name, Problem, Reason};
use keywell_shared::io::http::{Method, Repeat, check_private_channel};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::cluster::Cluster;
use crate::context::Context;
use crate::error::{Error, Exit, Result};
use crate::files;
use crate::ui::Text;

const EXAMPLES: &str = "\
Examples:
  keywell token stable --context home --service-account crossplane-system/provider-aws
  keywell token stable --token /var/run/secrets/keywell/token --audience sts.amazonaws.com
  keywell token stable --token - --mint-url https://example.lambda-url.eu-west-1.on.aws/";

/// Trade a token for one that a KMS issuer signs, and print it
///
/// This is RFC 8693 token exchange at the stack's `MintUrl`. The audience of the token that you
/// give must be the URL of the minting issuer.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, group(ArgGroup::new("proof").required(true)))]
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
    #[arg(value_parser = parse_service_account)]
    service_account: Option<(String, String)>,
    /// The new token's audience, if the rule allows several
    #[arg(long)]
    audience: Option<String>,
    /// The stack's `MintUrl`; with it, no AWS credentials are needed
    #[arg(long, value_name = "URL", conflicts_with = "context")]
    mint_url: Option<String>,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let mint_url = match &args.mint_url {
        Some(url) => url,
        None => context.stack().await?.mint_url.as_ref().ok_or_else(|| {
            let hint = "deploy it again with the parameter EnableMint=true";
            Error::failed(Reason::InvalidStack, "the stack has no mint function", hint)
        })?,
    };
    check_private_channel(mint_url)?;
    let proof = proof(context, args).await?;

    let mut form = vec![
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
        ("subject_token", proof.expose_secret()),
    ];
    form.extend(args.audience.as_deref().map(|audience| ("audience", audience)));
    let url = format!("{}/{}/token", mint_url.trim_end_matches('/'), args.issuer);
    let http = context.http().await?;
    let reply = http.send(http.request(Method::POST, &url).form(&form), Repeat::Safe).await?;

    let body: Value = reply.json().unwrap_or_default();
    let token = body["access_token"].as_str().filter(|_| reply.status.is_success());
    let token = token.ok_or_else(|| refusal(&args.issuer, reply.status.as_u16(), &body))?;
    context.ui.show(&body, &Text::from_iter([token]))?;
    Ok(Exit::Fine)
}

async fn proof(context: &Context, args: &Args) -> Result<SecretString> {
    let Some((cluster, (namespace, account))) =
        args.context.as_ref().zip(args.service_account.as_ref())
    else {
        return Ok(files::read_secret(args.token.as_deref().unwrap_or("-".as_ref()), "token")?);
    };
    let issuer = &args.issuer;
    let audience = context.stack().await?.status(issuer).await?.url.ok_or_else(|| {
        let hint = format!("`keywell status {issuer}` says why");
        Error::failed(Reason::NoManifest, format!("{issuer} has no URL yet"), hint)
    })?;
    Ok(Cluster::open(cluster).await?.token(namespace, account, &audience).await?)
}

fn refusal(issuer: &Name, status: u16, body: &Value) -> Error {
    let said: Vec<_> =
        ["error", "error_description"].iter().filter_map(|&m| body[m].as_str()).collect();
    let said = if said.is_empty() { format!("HTTP {status}") } else { said.join(": ") };
    let message = format!("mint gave no token: {said}");
    if status == 503 {
        let hint = format!("`keywell keys list {issuer}` shows when a key starts to sign");
        return Error::not_ready(Problem::new(Reason::Unavailable, message, hint));
    }
    let hint = match body["error"].as_str() {
        Some("invalid_target") => "pass --audience with one of the rule's `audiences`".to_owned(),
        _ => format!(
            "the token must be unexpired, have the URL of {issuer} as its audience, and match a \
             `mint` rule; the function's log has the cause"
        ),
    };
    Error::failed(Reason::Refused, message, hint)
}

pub(super) fn parse_service_account(text: &str) -> Result<(String, String), &'static str> {
    let halves =
        text.split_once('/').filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty());
    halves
        .map(|(namespace, name)| (namespace.to_owned(), name.to_owned()))
        .ok_or("write it as NAMESPACE/NAME")
}
