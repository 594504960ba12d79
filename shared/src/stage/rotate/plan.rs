//! From what was observed to the next keyring, and to what has to be done besides saving it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::event::Preview;
use keywell_model::keys::Algorithm;
use keywell_model::manifest::KeySource;
use keywell_model::stack::Stack;
use keywell_model::stack::layout::Input;
use keywell_model::state::{Keyring, Lifecycle};
use keywell_model::{Problem, Reason, Result};

use super::changes;
use super::draft::Draft;
use super::facts::{Candidate, Inputs, Keys, Observed};
use super::uploads::Listing;
use crate::stage::{self, Health};

pub(crate) enum Plan {
    /// Private keys go before all else, so that no outage can keep them in the bucket.
    Purge(Box<Observed>),
    Update(Box<Update>),
}

pub(crate) struct Update {
    pub inputs: Inputs,
    /// The keyring in force before this run.
    pub known: Keyring,
    pub draft: Draft,
    /// The algorithm of a KMS key that has to be created.
    pub new_key: Option<Algorithm>,
    pub cleanup: Option<Cleanup>,
    /// Why some upload could not be read.
    pub unread: Option<Problem>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cleanup {
    /// A teardown has come so far that trust and documents are gone. Keys and inputs go too.
    Bury,
    /// Something was uploaded to a tombstone, with no manifest to start a new issuer.
    Leftovers,
    /// It holds the right `uid`, so once the manifest is back only its verdict keeps it harmless.
    RefusedTeardown,
}

pub(super) fn plan(stack: &Stack, observed: Observed, now: Timestamp) -> Plan {
    if observed.awaits_purge() {
        return Plan::Purge(Box::new(observed));
    }
    let known = observed.known(now).keyring;
    let mut draft = observed.configure(stack, now);
    let Observed { inputs, uploads, keys: Keys { kms, mut offers, owners }, .. } = observed;
    let mut new_key = None;
    if draft.takes_keys() {
        draft.drop_expired(&inputs);
        draft.keep_imported(&mut offers, &uploads);
        draft.take_offers(offers, &owners);
        draft.take_terms(&uploads);
        new_key = draft.advance(kms);
        draft.date_keys(&inputs);
    }
    draft.keyring.note_retired(&known);
    draft.keyring.rereads_manifest &= uploads.bytes(Input::Manifest).is_none();
    draft.record_verdicts(&uploads, inputs.purged.as_ref().unwrap_or(&BTreeMap::new()));
    let cleanup = cleanup(&draft, &inputs.listing);
    let unread = uploads.problem;
    Plan::Update(Box::new(Update { inputs, known, draft, new_key, cleanup, unread }))
}

/// The first steps of the plan. They need only the facts that are there, so `observe` asks them
/// what else to fetch.
impl Observed {
    fn known(&self, now: Timestamp) -> Draft {
        let mut draft = self.inputs.known(now);
        draft.catch_up(self.served_generation);
        draft
    }

    /// Whether there is a reason to look for the issuer outside the control bucket.
    pub(super) fn needs_traces(&self, known: &Keyring) -> bool {
        if known.lifecycle != Lifecycle::Destroyed {
            return known.manifest.is_none();
        }
        // The tombstone may be a restored one, with a later issuer in service.
        self.uploads.bytes(Input::Manifest).is_none()
    }

    /// The draft against which manifests are judged.
    pub(super) fn start(&self, stack: &Stack, now: Timestamp) -> Draft {
        let mut draft = self.known(now);
        let is_alive = self.traces.is_some() || self.uploads.bytes(Input::Manifest).is_some();
        if draft.keyring.lifecycle == Lifecycle::Destroyed && is_alive {
            draft.revive(self.inputs.new_uid.clone());
        }
        if let Some(traces) = &self.traces {
            draft.keyring.url.get_or_insert_with(|| traces.url.clone());
            draft.keyring.pinned = true;
            draft.traces = traces.clone();
            draft.keyring.suspensions.merge(traces.suspensions.clone());
        }
        draft.rebase(stack);
        draft
    }

    /// The draft with its manifest, its place and the requests: all but the keys.
    pub(super) fn configure(&self, stack: &Stack, now: Timestamp) -> Draft {
        let mut draft = self.start(stack, now);
        if draft.keyring.lifecycle == Lifecycle::Destroyed {
            return draft;
        }
        let had_manifest = draft.keyring.manifest.is_some();
        self.choose_manifest(stack, &mut draft);
        if let Some(location) = &self.manifests.lost_documents {
            draft.settle_at(location.clone());
        }
        draft.take_requests(&self.uploads);
        let keyring = &mut draft.keyring;
        keyring.key_problem = None;
        if !had_manifest && keyring.pinned && keyring.source() == Some(KeySource::Kms) {
            keyring.kms.search_until.get_or_insert(now);
            keyring.kms.signer_lost = !keyring.revoked.is_empty();
            draft.recovers_kms_keys = true;
        }
        draft
    }

    /// The upload if it is acceptable, or else the manifest in force, or else an earlier upload.
    fn choose_manifest(&self, stack: &Stack, draft: &mut Draft) {
        if let Some(uploaded) = &self.manifests.uploaded {
            match uploaded.clone().and_then(|candidate| draft.consider(stack, candidate)) {
                Ok(()) => return,
                Err(problem) => draft.refuse(Input::Manifest, problem),
            }
        }
        if let (Some(manifest), Some(location)) = (&draft.keyring.manifest, &self.manifests.place) {
            let (manifest, warnings) = (manifest.clone(), draft.keyring.warnings.clone());
            let verdict =
                location.clone().and_then(|at| draft.accept(manifest, warnings, Some(at)));
            if let Err(problem) = verdict {
                draft.refuse(Input::Manifest, problem);
                draft.has_lost_place = true;
            }
        }
        for candidate in &self.manifests.earlier {
            if draft.consider(stack, candidate.clone()).is_ok() {
                return;
            }
        }
    }
}

impl Draft {
    /// Puts the manifest in force, or says why not.
    fn consider(&mut self, stack: &Stack, candidate: Candidate) -> Result<()> {
        self.confirmed = self.admit(stack, &candidate)?;
        let Candidate { manifest, warnings, location, .. } = candidate;
        self.accept(manifest, warnings, location.transpose()?)
    }

    /// Judges all but the candidate's place. Returns what its confirmation lets through.
    pub(super) fn admit(&self, stack: &Stack, candidate: &Candidate) -> Result<Option<Problem>> {
        self.vet(stack, &candidate.manifest)?;
        match self.hold(&candidate.manifest) {
            Some(held) if !candidate.is_confirmed => Err(held),
            held => Ok(held),
        }
    }
}

fn cleanup(Draft { keyring, published, .. }: &Draft, listing: &Listing) -> Option<Cleanup> {
    let is_withdrawn = published.as_ref().is_some_and(|record| record.withdrawn);
    let inputs = Vec::from_iter(listing.disposable().map(|(path, _)| Input::parse(path)));
    let has_leftovers = !inputs.is_empty() && !inputs.contains(&Some(Input::Manifest));
    let teardown = keyring.inputs.get(&Input::Destroy.to_string());
    let refusal = teardown.and_then(|input| input.problem.as_ref());
    let lacked_manifest = refusal.is_some_and(|why| why.reason == Reason::NoManifest);
    match keyring.lifecycle {
        Lifecycle::Destroying if is_withdrawn => Some(Cleanup::Bury),
        Lifecycle::Destroyed if has_leftovers => Some(Cleanup::Leftovers),
        _ if lacked_manifest && keyring.manifest.is_some() => Some(Cleanup::RefusedTeardown),
        _ => None,
    }
}

impl stage::Plan for Plan {
    fn settled(&self) -> Option<Result<Health>> {
        let Self::Update(update) = self else {
            return None;
        };
        let (keyring, saved) = (&update.draft.keyring, &update.inputs.saved);
        let is_saved = saved.keyring() == Some(keyring) && saved.recovery() == Some(keyring);
        let has_chores = update.new_key.is_some()
            || update.cleanup.is_some()
            || !update.inputs.expired.is_empty()
            || !keyring.kms.spent.is_empty()
            || !keyring.unreleased.is_empty();
        (is_saved && !has_chores).then(|| outcome(keyring, update.unread.clone()))
    }

    fn into_preview(self) -> Preview {
        let Self::Update(update) = self else {
            return Preview::default();
        };
        let Update { inputs, draft, new_key, .. } = *update;
        let before = inputs.saved.keyring();
        let mut changes = changes::between(before, &draft.keyring);
        if let Some(algorithm) = new_key {
            let change = Change::new(Action::Create, "KMS key").set("algorithm", algorithm);
            changes.push(change.note("it is published first, and signs after `publishAhead`"));
        }
        let (refusals, others): (Vec<_>, Vec<_>) =
            draft.refusals.into_iter().partition(|(path, _)| inputs.pretended.contains_key(path));
        changes.extend(changes::newly_refused(before, others));
        let problems = draft.confirmed.into_iter().chain(draft.keyring.key_problem.clone());
        Preview {
            changes,
            warnings: Vec::new(),
            refusals: refusals.into_iter().map(|(path, problem)| problem.about(path)).collect(),
            problems: problems.collect(),
            keyring: Some(Box::new(draft.keyring)),
        }
    }
}

/// Never faltering: a second try right after a doubtful `CreateKey` could make a second key.
pub(super) fn outcome(keyring: &Keyring, failure: Option<Problem>) -> Result<Health> {
    if let Some(problem) = failure {
        return Err(problem);
    }
    let is_fine = keyring.inputs.values().all(|input| input.problem.is_none())
        && keyring.key_problem.as_ref().is_none_or(|problem| problem.reason == Reason::Pending);
    Ok(if is_fine { Health::Fine } else { Health::NotReady })
}
