"""A stateful Tailscale API: trust credentials, the policy file and token exchange.

Where Tailscale's behaviour is not documented, the fake takes the reading that is hardest on a
client: lists are a reduced view, a repeated create makes a duplicate, and sets come back reordered.
"""

from __future__ import annotations

import base64
import copy
import json
import re
import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from fakes import oidc
from fakes.server import RefusedError, Request, Response, Server
from fakes.tailscale_policy import DEFAULT, INITIAL, Policy
from harness.tls import Authority

Json = dict[str, Any]

TAILNET = "T1234CNTRL"
MANAGER_TAGS = ("tag:keywell",)
MANAGER_SCOPES = (
    *("federated_keys", "policy_file", "devices:posture_attributes"),
    *("auth_keys", "devices:core", "devices:routes", "dns", "services"),
)

_SCOPES = {
    *("all", "account_settings", "api_access_tokens", "auth_keys", "device_invites", "dns"),
    *("devices:core", "devices:posture_attributes", "devices:routes", "feature_settings"),
    *("federated_keys", "log_streaming", "logs:configuration", "logs:network", "oauth_apps"),
    *("networking_settings", "oauth_keys", "policy_file", "services", "users", "webhooks"),
}
_SCOPE_OF_KIND = {"federated": "federated_keys", "client": "oauth_keys"}
_LISTED = ("id", "keyType", "created", "description", "scopes", "userId")
_FORBIDDEN = "calling actor does not have enough permissions to perform this function"


@dataclass(frozen=True)
class _Actor:
    """What an access token may do."""

    credential: str
    scopes: tuple[str, ...]
    tags: tuple[str, ...]
    expires: float = float("inf")

    def has(self, scope: str) -> bool:
        enough = {scope, scope.removesuffix(":read"), "all"}
        if scope.endswith(":read"):
            enough.add("all:read")
        return not enough.isdisjoint(self.scopes)

    def require(self, scope: str) -> None:
        if not self.has(scope):
            raise RefusedError(403, _FORBIDDEN)

    def sees(self, kind: str) -> bool:
        return self.has(f"{_SCOPE_OF_KIND[kind]}:read")


_ADMIN = _Actor("admin", ("all",), ())


class Tailscale(Server):
    """The public methods are what a tailnet's administrator can do in the console."""

    def __init__(self, authority: Authority) -> None:
        super().__init__(authority, self._handle)
        self.refusals: list[str] = []
        # By user. The policy's tests run at each write, and can come to fail with no edit to it.
        self.failing_tests: dict[str, list[str]] = {}
        self._context = authority.client_context()
        self._lock = threading.RLock()
        self._policy = Policy.parse(INITIAL)
        self._keys: dict[str, Json] = {}
        self._secrets: dict[str, str] = {}
        self._tokens: dict[str, _Actor] = {}

    def connection(
        self,
        edit_policy: bool = True,
        scopes: Iterable[str] = MANAGER_SCOPES,
        tags: Iterable[str] = MANAGER_TAGS,
    ) -> Json:
        """Makes an OAuth client and returns keywell's connection JSON for it."""
        with self._lock:
            client = self._store({"keyType": "client", "scopes": list(scopes), "tags": list(tags)})
            secret = self._secrets[client["id"]] = f"tskey-client-{secrets.token_hex(16)}"
        return self._connection(client, edit_policy) | {"clientSecret": secret}

    def secretless_connection(self, issuer: str, subject: str, edit_policy: bool = True) -> Json:
        """Makes a managing federated identity and returns keywell's connection JSON for it."""
        identity = self.create_identity(
            issuer=issuer, subject=subject, scopes=list(MANAGER_SCOPES), tags=list(MANAGER_TAGS)
        )
        return self._connection(identity, edit_policy)

    def identities(self, issuer: str | None = None) -> list[Json]:
        """The live federated identities, oldest first."""
        with self._lock:
            live = [key for key in self._live() if key["keyType"] == "federated"]
            return copy.deepcopy([key for key in live if issuer in (None, key["issuer"])])

    def create_identity(self, **fields: Any) -> Json:
        with self._lock:
            return copy.deepcopy(self._store(self._checked_identity(_ADMIN, fields)))

    def update_identity(self, key_id: str, **fields: Any) -> None:
        with self._lock:
            self._replace(_ADMIN, key_id, self._keys[key_id] | fields)

    def delete_identity(self, key_id: str) -> None:
        """Deletes a federated identity or an OAuth client. The record stays, marked invalid."""
        with self._lock:
            self._keys[key_id].setdefault("revoked", _now())
            self._keys[key_id]["invalid"] = True

    @property
    def policy(self) -> str:
        return self._policy.text

    @policy.setter
    def policy(self, text: str) -> None:
        self._policy = Policy.parse(text)

    @property
    def tag_owners(self) -> dict[str, list[str]]:
        return self._policy.tag_owners

    def exchange(self, client_id: str, token: str) -> Response:
        """Trades a workload's token for an access token. `refusals` says why a 403 was given."""
        if not re.fullmatch(r"\w+-\w+", client_id):
            return Response(400, b"invalid request\n", {"content-type": "text/plain"})
        if not token:
            return RefusedError(400, "request must include a jwt").response
        identity = self._keys.get(client_id, {})
        if identity.get("keyType") != "federated" or identity.get("invalid"):
            return RefusedError(401, "federated identity invalid").response
        try:
            claims = oidc.verify(token, identity["issuer"], identity["audience"], self._context)
            _check_claims(claims, {"sub": identity["subject"], **identity["customClaimRules"]})
        except oidc.UntrustedError as reason:
            self.refusals.append(f"{client_id}: {reason}")
            return RefusedError(403, "Unauthorized").response
        return self._grant(client_id, identity["scopes"], identity.get("tags", []))

    def _connection(self, credential: Json, edit_policy: bool) -> Json:
        return {
            "party": "tailscale",
            "url": self.url,
            "caPem": self.authority.pem,
            "clientId": credential["id"],
            "editPolicy": edit_policy,
        }

    def _handle(self, request: Request) -> Response:
        try:
            if (request.method, request.path) == ("POST", "/api/v2/oauth/token-exchange"):
                # Outside the lock: it fetches from the issuer.
                form = request.form
                response = self.exchange(form.get("client_id", ""), form.get("jwt", ""))
            else:
                with self._lock:
                    response = self._route(request)
        except RefusedError as refusal:
            response = refusal.response
        response.headers["x-tailscale-request-id"] = secrets.token_hex(8)
        return response

    def _route(self, request: Request) -> Response:
        if (request.method, request.path) == ("POST", "/api/v2/oauth/token"):
            return self._client_credentials(request)
        route = re.fullmatch(r"/api/v2/tailnet/([^/]+)/(.+)", request.path)
        if route is None:
            return Response(404, b"404 page not found\n", {"content-type": "text/plain"})
        actor = self._authenticate(request)
        if route[1] not in ("-", TAILNET):
            raise RefusedError(404, f'tailnet "{route[1]}" not found')
        match request.method, route[2].split("/"):
            case "GET", ["keys"]:
                return self._list(actor, everything=request.query.get("all") == "true")
            case "POST", ["keys"]:
                return self._create(actor, _json_body(request))
            case "GET", ["keys", key_id]:
                return Response.of(self._find(actor, key_id, "not found"))
            case "PUT", ["keys", key_id]:
                return Response.of(self._replace(actor, key_id, _json_body(request)))
            case "DELETE", ["keys", key_id]:
                actor.require(_SCOPE_OF_KIND[self._find(actor, key_id, "key not found")["keyType"]])
                self.delete_identity(key_id)
                return Response.of(None)
            case "GET", ["acl"]:
                actor.require("policy_file:read")
                return self._read_policy(request)
            case "POST", ["acl"]:
                actor.require("policy_file")
                return self._write_policy(request)
            case "POST", ["acl", "validate"]:
                actor.require("policy_file:read")
                return self._validate_policy(request)
        raise RefusedError(404, "not found")

    def _client_credentials(self, request: Request) -> Response:
        form = request.form
        if form.get("grant_type", "client_credentials") != "client_credentials":
            raise RefusedError(400, "unsupported grant type")
        client_id, secret = _basic(request) or (form.get("client_id"), form.get("client_secret"))
        client = self._keys.get(client_id or "")
        if not client or not secret or client.get("invalid"):
            raise RefusedError(401, "API token invalid")
        if self._secrets.get(client["id"]) != secret:
            raise RefusedError(401, "API token invalid")
        held = _Actor(client["id"], tuple(client["scopes"]), tuple(client["tags"]))
        scopes = form.get("scope", "").split() or client["scopes"]
        if wider := [scope for scope in scopes if not held.has(scope)]:
            raise RefusedError(403, f"OAuth client cannot grant scopes {json.dumps(wider)}")
        tags = form.get("tags", "").split() or client["tags"]
        if tags != client["tags"]:
            self._check_tags(held, tags)
        return self._grant(client["id"], scopes, tags)

    def _grant(self, credential: str, scopes: list[str], tags: list[str]) -> Response:
        token = f"tskey-api-{secrets.token_hex(16)}"
        self._tokens[token] = _Actor(credential, tuple(scopes), tuple(tags), time.time() + 3600)
        reply = {"access_token": token, "token_type": "Bearer", "expires_in": 3600}
        reply["scope"] = " ".join(scopes)
        if tags:
            reply["tags"] = " ".join(tags)
        return Response.of(reply)

    def _authenticate(self, request: Request) -> _Actor:
        basic = _basic(request)
        bearer = request.headers.get("authorization", "").partition("Bearer ")[2]
        actor = self._tokens.get(basic[0] if basic else bearer)
        if not actor or actor.expires < time.time() or self._keys[actor.credential].get("invalid"):
            raise RefusedError(401, "API token invalid")
        return actor

    def _live(self) -> list[Json]:
        return [key for key in self._keys.values() if not key.get("invalid")]

    def _list(self, actor: _Actor, everything: bool) -> Response:
        kinds = {kind for kind in _SCOPE_OF_KIND if actor.sees(kind)}
        if not kinds and not actor.has("auth_keys:read"):
            raise RefusedError(403, _FORBIDDEN)
        if not everything:
            kinds &= {self._keys[actor.credential]["keyType"]}
        keys = [key for key in self._live() if key["keyType"] in kinds]
        return Response.of({"keys": [{f: key[f] for f in _LISTED if f in key} for key in keys]})

    def _find(self, actor: _Actor, key_id: str, unknown: str) -> Json:
        key = self._keys.get(key_id)
        if key is None:
            raise RefusedError(404, unknown)
        if not actor.sees(key["keyType"]) and key_id != actor.credential:
            raise RefusedError(404, "not found")
        return key

    def _create(self, actor: _Actor, body: Json) -> Response:
        if body.get("keyType") != "federated":
            raise RefusedError(400, "exactly one capability scope must be populated")
        if not actor.sees("federated"):
            raise RefusedError(404, "not found")
        return Response.of(self._store(self._checked_identity(actor, body)))

    def _store(self, fields: Json) -> Json:
        key_id = f"{TAILNET}-k{secrets.token_hex(6)}CNTRL"
        if fields["keyType"] == "federated":
            fields.setdefault("audience", f"api.tailscale.com/{key_id}")
        self._keys[key_id] = {"id": key_id, "created": _now(), "userId": "", **fields}
        return self._keys[key_id]

    def _replace(self, actor: _Actor, key_id: str, body: Json) -> Json:
        old = self._find(actor, key_id, "not found")
        if old.get("invalid") or old["keyType"] != "federated":
            raise RefusedError(404, "not found")
        kept = {name: old[name] for name in ("id", "created", "userId", "audience")}
        self._keys[key_id] = kept | self._checked_identity(actor, body) | {"updated": _now()}
        return self._keys[key_id]

    def _checked_identity(self, actor: _Actor, body: Json) -> Json:
        actor.require("federated_keys")
        description = body.get("description") or ""
        scopes, tags = body.get("scopes") or [], body.get("tags") or []
        rules = body.get("customClaimRules") or {}
        if not re.fullmatch(r"[A-Za-z0-9_ -]*", description):
            raise RefusedError(400, "keys: description had invalid characters")
        _check_scopes(actor, scopes, tags)
        self._check_tags(actor, tags)
        issuer = urlsplit(body.get("issuer") or "")
        if issuer.scheme != "https" or not issuer.hostname:
            raise RefusedError(400, "federated identities must have an issuer defined")
        if not body.get("subject"):
            raise RefusedError(400, "federated identities must have a subject defined")
        for claim in {"iss", "sub", "aud"} & rules.keys():
            raise RefusedError(400, f'cannot use "{claim}" as a custom claim rule')
        optional = {
            "description": description[:50],
            "tags": sorted(tags, reverse=True),
            "audience": body.get("audience"),
        }
        return {
            "keyType": "federated",
            "scopes": sorted(scopes, reverse=True),
            "issuer": body["issuer"],
            "subject": body["subject"],
            "customClaimRules": dict(rules),
            **{name: value for name, value in optional.items() if value},
        }

    def _check_tags(self, actor: _Actor, tags: list[str]) -> None:
        def permitted(tag: str) -> bool:
            if tag not in self.tag_owners:
                return False
            if "all" in actor.scopes and not actor.tags:
                return True
            return set(tags) == set(actor.tags) or bool({*self.tag_owners[tag]} & {*actor.tags})

        if refused := " ".join(tag for tag in tags if not permitted(tag)):
            raise RefusedError(400, f"requested tags [{refused}] are invalid or not permitted")

    def _read_policy(self, request: Request) -> Response:
        policy = self._policy
        if request.query.get("details") == "true":
            acl = base64.b64encode(policy.text.encode()).decode()
            response = Response.of({"acl": acl, "warnings": None, "errors": None})
        elif request.headers.get("accept") == "application/json":
            response = Response.of(policy.value)
        else:
            response = Response(200, policy.text.encode(), {"content-type": "application/hujson"})
        response.headers["etag"] = policy.etag
        return response

    def _write_policy(self, request: Request) -> Response:
        matching = {None, self._policy.etag}
        if self.policy == DEFAULT:
            matching.add('"ts-default"')
        if request.headers.get("if-match") not in matching:
            raise RefusedError(412, "precondition failed, invalid old hash")
        text = request.body.decode() or DEFAULT
        if objection := self._objection(text):
            return Response.of(objection, 400)
        self.policy = text
        return self._read_policy(request)

    def _validate_policy(self, request: Request) -> Response:
        if not request.body:
            raise RefusedError(400, "empty request")
        text = request.body.decode()
        return Response.of(self._objection(self.policy if text.lstrip()[:1] == "[" else text))

    def _objection(self, policy: str) -> Json:
        """Empty if the policy would be accepted."""
        try:
            Policy.parse(policy)
        except ValueError as error:
            return {"message": str(error)}
        data = [{"user": user, "errors": errors} for user, errors in self.failing_tests.items()]
        return {"message": "test(s) failed", "data": data} if data else {}


def _check_scopes(actor: _Actor, scopes: list[str], tags: list[str]) -> None:
    if not scopes:
        raise RefusedError(400, "scopes cannot be empty")
    if unknown := [scope for scope in scopes if scope.removesuffix(":read") not in _SCOPES]:
        raise RefusedError(400, f"invalid scopes: {json.dumps(unknown)}")
    if lacking := [scope for scope in scopes if not actor.has(scope)]:
        raise RefusedError(403, f"actor cannot set scopes: [{' '.join(lacking)}]")
    if not tags and {"devices:core", "auth_keys"} & set(scopes):
        raise RefusedError(400, "credentials with these scopes must specify one or more tags")


def _check_claims(claims: Json, rules: dict[str, str]) -> None:
    for path, pattern in rules.items():
        value: Any = claims
        for quoted, bare in re.findall(r'"([^"]*)"|([^."]+)', path):
            value = value.get(quoted or bare) if isinstance(value, dict) else None
        if value is None:
            raise oidc.UntrustedError(f"the claim {path} is absent")
        text = value if isinstance(value, str) else json.dumps(value)
        if not re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL):
            raise oidc.UntrustedError(f"the claim {path} is {text!r}, not {pattern!r}")


def _basic(request: Request) -> tuple[str, str] | None:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme != "Basic":
        return None
    user, _, password = base64.b64decode(encoded).decode().partition(":")
    return user, password


def _json_body(request: Request) -> Json:
    try:
        body = request.json()
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise RefusedError(400, "invalid JSON in request body")
    return body


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
