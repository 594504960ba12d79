//! The time that waits are counted in. Setting the machine's clock does not move it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long the machine is known to have run. Only differences mean anything.
pub(super) type Age = Duration;

/// As the kernel counts it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Uptime {
    pub boot: String,
    pub elapsed: Duration,
}

/// It never runs fast: what passed between its last reading and a boot is not counted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Clock {
    pub now: Age,
    last: Uptime,
}

impl Clock {
    pub(super) fn advance(&mut self, uptime: Uptime) {
        let counted =
            if uptime.boot == self.last.boot { self.last.elapsed } else { Duration::ZERO };
        self.now = self.now.saturating_add(uptime.elapsed.saturating_sub(counted));
        self.last = uptime;
    }

    pub(super) fn after(&self, wait: impl Into<Duration>) -> Age {
        self.now.saturating_add(wait.into())
    }

    /// What is left of a wait that began at `since`.
    pub(super) fn left(&self, since: Age, wait: impl Into<Duration>) -> Option<Duration> {
        Some(since.saturating_add(wait.into()).saturating_sub(self.now)).filter(|it| !it.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_goes_on_over_a_reboot_and_never_back() {
        let mut clock = Clock::default();
        let read =
            [("a", 100), ("a", 160), ("b", 30), ("b", 10), ("b", 15)].map(|(boot, seconds)| {
                clock.advance(Uptime { boot: boot.into(), elapsed: Duration::from_secs(seconds) });
                clock.now.as_secs()
            });
        assert_eq!(read, [100, 160, 190, 190, 195]);
    }
}
