//! An IAM role, and the edits that turn one into another.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::change::{Action, Change};
use keywell_model::iam::Policy;
use keywell_model::stack::Stack;
use keywell_model::state::{Ownership, Resource};

use super::policy::GUARD_POLICY;
use super::settings::AwsOutputs;
use crate::party::contract::{Found, Step};

#[derive(Debug, Clone, Default)]
pub(crate) struct Role {
    pub(super) name: String,
    /// Unlike the name, this is new each time a role is created.
    pub(super) id: String,
    pub(super) arn: String,
    pub(super) path: String,
    pub(super) marker: String,
    pub(super) boundary: String,
    pub(super) trust: Policy,
    /// These two are read only under the workload path.
    pub(super) attached: BTreeSet<String>,
    pub(super) inline: BTreeMap<String, Policy>,
}

#[derive(Debug)]
pub(crate) enum Edit {
    Mark(String),
    Unmark,
    Boundary(String),
    Trust(Policy),
    Attach(String),
    Detach(String),
    PutInline(String, Policy),
    DeleteInline(String),
}

/// What a change of a role's trust policy does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    Narrows,
    Widens,
}

impl Role {
    pub(super) fn found(self) -> Found<Self> {
        Found {
            address: address(&self.name),
            id: self.id.clone(),
            marker: self.marker.clone(),
            title: describe(&self.name),
            object: Ok(self),
        }
    }

    pub(super) fn resource(&self, ownership: Ownership, audience: &str) -> Resource {
        let outputs = AwsOutputs { role_arn: self.arn.clone(), audience: audience.to_owned() };
        Resource::new(&self.id, ownership, outputs)
    }

    /// Rights are taken away before trust changes, and given only after it: at no moment does a
    /// subject have rights that neither the old nor the new role gives it.
    pub(super) fn edits(&self, desired: &Self, trust: Trust) -> Vec<Step<Edit>> {
        let narrow = |edit| Step::narrowing(self.describe_edit(&edit), edit);
        let widen = |edit| Step::widening(self.describe_edit(&edit), edit);
        let put =
            |(name, policy): (&String, &Policy)| Edit::PutInline(name.clone(), policy.clone());
        // The guard must never be missing, as it would be while a wider policy waits.
        let (narrower, wider): (Vec<_>, Vec<_>) = (desired.inline.iter())
            .filter(|(name, new)| self.inline_policy(name) != **new)
            .partition(|(name, new)| {
                *name == GUARD_POLICY || self.inline_policy(name).includes(new)
            });

        let mut steps = Vec::new();
        if self.boundary != desired.boundary {
            steps.push(narrow(Edit::Boundary(desired.boundary.clone())));
        }
        if self.marker != desired.marker {
            steps.push(narrow(Edit::Mark(desired.marker.clone())));
        }
        for arn in &self.attached - &desired.attached {
            steps.push(narrow(Edit::Detach(arn)));
        }
        for name in self.inline.keys().filter(|name| !desired.inline.contains_key(*name)) {
            steps.push(narrow(Edit::DeleteInline(name.clone())));
        }
        steps.extend(narrower.into_iter().map(put).map(narrow));
        match trust {
            _ if self.trust == desired.trust => {}
            Trust::Narrows => steps.push(narrow(Edit::Trust(desired.trust.clone()))),
            Trust::Widens => {
                for &(name, _) in wider.iter().filter(|(name, _)| self.inline.contains_key(*name)) {
                    steps.push(widen(Edit::DeleteInline(name.clone())));
                }
                steps.push(widen(Edit::Trust(desired.trust.clone())));
            }
        }
        steps.extend(wider.into_iter().map(put).map(widen));
        for arn in &desired.attached - &self.attached {
            steps.push(widen(Edit::Attach(arn)));
        }
        steps
    }

    fn describe_edit(&self, edit: &Edit) -> Change {
        let change = Change::new(Action::Update, describe(&self.name));
        let inline = |name| format!("inline policy {name}");
        match edit {
            Edit::Mark(marker) => change.field("marker", &self.marker, marker),
            Edit::Unmark => change.unset("marker", &self.marker),
            Edit::Boundary(arn) => change.field("boundary", &self.boundary, arn),
            Edit::Trust(policy) => change.field("trust policy", &self.trust, policy),
            Edit::Attach(arn) => change.set("policy", arn),
            Edit::Detach(arn) => change.unset("policy", arn),
            Edit::PutInline(name, new) => {
                change.field(&inline(name), self.inline_policy(name), new)
            }
            Edit::DeleteInline(name) => change.unset(&inline(name), self.inline_policy(name)),
        }
    }

    fn inline_policy(&self, name: &str) -> Policy {
        self.inline.get(name).cloned().unwrap_or_default()
    }
}

/// IAM tells roles apart by their names in lower case.
pub(super) fn address(name: &str) -> String {
    name.to_lowercase()
}

pub(super) fn workload_path(stack: &Stack) -> String {
    format!("/{}/workloads/", stack.name)
}

pub(super) fn describe(name: &str) -> String {
    format!("IAM role {name}")
}
