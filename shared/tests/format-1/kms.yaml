version: 1
name: stable
cacheFor: 1s
keys:
  source: kms
  algorithm: ES256
  rotateEvery: 30d
  publishAhead: 1s
  retain: 1h
mint:
  providers:
    from: home
    when: {sub: "system:serviceaccount:crossplane-system:provider-*"}
    subject: "crossplane:{/kubernetes.io/namespace}"
    audiences: [api://AzureADTokenExchange]
    ttl: 15m
