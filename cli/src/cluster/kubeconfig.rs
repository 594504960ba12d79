//! Reads a context out of the kubeconfig files, as kubectl does.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use keywell_model::text::{decode, join};
use keywell_model::{Problem, Reason, Result};
use kube::Config;
use kube::config::{AuthInfo, KubeConfigOptions, Kubeconfig, KubeconfigError, LoadDataError};
use secrecy::{ExposeSecret, SecretString};

use crate::base::suggest;

pub(super) async fn load(context: &str) -> Result<Config> {
    select(read()?, context).await
}

/// The current context of a node's own file. A service account's token is not to change keys.
pub(super) async fn load_file(path: &Path) -> Result<Config> {
    let hint = "run this as root on a control plane node, and check the distribution; or pass its admin's file as --kubeconfig";
    let kubeconfig = Kubeconfig::read_from(path).map_err(|it| explain(it).with_hint(hint))?;
    let context = kubeconfig.current_context.clone().filter(|name| !name.is_empty());
    let config = select(kubeconfig, &context.ok_or(unusable("it has no current context"))?).await?;
    let user = &config.auth_info;
    if user.client_certificate.is_none() && user.client_certificate_data.is_none() {
        return Err(unusable("it has no client certificate").with_hint(hint));
    }
    Ok(config)
}

async fn select(mut kubeconfig: Kubeconfig, context: &str) -> Result<Config> {
    let names = kubeconfig.contexts.iter().map(|known| &known.name);
    let Some(named) = kubeconfig.contexts.iter().find(|known| known.name == context) else {
        let hint = suggest(context, names).unwrap_or("check KUBECONFIG".into());
        return Err(Problem::new(Reason::NotFound, "the kubeconfig has no such context", hint));
    };
    let name = named.context.as_ref().map(|it| it.cluster.clone());
    let cluster = kubeconfig.clusters.iter_mut().find(|it| Some(&it.name) == name.as_ref());
    let mut has_own_proxy = false;
    if let Some(cluster) = cluster.and_then(|it| it.cluster.as_mut()) {
        tidy_path(&mut cluster.certificate_authority);
        tidy(&mut cluster.certificate_authority_data);
        tidy(&mut cluster.tls_server_name);
        tidy(&mut cluster.proxy_url);
        has_own_proxy = cluster.proxy_url.is_some();
        if let Some(server) = cluster.server.as_mut().filter(|it| !it.contains("://")) {
            server.insert_str(0, "https://");
        }
    }
    let options = KubeConfigOptions { context: Some(context.to_owned()), ..Default::default() };
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(explain)?;
    let server = &config.cluster_url;
    if !has_own_proxy && matches!(server.host(), Some("localhost" | "127.0.0.1" | "[::1]")) {
        config.proxy_url = None;
    }
    // kubectl, too, sends no credential in the clear.
    if server.scheme_str() != Some("https") {
        config.auth_info = AuthInfo::default();
    }
    tidy_user(&mut config.auth_info)?;
    Ok(config)
}

/// Merges the files, and passes over those that are not there.
fn read() -> Result<Kubeconfig> {
    let paths: Vec<PathBuf> = match std::env::var_os("KUBECONFIG").filter(|it| !it.is_empty()) {
        Some(list) => std::env::split_paths(&list).collect(),
        None => std::env::home_dir().iter().map(|home| home.join(".kube/config")).collect(),
    };
    let mut merged = None::<Kubeconfig>;
    for path in &paths {
        let file = match Kubeconfig::read_from(path) {
            Err(KubeconfigError::ReadConfig(error, _)) if error.kind() == ErrorKind::NotFound => {
                continue;
            }
            file => file.map_err(|error| explain(error).about(path.display()))?,
        };
        let file = Kubeconfig { kind: None, api_version: None, ..file };
        merged = Some(merged.unwrap_or_default().merge(file).map_err(explain)?);
    }
    merged.ok_or_else(|| {
        let message =
            format!("there is no kubeconfig at {}", join(paths.iter().map(|it| it.display())));
        Problem::new(Reason::NotFound, message, "name the file in KUBECONFIG")
    })
}

fn tidy_user(user: &mut AuthInfo) -> Result<()> {
    for path in [&mut user.client_certificate, &mut user.client_key, &mut user.token_file] {
        tidy_path(path);
    }
    tidy(&mut user.client_certificate_data);
    for secret in [&mut user.client_key_data, &mut user.token] {
        let mut text = secret.take().map(|it| it.expose_secret().to_owned());
        tidy(&mut text);
        *secret = text.map(SecretString::from);
    }
    for name in [&mut user.username, &mut user.impersonate, &mut user.impersonate_uid] {
        name.take_if(|name| name.is_empty());
    }
    // The file outranks `token`, and usually ends in a line break.
    if let Some(path) = user.token_file.take() {
        match std::fs::read(&path) {
            Ok(bytes) => user.token = Some(decode(&bytes).trim().into()),
            Err(_) if user.token.is_some() => {}
            Err(error) => {
                return Err(unusable(format!("cannot read its `tokenFile` {path}: {error}")));
            }
        }
    }
    Ok(())
}

/// To kubectl an empty field is an absent one, and base64 may be in lines.
fn tidy(field: &mut Option<String>) {
    let text = field.take().map(|text| text.split_whitespace().collect::<String>());
    *field = text.filter(|text| !text.is_empty());
}

/// An empty path has by now become that of the file's folder.
fn tidy_path(path: &mut Option<String>) {
    path.take_if(|path| path.is_empty() || path.ends_with(std::path::MAIN_SEPARATOR));
}

/// The library's own text may quote the file, with its secrets.
fn explain(error: KubeconfigError) -> Problem {
    use KubeconfigError as Error;
    unusable(match error {
        Error::ReadConfig(error, _) => format!("cannot read it: {error}"),
        Error::Parse(error) => {
            let line = error.location().map(|at| format!(" at line {}", at.line()));
            let message = format!("it is not a kubeconfig's YAML{}", line.unwrap_or_default());
            let hint = "if kubectl takes it, use the copy that `kubectl config view --raw --flatten` prints";
            return unusable(message).with_hint(hint);
        }
        Error::LoadClusterOfContext(name) => format!("the kubeconfig has no cluster `{name}`"),
        Error::MissingClusterUrl | Error::ParseClusterUrl(_) => "its `server` is not a URL".into(),
        Error::ParseProxyUrl(_) => "its `proxy-url`, or HTTPS_PROXY, is not a URL".into(),
        Error::ParseNoProxy(_) => "NO_PROXY is not a list of hosts and networks".into(),
        Error::LoadCertificateAuthority(LoadDataError::ReadFile(error, path)) => {
            format!("cannot read its `certificate-authority` {}: {error}", path.display())
        }
        Error::LoadCertificateAuthority(_) => {
            "its `certificate-authority-data` is not base64".into()
        }
        Error::ParseCertificates(_) => "its certificate authority is not PEM".into(),
        _ => "it names no cluster".into(),
    })
}

pub(super) fn unusable(message: impl AsRef<str>) -> Problem {
    Problem::new(Reason::InvalidConnection, message, "correct the kubeconfig, or get a new one")
}
