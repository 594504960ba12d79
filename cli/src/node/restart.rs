//! Whether the API server restarts now, and with which keys. Pure.

use std::fmt::Display;
use std::time::Duration;

use keywell_model::text::join;
use keywell_model::{Period, Problem, Reason};

use super::keys::{KeyPair, Setup};
use super::plan::View;
use super::settings::DAY;

/// On a single node, each try at a restart that fails is an outage of the API.
const RETRY: Period = DAY;
const URGENT_RETRY: Period = Period::from_secs(15 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Routine,
    /// Someone is watching, so neither the window nor an earlier failure holds a restart up.
    AnyTime,
    /// This run has had its restart.
    Spent,
}

pub(super) fn waiting(what: impl Display) -> Problem {
    Problem::new(Reason::Pending, format!("waiting for {what}"), "")
}

/// What to restart with, if anything, and what stands in the way of that or of the next key.
pub(super) fn decide(view: &View<'_>, pace: Pace) -> (Option<Setup>, Vec<Problem>) {
    let (setup, obstacles, mut waits) = match view.urgent() {
        Some(setup) => (Some(setup), view.turn_obstacles(pace, URGENT_RETRY), Vec::new()),
        None => {
            let (setup, waits) = view.routine();
            let mut obstacles = view.cluster_obstacles();
            // These come first: a server that is down is news before a restart is wanted, too.
            let waits = [obstacles.clone(), waits].concat();
            obstacles.extend(view.turn_obstacles(pace, RETRY).into_iter().chain(view.window(pace)));
            (setup, obstacles, waits)
        }
    };
    if setup.is_some() && !obstacles.is_empty() {
        waits.extend(obstacles);
        return (None, waits);
    }
    (setup, waits)
}

impl View<'_> {
    /// Tokens are being refused, or a leaked key is accepted. What is known of the peers may be
    /// out of date, so this takes no key away but a leaked one.
    fn urgent(&self) -> Option<Setup> {
        let (installed, leaked) = (self.state.installed.as_ref()?, &self.roster.leaked);
        let has_drifted =
            self.observed.own.as_ref().is_ok_and(|it| installed.difference(it).is_some());
        let mut signers =
            self.roster.nodes.values().flat_map(|node| &node.signing).map(|it| it.fingerprint());
        let is_urgent = (has_drifted && installed.has_flags)
            || leaked.iter().any(|key| installed.accepts(key))
            || signers.any(|key| !installed.accepts(key) && !leaked.contains(key));
        let signer = match &installed.signer {
            _ if !is_urgent => return None,
            signer if leaked.contains(signer.fingerprint()) => self.state.next_key()?,
            signer => signer,
        };
        let sound = installed.accepted.iter().filter(|key| !leaked.contains(key.fingerprint()));
        Some(Setup::new(signer, sound.chain(self.roster.keys())))
    }

    /// One restart does all that is ready, so that a period costs each node about one.
    fn routine(&self) -> (Option<Setup>, Vec<Problem>) {
        let state = self.state;
        if let Some(setup) = self.open_way_back() {
            return (Some(setup.clone()), Vec::new());
        }
        let unready = state.next_key().map(|next| self.unreadiness(next)).unwrap_or_default();
        let early = Duration::from(state.settings.rotate_every) / 2;
        // The first restart only sets the flags, so that undoing it is exact.
        let may_switch = unready.is_empty()
            && state.due <= state.clock.after(early)
            && state.installed.as_ref().is_none_or(|setup| setup.has_flags);
        let successor = state.next_key().filter(|_| may_switch);
        let is_wanted = (state.is_due() && may_switch) || self.has_other_cause();
        let signer = successor.or(state.signer()).filter(|_| is_wanted);
        let waits = if state.is_due() { unready } else { Vec::new() };
        (signer.map(|signer| Setup::new(signer, self.roster.keys())), waits)
    }

    fn has_other_cause(&self) -> bool {
        let Some(installed) = &self.state.installed else { return false };
        let peers = self.roster.nodes.iter().filter(|(name, _)| **name != self.state.settings.name);
        let mut awaited = peers.filter(|(_, peer)| peer.is_due).flat_map(|(_, peer)| &peer.next);
        let cap = self.state.settings.token_life;
        !installed.has_flags
            || self.observed.own.as_ref().is_ok_and(|server| server.token_life > cap)
            || awaited.any(|key| {
                self.roster.lists(key.fingerprint()) && !installed.accepts(key.fingerprint())
            })
            || self
                .roster
                .dropped
                .iter()
                .any(|key| installed.accepts(key) && !self.roster.lists(key))
    }

    /// Why someone might refuse a token of the next key, or soon one of the present key.
    fn unreadiness(&self, next: &KeyPair) -> Vec<Problem> {
        let unaware = self.observed.running_peers().filter(|(_, _, server)| {
            server.as_ref().is_ok_and(|server| !server.accepts(next.fingerprint()))
        });
        let unaware = join(unaware.map(|(name, ..)| name));
        let inside = (!unaware.is_empty()).then(|| {
            waiting(format!("{unaware} to accept this node's next key")).with_hint(
                "their timers see to it; if that takes long, run `keywell node status` there",
            )
        });
        self.unreadiness_outside(next).into_iter().chain(inside).collect()
    }

    fn unreadiness_outside(&self, next: &KeyPair) -> Option<Problem> {
        let (state, settings) = (self.state, &self.state.settings);
        let outside = match &self.observed.outside {
            Ok(outside) => outside,
            Err(problem) => return Some(problem.clone()),
        };
        if let Err(problem) = &outside.published {
            return Some(problem.clone());
        }
        let seen = state.next.as_ref().and_then(|next| next.seen);
        let Some(((since, _), served)) = seen.zip(outside.served.get(next.fingerprint())) else {
            return Some(waiting("the public URL to serve this node's next key"));
        };
        if let Some(left) =
            state.clock.left(since, served.caching.max(settings.publish_ahead.into()))
        {
            let left = Period::from_secs(left.as_secs() + 1);
            return Some(waiting(format!("verifiers to fetch this node's next key, {left} more")));
        }
        let longest = Period::from_secs(state.tokens_end.saturating_sub(state.clock.now).as_secs());
        let longest = longest.max(settings.token_life);
        (longest > outside.retain).then(|| outlives(longest, outside.retain))
    }

    /// A routine restart drops keys, and takes one server of several away.
    fn cluster_obstacles(&self) -> Vec<Problem> {
        let (observed, mut obstacles) = (self.observed, Vec::new());
        if !self.strangers.is_empty() && self.open_way_back().is_none() {
            obstacles.push(waiting(format!("{} to be enrolled", join(&self.strangers))).with_hint(
                "run `keywell node init` there, with the Node's name as --name; if it is gone, delete the Node",
            ));
        }
        match (&self.state.installed, &observed.own) {
            (None, _) => {}
            (Some(_), Err(problem)) => obstacles.push(problem.clone().about("this node")),
            (Some(_), Ok(_)) if !observed.hosts.contains(&observed.hostname) => {
                obstacles.push(waiting("this node's API server to write its lease"));
            }
            (Some(installed), Ok(server)) => {
                obstacles.extend(installed.difference(server).map(|how| {
                    let hint =
                        "if you have changed its keys yourself, run `keywell node init` again";
                    Problem::new(Reason::InvalidKeys, format!("this node's API server {how}"), hint)
                }))
            }
        }
        let own = observed.own.as_ref().ok().map(|server| &server.process.started);
        for (name, member, server) in observed.running_peers() {
            match server {
                Ok(server) if own == Some(&server.process.started) => obstacles.push(Problem::new(
                    Reason::InvalidInput,
                    format!("{} leads to this node's API server, and not to that of {name}", member.server),
                    "give `keywell node init` on each node its own address as --server, never localhost or a load balancer",
                )),
                Err(problem) => obstacles.push(problem.clone().about(format_args!("the node {name}")).with_hint(
                    format!("rotation waits for it; if it is gone for good, run `keywell node leave --node {name}`"),
                )),
                Ok(server) if member.signing.as_ref().is_none_or(|key| *key.fingerprint() != server.signer) => {
                    let hint = "run `keywell node status` there";
                    obstacles.push(waiting(format!("{name} to list the key that it signs with")).with_hint(hint));
                }
                Ok(_) => {}
            }
        }
        obstacles
    }

    fn turn_obstacles(&self, pace: Pace, retry: Period) -> Vec<Problem> {
        let state = self.state;
        let holder = self.roster.turn.as_ref().filter(|holder| **holder != state.settings.name);
        let turn = holder.map(|holder| {
            waiting(format!("{holder} to finish its restart")).with_hint(format!(
                "its next run does so; if it is gone for good, run `keywell node leave --node {holder}`"
            ))
        });
        let failure = state.failure.as_ref().filter(|failure| {
            pace == Pace::Spent
                || (pace == Pace::Routine && state.clock.left(failure.at, retry).is_some())
        });
        let failure = failure.map(|failure| {
            Problem::new(
                Reason::Refused,
                format!("the last restart failed, and was undone: {}", failure.problem),
                format!(
                    "{}; it is tried again after {retry}, or with `keywell node rotate --any-time`",
                    failure.problem.hint
                ),
            )
        });
        let spent = (pace == Pace::Spent).then(|| waiting("the next run, which restarts again"));
        turn.into_iter().chain(failure.or(spent)).collect()
    }

    fn window(&self, pace: Pace) -> Option<Problem> {
        let window = self.state.settings.window;
        let is_free = pace == Pace::AnyTime || self.state.installed.is_none();
        (!is_free && !window.is_open(self.observed.now)).then(|| {
            waiting(format!("the window, {window} UTC"))
                .with_hint("`keywell node rotate --any-time` does not")
        })
    }
}

pub(super) fn outlives(token_life: Period, retain: Period) -> Problem {
    Problem::new(
        Reason::InvalidManifest,
        format!(
            "a token may last {token_life}, and a replaced key stays published for only {retain}"
        ),
        "raise `keys.retain` in the manifest, or lower --max-token-life of `keywell node init`",
    )
}
