//! Finding the keyring in force, when any one copy of it may be lost, damaged or restored.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keywell_model::keys::Fingerprint;
use keywell_model::stack::layout;
use keywell_model::state::{Keyring, Published, Record};
use keywell_model::{Name, Result};

use super::{Control, Stored};

/// Each is read by itself, so that a revocation can go ahead with what there is.
pub(crate) struct Copies {
    pub stored: Result<Option<Stored<Option<Keyring>>>>,
    published: Result<Option<Published>>,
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
        let prefix = layout::revocations_prefix(issuer);
        let versions = self.bucket.recent_versions(&prefix).await?;
        let names = versions.iter().filter_map(|version| version.key.strip_prefix(&prefix));
        Ok(names.filter_map(|name| name.parse().ok()).collect())
    }
}

impl Copies {
    /// Fails unless all could be read: the missing one might have a revocation.
    pub(crate) fn in_force(&self, now: Timestamp) -> Result<Option<Keyring>> {
        self.stored.as_ref().map_err(Clone::clone)?;
        self.published.as_ref().map_err(Clone::clone)?;
        self.recovery.as_ref().map_err(Clone::clone)?;
        self.requested.as_ref().map_err(Clone::clone)?;
        Ok(self.best_known(now))
    }

    /// The newest copy that could be read, with every revocation that is known.
    pub(crate) fn best_known(&self, now: Timestamp) -> Option<Keyring> {
        let mut keyring = self.recorded()?;
        keyring.revoke(self.requested.iter().flatten().cloned(), now);
        Some(keyring)
    }

    /// The same, without the revocations that no stage has recorded yet.
    pub(crate) fn recorded(&self) -> Option<Keyring> {
        let stored = self.stored.iter().flatten().find_map(|stored| stored.value.as_ref());
        Keyring::newest(self.published(), self.recovery.iter().flatten().next(), stored)
    }

    /// The copy in `publish`'s record.
    pub(crate) fn published(&self) -> Option<&Keyring> {
        self.published.iter().flatten().map(|record| &record.keyring).next()
    }
}
