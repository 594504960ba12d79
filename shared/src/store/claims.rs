//! Names that two issuers must not share. Each belongs to the first that writes its claim.
//!
//! A claim is written twice, so that losing `state/` frees none. The recovery copy has the last word.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Control, Stored};
use crate::name::short_hash;
use crate::state::Versioned;
use crate::{Name, Problem, Reason, Result};

/// A kind of thing and its name, in words: `role name deploy`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Claim(String);

impl Claim {
    pub(crate) fn new(kind: &str, name: impl fmt::Display) -> Self {
        Self(format!("{kind} {name}"))
    }

    /// The claim on an object in a public bucket.
    pub(crate) fn path(bucket: &str, key: &str) -> Self {
        Self::new("path", format_args!("{bucket}/{key}"))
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

impl Versioned for Body {}

impl Claims<'_> {
    pub(crate) async fn owner(self, claim: &Claim) -> Result<Option<Name>> {
        let [key, recovery_key] = self.keys(claim);
        let (first, copy) = tokio::try_join!(self.read(&key), self.read(&recovery_key))?;
        Ok(copy.or(first).map(|stored| stored.value.issuer))
    }

    /// Succeeds if the claim was free or is already the issuer's.
    pub(crate) async fn take(self, claim: &Claim, issuer: &Name) -> Result<()> {
        let body = Body { format: Body::FORMAT, claim: claim.clone(), issuer: issuer.clone() };
        for key in self.keys(claim) {
            match self.control.write_at(&key, &body, None).await {
                Err(lost) if lost.reason == Reason::Conflict => {
                    let owner = self.owner(claim).await?.ok_or(lost)?;
                    if owner != *issuer {
                        return Err(claim.held_by(&owner));
                    }
                }
                other => other.map(drop)?,
            }
        }
        Ok(())
    }

    pub(crate) async fn release(self, claim: &Claim, issuer: &Name) -> Result<()> {
        for key in self.keys(claim) {
            if let Some(own) = self.read(&key).await?.filter(|found| found.value.issuer == *issuer)
            {
                self.control.bucket.delete(&key, Some(&own.etag)).await?;
            }
        }
        Ok(())
    }

    async fn read(self, key: &str) -> Result<Option<Stored<Body>>> {
        self.control.read_at(key).await
    }

    fn keys(self, claim: &Claim) -> [String; 2] {
        let hash = short_hash(&claim.0, 32);
        ["state", "recovery"].map(|root| format!("{root}/claims/{}/{hash}.json", self.stage))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_format_1_claim_opens_whole() {
        crate::state::compatibility::assert_opens_whole::<super::Body>("format-1/claim.json");
    }
}
