variable "name" {
  description = "The issuer's name, as in the manifest. It cannot change."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$", var.name))
    error_message = "Use up to 63 lowercase letters, digits and hyphens, with no hyphen at either end."
  }
}

variable "manifest" {
  description = "The manifest's text, in YAML or JSON."
  type        = string
  nullable    = false
}

variable "keys" {
  description = "Public keys, as PEM or a JWKS, by the name of their source."
  type        = map(string)
  default     = {}
  nullable    = false

  validation {
    condition     = alltrue([for source in keys(var.keys) : can(regex("^[\\w.-]{1,128}$", source))])
    error_message = "Name each source with up to 128 letters, digits and `-_.`."
  }
}

variable "stack" {
  description = "The keywell stack's Name, in the provider's account and Region. It cannot change."
  type        = string
  default     = "keywell"
  nullable    = false
}

variable "confirm" {
  description = "Lets one held upload of the manifest through. The failure gives the value."
  type        = string
  default     = null
}

variable "take_over" {
  description = "Lets the first apply manage an issuer that exists, which a destroy then tears down."
  type        = bool
  default     = false
  nullable    = false
}

variable "timeout" {
  description = "How long to wait for the issuer to be ready, such as 90s. At most 4m."
  type        = string
  default     = "4m"
  nullable    = false

  validation {
    condition     = can(regex("^([1-4]m|([1-3]m)?[1-5]?[0-9]s|([1-9]|1[0-9]|2[0-3])[0-9]s|240s)$", var.timeout))
    error_message = "Use minutes or seconds, such as 2m or 90s, up to 4m."
  }
}
