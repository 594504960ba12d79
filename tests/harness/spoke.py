"""Another account on the same emulator, with spoke.yaml deployed for a hub.

spoke = Spoke(stack).deploy().connect("prod")
"""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from harness.aws import ACCOUNT
from harness.plain_stack import deploy_plain
from harness.stack import Stack
from harness.tools import ROOT

TEMPLATE = ROOT / "spoke.yaml"

_accounts = itertools.count(222_200_000_001)


class Spoke:
    """By default an account that no other test has. `aws` is its root."""

    def __init__(self, hub: Stack, account: str | None = None) -> None:
        self.hub, self.account = hub, account or str(next(_accounts))
        self.aws = hub.aws.root_of(self.account)
        self.name = f"{hub.name}-spoke"
        self.role_arn = f"arn:aws:iam::{self.account}:role/{self.name}"
        self.outputs: dict[str, str] = {}
        self.external_id: str | None = None

    def deploy(self, **parameters: str) -> Self:
        """Create its stack, or update it."""
        parameters = {"Name": self.hub.name, "HubAccountId": ACCOUNT} | parameters
        update = bool(self.outputs)
        self.outputs = deploy_plain(self.aws, self.name, TEMPLATE, parameters, update=update)
        self.external_id = parameters.get("ExternalId")
        return self

    def connection(self) -> dict[str, str]:
        """What `keywell connect aws` stores."""
        external = {"externalId": self.external_id} if self.external_id else {}
        return {"party": "aws", "roleArn": self.outputs["RoleArn"]} | external

    def connect(self, name: str) -> Self:
        self.hub.connect(name, self.connection())
        return self

    @contextmanager
    def unreachable(self) -> Iterator[None]:
        """For a while its role is gone as far as the hub can tell: STS says AccessDenied."""
        iam = self.aws.iam
        trust: Any = iam.get_role(RoleName=self.name)["Role"]["AssumeRolePolicyDocument"]
        closed = json.dumps(trust).replace('"Allow"', '"Deny"')
        iam.update_assume_role_policy(RoleName=self.name, PolicyDocument=closed)
        try:
            yield
        finally:
            iam.update_assume_role_policy(RoleName=self.name, PolicyDocument=json.dumps(trust))
