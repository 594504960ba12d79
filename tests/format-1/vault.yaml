upgraded-home/:
  type: jwt
  description: keywell-fceeaa039e98
  accessor: auth_jwt_de40b608
  config:
    bound_issuer: https://aws.test/upgraded-public-111122223333-us-east-1-an/home
    namespace_in_state: true
    oidc_discovery_url: https://aws.test/upgraded-public-111122223333-us-east-1-an/home
  roles:
    web:
      bound_audiences:
      - vault
      bound_claims_type: string
      bound_subject: system:serviceaccount:apps:web
      claim_mappings:
        iss: keywell-fceeaa039e98-o_web
      role_type: jwt
      token_policies:
      - read
      token_type: default
      user_claim: sub
upgraded-signer/:
  type: jwt
  description: keywell-6c77e9586508
  accessor: auth_jwt_a976646d
  config:
    bound_issuer: https://aws.test/upgraded-public-111122223333-us-east-1-an/signer
    namespace_in_state: true
    oidc_discovery_url: https://aws.test/upgraded-public-111122223333-us-east-1-an/signer
  roles:
    web:
      bound_audiences:
      - vault
      bound_claims_type: string
      bound_subject: system:serviceaccount:apps:web
      claim_mappings:
        iss: keywell-6c77e9586508-o_web
      role_type: jwt
      token_policies:
      - read
      token_type: default
      user_claim: sub
