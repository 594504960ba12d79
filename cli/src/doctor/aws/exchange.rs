//! A real exchange at STS, which allows for a role that IAM is still propagating.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keywell_model::{Reason, Result};
use keywell_shared::party::aws::AwsOutputs;
use keywell_shared::party::{Caller, Kind, Verdict};
use serde_json::json;

use crate::doctor::check::{Check, Outcome};

/// IAM states no bound. A new role has been seen to be refused for about 11 seconds.
const PROPAGATION: SignedDuration = SignedDuration::from_secs(120);
const PAUSES: [u64; 3] = [2, 4, 8];

/// `created` is the role's birth, given only if everything else says that it should work.
pub(super) async fn attempt(
    caller: &Caller<'_>,
    role_arn: String,
    created: Option<Timestamp>,
) -> Check {
    let outputs = json!(AwsOutputs { role_arn, audience: String::new() });
    let outputs = serde_json::from_value(outputs).unwrap_or_default();
    let mut pauses = PAUSES.into_iter();
    loop {
        let answer = Kind::Aws.exchange(caller, &outputs).await;
        let check = judge(answer, created.map(|created| Timestamp::now().duration_since(created)));
        match (check.outcome, pauses.next()) {
            (Outcome::Wait, Some(seconds)) => {
                tokio::time::sleep(Duration::from_secs(seconds)).await
            }
            _ => return check,
        }
    }
}

fn judge(answer: Result<Verdict>, age: Option<SignedDuration>) -> Check {
    let is_denied = matches!(&answer, Ok(Verdict::Refused(it)) if it.reason == Reason::Denied);
    let check = Check::of_exchange(answer);
    match age {
        Some(age) if is_denied && age < PROPAGATION => {
            let age = age.as_secs().max(0);
            let message =
                format!("the role is only {age}s old, and is still propagating through IAM");
            Check::new(Outcome::Wait, &check.name, message, "try again in a minute")
        }
        Some(_) if is_denied => {
            let hint = "nothing that was checked explains it: allow a minute if the trust policy has just changed, \
                        then look at any warning above, and for a resource control policy in the organization";
            Check { hint: hint.to_owned(), ..check }
        }
        _ => check,
    }
}

#[cfg(test)]
mod tests {
    use keywell_model::Problem;

    use super::*;

    #[test]
    fn a_denial_is_propagation_only_for_a_bounded_time() {
        let outcome =
            |why, age| judge(Ok(Verdict::Refused(Problem::new(why, "", ""))), age).outcome;
        let young = Some(PROPAGATION - SignedDuration::from_secs(1));
        assert_eq!(outcome(Reason::Denied, young), Outcome::Wait);
        assert_eq!(outcome(Reason::Denied, Some(PROPAGATION)), Outcome::Fail);
        assert_eq!(outcome(Reason::Denied, None), Outcome::Fail);
        assert_eq!(outcome(Reason::Refused, young), Outcome::Fail);
    }
}
