# An issuer whose keys live in KMS. It trades the token of a pod with an unpredictable name for
# one with a fixed subject, for parties that take no wildcard. The stack needs EnableMint=true.
# The first key signs once it has been served for publishAhead.
version: 1
name: stable
keys:
  source: kms
  algorithm: RS256
  rotateEvery: 30d
  publishAhead: 24h
mint:
  providers:
    from: home
    when: {sub: "system:serviceaccount:crossplane-system:provider-*"}
    subject: "crossplane:{/kubernetes.io/namespace}"
    audiences: [api://AzureADTokenExchange]
    ttl: 15m
