"""`state/` is lost, rolled back, damaged, or written by a later release."""

import json
import re
from contextlib import suppress

import pytest

from harness.stack import STAGES, FunctionError
from harness.tokens import Key, jwks
from safety.world import PARTIES, QUICK_KMS, complaints, identity, key_states, manifest

RECORDS = {"rotate": "keyring", "publish": "published", "register": "registered"}


def state(world, issuer):
    """The issuer's records and claims."""
    return world.backup(issuer, "state/")


def replace_state(world, issuer, objects):
    with world.stack.events_paused():
        for name in state(world, issuer).keys() - objects.keys():
            world.delete(name)
        for name, body in objects.items():
            world.put(name, body)


def recover(world, issuer):
    world.stack.sweep(issuer)
    status = world.stack.wait(issuer, timeout=30)
    world.stack.sweep(issuer)
    return status


@pytest.mark.parametrize(
    "lost", [*RECORDS.values(), "state", "state and status", "state, status and recovery"]
)
def test_lost_state_is_rebuilt_around_the_same_objects(world, issuer, key, lost):
    leaked, retiring = Key.ec(), Key.ec()
    world.stack.upload(issuer, f"revoke/{leaked.kid}")
    world.stack.apply(manifest(issuer, {"web": identity(*PARTIES)}), jwks(key, leaked, retiring))
    world.stack.upload(issuer, "keys/cluster", jwks(key, leaked))
    world.stack.settle()
    before, outputs = world.inventory(issuer), world.stack.parameters(issuer)

    folder = re.split("[ ,]", lost)[0]
    kept = {k: v for k, v in state(world, issuer).items() if folder not in k.split("/")}
    replace_state(world, issuer, kept)
    if "status" in lost:
        world.delete(f"status/{issuer}.json")
    if "recovery" in lost:
        world.erase(issuer, "recovery/")
    with world.proxy.record() as calls:
        recover(world, issuer)

    assert [
        str(call) for call in calls if call.write and call.service in ("iam", "tailscale")
    ] == []
    assert (world.inventory(issuer), world.stack.parameters(issuer)) == (before, outputs)
    assert world.served(issuer) == {key.kid, retiring.kid}
    assert world.accepting(issuer, key) == set(PARTIES)

    # It is keywell's own again, not merely tolerated.
    world.stack.destroy(issuer)
    assert world.inventory(issuer) == {}


@pytest.mark.parametrize("lost", [["state/"], ["state/", "status/", "recovery/"]], ids=" ".join)
def test_with_state_lost_kms_keys_stay_published_and_none_is_orphaned(world, issuer, lost):
    others = world.kms_keys()
    world.stack.apply(manifest(issuer, **QUICK_KMS), ready=False)
    served = set(key_states(world.stack.wait(issuer)))

    world.erase(issuer, *lost)
    status = recover(world, issuer)

    assert world.served(issuer) >= served
    signing = [found for found in key_states(status).values() if found in ("current", "next")]
    enabled = [k for k, found in world.kms_keys().items() if found == "Enabled" and k not in others]
    assert len(enabled) == len(signing) == 2


@pytest.mark.parametrize("restored", [*RECORDS.values(), "state"])
def test_state_restored_to_an_older_version_catches_up(world, issuer, key, restored):
    leaked, added = Key.ec(), Key.ec()
    old = identity("tailscale", "aws", account="apps/old")
    world.stack.apply(manifest(issuer, {"old": old, "stays": old}), jwks(key, leaked))
    backup = state(world, issuer)
    world.stack.upload(issuer, f"revoke/{leaked.kid}")
    world.stack.upload(issuer, "keys/next", added.jwks)
    world.stack.apply(manifest(issuer, {"web": identity(*PARTIES), "stays": old}))
    # IAM dates a role to the second, so a sweep may take the new one for older than the leak.
    recover(world, issuer)
    before, outputs = world.inventory(issuer), world.stack.parameters(issuer)

    older = {name: body for name, body in backup.items() if restored in name.split("/")}
    replace_state(world, issuer, older if restored == "state" else state(world, issuer) | older)
    recover(world, issuer)

    assert (world.inventory(issuer), world.stack.parameters(issuer)) == (before, outputs)
    assert world.served(issuer) == {key.kid, added.kid}
    world.stack.destroy(issuer)
    assert world.inventory(issuer) == {}


def test_an_old_keyring_does_not_republish_a_revoked_key(world, issuer, key):
    """Restoring an object is a write, so publish hears of it before rotate has run."""
    leaked, name = Key.ec(), f"state/keyring/{issuer}.json"
    world.stack.apply(manifest(issuer), jwks(key, leaked))
    backup = world.stack.read(name)
    world.stack.upload(issuer, f"revoke/{leaked.kid}")
    world.stack.settle()

    with world.proxy.record() as calls:
        world.put(name, backup)
        world.stack.settle()
        recover(world, issuer)

    public = [call for call in calls if call.write and world.stack.public_bucket in call.target]
    assert not any(leaked.kid.encode() in call.request.body for call in public)
    assert world.served(issuer) == {key.kid}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("damage", "said"), [("newer", "format 3"), ("cut", "damaged")])
def test_a_record_that_cannot_be_read_is_never_overwritten(world, issuer, key, stage, damage, said):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    before, name = world.inventory(issuer), f"state/{RECORDS[stage]}/{issuer}.json"
    good = world.stack.read(name)
    newer = json.dumps(json.loads(good) | {"format": 3}).encode()
    unreadable = newer if damage == "newer" else good[:40]

    with world.stack.events_paused():
        world.put(name, unreadable)
        world.stack.upload(issuer, "keys/next", Key.ec().jwks)
        for each in STAGES:
            with suppress(FunctionError):
                world.stack.invoke(each, {"issuer": issuer})

    assert world.stack.read(name) == unreadable
    assert world.inventory(issuer) == before
    assert any(said in line and name in line for line in world.stack.log_lines(stage))

    replace_state(world, issuer, state(world, issuer) | {name: good})
    status = recover(world, issuer)
    assert len(world.served(issuer)) == 2, complaints(status)


def test_restored_state_does_not_delete_what_was_released_since(world, issuer, key):
    other = {"other": identity("tailscale", account="apps/other")}
    world.stack.apply(manifest(issuer, {"web": identity(*PARTIES)} | other), key.jwks)
    backup = state(world, issuer)
    retained = identity(**{party: {"deletionPolicy": "retain"} for party in PARTIES})
    world.stack.apply(manifest(issuer, {"web": retained} | other))
    world.stack.apply(manifest(issuer, other))
    released = world.trust(issuer)

    replace_state(world, issuer, backup)
    recover(world, issuer)

    assert world.trust(issuer) == released
