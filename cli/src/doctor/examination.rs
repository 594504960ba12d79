//! The order of the links, and where the chain is given up.

use std::collections::BTreeMap;

use aws_config::SdkConfig;
use jiff::Timestamp;
use keywell_model::event::Access;
use keywell_model::manifest::KeySource;
use keywell_model::{Name, Problem};
use keywell_shared::io::http::Http;
use keywell_shared::party::aws::{DEFAULT_AUDIENCE, RoleArn};
use keywell_shared::party::{Caller, Kind};
use secrecy::SecretString;

use super::aws;
use super::check::{Check, EXCHANGE, Outcome, Report};
use super::documents::Documents;
use super::grant::Grant;
use super::mint::Rules;
use super::observed::Observed;
use super::token::Token;
use super::{claims, fresh, pods};
use crate::base::{Progress, Result, ServiceAccount, ServiceAccounts, Waiting};

/// What an examination asks for only once a token has come that far.
pub trait Outside {
    fn aws_config(&self) -> impl Future<Output = Result<&SdkConfig>>;
    /// Where a connection leads.
    fn access(&self, connection: &Name) -> impl Future<Output = Result<Access, Problem>>;

    /// Has the issuer's `mint` trade a token, and drops what it gives.
    fn trade(
        &self,
        issuer: &Name,
        token: &SecretString,
        audience: Option<&str>,
    ) -> impl Future<Output = Result<()>>;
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
    /// `audience` is the one to ask `mint` for.
    pub async fn of_token(&self, input: &[u8], audience: Option<&str>) -> Result<Report> {
        let mut found = Findings::default();
        match Token::parse(input) {
            Ok(token)
                if let Some(issuer) = self.issuer
                    && let Some(rules) = issuer.mint_rules(&token) =>
            {
                found
                    .report
                    .add(self.follow_to_mint(&issuer.status.name, &rules, &token, audience).await);
            }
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
                Ok(token) => {
                    self.follow(&mut found, &token, &[grant]).await?;
                    let checks = pods::examine(cluster, grant, account).await;
                    found.report.add(checks.into_iter().map(|it| it.within(&grant.identity)));
                }
                Err(check) => found.report.add([check.within(&grant.identity)]),
            }
        }
        if !has_followed {
            // Before any workload is installed, any token still shows the issuer and the signing key.
            let account = account.cloned().unwrap_or(ServiceAccount::new("default", "default"));
            match fresh::for_account(cluster, &account, audience.unwrap_or(DEFAULT_AUDIENCE)).await
            {
                Ok(token) => self.follow(&mut found, &token, &[]).await?,
                // With no token at all, the report must not pass for a sound one.
                Err(Check { outcome: Outcome::Skip, message, hint, .. }) => {
                    found.report.add([Check::fail("context", message, hint)]);
                }
                Err(check) if self.grants().is_empty() => found.report.add([check]),
                Err(_) => {}
            }
        }
        Ok(self.finish(found.report))
    }

    pub async fn without_token(&self) -> Report {
        let mut report = Report::default();
        let hint = "pass --context NAME or --token FILE";
        report.add([Check::skip("token", "none was given, so no exchange is tried", hint)]);
        if let Some(url) = self.issuer_url() {
            let parties = Vec::from_iter(self.grants().iter().map(|grant| (grant.party, false)));
            let checks = Documents::fetch(self.http, url).await.judge(None);
            report.add(checks.into_iter().map(|check| check.weigh(&parties)));
        }
        self.finish(report)
    }

    /// Only an issuer that a rule names is fetched from, as `mint` has it.
    async fn follow_to_mint(
        &self,
        issuer: &Name,
        rules: &Rules<'_>,
        token: &Token,
        audience: Option<&str>,
    ) -> Vec<Check> {
        let mut checks = claims::judge(token, Timestamp::now());
        if let Some(url) = token.text("iss").filter(|_| !rules.signers(token).is_empty()) {
            checks.extend(Documents::fetch(self.http, url).await.judge(Some(token)));
        }
        // What only one party minds, `mint` does not.
        let mut checks = Vec::from_iter(checks.into_iter().map(|check| check.weigh(&[])));
        checks.extend(rules.judge(token, audience));
        if rules.is_meant_for(token) {
            let hint = if checks.iter().all(Check::is_ok) {
                "`keywell status`, of this issuer and of the token's, shows if its key is revoked or its subject suspended"
            } else {
                "mend the checks above"
            };
            let next = "`mint` gave a token; pipe `keywell token` in here to follow that one";
            checks.push(match self.outside.trade(issuer, token.secret(), audience).await {
                Ok(()) => Check::pass(EXCHANGE, next),
                Err(error) => Check::fail(EXCHANGE, error.problem.message, hint),
            });
        }
        checks
    }

    /// Follows a token to the role that was named, or to these grants.
    async fn follow(&self, found: &mut Findings, token: &Token, grants: &[&Grant]) -> Result<()> {
        let Findings { report, documents } = found;
        let mut checks = claims::judge(token, Timestamp::now());
        let (check, url) = match self.signed_elsewhere(token) {
            Some(check) => (Some(check), None),
            None => claims::issuer(token, self.issuer_url()),
        };
        checks.extend(check);
        // Each party that the token is for, and whether it has taken the token.
        let mut parties = Vec::new();
        // No party gets past a wrong issuer, so its answer would only be noise.
        if let Some(url) = url {
            if !documents.contains_key(url) {
                documents.insert(url.to_owned(), Documents::fetch(self.http, url).await);
            }
            let documents = &documents[url];
            let revoked = self.issuer.and_then(|issuer| issuer.revoked_key(token));
            let others = documents.judge(Some(token)).into_iter();
            checks.extend(
                others.filter(|check| revoked.as_ref().is_none_or(|it| it.name != check.name)),
            );
            checks.extend(revoked);

            if let Some(role) = self.role {
                let _waiting = Waiting::start(self.progress, "trying the role");
                let sdk = self.outside.aws_config().await?;
                let tried = aws::examine(self.http, sdk, role, token, documents).await;
                parties.push((Kind::Aws, tried.iter().any(Check::is_acceptance)));
                checks.extend(tried);
            }
            for grant in grants {
                let suspension = self.issuer.and_then(|issuer| issuer.suspension(&grant.identity));
                checks.extend(suspension.map(|check| check.within(&grant.identity)));
                checks.extend(grant.judge(token).into_iter().map(|check| check.within(grant)));
                checks.extend(
                    self.issuer.iter().flat_map(|issuer| issuer.drift(Some(&grant.identity))),
                );
                let tried = self.exchange(grant, token, documents).await?;
                parties.push((grant.party, tried.iter().any(Check::is_acceptance)));
                checks.extend(tried.into_iter().map(|check| check.within(grant)));
            }
        }
        if parties.is_empty() && token.texts("aud").contains(&DEFAULT_AUDIENCE) {
            parties.push((Kind::Aws, false));
        }
        if url.is_some() && grants.is_empty() && self.role.is_none() {
            let why = "whether a party takes the token; that needs an identity, or --role-arn";
            checks.push(Check::skip(EXCHANGE, why, ""));
        }
        report.add(checks.into_iter().map(|check| check.weigh(&parties)));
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

    /// A token is sent only to a party that it is meant for.
    async fn exchange(
        &self,
        grant: &Grant,
        token: &Token,
        documents: &Documents,
    ) -> Result<Vec<Check>> {
        if !grant.takes_audience(token) {
            return Ok(Vec::new());
        }
        let _waiting = Waiting::start(self.progress, &format!("trying {grant}"));
        let (http, sdk) = (self.http, self.outside.aws_config().await?);
        if let Some(role) = &grant.role {
            return Ok(aws::examine(http, sdk, role, token, documents).await);
        }
        let access = &match self.outside.access(&grant.connection).await {
            Ok(access) => access,
            // The party may be down, and then it is so for the workload too.
            Err(problem) if problem.reason.is_transient() => {
                let problem = problem.about("not tried");
                return Ok(vec![Check::of_problem(Outcome::Wait, EXCHANGE, &problem)]);
            }
            Err(problem) => {
                let problem = problem.about(
                    "keywell itself cannot use the connection, which says nothing of the workload",
                );
                return Ok(vec![Check::unchecked(EXCHANGE, problem)]);
            }
        };
        let caller = Caller { http, sdk, access, token: token.secret() };
        Ok(vec![Check::of_exchange(grant.party.exchange(&caller, &grant.outputs).await)])
    }
}
