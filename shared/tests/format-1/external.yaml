version: 1
name: github
keys:
  source: external
  issuer: https://token.actions.githubusercontent.com
identities:
  deploy:
    subject: repo:example/infra:*
    aws: {adopt: deploy}
