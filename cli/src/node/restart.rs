//! Whether the API server restarts now, and with which keys. Pure.

use std::time::Duration;

use keywell_model::Problem;
use keywell_model::keys::{Fingerprint, PublicKey};

use super::keys::Setup;
use super::plan::View;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Routine,
    /// Someone is watching, so neither the window nor an earlier failure holds a restart up.
    AnyTime,
    /// This run has had its restart.
    Spent,
}

/// What to restart with, if anything, and what stands in the way of that or of the next key.
pub(super) fn decide(view: &View<'_>, pace: Pace) -> (Option<Setup>, Vec<Problem>) {
    if let Some(setup) = view.urgent() {
        let obstacles = view.urgent_obstacles(pace);
        return (obstacles.is_empty().then_some(setup), obstacles);
    }
    let (setup, waits) = view.routine();
    // A server that is down is news before a restart is wanted, too.
    let mut obstacles = view.cluster_obstacles();
    if setup.is_some() {
        obstacles.extend(view.routine_obstacles(pace));
    }
    (setup.filter(|_| obstacles.is_empty()), [obstacles, waits].concat())
}

impl View<'_> {
    /// Tokens are being refused, or a leaked key is accepted. What is known of the peers may be
    /// out of date, so this takes no key away but a leaked one.
    fn urgent(&self) -> Option<Setup> {
        let (installed, leaked) = (self.state.installed.as_ref()?, &self.roster.leaked);
        let own = self.observed.own.as_ref();
        let has_drifted =
            installed.has_flags && own.is_ok_and(|it| installed.difference(it).is_some());
        let mut signers = self.roster.nodes.values().flat_map(|node| &node.signing);
        let signer = match &installed.signer {
            signer if leaked.contains(signer.fingerprint()) => self.state.next_key()?,
            signer if has_drifted || self.has_leak() || signers.any(|key| self.lacks(key)) => {
                signer
            }
            _ => return None,
        };
        let sound = installed.accepted.iter().filter(|key| !leaked.contains(key.fingerprint()));
        Some(Setup::new(signer, sound.chain(self.wanted())))
    }

    pub(super) fn has_leak(&self) -> bool {
        self.roster.leaked.iter().any(|key| self.accepts(key))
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
        (signer.map(|signer| Setup::new(signer, self.wanted())), waits)
    }

    fn has_other_cause(&self) -> bool {
        let Some(installed) = &self.state.installed else { return false };
        let (roster, settings) = (&self.roster, &self.state.settings);
        let peers = roster.nodes.iter().filter(|(name, _)| **name != settings.name);
        let mut awaited = peers.filter(|(_, peer)| peer.is_due).flat_map(|(_, peer)| &peer.next);
        !installed.has_flags
            || self.observed.own.as_ref().is_ok_and(|it| it.token_life > settings.token_life)
            || awaited.any(|key| self.lacks(key))
            || roster.dropped.iter().any(|key| installed.accepts(key) && !roster.lists(key))
    }

    /// A restored roster may list a dropped key. Only the way back brings one in again.
    fn wanted(&self) -> impl Iterator<Item = &PublicKey> {
        self.roster.keys().filter(|&key| {
            let fingerprint = key.fingerprint();
            !self.roster.dropped.contains(fingerprint)
                || self.accepts(fingerprint)
                || self.roster.nodes.values().any(|node| node.next.as_ref() == Some(key))
                || self.observed.peers.values().flatten().any(|it| it.signer == *fingerprint)
        })
    }

    fn lacks(&self, key: &PublicKey) -> bool {
        !self.accepts(key.fingerprint()) && self.wanted().any(|wanted| wanted == key)
    }

    fn accepts(&self, key: &Fingerprint) -> bool {
        self.state.installed.as_ref().is_some_and(|setup| setup.accepts(key))
    }
}
