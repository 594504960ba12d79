//! What a run has done and found, for people and for programs.

use jiff::Timestamp;
use keywell_model::keys::{Fingerprint, PublicKey};
use keywell_model::{Name, Problem};
use serde::Serialize;

use super::observed::Observed;
use super::plan::due_date;
use super::state::{Pending, State};
use crate::base::{Member, count};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub issuer: Name,
    pub node: String,
    /// When this node is to sign with its next key.
    pub rotates_at: Option<Timestamp>,
    /// Empty once this node has left.
    pub nodes: Vec<NodeReport>,
    /// Those that were taken or, if nothing was to be changed, that come next.
    pub steps: Vec<String>,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub name: String,
    pub ready: bool,
    /// `None` while it joins.
    pub signing: Option<Fingerprint>,
    pub next: Option<Fingerprint>,
    pub former: Vec<FormerKey>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FormerKey {
    pub fingerprint: Fingerprint,
    pub original: bool,
    pub kept_by: String,
}

impl Report {
    pub(super) fn new(
        state: &State,
        observed: &Observed,
        steps: Vec<String>,
        problems: impl IntoIterator<Item = Problem>,
    ) -> Self {
        let fingerprint = |key: &PublicKey| key.fingerprint().clone();
        let node = |(name, member): (String, Member)| NodeReport {
            ready: observed.peers.get(&name).unwrap_or(&observed.own).is_ok(),
            signing: member.signing.as_ref().map(fingerprint),
            next: member.next.as_ref().map(fingerprint),
            former: Vec::from_iter(member.former.iter().map(|kept| FormerKey {
                fingerprint: fingerprint(&kept.key),
                original: kept.is_original,
                kept_by: kept.kept_by.to_string(),
            })),
            name,
        };
        let roster = state.entered_in(&observed.roster.value, &observed.hostname);
        Self {
            rotates_at: state.next.as_ref().map(|_| due_date(state, observed.now)),
            nodes: roster.nodes.into_iter().map(node).collect(),
            problems: problems.into_iter().collect(),
            ..Self::of_departure(state, steps)
        }
    }

    pub(super) fn of_departure(state: &State, steps: Vec<String>) -> Self {
        let (issuer, node) = (state.settings.issuer.clone(), state.settings.name.clone());
        Self { issuer, node, rotates_at: None, nodes: Vec::new(), steps, problems: Vec::new() }
    }

    /// Whether this node's API server may start.
    pub fn has_joined(&self) -> bool {
        self.nodes.iter().any(|node| node.name == self.node && node.signing.is_some())
    }

    /// Whether something is wrong that waiting will not mend.
    pub fn has_fault(&self) -> bool {
        self.problems.iter().any(|problem| !problem.reason.is_transient())
    }
}

pub(super) fn describe_restart(state: &State, Pending { setup, is_undo }: &Pending) -> String {
    let action = match state.installed {
        Some(_) if *is_undo => "undo that restart",
        Some(_) => "restart the API server",
        None => "write the API server's files",
    };
    let accepted = count(setup.accepted.len(), "key");
    format!("{action}, to sign with {:.8}… and accept {accepted}", setup.signer.fingerprint())
}
