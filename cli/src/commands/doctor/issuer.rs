//! What the stack knows of an issuer: its status, and what its functions would change.

use keywell_model::change::{Action, Change};
use keywell_model::event::{Preview, PreviewRequest};
use keywell_model::state::{Condition, Keyring, Status};
use keywell_model::{Name, Reason, Result};
use serde::Deserialize;
use serde_json::json;

use super::check::{Check, Outcome};
use super::difference::quote;
use super::grant::Grant;
use crate::stack::{Stack, Stage};

pub(super) struct Issuer {
    pub status: Status,
    pub grants: Vec<Grant>,
    /// The functions read each party's objects back to work this out.
    plan: Result<Preview>,
}

impl Issuer {
    /// With `only`, the drift of other identities is left out.
    pub(super) async fn observe(stack: &Stack, name: &Name, only: Option<&Name>) -> Result<Self> {
        let status = stack.status(name).await?;
        let mut plan = plan(stack, name).await;
        if let (Ok(plan), Some(only)) = (&mut plan, only) {
            plan.changes.retain(|change| change.identity.as_ref().is_none_or(|it| it == only));
        }
        let keyring = plan.as_ref().ok().and_then(|plan| plan.keyring.as_deref());
        let grants = Grant::list(&status, keyring.and_then(Keyring::manifest));
        Ok(Self { status, grants, plan })
    }

    /// How one identity's objects, or with `None` all objects, differ from the manifest.
    pub(super) fn drift(&self, identity: Option<&Name>) -> Vec<Check> {
        let changes = self.plan.iter().flat_map(|plan| &plan.changes);
        let changes =
            changes.filter(|change| identity.is_none() || change.identity.as_ref() == identity);
        changes.map(drift).collect()
    }

    /// The checks that concern the issuer as a whole.
    pub(super) fn judge(&self) -> Vec<Check> {
        let mut checks = self.drift(None);
        match &self.plan {
            Ok(plan) => {
                let unseen = plan.problems.iter().filter(|problem| {
                    !self
                        .status
                        .conditions
                        .iter()
                        .any(|condition| condition.message.contains(&problem.message))
                });
                checks.extend(
                    unseen.map(|problem| Check::of_problem(Outcome::Warn, "drift", problem)),
                );
            }
            Err(problem) => checks.push(Check::of_problem(Outcome::Warn, "drift", problem)),
        }
        if checks.is_empty() && self.status.ready {
            checks.push(Check::pass("drift", "nothing differs from the manifest"));
        }
        checks.extend(
            self.status
                .conditions
                .iter()
                .filter(|condition| !condition.status)
                .map(false_condition),
        );
        if self.status.ready {
            checks.push(Check::pass("status", format!("{} is ready", self.status.name)));
        }
        checks
    }
}

/// The read-only plan for the inputs as they stand.
async fn plan(stack: &Stack, issuer: &Name) -> Result<Preview> {
    let uploads = PreviewRequest::Uploads {
        issuer: issuer.clone(),
        manifest: None,
        keys: Default::default(),
    };
    let rotate: Preview = stack.invoke(Stage::Rotate, &json!({"plan": uploads})).await?;
    // What `rotate` would do is the passing of time, not drift.
    let mut plan = Preview { keyring: rotate.keyring, ..Preview::default() };
    let Some(keyring) = plan.keyring.clone() else {
        return Ok(plan);
    };
    let event = json!({"plan": PreviewRequest::Keyring(keyring)});
    let register: Preview = stack.invoke(Stage::Register, &event).await?;
    plan.changes = register.changes;
    plan.problems = register.problems;
    Ok(plan)
}

fn drift(change: &Change) -> Check {
    let value = |value: &Option<String>| value.as_deref().map_or("nothing".to_owned(), quote);
    let fields = change.fields.iter().map(|field| {
        format!("{} is {}, not {}", field.field, value(&field.from), value(&field.to))
    });
    let (outcome, what) = match change.action {
        Action::Create => (Outcome::Fail, "is missing".to_owned()),
        Action::Update => (
            Outcome::Fail,
            format!("differs from the manifest: {}", fields.collect::<Vec<_>>().join("; ")),
        ),
        Action::Delete | Action::Release => (Outcome::Warn, "is no longer wanted".to_owned()),
    };
    let hint = "the next sweep mends this if it can, and `keywell apply` does so now";
    let check = Check::new(outcome, "drift", format!("{} {what}", change.object), hint);
    match &change.identity {
        Some(identity) => check.within(identity),
        None => check,
    }
}

fn false_condition(condition: &Condition) -> Check {
    let is_pending =
        Reason::deserialize(json!(condition.reason)).is_ok_and(|reason| reason == Reason::Pending);
    let outcome = if is_pending { Outcome::Wait } else { Outcome::Fail };
    let message = format!("{:?} is false: {}", condition.kind, condition.message);
    Check::new(outcome, "status", message, condition.hint.clone().unwrap_or_default())
}
