//! The snippets that draw on Vault, on mint rules, or on all of an identity's parties.

use std::collections::BTreeMap;

use keywell_model::event::Access;
use keywell_model::manifest::KeySource;
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason};
use keywell_shared::party::Kind;
use keywell_shared::party::aws::{self, AwsOutputs, AwsSettings, RoleArn};
use keywell_shared::party::tailscale::{TailscaleOutputs, TailscaleSettings, has_scope};
use keywell_shared::party::vault::VaultOutputs;

use super::ci::{self, Job};
use super::identity::{Workload, choose};
use super::pods::{self, Trade};
use super::{Snippet, require_source};
use crate::base::{Error, Result};

/// Where a connection leads. Only `register` can tell.
pub trait Locate: AsyncFn(&Name) -> Result<Access> {}
impl<F: AsyncFn(&Name) -> Result<Access>> Locate for F {}

/// All that a client needs to log in to Vault, but for its token.
pub(super) struct Login {
    pub address: String,
    pub namespace: Option<String>,
    pub ca_pem: Option<String>,
    pub outputs: VaultOutputs,
}

impl Workload<'_> {
    pub async fn vault(&self, locate: impl Locate) -> Result<String> {
        let sources = [KeySource::Upload, KeySource::Url, KeySource::External];
        require_source(self.status, &sources, "signed by a cluster")?;
        let (identity, found) = self.only_at(Kind::Vault, self.identity)?;
        Ok(pods::vault(identity, &self.account(identity)?, &log_in(found, locate).await?))
    }

    pub async fn github_actions(&self, locate: impl Locate) -> Result<Snippet> {
        let mut warnings = Vec::new();
        let mut job = self.job(&[Kind::Aws, Kind::Vault, Kind::Tailscale], locate).await?;
        let found = self.at(Kind::Tailscale, job.identity)?;
        if let Some((connection, TailscaleOutputs { client_id, audience })) = found {
            let settings: TailscaleSettings = self.settings(job.identity, &connection)?;
            let tags = Vec::from_iter(settings.tags.unwrap_or_default()).join(",");
            if tags.is_empty()
                || !has_scope(&Vec::from_iter(settings.scopes.unwrap_or_default()), "auth_keys")
            {
                let message = "Tailscale's action joins the tailnet, which takes `tags` and the scope auth_keys";
                let problem = Problem::new(
                    Reason::InvalidManifest,
                    message,
                    "state those, or trade the token for the API in a step of your own",
                );
                if job.role.is_none() && job.vault.is_none() {
                    return Err(problem.into());
                }
                warnings.push(problem.about("left out"));
            } else {
                job.tailscale = Some([client_id, audience, tags]);
            }
        }
        Ok(Snippet { text: ci::github_actions(&job), warnings })
    }

    pub async fn hcp_terraform(&self, locate: impl Locate) -> Result<String> {
        Ok(ci::hcp_terraform(&self.job(&[Kind::Aws, Kind::Vault], locate).await?))
    }

    /// `audience` is the minted token's.
    pub fn sidecar(&self, mint_url: &str, image: &str, audience: Option<&str>) -> Result<String> {
        let (status, issuer) = (self.status, &self.status.name);
        require_source(status, &[KeySource::Kms], "minted")?;
        let account = self.account.ok_or_else(|| {
            Error::usage("whose token should be traded?", "pass --service-account NAMESPACE/NAME")
        })?;
        let mut role = None;
        if let Some(identity) = self.identity.filter(|_| audience.is_some()) {
            choose(status, self.identity, "any party", |_| Some(()))?;
            role = self.role(identity)?;
        } else if audience.is_none() {
            let found = self.only_at(Kind::Aws, self.identity);
            let (_, (_, outputs)) =
                found.map_err(|it| Error { problem: or_audience(it.problem), ..it })?;
            role = Some(self.role_of(outputs));
        }
        let audience = audience.or(role.as_ref().map(|it| &*it.audience)).unwrap_or_default();
        if !status.mint.values().any(|rule| rule.audiences.iter().any(|it| it == audience)) {
            let message = format!("no mint rule of {issuer} makes a token for {audience}");
            return Err(Error::failed(
                Reason::CannotMint,
                message,
                "add that to a rule's `audiences`",
            ));
        }
        let issuer_url = status.url.as_deref().unwrap_or_default();
        let trade = Trade { issuer, issuer_url, mint_url, audience, image };
        let role = role.as_ref().filter(|it| it.audience == audience);
        Ok(pods::sidecar(self.identity.unwrap_or(issuer), account, &trade, role))
    }

    /// `account` is the role's, if that is not the stack's.
    pub fn aws_trust(&self, account: Option<&str>) -> Result<Snippet> {
        let (status, issuer) = (self.status, &self.status.name);
        let (subjects, role) = match (self.account, self.identity) {
            (Some(account), None) => (vec![account.subject()], None),
            _ => {
                let subjects =
                    |it: &Name| Some(status.subjects_of(it).to_vec()).filter(|it| !it.is_empty());
                let (identity, mut subjects) =
                    choose(status, self.identity, "any party", subjects)?;
                if self.account.is_some() {
                    subjects = vec![self.account(identity)?.subject()];
                }
                (
                    subjects,
                    self.at::<AwsOutputs>(Kind::Aws, identity)?.map(|(at, _)| (identity, at)),
                )
            }
        };
        let settings = role
            .as_ref()
            .map(|(identity, at)| self.settings::<AwsSettings>(identity, at))
            .transpose()?;
        let providers = self.providers();
        let is_there = |arn: &String| account.is_some_and(|id| arn.contains(&format!("::{id}:")));
        let meant = role
            .map(|(_, at)| at)
            .or(self.connections.first().cloned())
            .unwrap_or(Kind::Aws.name());
        let found =
            providers.iter().find(|(_, arn)| is_there(arn)).or(providers.get_key_value(&meant));
        let (connection, provider) = found.ok_or_else(|| {
            let hint = "put `aws: {}` at the top of the manifest, and apply it";
            Error::failed(
                Reason::NotFound,
                format!("{issuer} has no IAM OIDC provider at {meant}"),
                hint,
            )
        })?;
        let known =
            self.manifest.and_then(|it| aws::audiences(it).remove(connection)).unwrap_or_default();
        let usual = known.get(aws::DEFAULT_AUDIENCE).or(known.first());
        let audience = settings.as_ref().map(AwsSettings::audience).or(usual.map(String::as_str));
        let audience = audience.unwrap_or(aws::DEFAULT_AUDIENCE);
        let mut parts = Vec::from_iter(provider.splitn(6, ':'));
        let mut warnings = Vec::new();
        if let Some((own, other)) =
            parts.get_mut(4).zip(account).filter(|(own, other)| *own != other)
        {
            *own = other;
            let message = format!("keywell makes no provider in the account {other}");
            let url = status.url.as_deref().unwrap_or_default();
            let hint = format!(
                "create an IAM OIDC provider there for {url}, with the audience {audience}"
            );
            warnings.push(Problem::new(Reason::NotFound, message, hint));
        }
        let claims = settings.as_ref().and_then(|it| it.claims.clone()).unwrap_or_default();
        let statement = aws::trust_statement(&parts.join(":"), &subjects, audience, &claims);
        Ok(Snippet { text: format!("{statement:#}\n"), warnings })
    }

    /// The ARN of the issuer's provider, at each connection where it has one.
    fn providers(&self) -> BTreeMap<Name, String> {
        let (status, url) = (self.status, self.status.url.as_deref().unwrap_or_default());
        let roles =
            status.outputs.keys().flat_map(|it| Kind::Aws.outputs::<AwsOutputs>(status, it));
        let of_roles = roles.filter_map(|(at, it)| {
            Some((at, it.role_arn.parse::<RoleArn>().ok()?.provider_arn(url)))
        });
        of_roles.chain(status.provider_arn.clone().map(|arn| (Kind::Aws.name(), arn))).collect()
    }

    async fn job(&self, parties: &[Kind], locate: impl Locate) -> Result<Job<'_>> {
        require_source(self.status, &[KeySource::External], "signed by a CI service")?;
        let has_one = |identity: &Name| {
            let mut kinds = self
                .status
                .outputs
                .get(identity)?
                .keys()
                .filter_map(|it| Kind::of(self.status, it));
            kinds.find(|kind| parties.contains(kind))
        };
        let (identity, _) =
            choose(self.status, self.identity, &format!("one of {}", join(parties)), has_one)?;
        let vault = match self.at(Kind::Vault, identity)? {
            Some(found) => Some(log_in(found, locate).await?),
            None => None,
        };
        Ok(Job { identity, role: self.role(identity)?, vault, tailscale: None })
    }
}

async fn log_in((connection, outputs): (Name, VaultOutputs), locate: impl Locate) -> Result<Login> {
    let Access { url, ca_pem, namespace, .. } = locate(&connection).await?;
    Ok(Login { address: url.trim_end_matches("/v1").to_owned(), namespace, ca_pem, outputs })
}

fn or_audience(problem: Problem) -> Problem {
    let hint = format!("{}; or pass --audience, for a token that is not for AWS", problem.hint);
    problem.with_hint(hint)
}
