//! `rotate`'s writes, in an order that a crash at any point survives.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use super::draft::Draft;
use super::uploads::{Listing, Uploads};
use super::{Inputs, Rotate, changes, site, sources};
use crate::keys::Algorithm;
use crate::layout::Input;
use crate::manifest::KeySource;
use crate::memo::Recency;
use crate::metrics::Metric;
use crate::state::{Keyring, Lifecycle};
use crate::store::{Claim, Stored, Version};
use crate::{Period, Problem, Reason, Result};

/// KMS usually lists a new key within seconds, and at times takes minutes.
const SEARCH_FOR: Period = Period::from_secs(3600);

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

        let mut may_redraft = true;
        let (mut draft, new_key) = loop {
            let mut draft = inputs.begin();
            let new_key =
                self.complete(&mut draft, &inputs.listing, &uploads, Recency::Fresh).await?;
            draft.record_verdicts(&uploads, &purged);
            match self.take_claims(&draft.keyring, &claims(&known)).await {
                // Another issuer was a moment quicker. The next draft sees that and refuses.
                Err(problem)
                    if problem.reason == Reason::Claimed && std::mem::take(&mut may_redraft) => {}
                // What is left is a key that was served already, and has to stay.
                Err(problem) if problem.reason != Reason::Claimed => return Err(problem),
                _ => break (draft, new_key),
            }
        };
        let mut stored = inputs.keyring;
        if is_withdrawn(&draft) {
            self.bury(&mut draft, &inputs.listing).await?;
        }
        self.release_claims(&mut draft.keyring, &known).await;

        // A revocation is saved before KMS is called, and so is the intent to create a key.
        let search_until = draft.keyring.kms.search_until;
        if new_key.is_some() {
            draft.keyring.kms.search_until = Some(SEARCH_FOR.after(draft.now));
            draft.keyring.key_problem = known.key_problem;
        }
        self.save(&mut draft.keyring, &mut stored).await?;
        let deleted = self.delete_spent(&mut draft.keyring).await;
        if let Some(algorithm) = new_key
            && self.create_standby(&mut draft, algorithm).await
        {
            draft.keyring.kms.search_until = search_until;
        }
        self.save(&mut draft.keyring, &mut stored).await?;
        uploads.problem.map_or(deleted, Err)?;
        Ok(draft.keyring)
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

    /// The alarm comes first, so that no crash can delete the evidence unannounced.
    pub(super) async fn delete_private(&self, version: &Version) -> Result<()> {
        Metric::PrivateKeyUploads.emit(&self.env.stack, 1);
        tracing::error!(
            security_event = "private_key_uploaded",
            version.key,
            version.id,
            "a private key was uploaded"
        );
        self.control.bucket.delete_version(version).await
    }

    async fn take_claims(&self, keyring: &Keyring, held: &BTreeSet<Claim>) -> Result<()> {
        let new = &claims(keyring) - held;
        join_all(new.iter().map(|claim| self.claims().take(claim, &keyring.name)))
            .await
            .into_iter()
            .collect()
    }

    /// A failure must not hold up the keyring, so it is noted there for the next run.
    async fn release_claims(&self, keyring: &mut Keyring, before: &Keyring) {
        keyring.unreleased.clear();
        for claim in &(&claims(before) | &before.unreleased) - &claims(keyring) {
            if let Err(problem) = self.claims().release(&claim, &keyring.name).await {
                tracing::warn!(%problem, "a claim is not given up yet");
                keyring.unreleased.insert(claim);
            }
        }
    }

    /// Writes the keyring as a new generation, if it differs from the stored one.
    async fn save(
        &self,
        keyring: &mut Keyring,
        stored: &mut Option<Stored<Keyring>>,
    ) -> Result<()> {
        let before = stored.as_ref().map(|stored| &stored.value);
        if before == Some(keyring) {
            return Ok(());
        }
        keyring.generation = keyring.generation.saturating_add(1);
        // Logged first: a line too many is better than a key that enters unseen.
        log_differences(before, keyring);
        let etag =
            self.control.write(&keyring.name, keyring, Stored::expect(stored.as_ref())).await?;
        *stored = Some(Stored { value: keyring.clone(), etag });
        Ok(())
    }

    /// Returns whether it is certain that no unrecorded key came of it.
    async fn create_standby(&self, draft: &mut Draft, algorithm: Algorithm) -> bool {
        let arn = match self.kms().create(&draft.keyring.name, algorithm).await {
            Ok(arn) => arn,
            Err(problem) => {
                let was_refused = !problem.reason.is_transient();
                draft.keyring.key_problem = Some(problem);
                return was_refused;
            }
        };
        match self.kms().new_public_key(&arn).await {
            Ok(key) => {
                // No one else can have claimed a new key, and it must be recorded whatever happens.
                if let Err(problem) =
                    self.claims().take(&sources::claim(&key.public), &draft.keyring.name).await
                {
                    tracing::warn!(%problem, "a new key is not claimed");
                }
                draft.add_standby(key);
                draft.keyring.key_problem = None;
            }
            Err(problem) => {
                (draft.keyring.kms.unread, draft.keyring.key_problem) = (Some(arn), Some(problem))
            }
        }
        true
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

    /// The end of a teardown: keys and inputs go, and the draft becomes a tombstone.
    async fn bury(&self, draft: &mut Draft, listing: &Listing) -> Result<()> {
        let may_have_strays =
            draft.source() == Some(KeySource::Kms) || draft.keyring.kms.search_until.is_some();
        let keyring = &mut draft.keyring;
        if may_have_strays {
            keyring.kms.spent.extend(self.kms().search(&keyring.name, Recency::Fresh).await?);
        }
        let listed = keyring.keys.iter().filter_map(|key| key.kms_arn.clone());
        keyring.kms.spent.extend(listed.chain(keyring.kms.unread.take()));
        self.delete_spent(keyring).await?;

        // Left in place, they would start a new issuer that trusts the old keys.
        for (_, version) in listing
            .present()
            .filter(|(path, _)| !matches!(Input::parse(path), Some(Input::Revoke(_))))
        {
            self.control.bucket.delete(&version.key, None).await?;
        }
        keyring.inputs.retain(|path, _| matches!(Input::parse(path), Some(Input::Revoke(_))));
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
}

/// Whether a teardown has come so far that trust and documents are gone.
pub(super) fn is_withdrawn(draft: &Draft) -> bool {
    draft.keyring.lifecycle == Lifecycle::Destroying
        && draft.published.as_ref().is_some_and(|record| record.withdrawn)
}

fn claims(keyring: &Keyring) -> BTreeSet<Claim> {
    keyring
        .site
        .iter()
        .flat_map(site::claims)
        .chain(keyring.public_keys().map(sources::claim))
        .collect()
}

fn log_differences(before: Option<&Keyring>, after: &Keyring) {
    for key in after
        .keys
        .iter()
        .filter(|key| before.is_none_or(|old| old.public_keys().all(|known| *known != key.public)))
    {
        let (kid, fingerprint) = (key.public.kid(), key.public.fingerprint());
        tracing::warn!(security_event = "key_added", issuer = %after.name, kid, %fingerprint, sources = ?key.sources, "a key entered the issuer");
    }
    for fingerprint in
        after.revoked.keys().filter(|&key| before.is_none_or(|old| !old.revoked.contains_key(key)))
    {
        tracing::warn!(security_event = "key_revoked", issuer = %after.name, %fingerprint, "a key was revoked");
    }
    for (path, input) in after
        .inputs
        .iter()
        .filter(|&(path, input)| before.is_none_or(|old| old.inputs.get(path) != Some(input)))
    {
        if let Some(problem) = &input.problem {
            tracing::warn!(path, reason = %problem.reason, %problem, "an input was refused");
        }
    }
    if let Some(problem) = &after.key_problem {
        tracing::warn!(reason = %problem.reason, %problem, "the keys are not as they should be");
    }
    for change in changes::between(before, after) {
        tracing::info!(%change, after.generation, "changed");
    }
}
