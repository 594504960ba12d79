//! Logging in to Vault.

use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;

use super::settings::{VaultConnection, VaultOutputs};
use crate::io::http::{Http, Method, Repeat, RequestBuilder};
use crate::party::contract::rest::{Rest, is_path_safe, required};
use crate::party::contract::{Caller, Services, Verdict};

#[derive(Deserialize)]
struct Login {
    auth: Auth,
}

#[derive(Deserialize)]
struct Auth {
    client_token: SecretString,
}

pub(super) async fn as_keywell(services: &Services, connection: &VaultConnection) -> Result<Rest> {
    let VaultConnection { url, ca_pem, namespace, token, mount, role, audience, .. } = connection;
    let mut api = api(&services.http, url, ca_pem.as_deref(), namespace.as_deref())?;
    if let Some(token) = token {
        api.authenticate(token.clone());
        return Ok(api);
    }
    let mount = mount.as_deref().map(|mount| mount.trim_matches('/'));
    let mount = mount.filter(|mount| is_path_safe(mount));
    let mount = required(mount.as_ref(), "token` and no valid `mount")?;
    let role = required(role.as_ref(), "role")?;
    let jwt = services.own_token(audience.as_ref().unwrap_or(url)).await?;
    api.conceal(&jwt);
    let reply = api.send(request(&api, mount, role, &jwt), Repeat::Safe, "log in to Vault").await?;
    api.authenticate(reply.json::<Login>()?.auth.client_token);
    Ok(api)
}

pub(super) async fn as_workload(caller: &Caller<'_>, outputs: VaultOutputs) -> Result<Verdict> {
    let Caller { http, access, token, .. } = caller;
    let mut api = api(http, &access.url, access.ca_pem.as_deref(), access.namespace.as_deref())?;
    let login = request(&api, &outputs.mount, &outputs.role, token);
    let reply = api.send_unchecked(login, Repeat::Unsafe, "reach Vault").await?;
    let Ok(Login { auth }) = reply.json() else {
        let hint = "mend any check above; otherwise see that Vault can reach the issuer, and trusts its CA";
        return Ok(Verdict::refused("Vault", &reply, token, hint));
    };
    api.authenticate(auth.client_token);
    let revoke = api.request(Method::POST, "auth/token/revoke-self");
    Ok(match api.send(revoke, Repeat::Safe, "revoke the token").await {
        Ok(_) => Verdict::Accepted("Vault gave a token, which was revoked again"),
        Err(_) => Verdict::LeftOpen(Problem::new(
            Reason::Refused,
            "Vault gave a token, which could not be revoked",
            "it ends with the role's TTL",
        )),
    })
}

fn api(http: &Http, url: &str, ca_pem: Option<&str>, namespace: Option<&str>) -> Result<Rest> {
    let mut api = Rest::new(http, url, ca_pem, "/v1")?;
    api.may_lag = true;
    if let Some(namespace) = namespace {
        api.always_send("x-vault-namespace", namespace.to_owned());
    }
    Ok(api)
}

fn request(api: &Rest, mount: &str, role: &str, jwt: &SecretString) -> RequestBuilder {
    let body = json!({"role": role, "jwt": jwt.expose_secret()});
    api.request(Method::POST, &format!("auth/{mount}/login")).json(&body)
}
