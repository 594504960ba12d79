# What is refused before anything is uploaded.

data "aws_caller_identity" "current" {}

data "aws_region" "current" {}

locals {
  bucket = "${var.stack}-control-${data.aws_caller_identity.current.account_id}-${data.aws_region.current.region}"
  issuer = terraform_data.issuer.input

  # Only a name that reads as text is compared: Terraform takes 007 for a number, and keywell does not.
  name_in_manifest = try(regex("^\"(.*)\"$", jsonencode(yamldecode(var.manifest).name))[0], var.name)

  # Not a variable's validation, which would print the key.
  private = [
    for path, text in merge({ manifest = var.manifest }, { for source, text in var.keys : "keys/${source}" => text }) :
    path if anytrue([
      length(regexall("(BEGIN|END)[ A-Z0-9]* PRIVATE KEY", text)) > 0,
      # The same in base64, as in a Secret or a kubeconfig, at each of the three offsets.
      length(regexall("IFBSSVZBVEUgS0VZ|BQUklWQVRFIEtFW|gUFJJVkFURSBLRV", replace(text, "/\\s/", ""))) > 0,
      # The secret members of a JWK, also when it is quoted again or written as YAML.
      strcontains(text, "kty") && length(regexall("(^|[^\\w-])(d|p|q|dp|dq|qi|k)[\"'\\\\\\s]*:[\"'\\\\\\s]*[\\w-]{20}", text)) > 0,
    ])
  ]
  # An error message that derives from a sensitive value is not shown.
  private_refusal = "There is a private key in ${join(", ", try(nonsensitive(local.private), local.private))}, so it is not uploaded. Pass only the public half, such as sa.pub or the cluster's /openid/v1/jwks."
}

# Holds what the first apply saw. All else takes its address from here, because a new address, or
# one that is unknown until the apply, would replace the teardown and so destroy the issuer.
resource "terraform_data" "issuer" {
  input = { name = var.name, stack = var.stack, bucket = local.bucket }

  lifecycle {
    ignore_changes = [input]

    postcondition {
      condition     = self.input.name == var.name && self.input.bucket == local.bucket
      error_message = "This module manages the issuer ${self.input.name} in ${self.input.bucket}, and cannot become ${var.name} in ${local.bucket}. Restore its name, stack, account and Region. For another issuer, add another module."
    }
  }
}

# Through a local, so that the first plan reads it instead of leaving that to the apply.
data "aws_lambda_invocation" "existing" {
  function_name = "${local.issuer.stack}-register"
  qualifier     = "plan"
  input         = jsonencode({ await = { issuer = local.issuer.name, inputs = {}, timeout = "1s" } })
}

# Whether the first apply found the name free. A destroyed issuer has no URL.
resource "terraform_data" "is_ours" {
  input = var.take_over || try(jsondecode(data.aws_lambda_invocation.existing.result).status.url, null) == null

  lifecycle {
    ignore_changes = [input]

    postcondition {
      condition     = self.input || var.take_over
      error_message = "The issuer ${var.name} exists already. If you renamed this module, add a `moved` block. To replace the issuer's manifest and manage it from here, teardown included, set `take_over = true`."
    }
  }
}
