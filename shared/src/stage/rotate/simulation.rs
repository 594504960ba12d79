//! Years of sweeps through the real planning code, watched by the least forgiving verifier: one
//! that may have cached any key set for its whole `max-age`, and never fetches early.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::keys::testing::TestKey;
use keywell_model::keys::{Fingerprint, PublicKey};
use keywell_model::manifest::Manifest;
use keywell_model::state::{Keyring, Phase, Published, SIGNER_CACHE};
use keywell_model::testing::seeded;
use keywell_model::{Name, Period, Problem, Reason};
use proptest::prelude::*;

use super::draft::Draft;
use super::schedule::{Fitness, KmsFacts, KmsKey, MAX_KEYS};
use crate::stage::publish::{Findings, record};

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn years_of_sweeps_refuse_no_valid_token(first in manifest(), ticks in prop::collection::vec(tick(), 600)) {
        let mut world = World::new(first);
        for tick in ticks {
            world.run(tick);
        }
        prop_assert!(world.now.as_second() > 2 * 365 * DAY as i64);
        prop_assert!(world.signers.len() > 10, "only {} keys ever signed", world.signers.len());

        // Once faults stop there is a signer and a standby, and KMS holds nothing else.
        for _ in 0..8 {
            world.run(Tick::calm(5 * DAY));
        }
        let keyring = world.keyring.as_ref().unwrap();
        let listed: BTreeSet<_> = keyring.keys.iter().filter_map(|key| key.kms_arn.as_ref()).collect();
        prop_assert!(keyring.signer().is_some());
        prop_assert_eq!(listed.len(), 2);
        prop_assert_eq!(listed, world.kms.iter().map(|key| &key.arn).collect());
    }
}

#[test]
fn each_phase_ends_on_its_deadline_and_not_a_second_before() {
    let mut world = World::new(kms_manifest(MINUTE, HOUR, DAY, 2 * HOUR, HOUR));
    let mut after = |seconds| {
        world.run(Tick::calm(seconds));
        world
            .keyring
            .iter()
            .flat_map(|keyring| &keyring.keys)
            .map(|key| key.phase)
            .collect::<Vec<_>>()
    };
    use Phase::{Current, Next, Retiring};
    assert_eq!(after(0), [Next]);
    assert_eq!(after(HOUR - 1), [Next]);
    assert_eq!(after(1), [Current, Next]);
    assert_eq!(after(DAY - 1), [Current, Next]);
    assert_eq!(after(1), [Retiring, Current, Next]);
    assert_eq!(after(2 * HOUR + SIGNER_CACHE.as_secs() - 1), [Retiring, Current, Next]);
    assert_eq!(after(1), [Current, Next]);
    // After a year's outage, one run still takes each key one step.
    assert_eq!(after(365 * DAY), [Retiring, Current, Next]);
}

/// The time since the last tick, what users do, and how far each function gets.
#[derive(Debug, Clone)]
struct Tick {
    seconds: u64,
    manifest: Option<Manifest>,
    revoke: Option<prop::sample::Index>,
    request_rotation: bool,
    rotate: Rotate,
    publish: Publish,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Rotate {
    Missed,
    LosesCreateReply,
    Succeeds,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Publish {
    Missed,
    CannotWrite,
    DiesAfterWriting,
    Succeeds,
}

impl Tick {
    fn calm(seconds: u64) -> Self {
        Self {
            seconds,
            manifest: None,
            revoke: None,
            request_rotation: false,
            rotate: Rotate::Succeeds,
            publish: Publish::Succeeds,
        }
    }
}

fn tick() -> impl Strategy<Value = Tick> {
    let seconds =
        prop_oneof![5 => 0..10 * MINUTE, 3 => 0..6 * HOUR, 1 => 0..4 * DAY, 1 => 0..40 * DAY];
    let rotate = prop_oneof![2 => Just(Rotate::Missed), 1 => Just(Rotate::LosesCreateReply), 7 => Just(Rotate::Succeeds)];
    let faults = prop::sample::select(
        &[Publish::Missed, Publish::CannotWrite, Publish::DiesAfterWriting][..],
    );
    let publish = prop_oneof![3 => faults, 7 => Just(Publish::Succeeds)];
    let users = (
        prop::option::weighted(0.1, manifest()),
        prop::option::weighted(0.03, any::<prop::sample::Index>()),
        prop::bool::weighted(0.2),
    );
    (seconds, users, rotate, publish).prop_map(
        |(seconds, (manifest, revoke, request_rotation), rotate, publish)| Tick {
            seconds,
            manifest,
            revoke,
            request_rotation,
            rotate,
            publish,
        },
    )
}

/// Any that the reader accepts, often with no slack at all between its durations.
fn manifest() -> impl Strategy<Value = Manifest> {
    let short_or_long = |long| prop_oneof![1..5 * MINUTE, 1..long];
    let slack = |most| prop_oneof![Just(0), 0..most];
    (
        short_or_long(DAY),
        slack(DAY),
        short_or_long(30 * DAY),
        short_or_long(12 * HOUR),
        slack(200 * DAY),
    )
        .prop_map(|(cache_for, lead, every, ttl, linger)| {
            kms_manifest(cache_for, cache_for + lead, every, ttl + linger, ttl)
        })
}

fn kms_manifest(cache_for: u64, ahead: u64, every: u64, retain: u64, ttl: u64) -> Manifest {
    let seconds = |count| format!("{count}s");
    let manifest = serde_json::json!({
        "version": 1, "name": "home", "cacheFor": seconds(cache_for),
        "keys": {
            "source": "kms", "algorithm": "ES256",
            "publishAhead": seconds(ahead), "rotateEvery": seconds(every), "retain": seconds(retain),
        },
        "mint": {"all": {"from": "lab", "when": {"sub": "a"}, "subject": "a", "audiences": ["a"], "ttl": seconds(ttl)}},
    });
    serde_json::from_value(manifest).unwrap()
}

struct World {
    now: Timestamp,
    manifest: Manifest,
    revoked: BTreeSet<Fingerprint>,
    /// The enabled keys, oldest first.
    kms: Vec<KmsKey>,
    keyring: Option<Keyring>,
    published: Option<Published>,
    /// What the public URL serves, and with what `max-age`.
    served: (Vec<PublicKey>, Period),
    /// Earlier key sets, and until when a verifier may use each.
    caches: Vec<(Vec<PublicKey>, Timestamp)>,
    /// Each key that has signed, and when its last token expires.
    signers: BTreeMap<Fingerprint, Timestamp>,
    /// Revoked keys that have left the public URL.
    withdrawn: BTreeSet<Fingerprint>,
}

impl World {
    fn new(manifest: Manifest) -> Self {
        Self {
            now: Timestamp::UNIX_EPOCH,
            manifest,
            revoked: BTreeSet::new(),
            kms: Vec::new(),
            keyring: None,
            published: None,
            served: (Vec::new(), Period::from_secs(0)),
            caches: Vec::new(),
            signers: BTreeMap::new(),
            withdrawn: BTreeSet::new(),
        }
    }

    fn run(&mut self, tick: Tick) {
        self.now = Period::from_secs(tick.seconds).after(self.now);
        self.mint();
        self.manifest = tick.manifest.unwrap_or_else(|| self.manifest.clone());
        let keys =
            self.keyring.as_ref().map(|keyring| &keyring.keys).filter(|keys| !keys.is_empty());
        self.revoked.extend(
            tick.revoke.zip(keys).map(|(index, keys)| index.get(keys).public.fingerprint().clone()),
        );
        if tick.rotate != Rotate::Missed {
            self.rotate(tick.rotate, tick.request_rotation);
            self.mint();
            self.check();
        }
        if tick.publish != Publish::Missed {
            self.publish(tick.publish);
            self.check();
        }
    }

    /// Signs the longest token that it may, as late as a cached keyring lets it.
    fn mint(&mut self) {
        let Some((keyring, (key, _))) =
            self.keyring.as_ref().and_then(|keyring| Some((keyring, keyring.signer()?)))
        else {
            return;
        };
        let expiry = keyring.manifest().unwrap().longest_ttl().after(SIGNER_CACHE.after(self.now));
        let latest = self.signers.entry(key.fingerprint().clone()).or_insert(expiry);
        *latest = expiry.max(*latest);
    }

    fn rotate(&mut self, fate: Rotate, request_rotation: bool) {
        let blank = Keyring::new(Name::literal("home"), "uid".to_owned());
        let mut draft = Draft::begin(
            blank,
            &Vec::from_iter(&self.keyring),
            self.published.clone(),
            None,
            self.now,
        );
        draft.accept(self.manifest.clone(), Vec::new(), None).unwrap();
        draft.keyring.kms.rotation_requested |= request_rotation;
        draft.keyring.revoke(self.revoked.clone(), self.now);
        let is_listed = |key: &&KmsKey| {
            draft.keyring.kms.spent.contains(&key.arn)
                || draft.keyring.keys.iter().any(|own| own.kms_arn.as_ref() == Some(&key.arn))
        };
        let unlisted = self.kms.iter().filter(|key| !is_listed(key)).cloned().collect();
        let listed = self.kms.iter().map(|key| (key.arn.clone(), Ok(Fitness::Usable))).collect();
        let facts = KmsFacts { listed, unlisted, searched: true, problem: None };
        let needs_key = draft.advance(facts).is_some();

        let spent = std::mem::take(&mut draft.keyring.kms.spent);
        self.kms.retain(|key| !spent.contains(&key.arn));
        if needs_key {
            let public = TestKey::ec().public();
            let key = KmsKey { arn: public.kid().to_owned(), public };
            self.kms.push(key.clone());
            if fate == Rotate::Succeeds {
                draft.add_standby(key);
            }
        }
        draft.keyring.generation += u64::from(self.keyring.as_ref() != Some(&draft.keyring));
        self.keyring = Some(draft.keyring);
    }

    fn publish(&mut self, fate: Publish) {
        let Some(keyring) = self.keyring.as_ref().filter(|keyring| keyring.pinned) else {
            return;
        };
        let mut findings = Findings { stored: Some(self.served.0.clone()), ..Findings::default() };
        if fate == Publish::CannotWrite {
            findings.problem = Some(Problem::new(Reason::Unavailable, "no write", "wait"));
        } else {
            let fresh =
                (keyring.public_keys().cloned().collect(), keyring.manifest().unwrap().cache_for);
            let (keys, max_age) = std::mem::replace(&mut self.served, fresh);
            self.caches.push((keys, max_age.after(self.now)));
            self.withdrawn.extend(keyring.revoked.keys().cloned());
            findings.is_served = true;
        }
        if fate != Publish::DiesAfterWriting {
            self.published = Some(record(keyring, self.published.as_ref(), findings, self.now));
        }
    }

    fn check(&mut self) {
        self.caches.retain(|(_, until)| *until > self.now);
        let has = |keys: &[PublicKey], fingerprint| {
            keys.iter().any(|key| key.fingerprint() == fingerprint)
        };
        let in_use = self
            .signers
            .iter()
            .filter(|(key, expiry)| **expiry > self.now && !self.revoked.contains(key));
        for (key, _) in in_use {
            let mut copies = self.caches.iter().map(|(keys, _)| keys).chain([&self.served.0]);
            assert!(copies.all(|keys| has(keys, key)), "a valid token is refused at {}", self.now);
        }
        assert!(
            !self.served.0.iter().any(|key| self.withdrawn.contains(key.fingerprint())),
            "a revoked key is back"
        );
        assert!(self.served.0.len() <= MAX_KEYS + 1);
        assert!(self.kms.len() <= 3, "KMS keys pile up");
    }
}
