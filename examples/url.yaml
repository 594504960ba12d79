# Each sweep fetches the keys from an API server that Lambda can reach. Its address, token and CA
# are in the SSM parameter /<Name>/key-sources/edge.
version: 1
name: edge
keys:
  source: url
  connection: edge
identities:
  backup:
    serviceAccount: velero/velero
    aws:
      policies: [arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess]
      # A second name for the output. The stack needs ExtraParameterPrefix=/lab.
      parameters:
        role-arn: /lab/edge/backup-role-arn
