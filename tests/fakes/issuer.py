"""An OIDC issuer that someone else hosts. A test may spoil whatever it serves."""

from __future__ import annotations

from typing import Any

from fakes.server import Request, Response, Server
from harness.tls import Authority
from harness.tokens import Key

DISCOVERY = "/id/.well-known/openid-configuration"
KEYS = "/id/keys"


class Issuer(Server):
    """`pages` holds the replies by path, and `requests` all that was asked."""

    def __init__(self, authority: Authority, key: Key) -> None:
        super().__init__(authority, self._handle)
        self.key, self.name = key, f"{self.url}/id"
        self.requests: list[Request] = []
        self.pages: dict[str, Response] = {}
        self.serve_discovery()
        self.serve_keys(key.jwk)

    def serve_discovery(self, **changes: Any) -> None:
        document = {
            "issuer": self.name,
            "jwks_uri": self.url + KEYS,
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": [self.key.alg],
        }
        self.pages[DISCOVERY] = Response.of(document | changes)

    def serve_keys(self, *keys: dict[str, Any]) -> None:
        self.pages[KEYS] = Response.of({"keys": keys})

    def token(self, audience: str = "sts.amazonaws.com", **claims: Any) -> str:
        """A token of the service account `apps/web`, unless `claims` say otherwise."""
        return self.key.token(self.name, "apps/web", audience, **claims)

    def _handle(self, request: Request) -> Response:
        self.requests.append(request)
        return self.pages.get(request.path, Response(404))
