"""No slip takes a key out of service, and undoing it restores service at once."""

import json

import pytest

from fakes.server import Response, Server
from harness.minting import Minting, kids, states
from harness.stack import condition
from harness.terminal import write
from harness.tokens import Key, jwks
from safety.world import DISCOVERY, KEY_SET, complaints, manifest


class Signing(Minting):
    """A KMS issuer whose key `current` signs, and whose key `standby` is ready to."""

    def __init__(self, world, issuer):
        super().__init__(world.stack, issuer, {"retain": "1h"})
        status = self.wait_for_standby()
        [self.current], [self.standby] = kids(status, "current"), kids(status, "next")
        self.arn, self.kms = self.arns(), world.aws.kms

    def slow_down(self):
        """From now on a new key would wait a day, so only the old ones can restore service."""
        self.manifest["keys"]["publishAhead"] = "24h"
        self.stack.apply(self.manifest)

    def is_whole(self):
        return self.kms_states() == {self.current: "Enabled", self.standby: "Enabled"}


@pytest.fixture
def signing(world, issuer):
    return Signing(world, issuer)


def apply(world, tmp_path, plan, *flags, code=0):
    return world.stack.cli("apply", write(tmp_path, plan), "--yes", *flags, code=code)


def test_a_manifest_that_lost_its_keys_block_is_held(world, issuer, signing, tmp_path):
    signing.slow_down()
    cut_off = {"name": issuer}

    held = world.stack.apply(cut_off, ready=False)["inputs"]["manifest.yaml"]
    world.stack.sweep(issuer)

    assert signing.is_whole()
    assert (held["accepted"], held["reason"]) == (False, "RemovalHeld")
    assert "--allow-removal" in apply(world, tmp_path, cut_off, code=1).stderr
    assert signing.signer() == signing.current
    assert states(world.stack.apply(signing.manifest))[signing.current] == "current"


def test_a_confirmed_move_away_from_kms_can_be_undone(world, issuer, signing, key, tmp_path):
    signing.slow_down()
    uploading = {"name": issuer}

    apply(world, tmp_path, uploading, "--allow-removal", code=None)
    status = world.stack.tick(issuer)
    assert status["keySource"] == "upload"
    assert signing.is_whole()
    assert states(status)[signing.current] == "current", "nothing has taken its place"

    world.stack.upload(issuer, "keys/cluster", key.jwks)
    status = world.stack.wait(issuer, lambda status: kids(status, "current") == [key.kid])
    assert states(status)[signing.current] == "retiring"
    assert signing.is_whole()

    apply(world, tmp_path, signing.manifest, "--allow-removal", "--allow-problems", code=1)
    assert signing.signer() == signing.current
    world.stack.cli("keys", "retire", issuer, "cluster", "--yes")
    assert world.stack.wait(issuer, timeout=30)["keySource"] == "kms"
    assert signing.is_whole()


def test_kms_keys_are_deleted_only_once_they_are_no_longer_served(world, issuer, key, tmp_path):
    minting = Minting(world.stack, issuer, {"retain": "1s"}, ttl="1s")
    [signer] = kids(minting.wait_for_standby(), "current")
    uploading = {"name": issuer, "keys": {"retain": "1s"}}
    apply(world, tmp_path, uploading, "--allow-removal", "--keys", write(tmp_path, key.jwks))

    def is_deleted(_):
        kms = minting.kms_states()
        assert kms[signer] == "Enabled" or signer not in world.served(issuer)
        return set(kms.values()) == {"PendingDeletion"}

    world.stack.wait(issuer, is_deleted, timeout=30)
    assert world.served(issuer) == {key.kid}


def test_kms_keys_that_were_disabled_sign_again_once_enabled(world, issuer, signing):
    signing.slow_down()
    for arn in signing.arn.values():
        signing.kms.disable_key(KeyId=arn)

    world.stack.sweep(issuer)
    assert signing.kms_states() == {signing.current: "Disabled", signing.standby: "Disabled"}
    assert condition(world.status(issuer), "KeysReady")["status"] == "False"
    assert "enable" in complaints(world.status(issuer))
    assert signing.answer().status_code == 503

    for arn in signing.arn.values():
        signing.kms.enable_key(KeyId=arn)
    assert signing.signer() == signing.current
    status = world.stack.tick(issuer)
    assert status["ready"], complaints(status)
    assert states(status) == {signing.current: "current", signing.standby: "next"}


def test_a_standby_that_cannot_sign_never_takes_the_place_of_a_key_that_can(world, issuer, signing):
    stack, standby = world.stack, signing.arn[signing.standby]

    def signer_stays():
        status = stack.tick(issuer)
        assert kids(status, "current") == [signing.current]
        assert signing.kms_states()[signing.current] == "Enabled"
        assert condition(status, "KeysReady")["status"] == "False"
        assert signing.signer() == signing.current

    with world.proxy.fail(400, "AccessDeniedException", service="kms", target=standby):
        stack.upload(issuer, "rotate/now")
        stack.settle()
        signer_stays()
        signing.kms.disable_key(KeyId=standby)
    signer_stays()

    # The other way round, the standby does take over.
    signing.kms.enable_key(KeyId=standby)
    signing.kms.disable_key(KeyId=signing.arn[signing.current])
    stack.tick(issuer)
    assert signing.signer() == signing.standby


@pytest.mark.parametrize("fate", ["lost", "pending deletion"])
def test_a_standby_that_kms_no_longer_has_is_replaced(world, issuer, signing, fate):
    stack, standby = world.stack, signing.arn[signing.standby]
    if fate == "pending deletion":
        signing.kms.schedule_key_deletion(KeyId=standby, PendingWindowInDays=7)

    def is_lost(call):
        return fate == "lost" and call.target.endswith(standby.rpartition("/")[2])

    def has_rotated(status):
        [current] = kids(status, "current")
        assert current != signing.standby
        assert signing.kms_states()[current] == "Enabled"
        return current != signing.current

    with world.proxy.fail(400, "NotFoundException", service="kms", where=is_lost):
        stack.upload(issuer, "rotate/now")
        [successor] = kids(stack.wait(issuer, has_rotated, timeout=30), "current")
        assert signing.signer() == successor


def restore(world, issuer, backup, folders, check):
    """Put `folders` back as they were, an object at a time, with `check` after each."""
    world.erase(issuer, *folders)
    with world.proxy.record() as calls:
        for name, body in backup.items():
            if name.startswith(folders):
                world.put(name, body)
                world.stack.settle()
                check()
        world.stack.sweep(issuer)
    key_sets = [call for call in calls if call.write and call.target.endswith(KEY_SET)]
    return [{key["kid"] for key in call.request.json()["keys"]} for call in key_sets]


RESTORED = {
    "all": ("input/", "state/", "recovery/", "status/"),
    "all but the inputs": ("state/", "recovery/", "status/"),
}


@pytest.mark.parametrize("folders", RESTORED.values(), ids=RESTORED)
def test_a_backup_from_before_a_key_was_added_does_not_withdraw_it(world, issuer, key, folders):
    stack, added = world.stack, Key.ec()
    stack.apply(manifest(issuer, keys={"retain": "0s"}), key.jwks)
    backup = world.backup(issuer)
    stack.upload(issuer, "keys/next", added.jwks)
    stack.settle()

    def both_are_served():
        assert world.served(issuer) == {key.kid, added.kid}

    written = restore(world, issuer, backup, folders, both_are_served)

    assert all(added.kid in served for served in written)
    assert states(stack.wait(issuer, timeout=30)) == {key.kid: "current", added.kid: "current"}
    both_are_served()


def test_a_backup_from_before_two_rotations_does_not_withdraw_the_signer(world, issuer, signing):
    stack, backup, signer = world.stack, world.backup(issuer), signing.current
    for request in ("first", "second"):
        stack.upload(issuer, f"rotate/{request}")
        status = stack.wait(issuer, lambda status, old=signer: kids(status, "current") != [old])
        [signer] = kids(status, "current")
    signing.slow_down()
    backup |= world.backup(issuer, f"input/{issuer}/manifest.yaml")
    served, arns = world.served(issuer), signing.arns()

    def all_are_served():
        assert world.served(issuer) == served

    written = restore(world, issuer, backup, RESTORED["all"], all_are_served)

    assert all(each == served for each in written)
    assert signing.kms.describe_key(KeyId=arns[signer])["KeyMetadata"]["KeyState"] == "Enabled"
    assert signing.signer() == signer
    assert stack.wait(issuer, timeout=30)["ready"]


def test_another_clusters_key_needs_replace(world, issuer, key, tmp_path):
    stack, other, plan = world.stack, Key.ec(), write(tmp_path, {"name": issuer})
    stack.cli("apply", plan, "--keys", write(tmp_path, key.public_pem), "--yes")
    before, wrong = world.versions(f"input/{issuer}/"), write(tmp_path, other.public_pem)

    push = ("keys", "push", issuer, "--keys")
    for command in (push, ("apply", plan, "--yes", "--keys"), ("plan", plan, "--keys")):
        refused = stack.cli(*command, wrong, code=1)
        assert "--replace" in refused.stdout + refused.stderr
    assert world.versions(f"input/{issuer}/") == before

    added = Key.ec()
    stack.cli(*push, write(tmp_path, jwks(key, added)))
    stack.cli(*push, wrong, "--replace")
    status = world.status(issuer)
    assert states(status) == {key.kid: "retiring", added.kid: "retiring", other.kid: "current"}


def serve_by_hand(world, issuer, *served):
    url = world.stack.url(issuer)
    documents = {
        f"{issuer}/{DISCOVERY}": json.dumps({"issuer": url, "jwks_uri": f"{url}/{KEY_SET}"}),
        f"{issuer}/{KEY_SET}": json.dumps({"keys": served}),
    }
    for name, body in documents.items():
        world.put(name, body, world.stack.public_bucket)
    return documents


def test_moving_in_with_one_of_two_clusters_keeps_the_others_key(world, issuer, key):
    stack, second = world.stack, Key.ec()
    serve_by_hand(world, issuer, key.jwk, second.jwk)
    stack.apply(manifest(issuer, adopt=True, keys={"retain": "0s"}), key.jwks)

    status = stack.tick(issuer)
    assert world.served(issuer) == {key.kid, second.kid}
    assert {found["kid"]: (found["state"], found["sources"]) for found in status["keys"]} == {
        key.kid: ("current", ["cluster"]),
        second.kid: ("current", ["imported"]),
    }

    stack.cli("keys", "retire", issuer, "imported", "--yes")
    stack.wait(issuer, lambda status: states(status) == {key.kid: "current"}, timeout=30)
    assert world.served(issuer) == {key.kid}


CANNOT_BE_KEPT = {
    "RS512": lambda key: Key.rsa().jwk | {"alg": "RS512"},
    "one kid": lambda key: Key.ec().jwk | {"kid": key.kid},
}


@pytest.mark.parametrize("odd", CANNOT_BE_KEPT.values(), ids=CANNOT_BE_KEPT)
def test_a_key_set_that_cannot_be_kept_whole_is_not_adopted(world, issuer, key, odd, tmp_path):
    documents = serve_by_hand(world, issuer, key.jwk, odd(key))
    plan = manifest(issuer, adopt=True)

    status = world.stack.apply(plan, key.jwks, ready=False)

    bucket = world.stack.public_bucket
    assert {name: world.stack.read(name, bucket).decode() for name in documents} == documents
    assert not status["inputs"]["manifest.yaml"]["accepted"]
    assert "key 2" in world.stack.cli("plan", write(tmp_path, plan), code=1).stderr


def test_a_private_key_at_a_url_source_is_refused(world, issuer, key):
    stack, private, served = world.stack, Key.ec(), [key.jwk]
    with Server(stack.cloud.authority, lambda _: Response.of({"keys": served})) as source:
        connection = {"url": source.url, "caPem": stack.cloud.authority.pem}
        stack.connect(issuer, connection, kind="key-sources")
        stack.apply(manifest(issuer, keys={"source": "url"}))

        served[:] = [private.private_jwk]
        status = stack.tick(issuer)
        assert condition(status, "KeysReady")["reason"] == "PrivateKey"
        assert world.served(issuer) == {key.kid}
        kept = b"".join(world.backup(issuer).values()).decode()
        assert private.private_jwk["d"] not in kept + "".join(stack.log_lines("rotate"))

        served[:] = [key.jwk]
        assert stack.tick(issuer)["ready"]
