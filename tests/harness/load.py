"""Workloads that ask every API server for tokens, and show them inside and outside all the time."""

import threading
from collections import Counter
from contextlib import suppress
from typing import Self

import jwt
import requests

from fakes.caching_verifier import CachingVerifier
from harness.control_plane import HOUR, ControlPlane
from harness.node import Node
from harness.servers import Vault

IDENTITY = {"web": {"serviceAccount": "default/web", "vault": {}}}


class Load:
    """For an issuer with `IDENTITY`. Leaving the `with` block fails if any token was refused.

    Each key's latest token is checked until an hour has been skipped since, so a replaced key's
    is at every server, at Vault, and at a verifier that keeps the key set as long as it may.
    """

    def __init__(self, cluster: ControlPlane, vault: Vault) -> None:
        self._cluster, self._vault = cluster, vault
        self._url = cluster.stack.url(cluster.issuer)
        self._login = (cluster.stack.status(cluster.issuer) or {})["outputs"]["web"]["vault"]
        self._verifier = CachingVerifier(cluster.cloud.http, self._url, self._login["audience"])
        self._tokens: dict[str, tuple[str, int]] = {}
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._run)
        self.refusals: list[str] = []
        self.checks: Counter[str] = Counter()
        self.outlived: set[str] = set()  # keys whose tokens were taken after they stopped signing

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        assert not self.refusals, self.refusals[:5]

    def _run(self) -> None:
        try:
            while not self._stopping.wait(0.3):
                self._round()
        except Exception as error:
            self.refusals.append(repr(error))

    def _round(self) -> None:
        nodes = [node for node in self._cluster.nodes if node.is_on and node.is_ready()]
        signers = set()
        for node in nodes:
            skipped = self._cluster.skipped
            with suppress(requests.RequestException):
                token = node.token(self._url, self._login["audience"])
                signers.add(key := jwt.get_unverified_header(token)["kid"])
                self._tokens[key] = token, skipped
        for key, (token, skipped) in list(self._tokens.items()):
            verdicts = {node.name: _verdict(node, token) for node in nodes} | self._outside(token)
            if self._cluster.skipped >= skipped + HOUR:
                del self._tokens[key]
                continue
            self.refusals += [f"{who} refused {key}" for who, it in verdicts.items() if it is False]
            self.checks.update(who for who, taken in verdicts.items() if taken)
            if len(signers) == len(nodes) > 1 and key not in signers:
                self.outlived.add(key)

    def _outside(self, token: str) -> dict[str, bool | None]:
        at_vault = self._vault.login(self._login["mount"], self._login["role"], token).ok
        try:
            self._verifier.check(token)
        except jwt.PyJWTError:
            return {"Vault": at_vault, "cache": False}
        return {"Vault": at_vault, "cache": True}


def _verdict(node: Node, token: str) -> bool | None:
    """None if the server is not in service, as a load balancer would know."""
    starts = node.starts
    try:
        if not node.is_ready():
            return None
        return node.accepts(token) or (False if node.starts == starts else None)
    except requests.RequestException:
        return None
