//! Names that two issuers must not share. Each belongs to the first that writes its claim.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Control, Stored};
use crate::name::short_hash;
use crate::state::FORMAT;
use crate::{Name, Problem, Reason, Result};

/// A kind of thing and its name, in words: `role name deploy`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Claim(String);

impl Claim {
    pub(crate) fn new(kind: &str, name: impl fmt::Display) -> Self {
        Self(format!("{kind} {name}"))
    }

    pub(crate) fn held_by(&self, owner: &Name) -> Problem {
        Problem::new(
            Reason::Claimed,
            format!("the {} belongs to the issuer {owner}", self.0),
            format!("use another, or first remove it from {owner}"),
        )
    }
}

/// One stage's claims.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Claims<'a> {
    pub control: &'a Control,
    pub stage: &'static str,
}

#[derive(Serialize, Deserialize)]
struct Body {
    format: u32,
    claim: Claim,
    issuer: Name,
}

impl Claims<'_> {
    pub(crate) async fn owner(self, claim: &Claim) -> Result<Option<Name>> {
        Ok(self.read(claim).await?.map(|stored| stored.value.issuer))
    }

    /// Succeeds if the claim was free or is already the issuer's.
    pub(crate) async fn take(self, claim: &Claim, issuer: &Name) -> Result<()> {
        let body = Body { format: FORMAT, claim: claim.clone(), issuer: issuer.clone() };
        match self.control.write_at(&self.key(claim), &body, None).await {
            Err(lost) if lost.reason == Reason::Conflict => {
                Err(self.owner(claim).await?.map_or(lost, |owner| claim.held_by(&owner)))
            }
            other => other.map(drop),
        }
    }

    pub(crate) async fn release(self, claim: &Claim, issuer: &Name) -> Result<()> {
        match self.read(claim).await? {
            Some(Stored { value, etag }) if &value.issuer == issuer => {
                self.control.bucket.delete(&self.key(claim), Some(&etag)).await
            }
            _ => Ok(()),
        }
    }

    async fn read(self, claim: &Claim) -> Result<Option<Stored<Body>>> {
        self.control.read_at(&self.key(claim)).await
    }

    fn key(self, claim: &Claim) -> String {
        format!("state/claims/{}/{}.json", self.stage, short_hash(&claim.0, 32))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_format_1_claim_opens_whole() {
        crate::state::compatibility::assert_opens_whole::<super::Body>("claim.json");
    }
}
