//! An input on its way to the control bucket, and its verdict on the way back.

use std::collections::HashMap;

use keywell_shared::layout::{Input, input_prefix};
use keywell_shared::state::Status;
use keywell_shared::{Name, Problem, Reason, Result};

use crate::stack::{Object, Stack};

pub(crate) struct Upload<'a> {
    input: Input<'a>,
    body: Vec<u8>,
    metadata: HashMap<String, String>,
    /// The accepted version that holds the same already.
    twin: Option<String>,
}

impl<'a> Upload<'a> {
    pub(crate) fn new(input: Input<'a>, body: impl Into<Vec<u8>>) -> Self {
        Self { input, body: body.into(), metadata: HashMap::new(), twin: None }
    }

    #[must_use]
    pub(crate) fn with_metadata(self, metadata: HashMap<String, String>) -> Self {
        Self { metadata, ..self }
    }

    /// Leaves `stored` as it is, if it is the same and was accepted.
    #[must_use]
    pub(crate) fn over(self, stored: Option<Object>, status: Option<&Status>) -> Self {
        let verdict = status.and_then(|status| status.inputs.get(&self.input.to_string()));
        let twin = stored.filter(|stored| {
            verdict.is_some_and(|seen| seen.accepted && seen.version_id == stored.version_id)
                && (&stored.body, &stored.metadata) == (&self.body, &self.metadata)
        });
        Self { twin: twin.map(|stored| stored.version_id), ..self }
    }

    pub(crate) fn is_needed(&self) -> bool {
        self.twin.is_none()
    }

    pub(crate) async fn send(self, stack: &Stack, issuer: &Name) -> Result<Receipt> {
        let version_id = match self.twin {
            Some(version_id) => version_id,
            None => stack.upload(issuer, self.input, self.body, self.metadata).await?,
        };
        Ok(Receipt { path: self.input.to_string(), version_id })
    }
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
    pub(crate) async fn check_still_newest(&self, stack: &Stack, issuer: &Name) -> Result<()> {
        let key = input_prefix(issuer) + &self.path;
        match stack.read(&key).await? {
            Some(newest) if newest.version_id != self.version_id => Err(Problem::new(
                Reason::Conflict,
                format!("someone else has overwritten {} since this upload", self.path),
                "see what is in force with `keywell status`, and agree on who uploads it",
            )),
            _ => Ok(()),
        }
    }
}
