//! What everything else is made of. The crate's root exports it.

pub mod change;
pub mod hash;
pub mod json;
mod name;
pub mod pattern;
mod period;
mod problem;
pub mod text;

pub use self::name::Name;
pub use self::period::Period;
pub use self::problem::{Problem, Reason, Result};
