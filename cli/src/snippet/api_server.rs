//! The API server's issuer flags, as each distribution takes them.

use clap::ValueEnum;

use super::quote::yaml;

const FLAG: &str = "service-account-issuer";

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Distribution {
    /// kubeadm's ClusterConfiguration
    Kubeadm,
    /// The same as a patch, for a kubeadm that sorts repeated flags
    KubeadmPatch,
    /// k3s's config.yaml
    K3s,
    /// RKE2's config.yaml
    Rke2,
    /// k0s's ClusterConfig
    K0s,
    /// A Talos machine configuration patch
    Talos,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Phase {
    /// Accept both issuers, and go on signing as the old one
    #[value(alias = "1")]
    Accept,
    /// Sign as the new issuer, and go on accepting the old one
    #[value(alias = "2")]
    Sign,
}

impl Distribution {
    /// Talos has none that is the same everywhere.
    pub(super) fn default_issuer(self) -> Option<&'static str> {
        match self {
            Self::K0s => Some("https://kubernetes.default.svc"),
            Self::Talos => None,
            _ => Some("https://kubernetes.default.svc.cluster.local"),
        }
    }

    fn place(self) -> &'static str {
        match self {
            Self::Kubeadm => "Merge into kubeadm's configuration (v1beta4, from Kubernetes 1.31).",
            Self::KubeadmPatch => {
                "Save as kube-apiserver+json.yaml in the directory that kubeadm's --patches names."
            }
            Self::K3s => "Merge into /etc/rancher/k3s/config.yaml on each server, and restart k3s.",
            Self::Rke2 => {
                "Merge into /etc/rancher/rke2/config.yaml on each server, and restart rke2-server."
            }
            Self::K0s => "Merge into /etc/k0s/k0s.yaml on each controller, and restart k0s.",
            Self::Talos => {
                "Patch each control plane node's machine configuration (from Talos 1.13)."
            }
        }
    }

    /// `signer` goes into new tokens, and the `others` are only accepted.
    fn settings(self, signer: &str, others: &[&str]) -> String {
        let all = || std::iter::once(signer).chain(others.iter().copied());
        let flags = || others.iter().map(|issuer| yaml(&format!("--{FLAG}={issuer}")));
        match self {
            Self::Kubeadm => {
                let entries = each(all(), |issuer| {
                    format!("    - name: {FLAG}\n      value: {}\n", yaml(issuer))
                });
                let caution = if all().is_sorted() { "" } else { KUBEADM_SORTS };
                format!(
                    "{caution}apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\napiServer:\n  extraArgs:\n{entries}"
                )
            }
            Self::KubeadmPatch => format!(
                "# In apiServer.extraArgs, set {FLAG} once, to {}\n{}",
                yaml(signer),
                each(flags(), |flag| format!(
                    "- op: add\n  path: /spec/containers/0/command/-\n  value: {flag}\n"
                )),
            ),
            Self::K3s | Self::Rke2 => {
                let entries =
                    each(all(), |issuer| format!("  - {}\n", yaml(&format!("{FLAG}={issuer}"))));
                format!("kube-apiserver-arg:\n{entries}")
            }
            Self::K0s => format!(
                "spec:\n  api:\n    extraArgs:\n      {FLAG}: {}\n    rawArgs:\n{}",
                yaml(signer),
                each(flags(), |flag| format!("      - {flag}\n")),
            ),
            Self::Talos => {
                let entries = each(all(), |issuer| format!("        - {}\n", yaml(issuer)));
                format!("cluster:\n  apiServer:\n    extraArgs:\n      {FLAG}:\n{entries}")
            }
        }
    }
}

const KUBEADM_SORTS: &str = "\
# Caution: kubeadm before 1.36, unless it has the backported fix, sorts these by value, and the
# wrong one would sign. The snippet `kubeadm-patch` does not depend on that.
";

/// One phase, or with `None` both. That is still one document: the first phase is a comment.
pub(super) fn render(
    distribution: Distribution,
    phase: Option<Phase>,
    new: &str,
    old: &str,
    more: &[&str],
) -> String {
    let settings = |first, second| distribution.settings(first, &[&[second], more].concat());
    let accept =
        "# Phase 1: accept both issuers. Finish it on every API server before phase 2 starts.\n";
    let sign = "# Phase 2: sign as the new issuer. Keep the old one listed: running pods hold its tokens.\n";
    let phases = match phase {
        Some(Phase::Accept) => format!("{accept}{}", settings(old, new)),
        Some(Phase::Sign) => format!("{sign}{}", settings(new, old)),
        None => format!(
            "{accept}# A new cluster, or one with a single API server, can skip it. `--phase accept` prints it:\n{}\n{sign}{}",
            each(settings(old, new).lines(), |line| format!("#   {line}\n")),
            settings(new, old),
        ),
    };
    format!(
        "# {}\n# This assumes that the cluster's issuer today is {}\n# If it is another, pass --current-issuer. Leave --api-audiences as it is.\n\n{phases}",
        distribution.place(),
        yaml(old),
    )
}

fn each<T>(items: impl Iterator<Item = T>, entry: impl Fn(T) -> String) -> String {
    items.map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_phases_for_each_distribution() {
        let snippets = Distribution::value_variants().iter().map(|&distribution| {
            let old = distribution.default_issuer().unwrap_or("https://10.0.0.5:6443");
            render(distribution, None, "https://id.example/home", old, &[])
        });
        insta::assert_snapshot!(snippets.collect::<Vec<_>>().join("\n========\n"));
    }

    #[test]
    fn one_phase_keeps_every_old_issuer() {
        let phases = [Phase::Accept, Phase::Sign].map(|phase| {
            let new = "https://id.example/home";
            render(Distribution::K0s, Some(phase), new, "https://old", &["https://older"])
        });
        insta::assert_snapshot!(phases.join("\n========\n"));
    }
}
