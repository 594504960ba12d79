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
use tokio::time::timeout;

use super::{Control, Stored};
use crate::io::bucket::Expect;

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
            Some(Stored { value: Some(other), .. }) if other.is_live((control.clock)()) => false,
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
        matches!(timeout(RENEWAL, self.write(Some(&etag))).await, Ok(Ok(true)))
    }

    /// `false` if someone else wrote first.
    async fn write(&mut self, expect: Expect<'_>) -> Result<bool> {
        let expires_at = TERM.after((self.control.clock)());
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
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::io::bucket::Headers;
    use crate::io::testing::Fakes;

    const PATH: &str = "control/state/leases/rotate/home.json";
    const SECOND: Duration = Duration::from_secs(1);

    async fn take(control: &Control) -> Option<Lease<'_>> {
        Lease::take(control, StageName::Rotate, &"home".parse().unwrap()).await.unwrap()
    }

    async fn work(seconds: u32) -> Result<()> {
        sleep(seconds * SECOND).await;
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn a_dead_runs_lease_goes_to_one_other_when_its_term_ends() {
        let fakes = Fakes::new();
        let control = fakes.env.control.clone();
        take(&control).await.unwrap();
        sleep(29 * SECOND).await;
        assert!(take(&control).await.is_none());
        sleep(SECOND).await;
        fakes.s3.latency.set(SECOND);
        let (first, second) = tokio::join!(take(&control), take(&control));
        assert_ne!(first.is_some(), second.is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_no_holder_can_have_written_holds_up_nothing() {
        let fakes = Fakes::new();
        for body in ["{", r#"{"format": 1, "holder": "x", "expiresAt": "1970-01-01T00:01:01Z"}"#] {
            fakes.s3.upload(PATH, body.as_bytes(), Headers::json());
            assert!(take(&fakes.env.control).await.is_some(), "{body}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn long_work_keeps_the_lease_and_releases_it_even_in_mid_renewal() {
        for seconds in 100..112 {
            let fakes = Fakes::new();
            let control = fakes.env.control.clone();
            let lease = take(&control).await.unwrap();
            fakes.s3.latency.set(2 * SECOND);
            let rival = async {
                sleep(80 * SECOND).await;
                take(&control).await.is_some()
            };
            assert_eq!(tokio::join!(lease.hold(work(seconds)), rival), (Ok(()), false));
            assert_eq!(fakes.s3.peek(PATH), None, "{seconds}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn work_stops_within_the_term_if_a_renewal_fails_or_hangs() {
        for (outages, latency) in [(vec!["put"], Duration::ZERO), (Vec::new(), 60 * SECOND)] {
            let fakes = Fakes::new();
            let control = fakes.env.control.clone();
            let (lease, started) = (take(&control).await.unwrap(), Instant::now());
            fakes.s3.outages.replace(outages);
            fakes.s3.latency.set(latency);
            let mut worked = Duration::ZERO;
            let endless = async {
                while worked < 100 * SECOND {
                    sleep(SECOND).await;
                    worked = started.elapsed();
                }
                Ok(())
            };
            assert_eq!(lease.hold(endless).await.unwrap_err().reason, Reason::Conflict);
            assert!((RENEWAL..=2 * RENEWAL).contains(&worked), "{worked:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_run_that_was_overtaken_stops_and_leaves_the_other_its_lease() {
        let fakes = Fakes::new();
        let control = fakes.env.control.clone();
        let frozen = take(&control).await.unwrap();
        sleep(30 * SECOND).await;
        take(&control).await.unwrap();
        assert_eq!(frozen.hold(work(15)).await.unwrap_err().reason, Reason::Conflict);
        assert!(take(&control).await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_that_cannot_be_released_fails_the_run() {
        let fakes = Fakes::new();
        let control = fakes.env.control.clone();
        fakes.s3.outages.replace(vec!["delete"]);
        let outcome = take(&control).await.unwrap().hold(work(1)).await;
        assert_eq!(outcome.unwrap_err().reason, Reason::Unavailable);
    }

    #[test]
    fn a_format_1_lease_opens_whole() {
        let stored = include_bytes!("../../../tests/format-1/lease.json");
        keywell_model::testing::assert_opens_whole::<super::Body>(stored);
    }
}
