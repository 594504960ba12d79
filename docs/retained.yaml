# The two buckets that outlive a stack, for importing into a new one. See deploy.md.
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Name: {Type: String, Default: keywell}
Resources:
  ControlBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Sub ${Name}-control-${AWS::AccountId}-${AWS::Region}
  PublicBucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Sub ${Name}-public-${AWS::AccountId}-${AWS::Region}-an
      BucketNamespace: account-regional
