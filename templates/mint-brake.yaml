AWSTemplateFormatVersion: "2010-09-09"
Description: keywell - caps mint while a revocation or suspension runs

Parameters:
  Name: {Type: String}
  ControlBucket: {Type: String}
  Mint: {Type: String, Description: The function's name}

Resources:
  # Anyone can fill the account's Lambda concurrency through mint's URL, and a small account can
  # reserve none for the stages. So each revocation or suspension caps mint for a minute, without
  # Lambda. The cap is set again every five seconds, since an earlier execution may end and lift it.
  MintBrake:
    Type: AWS::StepFunctions::StateMachine
    Properties:
      StateMachineName: !Sub ${Name}-mint-brake
      RoleArn: !GetAtt MintBrakeRole.Arn
      Tags: [{Key: "keywell:stack", Value: !Ref Name}]
      Definition:
        StartAt: Whose
        States:
          # A self-test must not turn mint's callers away. The rule cannot leave it out: a pattern
          # cannot both match and exclude on one field.
          Whose:
            Type: Choice
            Choices:
              - {Variable: $.detail.object.key, StringMatches: input/keywell-selftest/*, Next: SelfTest}
            Default: Rounds
          SelfTest: {Type: Succeed}
          Rounds: {Type: Pass, Result: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], Next: Hold}
          Hold:
            Type: Map
            MaxConcurrency: 1
            ItemProcessor:
              StartAt: Cap
              States:
                Cap:
                  Type: Task
                  Resource: !Sub arn:${AWS::Partition}:states:::aws-sdk:lambda:putFunctionConcurrency
                  Parameters: {FunctionName: !Ref Mint, ReservedConcurrentExecutions: 10}
                  Catch:
                    - {ErrorEquals: [Lambda.TooManyRequestsException], Next: Pause}
                    - {ErrorEquals: [States.ALL], Next: Stop}
                  Next: Pause
                # Zero takes nothing from the quota, so every account accepts it.
                Stop:
                  Type: Task
                  Resource: !Sub arn:${AWS::Partition}:states:::aws-sdk:lambda:putFunctionConcurrency
                  Parameters: {FunctionName: !Ref Mint, ReservedConcurrentExecutions: 0}
                  Catch: [{ErrorEquals: [States.ALL], Next: Pause}]
                  Next: Pause
                Pause: {Type: Wait, Seconds: 5, End: true}
            Catch: [{ErrorEquals: [States.ALL], Next: Lift}]
            Next: Lift
          Lift:
            Type: Task
            Resource: !Sub arn:${AWS::Partition}:states:::aws-sdk:lambda:deleteFunctionConcurrency
            Parameters: {FunctionName: !Ref Mint}
            # For a day or more.
            Retry: [{ErrorEquals: [States.ALL], MaxAttempts: 1500, MaxDelaySeconds: 60}]
            End: true

  MintBrakeRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: states.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: mint-brake
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: CapMint
                Effect: Allow
                Action: [lambda:PutFunctionConcurrency, lambda:DeleteFunctionConcurrency]
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${Mint}

  Revocations:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.s3]
        detail-type: [Object Created]
        detail:
          bucket: {name: [!Ref ControlBucket]}
          object: {key: [{wildcard: input/*/revoke/*}, {wildcard: input/*/suspend/*}]}
      Targets: [{Id: brake, Arn: !Ref MintBrake, RoleArn: !GetAtt RevocationsRole.Arn}]

  RevocationsRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: events.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: start-mint-brake
          PolicyDocument:
            Version: "2012-10-17"
            Statement: [{Effect: Allow, Action: "states:StartExecution", Resource: !Ref MintBrake}]
