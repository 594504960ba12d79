//! The order of the links, and where the chain is given up.

use std::collections::BTreeMap;

use aws_config::SdkConfig;
use jiff::Timestamp;
use keywell_model::event::Access;
use keywell_model::manifest::KeySource;
use keywell_model::{Name, Problem};
use keywell_shared::io::http::Http;
use keywell_shared::party::Caller;
use keywell_shared::party::aws::DEFAULT_AUDIENCE;

use super::aws::{self, RoleArn};
use super::check::{Check, Report};
use super::documents::Documents;
use super::grant::Grant;
use super::observed::Observed;
use super::token::Token;
use super::{claims, fresh};
use crate::base::{Progress, Result, ServiceAccount, ServiceAccounts, Waiting};

/// What an examination asks for only once a token has come that far.
pub trait Outside {
    fn aws_config(&self) -> impl Future<Output = Result<&SdkConfig>>;
    /// Where a connection leads.
    fn access(&self, connection: &Name) -> impl Future<Output = Result<Access, Problem>>;
}

pub struct Examination<'a, O> {
    pub http: &'a Http,
    pub outside: &'a O,
    pub progress: &'a dyn Progress,
    /// `None` for a token of any issuer.
    pub issuer: Option<&'a Observed>,
    /// A role to try tokens on, instead of the issuer's grants.
    pub role: Option<&'a RoleArn>,
}

#[derive(Default)]
struct Findings {
    report: Report,
    /// By issuer URL.
    documents: BTreeMap<String, Documents>,
}

impl<O: Outside> Examination<'_, O> {
    /// Follows whatever the user saved or pasted.
    pub async fn of_token(&self, input: &[u8]) -> Result<Report> {
        let mut found = Findings::default();
        match Token::parse(input) {
            Ok(token) => {
                self.follow(&mut found, &token, &Grant::meant_for(self.grants(), &token)).await?;
            }
            Err(check) => found.report.add([check]),
        }
        Ok(self.finish(found.report))
    }

    /// Follows a fresh token for each grant: of `account` if one is named, or else of its own.
    pub async fn of_cluster(
        &self,
        cluster: &impl ServiceAccounts,
        account: Option<&ServiceAccount>,
        audience: Option<&str>,
    ) -> Result<Report> {
        let (mut found, mut has_followed) = (Findings::default(), false);
        for grant in Grant::of_account(self.grants(), account) {
            let audience = audience.unwrap_or(&grant.audience);
            let token = match account {
                Some(account) => fresh::for_account(cluster, account, audience).await,
                None => fresh::for_subject(cluster, &grant.subject, audience).await,
            };
            has_followed |= token.is_ok();
            match token {
                Ok(token) => self.follow(&mut found, &token, &[grant]).await?,
                Err(check) => found.report.add([check.within(&grant.identity)]),
            }
        }
        if !has_followed {
            // Before any workload is installed, any token still shows the issuer and the signing key.
            let account = account.cloned().unwrap_or(ServiceAccount::new("default", "default"));
            match fresh::for_account(cluster, &account, audience.unwrap_or(DEFAULT_AUDIENCE)).await
            {
                Ok(token) => self.follow(&mut found, &token, &[]).await?,
                Err(check) if self.grants().is_empty() => found.report.add([check]),
                Err(_) => {}
            }
        }
        Ok(self.finish(found.report))
    }

    pub async fn without_token(&self) -> Report {
        let mut report = Report::default();
        let hint = "pass --context NAME or --token FILE";
        report.add([Check::warn("token", "none was given, so no exchange is tried", hint)]);
        if let Some(url) = self.issuer_url() {
            report.add(Documents::fetch(self.http, url).await.judge(None));
        }
        self.finish(report)
    }

    /// Follows a token to the role that was named, or to these grants.
    async fn follow(&self, found: &mut Findings, token: &Token, grants: &[&Grant]) -> Result<()> {
        let Findings { report, documents } = found;
        report.add(claims::judge(token, Timestamp::now()));
        if let Some(check) = self.signed_elsewhere(token) {
            report.add([check]);
            return Ok(());
        }
        let (check, url) = claims::issuer(token, self.issuer_url());
        report.add(check);
        // No party gets past a wrong issuer, so its answer would only be noise.
        let Some(url) = url else {
            return Ok(());
        };
        if !documents.contains_key(url) {
            documents.insert(url.to_owned(), Documents::fetch(self.http, url).await);
        }
        report.add(documents[url].judge(Some(token)));

        if let Some(role) = self.role {
            let _waiting = Waiting::start(self.progress, "trying the role");
            report
                .add(aws::examine(self.http, self.outside.aws_config().await?, role, token).await);
        }
        for grant in grants {
            report.add(grant.judge(token).into_iter().map(|check| check.within(grant)));
            report.add(self.issuer.iter().flat_map(|issuer| issuer.drift(Some(&grant.identity))));
            if grant.takes_audience(token) {
                let checks = self.exchange(grant, token).await?;
                report.add(checks.into_iter().map(|check| check.within(grant)));
            }
        }
        Ok(())
    }

    fn finish(&self, mut report: Report) -> Report {
        report.add(self.issuer.into_iter().flat_map(Observed::judge));
        report
    }

    fn grants(&self) -> &[Grant] {
        match (self.issuer, self.role) {
            (Some(issuer), None) => &issuer.grants,
            _ => &[],
        }
    }

    fn issuer_url(&self) -> Option<&str> {
        self.issuer?.status.url.as_deref()
    }

    /// A wrong `iss` that no API server flag mends, since no cluster of the user's signs.
    fn signed_elsewhere(&self, token: &Token) -> Option<Check> {
        let hint = match self.issuer?.status.key_source? {
            KeySource::Upload | KeySource::Url => return None,
            KeySource::Kms => {
                "KMS signs for this issuer: trade the token first, with `keywell token`"
            }
            KeySource::External => {
                "set `keys.issuer` to the token's issuer, or give a token of that one"
            }
        };
        claims::other_issuer(token, self.issuer_url()?, hint)
    }

    async fn exchange(&self, grant: &Grant, token: &Token) -> Result<Vec<Check>> {
        let _waiting = Waiting::start(self.progress, &format!("trying {grant}"));
        let (http, sdk) = (self.http, self.outside.aws_config().await?);
        if let Some(role) = &grant.role {
            return Ok(aws::examine(http, sdk, role, token).await);
        }
        let answer = async {
            let access = &self.outside.access(&grant.connection).await?;
            let caller = Caller { http, sdk, access };
            grant.party.exchange(&caller, &grant.outputs, token.secret()).await
        };
        Ok(vec![Check::of_exchange(answer.await)])
    }
}
