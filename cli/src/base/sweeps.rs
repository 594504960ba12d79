//! When each stage last went through the issuers, and whether that is too long ago.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keywell_model::stack::StageName;
use keywell_model::text::join;
use keywell_model::{Name, Period, Problem, Reason, Result};
use serde::Deserialize;

use super::words::{count, moment, relative};

/// How many sweeps in a row have to be missing.
const MISSED: u64 = 3;
const SEE_LOG: &str = "the function's log says why";

#[derive(Debug, Clone)]
pub struct Sweeps {
    /// `None` for a stage that has finished none.
    pub last: Vec<(StageName, Result<Option<Sweep>>)>,
    pub schedule: Schedule,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sweep {
    pub finished_at: Timestamp,
    /// Since when every sweep has failed for each of these issuers.
    #[serde(default)]
    pub failing: BTreeMap<Name, Timestamp>,
    /// How many issuers it had no time for.
    #[serde(default)]
    pub skipped: usize,
}

#[derive(Debug, Clone)]
pub struct Schedule {
    pub since: Timestamp,
    /// The longest pause between sweeps that is no fault.
    pub patience: Period,
}

impl Schedule {
    /// Only the alarms' window tells how often a `cron(...)` is meant to fire.
    pub fn new(since: Timestamp, expression: &str, alarm_seconds: u64) -> Self {
        let rate = expression.strip_prefix("rate(").and_then(|rest| {
            let (number, unit) = rest.split_once(' ')?;
            format!("{number}{}", unit.trim().chars().next()?).parse::<Period>().ok()
        });
        let seconds =
            alarm_seconds.max(rate.map_or(0, |rate| rate.as_secs().saturating_mul(MISSED)));
        Self { since, patience: Period::from_secs(seconds) }
    }
}

impl Sweeps {
    /// `rotate 5m ago, publish 5m ago, register not yet`.
    pub fn describe(&self, now: Timestamp) -> String {
        join(self.last.iter().map(|(stage, last)| match last {
            Ok(Some(sweep)) => format!("{stage} {}", relative(sweep.finished_at, now)),
            Ok(None) => format!("{stage} not yet"),
            Err(_) => format!("{stage} not known"),
        }))
    }

    pub fn stopped(&self, now: Timestamp) -> Option<Problem> {
        let Schedule { since, patience } = self.schedule;
        let late = self.last.iter().filter_map(|(stage, last)| match last.as_ref().ok()? {
            Some(Sweep { finished_at, .. }) => (patience.after(*finished_at) < now)
                .then(|| format!("{stage} last finished one {}", relative(*finished_at, now))),
            None => (patience.after(since) < now).then(|| format!("{stage} has finished none")),
        });
        let late = join(late);
        (!late.is_empty()).then(|| {
            Problem::new(
                Reason::Unavailable,
                format!(
                    "sweeps have stopped, so keys do not move on and no status is current: {late}"
                ),
                "check that the functions' schedules are enabled, and read their logs",
            )
        })
    }

    /// Why nothing is known of how an issuer stands today.
    pub fn neglect(&self, issuer: &Name, now: Timestamp) -> Option<Problem> {
        let failing = self.finished().filter_map(|(stage, sweep)| {
            let since = sweep
                .failing
                .get(issuer)
                .filter(|&&since| self.schedule.patience.after(since) < now)?;
            let message =
                format!("every sweep of {stage} has failed for it since {}", moment(*since));
            Some(Problem::new(Reason::Unavailable, message, SEE_LOG))
        });
        self.stopped(now).or(Problem::merge(failing))
    }

    /// Why a status may be older than the last sweep.
    pub fn doubts(&self) -> Option<Problem> {
        let unread = self.last.iter().filter_map(|(_, last)| last.clone().err());
        let unread = unread.map(|problem| problem.about("not checked whether sweeps run"));
        Problem::merge(unread.chain(self.finished().filter_map(|(stage, sweep)| {
            let missed = sweep.failing.len().saturating_add(sweep.skipped);
            let message = format!(
                "the last sweep of {stage} did not get through {}",
                count(missed, "issuer")
            );
            (missed > 0).then(|| Problem::new(Reason::Unavailable, message, SEE_LOG))
        })))
    }

    fn finished(&self) -> impl Iterator<Item = (StageName, &Sweep)> {
        self.last.iter().filter_map(|(stage, last)| Some((*stage, last.as_ref().ok()?.as_ref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweeps_have_stopped_once_three_are_missed() {
        let at = |hours: i64| Timestamp::from_second(hours * 3600).unwrap();
        for (expression, finished, now, has_stopped) in [
            ("rate(1 day)", Some(10), 82, false),
            ("rate(1 day)", Some(10), 83, true),
            ("rate(2 hours)", None, 6, false),
            ("rate(2 hours)", None, 7, true),
            ("rate(1 minute)", Some(10), 11, false),
            ("cron(0/15 * * * ? *)", Some(10), 12, true),
        ] {
            let last = finished.map(|hours| Sweep { finished_at: at(hours), ..Sweep::default() });
            let schedule = Schedule::new(at(0), expression, 3600);
            let sweeps = Sweeps { last: vec![(StageName::Rotate, Ok(last))], schedule };
            assert_eq!(sweeps.stopped(at(now)).is_some(), has_stopped, "{expression} {now}");
        }
    }
}
