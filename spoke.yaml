AWSTemplateFormatVersion: "2010-09-09"
Description: keywell - lets a stack in another account, the hub, keep workload roles in this one

# StackSets take no transform and no nested stack. IAM is global, so deploy this in one Region.
Parameters:
  Name:
    Type: String
    Default: keywell
    Description: The Name of the hub's stack. Never change it.
    AllowedPattern: ^(?!aws|ssm)[a-z0-9]([a-z0-9-]{0,22}[a-z0-9])?$
    ConstraintDescription: up to 24 of a-z, 0-9 and inner hyphens, not starting with aws or ssm
  HubAccountId:
    Type: String
    Description: The account that the hub's stack is in.
    AllowedPattern: ^\d{12}$
    ConstraintDescription: an account ID of 12 digits
  OrgId:
    Type: String
    Default: ""
    Description: Admits the hub only while it is in this organization.
    AllowedPattern: ^(o-[a-z0-9]{10,32})?$
    ConstraintDescription: an organization's ID, such as o-a1b2c3d4e5
  ExternalId:
    Type: String
    Default: ""
    Description: Admits the hub only with this ID. Give it to `keywell connect aws` too.
    AllowedPattern: ^([\w+=,.@:/-]{2,1224})?$
    ConstraintDescription: 2 to 1,224 of letters, digits and _+=,.@:/-
  RoleBoundaryArn:
    Type: String
    Default: ""
    Description: The permissions boundary of every workload role. Empty makes a data-plane one.
    AllowedPattern: ^(arn:[a-z-]+:iam::(\d{12}|aws):policy/[\w+=.@/-]+)?$
    MaxLength: 256
    ConstraintDescription: the ARN of a managed policy, with no comma and up to 256 characters, as a tag has to hold it

Conditions:
  # A StackSet may reach the hub too. Nothing is made there, where this boundary would be too wide.
  IsSpoke: !Not [!Equals [!Ref HubAccountId, !Ref AWS::AccountId]]
  OwnsBoundary: !And [!Condition IsSpoke, !Equals [!Ref RoleBoundaryArn, ""]]
  HasOrgId: !Not [!Equals [!Ref OrgId, ""]]
  HasExternalId: !Not [!Equals [!Ref ExternalId, ""]]
  HasEitherId: !Or [!Condition HasOrgId, !Condition HasExternalId]

Resources:
  # It lies outside /<Name>/workloads/, so it cannot change itself.
  SpokeRole:
    Type: AWS::IAM::Role
    Condition: IsSpoke
    Properties:
      RoleName: !Sub ${Name}-spoke
      Description: Lets keywell's register function keep workload roles in this account
      # Where the hub learns which boundary to give them.
      Tags:
        - Key: keywell:boundary
          Value: !If [OwnsBoundary, !Ref WorkloadBoundary, !Ref RoleBoundaryArn]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          # A role named as the principal would lose this trust when the hub is reinstalled.
          - Effect: Allow
            Principal:
              AWS: !Sub arn:${AWS::Partition}:iam::${HubAccountId}:root
            Action: sts:AssumeRole
            Condition:
              ArnEquals:
                aws:PrincipalArn: !Sub arn:${AWS::Partition}:iam::${HubAccountId}:role/${Name}-register
              StringEquals: !If
                - HasEitherId
                - aws:PrincipalOrgID: !If [HasOrgId, !Ref OrgId, !Ref AWS::NoValue]
                  sts:ExternalId: !If [HasExternalId, !Ref ExternalId, !Ref AWS::NoValue]
                - !Ref AWS::NoValue
      Policies:
        - PolicyName: spoke
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              # An external issuer's provider may have any URL.
              - Sid: ManageProviders
                Effect: Allow
                Action:
                  - iam:CreateOpenIDConnectProvider
                  - iam:GetOpenIDConnectProvider
                  - iam:DeleteOpenIDConnectProvider
                  - iam:TagOpenIDConnectProvider
                  - iam:AddClientIDToOpenIDConnectProvider
                  - iam:RemoveClientIDFromOpenIDConnectProvider
                Resource: "*"
              # A role that does not exist yet has no path to match.
              - Sid: FindRoles
                Effect: Allow
                Action: [iam:ListRoles, iam:GetRole]
                Resource: "*"
              # To tell a policy that locks a role down from one that grants, and what the boundary cuts.
              - Sid: ReadPolicies
                Effect: Allow
                Action: [iam:GetPolicy, iam:GetPolicyVersion]
                Resource: "*"
              - Sid: GrantWithinTheBoundary
                Effect: Allow
                Action:
                  - iam:CreateRole
                  - iam:PutRolePermissionsBoundary
                  - iam:AttachRolePolicy
                  - iam:PutRolePolicy
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${Name}/workloads/*
                Condition:
                  StringEquals:
                    iam:PermissionsBoundary: !If [OwnsBoundary, !Ref WorkloadBoundary, !Ref RoleBoundaryArn]
              - Sid: MaintainWorkloadRoles
                Effect: Allow
                Action:
                  - iam:UpdateAssumeRolePolicy
                  - iam:UpdateRole
                  - iam:TagRole
                  - iam:UntagRole
                  - iam:GetRolePolicy
                  - iam:ListRolePolicies
                  - iam:ListAttachedRolePolicies
                  - iam:DetachRolePolicy
                  - iam:DeleteRolePolicy
                  - iam:DeleteRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/${Name}/workloads/*
              # In the hub, `keywell audit` reads these as its user, who has no credentials here.
              - Sid: Audit
                Effect: Allow
                Action:
                  - iam:ListOpenIDConnectProviders
                  - iam:ListRolePolicies
                  - iam:ListAttachedRolePolicies
                Resource: "*"

  # Outlives the stack, as the roles that carry it do. It is the hub's, less what protects things
  # that no other account can reach. Each role's keywell-guard protects the issuer's DNS name.
  WorkloadBoundary:
    Type: AWS::IAM::ManagedPolicy
    Condition: OwnsBoundary
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      ManagedPolicyName: !Sub ${Name}-spoke-boundary
      Description: The most that a role made by keywell can do
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # Nothing here runs code, edits a policy or assumes a role: each would be a way out.
          - Sid: DataPlane
            Effect: Allow
            Action:
              - cloudwatch:PutMetricData
              - dynamodb:*Item
              - dynamodb:DescribeTable
              - dynamodb:Query
              - dynamodb:Scan
              - ecr:BatchCheckLayerAvailability
              - ecr:BatchGetImage
              - ecr:GetAuthorizationToken
              - ecr:GetDownloadUrlForLayer
              - kms:Decrypt
              - kms:DescribeKey
              - kms:Encrypt
              - kms:GenerateDataKey*
              - logs:CreateLogGroup
              - logs:CreateLogStream
              - logs:DescribeLogGroups
              - logs:DescribeLogStreams
              - logs:PutLogEvents
              - route53:ChangeResourceRecordSets
              - route53:GetChange
              - route53:GetHostedZone
              - route53:List*
              - s3:AbortMultipartUpload
              - s3:DeleteObject
              - s3:DeleteObjectVersion
              - s3:Get*
              - s3:List*
              - s3:PutObject
              - s3:PutObjectTagging
              - secretsmanager:BatchGetSecretValue
              - secretsmanager:DescribeSecret
              - secretsmanager:GetSecretValue
              - secretsmanager:ListSecret*
              - ses:SendEmail
              - ses:SendRawEmail
              - sns:Publish
              - sqs:ChangeMessageVisibility
              - sqs:DeleteMessage
              - sqs:GetQueueAttributes
              - sqs:GetQueueUrl
              - sqs:ReceiveMessage
              - sqs:SendMessage
              - ssm:DescribeParameters
              - ssm:GetParameter
              - ssm:GetParameters
              - ssm:GetParametersByPath
              - ssm:ListTagsForResource
              - xray:PutTelemetryRecords
              - xray:PutTraceSegments
            Resource: "*"
          # The hub's, in whichever Region it is. The last holds functions' code before deployment.
          - Sid: NotKeywellsBuckets
            Effect: Deny
            Action: s3:*
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${Name}-control-${HubAccountId}-*
              - !Sub arn:${AWS::Partition}:s3:::${Name}-public-${HubAccountId}-*
              - !Sub arn:${AWS::Partition}:s3:::aws-sam-cli-managed-*
          - Sid: NotOtherStacksState
            Effect: Deny
            Action: s3:*
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::*-control-${AWS::AccountId}-*/input/*
              - !Sub arn:${AWS::Partition}:s3:::*-control-${AWS::AccountId}-*/state/*
              - !Sub arn:${AWS::Partition}:s3:::*-control-${AWS::AccountId}-*/status/*
              - !Sub arn:${AWS::Partition}:s3:::*-control-${AWS::AccountId}-*/recovery/*
          - Sid: NotAnyIssuersDocuments
            Effect: Deny
            Action: [s3:PutObject, s3:DeleteObject, s3:DeleteObjectVersion]
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::*/.well-known/openid-configuration
              - !Sub arn:${AWS::Partition}:s3:::*/openid/v1/jwks
          - Sid: NothingOfAnyStack
            Effect: Deny
            Action: "*"
            Resource: "*"
            Condition:
              StringLike:
                aws:ResourceTag/keywell:stack: "*"

Outputs:
  RoleArn:
    Condition: IsSpoke
    Description: For `keywell connect aws --role-arn`
    Value: !GetAtt SpokeRole.Arn
  BoundaryArn:
    Condition: IsSpoke
    Description: The permissions boundary of every workload role
    Value: !If [OwnsBoundary, !Ref WorkloadBoundary, !Ref RoleBoundaryArn]
