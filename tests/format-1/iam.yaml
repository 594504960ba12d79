providers:
- Url: https://aws.test/upgraded-public-111122223333-us-east-1-an/home
  ClientIDList:
  - sts.amazonaws.com
  Tags:
  - Key: keywell:marker
    Value: keywell-9bdff8b5f3e6
- Url: https://outside.test/id
  ClientIDList:
  - sts.amazonaws.com
  Tags:
  - Key: keywell:marker
    Value: keywell-9bdff8b5f3e6
roles:
- RoleName: upgraded-home-web
  RoleId: AROAC70CF3DF6D374D978
  Path: /upgraded/workloads/
  Tags:
  - Key: keywell:marker
    Value: keywell-27d4f3d1281a-o web
  trust:
    Statement:
    - Action: sts:AssumeRoleWithWebIdentity
      Condition:
        StringEquals:
          aws.test/upgraded-public-111122223333-us-east-1-an/home:aud: sts.amazonaws.com
          aws.test/upgraded-public-111122223333-us-east-1-an/home:sub: system:serviceaccount:apps:web
      Effect: Allow
      Principal:
        Federated: arn:aws:iam::111122223333:oidc-provider/aws.test/upgraded-public-111122223333-us-east-1-an/home
    Version: '2012-10-17'
  boundary: arn:aws:iam::111122223333:policy/upgraded-workload-boundary
  attached:
  - arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess
  inline:
    keywell:
      Statement:
      - Action: sns:Publish
        Effect: Allow
        Resource: '*'
      Version: '2012-10-17'
    keywell-secrets:
      Statement:
      - Action:
        - ssm:GetParameter
        - ssm:GetParameters
        Effect: Allow
        Resource:
        - arn:aws:ssm:us-east-1:111122223333:parameter/upgraded/issuers/home/identities/web/grafana/token
      Version: '2012-10-17'
- RoleName: upgraded-outside-deploy
  RoleId: AROA8001BCDF35264E7E8
  Path: /upgraded/workloads/
  Tags:
  - Key: keywell:marker
    Value: keywell-8b79f54a4c19-o deploy
  trust:
    Statement:
    - Action: sts:AssumeRoleWithWebIdentity
      Condition:
        StringEquals:
          outside.test/id:aud: sts.amazonaws.com
        StringLike:
          outside.test/id:sub: repo:acme/site:*
      Effect: Allow
      Principal:
        Federated: arn:aws:iam::111122223333:oidc-provider/outside.test/id
    Version: '2012-10-17'
  boundary: arn:aws:iam::111122223333:policy/upgraded-workload-boundary
