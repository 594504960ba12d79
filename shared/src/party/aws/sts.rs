//! Assuming a role as a workload would. The credentials are dropped unread.

use aws_config::SdkConfig;
use aws_sdk_sts::error::ProvideErrorMetadata;
use keywell_model::{Problem, Reason};
use secrecy::{ExposeSecret, SecretString};

use super::account::SHORTEST_SESSION_SECONDS;
use crate::io::sdk;
use crate::party::contract::Verdict;

/// A refusal is [`Reason::Denied`] exactly when STS took the token, and the role did not.
pub(super) async fn assume(sdk: &SdkConfig, role_arn: &str, token: &SecretString) -> Verdict {
    let request = aws_sdk_sts::Client::new(sdk)
        .assume_role_with_web_identity()
        .role_arn(role_arn)
        .role_session_name("keywell-doctor")
        .duration_seconds(SHORTEST_SESSION_SECONDS)
        .web_identity_token(token.expose_secret());
    let Err(error) = request.send().await else {
        return Verdict::Accepted("AWS STS gave credentials for the role");
    };
    let message = Verdict::redact(&sdk::problem("assume the role", &error).message, token);
    Verdict::Refused(explain(error.code().unwrap_or_default(), &message))
}

fn explain(code: &str, message: &str) -> Problem {
    const UNVERIFIED: &str = "mend any check above; otherwise STS cannot reach the issuer from the internet \
        within 5 seconds, distrusts its certificate, or has an old key set cached";
    let (reason, hint) = match code {
        "AccessDenied" => (
            Reason::Denied,
            "STS accepted the token, but the role does not exist, its trust policy does not match, \
             or it is only seconds old",
        ),
        "InvalidIdentityToken" => (Reason::Refused, UNVERIFIED),
        "IDPCommunicationError" => (Reason::Unavailable, UNVERIFIED),
        "ExpiredTokenException" | "ExpiredToken" => (Reason::Refused, "get a fresh token"),
        "RegionDisabledException" => {
            (Reason::Refused, "activate STS in this Region, or pass another --region")
        }
        _ => (Reason::Unavailable, "check the network, --region and AWS_ENDPOINT_URL"),
    };
    Problem::new(reason, message, hint)
}
