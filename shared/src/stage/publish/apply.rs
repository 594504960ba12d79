//! `publish`'s writes, and the anonymous check that follows them.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use keywell_model::change::Change;
use keywell_model::state::{Published, Repair, Site};
use keywell_model::{Problem, Reason, Result};

use super::Publish;
use super::access::{self, Access, Readers};
use super::documents::Put;
use super::plan::{Duty, Plan, Step};
use super::record::Findings;
use crate::io::issuer;
use crate::io::store::Stored;
use crate::stage::Health;

impl Publish {
    pub(super) async fn carry_out(&self, mut plan: Plan) -> Result<Health> {
        if plan.duty == Duty::Wait {
            tracing::warn!("the keyring is a restored one; waiting for rotate to mend it");
            return Ok(Health::NotReady);
        }
        let done = self.run_steps(&mut plan).await;
        let findings = self.verify(&plan, &done).await;
        let now = self.env.now();
        let mut next = plan.record(findings, now);
        let is_whole = |old: &Published| old.keyring == plan.keyring && old.problem.is_none();
        if plan.previous().is_some_and(is_whole) && !next.withdrawn {
            for change in &done {
                tracing::warn!(%change, "drift repaired");
                Repair::record(&mut next.repairs, change, now);
            }
        }
        if let Some(problem) = &next.problem {
            tracing::warn!(reason = %problem.reason, %problem, "the issuer is not served");
        }
        if plan.previous() != Some(&next) {
            self.env
                .control
                .write(&plan.keyring.name, &next, Stored::expect(plan.own.as_ref()))
                .await?;
        }
        match &plan.documents.problem {
            // A revocation does not wait for the next sweep: an error has Lambda retry it.
            Some(problem) if problem.reason.is_transient() && plan.exposes_revoked_key() => {
                Err(problem.clone())
            }
            _ => Ok(Health::of(next.fault())),
        }
    }

    /// Successful writes prove nothing, so this asks as a stranger would.
    pub(super) async fn verify(&self, plan: &Plan, done: &[Change]) -> Findings {
        if let Some(problem) = &plan.documents.problem {
            return Findings::Failed(problem.clone());
        }
        if let Duty::Withdraw(_) = plan.duty {
            return Findings::Withdrawn;
        }
        let stack = &self.env.stack;
        let is_managed = plan.keyring.site.iter().any(|site| Readers::of(stack, site).is_some());
        let may_settle = !done.is_empty() && plan.access.problem.is_none() && is_managed;
        let check = (|| issuer::verify(&*self.web, &plan.keyring)).retry(propagation());
        let check = check.when(|problem| may_settle && problem.reason == Reason::NotPublic);
        let Err(problem) = check.await else {
            return Findings::Served;
        };
        let (Duty::Serve(site), Reason::NotPublic) = (&plan.duty, problem.reason) else {
            return Findings::Failed(problem);
        };
        if let Some(cause) = &plan.access.problem {
            return Findings::Failed(cause.clone().about(problem));
        }
        let access = Access::observe(&self.env, &site.bucket).await.ok();
        Findings::Failed(problem.with_hint(access::explain(stack, site, access.as_ref())))
    }

    pub(super) async fn put(&self, site: &Site, put: &Put) -> Result<()> {
        let Put { key, body, headers, replaces } = put;
        self.bucket(site).put(key, body, headers, replaces.as_deref()).await.map(drop)
    }

    /// Returns the changes that were made, and notes failures in the plan.
    async fn run_steps(&self, plan: &mut Plan) -> Vec<Change> {
        let mut done = Vec::new();
        let (Duty::Serve(site) | Duty::Withdraw(Some(site))) = &plan.duty else {
            return done;
        };
        for group in [&mut plan.access, &mut plan.documents] {
            for (change, step) in &group.steps {
                if let Err(problem) = self.run_step(site, step, &done).await {
                    tracing::warn!(%change, %problem, "a change failed");
                    group.problem = Some(problem);
                    break;
                }
                tracing::info!(%change, "changed");
                done.push(change.clone());
            }
        }
        done
    }

    async fn run_step(&self, site: &Site, step: &Step, done: &[Change]) -> Result<()> {
        match step {
            Step::LiftBlock(block) => access::put_block(&self.env, &site.bucket, block).await,
            Step::PutPolicy(policy) => {
                let put = || access::put_policy(&self.env, &site.bucket, policy);
                // A block that has just been lifted holds for a few seconds more.
                let may_pass = |why: &Problem| !done.is_empty() && why.reason == Reason::NotPublic;
                put.retry(propagation()).when(may_pass).await
            }
            Step::Put(put) => self.put(site, put).await,
            Step::Delete { key } => self.bucket(site).delete(key, None).await,
        }
    }
}

/// About eight seconds, for a change of a bucket's settings to take effect.
fn propagation() -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(5)
}
