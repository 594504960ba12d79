"""A stack that is connected to the fake of Entra, and workloads that sign in there."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from azure.core.exceptions import ClientAuthenticationError
from azure.identity import WorkloadIdentityCredential

from fakes.entra import Entra
from fakes.entra_tenant import AUDIENCE, Credential, Json, Tenant
from fakes.server import Response
from harness.cloud import Cloud
from harness.proxy import Call
from harness.proxy_faults import Send
from harness.stack import Stack
from harness.terminal import write
from harness.tokens import Key
from safety.world import World

WEB = "system:serviceaccount:apps:web"


@contextmanager
def connected(cloud: Cloud, name: str, **parameters: str) -> Iterator[Azure]:
    """A new stack, with the connection `entra`."""
    federation = cloud.proxy.federation
    with Entra(cloud.authority) as entra, patch.object(federation, "enabled", True):
        cloud.proxy.watch(entra)
        azure = Azure(cloud.create(name, **parameters), entra)
        azure.connect("entra")
        yield azure


def on(parent: str, account: str = "apps/web", **settings: Any) -> Json:
    """An identity with a credential on that managed identity or application."""
    kind = "managedIdentity" if parent.startswith("/") else "application"
    return {"serviceAccount": account, "entra": {kind: parent, **settings}}


def adopting(reference: str, account: str = "apps/web") -> Json:
    return {"serviceAccount": account, "entra": {"adopt": reference}}


def written(calls: Iterable[Call]) -> list[Call]:
    """The writes to ARM and Graph."""
    return [call for call in calls if call.service == "entra" and call.write]


class Azure:
    def __init__(self, stack: Stack, entra: Entra) -> None:
        self.stack, self.entra, self.tenant = stack, entra, entra.tenant
        self.proxy = stack.cloud.proxy
        no_party: Any = None
        # For what it does to the control bucket.
        self.world = World(stack, no_party, no_party, no_party)

    def connection(self, tenant: Tenant | None = None) -> Json:
        role = self.stack.outputs["RegisterRoleArn"]
        return self.entra.connection(self.proxy.federation.issuer, role, tenant)

    def connect(self, name: str, tenant: Tenant | None = None) -> Json:
        connection = self.connection(tenant)
        self.stack.connect(name, connection)
        return connection

    def connect_command(self, name: str, tenant: Tenant | None = None) -> list[str | Path]:
        entra = self.entra
        return [
            *("connect", "entra", "--name", name, "--tenant", (tenant or self.tenant).id),
            *("--authority-host", entra.url, "--management-url", entra.management_url),
            *("--graph-url", entra.graph_url, "--ca", entra.authority.path),
        ]

    def file(self, content: Json | bytes) -> Path:
        return write(self.stack.cloud.directory, content)

    def apply(
        self, manifest: Json, *options: str | Path, code: int | None = 0, timeout: str = "30s"
    ) -> str:
        """With the CLI. Returns all that it printed."""
        arguments = ("apply", self.file(manifest), "--yes", "--timeout", timeout, *options)
        done = self.stack.cli(*arguments, code=code)
        self.stack.settle()
        return done.stdout + done.stderr

    def parents(self, name: str) -> tuple[str, str]:
        """A managed identity and an application, both given to keywell."""
        return self.entra.add_managed_identity(name.title()), self.entra.add_application(name)

    def credentials(self, *parents: str) -> list[Credential]:
        held = [self.entra.parent(parent).credentials for parent in parents]
        return [credential for each in held for credential in list(each.values())]

    def outputs(self, issuer: str, name: str = "web", connection: str = "entra") -> dict[str, str]:
        return self.stack.parameters(f"{issuer}/identities/{name}/{connection}")

    def token(self, issuer: str, key: Key, account: str = "apps/web") -> str:
        return key.token(self.stack.url(issuer), account, AUDIENCE)

    def refusal(self, outputs: dict[str, str], token: str) -> int | None:
        """The AADSTS code that a pod gets from Microsoft's SDK, or None if it is let in."""
        token_file = self.stack.cloud.directory / uuid.uuid4().hex
        token_file.write_text(token)
        variables = {
            "AZURE_AUTHORITY_HOST": self.entra.url,
            "AZURE_CLIENT_ID": outputs["client-id"],
            "AZURE_TENANT_ID": outputs["tenant-id"],
            "AZURE_FEDERATED_TOKEN_FILE": str(token_file),
        }
        with (
            patch.dict(os.environ, variables, clear=True),
            WorkloadIdentityCredential(
                disable_instance_discovery=True, connection_verify=str(self.entra.authority.path)
            ) as credential,
        ):
            try:
                credential.get_token(f"{self.entra.management_url}/.default")
            except ClientAuthenticationError as error:
                return int(re.findall(r"AADSTS(\d+)", str(error))[0])
        return None

    def gets_in(
        self, issuer: str, key: Key, name: str = "web", account: str = "apps/web", at: str = "entra"
    ) -> bool:
        """Going only by the parameters in SSM."""
        outputs = self.outputs(issuer, name, at)
        token = key.token(self.stack.url(issuer), account, outputs["audience"])
        return self.refusal(outputs, token) is None

    @contextmanager
    def never_locked_out(self, token: str, *parents: str) -> Iterator[None]:
        """After each write of the block, and at its end, every parent still takes the token."""
        clients = [self.entra.parent(parent).client_id for parent in parents]
        gaps = []

        def check(call: Call, send: Send) -> Response | None:
            response = send()
            if not all(self.entra.admits(client, token) for client in clients):
                gaps.append(str(call))
            return response

        with self.proxy.inject("", check, service="entra", write=True):
            yield
        assert gaps == []
        assert all(self.entra.admits(client, token) for client in clients)

    def lose_state(self, issuer: str) -> Json:
        """Erases every record of the issuer, and returns the status once it is ready again."""
        self.world.erase(issuer, "state/", "status/", "recovery/")
        self.stack.sweep(issuer)
        return self.stack.wait(issuer, timeout=20)

    def skip_the_wait(self, issuer: str) -> None:
        """Stands in for the five minutes that an old credential waits for its successor."""
        with self.stack.events_paused():
            self.world.skip_propagation(issuer)
        self.tenant.propagate()
