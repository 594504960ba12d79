//! Names that two issuers must not share. Each belongs to the first that writes its claim.
//!
//! A claim is written twice, so that losing `state/` frees none. The recovery copy has the last word.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use keywell_model::stack::StageName;
use keywell_model::state::{Claim, Versioned};
use keywell_model::{Name, Reason, Result};
use serde::{Deserialize, Serialize};

use super::{Control, Stored};

const READS_AT_ONCE: usize = 8;

/// One stage's claims.
#[derive(Clone, Copy)]
pub(crate) struct Claims<'a> {
    pub control: &'a Control,
    pub stage: StageName,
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

    /// The claim's owner, unless that is `issuer`.
    pub(crate) async fn rival(self, claim: &Claim, issuer: &Name) -> Result<Option<Name>> {
        Ok(self.owner(claim).await?.filter(|owner| owner != issuer))
    }

    pub(crate) async fn rivals(
        self,
        claims: impl IntoIterator<Item = Claim>,
        issuer: &Name,
    ) -> Result<BTreeMap<Claim, Name>> {
        let read = async |claim| Ok(self.rival(&claim, issuer).await?.map(|rival| (claim, rival)));
        let rivals = stream::iter(claims).map(read).buffered(READS_AT_ONCE);
        rivals.try_filter_map(async |rival| Ok(rival)).try_collect().await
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
        let hash = claim.hash();
        ["state", "recovery"].map(|root| format!("{root}/claims/{}/{hash}.json", self.stage))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_format_1_claim_opens_whole() {
        let stored = include_bytes!("../../../tests/format-1/claim.json");
        keywell_model::testing::assert_opens_whole::<super::Body>(stored);
    }
}
