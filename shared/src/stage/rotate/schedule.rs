//! How keys move through next, current and retiring. Pure: time comes in as the draft's `now`.
//!
//! Every deadline counts from the run that saw its cause, never from when that should have
//! happened, so an outage cannot fold two phases into one run.

use std::collections::BTreeSet;

use super::draft::Draft;
use crate::keys::{Algorithm, PublicKey};
use crate::manifest::{KeySettings, KeySource};
use crate::state::{Key, Lifecycle, Phase, SIGNER_CACHE};
use crate::{Period, Problem, Reason};

/// Half of what AWS STS takes of one key type, which is the lowest limit known.
pub(super) const MAX_KEYS: usize = 50;

/// An enabled KMS key that carries the issuer's marker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct KmsKey {
    pub arn: String,
    pub public: PublicKey,
}

/// What KMS says of an issuer's keys.
#[derive(Debug, Default)]
pub(super) struct KmsFacts {
    /// Keys that the keyring does not list, oldest first.
    pub unlisted: Vec<KmsKey>,
    /// Listed keys that someone has disabled or scheduled for deletion.
    pub unusable: BTreeSet<String>,
    /// Whether `unlisted` comes from a complete search.
    pub searched: bool,
    pub problem: Option<Problem>,
}

impl Draft {
    /// Comes before all else, and needs no manifest.
    pub(super) fn drop_revoked(&mut self) {
        let keyring = &mut self.keyring;
        keyring.keys.retain(|key| {
            let Some(revocation) = keyring.revoked.get_mut(key.public.fingerprint()) else {
                return true;
            };
            revocation.kid = Some(key.public.kid().to_owned());
            keyring.kms.spent.extend(key.kms_arn.clone());
            false
        });
    }

    /// Returns the algorithm of a KMS key that has to be created, if one has.
    pub(super) fn advance(&mut self, kms: KmsFacts) -> Option<Algorithm> {
        let manifest =
            self.keyring.manifest().filter(|_| self.keyring.lifecycle == Lifecycle::Active)?;
        let (settings, cache_for) = (manifest.keys.clone(), manifest.cache_for);
        self.track_caching(cache_for);
        let may_create = kms.problem.is_none();
        self.take_kms_facts(kms, &settings);
        let needs_standby = if settings.source == KeySource::Kms {
            self.advance_kms_keys(&settings)
        } else {
            self.advance_cluster_keys(&settings);
            false
        };
        self.expire(&settings);
        self.keyring.pinned |= !self.keyring.keys.is_empty();
        (needs_standby && may_create && self.keyring.kms.unread.is_none())
            .then(|| settings.algorithm())
    }

    pub(super) fn add_standby(&mut self, KmsKey { arn, public }: KmsKey) {
        self.keyring
            .keys
            .push(Key { kms_arn: Some(arn), ..Key::new(public, Phase::Next, self.now) });
        self.keyring.pinned = true;
    }

    /// A shorter `cacheFor` counts only once it is served and the longer copies have expired.
    fn track_caching(&mut self, cache_for: Period) {
        let is_served = self.published.as_ref().is_some_and(|record| {
            record.keyring.generation == self.keyring.generation
                && record.problem.is_none()
                && record.keyring.manifest().is_some_and(|manifest| manifest.cache_for == cache_for)
        });
        let caching = &mut self.keyring.caching;
        match caching.longest.filter(|longest| *longest > cache_for && self.keyring.pinned) {
            Some(_) if !is_served => return,
            Some(longest) => {
                caching.stale_until = caching.stale_until.max(Some(longest.after(self.now)))
            }
            None => {}
        }
        caching.longest = Some(cache_for);
    }

    fn advance_cluster_keys(&mut self, settings: &KeySettings) {
        self.keyring.kms.rotation_requested = false;
        // With every source gone, the likelier story is a mistake, and the last good keys stay.
        let any_is_offered = self.keyring.keys.iter().any(|key| !key.sources.is_empty());
        self.retire(settings, |key| {
            key.kms_arn.is_some() || (any_is_offered && key.sources.is_empty())
        });
        for key in self
            .keyring
            .keys
            .iter_mut()
            .filter(|key| !key.sources.is_empty() && key.phase != Phase::Current)
        {
            (key.phase, key.since) = (Phase::Current, self.now);
        }
    }

    /// Returns whether a standby is needed.
    fn advance_kms_keys(&mut self, settings: &KeySettings) -> bool {
        let algorithm = settings.algorithm();
        self.retire(settings, |key| {
            key.kms_arn.is_none()
                || (key.phase == Phase::Next && key.public.algorithm() != algorithm)
        });
        let standby_is_ready = self.time_standby(settings);

        let find = |phase| self.keyring.keys.iter().find(|key| key.phase == phase);
        let has_room = self.keyring.keys.len() < MAX_KEYS;
        let is_served = self.published.as_ref().is_some_and(|record| record.problem.is_none());
        let is_due = find(Phase::Current)
            .map(|current| self.keyring.rotation_due(current, settings) <= self.now);
        // With no signer there is nothing to lose; otherwise wait until all is well.
        if standby_is_ready && is_due.is_none_or(|is_due| is_due && is_served && has_room) {
            self.retire(settings, |key| key.phase == Phase::Current);
            for key in self.keyring.keys.iter_mut().filter(|key| key.phase == Phase::Next) {
                (key.phase, key.since, key.signs_from) = (Phase::Current, self.now, None);
            }
            self.keyring.kms.rotation_requested = false;
        }
        if !has_room {
            self.keyring.key_problem = Some(Problem::new(
                Reason::LimitExceeded,
                format!("{MAX_KEYS} keys are published, so rotation waits until one has retired"),
                "lengthen `rotateEvery`, or shorten `retain`",
            ));
        }
        let lacks = |phase| self.keyring.keys.iter().all(|key| key.phase != phase);
        // One key past the limit is better than no signer.
        lacks(Phase::Next)
            && (has_room || (lacks(Phase::Current) && self.keyring.keys.len() == MAX_KEYS))
    }

    /// Returns whether every verifier has had time to fetch the standby.
    fn time_standby(&mut self, settings: &KeySettings) -> bool {
        let standby = self.keyring.keys.iter().find(|key| key.phase == Phase::Next);
        let seen =
            standby.and_then(|key| Some((key, self.published.as_ref()?.seen_at(&key.public)?)));
        let Some(signs_from) = seen.map(|(key, at)| self.keyring.signs_from(key, at, settings))
        else {
            return false;
        };
        for key in self.keyring.keys.iter_mut().filter(|key| key.phase == Phase::Next) {
            key.signs_from = Some(signs_from);
        }
        signs_from <= self.now
    }

    fn take_kms_facts(&mut self, facts: KmsFacts, settings: &KeySettings) {
        let KmsFacts { unlisted, unusable, searched, problem } = facts;
        self.retire(settings, |key| key.kms_arn.as_ref().is_some_and(|arn| unusable.contains(arn)));
        let ledger = &mut self.keyring.kms;
        ledger
            .unread
            .take_if(|arn| unusable.contains(arn) || unlisted.iter().any(|key| key.arn == *arn));
        ledger.search_until.take_if(|until| searched && *until <= self.now);
        self.keyring.key_problem = problem.or(self.keyring.key_problem.take());
        // Newest first: of keys that are served already, the newest is the standby.
        let (served, others): (Vec<_>, Vec<_>) = unlisted
            .into_iter()
            .rev()
            .partition(|found| self.keyring.public_keys().any(|key| *key == found.public));
        for found in served.into_iter().chain(others) {
            self.place(found, settings);
        }
    }

    /// Finds a use for a key that a crash or a loss of state left unlisted, or has it deleted.
    fn place(&mut self, found: KmsKey, settings: &KeySettings) {
        let keys = &mut self.keyring.keys;
        let is_vacant = |phase| keys.iter().all(|key| key.phase != phase || key.kms_arn.is_none());
        let vacancies: Vec<_> =
            [Phase::Next, Phase::Current].into_iter().filter(|&phase| is_vacant(phase)).collect();
        let is_wanted = settings.source == KeySource::Kms
            && !self.keyring.revoked.contains_key(found.public.fingerprint());
        let has_room = keys.len() < MAX_KEYS;
        match keys.iter_mut().find(|key| key.public == found.public) {
            Some(key) if is_wanted && key.phase != Phase::Retiring => {
                let known = self.witness.is_some().then_some(key.phase);
                if let Some(&phase) =
                    vacancies.iter().find(|&&phase| known.is_none_or(|known| known == phase))
                {
                    (key.phase, key.kms_arn) = (phase, Some(found.arn));
                    return;
                }
            }
            None if is_wanted && has_room && vacancies.contains(&Phase::Next) => {
                return self.add_standby(found);
            }
            _ => {}
        }
        self.keyring.kms.spent.insert(found.arn);
    }

    fn retire(&mut self, settings: &KeySettings, is_over: impl Fn(&Key) -> bool) {
        for key in
            self.keyring.keys.iter_mut().filter(|key| key.phase != Phase::Retiring && is_over(key))
        {
            let last_use =
                if key.kms_arn.is_some() { SIGNER_CACHE.after(self.now) } else { self.now };
            (key.phase, key.since, key.signs_from) = (Phase::Retiring, self.now, None);
            key.keep_until = key.keep_until.max(Some(settings.retain.after(last_use)));
            self.keyring.kms.spent.extend(key.kms_arn.take());
        }
    }

    fn expire(&mut self, settings: &KeySettings) {
        let keys = &mut self.keyring.keys;
        for key in keys.iter_mut().filter(|key| key.phase == Phase::Retiring) {
            key.keep_until = key.keep_until.max(Some(settings.retain.after(key.since)));
        }
        let stays = |key: &Key| key.phase != Phase::Retiring || key.keep_until > Some(self.now);
        // Time alone never empties the key set.
        if keys.iter().any(stays) {
            keys.retain(stays);
        }
    }
}
