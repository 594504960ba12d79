//! What a workload needs in order to use its identity.

use std::collections::{BTreeMap, BTreeSet};

use keywell_model::{Name, Period};

use super::pods;
use super::quote::{systemd, yaml};
use crate::base::ServiceAccount;

pub(super) struct Role<'a> {
    pub arn: String,
    pub audience: String,
    pub region: &'a str,
}

/// How External Secrets reaches Parameter Store.
pub(super) enum Store<'a> {
    /// As the identity's own role.
    Own(Role<'a>),
    /// Through a ClusterSecretStore that exists.
    Shared(&'a str),
}

pub(super) struct Operator<'a> {
    /// `None` if the identity leaves it open.
    pub namespace: Option<&'a str>,
    pub client_id: &'a str,
    pub audience: &'a str,
    pub tags: &'a BTreeSet<String>,
    pub proxy_tags: &'a [&'a str],
}

pub(super) fn service_account(
    account: &ServiceAccount,
    annotations: &BTreeMap<&str, String>,
) -> String {
    let (name, namespace) = (yaml(&account.name), yaml(&account.namespace));
    let mut text = format!(
        "\
# With the pod-identity snippet in the cluster, each new pod of this account gets its identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {name}
  namespace: {namespace}
  annotations:
"
    );
    text.extend(annotations.iter().map(|(name, value)| format!("    {name}: {}\n", yaml(value))));
    text
}

pub(super) fn tailscale_operator(operator: &Operator) -> String {
    let namespace = operator.namespace.unwrap_or("\"$NAMESPACE\"");
    let (client_id, audience) = (yaml(operator.client_id), yaml(operator.audience));
    let mut values = format!(
        "\
# Helm values for the Tailscale operator 1.92 or later, except 1.98.0 to 1.98.3, which cannot federate.
# Set no oauth.clientSecret or oauthSecretVolume. Save this as values.yaml, add the repository
# https://pkgs.tailscale.com/helmcharts as `tailscale`, and run:
#   $ helm upgrade --install tailscale-operator tailscale/tailscale-operator --namespace {namespace} --create-namespace --values values.yaml
oauth:
  clientId: {client_id}
  audience: {audience}
"
    );
    if !operator.tags.is_empty() {
        values += "operatorConfig:\n  defaultTags:\n";
        values.extend(operator.tags.iter().map(|tag| format!("    - {}\n", yaml(tag))));
    }
    if !operator.proxy_tags.is_empty() {
        // Unlike the operator's, the chart takes these as one string.
        values +=
            &format!("proxyConfig:\n  defaultTags: {}\n", yaml(&operator.proxy_tags.join(",")));
    }
    values
}

pub(super) fn aws_pod(identity: &Name, account: &ServiceAccount, role: &Role) -> String {
    format!(
        "\
# A pod that holds the role, with no webhook. Copy `env`, `volumeMounts` and `volumes` to your own.
{}  containers:
    - name: whoami
{}      volumeMounts:
        - name: aws-token
          mountPath: /var/run/secrets/aws
          readOnly: true
  volumes:
{}",
        pods::head(identity, account),
        pods::aws_container(role, "/var/run/secrets/aws/token"),
        pods::projected("aws-token", &role.audience),
    )
}

/// `parameters` maps each key of the Secret to its name in SSM.
pub(super) fn external_secrets(
    identity: &Name,
    account: &ServiceAccount,
    store: &Store,
    parameters: &BTreeMap<String, String>,
    refresh: Period,
) -> String {
    let (name, namespace) = (yaml(identity.as_str()), yaml(&account.namespace));
    let (preamble, kind, store) = match store {
        Store::Own(role) => (own_store(&name, account, role), "SecretStore", name.clone()),
        Store::Shared(store) => (String::new(), "ClusterSecretStore", yaml(store)),
    };
    let entry = |(key, parameter): (&String, &String)| {
        let (key, parameter) = (yaml(key), yaml(parameter));
        format!("    - secretKey: {key}\n      remoteRef:\n        key: {parameter}\n")
    };
    let data: String = parameters.iter().map(entry).collect();
    format!(
        "\
# For External Secrets 0.16 or later: copies the identity's parameters from SSM into a Secret.
# Of the Tailscale operator, only the `Tailnet` resource (from 1.102) reads an audience from a Secret.
{preamble}apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata:
  name: {name}
  namespace: {namespace}
spec:
  refreshInterval: {refresh}
  secretStoreRef:
    kind: {kind}
    name: {store}
  target:
    name: {name}
  data:
{data}"
    )
}

fn own_store(store: &str, account: &ServiceAccount, role: &Role) -> String {
    let (namespace, account) = (yaml(&account.namespace), yaml(&account.name));
    let (arn, audience, region) = (yaml(&role.arn), yaml(&role.audience), yaml(role.region));
    format!(
        "\
# Add these to the service account {account}, in the chart or the manifest that makes it:
#   annotations:
#     eks.amazonaws.com/role-arn: {arn}
#     eks.amazonaws.com/audience: {audience}
apiVersion: external-secrets.io/v1
kind: SecretStore
metadata:
  name: {store}
  namespace: {namespace}
spec:
  provider:
    aws:
      service: ParameterStore
      region: {region}
      auth:
        jwt:
          serviceAccountRef:
            name: {account}
---
"
    )
}

/// `command` is the whole command line, word by word.
pub(super) fn systemd_unit(issuer: &Name, command: &[&str]) -> String {
    let command = command.iter().map(|word| systemd(word)).collect::<Vec<_>>().join(" ");
    format!(
        "\
# Save this as /etc/systemd/system/keywell-{issuer}.service, and run:
#   $ sudo install \"$(command -v keywell)\" /usr/local/bin/keywell
#   $ sudo systemctl enable --now keywell-{issuer}
[Unit]
Description=Publish the signing keys of the keywell issuer {issuer}
Wants=network-online.target
After=network-online.target

[Service]
ExecStart={command}
# Its home must have the kubeconfig and AWS credentials, unless the file below sets them.
User=root
EnvironmentFile=-/etc/keywell/{issuer}.env
Restart=always
RestartSec=30
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=full

[Install]
WantedBy=multi-user.target
"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_snippet() {
        let (name, account) = ("web".parse().unwrap(), ServiceAccount::new("apps", "web"));
        let parameters = [("token".to_owned(), "/lab/grafana".to_owned())].into();
        let arn = "arn:aws:iam::111122223333:role/keywell/workloads/keywell-home-web".into();
        let role = Role { arn, audience: "sts.amazonaws.com".into(), region: "eu-west-1" };
        let refresh = Period::from_secs(150);
        let snippets = [
            tailscale_operator(&Operator {
                namespace: Some("tailscale"),
                client_id: "T1-k1",
                audience: "api.tailscale.com/T1-k1",
                tags: &["tag:k8s-operator".to_owned()].into(),
                proxy_tags: &["tag:k8s", "tag:web"],
            }),
            aws_pod(&name, &account, &role),
            external_secrets(&name, &account, &Store::Own(role), &parameters, refresh),
            external_secrets(&name, &account, &Store::Shared("ssm"), &parameters, refresh),
            systemd_unit(&name, &["/opt/my tools/keywell", "keys", "push", "--context=100%"]),
        ];
        insta::assert_snapshot!(snippets.join("\n========\n"));
    }
}
