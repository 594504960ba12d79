//! What to write in the public bucket, in which order, and what to record of it.

use std::rc::Rc;

use aws_sdk_s3::types::PublicAccessBlockConfiguration as Block;
use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::event::Preview;
use keywell_model::iam::Policy;
use keywell_model::keys::PublicKey;
use keywell_model::keys::discovery::Pointers;
use keywell_model::stack::Stack;
use keywell_model::state::{Keyring, Lifecycle, Published, Registered, Site};
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};

use super::access::{Access, Readers, explain};
use super::account;
use super::documents::{self, Documents, Put, describe, exposes_revoked_key};
use super::record::{Findings, record};
use crate::io::bucket::Object;
use crate::io::store::Stored;
use crate::stage::{self, Health};

#[derive(Clone)]
pub(crate) struct Observed {
    pub keyring: Keyring,
    pub own: Option<Stored<Published>>,
    pub duty: Duty,
    /// `None` where it is neither managed nor [at risk](Site::may_rely_on_acls).
    pub access: Option<Result<Rc<Access>>>,
    /// Read only for a preview.
    pub account_block: Option<Block>,
    /// Read only for the duty to serve them.
    pub documents: Option<Documents>,
    /// What the anonymous check says, where that alone can tell whether there is work.
    pub findings: Option<Findings>,
}

/// What a keyring asks of the public bucket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Duty {
    Serve(Site),
    /// There is no key yet, or the issuer is someone else's.
    CheckOnly,
    /// The site is `None` once it is gone, or if there never was one.
    Withdraw(Option<Site>),
    /// The keyring is a restored one, which `rotate` has to mend first.
    Wait,
}

impl Duty {
    /// `registered` matters only in a teardown.
    pub(super) fn of(
        keyring: &Keyring,
        own: Option<&Published>,
        registered: Option<&Registered>,
    ) -> Self {
        if is_withdrawn(keyring, own) {
            return Self::Withdraw(None);
        }
        let site = keyring.pinned_site().cloned();
        // Until no party trusts the issuer, its documents stay, and revocations are honoured.
        let is_cleared = registered.is_some_and(|it| it.cleared && it.uid == keyring.uid);
        if keyring.lifecycle == Lifecycle::Destroying && is_cleared {
            return Self::Withdraw(site);
        }
        site.map_or(Self::CheckOnly, Self::Serve)
    }
}

pub(super) fn is_withdrawn(keyring: &Keyring, own: Option<&Published>) -> bool {
    keyring.lifecycle == Lifecycle::Destroyed
        || own.is_some_and(|own| own.withdrawn && own.keyring.uid == keyring.uid)
}

pub(crate) struct Plan {
    /// With the revocations that only the key set remembers.
    pub keyring: Keyring,
    pub own: Option<Stored<Published>>,
    pub duty: Duty,
    /// These come first. If one fails the documents are still written, for a revocation's sake.
    pub access: Steps,
    pub documents: Steps,
    /// The keys in the bucket before the run, if known.
    pub stored_keys: Option<Vec<PublicKey>>,
    /// Whether the record says what the anonymous check has just found.
    is_recorded: bool,
}

/// Writes that stop at the first failure.
#[derive(Debug, Default)]
pub(crate) struct Steps {
    pub steps: Vec<(Change, Step)>,
    /// Why there are no more of them.
    pub problem: Option<Problem>,
}

#[derive(Debug)]
pub(crate) enum Step {
    LiftBlock(Block),
    PutPolicy(Policy),
    Put(Put),
    Delete { key: String },
}

impl Plan {
    pub(super) fn new(stack: &Stack, observed: Observed, now: Timestamp) -> Self {
        let Observed { keyring, own, duty, access, account_block, documents, findings } = observed;
        let is_open =
            access.iter().flatten().zip(&keyring.site).any(|(it, site)| it.opens(stack, site));
        let mut plan = Self {
            keyring,
            own,
            duty: duty.clone(),
            access: Steps::default(),
            documents: Steps::default(),
            stored_keys: None,
            is_recorded: false,
        };
        match (duty, documents) {
            (Duty::Serve(site), Some(documents)) => {
                plan.keyring.revoke(documents.revoked(), now);
                plan.stored_keys = documents.stored_keys();
                plan.serve(stack, &site, access, &documents);
            }
            (Duty::Withdraw(Some(site)), _) if !site.adopted => {
                // Discovery goes first, so that it never points at nothing.
                for key in [&site.discovery_key, &site.key_set_key] {
                    let change = Change::new(Action::Delete, describe(&site, key));
                    plan.documents.steps.push((change, Step::Delete { key: key.clone() }));
                }
            }
            _ => {}
        }
        let foreseen = account_block.and_then(|block| account::foresee(&block, !is_open));
        plan.access.problem = plan.access.problem.or(foreseen);
        if let Some(findings) = findings {
            plan.is_recorded = plan.previous() == Some(&plan.record(findings, now));
        }
        plan
    }

    pub(super) fn is_empty(&self) -> bool {
        self.access.steps.is_empty() && self.documents.steps.is_empty()
    }

    pub(super) fn previous(&self) -> Option<&Published> {
        self.own.as_ref().map(|own| &own.value)
    }

    pub(super) fn record(&self, findings: Findings, now: Timestamp) -> Published {
        record(&self.keyring, self.previous(), self.stored_keys.as_deref(), findings, now)
    }

    pub(super) fn exposes_revoked_key(&self) -> bool {
        exposes_revoked_key(&self.keyring, self.stored_keys.as_deref())
    }

    fn serve(
        &mut self,
        stack: &Stack,
        site: &Site,
        access: Option<Result<Rc<Access>>>,
        documents: &Documents,
    ) {
        let mut would_close = false;
        if let Some(access) = access {
            // A policy that could not be read is not known to open anything.
            let mut expected = access.as_deref().cloned().unwrap_or_default();
            if let Some(readers) = Readers::of(stack, site) {
                self.access.problem =
                    access.and_then(|_| self.open(stack, readers, &mut expected)).err();
            }
            would_close = site.may_rely_on_acls() && !expected.opens(stack, site);
        }
        self.documents.problem = self.write(stack, site, documents).err();
        // A write drops an object's ACL. Only a revocation is worth taking the issuer down for.
        if would_close && !self.documents.steps.is_empty() && !self.exposes_revoked_key() {
            let message = "the adopted documents are left as they are: no bucket policy opens both, so writing them would make them private";
            let problem = Problem::new(Reason::NotPublic, message, explain(stack, site, None));
            self.documents = Steps { steps: Vec::new(), problem: Some(problem) };
        }
    }

    /// Leaves `access` with the policy that the bucket will have.
    fn open(&mut self, stack: &Stack, readers: Readers<'_>, access: &mut Access) -> Result<()> {
        let bucket = &stack.public_bucket;
        if readers == Readers::Anyone
            && let Some(block) = access.lifted_block()?
        {
            let change = Change::new(Action::Update, format!("public access block of {bucket}"))
                .field("public policies", "blocked", "allowed");
            self.access.steps.push((change, Step::LiftBlock(block)));
        }
        if let Some(policy) = access.mended_policy(stack, readers) {
            let who = if readers == Readers::Anyone { "anyone" } else { "CloudFront" };
            let change = Change::new(Action::Update, format!("bucket policy of {bucket}"))
                .note(format!("{who} may read issuers' two documents, and no workload may write"));
            self.access.steps.push((change, Step::PutPolicy(policy.clone())));
            access.policy = Some(policy);
        }
        Ok(())
    }

    /// The key set goes first, so that discovery never points at nothing.
    fn write(&mut self, stack: &Stack, site: &Site, documents: &Documents) -> Result<()> {
        let (keyring, steps) = (&self.keyring, &mut self.documents.steps);
        let current = documents.key_set.clone()?;
        if let Some(newer) = &current
            && newer.generation(keyring) > keyring.generation
        {
            // It may lack keys that are in service. Its revocations count all the same.
            if let Some(put) = documents::revocation(stack, keyring, site, newer) {
                let change = Change::new(Action::Update, describe(site, &put.key));
                steps.push((change, Step::Put(put)));
            }
            let message = "the key set is newer than the keyring, which may be a restored one";
            return Err(Problem::new(Reason::Conflict, message, "the next sweep mends that"));
        }
        let keys: Vec<_> = keyring.public_keys().cloned().collect();
        let old_kids = join(self.stored_keys.iter().flatten().map(PublicKey::kid));
        let kids = ("keys", old_kids, join(keys.iter().map(PublicKey::kid)));
        let key_set = documents::key_set(stack, keyring, site, keys.clone());
        steps.extend(replace(site, current, key_set, kids));

        let current = documents.discovery.clone()?;
        let pointers = |object: &Object| serde_json::from_slice::<Pointers>(&object.body).ok();
        let old_url = current.as_ref().and_then(pointers).map(|old| old.issuer);
        let url = ("issuer", old_url.unwrap_or_default(), keyring.url.clone().unwrap_or_default());
        steps.extend(replace(
            site,
            current,
            documents::discovery(stack, keyring, site, &keys),
            url,
        ));
        Ok(())
    }
}

/// The step that turns `current` into `put`, if they differ. Its change shows the given field.
fn replace(
    site: &Site,
    current: Option<Object>,
    mut put: Put,
    (field, from, to): (&str, String, String),
) -> Option<(Change, Step)> {
    let (mut action, mut old_caching) = (Action::Create, String::new());
    if let Some(Object { body, etag, mut headers }) = current {
        // A new generation alone is not worth a write.
        headers.stamp.clone_from(&put.headers.stamp);
        if body == put.body && headers == put.headers {
            return None;
        }
        (action, old_caching) = (Action::Update, headers.cache_control.unwrap_or_default());
        put.replaces = Some(etag);
    }
    let caching = put.headers.cache_control.as_deref().unwrap_or_default();
    let change = Change::new(action, describe(site, &put.key)).field(field, from, to);
    Some((change.field("Cache-Control", old_caching, caching), Step::Put(put)))
}

impl stage::Plan for Plan {
    fn settled(&self) -> Option<Result<Health>> {
        let problem = self.previous()?.fault();
        (self.is_empty() && self.is_recorded).then(|| Ok(Health::of(problem)))
    }

    fn into_preview(self) -> Preview {
        let Self { access, documents, .. } = self;
        let steps = access.steps.into_iter().chain(documents.steps);
        Preview {
            changes: steps.map(|(change, _)| change).collect(),
            problems: access.problem.into_iter().chain(documents.problem).collect(),
            ..Preview::default()
        }
    }
}
