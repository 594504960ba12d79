AWSTemplateFormatVersion: "2010-09-09"
Description: A workload boundary for keywell that also lets one cluster run the EBS CSI driver

Parameters:
  ClusterName:
    Type: String
    Description: The driver's controller.k8sTagClusterId, and each node's tag ebs.csi.aws.com/cluster-name
    MinLength: 1
  Name:
    Type: String
    Default: keywell
    Description: The keywell stack's output of this name
  PublicBucket:
    Type: String
    Description: The keywell stack's output of this name
    MinLength: 3
  BaseUrl:
    Type: String
    Description: The keywell stack's output of this name
    AllowedPattern: ^https://.+$
  DomainName:
    Type: String
    Default: ""
    Description: The keywell stack's parameter of this name, if BaseUrl has another host

Conditions:
  HasDomain: !Not [!Equals [!Ref DomainName, ""]]

Resources:
  # Outlives this stack, as the roles that carry it do.
  Boundary:
    Type: AWS::IAM::ManagedPolicy
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      ManagedPolicyName: !Sub ${Name}-ebs-csi-boundary
      Description: The most that a role made by keywell can do
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: EbsDescribe
            Effect: Allow
            Action:
              - ec2:DescribeAvailabilityZones
              - ec2:DescribeInstances
              - ec2:DescribeInstanceTypes
              - ec2:DescribeSnapshots
              - ec2:DescribeVolumes
              - ec2:DescribeVolumesModifications
              - ec2:DescribeVolumeStatus
            Resource: "*"
          # A create is checked for its source too. Were these two statements one, the new tag
          # would also open any volume or snapshot as a source.
          - Sid: EbsNewVolumes
            Effect: Allow
            Action: ec2:CreateVolume
            Resource: !Sub arn:${AWS::Partition}:ec2:*:*:volume/*
            Condition:
              StringEquals:
                aws:RequestTag/ebs.csi.aws.com/cluster-name: !Ref ClusterName
          - Sid: EbsNewSnapshots
            Effect: Allow
            Action: ec2:CreateSnapshot
            Resource: !Sub arn:${AWS::Partition}:ec2:*:*:snapshot/*
            Condition:
              StringEquals:
                aws:RequestTag/ebs.csi.aws.com/cluster-name: !Ref ClusterName
          # Whoever can tag what exists can make any disk the cluster's.
          - Sid: EbsTagOnlyWhatIsNew
            Effect: Allow
            Action: ec2:CreateTags
            Resource: "*"
            Condition:
              StringEquals:
                ec2:CreateAction: [CreateVolume, CreateSnapshot]
          # A node's root disk often gets the node's tags. Only the driver sets the second one.
          - Sid: EbsOwnVolumesAndSnapshots
            Effect: Allow
            Action:
              - ec2:AttachVolume
              - ec2:CreateSnapshot
              - ec2:CreateVolume
              - ec2:DeleteSnapshot
              - ec2:DeleteVolume
              - ec2:DetachVolume
              - ec2:ModifyVolume
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:*:*:volume/*
              - !Sub arn:${AWS::Partition}:ec2:*:*:snapshot/*
            Condition:
              StringEquals:
                aws:ResourceTag/ebs.csi.aws.com/cluster-name: !Ref ClusterName
                aws:ResourceTag/ebs.csi.aws.com/cluster: "true"
          - Sid: EbsOwnNodes
            Effect: Allow
            Action: [ec2:AttachVolume, ec2:DetachVolume]
            Resource: !Sub arn:${AWS::Partition}:ec2:*:*:instance/*
            Condition:
              StringEquals:
                aws:ResourceTag/ebs.csi.aws.com/cluster-name: !Ref ClusterName
          - Sid: EbsEncryption
            Effect: Allow
            Action: [kms:CreateGrant, kms:ReEncrypt*]
            Resource: "*"
            Condition:
              StringLike:
                kms:ViaService: ec2.*

          # The rest is WorkloadBoundary of keywell's template.yaml. Compare them at each upgrade.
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
          - Sid: NotKeywellsBuckets
            Effect: Deny
            Action: s3:*
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${Name}-control-${AWS::AccountId}-${AWS::Region}
              - !Sub arn:${AWS::Partition}:s3:::${Name}-control-${AWS::AccountId}-${AWS::Region}/*
              - !Sub arn:${AWS::Partition}:s3:::${PublicBucket}
              - !Sub arn:${AWS::Partition}:s3:::${PublicBucket}/*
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
          - Sid: NotTheIssuersDns
            Effect: Deny
            Action: route53:ChangeResourceRecordSets
            Resource: "*"
            Condition:
              ForAnyValue:StringLike:
                route53:ChangeResourceRecordSetsNormalizedRecordNames:
                  - !Select [0, !Split [":", !Select [2, !Split [/, !Ref BaseUrl]]]]
                  - !Sub
                    - "*.${Host}"
                    - Host: !Select [0, !Split [":", !Select [2, !Split [/, !Ref BaseUrl]]]]
          - !If
            - HasDomain
            - Sid: NotTheCdnsDns
              Effect: Deny
              Action: route53:ChangeResourceRecordSets
              Resource: "*"
              Condition:
                ForAnyValue:StringLike:
                  route53:ChangeResourceRecordSetsNormalizedRecordNames:
                    - !Ref DomainName
                    - !Sub "*.${DomainName}"
            - !Ref AWS::NoValue
          - Sid: NotKeywellsCredentials
            Effect: Deny
            Action: ssm:*
            Resource:
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${Name}/connections/*
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${Name}/key-sources/*
          # A recursive read of a parent ignores a deny on its children.
          - Sid: NotKeywellsCredentialsByPath
            Effect: Deny
            Action: ssm:GetParametersByPath
            Resource:
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${Name}
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${Name}/
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${Name}/connections
              - !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/${Name}/key-sources
          - Sid: NothingOfAnyStack
            Effect: Deny
            Action: "*"
            Resource: "*"
            Condition:
              StringLike:
                aws:ResourceTag/keywell:stack: "*"
          - Sid: NotKeywellsRecords
            Effect: Deny
            Action: [logs:*, sns:*, sqs:*]
            Resource:
              - !Sub arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/lambda/${Name}-*
              - !Sub arn:${AWS::Partition}:sns:${AWS::Region}:${AWS::AccountId}:${Name}-alarms
              - !Sub arn:${AWS::Partition}:sqs:${AWS::Region}:${AWS::AccountId}:${Name}-failed-events

Outputs:
  BoundaryArn:
    Description: For the keywell stack's RoleBoundaryArn
    Value: !Ref Boundary
