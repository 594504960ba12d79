//! Starts, restarts and ends a node's waits by what it has observed. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use keywell_model::Period;
use keywell_model::keys::PublicKey;
use keywell_model::text::join;

use super::keys::Setup;
use super::observed::Observed;
use super::settings::DAY;
use super::state::{Former, State};
use crate::base::{Keeper, Roster};

/// Pods renew their tokens hourly, so a client that does not shows well within this.
const QUIET: Period = Period::from_secs(2 * DAY.as_secs());
/// Once a client has, since it may call only now and then.
const LONG_QUIET: Period = Period::from_secs(32 * DAY.as_secs());
/// A pod's own token lasts this long, whatever the cap.
const POD_TOKEN_LIFE: Period = Period::from_secs(366 * DAY.as_secs());
const NAMED_SECRETS: usize = 5;

impl State {
    pub(super) fn take_in(&mut self, observed: &Observed) {
        let roster = &observed.roster.value;
        self.leaked.extend(roster.leaked.iter().cloned());
        self.dropped.extend(roster.dropped.iter().cloned());
        if let Some(entry) = roster.nodes.get(&self.settings.name) {
            // This disk is a new or a restored one, and a backup's key is not to sign for long.
            let is_next = |key: &PublicKey| self.next_key().is_some_and(|next| next.public == *key);
            if entry
                .signing
                .as_ref()
                .is_some_and(|key| is_next(key) || !self.holds(key.fingerprint()))
            {
                self.hurry();
            }
            self.inherit(entry);
        }
        self.follow_signer(observed);
        self.follow_next(observed);
        self.follow_stale_tokens(observed);
        self.release_keys(observed);
    }

    fn follow_signer(&mut self, observed: &Observed) {
        let Some(signer) = self.signer().map(|pair| pair.fingerprint().clone()) else { return };
        if observed.outside.as_ref().is_ok_and(|outside| outside.revoked.contains(&signer)) {
            self.hurry();
        }
        if let Ok(server) = &observed.own
            && server.signer == signer
            && !self.originals.contains(&signer)
        {
            self.tokens_end = self.tokens_end.max(self.clock.after(server.token_life));
        }
    }

    fn follow_next(&mut self, observed: &Observed) {
        let outside = observed.outside.as_ref().ok();
        let is_spoilt =
            |key| self.leaked.contains(key) || outside.is_some_and(|it| it.revoked.contains(key));
        let is_next_spoilt = self.next_key().is_some_and(|key| is_spoilt(key.fingerprint()));
        let has_leaked = |setup: &Setup| self.leaked.iter().any(|key| setup.accepts(key));
        if is_next_spoilt || self.way_back.as_ref().is_some_and(has_leaked) {
            self.way_back = None;
            self.shelve_next();
        }
        if let (Some(next), Some(outside), Ok(published)) =
            (&mut self.next, outside, observed.published())
        {
            let key = next.key.fingerprint();
            let spell = outside.served.get(key).filter(|_| published.contains(key));
            next.seen = spell.map(|spell| match next.seen {
                Some((at, since)) if since == spell.since => (at, since),
                _ => (self.clock.now, spell.since),
            });
        }
    }

    /// A count starts anew with its process, so the time across a restart proves nothing.
    fn follow_stale_tokens(&mut self, observed: &Observed) {
        let peers = observed.running_peers().map(|(name, _, server)| (name, server));
        let servers = peers.chain([(&self.settings.name, &observed.own)]);
        let processes =
            servers.map(|(name, it)| Some((name.clone(), it.as_ref().ok()?.process.clone())));
        let Some(processes) = processes.collect::<Option<BTreeMap<_, _>>>() else { return };
        let quiet = &mut self.quiet;
        let mut changed =
            processes.iter().filter(|&(name, now)| quiet.processes.get(name) != Some(now));
        if processes == quiet.processes {
            quiet.length = quiet.length.saturating_add(self.clock.now.saturating_sub(quiet.at));
        } else if changed.any(|(_, process)| process.stale_tokens > 0) {
            (quiet.length, quiet.was_broken) = (Duration::ZERO, true);
        }
        (quiet.at, quiet.processes) = (self.clock.now, processes);
    }

    fn release_keys(&mut self, observed: &Observed) {
        let roster = self.entered_in(&observed.roster.value, &observed.hostname);
        for mut former in std::mem::take(&mut self.former) {
            let key = former.kept.key.fingerprint().clone();
            let keeper = self.keeper(&mut former, &roster, observed);
            if let Some(keeper) = keeper.filter(|_| !self.leaked.contains(&key)) {
                former.kept.kept_by = keeper;
                self.former.push(former);
                continue;
            }
            if former.kept.is_original { &mut self.dropped } else { &mut self.spent }
                .insert(key.clone());
            self.retiring.insert(key);
        }
        let Ok(published) = observed.published() else { return };
        self.retiring.retain(|key| published.contains(key));
        self.unrevoked.retain(|key| published.contains(key));
        let servers = || observed.peers.values().chain([&observed.own]);
        let may_be_accepted =
            |key: &_| servers().any(|it| it.as_ref().ok().is_none_or(|it| it.accepts(key)));
        self.spent.retain(|key| published.contains(key) || may_be_accepted(key));
    }

    fn keeper(&self, former: &mut Former, roster: &Roster, observed: &Observed) -> Option<Keeper> {
        let (clock, settings) = (&self.clock, &self.settings);
        let (key, is_original) = (former.kept.key.fingerprint(), former.kept.is_original);
        if roster.active_keys().any(|active| active == key)
            || (is_original && !observed.strangers(&settings.name).is_empty())
        {
            let longest = roster.nodes.values().map(|node| node.token_life).max();
            former.signed_until = clock.now;
            former.tokens_end = former.tokens_end.max(clock.after(longest.unwrap_or(DAY)));
            return Some(Keeper::Signer);
        }
        let has_live_tokens = clock.now < former.tokens_end;
        let lasts = |period: Period| clock.left(former.signed_until, period).is_some();
        let quiet = if self.quiet.was_broken { LONG_QUIET } else { QUIET };
        let is_restless = self.quiet.length < Duration::from(quiet) && lasts(POD_TOKEN_LIFE);
        let secrets = &observed.token_secrets;
        match settings.old_tokens_last {
            _ if self.dropped.contains(key) => has_live_tokens.then_some(Keeper::LiveTokens),
            _ if is_original && !secrets.is_empty() => {
                let more = (secrets.len() > NAMED_SECRETS).then_some("…");
                let named = secrets.iter().take(NAMED_SECRETS).map(String::as_str).chain(more);
                Some(Keeper::SecretTokens(join(named)))
            }
            _ if is_restless && self.quiet.was_broken => Some(Keeper::StaleTokens),
            None if is_original => Some(Keeper::UncappedTokens),
            Some(period) if is_original && lasts(period) => Some(Keeper::LiveTokens),
            _ => (has_live_tokens || lasts(QUIET) || is_restless).then_some(Keeper::LiveTokens),
        }
    }
}
