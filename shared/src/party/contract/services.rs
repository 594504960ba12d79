//! What a party's client may use.

use std::rc::Rc;

use keywell_model::{Problem, Reason, Result};
use secrecy::SecretString;

use crate::io::Environment;
use crate::io::http::Http;
use crate::io::sdk::SdkResult;
use crate::io::store::Secrets;

#[derive(Clone)]
pub(crate) struct Services {
    pub http: Http,
    /// `None` in the CLI, which only checks credentials.
    pub cloud: Option<Cloud>,
}

/// What takes `register`'s own AWS identity.
#[derive(Clone)]
pub(crate) struct Cloud {
    pub env: Rc<Environment>,
    pub secrets: Rc<Secrets>,
}

impl Services {
    pub(crate) fn cloud(&self) -> Result<&Cloud> {
        self.cloud.as_ref().ok_or_else(|| {
            let message = "only the register function has the AWS identity that this needs";
            Problem::new(Reason::InvalidConnection, message, "store the connection first")
        })
    }

    /// A token that proves `register`'s own AWS identity to a party.
    pub(crate) async fn own_token(&self, audience: &str) -> Result<SecretString> {
        const DISABLED: &[&str] = &[
            "OutboundWebIdentityFederationDisabledException",
            "OutboundWebIdentityFederationDisabled",
        ];
        let request = aws_sdk_sts::Client::new(&self.cloud()?.env.sdk).get_web_identity_token();
        let request = request.audience(audience).signing_algorithm("RS256").duration_seconds(300);
        let reply = Box::pin(request.send()).await.unless(DISABLED, "get an AWS identity token")?;
        reply.and_then(|reply| reply.web_identity_token).map(SecretString::from).ok_or_else(|| {
            Problem::new(
                Reason::Denied,
                "outbound identity federation is off in this AWS account",
                "run `aws iam enable-outbound-web-identity-federation`, or connect with a secret if the party takes one",
            )
        })
    }
}
