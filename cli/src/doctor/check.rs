//! One link of the chain, and the report that lists them.

use std::fmt;

use keywell_model::Problem;
use keywell_shared::party::Verdict;
use serde::{Serialize, Serializer};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Check {
    pub name: String,
    #[serde(rename = "ok")]
    pub outcome: Outcome,
    pub message: String,
    /// Empty for a pass.
    pub hint: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    /// Some verifiers may mind, or it could not be looked at.
    Warn,
    /// It fails now, and time alone should mend it.
    Wait,
    Fail,
}

impl Check {
    pub fn pass(name: &str, message: impl Into<String>) -> Self {
        Self::new(Outcome::Pass, name, message, "")
    }

    pub fn warn(name: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Outcome::Warn, name, message, hint)
    }

    pub fn fail(name: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Outcome::Fail, name, message, hint)
    }

    pub fn of_problem(outcome: Outcome, name: &str, problem: &Problem) -> Self {
        Self::new(outcome, name, &problem.message, &problem.hint)
    }

    /// A party's answer to the token, or why it was not asked.
    pub(super) fn of_exchange(answer: Result<Verdict, Problem>) -> Self {
        const NAME: &str = "exchange";
        match answer {
            Ok(Verdict::Accepted(what)) => Self::pass(NAME, what),
            Ok(Verdict::LeftOpen(problem)) => Self::of_problem(Outcome::Warn, NAME, &problem),
            Ok(Verdict::Refused(problem)) => Self::of_problem(Outcome::Fail, NAME, &problem),
            Err(problem) => Self::of_problem(Outcome::Fail, NAME, &problem.about("not tried")),
        }
    }

    pub fn new(
        outcome: Outcome,
        name: &str,
        message: impl Into<String>,
        hint: impl Into<String>,
    ) -> Self {
        Self { name: name.to_owned(), outcome, message: message.into(), hint: hint.into() }
    }

    pub fn is_ok(&self) -> bool {
        matches!(self.outcome, Outcome::Pass | Outcome::Warn)
    }

    /// Names the identity that the check concerns.
    pub fn within(self, scope: impl fmt::Display) -> Self {
        Self { name: format!("{scope}/{}", self.name), ..self }
    }
}

/// Programs see only whether a check is ok.
impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bool(matches!(self, Self::Pass | Self::Warn))
    }
}

/// Checks in the order in which a verifier would come to them.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub checks: Vec<Check>,
}

impl Report {
    /// Leaves out what another token of the same issuer has already shown.
    pub fn add(&mut self, checks: impl IntoIterator<Item = Check>) {
        for check in checks {
            let repeats = |earlier: &Check| {
                *earlier == check || (check.outcome == Outcome::Pass && earlier.name == check.name)
            };
            if !self.checks.iter().any(repeats) {
                self.checks.push(check);
            }
        }
    }

    /// The first check that fails, or else the first that waits.
    pub fn first_broken(&self) -> Option<&Check> {
        let first = |outcome| self.checks.iter().find(|check| check.outcome == outcome);
        first(Outcome::Fail).or(first(Outcome::Wait))
    }
}
