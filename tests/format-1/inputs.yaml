- Key: input/gone/destroy
  VersionId: 6b715744-0d62-4058-a7d7-d8e4915bc8f8
  Body: 67e2ced397ac5703e4d5ea97c6dd90d2
  Metadata: {}
- Key: input/gone/destroy
  VersionId: f79242a1-e1f0-4762-9fd4-20783ce9fad6
- Key: input/gone/keys/cluster
  VersionId: bffacb29-6a95-4833-9134-0e5e4ebcae9c
  Body: '{"keys": [{"kty": "EC", "crv": "P-256", "x": "sBoXKnakYCyS0yQsuJfd4wJMdA3rshW0xrCq6Twikak", "y": "6FwQdDI32tVv7A4t-6cDeRwA93Acfha9_XxIU4_Hf-I", "kid": "4mYw0SM-2S2KwjGkvyMP3bLZJNbqznSJlG4egulSOnA",
    "use": "sig", "alg": "ES256"}]}'
  Metadata: {}
- Key: input/gone/keys/cluster
  VersionId: 56b98ac0-6619-4ac2-8f51-23a619e36cb5
- Key: input/gone/manifest.yaml
  VersionId: e3dac5b0-8c99-4da0-8768-e7a7169180ae
  Body: |
    version: 1
    name: gone
    identities:
      web:
        serviceAccount: apps/web
        tailscale:
          scopes:
          - dns
          - services
  Metadata: {}
- Key: input/gone/manifest.yaml
  VersionId: de164971-8079-499e-9130-92aeee5963b1
- Key: input/gone/revoke/4mYw0SM-2S2KwjGkvyMP3bLZJNbqznSJlG4egulSOnA
  VersionId: e6faa4f3-7706-48f0-9451-7061f6cd9af7
  Body: ''
  Metadata: {}
- Key: input/home/keys/cluster
  VersionId: be5db7d7-0d79-41a2-a9ef-b971af8ade9d
  Body: '{"keys": [{"kty": "EC", "crv": "P-256", "x": "axfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpY", "y": "T-NC4v4af5uO5-tKfA-eFivOM1drMV7Oy7ZAaDe_UfU", "kid": "XNJS-wzokyQ2-vjM0QQJgbie5K1rn-niorfnGqyyfNM",
    "use": "sig", "alg": "ES256"}, {"kty": "EC", "crv": "P-256", "x": "fPJ7GI0DT36KUjgDBLUaw8CJaeJ38hs1pgtI_EdmmXg", "y": "B3dVENuO0EApPZrGn3Qw27p9reY86YIpngS3nSJ4c9E", "kid": "3AzmM9vMkT2vr6S4msRNjOaD_fw_YMi98hITufK1NLo",
    "use": "sig", "alg": "ES256"}, {"kty": "EC", "crv": "P-256", "x": "Xsvk0aYzCkTI9--VHUvxZebGtyHvramF-0FmG8bn_Ww", "y": "hzRkDEmY_343SwbOGmSi7NgqsDY4T7g9mnmxJ6J9UDI", "kid": "K5hbrfG6yCk_a5LowKzBE5vFpey7-Xpicdzw1PbGivY",
    "use": "sig", "alg": "ES256"}]}'
  Metadata: {}
- Key: input/home/keys/cluster
  VersionId: 2b54cbea-52bf-4848-a885-b7365e073115
  Body: '{"keys": [{"kty": "EC", "crv": "P-256", "x": "axfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpY", "y": "T-NC4v4af5uO5-tKfA-eFivOM1drMV7Oy7ZAaDe_UfU", "kid": "XNJS-wzokyQ2-vjM0QQJgbie5K1rn-niorfnGqyyfNM",
    "use": "sig", "alg": "ES256"}]}'
  Metadata: {}
- Key: input/home/manifest.yaml
  VersionId: b2b2a718-ad34-40b8-ba57-b062369701f6
  Body: |
    version: 1
    name: home
    identities:
      web:
        serviceAccount: apps/web
        tailscale:
          scopes:
          - dns
          - services
          tags:
          - tag:home
          tagOwners:
            tag:home:
            - tag:keywell
        aws:
          policies:
          - arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess
          inlinePolicy:
            Version: '2012-10-17'
            Statement:
            - Effect: Allow
              Action: sns:Publish
              Resource: '*'
        vault:
          policies:
          - read
        grafana:
          role: Viewer
  Metadata: {}
- Key: input/home/revoke/K5hbrfG6yCk_a5LowKzBE5vFpey7-Xpicdzw1PbGivY
  VersionId: 6ad6fad3-6047-4855-ab50-18a886c26846
  Body: ''
  Metadata: {}
- Key: input/outside/manifest.yaml
  VersionId: da514ef8-c52c-42eb-ac45-1a03eb808437
  Body: |
    version: 1
    name: outside
    identities:
      deploy:
        subject: repo:acme/site:*
        aws:
          parameters:
            role-arn: /upgraded-extra/role-arn
    keys:
      source: external
      issuer: https://outside.test/id
  Metadata: {}
- Key: input/pulled/manifest.yaml
  VersionId: b448cc13-346e-40af-acd3-b4e89efca9f1
  Body: |
    version: 1
    name: pulled
    identities: {}
    keys:
      source: url
  Metadata: {}
- Key: input/signer/manifest.yaml
  VersionId: 0d7357f3-8292-4222-8557-65cdb491b937
  Body: |
    version: 1
    name: signer
    identities:
      web:
        serviceAccount: apps/web
        vault:
          policies:
          - read
    cacheFor: 1s
    keys:
      source: kms
      algorithm: ES256
      publishAhead: 1s
    mint:
      apps:
        from: home
        when:
          sub: system:serviceaccount:apps:*
        subject: system:serviceaccount:apps:web
        audiences:
        - vault
  Metadata: {}
