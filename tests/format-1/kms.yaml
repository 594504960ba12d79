- KeyId: 6ead73dc-3e13-4a11-9530-dd8efc655d2d
  Description: 'upgraded: signs tokens of the issuer signer'
  KeySpec: ECC_NIST_P256
  KeyUsage: SIGN_VERIFY
  Tags:
  - TagKey: keywell:stack
    TagValue: upgraded
  - TagKey: keywell:marker
    TagValue: keywell-9a88edfd80a5
  Policy:
    Statement:
    - Action:
      - kms:CancelKeyDeletion
      - kms:Describe*
      - kms:DisableKey
      - kms:EnableKey
      - kms:Get*
      - kms:List*
      - kms:PutKeyPolicy
      - kms:ScheduleKeyDeletion
      - kms:TagResource
      - kms:UntagResource
      Effect: Allow
      Principal:
        AWS: arn:aws:iam::111122223333:root
      Resource: '*'
      Sid: Administrators
    - Action:
      - kms:DescribeKey
      - kms:GetPublicKey
      - kms:ListResourceTags
      - kms:ScheduleKeyDeletion
      Condition:
        ArnEquals:
          aws:PrincipalArn: arn:aws:iam::111122223333:role/upgraded-rotate
      Effect: Allow
      Principal:
        AWS: '*'
      Resource: '*'
      Sid: Rotate
    - Action:
      - kms:Sign
      Condition:
        ArnEquals:
          aws:PrincipalArn: arn:aws:iam::111122223333:role/upgraded-mint
      Effect: Allow
      Principal:
        AWS: '*'
      Resource: '*'
      Sid: Mint
    Version: '2012-10-17'
  public:
    kid: yp7U1QJ44fgi1V4KhGMQkagXdFCuZR2lzbo4NJiQrOk
    x: T06ezjjCb9NDddeLgTKiCfr3Xr1hcubt7wP7xcWjJBw
    y: QuU8L4Fy31MS09y-D6eJW4XLWXChuZgkTSjoLNlWDR4
- KeyId: 6dbad517-5a80-4605-934b-db3fb9874236
  Description: 'upgraded: signs tokens of the issuer signer'
  KeySpec: ECC_NIST_P256
  KeyUsage: SIGN_VERIFY
  Tags:
  - TagKey: keywell:stack
    TagValue: upgraded
  - TagKey: keywell:marker
    TagValue: keywell-9a88edfd80a5
  Policy:
    Statement:
    - Action:
      - kms:CancelKeyDeletion
      - kms:Describe*
      - kms:DisableKey
      - kms:EnableKey
      - kms:Get*
      - kms:List*
      - kms:PutKeyPolicy
      - kms:ScheduleKeyDeletion
      - kms:TagResource
      - kms:UntagResource
      Effect: Allow
      Principal:
        AWS: arn:aws:iam::111122223333:root
      Resource: '*'
      Sid: Administrators
    - Action:
      - kms:DescribeKey
      - kms:GetPublicKey
      - kms:ListResourceTags
      - kms:ScheduleKeyDeletion
      Condition:
        ArnEquals:
          aws:PrincipalArn: arn:aws:iam::111122223333:role/upgraded-rotate
      Effect: Allow
      Principal:
        AWS: '*'
      Resource: '*'
      Sid: Rotate
    - Action:
      - kms:Sign
      Condition:
        ArnEquals:
          aws:PrincipalArn: arn:aws:iam::111122223333:role/upgraded-mint
      Effect: Allow
      Principal:
        AWS: '*'
      Resource: '*'
      Sid: Mint
    Version: '2012-10-17'
  public:
    kid: vYt_cJLBcslxnLqZelahJcgfUOM2ulMsmWAXXhzzsls
    x: vguNUpkV2pIagiWo_3j6dyMt5cQkpSOJ7eRY7jIXUqw
    y: S0Iy_fIS7hOVWtLvyKUiuFBa-Oy4BohIWhp9TAdrnA8
