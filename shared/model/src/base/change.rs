//! A change to one object, as a plan shows it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Name;
use crate::text::join;

/// One change to one object. It holds no secret.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub action: Action,
    /// For example `IAM role keywell-home-crossplane`.
    pub object: String,
    /// The identity that the object serves.
    pub identity: Option<Name>,
    pub fields: Vec<FieldChange>,
    /// A consequence that the user should know of.
    pub note: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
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
    pub fn new(action: Action, object: impl Into<String>) -> Self {
        Self { action, object: object.into(), identity: None, fields: Vec::new(), note: None }
    }

    /// Adds a field if its two values differ. An empty value stands for none.
    #[must_use]
    pub fn field(mut self, field: &str, from: impl ToString, to: impl ToString) -> Self {
        let present = |value: String| if value.is_empty() { None } else { Some(value) };
        let (from, to) = (present(from.to_string()), present(to.to_string()));
        if from != to {
            self.fields.push(FieldChange { field: field.to_owned(), from, to });
        }
        self
    }

    /// Adds a field that had no value.
    #[must_use]
    pub fn set(self, field: &str, to: impl ToString) -> Self {
        self.field(field, "", to)
    }

    /// Adds a field that loses its value.
    #[must_use]
    pub fn unset(self, field: &str, from: impl ToString) -> Self {
        self.field(field, from, "")
    }

    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = Some(note.into());
        self
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.action, self.object)?;
        if self.action == Action::Update && !self.fields.is_empty() {
            write!(f, " ({})", join(self.fields.iter().map(|change| &change.field)))?;
        }
        Ok(())
    }
}
