//! A federated identity, as Tailscale stores it.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::event::Trust;
use keywell_model::state::{Marker, Resource};
use keywell_model::text::join;
use keywell_model::{Result, pattern};
use serde::{Deserialize, Serialize};

use super::settings::{TailscaleOutputs, needs_tags};
use crate::party::contract::rest::nullable;
use crate::party::contract::{Found, closed_subject, is_closed_subject};

/// The writable fields of a federated identity. An update replaces them all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Federated {
    pub(super) description: String,
    pub(super) issuer: String,
    pub(super) subject: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) audience: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) scopes: BTreeSet<String>,
    #[serde(deserialize_with = "nullable")]
    pub(super) tags: BTreeSet<String>,
    #[serde(deserialize_with = "nullable")]
    pub(super) custom_claim_rules: BTreeMap<String, String>,
    /// `subject` is then only a word that stands for the random one.
    #[serde(skip)]
    pub(super) is_closed: bool,
}

pub(super) fn found(
    id: String,
    description: String,
    object: Result<Federated>,
) -> Found<Federated> {
    Found { address: id.clone(), title: title(&id), id, marker: description, object }
}

pub(super) fn title(id: &str) -> String {
    format!("Tailscale identity {id}")
}

impl Federated {
    pub(super) fn found(self, id: String) -> Found<Self> {
        found(id, self.description.clone(), Ok(self))
    }

    pub(super) fn closed(&self) -> Self {
        Self { subject: "(random)".to_owned(), is_closed: true, ..self.clone() }
    }

    /// For an identity as Tailscale sent it.
    pub(super) fn concealed(self) -> Self {
        if is_closed_subject(&self.subject) { self.closed() } else { self }
    }

    /// For an identity that is about to be sent.
    pub(super) fn subject_to_send(&self) -> String {
        if self.is_closed { closed_subject() } else { self.subject.clone() }
    }

    pub(super) fn into_trust(self, object: String) -> Trust {
        let usual = [("sub".to_owned(), self.subject), ("aud".to_owned(), self.audience)];
        let claims =
            self.custom_claim_rules.into_iter().chain(usual).filter(|(_, it)| !it.is_empty());
        Trust {
            object,
            issuer: self.issuer,
            claims: claims.map(|(claim, pattern)| (claim, vec![pattern])).collect(),
            rights: self.scopes.into_iter().chain(self.tags).collect(),
            managed: Marker::is_anyones(&self.description),
            closed: self.is_closed,
            ..Trust::default()
        }
    }

    /// `planned` with this identity's ID and outputs.
    pub(super) fn resource(&self, id: &str, planned: &Resource) -> Resource {
        let outputs =
            TailscaleOutputs { client_id: id.to_owned(), audience: self.audience.clone() };
        let Resource { id, outputs, .. } = Resource::new(id, planned.ownership, outputs);
        Resource { id, outputs, ..planned.clone() }
    }

    /// As much of `desired` as adds no trust to `self`.
    pub(super) fn common(&self, desired: &Self) -> Self {
        let narrower = |old: &String, new: &String| {
            if pattern::covers(old, new) { new.clone() } else { old.clone() }
        };
        let mut rules = desired.custom_claim_rules.clone();
        for (claim, old) in &self.custom_claim_rules {
            let rule = rules.get(claim).map_or_else(|| old.clone(), |new| narrower(old, new));
            rules.insert(claim.clone(), rule);
        }
        let mut common = Self {
            description: desired.description.clone(),
            subject: narrower(&self.subject, &desired.subject),
            scopes: &self.scopes & &desired.scopes,
            tags: &self.tags & &desired.tags,
            custom_claim_rules: rules,
            ..self.clone()
        };
        // Tailscale takes no identity without a scope, nor some scopes without a tag.
        if common.scopes.is_empty() {
            common.scopes.clone_from(&self.scopes);
        }
        if common.tags.is_empty() && common.scopes.iter().any(|scope| needs_tags(scope)) {
            common.tags.clone_from(&self.tags);
        }
        common
    }

    pub(super) fn diff(&self, to: &Self, action: Action, object: String) -> Change {
        let Self {
            description, issuer, subject, audience, scopes, tags, custom_claim_rules, ..
        } = self;
        let rules = |rules: &BTreeMap<_, _>| {
            join(rules.iter().map(|(claim, rule)| format!("{claim}={rule}")))
        };
        Change::new(action, object)
            .field("issuer", issuer, &to.issuer)
            .field("subject", subject, &to.subject)
            .field("audience", audience, &to.audience)
            .field("scopes", join(scopes), join(&to.scopes))
            .field("tags", join(tags), join(&to.tags))
            .field("claims", rules(custom_claim_rules), rules(&to.custom_claim_rules))
            .field("description", description, &to.description)
    }
}
