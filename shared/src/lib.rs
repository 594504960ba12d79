//! The library behind keywell's functions and its CLI.
//!
//! [`stage`] holds the three reconcilers, [`party`] the services that they register identities
//! with, and [`state`] what they store. `docs/architecture.md` walks through the whole.

pub mod connection;
pub mod http;
mod iam_policy;
pub mod issuer;
pub mod keys;
pub mod lambda;
pub mod layout;
pub mod manifest;
mod memo;
mod metrics;
pub mod mint;
mod name;
pub mod party;
pub mod pattern;
mod period;
pub mod preview;
mod problem;
pub mod sdk;
mod stack;
pub mod stage;
pub mod state;
mod store;
pub mod text;

pub use self::name::Name;
pub use self::period::Period;
pub use self::problem::{Problem, Reason, Result};
