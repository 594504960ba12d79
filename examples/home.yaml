# A kubeadm cluster that runs the Tailscale operator with no OAuth secret, and gives Crossplane
# an AWS role.
#
#   keywell connect tailscale -f home.yaml
#   keywell apply home.yaml --context home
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
  crossplane:
    # The provider's service account ends in a hash that changes with every upgrade.
    serviceAccount: crossplane-system/provider-terraform-*
    aws:
      policies: [arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess]
