# Takes over an issuer that was made by hand and is already served at <BaseUrl>/legacy. Its URL,
# its key set's path and its keys stay as they are, so its tokens keep working.
version: 1
name: legacy
adopt: true
# Only the IAM OIDC provider: the roles stay in Terraform.
aws: {}
