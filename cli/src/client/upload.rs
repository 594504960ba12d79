//! An input on its way to the control bucket, and its verdict on the way back.

use std::collections::HashMap;

use keywell_model::stack::layout::{Input, input_prefix};
use keywell_model::state::Status;
use keywell_model::{Problem, Reason, Result};
use keywell_shared::io::sdk::SdkResult;

use super::stack::{Issuer, Object};

pub(super) struct Upload {
    /// Under `input/<issuer>/`.
    path: String,
    body: Vec<u8>,
    pub metadata: HashMap<String, String>,
    observed: Observed,
}

/// What the bucket held when the upload was decided on.
enum Observed {
    Unknown,
    Absent,
    Other(Object),
    /// The same, and accepted already.
    Same(Object),
}

impl Upload {
    pub(super) fn new(input: Input, body: impl Into<Vec<u8>>) -> Self {
        let (path, body) = (input.to_string(), body.into());
        Self { path, body, metadata: HashMap::new(), observed: Observed::Unknown }
    }

    /// Replaces `stored` and nothing else, or leaves it be if it is the same and was accepted.
    #[must_use]
    pub(super) fn over(self, stored: Option<Object>, status: Option<&Status>) -> Self {
        let verdict = status.and_then(|status| status.inputs.get(&self.path));
        let is_accepted = |stored: &Object| {
            verdict.is_some_and(|seen| seen.accepted && seen.version_id == stored.version_id)
        };
        let observed = match stored {
            None => Observed::Absent,
            Some(stored) if is_accepted(&stored) && self.equals(&stored) => Observed::Same(stored),
            Some(stored) => Observed::Other(stored),
        };
        Self { observed, ..self }
    }

    pub(super) fn is_needed(&self) -> bool {
        !matches!(self.observed, Observed::Same(_))
    }

    /// For several uploads that belong together, so that none is sent unless all can be.
    pub(super) async fn check_unchanged(&self, issuer: &Issuer<'_>) -> Result<()> {
        let expected = match &self.observed {
            Observed::Unknown => return Ok(()),
            Observed::Absent => None,
            Observed::Other(stored) | Observed::Same(stored) => Some(&stored.version_id),
        };
        let found = issuer.stack.read(&key(issuer, &self.path)).await?;
        if found.as_ref().map(|found| &found.version_id) != expected {
            return Err(changed_meanwhile(&self.path));
        }
        Ok(())
    }

    pub(super) async fn send(&self, issuer: &Issuer<'_>) -> Result<Receipt> {
        const LOST_RACE: &[&str] =
            &["PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"];
        let receipt = |version_id| Receipt { path: self.path.clone(), version_id };
        let (stack, key) = (issuer.stack, key(issuer, &self.path));
        let put = stack.s3.put_object().bucket(&stack.control_bucket).key(&key);
        let put = match &self.observed {
            Observed::Unknown => put,
            Observed::Absent => put.if_none_match("*"),
            Observed::Other(stored) => put.if_match(&stored.etag),
            Observed::Same(stored) => return Ok(receipt(stored.version_id.clone())),
        };
        let put = put.body(self.body.clone().into()).set_metadata(Some(self.metadata.clone()));
        let Some(reply) = put.send().await.unless(LOST_RACE, format_args!("upload {key}"))? else {
            // A retried write can lose to its own first attempt.
            return match stack.read(&key).await? {
                Some(found) if self.equals(&found) => Ok(receipt(found.version_id)),
                _ => Err(changed_meanwhile(&self.path)),
            };
        };
        reply.version_id.map(receipt).ok_or_else(|| {
            let message = format!("the bucket {} keeps no versions", stack.control_bucket);
            Problem::new(Reason::InvalidStack, message, "turn its versioning back on")
        })
    }

    fn equals(&self, stored: &Object) -> bool {
        stored.body == self.body && stored.metadata == self.metadata
    }
}

fn key(issuer: &Issuer, path: &str) -> String {
    input_prefix(issuer.name) + path
}

pub(super) fn changed_meanwhile(what: impl std::fmt::Display) -> Problem {
    let message = format!("someone else has changed {what} since this command looked");
    Problem::new(Reason::Conflict, message, "run it again, to see what it would do now")
}

/// Names one version of one input, so that nobody else's upload is taken for it.
#[derive(Debug, Clone)]
pub struct Receipt {
    pub path: String,
    pub version_id: String,
}

impl Receipt {
    pub(super) fn is_in(&self, status: &Status) -> bool {
        status.has_judged(&self.path, &self.version_id)
    }

    pub(super) fn refusal(&self, status: &Status) -> Option<Problem> {
        status.refusal(&self.path).filter(|_| self.is_in(status))
    }

    /// The functions read only the newest version, so an overwritten one may never get a verdict.
    pub(super) async fn loss(&self, issuer: &Issuer<'_>) -> Result<Option<Problem>> {
        let path = &self.path;
        let (message, hint) = match issuer.stack.read(&key(issuer, path)).await? {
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
