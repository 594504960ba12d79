"""The parts of IAM, STS and S3 that the emulator lacks or gets wrong.

Each call goes to the emulator first, so its signature and the caller's rights are still checked.
"""

from __future__ import annotations

import re
import threading
import time
import uuid
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from fakes.server import Request, Response
from harness.aws import ACCOUNT, Clients
from harness.proxy_calls import Call
from harness.proxy_faults import Send, error, xml
from harness.tokens import Key

if TYPE_CHECKING:
    from mypy_boto3_iam import IAMClient

_MAX_CLIENT_IDS = 100


class Providers:
    """Edits of an IAM OIDC provider, made by re-creating it inside the emulator."""

    def __init__(self, iam: IAMClient) -> None:
        self._root = Clients(iam.meta.endpoint_url)
        self._iams = {ACCOUNT: iam}
        # No caller of the proxy sees the provider missing between the delete and the create.
        self._lock = threading.Lock()

    def serve(self, call: Call, send: Send) -> Response | None:
        with self._lock:
            response = send()
            if response is not None and _unknown(response):
                return self._edit(call) or response
        if response is not None and call.operation == "GetOpenIDConnectProvider":
            response.body = response.body.replace(b"<Url>https://", b"<Url>")
        return response

    def _edit(self, call: Call) -> Response | None:
        form, arn = call.request.form, call.target
        if (account := arn.split(":")[4]) not in self._iams:
            self._iams[account] = self._root.root_of(account).iam
        iam = self._iams[account]
        try:
            provider = iam.get_open_id_connect_provider(OpenIDConnectProviderArn=arn)
        except iam.exceptions.NoSuchEntityException:
            return error(call, 404, "NoSuchEntity", "the OpenID Connect provider cannot be found")
        clients = provider["ClientIDList"]
        tags = {tag["Key"]: tag["Value"] for tag in provider.get("Tags", [])}
        match call.operation:
            case "AddClientIDToOpenIDConnectProvider":
                clients = list(dict.fromkeys([*clients, form["ClientID"]]))
            case "RemoveClientIDFromOpenIDConnectProvider":
                clients = [client for client in clients if client != form["ClientID"]]
            case "TagOpenIDConnectProvider":
                keys, values = _members(form, "Tags", ".Key"), _members(form, "Tags", ".Value")
                tags |= dict(zip(keys, values, strict=True))
            case "UntagOpenIDConnectProvider":
                tags = {k: v for k, v in tags.items() if k not in _members(form, "TagKeys")}
            case "ListOpenIDConnectProviderTags":
                pairs = (
                    f"<member><Key>{k}</Key><Value>{v}</Value></member>" for k, v in tags.items()
                )
                return _result(call, Tags="".join(pairs), IsTruncated="false")
            case _:
                return None
        if len(clients) > _MAX_CLIENT_IDS:
            return error(call, 409, "LimitExceeded", "too many client IDs")
        iam.delete_open_id_connect_provider(OpenIDConnectProviderArn=arn)
        iam.create_open_id_connect_provider(
            Url=provider["Url"],
            ClientIDList=clients,
            ThumbprintList=provider["ThumbprintList"],
            Tags=[{"Key": key, "Value": value} for key, value in tags.items()],
        )
        return _result(call)


class Federation:
    """Outbound identity federation: the account's own issuer, and real RS256 tokens from it."""

    # No bucket can have this name.
    PATH = "/_federation"

    def __init__(self, origin: str) -> None:
        self.enabled = False
        self.issuer = origin + self.PATH

    def document(self, request: Request) -> Response:
        match request.path.removeprefix(self.PATH):
            case "/.well-known/jwks.json":
                return Response.of({"keys": [self._key.jwk]})
            case "/.well-known/openid-configuration":
                discovery = {
                    "issuer": self.issuer,
                    "jwks_uri": f"{self.issuer}/.well-known/jwks.json",
                    "response_types_supported": ["id_token"],
                    "subject_types_supported": ["public"],
                    "id_token_signing_alg_values_supported": ["RS256"],
                }
                return Response.of(discovery)
        return Response(404)

    def switch(self, call: Call, send: Send) -> Response | None:
        """IAM's Enable, Disable and Get...Info calls."""
        response = send()
        if response is None or not _unknown(response):
            return response
        if call.operation.startswith("Enable"):
            if self.enabled:
                return error(call, 409, "FeatureEnabled", "outbound federation is already enabled")
            self.enabled = True
            return _result(call, IssuerIdentifier=self.issuer)
        if not self.enabled:
            return error(call, 404, "FeatureDisabled", "outbound federation is disabled")
        if call.operation.startswith("Disable"):
            self.enabled = False
            return _result(call)
        return _result(call, IssuerIdentifier=self.issuer, JwtVendingEnabled="true")

    def token(self, call: Call, send: Send, role: str | None) -> Response | None:
        """STS's GetWebIdentityToken, for a function's role."""
        response, form = send(), call.request.form
        if response is None or response.status != 200:
            return response
        if not self.enabled:
            code = "OutboundWebIdentityFederationDisabledException"
            return error(call, 403, code, "outbound identity federation is disabled")
        if role is None or form["SigningAlgorithm"] != "RS256":
            return error(call, 400, message="the harness signs RS256 tokens for functions only")
        audiences, now = _members(form, "Audience"), int(time.time())
        expires = now + int(form.get("DurationSeconds", 300))
        claims = {
            "iss": self.issuer,
            "sub": role,
            "aud": audiences[0] if len(audiences) == 1 else audiences,
            "iat": now,
            "exp": expires,
            "jti": str(uuid.uuid4()),
            "https://sts.amazonaws.com/": {"aws_account": role.split(":")[4]},
        }
        expiration = datetime.fromtimestamp(expires, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return _result(call, WebIdentityToken=self._key.sign(claims), Expiration=expiration)

    @cached_property
    def _key(self) -> Key:
        return Key.rsa()


def ranged(call: Call, send: Send) -> Response | None:
    """S3's GetObject. The emulator ignores `Range` when a version is named."""
    response = send()
    asked = re.fullmatch(r"bytes=(\d+)-(\d+)", call.request.headers.get("range", ""))
    if response is None or response.status != 200 or asked is None:
        return response
    first, size = int(asked[1]), len(response.body)
    part = response.body[first : int(asked[2]) + 1]
    headers = {k: v for k, v in response.headers.items() if not k.startswith("x-amz-checksum")}
    headers["content-range"] = f"bytes {first}-{first + len(part) - 1}/{size}"
    return Response(206, part, headers)


def _unknown(response: Response) -> bool:
    return response.status == 400 and b"InvalidAction" in response.body


def _members(form: dict[str, str], name: str, suffix: str = "") -> list[str]:
    return [v for k, v in form.items() if k.startswith(f"{name}.member.") and k.endswith(suffix)]


def _result(call: Call, **fields: str) -> Response:
    name = call.operation
    inner = "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())
    return xml(200, f"<{name}Response><{name}Result>{inner}</{name}Result></{name}Response>")
