"""Workload identity pools and providers, and the long-running operations that change them."""

from __future__ import annotations

import copy
import json
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fakes import google_cel as cel
from fakes.google_api import ApiError, Json, require, without_defaults

_JWK_FIELDS = {"kty", "alg", "use", "kid", "n", "e", "x", "y", "crv"}
_KINDS = ("oidc", "aws", "saml", "x509")
_RPC_CODES = {"INVALID_ARGUMENT": 3, "NOT_FOUND": 5, "ALREADY_EXISTS": 6, "FAILED_PRECONDITION": 9}
# An operation that nobody polls ends by itself.
_UNPOLLED_SECONDS = 2

# Checks a change against the present state, and returns the resource as it would be.
Change = Callable[[], Json]


def pool_of(name: str) -> str:
    return name.partition("/providers/")[0]


def is_provider(name: str) -> bool:
    return "/providers/" in name


@dataclass
class _Operation:
    change: Change
    polls: int
    due: float
    result: Json | None = None


class Pools:
    """Pools and providers by their full names, which have the project's number."""

    def __init__(self) -> None:
        self.stored: dict[str, Json] = {}
        # How many polls find an operation still running.
        self.slowness = 0
        # While this is set, operations end with it as their error, and change nothing.
        self.failure: str | None = None
        self._operations: dict[str, _Operation] = {}

    def get(self, name: str) -> Json:
        if is_provider(name):
            self._require_pool(pool_of(name))
        if name not in self.stored:
            raise ApiError("NOT_FOUND", "Requested entity was not found.")
        return copy.deepcopy(self.stored[name])

    def under(self, collection: str, show_deleted: bool = False) -> list[Json]:
        if collection.endswith("/providers"):
            self._require_pool(collection.removesuffix("/providers"))
        names = [name for name in sorted(self.stored) if name.rpartition("/")[0] == collection]
        return [self.get(name) for name in names if show_deleted or self.is_live(name)]

    def is_live(self, name: str) -> bool:
        return all(self.stored.get(n, {}).get("state") == "ACTIVE" for n in (name, pool_of(name)))

    def is_usable(self, name: str) -> bool:
        names = (name, pool_of(name))
        return self.is_live(name) and not any(self.stored[n].get("disabled") for n in names)

    def created(self, collection: str, new_id: str, fields: Json) -> Json:
        name = f"{collection}/{new_id}"
        is_valid = re.fullmatch(r"(?!gcp-)[a-z0-9-]{4,32}", new_id)
        require(is_valid, f"The ID '{new_id}' must be 4 to 32 of [a-z0-9-], and not start gcp-.")
        if is_provider(name):
            self._require_pool(pool_of(name))
        if name in self.stored:
            raise ApiError("ALREADY_EXISTS", "Requested entity already exists")
        return _checked(copy.deepcopy(fields) | {"name": name, "state": "ACTIVE"})

    def patched(self, name: str, mask: str, fields: Json) -> Json:
        """A path that is in the mask and not in the body is cleared."""
        require(mask, "The update mask is required.")
        resource = self._in_state(name, "ACTIVE")
        for path in mask.split(","):
            require(path not in ("name", "mode"), f"'{path}' cannot be changed.")
            *parents, leaf = path.split(".")
            target, source = resource, fields
            for parent in parents:
                target, source = target.setdefault(parent, {}), source.get(parent) or {}
            target[leaf] = copy.deepcopy(source.get(leaf))
        same_kind = all(bool(resource.get(k)) == (k in self.stored[name]) for k in _KINDS)
        require(same_kind, "The type of a provider cannot be changed.")
        return _checked(resource)

    def deleted(self, name: str) -> Json:
        expires = f"{datetime.now(UTC) + timedelta(days=30):%Y-%m-%dT%H:%M:%S.%f}123Z"
        return self._in_state(name, "ACTIVE") | {"state": "DELETED", "expireTime": expires}

    def undeleted(self, name: str) -> Json:
        return self._in_state(name, "DELETED") | {"state": "ACTIVE", "expireTime": None}

    def store(self, resource: Json) -> str:
        self.stored[resource["name"]] = without_defaults(resource)
        return str(resource["name"])

    def purge(self, name: str) -> None:
        self._in_state(name, "DELETED")
        self.stored = {n: each for n, each in self.stored.items() if name not in (n, pool_of(n))}

    def start(self, change: Change) -> Json:
        """Refuses at once what is wrong at once. Nothing changes until the operation is done."""
        name = f"{change()['name']}/operations/{secrets.token_hex(12)}"
        due = time.monotonic() + _UNPOLLED_SECONDS
        self._operations[name] = _Operation(change, self.slowness, due)
        return {"name": name}

    def poll(self, name: str) -> Json:
        if not (operation := self._operations.get(name)):
            raise ApiError("NOT_FOUND", "Requested entity was not found.")
        operation.polls -= 1
        if operation.polls < 0:
            self._finish(operation)
        return {"name": name} | (operation.result or {})

    def catch_up(self) -> None:
        for operation in self._operations.values():
            if operation.due < time.monotonic():
                self._finish(operation)

    def is_busy(self, part_of_name: str) -> bool:
        return any(part_of_name in name and not it.result for name, it in self._operations.items())

    def _finish(self, operation: _Operation) -> None:
        if operation.result:
            return
        # Google is known to leave out `response`.
        operation.result = {"done": True}
        try:
            if self.failure:
                raise ApiError("FAILED_PRECONDITION", self.failure)
            self.store(operation.change())
        except ApiError as error:
            operation.result["error"] = {"code": _RPC_CODES[error.status], "message": error.message}

    def _in_state(self, name: str, state: str) -> Json:
        resource = self.get(name)
        if resource["state"] != state:
            raise ApiError("FAILED_PRECONDITION", f"{name} is {resource['state']}.")
        return resource

    def _require_pool(self, name: str) -> None:
        """Whether a deleted pool shows its providers is not documented. Here it does not."""
        if not self.is_live(name):
            raise ApiError("NOT_FOUND", "Requested entity was not found.")


def _checked(resource: Json) -> Json:
    for field, limit in (("displayName", 32), ("description", 256), ("attributeCondition", 4096)):
        require(len(resource.get(field) or "") <= limit, f"{field} is over {limit} characters.")
    if is_provider(resource["name"]):
        kinds = [kind for kind in _KINDS if resource.get(kind)]
        require(len(kinds) == 1, "A provider must have exactly one type.")
        mapping = resource.get("attributeMapping") or {}
        if kinds == ["oidc"]:
            _check_oidc(resource["oidc"])
            require("google.subject" in mapping, "The mapping must have google.subject.")
        _check_expressions(mapping, resource.get("attributeCondition") or "true")
    return resource


def _check_oidc(oidc: Json) -> None:
    require((oidc.get("issuerUri") or "").startswith("https://"), "The issuer must be HTTPS.")
    audiences = oidc.get("allowedAudiences") or []
    require(len(audiences) <= 10, "There are more than 10 audiences.")
    require(all(len(each) <= 256 for each in audiences), "An audience is over 256 characters.")
    if oidc.get("jwksJson"):
        try:
            keys = json.loads(oidc["jwksJson"])["keys"]
        except (ValueError, KeyError, TypeError):
            keys = []
        require(0 < len(keys) <= 8, "jwksJson must have 1 to 8 keys.")
        require(all(set(key) <= _JWK_FIELDS for key in keys), "A key has an unknown field.")


def _check_expressions(mapping: dict[str, str], condition: str) -> None:
    custom = [key for key in mapping if key not in ("google.subject", "google.groups")]
    require(len(custom) <= 50, "There are more than 50 custom attributes.")
    for key in custom:
        is_valid = re.fullmatch(r"attribute\.[a-z0-9_]+", key) and len(key) <= 100
        require(is_valid, f"Invalid attribute mapping key: {key}.")
    for key, expression in mapping.items():
        require(0 < len(expression) <= 2048, f"The mapping of {key} must be 1 to 2048 characters.")
    try:
        for expression in (*mapping.values(), condition):
            cel.check(expression)
    except cel.CelError as error:
        raise ApiError("INVALID_ARGUMENT", str(error)) from None
