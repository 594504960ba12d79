"""The least forgiving relying party that still obeys `Cache-Control`."""

import threading
import time
from typing import Self

import jwt
import requests


class CachingVerifier:
    """Checks each token it was given, over and over until the token expires.

    It keeps a key set for its whole `max-age`, and an unknown key ID does not make it fetch early.
    Leaving the `with` block fails the test if any check failed.
    """

    def __init__(self, http: requests.Session, issuer: str, audience: str) -> None:
        self._http, self._issuer, self._audience = http, issuer, audience
        self._keys: dict[str, jwt.PyJWK] = {}
        self._fresh_until = 0.0
        self._tokens: list[str] = []
        self._errors: list[Exception] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        if self._errors:
            raise AssertionError(f"a valid token was refused: {self._errors[0]!r}")

    def hold(self, token: str) -> None:
        """Check a token now, and keep checking it."""
        self.check(token)
        self._tokens.append(token)

    def release(self, token: str) -> None:
        """Stop checking a token, as if it had expired."""
        with self._lock:
            self._tokens.remove(token)

    def check(self, token: str) -> None:
        """Raise if the token is refused while it has not expired."""
        with self._lock:
            self._check(token)

    def _run(self) -> None:
        while not self._errors and not self._stopped.wait(0.1):
            try:
                with self._lock:
                    for token in list(self._tokens):
                        self._check(token)
            except (jwt.PyJWTError, requests.RequestException) as error:
                self._errors.append(error)

    def _check(self, token: str) -> None:
        if time.monotonic() >= self._fresh_until:
            self._fetch()
        # Read after the fetch, so that a slow fetch cannot make an expired token count.
        if jwt.decode(token, options={"verify_signature": False})["exp"] <= time.time():
            return
        kid = jwt.get_unverified_header(token)["kid"]
        if kid not in self._keys:
            raise jwt.InvalidKeyError(f"{kid} is not among {sorted(self._keys)}")
        jwt.decode(
            token,
            self._keys[kid],
            issuer=self._issuer,
            audience=self._audience,
            options={"verify_exp": False},
        )

    def _fetch(self) -> None:
        discovery = self._http.get(f"{self._issuer}/.well-known/openid-configuration", timeout=60)
        # RFC 9111 counts a reply's age from when it was asked for.
        asked_at = time.monotonic()
        reply = self._http.get(discovery.json()["jwks_uri"], timeout=60)
        self._keys = {key["kid"]: jwt.PyJWK(key) for key in reply.json()["keys"]}
        self._fresh_until = asked_at + int(reply.headers["Cache-Control"].split("max-age=")[1])
