//! What the commands share, so that none imports another.

mod args;
mod context;
pub(super) mod files;
pub(super) mod secrets;

pub(super) use self::args::{DesiredArgs, Globals, SourceArgs, Timeout, is_plain_word};
pub(super) use self::context::Context;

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
