"""A workload that signs in at the parties, going by its issuer's outputs."""

from dataclasses import dataclass
from typing import Any

import requests
from botocore.exceptions import ClientError

from fakes.server import Response
from fakes.tailscale import Tailscale
from harness.aws import Clients, error_code
from harness.servers import Vault
from harness.stack import Stack
from harness.tokens import Key


@dataclass
class Workload:
    stack: Stack
    issuer: str
    key: Key
    identity: str = "web"
    account: str = "apps/web"

    def output(self, connection: str, name: str) -> str:
        path = f"/{self.stack.name}/issuers/{self.issuer}/identities/{self.identity}"
        found = self.stack.aws.ssm.get_parameter(
            Name=f"{path}/{connection}/{name}", WithDecryption=True
        )
        return found["Parameter"]["Value"]

    def token(self, connection: str, **claims: Any) -> str:
        audience = self.output(connection, "audience")
        return self.key.token(self.stack.url(self.issuer), self.account, audience, **claims)

    def assume_role(self, **claims: Any) -> Clients | None:
        """None if STS refuses."""
        role, token = self.output("aws", "role-arn"), self.token("aws", **claims)
        try:
            return self.stack.aws.assume_with_token(role, token)
        except ClientError as error:
            if error.response["Error"]["Code"] != "AccessDenied":
                raise
            return None

    def log_in(self, vault: Vault, connection: str = "vault", **claims: Any) -> requests.Response:
        mount, role = (self.output(connection, name) for name in ("mount", "role"))
        return vault.login(mount, role, self.token(connection, **claims))

    def vault_token(self, vault: Vault, connection: str = "vault") -> str:
        reply = self.log_in(vault, connection)
        if not reply.ok:
            raise AssertionError(f"{self.identity} cannot log in: {reply.text}")
        return str(reply.json()["auth"]["client_token"])

    def exchange(
        self, tailscale: Tailscale, connection: str = "tailscale", **claims: Any
    ) -> Response:
        client_id = self.output(connection, "client-id")
        return tailscale.exchange(client_id, self.token(connection, **claims))


def reads_s3(session: Clients | None) -> bool:
    return session is not None and error_code(session.s3.list_buckets) is None
