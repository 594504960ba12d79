//! Changes as values, and the read-only requests that the CLI sends to the stages.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::connection::Access;
use crate::state::Keyring;
use crate::{Name, Problem, Result};

/// The value of an event's `plan` member.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PreviewRequest {
    /// For `rotate`: as if these were uploaded. `keys` maps a source to its key file.
    Uploads { issuer: Name, manifest: Option<String>, keys: BTreeMap<String, String> },
    /// For `publish` and `register`: the keyring from `rotate`'s preview.
    Keyring(Box<Keyring>),
}

/// What a stage would do, in order.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Preview {
    pub changes: Vec<Change>,
    /// Why `rotate` would refuse the uploads themselves.
    pub refusals: Vec<Problem>,
    /// What else would fail or could not be seen. A held removal is listed here, and the changes
    /// are then those that follow its confirmation.
    pub problems: Vec<Problem>,
    /// From `rotate` alone.
    pub keyring: Option<Box<Keyring>>,
}

/// `register`'s reply to `{"check": "<connection>"}`: `{"Ok": …}` or `{"Err": …}`.
pub type CheckReply = Result<Access>;

/// One change to one object. It holds no secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub action: Action,
    /// For example `IAM role keywell-home-crossplane`.
    pub object: String,
    /// The identity that the object serves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<Name>,
    pub fields: Vec<FieldChange>,
    /// A consequence that the user should know of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Delete,
    /// The object stays, and keywell stops managing it.
    Release,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldChange {
    pub field: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Change {
    pub(crate) fn new(action: Action, object: impl Into<String>) -> Self {
        Self { action, object: object.into(), identity: None, fields: Vec::new(), note: None }
    }

    /// Adds a field if its two values differ. An empty value stands for none.
    #[must_use]
    pub(crate) fn field(mut self, field: &str, from: impl ToString, to: impl ToString) -> Self {
        let [from, to] = [from.to_string(), to.to_string()]
            .map(|value| Some(value).filter(|value| !value.is_empty()));
        if from != to {
            self.fields.push(FieldChange { field: field.to_owned(), from, to });
        }
        self
    }

    #[must_use]
    pub(crate) fn note(mut self, note: impl Into<String>) -> Self {
        self.note = Some(note.into());
        self
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            Action::Create => "create",
            Action::Update => "update",
            Action::Delete => "delete",
            Action::Release => "release",
        };
        write!(f, "{verb} {}", self.object)?;
        if self.action == Action::Update && !self.fields.is_empty() {
            write!(f, " ({})", join(self.fields.iter().map(|change| &change.field)))?;
        }
        Ok(())
    }
}

/// Lists items with commas between them.
pub fn join(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
