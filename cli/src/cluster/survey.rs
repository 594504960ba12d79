//! What runs in a cluster: its API servers, and a service account's pods.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use keywell_model::Result;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::Value;

use super::{Cluster, SYSTEM};
use crate::base::{ControlPlane, Deployed, Pod, ServiceAccount};

impl Cluster {
    pub async fn control_plane(&self) -> Result<ControlPlane> {
        let discovery = self.send(self.get("/.well-known/openid-configuration")).await?;
        let discovery = self.unless(&[404], discovery)?.unwrap_or_default();
        let discovery: Value = serde_json::from_str(&discovery).unwrap_or_default();
        let mut found = ControlPlane {
            signer: discovery["issuer"].as_str().map(str::to_owned),
            ..ControlPlane::default()
        };
        if found.signer.is_some() {
            found.keys =
                self.key_set().await?.keys.iter().map(|key| key.fingerprint().clone()).collect();
        }
        let pods = Api::<core::Pod>::namespaced(self.client.clone(), SYSTEM);
        let reply =
            self.send(pods.list(&ListParams::default().labels("tier=control-plane"))).await?;
        for pod in reply.map_err(|it| self.refusal(it))? {
            let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
            let words = containers.flat_map(|it| it.command.iter().chain(&it.args).flatten());
            let issuers = words.filter_map(|word| word.strip_prefix("--service-account-issuer="));
            let issuers: Vec<_> = issuers.map(str::to_owned).collect();
            if !issuers.is_empty() {
                found.servers.insert(pod.name_any(), issuers);
            }
        }
        found.kubeadm_config = self.kubeadm_config().await?.unwrap_or_default();
        Ok(found)
    }

    /// `group` is written with its version.
    pub async fn serves(&self, group: &str, kind: &str) -> Result<bool> {
        let reply = self.send(self.client.list_api_group_resources(group)).await?;
        let list: APIResourceList = self.unless(&[404], reply)?.unwrap_or_default();
        Ok(list.resources.iter().any(|resource| resource.kind == kind))
    }

    pub(super) async fn running_as(&self, account: &ServiceAccount) -> Result<Deployed> {
        let ServiceAccount { namespace, name } = account;
        let reply = self.send(self.accounts(namespace).get(name)).await?;
        let annotations = reply.map_err(|it| self.refusal(it))?.annotations().clone();
        let pods = Api::<core::Pod>::namespaced(self.client.clone(), namespace);
        let running = format!("spec.serviceAccountName={name},status.phase=Running");
        let reply = self.send(pods.list(&ListParams::default().fields(&running))).await?;
        let pods = reply.map_err(|it| self.refusal(it))?;
        Ok(Deployed { annotations, pods: pods.into_iter().map(pod).collect() })
    }
}

fn pod(pod: core::Pod) -> Pod {
    let (name, annotations) = (pod.name_any(), pod.annotations().clone());
    let spec = pod.spec.unwrap_or_default();
    let containers = spec.containers.into_iter().map(|container| {
        let variables = container.env.into_iter().flatten();
        (container.name, variables.map(|it| (it.name, it.value.unwrap_or_default())).collect())
    });
    Pod { name, annotations, containers: containers.collect() }
}
