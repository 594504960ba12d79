//! What the pod policy reads on a service account for each cloud, and what it gives a container.

use std::collections::BTreeMap;

use keywell_shared::party::{Kind, aws, entra};

/// On a pod: the containers that get nothing for any cloud, with commas between them.
pub const SKIP_CONTAINERS: &str = "keywell/skip-containers";

pub struct Wiring {
    /// What the first annotation names.
    pub noun: &'static str,
    /// Each with the output that it holds.
    pub annotations: &'static [(&'static str, &'static str)],
    /// The annotation for the token's audience, and the default.
    pub audience: Option<(&'static str, &'static str)>,
    pub variables: &'static [&'static str],
    /// The one of those that repeats the first annotation.
    pub repeats: Option<&'static str>,
    /// The cloud's own annotation that does as [`SKIP_CONTAINERS`] does.
    pub skip: &'static str,
}

impl Wiring {
    /// `None` for a party that the policy does not serve.
    pub fn of(party: Kind) -> Option<Self> {
        Some(match party {
            Kind::Aws => Self {
                noun: "role",
                annotations: &[("eks.amazonaws.com/role-arn", "role-arn")],
                audience: Some(("eks.amazonaws.com/audience", aws::DEFAULT_AUDIENCE)),
                variables: &["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"],
                repeats: Some("AWS_ROLE_ARN"),
                skip: "eks.amazonaws.com/skip-containers",
            },
            Kind::Entra => Self {
                noun: "client",
                annotations: &[
                    ("azure.workload.identity/client-id", "client-id"),
                    ("azure.workload.identity/tenant-id", "tenant-id"),
                ],
                audience: Some(("keywell/entra-audience", entra::DEFAULT_AUDIENCE)),
                variables: &["AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE"],
                repeats: Some("AZURE_CLIENT_ID"),
                skip: "azure.workload.identity/skip-containers",
            },
            Kind::Google => Self {
                noun: "credential file",
                annotations: &[("keywell/google-credential-file", "credential-file")],
                audience: None,
                variables: &["GOOGLE_APPLICATION_CREDENTIALS"],
                repeats: None,
                skip: SKIP_CONTAINERS,
            },
            Kind::Grafana | Kind::Tailscale | Kind::Vault => return None,
        })
    }

    /// Those that give a service account's pods the identity with these outputs. The audience is
    /// among them even if it is the default, so that applying them replaces an earlier one.
    pub fn annotate<'a>(
        &self,
        outputs: &'a BTreeMap<String, String>,
    ) -> Vec<(&'static str, &'a str)> {
        let audience = self.audience.map(|(name, _)| (name, "audience"));
        let all = self.annotations.iter().copied().chain(audience);
        all.filter_map(|(name, field)| Some((name, outputs.get(field)?.as_str()))).collect()
    }
}
