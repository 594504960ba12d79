//! Years of runs of the real stages, watched by the least forgiving verifier: one that may have
//! cached any key set for its whole `max-age`, and never fetches early.
//!
//! A history takes about ten seconds in a debug build. `PROPTEST_CASES=16` runs more of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use keywell_model::Period;
use keywell_model::keys::{Fingerprint, KeySet, PublicKey};
use keywell_model::state::{Keyring, Phase, SIGNER_CACHE};
use keywell_model::testing::seeded;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{KEY_SET, World};
use crate::io::testing::now;
use crate::stage::Occasion;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(1) })]

    #[test]
    fn years_of_sweeps_refuse_no_valid_token(first in manifest(), ticks in prop::collection::vec(tick(), 600)) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(simulate(first, ticks));
    }
}

async fn simulate(first: Value, ticks: Vec<Tick>) {
    let mut simulation = Simulation::new(first);
    for tick in ticks {
        simulation.run(tick).await;
    }
    assert!(now().as_second() > 2 * 365 * DAY as i64);
    assert!(simulation.signers.len() > 10, "only {} keys ever signed", simulation.signers.len());

    // Once faults stop there is a signer and a standby, and KMS holds nothing else.
    for _ in 0..8 {
        simulation.run(Tick::calm(5 * DAY)).await;
    }
    let keyring = simulation.world.keyring();
    let listed = BTreeSet::from_iter(keyring.keys.iter().filter_map(|key| key.kms_arn.clone()));
    assert!(keyring.signer().is_some());
    assert_eq!(listed.len(), 2);
    assert_eq!(listed, BTreeSet::from_iter(simulation.world.fakes.kms.enabled()));
}

#[tokio::test(start_paused = true)]
async fn each_phase_ends_on_its_deadline_and_not_a_second_before() {
    let mut simulation = Simulation::new(kms_manifest(MINUTE, HOUR, DAY, 2 * HOUR, HOUR));
    let mut after = async |seconds| {
        simulation.run(Tick::calm(seconds)).await;
        Vec::from_iter(simulation.world.keyring().keys.iter().map(|key| key.phase))
    };
    use Phase::{Current, Next, Retiring};
    assert_eq!(after(0).await, [Next]);
    assert_eq!(after(HOUR - 1).await, [Next]);
    assert_eq!(after(1).await, [Current, Next]);
    assert_eq!(after(DAY - 1).await, [Current, Next]);
    assert_eq!(after(1).await, [Retiring, Current, Next]);
    assert_eq!(after(2 * HOUR + SIGNER_CACHE.as_secs() - 1).await, [Retiring, Current, Next]);
    assert_eq!(after(1).await, [Current, Next]);
    // After a year's outage, one run still takes each key one step.
    assert_eq!(after(365 * DAY).await, [Retiring, Current, Next]);
}

/// The time since the last tick, what users do, and how far each function gets.
#[derive(Debug, Clone)]
struct Tick {
    seconds: u64,
    manifest: Option<Value>,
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
fn manifest() -> impl Strategy<Value = Value> {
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

fn kms_manifest(cache_for: u64, ahead: u64, every: u64, retain: u64, ttl: u64) -> Value {
    let seconds = |count| format!("{count}s");
    json!({
        "cacheFor": seconds(cache_for),
        "keys": {
            "source": "kms", "algorithm": "ES256",
            "publishAhead": seconds(ahead), "rotateEvery": seconds(every), "retain": seconds(retain),
        },
        "mint": {"all": {"from": "lab", "when": {"sub": "a"}, "subject": "a", "audiences": ["a"], "ttl": seconds(ttl)}},
    })
}

struct Simulation {
    world: World,
    /// The stored one, which `mint` reads.
    keyring: Option<Keyring>,
    revoked: BTreeSet<Fingerprint>,
    /// What the public URL serves, and with what `max-age`.
    served: (Vec<PublicKey>, Period),
    /// Earlier key sets, and until when a verifier may use each.
    caches: Vec<(Vec<PublicKey>, Timestamp)>,
    /// Each key that has signed, and when its last token expires.
    signers: BTreeMap<Fingerprint, Timestamp>,
    /// Revoked keys that must have left the public URL.
    withdrawn: BTreeSet<Fingerprint>,
    /// The path of a request to rotate, until it has been seen.
    request: Option<String>,
}

impl Simulation {
    fn new(manifest: Value) -> Self {
        let world = World::new();
        world.upload_manifest(manifest);
        let (keyring, revoked, caches, signers, withdrawn, request) = Default::default();
        let served = (Vec::new(), Period::from_secs(0));
        Self { world, keyring, revoked, served, caches, signers, withdrawn, request }
    }

    async fn run(&mut self, tick: Tick) {
        tokio::time::advance(Duration::from_secs(tick.seconds)).await;
        self.world.fakes.s3.expire_old_versions();
        self.mint();
        // Only a revocation makes an event's run differ from a sweep's.
        let occasion = if tick.revoke.is_some() { Occasion::Named } else { Occasion::Sweep };
        if let Some(manifest) = tick.manifest {
            self.world.upload_manifest(manifest);
        }
        if let (Some(index), Some(keyring)) = (tick.revoke, &self.keyring)
            && !keyring.keys.is_empty()
        {
            let key = &index.get(&keyring.keys).public;
            self.world.revoke(key);
            self.revoked.insert(key.fingerprint().clone());
        }
        if tick.request_rotation && self.request.is_none() {
            self.world.upload(self.request.insert(format!("rotate/{}", now().as_second())), "");
        }
        if tick.rotate != Rotate::Missed {
            self.rotate(tick.rotate, occasion).await;
            self.mint();
            self.check();
        }
        if tick.publish != Publish::Missed {
            self.publish(tick.publish, occasion).await;
            self.check();
        }
    }

    /// Signs the longest token that it may, as late as a cached keyring lets it.
    fn mint(&mut self) {
        if let Some(keyring) = &self.keyring
            && let Some((key, _)) = keyring.signer()
        {
            let expiry = keyring.manifest().unwrap().longest_ttl().after(SIGNER_CACHE.after(now()));
            let latest = self.signers.entry(key.fingerprint().clone()).or_insert(expiry);
            *latest = expiry.max(*latest);
        }
    }

    async fn rotate(&mut self, fate: Rotate, occasion: Occasion) {
        self.world.fakes.kms.loses_replies.set(fate == Rotate::LosesCreateReply);
        self.world.run_rotate(occasion).await.unwrap();
        if !self.world.writes().is_empty() {
            let keyring = self.keyring.insert(self.world.keyring());
            assert!(keyring.inputs.values().all(|input| input.problem.is_none()), "{keyring:?}");
        }
        if let Some(request) = self.request.take() {
            self.world.remove(&request);
        }
    }

    async fn publish(&mut self, fate: Publish, occasion: Occasion) {
        let s3 = &self.world.fakes.s3;
        let before = s3.peek(KEY_SET);
        s3.outages.replace(match fate {
            Publish::CannotWrite => vec!["put public/"],
            Publish::DiesAfterWriting => vec!["put control/state/published/"],
            Publish::Missed | Publish::Succeeds => Vec::new(),
        });
        let outcome = self.world.run_publish(occasion).await;
        assert!(outcome.is_ok() || fate != Publish::Succeeds, "{outcome:?}");
        s3.outages.take();
        s3.writes.take();
        if fate != Publish::CannotWrite {
            self.withdrawn.extend(self.keyring.iter().flat_map(|it| it.revoked.keys().cloned()));
        }
        if let Some(key_set) = s3.peek(KEY_SET).filter(|after| Some(after) != before.as_ref()) {
            let max_age = key_set.headers.cache_control.unwrap().replace("public, max-age=", "");
            let keys = KeySet::from_served(&key_set.body).unwrap().keys;
            let fresh = (keys, Period::from_secs(max_age.parse().unwrap()));
            let (keys, max_age) = std::mem::replace(&mut self.served, fresh);
            self.caches.push((keys, max_age.after(now())));
        }
    }

    fn check(&mut self) {
        self.caches.retain(|(_, until)| *until > now());
        let has = |keys: &[PublicKey], fingerprint| {
            keys.iter().any(|key| key.fingerprint() == fingerprint)
        };
        let in_use = self
            .signers
            .iter()
            .filter(|(key, expiry)| **expiry > now() && !self.revoked.contains(key));
        for (key, _) in in_use {
            let mut copies = self.caches.iter().map(|(keys, _)| keys).chain([&self.served.0]);
            assert!(copies.all(|keys| has(keys, key)), "a valid token is refused at {}", now());
        }
        assert!(
            !self.served.0.iter().any(|key| self.withdrawn.contains(key.fingerprint())),
            "a revoked key is back"
        );
        assert!(self.served.0.len() <= Keyring::MAX_KEYS + 1);
        assert!(self.world.fakes.kms.enabled().len() <= 3, "KMS keys pile up");
    }
}
