//! One link of the chain, and the report that lists them.

use std::fmt;

use keywell_model::Problem;
use keywell_shared::party::{Kind, Verdict};
use serde::{Serialize, Serializer};

pub(super) const EXCHANGE: &str = "exchange";

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Check {
    pub name: String,
    #[serde(rename = "ok")]
    pub outcome: Outcome,
    pub message: String,
    /// Empty for a pass.
    pub hint: String,
    #[serde(skip)]
    pub(super) basis: Basis,
}

/// What a failure rests on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Basis {
    /// It was seen, and only a cache could hide it from a party.
    Seen,
    /// A party is expected to refuse the token for it.
    Inferred,
    /// This party is, and others need not.
    RuleOf(Kind),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    /// It was not looked at.
    Skip,
    /// Some verifiers may mind.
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

    pub fn skip(name: &str, why: impl fmt::Display, hint: impl Into<String>) -> Self {
        Self::new(Outcome::Skip, name, format!("not checked: {why}"), hint)
    }

    /// For a look that failed, which says nothing of the workload.
    pub(super) fn unchecked(name: &str, problem: Problem) -> Self {
        Self::skip(name, problem.message, problem.hint)
    }

    pub fn of_problem(outcome: Outcome, name: &str, problem: &Problem) -> Self {
        Self::new(outcome, name, &problem.message, &problem.hint)
    }

    /// A party's answer to the token, or why it was not asked.
    pub(super) fn of_exchange(answer: Result<Verdict, Problem>) -> Self {
        match answer {
            Ok(Verdict::Accepted(what)) => Self::pass(EXCHANGE, what),
            Ok(Verdict::LeftOpen(problem)) => Self::of_problem(Outcome::Warn, EXCHANGE, &problem),
            Ok(Verdict::Refused(problem)) => Self::of_problem(Outcome::Fail, EXCHANGE, &problem),
            Err(problem) => Self::of_problem(Outcome::Fail, EXCHANGE, &problem.about("not tried")),
        }
    }

    pub fn new(
        outcome: Outcome,
        name: &str,
        message: impl Into<String>,
        hint: impl Into<String>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            outcome,
            message: message.into(),
            hint: hint.into(),
            basis: Basis::Seen,
        }
    }

    pub fn is_ok(&self) -> bool {
        self.outcome.is_ok()
    }

    /// Whether this says that a party has taken the token.
    pub(super) fn is_acceptance(&self) -> bool {
        self.name == EXCHANGE && matches!(self.outcome, Outcome::Pass | Outcome::Warn)
    }

    pub(super) fn inferred(self) -> Self {
        if self.basis == Basis::Seen { Self { basis: Basis::Inferred, ..self } } else { self }
    }

    pub(super) fn rule_of(self, party: Kind) -> Self {
        Self { basis: Basis::RuleOf(party), ..self }
    }

    /// Leaves a failure only if one of the token's `parties` may be refusing it for that. Each
    /// comes with whether it has taken the token.
    pub(super) fn weigh(self, parties: &[(Kind, bool)]) -> Self {
        let minds = |(party, _): &&(Kind, bool)| match self.basis {
            Basis::RuleOf(owner) => owner == *party,
            Basis::Seen | Basis::Inferred => true,
        };
        let answers = Vec::from_iter(parties.iter().filter(minds).map(|&(_, has_taken)| has_taken));
        if self.outcome != Outcome::Fail || answers.contains(&false) {
            return self;
        }
        let message = match (self.basis, answers.is_empty()) {
            (Basis::Seen, _) | (Basis::Inferred, true) => return self,
            (Basis::RuleOf(_), true) => self.message.clone(),
            (_, false) => format!("{}; yet the exchange worked", self.message),
        };
        Self { outcome: Outcome::Warn, message, ..self }
    }

    /// Names the identity that the check concerns.
    pub fn within(self, scope: impl fmt::Display) -> Self {
        Self { name: format!("{scope}/{}", self.name), ..self }
    }
}

impl Outcome {
    fn is_ok(self) -> bool {
        !matches!(self, Self::Wait | Self::Fail)
    }
}

/// Programs see only whether a check is ok.
impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bool(self.is_ok())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_stands_only_where_it_can_be_the_cause() {
        let (aws, vault) = (Kind::Aws, Kind::Vault);
        for (basis, parties, stands) in [
            (Basis::Seen, &[(aws, true)][..], true),
            (Basis::Inferred, &[], true),
            (Basis::Inferred, &[(aws, true), (vault, false)], true),
            (Basis::Inferred, &[(aws, true), (vault, true)], false),
            (Basis::RuleOf(aws), &[], false),
            (Basis::RuleOf(aws), &[(vault, false)], false),
            (Basis::RuleOf(aws), &[(aws, true), (vault, false)], false),
            (Basis::RuleOf(aws), &[(aws, false), (vault, true)], true),
        ] {
            let check = Check { basis, ..Check::fail("a", "b", "c") };
            assert_eq!(!check.weigh(parties).is_ok(), stands, "{basis:?} {parties:?}");
        }
    }
}
