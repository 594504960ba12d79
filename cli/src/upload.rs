//! An input on its way to the control bucket, and its verdict on the way back.

use std::collections::HashMap;

use keywell_model::stack::layout::{Input, input_prefix};
use keywell_model::state::Status;
use keywell_model::{Name, Problem, Reason, Result};

use crate::stack::{Object, Replaces, Stack};

pub(crate) struct Upload<'a> {
    input: Input<'a>,
    body: Vec<u8>,
    metadata: HashMap<String, String>,
    basis: Basis,
}

/// What the bucket held when the upload was decided on.
enum Basis {
    Unknown,
    Absent,
    Other(Object),
    /// The same, and accepted already.
    Twin(Object),
}

impl<'a> Upload<'a> {
    pub(crate) fn new(input: Input<'a>, body: impl Into<Vec<u8>>) -> Self {
        Self { input, body: body.into(), metadata: HashMap::new(), basis: Basis::Unknown }
    }

    #[must_use]
    pub(crate) fn with_metadata(self, metadata: HashMap<String, String>) -> Self {
        Self { metadata, ..self }
    }

    /// Replaces `stored` and nothing else, or leaves it be if it is the same and was accepted.
    #[must_use]
    pub(crate) fn over(self, stored: Option<Object>, status: Option<&Status>) -> Self {
        let verdict = status.and_then(|status| status.inputs.get(&self.input.to_string()));
        let is_twin = |stored: &Object| {
            verdict.is_some_and(|seen| seen.accepted && seen.version_id == stored.version_id)
                && (&stored.body, &stored.metadata) == (&self.body, &self.metadata)
        };
        let basis = match stored {
            None => Basis::Absent,
            Some(stored) if is_twin(&stored) => Basis::Twin(stored),
            Some(stored) => Basis::Other(stored),
        };
        Self { basis, ..self }
    }

    pub(crate) fn is_needed(&self) -> bool {
        !matches!(self.basis, Basis::Twin(_))
    }

    /// For several uploads that belong together, so that none is sent unless all can be.
    pub(crate) async fn check_basis(&self, stack: &Stack, issuer: &Name) -> Result<()> {
        let expected = match &self.basis {
            Basis::Unknown => return Ok(()),
            Basis::Absent => None,
            Basis::Other(stored) | Basis::Twin(stored) => Some(&stored.version_id),
        };
        let found = stack.read(&self.input.key(issuer)).await?;
        let is_same = found.as_ref().map(|found| &found.version_id) == expected;
        is_same.then_some(()).ok_or_else(|| changed_meanwhile(self.input))
    }

    pub(crate) async fn send(&self, stack: &Stack, issuer: &Name) -> Result<Receipt> {
        let receipt = |version_id| Receipt { path: self.input.to_string(), version_id };
        let replaces = match &self.basis {
            Basis::Unknown => Replaces::Anything,
            Basis::Absent => Replaces::Nothing,
            Basis::Other(stored) => Replaces::Etag(&stored.etag),
            Basis::Twin(stored) => return Ok(receipt(stored.version_id.clone())),
        };
        let key = self.input.key(issuer);
        let version_id = stack.upload(&key, &self.body, &self.metadata, replaces).await?;
        version_id.map(receipt).ok_or_else(|| changed_meanwhile(self.input))
    }
}

pub(crate) fn changed_meanwhile(what: impl std::fmt::Display) -> Problem {
    Problem::new(
        Reason::Conflict,
        format!("someone else has changed {what} since this command looked"),
        "run it again, to see what it would do now",
    )
}

/// Names one version of one input, so that nobody else's upload is taken for it.
#[derive(Debug, Clone)]
pub(crate) struct Receipt {
    pub path: String,
    pub version_id: String,
}

impl Receipt {
    pub(crate) fn is_in(&self, status: &Status) -> bool {
        status.inputs.get(&self.path).is_some_and(|input| input.version_id == self.version_id)
    }

    pub(crate) fn refusal(&self, status: &Status) -> Option<Problem> {
        let input = status.inputs.get(&self.path)?;
        (self.is_in(status) && !input.accepted).then(|| {
            let message = input.message.as_deref().unwrap_or("no cause was given");
            Problem::new(
                input.reason.unwrap_or(Reason::Other),
                format!("{} was refused: {message}", self.path),
                input.hint.as_deref().unwrap_or_default(),
            )
        })
    }

    /// The functions read only the newest version, so an overwritten one may never get a verdict.
    pub(crate) async fn loss(&self, stack: &Stack, issuer: &Name) -> Result<Option<Problem>> {
        let path = &self.path;
        let (message, hint) = match stack.read(&(input_prefix(issuer) + path)).await? {
            Some(newest) if newest.version_id == self.version_id => return Ok(None),
            Some(_) => (
                format!("someone else has overwritten {path} since this upload"),
                "see what is in force with `keywell status`, and agree on who uploads it",
            ),
            None => (
                format!(
                    "{path} has been deleted since this upload, by a teardown or by someone else"
                ),
                "see what is left with `keywell status`; `keywell apply` starts a destroyed issuer anew",
            ),
        };
        Ok(Some(Problem::new(Reason::Conflict, message, hint)))
    }
}
