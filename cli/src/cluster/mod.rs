//! A Kubernetes API server, reached by a context's name and never as the current one.

mod kubeconfig;
mod node;
mod recent;
mod survey;
mod transport;

use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::ACCEPT;
use http::{Request, Uri};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1 as core;
use keywell_model::keys::discovery::KEY_SET_PATH;
use keywell_model::keys::{KeyFile, KeySet};
use keywell_model::{Period, Problem, Reason, Result};
use keywell_shared::io::http::root_cause;
use keywell_shared::io::tls;
use kube::api::{ListParams, PostParams};
use kube::config::AuthInfo;
use kube::{Api, Client, Config};
use secrecy::SecretString;

pub use self::node::Read;
pub use self::recent::RecentKeys;
use crate::base::{ClusterId, Deployed, Keys, ServiceAccount, ServiceAccounts};

/// The API server answers 406 to `application/json` alone.
const KEY_SET_TYPES: &str = "application/jwk-set+json, application/json";
const TIMEOUT: Duration = Duration::from_secs(20);
/// The shortest life that Kubernetes gives a token.
const TOKEN_LIFE: Period = Period::from_secs(600);
const SYSTEM: &str = "kube-system";

pub struct Cluster {
    /// What its problems are about.
    subject: String,
    server: String,
    has_proxy: bool,
    authority: Option<String>,
    user: AuthInfo,
    client: Client,
}

/// An API server's status code, and its message.
type Refusal = (u16, String);

impl Cluster {
    pub async fn open(context: &str) -> Result<Self> {
        let subject = format!("context `{context}`");
        let config = kubeconfig::load(context).await.map_err(|it| it.about(&subject))?;
        Self::with(subject, config)
    }

    fn with(subject: String, config: Config) -> Result<Self> {
        let (server, has_proxy) = (origin(&config.cluster_url), config.proxy_url.is_some());
        let authority = config.root_cert.iter().flatten().next();
        let authority = authority.map(|der| BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, der)));
        let user = config.auth_info.clone();
        let client = transport::client(config).map_err(|it| it.about(&subject))?;
        Ok(Self { subject, server, has_proxy, authority, user, client })
    }

    /// The keys that the API server verifies service account tokens with.
    pub async fn keys(&self) -> Result<Keys> {
        let set = self.key_set().await?;
        let namespaces = Api::<core::Namespace>::all(self.client.clone());
        let system = self.unless(&[200, 403, 404], self.send(namespaces.get(SYSTEM)).await?)?;
        let uid = system.and_then(|namespace| namespace.metadata.uid);
        let cluster = ClusterId { uid, authority: self.authority.clone() };
        Ok(Keys { set, cluster })
    }

    async fn key_set(&self) -> Result<KeySet> {
        let reply = self.send(self.get(&format!("/{KEY_SET_PATH}"))).await?;
        let body = reply.map_err(|it| self.key_set_refusal(it))?;
        let file = KeyFile::read(body.as_bytes()).map_err(|problem| self.about(problem))?;
        Ok(KeySet { keys: file.keys })
    }

    async fn request_token(
        &self,
        account: &ServiceAccount,
        audience: &str,
        life: Period,
    ) -> Result<SecretString> {
        let ServiceAccount { namespace, name } = account;
        let mut request = TokenRequest::default();
        request.spec.audiences = vec![audience.to_owned()];
        request.spec.expiration_seconds = life.as_secs().try_into().ok();
        let (accounts, options) = (self.accounts(namespace), PostParams::default());
        match self.send(accounts.create_token_request(name, &options, &request)).await? {
            Ok(TokenRequest { status: Some(status), .. }) => Ok(status.token.into()),
            Ok(_) => Err(self.refusal((200, "the reply holds no token".into()))),
            Err((404, _)) => Err(self.about(Problem::new(
                Reason::NotFound,
                format!("there is no service account {namespace}/{name}"),
                "create it, or name the one that the workload runs as",
            ))),
            Err(refusal) => Err(self.refusal(refusal)),
        }
    }

    fn accounts(&self, namespace: &str) -> Api<core::ServiceAccount> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn get(&self, path: &str) -> kube::Result<String> {
        let request = Request::get(path).header(ACCEPT, KEY_SET_TYPES).body(Vec::new());
        self.client.request_text(request.map_err(kube::Error::HttpError)?).await
    }

    async fn send<T>(
        &self,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Result<T, Refusal>> {
        const IS_IT_UP: &str = "check that the cluster is up, and the address in the kubeconfig";
        let (cause, hint) = match tokio::time::timeout(TIMEOUT, call).await {
            Ok(Ok(reply)) => return Ok(Ok(reply)),
            Ok(Err(kube::Error::Api(status))) => return Ok(Err((status.code, status.message))),
            // The parser's own message can quote the reply, which may hold a token.
            Ok(Err(kube::Error::SerdeError(_))) => {
                return Ok(Err((200, "the reply is malformed".into())));
            }
            Ok(Err(kube::Error::BuildRequest(_))) => {
                return Ok(Err((404, "nothing has such a name".into())));
            }
            Ok(Err(error @ kube::Error::Auth(_))) => {
                return Err(self.about(transport::no_credential(&error, &self.user)));
            }
            Ok(Err(error)) if tls::error_in(&error).is_some() => (
                root_cause(&error),
                "check the kubeconfig's `server`, `tls-server-name` and certificates; a rebuilt cluster needs a new one",
            ),
            Ok(Err(_)) if self.has_proxy => (
                "the proxy is down, or did not put the connection through".to_owned(),
                "check `proxy-url` or HTTPS_PROXY, and that the proxy can reach the cluster",
            ),
            Ok(Err(error)) => (root_cause(&error), IS_IT_UP),
            Err(_) => ("no answer in time".to_owned(), IS_IT_UP),
        };
        let message = format!("cannot reach {}: {cause}", self.server);
        Err(self.about(Problem::new(Reason::Unavailable, message, hint)))
    }

    /// `None` for a refusal with one of these codes.
    fn unless<T>(&self, codes: &[u16], reply: Result<T, Refusal>) -> Result<Option<T>> {
        match reply {
            Err((code, _)) if codes.contains(&code) => Ok(None),
            reply => reply.map(Some).map_err(|it| self.refusal(it)),
        }
    }

    fn key_set_refusal(&self, (code, _): Refusal) -> Problem {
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
            _ => return self.refusal((code, "it did not give its key set".into())),
        };
        self.about(Problem::new(reason, message, hint))
    }

    fn refusal(&self, (code, detail): Refusal) -> Problem {
        let (reason, hint) = match code {
            401 => {
                let hint = match self.user.auth_provider {
                    Some(_) => {
                        "if its stored token has expired, any one kubectl call with this context renews it"
                    }
                    None => "it is missing, wrong or expired: renew it",
                };
                let message = "the API server does not accept the credential (401)";
                return self.about(Problem::new(Reason::Denied, message, hint));
            }
            403 => (Reason::Denied, "grant that to the user, or use another context"),
            409 => (Reason::Conflict, "someone else wrote first; try again"),
            429 | 500.. => (Reason::Unavailable, "try again once the API server is healthy"),
            _ => (Reason::Refused, "check that the address is an API server's"),
        };
        self.about(Problem::new(reason, format!("the API server answered {code}: {detail}"), hint))
    }

    fn about(&self, problem: Problem) -> Problem {
        problem.about(&self.subject)
    }
}

impl ServiceAccounts for Cluster {
    async fn names(&self, namespace: &str) -> Result<Vec<String>> {
        let reply = self.send(self.accounts(namespace).list(&ListParams::default())).await?;
        let list = reply.map_err(|it| self.refusal(it))?;
        Ok(list.into_iter().filter_map(|account| account.metadata.name).collect())
    }

    async fn deployed(&self, account: &ServiceAccount) -> Result<Deployed> {
        self.running_as(account).await
    }

    async fn token(&self, account: &ServiceAccount, audience: &str) -> Result<SecretString> {
        self.request_token(account, audience, TOKEN_LIFE).await
    }
}

/// Leaves out a user and a password.
fn origin(url: &Uri) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default())
}
