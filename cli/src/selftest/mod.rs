//! An issuer's whole life, lived by a throwaway one against the real services.

mod door;
mod redact;
mod signer;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::{Pin, pin};

use aws_config::SdkConfig;
use futures_util::future::join_all;
use keywell_model::hash::random_id;
use keywell_model::keys::PublicKey;
use keywell_model::state::{Leftover, Lifecycle, Status};
use keywell_model::text::join;
use keywell_model::{Name, Period, Problem, Reason};
use keywell_shared::io::http::Http;
use keywell_shared::io::issuer::probe;
use keywell_shared::party::reader;
use serde_json::{Value, json};

use self::door::{Door, Expected};
pub use self::redact::Redactor;
use self::signer::Signer;
use crate::base::{Error, Progress, Result, Waiting};
use crate::client::{Desired, Intent, Issuer, Proposal, Receipt, Stack};
use crate::doctor::{Check, Outcome};

/// The same each time, since every name leaves a tombstone. Its path is new each time, so that no
/// verifier has its keys cached.
const ISSUER: &str = "keywell-selftest";
const IDENTITY: &str = "probe";
const INTERRUPTED: &str = "interrupted";
/// Begins the identity's subject, and so tells a self-test's issuer from a user's.
const SUBJECT: &str = "keywell-selftest:";

#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub stack: &'a Stack,
    pub http: &'a Http,
    pub sdk: &'a SdkConfig,
    pub progress: &'a dyn Progress,
    /// For each step.
    pub timeout: Period,
    pub settings: &'a [Setting],
}

/// A field for the identity's block at one connection.
#[derive(Debug, Clone)]
pub struct Setting {
    pub connection: Name,
    pub field: String,
    pub value: String,
}

pub struct Selftest<'a> {
    /// What it has found so far.
    pub checks: Vec<Check>,
    surroundings: Surroundings<'a>,
    name: Name,
    run: String,
    /// Whether anything of this run's may be in the stack.
    has_uploaded: bool,
    /// Empty until the issuer is ready.
    url: String,
    doors: Vec<Door>,
    /// The last key that every party has taken.
    trusted: Option<Signer>,
}

/// Why the steps end early.
enum End {
    /// Those after a failed check would prove nothing.
    Failed,
    Interrupted,
}

/// The first key, the one that succeeds it, and one that passes itself off as the first.
struct Signers {
    old: Signer,
    new: Signer,
    forged: Signer,
}

impl<'a> Selftest<'a> {
    pub fn new(surroundings: Surroundings<'a>) -> Self {
        let (checks, has_uploaded, url, doors, trusted) = Default::default();
        let (name, run) = (Name::literal(ISSUER), format!("{:.12}", random_id()));
        Self { checks, surroundings, name, run, has_uploaded, url, doors, trusted }
    }

    /// Ends early once `stop` does. [`Self::tear_down`] has to follow either way.
    pub async fn prove(&mut self, connections: &[Name], stop: impl Future) {
        if let Err(End::Interrupted) = self.steps(connections, pin!(stop)).await {
            self.checks.push(Check::fail(INTERRUPTED, "the test was stopped", "run it again"));
        }
    }

    pub fn was_interrupted(&self) -> bool {
        self.checks.iter().any(|check| check.name == INTERRUPTED)
    }

    pub async fn tear_down(&mut self) {
        if !self.has_uploaded {
            return;
        }
        let outcome = async {
            let left_behind = self.remove(&self.subject()).await?;
            Problem::fail_on_any(left_behind.iter().map(|Leftover { connection, object }| {
                Problem::new(
                    Reason::Foreign,
                    format!("{object} is left at {connection}"),
                    "delete it",
                )
            }))?;
            if self.url.is_empty() { Ok(()) } else { self.expect_withdrawn().await }
        };
        let outcome = outcome.await;
        if self
            .note("teardown", "the trust, the documents and the outputs are gone", outcome)
            .is_ok()
            && let Some(key) = self.trusted.take()
        {
            self.knock("after-teardown", &key, &self.subject(), Expected::Closed).await.ok();
        }
    }

    async fn steps(
        &mut self,
        connections: &[Name],
        mut stop: Pin<&mut impl Future>,
    ) -> Result<(), End> {
        let (signers, proposal) = unless(&mut stop, self.prepare(connections)).await?;
        // An upload that was cut short could still land, after the teardown has found nothing.
        self.has_uploaded = true;
        let receipts = self.issuer().apply(&proposal).await;
        unless(stop, self.exercise(signers, receipts)).await
    }

    /// Makes nothing in the stack.
    async fn prepare(&mut self, connections: &[Name]) -> Result<(Signers, Proposal), End> {
        let doors = Door::locate(self.surroundings.stack, connections).await;
        self.doors = self.note("stack", "it is deployed, and its connections log in", doors)?;
        let outcome = self.remove(SUBJECT).await;
        self.note("leftovers", "nothing is left of an earlier run", outcome)?;
        self.propose().await.or_else(|error| self.note("publish", "", Err(error)))
    }

    async fn exercise(
        &mut self,
        Signers { old, new, forged }: Signers,
        receipts: Result<Vec<Receipt>>,
    ) -> Result<(), End> {
        let subject = self.subject();
        let outcome = async { self.wait_until_ready(&receipts?).await }.await;
        self.note("publish", "a new issuer is ready", outcome)?;
        let outcome = self.expect_served(&[&old]).await;
        self.note("fetch", "anyone can fetch its key", outcome)?;

        self.knock("exchange", &old, &subject, Expected::Taken).await?;
        self.trusted = Some(old.clone());
        self.knock("other-subject", &old, "intruder", Expected::Refused).await?;
        self.knock("other-key", &forged, &subject, Expected::Refused).await?;

        let outcome = self.rotate(&old, &new).await;
        self.note("rotation", "a second key is served beside the first", outcome)?;
        self.knock("new-key", &new, &subject, Expected::Taken).await?;
        self.trusted = Some(new.clone());
        self.knock("old-key", &old, &subject, Expected::Taken).await?;

        let outcome = self.revoke(&old, &new).await;
        self.note("revocation", "the first key is served no more", outcome)?;
        self.knock("revoked-key", &old, &subject, Expected::Forgotten).await?;
        // STS answers alike for a key that is gone and for an issuer that it cannot reach.
        self.knock("kept-key", &new, &subject, Expected::Taken).await
    }

    async fn propose(&self) -> Result<(Signers, Proposal)> {
        let old = Signer::generate()?;
        let bytes = format!("{:#}\n", self.manifest()?).into_bytes();
        let (manifest, _) = reader().parse(&bytes).map_err(|problem| {
            let hint = format!("{}, as --setting CONNECTION.FIELD=VALUE", problem.hint);
            problem.with_hint(hint)
        })?;
        let desired = Desired { manifest, bytes, source: Some(old.source("first")) };
        let proposal = self.issuer().propose(&desired, Intent::Apply).await?;
        Problem::fail_on_any(proposal.plan.failure().cloned())?;
        Ok((Signers { new: Signer::generate()?, forged: old.forgery()?, old }, proposal))
    }

    async fn wait_until_ready(&mut self, receipts: &[Receipt]) -> Result<()> {
        let status = self.issuer().wait_until_ready(receipts, self.surroundings.timeout).await?;
        let mut outputs = status.outputs.get(IDENTITY).cloned().unwrap_or_default();
        for door in &mut self.doors {
            door.outputs = outputs.remove(&door.connection).unwrap_or_default();
        }
        self.url = status.url.unwrap_or_default();
        Ok(())
    }

    async fn rotate(&self, old: &Signer, new: &Signer) -> Result<()> {
        self.issuer().push(&new.source("second"), self.surroundings.timeout).await?;
        self.expect_served(&[old, new]).await
    }

    async fn revoke(&self, old: &Signer, new: &Signer) -> Result<()> {
        let (issuer, key) = (self.issuer(), old.public.fingerprint().clone());
        issuer.revoke(&issuer.status().await?, key, self.surroundings.timeout).await?;
        self.expect_served(&[new]).await
    }

    /// Destroys the issuer, if there is one and its subject begins so. Returns what is left behind.
    async fn remove(&self, subject: &str) -> Result<BTreeSet<Leftover>> {
        let issuer = self.issuer();
        let is_live = |status: &Status| status.lifecycle != Lifecycle::Destroyed;
        if !issuer.stack.status(&self.name).await?.iter().any(is_live)
            && !issuer.has_manifest().await?
        {
            return Ok(BTreeSet::new());
        }
        let mut status = issuer.status_to_destroy(self.surroundings.timeout).await?;
        if is_live(&status) {
            if !matches!(Vec::from_iter(status.subjects.values())[..], [only] if only.starts_with(subject))
            {
                let message =
                    format!("the issuer {ISSUER} is not this test's, and is left as it is");
                let hint = "run one test at a time, and give issuers of your own another name";
                return Err(Error::failed(Reason::Foreign, message, hint));
            }
            status = issuer.destroy(&status.uid, &[], self.surroundings.timeout).await.map_err(
                |error| {
                    let hint = format!(
                        "`keywell destroy {ISSUER}` goes on with it: {}",
                        error.problem.hint
                    );
                    error.problem.with_hint(hint)
                },
            )?;
        }
        Ok(status.left_behind)
    }

    async fn expect_served(&self, signers: &[&Signer]) -> Result<()> {
        let served = probe(self.surroundings.http, &self.url).await?;
        if served.len() == signers.len() && signers.iter().all(|it| served.contains(&it.public)) {
            return Ok(());
        }
        let message = format!(
            "the key set has {}, and should have {}",
            join(served.iter().map(PublicKey::kid)),
            join(signers.iter().map(|it| it.public.kid()))
        );
        Err(Error::failed(
            Reason::NotServed,
            message,
            "have no cache in front of the bucket, or one that honours Cache-Control",
        ))
    }

    async fn expect_withdrawn(&self) -> Result<()> {
        match probe(self.surroundings.http, &self.url).await {
            Ok(_) => Err(Error::failed(
                Reason::NotServed,
                "the documents are still served",
                "purge any cache in front of the bucket",
            )),
            Err(problem) if problem.reason.is_transient() => Err(problem.into()),
            Err(_) => Ok(()),
        }
    }

    /// Tries a token at every party.
    async fn knock(
        &mut self,
        name: &str,
        key: &Signer,
        subject: &str,
        expected: Expected,
    ) -> Result<(), End> {
        let _waiting = Waiting::start(self.surroundings.progress, &format!("trying {name}"));
        let token = |audience: &str| key.token(&self.url, subject, audience);
        let tries =
            self.doors.iter().map(|door| door.knock(self.surroundings, name, &token, expected));
        let checks = join_all(tries).await;
        let is_sound = checks.iter().all(Check::is_ok);
        self.checks.extend(checks);
        if is_sound { Ok(()) } else { Err(End::Failed) }
    }

    fn note<T>(&mut self, name: &str, proof: &str, outcome: Result<T>) -> Result<T, End> {
        self.checks.push(match &outcome {
            Ok(_) => Check::pass(name, proof),
            Err(error) => Check::of_problem(Outcome::Fail, name, &error.problem),
        });
        outcome.map_err(|_| End::Failed)
    }

    fn manifest(&self) -> Result<Value> {
        let mut blocks = BTreeMap::<&str, Vec<Value>>::new();
        for Door { connection, party, .. } in &self.doors {
            let mut block: Value =
                serde_json::from_str(party.info().least_settings).map_err(|error| {
                    Error::failed(
                        Reason::InvalidManifest,
                        error.to_string(),
                        "this is a defect in keywell; please report it",
                    )
                })?;
            for setting in
                self.surroundings.settings.iter().filter(|it| it.connection == *connection)
            {
                block[&setting.field] = json!(setting.value);
            }
            block["connection"] = json!(connection);
            blocks.entry(party.into()).or_default().push(block);
        }
        let mut identity = json!(blocks);
        identity["subject"] = self.subject().into();
        let path = format!("{ISSUER}/{}", self.run);
        Ok(
            json!({"version": 1, "name": ISSUER, "path": path, "cacheFor": "1m", "identities": {IDENTITY: identity}}),
        )
    }

    fn subject(&self) -> String {
        format!("{SUBJECT}{}", self.run)
    }

    fn issuer(&self) -> Issuer<'_> {
        Issuer {
            stack: self.surroundings.stack,
            name: &self.name,
            progress: self.surroundings.progress,
        }
    }
}

async fn unless<T>(
    stop: impl Future,
    work: impl Future<Output = Result<T, End>>,
) -> Result<T, End> {
    tokio::select! {
        // Polled first, so that a signal's handler is in place before anything is made.
        biased;
        _ = stop => Err(End::Interrupted),
        outcome = work => outcome,
    }
}
