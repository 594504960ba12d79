//! What a run reports besides its own steps and waits. Pure.

use std::fmt::Display;

use keywell_model::keys::Fingerprint;
use keywell_model::text::join;
use keywell_model::{Problem, Reason};

use super::plan::View;

pub(super) fn waiting(what: impl Display) -> Problem {
    Problem::new(Reason::Pending, format!("waiting for {what}"), "")
}

impl View<'_> {
    /// What is wrong outside.
    pub(super) fn faults(&self) -> Vec<Problem> {
        let state = self.state;
        let outside = match &self.observed.outside {
            Ok(outside) => outside,
            Err(problem) => {
                return self.owed_revocation().into_iter().chain([problem.clone()]).collect();
            }
        };
        let mut faults = Vec::from_iter(outside.refusal.clone());
        faults
            .extend(outside.published.iter().flatten().filter_map(|key| self.judge_published(key)));
        let is_revoked =
            |key: &&Fingerprint| outside.revoked.contains(key) && !state.leaked.contains(key);
        if let Some(key) = state.signer().map(|pair| pair.fingerprint()).filter(is_revoked) {
            let message = format!(
                "this node signs with {key}, which is revoked, so its tokens are refused outside"
            );
            let hint = "run `keywell node rotate --now`, or wait until the next key is ready";
            faults.push(Problem::new(Reason::InvalidKeys, message, hint));
        }
        faults
    }

    fn owed_revocation(&self) -> Option<Problem> {
        let (keys, issuer) = (&self.state.unrevoked, &self.state.settings.issuer);
        let message = format!("these leaked keys may still be published: {}", join(keys));
        let hint =
            format!("where AWS can be reached, run `keywell keys revoke {issuer} KEY` for each");
        (!keys.is_empty()).then(|| Problem::new(Reason::InvalidKeys, message, hint))
    }

    fn judge_published(&self, key: &Fingerprint) -> Option<Problem> {
        let issuer = &self.state.settings.issuer;
        let revoke = format!("`keywell keys revoke {issuer} {key}`");
        if self.state.leaked.contains(key) {
            let hint = format!("it goes once every node has run; at once, with {revoke}");
            return Some(waiting(format!("the leaked key {key} to be revoked")).with_hint(hint));
        }
        if self.knows(key) {
            return None;
        }
        // After a restore of etcd, a peer may have yet to list it again.
        if !self.strangers.is_empty() || self.observed.unlisted_signers().next().is_some() {
            let hint = format!("if none does once all have run, run {revoke}");
            return Some(
                waiting(format!("a node to own up to the published key {key}")).with_hint(hint),
            );
        }
        let message =
            format!("{issuer} publishes the key {key}, which no node of this cluster made");
        let hint =
            format!("run {revoke}, and find out who wrote it: a control plane disk may be stolen");
        Some(Problem::new(Reason::Foreign, message, hint))
    }

    /// What is not as it will be in the end, and that this node can do nothing about.
    pub(super) fn loose_ends(&self) -> Vec<Problem> {
        let mut ends = Vec::new();
        let exposed = self.observed.running_peers().filter(|(_, _, server)| {
            server.as_ref().is_ok_and(|it| self.roster.leaked.iter().any(|key| it.accepts(key)))
        });
        let exposed = join(exposed.map(|(name, ..)| name));
        if !exposed.is_empty() {
            let hint =
                "the timer sees to it within minutes; at once, run `keywell node rotate` there";
            ends.push(waiting(format!("{exposed} to drop a leaked key")).with_hint(hint));
        }
        if self.state.way_back.is_some() {
            let hint = "run `keywell node leave` on every node; `keywell node init` calls it off";
            let what =
                "every node to go back to the original key, and their own keys' tokens to expire";
            ends.extend(self.open_way_back().is_none().then(|| waiting(what).with_hint(hint)));
        } else if let Some(keeper) = self.roster.keeper_of_original() {
            let message = format!("the original key is still accepted, since {keeper}");
            ends.push(Problem::new(Reason::Pending, message, keeper.hint()));
        }
        ends
    }
}
