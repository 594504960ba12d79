"""The manifests in examples/, for tests that build on them."""

from typing import Any

import yaml

from harness.tools import ROOT

EXAMPLES = ROOT / "examples"

# The service accounts that examples/home.yaml trusts.
OPERATOR = "tailscale/operator"
CROSSPLANE = "crossplane-system/provider-terraform-bb61cbfc5270"


def reference(issuer: str) -> dict[str, Any]:
    """examples/home.yaml under another name."""
    return {**yaml.safe_load((EXAMPLES / "home.yaml").read_text()), "name": issuer}
