"""One slip on top of another: nothing seems to work that did not."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from fakes.server import Response
from harness.aws import error_code
from harness.minting import Minting
from harness.terminal import write
from harness.tokens import Key, jwks
from safety.test_revocation import TheirMount, discovering, logs_in, put_all, revoke
from safety.world import PARTIES, identity, manifest


@pytest.fixture(scope="module")
def swept(deploy):
    """A stack for whole sweeps."""
    return deploy("recovered")


def test_a_teardown_reaches_parties_that_only_the_lost_manifest_named(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity(*PARTIES)}), key.jwks)
    world.erase(issuer)
    bare = write(world.stack.cloud.directory, manifest(issuer))
    world.stack.cli("apply", bare, "--yes", "--allow-removal")
    world.stack.cli("destroy", issuer, "--yes")
    assert world.inventory(issuer) == {}


def test_a_refused_teardown_is_gone_once_the_manifest_is_back(world, issuer, key):
    plan = manifest(issuer, {"web": identity("tailscale")})
    world.stack.apply(plan, key.jwks)
    world.erase(issuer)
    world.stack.cli("destroy", issuer, "--yes", code=1)
    world.stack.apply(plan, key.jwks)

    world.erase(issuer, "state/", "recovery/")
    world.stack.sweep(issuer)
    assert world.status(issuer)["lifecycle"] == "active"
    assert world.accepting(issuer, key) == {"tailscale"}


def test_a_sweep_finds_the_issuers_of_an_emptied_bucket(swept, key):
    world = swept
    world.stack.apply(manifest("home", path="prod/home"), key.jwks)
    world.erase("home")
    assert world.stack.sweep()["register"]["notReady"] == 1
    assert world.status("home")["url"] == world.stack.url("prod/home")


def test_an_upload_that_misses_the_input_folder_is_refused(world, issuer, key):
    uploader = world.aws.as_new_role("hurried", "s3:PutObject").s3
    upload = {"Bucket": world.stack.control_bucket, "Body": key.private_pem}
    assert error_code(uploader.put_object, Key=f"inputs/{issuer}/a", **upload) == "AccessDenied"
    assert error_code(uploader.put_object, Key=f"input/{issuer}/a", **upload) is None


def test_a_restored_tombstone_does_not_swallow_a_revocation(world, issuer, key):
    leaked = Key.ec()
    world.stack.apply(manifest(issuer), Key.ec().jwks)
    world.stack.destroy(issuer)
    backup = world.backup(issuer)
    world.stack.apply(manifest(issuer), jwks(key, leaked))
    world.erase(issuer)
    with world.stack.events_paused():
        put_all(world, backup)

    revoke(world, issuer, leaked)
    assert world.served(issuer) == {key.kid}


def test_keys_revoke_gets_through_without_a_usable_status(world, issuer, key):
    stack, first, second = world.stack, Key.ec(), Key.ec()
    stack.apply(manifest(issuer), jwks(key, first, second))
    world.put(f"status/{issuer}.json", "{")
    stack.cli("keys", "revoke", issuer, first.kid, "--yes")
    assert world.served(issuer) == {key.kid, second.kid}

    stack.settle()
    world.put(f"state/registered/{issuer}.json", "{")
    world.delete(f"status/{issuer}.json")
    unsure = stack.cli("keys", "revoke", issuer, second.kid, "--yes", code=1)
    assert "cannot be confirmed" in unsure.stderr
    assert world.served(issuer) == {key.kid}
    world.delete(f"state/registered/{issuer}.json")


def test_lost_state_lets_no_change_of_source_through_while_kms_keys_are_disabled(world, issuer):
    minting = Minting(world.stack, issuer, {})
    minting.wait_for_standby()
    for arn in minting.arns().values():
        world.aws.kms.disable_key(KeyId=arn)
    world.stack.apply({"name": issuer}, ready=False)

    world.erase(issuer, "state/", "recovery/")
    world.stack.sweep(issuer)
    status = world.status(issuer)
    assert (status["keySource"], status["inputs"]["manifest.yaml"]["reason"]) == (
        "kms",
        "RemovalHeld",
    )


def test_a_retained_vault_role_refuses_a_revoked_key(world, issuer, key):
    leaked, other = Key.ec(), {"other": identity("tailscale", account="apps/other")}
    retained = {"web": identity(vault={"deletionPolicy": "retain"})}
    world.stack.apply(manifest(issuer, retained | other), jwks(key, leaked))
    world.stack.apply(manifest(issuer, other))
    assert logs_in(world, issuer, leaked)

    revoke(world, issuer, leaked)
    assert (logs_in(world, issuer, leaked), logs_in(world, issuer, key)) == (False, True)


def test_a_drifted_vault_mount_refuses_the_last_key_once_it_is_revoked(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("vault")}), key.jwks)
    drifted = discovering(world, issuer) | {"jwt_supported_algs": ["ES256"]}
    assert world.vault.request("POST", f"{world.mount_path(issuer)}/config", **drifted).ok
    assert logs_in(world, issuer, key)

    revoke(world, issuer, key)
    assert not logs_in(world, issuer, key)


def test_a_revocation_closes_no_role_on_a_mount_that_never_listed_the_key(world, issuer, key):
    leaked = Key.ec()
    config = {
        "jwt_validation_pubkeys": [key.public_pem.decode()],
        "bound_issuer": world.stack.url(issuer),
    }
    mount = TheirMount(world, issuer, [key, leaked], config)
    revoke(world, issuer, leaked)
    assert mount.accepts(key)
    assert world.status(issuer)["ready"]


def test_the_plan_shows_that_adopting_a_role_would_close_it(world, issuer, key):
    config = discovering(world, issuer) | {"provider_config": {"provider": "azure"}}
    mount = TheirMount(world, issuer, [key], config)
    revoke(world, issuer, Key.ec())
    adopted = {name: identity(vault={"adopt": f"{mount.path}/{name}"}) for name in ("web", "own")}
    before, path = mount.theirs(), write(world.stack.cloud.directory, manifest(issuer, adopted))

    planned = json.loads(world.stack.cli("plan", path, "--json", code=1).stdout)
    assert any("own: the role is closed" in each["message"] for each in planned["problems"])
    world.stack.cli("apply", path, "--yes", code=1)
    assert mount.theirs() == before


def test_a_large_upload_that_began_before_the_last_sweep_is_searched(swept, key):
    """S3 dates an upload in parts by its start."""
    world, stack = swept, swept.stack
    stack.invoke("rotate")
    began = (datetime.now(UTC) - timedelta(hours=3)).strftime("%Y-%m-%dT%H:%M:%S.000Z")

    def backdated(_, send):
        response = send()
        head, *rows = response.body.decode().split("<LastModified>")
        rows = [began + row[row.index("<") :] for row in rows]
        return Response(200, "<LastModified>".join([head, *rows]).encode(), response.headers)

    with stack.events_paused():
        world.put("input/large", key.private_pem + b"\n" * (17 << 20))
    with world.proxy.inject("", backdated, operation="ListObjectVersions"):
        stack.invoke("rotate")
    assert world.versions("input/large") == []


def test_a_restored_bucket_keeps_an_object_whose_outputs_are_all_elsewhere(world, issuer, key):
    boards = {"boards": identity("grafana", account="apps/boards")}
    world.stack.apply(manifest(issuer, boards), key.jwks)
    backup = world.backup(issuer)
    web = identity(grafana={"parameters": {"token": f"/safety-extra/{issuer}/token"}})
    world.stack.apply(manifest(issuer, boards | {"web": web}))

    world.restore(issuer, backup)
    assert world.grafana.whoami(world.stack.parameters(f"/safety-extra/{issuer}")["token"])
    assert not world.status(issuer)["ready"]
