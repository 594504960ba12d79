- Name: /upgraded/connections/grafana
  Type: SecureString
  KeyId: alias/aws/ssm
  Value:
    caPem: CA-CERTIFICATE
    party: grafana
    token: GRAFANA-ADMIN-TOKEN
    url: https://grafana.test
- Name: /upgraded/connections/tailscale
  Type: SecureString
  KeyId: alias/aws/ssm
  Value:
    caPem: CA-CERTIFICATE
    clientId: TAILSCALE-CLIENT-ID
    clientSecret: TAILSCALE-CLIENT-SECRET
    editPolicy: true
    party: tailscale
    url: https://tailscale.test
- Name: /upgraded/connections/vault
  Type: SecureString
  KeyId: alias/aws/ssm
  Value:
    caPem: CA-CERTIFICATE
    party: vault
    token: VAULT-TOKEN
    url: https://vault.test
- Name: /upgraded/issuers/home/identities/web/aws/audience
  Type: String
  Value: sts.amazonaws.com
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/aws/role-arn
  Type: String
  Value: arn:aws:iam::111122223333:role/upgraded/workloads/upgraded-home-web
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/grafana/token
  Type: SecureString
  KeyId: alias/aws/ssm
  Value: GRAFANA-WORKLOAD-TOKEN
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/tailscale/audience
  Type: String
  Value: api.tailscale.com/T1234CNTRL-kca65d00c1c8dCNTRL
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/tailscale/client-id
  Type: String
  Value: T1234CNTRL-kca65d00c1c8dCNTRL
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/vault/audience
  Type: String
  Value: vault
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/vault/mount
  Type: String
  Value: upgraded-home
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/identities/web/vault/role
  Type: String
  Value: web
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/provider-arn
  Type: String
  Value: arn:aws:iam::111122223333:oidc-provider/aws.test/upgraded-public-111122223333-us-east-1-an/home
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/home/url
  Type: String
  Value: https://aws.test/upgraded-public-111122223333-us-east-1-an/home
  Tags:
  - Key: keywell:marker
    Value: keywell-d9a9a04fc9f1
- Name: /upgraded/issuers/outside/identities/deploy/aws/audience
  Type: String
  Value: sts.amazonaws.com
  Tags:
  - Key: keywell:marker
    Value: keywell-ba1293f0b3f3
- Name: /upgraded/issuers/outside/provider-arn
  Type: String
  Value: arn:aws:iam::111122223333:oidc-provider/outside.test/id
  Tags:
  - Key: keywell:marker
    Value: keywell-ba1293f0b3f3
- Name: /upgraded/issuers/outside/url
  Type: String
  Value: https://outside.test/id
  Tags:
  - Key: keywell:marker
    Value: keywell-ba1293f0b3f3
- Name: /upgraded/issuers/pulled/url
  Type: String
  Value: https://aws.test/upgraded-public-111122223333-us-east-1-an/pulled
  Tags:
  - Key: keywell:marker
    Value: keywell-b9b18774824f
- Name: /upgraded/issuers/signer/identities/web/vault/audience
  Type: String
  Value: vault
  Tags:
  - Key: keywell:marker
    Value: keywell-9a88edfd80a5
- Name: /upgraded/issuers/signer/identities/web/vault/mount
  Type: String
  Value: upgraded-signer
  Tags:
  - Key: keywell:marker
    Value: keywell-9a88edfd80a5
- Name: /upgraded/issuers/signer/identities/web/vault/role
  Type: String
  Value: web
  Tags:
  - Key: keywell:marker
    Value: keywell-9a88edfd80a5
- Name: /upgraded/issuers/signer/url
  Type: String
  Value: https://aws.test/upgraded-public-111122223333-us-east-1-an/signer
  Tags:
  - Key: keywell:marker
    Value: keywell-9a88edfd80a5
- Name: /upgraded/key-sources/pulled
  Type: SecureString
  KeyId: alias/aws/ssm
  Value:
    caPem: CA-CERTIFICATE
    token: a-cluster-reader-token
    url: https://outside.test
- Name: /upgraded-extra/role-arn
  Type: String
  Value: arn:aws:iam::111122223333:role/upgraded/workloads/upgraded-outside-deploy
  Tags:
  - Key: keywell:marker
    Value: keywell-ba1293f0b3f3
