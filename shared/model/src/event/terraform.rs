//! The Terraform module's two requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::stack::layout::Input;
use crate::state::{Condition, Keyring, Lifecycle, Status};
use crate::{Name, Period, Problem, Reason, Result};

/// Only through this alias does `rotate` destroy an issuer. A right to apply does not reach it.
pub const TEARDOWN_ALIAS: &str = "teardown";

/// The value of an event's `await` member.
#[derive(Debug, Deserialize)]
pub struct Await {
    pub issuer: Name,
    /// The version IDs of the uploads, by path under `input/<issuer>/`.
    pub inputs: BTreeMap<String, String>,
    pub timeout: Option<Period>,
}

#[derive(Debug, Serialize)]
pub struct AwaitReply {
    pub ready: bool,
    pub problem: Option<Problem>,
    pub status: Option<Status>,
}

impl Await {
    /// `None` until the status tells of every upload. A confirmation may overturn a refusal.
    pub fn verdict(&self, status: &Status) -> Option<Result<()>> {
        if !self.inputs.iter().all(|(path, version)| status.has_judged(path, version)) {
            return None;
        }
        let refusal = Problem::merge(self.inputs.keys().filter_map(|path| status.refusal(path)));
        let problems = status.conditions.iter().filter_map(Condition::problem);
        Some(Problem::fail_on_any(refusal.or(problems.min_by_key(|it| it.reason.is_transient()))))
    }

    /// Whether the status may yet lose an input that is refused, and that the caller has just deleted.
    pub fn may_be_ahead_of(&self, status: &Status) -> bool {
        let mut others = status.inputs.iter().filter(|(path, _)| !self.inputs.contains_key(*path));
        others.any(|(_, input)| !input.accepted)
    }
}

/// The whole event, as `aws_lambda_invocation` sends it.
#[derive(Debug, Deserialize)]
pub struct Teardown {
    pub issuer: Name,
    /// The version ID of the module's last upload of it.
    manifest: String,
    tf: Invocation,
}

#[derive(Debug, Deserialize)]
struct Invocation {
    action: String,
}

impl Teardown {
    pub fn parse(event: serde_json::Value) -> Result<Self> {
        super::member(event)
    }

    /// The function is also invoked when the resource is created or updated.
    pub fn is_due(&self) -> bool {
        self.tf.action == "delete"
    }

    /// A state from a backup may know an earlier issuer of the same name.
    pub fn check_is_about(&self, keyring: &Keyring) -> Result<()> {
        let upload = keyring.inputs.get(&Input::Manifest.to_string());
        if keyring.lifecycle != Lifecycle::Active
            || upload.is_none_or(|it| it.version_id == self.manifest)
        {
            return Ok(());
        }
        Err(Problem::new(
            Reason::Foreign,
            format!(
                "{} is not destroyed, since its manifest is not the one that this module last applied",
                self.issuer
            ),
            "if the issuer is the module's, apply once more and then destroy; if not, take the module out of the state with `state rm`",
        ))
    }
}
