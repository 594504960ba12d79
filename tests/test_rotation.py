"""Promises 3 and 4: rotation refuses no valid token, and revocation wins."""

import json
from collections import deque
from datetime import UTC, datetime

import jwt
import pytest

from fakes.caching_verifier import CachingVerifier
from fakes.server import Response, Server
from harness.minting import exchange, mint
from harness.stack import condition
from harness.tokens import Key, jwks
from harness.waiting import until

WORKLOAD = "apps/web"


def states(status):
    return {key["kid"]: key["state"] for key in status["keys"]}


def kids(status, state):
    return [kid for kid, found in states(status).items() if found == state]


def moment(status, kid, field):
    found = next(key for key in status["keys"] if key["kid"] == kid).get(field)
    return found and datetime.fromisoformat(found)


def wait_for(moment):
    until(lambda: datetime.now(UTC) >= moment, f"{moment}")


def served(stack, issuer):
    return {key["kid"] for key in stack.served_keys(issuer)}


def kid_of(token):
    return jwt.get_unverified_header(token)["kid"]


def put(stack, issuer, name, body=b""):
    stack.upload(issuer, name, body)
    stack.settle()
    return stack.status(issuer)


def tick(stack, issuer):
    """One scheduled run of `rotate`, and whatever its events set off."""
    stack.invoke("rotate", {"issuer": issuer})
    stack.settle()
    return stack.status(issuer)


def kms_keys(stack, issuer):
    """The state of each KMS key that the issuer's keyring has ever named, by key ID."""
    key = f"state/keyring/{issuer}.json"
    s3, bucket = stack.aws.s3, stack.control_bucket
    arns = {}
    for version in s3.list_object_versions(Bucket=bucket, Prefix=key)["Versions"]:
        body = s3.get_object(Bucket=bucket, Key=key, VersionId=version["VersionId"])["Body"]
        held = json.load(body)["keys"]
        arns |= {each["public"]["kid"]: each["kmsArn"] for each in held if each.get("kmsArn")}
    describe = stack.aws.kms.describe_key
    return {kid: describe(KeyId=arn)["KeyMetadata"]["KeyState"] for kid, arn in arns.items()}


class Minting:
    """A KMS issuer, and a workload of another issuer that may get its tokens."""

    def __init__(self, stack, issuer, keys, ttl="1m", **manifest):
        self.stack, self.issuer, key = stack, issuer, Key.ec()
        upstream = stack.apply({"name": f"{issuer}-up"}, key.jwks)
        rule = {"from": upstream["name"], "when": {"sub": "*:web"}, "subject": "web", "ttl": ttl}
        self.manifest = {
            "name": issuer,
            "cacheFor": "1s",
            "keys": {"source": "kms", "algorithm": "ES256", "publishAhead": "1s"} | keys,
            "mint": {"web": rule | {"audiences": ["vault"]}},
        } | manifest
        self.first_status = stack.apply(self.manifest, ready=False)
        self.credential = key.token(upstream["url"], WORKLOAD, stack.url(issuer))

    def token(self):
        return mint(self.stack, self.issuer, self.credential)

    def answer(self):
        return exchange(self.stack, self.issuer, self.credential)

    def wait_for_standby(self):
        """The status, once a key signs and its successor has been served for `publishAhead`."""

        def has_both(status):
            standby = kids(status, "next")
            return status["ready"] and standby and moment(status, standby[0], "trustedAt")

        status = self.stack.wait(self.issuer, has_both)
        wait_for(moment(status, kids(status, "next")[0], "trustedAt"))
        return status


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
            tick(stack, issuer)
            return len(signers) > 3 and signers[0] not in served(stack, issuer)

        until(step, "three rotations, and the first key to go", timeout=180, interval=0.3)

    status = stack.status(issuer)
    enabled = {kid for kid, state in kms_keys(stack, issuer).items() if state == "Enabled"}
    assert signers[0] not in enabled
    assert {*kids(status, "current"), *kids(status, "next")} <= enabled <= set(states(status))
    stack.destroy(issuer)


def test_a_kms_key_does_not_sign_until_it_is_served(stack, issuer):
    with stack.cloud.proxy.fail(service="public", target=f"/{issuer}/.well-known", status=403):
        minting = Minting(stack, issuer, {})
        (first, *_) = kids(minting.first_status, "next")
        since = moment(minting.first_status, first, "since")
        until(lambda: (datetime.now(UTC) - since).total_seconds() > 2, "twice publishAhead")
        assert not kids(tick(stack, issuer), "current")
        assert minting.answer().status_code == 503
    stack.wait(issuer)
    assert kid_of(minting.token()) in served(stack, issuer)


def test_a_request_rotates_once(stack, issuer):
    before = Minting(stack, issuer, {}).wait_for_standby()
    (old,), (standby,) = kids(before, "current"), kids(before, "next")

    stack.upload(issuer, "rotate/ticket-1")
    after = stack.wait(issuer, lambda status: kids(status, "current") == [standby])
    assert states(after)[old] == "retiring"

    after = stack.wait(issuer, lambda status: kids(status, "next"))
    wait_for(moment(after, kids(after, "next")[0], "trustedAt"))
    assert kids(tick(stack, issuer), "current") == [standby]
    assert served(stack, issuer) == {old, standby, *kids(after, "next")}


def test_revoking_the_signing_key_moves_to_the_standby(stack, issuer):
    minting = Minting(stack, issuer, {})
    before = minting.wait_for_standby()
    (leaked,), (standby,) = kids(before, "current"), kids(before, "next")
    assert kid_of(minting.token()) == leaked

    after = put(stack, issuer, f"revoke/{leaked}")
    assert (states(after)[leaked], states(after)[standby]) == ("revoked", "current")
    assert leaked not in served(stack, issuer)
    assert kms_keys(stack, issuer)[leaked] == "PendingDeletion"
    # mint still has the earlier keyring, and has to notice that its key no longer signs.
    assert kid_of(minting.token()) == standby


def test_revocation_wins_over_overlap_a_bad_manifest_and_a_later_upload(stack, issuer):
    leaked, good = Key.ec(), Key.ec()
    stack.apply({"name": issuer}, leaked.jwks)
    assert states(put(stack, issuer, "keys/cluster", good.jwks))[leaked.kid] == "retiring"

    put(stack, issuer, "manifest.yaml", "version: [")
    put(stack, issuer, f"revoke/{leaked.kid}")
    assert served(stack, issuer) == {good.kid}

    stack.remove(issuer, f"revoke/{leaked.kid}")
    renamed = {"keys": [leaked.jwk | {"kid": "another-name"}, good.jwk]}
    stack.upload(issuer, "keys/node", leaked.public_pem)
    status = put(stack, issuer, "keys/cluster", json.dumps(renamed))
    assert states(status) == {leaked.kid: "revoked", good.kid: "current"}
    assert served(stack, issuer) == {good.kid}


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
    assert moment(tick(stack, issuer), old.kid, "changesAt") == deadline
    assert served(stack, issuer) == {old.kid, new.kid}


def test_an_upload_past_the_key_limit_is_refused(stack, issuer):
    keys = [Key.ec() for _ in range(51)]
    stack.apply({"name": issuer}, jwks(*keys[:50]))
    # A retiring key still counts, so replacing one key would make 51.
    verdict = put(stack, issuer, "keys/cluster", jwks(*keys[1:]))["inputs"]["keys/cluster"]
    assert (verdict["accepted"], verdict["reason"]) == (False, "LimitExceeded")
    assert served(stack, issuer) == {key.kid for key in keys[:50]}


def test_keys_are_fetched_from_a_real_api_server(stack, cluster, issuer):
    source = cluster.key_source()
    stack.connect(issuer, source, kind="key-sources")
    stack.apply({"name": issuer, "keys": {"source": "url"}})
    assert stack.served_keys(issuer) == json.loads(cluster.jwks())["keys"]

    stack.connect(issuer, source | {"token": "expired"}, kind="key-sources")
    assert "401" in condition(tick(stack, issuer), "KeysReady")["message"]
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
        status = tick(stack, issuer)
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
