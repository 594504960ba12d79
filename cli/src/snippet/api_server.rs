//! Which issuers an API server is to list, and whether that is safe to print.

use clap::ValueEnum;
use keywell_model::text::join;
use keywell_model::{Name, Reason};
use url::Url;

use super::distribution::{Distribution, FLAG};
use crate::base::{ControlPlane, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Phase {
    /// Accept both issuers, and go on signing as the old one
    #[value(alias = "1")]
    Accept,
    /// Sign as the new issuer, and go on accepting the old one
    #[value(alias = "2")]
    Sign,
}

/// A change of an API server's issuers, as it was asked for.
pub struct IssuerChange<'a> {
    pub distribution: Distribution,
    pub phase: Option<Phase>,
    /// The issuers that the user names, the one that signs first.
    pub current: &'a [String],
    pub cluster: Option<&'a ControlPlane>,
}

impl IssuerChange<'_> {
    pub(super) fn render(&self, issuer: &Name, new: &str) -> Result<String> {
        if let Some(cluster) = self.cluster {
            self.check(cluster, new)?;
        }
        let (phase, old) = (self.phase.unwrap_or(Phase::Accept), self.old(new)?);
        let mut all = old.clone();
        all.insert(if phase == Phase::Sign { 0 } else { old.len() }, new);
        if self.distribution == Distribution::Kubeadm && !all.is_sorted() {
            return Err(Error::usage(
                "kubeadm before 1.36 may sort these issuers, and the wrong one would then sign",
                "use the snippet `kubeadm-patch`, for both phases",
            ));
        }
        Ok(self.distribution.render(issuer, phase, new, &old))
    }

    /// The issuers from before keywell's, the one that signs first.
    fn old(&self, new: &str) -> Result<Vec<&str>> {
        let mut old: Vec<&str> = Vec::new();
        for issuer in self.current {
            if issuer.is_empty() || (issuer.contains(':') && Url::parse(issuer).is_err()) {
                let hint = "write --current-issuer exactly as the flag has it, with https://";
                return Err(Error::usage(
                    format!("an API server takes no such issuer as `{issuer}`"),
                    hint,
                ));
            }
            // An API server with the same issuer twice does not start.
            if issuer == new || old.contains(&issuer.as_str()) {
                let hint = "give --current-issuer each issuer from before keywell's, once";
                return Err(Error::usage(format!("{issuer} would be listed twice"), hint));
            }
            old.push(issuer);
        }
        for issuer in self.cluster.iter().flat_map(|cluster| cluster.issuers()) {
            if issuer != new && !old.contains(&issuer) {
                old.push(issuer);
            }
        }
        if old.is_empty() && self.distribution.lists_old_issuers() {
            let hint = match self.cluster {
                Some(_) => "the cluster does not show it: pass it as --current-issuer",
                None => {
                    "pass --context to read it from the cluster, or name it with --current-issuer"
                }
            };
            let message =
                "these settings must list the cluster's own issuer, or every pod is locked out";
            return Err(Error::usage(message, hint));
        }
        Ok(old)
    }

    /// Refuses what the cluster shows to be wrong.
    fn check(&self, cluster: &ControlPlane, new: &str) -> Result<()> {
        let signer = cluster.signer.as_deref();
        if signer == Some(new) && self.phase.is_none() {
            let hint = "nothing is left to do; `--phase sign` prints the settings again, and `--phase accept` goes back";
            return refuse(format!("the cluster already signs as {new}"), hint);
        }
        if let (Some(signer), Some(named)) = (signer, self.current.first())
            && signer != new
            && signer != named
        {
            let hint = "correct --current-issuer, or check --context";
            return refuse(format!("the cluster signs as {signer}, not as {named}"), hint);
        }
        let is_unknown = |named: &&String| cluster.issuers().all(|issuer| issuer != *named);
        if let Some(named) =
            self.current.iter().find(is_unknown).filter(|_| !cluster.servers.is_empty())
        {
            return refuse(
                format!("no API server of the cluster lists {named}"),
                "leave --current-issuer out",
            );
        }
        let lists_new = |issuers: &[String]| issuers.iter().any(|issuer| issuer == new);
        let behind = cluster.servers.iter().filter(|(_, issuers)| !lists_new(issuers));
        let behind = join(behind.map(|(name, _)| name));
        if self.phase == Some(Phase::Sign) && cluster.servers.len() > 1 && !behind.is_empty() {
            let hint = "finish `--phase accept` on every API server first";
            return refuse(format!("the new issuer's tokens would be refused by {behind}"), hint);
        }
        let is_for_kubeadm =
            matches!(self.distribution, Distribution::Kubeadm | Distribution::KubeadmPatch);
        match (is_for_kubeadm, cluster.kubeadm_config.is_empty()) {
            (true, false) => self.check_kubeadm(cluster, new),
            (false, true) => Ok(()),
            (true, true) => refuse(
                "the cluster has no ConfigMap kubeadm-config, so kubeadm does not manage it".into(),
                "name its distribution",
            ),
            (false, false) => refuse(
                "the cluster has the ConfigMap kubeadm-config, so kubeadm manages it".into(),
                "use the snippet `kubeadm-patch`",
            ),
        }
    }

    /// kubeadm writes the flags anew from its ConfigMap, and then applies the patches.
    fn check_kubeadm(&self, cluster: &ControlPlane, new: &str) -> Result<()> {
        let words = Vec::from_iter(
            cluster
                .kubeadm_config
                .split(|c: char| c.is_whitespace() || "\"',{}".contains(c))
                .filter(|it| !it.is_empty()),
        );
        let is_configured = |issuer: &str| {
            let domain = issuer.strip_prefix("https://kubernetes.default.svc.");
            let own = words.iter().skip_while(|word| **word != "dnsDomain:").nth(1);
            words.contains(&issuer)
                || (domain == Some(own.unwrap_or(&"cluster.local"))
                    && !words.iter().any(|word| word.starts_with(FLAG)))
        };
        let mut issuers = cluster.issuers();
        if self.distribution == Distribution::Kubeadm {
            if issuers.any(|issuer| issuer == new) && !is_configured(new) {
                let message = format!(
                    "a patch or an edit by hand lists {new} already, so this could list it twice"
                );
                return refuse(message, "go on with the snippet `kubeadm-patch`");
            }
        } else if is_configured(new) {
            let message = format!(
                "the ConfigMap kubeadm-config lists {new}, so the patch would list it twice"
            );
            return refuse(
                message,
                "a cluster that signs as it needs no patch; otherwise take it out of `extraArgs`, and on each node delete any patch that adds the cluster's own issuer",
            );
        } else if let Some(lost) = issuers.find(|issuer| *issuer != new && !is_configured(issuer)) {
            let message = format!(
                "the ConfigMap kubeadm-config does not give the issuer {lost}, so kubeadm would drop it and its tokens"
            );
            return refuse(
                message,
                "add it to `extraArgs` there; if a patch of yours adds it, leave --context out",
            );
        }
        Ok(())
    }
}

fn refuse(message: String, hint: &str) -> Result<()> {
    Err(Error::failed(Reason::Refused, message, hint))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW: &str = "https://id.example/home";
    const OLD: &str = "https://kubernetes.default.svc.home.lan";

    fn cluster(servers: &[&[&str]]) -> ControlPlane {
        let flags = |issuers: &[&str]| issuers.iter().map(ToString::to_string).collect();
        ControlPlane {
            signer: Some(servers[0][0].to_owned()),
            servers: (1..).zip(servers).map(|(n, it)| (format!("api-{n}"), flags(it))).collect(),
            keys: Vec::new(),
            kubeadm_config: "networking:\n  dnsDomain: home.lan\n".into(),
        }
    }

    fn render(
        distribution: Distribution,
        phase: Option<Phase>,
        cluster: &ControlPlane,
    ) -> Result<String, String> {
        let mut cluster = cluster.clone();
        if !matches!(distribution, Distribution::Kubeadm | Distribution::KubeadmPatch) {
            cluster.kubeadm_config.clear();
        }
        let change = IssuerChange { distribution, phase, current: &[], cluster: Some(&cluster) };
        change.render(&"home".parse().unwrap(), NEW).map_err(|error| error.problem.message)
    }

    #[test]
    fn each_phase_for_each_distribution() {
        let kubeadm_config = format!("{OLD} https://older.example");
        let cluster =
            ControlPlane { kubeadm_config, ..cluster(&[&[OLD, "https://older.example"]]) };
        let snippets = Distribution::value_variants().iter().flat_map(|&distribution| {
            [None, Some(Phase::Sign)].map(|phase| render(distribution, phase, &cluster))
        });
        let snippets = snippets.map(|it| it.unwrap_or_else(|refusal| refusal + "\n"));
        insta::assert_snapshot!(snippets.collect::<Vec<_>>().join("========\n"));
    }

    #[test]
    fn no_server_signs_before_all_accept() {
        let sign =
            |servers| render(Distribution::KubeadmPatch, Some(Phase::Sign), &cluster(servers));
        assert!(sign(&[&[OLD, NEW], &[OLD]]).unwrap_err().ends_with("refused by api-2"));
        assert!(sign(&[&[OLD, NEW], &[NEW, OLD]]).is_ok());
        assert!(sign(&[&[OLD]]).is_ok());
    }

    #[test]
    fn a_cluster_goes_back_only_when_told_to() {
        let done = cluster(&[&[NEW, OLD]]);
        assert!(render(Distribution::Talos, None, &done).unwrap_err().contains("already signs"));
        assert!(render(Distribution::Talos, Some(Phase::Accept), &done).unwrap().contains(OLD));
    }

    #[test]
    fn kubeadm_neither_doubles_nor_drops_an_issuer() {
        let patch = |listed: &[&str]| {
            let entry = |issuer| format!("  - name: {FLAG}\n    value: {issuer}\n");
            let mut cluster = cluster(&[&[OLD]]);
            cluster.kubeadm_config.extend(listed.iter().map(entry));
            render(Distribution::KubeadmPatch, None, &cluster)
        };
        assert!(patch(&[OLD, NEW]).unwrap_err().contains("twice"));
        assert!(patch(&[OLD, &format!("{NEW}-2")]).is_ok());
        assert!(patch(&["https://other.example"]).unwrap_err().contains("would drop it"));

        let by_hand = cluster(&[&["https://kubernetes.default.svc.cluster.local"]]);
        assert!(
            render(Distribution::KubeadmPatch, None, &by_hand)
                .unwrap_err()
                .contains("would drop it")
        );
        let patched = cluster(&[&[OLD, NEW]]);
        assert!(
            render(Distribution::Kubeadm, Some(Phase::Sign), &patched)
                .unwrap_err()
                .contains("twice")
        );
    }
}
