//! A JWT role, as Vault stores it. Its ID is `<mount>/<role>`.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::event::Trust;
use keywell_model::json::one_or_many;
use keywell_model::state::Marker;
use keywell_model::text::join;
use keywell_model::{Period, Result, pattern};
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
    /// `bound_subject` knows no wildcards and no lists.
    pub(super) fn with_subjects(mut self, subjects: &[String]) -> Self {
        self.bound_subject.clear();
        self.bound_claims.remove("sub");
        if self.bound_claims.is_empty() {
            self.bound_claims_type = "string".to_owned();
        }
        match subjects {
            [only] if !only.contains('*') => Self { bound_subject: only.clone(), ..self },
            _ => self.with_claim("sub", subjects),
        }
    }

    pub(super) fn with_claim(mut self, name: &str, patterns: &[String]) -> Self {
        if patterns.iter().any(|pattern| pattern.contains('*')) {
            self.bound_claims_type = GLOB.to_owned();
        }
        let value = if let [only] = patterns { only.as_str().into() } else { patterns.into() };
        self.bound_claims.insert(name.to_owned(), value);
        self
    }

    /// The patterns that a claim must fit one of. `None` if it may be anything.
    fn bound(&self, claim: &str) -> Option<Vec<String>> {
        if claim == "sub" && !self.bound_subject.is_empty() {
            return Some(vec![self.bound_subject.clone()]);
        }
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        Some(one_or_many(self.bound_claims.get(claim)?).iter().map(text).collect())
    }

    /// Those of `desired`'s patterns for a claim that let no new token in. `None` if there are none.
    fn narrower(&self, desired: &Self, claim: &str) -> Option<Vec<String>> {
        let (old, mut new) = (self.bound(claim), desired.bound(claim)?);
        new.retain(|new| {
            old.as_ref().is_none_or(|old| old.iter().any(|it| pattern::covers(it, new)))
        });
        Some(new).filter(|new| !new.is_empty())
    }

    /// How long its tokens can last. `None` where the mount decides that, or renewals never end.
    pub(super) fn lifetime(&self) -> Option<Period> {
        let renewable = if self.token_period == 0 { self.token_max_ttl } else { 0 };
        let seconds = shorter(renewable, self.token_explicit_max_ttl);
        (seconds > 0).then(|| Period::from_secs(seconds))
    }

    pub(super) fn to_trust(&self, id: &str, issuer: &str) -> Trust {
        let names = self.bound_claims.keys().map(String::as_str).chain(["sub"]);
        let claims = names.filter_map(|name| Some((name.to_owned(), self.bound(name)?)));
        let audiences =
            Some(Vec::from_iter(self.bound_audiences.clone())).filter(|it| !it.is_empty());
        Trust {
            object: describe(id),
            issuer: issuer.to_owned(),
            claims: claims.chain(audiences.map(|it| ("aud".to_owned(), it))).collect(),
            rights: self.token_policies.iter().map(|name| format!("policy {name}")).collect(),
            managed: Marker::is_anyones(self.marker()),
            closed: self.is_closed(),
            ..Trust::default()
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
        let mut common = if self.is_closed() { common.closed() } else { common };
        for claim in desired.bound_claims.keys().filter(|&claim| claim != "sub") {
            if let Some(patterns) = self.narrower(desired, claim) {
                common = common.with_claim(claim, &patterns);
            }
        }
        match self.narrower(desired, "sub") {
            Some(subjects) => common.with_subjects(&subjects),
            None => common,
        }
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
