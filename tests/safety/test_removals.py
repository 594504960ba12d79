"""What others do around a removal neither holds it up nor leaves trust behind."""

import json

from harness.terminal import write
from harness.tokens import Key
from safety.world import OTHER, complaints, identity, manifest


def register_again(world, issuer):
    published = f"state/published/{issuer}.json"
    world.put(published, world.stack.read(published))


def test_a_mount_that_gains_a_role_as_it_is_to_go_still_forgets_a_revoked_key(world, issuer, key):
    both = {"keys": json.loads(key.jwks)["keys"] + json.loads(Key.ec().jwks)["keys"]}
    plan = manifest(issuer, {"web": identity("vault")} | OTHER)
    world.stack.apply(plan, json.dumps(both).encode())
    assert "vault" in world.accepting(issuer, key)
    with world.stack.events_paused():
        world.upload_manifest(manifest(issuer, OTHER))
        world.stack.upload(issuer, f"revoke/{key.kid}")
        for stage in ("rotate", "publish"):
            world.stack.invoke(stage, {"issuer": issuer})

    mount = world.mount_path(issuer)
    theirs = {"role_type": "jwt", "user_claim": "sub", "bound_audiences": ["vault"]}
    with world.proxy.hold(service="vault", write=True, times=1) as removal:
        register_again(world, issuer)
        removal.wait(30)
        world.vault.request("POST", f"{mount}/role/theirs", **theirs).raise_for_status()
        removal.release()
    world.stack.settle()

    assert world.mount(issuer)
    token = key.token(world.stack.url(issuer), "apps/web", "vault")
    assert not world.vault.login(mount.removeprefix("auth/"), "theirs", token).ok


def test_another_issuers_damaged_record_does_not_keep_a_role(world, issuer, key, tmp_path):
    world.stack.apply(manifest(issuer, {"web": identity("aws")} | OTHER), key.jwks)
    damaged = "state/published/damaged.json"
    with world.stack.events_paused():
        world.put(damaged, "{not json")
    try:
        file = write(tmp_path, manifest(issuer, OTHER))
        done = world.stack.cli("apply", "-f", file, "--yes", "--timeout", "8s", code=None)
    finally:
        with world.stack.events_paused():
            world.delete(damaged)
    assert not world.roles(issuer)
    assert "keywell destroy" not in done.stdout + done.stderr


def test_a_connection_that_became_another_partys_forgets_nothing(world, issuer, key):
    world.stack.connect(issuer, world.tailscale.connection())
    web = identity(tailscale={"connection": issuer})
    assert world.stack.apply(manifest(issuer, {"web": web}), key.jwks)["parties"] == {
        issuer: "tailscale"
    }
    world.stack.connect(issuer, world.grafana.connection())
    world.stack.cli("destroy", issuer, "--yes", "--timeout", "10s", code=1)
    assert "still has objects at tailscale" in complaints(world.status(issuer))

    world.stack.connect(issuer, world.tailscale.connection())
    world.stack.cli("destroy", issuer, "--yes")
    assert not world.identities(issuer)
