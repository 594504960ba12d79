identities:
- id: T1234CNTRL-kca65d00c1c8dCNTRL
  created: '2026-12-29T17:20:33Z'
  userId: ''
  keyType: federated
  scopes:
  - services
  - dns
  issuer: https://aws.test/upgraded-public-111122223333-us-east-1-an/home
  subject: system:serviceaccount:apps:web
  customClaimRules: {}
  description: keywell-deea862a5f87-o web
  tags:
  - tag:home
  audience: api.tailscale.com/T1234CNTRL-kca65d00c1c8dCNTRL
policy: "// The tailnet policy. These comments belong to its owner.\n{\n\t\"tagOwners\": {\n\t\t// keywell's credential carries this tag.\n\t\t\"tag:keywell\": [\"autogroup:admin\"],\n\t\t\"tag:home\":\
  \ [\"tag:keywell\"],\n\t},\n\n\t/* Everyone may reach everything. */\n\t\"acls\": [\n\t\t{\"action\": \"accept\", \"src\": [\"*\"], \"dst\": [\"*:*\"]}, // for now\n\t],\n}\n"
