//! Fetching a cluster's keys from its API server.

use keywell_model::keys::discovery::{ACCEPT, KEY_SET_PATH};
use keywell_model::keys::{KeyFile, PublicKey, holds_private_material};
use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::connection::{expose, parse};
use crate::io::http::{Http, Method, Repeat, check_private_channel};

/// How `rotate` fetches a cluster's keys.
#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeySourceConnection {
    /// The key set's URL, or the API server's origin.
    pub url: String,
    #[serde(serialize_with = "expose")]
    pub token: Option<SecretString>,
    pub ca_pem: Option<String>,
}

impl KeySourceConnection {
    pub fn parse(json: &str) -> Result<Self> {
        let connection: Self = parse(json, "`url`, `token` and `caPem`")?;
        check_private_channel(&connection.url)?;
        Ok(connection)
    }

    /// Fetches the cluster's keys. Finding none is an error.
    pub async fn fetch(&self, http: &Http) -> Result<Vec<PublicKey>> {
        let origin = self.url.trim_end_matches('/');
        let has_path = origin.matches('/').count() > 2;
        let url = if has_path { self.url.clone() } else { format!("{origin}/{KEY_SET_PATH}") };
        let http = http.trusting(self.ca_pem.as_deref())?;
        let mut request = http.request(Method::GET, &url).header("accept", ACCEPT);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose_secret().trim());
        }
        let reply = http.send(request, Repeat::Safe).await?;
        let (reason, hint) = match reply.status.as_u16() {
            200 if holds_private_material(&reply.body) => {
                let hint = "treat that key as leaked: revoke it, and serve only public halves";
                let message = format!("{url} serves a private key");
                return Err(Problem::new(Reason::PrivateKey, message, hint));
            }
            200 => {
                return Ok(KeyFile::read(&reply.body).map_err(|problem| problem.about(url))?.keys);
            }
            401 => (Reason::Denied, "the token is missing, expired or revoked; store a new one"),
            403 => (
                Reason::Denied,
                "bind the token's user to the ClusterRole system:service-account-issuer-discovery",
            ),
            404 => (
                Reason::NotFound,
                "the API server serves its keys only if its first issuer is an https URL",
            ),
            406 => (
                Reason::Refused,
                "a proxy in front of the API server must pass the Accept header on",
            ),
            _ => (Reason::Unavailable, "the published keys stay, and the next sweep tries again"),
        };
        Err(Problem::new(reason, format!("{url} answers {}", reply.status), hint))
    }
}
