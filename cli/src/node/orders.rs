//! What a user can ask of an enrolled node. Pure: an order changes the state, and runs do the rest.

use std::collections::BTreeSet;

use keywell_model::keys::Fingerprint;
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};

use super::keys::Setup;
use super::observed::Observed;
use super::plan::Step;
use super::state::{Next, State};
use crate::base::{Keeper, Member, suggest};

impl State {
    /// All that this disk has or had a private half of, and the original only while it signs.
    pub(super) fn own_keys(&self) -> BTreeSet<Fingerprint> {
        let former = self.former.iter().map(|it| &it.kept);
        let former =
            former.filter(|it| !it.is_original && it.kept_by != Keeper::Signer).map(|it| &it.key);
        let others =
            self.active_keys().chain(former).map(|key| key.fingerprint()).chain(&self.spent);
        let others = others.filter(|key| !self.originals.contains(key));
        others.chain(self.signer().map(|pair| pair.fingerprint())).cloned().collect()
    }

    /// This node's, and those that the peers keep.
    fn original_keys(&self, observed: &Observed) -> BTreeSet<Fingerprint> {
        let kept = observed.roster.value.nodes.values().flat_map(Member::originals);
        kept.map(|key| key.fingerprint()).chain(&self.originals).cloned().collect()
    }

    /// A server that is not enrolled would go on with them, and refuse all the others' tokens.
    pub(super) fn leaked_originals(&self, observed: &Observed) -> Result<BTreeSet<Fingerprint>> {
        let strangers = join(observed.strangers(&self.settings.name));
        if !strangers.is_empty() {
            let hint = "first run `keywell node init` there, or delete the Node if it is gone; `keywell suspend` stops the key outside meanwhile";
            return refuse(format!("{strangers} would go on signing with the original key"), hint);
        }
        Ok(self.original_keys(observed))
    }

    pub(super) fn declare_leaked(&mut self, keys: BTreeSet<Fingerprint>) {
        self.stay();
        self.leaked.extend(keys.iter().cloned());
        self.unrevoked.extend(keys.iter().cloned());
        self.revoking.extend(keys);
    }

    pub(super) fn drop_originals(&mut self, observed: &Observed) -> Result<()> {
        let originals = self.original_keys(observed);
        let roster = self.entered_in(&observed.roster.value, &observed.hostname);
        let users = roster.nodes.iter().filter(|(_, node)| {
            node.active_keys().any(|key| originals.contains(key.fingerprint()))
        });
        let users =
            join(users.map(|(name, _)| name).chain(observed.strangers(&self.settings.name)));
        if !users.is_empty() {
            let hint = "wait until every node has a key of its own; if it has leaked, add --now";
            return refuse(format!("{users} may still sign with the original key"), hint);
        }
        self.dropped.extend(originals);
        Ok(())
    }

    /// The original becomes the next key, and so is published and accepted before it signs.
    pub(super) fn go_back(&mut self, setup: Setup, observed: &Observed) -> Result<()> {
        let revoked = &observed.outside.as_ref().map_err(Problem::clone)?.revoked;
        let is_spoilt = |key| {
            self.leaked.contains(key)
                || observed.roster.value.leaked.contains(key)
                || revoked.contains(key)
        };
        if let Some(key) = setup.fingerprints().find(|key| is_spoilt(key)) {
            let hint = "give every node the same new key pair in the distribution's own files, and run this again";
            return refuse(format!("the original key {key} has leaked or is revoked"), hint);
        }
        if self.way_back.as_ref() != Some(&setup) {
            self.shelve_next();
            self.originals.extend(setup.fingerprints().cloned());
            if self.signer().is_none_or(|signer| signer.public != setup.signer.public) {
                self.next = Some(Next { key: setup.signer.clone(), seen: None });
                self.hurry();
            }
            self.way_back = Some(setup);
        }
        Ok(())
    }

    /// Calls the way back off.
    pub(super) fn stay(&mut self) {
        if self.way_back.take().is_some() {
            self.shelve_next();
            self.hurry();
        }
    }

    /// Takes over the keys of a node that is gone, since its tokens are still in use.
    pub(super) fn forget(&mut self, name: &str, observed: &Observed) -> Result<Vec<Step>> {
        if name == self.settings.name {
            let hint = "stop this node, and then run this on another";
            return refuse(format!("{name} is this node"), hint);
        }
        if observed.peers.get(name).is_some_and(Result::is_ok) {
            let hint = "stop it for good first; to end rotation on all nodes, leave --node out";
            return refuse(format!("the API server of {name} still answers"), hint);
        }
        let mut others = observed.roster.value.clone();
        let mut steps = Vec::new();
        if let Some(member) = others.nodes.remove(name) {
            self.inherit(&member);
            others.turn.take_if(|holder| holder == name);
            let roster = self.entered_in(&others, &observed.hostname);
            steps.push(Step::Announce { roster, version: observed.roster.version.clone() });
            let is_shared = member.hostname == observed.hostname
                || others.nodes.values().any(|node| node.hostname == member.hostname);
            steps.extend((!is_shared).then_some(Step::ForgetHost(member.hostname)));
        } else if !observed.outside.as_ref().map_err(Problem::clone)?.node_sources.contains(name) {
            let hint =
                suggest(name, observed.peers.keys()).unwrap_or("this is the only node".into());
            return Err(Problem::new(Reason::NotFound, format!("there is no node `{name}`"), hint));
        }
        steps.push(Step::Retire(name.to_owned()));
        Ok(steps)
    }
}

pub(super) fn refuse<T>(message: impl AsRef<str>, hint: impl AsRef<str>) -> Result<T> {
    Err(Problem::new(Reason::Refused, message, hint))
}
