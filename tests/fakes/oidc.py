"""Verifies a token as a relying party does: through the issuer's published documents."""

from __future__ import annotations

import json
import ssl
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import jwt

ALGORITHMS = ["RS256", "RS384", "RS512", "ES256", "ES384", "ES512"]


class UntrustedError(Exception):
    """Why a token is not accepted."""


def verify(token: str, issuer: str, audience: str, context: ssl.SSLContext) -> dict[str, Any]:
    """Returns the claims. Nothing is cached: each call fetches discovery and the key set."""
    discovery = _fetch(f"{issuer}/.well-known/openid-configuration", context)
    if discovery.get("issuer") != issuer:
        raise UntrustedError(f"discovery names the issuer {discovery.get('issuer')!r}")
    keys = _fetch(discovery.get("jwks_uri", ""), context).get("keys", [])
    try:
        kid = jwt.get_unverified_header(token).get("kid")
        key = next((key for key in keys if key.get("kid") == kid), None)
        if key is None:
            raise UntrustedError(f"the key {kid!r} is not published")
        return jwt.decode(
            token,
            jwt.PyJWK(key),
            algorithms=ALGORITHMS,
            issuer=issuer,
            audience=audience,
            leeway=5,
            options={"require": ["exp", "iss", "aud", "sub"]},
        )
    except jwt.PyJWTError as error:
        raise UntrustedError(str(error)) from error


def _fetch(url: str, context: ssl.SSLContext) -> dict[str, Any]:
    parts = urlsplit(url)
    if parts.scheme != "https" or parts.hostname not in ("127.0.0.1", "localhost"):
        raise UntrustedError(f"{url!r} is not https on loopback")
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPSHandler(context=context))
    try:
        with opener.open(url, timeout=30) as reply:
            if reply.status != 200:
                raise UntrustedError(f"{url} answers {reply.status}")
            document: dict[str, Any] = json.load(reply)
    except (OSError, ValueError) as error:
        raise UntrustedError(f"cannot fetch {url}: {error}") from error
    return document
