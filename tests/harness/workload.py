"""A workload that signs in at the parties, going by its issuer's outputs."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
from botocore.exceptions import ClientError

from fakes.server import Response
from fakes.tailscale import Tailscale
from harness.aws import Clients, error_code
from harness.cloud import Cloud
from harness.servers import Cluster, Vault
from harness.stack import Stack
from harness.tokens import Key
from harness.tools import run

# What an API server needs to run the pods' admission policy.
POLICY_FLAGS = [
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
]

_WHOAMI = """
import os, boto3, botocore.session
session = botocore.session.Session()
for file in ("config_file", "credentials_file"):  # A pod has no ~/.aws.
    session.set_config_variable(file, os.devnull)
print(boto3.Session(botocore_session=session).client("sts").get_caller_identity()["Arn"])
"""
# These SDKs have public hosts built in, which a slip in a container's variables would lead to.
_LOOPBACK_ONLY = """
import os, sys
def check(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise SystemExit(f"{arguments[0]} is not loopback")
sys.addaudithook(check)
"""
_ACCESS_TOKENS = {
    "google": """
from google.auth import identity_pool
from google.auth.transport.requests import Request
file = os.environ["GOOGLE_APPLICATION_CREDENTIALS"]
credentials = identity_pool.Credentials.from_file(file, scopes=sys.argv[1:])
credentials.refresh(Request())
print(credentials.token)
""",
    "entra": """
from azure.identity import WorkloadIdentityCredential
print(WorkloadIdentityCredential().get_token(*sys.argv[1:]).token)
""",
}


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


class Pod:
    """A pod that a real API server took, as a kubelet would set it up. Volumes are folders.

    The API server stores it only with `keep`.
    """

    def __init__(self, cluster: Cluster, text: str, directory: Path, keep: bool = False) -> None:
        create = ("create", f"--dry-run={'none' if keep else 'server'}", "--output=json")
        pod = json.loads(cluster.kubectl(*create, "--filename=-", input=text).stdout)
        self.spec, self._metadata, self._directory = pod["spec"], pod["metadata"], directory
        account = f"{pod['metadata']['namespace']}/{self.spec['serviceAccountName']}"
        for volume in self.spec["volumes"]:
            (folder := directory / volume["name"]).mkdir()
            for source in volume.get("projected", {}).get("sources", []):
                if "audience" in (wanted := source.get("serviceAccountToken", {})):
                    token = cluster.token(account, wanted["audience"])
                    (folder / wanted["path"]).write_text(token)
                for item in source.get("downwardAPI", {}).get("items", []):
                    content = self._field(item)
                    for container in self.spec["containers"]:
                        content = self._relocate(container, content)
                    (folder / item["path"]).write_text(content)

    def words(self, container: Mapping[str, Any]) -> list[str]:
        """The container's `command` and `args`."""
        words = container.get("command", []) + container.get("args", [])
        return [self._resolve(container, word) for word in words]

    def env(self, container: Mapping[str, Any]) -> dict[str, str]:
        return {
            item["name"]: self._field(item["valueFrom"])
            if "valueFrom" in item
            else self._resolve(container, item["value"])
            for item in container.get("env", [])
        }

    def _field(self, source: Mapping[str, Any]) -> str:
        path = source["fieldRef"]["fieldPath"].removeprefix("metadata.")
        field, _, key = path.removesuffix("']").partition("['")
        return str(self._metadata[field][key] if key else self._metadata[field])

    def _resolve(self, container: Mapping[str, Any], text: str) -> str:
        """A reference to a variable comes out empty, so that one left unescaped shows."""
        return self._relocate(container, re.sub(r"\$(\$)|\$\(\w+\)", r"\1", text))

    def _relocate(self, container: Mapping[str, Any], text: str) -> str:
        for mount in container.get("volumeMounts", []):
            text = text.replace(f"{mount['mountPath']}/", f"{self._directory / mount['name']}/")
        return text


def whoami(cloud: Cloud, env: Mapping[str, str]) -> str:
    """Who boto3 is, with a container's variables and the way to the emulator."""
    local = ("AWS_ENDPOINT_URL", "AWS_CA_BUNDLE", "AWS_EC2_METADATA_DISABLED")
    env = {**env, **{name: cloud.env[name] for name in local}}
    return run([sys.executable, "-c", _WHOAMI], env, "", 0, timeout=120).stdout.strip()


def access_token(cloud: Cloud, party: str, env: Mapping[str, str], scope: str) -> str:
    """What google-auth or azure-identity gets, with a container's variables and the test's CA."""
    command = [sys.executable, "-c", _LOOPBACK_ONLY + _ACCESS_TOKENS[party], scope]
    env = {**env, "REQUESTS_CA_BUNDLE": str(cloud.authority.path)}
    return run(command, env, "", 0, timeout=120).stdout.strip()


def reads_s3(session: Clients | None) -> bool:
    return session is not None and error_code(session.s3.list_buckets) is None
