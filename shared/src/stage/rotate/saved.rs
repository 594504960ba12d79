//! Writing the keyring and its recovery copy, and holding the claims that go with them.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use jiff::Timestamp;
use keywell_model::stack::layout::recovery_key;
use keywell_model::state::{Claim, Keyring};
use keywell_model::{Name, Result};

use super::{Rotate, changes, site, sources};
use crate::io::store::Stored;

/// The two objects, as this run last read or wrote them.
pub(super) struct Saved {
    pub keyring: Option<Stored<Keyring>>,
    /// A damaged one is simply written again.
    pub recovery: Option<Stored<Option<Keyring>>>,
}

impl Saved {
    pub(super) fn keyring(&self) -> Option<&Keyring> {
        self.keyring.as_ref().map(|stored| &stored.value)
    }

    pub(super) fn recovery(&self) -> Option<&Keyring> {
        self.recovery.as_ref()?.value.as_ref()
    }

    /// The claims that are certain to be taken. With no recovery copy, theirs may be missing too.
    fn held(&self) -> BTreeSet<Claim> {
        self.recovery().map(|copy| &claims(copy) - &copy.unreleased).unwrap_or_default()
    }
}

impl Rotate {
    /// Writes the keyring as a new generation if it differs from the stored one, and then its copy.
    pub(super) async fn save(&self, keyring: &mut Keyring, saved: &mut Saved) -> Result<()> {
        if saved.keyring() != Some(keyring) {
            let expect = Stored::expect(saved.keyring.as_ref());
            let etag = self.write_keyring(saved.keyring(), keyring, expect).await?;
            saved.keyring = Some(Stored { value: keyring.clone(), etag });
        }
        self.save_copy(keyring, saved).await
    }

    /// Writes the revocations that no copy has yet. Only they are worth overwriting a damaged keyring.
    pub(super) async fn save_revocations(&self, issuer: &Name) -> Result<()> {
        let copies = self.control.copies(issuer).await;
        let Some((before, mut keyring)) =
            copies.recorded().zip(copies.best_known(Timestamp::now()))
        else {
            return Ok(());
        };
        if keyring.revokes_more_than(Some(&before)) {
            keyring.unreleased.extend(&claims(&before) - &claims(&keyring));
            let stored = copies.stored?;
            self.write_keyring(Some(&before), &mut keyring, Stored::expect(stored.as_ref()))
                .await?;
        }
        Ok(())
    }

    /// Takes what `next` needs. The intent goes into the recovery copy first, which sets off no
    /// stage, so that the run after a crash can give up what is no longer wanted by then.
    pub(super) async fn take_claims(
        &self,
        known: &Keyring,
        next: &Keyring,
        saved: &mut Saved,
    ) -> Result<()> {
        let new = &claims(next) - &saved.held();
        if new.is_empty() {
            return Ok(());
        }
        let mut intent = known.clone();
        let earlier = saved.recovery().into_iter().flat_map(|copy| &copy.unreleased);
        intent.unreleased.extend(earlier.chain(&new).cloned());
        self.save_copy(&intent, saved).await?;
        let taken = new.iter().map(|claim| self.claims().take(claim, &next.name));
        join_all(taken).await.into_iter().collect()
    }

    /// A failure must not hold up the keyring, so it is noted there for the next run.
    pub(super) async fn release_claims(&self, known: &Keyring, next: &mut Keyring, saved: &Saved) {
        let copies = [known].into_iter().chain(saved.keyring()).chain(saved.recovery());
        let perhaps_held = copies.flat_map(|copy| &claims(copy) | &copy.unreleased);
        next.unreleased.clear();
        for claim in &BTreeSet::from_iter(perhaps_held) - &claims(next) {
            if let Err(problem) = self.claims().release(&claim, &next.name).await {
                tracing::warn!(%problem, "a claim is not given up yet");
                next.unreleased.insert(claim);
            }
        }
    }

    async fn write_keyring(
        &self,
        before: Option<&Keyring>,
        keyring: &mut Keyring,
        expect: Option<&str>,
    ) -> Result<String> {
        keyring.generation = keyring.generation.saturating_add(1);
        // Logged first: a line too many is better than a key that enters unseen.
        changes::log(before, keyring);
        self.control.write(&keyring.name, keyring, expect).await
    }

    async fn save_copy(&self, keyring: &Keyring, saved: &mut Saved) -> Result<()> {
        if saved.recovery() != Some(keyring) {
            let expect = Stored::expect(saved.recovery.as_ref());
            let etag = self.control.write_at(&recovery_key(&keyring.name), keyring, expect).await?;
            saved.recovery = Some(Stored { value: Some(keyring.clone()), etag });
        }
        Ok(())
    }
}

fn claims(keyring: &Keyring) -> BTreeSet<Claim> {
    let paths = keyring.site.iter().flat_map(site::claims);
    paths.chain(keyring.public_keys().map(sources::claim)).collect()
}
