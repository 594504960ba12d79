//! A JWT role, as Vault stores it. Its ID is `<mount>/<role>`.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::pattern;
use keywell_model::text::join;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Vault, mount};
use crate::party::contract::rest::nullable;
use crate::party::contract::{Desired, Found, Scope};

/// Reserved addresses, from which no caller comes.
const NOWHERE: &str = "240.0.0.0/31";
/// A role has no description, so its marker is the name under which this claim is mapped.
const MARKED_CLAIM: &str = "iss";

/// A write merges into the stored role, so every field that matters is always sent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Role {
    role_type: String,
    user_claim: String,
    user_claim_json_pointer: bool,
    groups_claim: String,
    #[serde(deserialize_with = "nullable")]
    bound_audiences: BTreeSet<String>,
    bound_subject: String,
    #[serde(deserialize_with = "nullable")]
    bound_claims: BTreeMap<String, Value>,
    bound_claims_type: String,
    #[serde(deserialize_with = "nullable")]
    claim_mappings: BTreeMap<String, String>,
    #[serde(deserialize_with = "nullable")]
    token_policies: BTreeSet<String>,
    token_ttl: u64,
    token_max_ttl: u64,
    token_explicit_max_ttl: u64,
    token_period: u64,
    token_num_uses: u64,
    token_no_default_policy: bool,
    #[serde(deserialize_with = "nullable")]
    token_bound_cidrs: BTreeSet<String>,
    clock_skew_leeway: i64,
    expiration_leeway: i64,
    not_before_leeway: i64,
}

impl Role {
    pub(super) fn desired(desired: &Desired<Vault>, audience: &str, marker: &str) -> Self {
        let settings = &desired.grant.settings;
        let role = Self {
            role_type: "jwt".to_owned(),
            user_claim: "sub".to_owned(),
            bound_audiences: [audience.to_owned()].into(),
            // The name becomes a metadata key, which may hold no space.
            claim_mappings: [(MARKED_CLAIM.to_owned(), marker.replace(' ', "_"))].into(),
            token_policies: settings.policies.iter().map(|name| name.to_lowercase()).collect(),
            token_ttl: settings.ttl.map_or(0, |ttl| ttl.as_secs()),
            ..Self::default()
        };
        role.with_subject(desired.subject.clone())
    }

    /// `bound_subject` knows no wildcards.
    fn with_subject(mut self, subject: String) -> Self {
        if subject.contains('*') {
            self.bound_claims.insert("sub".to_owned(), subject.into());
            Self { bound_subject: String::new(), bound_claims_type: "glob".to_owned(), ..self }
        } else {
            self.bound_claims.remove("sub");
            Self { bound_subject: subject, bound_claims_type: "string".to_owned(), ..self }
        }
    }

    fn subject(&self) -> &str {
        match self.bound_claims.get("sub") {
            _ if !self.bound_subject.is_empty() => &self.bound_subject,
            Some(pattern) => pattern.as_str().unwrap_or_default(),
            None => "*",
        }
    }

    pub(super) fn closed(&self) -> Self {
        Self { token_bound_cidrs: [NOWHERE.to_owned()].into(), ..self.clone() }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.token_bound_cidrs.iter().eq([NOWHERE])
    }

    pub(super) fn found(self, id: String) -> Found<Self> {
        let marker = self.claim_mappings.get(MARKED_CLAIM).cloned().unwrap_or_default();
        Found { address: id.clone(), title: describe(&id), id, marker, object: Ok(self) }
    }

    pub(super) fn unmarked(&self) -> Self {
        let mut role = self.clone();
        role.claim_mappings.remove(MARKED_CLAIM);
        role
    }

    /// As much of `desired` as adds no trust to `self`.
    pub(super) fn common(&self, desired: &Self) -> Self {
        let audiences = &self.bound_audiences & &desired.bound_audiences;
        let common = Self {
            bound_audiences: if audiences.is_empty() {
                self.bound_audiences.clone()
            } else {
                audiences
            },
            bound_subject: self.bound_subject.clone(),
            bound_claims: self.bound_claims.clone(),
            bound_claims_type: self.bound_claims_type.clone(),
            token_bound_cidrs: self.token_bound_cidrs.clone(),
            token_policies: &self.token_policies & &desired.token_policies,
            ..desired.clone()
        };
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

pub(super) fn id(scope: &Scope<'_>, desired: &Desired<Vault>) -> String {
    let standard = || format!("{}/{}", mount::own_path(scope), desired.name);
    desired.grant.adopt.clone().unwrap_or_else(standard)
}

/// The mount and the role's name.
pub(super) fn split(id: &str) -> (&str, &str) {
    id.rsplit_once('/').unwrap_or(("", id))
}

pub(super) fn describe(id: &str) -> String {
    format!("Vault role {id}")
}
