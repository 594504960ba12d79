//! The chain from a token to a party. Each link's module observes first, and then judges plain
//! values. The result is a list of checks.

mod address;
mod aws;
mod check;
mod claims;
mod difference;
mod documents;
mod examination;
mod fetch;
#[cfg(test)]
mod fixtures;
mod fresh;
mod grant;
mod key_set;
mod mint;
mod observed;
mod pods;
pub mod rotation;
mod token;

pub use self::check::{Check, Outcome, Report};
pub use self::examination::{Examination, Outside};
pub use self::observed::Observed;
