//! One link of the chain, and the report that lists them.

use std::fmt;

use keywell_model::Problem;
use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

use crate::error::Exit;
use crate::ui::{Text, accent, bad, bold, caution, good, spans};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Check {
    pub name: String,
    pub outcome: Outcome,
    pub message: String,
    /// Empty for a pass.
    pub hint: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Pass,
    /// Some verifiers may mind, or it could not be looked at.
    Warn,
    /// It fails now, and time alone should mend it.
    Wait,
    Fail,
}

impl Check {
    pub(super) fn pass(name: &str, message: impl Into<String>) -> Self {
        Self::new(Outcome::Pass, name, message, "")
    }

    pub(super) fn warn(name: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Outcome::Warn, name, message, hint)
    }

    pub(super) fn fail(name: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Outcome::Fail, name, message, hint)
    }

    pub(super) fn of_problem(outcome: Outcome, name: &str, problem: &Problem) -> Self {
        Self::new(outcome, name, &problem.message, &problem.hint)
    }

    pub(super) fn new(
        outcome: Outcome,
        name: &str,
        message: impl Into<String>,
        hint: impl Into<String>,
    ) -> Self {
        Self { name: name.to_owned(), outcome, message: message.into(), hint: hint.into() }
    }

    pub(super) fn is_ok(&self) -> bool {
        matches!(self.outcome, Outcome::Pass | Outcome::Warn)
    }

    /// Names the identity that the check concerns.
    pub(super) fn within(self, scope: impl fmt::Display) -> Self {
        Self { name: format!("{scope}/{}", self.name), ..self }
    }
}

impl Serialize for Check {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut check = serializer.serialize_struct("Check", 4)?;
        check.serialize_field("name", &self.name)?;
        check.serialize_field("ok", &self.is_ok())?;
        check.serialize_field("message", &self.message)?;
        check.serialize_field("hint", &self.hint)?;
        check.end()
    }
}

/// Checks in the order in which a verifier would come to them.
#[derive(Debug, Default, Serialize)]
pub(super) struct Report {
    checks: Vec<Check>,
}

impl Report {
    /// Leaves out what another token of the same issuer has already shown.
    pub(super) fn add(&mut self, checks: impl IntoIterator<Item = Check>) {
        for check in checks {
            let repeats = |earlier: &Check| {
                *earlier == check || (check.outcome == Outcome::Pass && earlier.name == check.name)
            };
            if !self.checks.iter().any(repeats) {
                self.checks.push(check);
            }
        }
    }

    pub(super) fn exit(&self) -> Exit {
        match (self.first(Outcome::Fail), self.first(Outcome::Wait)) {
            (Some(_), _) => Exit::Failed,
            (None, Some(_)) => Exit::NotReady,
            (None, None) => Exit::Fine,
        }
    }

    pub(super) fn text(&self) -> Text {
        let mut text = Text::default();
        let width = self.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, outcome, message, hint } in &self.checks {
            let mark = match outcome {
                Outcome::Pass => good("ok  "),
                Outcome::Warn => caution("warn"),
                Outcome::Wait => caution("wait"),
                Outcome::Fail => bad("FAIL"),
            };
            text.push(spans![mark, format!("  {name:width$}  "), message]);
            if !hint.is_empty() {
                text.push(spans![" ".repeat(width + 8), accent("hint"), ": ", hint]);
            }
        }
        text.gap();
        text.push(match (self.first(Outcome::Fail), self.first(Outcome::Wait)) {
            (Some(check), _) => spans!["The first broken link is ", bold(&check.name), "."],
            (None, Some(check)) => spans!["Not ready yet: waiting for ", bold(&check.name), "."],
            (None, None) => spans!["No broken link was found."],
        });
        text
    }

    fn first(&self, outcome: Outcome) -> Option<&Check> {
        self.checks.iter().find(|check| check.outcome == outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_names_the_first_broken_link() {
        let mut report = Report::default();
        report.add([Check::pass("token", "a JWT"), Check::warn("audience", "odd", "look")]);
        report.add([Check::pass("token", "another JWT")]);
        assert_eq!(report.exit(), Exit::Fine);
        report.add([Check::new(Outcome::Wait, "Published", "soon", "wait")]);
        assert_eq!(report.exit(), Exit::NotReady);
        report.add(
            ["subject", "exchange"]
                .map(|name| Check::fail(name, "no\x1b", "fix").within("app/aws")),
        );
        assert_eq!(report.exit(), Exit::Failed);
        insta::assert_snapshot!(format!(
            "{}{}",
            report.text(),
            serde_json::to_string(&report).unwrap()
        ));
    }
}
