//! Trading a token at Entra, as `register` and as a workload.

use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::address::Guid;
use crate::io::http::{Method, Repeat, Reply};
use crate::party::contract::rest::Rest;

/// Who signs in, and where.
pub(super) struct Login<'a> {
    pub authority: &'a Rest,
    pub tenant_id: &'a Guid,
    pub client_id: &'a Guid,
    pub token: &'a SecretString,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    access_token: Option<SecretString>,
    error_codes: Vec<u32>,
}

impl Login<'_> {
    /// Gets an access token. The inner error is Entra's answer.
    pub(super) async fn trade(&self, resource: &str) -> Result<Result<SecretString>> {
        let path = format!("{}/oauth2/v2.0/token", self.tenant_id);
        let request = self.authority.request(Method::POST, &path).form(&[
            ("grant_type", "client_credentials"),
            ("client_id", &self.client_id.to_string()),
            ("scope", &format!("{}/.default", resource.trim_end_matches('/'))),
            ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
            ("client_assertion", self.token.expose_secret()),
        ]);
        let reply = self.authority.send_unchecked(request, Repeat::Safe, "reach Entra").await?;
        let Answer { access_token, error_codes } = reply.json().unwrap_or_default();
        Ok(access_token.ok_or_else(|| refusal(&reply, error_codes.first().copied())))
    }
}

/// Entra's own text is left out: it has the time and IDs of the request.
fn refusal(reply: &Reply, code: Option<u32>) -> Problem {
    const WAIT: &str = "a new or changed credential can take a few minutes: try again, and then see `keywell status`";
    let (cause, hint) = match code {
        Some(70021) => ("no federated credential fits the token", WAIT),
        Some(70025) => ("the client has no federated credential", WAIT),
        Some(700_211) => ("no federated credential has the token's issuer", WAIT),
        Some(700_212) => (
            "no federated credential has the token's audience",
            "ask for a token with the identity's `audience`",
        ),
        Some(700_213) => (
            "no federated credential has the token's subject",
            "run the workload as the identity's subject; `keywell status` shows a suspension, and a new credential can take a few minutes",
        ),
        Some(7_002_138) => {
            ("the subject differs in case", "write it in the manifest exactly as the token has it")
        }
        Some(700_024) => {
            ("the token has expired, or is not valid yet", "get a fresh one, and check the clock")
        }
        Some(700_027) => (
            "the signature is wrong, or its key is not published",
            "publish the key, which must be for RS256; Entra may have an old key set cached",
        ),
        Some(700_016) => {
            ("the tenant has no such client", "check the tenant's and the client's ID")
        }
        Some(90002) => ("there is no such tenant", "check the tenant's ID"),
        Some(700_222) => {
            ("Entra takes no token that it has issued itself", "use a token of another issuer")
        }
        Some(90061 | 50166 | 501_661) => (
            "Entra cannot fetch the issuer's documents",
            "see that they are public, under a certificate from a public CA",
        ),
        Some(_) => (
            "keywell does not know this code",
            "look it up at https://login.microsoftonline.com/error",
        ),
        None => ("it gave no code", "check the connection's authority host, and try again"),
    };
    let answer = code.map_or(reply.status.to_string(), |code| format!("AADSTS{code}"));
    let reason = if reply.is_passing_fault() { Reason::Unavailable } else { Reason::Refused };
    Problem::new(reason, format!("Entra answered {answer}: {cause}"), hint)
}
