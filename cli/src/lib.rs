//! What the `keywell` command does, with no terminal: plain values go in and come out.
//!
//! `audit`, `client`, `cluster`, `doctor` and `snippet` do not import each other. What they share is
//! in `base`, and `node` and `selftest` build on them.

pub mod audit;
pub mod base;
pub mod client;
pub mod cluster;
pub mod doctor;
#[cfg(unix)]
pub mod node;
#[cfg(test)]
#[path = "../tests/samples/mod.rs"]
mod samples;
pub mod selftest;
pub mod snippet;
