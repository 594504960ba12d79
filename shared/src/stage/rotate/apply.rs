//! `rotate`'s writes, in an order that a crash at any point survives.

use std::collections::BTreeMap;

use keywell_model::keys::Algorithm;
use keywell_model::stack::layout::Input;
use keywell_model::state::{Keyring, Lifecycle};
use keywell_model::{Problem, Reason, Result};

use super::draft::Draft;
use super::saved::Saved;
use super::schedule::KMS_LAG;
use super::uploads::{Listing, Uploads};
use super::{Inputs, Rotate};
use crate::io::cache::Freshness;

impl Rotate {
    /// Returns the keyring that is now stored.
    pub(super) async fn apply(&self, mut inputs: Inputs) -> Result<Keyring> {
        let bucket = &self.control.bucket;
        let known = inputs.begin().keyring;
        let mut uploads = inputs.listing.fetch(bucket, &known).await;
        let purged = self.purge(&uploads).await;
        if !uploads.private.is_empty() {
            inputs.listing = Listing::read(bucket, &inputs.issuer).await?;
            uploads = inputs.listing.fetch(bucket, &known).await;
        }

        let (mut draft, new_key) = self.draft_and_claim(&mut inputs, &known, &uploads).await?;
        draft.record_verdicts(&uploads, &purged);
        let Inputs { listing, saved, .. } = &mut inputs;
        if is_withdrawn(&draft) {
            self.bury(&mut draft.keyring, listing).await?;
        } else if has_leftovers(&draft.keyring, listing) {
            self.discard_inputs(&mut draft.keyring, listing).await?;
        }
        self.discard_refused_teardown(&mut draft.keyring).await?;
        self.release_claims(&known, &mut draft.keyring, saved).await;

        // The intent to create a key is saved before KMS is called.
        let (search_until, key_problem) =
            (draft.keyring.kms.search_until, draft.keyring.key_problem.clone());
        if new_key.is_some() {
            draft.keyring.kms.search_until = Some(KMS_LAG.after(draft.now));
            draft.keyring.key_problem = known.key_problem;
        }
        self.save(&mut draft.keyring, saved).await?;
        let deleted = self.delete_spent(&mut draft.keyring).await;
        if let Some(algorithm) = new_key {
            let created = self.create_standby(&mut draft, algorithm, saved).await;
            if created.as_ref().err().is_none_or(|problem| !problem.reason.is_transient())
                || draft.keyring.kms.unread.is_some()
            {
                // It is certain that no unrecorded key came of it.
                draft.keyring.kms.search_until = search_until;
            }
            draft.keyring.key_problem =
                Problem::merge(key_problem.into_iter().chain(created.err()));
        }
        self.save(&mut draft.keyring, saved).await?;
        uploads.problem.map_or(deleted, Err)?;
        Ok(draft.keyring)
    }

    /// If another issuer is a moment quicker with a claim, a second draft sees that and refuses.
    /// What is still in dispute then is a key that was served already, and has to stay.
    async fn draft_and_claim(
        &self,
        inputs: &mut Inputs,
        known: &Keyring,
        uploads: &Uploads,
    ) -> Result<(Draft, Option<Algorithm>)> {
        let mut is_second = false;
        loop {
            let mut draft = inputs.begin();
            let new_key =
                self.complete(&mut draft, &inputs.listing, uploads, Freshness::Fresh).await?;
            match self.take_claims(known, &draft.keyring, &mut inputs.saved).await {
                Err(problem) if problem.reason != Reason::Claimed => return Err(problem),
                Err(_) if !is_second => is_second = true,
                _ => return Ok((draft, new_key)),
            }
        }
    }

    /// Deletes private uploads for good. Returns, by path, those that were the newest version.
    async fn purge(&self, uploads: &Uploads) -> BTreeMap<String, String> {
        let mut purged = BTreeMap::new();
        for (path, version) in &uploads.private {
            match self.delete_private(version).await {
                Ok(()) => {
                    purged.extend(version.is_latest.then(|| (path.clone(), version.id.clone())))
                }
                Err(problem) => tracing::error!(%problem, "a private key is still in the bucket"),
            }
        }
        purged
    }

    async fn create_standby(
        &self,
        draft: &mut Draft,
        algorithm: Algorithm,
        saved: &mut Saved,
    ) -> Result<()> {
        let known = draft.keyring.clone();
        let arn = self.create_key(&known.name, algorithm).await?;
        let key = self.read_new_key(&arn).await;
        let key = key.inspect_err(|_| draft.keyring.kms.unread = Some(arn))?;
        draft.add_standby(key);
        // No one else can have claimed a new key, and it must be recorded whatever happens.
        if let Err(problem) = self.take_claims(&known, &draft.keyring, saved).await {
            tracing::warn!(%problem, "a new key is not claimed");
        }
        Ok(())
    }

    /// Those that fail stay in the ledger.
    async fn delete_spent(&self, keyring: &mut Keyring) -> Result<()> {
        let mut problems = Vec::new();
        for arn in keyring.kms.spent.clone() {
            match self.kms().schedule_deletion(&arn).await {
                Ok(()) => drop(keyring.kms.spent.remove(&arn)),
                Err(problem) => problems.push(problem),
            }
        }
        Problem::merge(problems).map_or(Ok(()), Err)
    }

    /// The end of a teardown: keys and inputs go, and the keyring becomes a tombstone.
    async fn bury(&self, keyring: &mut Keyring, listing: &Listing) -> Result<()> {
        if keyring.kms.search_until.is_some() {
            let marker = self.env.stack.issuer_marker(&keyring.name);
            keyring.kms.spent.extend(self.kms().search(&marker, Freshness::Fresh).await?);
        }
        let listed = keyring.keys.iter().filter_map(|key| key.kms_arn.clone());
        keyring.kms.spent.extend(listed.chain(keyring.kms.unread.take()));
        self.delete_spent(keyring).await?;
        self.discard_inputs(keyring, listing).await?;
        let Keyring { name, uid, generation, revoked, inputs, scanned, .. } = keyring.clone();
        *keyring = Keyring {
            lifecycle: Lifecycle::Destroyed,
            generation,
            revoked,
            inputs,
            scanned,
            ..Keyring::new(name, uid)
        };
        Ok(())
    }

    /// It holds the right `uid`, so once the manifest is back only its verdict keeps it harmless.
    async fn discard_refused_teardown(&self, keyring: &mut Keyring) -> Result<()> {
        let path = Input::Destroy.to_string();
        let refusal = keyring.inputs.get(&path).and_then(|input| input.problem.as_ref());
        if keyring.manifest.is_some() && refusal.is_some_and(|why| why.reason == Reason::NoManifest)
        {
            self.control.bucket.delete(&Input::Destroy.key(&keyring.name), None).await?;
            keyring.inputs.remove(&path);
        }
        Ok(())
    }

    /// Left in place, they would become those of the next issuer of this name.
    async fn discard_inputs(&self, keyring: &mut Keyring, listing: &Listing) -> Result<()> {
        for (path, version) in listing.disposable() {
            tracing::info!(path, "the issuer is destroyed, so this input is deleted");
            self.control.bucket.delete(&version.key, None).await?;
        }
        keyring.inputs.retain(|path, _| matches!(Input::parse(path), Some(Input::Revoke(_))));
        Ok(())
    }
}

/// Whether something was uploaded to a tombstone, with no manifest to start a new issuer.
pub(super) fn has_leftovers(keyring: &Keyring, listing: &Listing) -> bool {
    let inputs = Vec::from_iter(listing.disposable().map(|(path, _)| Input::parse(path)));
    keyring.lifecycle == Lifecycle::Destroyed
        && !inputs.is_empty()
        && !inputs.contains(&Some(Input::Manifest))
}

/// Whether a teardown has come so far that trust and documents are gone.
pub(super) fn is_withdrawn(draft: &Draft) -> bool {
    draft.keyring.lifecycle == Lifecycle::Destroying
        && draft.published.as_ref().is_some_and(|record| record.withdrawn)
}
