# The AWS resources that keywell makes for examples/home.yaml. The bucket exists beforehand, as
# keywell's does. The Tailscale identity is left out, so its two outputs are given as text.

terraform {
  required_providers {
    aws = { source = "registry.terraform.io/hashicorp/aws" }
  }
}

# The endpoint, the CA and the credentials come from the environment.
provider "aws" {
  s3_use_path_style           = true
  skip_credentials_validation = true
  skip_metadata_api_check     = true
  skip_requesting_account_id  = true
}

variable "name" { type = string }
variable "endpoint" { type = string }
variable "jwks" { type = string }
variable "boundary" { type = string }

locals {
  url  = "${var.endpoint}/${var.name}/home"
  host = trimprefix(local.url, "https://")

  documents = {
    "home/openid/v1/jwks" = var.jwks
    "home/.well-known/openid-configuration" = jsonencode({
      issuer                                = local.url
      jwks_uri                              = "${local.url}/openid/v1/jwks"
      response_types_supported              = ["id_token"]
      subject_types_supported               = ["public"]
      id_token_signing_alg_values_supported = ["RS256"]
    })
  }
}

resource "aws_s3_bucket_public_access_block" "issuer" {
  bucket             = var.name
  block_public_acls  = true
  ignore_public_acls = true
}

resource "aws_s3_bucket_policy" "issuer" {
  bucket = aws_s3_bucket_public_access_block.issuer.bucket
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = "*"
      Action    = "s3:GetObject"
      Resource  = [for key in keys(local.documents) : "arn:aws:s3:::${var.name}/${key}"]
    }]
  })
}

resource "aws_s3_object" "document" {
  for_each      = local.documents
  bucket        = var.name
  key           = each.key
  content       = each.value
  content_type  = "application/json"
  cache_control = "public, max-age=300"
}

resource "aws_iam_openid_connect_provider" "issuer" {
  url            = local.url
  client_id_list = ["sts.amazonaws.com"]
  depends_on     = [aws_s3_bucket_policy.issuer, aws_s3_object.document]

  # The emulator returns the URL with its scheme, which AWS leaves off.
  lifecycle {
    ignore_changes = [url]
  }
}

resource "aws_iam_role" "crossplane" {
  name                 = "${var.name}-crossplane"
  permissions_boundary = var.boundary
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Principal = { Federated = aws_iam_openid_connect_provider.issuer.arn }
      Action    = "sts:AssumeRoleWithWebIdentity"
      Condition = {
        StringEquals = { "${local.host}:aud" = "sts.amazonaws.com" }
        StringLike   = { "${local.host}:sub" = "system:serviceaccount:crossplane-system:provider-terraform-*" }
      }
    }]
  })
}

resource "aws_iam_role_policy_attachment" "crossplane" {
  role       = aws_iam_role.crossplane.name
  policy_arn = "arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess"
}

resource "aws_ssm_parameter" "output" {
  for_each = {
    "url"                 = local.url
    "provider-arn"        = aws_iam_openid_connect_provider.issuer.arn
    "crossplane/role-arn" = aws_iam_role.crossplane.arn
    "crossplane/audience" = "sts.amazonaws.com"
    "operator/client-id"  = "client-id"
    "operator/audience"   = "api.tailscale.com/client-id"
  }
  name  = "/${var.name}/${each.key}"
  type  = "String"
  value = each.value
}
