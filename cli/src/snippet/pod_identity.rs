//! The admission policy that gives annotated service accounts' pods their identity.

use clap::ValueEnum;

use super::quote::yaml;

const POLICY: &str = include_str!("pod_identity.yaml");

/// A version of admissionregistration.k8s.io that has MutatingAdmissionPolicy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum PolicyVersion {
    /// Kubernetes 1.36 or later
    V1,
    /// Kubernetes 1.34 and 1.35
    V1beta1,
}

/// With a `label`, as a key and a value, the policy looks only at the accounts that have it.
pub(super) fn render(
    version: PolicyVersion,
    region: &str,
    label: Option<&(String, String)>,
) -> String {
    let selector = label.map_or("{}".to_owned(), |(key, value)| {
        format!("{{matchLabels: {{{}: {}}}}}", yaml(key), yaml(value))
    });
    POLICY
        .replace("@VERSION@", &version.to_string())
        .replace("@REGION@", region)
        .replace("@SELECTOR@", &selector)
}
