//! What the control plane nodes of a cluster that rotates its own keys tell each other.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::Period;
use keywell_model::keys::{Fingerprint, PublicKey};
use keywell_model::state::Versioned;
use serde::{Deserialize, Serialize};

/// It holds public keys only, and lies in a Secret since whoever writes it can open the API server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Roster {
    pub format: u32,
    pub nodes: BTreeMap<String, Member>,
    /// The one node that may restart its API server. No clock ends its turn.
    pub turn: Option<String>,
    /// No API server may accept these. The set only grows.
    pub leaked: BTreeSet<Fingerprint>,
    /// Original keys that nothing keeps any more but the cap on tokens. The set only grows.
    pub dropped: BTreeSet<Fingerprint>,
}

impl Versioned for Roster {}

impl Default for Roster {
    fn default() -> Self {
        let (nodes, leaked, dropped) = Default::default();
        Self { format: Self::FORMAT, nodes, turn: None, leaked, dropped }
    }
}

impl Roster {
    pub const SECRET: &str = "keywell-nodes";

    /// What every API server has to accept, with repeats.
    pub fn keys(&self) -> impl Iterator<Item = &PublicKey> {
        let all = self.nodes.values().flat_map(Member::keys);
        all.filter(|key| !self.leaked.contains(key.fingerprint()))
    }

    pub fn lists(&self, key: &Fingerprint) -> bool {
        self.keys().any(|listed| listed.fingerprint() == key)
    }

    /// The keys that sign somewhere, or are to.
    pub fn active_keys(&self) -> impl Iterator<Item = &Fingerprint> {
        self.nodes.values().flat_map(Member::active_keys).map(PublicKey::fingerprint)
    }

    /// Why the API servers still accept the key that the cluster came with, if they do.
    pub fn keeper_of_original(&self) -> Option<&Keeper> {
        let former = self.nodes.values().flat_map(|node| &node.former);
        let signer =
            self.nodes.values().any(|node| node.signs_with_original).then_some(&Keeper::Signer);
        former.filter(|it| it.is_original).map(|it| &it.kept_by).chain(signer).min()
    }
}

/// One node's entry, which only that node writes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The URL of its own API server.
    pub server: String,
    pub hostname: String,
    pub token_life: Period,
    /// Whether the cluster had no cap on tokens before.
    pub owns_cap: bool,
    /// `None` while it joins.
    pub signing: Option<PublicKey>,
    pub signs_with_original: bool,
    pub next: Option<PublicKey>,
    /// Asks the peers to restart, if they do not accept `next` yet.
    pub is_due: bool,
    pub former: Vec<Kept>,
    /// Keys that no server needs, and that may still be published.
    pub retiring: BTreeSet<Fingerprint>,
}

impl Member {
    pub fn active_keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.signing.iter().chain(&self.next)
    }

    pub fn originals(&self) -> impl Iterator<Item = &PublicKey> {
        let former = self.former.iter().filter(|it| it.is_original).map(|it| &it.key);
        former.chain(self.signing.iter().filter(|_| self.signs_with_original))
    }

    pub fn keys(&self) -> impl Iterator<Item = &PublicKey> {
        self.active_keys().chain(self.former.iter().map(|it| &it.key))
    }
}

/// A key that is accepted for the sake of the tokens that it has signed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Kept {
    pub key: PublicKey,
    /// Whether the cluster came with it, as with `sa.key`.
    pub is_original: bool,
    pub kept_by: Keeper,
}

/// In the order in which a user has to see to them.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[serde(rename_all = "camelCase")]
pub enum Keeper {
    #[display("an API server may still sign with it")]
    Signer,
    #[display("the tokens in these Secrets never expire: {_0}")]
    SecretTokens(String),
    #[display("a client has used a pod's token past its first hour, within a month")]
    StaleTokens,
    #[display("tokens that were requested before the cap may last for any time")]
    UncappedTokens,
    #[display("tokens that it may have signed have not all expired")]
    LiveTokens,
}

impl Keeper {
    pub fn hint(&self) -> &'static str {
        match self {
            Self::Signer => "it goes on once every node has a key of its own",
            Self::SecretTokens(_) => {
                "move their users to requested tokens, and delete the Secrets; or have the tokens \
                 refused, with `keywell node rotate --drop-original`"
            }
            Self::StaleTokens => {
                "restart the pods that are older than the last rotation; the audit log names them \
                 under authentication.k8s.io/stale-token"
            }
            Self::UncappedTokens => {
                "replace any from `kubectl create token --duration`, and run `keywell node rotate \
                 --drop-original`; or give `keywell node init` their life as --old-tokens-last"
            }
            Self::LiveTokens => "it goes by itself",
        }
    }
}

/// What one API server that is ready does, as it was seen from outside.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ApiServer {
    pub issuer: String,
    pub signer: Fingerprint,
    pub accepted: Vec<PublicKey>,
    /// The longest life that it grants a requested token, up to [`Self::UNCAPPED`].
    pub token_life: Period,
    pub process: Process,
}

impl ApiServer {
    pub const UNCAPPED: Period = Period::from_secs(3650 * 24 * 3600);

    pub fn accepts(&self, key: &Fingerprint) -> bool {
        self.accepted.iter().any(|accepted| accepted.fingerprint() == key)
    }
}

/// One run of an API server, from its metrics.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    /// Only ever compared, since it comes from another machine's clock.
    pub started: String,
    pub stale_tokens: u64,
}
