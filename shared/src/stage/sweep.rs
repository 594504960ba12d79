//! Running a stage over many issuers.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::{StreamExt, future, stream};
use jiff::Timestamp;
use keywell_model::stack::StageName;
use keywell_model::state::Versioned;
use keywell_model::{Name, Problem, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::{Health, Occasion, Outcome, Stage, attend};
use crate::io::bucket::Position;
use crate::io::store::{Control, Stored};

/// Bounds memory, and the rate at which a sweep calls any one service.
const ISSUERS_AT_ONCE: usize = 8;

/// A function's reply.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    pub issuers: usize,
    pub changed: usize,
    pub busy: usize,
    pub failed: usize,
    pub not_ready: usize,
    /// Left for the next sweep, for want of time.
    pub skipped: usize,
    /// Whether some issuer met a fault that may have passed.
    #[serde(skip)]
    pub faltered: bool,
    #[serde(skip)]
    problems: Vec<Problem>,
    #[serde(skip)]
    failed_issuers: Vec<Name>,
    /// The first issuer, in the order of the visit, that the deadline left undone.
    #[serde(skip)]
    first_undone: Option<usize>,
}

/// A sweep that has been through its issuers.
pub(crate) struct Sweep {
    pub summary: Summary,
    /// Whether Lambda is retrying the event of the last one.
    pub is_retry: bool,
    pub bookmark: Option<Bookmark>,
}

/// How far a pass over object versions has come, which may take several sweeps.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Bookmark {
    /// Older versions are done.
    pub since: Timestamp,
    /// What `since` becomes at the end of the pass under way.
    pub next_since: Option<Timestamp>,
    pub after: Option<Position>,
    /// The ID of a large version that is partly done, and how many of its bytes are.
    pub within: Option<(String, u64)>,
    /// The IDs and dates of large versions that are done, for as long as `since` cannot tell.
    pub large: BTreeMap<String, Timestamp>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SweepRecord {
    format: u32,
    finished_at: Timestamp,
    /// The next sweep starts here, so that none is left out twice.
    resume_at: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bookmark: Option<Bookmark>,
    /// Since when every sweep has failed for each of these issuers. Their statuses cannot say so.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    failing: BTreeMap<Name, Timestamp>,
    #[serde(flatten)]
    summary: Summary,
}

impl Versioned for SweepRecord {}

pub(super) async fn run<S: Stage>(
    stage: &S,
    event_id: Option<String>,
    deadline: Instant,
) -> Result<Summary> {
    let key = S::NAME.sweep_key();
    let (mut issuers, stored) =
        tokio::try_join!(stage.issuers(), stage.env().control.salvage::<SweepRecord>(&key))?;
    if stored.is_none() {
        issuers.extend(stage.forgotten_issuers().await?);
    }
    let last = stored.as_ref().and_then(|stored| stored.value.as_ref());
    let resume_at = last.and_then(|last| last.resume_at.as_ref());
    let mut issuers = Vec::from_iter(issuers);
    let start = issuers.partition_point(|issuer| Some(issuer) < resume_at);
    issuers.rotate_left(start);

    let mut sweep = Sweep {
        summary: visit(stage, &issuers, Occasion::Sweep, deadline).await,
        is_retry: event_id.is_some() && last.is_some_and(|last| last.event_id == event_id),
        bookmark: last.and_then(|last| last.bookmark.clone()),
    };
    if let Ok(Err(problem)) = timeout_at(deadline, Box::pin(stage.after_sweep(&mut sweep))).await {
        tracing::error!(reason = %problem.reason, %problem, hint = problem.hint, "upkeep failed");
        if !problem.reason.is_transient() {
            sweep.summary.problems.push(problem);
        }
    }
    let Sweep { summary, bookmark, .. } = sweep;
    let now = stage.env().now();
    let since =
        |issuer: &Name| last.and_then(|last| last.failing.get(issuer).copied()).unwrap_or(now);
    let record = SweepRecord {
        format: SweepRecord::FORMAT,
        finished_at: now,
        failing: summary
            .failed_issuers
            .iter()
            .map(|issuer| (issuer.clone(), since(issuer)))
            .collect(),
        resume_at: summary.first_undone.and_then(|index| issuers.get(index)).cloned(),
        event_id,
        bookmark,
        summary,
    };
    match stage.env().control.write_at(&key, &record, Stored::expect(stored.as_ref())).await {
        // Of two sweeps at once, either's record will do.
        Err(problem) if problem.reason != Reason::Conflict => Err(problem),
        _ => Ok(record.summary),
    }
}

/// Reconciles `issuers` in order, until time runs short.
pub(super) async fn visit<S: Stage>(
    stage: &S,
    issuers: &[Name],
    occasion: Occasion,
    deadline: Instant,
) -> Summary {
    // The last quarter is for those under way, so that they are rarely cut off.
    let last_start = deadline - deadline.saturating_duration_since(Instant::now()) / 4;
    let one = async |(index, issuer): (usize, &Name)| {
        let work =
            attend(stage, issuer, occasion).instrument(tracing::info_span!("reconcile", %issuer));
        (index, timeout_at(deadline, Box::pin(work)).await)
    };
    let started = stream::iter(issuers)
        .enumerate()
        .take_while(|_| future::ready(Instant::now() < last_start));
    let mut outcomes = pin!(started.map(one).buffer_unordered(ISSUERS_AT_ONCE));
    let mut summary =
        Summary { issuers: issuers.len(), skipped: issuers.len(), ..Summary::default() };
    let mut undone = Vec::new();
    while let Some((index, outcome)) = outcomes.next().await {
        // The first few had the whole time. Going back to one that is stuck would starve the rest.
        if outcome.is_err() && index >= ISSUERS_AT_ONCE {
            undone.push(index);
        }
        let outcome = outcome.unwrap_or_else(|_| Err(out_of_time()));
        summary.failed_issuers.extend(outcome.is_err().then(|| issuers[index].clone()));
        summary.count(outcome.map_err(|problem| problem.about(&issuers[index])));
    }
    if summary.skipped > 0 {
        undone.push(issuers.len() - summary.skipped);
    }
    summary.first_undone = undone.into_iter().min();
    tracing::info!(
        stage = %S::NAME,
        summary.issuers,
        summary.changed,
        summary.failed,
        summary.skipped,
        "run finished"
    );
    summary
}

/// When `stage` last finished a sweep.
pub(super) async fn last_finished(control: &Control, stage: StageName) -> Option<Timestamp> {
    let record: Stored<SweepRecord> = control.read_at(&stage.sweep_key()).await.ok()??;
    Some(record.value.finished_at)
}

impl Summary {
    /// A failure is an error, so that Lambda retries the event and at last raises the alarm.
    pub(super) fn into_reply(mut self) -> Result<Value> {
        Problem::fail_on_any(self.problems.drain(..))?;
        Ok(json!(self))
    }

    fn count(&mut self, outcome: Result<Outcome>) {
        self.skipped -= 1;
        match outcome {
            Ok(Outcome::Busy) => self.busy += 1,
            Ok(outcome @ (Outcome::Changed(health) | Outcome::Unchanged(health))) => {
                self.changed += usize::from(matches!(outcome, Outcome::Changed(_)));
                self.not_ready += usize::from(health != Health::Fine);
                self.faltered |= health == Health::Faltering;
            }
            Err(problem) => {
                tracing::error!(reason = %problem.reason, %problem, hint = problem.hint, "an issuer failed");
                self.failed += 1;
                self.problems.push(problem);
            }
        }
    }
}

fn out_of_time() -> Problem {
    let hint = "the next run goes on from here";
    Problem::new(Reason::Unavailable, "the function ran out of time", hint)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_format_1_record_opens_whole() {
        let stored = include_bytes!("../../tests/format-1/sweep.json");
        keywell_model::testing::assert_opens_whole::<super::SweepRecord>(stored);
    }
}
