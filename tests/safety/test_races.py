"""Runs that overlap with each other, and with uploads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.stack import STAGES, FunctionError
from harness.tokens import Key, jwks
from harness.waiting import until
from safety.world import KEY_SET, PARTIES, QUICK_KMS, complaints, identity, manifest


def at_once(world, stage, issuers):
    with ThreadPoolExecutor(len(issuers)) as pool:
        return list(pool.map(lambda name: world.stack.invoke(stage, {"issuer": name}), issuers))


def test_twenty_concurrent_invocations_make_one_of_everything(world, issuer):
    with world.stack.events_paused(), world.proxy.record() as calls:
        world.upload_manifest(manifest(issuer, {"web": identity(*PARTIES)}, **QUICK_KMS))
        replies = [reply for stage in STAGES for reply in at_once(world, stage, [issuer] * 20)]
        world.stack.wait(issuer)

    assert any(reply["busy"] for reply in replies), "the runs did not overlap"
    made = [call.operation for call in calls if call.write and call.service != "s3"]
    creates = ("POST /tailnet/-/keys", "CreateRole", "POST /sys/auth/{mount}")
    for operation in (*creates, "POST /serviceaccounts", "POST /serviceaccounts/{id}/tokens"):
        assert made.count(operation) == 1, operation
    signing_keys = [c for c in calls if (c.function, c.operation) == ("rotate", "CreateKey")]
    assert len(signing_keys) == len(world.served(issuer)) == 2


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("moment", ["record", "release"])
def test_an_upload_during_a_run_is_not_lost(world, issuer, key, stage, moment):
    """The upload's own event finds the lease taken, and no sweep comes to the rescue."""

    def with_subject(account):
        return manifest(issuer, {"web": identity("tailscale", account=account)})

    record = {"rotate": "state/keyring/", "publish": "state/published/", "register": "status/"}
    match = {
        "record": {"operation": "PutObject", "target": record[stage]},
        "release": {"operation": "DeleteObject", "target": "state/leases/"},
    }[moment]
    world.stack.apply(with_subject("apps/first"), key.jwks)
    lease = f"state/leases/{stage}/{issuer}"

    with world.proxy.record() as calls, world.proxy.hold(function=stage, **match) as held:
        world.upload_manifest(with_subject("apps/second"))
        slow = held.wait()
        world.upload_manifest(with_subject("apps/third"))

        def turned_away():
            later = calls[calls.index(slow) :]
            return any(lease in c.target and c.pid != slow.pid and c.ended for c in later)

        until(turned_away, "the next run to find the lease taken")
    world.stack.settle()

    assert [found["subject"] for found in world.identities(issuer)] == [
        "system:serviceaccount:apps:third"
    ]
    status = world.status(issuer)
    assert status["ready"], complaints(status)
    assert status["subjects"] == {"web": "system:serviceaccount:apps:third"}


@pytest.mark.parametrize(("stage", "target"), [("rotate", "state/keyring/"), ("publish", KEY_SET)])
def test_a_slow_run_never_brings_a_revoked_key_back(world, issuer, key, stage, target):
    """A write that still lists the key is stuck on its way until long after the revocation."""
    leaked, added, stack = Key.ec(), Key.ec(), world.stack
    stack.apply(manifest(issuer), jwks(key, leaked))

    with stack.events_paused(), ThreadPoolExecutor() as pool:
        stack.upload(issuer, "keys/next", added.jwks)
        if stage == "publish":
            stack.invoke("rotate", {"issuer": issuer})
        with world.proxy.hold(function=stage, operation="PutObject", target=target) as held:
            slow = pool.submit(stack.invoke, stage, {"issuer": issuer})
            stale = held.wait()
            stack.upload(issuer, f"revoke/{leaked.kid}")

            def revoked():
                world.expire_leases(issuer)
                for later in ("rotate", "publish"):
                    stack.invoke(later, {"issuer": issuer})
                return leaked.kid not in world.served(issuer)

            until(revoked, "the revocation")
        until(lambda: stale.ended, "the stale write to arrive")
        with suppress(FunctionError):
            slow.result()

    assert leaked.kid.encode() in stale.request.body
    assert stale.status == 412
    assert world.served(issuer) == {key.kid, added.kid}


def test_a_slow_run_never_adds_a_key_that_was_revoked_meanwhile(world, issuer, key):
    """The revocation leaves the served keys as they were, yet the stuck write has to lose."""
    leaked, stack = Key.ec(), world.stack
    stack.apply(manifest(issuer), key.jwks)

    with stack.events_paused(), ThreadPoolExecutor() as pool:
        stack.upload(issuer, "keys/next", leaked.jwks)
        stack.invoke("rotate", {"issuer": issuer})
        with world.proxy.hold(function="publish", operation="PutObject", target=KEY_SET) as held:
            slow = pool.submit(stack.invoke, "publish", {"issuer": issuer})
            stale = held.wait()
            stack.upload(issuer, f"revoke/{leaked.kid}")
            stack.invoke("rotate", {"issuer": issuer})

            def overtaken():
                world.expire_leases(issuer)
                return not stack.invoke("publish", {"issuer": issuer})["busy"]

            until(overtaken, "a second run")
        until(lambda: stale.ended, "the stale write to arrive")
        with suppress(FunctionError):
            slow.result()

    assert leaked.kid.encode() in stale.request.body
    assert stale.status == 412
    assert world.served(issuer) == {key.kid}


def test_a_run_that_lost_its_lease_leaves_no_duplicate(world, issuer, key):
    stack = world.stack
    with world.proxy.hold(operation="POST /tailnet/-/keys") as held:
        stack.upload(issuer, "keys/cluster", key.jwks)
        world.upload_manifest(manifest(issuer, {"web": identity("tailscale")}))
        held.wait()

        def overtaken():
            world.expire_leases(issuer)
            stack.invoke("register", {"issuer": issuer})
            return world.identities(issuer)

        [announced] = until(overtaken, "a second run to make the identity")
    until(lambda: held.hits[0].ended, "the first create to land")
    stack.settle()
    stack.sweep(issuer)

    assert world.identities(issuer) == [announced]
    assert world.accepting(issuer, key) == {"tailscale"}


def test_of_issuers_that_race_for_a_path_one_wins(world, issuer):
    keys = {f"{issuer}-{n}": Key.ec() for n in range(6)}
    with world.stack.events_paused():
        for name, key in keys.items():
            world.stack.upload(name, "keys/cluster", key.jwks)
            world.upload_manifest(manifest(name, path=issuer))
        for stage in STAGES:
            at_once(world, stage, list(keys))

    [winner] = [name for name in keys if world.status(name)["ready"]]
    assert world.served(issuer) == {keys[winner].kid}


def test_an_edit_of_the_tailnet_policy_during_a_run_is_kept(world, issuer, key):
    tag = f"tag:{issuer}"
    web = identity(tailscale={"tags": [tag], "tagOwners": {tag: ["tag:keywell"]}})
    with world.proxy.hold(operation="POST /tailnet/-/acl") as held:
        world.stack.upload(issuer, "keys/cluster", key.jwks)
        world.upload_manifest(manifest(issuer, {"web": web}))
        held.wait()
        world.tailscale.policy += "// edited meanwhile\n"
    world.stack.wait(issuer)

    assert "// edited meanwhile" in world.tailscale.policy
    assert world.tailscale.tag_owners[tag] == ["tag:keywell"]
