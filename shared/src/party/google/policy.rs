//! A service account's IAM policy. What keywell does not know of goes back as it came.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub const IMPERSONATOR: &str = "roles/iam.workloadIdentityUser";
pub const SET_POLICY: &str = "iam.serviceAccounts.setIamPolicy";
/// A lower one would drop the conditions of others' bindings.
pub(super) const VERSION: u8 = 3;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Policy {
    #[serde(default)]
    version: u8,
    /// Required, since a write without it would replace what others wrote meanwhile.
    etag: String,
    #[serde(default)]
    pub bindings: Vec<Binding>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Binding {
    pub role: String,
    #[serde(default)]
    pub members: Vec<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Whether a principal may impersonate the account.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Membership {
    Absent,
    /// As keywell makes it.
    Plain,
    /// Only in a binding that someone has put a condition on.
    Conditional,
}

impl Binding {
    fn is_plain(&self) -> bool {
        self.role == IMPERSONATOR && !self.rest.contains_key("condition")
    }
}

impl Policy {
    pub(super) fn membership(&self, principal: &str) -> Membership {
        let has_it =
            |it: &&Binding| it.role == IMPERSONATOR && it.members.iter().any(|it| it == principal);
        match self.bindings.iter().filter(has_it).map(Binding::is_plain).max() {
            None => Membership::Absent,
            Some(true) => Membership::Plain,
            Some(false) => Membership::Conditional,
        }
    }

    pub(super) fn with(mut self, principal: &str) -> Self {
        if self.membership(principal) == Membership::Absent {
            let members = vec![principal.to_owned()];
            match self.bindings.iter_mut().find(|it| it.is_plain()) {
                Some(binding) => binding.members.extend(members),
                None => self.bindings.push(Binding {
                    role: IMPERSONATOR.to_owned(),
                    members,
                    rest: Map::new(),
                }),
            }
        }
        self
    }

    pub(super) fn without(mut self, principal: &str) -> Self {
        for binding in self.bindings.iter_mut().filter(|it| it.is_plain()) {
            binding.members.retain(|member| member != principal);
        }
        self.bindings.retain(|binding| !binding.members.is_empty());
        self
    }

    pub(super) fn into_request(self) -> Value {
        serde_json::json!({"policy": Self { version: VERSION, ..self }})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_keywells_own_member_comes_and_goes() {
        let bindings = json!([
            {"role": IMPERSONATOR, "members": ["limited"], "condition": {"expression": "x"}},
            {"role": "roles/viewer", "members": ["own"]},
        ]);
        let theirs: Policy =
            serde_json::from_value(json!({"etag": "e", "bindings": bindings})).unwrap();
        let joined = theirs.clone().with("own");
        assert_eq!(joined.membership("own"), Membership::Plain);
        assert_eq!(theirs.clone().with("limited").without("limited"), theirs);
        let request = json!({"policy": {"version": 3, "etag": "e", "bindings": bindings}});
        assert_eq!(joined.without("own").into_request(), request);
    }
}
