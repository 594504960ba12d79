"""Promises 3 and 4: rotation refuses no valid token, and revocation wins."""

import json
from collections import deque
from datetime import UTC, datetime

import jwt
import pytest

from fakes.caching_verifier import CachingVerifier
from fakes.server import Response, Server
from harness.minting import Minting, kid_of, kids, moment, states
from harness.stack import condition
from harness.tokens import Key, jwks
from harness.waiting import until

WORKLOAD = "apps/web"


def served(stack, issuer):
    return {key["kid"] for key in stack.served_keys(issuer)}


def put(stack, issuer, name, body=b""):
    stack.upload(issuer, name, body)
    stack.settle()
    return stack.status(issuer)


def test_a_cluster_changes_its_signing_key_with_no_refusal(stack, cluster, issuer):
    """The runbook in docs/keys.md, on a real API server."""
    old, new = cluster.key, Key.rsa()
    stack.apply({"name": issuer, "cacheFor": "3s", "keys": {"retain": "2s"}}, ready=False)

    def push(*arguments, **options):
        stack.cli("keys", "push", issuer, *arguments, env=cluster.env, **options)

    push("--context", cluster.context)
    with CachingVerifier(stack.cloud.http, stack.url(issuer), "app") as verifier:
        verifier.hold(early := cluster.token(WORKLOAD, "app"))

        push("--keys", "-", "--source", "next", "--wait", stdin=new.public_pem.decode())
        # A restart takes longer than the cache lasts, and would hide a wait that was too short.
        verifier.hold(new.token(stack.url(issuer), WORKLOAD, "app"))

        cluster.restart(new, accept=[old])
        verifier.hold(fresh := cluster.token(WORKLOAD, "app"))
        assert (kid_of(early), kid_of(fresh)) == (old.kid, new.kid)
        push("--context", cluster.context)
        stack.cli("keys", "retire", issuer, "next", "--yes")
        assert states(stack.status(issuer)) == {old.kid: "current", new.kid: "current"}

        cluster.restart(new)
        verifier.release(early)
        push("--context", cluster.context)
        stack.wait(issuer, lambda status: states(status) == {new.kid: "current"})
    assert served(stack, issuer) == {new.kid}


def test_the_strict_verifier_refuses_a_key_that_signs_too_soon(stack, issuer, key):
    stack.apply({"name": issuer, "cacheFor": "1h"}, key.jwks)
    verifier, new = CachingVerifier(stack.cloud.http, stack.url(issuer), "app"), Key.ec()
    verifier.check(key.token(stack.url(issuer), WORKLOAD, "app"))
    put(stack, issuer, "keys/next", new.jwks)
    with pytest.raises(jwt.InvalidKeyError):
        verifier.check(new.token(stack.url(issuer), WORKLOAD, "app"))


def test_three_kms_rotations_refuse_no_token(stack, vault, issuer):
    timing = {"algorithm": "RS256", "rotateEvery": "3s", "publishAhead": "2s", "retain": "6s"}
    identities = {"web": {"subject": "web", "vault": {"policies": ["default"]}}}
    minting = Minting(stack, issuer, timing, ttl="6s", cacheFor="2s", identities=identities)
    role = stack.wait(issuer)["outputs"]["web"]["vault"]
    signers = []

    with CachingVerifier(stack.cloud.http, stack.url(issuer), "vault") as verifier:

        def step():
            verifier.hold(token := minting.token())
            login = vault.login(role["mount"], role["role"], token)
            assert login.ok, login.text
            if kid_of(token) not in signers:
                signers.append(kid_of(token))
            stack.tick(issuer)
            return len(signers) > 3 and signers[0] not in served(stack, issuer)

        until(step, "three rotations, and the first key to go", timeout=180, interval=0.3)

    status = stack.status(issuer)
    enabled = {kid for kid, state in minting.kms_states().items() if state == "Enabled"}
    assert signers[0] not in enabled
    assert {*kids(status, "current"), *kids(status, "next")} <= enabled <= set(states(status))
    stack.destroy(issuer)


def test_a_kms_key_does_not_sign_until_it_is_served(stack, issuer):
    with stack.cloud.proxy.fail(service="public", target=f"/{issuer}/.well-known", status=403):
        minting = Minting(stack, issuer, {})
        (first, *_) = kids(minting.first_status, "next")
        since = moment(minting.first_status, first, "since")
        until(lambda: (datetime.now(UTC) - since).total_seconds() > 2, "twice publishAhead")
        assert not kids(stack.tick(issuer), "current")
        assert minting.answer().status_code == 503
    stack.wait(issuer)
    assert kid_of(minting.token()) in served(stack, issuer)


def test_revoking_the_signing_key_moves_to_the_standby(stack, issuer):
    minting = Minting(stack, issuer, {})
    before = minting.wait_for_standby()
    (leaked,), (standby,) = kids(before, "current"), kids(before, "next")
    assert kid_of(minting.token()) == leaked

    after = put(stack, issuer, f"revoke/{leaked}")
    assert (states(after)[leaked], states(after)[standby]) == ("revoked", "current")
    assert leaked not in served(stack, issuer)
    assert minting.kms_states()[leaked] == "PendingDeletion"
    # mint still has the earlier keyring, and has to notice that its key no longer signs.
    assert kid_of(minting.token()) == standby


def test_revoking_the_only_key_empties_the_key_set(stack, issuer, key):
    stack.apply({"name": issuer}, key.jwks)
    status = put(stack, issuer, f"revoke/{key.kid}")
    assert stack.served_keys(issuer) == []
    assert condition(status, "KeysReady")["reason"] == "NoKeys"


def test_a_key_retires_only_when_no_source_has_it(stack, issuer):
    old, new = Key.ec(), Key.ec()
    stack.apply({"name": issuer, "keys": {"retain": "2s"}}, old.jwks)
    put(stack, issuer, "keys/node-2", old.public_pem)
    status = put(stack, issuer, "keys/cluster", new.jwks)
    assert states(status) == {old.kid: "current", new.kid: "current"}

    stack.remove(issuer, "keys/node-2")
    status = stack.wait(issuer, lambda status: states(status)[old.kid] == "retiring")
    deadline = moment(status, old.kid, "changesAt")
    assert (deadline - moment(status, old.kid, "since")).total_seconds() >= 2

    stack.wait(issuer, lambda status: old.kid not in states(status))
    assert datetime.now(UTC) >= deadline
    assert served(stack, issuer) == {new.kid}


def test_a_shorter_retain_does_not_cut_a_deadline(stack, issuer):
    old, new = Key.ec(), Key.ec()
    stack.apply({"name": issuer}, old.jwks)
    deadline = moment(put(stack, issuer, "keys/cluster", new.jwks), old.kid, "changesAt")
    stack.apply({"name": issuer, "keys": {"retain": "0s"}})
    assert moment(stack.tick(issuer), old.kid, "changesAt") == deadline
    assert served(stack, issuer) == {old.kid, new.kid}


def test_keys_are_fetched_from_a_real_api_server(stack, cluster, issuer):
    source = cluster.key_source()
    stack.connect(issuer, source, kind="key-sources")
    stack.apply({"name": issuer, "keys": {"source": "url"}})
    assert stack.served_keys(issuer) == json.loads(cluster.jwks())["keys"]

    stack.connect(issuer, source | {"token": "expired"}, kind="key-sources")
    assert "401" in condition(stack.tick(issuer), "KeysReady")["message"]
    assert served(stack, issuer) == {cluster.key.kid}


def test_a_url_source_keeps_its_keys_through_flapping_and_failure(stack, issuer):
    first, second = Key.ec(), Key.ec()
    backends = deque([Response(200, first.jwks)])

    def balance(_):
        backends.rotate()
        return backends[0]

    def fetch(*replies):
        backends.clear()
        backends.extend(replies)
        status = stack.tick(issuer)
        assert states(status) == {first.kid: "current", second.kid: "current"}
        assert served(stack, issuer) == {first.kid, second.kid}
        return status

    with Server(stack.cloud.authority, balance) as balancer:
        source = {"url": balancer.url, "token": "secret", "caPem": stack.cloud.authority.pem}
        stack.connect(issuer, source, kind="key-sources")
        stack.apply({"name": issuer, "keys": {"source": "url"}})

        both = [Response(200, key.jwks) for key in (first, second)]
        assert fetch(*both)["generation"] == fetch(*reversed(both))["generation"]

        replies = [*map(Response, (401, 403, 406)), Response(200, jwks())]
        failures = [condition(fetch(reply), "KeysReady") for reply in replies]
        assert {failure["status"] for failure in failures} == {"False"}
        assert len({failure["hint"] for failure in failures}) == len(replies)
        assert fetch(*both)["ready"]
    stack.destroy(issuer)
