//! A name that two issuers must not share.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::hash::short_hash;
use crate::{Name, Problem, Reason};

/// A kind of thing and its name, in words: `role name deploy`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Claim(String);

impl Claim {
    pub fn new(kind: &str, name: impl fmt::Display) -> Self {
        Self(format!("{kind} {name}"))
    }

    /// The claim on an object in a public bucket.
    pub fn path(bucket: &str, key: &str) -> Self {
        Self::new("path", format_args!("{bucket}/{key}"))
    }

    /// What the claim is filed under. The wording of a kind is so part of the stored format.
    pub fn hash(&self) -> String {
        short_hash(&self.0, 32)
    }

    pub fn held_by(&self, owner: &Name) -> Problem {
        Problem::new(
            Reason::Claimed,
            format!("the {} belongs to the issuer {owner}", self.0),
            format!("use another, or first remove it from {owner}"),
        )
    }
}
