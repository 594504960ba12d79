//! What the reader has to say about one place in a manifest.

use std::ops::Range;

use serde::Serialize;

use crate::Reason;
use crate::text::one_line;

/// Past this many, the reader stops looking.
pub(super) const MAX_FINDINGS: usize = 100;
const MAX_CHARS: usize = 500;

/// An error or a warning. Its texts are single lines, safe to print.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, derive_more::Display)]
#[display("line {line}: {message}")]
pub struct Finding {
    pub severity: Severity,
    /// Bytes of [`Reading::text`](super::Reading::text), on character boundaries.
    #[serde(skip)]
    pub span: Range<usize>,
    /// From 1.
    pub line: usize,
    pub message: String,
    pub hint: String,
    #[serde(skip)]
    pub reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

impl Finding {
    pub(super) fn error(
        span: Range<usize>,
        message: impl AsRef<str>,
        hint: impl AsRef<str>,
    ) -> Self {
        Self {
            severity: Severity::Error,
            span,
            line: 1,
            message: one_line(message.as_ref(), MAX_CHARS),
            hint: one_line(hint.as_ref(), MAX_CHARS),
            reason: Reason::InvalidManifest,
        }
    }

    pub(super) fn because(self, reason: Reason) -> Self {
        Self { reason, ..self }
    }

    /// Begins the message with the path of the field that it concerns.
    pub(super) fn at(self, path: &[String]) -> Self {
        if path.is_empty() {
            return self;
        }
        let message = format!("{}: {}", one_line(&path.join("."), 200), self.message);
        Self { message, ..self }
    }
}

/// What a rule has against the field at `path`, before that is found in the file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flaw {
    pub severity: Severity,
    pub reason: Reason,
    pub path: Vec<String>,
    pub message: String,
    pub hint: String,
}

impl Flaw {
    pub fn error(path: &[&str], message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            reason: Reason::InvalidManifest,
            path: path.iter().map(|&segment| segment.to_owned()).collect(),
            message: message.into(),
            hint: hint.into(),
        }
    }

    pub fn warning(path: &[&str], message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(path, message, hint) }
    }

    /// An error if `count` is over `limit`.
    pub fn limit(path: &[&str], count: usize, limit: usize) -> Option<Self> {
        if count <= limit {
            return None;
        }
        let message = format!("there are {count}, and the limit is {limit}");
        let flaw = Self::error(path, message, "remove some, or cover several with one pattern");
        Some(Self { reason: Reason::LimitExceeded, ..flaw })
    }

    /// Puts `parent` in front of the path.
    #[must_use]
    pub fn within(mut self, parent: &[impl AsRef<str>]) -> Self {
        self.path.splice(..0, parent.iter().map(|segment| segment.as_ref().to_owned()));
        self
    }
}

/// The user's text, fit to stand in a message.
pub(super) fn quoted(text: &str) -> String {
    format!("`{}`", one_line(text, 80))
}
