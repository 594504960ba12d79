//! keywell's plain values and the rules for them. Nothing here does I/O or knows any one party.

mod base;
pub mod event;
pub mod iam;
pub mod keys;
pub mod manifest;
pub mod stack;
pub mod state;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use self::base::{Name, Period, Problem, Reason, Result, change, hash, json, pattern, text};
