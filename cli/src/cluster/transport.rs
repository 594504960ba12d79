//! A client for a context. kube's own refuses certificates that kubectl takes, and has no hook
//! for that, so its parts are put together here.

use std::io::ErrorKind;
use std::sync::Arc;

use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioExecutor;
use keywell_model::text::base64;
use keywell_model::{Problem, Reason, Result};
use keywell_shared::io::tls::{self, Verifier};
use kube::client::{AuthError, Body, ConfigExt};
use kube::config::AuthInfo;
use kube::{Client, Config};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore};
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder};

use super::kubeconfig::unusable;

pub(super) fn client(mut config: Config) -> Result<Client> {
    let tls = tls_config(&mut config)?;
    let name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
    let name = name.map_err(|_| unusable("its `tls-server-name` is not a host name"))?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);

    let Some(url) = &config.proxy_url else {
        return over(secured(tcp, &tls, name), &config);
    };
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy.ok_or(unusable("its proxy is not an http, https or socks5 one"))?;
    if proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        return over(secured(socks, &tls, name), &config);
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), secured(tcp, &tls, None));
    if let Some(header) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(header.clone());
    }
    over(secured(tunnel, &tls, name), &config)
}

fn secured<C>(
    inner: C,
    tls: &ClientConfig,
    name: Option<ServerName<'static>>,
) -> HttpsConnector<C> {
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
    if let Some(name) = name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    builder.enable_http1().wrap_connector(inner)
}

fn over(
    connector: impl Connect + Clone + Send + Sync + 'static,
    config: &Config,
) -> Result<Client> {
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let explain = |error| no_credential(&error, &config.auth_info);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer().map_err(explain)?)
        .layer(config.extra_headers_layer().map_err(explain)?)
        .map_err(BoxError::from)
        .service(http.build::<_, Body>(connector));
    Ok(Client::new(service, &config.default_namespace))
}

fn tls_config(config: &mut Config) -> Result<ClientConfig> {
    let identity = take_identity(&mut config.auth_info)?;
    if identity.is_some() {
        config.auth_info.exec = None;
    }
    if config.root_cert.is_some() && config.accept_invalid_certs {
        return Err(unusable("it has both a certificate authority and `insecure-skip-tls-verify`"));
    }
    let authorities = config.root_cert.clone();
    let authorities = authorities.map(|all| all.into_iter().map(CertificateDer::from).collect());
    if authorities.as_ref().is_some_and(Vec::is_empty) {
        return Err(unusable("its certificate authority is not PEM"));
    }
    let verifier = authorities.map(|all| Verifier::new(RootCertStore::empty(), all));
    let tls = config.rustls_client_config();
    let mut tls = tls.map_err(|error| no_credential(&error, &config.auth_info))?;
    if let Some(verifier) = verifier {
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(tls)
}

/// The client certificate goes to the server unread: rustls cannot parse MicroK8s's, an X.509 v1.
fn take_identity(user: &mut AuthInfo) -> Result<Option<CertifiedKey>> {
    let load = |field: &str, data: Option<&str>, path: Option<String>| match (data, path) {
        (Some(data), _) => {
            base64(data).map(Some).ok_or(format!("its `{field}-data` is not base64"))
        }
        (None, Some(path)) => std::fs::read(&path)
            .map(Some)
            .map_err(|error| format!("cannot read its `{field}` {path}: {error}")),
        (None, None) => Ok(None),
    };
    let (chain, key) = (user.client_certificate_data.take(), user.client_key_data.take());
    let chain = load("client-certificate", chain.as_deref(), user.client_certificate.take());
    let key =
        load("client-key", key.as_ref().map(ExposeSecret::expose_secret), user.client_key.take());
    let Some(chain) = chain.map_err(unusable)? else {
        return Ok(None);
    };
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain).flatten().collect();
    if chain.is_empty() {
        return Err(unusable("its client certificate is not PEM"));
    }
    let key = PrivateKeyDer::from_pem_slice(&key.map_err(unusable)?.unwrap_or_default());
    let key = key.map_err(|_| unusable("its client key is missing, encrypted or not PEM"))?;
    let key = tls::provider().key_provider.load_private_key(key).map_err(|_| {
        unusable("its client key is not RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519")
    })?;
    let identity = CertifiedKey::new(chain, key);
    if identity.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(unusable("its client key is not that of its client certificate"));
    }
    Ok(Some(identity))
}

/// The library's own text may quote a plugin's output, with its token.
pub(super) fn no_credential(error: &kube::Error, user: &AuthInfo) -> Problem {
    let plugin = user.exec.as_ref().and_then(|exec| exec.command.as_deref()).unwrap_or_default();
    let run_it = "run kubectl once with this context, and do what the plugin asks";
    let (message, hint) = match (error, &user.auth_provider) {
        (kube::Error::Auth(_), Some(provider)) => (
            format!(
                "its auth-provider `{}` has stored no token that keywell can use",
                provider.name
            ),
            "run kubectl once with this context, or change to an `exec` plugin",
        ),
        (kube::Error::Auth(AuthError::AuthExecStart(cause)), _) => {
            let why = if cause.kind() == ErrorKind::NotFound {
                "is not installed"
            } else {
                "cannot be run"
            };
            (
                format!("its credential plugin `{plugin}` {why}"),
                "put it on the PATH, as an executable",
            )
        }
        (kube::Error::Auth(AuthError::AuthExecRun { out, .. }), _) => {
            (format!("its credential plugin `{plugin}` failed ({})", out.status), run_it)
        }
        (kube::Error::RustlsTls(_), _) if plugin.is_empty() => {
            return unusable(
                "a certificate of its authority is malformed, or it has none and the system neither",
            );
        }
        (kube::Error::RustlsTls(_), _) => (
            format!(
                "the certificate from its credential plugin `{plugin}` is an X.509 v1, or does not fit its key"
            ),
            "put the two in the kubeconfig, as `client-certificate` and `client-key`",
        ),
        _ if plugin.is_empty() => {
            return unusable(
                "its token, or the user to impersonate, has a character that no header may",
            );
        }
        _ => (format!("its credential plugin `{plugin}` printed no usable credential"), run_it),
    };
    Problem::new(Reason::InvalidConnection, message, hint)
}
