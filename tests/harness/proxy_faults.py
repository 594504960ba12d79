"""What the proxy can do to a call."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from fakes.server import Response
from harness.proxy_calls import Call

if TYPE_CHECKING:
    from mypy_boto3_ssm import SSMClient

Send = Callable[[], Response | None]
Effect = Callable[[Call, Send], Response | None]

_HOLD_LIMIT = 300
_CODES = {400: "ValidationError", 403: "AccessDenied", 500: "InternalError"}
_GOOGLE_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
}


class Match(TypedDict, total=False):
    """Which calls a fault applies to. Everything given must hold."""

    service: str
    operation: str
    function: str
    issuer: str
    write: bool
    target: str  # a substring
    where: Callable[[Call], bool]
    skip: int  # let this many matching calls by first
    times: int | None  # None is every time


@dataclass(eq=False)
class Fault:
    """A rule in force. `hits` are the calls it has struck."""

    name: str
    effect: Effect
    match: Match
    hits: list[Call] = field(default_factory=list)
    struck: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    _seen: int = 0

    def wait(self, timeout: float = 90) -> Call:
        """Waits for the first hit."""
        if not self.struck.wait(timeout):
            raise TimeoutError(f"no call matched {self.match}")
        return self.hits[0]

    def release(self) -> None:
        """Lets held calls go on."""
        self.released.set()

    def block(self) -> None:
        self.struck.set()
        self.released.wait(_HOLD_LIMIT)

    def claims(self, call: Call) -> bool:
        match = self.match
        wanted = (
            (name, match.get(name)) for name in ("issuer", "service", "operation", "function")
        )
        if any(value not in (None, getattr(call, name)) for name, value in wanted):
            return False
        if (
            match.get("write", call.write) != call.write
            or match.get("target", "") not in call.target
        ):
            return False
        if "where" in match and not match["where"](call):
            return False
        self._seen += 1
        if self._seen <= match.get("skip", 0) or len(self.hits) == match.get("times"):
            return False
        self.hits.append(call)
        return True


def error(call: Call, status: int, code: str | None = None, message: str = "injected") -> Response:
    """An error in the form that the call's service uses."""
    if call.service in ("google", "entra"):
        return Response.of(_cloud_error(call, status, code, message), status)
    code = code or _CODES.get(status, "ServiceUnavailable")
    details = f"<Code>{code}</Code><Message>{message}</Message>"
    match call.service:
        case "s3" | "public":
            return xml(status, f"<Error>{details}</Error>")
        case "iam" | "sts":
            return xml(status, f"<ErrorResponse><Error>{details}</Error></ErrorResponse>")
        case "vault":
            return Response.of({"errors": [message]}, status)
        case "tailscale" | "grafana":
            return Response.of({"message": message}, status)
        case "rolesanywhere":
            response = Response.of({"message": message}, status)
            kind = code.removesuffix("Error").removesuffix("Exception")
            response.headers["x-amzn-errortype"] = f"{kind}Exception"
            return response
    code = "AccessDeniedException" if code == "AccessDenied" else code
    body = json.dumps({"__type": code, "message": message}).encode()
    return Response(status, body, {"content-type": "application/x-amz-json-1.1"})


def _cloud_error(call: Call, status: int, code: str | None, message: str) -> dict[str, Any]:
    if call.operation.endswith("/token"):
        usual = "temporarily_unavailable" if status == 429 or status >= 500 else "invalid_request"
        return {"error": code or usual, "error_description": message}
    if call.service == "google":
        code = code or _GOOGLE_CODES.get(status, "UNAVAILABLE")
        return {"error": {"code": status, "message": message, "status": code}}
    return {"error": {"code": code or _CODES.get(status, "ServiceUnavailable"), "message": message}}


def throttled(call: Call, retry_after: int | None) -> Response:
    status, code = {
        "s3": (503, "SlowDown"),
        "public": (503, "SlowDown"),
        "iam": (400, "Throttling"),
        "sts": (400, "Throttling"),
        "ssm": (400, "ThrottlingException"),
        "kms": (400, "ThrottlingException"),
    }.get(call.service, (429, None))
    response = error(call, status, code, "Rate exceeded")
    if retry_after is not None:
        response.headers["retry-after"] = str(retry_after)
    return response


def xml(status: int, text: str) -> Response:
    return Response(status, text.encode(), {"content-type": "text/xml"})


class LateIam:
    """IAM accepts a new provider or role, and then acts as if it did not exist.

    It authorises first. A role that it does not see has no path, so rights that are limited to a
    path do not reach it. Only `GetRole`, which is allowed on every role, gets as far as a 404.
    """

    def __init__(self) -> None:
        self._providers: set[str] = set()
        self._roles: set[str] = set()

    def __call__(self, call: Call, send: Send) -> Response | None:
        form = call.request.form
        if call.service == "sts" and call.target.rpartition("/")[2] in self._roles:
            message = "Not authorized to perform sts:AssumeRoleWithWebIdentity"
            return error(call, 403, message=message)
        if call.service != "iam":
            return send()
        trust = form.get("AssumeRolePolicyDocument", "") + form.get("PolicyDocument", "")
        if any(f'oidc-provider/{provider}"' in trust for provider in self._providers):
            return error(call, 400, "MalformedPolicyDocument", "Invalid principal in policy")
        if call.target in self._roles and call.operation not in ("CreateRole", "GetRole"):
            denial = (
                f"not authorized to perform: iam:{call.operation} on resource: role {call.target}"
            )
            return error(call, 403, message=denial)
        unseen = call.target in self._roles or call.target.partition("/")[2] in self._providers
        if unseen and not call.operation.startswith("Create"):
            return error(call, 404, "NoSuchEntity", f"{call.target} cannot be found")
        response = send()
        if call.status == 200 and call.operation == "CreateRole":
            self._roles.add(call.target)
        if call.status == 200 and call.operation == "CreateOpenIDConnectProvider":
            self._providers.add(call.target.removeprefix("https://"))
        return response


class LateKms:
    """A new key is listed, but its policy is not in force: every use is denied."""

    def __init__(self) -> None:
        self._keys: set[str] = set()

    def __call__(self, call: Call, send: Send) -> Response | None:
        if call.service == "kms" and call.target.rpartition("/")[2] in self._keys:
            return error(call, 400, "AccessDenied", "no resource-based policy allows the action")
        response = send()
        if response and call.status == 200 and call.operation == "CreateKey":
            self._keys.add(response.json()["KeyMetadata"]["KeyId"])
        return response


class LateBucketPolicy:
    """A new bucket policy is stored, but anonymous reads are still refused."""

    def __init__(self) -> None:
        self._buckets: set[str] = set()

    def __call__(self, call: Call, send: Send) -> Response | None:
        bucket = call.target.strip("/").partition("/")[0]
        if call.service == "public" and bucket in self._buckets:
            return error(call, 403, message="Access Denied")
        if call.operation == "PutBucketPolicy":
            self._buckets.add(bucket)
        return send()


class LateSsm:
    """A parameter is written, but reads show what it was before. Writes and tags are not late."""

    def __init__(self, ssm: SSMClient) -> None:
        self._ssm = ssm
        self._visible: dict[str, int] = {}

    def __call__(self, call: Call, send: Send) -> Response | None:
        response = send()
        if call.service != "ssm" or response is None or response.status != 200:
            return response
        reply = response.json()
        match call.operation:
            case "PutParameter":
                self._visible.setdefault(call.target, reply["Version"] - 1)
                return response
            case "GetParameter" | "GetParameterHistory" if self._visible.get(call.target) == 0:
                return error(call, 400, "ParameterNotFound", f"{call.target} not found")
            case "GetParameter":
                reply["Parameter"] = self._earlier(call, reply["Parameter"])
            case "GetParameterHistory":
                last = self._visible.get(call.target, math.inf)
                reply["Parameters"] = [p for p in reply["Parameters"] if p["Version"] <= last]
            case "GetParameters" | "GetParametersByPath":
                found = reply["Parameters"]
                unseen = [p["Name"] for p in found if self._visible.get(p["Name"]) == 0]
                reply["Parameters"] = [
                    self._earlier(call, p) for p in found if p["Name"] not in unseen
                ]
                if "InvalidParameters" in reply:
                    reply["InvalidParameters"] += unseen
            case _:
                return response
        return Response(200, json.dumps(reply).encode(), response.headers)

    def _earlier(self, call: Call, parameter: dict[str, Any]) -> dict[str, Any]:
        if (version := self._visible.get(parameter["Name"])) is None:
            return parameter
        earlier = self._ssm.get_parameter(
            Name=f"{parameter['Name']}:{version}",
            WithDecryption=call.request.json().get("WithDecryption", False),
        )["Parameter"]
        written = earlier["LastModifiedDate"].timestamp()
        return parameter | {
            "Value": earlier["Value"],
            "Version": version,
            "LastModifiedDate": written,
        }
