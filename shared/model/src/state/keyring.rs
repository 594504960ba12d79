//! `rotate`'s record: the accepted manifest and the keys.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Claim, Lineage, Record, Revocation, Suspensions, Versioned};
use crate::hash::short_hash;
use crate::keys::discovery::DISCOVERY_PATH;
use crate::keys::{Fingerprint, PublicKey};
use crate::manifest::{KeySettings, KeySource, Manifest};
use crate::{Name, Period, Problem};

/// How long `mint` may go on using a keyring that it has read.
pub const SIGNER_CACHE: Period = Period::from_secs(5);
/// The source of keys that were served before keywell knew whose they are.
pub const IMPORTED: &str = "imported";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Keyring {
    pub format: u32,
    pub name: Name,
    /// Tells this issuer from an earlier one of the same name.
    pub uid: String,
    pub generation: u64,
    pub lifecycle: Lifecycle,
    /// The last manifest that was accepted.
    pub manifest: Option<Manifest>,
    pub warnings: Vec<String>,
    /// An earlier release read `manifest`, in a way that matters, so its upload is read again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rereads_manifest: bool,
    /// The version of the `confirm` that names `manifest`, if one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confirmation: Option<String>,
    #[serde(default, skip_serializing_if = "Lineage::is_empty")]
    pub lineage: Lineage,
    pub url: Option<String>,
    /// `None` for an external issuer.
    pub site: Option<Site>,
    /// Set with the first key. From then on no manifest can change `url` or `site`.
    pub pinned: bool,
    pub inputs: BTreeMap<String, InputRecord>,
    /// By path: the newest version that has been searched for private keys.
    pub scanned: BTreeMap<String, String>,
    /// The keys to publish. No two have the same `kid`.
    pub keys: Vec<Key>,
    /// The latest keys to have left in the ordinary way, oldest first. One may yet turn out leaked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retired: Vec<Fingerprint>,
    /// By source: when its node means to have replaced its key.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub due: BTreeMap<String, Timestamp>,
    pub revoked: BTreeMap<Fingerprint, Revocation>,
    #[serde(default, skip_serializing_if = "Suspensions::is_empty")]
    pub suspensions: Suspensions,
    /// Why the last attempt to fetch or create a key failed.
    pub key_problem: Option<Problem>,
    pub kms: KmsLedger,
    pub caching: Caching,
    /// Claims that the issuer may hold without needing them.
    #[serde(default)]
    pub unreleased: BTreeSet<Claim>,
    /// Connections at which what cannot be removed is forgotten.
    pub abandoned: BTreeSet<Name>,
}

impl Versioned for Keyring {
    const FORMAT: u32 = 2;

    fn upgrade(&mut self) {
        // Format 1 gave adopted keys no source, so the first upload would retire them.
        let awaits_first_upload = self.format == 1
            && self.site.as_ref().is_some_and(|site| site.adopted)
            && self.source() != Some(KeySource::Kms)
            && self.keys.iter().all(|key| key.sources.is_empty());
        for key in &mut self.keys {
            if awaits_first_upload && key.phase == Phase::Current {
                key.sources.insert(IMPORTED.to_owned());
            }
        }
        // Format 1 filled in what an `adopt` left out, and took any pattern for an outside issuer.
        self.rereads_manifest |= self.format == 1
            && self.manifest().is_some_and(|manifest| {
                manifest.keys.issuer.is_some()
                    || manifest.mint.values().any(|rule| rule.from.contains(':'))
                    || manifest.grants().any(|(_, grant)| grant.adopt.is_some())
            });
        self.format = Self::FORMAT;
    }
}

impl Record for Keyring {
    const PREFIX: &'static str = "state/keyring/";
}

impl Keyring {
    /// Half of what AWS STS takes of one key type, which is the lowest limit known.
    pub const MAX_KEYS: usize = 50;

    pub fn new(name: Name, uid: String) -> Self {
        Self {
            format: Self::FORMAT,
            name,
            uid,
            generation: 0,
            lifecycle: Lifecycle::Active,
            manifest: None,
            warnings: Vec::new(),
            rereads_manifest: false,
            confirmation: None,
            lineage: Lineage::default(),
            url: None,
            site: None,
            pinned: false,
            inputs: BTreeMap::new(),
            scanned: BTreeMap::new(),
            keys: Vec::new(),
            retired: Vec::new(),
            due: BTreeMap::new(),
            revoked: BTreeMap::new(),
            suspensions: Suspensions::default(),
            key_problem: None,
            kms: KmsLedger::default(),
            caching: Caching::default(),
            unreleased: BTreeSet::new(),
            abandoned: BTreeSet::new(),
        }
    }

    /// A keyring with nothing of this one's but what outlasts an issuer.
    #[must_use]
    pub fn remains(&self, uid: String) -> Self {
        let Self { name, generation, revoked, suspensions, .. } = self.clone();
        Self { generation, revoked, suspensions, ..Self::new(name, uid) }
    }

    /// The manifest in force.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    pub fn source(&self) -> Option<KeySource> {
        self.manifest().map(|manifest| manifest.keys.source)
    }

    pub fn expire_after(&self) -> Option<Period> {
        self.manifest()?.keys.expire_after
    }

    /// Whether it has no key only because no short-lived cluster is running.
    pub fn is_idle(&self) -> bool {
        self.expire_after().is_some() && self.keys.is_empty()
    }

    /// The key that `mint` signs with, and its ARN.
    pub fn signer(&self) -> Option<(&PublicKey, &str)> {
        if self.lifecycle != Lifecycle::Active {
            return None;
        }
        let key = self.kms_key(Phase::Current)?;
        Some((&key.public, key.kms_arn.as_deref()?))
    }

    /// The signer or the standby.
    pub fn kms_key(&self, phase: Phase) -> Option<&Key> {
        self.keys.iter().find(|key| key.phase == phase && key.kms_arn.is_some())
    }

    /// Whether someone other than KMS may be signing with one of the keys.
    pub fn has_cluster_key(&self) -> bool {
        self.keys.iter().any(|key| key.phase == Phase::Current && key.kms_arn.is_none())
    }

    /// From when a standby that has been served since `seen_at` may sign.
    pub fn signs_from(
        &self,
        standby: &Key,
        seen_at: Timestamp,
        settings: &KeySettings,
    ) -> Timestamp {
        let earliest =
            settings.publish_ahead().after(seen_at).max(self.caching.trusted_at(seen_at));
        standby.signs_from.map_or(earliest, |stored| stored.max(earliest))
    }

    /// From when the signing key should make way for the standby.
    pub fn rotation_due(&self, current: &Key, settings: &KeySettings) -> Timestamp {
        let is_unwanted =
            self.kms.rotation_requested || current.public.algorithm() != settings.algorithm();
        if is_unwanted { current.since } else { settings.rotate_every().after(current.since) }
    }

    /// Ties a key set to a generation, which so shows that an earlier keyring is a restored one.
    /// The `uid` is not public, so being able to write the public bucket is not enough to forge it.
    pub fn stamp(&self, generation: u64, key_set: &[u8]) -> String {
        let text = format!("{} {generation} {}", self.uid, String::from_utf8_lossy(key_set));
        format!("{generation}-{}", short_hash(&text, 32))
    }

    /// The generation that a key set was written from. Zero unless its stamp is this issuer's.
    pub fn generation_of(&self, key_set: &[u8], stamp: Option<&str>) -> u64 {
        let stamp = stamp.unwrap_or_default();
        let claimed = stamp.split('-').next().and_then(|number| number.parse().ok());
        claimed.filter(|&number| self.stamp(number, key_set) == stamp).unwrap_or(0)
    }

    /// Where the documents lie, once there has been a key to put there.
    pub fn pinned_site(&self) -> Option<&Site> {
        if self.pinned { self.site.as_ref() } else { None }
    }

    /// Notes the keys that `earlier` has, and that have left since without being revoked.
    pub fn note_retired(&mut self, earlier: &Self) {
        let gone = earlier.public_keys().filter(|key| !self.has_key(key));
        let gone = Vec::from_iter(gone.map(|key| key.fingerprint().clone()));
        self.retired.extend(gone);
        self.retired.retain(|retired| {
            !self.revoked.contains_key(retired)
                && self.keys.iter().all(|key| key.public.fingerprint() != retired)
        });
        self.retired.drain(..self.retired.len().saturating_sub(Self::MAX_KEYS));
    }

    pub fn has_key(&self, public: &PublicKey) -> bool {
        self.public_keys().any(|key| key == public)
    }

    pub fn public_keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.keys.iter().map(|key| &key.public)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lifecycle {
    #[default]
    Active,
    Destroying,
    /// A tombstone, which keeps the revocations and suspensions.
    Destroyed,
}

/// Where the two documents lie.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Site {
    pub bucket: String,
    pub discovery_key: String,
    pub key_set_key: String,
    pub jwks_uri: String,
    /// The documents were there first, so they are never deleted.
    pub adopted: bool,
}

impl Site {
    /// The manifest's `path`.
    pub fn path(&self) -> &str {
        self.discovery_key.trim_end_matches(DISCOVERY_PATH).trim_end_matches('/')
    }

    /// Whether verifiers fetch straight from S3, with no cache between.
    pub fn is_direct(&self) -> bool {
        let forms = [format!("//{}.s3", self.bucket), format!("/{}/", self.bucket)];
        forms.iter().any(|form| self.jwks_uri.contains(form))
    }

    /// Whether these are someone else's documents, which may be public by their ACLs alone.
    pub fn may_rely_on_acls(&self) -> bool {
        self.adopted && self.is_direct()
    }
}

/// The verdict on one object under `input/<issuer>/`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InputRecord {
    pub version_id: String,
    pub problem: Option<Problem>,
    /// When a private upload is deleted, the version under it becomes the newest again. This is
    /// that version (empty if there is none), so that it is not taken for a new upload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncovered: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    pub public: PublicKey,
    pub phase: Phase,
    /// When the key entered its phase.
    pub since: Timestamp,
    /// The key sources that hold it.
    pub sources: BTreeSet<String>,
    /// Set until KMS is to delete the key.
    pub kms_arn: Option<String>,
    /// The key stays published at least until then. Only ever moves later.
    pub keep_until: Option<Timestamp>,
    /// A standby key does not sign before then. Only ever moves later.
    pub signs_from: Option<Timestamp>,
    /// A retiring KMS key that was the signer, and that verifiers so have.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_signed: bool,
}

impl Key {
    pub fn new(public: PublicKey, phase: Phase, now: Timestamp) -> Self {
        let sources = BTreeSet::new();
        Self {
            public,
            phase,
            since: now,
            sources,
            kms_arn: None,
            keep_until: None,
            signs_from: None,
            has_signed: false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Phase {
    Next,
    Current,
    Retiring,
}

/// What `rotate` owes KMS, and the requests to rotate that it has seen.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KmsLedger {
    /// Until then KMS may hold a key of this issuer that is recorded nowhere, and each run looks.
    pub search_until: Option<Timestamp>,
    /// A key that was created, but whose public half KMS does not give out yet.
    pub unread: Option<String>,
    /// Keys that no longer sign, and are yet to be scheduled for deletion.
    pub spent: BTreeSet<String>,
    pub rotation_requested: bool,
    /// The signer was revoked, and no key has taken over. Unlike a first wait, that is an outage.
    #[serde(default)]
    pub signer_lost: bool,
}

/// Bounds how stale a verifier's copy of the key set can be, across changes of `cacheFor`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Caching {
    /// The longest `max-age` that the bucket may still be handing out.
    pub longest: Option<Period>,
    /// Until then a verifier may hold a copy with an earlier, longer `max-age`.
    pub stale_until: Option<Timestamp>,
}

impl Caching {
    /// When every verifier has a key that was first served at `seen_at`.
    pub fn trusted_at(&self, seen_at: Timestamp) -> Timestamp {
        let refreshed = self.longest.map_or(seen_at, |longest| longest.after(seen_at));
        refreshed.max(self.stale_until.unwrap_or(refreshed))
    }
}
