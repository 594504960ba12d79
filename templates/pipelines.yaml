AWSTemplateFormatVersion: "2010-09-09"
Description: keywell - the aliases and policies that pipelines use

Parameters:
  Name: {Type: String}
  RootStack: {Type: String, Description: The name that the CLI finds the stack by}
  ControlBucketArn: {Type: String}
  Rotate: {Type: String, Description: A function's name}
  Publish: {Type: String, Description: A function's name}
  Register: {Type: String, Description: A function's name}

Resources:
  # IAM cannot see an event, but a function sees its alias. Under this one it only previews.
  RotatePlanAlias:
    Type: AWS::Lambda::Alias
    Properties: {Name: plan, FunctionName: !Ref Rotate, FunctionVersion: $LATEST}

  PublishPlanAlias:
    Type: AWS::Lambda::Alias
    Properties: {Name: plan, FunctionName: !Ref Publish, FunctionVersion: $LATEST}

  RegisterPlanAlias:
    Type: AWS::Lambda::Alias
    Properties: {Name: plan, FunctionName: !Ref Register, FunctionVersion: $LATEST}

  # Under this one rotate destroys an issuer. Neither policy below reaches it.
  RotateTeardownAlias:
    Type: AWS::Lambda::Alias
    Properties: {Name: teardown, FunctionName: !Ref Rotate, FunctionVersion: $LATEST}

  PlanPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: !Sub ${Name}-plan
      Description: Runs keywell plan, status and outputs
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: FindStack
            Effect: Allow
            Action: cloudformation:DescribeStacks
            Resource: !Sub arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${RootStack}/*
          - Sid: Read
            Effect: Allow
            Action: [s3:ListBucket, s3:GetObject]
            Resource:
              - !Ref ControlBucketArn
              - !Sub ${ControlBucketArn}/status/*
              - !Sub ${ControlBucketArn}/state/sweeps/*
              - !Sub ${ControlBucketArn}/input/*/manifest.yaml
          - Sid: Preview
            Effect: Allow
            Action: lambda:InvokeFunction
            Resource: [!Ref RotatePlanAlias, !Ref PublishPlanAlias, !Ref RegisterPlanAlias]

  ApplyPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: !Sub ${Name}-apply
      Description: Runs keywell apply and keys push
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: FindStack
            Effect: Allow
            Action: cloudformation:DescribeStacks
            Resource: !Sub arn:${AWS::Partition}:cloudformation:${AWS::Region}:${AWS::AccountId}:stack/${RootStack}/*
          - Sid: Read
            Effect: Allow
            Action: [s3:ListBucket, s3:GetObject]
            Resource:
              - !Ref ControlBucketArn
              - !Sub ${ControlBucketArn}/status/*
              - !Sub ${ControlBucketArn}/state/sweeps/*
              - !Sub ${ControlBucketArn}/input/*/manifest.yaml
          - Sid: Preview
            Effect: Allow
            Action: lambda:InvokeFunction
            Resource: [!Ref RotatePlanAlias, !Ref PublishPlanAlias, !Ref RegisterPlanAlias]
          - Sid: Run
            Effect: Allow
            Action: lambda:InvokeFunction
            Resource:
              - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${Rotate}
              - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${Publish}
              - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${Register}
          - Sid: Upload
            Effect: Allow
            Action: [s3:GetObject, s3:PutObject]
            Resource:
              - !Sub ${ControlBucketArn}/input/*/manifest.yaml
              - !Sub ${ControlBucketArn}/input/*/confirm
              - !Sub ${ControlBucketArn}/input/*/keys/*
          # A * crosses slashes, so the above also match input/x/suspend/confirm and the like.
          - Sid: NothingDeeper
            Effect: Deny
            Action: s3:PutObject
            Resource:
              - !Sub ${ControlBucketArn}/input/*/*/manifest.yaml
              - !Sub ${ControlBucketArn}/input/*/*/confirm
              - !Sub ${ControlBucketArn}/input/*/*/keys/*

Outputs:
  PlanPolicyArn:
    Value: !Ref PlanPolicy
  ApplyPolicyArn:
    Value: !Ref ApplyPolicy
