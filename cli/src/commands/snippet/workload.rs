//! What a workload needs in order to use its identity.

use std::collections::BTreeMap;

use keywell_model::Name;

use super::quote::{systemd, yaml};

/// The service account that a workload runs as.
pub(super) struct Account<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
}

pub(super) struct Role<'a> {
    pub arn: &'a str,
    pub audience: &'a str,
    pub region: &'a str,
}

/// How External Secrets reaches Parameter Store.
pub(super) enum Store<'a> {
    /// As the identity's own role.
    Own(Role<'a>),
    /// Through a ClusterSecretStore that exists.
    Shared(&'a str),
}

pub(super) fn tailscale_operator(
    subject: &str,
    client_id: &str,
    audience: &str,
    tags: &[&str],
) -> String {
    let tags: String = tags.iter().map(|tag| format!("    - {}\n", yaml(tag))).collect();
    let tags =
        if tags.is_empty() { tags } else { format!("operatorConfig:\n  defaultTags:\n{tags}") };
    format!(
        "\
# Helm values for the Tailscale operator, 1.92 or later. Set no oauth.clientSecret or oauthSecretVolume.
# The release's namespace and name must give the operator the subject {}
oauth:
  clientId: {}
  audience: {}
{tags}",
        yaml(subject),
        yaml(client_id),
        yaml(audience),
    )
}

pub(super) fn aws_pod(identity: &Name, account: &Account, role: &Role) -> String {
    let [pod, namespace, account, arn, audience, region] =
        [identity.as_str(), account.namespace, account.name, role.arn, role.audience, role.region]
            .map(yaml);
    format!(
        "\
# A pod that holds the role, with no webhook. Copy `env`, `volumeMounts` and `volumes` to your own.
apiVersion: v1
kind: Pod
metadata:
  name: {pod}
  namespace: {namespace}
spec:
  serviceAccountName: {account}
  restartPolicy: Never
  containers:
    - name: whoami
      image: public.ecr.aws/aws-cli/aws-cli
      args: [sts, get-caller-identity]
      env:
        - name: AWS_ROLE_ARN
          value: {arn}
        - name: AWS_WEB_IDENTITY_TOKEN_FILE
          value: /var/run/secrets/aws/token
        - name: AWS_REGION
          value: {region}
      volumeMounts:
        - name: aws-token
          mountPath: /var/run/secrets/aws
          readOnly: true
  volumes:
    - name: aws-token
      projected:
        sources:
          - serviceAccountToken:
              path: token
              audience: {audience}
              expirationSeconds: 3600
"
    )
}

/// `parameters` maps each key of the Secret to its name in SSM.
pub(super) fn external_secrets(
    identity: &Name,
    account: &Account,
    store: &Store,
    parameters: &BTreeMap<String, String>,
) -> String {
    let [name, namespace] = [identity.as_str(), account.namespace].map(yaml);
    let (preamble, kind, store) = match store {
        Store::Own(role) => (own_store(&name, account, role), "SecretStore", name.clone()),
        Store::Shared(store) => (String::new(), "ClusterSecretStore", yaml(store)),
    };
    let entry = |(key, parameter): (&String, &String)| {
        format!(
            "    - secretKey: {}\n      remoteRef:\n        key: {}\n",
            yaml(key),
            yaml(parameter)
        )
    };
    let data: String = parameters.iter().map(entry).collect();
    format!(
        "\
# Copies the identity's parameters from SSM into a Secret. The store's role must be allowed to read them.
{preamble}apiVersion: external-secrets.io/v1
kind: ExternalSecret
metadata:
  name: {name}
  namespace: {namespace}
spec:
  refreshInterval: 10m
  secretStoreRef:
    kind: {kind}
    name: {store}
  target:
    name: {name}
  data:
{data}"
    )
}

fn own_store(store: &str, account: &Account, role: &Role) -> String {
    let [namespace, account, arn, region] =
        [account.namespace, account.name, role.arn, role.region].map(yaml);
    format!(
        "\
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {account}
  namespace: {namespace}
  annotations:
    eks.amazonaws.com/role-arn: {arn}
    eks.amazonaws.com/audience: {}
---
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
",
        yaml(role.audience)
    )
}

/// `command` is the whole command line, word by word.
pub(super) fn systemd_unit(issuer: &Name, command: &[&str]) -> String {
    let command = command.iter().map(|word| systemd(word)).collect::<Vec<_>>().join(" ");
    format!(
        "\
# Save as /etc/systemd/system/keywell-{issuer}.service, then: systemctl enable --now keywell-{issuer}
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

    const ACCOUNT: Account = Account { namespace: "apps", name: "web" };
    const ROLE: Role = Role {
        arn: "arn:aws:iam::111122223333:role/keywell/workloads/keywell-home-web",
        audience: "sts.amazonaws.com",
        region: "eu-west-1",
    };

    #[test]
    fn each_workload_snippet() {
        let name = "web".parse().unwrap();
        let parameters = [("token".to_owned(), "/lab/grafana".to_owned())].into();
        let snippets = [
            tailscale_operator(
                "system:serviceaccount:tailscale:operator",
                "T1-k1",
                "api.tailscale.com/T1-k1",
                &["tag:k8s-operator"],
            ),
            aws_pod(&name, &ACCOUNT, &ROLE),
            external_secrets(&name, &ACCOUNT, &Store::Own(ROLE), &parameters),
            external_secrets(&name, &ACCOUNT, &Store::Shared("ssm"), &parameters),
            systemd_unit(&name, &["/opt/my tools/keywell", "keys", "push", "--context=100%"]),
        ];
        insta::assert_snapshot!(snippets.join("\n========\n"));
    }
}
