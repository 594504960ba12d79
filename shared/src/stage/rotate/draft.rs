//! The next keyring, as it is worked out from the last one and the uploads. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::site::Location;
use super::uploads::{Content, Uploads};
use crate::keys::PublicKey;
use crate::layout::Input;
use crate::manifest::{KeySource, Manifest};
use crate::preview::join;
use crate::stack::Stack;
use crate::state::{
    InputRecord, Key, KeyState, Keyring, Lifecycle, Phase, Published, Revocation, SIGNER_CACHE,
    Status,
};
use crate::{Name, Problem, Reason, Result};

/// More removals than this at once need a confirmation, as does removing all.
const MAX_UNCONFIRMED_REMOVALS: usize = 5;
/// Keeps the status small when a whole folder is uploaded by mistake.
const MAX_STRAYS_REPORTED: usize = 20;

#[derive(Debug)]
pub(super) struct Draft {
    pub keyring: Keyring,
    /// `publish`'s record of this issuer.
    pub published: Option<Published>,
    /// The status, if it knows of a later keyring than any that is left.
    pub witness: Option<Status>,
    /// Why inputs are refused, by path.
    pub refusals: BTreeMap<String, Problem>,
    pub now: Timestamp,
}

impl Draft {
    /// Starts from the latest that anyone knows, since the keyring may be lost or restored.
    pub(super) fn begin(
        blank: Keyring,
        stored: Option<&Keyring>,
        published: Option<Published>,
        status: Option<Status>,
        now: Timestamp,
    ) -> Self {
        let copies = published.iter().map(|record| &record.keyring).chain(stored);
        let latest = copies.max_by_key(|keyring| keyring.generation).cloned();
        let witness = status.filter(|status| {
            latest.as_ref().is_none_or(|known| known.generation < status.generation)
        });
        let keyring = match &witness {
            Some(status) => recover(status, latest),
            None => latest.unwrap_or(blank),
        };
        let published = published.filter(|record| record.keyring.uid == keyring.uid);
        Self { keyring, published, witness, refusals: BTreeMap::new(), now }
    }

    /// A manifest on a tombstone starts a new issuer, which keeps only the revocations.
    pub(super) fn revive(&mut self, uid: String) {
        let Keyring { name, generation, revoked, scanned, .. } = self.keyring.clone();
        self.keyring = Keyring { generation, revoked, scanned, ..Keyring::new(name, uid) };
        (self.published, self.witness) = (None, None);
    }

    pub(super) fn source(&self) -> Option<KeySource> {
        self.keyring.manifest().map(|manifest| manifest.keys.source)
    }

    pub(super) fn refuse(&mut self, input: Input<'_>, problem: Problem) {
        self.refusals.insert(input.to_string(), problem);
    }

    /// Checks all about a manifest that needs no look at the public bucket.
    pub(super) fn vet(&self, stack: &Stack, manifest: &Manifest) -> Result<()> {
        let issuer = &self.keyring.name;
        if self.keyring.lifecycle == Lifecycle::Destroying && self.keyring.manifest.is_some() {
            let message = "the issuer is being destroyed";
            return Err(Problem::new(
                Reason::Destroying,
                message,
                "upload the manifest again once that is done",
            ));
        }
        if manifest.name != *issuer {
            let message =
                format!("the manifest names {}, but lies in the folder of {issuer}", manifest.name);
            return Err(Problem::new(
                Reason::InvalidManifest,
                message,
                "upload it as input/<its name>/manifest.yaml",
            ));
        }
        let place = |manifest: &Manifest| {
            (manifest.keys.issuer.clone()).ok_or_else(|| manifest.path().to_owned())
        };
        if self.is_pinned()
            && self.keyring.manifest().is_some_and(|old| place(old) != place(manifest))
        {
            return Err(self.pinned());
        }
        let grants = manifest.identities.values().flat_map(|identity| identity.grants.iter());
        grants
            .flat_map(|grant| grant.custom_parameters.values())
            .try_for_each(|name| check_parameter(stack, name))
    }

    pub(super) fn check_removals(&self, manifest: &Manifest) -> Result<()> {
        let granted = |manifest: &Manifest| -> BTreeSet<Name> {
            let identities = manifest
                .identities
                .iter()
                .filter(|(_, identity)| identity.grants.iter().next().is_some());
            identities.map(|(name, _)| name.clone()).collect()
        };
        let witnessed =
            || self.witness.iter().flat_map(|status| status.outputs.keys().cloned()).collect();
        let before = self.keyring.manifest().map_or_else(witnessed, granted);
        let removed = &before - &granted(manifest);
        if removed.is_empty() || (removed.len() <= MAX_UNCONFIRMED_REMOVALS && removed != before) {
            return Ok(());
        }
        Err(Problem::new(
            Reason::RemovalHeld,
            format!(
                "the manifest removes {} of {} identities: {}",
                removed.len(),
                before.len(),
                join(&removed)
            ),
            format!(
                "if you mean it, run `keywell apply --allow-removal`, or upload the manifest's version ID as {}",
                Input::Confirm.key(&self.keyring.name),
            ),
        ))
    }

    /// Whether the place for `manifest`'s documents is still to be looked at.
    pub(super) fn needs_location(&self, manifest: &Manifest) -> bool {
        manifest.keys.source != KeySource::External
            && !(self.keyring.pinned && self.keyring.site.is_some())
    }

    /// Puts a vetted manifest in force. `location` is given if it [was needed](Self::needs_location).
    pub(super) fn accept(
        &mut self,
        manifest: Manifest,
        warnings: Vec<String>,
        location: Option<Location>,
    ) -> Result<()> {
        let url = location
            .as_ref()
            .map(|found| &found.url)
            .or(manifest.keys.issuer.as_ref())
            .or(self.keyring.url.as_ref());
        if self.is_pinned() && url != self.keyring.url.as_ref() {
            return Err(self.pinned());
        }
        self.keyring.url = url.cloned();
        if manifest.keys.source == KeySource::External {
            self.keyring.site = None;
        }
        if let Some(Location { site, keys, max_age, .. }) = location {
            self.keyring.site = Some(site);
            self.keyring.caching.longest = self.keyring.caching.longest.max(max_age);
            self.import(keys);
        }
        // Tokens that were minted under the old manifest may outlive the new `retain`.
        if let Some(ttl) = self
            .keyring
            .manifest()
            .map(Manifest::longest_ttl)
            .filter(|ttl| *ttl > manifest.keys.retain)
        {
            let expiry = Some(ttl.after(SIGNER_CACHE.after(self.now)));
            for key in self.keyring.keys.iter_mut().filter(|key| key.phase == Phase::Current) {
                key.keep_until = key.keep_until.max(expiry);
            }
        }
        self.keyring.manifest = Some(manifest);
        self.keyring.warnings = warnings;
        Ok(())
    }

    /// An issuer that has never been served follows a corrected `BaseUrl`.
    pub(super) fn rebase(&mut self, stack: &Stack) {
        let Keyring { generation, manifest: Some(manifest), site: Some(site), url, .. } =
            &mut self.keyring
        else {
            return;
        };
        let has_failed = |record: &Published| {
            record.keyring.generation == *generation
                && record.problem.is_some()
                && !record.was_served
        };
        if let Ok(new) = Location::standard(stack, manifest.path())
            && self.published.as_ref().is_some_and(has_failed)
            && !site.adopted
            && site.bucket == new.site.bucket
        {
            (*url, *site) = (Some(new.url), new.site);
        }
    }

    /// Takes in the inputs that are requests rather than content. Their paths are enough for a
    /// revocation, which so works whatever else is wrong, and even if it is deleted again.
    pub(super) fn take_requests(&mut self, uploads: &Uploads) {
        self.keyring.abandoned.clear();
        for path in uploads.latest_versions.keys() {
            let is_new =
                self.keyring.inputs.get(path).is_none_or(|record| record.problem.is_some());
            let outcome = match Input::parse(path) {
                Some(Input::Revoke(fingerprint)) => fingerprint.parse().map(|fingerprint| {
                    self.keyring
                        .revoked
                        .entry(fingerprint)
                        .or_insert(Revocation { at: self.now, kid: None });
                }),
                _ if !uploads.present.contains_key(path) => continue,
                Some(Input::Rotate(_)) if is_new => self.request_rotation(),
                Some(Input::Abandon(connection)) => connection.parse().map(|name| {
                    self.keyring.abandoned.insert(name);
                }),
                Some(Input::Destroy) if uploads.bytes(Input::Destroy).is_some() => {
                    self.destroy(uploads.word(Input::Destroy))
                }
                Some(_) => continue,
                None => Err(Problem::new(
                    Reason::InvalidInput,
                    "keywell reads no such input",
                    "delete it; the manifest is manifest.yaml, and key files go under keys/",
                )),
            };
            self.refusals.extend(outcome.err().map(|problem| (path.clone(), problem)));
        }
    }

    /// Records the verdict on each input. `purged` has the private uploads that were just deleted.
    pub(super) fn record_verdicts(&mut self, uploads: &Uploads, purged: &BTreeMap<String, String>) {
        let before = std::mem::take(&mut self.keyring.inputs);
        let latest = |path: &String| uploads.latest_versions.get(path).cloned().unwrap_or_default();
        let mut strays = 0;
        for (path, upload) in &uploads.present {
            strays += usize::from(Input::parse(path).is_none());
            let problem = match upload.content {
                _ if Input::parse(path).is_none() && strays > MAX_STRAYS_REPORTED => continue,
                Content::Unreadable => {
                    self.keyring
                        .inputs
                        .extend(before.get(path).map(|old| (path.clone(), old.clone())));
                    continue;
                }
                Content::Private => Some(private_key()),
                Content::Bytes(_) | Content::NotNeeded => self.refusals.get(path).cloned(),
            };
            self.keyring.inputs.insert(
                path.clone(),
                InputRecord { version_id: upload.version_id.clone(), problem, uncovered: None },
            );
        }
        // The refusal of a private key outlasts its object, until that path is written or deleted.
        self.keyring
            .inputs
            .extend(before.into_iter().filter(|(path, old)| old.uncovered == Some(latest(path))));
        for (path, version_id) in purged {
            let record = InputRecord {
                version_id: version_id.clone(),
                problem: Some(private_key()),
                uncovered: Some(latest(path)),
            };
            self.keyring.inputs.insert(path.clone(), record);
        }
        self.keyring.scanned.clone_from(&uploads.scanned);
    }

    fn request_rotation(&mut self) -> Result<()> {
        if self.source() != Some(KeySource::Kms) {
            let hint = "delete this request; a cluster changes its own key, and you upload the new one first";
            return Err(Problem::new(
                Reason::InvalidInput,
                "only KMS keys are rotated on request",
                hint,
            ));
        }
        self.keyring.kms.rotation_requested = true;
        Ok(())
    }

    fn destroy(&mut self, uid: Option<String>) -> Result<()> {
        if uid.as_ref() != Some(&self.keyring.uid) {
            let hint =
                "delete it, or to destroy the issuer write the `uid` from its status into it";
            return Err(Problem::new(
                Reason::InvalidInput,
                "it does not hold this issuer's uid",
                hint,
            ));
        }
        if self.keyring.lifecycle == Lifecycle::Active {
            self.keyring.lifecycle = Lifecycle::Destroying;
        }
        Ok(())
    }

    /// Takes in keys that are served already, so that their tokens keep working.
    fn import(&mut self, served: Vec<PublicKey>) {
        for public in served {
            let mut key = Key::new(public, Phase::Current, self.now);
            if let Some(status) = &self.witness {
                // A key that the status does not know was put there by someone else.
                let Some(known) =
                    status.keys.iter().find(|known| known.fingerprint == *key.public.fingerprint())
                else {
                    continue;
                };
                (key.since, key.sources) = (known.since, known.sources.iter().cloned().collect());
                match known.state {
                    KeyState::Next => key.phase = Phase::Next,
                    KeyState::Retiring => {
                        (key.phase, key.keep_until) = (Phase::Retiring, known.changes_at)
                    }
                    KeyState::Current | KeyState::Revoked => {}
                }
            }
            if self.keyring.public_keys().all(|other| other.kid() != key.public.kid()) {
                self.keyring.keys.push(key);
            }
        }
        self.keyring.pinned |= !self.keyring.keys.is_empty();
    }

    /// An external issuer has no keys of its own, and is pinned once it has been reached.
    fn is_pinned(&self) -> bool {
        let was_served =
            |record: &Published| record.was_served && record.keyring.url == self.keyring.url;
        self.keyring.pinned || self.published.as_ref().is_some_and(was_served)
    }

    fn pinned(&self) -> Problem {
        Problem::new(
            Reason::UrlPinned,
            format!(
                "the issuer is {}, and its URL cannot change",
                self.keyring.url.as_deref().unwrap_or_default()
            ),
            "restore `path`, `keys.source` and `keys.issuer`; for another URL, make another issuer",
        )
    }
}

/// What the status can vouch for. The manifest and the keys are found again afterwards.
fn recover(status: &Status, outdated: Option<Keyring>) -> Keyring {
    let revocations = status.keys.iter().filter(|key| key.state == KeyState::Revoked);
    let revocations = revocations.map(|key| {
        (key.fingerprint.clone(), Revocation { at: key.since, kid: Some(key.kid.clone()) })
    });
    let accepted = status.inputs.iter().filter(|(_, input)| input.accepted);
    let record = |version_id| InputRecord { version_id, problem: None, uncovered: None };
    let is_published = status.keys.iter().any(|key| key.state != KeyState::Revoked)
        || status.ready
        || !status.outputs.is_empty();
    Keyring {
        generation: status.generation,
        lifecycle: status.lifecycle,
        url: status.url.clone(),
        pinned: is_published && status.url.is_some(),
        revoked: outdated.into_iter().flat_map(|old| old.revoked).chain(revocations).collect(),
        inputs: accepted
            .map(|(path, input)| (path.clone(), record(input.version_id.clone())))
            .collect(),
        ..Keyring::new(status.name.clone(), status.uid.clone())
    }
}

fn check_parameter(stack: &Stack, name: &str) -> Result<()> {
    let hint = match &stack.extra_parameter_prefix {
        _ if stack.allows_parameter(name) => return Ok(()),
        Some(prefix) => format!(
            "choose a name under {prefix}/, the stack's ExtraParameterPrefix, and outside /{}/",
            stack.name
        ),
        None => "deploy the stack with an ExtraParameterPrefix that it lies under".to_owned(),
    };
    Err(Problem::new(
        Reason::InvalidManifest,
        format!("keywell may not write the parameter {name}"),
        hint,
    ))
}

fn private_key() -> Problem {
    Problem::new(
        Reason::PrivateKey,
        "the upload held a private key, so it was refused and is deleted",
        "treat that key as leaked and replace it; `keywell keys push` uploads only public halves",
    )
}
