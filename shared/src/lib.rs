//! The library behind keywell's functions and its CLI, in layers: `lambda`, then `stage` and
//! `mint`, then [`party`], then [`io`]. `docs/architecture.md` walks through the whole.

pub mod io;
pub mod lambda;
mod mint;
pub mod party;
mod preflight;
mod stage;
