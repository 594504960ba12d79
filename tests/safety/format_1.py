"""Records all that the format 1 release stores into tests/format-1, and replays it into a stack.

The fixture is that release's output and never changes. To record it, copy this file and
fakes/grafana.py into a checkout of commit b5fb922, and there run:

    make tools servers build && PYTHONPATH=tests .tools/test/bin/python -m safety.format_1

Addresses and credentials are recorded as placeholders. A replay fills those in, puts each server's
new IDs in the place of the recorded ones, and moves every time by the age of the recording.
"""

from __future__ import annotations

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import yaml
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_der_public_key
from jwt.algorithms import ECAlgorithm
from jwt.utils import base64url_encode

from fakes.grafana import Grafana
from fakes.issuer import Issuer
from fakes.server import Response
from fakes.tailscale import Tailscale
from harness.cloud import Cloud
from harness.servers import Vault
from harness.tokens import Key, jwks
from harness.tools import ROOT
from safety.world import KEY_SET, PARTIES, Json, World, identity, manifest

FIXTURE = ROOT / "tests/format-1"
NAME = "upgraded"
PARAMETERS = {"EnableMint": "true", "ExtraParameterPrefix": f"/{NAME}-extra"}
ISSUERS = ("home", "signer", "outside", "pulled", "gone")
# Derived from the numbers 1 to 6, so that the fixture needs no private key.
CURRENT, RETIRING, REVOKED, OUTSIDE, PULLED, GONE = (
    Key(ec.derive_private_key(number, ec.SECP256R1()), "ES256") for number in range(1, 7)
)

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
_HEADERS = ("ContentType", "CacheControl", "ServerSideEncryption", "Metadata")
_KEY_SOURCE_TOKEN = "a-cluster-reader-token"


@dataclass
class Scene:
    """A new stack, parties that hold nothing, and an issuer that someone else hosts."""

    world: World
    site: Issuer
    connections: dict[str, Json]

    def placeholders(self) -> dict[str, str]:
        """What stands in the fixture for each address and credential."""
        world = self.world
        urls = {party: found["url"] for party, found in self.connections.items()}
        urls |= {"aws": world.proxy.url, "outside": self.site.url}
        return {f"{name}.test": url.removeprefix("https://") for name, url in urls.items()} | {
            "TAILSCALE-CLIENT-ID": self.connections["tailscale"]["clientId"],
            "TAILSCALE-CLIENT-SECRET": self.connections["tailscale"]["clientSecret"],
            "VAULT-TOKEN": self.connections["vault"]["token"],
            "GRAFANA-ADMIN-TOKEN": self.connections["grafana"]["token"],
            "CA-CERTIFICATE": json.dumps(world.stack.cloud.authority.pem)[1:-1],
        }


@contextmanager
def staged(cloud: Cloud, template: Path | None = None) -> Iterator[Scene]:
    authority = cloud.authority
    with (
        Tailscale(authority) as tailscale,
        Vault(cloud) as vault,
        Grafana(authority) as grafana,
        Issuer(authority, OUTSIDE) as site,
    ):
        cloud.proxy.watch(tailscale)
        cloud.proxy.watch(grafana)
        site.pages[f"/{KEY_SET}"] = Response.of({"keys": [PULLED.jwk]})
        world = World(cloud.deploy(NAME, template, **PARAMETERS), tailscale, vault, grafana)
        connections = {
            "tailscale": tailscale.connection(),
            "vault": vault.connection(),
            "grafana": grafana.connection(),
        }
        yield Scene(world, site, connections)


def live(scene: Scene) -> None:
    """Connects the parties, and takes the five issuers through their histories."""
    stack, connections = scene.world.stack, scene.connections
    ca = ("--ca", stack.cloud.authority.path)
    for party, secret, *options in [
        ("tailscale", "clientSecret", "--with-secret", "--edit-policy", "--client-id"),
        ("vault", "token", "--with-secret"),
        ("grafana", "token"),
    ]:
        options += [connections[party]["clientId"]] if party == "tailscale" else []
        url = connections[party]["url"]
        stack.cli("connect", party, "--url", url, *ca, *options, stdin=connections[party][secret])
    source = ("key-source", "pulled", "--url", scene.site.url)
    stack.cli("connect", *source, *ca, stdin=_KEY_SOURCE_TOKEN)

    tagged = {"tags": ["tag:home"], "tagOwners": {"tag:home": ["tag:keywell"]}}
    statement = {"Effect": "Allow", "Action": "sns:Publish", "Resource": "*"}
    inline = {"inlinePolicy": {"Version": "2012-10-17", "Statement": [statement]}}
    web = identity(*PARTIES, tailscale=tagged, aws=inline)
    stack.apply(manifest("home", {"web": web}), jwks(CURRENT, RETIRING, REVOKED))
    stack.upload("home", "keys/cluster", CURRENT.jwks)
    stack.cli("keys", "revoke", "home", "--yes", "--", REVOKED.kid)
    scene.world.grafana.sign_in(stack.parameters("home")["identities/web/grafana/token"])

    keys = {"source": "kms", "algorithm": "ES256", "publishAhead": "1s"}
    rule = {
        "from": "home",
        "when": {"sub": "system:serviceaccount:apps:*"},
        "subject": "system:serviceaccount:apps:web",
        "audiences": ["vault"],
    }
    signer = manifest("signer", {"web": identity("vault")}, cacheFor="1s", keys=keys)
    stack.apply(signer | {"mint": {"apps": rule}}, ready=False)
    stack.wait("signer")

    external = {"source": "external", "issuer": scene.site.name}
    renamed = {"parameters": {"role-arn": f"/{NAME}-extra/role-arn"}}
    deploy = {"subject": "repo:acme/site:*", "aws": renamed}
    stack.apply(manifest("outside", {"deploy": deploy}, keys=external))
    stack.apply(manifest("pulled", keys={"source": "url"}))

    stack.apply(manifest("gone", {"web": identity("tailscale")}), GONE.jwks)
    stack.upload("gone", f"revoke/{GONE.kid}")
    stack.settle()
    stack.destroy("gone")
    for _ in range(2):
        stack.sweep()


def record(scene: Scene) -> None:
    world, stack = scene.world, scene.world.stack
    token = stack.parameters("home")["identities/web/grafana/token"]
    hidden = {real: name for name, real in scene.placeholders().items()}
    hidden[token] = "GRAFANA-WORKLOAD-TOKEN"

    def save(name: str, text: str) -> None:
        (FIXTURE / name).parent.mkdir(parents=True, exist_ok=True)
        (FIXTURE / name).write_text(_replaced(text, hidden))

    for directory in ("control", "public"):
        shutil.rmtree(FIXTURE / directory, ignore_errors=True)
    for key in stack.objects("state/") + stack.objects("status/"):
        save(f"control/{key}", (stack.read(key) or b"").decode())
    for key in stack.objects(bucket=stack.public_bucket):
        save(f"public/{key}", (stack.read(key, stack.public_bucket) or b"").decode())
    services = {
        "inputs": _inputs(world),
        "public": _public_settings(world),
        "ssm": _parameters(world),
        "iam": _iam(world),
        "kms": _kms_keys(world),
        "tailscale": {"identities": world.tailscale.identities(), "policy": world.tailscale.policy},
        "vault": _mounts(world),
        "grafana": [
            {"account": account, "tokens": world.grafana.tokens(account["id"])}
            for account in world.accounts("home")
        ],
    }
    for name, stored in services.items():
        plain = json.loads(_replaced(json.dumps(stored), hidden))
        save(f"{name}.yaml", yaml.dump(plain, Dumper=_Dumper, sort_keys=False, width=200))


def _inputs(world: World) -> list[Json]:
    """Every version, oldest first for each key. A delete marker has no body."""
    s3, bucket = world.aws.s3, world.stack.control_bucket
    listed: Any = s3.list_object_versions(Bucket=bucket, Prefix="input/")
    versions = [*reversed(listed["Versions"]), *reversed(listed.get("DeleteMarkers", []))]
    inputs = []
    for version in sorted(versions, key=lambda found: (found["Key"], found["IsLatest"])):
        named = {field: version[field] for field in ("Key", "VersionId")}
        if "Size" in version:
            found = s3.get_object(Bucket=bucket, **named)
            named |= {"Body": found["Body"].read().decode(), "Metadata": found["Metadata"]}
        inputs.append(named)
    return inputs


def _public_settings(world: World) -> Json:
    s3, bucket = world.aws.s3, world.stack.public_bucket
    keys = world.stack.objects(bucket=bucket)
    heads: Json = {key: s3.head_object(Bucket=bucket, Key=key) for key in keys}
    return {
        "block": s3.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"],
        "policy": json.loads(s3.get_bucket_policy(Bucket=bucket)["Policy"]),
        "objects": {key: _picked(head, *_HEADERS) for key, head in heads.items()},
    }


def _parameters(world: World) -> list[Json]:
    ssm, parameters = world.aws.ssm, []
    for root in (f"/{NAME}", f"/{NAME}-extra"):
        for name in sorted(f"{root}/{name}" for name in world.stack.parameters(root)):
            [only] = ssm.get_parameter_history(Name=name, WithDecryption=True)["Parameters"]
            tags = ssm.list_tags_for_resource(ResourceType="Parameter", ResourceId=name)["TagList"]
            fields = ("Name", "Type", "KeyId", "Description", "Value", "Tags")
            parameter = _picked({**only, "Tags": tags}, *fields)
            if parameter["Value"].startswith("{"):
                parameter["Value"] = json.loads(parameter["Value"])
            parameters.append(parameter)
    return parameters


def _iam(world: World) -> Json:
    iam, providers, roles = world.aws.iam, [], []
    for listed in iam.list_open_id_connect_providers()["OpenIDConnectProviderList"]:
        provider = iam.get_open_id_connect_provider(OpenIDConnectProviderArn=listed["Arn"])
        providers.append(_picked(provider, "Url", "ClientIDList", "Tags"))
    for found in iam.list_roles(PathPrefix=f"/{NAME}/workloads/")["Roles"]:
        role = iam.get_role(RoleName=found["RoleName"])["Role"]
        documents = _picked(world.role(role["RoleName"]), "trust", "boundary", "attached", "inline")
        roles.append(_picked(role, "RoleName", "RoleId", "Path", "Tags") | documents)
    return {"providers": providers, "roles": roles}


def _kms_keys(world: World) -> list[Json]:
    kms, keys = world.aws.kms, []
    for key in world.kms_keys():
        metadata = kms.describe_key(KeyId=key)["KeyMetadata"]
        policy = kms.get_key_policy(KeyId=key, PolicyName="default")["Policy"]
        keys.append(
            _picked(metadata, "KeyId", "Description", "KeySpec", "KeyUsage")
            | {"Tags": kms.list_resource_tags(KeyId=key)["Tags"], "Policy": json.loads(policy)}
            | {"public": _public_half(world, key)}
        )
    return keys


def _mounts(world: World) -> Json:
    def read(method: str, path: str) -> Json:
        return dict(world.vault.request(method, path).json()["data"])

    def settings(path: str) -> Json:
        return {field: value for field, value in read("GET", path).items() if value}

    return {
        path: _picked(mount, "type", "description", "accessor")
        | {
            "config": settings(f"auth/{path}config"),
            "roles": {
                role: settings(f"auth/{path}role/{role}")
                for role in read("LIST", f"auth/{path}role")["keys"]
            },
        }
        for path, mount in read("GET", "sys/auth").items()
        if mount["type"] == "jwt"
    }


class Replay:
    """Each step reads its part of the fixture with the IDs that the steps before it were given."""

    def __init__(self, scene: Scene) -> None:
        self._world, self._aws, self._stack = scene.world, scene.world.aws, scene.world.stack
        self._new = scene.placeholders()
        swept = json.loads((FIXTURE / "control/state/sweeps/register.json").read_text())
        age = datetime.now(UTC) - datetime.fromisoformat(swept["finishedAt"])
        self._age = timedelta(seconds=int(age.total_seconds()))

    def run(self) -> None:
        """No function runs meanwhile."""
        with self._stack.events_paused():
            self._kms()
            self._public_bucket()
            self._iam()
            self._tailscale()
            self._vault()
            self._grafana()
            self._ssm()
            self._inputs()
            self._records()

    def _kms(self) -> None:
        for key in self._load("kms"):
            fields = _picked(key, "Description", "KeySpec", "KeyUsage", "Tags")
            made = self._aws.kms.create_key(Policy=json.dumps(key["Policy"]), **fields)
            self._new[key["KeyId"]] = made["KeyMetadata"]["KeyId"]
            public = _public_half(self._world, made["KeyMetadata"]["KeyId"])
            self._new |= {key["public"][member]: value for member, value in public.items()}

    def _public_bucket(self) -> None:
        s3, bucket, public = self._aws.s3, self._stack.public_bucket, self._load("public")
        s3.put_public_access_block(Bucket=bucket, PublicAccessBlockConfiguration=public["block"])
        s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps(public["policy"]))
        for key, headers in public["objects"].items():
            s3.put_object(Bucket=bucket, Key=key, Body=self._text(f"public/{key}"), **headers)

    def _iam(self) -> None:
        iam, stored = self._aws.iam, self._load("iam")
        for provider in stored["providers"]:
            iam.create_open_id_connect_provider(**provider)
        for role in stored["roles"]:
            name = role["RoleName"]
            made = iam.create_role(
                AssumeRolePolicyDocument=json.dumps(role["trust"]),
                PermissionsBoundary=role["boundary"],
                **_picked(role, "RoleName", "Path", "Tags"),
            )
            self._new[role["RoleId"]] = made["Role"]["RoleId"]
            for arn in role.get("attached", []):
                iam.attach_role_policy(RoleName=name, PolicyArn=arn)
            for policy, document in role.get("inline", {}).items():
                text = json.dumps(document)
                iam.put_role_policy(RoleName=name, PolicyName=policy, PolicyDocument=text)

    def _tailscale(self) -> None:
        tailscale, stored = self._world.tailscale, self._load("tailscale")
        tailscale.policy = stored["policy"]
        for found in stored["identities"]:
            # Tailscale derives the audience from the ID.
            made = tailscale.create_identity(**found | {"audience": None})
            self._new[found["id"]] = made["id"]

    def _vault(self) -> None:
        request = self._world.vault.request
        for listed, mount in self._load("vault").items():
            path = f"auth/{listed.rstrip('/')}"
            writes = {
                f"sys/{path}": _picked(mount, "type", "description"),
                f"{path}/config": mount["config"],
                **{f"{path}/role/{name}": role for name, role in mount["roles"].items()},
            }
            for target, body in writes.items():
                request("POST", target, **body).raise_for_status()
            made = request("GET", f"sys/{path}").json()["data"]
            self._new[mount["accessor"]] = made["accessor"]

    def _grafana(self) -> None:
        grafana, [stored] = self._world.grafana, self._load("grafana")
        account, [token] = stored["account"], stored["tokens"]
        made = grafana.create_account(account["name"], account["role"])
        self._new[f"{account['id']} {account['login']}"] = f"{made['id']} {made['login']}"
        created, ends = (datetime.fromisoformat(token[f]) for f in ("created", "expiration"))
        # The name ends with the time of issue, in milliseconds.
        label, _, issued = token["name"].rpartition(" ")
        name = f"{label} {int(issued) + self._age // timedelta(milliseconds=1)}"
        secret = grafana.create_token(made["id"], name, int((ends - created).total_seconds()))
        self._new["GRAFANA-WORKLOAD-TOKEN"] = secret
        if token["lastUsedAt"]:
            grafana.sign_in(secret)

    def _ssm(self) -> None:
        for parameter in self._load("ssm"):
            if not isinstance(parameter["Value"], str):
                parameter["Value"] = json.dumps(parameter["Value"], separators=(",", ":"))
            self._aws.ssm.put_parameter(**parameter)

    def _inputs(self) -> None:
        s3, bucket = self._aws.s3, self._stack.control_bucket
        for version in self._load("inputs"):
            recorded = version.pop("VersionId")
            write = s3.put_object if "Body" in version else s3.delete_object
            self._new[recorded] = write(Bucket=bucket, **version)["VersionId"]

    def _records(self) -> None:
        for path in sorted((FIXTURE / "control").rglob("*.json")):
            key = path.relative_to(FIXTURE / "control").as_posix()
            text = self._text(f"control/{key}")
            # Two hashes follow from what was replaced: a claim's name, and a manifest's.
            if key.startswith("state/claims/"):
                key = key.replace(path.stem, _hash(json.loads(text)["claim"], 32))
            if key.startswith("state/registered/"):
                keyring = json.loads(self._text(f"control/state/keyring/{path.name}"))
                applied = json.dumps(keyring["manifest"], sort_keys=True, separators=(",", ":"))
                text = re.sub(r'(?<="settled": ")\w+', _hash(applied, 16), text)
            self._world.put(key, text)

    def _text(self, name: str) -> str:
        return self._current((FIXTURE / name).read_text())

    def _load(self, service: str) -> Any:
        recorded = yaml.safe_load((FIXTURE / f"{service}.yaml").read_text())
        return json.loads(self._current(json.dumps(recorded)))

    def _current(self, text: str) -> str:
        moved = _TIME.sub(lambda at: (datetime.fromisoformat(at[0]) + self._age).isoformat(), text)
        return _replaced(moved, self._new)


def _public_half(world: World, key: str) -> dict[str, str]:
    """The members of its JWK that tell one KMS key from another."""
    der = world.aws.kms.get_public_key(KeyId=key)["PublicKey"]
    public: Any = load_der_public_key(der)
    kid = base64url_encode(hashlib.sha256(der).digest()).decode()
    return {"kid": kid} | _picked(ECAlgorithm.to_jwk(public, as_dict=True), "x", "y")


def _picked(source: Any, *fields: str) -> Json:
    return {field: source[field] for field in fields if source.get(field)}


def _replaced(text: str, new: dict[str, str]) -> str:
    return re.sub("|".join(map(re.escape, new)), lambda old: new[old[0]], text)


def _hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="keywell-") as scratch,
        Cloud(Path(scratch)) as cloud,
        staged(cloud) as scene,
    ):
        live(scene)
        record(scene)


if __name__ == "__main__":
    main()
