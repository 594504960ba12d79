"""A stack with its parties, and a view of everything that an issuer has at them."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from fakes.entra import Entra
from fakes.google import Google
from fakes.grafana import Grafana
from fakes.tailscale import Tailscale
from harness.aws import ACCOUNT, REGION, Clients, error_code
from harness.cloud import Cloud
from harness.proxy import Call, Proxy
from harness.servers import Vault
from harness.stack import STAGES, Stack
from harness.tokens import Key

Json = dict[str, Any]
Deploy = Callable[..., "World"]

PARTIES = ("tailscale", "aws", "vault", "grafana")
# These run only within `clouds`.
CLOUDS = ("google", "entra")
READ_S3 = "arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess"
READ_SSM = "arn:aws:iam::aws:policy/AmazonSSMReadOnlyAccess"
BLOCK_FLAGS = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
DISCOVERY, KEY_SET = ".well-known/openid-configuration", "openid/v1/jwks"
RECORDS = (
    "status/",
    "state/registered/",
    "state/published/",
    "recovery/keyring/",
    "state/keyring/",
)
# Keys that sign a second after they are served, and stay for the length of a test.
QUICK_KMS = {
    "cacheFor": "1s",
    "keys": {"source": "kms", "algorithm": "ES256", "publishAhead": "1s", "retain": "1h"},
}


@contextmanager
def parties(cloud: Cloud) -> Iterator[Deploy]:
    """Starts the parties. Yields a function that deploys a stack and connects it to them."""
    authority = cloud.authority
    with Tailscale(authority) as tailscale, Vault(cloud) as vault, Grafana(authority) as grafana:
        cloud.proxy.watch(tailscale)
        cloud.proxy.watch(grafana)

        def deploy(name: str, **parameters: str) -> World:
            stack = cloud.create(name, **parameters)
            stack.connect("tailscale", tailscale.connection())
            stack.connect("vault", vault.connection())
            stack.connect("grafana", grafana.connection())
            return World(stack, tailscale, vault, grafana)

        yield deploy


@contextmanager
def clouds(stack: Stack) -> Iterator[tuple[Google, Entra]]:
    """Starts Google and Entra, and connects the stack. Its account federates meanwhile."""
    proxy, authority = stack.cloud.proxy, stack.cloud.authority
    register = proxy.federation.issuer, stack.outputs["RegisterRoleArn"]
    with (
        Google(authority) as google,
        Entra(authority) as entra,
        patch.object(proxy.federation, "enabled", True),
    ):
        proxy.watch(google)
        proxy.watch(entra)
        stack.connect("google", google.connection(*register))
        stack.connect("entra", entra.connection(*register))
        yield google, entra


def identity(*parties: str, account: str = "apps/web", **settings: Json) -> Json:
    """An identity with a plain block for each party, extended by `settings`."""
    plain: dict[str, Json] = {
        "tailscale": {"scopes": ["dns", "services"]},
        "aws": {"policies": [READ_S3]},
        "vault": {"policies": ["read"]},
        "grafana": {"role": "Viewer"},
        "google": {},
        "entra": {},
    }
    blocks = {party: plain[party] | settings.get(party, {}) for party in (*parties, *settings)}
    return {"serviceAccount": account, **blocks}


def many(count: int) -> Json:
    return {f"app-{n}": identity("tailscale", account=f"apps/app-{n}") for n in range(count)}


def manifest(issuer: str, identities: Json | None = None, **fields: Any) -> Json:
    return {"name": issuer, "identities": identities or {}, **fields}


def writes(calls: Iterable[Call]) -> list[str]:
    return [str(call) for call in calls if call.write]


def key_states(status: Json) -> dict[str, str]:
    return {key["fingerprint"]: key["state"] for key in status["keys"]}


def complaints(status: Json) -> str:
    """The reason, message and hint of every false condition."""
    false = [found for found in status["conditions"] if found["status"] == "False"]
    return "\n".join(f"{c['type']} {c['reason']}: {c['message']} ({c['hint']})" for c in false)


@dataclass
class World:
    stack: Stack
    tailscale: Tailscale
    vault: Vault
    grafana: Grafana
    # Whose each claim is, by ETag. Reading all of them for every backup would be slow.
    _owners: dict[str, str] = field(default_factory=dict)

    @property
    def proxy(self) -> Proxy:
        return self.stack.cloud.proxy

    @property
    def aws(self) -> Clients:
        return self.stack.aws

    def status(self, issuer: str) -> Json:
        status = self.stack.status(issuer)
        assert status is not None, f"{issuer} has no status"
        return status

    def upload_manifest(self, plan: Json) -> str:
        """Unlike `stack.apply`, this does not wait. Returns the version ID."""
        return self.stack.upload(plan["name"], "manifest.yaml", json.dumps({"version": 1} | plan))

    def put(self, key: str, body: bytes | str, bucket: str | None = None) -> None:
        self.aws.s3.put_object(Bucket=bucket or self.stack.control_bucket, Key=key, Body=body)

    def delete(self, key: str, bucket: str | None = None) -> None:
        self.aws.s3.delete_object(Bucket=bucket or self.stack.control_bucket, Key=key)

    def restore(self, issuer: str, backup: dict[str, bytes]) -> None:
        """Puts the issuer's part of the bucket back as it was, and lets the stack catch up."""
        self.erase(issuer)
        with self.stack.events_paused():
            for name, body in backup.items():
                self.put(name, body)
        self.stack.sweep(issuer)
        self.stack.sweep(issuer)

    def backup(self, issuer: str, *prefixes: str) -> dict[str, bytes]:
        """What the control bucket holds for the issuer, or the part of it under `prefixes`."""

        def is_wanted(name: str) -> bool:
            return name.startswith(prefixes or "")

        names = [f"{record}{issuer}.json" for record in RECORDS]
        names += self.stack.objects(f"input/{issuer}/")
        for folder in filter(is_wanted, ("state/claims/", "recovery/claims/")):
            names += self._claims(folder, issuer)
        found = {name: self.stack.read(name) for name in filter(is_wanted, names)}
        return {name: body for name, body in found.items() if body is not None}

    def _claims(self, folder: str, issuer: str) -> Iterator[str]:
        pages = self.aws.s3.get_paginator("list_objects_v2").paginate(
            Bucket=self.stack.control_bucket, Prefix=folder
        )
        for item in (item for page in pages for item in page.get("Contents", [])):
            if item["ETag"] not in self._owners:
                claim = json.loads(self.stack.read(item["Key"]) or "{}")
                self._owners[item["ETag"]] = claim.get("issuer")
            if self._owners[item["ETag"]] == issuer:
                yield item["Key"]

    def versions(self, prefix: str) -> list[tuple[str, str]]:
        """The key and ID of each version and delete marker."""
        pages = self.aws.s3.get_paginator("list_object_versions").paginate(
            Bucket=self.stack.control_bucket, Prefix=prefix
        )
        found: list[Any] = []
        for page in pages:
            found += [*page.get("Versions", []), *page.get("DeleteMarkers", [])]
        return [(item["Key"], item["VersionId"]) for item in found]

    def erase(self, issuer: str, *prefixes: str) -> None:
        """Delete every version of the issuer's objects, as emptying the bucket does, unnoticed."""
        with self.stack.events_paused():
            for name in self.backup(issuer, *prefixes):
                for key, version in self.versions(name):
                    self.aws.s3.delete_object(
                        Bucket=self.stack.control_bucket, Key=key, VersionId=version
                    )

    def private_key_alarms(self) -> int:
        return sum(record.get("PrivateKeyUploads", 0) for record in self.stack.logs("rotate"))

    def block_public_access(self) -> None:
        flags: Any = dict.fromkeys(BLOCK_FLAGS, True)
        bucket = self.stack.public_bucket
        self.aws.s3.put_public_access_block(Bucket=bucket, PublicAccessBlockConfiguration=flags)

    def expire_leases(self, issuer: str) -> None:
        """Stands in for the half minute that a dead run's lease lasts."""
        for stage in STAGES:
            key = f"state/leases/{stage}/{issuer}.json"
            if lease := self.stack.read(key):
                self.put(key, json.dumps(json.loads(lease) | {"expiresAt": "2020-01-01T00:00:00Z"}))

    def skip_propagation(self, issuer: str) -> None:
        """Stands in for the minutes that an old object waits for its successor."""
        key = f"state/registered/{issuer}.json"
        record = (self.stack.read(key) or b"").decode()
        self.put(key, re.sub(r'("worksFrom":\s*)"[^"]*"', r'\1"2020-01-01T00:00:00Z"', record))

    def served(self, issuer: str) -> set[str]:
        """The key IDs that a verifier finds."""
        return {key["kid"] for key in self.stack.served_keys(issuer) or []}

    def trust(self, issuer: str) -> Json:
        """What the parties hold for the issuer, without the IDs that they choose."""
        fields = ("subject", "scopes", "tags", "customClaimRules")
        held = {
            "tailscale": [{f: found.get(f) for f in fields} for found in self.identities(issuer)],
            "provider": self.audiences(issuer),
            "roles": self.roles(issuer),
            "vault": self.mount(issuer),
            "grafana": [(a["role"], a["isDisabled"], a["tokens"]) for a in self.accounts(issuer)],
        }
        return {party: objects for party, objects in held.items() if objects}

    def inventory(self, issuer: str) -> Json:
        """All that is in the world because of the issuer, apart from KMS keys."""
        documents = self.stack.objects(f"{issuer}/", self.stack.public_bucket)
        own = {"documents": documents, "parameters": sorted(self.stack.parameters(issuer))}
        return self.trust(issuer) | {kind: names for kind, names in own.items() if names}

    def identities(self, issuer: str) -> list[Json]:
        return self.tailscale.identities(self.stack.url(issuer))

    def provider_arn(self, issuer: str) -> str:
        host_and_path = self.stack.url(issuer).removeprefix("https://")
        return f"arn:aws:iam::{ACCOUNT}:oidc-provider/{host_and_path}"

    def audiences(self, issuer: str) -> list[str]:
        iam, arn = self.aws.iam, self.provider_arn(issuer)
        try:
            provider = iam.get_open_id_connect_provider(OpenIDConnectProviderArn=arn)
        except iam.exceptions.NoSuchEntityException:
            return []
        return sorted(provider["ClientIDList"])

    def role_name(self, issuer: str, name: str = "web") -> str:
        return f"{self.stack.name}-{issuer}-{name}"

    def roles(self, issuer: str) -> dict[str, Json]:
        pages = self.aws.iam.get_paginator("list_roles").paginate(PathPrefix=f"/{self.stack.name}/")
        names = [role["RoleName"] for page in pages for role in page["Roles"]]
        prefix = self.role_name(issuer, "")
        return {n.removeprefix(prefix): self.role(n) for n in names if n.startswith(prefix)}

    def role(self, name: str) -> Json:
        iam = self.aws.iam
        role = iam.get_role(RoleName=name)["Role"]
        attached = iam.list_attached_role_policies(RoleName=name)["AttachedPolicies"]
        return {
            "trust": role["AssumeRolePolicyDocument"],
            "boundary": role.get("PermissionsBoundary", {}).get("PermissionsBoundaryArn"),
            "tags": sorted(tag["Key"] for tag in role.get("Tags", [])),
            "session": role.get("MaxSessionDuration"),
            "attached": sorted(policy["PolicyArn"] for policy in attached),
            "inline": {
                policy: iam.get_role_policy(RoleName=name, PolicyName=policy)["PolicyDocument"]
                for policy in iam.list_role_policies(RoleName=name)["PolicyNames"]
            },
        }

    def mount_path(self, issuer: str) -> str:
        return f"auth/{self.stack.name}-{issuer}"

    def mount(self, issuer: str) -> Json:
        path = self.mount_path(issuer)
        if not self.vault.request("GET", f"sys/{path}").ok:
            return {}

        def read(method: str, name: str, *fields: str) -> Json:
            data = self.vault.request(method, f"{path}/{name}").json().get("data") or {}
            return {each: data.get(each) for each in fields}

        bounds = ("bound_subject", "bound_claims", "bound_audiences", "token_policies", "token_ttl")
        names = read("LIST", "role", "keys")["keys"] or []
        return {
            "config": read("GET", "config", "oidc_discovery_url", "bound_issuer"),
            "roles": {name: read("GET", f"role/{name}", *bounds) for name in names},
        }

    def accounts(self, issuer: str) -> list[Json]:
        """Those that carry the issuer's marker or its name."""
        scope = f"{ACCOUNT}/{REGION}/{self.stack.name}/{issuer}/grafana"
        marker = f"keywell-{hashlib.sha256(scope.encode()).hexdigest()[:12]}"
        accounts = self.grafana.accounts()
        return [found for found in accounts if marker in found["name"] or issuer in found["name"]]

    def accepting(
        self, issuer: str, key: Key, name: str = "web", account: str = "apps/web"
    ) -> set[str]:
        """The parties that a workload gets into, going only by the parameters in SSM."""
        url, outputs = self.stack.url(issuer), self.stack.parameters(issuer)

        def output(party: str, part: str) -> str:
            return outputs.get(f"identities/{name}/{party}/{part}", "missing-parameter")

        def token(party: str) -> str:
            return key.token(url, account, output(party, "audience"))

        role = {"role_arn": output("aws", "role-arn").ljust(20, "-"), "token": token("aws")}
        mount, vault_role = output("vault", "mount"), output("vault", "role")
        exchanged = self.tailscale.exchange(output("tailscale", "client-id"), token("tailscale"))
        accepted = {
            "tailscale": exchanged.status == 200,
            "aws": error_code(self.aws.assume_with_token, **role) is None,
            "vault": self.vault.login(mount, vault_role, token("vault")).ok,
            "grafana": self.grafana.whoami(output("grafana", "token")) is not None,
        }
        return {party for party, accepts in accepted.items() if accepts}

    def kms_keys(self) -> dict[str, str]:
        """The state of each of the stack's KMS keys, by ID."""
        kms, mine = self.aws.kms, {"TagKey": "keywell:stack", "TagValue": self.stack.name}
        ids = [
            k["KeyId"] for page in kms.get_paginator("list_keys").paginate() for k in page["Keys"]
        ]
        return {
            key: kms.describe_key(KeyId=key)["KeyMetadata"]["KeyState"]
            for key in ids
            if mine in kms.list_resource_tags(KeyId=key)["Tags"]
        }


@dataclass(kw_only=True)
class CloudWorld(World):
    """With Google and Entra too."""

    google: Google
    entra: Entra

    def expire_leases(self, issuer: str) -> None:
        # What a dead run has started ends in that time too.
        self.google.await_operations(issuer)
        super().expire_leases(issuer)

    def trust(self, issuer: str) -> Json:
        url = self.stack.url(issuer)
        held = {"google": self.google.trust(url), "entra": self.entra.trust(url)}
        return super().trust(issuer) | {party: found for party, found in held.items() if found}

    def admitted_as(self, issuer: str, key: Key, name: str, account: str) -> dict[str, str]:
        """Who a workload becomes at each cloud that lets it in, going by the parameters in SSM."""
        url, outputs = self.stack.url(issuer), self.stack.parameters(f"{issuer}/identities/{name}")
        admitted = {}
        file, client = outputs.get("google/credential-file"), outputs.get("entra/client-id")
        if file and self.google.admits(file, key.token(url, account, outputs["google/audience"])):
            impersonated = re.search(r"/serviceAccounts/([^@]+)", file)
            admitted["google"] = impersonated[1] if impersonated else "itself"
        if client and self.entra.admits(client, key.token(url, account, outputs["entra/audience"])):
            admitted["entra"] = self.entra.parent(client).name
        return admitted


# Keeps a manifest from removing all of its objects, which would be held.
OTHER = {"other": identity("tailscale", account="apps/other")}
