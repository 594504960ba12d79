//! The next keyring, as it is worked out from the last one and the uploads. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use keywell_model::manifest::{KeySource, Manifest};
use keywell_model::stack::Stack;
use keywell_model::stack::layout::Input;
use keywell_model::state::{
    IMPORTED, InputRecord, Key, Keyring, Lifecycle, Phase, Published, Revocation, SIGNER_CACHE,
    Status, Suspensions,
};
use keywell_model::{Period, Problem, Reason, Result};

use super::edit::{Edit, Object};
use super::site::{Location, Search};
use super::uploads::{Content, Uploads};

/// Keeps the status small when a whole folder is uploaded by mistake.
const MAX_STRAYS_REPORTED: usize = 20;

#[derive(Debug)]
pub(crate) struct Draft {
    pub keyring: Keyring,
    /// `publish`'s record of this issuer.
    pub published: Option<Published>,
    pub traces: Traces,
    /// The objects that the status shows. That it lacks one proves nothing.
    pub in_service: BTreeSet<Object>,
    /// What a confirmation has let through in this run.
    pub confirmed: Option<Problem>,
    /// Why inputs are refused, by path.
    pub refusals: BTreeMap<String, Problem>,
    /// Someone else has taken the place of the manifest in force, before its first key.
    pub has_lost_place: bool,
    /// The manifest was lost and is back, so only a search can tell which keys KMS has.
    pub recovers_kms_keys: bool,
    pub now: Timestamp,
}

/// What an issuer whose manifest is lost still has in SSM and KMS.
#[derive(Debug, Clone, Default)]
pub(crate) struct Traces {
    pub url: String,
    pub objects: BTreeSet<Object>,
    pub has_kms_keys: bool,
    pub expire_after: Option<Period>,
    pub suspensions: Suspensions,
}

impl Draft {
    pub(super) fn begin(
        mut keyring: Keyring,
        published: Option<Published>,
        status: Option<&Status>,
        now: Timestamp,
    ) -> Self {
        if let Some(status) = status {
            if status.generation > keyring.generation {
                keyring =
                    start_over(&keyring, status.generation, status.uid.clone(), status.lifecycle);
            }
            keyring.suspensions.merge(status.suspensions.clone());
            for key in status.revoked_keys() {
                let kid = Some(key.kid.clone());
                let revocation = Revocation { kid, ..Revocation::new(key.since) };
                keyring.revoked.entry(key.fingerprint.clone()).or_insert(revocation);
            }
        }
        let in_service = status
            .iter()
            .flat_map(|status| &status.outputs)
            .flat_map(|(name, at)| at.keys().map(move |connection| Object::new(name, connection)));
        Self {
            in_service: in_service.collect(),
            published: published.filter(|record| record.keyring.uid == keyring.uid),
            keyring,
            traces: Traces::default(),
            confirmed: None,
            refusals: BTreeMap::new(),
            has_lost_place: false,
            recovers_kms_keys: false,
            now,
        }
    }

    pub(super) fn takes_keys(&self) -> bool {
        self.keyring.lifecycle == Lifecycle::Active && !self.has_lost_place
    }

    /// Starts over if the key set was written from a later keyring than any that is left.
    pub(super) fn catch_up(&mut self, served_generation: u64) {
        if served_generation > self.keyring.generation {
            let uid = self.keyring.uid.clone();
            self.keyring = start_over(&self.keyring, served_generation, uid, Lifecycle::Active);
        }
    }

    /// A manifest on a tombstone starts a new issuer, which keeps only what is lasting.
    pub(super) fn revive(&mut self, uid: String) {
        self.keyring =
            Keyring { scanned: self.keyring.scanned.clone(), ..self.keyring.remains(uid) };
        self.published = None;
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
        let old_issuer = self.keyring.manifest().map(|old| &old.keys.issuer);
        let moves = old_issuer.is_some_and(|old| *old != manifest.keys.issuer)
            || self.keyring.site.as_ref().is_some_and(|site| site.path() != manifest.path());
        if moves && self.is_pinned() {
            return Err(self.pinned());
        }
        manifest
            .grants()
            .flat_map(|(_, grant)| grant.parameters.values())
            .try_for_each(|name| check_parameter(stack, name))
    }

    /// The place for `manifest`'s documents, if that is still to be looked at.
    pub(super) fn search_for<'a>(&'a self, manifest: &'a Manifest) -> Option<Search<'a>> {
        let Keyring { name, url, pinned, .. } = &self.keyring;
        if manifest.keys.source == KeySource::External || self.keyring.pinned_site().is_some() {
            return None;
        }
        let former_url = if *pinned { url.as_deref() } else { None };
        Some(Search { issuer: name, path: manifest.path(), may_adopt: manifest.adopt, former_url })
    }

    /// Puts a vetted manifest in force. `location` is given if it [was needed](Self::search_for).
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
        if let Some((name, _)) = manifest.mint.iter().find(|(_, rule)| Some(&rule.from) == url) {
            return Err(Problem::new(
                Reason::InvalidManifest,
                format!(
                    "the mint rule {name} trusts this issuer itself, so its tokens never expire"
                ),
                "name another issuer in `from`",
            ));
        }
        self.keyring.url = url.cloned();
        if manifest.keys.source == KeySource::External {
            self.keyring.site = None;
        }
        if let Some(location) = location {
            self.settle_at(location);
        }
        // Tokens that were minted under the old manifest may outlive the new `retain`.
        if let Some(ttl) = self.keyring.manifest().map(Manifest::longest_ttl)
            && ttl > manifest.keys.retain
        {
            let expiry = Some(ttl.after(SIGNER_CACHE.after(self.now)));
            for key in self.keyring.keys.iter_mut().filter(|key| key.phase == Phase::Current) {
                key.keep_until = key.keep_until.max(expiry);
            }
        }
        let edit = Edit::new(self, &manifest);
        let (replacements, dropped) = (edit.look_alikes(), edit.dropped());
        // Only as they are made: an heir of long ago has a life of its own.
        self.keyring.suspensions.follow(replacements.iter().map(|it| (&it.former, &it.heir)));
        self.keyring.lineage.dropped.extend(dropped);
        self.keyring.lineage = self.keyring.lineage.under(&manifest, replacements);
        self.keyring.manifest = Some(manifest);
        self.keyring.warnings = warnings;
        Ok(())
    }

    /// Takes in what is served there already, so that its tokens keep working.
    pub(super) fn settle_at(&mut self, location: Location) {
        let Location { url, site, keys, revoked, max_age, .. } = location;
        let keyring = &mut self.keyring;
        (keyring.url, keyring.site) = (Some(url), Some(site));
        keyring.caching.longest = keyring.caching.longest.max(max_age);
        keyring.pinned |= !keys.is_empty() || !revoked.is_empty();
        for public in keys {
            if keyring.public_keys().all(|other| other.kid() != public.kid()) {
                let sources = [IMPORTED.to_owned()].into();
                keyring.keys.push(Key { sources, ..Key::new(public, Phase::Current, self.now) });
            }
        }
        keyring.revoke(revoked, self.now);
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

    /// Records the verdict on each input. `purged` has the private uploads that were just deleted.
    pub(super) fn record_verdicts(&mut self, uploads: &Uploads, purged: &BTreeMap<String, String>) {
        let inputs = &mut self.keyring.inputs;
        let before = std::mem::take(inputs);
        let latest = |path: &String| uploads.latest_versions.get(path).cloned().unwrap_or_default();
        let (strays, known): (Vec<_>, Vec<_>) =
            uploads.present.iter().partition(|(path, _)| Input::parse(path).is_none());
        for (path, upload) in strays.into_iter().take(MAX_STRAYS_REPORTED).chain(known) {
            let verdict = |problem| {
                let version_id = upload.version_id.clone();
                Some(InputRecord { version_id, problem, uncovered: None })
            };
            let record = match upload.content {
                Content::Unreadable => before.get(path).cloned(),
                Content::Private => verdict(Some(private_key())),
                Content::Bytes(_) | Content::NotNeeded => verdict(self.refusals.get(path).cloned()),
            };
            if let Some(record) = record {
                inputs.insert(path.clone(), record);
            }
        }
        // The refusal of a private key outlasts its object, until that path is written or deleted.
        inputs.extend(before.into_iter().filter(|(path, old)| old.uncovered == Some(latest(path))));
        for (path, version_id) in purged {
            let (problem, uncovered) = (Some(private_key()), Some(latest(path)));
            inputs.insert(
                path.clone(),
                InputRecord { version_id: version_id.clone(), problem, uncovered },
            );
        }
        self.keyring.scanned.clone_from(&uploads.scanned);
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

/// A keyring that is out of date would drop keys in service, and bring back trust that was removed.
fn start_over(outdated: &Keyring, generation: u64, uid: String, lifecycle: Lifecycle) -> Keyring {
    Keyring { generation, lifecycle, ..outdated.remains(uid) }
}

fn check_parameter(stack: &Stack, name: &str) -> Result<()> {
    if stack.allows_parameter(name) {
        return Ok(());
    }
    let hint = match &stack.extra_parameter_prefix {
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
