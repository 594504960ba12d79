version: 1
name: home
path: clusters/home
cacheFor: 5m
adopt: false
keys:
  source: upload
  retain: 48h
aws:
  audiences: [terraform]
identities:
  operator:
    serviceAccount: tailscale/operator
    tailscale:
      connection: tailscale
      scopes: [auth_keys, devices:core]
      tags: [tag:k8s-operator]
      tagOwners:
        tag:k8s-operator: [tag:keywell]
      audience: operator
      claims: {team: platform}
      deletionPolicy: retain
      parameters:
        client-id: /lab/operator-client-id
  crossplane:
    subject: system:serviceaccount:crossplane-system:provider-*
    aws:
      roleName: crossplane
      audience: sts.amazonaws.com
      policies: [arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess]
      inlinePolicy:
        Statement: [{Effect: Allow, Action: "sqs:SendMessage", Resource: "*"}]
    vault:
      policies: [infra-read]
      ttl: 20m
      audience: vault
    grafana:
      role: Editor
      rotateEvery: 7d
      disabled: false
