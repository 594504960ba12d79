//! Trading a token at Google's STS, as `register` and as a workload.

use keywell_model::text::one_line;
use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};

use super::pool::{Endpoint, JWT, Location};
use super::settings::GoogleOutputs;
use crate::io::http::{Http, Method, Repeat, Reply, check_private_channel};
use crate::party::contract::{Caller, Services, Verdict};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";

#[derive(Deserialize)]
struct Granted {
    access_token: SecretString,
}

#[derive(Deserialize)]
struct CredentialFile {
    audience: String,
    token_url: String,
    service_account_impersonation_url: Option<String>,
}

/// Returns an access token.
pub(super) async fn as_keywell(
    services: &Services,
    ca_pem: Option<&str>,
    endpoint: &Endpoint,
    own: &Location,
) -> Result<SecretString> {
    let (http, url) = (services.http.trusting(ca_pem)?, format!("{}/v1/token", endpoint.of("sts")));
    let token = services.own_token(&own.audience()).await?;
    trade(&http, &url, &own.target(), &token).await?.map_err(|refusal| {
        let refusal = refusal.about("cannot sign in to Google");
        if refusal.reason.is_transient() {
            return refusal;
        }
        refusal.with_hint("compare the project with `keywell connect google --print-setup`")
    })
}

pub(super) async fn as_workload(caller: &Caller<'_>, outputs: GoogleOutputs) -> Result<Verdict> {
    let file: CredentialFile = serde_json::from_str(&outputs.credential_file).map_err(|error| {
        Problem::new(Reason::CorruptState, format!("the credential file: {error}"), "apply again")
    })?;
    let http = caller.http.trusting(caller.access.ca_pem.as_deref())?;
    let federated = match trade(&http, &file.token_url, &file.audience, caller.token).await? {
        Ok(federated) => federated,
        Err(refusal) => return Ok(Verdict::Refused(refusal)),
    };
    let Some(url) = file.service_account_impersonation_url else {
        return Ok(Verdict::Accepted("Google gave a federated token"));
    };
    check_private_channel(&url)?;
    let request = http.request(Method::POST, &url).bearer_auth(federated.expose_secret());
    let reply = http
        .send(request.json(&json!({"scope": [SCOPE], "lifetime": "60s"})), Repeat::Safe)
        .await?;
    if reply.json().is_ok_and(|body: Value| body["accessToken"].is_string()) {
        return Ok(Verdict::Accepted("Google gave a token of the service account"));
    }
    Ok(Verdict::Refused(refusal(&reply, &federated)))
}

/// The inner error is Google's answer.
async fn trade(
    http: &Http,
    url: &str,
    target: &str,
    token: &SecretString,
) -> Result<Result<SecretString>> {
    check_private_channel(url)?;
    let request = http.request(Method::POST, url).form(&[
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("audience", target),
        ("scope", SCOPE),
        ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
        ("subject_token_type", JWT),
        ("subject_token", token.expose_secret()),
    ]);
    let reply =
        http.send(request, Repeat::Safe).await.map_err(|it| it.about("cannot reach Google"))?;
    Ok(reply.json().map(|it: Granted| it.access_token).map_err(|_| refusal(&reply, token)))
}

/// STS gives OAuth's errors, and the other APIs Google's own.
fn refusal(reply: &Reply, token: &SecretString) -> Problem {
    let body: Value = reply.json().unwrap_or_default();
    let text = |one: &Value, other: &Value| {
        one_line(&Verdict::redact(one.as_str().or(other.as_str()).unwrap_or_default(), token), 300)
    };
    let code = text(&body["error"], &body["error"]["status"]);
    let said = text(&body["error_description"], &body["error"]["message"]);
    let reason = if reply.is_passing_fault() { Reason::Unavailable } else { Reason::Refused };
    let hint = match code.as_str() {
        _ if reason.is_transient() => "try again",
        "invalid_grant" => {
            "the token's key, issuer, audience or time is wrong, or Google cannot fetch the issuer's keys: mend any check above, and see that the issuer is public"
        }
        "unauthorized_client" => {
            "the provider's condition refuses it: the subject fits no identity, or that one is suspended, or someone has added to the condition; `keywell status` shows which"
        }
        "invalid_target" => {
            "the pool or the provider is disabled or deleted: `keywell status` shows a suspension or a restriction, and `keywell outputs` the current credential file"
        }
        "invalid_request" => "the subject may be over Google's 127 bytes: use a shorter name",
        "PERMISSION_DENIED" => {
            "the token does not have this identity's attribute, or the service account does not have its member yet: a new one can take seven minutes"
        }
        _ => "check the connection's endpoint",
    };
    let message = match code.as_str() {
        "" => format!("Google answered {}", reply.status),
        _ => format!("Google answered {code}: `{said}`"),
    };
    Problem::new(reason, message, hint)
}
