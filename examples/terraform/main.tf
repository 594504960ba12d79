# A cluster's issuer, the Tailscale operator's identity, and the Helm values that it signs in with.
# It needs the stack, its connection `tailscale`, and the cluster's public key as sa.pub.

variable "stack" {
  description = "The keywell stack's Name."
  type        = string
  default     = "keywell"
}

variable "confirm" {
  description = "Confirms a manifest that is held. The failure gives the value."
  type        = string
  default     = null
}

module "home" {
  source = "../../terraform"

  name     = "home"
  manifest = file("${path.module}/home.yaml")
  keys     = { cluster = file("${path.module}/sa.pub") }
  stack    = var.stack
  confirm  = var.confirm
}

locals {
  operator = module.home.outputs["tailscale-operator"].tailscale
}

output "issuer_url" {
  description = "For the API server's --service-account-issuer."
  value       = module.home.url
}

output "helm_values" {
  description = "For the chart tailscale-operator, in the namespace tailscale."
  value = yamlencode({
    oauth          = { clientId = local.operator["client-id"], audience = local.operator.audience }
    operatorConfig = { defaultTags = ["tag:k8s-operator"] }
    # Unlike the operator's, the chart takes these as one string.
    proxyConfig = { defaultTags = "tag:k8s" }
  })
}
