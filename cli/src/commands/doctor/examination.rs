//! The order of the links, and where the chain is given up.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::manifest::KeySource;

use super::aws::{self, RoleArn};
use super::check::{Check, Outcome, Report};
use super::claims;
use super::documents::Documents;
use super::grant::{Grant, Party};
use super::issuer::Issuer;
use super::login::{self, Api};
use super::token::Token;
use crate::context::Context;
use crate::error::Result;

pub(super) struct Examination<'a> {
    context: &'a Context,
    issuer: Option<&'a Issuer>,
    role: Option<&'a RoleArn>,
    /// By issuer URL.
    documents: BTreeMap<String, Documents>,
    report: Report,
}

impl<'a> Examination<'a> {
    pub(super) fn new(
        context: &'a Context,
        issuer: Option<&'a Issuer>,
        role: Option<&'a RoleArn>,
    ) -> Self {
        Self { context, issuer, role, documents: BTreeMap::new(), report: Report::default() }
    }

    /// Follows a token to the role that was named, or to these grants.
    pub(super) async fn follow(&mut self, token: &Token, grants: Vec<&Grant>) -> Result<()> {
        self.report.add(claims::judge(token, Timestamp::now()));
        if let Some(check) = self.signed_elsewhere(token) {
            self.note(check);
            return Ok(());
        }
        let (check, issuer) = claims::issuer(token, self.issuer_url());
        self.report.add(check);
        // No party gets past a wrong issuer, so its answer would only be noise.
        let Some(issuer) = issuer else {
            return Ok(());
        };
        self.check_documents(issuer, Some(token)).await?;

        if let Some(role) = self.role {
            let _progress = self.context.ui.progress("trying the role");
            self.report.add(aws::examine(self.context.aws().await?, role, token).await);
        }
        for grant in grants {
            self.report.add(grant.judge(token).into_iter().map(|check| check.within(grant)));
            self.report.add(
                self.issuer.into_iter().flat_map(|issuer| issuer.drift(Some(&grant.identity))),
            );
            if grant.takes_audience(token) {
                let checks = self.exchange(grant, token).await?;
                self.report.add(checks.into_iter().map(|check| check.within(grant)));
            }
        }
        Ok(())
    }

    pub(super) async fn without_token(&mut self) -> Result<()> {
        self.note(Check::warn(
            "token",
            "none was given, so no exchange is tried",
            "pass --context NAME or --token FILE",
        ));
        match self.issuer_url() {
            Some(url) => self.check_documents(url, None).await,
            None => Ok(()),
        }
    }

    pub(super) fn note(&mut self, check: Check) {
        self.report.add([check]);
    }

    pub(super) fn finish(mut self) -> Report {
        self.report.add(self.issuer.into_iter().flat_map(Issuer::judge));
        self.report
    }

    fn issuer_url(&self) -> Option<&'a str> {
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

    async fn check_documents(&mut self, issuer: &str, token: Option<&Token>) -> Result<()> {
        if !self.documents.contains_key(issuer) {
            let documents = Documents::fetch(self.context.http().await?, issuer).await;
            self.documents.insert(issuer.to_owned(), documents);
        }
        self.report.add(self.documents[issuer].judge(token));
        Ok(())
    }

    async fn exchange(&self, grant: &Grant, token: &Token) -> Result<Vec<Check>> {
        let _progress = self.context.ui.progress(&format!("trying {grant}"));
        let (http, stack) = (self.context.http().await?, self.context.stack().await?);
        let api = Api::locate(http, stack, &grant.connection);
        let outcome = match &grant.party {
            Party::Aws(role) => {
                return Ok(aws::examine(self.context.aws().await?, role, token).await);
            }
            Party::Tailscale { client_id } => {
                async { api.await?.tailscale(client_id, token).await }.await
            }
            Party::Vault { mount, role } => {
                async { api.await?.vault(mount, role, token).await }.await
            }
        };
        let untried = |problem| Check::of_problem(Outcome::Fail, login::NAME, &problem);
        Ok(vec![outcome.map_err(|problem| problem.about("not tried")).unwrap_or_else(untried)])
    }
}
