locals {
  folder = "input/${local.issuer.name}"
}

# Each object states its `etag`, so that someone else's upload shows as a change. None takes the
# provider's default tags, which would need one more permission.
resource "aws_s3_object" "manifest" {
  bucket  = local.issuer.bucket
  key     = "${local.folder}/manifest.yaml"
  content = var.manifest
  etag    = md5(var.manifest)

  override_provider {
    default_tags {
      tags = {}
    }
  }

  depends_on = [terraform_data.is_ours]

  lifecycle {
    # The keys too, or a first apply would make an issuer and stop short of its teardown.
    precondition {
      condition     = length(local.private) == 0
      error_message = local.private_refusal
    }

    precondition {
      condition     = local.name_in_manifest == var.name
      error_message = "The manifest names the issuer ${local.name_in_manifest}, but the module's `name` is ${var.name}."
    }
  }
}

resource "aws_s3_object" "keys" {
  for_each = var.keys

  bucket  = local.issuer.bucket
  key     = "${local.folder}/keys/${each.key}"
  content = each.value
  etag    = md5(each.value)

  override_provider {
    default_tags {
      tags = {}
    }
  }

  # After a teardown, keywell deletes keys that come before the manifest.
  depends_on = [aws_s3_object.manifest]

  lifecycle {
    precondition {
      condition     = !contains(local.private, "keys/${each.key}")
      error_message = local.private_refusal
    }
  }
}

# It names a version of the manifest's object, so it confirms no later upload, even of the same text.
resource "aws_s3_object" "confirm" {
  count = var.confirm == null ? 0 : 1

  bucket  = local.issuer.bucket
  key     = "${local.folder}/confirm"
  content = var.confirm
  etag    = md5(var.confirm)

  override_provider {
    default_tags {
      tags = {}
    }
  }

  depends_on = [aws_s3_object.manifest]
}

# Does nothing until it is destroyed, which is before the objects are. It must not wait for the
# verdict, or a first apply that failed could not be undone. An update does nothing either, since
# the provider records a failed one as done.
resource "aws_lambda_invocation" "teardown" {
  function_name   = "${local.issuer.stack}-rotate"
  qualifier       = "teardown"
  lifecycle_scope = "CRUD"
  input           = jsonencode({ issuer = local.issuer.name, manifest = aws_s3_object.manifest.version_id })

  depends_on = [aws_s3_object.keys, aws_s3_object.confirm]
}

data "aws_lambda_invocation" "verdict" {
  function_name = "${local.issuer.stack}-register"
  qualifier     = "plan"
  input = jsonencode({
    await = {
      issuer  = local.issuer.name
      timeout = var.timeout
      inputs = merge(
        { "manifest.yaml" = aws_s3_object.manifest.version_id },
        { for source, object in aws_s3_object.keys : "keys/${source}" => object.version_id },
        { for object in aws_s3_object.confirm : "confirm" => object.version_id },
      )
    }
  })

  depends_on = [aws_lambda_invocation.teardown]

  lifecycle {
    postcondition {
      # A failure prints what this names, and `self.result` holds the whole status.
      condition = alltrue([for it in [self] : jsondecode(it.result).ready])
      error_message = join("\n\n", flatten([
        for problem in [jsondecode(self.result).problem] : [
          "The issuer ${local.issuer.name} is not ready (${problem.reason}): ${problem.message}",
          "Hint: ${problem.hint}",
          problem.reason != "RemovalHeld" ? [] : [
            "To confirm it here, give the module confirm = \"${aws_s3_object.manifest.version_id}\" and apply again."
          ],
        ] if problem != null
      ]))
    }
  }
}
