//! A real `AssumeRoleWithWebIdentity`. The credentials that it returns are dropped unread.

use std::time::Duration;

use aws_config::SdkConfig;
use aws_sdk_sts::error::ProvideErrorMetadata;
use jiff::{SignedDuration, Timestamp};
use keywell_shared::io::sdk;

use super::RoleArn;
use crate::commands::doctor::check::{Check, Outcome};
use crate::commands::doctor::token::Token;

const NAME: &str = "exchange";
/// IAM states no bound. A new role has been seen to be refused for about 11 seconds.
const PROPAGATION: SignedDuration = SignedDuration::from_secs(120);
const PAUSES: [u64; 3] = [2, 4, 8];
const SHORTEST_SESSION_SECONDS: i32 = 900;

/// `created` is the role's birth, given only if everything else says that it should work.
pub(super) async fn attempt(
    aws: &SdkConfig,
    role: &RoleArn,
    token: &Token,
    created: Option<Timestamp>,
) -> Check {
    let request = aws_sdk_sts::Client::new(aws)
        .assume_role_with_web_identity()
        .role_arn(role.to_string())
        .role_session_name("keywell-doctor")
        .duration_seconds(SHORTEST_SESSION_SECONDS)
        .web_identity_token(token.expose());
    let mut pauses = PAUSES.into_iter();
    loop {
        let Err(error) = request.clone().send().await else {
            return Check::pass(NAME, "AWS STS gave credentials for the role");
        };
        let message = token.redact(&sdk::problem("assume the role", &error).message);
        let age = created.map(|created| Timestamp::now().duration_since(created));
        let check = judge(error.code().unwrap_or_default(), message, age);
        match pauses.next().filter(|_| check.outcome == Outcome::Wait) {
            Some(seconds) => tokio::time::sleep(Duration::from_secs(seconds)).await,
            None => return check,
        }
    }
}

fn judge(code: &str, message: String, age: Option<SignedDuration>) -> Check {
    let hint = match (code, age) {
        ("AccessDenied", Some(age)) if age < PROPAGATION => {
            let message = format!(
                "the role is only {}s old, and is still propagating through IAM",
                age.as_secs().max(0)
            );
            return Check::new(Outcome::Wait, NAME, message, "try again in a minute");
        }
        ("AccessDenied", Some(_)) => {
            "the trust policy looks right: allow a minute if it has just changed, \
             then look for a resource control policy in the organization"
        }
        ("AccessDenied", None) => {
            "STS accepted the token, but the role does not exist, its trust policy \
             does not match, or it is only seconds old"
        }
        ("InvalidIdentityToken" | "IDPCommunicationError", _) => {
            "mend any check above; otherwise STS cannot reach the \
             issuer from the internet within 5 seconds, distrusts its certificate, or has an old key set cached"
        }
        ("ExpiredTokenException" | "ExpiredToken", _) => "get a fresh token",
        ("RegionDisabledException", _) => "activate STS in this Region, or pass another --region",
        _ => "check the network, --region and AWS_ENDPOINT_URL",
    };
    Check::fail(NAME, message, hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_propagation_only_for_a_bounded_time() {
        let outcome = |code, age| judge(code, String::new(), age).outcome;
        let young = Some(PROPAGATION - SignedDuration::from_secs(1));
        assert_eq!(outcome("AccessDenied", young), Outcome::Wait);
        assert_eq!(outcome("AccessDenied", Some(PROPAGATION)), Outcome::Fail);
        assert_eq!(outcome("AccessDenied", None), Outcome::Fail);
        assert_eq!(outcome("InvalidIdentityToken", young), Outcome::Fail);
    }
}
