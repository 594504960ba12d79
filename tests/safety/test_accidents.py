"""Missing, bad and dangerous inputs destroy nothing, and leak nothing."""

import json

import pytest

from harness.stack import STAGES
from harness.tokens import Key, jwks
from safety.world import DISCOVERY, KEY_SET, complaints, identity, key_states, manifest, many


@pytest.fixture
def running(world, issuer, key):
    """An issuer with one identity, and its inventory."""
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    return world.inventory(issuer)


def test_a_missing_empty_or_invalid_input_keeps_the_last_good_state(world, issuer, key, running):
    stack = world.stack
    accidents = [
        lambda: stack.upload(issuer, "manifest.yaml", ""),
        lambda: stack.upload(issuer, "manifest.yaml", "version: 1\nname: ["),
        lambda: stack.upload(issuer, "manifest.yaml", "version: 1\nname: someone-else\n"),
        lambda: stack.upload(issuer, "manifest.yaml", f"version: 2\nname: {issuer}\n"),
        lambda: stack.remove(issuer, "manifest.yaml"),
        lambda: stack.upload(issuer, "keys/cluster", ""),
        lambda: stack.upload(issuer, "keys/cluster", '{"keys": []}'),
        lambda: stack.remove(issuer, "keys/cluster"),
        lambda: stack.upload(issuer, "destroy", ""),
        lambda: stack.upload(issuer, "destroy", "not-the-uid"),
    ]
    for number, accident in enumerate(accidents):
        accident()
        stack.settle()
        status = world.status(issuer)
        assert status["lifecycle"] == "active", number
        assert key_states(status) == {key.kid: "current"}, number
        assert world.inventory(issuer) == running, number
        assert world.accepting(issuer, key) == {"tailscale"}, number
    assert not status["inputs"]["destroy"]["accepted"]


def test_removing_more_than_five_identities_is_held_until_confirmed(world, issuer, key):
    world.stack.apply(manifest(issuer, many(7)), key.jwks)

    status = world.stack.apply(manifest(issuer, many(1)), ready=False)
    held = status["inputs"]["manifest.yaml"]
    assert (held["accepted"], held["reason"]) == (False, "RemovalHeld")
    assert "confirm" in held["hint"]

    world.stack.upload(issuer, "confirm", "another-version")
    world.stack.sweep(issuer)
    assert len(world.identities(issuer)) == 7

    world.stack.upload(issuer, "confirm", held["versionId"] + "\n")
    world.stack.settle()
    assert len(world.identities(issuer)) == 1
    assert world.status(issuer)["ready"]

    # A confirmation is good for its own upload only.
    assert "RemovalHeld" in complaints(world.stack.apply(manifest(issuer), ready=False))
    assert len(world.identities(issuer)) == 1


def test_removing_five_identities_needs_no_confirmation(world, issuer, key):
    world.stack.apply(manifest(issuer, many(6)), key.jwks)
    world.stack.apply(manifest(issuer, many(1)))
    assert [found["subject"] for found in world.identities(issuer)] == [
        "system:serviceaccount:apps:app-0"
    ]
    assert {name.split("/")[1] for name in world.stack.parameters(issuer) if "/" in name} == {
        "app-0"
    }


def test_a_new_path_is_refused_once_the_issuer_is_published(world, issuer, key, running):
    moved = manifest(issuer, {"web": identity("tailscale")}, path=f"moved-{issuer}")
    status = world.stack.apply(moved, ready=False)
    assert status["inputs"]["manifest.yaml"]["reason"] == "UrlPinned"
    assert status["url"] == world.stack.url(issuer)
    assert world.stack.objects(f"moved-{issuer}", world.stack.public_bucket) == []
    assert world.accepting(issuer, key) == {"tailscale"}


def test_a_published_key_has_only_its_public_numbers(world, issuer, key):
    chatty = key.jwk | {"key_ops": ["verify"], "x5t": "AAAA", "owner": "someone"}
    rsa = Key.rsa()
    world.stack.apply(manifest(issuer), json.dumps({"keys": [chatty, rsa.jwk]}).encode())
    served = sorted(world.stack.served_keys(issuer), key=lambda jwk: jwk["kty"])
    assert served == [key.jwk, rsa.jwk]
    assert world.inventory(issuer)["documents"] == [f"{issuer}/{DISCOVERY}", f"{issuer}/{KEY_SET}"]


def everything_stored(world, issuer):
    """Every version of every object that concerns the issuer, and every log line."""
    s3, bucket = world.aws.s3, world.stack.control_bucket
    found = [line.encode() for stage in STAGES for line in world.stack.log_lines(stage)]
    for prefix in ("input", "status", "state/keyring", "state/published", "state/registered"):
        for item in s3.list_object_versions(Bucket=bucket, Prefix=f"{prefix}/{issuer}")["Versions"]:
            version = s3.get_object(Bucket=bucket, Key=item["Key"], VersionId=item["VersionId"])
            found.append(version["Body"].read())
    return b"\n".join(found)


def private_forms(key):
    """Uploads that hold a private key, each with a piece of the secret."""
    jwk = key.private_jwk
    pem, line = key.private_pem, key.private_pem.splitlines()[1]
    return {
        "pem": ("keys/cluster", pem, line),
        "pem-after-public": ("keys/other", key.public_pem + pem, line),
        "jwks": ("keys/cluster", json.dumps({"keys": [jwk]}).encode(), jwk["d"].encode()),
        "as-manifest": ("manifest.yaml", pem, line),
        "stray": ("sa.key", pem, line),
    }


@pytest.mark.parametrize("form", ["pem", "pem-after-public", "jwks", "as-manifest", "stray"])
def test_a_private_key_is_refused_and_kept_nowhere(world, issuer, key, running, form):
    name, body, secret = private_forms(Key.ec())[form]
    before = world.private_key_alarms()
    world.stack.upload(issuer, name, body)
    world.stack.settle()
    world.stack.sweep(issuer)

    assert secret not in everything_stored(world, issuer)
    assert world.status(issuer)["inputs"][name]["reason"] == "PrivateKey"
    assert world.private_key_alarms() == before + 1
    assert world.served(issuer) == {key.kid}


def test_a_private_key_is_deleted_even_if_it_was_overwritten_at_once(world, issuer, key, running):
    name, body, secret = private_forms(Key.ec())["pem"]
    with world.stack.events_paused():
        world.stack.upload(issuer, name, body)
        world.stack.upload(issuer, name, key.jwks)
    world.stack.sweep(issuer)
    assert secret not in everything_stored(world, issuer)


def test_a_revocation_outlasts_its_object_and_a_new_key_id(world, issuer, key):
    retiring, kept, stack = Key.ec(), Key.ec(), world.stack
    stack.apply(manifest(issuer), jwks(key, retiring, kept))
    stack.upload(issuer, "keys/cluster", jwks(key, kept))
    stack.upload(issuer, "manifest.yaml", "not: [a manifest")
    stack.settle()
    assert key_states(world.status(issuer))[retiring.kid] == "retiring"

    stack.upload(issuer, f"revoke/{retiring.kid}")
    stack.upload(issuer, f"revoke/{key.kid}")
    stack.settle()
    assert world.served(issuer) == {kept.kid}

    stack.remove(issuer, f"revoke/{key.kid}")
    renamed = key.jwk | {"kid": "a-new-name"}
    stack.upload(issuer, "keys/again", json.dumps({"keys": [renamed, retiring.jwk]}))
    world.upload_manifest(manifest(issuer))
    stack.sweep(issuer)
    assert world.served(issuer) == {kept.kid}

    stack.upload(issuer, f"revoke/{kept.kid}")
    stack.settle()
    assert stack.served_keys(issuer) == []


@pytest.mark.parametrize("name", ["input/sa.key", "input/Not_A_Name/keys/cluster"])
def test_a_private_key_outside_any_issuer_is_deleted(world, key, name):
    world.put(name, key.private_pem)
    world.stack.settle()
    left = world.aws.s3.list_object_versions(Bucket=world.stack.control_bucket, Prefix=name)
    assert "Versions" not in left
