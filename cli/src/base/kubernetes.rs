//! What a cluster gives, as plain values.

use std::collections::BTreeMap;
use std::str::FromStr;

use keywell_model::Result;
use keywell_model::keys::{Fingerprint, KeySet};
use secrecy::SecretString;

/// Keys that may leave this machine: the type has no room for a private half.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Keys {
    pub set: KeySet,
    /// Empty for a file.
    pub cluster: ClusterId,
}

/// Tells one cluster from another.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterId {
    /// The UID of `kube-system`, if the user may read it. A rebuilt cluster has a new one.
    pub uid: Option<String>,
    /// A hash of the CA that the kubeconfig trusts for it.
    pub authority: Option<String>,
}

/// What a cluster shows of its API servers' issuers.
#[derive(Debug, Clone, Default)]
pub struct ControlPlane {
    /// From its discovery document, which it serves only for an https issuer.
    pub signer: Option<String>,
    /// The issuer flags of each API server that has a pod. Those of k3s and k0s have none.
    pub servers: BTreeMap<String, Vec<String>>,
    /// Empty if it serves none.
    pub keys: Vec<Fingerprint>,
    /// The ClusterConfiguration as text. Empty if there is none.
    pub kubeadm_config: String,
}

impl ControlPlane {
    /// With repeats, and the one that signs first.
    pub fn issuers(&self) -> impl Iterator<Item = &str> {
        self.signer.iter().chain(self.servers.values().flatten()).map(String::as_str)
    }
}

/// A service account, and its running pods.
#[derive(Debug, Clone, Default)]
pub struct Deployed {
    pub annotations: BTreeMap<String, String>,
    pub pods: Vec<Pod>,
}

#[derive(Debug, Clone, Default)]
pub struct Pod {
    pub name: String,
    pub annotations: BTreeMap<String, String>,
    /// By container: its variables. A value is empty if it comes from elsewhere.
    pub containers: BTreeMap<String, BTreeMap<String, String>>,
}

/// A cluster's service accounts.
pub trait ServiceAccounts {
    fn names(&self, namespace: &str) -> impl Future<Output = Result<Vec<String>>>;
    fn deployed(&self, account: &ServiceAccount) -> impl Future<Output = Result<Deployed>>;
    /// A fresh, short-lived token.
    fn token(
        &self,
        account: &ServiceAccount,
        audience: &str,
    ) -> impl Future<Output = Result<SecretString>>;
}

#[derive(Debug, Clone)]
pub struct ServiceAccount {
    pub namespace: String,
    pub name: String,
}

impl ServiceAccount {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    pub fn of_subject(subject: &str) -> Option<Self> {
        let (namespace, name) = subject.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        Some(Self::new(namespace, name))
    }

    pub fn subject(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace, self.name)
    }
}

impl FromStr for ServiceAccount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            None | Some(("", _) | (_, "")) => Err("write it as NAMESPACE/NAME"),
            Some((namespace, name)) => Ok(Self::new(namespace, name)),
        }
    }
}
