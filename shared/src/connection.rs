//! The SecureString parameters that hold an address together with its credential.

use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use crate::http::{Http, Method, Repeat, check_private_channel};
use crate::issuer::{ACCEPT, KEY_SET_PATH};
use crate::keys::{Algorithm, KeyFile, PublicKey, holds_private_material};
use crate::{Problem, Reason, Result};

/// How `register` reaches a party. With no secret in it, `register` proves itself with its own
/// AWS identity.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    pub party: String,
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_pem: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "expose")]
    pub client_secret: Option<SecretString>,
    /// Whether keywell may add `tagOwners` entries to the tailnet policy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub edit_policy: bool,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "expose")]
    pub token: Option<SecretString>,
    /// The Vault auth mount that trusts the AWS account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mount: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The CA that Vault needs to reach an issuer under a private one. Default: none, or else `caPem`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer_ca_pem: Option<String>,
    /// The audience of `register`'s own token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
    /// The signing algorithms that the party accepts, if not all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub algorithms: Option<Vec<Algorithm>>,
}

impl Connection {
    pub fn parse(json: &str) -> Result<Self> {
        let connection: Self = parse(json, "`party`, `url` and the credential")?;
        check_private_channel(&connection.url)?;
        Ok(connection)
    }
}

/// How `rotate` fetches a cluster's keys.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeySourceConnection {
    /// The key set's URL, or the API server's origin.
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "expose")]
    pub token: Option<SecretString>,
    #[serde(skip_serializing_if = "Option::is_none")]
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

/// What is not secret about a connection that a party has just accepted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Access {
    /// The credential's. Empty where the party has no such notion.
    pub scopes: Vec<String>,
    pub tags: Vec<String>,
    /// The API's root: Tailscale's ends in `/api/v2`, Vault's in `/v1`.
    pub url: String,
    pub ca_pem: Option<String>,
    pub namespace: Option<String>,
}

/// Whether either kind of connection has a credential. JSON that cannot be read may have one.
pub fn holds_secret(json: &str) -> bool {
    let has_none = |members: serde_json::Map<_, _>| {
        ["token", "clientSecret"].iter().all(|&name| members.get(name).is_none_or(Value::is_null))
    };
    !parse(json, "").is_ok_and(has_none)
}

fn parse<T: DeserializeOwned>(json: &str, fields: &str) -> Result<T> {
    // serde's own message can quote the secret.
    serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|error| {
        Problem::new(
            Reason::InvalidConnection,
            format!("its JSON is wrong at line {}, column {}", error.line(), error.column()),
            format!("store a JSON object with {fields}, or run `keywell connect`"),
        )
    })
}

fn expose<S: Serializer>(secret: &Option<SecretString>, serializer: S) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(ExposeSecret::expose_secret).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_an_error_nor_debug_shows_a_secret() {
        let misplaced = r#"{"party":"vault","url":"https://v","editPolicy":"hunter2"}"#;
        assert!(!format!("{:?}", Connection::parse(misplaced).unwrap_err()).contains("hunter2"));
        let good = r#"{"party":"vault","url":"https://v","token":"hunter2"}"#;
        assert!(!format!("{:?}", Connection::parse(good).unwrap()).contains("hunter2"));
    }
}
