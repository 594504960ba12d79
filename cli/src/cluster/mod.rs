//! A Kubernetes API server, reached by a context's name and never as the current one.

mod recent;

use std::error::Error;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::Request;
use http::header::ACCEPT;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1 as core;
use keywell_model::keys::discovery::KEY_SET_PATH;
use keywell_model::keys::{KeyFile, KeySet};
use keywell_model::{Problem, Reason, Result};
use keywell_shared::io::http::root_cause;
use kube::api::{ListParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use secrecy::SecretString;

pub use self::recent::RecentKeys;
use crate::base::{ClusterId, Keys, ServiceAccount, ServiceAccounts, suggest};

/// The API server answers 406 to `application/json` alone.
const KEY_SET_TYPES: &str = "application/jwk-set+json, application/json";
const TIMEOUT: Duration = Duration::from_secs(20);
/// The shortest life that Kubernetes gives a token.
const TOKEN_SECONDS: i64 = 600;

pub struct Cluster {
    context: String,
    server: String,
    authority: Option<String>,
    client: Client,
}

impl Cluster {
    pub async fn open(context: &str) -> Result<Self> {
        let unusable = |error: &dyn Error| {
            let message = format!("cannot use the context `{context}`: {}", headline(error));
            let hint = "check KUBECONFIG, and that kubectl works with this context";
            Problem::new(Reason::InvalidConnection, message, hint)
        };
        let kubeconfig = Kubeconfig::read().map_err(|error| unusable(&error))?;
        let names = kubeconfig.contexts.iter().map(|known| &known.name);
        if !names.clone().any(|name| name == context) {
            let message = format!("the kubeconfig has no context `{context}`");
            let hint = suggest(context, names).unwrap_or("check KUBECONFIG".into());
            return Err(Problem::new(Reason::NotFound, message, hint));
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

    /// The keys that the API server verifies service account tokens with.
    pub async fn keys(&self) -> Result<Keys> {
        let request = Request::get(format!("/{KEY_SET_PATH}")).header(ACCEPT, KEY_SET_TYPES);
        let request = request.body(Vec::new()).map_err(kube::Error::HttpError);
        let read = async { self.client.request_text(request?).await };
        let body = self.send(read).await?.map_err(|(code, _)| self.about(key_set_refusal(code)))?;
        let file = KeyFile::read(body.as_bytes()).map_err(|problem| self.about(problem))?;

        let namespaces = Api::<core::Namespace>::all(self.client.clone());
        let uid = match self.send(namespaces.get("kube-system")).await? {
            Ok(namespace) => namespace.metadata.uid,
            Err((200 | 403 | 404, _)) => None,
            Err((code, detail)) => return Err(self.about(refusal(code, &detail))),
        };
        let cluster = ClusterId { uid, authority: self.authority.clone() };
        Ok(Keys { set: KeySet { keys: file.keys }, cluster })
    }

    fn accounts(&self, namespace: &str) -> Api<core::ServiceAccount> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The inner error is the API server's refusal: its status code and its message.
    async fn send<T>(
        &self,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Result<T, (u16, String)>> {
        let cause = match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(reply)) => return Ok(Ok(reply)),
            Ok(Err(kube::Error::Api(status))) => return Ok(Err((status.code, status.message))),
            // The parser's own message can quote the reply, which may hold a token.
            Ok(Err(kube::Error::SerdeError(_))) => {
                return Ok(Err((200, "the reply is malformed".into())));
            }
            Ok(Err(kube::Error::BuildRequest(_))) => {
                return Ok(Err((404, "nothing has such a name".into())));
            }
            Ok(Err(error @ kube::Error::Auth(_))) => headline(&error),
            Ok(Err(error)) => root_cause(&error),
            Err(_) => "no answer in time".to_owned(),
        };
        let message = format!("cannot reach {}: {cause}", self.server);
        let hint = "check that the cluster is up, and that kubectl works with this context";
        Err(self.about(Problem::new(Reason::Unavailable, message, hint)))
    }

    fn about(&self, problem: Problem) -> Problem {
        problem.about(format_args!("context `{}`", self.context))
    }
}

impl ServiceAccounts for Cluster {
    async fn names(&self, namespace: &str) -> Result<Vec<String>> {
        let reply = self.send(self.accounts(namespace).list(&ListParams::default())).await?;
        let list = reply.map_err(|(code, detail)| self.about(refusal(code, &detail)))?;
        Ok(list.into_iter().filter_map(|account| account.metadata.name).collect())
    }

    async fn token(&self, account: &ServiceAccount, audience: &str) -> Result<SecretString> {
        let ServiceAccount { namespace, name } = account;
        let mut request = TokenRequest::default();
        request.spec.audiences = vec![audience.to_owned()];
        request.spec.expiration_seconds = Some(TOKEN_SECONDS);
        let (accounts, options) = (self.accounts(namespace), PostParams::default());
        let reply = self.send(accounts.create_token_request(name, &options, &request)).await?;
        let problem = match reply {
            Ok(TokenRequest { status: Some(status), .. }) => return Ok(status.token.into()),
            Ok(_) => refusal(200, "the reply holds no token"),
            Err((404, _)) => Problem::new(
                Reason::NotFound,
                format!("there is no service account {namespace}/{name}"),
                "create it, or name the one that the workload runs as",
            ),
            Err((code, detail)) => refusal(code, &detail),
        };
        Err(self.about(problem))
    }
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
            let hint = "it is missing, wrong or expired: renew it";
            return Problem::new(Reason::Denied, message, hint);
        }
        403 => (Reason::Denied, "grant that to the user, or use another context"),
        429 | 500.. => (Reason::Unavailable, "try again once the API server is healthy"),
        _ => (Reason::Refused, "check that the address is an API server's"),
    };
    Problem::new(reason, format!("the API server answered {code}: {detail}"), hint)
}

/// Cuts off where an error goes on to quote the kubeconfig, or a credential plugin's output.
fn headline(error: &dyn Error) -> String {
    let text = error.to_string();
    let end = ["\n", "Output {"].iter().filter_map(|mark| text.find(mark)).min();
    text[..end.unwrap_or(text.len())].trim_end_matches([':', ' ']).to_owned()
}
