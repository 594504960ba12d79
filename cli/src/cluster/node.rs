//! What a control plane node asks of its cluster, and of each API server by its own address.

use std::collections::BTreeSet;
use std::path::Path;

use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use keywell_model::keys::PublicKey;
use keywell_model::{Period, Problem, Reason, Result, state, text};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::{Cluster, SYSTEM, kubeconfig};
use crate::base::{ApiServer, Keys, Process, Roster, ServiceAccount};

/// Every distribution's serving certificate has this name, and not every one has the address.
const SERVER_NAME: &str = "kubernetes.default.svc";
const ROSTER_KEY: &str = "roster.json";
const KUBEADM_MAP: &str = "kubeadm-config";
const KUBEADM_KEY: &str = "ClusterConfiguration";
const IDENTITY: &str = "apiserver.kubernetes.io/identity=kube-apiserver";
const HOSTNAME: &str = "kubernetes.io/hostname";
/// Nothing trusts it, so a probe's token opens nothing.
const PROBE_AUDIENCE: &str = "keywell-probe";

/// A value, and the version that a write of it has to replace.
pub struct Read<T> {
    pub value: T,
    pub version: Option<String>,
}

impl Cluster {
    /// The file's current context; with `server`, that API server and not a load balancer.
    pub async fn on_node(file: &Path, server: Option<&str>) -> Result<Self> {
        let subject = file.display().to_string();
        let mut config = kubeconfig::load_file(file).await.map_err(|it| it.about(&subject))?;
        if let Some(server) = server {
            let url = server.parse().ok().filter(|_| server.starts_with("https://"));
            config.cluster_url = url.ok_or_else(|| {
                let message = format!("`{server}` is not an API server's address");
                Problem::new(Reason::InvalidInput, message, "write it as https://HOST:PORT")
            })?;
            (config.tls_server_name, config.proxy_url) = (Some(SERVER_NAME.to_owned()), None);
        }
        Self::with(server.map_or(subject, str::to_owned), config)
    }

    /// Also returns the token by which it has learnt what the server signs with.
    pub async fn api_server(&self) -> Result<(ApiServer, SecretString)> {
        // While it starts, it answers even an administrator with 403.
        self.send(self.get("/readyz")).await?.map_err(|(code, _)| {
            self.refusal((if code == 403 { 503 } else { code }, "it is not ready".into()))
        })?;
        let (account, life) = (ServiceAccount::new(SYSTEM, "default"), ApiServer::UNCAPPED);
        let token = self.request_token(&account, PROBE_AUDIENCE, life).await?;
        let (accepted, metrics) =
            (self.key_set().await?.keys, self.need(self.get("/metrics")).await?);
        let server = describe(token.expose_secret(), &metrics, accepted);
        let unreadable = || self.refusal((200, "its token or its metrics are unreadable".into()));
        Ok((server.ok_or_else(unreadable)?, token))
    }

    pub async fn takes_probe(&self, token: &SecretString) -> Result<bool> {
        let mut review = TokenReview::default();
        review.spec.token = Some(token.expose_secret().to_owned());
        review.spec.audiences = Some(vec![PROBE_AUDIENCE.to_owned()]);
        let reviews = Api::<TokenReview>::all(self.client.clone());
        let reply = self.need(reviews.create(&PostParams::default(), &review)).await?;
        Ok(reply.status.and_then(|status| status.authenticated) == Some(true))
    }

    /// Where nodes rotate, the API server also lists keys that must stay unpublished.
    pub async fn keys_to_push(&self) -> Result<Keys> {
        let keys = self.keys().await?;
        // Most who push may not read it.
        if self.roster().await.is_ok_and(|roster| !roster.value.nodes.is_empty()) {
            let message = "its nodes rotate and publish their own keys";
            return Err(self.about(Problem::new(Reason::Claimed, message, "leave out --context")));
        }
        Ok(keys)
    }

    /// Empty if there is none.
    pub async fn roster(&self) -> Result<Read<Roster>> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), SYSTEM);
        let Some(secret) = self.need(secrets.get_opt(Roster::SECRET)).await? else {
            return Ok(Read { value: Roster::default(), version: None });
        };
        let version = secret.resource_version();
        let bytes = secret.data.and_then(|mut data| data.remove(ROSTER_KEY)).unwrap_or_default();
        let name = format!("the Secret {SYSTEM}/{}", Roster::SECRET);
        Ok(Read { value: state::decode(&name, &bytes.0)?, version })
    }

    /// A roster with no node is deleted.
    pub async fn put_roster(&self, roster: &Roster, version: Option<String>) -> Result<()> {
        let secrets = Api::<Secret>::namespaced(self.client.clone(), SYSTEM);
        if roster.nodes.is_empty() {
            let only_if = Preconditions { resource_version: version, uid: None };
            let options = DeleteParams::default().preconditions(only_if);
            return self.need(secrets.delete(Roster::SECRET, &options)).await.map(drop);
        }
        let data = [(ROSTER_KEY.to_owned(), ByteString(state::encode(roster)))];
        let (mut secret, options) =
            (Secret { data: Some(data.into()), ..Secret::default() }, PostParams::default());
        secret.metadata.name = Some(Roster::SECRET.to_owned());
        secret.metadata.resource_version.clone_from(&version);
        match version {
            Some(_) => self.need(secrets.replace(Roster::SECRET, &options, &secret)).await,
            None => self.need(secrets.create(&options, &secret)).await,
        }
        .map(drop)
    }

    /// The hosts on which an API server has run within the hour.
    pub async fn server_hosts(&self) -> Result<BTreeSet<String>> {
        let leases = Api::<Lease>::namespaced(self.client.clone(), SYSTEM);
        let found = self.need(leases.list(&ListParams::default().labels(IDENTITY))).await?;
        let host = |it: Lease| it.labels().get(HOSTNAME).cloned().unwrap_or(it.name_any());
        Ok(found.into_iter().map(|lease| host(lease).to_lowercase()).collect())
    }

    /// Spares the hour for which a stopped API server's lease would stall its peers.
    pub async fn forget_server_host(&self, hostname: &str) -> Result<()> {
        let leases = Api::<Lease>::namespaced(self.client.clone(), SYSTEM);
        let own = ListParams::default().labels(&format!("{IDENTITY},{HOSTNAME}={hostname}"));
        self.need(leases.delete_collection(&DeleteParams::default(), &own)).await.map(drop)
    }

    /// These show a server that has been down for longer, if it has a kubelet.
    pub async fn control_plane_nodes(&self) -> Result<BTreeSet<String>> {
        let nodes = Api::<Node>::all(self.client.clone());
        let marked = ListParams::default().labels("node-role.kubernetes.io/control-plane");
        Ok(self.need(nodes.list_metadata(&marked)).await?.iter().map(|it| it.name_any()).collect())
    }

    /// As `namespace/name`. The tokens themselves are not fetched.
    pub async fn token_secrets(&self) -> Result<Vec<String>> {
        let secrets = Api::<Secret>::all(self.client.clone());
        let tokens = ListParams::default().fields("type=kubernetes.io/service-account-token");
        let found = self.need(secrets.list_metadata(&tokens)).await?.into_iter();
        Ok(found
            .map(|it| format!("{}/{}", it.namespace().unwrap_or_default(), it.name_any()))
            .collect())
    }

    /// kubeadm's ClusterConfiguration.
    pub async fn kubeadm_config(&self) -> Result<Option<String>> {
        Ok(self.kubeadm_map().await?.and_then(|map| map.data?.remove(KUBEADM_KEY)))
    }

    pub async fn edit_kubeadm_config(&self, edit: impl Fn(&str) -> Result<String>) -> Result<()> {
        let Some(mut map) = self.kubeadm_map().await? else { return Ok(()) };
        if let Some(config) = map.data.as_mut().and_then(|data| data.get_mut(KUBEADM_KEY)) {
            *config = edit(config)?;
        }
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), SYSTEM);
        self.need(maps.replace(KUBEADM_MAP, &PostParams::default(), &map)).await.map(drop)
    }

    async fn kubeadm_map(&self) -> Result<Option<ConfigMap>> {
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), SYSTEM);
        self.unless(&[404], self.send(maps.get(KUBEADM_MAP)).await?)
    }

    async fn need<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        self.send(call).await?.map_err(|refusal| self.refusal(refusal))
    }
}

fn describe(token: &str, metrics: &str, accepted: Vec<PublicKey>) -> Option<ApiServer> {
    let mut parts = token.split('.').map(|it| serde_json::from_slice(&text::base64(it)?).ok());
    let (header, claims): (Value, Value) = (parts.next()??, parts.next()??);
    let metric =
        |name: &str| metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    // Large counts are printed with an exponent.
    let stale_tokens = metric("serviceaccount_stale_tokens_total")?.parse::<f64>().ok()? as u64;
    Some(ApiServer {
        issuer: claims["iss"].as_str()?.to_owned(),
        signer: header["kid"].as_str()?.parse().ok()?,
        accepted,
        token_life: Period::from_secs(
            claims["exp"].as_u64()?.checked_sub(claims["iat"].as_u64()?)?,
        ),
        process: Process {
            started: metric("process_start_time_seconds")?.to_owned(),
            stale_tokens,
        },
    })
}
