"""Asking `mint` for a token, as a workload does."""

import json
from datetime import UTC, datetime
from typing import Any

import jwt
import requests

from harness.stack import Json, Stack
from harness.tokens import Key, jwks
from harness.waiting import until


def exchange(stack: Stack, issuer: str, token: str, **form: str | None) -> requests.Response:
    """POST an RFC 8693 request. A field given as None is left out."""
    standard = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "subject_token": token,
    }
    url = f"{stack.outputs['MintUrl']}{issuer}/token"
    return stack.cloud.http.post(url, data=standard | form, timeout=60)


def mint(stack: Stack, issuer: str, token: str, **form: str | None) -> str:
    reply = exchange(stack, issuer, token, **form)
    if not reply.ok:
        raise AssertionError(f"{reply.text}\n" + "\n".join(stack.log_lines("mint")[-5:]))
    return str(reply.json()["access_token"])


def kid_of(token: str) -> str:
    return str(jwt.get_unverified_header(token)["kid"])


def states(status: Json) -> dict[str, str]:
    return {key["kid"]: key["state"] for key in status["keys"]}


def kids(status: Json, state: str) -> list[str]:
    return [kid for kid, found in states(status).items() if found == state]


def moment(status: Json, kid: str, field: str) -> datetime | None:
    found = next(key for key in status["keys"] if key["kid"] == kid).get(field)
    return datetime.fromisoformat(found) if found else None


def wait_for(moment: datetime | None) -> None:
    assert moment, "the status gives no time to wait for"
    until(lambda: datetime.now(UTC) >= moment, f"{moment}")


class Minting:
    """A KMS issuer, and a workload of the issuer `upstream` that may get its tokens."""

    def __init__(
        self, stack: Stack, issuer: str, keys: Json, ttl: str = "1m", **manifest: Any
    ) -> None:
        self.stack, self.issuer, self.upstream = stack, issuer, f"{issuer}-up"
        self.key, self.spare_key = Key.ec(), Key.ec()
        stack.apply({"name": self.upstream}, jwks(self.key, self.spare_key))
        rule = {"from": self.upstream, "when": {"sub": "*:web"}, "subject": "web", "ttl": ttl}
        self.manifest: Json = {
            "name": issuer,
            "cacheFor": "1s",
            "keys": {"source": "kms", "algorithm": "ES256", "publishAhead": "1s"} | keys,
            "mint": {"web": rule | {"audiences": ["vault"]}},
        } | manifest
        self.first_status = stack.apply(self.manifest, ready=False)

    def token(self) -> str:
        return mint(self.stack, self.issuer, self._credential(self.key))

    def answer(self, key: Key | None = None) -> requests.Response:
        return exchange(self.stack, self.issuer, self._credential(key or self.key))

    def signer(self) -> str:
        """The key that signs for a `mint` that has nothing cached."""
        self.stack.restart("mint")
        return kid_of(self.token())

    def wait_for_standby(self) -> Json:
        """The status, once a key signs and its successor has been served for `publishAhead`."""

        def has_both(status: Json) -> object:
            standby = kids(status, "next")
            return status["ready"] and standby and moment(status, standby[0], "trustedAt")

        status = self.stack.wait(self.issuer, has_both)
        wait_for(moment(status, kids(status, "next")[0], "trustedAt"))
        return status

    def arns(self) -> dict[str, str]:
        """Each KMS key that the issuer's keyring has ever named, by key ID."""
        key = f"state/keyring/{self.issuer}.json"
        s3, bucket = self.stack.aws.s3, self.stack.control_bucket
        arns: dict[str, str] = {}
        for version in s3.list_object_versions(Bucket=bucket, Prefix=key)["Versions"]:
            body = s3.get_object(Bucket=bucket, Key=key, VersionId=version["VersionId"])["Body"]
            held = json.load(body)["keys"]
            arns |= {each["public"]["kid"]: each["kmsArn"] for each in held if each.get("kmsArn")}
        return arns

    def kms_states(self) -> dict[str, str]:
        describe = self.stack.aws.kms.describe_key
        arns = self.arns().items()
        return {kid: describe(KeyId=arn)["KeyMetadata"]["KeyState"] for kid, arn in arns}

    def _credential(self, key: Key) -> str:
        return key.token(self.stack.url(self.upstream), "apps/web", self.stack.url(self.issuer))
