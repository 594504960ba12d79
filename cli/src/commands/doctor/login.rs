//! Real exchanges at Tailscale and Vault. What they give back is never shown.

use keywell_model::event::{Access, CheckReply};
use keywell_model::{Name, Result};
use keywell_shared::io::http::{
    Http, Method, Repeat, Reply, RequestBuilder, check_private_channel,
};
use serde_json::{Value, json};

use super::check::Check;
use super::difference::quote;
use super::token::Token;
use crate::stack::{Stack, Stage};

pub(super) const NAME: &str = "exchange";

/// A party's API, at the address that its connection names.
pub(super) struct Api {
    http: Http,
    origin: String,
    namespace: Option<String>,
}

impl Api {
    /// Asks `register`, which alone may read the connection.
    pub(super) async fn locate(http: &Http, stack: &Stack, connection: &Name) -> Result<Self> {
        let reply: CheckReply =
            stack.invoke(Stage::Register, &json!({"check": connection})).await?;
        let Access { url, ca_pem, namespace, .. } = reply?;
        check_private_channel(&url)?;
        let origin = url.trim_end_matches('/').trim_end_matches("/api/v2").trim_end_matches("/v1");
        Ok(Self { http: http.trusting(ca_pem.as_deref())?, origin: origin.to_owned(), namespace })
    }

    pub(super) async fn tailscale(&self, client_id: &str, token: &Token) -> Result<Check> {
        let form = [("client_id", client_id), ("jwt", token.expose())];
        let request = self.post("api/v2/oauth/token-exchange").form(&form);
        let reply = self.http.send(request, Repeat::Safe).await?;
        if body(&reply)["access_token"].is_string() {
            return Ok(Check::pass(NAME, "Tailscale gave an access token"));
        }
        let hint = match reply.status.as_u16() {
            401 => {
                "the client ID is wrong, or the identity was deleted: `keywell outputs` has the current one"
            }
            403 => {
                "Tailscale gives no reason here: mend any check above; otherwise it may have an old \
                    key set cached, and its admin console shows the reason"
            }
            _ => "check the connection's URL, and try again",
        };
        Ok(refusal("Tailscale", &reply, token, hint))
    }

    pub(super) async fn vault(&self, mount: &str, role: &str, token: &Token) -> Result<Check> {
        let request = self.post(&format!("v1/auth/{mount}/login"));
        let request = request.json(&json!({"role": role, "jwt": token.expose()}));
        let reply = self.http.send(request, Repeat::Unsafe).await?;
        let body = body(&reply);
        let Some(session) = body["auth"]["client_token"].as_str() else {
            let hint = "mend any check above; otherwise see that Vault can reach the issuer, and trusts its CA";
            return Ok(refusal("Vault", &reply, token, hint));
        };
        let revoke = self.post("v1/auth/token/revoke-self").bearer_auth(session);
        Ok(match self.http.send(revoke, Repeat::Safe).await {
            Ok(reply) if reply.status.is_success() => {
                Check::pass(NAME, "Vault gave a token, which was revoked again")
            }
            _ => Check::warn(
                NAME,
                "Vault gave a token, which could not be revoked",
                "it ends with the role's TTL",
            ),
        })
    }

    fn post(&self, path: &str) -> RequestBuilder {
        let request = self.http.request(Method::POST, &format!("{}/{path}", self.origin));
        match &self.namespace {
            Some(namespace) => request.header("x-vault-namespace", namespace),
            None => request,
        }
    }
}

fn body(reply: &Reply) -> Value {
    reply.json().unwrap_or_default()
}

fn refusal(party: &str, reply: &Reply, token: &Token, hint: &str) -> Check {
    let body = body(reply);
    let said = body["message"].as_str().or_else(|| body["errors"][0].as_str());
    let said = said.map(|said| format!(": {}", quote(&token.redact(said)))).unwrap_or_default();
    Check::fail(NAME, format!("{party} answered {}{said}", reply.status), hint)
}
