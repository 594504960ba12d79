//! The one HTTP client and TLS stack. The AWS SDK sends through it too.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use keywell_model::{Problem, Reason, Result};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use url::{Host, Url};

pub use reqwest::{Method, RequestBuilder, StatusCode};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(8);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 8 << 20;
/// A party that asks for a longer pause is left alone until the next run.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(15);

/// A client with timeouts and bounded replies. It follows no redirect, so a credential goes only
/// to the host it was meant for.
#[derive(Debug, Clone)]
pub struct Http {
    client: reqwest::Client,
    roots: Arc<RootCertStore>,
}

impl Http {
    /// Trusts the public CAs that are compiled in (which need no parsing at start-up), the files
    /// named by `SSL_CERT_FILE` and `AWS_CA_BUNDLE`, and `extra_roots`.
    pub fn new(extra_roots: impl IntoIterator<Item = CertificateDer<'static>>) -> Result<Self> {
        let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
        roots.add_parsable_certificates(extra_roots);
        let variables = ["SSL_CERT_FILE", "AWS_CA_BUNDLE"];
        let mut files: Vec<_> = variables.iter().filter_map(std::env::var_os).collect();
        files.dedup();
        for file in files {
            match CertificateDer::pem_file_iter(&file) {
                Ok(certificates) => drop(roots.add_parsable_certificates(certificates.flatten())),
                Err(error) => tracing::warn!(?file, %error, "cannot read a CA bundle"),
            }
        }
        Self::with_roots(roots)
    }

    /// A client that also trusts the CAs in `ca_pem`.
    pub fn trusting(&self, ca_pem: Option<&str>) -> Result<Self> {
        let Some(ca_pem) = ca_pem else {
            return Ok(self.clone());
        };
        let mut roots = RootCertStore::clone(&self.roots);
        let certificates = CertificateDer::pem_slice_iter(ca_pem.as_bytes()).flatten();
        match roots.add_parsable_certificates(certificates) {
            (0, _) => Err(Problem::new(
                Reason::InvalidConnection,
                "the CA holds no certificate",
                "give it as PEM, starting with -----BEGIN CERTIFICATE-----",
            )),
            _ => Self::with_roots(roots),
        }
    }

    fn with_roots(roots: RootCertStore) -> Result<Self> {
        let broken = |error: &dyn Error| {
            let message = format!("cannot set up TLS: {error}");
            Problem::new(Reason::InvalidStack, message, "check the proxy and CA variables")
        };
        let roots = Arc::new(roots);
        // Every handshake also sends a share of the first classical group. X25519's comes free with
        // the hybrid; the default, P-384, is much of a cold start.
        let kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
        let provider = Arc::new(CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() });
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| broken(&error))?
            .with_root_certificates(Arc::clone(&roots))
            .with_no_client_auth();
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(TIMEOUT)
            // Shorter than servers' own limits: a create sent on a dead connection is not retried.
            .pool_idle_timeout(Duration::from_secs(4))
            .user_agent(concat!("keywell/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| broken(&error))?;
        Ok(Self { client, roots })
    }

    pub fn request(&self, method: Method, url: &str) -> RequestBuilder {
        self.client.request(method, url)
    }

    /// Sends a request, retrying as far as `repeat` allows. Any status is a [`Reply`].
    pub async fn send(&self, request: RequestBuilder, repeat: Repeat) -> Result<Reply> {
        let request = request.build().map_err(|error| {
            let message = format!("cannot form the request: {}", root_cause(&error));
            Problem::new(Reason::InvalidConnection, message, "check the URL and the credential")
        })?;
        let attempt = || async {
            let copy = request.try_clone().ok_or(Setback::Failed(Failure::NotRepeatable))?;
            match self.exchange(copy).await.map_err(Setback::Failed)? {
                reply if reply.is_passing_fault() => Err(Setback::Answered(Box::new(reply))),
                reply => Ok(reply),
            }
        };
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(150));
        let outcome = attempt
            .retry(backoff.with_max_times(3).with_jitter())
            .when(|setback| setback.may_retry(repeat))
            .adjust(|setback, delay| delay.map(|delay| delay.max(setback.requested_pause())))
            .await;
        match outcome {
            Ok(reply) => Ok(reply),
            Err(Setback::Answered(reply)) => Ok(*reply),
            Err(Setback::Failed(failure)) => Err(Problem::new(
                Reason::Unavailable,
                format!("{}: {failure}", request.url().origin().ascii_serialization()),
                "check that the address is right and reachable, and that its CA is trusted",
            )),
        }
    }

    /// One attempt, with the body read up to the size limit.
    pub(crate) async fn exchange(&self, request: reqwest::Request) -> Result<Reply, Failure> {
        let mut response = self.client.execute(request).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err(Failure::TooLarge);
            }
            body.extend_from_slice(&chunk);
        }
        let headers = std::mem::take(response.headers_mut());
        Ok(Reply { status: response.status(), headers, body })
    }
}

/// Whether a request may be sent again when its first fate is unknown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    Safe,
    /// A create: it is repeated only when the server certainly did not act on it.
    Unsafe,
}

/// No `Debug`: the body may hold a token.
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Parses the body. The error quotes none of it.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|_| {
            let message = "the reply is not the JSON that was expected";
            Problem::new(Reason::Refused, message, "check that the URL names the right service")
        })
    }

    pub(crate) fn is_passing_fault(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS || self.status.is_server_error()
    }
}

/// Checks a URL that a credential or a token will be sent to.
pub fn check_private_channel(url: &str) -> Result<()> {
    let is_private = Url::parse(url).is_ok_and(|url| {
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        let is_plain = url.authority().find('@').is_none()
            && url.query().is_none()
            && url.fragment().is_none();
        is_plain && (url.scheme() == "https" || (url.scheme() == "http" && is_loopback))
    });
    if is_private {
        return Ok(());
    }
    let hint = "give it as https://host[:port][/path], with no user name, query or fragment";
    Err(Problem::new(Reason::InvalidConnection, "the URL is not a plain https address", hint))
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("no answer in time")]
    Timeout,
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("the reply is larger than {} MiB", MAX_REPLY_BYTES >> 20)]
    TooLarge,
    #[error("a streamed request cannot be sent")]
    NotRepeatable,
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            Self::Timeout
        } else if error.is_connect() {
            Self::Connect(root_cause(&error))
        } else {
            Self::Broken(root_cause(&error))
        }
    }
}

enum Setback {
    Answered(Box<Reply>),
    Failed(Failure),
}

impl Setback {
    fn may_retry(&self, repeat: Repeat) -> bool {
        match self {
            Self::Answered(reply) => {
                let harmless = repeat == Repeat::Safe || reply.status.is_client_error();
                harmless && self.requested_pause() <= MAX_RETRY_AFTER
            }
            Self::Failed(Failure::Connect(_)) => true,
            Self::Failed(Failure::Broken(_)) => repeat == Repeat::Safe,
            // Waiting out several timeouts would hold up the work that does not need this host.
            Self::Failed(Failure::Timeout | Failure::TooLarge | Failure::NotRepeatable) => false,
        }
    }

    /// `Retry-After`, which is either seconds or a date.
    fn requested_pause(&self) -> Duration {
        let Self::Answered(reply) = self else {
            return Duration::ZERO;
        };
        let value = reply.header(RETRY_AFTER.as_str()).unwrap_or_default().trim();
        let until_date = || {
            let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
            date.duration_since(Timestamp::now()).try_into().ok()
        };
        value.parse().ok().map(Duration::from_secs).or_else(until_date).unwrap_or_default()
    }
}

pub fn root_cause(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let text = causes.last().map(ToString::to_string).unwrap_or_default();
    // rustls gives the time of day with an expired certificate, which would make each status differ.
    text.split(": verification time").next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answered(status: u16, retry_after: &str) -> Setback {
        let headers = HeaderMap::from_iter([(RETRY_AFTER, retry_after.parse().unwrap())]);
        let status = StatusCode::from_u16(status).unwrap();
        Setback::Answered(Box::new(Reply { status, headers, body: Vec::new() }))
    }

    #[test]
    fn a_create_is_repeated_only_when_it_cannot_have_landed() {
        assert!(answered(429, "1").may_retry(Repeat::Unsafe));
        assert!(!answered(502, "1").may_retry(Repeat::Unsafe));
        assert!(answered(502, "1").may_retry(Repeat::Safe));
        assert!(!Setback::Failed(Failure::Broken(String::new())).may_retry(Repeat::Unsafe));
    }

    #[test]
    fn a_long_retry_after_ends_the_attempts() {
        assert_eq!(answered(429, "3").requested_pause(), Duration::from_secs(3));
        assert!(!answered(429, "600").may_retry(Repeat::Safe));
        assert!(!answered(429, "Fri, 01 Jan 2100 00:00:00 GMT").may_retry(Repeat::Safe));
    }

    #[test]
    fn credentials_travel_encrypted_or_on_loopback() {
        for good in ["https://vault.example:8200", "http://127.0.0.1:8200/"] {
            assert!(check_private_channel(good).is_ok(), "{good}");
        }
        for bad in ["http://vault.example", "https://u:p@vault.example", "vault.example"] {
            assert!(check_private_channel(bad).is_err(), "{bad}");
        }
    }
}
