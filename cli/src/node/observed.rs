//! What one look at the cluster and at AWS has found. What could not be read is an `Err`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use keywell_model::keys::{Fingerprint, NodeSource};
use keywell_model::{Period, Problem, Result};

use crate::base::{ApiServer, Member, Roster};
use crate::cluster::Read;

pub(super) struct Observed {
    /// By the machine's clock, so only for the window and the due date.
    pub now: Timestamp,
    pub hostname: String,
    pub roster: Read<Roster>,
    pub own: Result<ApiServer>,
    /// The servers of the roster's other nodes.
    pub peers: BTreeMap<String, Result<ApiServer>>,
    /// The names of all API servers' hosts, and of the control plane's Nodes.
    pub hosts: BTreeSet<String>,
    /// The Secrets with a service account's token, if an original key is still kept.
    pub token_secrets: Vec<String>,
    /// Whether the next upgrade or join would write keywell's flags. `None` except for kubeadm.
    pub has_cluster_flags: Option<bool>,
    pub outside: Result<Outside>,
}

/// It can hold a step up. No key of it ever reaches an API server.
#[derive(Debug, Clone)]
pub(super) struct Outside {
    pub url: String,
    pub retain: Period,
    /// What an anonymous fetch shows.
    pub published: Result<BTreeSet<Fingerprint>>,
    pub served: BTreeMap<Fingerprint, Served>,
    pub revoked: BTreeSet<Fingerprint>,
    /// The keys of each source that is no node's.
    pub other_sources: BTreeMap<String, BTreeSet<Fingerprint>>,
    pub node_sources: BTreeSet<String>,
    pub own_source: Option<NodeSource>,
    pub refusal: Option<Problem>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Served {
    /// By the stack's clock, so it only tells one spell of being served from another.
    pub since: Timestamp,
    /// How long a verifier may keep a key set from before that.
    pub caching: Duration,
}

impl Observed {
    pub(super) fn published(&self) -> Result<&BTreeSet<Fingerprint>, &Problem> {
        self.outside.as_ref()?.published.as_ref()
    }

    /// The peers that have an API server. One that joins has none until it answers.
    pub(super) fn running_peers(
        &self,
    ) -> impl Iterator<Item = (&String, &Member, &Result<ApiServer>)> {
        self.peers.iter().filter_map(|(name, server)| {
            let member = self.roster.value.nodes.get(name)?;
            (member.signing.is_some() || server.is_ok()).then_some((name, member, server))
        })
    }

    /// The peers whose entries are not up to date.
    pub(super) fn unlisted_signers(&self) -> impl Iterator<Item = &String> {
        self.running_peers().filter_map(|(name, member, server)| {
            let listed = member.signing.as_ref().map(|key| key.fingerprint());
            (listed != Some(&server.as_ref().ok()?.signer)).then_some(name)
        })
    }

    /// The API servers that are in no node's care, and so would not learn a new key.
    pub(super) fn strangers(&self, own_name: &str) -> Vec<&String> {
        let members = self.roster.value.nodes.iter().flat_map(|(name, it)| [name, &it.hostname]);
        let known = Vec::from_iter(members.map(String::as_str).chain([own_name, &self.hostname]));
        self.hosts.iter().filter(|host| !known.contains(&host.as_str())).collect()
    }
}
