"""Names a request that passes the proxy: service, operation, caller and issuer."""

from __future__ import annotations

import hashlib
import os
import re
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fakes.server import Peer, Request, Response

if TYPE_CHECKING:
    from mypy_boto3_lambda import LambdaClient

_CREDENTIAL = re.compile(r"Credential=([^/]+)/[^/]+/[^/]+/([^/]+)/")
_FUNCTION = re.compile(r".*(rotate|publish|register|mint|preflight)", re.IGNORECASE)
_READ = re.compile(r"Get|List|Describe|Head|Sign|Assume|Simulate")
_ISSUER = re.compile(
    r"(?:input|status|recovery/keyring|state/(?:keyring|published|registered|leases/\w+))"
    r"/([a-z0-9-]+)(?:/|\.json)"
)
_IDS = [
    (re.compile(r"^/(api/v2|api|v1)(?=/)"), ""),
    (re.compile(r"/keys/[^/]+"), "/keys/{id}"),
    (re.compile(r"/\d+(?=/|$)"), "/{id}"),
    (re.compile(r"/auth/(?!token/)[^/]+"), "/auth/{mount}"),
    (re.compile(r"/role/[^/]+"), "/role/{name}"),
]
_CLOUD_IDS = {
    "google": [
        (re.compile(r"^.*?/v1(/projects/[^/]+(/locations/global)?)?(?=/)"), ""),
        (re.compile(r"/(workloadIdentityPools|providers|serviceAccounts)/[^/:]+"), r"/\1/{id}"),
        (re.compile(r"/operations/[^/]+"), "/operations/{id}"),
    ],
    "entra": [
        (re.compile(r"^.*?(/v1\.0(?=/)|(?=/oauth2/))"), ""),
        (re.compile(r"^.*/userAssignedIdentities/[^/]+", re.IGNORECASE), "/identities/{id}"),
        (re.compile(r"(/federatedIdentityCredentials)/[^/]+", re.IGNORECASE), r"\1/{name}"),
        (re.compile(r"\(appId='[^']*'\)"), "/{id}"),
        (re.compile(r"\(name='[^']*'\)"), "/{name}"),
    ],
}
_HARMLESS = re.compile(
    r"^/oauth2?/|/login$|/validate$|-self$|^/token$"
    r"|:(getIamPolicy|testIamPermissions|generateAccessToken)$"
)
_BUCKET_RESOURCES = {
    "policy": "BucketPolicy",
    "policyStatus": "BucketPolicyStatus",
    "publicAccessBlock": "PublicAccessBlock",
    "location": "BucketLocation",
}


@dataclass(eq=False)
class Call:
    """One outside call. `response` is None while it runs, and if it never reached the service."""

    service: str
    operation: str
    target: str
    write: bool
    request: Request = field(repr=False)
    function: str | None = None
    issuer: str | None = None
    role: str | None = field(default=None, repr=False)
    pid: int | None = field(default=None, repr=False)
    response: Response | None = field(default=None, repr=False)
    status: int | None = None
    fault: str | None = None
    started: float = field(default_factory=time.monotonic, repr=False)
    ended: float | None = field(default=None, repr=False)

    def __str__(self) -> str:
        outcome = " ".join(str(part) for part in (self.status, self.fault) if part)
        return f"{self.function or '-'} {self.service} {self.operation} {self.target} {outcome}"


def aws_call(request: Request) -> Call:
    """Describes a request to the emulator. An unsigned read of S3 is the service `public`."""
    if (request.method, request.path) == ("POST", "/sessions"):
        return Call("rolesanywhere", "CreateSession", request.path, False, request)
    signed = _CREDENTIAL.search(request.headers.get("authorization", ""))
    service = signed[2] if signed else "sts" if "Action" in request.form else "public"
    if json_target := request.headers.get("x-amz-target"):
        operation, body = json_target.rpartition(".")[2], request.json()
        named = (body.get(name) for name in ("Name", "Path", "ResourceId", "KeyId"))
        target = next(filter(None, named), ",".join(body.get("Names", [])))
    elif operation := request.form.get("Action", ""):
        names = ("RoleName", "OpenIDConnectProviderArn", "Url", "RoleArn", "PathPrefix")
        target = next(filter(None, map(request.form.get, names)), "")
    elif service in ("s3", "public"):
        operation, target = _s3_operation(request), request.path
        if "prefix" in request.query:
            target = f"{target.rstrip('/')}/{request.query['prefix']}"
    else:
        return Call(service, request.method, request.path, request.method != "GET", request)
    return Call(service, operation, target, not _READ.match(operation), request)


def party_call(service: str, request: Request) -> Call:
    """Describes a request to a relying party. Logging in changes nothing, so it is a read."""
    route = request.path
    for pattern, placeholder in _CLOUD_IDS.get(service, _IDS):
        route = pattern.sub(placeholder, route)
    method = "LIST" if request.query.get("list") == "true" else request.method
    write = method not in ("GET", "HEAD", "LIST") and not _HARMLESS.search(route)
    return Call(service, f"{method} {route}", request.path, write, request)


class Callers:
    """Works out which function made a call, and for which issuer.

    A signed call names its function by its credentials. Any other call is traced to the process
    at the far end of its connection, which needs Linux. A process serves one invocation at a
    time, so its calls are for the issuer whose state it last named. In a sweep that is a guess.
    """

    def __init__(self, functions: LambdaClient) -> None:
        self.emulator_pid: int | None = None
        self._functions = functions
        self._lock = threading.Lock()
        self._table_lock = threading.Lock()
        self._table = 0.0, ""
        self._roles: dict[str, str | None] = {}
        self._pids: weakref.WeakKeyDictionary[Peer, int | None] = weakref.WeakKeyDictionary()
        self._process_role: dict[int, str] = {}
        self._process_issuer: dict[int, str] = {}
        # To learn who shares a provider, `register` lists and reads the other issuers' records.
        self._surveying: set[int | None] = set()

    def identify(self, call: Call) -> None:
        call.role = self.role(call.request)
        call.pid = self._pid(call.request.peer)
        named = call.service == "s3" and _ISSUER.search(call.target)
        if call.target.endswith("/state/published/"):
            self._surveying.add(call.pid)
        elif named and not (call.pid in self._surveying and "/published/" in call.target):
            self._surveying.discard(call.pid)
            call.issuer = named[1]
        if call.pid is not None:
            with self._lock:
                call.role = _remember(self._process_role, call.pid, call.role)
                call.issuer = _remember(self._process_issuer, call.pid, call.issuer)
        if function := _FUNCTION.match((call.role or "").rpartition("/")[2]):
            call.function = function[1].lower()

    def role(self, request: Request) -> str | None:
        """The ARN of the function role that signed the request."""
        signed = _CREDENTIAL.search(request.headers.get("authorization", ""))
        if not signed or not signed[1].startswith("ASIA"):
            return None
        with self._lock:
            if signed[1] not in self._roles:
                self._learn_roles()
            return self._roles.setdefault(signed[1], None)

    def kill(self, call: Call) -> None:
        """Kills the caller, which can only be a child of the emulator."""
        if call.pid is None:
            raise RuntimeError(f"no function of the emulator made this call: {call}")
        if _parent(call.pid) == self.emulator_pid:
            with suppress(ProcessLookupError):
                os.kill(call.pid, signal.SIGKILL)

    def _learn_roles(self) -> None:
        # This is how MiniStack derives a function's access key ID.
        for page in self._functions.get_paginator("list_functions").paginate():
            for function in page["Functions"]:
                digest = hashlib.sha256(f"{function['FunctionArn']}:{function['Role']}".encode())
                self._roles[f"ASIA{digest.hexdigest()[:16].upper()}"] = function["Role"]

    def _pid(self, peer: Peer | None) -> int | None:
        if peer is None or self.emulator_pid is None or not Path("/proc/net/tcp").exists():
            return None
        if peer not in self._pids:
            self._pids[peer] = self._owner(peer)
        return self._pids[peer]

    def _owner(self, peer: Peer) -> int | None:
        ends = f":{peer.port:04X} 0100007F:{peer.server_port:04X} 01 "
        newer_than = peer.since
        # The kernel serves its table in pages, so a row can slip by while sockets come and go.
        for _ in range(3):
            row = self._sockets(newer_than).partition(ends)[2].partition("\n")[0].split()
            if row:
                return self._holder(f"socket:[{row[5]}]")
            newer_than = time.monotonic()
        return None

    def _sockets(self, newer_than: float) -> str:
        """Reading the table is slow, so connections that open together share one copy."""
        with self._table_lock:
            if self._table[0] < newer_than:
                self._table = time.monotonic(), Path("/proc/net/tcp").read_text()
            return self._table[1]

    def _holder(self, socket: str) -> int | None:
        def candidates() -> Iterator[int]:
            # Whoever called last is the most likely to connect again.
            yield from reversed(list(self._process_role))
            pids = (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())
            yield from sorted(pids, reverse=True)

        children = (pid for pid in candidates() if _parent(pid) == self.emulator_pid)
        return next((pid for pid in children if socket in _open_files(pid)), None)


def _remember(known: dict[int, str], pid: int, value: str | None) -> str | None:
    if value is not None:
        known.pop(pid, None)
        known[pid] = value
    return known.get(pid)


def _s3_operation(request: Request) -> str:
    verb = request.method.capitalize()
    if request.path == "/v20180820/configuration/publicAccessBlock":
        return f"{verb}AccountPublicAccessBlock"
    if request.path.strip("/").partition("/")[2]:
        return f"{verb}Object"
    for parameter, resource in _BUCKET_RESOURCES.items():
        if parameter in request.query:
            return f"{verb}{resource}"
    if "delete" in request.query:
        return "DeleteObjects"
    if "versions" in request.query:
        return "ListObjectVersions"
    return "ListObjectsV2" if "list-type" in request.query else f"{verb}Bucket"


def _parent(pid: int) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except OSError:
        return None


def _open_files(pid: int) -> set[str]:
    files = set()
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                files.add(str(descriptor.readlink()))
    return files
