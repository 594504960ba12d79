//! Lengths of time, as manifests and flags write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use schemars::JsonSchema;
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::text::one_line;
use crate::{Problem, Reason};

const DAY: u64 = 24 * 3600;
const LONGEST: Period = Period(3653 * DAY);

/// A whole number of seconds. A day is 24 hours.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    SerializeDisplay,
    DeserializeFromStr,
    JsonSchema,
)]
#[schemars(with = "String", description = "", extend("examples" = ["90s", "15m", "1h30m", "30d"]))]
pub struct Period(u64);

impl Period {
    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds)
    }

    pub const fn as_secs(self) -> u64 {
        self.0
    }

    /// The moment that lies this long after `start`.
    pub fn after(self, start: Timestamp) -> Timestamp {
        start.checked_add(Duration::from(self)).unwrap_or(Timestamp::MAX)
    }
}

impl From<Period> for Duration {
    fn from(period: Period) -> Self {
        Self::from_secs(period.0)
    }
}

impl FromStr for Period {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let refuse = |cause: &str, hint: &str| {
            Problem::new(Reason::InvalidInput, format!("`{}` {cause}", one_line(text, 40)), hint)
        };
        let usual = "write it like 90s, 15m, 1h30m or 30d";
        let spelling = text.split_whitespace().filter(|&word| word != "and");
        let spelling = spelling.collect::<Vec<_>>().join(" ");
        let is_iso = spelling.starts_with(['P', 'p']);

        if !spelling.is_empty() && spelling.chars().all(|c| c.is_ascii_digit() || c == '.') {
            return Err(refuse("has no unit", usual));
        }
        if !is_iso && spelling.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err(refuse("could mean minutes or months", "write m for minutes, or use days"));
        }
        if may_group_thousands(&spelling) {
            return Err(refuse("could hold a fraction or thousands", "write whole numbers only"));
        }
        let span: Span =
            spelling.to_lowercase().parse().map_err(|_| refuse("is not a duration", usual))?;
        if span.get_years() != 0 || span.get_months() != 0 {
            let cause = "counts in months or years, whose length varies";
            return Err(refuse(cause, "use days, such as 30d or 365d"));
        }
        let length =
            span.to_duration(SpanRelativeTo::days_are_24_hours()).unwrap_or(SignedDuration::MAX);
        if span.is_negative() {
            return Err(refuse("is negative", usual));
        }
        let period = Self(length.as_secs().unsigned_abs());
        if period > LONGEST {
            return Err(refuse("is longer than ten years", "use a shorter duration"));
        }
        if length.subsec_nanos() != 0 {
            return Err(refuse("is not a whole number of seconds", usual));
        }
        Ok(period)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(all) = *self;
        let parts =
            [(all / DAY, 'd'), (all / 3600 % 24, 'h'), (all / 60 % 60, 'm'), (all % 60, 's')];
        let parts = parts.into_iter().filter(|&(count, _)| count > 0);
        let text: String = parts.map(|(count, unit)| format!("{count}{unit}")).collect();
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

/// `1,800s` is 1.8 seconds in one country and half an hour in another.
fn may_group_thousands(text: &str) -> bool {
    let digits_after = |part: &str| part.bytes().take_while(u8::is_ascii_digit).count();
    text.split([',', '.']).skip(1).any(|part| digits_after(part) == 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_agree() {
        for text in [
            "90m",
            "1h30m",
            "1h 30m",
            "1.5h",
            "1,5h",
            "5400s",
            "1h30m0s",
            "90 Minutes",
            " 90\u{a0}min ",
            "1 hour and 30 minutes",
            "1 hour, 30 minutes",
            "PT1H30M",
            "01:30:00",
        ] {
            assert_eq!(text.parse(), Ok(Period(5400)), "{text}");
        }
        for text in ["2w", "14d", "14 days", "P14D", "336H"] {
            assert_eq!(text.parse(), Ok(Period(14 * DAY)), "{text}");
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        for (text, cause) in [
            ("300", "no unit"),
            ("5M", "minutes or months"),
            ("1,800s", "thousands"),
            ("1mo", "length varies"),
            ("P1M", "length varies"),
            ("1y", "length varies"),
            ("-5m", "negative"),
            ("1500ms", "whole number"),
            ("3654d", "ten years"),
            ("1h30", "not a duration"),
            ("", "not a duration"),
        ] {
            let problem = text.parse::<Period>().unwrap_err();
            assert!(problem.message.contains(cause), "{text}: {problem}");
        }
    }

    #[test]
    fn what_is_displayed_reads_back() {
        for (seconds, text) in [(0, "0s"), (90, "1m30s"), (2 * DAY, "2d"), (DAY + 1, "1d1s")] {
            assert_eq!(Period(seconds).to_string(), text);
            assert_eq!(text.parse(), Ok(Period(seconds)));
        }
    }
}
