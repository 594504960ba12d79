"""Tearing an issuer down."""

from harness.tokens import Key, jwks
from safety.world import PARTIES, QUICK_KMS, complaints, identity, key_states, manifest, writes


def test_destroy_removes_trust_then_documents_then_keys(world, issuer):
    others = world.kms_keys()
    world.stack.apply(manifest(issuer, {"web": identity(*PARTIES)}, **QUICK_KMS), ready=False)
    world.stack.wait(issuer)

    with world.proxy.record() as calls:
        world.stack.cli("destroy", issuer, "--yes")

    def step(call):
        if call.service == "s3":
            return "documents" if world.stack.public_bucket in call.target else None
        return "keys" if call.service == "kms" else "trust"

    steps = [step(call) for call in calls if call.write and call.function and step(call)]
    assert steps == sorted(steps, key=["trust", "documents", "keys"].index)
    assert world.status(issuer)["lifecycle"] == "destroyed"
    assert world.inventory(issuer) == {}
    assert [s for k, s in world.kms_keys().items() if k not in others] == ["PendingDeletion"] * 2
    assert world.stack.objects(f"input/{issuer}/") == []

    world.stack.settle()
    with world.proxy.record() as calls:
        world.stack.sweep(issuer)
    assert writes(calls) == []


def test_documents_stay_while_a_party_trusts_them_until_it_is_abandoned(world, issuer, key):
    leaked, stack = Key.ec(), world.stack
    status = stack.apply(manifest(issuer, {"web": identity("tailscale", "aws")}), jwks(key, leaked))

    with world.proxy.fail(401, service="tailscale"):
        stack.upload(issuer, "destroy", status["uid"])
        stack.upload(issuer, f"revoke/{leaked.kid}")
        stack.settle()
        stack.sweep(issuer)
        stuck = world.status(issuer)
        assert stuck["lifecycle"] == "destroying"
        assert "abandon" in complaints(stuck)
        assert world.trust(issuer).keys() == {"tailscale"}
        assert world.served(issuer) == {key.kid}

        stack.upload(issuer, "abandon/tailscale")
        stack.wait(issuer, lambda status: status["lifecycle"] == "destroyed", timeout=30)

    assert world.inventory(issuer).keys() == {"tailscale"}


def test_abandon_forgets_nothing_that_the_manifest_wants(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    before = world.inventory(issuer)
    with world.proxy.fail(401, service="tailscale"):
        world.stack.upload(issuer, "abandon/tailscale")
        world.stack.settle()
        assert not world.status(issuer)["ready"]
    world.stack.sweep(issuer)
    assert world.inventory(issuer) == before


def test_a_manifest_after_the_tombstone_starts_an_issuer_that_keeps_the_revocations(world, issuer):
    leaked, old, new, stack = Key.ec(), Key.ec(), Key.ec(), world.stack
    plan = manifest(issuer, {"web": identity("tailscale")})
    stack.upload(issuer, f"revoke/{leaked.kid}")
    first = stack.apply(plan, jwks(old, leaked))
    stack.destroy(issuer)

    second = stack.apply(plan, jwks(new, leaked))

    assert second["uid"] != first["uid"]
    assert key_states(second) == {new.kid: "current", leaked.kid: "revoked"}
    assert world.served(issuer) == {new.kid}

    # A late copy of the first request does not reach the second issuer.
    stack.upload(issuer, "destroy", first["uid"])
    stack.sweep(issuer)
    assert world.accepting(issuer, new) == {"tailscale"}
