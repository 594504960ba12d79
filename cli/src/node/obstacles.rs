//! What holds a new key or a restart up. Pure.

use keywell_model::text::join;
use keywell_model::{Period, Problem, Reason};

use super::findings::waiting;
use super::keys::KeyPair;
use super::plan::View;
use super::restart::Pace;
use super::settings::DAY;

/// On a single node, each try at a restart that fails is an outage of the API.
const RETRY: Period = DAY;
const URGENT_RETRY: Period = Period::from_secs(15 * 60);

impl View<'_> {
    /// Why someone might refuse a token of the next key, or soon one of the present key.
    pub(super) fn unreadiness(&self, next: &KeyPair) -> Vec<Problem> {
        let unaware = self.observed.running_peers().filter(|(_, _, server)| {
            server.as_ref().is_ok_and(|server| !server.accepts(next.fingerprint()))
        });
        let unaware = join(unaware.map(|(name, ..)| name));
        let hint = "their timers see to it; if that takes long, run `keywell node status` there";
        let inside = waiting(format!("{unaware} to accept this node's next key")).with_hint(hint);
        let outside = self.check_outside(next).err();
        outside.into_iter().chain((!unaware.is_empty()).then_some(inside)).collect()
    }

    fn check_outside(&self, next: &KeyPair) -> Result<(), Problem> {
        let (state, settings) = (self.state, &self.state.settings);
        let outside = self.observed.outside.as_ref().map_err(Problem::clone)?;
        outside.published.as_ref().map_err(Problem::clone)?;
        let seen = state.next.as_ref().and_then(|next| next.seen);
        let Some(((since, _), served)) = seen.zip(outside.served.get(next.fingerprint())) else {
            return Err(waiting("the public URL to serve this node's next key"));
        };
        let wait = served.caching.max(settings.publish_ahead.into());
        if let Some(left) = state.clock.left(since, wait) {
            let left = Period::from_secs(left.as_secs().max(1));
            let hint =
                "that is --publish-ahead of `keywell node init`, or the manifest's `cacheFor`";
            return Err(waiting(format!("verifiers to fetch this node's next key, {left} more"))
                .with_hint(hint));
        }
        check_retain(settings.token_life, outside.retain)?;
        let left = Period::from_secs(state.tokens_end.saturating_sub(state.clock.now).as_secs());
        check_retain(left, outside.retain).map_err(|problem| {
            let hint = "if none was requested for that long, pass `keywell node init` their life as --old-tokens-last";
            problem.about("this key has signed without the cap").with_hint(hint)
        })
    }

    /// A routine restart drops keys, and takes one server of several away.
    pub(super) fn cluster_obstacles(&self) -> Vec<Problem> {
        let mut obstacles = Vec::from_iter(self.own_obstacle());
        if !self.strangers.is_empty() && self.open_way_back().is_none() {
            let hint = "run `keywell node init` there, with the Node's name as --name; if it is gone, delete the Node";
            obstacles
                .push(waiting(format!("{} to be enrolled", join(&self.strangers))).with_hint(hint));
        }
        let own = self.observed.own.as_ref().ok().map(|server| &server.process.started);
        for (name, member, server) in self.observed.running_peers() {
            if let Err(problem) = server {
                let hint = format!(
                    "rotation waits for it; if it is gone for good, run `keywell node leave --node {name}`"
                );
                obstacles
                    .push(problem.clone().about(format_args!("the node {name}")).with_hint(hint));
            } else if server.as_ref().is_ok_and(|it| own == Some(&it.process.started)) {
                let message = format!(
                    "{} leads to this node's API server, and not to that of {name}",
                    member.server
                );
                let hint = "give `keywell node init` on each node its own address as --server, never localhost or a load balancer";
                obstacles.push(Problem::new(Reason::InvalidInput, message, hint));
            }
        }
        obstacles.extend(self.observed.unlisted_signers().map(|name| {
            let hint = "run `keywell node status` there";
            waiting(format!("{name} to list the key that it signs with")).with_hint(hint)
        }));
        obstacles
    }

    fn own_obstacle(&self) -> Option<Problem> {
        let (installed, observed) = (self.state.installed.as_ref()?, self.observed);
        match &observed.own {
            Err(problem) => Some(problem.clone().about("this node")),
            Ok(_) if !observed.hosts.contains(&observed.hostname) => {
                Some(waiting("this node's API server to write its lease"))
            }
            Ok(server) => installed.difference(server).map(|how| {
                let hint = "if you have changed its keys yourself, run `keywell node init` again";
                Problem::new(Reason::InvalidKeys, format!("this node's API server {how}"), hint)
            }),
        }
    }

    pub(super) fn routine_obstacles(&self, pace: Pace) -> Vec<Problem> {
        let window = self.state.settings.window;
        let is_shut = pace != Pace::AnyTime
            && self.state.installed.is_some()
            && !window.is_open(self.observed.now);
        let hint = "to go on now, run `keywell node rotate --any-time`";
        let window = is_shut.then(|| waiting(format!("the window, {window} UTC")).with_hint(hint));
        [self.turn(), self.failure(pace, RETRY).or(rest(pace)), window]
            .into_iter()
            .flatten()
            .collect()
    }

    /// After a leak, a user may take the turn from a node that has died in its restart.
    pub(super) fn urgent_obstacles(&self, pace: Pace) -> Vec<Problem> {
        let holder = self.roster.turn.as_ref().and_then(|name| self.observed.peers.get(name));
        let is_taken_over =
            self.has_leak() && pace == Pace::AnyTime && holder.is_some_and(Result::is_err);
        let pause = self.failure(pace, URGENT_RETRY).or(rest(pace).filter(|_| !self.has_leak()));
        self.turn().filter(|_| !is_taken_over).into_iter().chain(pause).collect()
    }

    fn turn(&self) -> Option<Problem> {
        let holder = self.roster.turn.as_ref().filter(|it| **it != self.state.settings.name)?;
        let hint = format!(
            "its next run does so; if it is gone for good, run `keywell node leave --node {holder}`"
        );
        Some(waiting(format!("{holder} to finish its restart")).with_hint(hint))
    }

    fn failure(&self, pace: Pace, retry: Period) -> Option<Problem> {
        let failure = self.state.failure.as_ref()?;
        let is_recent = self.state.clock.left(failure.at, retry).is_some();
        let Problem { message, hint, .. } = &failure.problem;
        let message = format!("the last restart failed, and was undone: {message}");
        let hint = format!(
            "{hint}; it is tried again after {retry}, or with `keywell node rotate --any-time`"
        );
        (is_recent && pace != Pace::AnyTime).then(|| Problem::new(Reason::Refused, message, hint))
    }
}

fn rest(pace: Pace) -> Option<Problem> {
    (pace == Pace::Spent).then(|| waiting("the next run, which restarts again"))
}

pub(super) fn check_retain(token_life: Period, retain: Period) -> Result<(), Problem> {
    if token_life <= retain {
        return Ok(());
    }
    let message = format!(
        "a token may last {token_life}, and a replaced key stays published for only {retain}"
    );
    let hint =
        "raise `keys.retain` in the manifest, or lower --max-token-life of `keywell node init`";
    Err(Problem::new(Reason::InvalidManifest, message, hint))
}
