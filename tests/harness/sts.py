"""What STS checks of a token before it reads the role's trust policy. The emulator does not."""

import math
import time
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlsplit

import jwt
import requests

from fakes.oidc import ALGORITHMS
from fakes.server import Response
from harness.aws import Clients, error_code
from harness.cloud import Cloud
from harness.proxy_calls import Call
from harness.proxy_faults import Fault, Send, error

# STS says this both of a key that is not published and of documents that it cannot fetch.
NO_KEY = (
    "Couldn't retrieve verification key from your identity provider,  please reference "
    "AssumeRoleWithWebIdentity documentation for requirements"
)


def verifying_sts(cloud: Cloud, cache: float = 0) -> AbstractContextManager[Fault]:
    """For a while STS verifies the tokens that reach it through the proxy, as the CLI's do.

    It keeps a key for `cache` seconds after it last fetched it. An unknown key makes it fetch.
    """
    return cloud.proxy.inject("", _Verifier(cloud, cache), operation="AssumeRoleWithWebIdentity")


class _Verifier:
    def __init__(self, cloud: Cloud, cache: float) -> None:
        self._cloud, self._cache = cloud, cache
        self._keys: dict[tuple[str, str], tuple[float, jwt.PyJWK]] = {}

    def __call__(self, call: Call, send: Send) -> Response | None:
        try:
            self._verify(call.request.form["WebIdentityToken"], call.target.split(":")[4])
        except jwt.ExpiredSignatureError:
            return error(call, 400, "ExpiredTokenException", "Token expired")
        except jwt.InvalidSignatureError:
            return error(call, 400, "InvalidIdentityToken", "Token signature invalid")
        except jwt.PyJWTError as refusal:
            return error(call, 400, "InvalidIdentityToken", str(refusal))
        return send()

    def _verify(self, token: str, account: str) -> None:
        issuer = str(jwt.decode(token, options={"verify_signature": False}).get("iss"))
        root = Clients(self._cloud.aws.endpoint, {"AccessKeyId": account, "SecretAccessKey": "x"})
        arn = f"arn:aws:iam::{account}:oidc-provider/{issuer.removeprefix('https://')}"
        if error_code(root.iam.get_open_id_connect_provider, OpenIDConnectProviderArn=arn):
            raise jwt.PyJWTError(f"No OpenIDConnect provider found in your account for {issuer}")
        key = self._key(issuer, str(jwt.get_unverified_header(token).get("kid")))
        jwt.decode(token, key, ALGORITHMS, {"verify_aud": False, "require": ["exp"]}, leeway=5)

    def _key(self, issuer: str, kid: str) -> jwt.PyJWK:
        fetched, key = self._keys.get((issuer, kid), (-math.inf, None))
        if key and time.monotonic() - fetched < self._cache:
            return key
        try:
            discovery = self._fetch(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            keys = self._fetch(discovery["jwks_uri"])["keys"]
            served = {(discovery["issuer"], each["kid"]): jwt.PyJWK(each) for each in keys}
            self._keys |= {name: (time.monotonic(), each) for name, each in served.items()}
            return served[issuer, kid]
        except (KeyError, requests.RequestException):
            raise jwt.PyJWTError(NO_KEY) from None

    def _fetch(self, url: str) -> Any:
        parts = urlsplit(url)
        if parts.scheme != "https" or parts.hostname not in ("127.0.0.1", "localhost"):
            raise requests.ConnectionError(f"{url} is not https on loopback")
        reply = self._cloud.http.get(url, timeout=30, allow_redirects=False)
        reply.raise_for_status()
        return reply.json()
