//! A Kubernetes API server, reached by a context's name and never as the current one.

use std::error::Error;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use keywell_model::keys::discovery::KEY_SET_PATH;
use keywell_model::{Problem, Reason, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::SecretString;
use serde_json::{Value, json};

use crate::error::suggest;

/// The API server answers 406 to `application/json` alone.
pub(crate) const KEY_SET_TYPES: &str = "application/jwk-set+json, application/json";
const TIMEOUT: Duration = Duration::from_secs(20);
/// The shortest life that Kubernetes gives a token.
const TOKEN_SECONDS: u32 = 600;
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

pub(crate) struct Cluster {
    context: String,
    server: String,
    authority: Option<String>,
    client: Client,
}

/// Tells one cluster from another.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct ClusterId {
    /// The UID of `kube-system`, if the user may read it. A rebuilt cluster has a new one.
    pub uid: Option<String>,
    /// A hash of the CA that the kubeconfig trusts for it.
    pub authority: Option<String>,
}

impl Cluster {
    pub(crate) async fn open(context: &str) -> Result<Self> {
        let unusable = |error: &dyn Error| {
            Problem::new(
                Reason::InvalidConnection,
                format!("cannot use the context `{context}`: {}", headline(error)),
                "check KUBECONFIG, and that kubectl works with this context",
            )
        };
        let kubeconfig = Kubeconfig::read().map_err(|error| unusable(&error))?;
        let names = kubeconfig.contexts.iter().map(|known| &known.name);
        if !names.clone().any(|name| name == context) {
            return Err(Problem::new(
                Reason::NotFound,
                format!("the kubeconfig has no context `{context}`"),
                suggest(context, names).as_deref().unwrap_or("check KUBECONFIG"),
            ));
        }
        let options = KubeConfigOptions { context: Some(context.to_owned()), ..Default::default() };
        let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
        let config = config.map_err(|error| unusable(&error))?;
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let authority = config.root_cert.iter().flatten().next();
        let authority = authority.map(|der| BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, der)));
        let client = Client::try_from(config).map_err(|error| unusable(&error))?;
        Ok(Self { context: context.to_owned(), server, authority, client })
    }

    /// The JWKS that the API server verifies service account tokens with.
    pub(crate) async fn key_set(&self) -> Result<Vec<u8>> {
        let request =
            Request::get(format!("/{KEY_SET_PATH}")).header(ACCEPT, KEY_SET_TYPES).body(Vec::new());
        let reply = self.send(request).await?;
        reply.map(String::into_bytes).map_err(|status| self.about(key_set_refusal(status.code)))
    }

    pub(crate) async fn id(&self) -> Result<ClusterId> {
        let request = Request::get("/api/v1/namespaces/kube-system").body(Vec::new());
        let uid = match self.send(request).await? {
            Ok(namespace) => member(&namespace, "/metadata/uid"),
            Err(status) if matches!(status.code, 403 | 404) => None,
            Err(status) => return Err(self.about(refusal(status.code, &status.message))),
        };
        Ok(ClusterId { uid, authority: self.authority.clone() })
    }

    /// The names of a namespace's service accounts.
    pub(crate) async fn service_accounts(&self, namespace: &str) -> Result<Vec<String>> {
        let reply = self.send(Request::get(accounts_path(namespace)).body(Vec::new())).await?;
        let list = reply.map_err(|status| self.about(refusal(status.code, &status.message)))?;
        let list: Value = serde_json::from_str(&list).unwrap_or_default();
        let items = list["items"].as_array().into_iter().flatten();
        Ok(items.filter_map(|item| item["metadata"]["name"].as_str()).map(str::to_owned).collect())
    }

    /// A fresh, short-lived token of a service account.
    pub(crate) async fn token(
        &self,
        namespace: &str,
        account: &str,
        audience: &str,
    ) -> Result<SecretString> {
        let path =
            format!("{}/{}/token", accounts_path(namespace), utf8_percent_encode(account, SEGMENT));
        let body = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": {"audiences": [audience], "expirationSeconds": TOKEN_SECONDS},
        });
        let request = Request::post(path).header(CONTENT_TYPE, "application/json");
        let reply = self.send(request.body(body.to_string().into_bytes())).await?;
        let token = reply.map_err(|status| match status.code {
            404 => Problem::new(
                Reason::NotFound,
                format!("there is no service account {namespace}/{account}"),
                "create it, or name the one that the workload runs as",
            ),
            code => refusal(code, &status.message),
        });
        let token = token.and_then(|reply| {
            member(&reply, "/status/token").ok_or_else(|| refusal(200, "the reply holds no token"))
        });
        token.map(SecretString::from).map_err(|problem| self.about(problem))
    }

    /// The inner error is the API server's refusal.
    async fn send(
        &self,
        request: http::Result<Request<Vec<u8>>>,
    ) -> Result<Result<String, Box<kube::core::Status>>> {
        let unreachable = |cause: &str| {
            let message = format!("cannot reach {}: {cause}", self.server);
            let hint = "check that the cluster is up, and that kubectl works with this context";
            self.about(Problem::new(Reason::Unavailable, message, hint))
        };
        let request = request.map_err(|error| unreachable(&error.to_string()))?;
        match tokio::time::timeout(TIMEOUT, self.client.request_text(request)).await {
            Ok(Ok(body)) => Ok(Ok(body)),
            Ok(Err(kube::Error::Api(status))) => Ok(Err(status)),
            Ok(Err(error @ kube::Error::Auth(_))) => Err(unreachable(&headline(&error))),
            Ok(Err(error)) => Err(unreachable(&keywell_shared::io::http::root_cause(&error))),
            Err(_) => Err(unreachable("no answer in time")),
        }
    }

    fn about(&self, problem: Problem) -> Problem {
        problem.about(format_args!("context `{}`", self.context))
    }
}

/// The namespace and the name in a service account's subject.
pub(crate) fn service_account(subject: &str) -> Option<(&str, &str)> {
    subject.strip_prefix("system:serviceaccount:")?.split_once(':')
}

/// Why an API server answered `code` for its key set.
fn key_set_refusal(code: u16) -> Problem {
    let (reason, message, hint) = match code {
        403 => (
            Reason::Denied,
            "this user may not read the API server's key set (403)",
            "bind the ClusterRole system:service-account-issuer-discovery to the user",
        ),
        404 => (
            Reason::NotFound,
            "the API server serves no key set (404)",
            "it does so only when its first --service-account-issuer is an https URL; until \
             then, use the file that --service-account-key-file names",
        ),
        406 => (
            Reason::Refused,
            "the key set was refused in the format that was asked for (406)",
            "have the proxy in front of the API server pass on `Accept: application/jwk-set+json`",
        ),
        _ => return refusal(code, "it did not give its key set"),
    };
    Problem::new(reason, message, hint)
}

fn refusal(code: u16, detail: &str) -> Problem {
    let (reason, hint) = match code {
        401 => {
            let message = "the API server does not accept the credential (401)";
            return Problem::new(
                Reason::Denied,
                message,
                "it is missing, wrong or expired: renew it",
            );
        }
        403 => (Reason::Denied, "grant that to the user, or use another context"),
        429 | 500.. => (Reason::Unavailable, "try again once the API server is healthy"),
        _ => (Reason::Refused, "check that the address is an API server's"),
    };
    Problem::new(reason, format!("the API server answered {code}: {detail}"), hint)
}

fn accounts_path(namespace: &str) -> String {
    format!("/api/v1/namespaces/{}/serviceaccounts", utf8_percent_encode(namespace, SEGMENT))
}

fn member(json: &str, pointer: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(json).ok()?.pointer(pointer)?.as_str()?.to_owned())
}

/// Cuts off where an error goes on to quote the kubeconfig, or a credential plugin's output.
fn headline(error: &dyn Error) -> String {
    let text = error.to_string();
    let end = ["\n", "Output {"].iter().filter_map(|mark| text.find(mark)).min();
    text[..end.unwrap_or(text.len())].trim_end_matches([':', ' ']).to_owned()
}
