//! An IAM role, and the edits that turn one into another.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::iam::Policy;
use keywell_model::stack::Stack;
use keywell_model::text::join;
use keywell_model::{Period, Problem, Reason, Result};

use super::account::{Account, role_title};
use super::policy::{self, GUARD_POLICY, SESSIONS_POLICY};
use super::settings::{MAX_INLINE_POLICY, USUAL_SESSION};
use crate::party::contract::{Found, Step};

#[derive(Debug, Clone, Default)]
pub(crate) struct Role {
    pub(super) account: Account,
    pub(super) name: String,
    /// Unlike the name, this is new each time a role is created.
    pub(super) id: String,
    pub(super) created_at: Timestamp,
    pub(super) path: String,
    pub(super) marker: String,
    pub(super) boundary: String,
    pub(super) trust: Policy,
    /// `None` for IAM's default.
    pub(super) max_session: Option<Period>,
    /// All but the marker.
    pub(super) tags: BTreeMap<String, String>,
    /// These two are read only under the workload path.
    pub(super) attached: BTreeSet<String>,
    pub(super) inline: BTreeMap<String, Policy>,
    /// By ARN: what those managed policies say that it has and is not meant to, a boundary included.
    pub(super) documents: BTreeMap<String, Result<Policy>>,
}

#[derive(Debug)]
pub(crate) enum Edit {
    Mark(String),
    Unmark,
    Boundary(String),
    Trust(Policy),
    MaxSession(Period),
    Tag(BTreeMap<String, String>),
    Untag(Vec<String>),
    Attach(String),
    Detach(String),
    /// Detaches a policy once its Denies are in the inline policy of this name.
    Disarm(String, String, Policy),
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
            title: self.title(),
            object: Ok(self),
        }
    }

    pub(super) fn title(&self) -> String {
        role_title(&self.name, self.account.spoke())
    }

    /// Empty if it is not known.
    pub(super) fn document(&self, arn: &str) -> Policy {
        self.documents.get(arn).into_iter().flatten().next().cloned().unwrap_or_default()
    }

    pub(super) fn max_session(&self) -> Period {
        self.max_session.unwrap_or(USUAL_SESSION)
    }

    /// Room is kept for ending the role's sessions.
    pub(super) fn check_size(&self) -> Result<()> {
        let mut inline = self.inline.clone();
        inline.insert(SESSIONS_POLICY.to_owned(), policy::sessions(Timestamp::UNIX_EPOCH));
        let size: usize = inline.values().map(|policy| policy.to_string().len()).sum();
        if size <= MAX_INLINE_POLICY {
            return Ok(());
        }
        Err(Problem::new(
            Reason::LimitExceeded,
            format!(
                "with keywell's own, the inline policies have {size} characters; IAM takes {MAX_INLINE_POLICY}"
            ),
            "move statements from `inlinePolicy` to a managed policy",
        ))
    }

    /// Rights are taken away before trust changes, and given only after it: at no moment does a
    /// subject have rights that neither the old nor the new role gives it. Lifting a Deny gives.
    pub(super) fn edits(
        &self,
        desired: &Self,
        disarmed: &BTreeMap<String, String>,
        trust: Trust,
    ) -> Vec<Step<Edit>> {
        let narrow = |edit| Step::narrowing(self.describe_edit(&edit), edit);
        let widen = |edit| Step::widening(self.describe_edit(&edit), edit);
        let (mut before, mut after) = (Vec::new(), Vec::new());
        if self.boundary != desired.boundary {
            before.push(narrow(Edit::Boundary(desired.boundary.clone())));
        }
        if self.marker != desired.marker {
            before.push(narrow(Edit::Mark(desired.marker.clone())));
        }
        match desired.max_session().cmp(&self.max_session()) {
            Ordering::Less => before.push(narrow(Edit::MaxSession(desired.max_session()))),
            Ordering::Equal => {}
            Ordering::Greater => after.push(widen(Edit::MaxSession(desired.max_session()))),
        }
        // A policy elsewhere may grant by a tag, or by its absence.
        let untagged = Vec::from_iter(
            self.tags.keys().filter(|&key| !desired.tags.contains_key(key)).cloned(),
        );
        let mut tagged = desired.tags.clone();
        tagged.retain(|key, value| self.tags.get(key) != Some(value));
        after.extend((!untagged.is_empty()).then(|| widen(Edit::Untag(untagged))));
        after.extend((!tagged.is_empty()).then(|| widen(Edit::Tag(tagged))));
        let mut names = BTreeSet::from_iter(self.inline.keys().chain(desired.inline.keys()));
        for arn in &self.attached - &desired.attached {
            if let Some(name) = disarmed.get(&arn) {
                names.remove(name);
                before.push(narrow(Edit::Disarm(arn, name.clone(), desired.inline_policy(name))));
            } else if self.document(&arn).only_denies() {
                after.push(widen(Edit::Detach(arn)));
            } else {
                before.push(narrow(Edit::Detach(arn)));
            }
        }
        for name in names {
            let (old, new) = (self.inline_policy(name), desired.inline_policy(name));
            let put = |policy: &Policy| match policy.statements().next() {
                Some(_) => Edit::PutInline(name.clone(), policy.clone()),
                None => Edit::DeleteInline(name.clone()),
            };
            let common = policy::common(&old, &new);
            if old == new {
                continue;
            } else if name == GUARD_POLICY || common == new {
                // The guard must never be missing, as it would be while a wider policy waits.
                before.push(narrow(put(&new)));
            } else if trust == Trust::Widens && common != old && self.inline.contains_key(name) {
                before.push(widen(put(&common)));
                after.push(widen(put(&new)));
            } else {
                // A policy that is yet to be made waits whole.
                let common = if self.inline.contains_key(name) { &common } else { &old };
                after.push(Step::replacing(
                    self.describe_edit(&put(&new)),
                    [&old, common, &new],
                    put,
                ));
            }
        }
        after.extend((&desired.attached - &self.attached).into_iter().map(Edit::Attach).map(widen));
        match trust {
            _ if self.trust == desired.trust => {}
            Trust::Narrows => before.push(narrow(Edit::Trust(desired.trust.clone()))),
            Trust::Widens => before.push(widen(Edit::Trust(desired.trust.clone()))),
        }
        before.append(&mut after);
        before
    }

    pub(super) fn describe_edit(&self, edit: &Edit) -> Change {
        let change = Change::new(Action::Update, self.title());
        let inline = |name| format!("inline policy {name}");
        match edit {
            Edit::Mark(marker) => change.field("marker", &self.marker, marker),
            Edit::Unmark => change.unset("marker", &self.marker),
            Edit::Boundary(arn) => change.field("boundary", &self.boundary, arn),
            Edit::Trust(policy) => change.field("trust policy", &self.trust, policy),
            Edit::MaxSession(period) => change.field("longest session", self.max_session(), period),
            Edit::Tag(tags) => tags.iter().fold(change, |change, (key, value)| {
                change.field(&format!("tag {key}"), join(self.tags.get(key)), value)
            }),
            Edit::Untag(keys) => change.unset("tags", join(keys)),
            Edit::Attach(arn) => change.set("policy", arn),
            Edit::Detach(arn) => change.unset("policy", arn),
            Edit::Disarm(arn, name, denies) => {
                change.unset("policy", arn).set(&inline(name), denies)
            }
            Edit::PutInline(name, new) => {
                change.field(&inline(name), self.inline_policy(name), new)
            }
            Edit::DeleteInline(name) => change.unset(&inline(name), self.inline_policy(name)),
        }
    }

    pub(super) fn inline_policy(&self, name: &str) -> Policy {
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
