//! Waiting for the functions to act on an upload.

use std::cell::Cell;
use std::time::Duration;

use jiff::Timestamp;
use keywell_model::keys::Fingerprint;
use keywell_model::state::{Condition, ConditionType, KeyState, Status, Tally};
use keywell_model::{Period, Problem, Reason};
use tokio::time::{Instant, sleep, sleep_until};

use super::stack::Issuer;
use super::upload::Receipt;
use crate::base::{Error, Result, Waiting};

/// How long S3 events get before the stages are invoked directly. Later gaps are longer.
const PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A new bucket policy has its effect by then, so a 403 that lasts has another cause.
const POLICY_DELAY: Duration = Duration::from_secs(30);

/// What a status means for a wait.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Done,
    /// What is being waited for.
    Waiting(Problem),
    /// Nothing happens before this moment. If that is past the timeout, the wait ends at once.
    Until(Timestamp, Problem),
    /// Waiting will not help. The status may be older than the user's fix, so the stages get one
    /// more run before this is believed.
    Stuck(Error),
}

impl Verdict {
    pub(super) fn waiting_for(what: impl AsRef<str>) -> Self {
        let message = format!("waiting for {}", what.as_ref());
        Self::Waiting(Problem::new(Reason::Pending, message, "follow it with `keywell status`"))
    }

    /// Done when these conditions hold. Otherwise the first that waiting cannot mend decides, or
    /// else the first that does not hold.
    pub(super) fn on(status: &Status, kinds: &[ConditionType]) -> Self {
        let conditions = status.conditions.iter().filter(|each| kinds.contains(&each.kind));
        // A late node stands in nothing's way.
        let problems = conditions.filter_map(Condition::problem);
        let problems = problems.filter(|problem| problem.reason != Reason::Overdue);
        let verdicts = problems.map(|problem| Self::of(problem, status));
        verdicts.min_by_key(|verdict| !matches!(verdict, Self::Stuck(_))).unwrap_or(Self::Done)
    }

    fn of(problem: Problem, status: &Status) -> Self {
        let first_signature = if signer(status).is_some() { None } else { standby_due(status) };
        match problem.reason {
            reason if reason.may_be_propagation() => Self::Waiting(problem),
            Reason::Pending if let Some(at) = first_signature => Self::Until(at, problem),
            reason if reason.is_transient() => Self::Waiting(problem),
            Reason::NoKeys | Reason::NoManifest | Reason::Suspended => {
                Self::Stuck(Error::not_ready(problem))
            }
            _ => Self::Stuck(problem.into()),
        }
    }
}

/// A KMS issuer's signing key. One that it has imported is current too, but has a source.
pub(super) fn signer(status: &Status) -> Option<&Fingerprint> {
    let mut keys = status.keys.iter();
    let signer = keys.find(|key| key.state == KeyState::Current && key.sources.is_empty());
    signer.map(|key| &key.fingerprint)
}

/// When the standby key starts to sign.
pub(super) fn standby_due(status: &Status) -> Option<Timestamp> {
    let standby = status.keys.iter().filter(|key| key.state == KeyState::Next);
    standby.filter_map(|key| key.changes_at).min()
}

/// Follows an issuer's status until it has accepted `receipts`, and `judge` is content with it.
/// `limit` counts from the last progress.
pub(super) async fn until(
    issuer: &Issuer<'_>,
    receipts: &[Receipt],
    limit: Period,
    judge: impl Fn(&Status) -> Verdict,
) -> Result<Status> {
    let hint = "follow it with `keywell status`, or look at their logs";
    let mut awaited = Problem::new(Reason::Pending, "waiting for the functions", hint);
    let _waiting = Waiting::start(issuer.progress, &awaited.message);
    let mut runner = Runner::new();
    let headway = Cell::new(Headway::new(Instant::now()));
    let follow = async {
        let (mut pause, mut was_stuck, mut private_since) = (FIRST_PAUSE, false, None);
        loop {
            let status = outlast(issuer.stack.status(issuer.name).await, &mut awaited)?;
            if let Some(status) = status.as_ref().filter(|it| it.progress != headway.get().tally) {
                headway.update(|it| it.after(status.progress, Instant::now()));
                runner.hold_off(status.progress.is_some());
                status.progress.into_iter().for_each(|tally| issuer.progress.advanced(tally));
            }
            let Headway { tally, at, .. } = headway.get();
            let deadline = limit.after(Timestamp::now() - at.elapsed());
            if let Some(status) = status.filter(|status| receipts.iter().all(|r| r.is_in(status))) {
                if let Some(refusal) = receipts.iter().find_map(|each| each.refusal(&status)) {
                    return Err(refusal.into());
                }
                match judge(&status) {
                    Verdict::Done => return Ok(status),
                    // The run that is looking has yet to say whether that still holds.
                    Verdict::Stuck(error)
                        if status.progress.is_some_and(|it| it.reading_for.is_some()) =>
                    {
                        awaited = error.problem;
                    }
                    Verdict::Stuck(error) if was_stuck => return Err(error),
                    Verdict::Stuck(_) => {
                        was_stuck = true;
                        runner.run(issuer, tally).await?;
                        continue;
                    }
                    Verdict::Until(at, problem) if at > deadline => {
                        return Err(Error::not_ready(problem));
                    }
                    Verdict::Until(at, problem) => {
                        runner.run_by(at);
                        awaited = problem;
                    }
                    Verdict::Waiting(problem) => awaited = problem,
                }
                issuer.progress.waiting(Some(&awaited.message));
                if awaited.reason != Reason::NotPublic {
                    private_since = None;
                } else if private_since.get_or_insert_with(Instant::now).elapsed() > POLICY_DELAY {
                    return Err(Error::not_ready(awaited.clone()));
                }
            } else if runner.is_due() {
                for receipt in receipts {
                    if let Some(loss) = outlast(receipt.loss(issuer).await, &mut awaited)? {
                        return Err(loss.into());
                    }
                }
            }
            if runner.is_due() {
                runner.run(issuer, tally).await?;
                pause = FIRST_PAUSE;
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 5 / 4);
        }
    };
    let standstill = async {
        let end = || headway.get().at + Duration::from(limit);
        while Instant::now() < end() {
            sleep_until(end()).await;
        }
    };
    tokio::select! {
        outcome = follow => outcome,
        () = standstill => Err(Error::not_ready(match headway.get().tally {
            Some(tally) => awaited.about(format_args!("no progress for {limit} ({tally})")),
            None => awaited.about(format_args!("after {limit}")),
        })),
    }
}

/// A read that fails for the moment has found nothing, and becomes what is waited for.
fn outlast<T>(read: Result<Option<T>, Problem>, awaited: &mut Problem) -> Result<Option<T>> {
    match read {
        Err(problem) if problem.reason.is_transient() => {
            *awaited = problem;
            Ok(None)
        }
        read => Ok(read?),
    }
}

/// How far the functions are with a long job.
#[derive(Clone, Copy)]
struct Headway {
    /// As the status last told it.
    tally: Option<Tally>,
    furthest: Option<(usize, Option<Period>)>,
    /// When they last came further.
    at: Instant,
}

impl Headway {
    fn new(now: Instant) -> Self {
        Self { tally: None, furthest: None, at: now }
    }

    /// A run that starts its reading over has not come any further.
    fn after(self, tally: Option<Tally>, now: Instant) -> Self {
        let reached = tally.map(|it| (it.done, it.reading_for));
        if reached.is_none() || reached > self.furthest {
            Self { tally, furthest: reached, at: now }
        } else {
            Self { tally, ..self }
        }
    }
}

/// Invokes the stages, for the steps that would otherwise wait for the next sweep.
struct Runner {
    patience: Duration,
    last_run: Timestamp,
    next_run: Timestamp,
    /// How many runs in a row have failed.
    failures: u32,
}

impl Runner {
    fn new() -> Self {
        let now = Timestamp::now();
        Self { patience: PATIENCE, last_run: now, next_run: now + PATIENCE, failures: 0 }
    }

    /// Functions that are at work need no push.
    fn hold_off(&mut self, are_at_work: bool) {
        self.next_run = Timestamp::now() + if are_at_work { LONGEST_PATIENCE } else { PATIENCE };
    }

    fn is_due(&self) -> bool {
        Timestamp::now() >= self.next_run
    }

    /// Makes sure of one run soon after `at`.
    fn run_by(&mut self, at: Timestamp) {
        if at > self.last_run {
            self.next_run = self.next_run.min(at);
        }
    }

    /// Fails only on a function that keeps failing. A user who may upload but not invoke is still
    /// served, by events and sweeps.
    async fn run(&mut self, issuer: &Issuer<'_>, known: Option<Tally>) -> Result<()> {
        self.last_run = Timestamp::now();
        // The run may be the one that takes up a long job. It goes on without its caller.
        let at_work = async {
            loop {
                sleep(LONGEST_PAUSE).await;
                let progress = issuer.any_status().await.and_then(|it| it.progress);
                if progress.is_some() && progress != known {
                    break;
                }
            }
        };
        let outcome = tokio::select! {
            outcome = issuer.reconcile() => outcome,
            () = at_work => Ok(()),
        };
        self.failures = if outcome.is_ok() { 0 } else { self.failures + 1 };
        match (outcome, self.failures) {
            (Err(problem), 1) => issuer.progress.warn(&problem.message),
            (Err(problem), 3..) if problem.reason == Reason::Refused => return Err(problem.into()),
            _ => {}
        }
        self.patience = LONGEST_PATIENCE.min(self.patience * 3 / 2);
        self.next_run = Timestamp::now() + self.patience;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorKind;
    use crate::samples;

    #[test]
    fn runs_that_only_read_again_make_no_headway() {
        let start = Instant::now();
        let (mut headway, mut further) = (Headway::new(start), Vec::new());
        let told =
            [(0, Some(5)), (0, Some(10)), (0, Some(5)), (0, Some(10)), (3, None), (3, Some(5))];
        for (second, (done, reading)) in (1..).zip(told) {
            let tally = Tally { done, total: 9, reading_for: reading.map(Period::from_secs) };
            headway = headway.after(Some(tally), start + Duration::from_secs(second));
            further.push((headway.at - start).as_secs());
        }
        assert_eq!(further, [1, 2, 2, 2, 5, 6]);
    }

    #[test]
    fn a_wait_goes_on_only_while_time_can_help() {
        for (reason, expected) in [
            ("Unavailable", None),
            ("NotPublic", None),
            ("NoKeys", Some(ErrorKind::NotReady)),
            ("TagOwnersMissing", Some(ErrorKind::Failed)),
            ("FromALaterRelease", Some(ErrorKind::Failed)),
        ] {
            let mut status = samples::troubled();
            status.conditions[3].reason = reason.to_owned();
            assert_eq!(Verdict::on(&status, &[ConditionType::Published]), Verdict::Done);
            let kind = match Verdict::on(&status, &[ConditionType::Registered]) {
                Verdict::Waiting(_) => None,
                Verdict::Stuck(error) => Some(error.kind),
                other => panic!("{reason}: {other:?}"),
            };
            assert_eq!(kind, expected, "{reason}");
        }
    }
}
