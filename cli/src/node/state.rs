//! All that a node keeps, private keys too. It is one file, so no kill can part its members.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use keywell_model::Problem;
use keywell_model::keys::{Fingerprint, PublicKey};
use keywell_model::state::Versioned;
use serde::{Deserialize, Serialize};

use super::clock::{Age, Clock};
use super::keys::{KeyPair, Setup};
use super::settings::Settings;
use crate::base::{Keeper, Kept, Member, Process, Roster};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct State {
    pub format: u32,
    pub settings: Settings,
    pub clock: Clock,
    /// What the API server was last seen to start with. `None` while the node joins.
    pub installed: Option<Setup>,
    /// A restart that has begun. Whichever run finds it here sees it through.
    pub pending: Option<Pending>,
    pub failure: Option<Failure>,
    pub next: Option<Next>,
    /// When `next` should take over.
    pub due: Age,
    /// When all that the signer has signed so far has expired.
    pub tokens_end: Age,
    pub former: Vec<Former>,
    /// The distribution's own keys, which all nodes share.
    pub originals: BTreeSet<Fingerprint>,
    /// Let go of, or there before the first node, and perhaps still published.
    pub retiring: BTreeSet<Fingerprint>,
    /// Its own that it has let go of, while anyone may still take them. A backup has their halves.
    pub spent: BTreeSet<Fingerprint>,
    /// Declared leaked on this node. Only these are revoked: the roster cannot order that.
    pub revoking: BTreeSet<Fingerprint>,
    /// Those of them that have not been seen unpublished yet.
    pub unrevoked: BTreeSet<Fingerprint>,
    /// Copies of the roster's, so that a restored etcd brings no key back.
    pub leaked: BTreeSet<Fingerprint>,
    pub dropped: BTreeSet<Fingerprint>,
    pub quiet: Quiet,
    /// Set by `leave`: what the distribution would start the server with.
    pub way_back: Option<Setup>,
}

impl Versioned for State {}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Pending {
    pub setup: Setup,
    pub is_undo: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub at: Age,
    pub problem: Problem,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Next {
    pub key: KeyPair,
    /// Since when this node has seen it published, and which spell of being served that is.
    pub seen: Option<(Age, Timestamp)>,
}

/// A key that no longer signs here. Its private half is gone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Former {
    #[serde(flatten)]
    pub kept: Kept,
    pub signed_until: Age,
    pub tokens_end: Age,
}

/// How long every API server has been watched without counting a stale token.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Quiet {
    pub length: Duration,
    /// Whether any has ever counted one.
    pub was_broken: bool,
    pub at: Age,
    pub processes: BTreeMap<String, Process>,
}

impl State {
    pub(super) fn new(settings: Settings, clock: Clock, installed: Option<Setup>) -> Self {
        Self {
            format: Self::FORMAT,
            settings,
            installed,
            pending: None,
            failure: None,
            next: None,
            due: clock.now,
            tokens_end: clock.now,
            former: Vec::new(),
            originals: BTreeSet::new(),
            retiring: BTreeSet::new(),
            spent: BTreeSet::new(),
            revoking: BTreeSet::new(),
            unrevoked: BTreeSet::new(),
            leaked: BTreeSet::new(),
            dropped: BTreeSet::new(),
            quiet: Quiet::default(),
            way_back: None,
            clock,
        }
    }

    pub(super) fn signer(&self) -> Option<&KeyPair> {
        self.installed.as_ref().map(|setup| &setup.signer)
    }

    pub(super) fn next_key(&self) -> Option<&KeyPair> {
        self.next.as_ref().map(|next| &next.key)
    }

    /// The keys that it signs with, now and next.
    pub(super) fn active_keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.signer().into_iter().chain(self.next_key()).map(|pair| &pair.public)
    }

    pub(super) fn holds(&self, key: &Fingerprint) -> bool {
        let former = self.former.iter().map(|former| &former.kept.key);
        self.active_keys().chain(former).any(|held| held.fingerprint() == key)
    }

    pub(super) fn lacks_next(&self) -> bool {
        self.next.is_none() && self.way_back.is_none()
    }

    pub(super) fn is_due(&self) -> bool {
        self.next.is_some() && self.due <= self.clock.now
    }

    pub(super) fn hurry(&mut self) {
        self.due = self.due.min(self.clock.now);
    }

    /// The roster as this node would write it, but for the turn.
    pub(super) fn entered_in(&self, roster: &Roster, hostname: &str) -> Roster {
        let public = |pair: &KeyPair| pair.public.clone();
        let member = Member {
            server: self.settings.server.clone(),
            hostname: hostname.to_owned(),
            token_life: self.settings.token_life,
            owns_cap: self.settings.owns_cap,
            signing: self.signer().map(public),
            signs_with_original: self
                .signer()
                .is_some_and(|it| self.originals.contains(it.fingerprint())),
            next: self.next_key().map(public),
            is_due: self.is_due(),
            former: self.former.iter().map(|former| former.kept.clone()).collect(),
            retiring: self.retiring.clone(),
        };
        let mut roster = roster.clone();
        roster.nodes.insert(self.settings.name.clone(), member);
        roster.leaked.extend(self.leaked.iter().cloned());
        roster.dropped.extend(self.dropped.iter().cloned());
        roster
    }

    /// Goes on accepting a key that may have signed until now, for tokens that end by then.
    pub(super) fn keep(&mut self, key: &PublicKey, tokens_end: Age) {
        let is_original = self.originals.contains(key.fingerprint());
        let kept = Kept { key: key.clone(), is_original, kept_by: Keeper::LiveTokens };
        let tokens_end = tokens_end.max(self.clock.after(self.settings.token_life));
        self.former.retain(|former| former.kept.key != *key);
        self.former.push(Former { kept, signed_until: self.clock.now, tokens_end });
    }

    /// Looks after the keys of an entry that no node's state stands behind. None is ever published.
    pub(super) fn inherit(&mut self, member: &Member) {
        for key in member.keys() {
            let fingerprint = key.fingerprint();
            let is_accepted = self.installed.as_ref().is_some_and(|it| it.accepts(fingerprint));
            let is_gone = self.spent.contains(fingerprint)
                || (self.dropped.contains(fingerprint) && !is_accepted);
            if is_gone || self.holds(fingerprint) || self.leaked.contains(fingerprint) {
                continue;
            }
            self.keep(key, self.clock.after(member.token_life));
            let was_original = member.originals().any(|original| original == key);
            if let Some(former) = self.former.last_mut() {
                former.kept.is_original |= was_original;
            }
        }
        self.retiring.extend(member.retiring.iter().cloned());
    }

    /// A restart that was undone may have signed with it for a moment.
    pub(super) fn shelve_next(&mut self) {
        if let Some(next) = self.next.take() {
            self.keep(&next.key.public, self.clock.now);
        }
    }

    /// The API server has been seen to run with this.
    pub(super) fn complete(&mut self, Pending { setup, is_undo }: Pending) {
        let old_signer = self.signer().map(|pair| pair.public.clone());
        if old_signer.as_ref() != Some(&setup.signer.public) {
            if let Some(old) = old_signer {
                self.keep(&old, self.tokens_end);
            }
            self.next.take_if(|next| next.key == setup.signer);
            (self.due, self.tokens_end) =
                (self.clock.after(self.settings.rotate_every), self.clock.now);
        }
        self.failure.take_if(|_| !is_undo);
        (self.installed, self.pending) = (Some(setup), None);
    }

    /// What was there before, and the key that the failed attempt may have signed with.
    pub(super) fn undo(&mut self, failed: &Setup, problem: Problem) {
        self.failure = Some(Failure { at: self.clock.now, problem });
        self.pending = self.installed.clone().map(|mut setup| {
            if setup.has_flags {
                let others = setup.accepted.iter().chain([&failed.signer.public]);
                setup = Setup::new(&setup.signer, others);
            }
            Pending { setup, is_undo: true }
        });
    }
}
