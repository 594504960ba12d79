"""No private key stays under `input/`, wherever it lies and however much lies around it."""

import json
import time
from contextlib import suppress

import pytest

from harness.stack import FunctionError
from harness.tokens import Key
from safety.world import manifest

MIB = 1024 * 1024


@pytest.fixture(scope="module")
def swept(deploy):
    """For whole sweeps, which would take long over the issuers that other tests leave."""
    return deploy("swept")


def test_a_private_key_at_a_name_like_an_issuers_is_deleted(world, key):
    before = world.private_key_alarms()
    world.put("input/jwks.json", json.dumps({"keys": [key.private_jwk]}))
    world.stack.settle()
    assert world.versions("input/jwks.json") == []
    assert world.private_key_alarms() == before + 1


def test_a_private_key_far_into_an_upload_is_deleted(world, issuer, key):
    world.stack.apply(manifest(issuer), key.jwks)
    before, uploads = world.private_key_alarms(), world.versions(f"input/{issuer}/")
    body = b"# notes\n" * 40_000 + Key.ec().private_pem

    for name in (f"{issuer}/manifest.yaml", f"{issuer}/backup.tar", f"{issuer}.tar"):
        world.put(f"input/{name}", body)
        world.stack.settle()

    assert world.versions(f"input/{issuer}") == uploads
    assert world.private_key_alarms() == before + 3
    assert world.served(issuer) == {key.kid}


def test_a_private_key_behind_a_hundred_strays_is_deleted(swept, key):
    with swept.stack.events_paused():
        for number in range(110):
            swept.put(f"input/A{number}.txt", "harmless")
        swept.put("input/unnoticed.key", key.private_pem)
        swept.put("input/Z_folder/overwritten.key", key.private_pem)
        harmless = swept.aws.s3.put_object(
            Bucket=swept.stack.control_bucket, Key="input/Z_folder/overwritten.key", Body="harmless"
        )

    swept.put("input/sa.key", key.private_pem)
    swept.stack.settle()
    assert swept.versions("input/sa.key") == []

    # The events of the other two were lost.
    swept.stack.invoke("rotate")
    assert swept.versions("input/unnoticed.key") == []
    assert [version for _, version in swept.versions("input/Z_")] == [harmless["VersionId"]]
    assert len(swept.versions("input/A")) == 110


def test_a_sweep_finds_a_private_key_in_an_upload_of_any_size(swept, issuer, key):
    swept.stack.apply(manifest(issuer), key.jwks)
    # The line that gives the key away lies across a boundary of any power of two.
    body = b"." * (16 * MIB - 20) + b"\n" + Key.ec().private_pem
    with swept.stack.events_paused():
        swept.stack.upload(issuer, "etcd.snapshot", body)

    swept.stack.invoke("rotate")

    assert swept.versions(f"input/{issuer}/etcd") == []


def test_more_new_versions_than_a_run_can_read_hold_up_nothing(swept, issuer, key):
    stack, leaked, added = swept.stack, Key.ec(), Key.ec()
    stack.apply(manifest(issuer), key.jwks)
    stack.upload(issuer, "keys/leaked", leaked.jwks)
    stack.settle()
    with stack.events_paused():
        private = stack.upload(issuer, "keys/node", added.private_pem)
        for _ in range(400):
            stack.upload(issuer, "keys/node", added.jwks)

    def slowly(_, send):
        time.sleep(0.25)
        return send()

    def is_deleted():
        return private not in dict(map(reversed, swept.versions(f"input/{issuer}/keys/node")))

    # A run works for 10 s. All the reads take 12.5 s, and those that it needs take 4 s.
    stack.restart("rotate", timeout=12)
    try:
        with swept.proxy.inject("", slowly, operation="GetObject", target="/keys/node"):
            stack.upload(issuer, f"revoke/{leaked.kid}")
            stack.settle()
            assert swept.served(issuer) == {key.kid, added.kid}

            sweeps = 0
            while not is_deleted() and (sweeps := sweeps + 1) < 15:
                with suppress(FunctionError):
                    stack.invoke("rotate")
    finally:
        stack.restart("rotate", timeout=300)

    assert is_deleted()
    assert sweeps > 1, "one sweep read them all, so none had to go on from another"
