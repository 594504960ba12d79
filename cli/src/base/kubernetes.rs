//! What a cluster gives, as plain values.

use std::str::FromStr;

use keywell_model::Result;
use keywell_model::keys::KeySet;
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

/// A cluster's service accounts.
pub trait ServiceAccounts {
    fn names(&self, namespace: &str) -> impl Future<Output = Result<Vec<String>>>;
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
