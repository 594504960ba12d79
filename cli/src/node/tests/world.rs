//! A cluster, its issuer and real time, with the promises checked after every change.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::Period;
use keywell_model::keys::{Fingerprint, NodeSource, PublicKey};

use crate::base::Roster;
use crate::node::distribution::Distribution;
use crate::node::keys::{KeyPair, Setup};
use crate::node::settings::{Settings, Window};
use crate::node::state::State;

pub(super) const MINUTE: u64 = 60;
pub(super) const HOUR: u64 = 60 * MINUTE;
pub(super) const DAY: u64 = 24 * HOUR;
pub(super) const PERIOD: u64 = 90 * DAY;
pub(super) const CAP: u64 = DAY;
pub(super) const RETAIN: u64 = 2 * DAY;
pub(super) const CACHE_FOR: u64 = HOUR;
pub(super) const PUBLISH_AHEAD: u64 = DAY;
pub(super) const OLD_TOKENS_LAST: u64 = 30 * DAY;

pub(super) fn new_key() -> KeyPair {
    KeyPair::read(rcgen::KeyPair::generate().unwrap().serialize_pem().as_bytes()).unwrap()
}

pub(super) fn settings(name: &str) -> Settings {
    Settings {
        issuer: "home".parse().unwrap(),
        name: name.to_owned(),
        distribution: Distribution::Kubeadm,
        server: format!("https://{name}:6443"),
        kubeconfig: "admin.conf".into(),
        rotate_every: Period::from_secs(PERIOD),
        publish_ahead: Period::from_secs(PUBLISH_AHEAD),
        token_life: Period::from_secs(CAP),
        owns_cap: true,
        old_tokens_last: Some(Period::from_secs(OLD_TOKENS_LAST)),
        window: Window::Any,
        restart_timeout: Period::from_secs(300),
        stack: "keywell".into(),
        region: None,
        profile: None,
        sign_in: None,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Breakage {
    /// The command fails, and the old process goes on.
    NothingHappens,
    ServerExits,
    /// It signs for a moment before the check fails.
    CheckFails,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Disk {
    pub state: Option<State>,
    pub signing: Option<KeyPair>,
    pub accepted: Vec<PublicKey>,
    pub has_flags: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Server {
    pub setup: Setup,
    pub started: u64,
    pub stale_tokens: u64,
}

#[derive(Debug, Default)]
pub(super) struct Host {
    pub disk: Disk,
    pub server: Option<Server>,
    pub is_off: bool,
    pub has_timer: bool,
    pub is_running_keywell: bool,
    pub booted_at: u64,
    pub clock_error: i64,
    pub breakage: Option<Breakage>,
    pub restarts: usize,
    pub signers: Vec<Fingerprint>,
}

#[derive(Debug, Default)]
pub(super) struct Stack {
    pub is_down: bool,
    pub nodes: BTreeMap<String, NodeSource>,
    pub others: BTreeMap<String, PublicKey>,
    /// Since when each is published, and until when if it retires.
    pub published: BTreeMap<Fingerprint, (u64, Option<u64>)>,
    pub revoked: BTreeSet<Fingerprint>,
}

pub(super) struct World {
    pub random: fastrand::Rng,
    pub now: u64,
    pub original: Setup,
    pub hosts: BTreeMap<String, Host>,
    pub roster: Roster,
    pub version: Option<u64>,
    pub has_cluster_flags: bool,
    pub token_secrets: Vec<String>,
    pub stack: Stack,
    /// Whether runs are killed, and overtaken by other nodes' runs.
    pub is_rough: bool,
    pub kills: usize,
    /// How many servers runs have stopped, and not started yet.
    pub restarting: usize,
    /// For a slip or a leak, after which some tokens are bound to be refused.
    pub excuses_refusals: bool,
    starts: u64,
    /// By key: when the last token that it signed expires, inside and outside.
    live: BTreeMap<Fingerprint, (u64, u64)>,
}

impl World {
    /// The nodes sign with the original key, which the source `cluster` has long published.
    pub(super) fn new(seed: u64, names: &[&str]) -> Self {
        let original = Setup { has_flags: false, ..Setup::new(&new_key(), []) };
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            now: 0,
            hosts: names.iter().map(|&name| (name.to_owned(), Host::default())).collect(),
            roster: Roster::default(),
            version: None,
            has_cluster_flags: false,
            token_secrets: Vec::new(),
            stack: Stack::default(),
            is_rough: false,
            kills: 0,
            restarting: 0,
            excuses_refusals: false,
            starts: 0,
            live: BTreeMap::new(),
            original,
        };
        world.stack.others.insert("cluster".into(), world.original.signer.public.clone());
        world.sweep();
        world.now = 100 * DAY;
        names.iter().for_each(|name| world.start_server(name));
        world
    }

    pub(super) fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    pub(super) fn servers(&self) -> impl Iterator<Item = (&String, &Server)> {
        self.hosts.iter().filter_map(|(name, host)| Some((name, host.server.as_ref()?)))
    }

    /// With whatever its disk holds at this moment.
    pub(super) fn start_server(&mut self, name: &str) {
        self.starts += 1;
        let (started, original, host) = (self.starts, self.original.clone(), self.host(name));
        let Disk { signing, accepted, has_flags, .. } = host.disk.clone();
        let own = signing.map(|signer| Setup { signer, accepted, has_flags });
        let setup = if has_flags { own } else { Some(original) };
        host.server = setup.map(|setup| Server { setup, started, stale_tokens: 0 });
        let signer = host.server.as_ref().map(|it| it.setup.signer.fingerprint().clone());
        host.signers.extend(signer.filter(|key| host.signers.last() != Some(key)));
        self.check();
    }

    pub(super) fn reboot(&mut self, name: &str) {
        (self.host(name).is_off, self.host(name).booted_at) = (false, self.now);
        self.start_server(name);
    }

    pub(super) fn power_off(&mut self, name: &str) {
        (self.host(name).is_off, self.host(name).server) = (true, None);
    }

    pub(super) fn pass(&mut self, seconds: u64) {
        self.now += seconds;
        self.sweep();
    }

    /// What `rotate` and `publish` make of the sources.
    pub(super) fn sweep(&mut self) {
        let (stack, now) = (&mut self.stack, self.now);
        let held = stack.nodes.values().flat_map(|it| &it.keys).chain(stack.others.values());
        let held = BTreeSet::from_iter(held.map(|key| key.fingerprint().clone()));
        for key in &held {
            stack.published.entry(key.clone()).or_insert((now, None)).1 = None;
        }
        let leaked = stack.nodes.values().flat_map(|source| &source.terms.leaked);
        stack.revoked.extend(leaked.filter(|key| !held.contains(key)).cloned());
        stack.published.retain(|key, (_, until)| {
            !stack.revoked.contains(key)
                && (held.contains(key) || now < *until.get_or_insert(now + RETAIN))
        });
        self.check();
    }

    /// Each server signs a token now, and each live token is shown to every server and verifier.
    pub(super) fn check(&mut self) {
        let now = self.now;
        let signers = Vec::from_iter(
            self.servers()
                .map(|(_, it)| (it.setup.signer.fingerprint().clone(), it.setup.has_flags)),
        );
        for (key, is_capped) in &signers {
            let (inside, outside) = self.live.entry(key.clone()).or_default();
            *inside = (now + if *is_capped { CAP } else { OLD_TOKENS_LAST }).max(*inside);
            *outside = now + CAP;
        }
        self.live.retain(|_, &mut (inside, _)| now < inside && !self.excuses_refusals);
        for (key, &(_, outside)) in &self.live {
            for (name, server) in self.servers() {
                assert!(server.setup.accepts(key), "{name} refuses a live token at {now}");
            }
            let since = self.stack.published.get(key).map(|&(since, _)| since);
            let has_waited = since.is_some_and(|since| since + PUBLISH_AHEAD <= now);
            assert!(has_waited || outside <= now, "a verifier may refuse a live token at {now}");
        }
    }
}
