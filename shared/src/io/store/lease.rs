//! A short lock on one issuer in one stage, made of S3 conditional writes.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use jiff::Timestamp;
use keywell_model::hash::random_id;
use keywell_model::stack::StageName;
use keywell_model::state::Versioned;
use keywell_model::{Name, Period, Problem, Reason, Result};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::{Control, Expect, Stored};

/// Shorter than Lambda's first retry, a minute after a crash, which so finds the lease free.
const TERM: Period = Period::from_secs(30);
/// The holder renews after this long, and stops if that takes as long again. The last third of
/// the term is for requests that are already on their way, and for clock skew.
const RENEWAL: Duration = Duration::from_secs(TERM.as_secs() / 3);

pub(crate) struct Lease<'a> {
    control: &'a Control,
    key: String,
    holder: String,
    etag: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    format: u32,
    holder: String,
    expires_at: Timestamp,
}

impl Versioned for Body {}

impl Body {
    /// No holder writes a later expiry than this allows, whatever its clock says.
    fn is_live(&self, now: Timestamp) -> bool {
        now < self.expires_at && self.expires_at <= TERM.after(TERM.after(now))
    }
}

impl<'a> Lease<'a> {
    /// `None` if another run holds it.
    pub(crate) async fn take(
        control: &'a Control,
        stage: StageName,
        issuer: &Name,
    ) -> Result<Option<Self>> {
        let key = format!("state/leases/{stage}/{issuer}.json");
        let holder = random_id();
        let mut lease = Self { control, key, holder, etag: String::new() };
        if lease.write(None).await? {
            return Ok(Some(lease));
        }
        let taken = match control.salvage::<Body>(&lease.key).await? {
            Some(Stored { value: Some(other), .. }) if other.is_live(Timestamp::now()) => false,
            Some(expired) => lease.write(Some(&expired.etag)).await?,
            None => lease.write(None).await?,
        };
        Ok(taken.then_some(lease))
    }

    /// Runs `work` and releases the lease. The work is dropped if the lease cannot be renewed.
    pub(crate) async fn hold<T>(mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        let outcome = loop {
            if let Ok(outcome) = timeout(RENEWAL, &mut work).await {
                break outcome;
            }
            // A renewal is always awaited, or the release would not know the lease's ETag.
            match select(&mut work, pin!(self.renew())).await {
                Either::Left((outcome, renewal)) => {
                    renewal.await;
                    break outcome;
                }
                Either::Right((true, _)) => {}
                Either::Right((false, _)) => {
                    let message = "the run lost its lease, and stopped";
                    break Err(Problem::new(Reason::Conflict, message, "the next run goes on"));
                }
            }
        };
        // Until a lease that is left behind expires, other runs stop. The error has Lambda retry.
        let released = self.control.bucket.delete(&self.key, Some(&self.etag)).await;
        outcome.and_then(|value| released.map(|()| value))
    }

    async fn renew(&mut self) -> bool {
        let etag = self.etag.clone();
        let renewal = pin!(self.write(Some(&etag)));
        matches!(select(renewal, pin!(sleep(RENEWAL))).await, Either::Left((Ok(true), _)))
    }

    /// `false` if someone else wrote first.
    async fn write(&mut self, expect: Expect<'_>) -> Result<bool> {
        let expires_at = TERM.after(Timestamp::now());
        let body = Body { format: Body::FORMAT, holder: self.holder.clone(), expires_at };
        match self.control.write_at(&self.key, &body, expect).await {
            Ok(etag) => self.etag = etag,
            Err(problem) if problem.reason == Reason::Conflict => return Ok(false),
            Err(problem) => return Err(problem),
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_format_1_lease_opens_whole() {
        let stored = include_bytes!("../../../tests/format-1/lease.json");
        keywell_model::testing::assert_opens_whole::<super::Body>(stored);
    }
}
