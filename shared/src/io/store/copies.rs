//! Finding the keyring in force, when any one copy of it may be lost, damaged or restored.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keywell_model::keys::Fingerprint;
use keywell_model::stack::layout::{self, Input};
use keywell_model::state::{Keyring, Published, Record};
use keywell_model::{Name, Result};

use super::{Control, Stored};

/// Each is read by itself, so that a revocation can go ahead with what there is.
pub(crate) struct Copies {
    pub stored: Result<Option<Stored<Option<Keyring>>>>,
    pub published: Result<Option<Published>>,
    recovery: Result<Option<Keyring>>,
    /// What lies, or once lay, under `revoke/`.
    requested: Result<BTreeSet<Fingerprint>>,
}

impl Control {
    pub(crate) async fn copies(&self, issuer: &Name) -> Copies {
        let key = Keyring::key(issuer);
        let (stored, published, recovery, requested) = tokio::join!(
            self.salvage(&key),
            self.consult(issuer),
            self.recovery_copy(issuer),
            self.requested_revocations(issuer)
        );
        Copies { stored, published, recovery, requested }
    }

    pub(crate) async fn recovery_copy(&self, issuer: &Name) -> Result<Option<Keyring>> {
        Ok(self.salvage(&layout::recovery_key(issuer)).await?.and_then(|stored| stored.value))
    }

    async fn requested_revocations(&self, issuer: &Name) -> Result<BTreeSet<Fingerprint>> {
        let prefix = Input::Revoke("").key(issuer);
        let versions = self.bucket.recent_versions(&prefix).await?;
        let names = versions.iter().filter_map(|version| version.key.strip_prefix(&prefix));
        Ok(names.filter_map(|name| name.parse().ok()).collect())
    }
}

impl Copies {
    /// Fails unless all could be read: the missing one might have a revocation.
    pub(crate) fn in_force(&self, now: Timestamp) -> Result<Option<Keyring>> {
        let Self { stored, published, recovery, requested } = self;
        let problems = [
            stored.as_ref().err(),
            published.as_ref().err(),
            recovery.as_ref().err(),
            requested.as_ref().err(),
        ];
        match problems.into_iter().flatten().next() {
            Some(problem) => Err(problem.clone()),
            None => Ok(self.best_known(now)),
        }
    }

    /// The newest copy that could be read, with every revocation that is known.
    pub(crate) fn best_known(&self, now: Timestamp) -> Option<Keyring> {
        let mut keyring = self.recorded()?;
        keyring.revoke(self.requested.iter().flatten().cloned(), now);
        Some(keyring)
    }

    /// The same, without the revocations that no stage has recorded yet.
    pub(crate) fn recorded(&self) -> Option<Keyring> {
        let published = self.published.iter().flatten().map(|record| &record.keyring);
        let stored = self.stored.iter().flatten().flat_map(|stored| &stored.value);
        Keyring::newest(published.chain(self.recovery.iter().flatten()).chain(stored))
    }
}
