# Roles in another AWS account, which `keywell connect aws --name prod` has connected. A list gives
# one identity a role in each account. See docs/accounts.md.
version: 1
name: fleet
identities:
  worker:
    serviceAccount: apps/worker
    aws:
      connection: prod
      inlinePolicy:
        Statement:
          - Effect: Allow
            Action: [sqs:ReceiveMessage, sqs:DeleteMessage]
            Resource: arn:aws:sqs:*:*:orders
  reports:
    serviceAccount: apps/reports
    aws:
      # With no connection, in the stack's own account.
      - inlinePolicy:
          Statement:
            - {Effect: Allow, Action: "s3:PutObject", Resource: "arn:aws:s3:::example-reports/*"}
      - connection: prod
        policies: [arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess]
