//! How a piece of work fails.

use std::collections::BTreeSet;
use std::fmt::Display;

use keywell_model::state::{Condition, Status};
use keywell_model::{Name, Problem, Reason};
use keywell_shared::party::Kind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub problem: Problem,
    pub kind: ErrorKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Failed,
    /// The request itself is wrong or incomplete.
    Usage,
    /// The same request may succeed later.
    NotReady,
}

impl Error {
    pub fn failed(reason: Reason, message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Problem::new(reason, message, hint).into()
    }

    pub fn usage(message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Self { problem: Problem::new(Reason::InvalidInput, message, hint), kind: ErrorKind::Usage }
    }

    pub fn not_ready(problem: Problem) -> Self {
        Self { problem, kind: ErrorKind::NotReady }
    }

    /// For what an issuer's status lacks so far.
    pub fn pending(issuer: &Name, message: impl AsRef<str>) -> Self {
        let hint = format!("`keywell status {issuer}` says why");
        Self::not_ready(Problem::new(Reason::Pending, message, hint))
    }

    pub fn about(self, subject: impl Display) -> Self {
        Self { problem: self.problem.about(subject), ..self }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { problem, kind: ErrorKind::Failed }
    }
}

/// Why each connection that [`Kind::of`] cannot place is left out of what is worked out by party.
pub fn unknown_parties(status: &Status) -> impl Iterator<Item = (&Name, Problem)> {
    let connections: BTreeSet<_> = status.outputs.values().flat_map(|each| each.keys()).collect();
    connections.into_iter().filter(|name| Kind::of(status, name).is_none()).map(|name| {
        let (why, hint) = match status.parties.get(name) {
            Some(_) => ("this CLI does not know", "use the CLI of the stack's own release"),
            None => ("the status does not name", "upgrade the stack, or wait for its next sweep"),
        };
        let message = format!("{why} the party of the connection `{name}`");
        (name, Problem::new(Reason::InvalidStack, message, hint))
    })
}

/// Whether all is as the manifest says, although some of it may not work.
pub fn is_in_place(status: &Status) -> bool {
    status
        .conditions
        .iter()
        .filter_map(Condition::problem)
        .all(|problem| problem.reason.is_shortfall())
}
