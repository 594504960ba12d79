"""Services that are down, slow, throttled or not yet consistent."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from fakes.server import Response
from harness.stack import condition
from harness.tokens import Key, jwks
from harness.waiting import until
from safety.world import (
    PARTIES,
    QUICK_KMS,
    READ_S3,
    complaints,
    identity,
    key_states,
    manifest,
    writes,
)


def test_with_tailscale_down_everything_else_goes_on(world, issuer, key):
    stack, leaked, neighbour, other_key = world.stack, Key.ec(), f"x{issuer}", Key.ec()
    with world.proxy.fail(service="tailscale") as down:
        plan = manifest(issuer, {"web": identity(*PARTIES)})
        status = stack.apply(plan, jwks(key, leaked), ready=False)
        assert condition(status, "Registered")["reason"] == "Unavailable"
        assert "tailscale" in complaints(status)
        assert world.accepting(issuer, key) == {"aws", "vault", "grafana"}

        stack.apply(manifest(neighbour, {"web": identity("aws")}), other_key.jwks)
        assert world.accepting(neighbour, other_key) == {"aws"}

        stack.upload(issuer, f"revoke/{leaked.kid}")
        stack.settle()
        assert world.served(issuer) == {key.kid}
    assert down.hits

    stack.sweep(issuer)
    assert world.accepting(issuer, key) == set(PARTIES)


def test_a_party_that_never_answers_holds_up_nothing_and_times_out(world, issuer, key):
    leaked, stack = Key.ec(), world.stack
    stack.apply(manifest(issuer), jwks(key, leaked))
    with world.proxy.hold(service="tailscale", times=None) as hung:
        world.upload_manifest(manifest(issuer, {"web": identity("tailscale", "aws")}))
        hung.wait()
        stack.upload(issuer, f"revoke/{leaked.kid}")
        until(lambda: world.served(issuer) == {key.kid}, "the revocation")
        until(lambda: "no answer in time" in complaints(world.status(issuer)), "the timeout")
        assert world.accepting(issuer, key) == {"aws"}
    stack.wait(issuer)


def test_one_broken_identity_blocks_no_other(world, issuer, key):
    broken = identity(
        tailscale={"scopes": ["users"]},
        aws={"adopt": "no-such-role"},
        vault={"connection": "nowhere"},
    )
    plan = manifest(issuer, {"a-broken": broken, "web": identity(*PARTIES)})
    status = world.stack.apply(plan, key.jwks, ready=False)
    assert world.accepting(issuer, key) == set(PARTIES)
    for cause in ("users", "no-such-role", "nowhere"):
        assert cause in complaints(status)


def test_a_party_that_cannot_be_read_is_neither_filled_nor_emptied(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity(*PARTIES)}), key.jwks)
    before, outputs = world.inventory(issuer), world.status(issuer)["outputs"]

    def is_party_read(call):
        return call.service in ("iam", *PARTIES) and not call.write and "oauth" not in call.target

    for status in (403, 404):
        unreadable = world.proxy.fail(status, "AccessDenied", where=is_party_read)
        with unreadable, world.proxy.record() as calls:
            world.stack.sweep(issuer)
        assert writes(call for call in calls if call.service != "s3") == []
        assert not world.status(issuer)["ready"]
        assert (world.inventory(issuer), world.status(issuer)["outputs"]) == (before, outputs)


def test_an_endless_reply_is_cut_off(world, issuer, key):
    huge = Response(200, b'{"keys": [' + b" " * (32 << 20) + b"]}")
    with world.proxy.answer(huge, operation="GET /tailnet/-/keys"):
        plan = manifest(issuer, {"web": identity("tailscale")})
        status = world.stack.apply(plan, key.jwks, ready=False)
    assert "larger than" in complaints(status)
    assert world.identities(issuer) == []


def test_trust_waits_for_the_documents_but_its_removal_does_not(world, issuer, key):
    gone, wide = identity("tailscale", "aws", "vault", account="apps/gone"), ["dns", "services"]
    web = identity(tailscale={"scopes": wide})
    world.stack.apply(manifest(issuer, {"web": web, "gone": gone}), key.jwks)

    # Only register is refused, so it cannot lean on what publish saw.
    with world.proxy.fail(403, service="public", function="register"):
        new = gone | {"serviceAccount": "apps/new"}
        narrowed = {"web": identity(tailscale={"scopes": ["dns"]}), "new": new}
        status = world.stack.apply(manifest(issuer, narrowed), ready=False)

    trust = world.trust(issuer)
    assert [found["scopes"] for found in trust["tailscale"]] == [["dns"]]
    assert "roles" not in trust
    assert not trust.get("vault", {}).get("roles")
    assert "403" in complaints(status)

    world.stack.sweep(issuer)
    assert world.accepting(issuer, key, "new", "apps/new") == {"tailscale", "aws", "vault"}


def test_every_service_may_throttle_every_other_call(world, issuer):
    seen = Counter()

    def every_other(call):
        seen[call.operation, call.target] += 1
        return call.function is not None and seen[call.operation, call.target] % 2 == 1

    def outside_control(call):
        return world.stack.control_bucket not in call.target and every_other(call)

    before = world.kms_keys()
    with world.proxy.throttle(where=outside_control) as throttled:
        plan = manifest(issuer, {"web": identity(*PARTIES)}, **QUICK_KMS)
        world.stack.apply(plan, ready=False)
    world.stack.wait(issuer)

    assert {call.service for call in throttled.hits} >= {"s3", "kms"}
    assert len(world.kms_keys()) == len(before) + 2
    assert len(world.identities(issuer)) == len(world.accounts(issuer)) == 1


@pytest.mark.parametrize("service", ["iam", "ssm", "tailscale", "vault", "grafana"])
def test_a_throttled_write_is_repeated_in_the_same_run(world, issuer, key, service):
    party = "aws" if service in ("iam", "ssm") else service
    with world.proxy.throttle(service=service, write=True, times=2) as throttled:
        world.stack.apply(manifest(issuer, {"web": identity(party)}), key.jwks)
    assert len(throttled.hits) == 2
    assert world.accepting(issuer, key) == {party}


def test_retry_after_is_honoured(world, issuer, key):
    create = "POST /tailnet/-/keys"
    with world.proxy.record() as calls, world.proxy.throttle(2, operation=create, times=1):
        world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    refused, repeated = (call for call in calls if call.operation == create)
    assert repeated.started - refused.started >= 2


def test_a_create_whose_fate_is_unknown_is_not_repeated(world, issuer):
    """A gateway answers 502 although the service behind it has acted."""
    creates = ("CreateKey", "POST /tailnet/-/keys", "POST /serviceaccounts/{id}/tokens")
    struck = set()

    def first_of_its_kind(call):
        first = call.operation in creates and call.operation not in struck
        struck.add(call.operation)
        return first

    def bad_gateway(_, send):
        send()
        return Response(502)

    plan = manifest(issuer, {"web": identity("tailscale", "grafana")}, **QUICK_KMS)
    fault = world.proxy.inject("502", bad_gateway, where=first_of_its_kind)
    with world.proxy.record() as calls, fault as gateway:
        world.stack.apply(plan, ready=False)
        world.stack.wait(issuer)

    assert len(gateway.hits) == len(creates)
    made = Counter(call.operation for call in calls)
    assert (made["CreateKey"], made["POST /tailnet/-/keys"]) == (2, 1)
    assert [account["tokens"] for account in world.accounts(issuer)] == [1]


def test_ssm_takes_three_writes_a_second(world, issuer, key):
    accepted, lock = [], threading.Lock()

    def over_the_rate(_):
        with lock:
            if sum(time.monotonic() - at < 1 for at in accepted) >= 3:
                return True
            accepted.append(time.monotonic())
            return False

    plan = manifest(issuer, {f"app-{n}": identity("tailscale") for n in range(6)})
    with world.proxy.throttle(service="ssm", write=True, where=over_the_rate):
        world.stack.apply(plan, key.jwks)
    assert len(world.stack.parameters(issuer)) == 1 + 6 * 2


def test_lists_are_read_to_their_last_page(world, issuer, key, monkeypatch):
    plan = manifest(issuer, {f"app-{n}": identity("aws", "grafana") for n in range(3)})
    world.stack.apply(plan, key.jwks)
    monkeypatch.setattr(world.grafana, "page_limit", 2)
    empty = Response.of({"Parameters": [], "NextToken": "0"})

    def is_first_page(call):
        return "NextToken" not in call.request.json()

    first_page_empty = world.proxy.answer(
        empty, operation="GetParametersByPath", where=is_first_page
    )
    with first_page_empty, world.proxy.record() as calls:
        world.stack.sweep(issuer)
    assert writes(calls) == []


def test_iam_that_takes_effect_late(world, issuer, key):
    # A provider that stays unseen for the whole run is no failure yet.
    with world.stack.events_paused(), world.proxy.late("iam"):
        world.upload_manifest(manifest(issuer, {"web": identity("aws")}))
        world.stack.upload(issuer, "keys/cluster", key.jwks)
        world.stack.sweep(issuer)
    status = world.status(issuer)
    assert condition(status, "Registered")["reason"] == "Pending", complaints(status)

    # A role that shows up after a moment is finished in the same run.
    with ThreadPoolExecutor() as pool, world.proxy.record() as calls:
        with world.proxy.late("iam"):
            run = pool.submit(world.stack.invoke, "register", {"issuer": issuer})
            until(lambda: any(call.write and call.status == 403 for call in calls), "a refusal")
        run.result()

    assert world.roles(issuer)["web"]["attached"] == [READ_S3]
    assert world.accepting(issuer, key) == {"aws"}


def test_a_kms_key_policy_that_takes_effect_late(world, issuer):
    with world.proxy.record() as calls:
        with world.proxy.late("kms"):
            world.stack.apply(manifest(issuer, **QUICK_KMS), ready=False)
            world.stack.sweep(issuer)
            assert condition(world.status(issuer), "KeysReady")["reason"] == "Pending"
            assert world.served(issuer) == set()
        status = world.stack.wait(issuer)

    assert sorted(key_states(status).values()) == ["current", "next"]
    assert [call.operation for call in calls].count("CreateKey") == 2


def test_a_bucket_policy_that_takes_effect_late(world, issuer, key):
    world.aws.s3.delete_bucket_policy(Bucket=world.stack.public_bucket)
    with world.proxy.late("bucket-policy"):
        plan = manifest(issuer, {"web": identity("tailscale", "aws", "vault")})
        status = world.stack.apply(plan, key.jwks, ready=False)
        assert condition(status, "Published")["status"] == "False"
        assert world.trust(issuer) == {}
    world.stack.sweep(issuer)
    assert world.accepting(issuer, key) == {"tailscale", "aws", "vault"}


def test_a_narrowing_is_applied_although_the_rest_of_the_change_is_refused(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    changed = identity(tailscale={"scopes": ["dns"], "tags": ["tag:not-in-the-policy"]})
    status = world.stack.apply(manifest(issuer, {"web": changed}), ready=False)
    assert "tag:not-in-the-policy" in complaints(status)
    assert [(i["scopes"], i.get("tags")) for i in world.identities(issuer)] == [(["dns"], None)]
