//! `publish`: from the keyring to two public documents, checked from outside.

mod access;
mod plan;

use std::rc::Rc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use keywell_model::change::Change;
use keywell_model::event::{self, Preview, PreviewRequest};
use keywell_model::keys::PublicKey;
use keywell_model::stack::StageName;
use keywell_model::state::{
    Keyring, Lifecycle, Published, Record, Registered, Repair, Site, Status,
};
use keywell_model::{Name, Problem, Reason, Result};

use self::access::Access;
use self::plan::{Documents, Plan, Step, exposes_revoked_key};
pub(super) use self::plan::{Findings, record};
use super::{Health, Stage};
use crate::io::Environment;
use crate::io::cache::{Cache, Freshness};
use crate::io::store::{Bucket, Control, Stored};

pub(crate) struct Publish {
    env: Rc<Environment>,
    control: Control,
    access: Cache<Access>,
}

pub(crate) struct Inputs {
    keyring: Stored<Keyring>,
    own: Option<Stored<Published>>,
}

/// What a keyring asks of the public bucket.
enum Duty {
    Serve(Site),
    /// There is no key yet, or the issuer is someone else's.
    CheckOnly,
    /// The site is `None` once it is gone, or if there never was one.
    Withdraw(Option<Site>),
}

impl Stage for Publish {
    const NAME: StageName = StageName::Publish;
    const FOLLOWS: &'static str = Keyring::PREFIX;
    type Inputs = Inputs;

    fn new(env: &Rc<Environment>) -> Self {
        Self { env: Rc::clone(env), control: Control::new(env), access: Cache::default() }
    }

    fn control(&self) -> &Control {
        &self.control
    }

    async fn read(&self, issuer: &Name) -> Result<Option<Inputs>> {
        let (keyring, own) =
            tokio::try_join!(self.control.read(issuer), self.control.read(issuer))?;
        Ok(keyring.map(|keyring| Inputs { keyring, own }))
    }

    fn revision(inputs: &Inputs) -> String {
        inputs.keyring.etag.clone()
    }

    async fn revoke(&self, issuer: &Name) -> Result<()> {
        let copies = self.control.copies(issuer).await;
        let own = copies.published.iter().flatten().next().map(|own| &own.keyring);
        let keyring = copies.best_known(Timestamp::now());
        let Some(keyring) = keyring.filter(|keyring| keyring.revokes_more_than(own)) else {
            return Ok(());
        };
        let Some(site) = keyring.site.as_ref().filter(|_| keyring.pinned) else {
            return Ok(());
        };
        let bucket = self.bucket(site);
        let current = bucket.get(&site.key_set_key).await?;
        match current.and_then(|current| plan::revocation(&self.env.stack, &keyring, site, current))
        {
            Some(step) => self.apply_step(&bucket, &step, false).await,
            None => Ok(()),
        }
    }

    fn carries_revocation(Inputs { keyring, own }: &Inputs) -> bool {
        keyring.value.revokes_more_than(own.as_ref().map(|own| &own.value.keyring))
    }

    async fn idle(&self, Inputs { keyring, own }: Inputs) -> Result<Option<Health>> {
        let mut keyring = keyring.value;
        let Some(own) = own.map(|own| own.value).filter(|own| own.keyring == keyring) else {
            return Ok(None);
        };
        let duty = self.duty(&keyring, Some(&own)).await?;
        let (plan, stored) = self.plan(&mut keyring, &duty, Freshness::Cached).await;
        if !plan.is_empty() {
            return Ok(None);
        }
        let findings = Findings { stored, ..self.verify(&keyring, &duty, plan, false).await };
        let is_idle = record(&keyring, Some(&own), findings, Timestamp::now()) == own;
        Ok(is_idle.then(|| Health::of(own.problem.as_ref())))
    }

    async fn converge(&self, Inputs { keyring, own }: Inputs) -> Result<Health> {
        let issuer = &keyring.value.name;
        let (copies, status) =
            tokio::join!(self.control.copies(issuer), self.control.consult::<Status>(issuer));
        let mut keyring = copies.in_force(Timestamp::now())?.unwrap_or(keyring.value);
        if status?.is_some_and(|status| status.generation > keyring.generation) {
            tracing::warn!("the keyring is a restored one; waiting for rotate to mend it");
            return Ok(Health::NotReady);
        }
        let previous = own.as_ref().map(|own| &own.value);
        let duty = self.duty(&keyring, previous).await?;
        let (mut plan, stored) = self.plan(&mut keyring, &duty, Freshness::Fresh).await;
        let keyring = &keyring;

        let done = self.apply(&duty, &mut plan).await;
        // A revocation does not wait for the next sweep: an error has Lambda retry it.
        let urgent = (plan.document_problem.clone()).filter(|problem| {
            problem.reason.is_transient() && exposes_revoked_key(keyring, stored.as_deref())
        });
        let findings =
            Findings { stored, ..self.verify(keyring, &duty, plan, !done.is_empty()).await };
        let mut next = record(keyring, previous, findings, Timestamp::now());
        let was_settled =
            previous.is_some_and(|old| old.keyring == *keyring && old.problem.is_none());
        for change in done.iter().filter(|_| was_settled && !next.withdrawn) {
            tracing::warn!(%change, "drift repaired");
            Repair::record(&mut next.repairs, change, Timestamp::now());
        }
        if let Some(problem) = &next.problem {
            tracing::warn!(reason = %problem.reason, %problem, "the issuer is not served");
        }
        if previous != Some(&next) {
            self.control.write(&keyring.name, &next, Stored::expect(own.as_ref())).await?;
        }
        urgent.map_or(Ok(Health::of(next.problem.as_ref())), Err)
    }

    async fn preview(&self, request: PreviewRequest) -> Result<Preview> {
        let PreviewRequest::Keyring(mut keyring) = request else {
            return Err(event::misdirected("plan"));
        };
        let duty = self.duty(&keyring, None).await?;
        let (plan, _) = self.plan(&mut keyring, &duty, Freshness::Fresh).await;
        Ok(Preview {
            changes: plan
                .access
                .into_iter()
                .chain(plan.documents)
                .map(|(change, _)| change)
                .collect(),
            problems: plan.access_problem.into_iter().chain(plan.document_problem).collect(),
            ..Preview::default()
        })
    }
}

impl Publish {
    async fn duty(&self, keyring: &Keyring, own: Option<&Published>) -> Result<Duty> {
        let site = keyring.site.clone().filter(|_| keyring.pinned);
        let is_withdrawn = own.is_some_and(|own| own.withdrawn && own.keyring.uid == keyring.uid);
        if is_withdrawn || keyring.lifecycle == Lifecycle::Destroyed {
            return Ok(Duty::Withdraw(None));
        }
        if keyring.lifecycle == Lifecycle::Destroying {
            // Until no party trusts the issuer, its documents stay, and revocations are honoured.
            let registered = self.control.consult::<Registered>(&keyring.name).await?;
            if registered.is_some_and(|record| record.cleared && record.uid == keyring.uid) {
                return Ok(Duty::Withdraw(site));
            }
        }
        Ok(site.map_or(Duty::CheckOnly, Duty::Serve))
    }

    /// The plan, and the keys that the bucket holds before it. The keyring gains the revocations
    /// that only the key set remembers.
    async fn plan(
        &self,
        keyring: &mut Keyring,
        duty: &Duty,
        freshness: Freshness,
    ) -> (Plan, Option<Vec<PublicKey>>) {
        let site = match duty {
            Duty::Serve(site) => site,
            Duty::Withdraw(Some(site)) => return (Plan::withdraw(site), None),
            Duty::Withdraw(None) | Duty::CheckOnly => return (Plan::default(), None),
        };
        let stack = &self.env.stack;
        let bucket = self.bucket(site);
        let access = async {
            let matters = site.bucket == stack.public_bucket
                && (stack.manages_public_access || site.may_rely_on_acls());
            if matters {
                Some(self.access.get(freshness, Access::observe(&bucket)).await)
            } else {
                None
            }
        };
        let (access, key_set, discovery) =
            tokio::join!(access, bucket.get(&site.key_set_key), bucket.get(&site.discovery_key));
        let documents = Documents { key_set, discovery };
        keyring.revoke(documents.revoked(), Timestamp::now());
        let access = access.as_ref().map(|access| access.as_deref().map_err(Clone::clone));
        (Plan::serve(stack, keyring, site, access, &documents), documents.stored_keys())
    }

    /// Returns the changes that were made, and notes failures in the plan.
    async fn apply(&self, duty: &Duty, plan: &mut Plan) -> Vec<Change> {
        let (Duty::Serve(site) | Duty::Withdraw(Some(site))) = duty else {
            return Vec::new();
        };
        let bucket = self.bucket(site);
        let mut done = Vec::new();
        for (steps, problem) in [
            (&plan.access, &mut plan.access_problem),
            (&plan.documents, &mut plan.document_problem),
        ] {
            for (change, step) in steps {
                if let Err(failure) = self.apply_step(&bucket, step, !done.is_empty()).await {
                    tracing::warn!(%change, problem = %failure, "a change failed");
                    *problem = Some(failure);
                    break;
                }
                tracing::info!(%change, "changed");
                done.push(change.clone());
            }
        }
        done
    }

    async fn apply_step(&self, bucket: &Bucket, step: &Step, follows_a_change: bool) -> Result<()> {
        match step {
            Step::LiftBlock(block) => access::put_block(bucket, block).await,
            Step::PutPolicy(policy) => {
                let is_blocked = |problem: &Problem| problem.message.contains("BlockPublicPolicy");
                let put = (|| access::put_policy(bucket, policy)).retry(propagation());
                put.when(|problem| follows_a_change && problem.reason == Reason::Denied)
                    .await
                    .map_err(|problem| {
                        let hint = access::wider_block(&self.env.stack);
                        if is_blocked(&problem) {
                            Problem::new(Reason::NotPublic, problem.message, hint)
                        } else {
                            problem
                        }
                    })
            }
            Step::Put { key, body, headers, replaces } => {
                bucket.put(key, body, headers, replaces.as_deref()).await.map(drop)
            }
            Step::Delete { key } => bucket.delete(key, None).await,
        }
    }

    /// Successful writes prove nothing, so this asks as a stranger would.
    async fn verify(
        &self,
        keyring: &Keyring,
        duty: &Duty,
        plan: Plan,
        has_written: bool,
    ) -> Findings {
        let failed = |problem| Findings { problem: Some(problem), ..Findings::default() };
        if let Some(problem) = plan.document_problem {
            return failed(problem);
        }
        if let Duty::Withdraw(_) = duty {
            return Findings { withdrawn: true, ..Findings::default() };
        }
        let may_settle =
            has_written && plan.access_problem.is_none() && self.env.stack.manages_public_access;
        let check = (|| crate::io::issuer::verify(&self.env.http, keyring)).retry(propagation());
        match (check.when(|problem| may_settle && problem.reason == Reason::NotPublic).await, duty)
        {
            (Ok(_), _) => Findings { is_served: true, ..Findings::default() },
            (Err(problem), Duty::Serve(site)) if problem.reason == Reason::NotPublic => {
                match plan.access_problem {
                    Some(cause) => failed(cause.about(problem)),
                    None => {
                        let access = Access::observe(&self.bucket(site)).await.ok();
                        failed(problem.with_hint(access::explain(
                            &self.env.stack,
                            site,
                            access.as_ref(),
                        )))
                    }
                }
            }
            (Err(problem), _) => failed(problem),
        }
    }

    fn bucket(&self, site: &Site) -> Bucket {
        self.control.bucket.sibling(&site.bucket)
    }
}

/// About eight seconds, for a change of a bucket's settings to take effect.
fn propagation() -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(5)
}
