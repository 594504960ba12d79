//! The API server's issuer flags as each distribution takes them, with the steps that apply them.

use clap::ValueEnum;
use keywell_model::Name;

use super::api_server::Phase;
use super::quote::yaml;

pub(super) const FLAG: &str = "service-account-issuer";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Distribution {
    /// A patch for kubeadm's API server
    KubeadmPatch,
    /// A part of kubeadm's ClusterConfiguration, where a patch will not do
    Kubeadm,
    /// A file for k3s's config.yaml.d
    K3s,
    /// A file for RKE2's config.yaml.d
    Rke2,
    /// A part of k0s's ClusterConfig
    K0s,
    /// A patch for a Talos machine configuration that has `cluster.apiServer`
    Talos,
    /// The same for one that Talos 1.14 or later generated
    #[value(name = "talos-1.14")]
    TalosDocument,
}

impl Distribution {
    /// The others add to what the API server has, and so need not know that.
    pub(super) fn lists_old_issuers(self) -> bool {
        !matches!(self, Self::KubeadmPatch | Self::K3s | Self::Rke2)
    }

    pub(super) fn render(self, issuer: &Name, phase: Phase, new: &str, old: &[&str]) -> String {
        let back = match self {
            Self::Kubeadm => "take these out and apply phase 1 of `kubeadm-patch`",
            _ => "apply `--phase accept` again",
        };
        let (purpose, next) = match phase {
            Phase::Accept => (
                "Phase 1 of 2: accept the new issuer, and go on signing as the old one.",
                "Once every API server has this, go on with `--phase sign`.".to_owned(),
            ),
            Phase::Sign => (
                "Phase 2 of 2: sign as the new issuer, and go on accepting the old one.\n\
                 With several API servers, all must have phase 1 first. This REPLACES phase 1.",
                format!(
                    "What trusts the old issuer from outside the cluster refuses new tokens from now on.\nTo go back, {back}.\nKeep the new issuer listed, or its tokens are refused."
                ),
            ),
        };
        let header = format!(
            "{purpose}\n\n{}\n\n{next}\nLeave --api-audiences as it is.",
            self.steps(issuer)
        );
        let header = each(header.lines(), |line| format!("# {line}").trim_end().to_owned() + "\n");
        header + &self.settings(phase, new, old)
    }

    /// A file has the issuer's name, so that it never takes the place of another issuer's.
    fn steps(self, issuer: &Name) -> String {
        match self {
            Self::KubeadmPatch => KUBEADM_PATCH.replace("@NAME@", issuer.as_str()),
            Self::Kubeadm => KUBEADM.to_owned(),
            Self::K3s => rancher("k3s", "k3s", issuer),
            Self::Rke2 => rancher("rke2", "rke2-server", issuer),
            Self::K0s => K0S.to_owned(),
            Self::Talos => format!(
                "For Talos 1.13, and later with a configuration that has `cluster.apiServer`. For one that\n\
                 1.14 generated, use the snippet `talos-1.14`. Up to 1.12, Talos can list only one issuer.\n{TALOS}"
            ),
            Self::TalosDocument => format!(
                "For Talos 1.14 or later, with a configuration that has a KubeAPIServerConfig document.\n{TALOS}"
            ),
        }
    }

    fn settings(self, phase: Phase, new: &str, old: &[&str]) -> String {
        let all = match phase {
            Phase::Accept => [old, &[new]].concat(),
            Phase::Sign => [&[new], old].concat(),
        };
        let flag = |issuer: &str| yaml(&format!("--{FLAG}={issuer}"));
        let list = |indent: &str| each(&all, |issuer| format!("{indent}- {}\n", yaml(issuer)));
        match self {
            Self::KubeadmPatch => {
                let place = if phase == Phase::Sign { "1" } else { "-" };
                let value = flag(new);
                format!("- op: add\n  path: /spec/containers/0/command/{place}\n  value: {value}\n")
            }
            // With no `kind`, kubeadm cannot take this for a whole configuration, and reset the rest.
            Self::Kubeadm => {
                let entry =
                    |issuer: &&str| format!("    - name: {FLAG}\n      value: {}\n", yaml(issuer));
                format!("apiServer:\n  extraArgs:\n{}", each(&all, entry))
            }
            Self::K3s | Self::Rke2 => {
                let place = if phase == Phase::Sign { '-' } else { '+' };
                format!("kube-apiserver-arg+:\n  - {}\n", yaml(&format!("{FLAG}{place}={new}")))
            }
            Self::K0s => format!(
                "spec:\n  api:\n    extraArgs:\n      {FLAG}: {}\n    rawArgs:\n{}",
                yaml(all[0]),
                each(&all[1..], |issuer| format!("      - {}\n", flag(issuer))),
            ),
            Self::Talos => {
                format!(
                    "cluster:\n  apiServer:\n    extraArgs:\n      {FLAG}:\n{}",
                    list("        ")
                )
            }
            Self::TalosDocument => format!(
                "apiVersion: v1alpha1\nkind: KubeAPIServerConfig\nextraArgs:\n  {FLAG}:\n{}",
                list("    ")
            ),
        }
    }
}

const KUBEADM_PATCH: &str = "\
For kubeadm 1.22 or later. As root on each control plane node, one at a time:
1. Save this as /etc/kubernetes/patches/kube-apiserver-keywell-@NAME@+json.yaml
   Any patches that you use already must be in the same folder.
2. An issuer that is listed twice stops the API server. So take this one out of `extraArgs`, and delete
   any other patch that adds it or the cluster's own, as keywell 0.1.0's kube-apiserver+json.yaml does.
3. Have kubeadm write the manifests again from the ConfigMap kubeadm-config. Edits made by hand in
   /etc/kubernetes/manifests are lost, an issuer among them too: move them into the ConfigMap first.
  $ kubeadm upgrade node phase control-plane --patches /etc/kubernetes/patches --etcd-upgrade=false --certificate-renewal=false
4. kubeadm does not wait for the API server to be ready, so do that before the next node:
  $ kubectl --namespace kube-system wait pods --selector component=kube-apiserver --for condition=Ready --timeout 5m
Give the same --patches to every `kubeadm upgrade`, and as `patches.directory` to init and join.";

const KUBEADM: &str = "\
For kubeadm 1.31 or later (v1beta4). This is only a part of a ClusterConfiguration.
1. Put it in yours, in place of any service-account-issuer there. In a running cluster that is:
  $ kubectl --namespace kube-system edit configmap kubeadm-config
2. Remove any patch that lists an issuer: twice stops the API server.
3. As root on each control plane node, one at a time, with your --patches if you have any. Edits
   made by hand in /etc/kubernetes/manifests are lost.
  $ kubeadm upgrade node phase control-plane --etcd-upgrade=false --certificate-renewal=false
4. kubeadm does not wait for the API server to be ready, so do that before the next node:
  $ kubectl --namespace kube-system wait pods --selector component=kube-apiserver --for condition=Ready --timeout 5m";

const K0S: &str = "\
For k0s 1.34.1 or later. An older one does not start with this, and can list only one issuer.
With k0sctl, put it under spec.k0s.config in k0sctl.yaml. Otherwise, on each controller, one at a time:
1. Put it in /etc/k0s/k0s.yaml, in place of any service-account-issuer there.
2. Restart only if k0s takes the file:
  $ k0s config validate --config /etc/k0s/k0s.yaml && systemctl restart k0scontroller";

const TALOS: &str = "\
Save this as keywell.yaml. For each control plane node, one at a time:
  $ talosctl patch machineconfig --nodes \"$NODE\" --patch @keywell.yaml";

fn rancher(name: &str, unit: &str, issuer: &Name) -> String {
    format!(
        "\
For {name} 1.24 or later. On each server, one at a time:
1. Save this as /etc/rancher/{name}/config.yaml.d/90-keywell-{issuer}.yaml
2. Make sure that no other file there, nor config.yaml, lists this issuer: twice stops the API server.
   If the service's command line names any issuer, move that into config.yaml, or it stops signing.
3. Restart:
  $ systemctl restart {unit}"
    )
}

fn each<T>(items: impl IntoIterator<Item = T>, entry: impl Fn(T) -> String) -> String {
    items.into_iter().map(entry).collect()
}
