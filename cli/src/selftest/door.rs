//! One party, as the throwaway identity's workload meets it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keywell_model::event::Access;
use keywell_model::{Name, Problem, Reason};
use keywell_shared::party::{Caller, Kind, Verdict};
use secrecy::SecretString;
use tokio::time::{Instant, sleep};

use super::Surroundings;
use crate::base::{Error, Result};
use crate::client::Stack;
use crate::doctor::{Check, Outcome};

const PAUSE: Duration = Duration::from_secs(2);
/// A little over the issuer's `cacheFor`.
const LONGEST_LAG: Duration = Duration::from_secs(90);

pub(super) struct Door {
    pub connection: Name,
    pub party: Kind,
    access: Access,
    /// Empty until the identity is registered.
    pub outputs: BTreeMap<String, String>,
}

/// What a party should make of a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Expected {
    Taken,
    /// From the first try on.
    Refused,
    /// Once its removal has propagated.
    Closed,
    /// Once it has fetched the keys again, and STS does not say when that is.
    Forgotten,
}

impl Door {
    /// At the stack's own account, and at these connections.
    pub(super) async fn locate(stack: &Stack, connections: &[Name]) -> Result<Vec<Self>> {
        let mut doors = Vec::new();
        for connection in BTreeSet::from_iter(connections.iter().cloned().chain([Kind::Aws.name()]))
        {
            let access = stack.check(&connection).await?.map_err(|it| it.about(&connection))?;
            let party = access.party.parse().map_err(|_| {
                let message = format!("this CLI does not know the party of `{connection}`");
                Error::failed(
                    Reason::InvalidStack,
                    message,
                    "use the CLI of the stack's own release",
                )
            })?;
            doors.push(Self { connection, party, access, outputs: BTreeMap::new() });
        }
        Ok(doors)
    }

    /// Tries for as long as time may change the answer. `token` makes one for an audience.
    pub(super) async fn knock(
        &self,
        Surroundings { http, sdk, timeout, .. }: Surroundings<'_>,
        name: &str,
        token: &impl Fn(&str) -> Result<SecretString, Problem>,
        expected: Expected,
    ) -> Check {
        let Some(audience) = self.outputs.get("audience").filter(|_| self.party.info().federates)
        else {
            return Check::skip(name, format_args!("{} takes no tokens", self.party), "")
                .within(&self.connection);
        };
        let patience = if expected == Expected::Taken {
            timeout.into()
        } else {
            LONGEST_LAG.min(timeout.into())
        };
        let deadline = Instant::now() + patience;
        let exchange = async || {
            let caller = Caller { http, sdk, access: &self.access, token: &token(audience)? };
            self.party.exchange(&caller, &self.outputs).await
        };
        loop {
            let (check, may_change) = judge(name, expected, exchange().await);
            if !may_change || Instant::now() >= deadline {
                return check.within(&self.connection);
            }
            sleep(PAUSE).await;
        }
    }
}

/// The check, and whether a later try may do better. An outage is no refusal.
fn judge(name: &str, expected: Expected, answer: Result<Verdict, Problem>) -> (Check, bool) {
    let refusal = match answer {
        Ok(Verdict::Refused(problem)) if !problem.reason.is_transient() => Some(problem),
        Ok(Verdict::Refused(problem)) | Err(problem) => {
            return (Check::of_problem(Outcome::Fail, name, &problem.about("no verdict")), true);
        }
        Ok(Verdict::Accepted(_) | Verdict::LeftOpen(_)) => None,
    };
    let (taken, report) =
        ("the token is taken", "trust no workload to this party, and report this");
    match (expected, refusal) {
        (Expected::Taken, None) => (Check::pass(name, taken), false),
        (Expected::Taken, Some(problem)) => {
            (Check::of_problem(Outcome::Fail, name, &problem), true)
        }
        (_, Some(_)) => (Check::pass(name, "the token is refused"), false),
        (Expected::Refused, None) => {
            (Check::fail(name, "an intruder's token is taken", report), false)
        }
        (Expected::Closed, None) => (Check::fail(name, "the token is still taken", report), true),
        (Expected::Forgotten, None) => {
            let hint =
                "the party has the old keys cached, so after a leak run `keywell suspend` too";
            (Check::warn(name, "the token is still taken", hint), true)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_verdict_counts_as_a_refusal() {
        let refusal = |reason| Ok(Verdict::Refused(Problem::new(reason, "no", "")));
        let outcome = |expected, answer| judge("it", expected, answer).0.outcome;
        for expected in [Expected::Refused, Expected::Closed, Expected::Forgotten] {
            assert_eq!(outcome(expected, refusal(Reason::Denied)), Outcome::Pass);
            assert_eq!(outcome(expected, refusal(Reason::Unavailable)), Outcome::Fail);
            assert_ne!(outcome(expected, Ok(Verdict::Accepted("in"))), Outcome::Pass);
        }
        assert!(!judge("it", Expected::Refused, Ok(Verdict::Accepted("in"))).1);
    }
}
