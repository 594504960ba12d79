apiVersion: v2
name: tailscale-operator
version: 0.0.0
description: A stand-in for Tailscale's chart, with only the values that decide how the operator signs in.
