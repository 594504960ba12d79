# What scripts/reinstall.sh imports into a new stack. It knows this template by its parameters.
AWSTemplateFormatVersion: "2010-09-09"
Description: keywell - retained buckets, before the stack is deployed over them
Parameters:
  Name: {Type: String}
  RetainedPublicBucket: {Type: String, AllowedValues: [account-regional, global]}
Conditions:
  IsAccountRegional: !Equals [!Ref RetainedPublicBucket, account-regional]
Resources:
  ControlBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Sub ${Name}-control-${AWS::AccountId}-${AWS::Region}
      # Or a deployment that rolls back to this template would suspend it.
      VersioningConfiguration: {Status: Enabled}
  # It stays last: the script cuts it off where there is none to import.
  PublicBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !If
        - IsAccountRegional
        - !Sub ${Name}-public-${AWS::AccountId}-${AWS::Region}-an
        - !Sub ${Name}-public-${AWS::AccountId}-${AWS::Region}
      BucketNamespace: !If [IsAccountRegional, account-regional, !Ref AWS::NoValue]
