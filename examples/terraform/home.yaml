version: 1
name: home
identities:
  tailscale-operator:
    serviceAccount: tailscale/operator
    tailscale:
      scopes: [auth_keys, devices:core, services]
      tags: [tag:k8s-operator]
      tagOwners:
        tag:k8s-operator: [tag:keywell]
        tag:k8s: [tag:k8s-operator]
