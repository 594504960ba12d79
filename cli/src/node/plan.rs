//! A node's next steps, from its state and what it has observed. Pure.
//!
//! A key goes into the roster before it is published, and signs only after both have had their
//! effect. Whatever is unknown means a wait.

use std::collections::BTreeSet;
use std::fmt;

use jiff::{SignedDuration, Timestamp};
use keywell_model::keys::{Fingerprint, NodeSource, PublicKey, Terms};
use keywell_model::{Problem, Reason};

use super::findings::waiting;
use super::keys::Setup;
use super::observed::{Observed, Outside};
use super::restart::{self, Pace};
use super::state::State;
use crate::base::{Roster, count};

/// Where the way back leaves the cluster's key: the source that `keywell keys push` writes.
pub(super) const USUAL_SOURCE: &str = "cluster";

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub steps: Vec<Step>,
    /// What the API server is to start with, after those.
    pub restart: Option<Setup>,
    /// What it waits for, and what is wrong.
    pub problems: Vec<Problem>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Step {
    /// Fails unless the roster is still at this version, so a turn is taken on what was seen.
    Announce {
        roster: Roster,
        version: Option<String>,
    },
    /// Whether kubeadm is to write keywell's flags from now on.
    SetClusterFlags(bool),
    Publish(NodeSource),
    Retire(String),
    HandBack(PublicKey),
    ForgetHost(String),
    Unenrol,
}

impl Step {
    /// No other step of its plan rests on it, so an outage of AWS holds up no answer to a leak.
    pub(super) fn is_outward(&self) -> bool {
        matches!(self, Self::Publish(_) | Self::Retire(_) | Self::HandBack(_))
    }
}

/// What every decision is made from.
pub(super) struct View<'a> {
    pub state: &'a State,
    pub observed: &'a Observed,
    /// With this node's entry as it is now.
    pub roster: Roster,
    pub strangers: Vec<&'a String>,
}

pub(super) fn plan(state: &State, observed: &Observed, pace: Pace) -> Plan {
    let (name, roster) = (&state.settings.name, &observed.roster.value);
    let (roster, strangers) =
        (state.entered_in(roster, &observed.hostname), observed.strangers(name));
    let view = View { state, observed, roster, strangers };
    if state.way_back.is_some() && state.installed == state.way_back {
        return view.depart();
    }
    if view.is_given_up() {
        let message = "this node's API server is down, and its peers no longer list it";
        let hint = "if it was removed, run `systemctl disable --now keywell-node.timer`; to bring it back, `keywell node init --join`";
        return Plan {
            problems: vec![Problem::new(Reason::NotFound, message, hint)],
            ..Plan::default()
        };
    }
    let (restart, waits) = restart::decide(&view, pace);
    let mut roster = view.roster.clone();
    roster.turn.take_if(|holder| holder == name);
    if restart.is_some() {
        roster.turn = Some(name.clone());
    }
    let mut steps = Vec::from_iter(view.announce(roster).into_iter().chain(view.cluster_flags()));
    if let Ok(outside) = &observed.outside {
        steps.extend(view.publication(outside).into_iter().chain(view.old_sources(outside)));
    }
    let mut problems = view.faults();
    for wait in waits.into_iter().chain(view.loose_ends()) {
        if !problems.contains(&wait) {
            problems.push(wait);
        }
    }
    Plan { steps, restart, problems }
}

impl View<'_> {
    /// The distribution's own setup, once no token of any node needs more than that.
    pub(super) fn open_way_back(&self) -> Option<&Setup> {
        let is_enough = |back: &&Setup| {
            self.state.signer() == Some(&back.signer)
                && self.roster.keys().all(|key| back.accepts(key.fingerprint()))
        };
        self.state.way_back.as_ref().filter(is_enough)
    }

    /// Its timer may outlive its server, and must not undo `leave --node`.
    fn is_given_up(&self) -> bool {
        let nodes = &self.observed.roster.value.nodes;
        self.state.installed.is_some()
            && self.observed.own.is_err()
            && !nodes.is_empty()
            && !nodes.contains_key(&self.state.settings.name)
    }

    fn announce(&self, roster: Roster) -> Option<Step> {
        let stored = &self.observed.roster;
        (roster != stored.value).then(|| Step::Announce { roster, version: stored.version.clone() })
    }

    /// With the flags, a node that has no files would not come back from an upgrade.
    fn cluster_flags(&self) -> Option<Step> {
        let are_set = self.observed.has_cluster_flags?;
        let has_own = self.state.installed.as_ref().is_some_and(|setup| setup.has_flags);
        let are_wanted =
            self.open_way_back().is_none() && (are_set || has_own || self.strangers.is_empty());
        (are_set != are_wanted).then_some(Step::SetClusterFlags(are_wanted))
    }

    /// Only keys whose private half is here: nothing in the roster can get a key published.
    fn publication(&self, outside: &Outside) -> Option<Step> {
        let (state, grace) = (self.state, self.state.settings.grace());
        let keys = state.active_keys().filter(|key| !state.leaked.contains(key.fingerprint()));
        let due = due_date(state, self.observed.now).checked_add(grace).unwrap_or(Timestamp::MAX);
        let terms = Terms { due, leaked: state.revoking.clone() };
        let source = NodeSource { keys: keys.cloned().collect(), terms };
        // The two clocks drift apart, if only while the machine is off.
        let is_current = outside.own_source.as_ref().is_some_and(|stored| {
            (&stored.keys, &stored.terms.leaked) == (&source.keys, &source.terms.leaked)
                && stored.terms.due.duration_since(due).unsigned_abs() < grace / 4
        });
        (!is_current).then_some(Step::Publish(source))
    }

    /// The sources that the cluster had before, once nothing signs with what they hold.
    fn old_sources(&self, outside: &Outside) -> Vec<Step> {
        let State { originals, leaked, .. } = self.state;
        let have_all_switched = self.strangers.is_empty()
            && !self.roster.active_keys().any(|key| originals.contains(key));
        let is_old = |keys: &BTreeSet<Fingerprint>| {
            !keys.is_disjoint(originals)
                && keys.iter().all(|key| originals.contains(key) || self.knows(key))
                && (have_all_switched || !keys.is_disjoint(leaked))
        };
        let old = outside
            .other_sources
            .iter()
            .filter(|(name, keys)| is_old(keys) && !self.roster.nodes.contains_key(*name));
        old.map(|(name, _)| Step::Retire(name.clone())).collect()
    }

    /// The key is in an ordinary source before this node's own goes.
    fn depart(&self) -> Plan {
        let name = &self.state.settings.name;
        let mut roster = self.roster.clone();
        roster.turn.take_if(|holder| holder == name);
        let mut plan = Plan::default();
        match (&self.observed.outside, self.state.signer()) {
            (Err(problem), _) => plan.problems.push(problem.clone()),
            (Ok(outside), Some(key))
                if outside.other_sources.values().all(|keys| !keys.contains(key.fingerprint())) =>
            {
                plan.steps.push(Step::HandBack(key.public.clone()));
                plan.problems.push(waiting(format!("the source `{USUAL_SOURCE}` to be taken in")));
            }
            (Ok(Outside { own_source: Some(_), .. }), _) => {
                plan.steps.push(Step::Retire(name.clone()))
            }
            (Ok(_), _) => {
                roster.nodes.remove(name);
                plan.steps.push(Step::Unenrol);
            }
        }
        let is_gone = roster.nodes.is_empty() && self.observed.roster.version.is_none();
        let first =
            self.announce(roster).filter(|_| !is_gone).into_iter().chain(self.cluster_flags());
        plan.steps.splice(..0, first);
        plan
    }

    pub(super) fn knows(&self, key: &Fingerprint) -> bool {
        self.roster.lists(key)
            || self.roster.leaked.contains(key)
            || self.roster.nodes.values().any(|node| node.retiring.contains(key))
            || self.state.installed.as_ref().is_some_and(|setup| setup.accepts(key))
    }
}

/// `state.due` by the machine's clock.
pub(super) fn due_date(state: &State, now: Timestamp) -> Timestamp {
    let seconds = |age: std::time::Duration| age.as_secs().cast_signed();
    let left = SignedDuration::from_secs(seconds(state.due) - seconds(state.clock.now));
    Timestamp::from_second(now.as_second()).and_then(|now| now.checked_add(left)).unwrap_or(now)
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Announce { .. } => write!(f, "update the Secret kube-system/{}", Roster::SECRET),
            Self::SetClusterFlags(true) => {
                f.write_str("put the flags in the ConfigMap kubeadm-config")
            }
            Self::SetClusterFlags(false) => {
                f.write_str("take the flags out of the ConfigMap kubeadm-config")
            }
            Self::Publish(NodeSource { keys, terms }) if terms.leaked.is_empty() => {
                write!(f, "publish {}", count(keys.len(), "key"))
            }
            Self::Publish(source) => {
                write!(f, "publish {}, and revoke the leaked ones", count(source.keys.len(), "key"))
            }
            Self::Retire(source) => write!(f, "retire the source `{source}`"),
            Self::HandBack(_) => write!(f, "push the original key as the source `{USUAL_SOURCE}`"),
            Self::ForgetHost(host) => write!(f, "delete the lease of the API server on {host}"),
            Self::Unenrol => f.write_str("remove the timer, and all of keywell's files"),
        }
    }
}
