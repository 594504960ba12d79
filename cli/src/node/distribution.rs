//! Where each distribution keeps an API server's keys and flags, and how it restarts one.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase", rename_all_fields = "camelCase")]
#[strum(serialize_all = "lowercase")]
pub enum Distribution {
    Kubeadm,
    K3s,
    Rke2,
    K0s,
    /// Its flags name these two files already, and keywell takes them over.
    Other {
        signing_key_file: PathBuf,
        key_file: PathBuf,
        restart: String,
    },
}

/// What the API server's two flags name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct KeyFiles {
    pub signing: PathBuf,
    pub accepted: PathBuf,
}

pub(super) enum FlagsFile {
    StaticPod(PathBuf),
    DropIn(PathBuf),
    ClusterConfig(PathBuf),
}

pub(super) enum Restart<'a> {
    /// The kubelet does it when the manifest changes.
    Kubelet,
    Unit(&'static str),
    Command(&'a str),
}

impl Distribution {
    /// The certificate and key of a CA that signs nothing on request. On k0s each controller has a
    /// front proxy CA of its own.
    pub fn authority(&self) -> Option<(PathBuf, PathBuf)> {
        let name = match self {
            Self::Kubeadm => "front-proxy-ca",
            Self::K3s | Self::Rke2 => "request-header-ca",
            Self::K0s => "ca",
            Self::Other { .. } => return None,
        };
        Some((self.pki().join(format!("{name}.crt")), self.pki().join(format!("{name}.key"))))
    }

    pub(super) fn kubeconfig(&self) -> Option<PathBuf> {
        match self {
            Self::Kubeadm => Some("/etc/kubernetes/admin.conf".into()),
            Self::K3s | Self::Rke2 => Some(format!("/etc/rancher/{self}/{self}.yaml").into()),
            Self::K0s => Some(self.pki().join("admin.conf")),
            Self::Other { .. } => None,
        }
    }

    pub(super) fn sets_flags(&self) -> bool {
        self.flags_file().is_some()
    }

    /// kubeadm mounts its whole folder. k3s and RKE2 replace theirs when certificates rotate.
    pub(super) fn key_files(&self) -> KeyFiles {
        let folder = match self {
            Self::Other { signing_key_file, key_file, .. } => {
                return KeyFiles { signing: signing_key_file.clone(), accepted: key_file.clone() };
            }
            Self::Kubeadm | Self::K0s => self.pki().join("keywell"),
            Self::K3s | Self::Rke2 => self.pki().with_file_name("keywell"),
        };
        KeyFiles { signing: folder.join("signing.key"), accepted: folder.join("accepted.pub") }
    }

    /// These are never written, but for the copies that `init` makes of the files of `other`.
    pub(super) fn original_files(&self) -> KeyFiles {
        let (signing, accepted) = match self {
            Self::Kubeadm | Self::K0s => (self.pki().join("sa.key"), self.pki().join("sa.pub")),
            Self::K3s | Self::Rke2 => {
                (self.pki().join("service.key"), self.pki().join("service.key"))
            }
            Self::Other { signing_key_file, key_file, .. } => {
                (backup_of(signing_key_file), backup_of(key_file))
            }
        };
        KeyFiles { signing, accepted }
    }

    pub(super) fn flags_file(&self) -> Option<FlagsFile> {
        Some(match self {
            Self::Kubeadm => {
                FlagsFile::StaticPod("/etc/kubernetes/manifests/kube-apiserver.yaml".into())
            }
            Self::K3s | Self::Rke2 => FlagsFile::DropIn(
                format!("/etc/rancher/{self}/config.yaml.d/95-keywell.yaml").into(),
            ),
            Self::K0s => FlagsFile::ClusterConfig("/etc/k0s/k0s.yaml".into()),
            Self::Other { .. } => return None,
        })
    }

    pub(super) fn restart(&self) -> Restart<'_> {
        match self {
            Self::Kubeadm => Restart::Kubelet,
            Self::K3s => Restart::Unit("k3s"),
            Self::Rke2 => Restart::Unit("rke2-server"),
            Self::K0s => Restart::Unit("k0scontroller"),
            Self::Other { restart, .. } => Restart::Command(restart),
        }
    }

    fn pki(&self) -> PathBuf {
        match self {
            Self::K3s | Self::Rke2 => format!("/var/lib/rancher/{self}/server/tls").into(),
            Self::K0s => "/var/lib/k0s/pki".into(),
            Self::Kubeadm | Self::Other { .. } => "/etc/kubernetes/pki".into(),
        }
    }
}

impl FlagsFile {
    pub(super) fn path(&self) -> &PathBuf {
        let (Self::StaticPod(path) | Self::DropIn(path) | Self::ClusterConfig(path)) = self;
        path
    }
}

pub(super) fn backup_of(file: &std::path::Path) -> PathBuf {
    file.with_added_extension("before-keywell")
}
