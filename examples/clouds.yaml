# One workload at AWS, Google Cloud and Microsoft Entra, with no secret at any of them.
#
#   keywell connect google --project acme-prod --project-number 123456789012 -f clouds.yaml
#   keywell connect entra --tenant 11111111-2222-3333-4444-555555555555 -f clouds.yaml
#   keywell apply clouds.yaml --context home
#   keywell snippet clouds pod-identity --context home | kubectl --context home apply -f -
#   keywell snippet clouds service-account | kubectl --context home apply -f -
version: 1
name: clouds
identities:
  backup:
    serviceAccount: velero/velero
    aws:
      policies: [arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess]
    google:
      serviceAccount: backup@acme-prod.iam.gserviceaccount.com
    entra:
      application: aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee   # its client ID
