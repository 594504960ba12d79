//! What `init` was told.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::Offset;
use keywell_model::{Name, Period};
use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::distribution::Distribution;
use crate::client::SignIn;

pub(super) const HOUR: Period = Period::from_secs(3600);
pub(super) const DAY: Period = Period::from_secs(24 * 3600);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Settings {
    pub issuer: Name,
    /// Also the name of its source.
    pub name: String,
    pub distribution: Distribution,
    pub server: String,
    pub kubeconfig: PathBuf,
    pub rotate_every: Period,
    pub publish_ahead: Period,
    /// The cap on requested tokens.
    pub token_life: Period,
    /// The server had no cap before, so the way back takes it off.
    pub owns_cap: bool,
    /// The user's word on the tokens from before the cap, which nothing can observe.
    pub old_tokens_last: Option<Period>,
    pub window: Window,
    pub restart_timeout: Period,
    pub stack: String,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub sign_in: Option<SignIn>,
}

impl Settings {
    /// How long a rotation may take once it is due, before the issuer's status says so.
    pub(super) fn grace(&self) -> Duration {
        // Moving in takes two restarts, and a window may leave room for one a day.
        let windows =
            if self.window == Window::Any { HOUR.into() } else { Duration::from(DAY) * 3 };
        Duration::from(self.rotate_every) / 20 + Duration::from(self.publish_ahead) + windows
    }
}

/// The time of day, in UTC, at which a routine restart may begin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub enum Window {
    Any,
    Between(Time, Time),
}

impl Window {
    /// Several runs of the timer, so that each node gets its turn.
    const SHORTEST_MINUTES: i64 = 30;

    pub(super) fn is_open(self, now: Timestamp) -> bool {
        let now = Offset::UTC.to_datetime(now).time();
        match self {
            Self::Any => true,
            Self::Between(from, to) => minutes(from, now) < minutes(from, to),
        }
    }
}

/// Across midnight, if need be.
fn minutes(from: Time, to: Time) -> i64 {
    from.duration_until(to).as_secs().rem_euclid(24 * 3600) / 60
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("any") {
            return Ok(Self::Any);
        }
        let time = |text: &str| Time::strptime("%H:%M", text.trim().replace("24:00", "0:00")).ok();
        let ends = text.split_once(['-', '–']).and_then(|(from, to)| time(from).zip(time(to)));
        let (from, to) = ends.ok_or("write it like 02:00-04:00, in UTC, or as `any`")?;
        if minutes(from, to) < Self::SHORTEST_MINUTES {
            return Err(format!(
                "leave at least {} minutes, or write `any`",
                Self::SHORTEST_MINUTES
            ));
        }
        Ok(Self::Between(from, to))
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => f.write_str("any"),
            Self::Between(from, to) => write!(f, "{}-{}", from.strftime("%R"), to.strftime("%R")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_may_span_midnight() {
        let window: Window = "23:30 - 1:00".parse().unwrap();
        assert_eq!(window.to_string(), "23:30-01:00");
        let is_open = |time| window.is_open(format!("2030-01-01T{time}Z").parse().unwrap());
        let times = ["23:29:59", "23:30:00", "00:59:59", "01:00:00", "12:00:00"];
        assert_eq!(times.map(is_open), [false, true, true, false, false]);
        for refused in ["02:00-02:10", "02:00-02:00", "2-4", "2:00pm-4:00pm", "02:00-25:00", ""] {
            assert!(refused.parse::<Window>().is_err(), "{refused}");
        }
    }
}
