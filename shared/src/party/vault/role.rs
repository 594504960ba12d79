//! A JWT role, as Vault stores it. Its ID is `<mount>/<role>`.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::text::join;
use keywell_model::{Result, pattern};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::party::contract::Found;
use crate::party::contract::rest::nullable;

/// Reserved addresses, from which no caller comes.
const NOWHERE: &str = "240.0.0.0/31";
/// A role has no description, so its marker is the name under which this claim is mapped.
const MARKED_CLAIM: &str = "iss";
const CLOSED: &str = "keywell-closed";
pub(super) const GLOB: &str = "glob";

/// A write merges into the stored role, so every field that matters is always sent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Role {
    pub(super) role_type: String,
    pub(super) user_claim: String,
    pub(super) user_claim_json_pointer: bool,
    pub(super) groups_claim: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) bound_audiences: BTreeSet<String>,
    pub(super) bound_subject: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) bound_claims: BTreeMap<String, Value>,
    pub(super) bound_claims_type: String,
    #[serde(deserialize_with = "nullable")]
    pub(super) claim_mappings: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    pub(super) token_policies: BTreeSet<String>,
    pub(super) token_ttl: u64,
    pub(super) token_max_ttl: u64,
    pub(super) token_explicit_max_ttl: u64,
    pub(super) token_period: u64,
    pub(super) token_num_uses: u64,
    pub(super) token_type: TokenType,
    pub(super) token_no_default_policy: bool,
    #[serde(deserialize_with = "nullable")]
    pub(super) token_bound_cidrs: BTreeSet<String>,
    pub(super) clock_skew_leeway: i64,
    pub(super) expiration_leeway: i64,
    pub(super) not_before_leeway: i64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TokenType {
    #[default]
    #[serde(rename = "", alias = "default")]
    Unset,
    Service,
    /// Cannot be revoked.
    Batch,
}

impl Role {
    /// `bound_subject` knows no wildcards.
    pub(super) fn with_subject(mut self, subject: String) -> Self {
        if subject.contains('*') {
            self.bound_claims.insert("sub".to_owned(), subject.into());
            return Self {
                bound_subject: String::new(),
                bound_claims_type: GLOB.to_owned(),
                ..self
            };
        }
        self.bound_claims.remove("sub");
        if self.bound_claims.is_empty() {
            self.bound_claims_type = "string".to_owned();
        }
        Self { bound_subject: subject, ..self }
    }

    fn subject(&self) -> &str {
        match self.bound_claims.get("sub") {
            _ if !self.bound_subject.is_empty() => &self.bound_subject,
            Some(pattern) => pattern.as_str().unwrap_or_default(),
            None => "*",
        }
    }

    /// The addresses that it was bound to are kept, as the name of a claim that no token has.
    pub(super) fn closed(&self) -> Self {
        let mut role = self.reopened();
        let cidrs = std::mem::replace(&mut role.token_bound_cidrs, [NOWHERE.to_owned()].into());
        let claim = Vec::from_iter([CLOSED.to_owned()].into_iter().chain(cidrs)).join(" ");
        role.claim_mappings.insert(claim, CLOSED.to_owned());
        role
    }

    /// Whether keywell has closed it.
    pub(super) fn is_closed(&self) -> bool {
        self.token_bound_cidrs.iter().eq([NOWHERE])
            && self.claim_mappings.values().any(|it| it == CLOSED)
    }

    pub(super) fn reopened(&self) -> Self {
        let mut role = self.clone();
        let notes = role.claim_mappings.extract_if(.., |_, name| name == CLOSED);
        if let Some((claim, _)) = notes.last()
            && self.token_bound_cidrs.iter().all(|cidr| cidr == NOWHERE)
        {
            role.token_bound_cidrs = claim.split(' ').skip(1).map(str::to_owned).collect();
        }
        role
    }

    /// The name becomes a metadata key, which may hold no space.
    pub(super) fn marked(mut self, marker: &str) -> Self {
        self.claim_mappings.insert(MARKED_CLAIM.to_owned(), marker.replace(' ', "_"));
        self
    }

    /// What stands in the marker's place.
    pub(super) fn marker(&self) -> &str {
        self.claim_mappings.get(MARKED_CLAIM).map_or("", String::as_str)
    }

    pub(super) fn unmarked(&self) -> Self {
        let mut role = self.clone();
        role.claim_mappings.remove(MARKED_CLAIM);
        role
    }

    /// As much of `desired` as adds no trust to `self`.
    pub(super) fn common(&self, desired: &Self) -> Self {
        let audiences = &self.bound_audiences & &desired.bound_audiences;
        let token_max_ttl = shorter(self.token_max_ttl, desired.token_max_ttl);
        let token_ttl = shorter(self.token_ttl, desired.token_ttl);
        let common = Self {
            token_ttl: if token_ttl == 0 { 0 } else { shorter(token_ttl, token_max_ttl) },
            token_max_ttl,
            bound_audiences: if audiences.is_empty() {
                self.bound_audiences.clone()
            } else {
                audiences
            },
            bound_subject: self.bound_subject.clone(),
            bound_claims: self.bound_claims.clone(),
            bound_claims_type: self.bound_claims_type.clone(),
            token_policies: &self.token_policies & &desired.token_policies,
            ..desired.clone()
        };
        let common = if self.is_closed() { common.closed() } else { common };
        let subject_narrows = pattern::covers(self.subject(), desired.subject());
        if subject_narrows { common.with_subject(desired.subject().to_owned()) } else { common }
    }

    pub(super) fn diff(&self, to: &Self, action: Action, id: &str) -> Change {
        let [from, to] = [self, to].map(|role| serde_json::json!(role));
        let show = |value: &Value| match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => join(items.iter().filter_map(Value::as_str)),
            Value::Object(members) if members.is_empty() => String::new(),
            unset if unset == 0 || unset == false => String::new(),
            other => other.to_string(),
        };
        let fields = to.as_object().into_iter().flatten();
        fields.fold(Change::new(action, describe(id)), |change, (field, value)| {
            change.field(field, show(&from[field]), show(value))
        })
    }
}

/// Of two lifetimes, where zero is no limit.
fn shorter(one: u64, other: u64) -> u64 {
    [one, other].into_iter().filter(|&seconds| seconds > 0).min().unwrap_or(0)
}

pub(super) fn found(id: String, role: Result<Role>) -> Found<Role> {
    let marker = role.as_ref().map(Role::marker).unwrap_or_default().to_owned();
    Found { address: id.clone(), title: describe(&id), id, marker, object: role }
}

/// The mount and the role's name.
pub(super) fn split(id: &str) -> (&str, &str) {
    id.rsplit_once('/').unwrap_or(("", id))
}

pub(super) fn describe(id: &str) -> String {
    format!("Vault role {id}")
}
