# GitHub hosts this issuer. keywell only makes Tailscale and AWS trust one branch of one repository.
version: 1
name: github
keys:
  source: external
  issuer: https://token.actions.githubusercontent.com
identities:
  deploy:
    subject: repo:example/infra:ref:refs/heads/main
    tailscale:
      scopes: [auth_keys]
      tags: [tag:ci]
      tagOwners:
        tag:ci: [tag:keywell]
      claims:
        workflow: deploy
    aws:
      inlinePolicy:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:PutObject
            Resource: arn:aws:s3:::example-site/*
