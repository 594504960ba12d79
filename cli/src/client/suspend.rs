//! Stopping an issuer or an identity, and what that does not reach.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keywell_model::hash::random_id;
use keywell_model::stack::layout::Input;
use keywell_model::state::{Condition, ConditionType, Lingering, Status, Suspension};
use keywell_model::text::join;
use keywell_model::{Name, Period, Problem, Reason};
use serde::Serialize;

use super::stack::Issuer;
use super::upload::{Receipt, Upload};
use super::wait::{self, Verdict};
use crate::base::{Error, Result, suggest};

/// What still works in spite of a suspension.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Exposure {
    pub what: String,
    /// `None` if time alone does not end it.
    pub until: Option<Timestamp>,
}

/// A suspension that is uploaded.
pub struct Request {
    pub name: String,
    receipt: Receipt,
}

impl Issuer<'_> {
    pub async fn suspend(&self, identity: Option<&Name>, reason: &str) -> Result<Request> {
        let name = format!("{}-{:.8}", Timestamp::now().strftime("%Y%m%d-%H%M%S"), random_id());
        let path = identity.map_or(name.clone(), |identity| format!("{identity}/{name}"));
        let receipt = Upload::new(Input::Suspend(&path), reason).send(self).await?;
        self.progress.note("The suspension is uploaded, and stands even if this is interrupted.");
        Ok(Request { name, receipt })
    }

    /// Succeeds once every party has closed its trust.
    pub async fn wait_until_closed(&self, request: &Request, timeout: Period) -> Result<Status> {
        let judge = |status: &Status| {
            if status.key_source.is_none() {
                let message = format!(
                    "keywell has lost the manifest of {}, and closes only what it finds by its marker",
                    self.name
                );
                let hint = "apply the manifest; the suspension stands, and goes first";
                return Verdict::Stuck(Error::not_ready(Problem::new(
                    Reason::NoManifest,
                    message,
                    hint,
                )));
            }
            let registered =
                status.conditions.iter().find(|it| it.kind == ConditionType::Registered);
            let Some(cause) =
                registered.and_then(Condition::problem).filter(|_| !status.unclosed.is_empty())
            else {
                return Verdict::Done;
            };
            let hint = format!("{}; every sweep tries again, and so does this command", cause.hint);
            let problem =
                cause.about(format_args!("not known to be closed at {}", join(&status.unclosed)));
            match problem.with_hint(hint) {
                problem if problem.reason.is_transient() => Verdict::Waiting(problem),
                problem => Verdict::Stuck(problem.into()),
            }
        };
        wait::until(self, std::slice::from_ref(&request.receipt), timeout, judge).await
    }

    /// Ends these suspensions, and waits until trust is as the manifest says.
    pub async fn resume(
        &self,
        before: &Status,
        names: &[&Name],
        timeout: Period,
    ) -> Result<Status> {
        let mut receipts = Vec::new();
        for name in names {
            receipts.push(Upload::new(Input::Resume(name.as_str()), []).send(self).await?);
        }
        // A restore would upload them anew, to be refused as suspensions that are over.
        for input in before.inputs.keys().filter_map(|path| Input::parse(path)) {
            if let Input::Suspend(request) = input
                && Suspension::parse_request(request).is_ok_and(|(name, _)| names.contains(&&name))
                && let Err(problem) = self.stack.delete(&input.key(self.name)).await
            {
                self.progress.warn(&format!("{problem}; it stops nothing any more"));
            }
        }
        let judge = |status: &Status| match Verdict::on(status, &[ConditionType::Registered]) {
            _ if names.iter().any(|&name| status.suspensions.0.contains_key(name)) => {
                Verdict::waiting_for("the suspension to end")
            }
            // By another suspension.
            Verdict::Stuck(error) if error.problem.reason == Reason::Suspended => Verdict::Done,
            verdict => verdict,
        };
        let outcome = wait::until(self, &receipts, timeout, judge).await;
        outcome
            .map_err(|error| error.about("the resumption is uploaded, but not all is open again"))
    }
}

/// A mistyped identity must not pass for a stopped one.
pub fn check_identity(status: &Status, identity: &Name) -> Result<()> {
    let known = || status.subjects.keys().chain(status.outputs.keys());
    if known().any(|it| it == identity) {
        return Ok(());
    }
    let hint = suggest(identity.as_str(), status.subjects.keys()).unwrap_or("it has none".into());
    let message = format!("{} has no identity `{identity}`", status.name);
    Err(Error::failed(Reason::NotFound, message, hint))
}

/// The suspensions of exactly this identity, or with `None` of the issuer as a whole. None is
/// fine only if nothing else is suspended, which the user may have meant.
pub fn to_resume<'a>(
    status: &'a Status,
    identity: Option<&Name>,
) -> Result<Vec<(&'a Name, &'a Suspension)>> {
    let (meant, others): (Vec<_>, Vec<_>) = (status.suspensions.in_force())
        .partition(|(_, it)| it.covers(identity) && it.identities.is_empty() == identity.is_none());
    if !meant.is_empty() {
        return Ok(meant);
    }
    identity.map(|identity| check_identity(status, identity)).transpose()?;
    if others.is_empty() {
        return Ok(meant);
    }
    let what = identity.unwrap_or(&status.name);
    let hint = if status.suspensions.stop(None) {
        "the whole issuer is suspended: leave out --identity".to_owned()
    } else {
        let stopped = BTreeSet::from_iter(others.iter().flat_map(|(_, it)| &it.identities));
        format!("pass --identity with one that is suspended: {}", join(stopped))
    };
    Err(Error::failed(Reason::NotFound, format!("{what} has no suspension of its own"), hint))
}

/// What a suspension has not ended, as far as the status tells.
pub fn unended(status: &Status, identity: Option<&Name>, now: Timestamp) -> Vec<Exposure> {
    let lingering =
        status.unended.iter().filter(|it| identity.is_none_or(|only| *only == it.identity));
    let mut all =
        Vec::from_iter(lingering.map(|Lingering { identity, connection, unended }| Exposure {
            what: format!("{identity}/{connection}: {}", unended.what),
            until: unended.until,
        }));
    all.extend(status.mint.values().map(|rule| rule.ttl).max().map(|ttl| Exposure {
        what: "tokens that `mint` has signed, at verifiers that keywell does not manage".to_owned(),
        until: Some(ttl.after(now)),
    }));
    all
}
