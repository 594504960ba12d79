//! `doctor` walks the chain from a token to a party. Each link's module observes first, and then
//! judges plain values.

mod address;
mod aws;
mod check;
mod claims;
mod difference;
mod documents;
mod examination;
mod fetch;
#[cfg(test)]
mod fixtures;
mod fresh;
mod grant;
mod issuer;
mod key_set;
mod login;
mod token;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use keywell_model::Name;
use keywell_model::manifest::KeySource;
use keywell_shared::party::aws::DEFAULT_AUDIENCE as AWS_AUDIENCE;
use secrecy::ExposeSecret;

use self::aws::RoleArn;
use self::check::Check;
use self::examination::Examination;
use self::grant::Grant;
use self::issuer::Issuer;
use self::token::Token;
use super::token::parse_service_account;
use crate::cluster::Cluster;
use crate::context::Context;
use crate::error::{Error, Exit, Result, suggest};
use crate::files;

const EXAMPLES: &str = "\
Examples:
  keywell doctor home --context home            # every identity, with fresh tokens
  keywell doctor home --token token.jwt         # the identity that this token is for
  keywell doctor --token token.jwt              # any issuer; no stack, no AWS credentials
  keywell doctor --token token.jwt --role-arn arn:aws:iam::111122223333:role/web";

/// Find out why a token is refused
///
/// Checks the token, the issuer's documents, the key and the signature as a verifier would. For a
/// keywell issuer or a role it goes on to the trust, and makes a real exchange. The token is never
/// printed, and is sent only to the party that it is meant for.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A keywell issuer; leave it out to check a token of any issuer
    // Not a `Name`, so that a token's file in this place gets a hint.
    issuer: Option<String>,
    /// Read the token from a file; - or a pipe for stdin
    #[arg(long, value_name = "FILE", conflicts_with_all = ["context", "service_account", "audience"])]
    token: Option<PathBuf>,
    /// Get fresh tokens from this kubeconfig context's cluster
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The service account to get a token for [default: each identity's own]
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "context")]
    #[arg(value_parser = parse_service_account)]
    service_account: Option<(String, String)>,
    /// That token's audience [default: the party's, or sts.amazonaws.com]
    #[arg(long, requires = "service_account")]
    audience: Option<String>,
    /// Check only this identity
    #[arg(long, value_name = "NAME", requires = "issuer")]
    identity: Option<Name>,
    /// Check only this connection, such as aws, tailscale or vault
    #[arg(long, value_name = "NAME", requires = "issuer")]
    connection: Option<Name>,
    /// Check the token against this IAM role, whoever made it
    #[arg(long, value_name = "ARN", conflicts_with_all = ["identity", "connection"])]
    role_arn: Option<RoleArn>,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let name = args.issuer.as_deref().map(str::parse::<Name>).transpose();
    let name = name.map_err(|problem| {
        Error::usage(problem.message, "name an issuer, or give a file with --token")
    })?;
    let given = args.given_token()?;
    let issuer = match &name {
        Some(name) => {
            let _progress = context.ui.progress("reading the issuer and its parties");
            Some(Issuer::observe(context.stack().await?, name, args.identity.as_ref()).await?)
        }
        None => None,
    };
    let grants =
        issuer.as_ref().map(|issuer| args.chosen_grants(issuer)).transpose()?.unwrap_or_default();

    let mut examination = Examination::new(context, issuer.as_ref(), args.role_arn.as_ref());
    match (given, &args.context) {
        (Some(Ok(token)), _) => {
            examination.follow(&token, Grant::meant_for(&grants, &token)).await?
        }
        (Some(Err(check)), _) => examination.note(check),
        (None, Some(cluster)) => {
            from_cluster(&mut examination, args, &Cluster::open(cluster).await?, &grants).await?
        }
        (None, None) => examination.without_token().await?,
    }
    let report = examination.finish();
    context.ui.show(&report, &report.text())?;
    Ok(report.exit())
}

async fn from_cluster(
    examination: &mut Examination<'_>,
    args: &Args,
    cluster: &Cluster,
    grants: &[Grant],
) -> Result<()> {
    let mut has_followed = false;
    for grant in args.grants_of_account(grants) {
        let audience = args.audience.as_ref().unwrap_or(&grant.audience);
        let token = match &args.service_account {
            Some((namespace, name)) => fresh::for_account(cluster, namespace, name, audience).await,
            None => fresh::for_subject(cluster, &grant.subject, audience).await,
        };
        has_followed |= token.is_ok();
        match token {
            Ok(token) => examination.follow(&token, vec![grant]).await?,
            Err(check) => examination.note(check.within(&grant.identity)),
        }
    }
    if has_followed {
        return Ok(());
    }
    // Before any workload is installed, any token still shows the issuer and the signing key.
    let account = args.service_account.as_ref();
    let (namespace, name) =
        account.map_or(("default", "default"), |(namespace, name)| (namespace, name));
    let audience = args.audience.as_deref().unwrap_or(AWS_AUDIENCE);
    match fresh::for_account(cluster, namespace, name, audience).await {
        Ok(token) => examination.follow(&token, Vec::new()).await?,
        Err(check) if grants.is_empty() => examination.note(check),
        Err(_) => {}
    }
    Ok(())
}

impl Args {
    /// The token from a file or stdin. `None` means that it is to come from a cluster, or that
    /// an issuer is checked without one.
    fn given_token(&self) -> Result<Option<Result<Token, Check>>> {
        if self.context.is_some() {
            if self.role_arn.is_some() && self.service_account.is_none() {
                return Err(Error::usage(
                    "whose token should be tried on the role?",
                    "pass --service-account",
                ));
            }
            return Ok(None);
        }
        let input = match self.token.as_deref() {
            Some(path) if files::is_stdin(path) && io::stdin().is_terminal() => {
                files::read_secret(path, "token")?.expose_secret().into()
            }
            Some(path) => files::read(path)?,
            None if io::stdin().is_terminal() => Vec::new(),
            None => files::read_pipe().map_err(|problem| {
                Error::usage(
                    problem.message,
                    "pass `--token -` to wait, or redirect it from /dev/null",
                )
            })?,
        };
        if self.token.is_some() || !input.trim_ascii().is_empty() {
            return Ok(Some(Token::parse(input)));
        }
        if self.issuer.is_some() && self.role_arn.is_none() {
            return Ok(None);
        }
        Err(Error::usage(
            "there is no token to check",
            "pass --token FILE or --context NAME, or pipe a token in",
        ))
    }

    fn chosen_grants(&self, issuer: &Issuer) -> Result<Vec<Grant>> {
        let status = &issuer.status;
        if self.context.is_some() && status.key_source == Some(KeySource::Kms) {
            let message = format!("KMS signs the tokens of {}, not a cluster", status.name);
            return Err(Error::usage(message, "pipe the output of `keywell token` in"));
        }
        let unknown = |what: &str, name: &Name, known: Vec<&Name>| {
            let hint =
                suggest(name.as_str(), known).unwrap_or_else(|| "see `keywell status`".to_owned());
            Error::usage(format!("{} has no {what} `{name}`", status.name), hint)
        };
        let mut grants = issuer.grants.clone();
        if let Some(identity) = &self.identity {
            if !status.subjects.contains_key(identity) {
                return Err(unknown("identity", identity, status.subjects.keys().collect()));
            }
            grants.retain(|grant| grant.identity == *identity);
        }
        if let Some(connection) = &self.connection {
            if !grants.iter().any(|grant| grant.connection == *connection) {
                let known = grants.iter().map(|grant| &grant.connection).collect();
                return Err(unknown("token exchange registered at", connection, known));
            }
            grants.retain(|grant| grant.connection == *connection);
        }
        grants.retain(|_| self.role_arn.is_none());
        Ok(grants)
    }

    /// With `--service-account`, the grants of the identity that it belongs to.
    fn grants_of_account<'a>(&self, grants: &'a [Grant]) -> Vec<&'a Grant> {
        let Some((namespace, name)) = &self.service_account else {
            return grants.iter().collect();
        };
        let subject = format!("system:serviceaccount:{namespace}:{name}");
        let least = grants.iter().map(|grant| grant.gap_to(&subject)).min();
        grants.iter().filter(|grant| Some(grant.gap_to(&subject)) == least).collect()
    }
}
