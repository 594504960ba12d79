"""node.yaml, deployed for one issuer. `emulator/anywhere.py` signs its nodes in.

flags = NodeStack(stack, issuer, ca_pem).deploy().flags
"""

from typing import Self

from harness.plain_stack import deploy_plain
from harness.stack import Stack
from harness.tools import ROOT

TEMPLATE = ROOT / "node.yaml"


class NodeStack:
    def __init__(self, stack: Stack, issuer: str, ca_pem: str) -> None:
        self.aws, self.name = stack.aws, f"{stack.name}-node-{issuer}"
        self.parameters = {
            "KeywellStack": stack.name,
            "ControlBucket": stack.control_bucket,
            "Issuer": issuer,
            "CaCertificate": ca_pem,
        }
        self.outputs: dict[str, str] = {}

    def deploy(self, **parameters: str) -> Self:
        """Create it, or update it. What an earlier call overrode is not kept."""
        filled, update = self.parameters | parameters, bool(self.outputs)
        self.outputs = deploy_plain(self.aws, self.name, TEMPLATE, filled, update=update)
        return self

    @property
    def flags(self) -> list[str]:
        """What `keywell node` signs in with."""
        return self.outputs["SignInFlags"].split()
