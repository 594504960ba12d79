AWSTemplateFormatVersion: "2010-09-09"
Description: keywell - lets the control plane nodes of one cluster publish their own signing keys

# One stack per cluster, in the account and Region of the keywell stack.
Parameters:
  KeywellStack:
    Type: String
    Default: keywell
    Description: What CloudFormation calls the keywell stack.
    AllowedPattern: ^[A-Za-z][A-Za-z0-9-]{0,127}$
    ConstraintDescription: the name of a stack, not its ARN
  ControlBucket:
    Type: String
    Description: That stack's ControlBucket output.
    AllowedPattern: ^[a-z0-9-]+-control-\d{12}-[a-z0-9-]+$
    ConstraintDescription: a bucket's name, such as keywell-control-111122223333-us-east-1
  Issuer:
    Type: String
    Description: The name in the cluster's manifest.
    AllowedPattern: ^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$
    ConstraintDescription: up to 63 of a-z, 0-9 and inner hyphens
  # "$(cat FILE)" drops the last LF, and leaves a CR before it. Spaces in place of line breaks
  # are refused, for that is no longer PEM.
  CaCertificate:
    Type: String
    Description: >-
      The CA that signs the nodes in, as PEM. Whoever has its key can publish keys for the issuer.
      Pass "CaCertificate=$(cat front-proxy-ca.crt)" to `aws cloudformation deploy`.
    AllowedPattern: ^(-----BEGIN CERTIFICATE-----\r?\n[A-Za-z0-9+/=\r\n]+-----END CERTIFICATE-----[\r\n]*){1,2}$
    MaxLength: 4096
    ConstraintDescription: one or two PEM certificates with their line breaks, no private key, and up to 4,096 characters
  Enabled:
    Type: String
    Default: "true"
    Description: Set it to false when a node's disk is stolen. Open sessions last up to 15 minutes more.
    AllowedValues: ["true", "false"]

Conditions:
  IsEnabled: !Equals [!Ref Enabled, "true"]

Resources:
  TrustAnchor:
    Type: AWS::RolesAnywhere::TrustAnchor
    Properties:
      Name: !Ref AWS::StackName
      Enabled: !If [IsEnabled, true, false]
      Source:
        SourceType: CERTIFICATE_BUNDLE
        SourceData:
          X509CertificateData: !Ref CaCertificate

  Profile:
    Type: AWS::RolesAnywhere::Profile
    Properties:
      Name: !Ref AWS::StackName
      Enabled: !If [IsEnabled, true, false]
      DurationSeconds: 900
      RoleArns: [!GetAtt NodeRole.Arn]

  # It has no path: the control bucket refuses every role under /*/workloads/.
  NodeRole:
    Type: AWS::IAM::Role
    Properties:
      Description: !Sub Lets each control plane node of ${Issuer} publish its own keys
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          # Without the first, any anchor in the account would do. The second keeps out the CA's
          # other certificates, such as the API server's front-proxy-client.
          - Effect: Allow
            Principal:
              Service: rolesanywhere.amazonaws.com
            Action: [sts:AssumeRole, sts:TagSession, sts:SetSourceIdentity]
            Condition:
              ArnEquals:
                aws:SourceArn: !GetAtt TrustAnchor.TrustAnchorArn
              StringEquals:
                aws:PrincipalTag/x509Subject/O: keywell
      Policies:
        - PolicyName: node
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: OwnKeys
                Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject]
                Resource: !Sub arn:${AWS::Partition}:s3:::${ControlBucket}/input/${Issuer}/keys/${!aws:PrincipalTag/x509Subject/CN}
              - Sid: ReadStatus
                Effect: Allow
                Action: s3:GetObject
                Resource: !Sub arn:${AWS::Partition}:s3:::${ControlBucket}/status/${Issuer}.json
              # Without it, S3 answers 403 for an object that is missing.
              - Sid: TellMissingFromDenied
                Effect: Allow
                Action: s3:ListBucket
                Resource: !Sub arn:${AWS::Partition}:s3:::${ControlBucket}
              - Sid: FindStack
                Effect: Allow
                Action: cloudformation:DescribeStacks
                Resource: !Sub arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${KeywellStack}/*

Outputs:
  TrustAnchorArn:
    Value: !GetAtt TrustAnchor.TrustAnchorArn
  ProfileArn:
    Value: !GetAtt Profile.ProfileArn
  RoleArn:
    Value: !GetAtt NodeRole.Arn
  SignInFlags:
    Description: For `keywell node`
    Value: !Sub >-
      --stack ${KeywellStack} --region ${AWS::Region}
      --trust-anchor-arn ${TrustAnchor.TrustAnchorArn}
      --profile-arn ${Profile.ProfileArn}
      --role-arn ${NodeRole.Arn}
