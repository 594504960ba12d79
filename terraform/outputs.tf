# A destroy goes on past a failed postcondition, with a status that may lack what the caller indexes.
# So that status is made unknown, as `timestamp` is in a plan.
locals {
  reply  = data.aws_lambda_invocation.verdict.result
  status = jsondecode("${jsondecode(local.reply).ready ? "" : substr(timestamp(), 0, 0)}${local.reply}").status
}

output "url" {
  description = "The issuer's URL."
  value       = try(local.status.url, null)
}

output "provider_arn" {
  description = "Its IAM OIDC provider in the stack's account, or null if it has none."
  value       = try(local.status.providerArn, null)
}

output "outputs" {
  description = "What workloads sign in with, by identity, connection and field. None is secret."
  value       = try(local.status.outputs, {})
}

output "parameters" {
  description = "The SSM name of each output, secret ones included, by identity, connection and field."
  value       = try(local.status.parameters, {})
}

output "warnings" {
  description = "What keywell doubts about a manifest that it has accepted."
  value       = try(local.status.warnings, [])
}
