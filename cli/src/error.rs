//! How a command ends.

use std::process::ExitCode;

use keywell_model::{Problem, Reason};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// The exit codes. Scripts depend on them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Fine = 0,
    Failed = 1,
    Usage = 2,
    /// `plan` found changes.
    Changes = 3,
    NotReady = 4,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

/// A problem that ends the command. Only [`Ui::report`](crate::ui::Ui::report) prints one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub(crate) struct Error {
    pub problem: Problem,
    pub exit: Exit,
}

impl Error {
    pub(crate) fn failed(reason: Reason, message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Problem::new(reason, message, hint).into()
    }

    pub(crate) fn usage(message: impl AsRef<str>, hint: impl AsRef<str>) -> Self {
        Self { problem: Problem::new(Reason::InvalidInput, message, hint), exit: Exit::Usage }
    }

    pub(crate) fn not_ready(problem: Problem) -> Self {
        Self { problem, exit: Exit::NotReady }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { problem, exit: Exit::Failed }
    }
}

/// A hint for a name that is not among `known`: the nearest one, or else a few of them.
pub(crate) fn suggest(
    name: &str,
    known: impl IntoIterator<Item = impl ToString>,
) -> Option<String> {
    const LISTED: usize = 8;
    let known: Vec<_> = known.into_iter().map(|name| name.to_string()).collect();
    let distance = |other: &&String| strsim::osa_distance(name, other);
    let nearest = known.iter().min_by_key(distance)?;
    if distance(&nearest) <= name.len().div_ceil(3) {
        return Some(format!("did you mean `{nearest}`?"));
    }
    let more = if known.len() > LISTED { ", …" } else { "" };
    Some(format!("choose from {}{more}", known[..known.len().min(LISTED)].join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_name_is_suggested_and_a_far_one_gets_the_list() {
        assert_eq!(suggest("hoem", ["lab", "home"]).unwrap(), "did you mean `home`?");
        assert_eq!(suggest("office", ["home", "lab"]).unwrap(), "choose from home, lab");
        assert_eq!(suggest("office", [""; 0]), None);
    }
}
