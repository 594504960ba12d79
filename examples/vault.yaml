# One JWT auth mount for the cluster, and one Vault role for each identity. A Vault token lasts
# `ttl`, or else an hour, renewals included.
version: 1
name: apps
identities:
  external-secrets:
    serviceAccount: external-secrets/external-secrets
    vault:
      policies: [apps-read]
      ttl: 20m
  runners:
    serviceAccount: ci/runner-*
    vault:
      policies: [ci]
