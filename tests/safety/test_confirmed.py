"""What was confirmed is what happens."""

import json
from contextlib import suppress

import pytest

from harness.stack import STAGES, FunctionError
from harness.terminal import Terminal, write
from harness.tokens import Key, jwks
from safety.world import QUICK_KMS, complaints, identity, manifest, many


def test_apply_uploads_nothing_that_its_plan_found_a_problem_in(world, issuer, key, tmp_path):
    stack = world.stack
    stack.apply(manifest(issuer, many(2)), key.jwks)
    uploads, before = world.versions(f"input/{issuer}/"), world.inventory(issuer)
    typo = {"app-1": identity(tailscale={"connection": "tialscale"}, account="apps/app-1")}
    files = (
        write(tmp_path, manifest(issuer, many(2) | typo)),
        *("--keys", write(tmp_path, jwks(key, Key.ec()))),
    )

    stack.cli("plan", *files, code=1)
    refused = stack.cli("apply", *files, "--yes", code=1)

    stack.settle()
    assert (world.versions(f"input/{issuer}/"), world.inventory(issuer)) == (uploads, before)
    assert all(words in refused.stderr for words in ("tialscale", "--allow-problems"))


MEANWHILE = {
    "manifest": lambda world, issuer: world.upload_manifest(manifest(issuer, many(6))),
    "keys": lambda world, issuer: world.stack.upload(issuer, "keys/cluster", Key.ec().jwks),
    "destroy": lambda world, issuer: world.stack.upload(
        issuer, "destroy", world.status(issuer)["uid"]
    ),
}


@pytest.mark.parametrize("change", MEANWHILE.values(), ids=MEANWHILE)
def test_apply_refuses_a_plan_that_went_stale_at_the_prompt(world, issuer, key, change, tmp_path):
    world.stack.apply(manifest(issuer, many(1)), key.jwks)
    plan, keys = manifest(issuer, many(1), cacheFor="9m"), jwks(key, Key.ec())
    files = (write(tmp_path, plan), "--keys", write(tmp_path, keys))

    with Terminal(world.stack, "apply", *files, "--json", "--timeout", "15s") as terminal:
        terminal.wait_for("[y/N]")
        change(world, issuer)
        world.stack.settle()
        uploads, theirs = world.versions(f"input/{issuer}/"), world.inventory(issuer)
        terminal.answer("[y/N]", "y")
        code = terminal.exit_code()

    world.stack.settle()
    assert (world.versions(f"input/{issuer}/"), world.inventory(issuer)) == (uploads, theirs)
    assert (code, '"Conflict"' in terminal.screen) == (1, True), terminal.screen


@pytest.mark.parametrize("exists", [True, False], ids=["update", "create"])
def test_apply_loses_to_an_upload_that_lands_just_before_its_own(
    world, issuer, key, exists, tmp_path
):
    world.stack.upload(issuer, "keys/cluster", key.jwks)
    if exists:
        world.stack.apply(manifest(issuer, many(1)))

    def overtake(_, send):
        world.upload_manifest(manifest(issuer, many(3)))
        return send()

    plan = write(tmp_path, manifest(issuer, many(2)))
    upload = {"operation": "PutObject", "target": f"input/{issuer}/manifest.yaml"}
    with world.proxy.inject("", overtake, **upload, times=1):
        refused = world.stack.cli("apply", plan, "--yes", "--json", code=1)

    assert json.loads(refused.stdout)["error"]["reason"] == "Conflict"
    world.stack.settle()
    assert len(world.identities(issuer)) == 3


def test_apply_notices_that_its_manifest_was_deleted(world, issuer, key, tmp_path):
    stack, name = world.stack, f"input/{issuer}/manifest.yaml"
    stack.apply(manifest(issuer), key.jwks)
    plan = write(tmp_path, manifest(issuer, cacheFor="9m"))

    def delete_after(_, send):
        response = send()
        world.delete(name)
        return response

    deleting = world.proxy.inject("", delete_after, operation="PutObject", target=name)
    with stack.events_paused(), deleting:
        refused = stack.cli("apply", plan, "--yes", "--json", "--timeout", "15s", code=1)

    assert json.loads(refused.stdout)["error"]["reason"] == "Conflict"


def test_apply_waits_through_a_brief_outage_of_s3(world, issuer, key, tmp_path):
    stack = world.stack
    stack.apply(manifest(issuer), key.jwks)
    plan = write(tmp_path, manifest(issuer, many(1)))

    def is_waiting(call):
        return call.function is None and any(c.write and c.service == "s3" for c in calls)

    # One more failure than the attempts of a single read.
    outage = world.proxy.fail(service="s3", target="/status/", where=is_waiting, times=5)
    with world.proxy.record() as calls, outage as fault:
        stack.cli("apply", plan, "--yes")

    assert len(fault.hits) == 5
    assert world.accepting(issuer, key, "app-0", "apps/app-0") == {"tailscale"}


def test_a_new_issuer_inherits_no_upload_that_came_after_the_teardown(world, issuer, key):
    stack, late, leaked, new = world.stack, Key.ec(), Key.ec(), Key.ec()
    stack.apply(manifest(issuer), key.jwks)
    stack.destroy(issuer)

    stack.upload(issuer, "keys/watcher", late.jwks)
    stack.upload(issuer, "abandon/tailscale")
    stack.upload(issuer, f"revoke/{leaked.kid}")
    stack.settle()
    status = stack.apply(manifest(issuer), jwks(new, leaked))

    assert world.served(issuer) == {new.kid}
    assert status["inputs"].keys() == {"manifest.yaml", "keys/cluster", f"revoke/{leaked.kid}"}


LOSSES = {
    "state": ("state/", "status/"),
    "every copy": ("state/", "status/", "recovery/"),
}


@pytest.mark.parametrize("lost", LOSSES.values(), ids=LOSSES)
def test_lost_state_confirms_no_held_removal(world, issuer, key, lost):
    stack = world.stack
    stack.apply(manifest(issuer, many(7)), key.jwks)
    before, outputs = world.identities(issuer), stack.parameters(issuer)
    held = stack.apply(manifest(issuer, many(1)), ready=False)["inputs"]["manifest.yaml"]

    world.erase(issuer, *lost)
    stack.sweep(issuer)
    stack.sweep(issuer)

    assert (world.identities(issuer), stack.parameters(issuer)) == (before, outputs)
    assert "RemovalHeld" in complaints(world.status(issuer))
    stack.upload(issuer, "confirm", held["versionId"])
    stack.wait(issuer, timeout=30)
    assert len(world.identities(issuer)) == 1


def test_lost_state_confirms_no_held_change_of_key_source(world, issuer, key):
    stack, others = world.stack, world.kms_keys()
    stack.apply(manifest(issuer, **QUICK_KMS), ready=False)
    stack.wait(issuer)
    served = world.served(issuer)
    stack.apply(manifest(issuer, keys={"retain": "0s"}), key.jwks, ready=False)

    world.erase(issuer, *LOSSES["every copy"])
    stack.sweep(issuer)
    stack.sweep(issuer)

    assert {state for k, state in world.kms_keys().items() if k not in others} == {"Enabled"}
    assert world.served(issuer) == served
    assert world.status(issuer)["inputs"]["manifest.yaml"]["reason"] == "RemovalHeld"


def with_parameter(issuer, name):
    web = identity(tailscale={"parameters": {"client-id": f"/safety-extra/{name}"}})
    return manifest(issuer, {"web": web})


def test_lost_state_frees_no_claim(world, issuer, key):
    stack, rival = world.stack, f"{issuer}-rival"
    stack.apply(with_parameter(issuer, issuer), key.jwks)
    before = stack.parameters("/safety-extra")
    world.erase(issuer, "state/")

    status = stack.apply(manifest(rival), key.jwks, ready=False)
    assert status["inputs"]["keys/cluster"].get("reason") == "Claimed"
    assert world.served(rival) == set()

    status = stack.apply(with_parameter(rival, issuer), Key.ec().jwks, ready=False)
    assert "Claimed" in complaints(status)
    assert stack.parameters("/safety-extra") == before

    # Nor does the second copy keep a claim that its owner has given up.
    stack.sweep(issuer)
    stack.destroy(issuer)
    stack.upload(rival, "keys/cluster", key.jwks)
    stack.wait(rival, timeout=30)
    assert key.kid in world.served(rival)


@pytest.mark.parametrize("stage", ["rotate", "register"])
def test_a_claim_that_a_crash_left_is_released(world, issuer, key, stage):
    stack, wanted, rival = world.stack, Key.ec(), f"{issuer}-rival"
    plain = manifest(issuer, {"web": identity("tailscale")})
    stack.apply(plain, key.jwks)

    crash = world.proxy.kill(operation="PutObject", target=f"state/claims/{stage}/")
    with stack.events_paused():
        if stage == "rotate":
            stack.upload(issuer, "keys/next", wanted.jwks)
        else:
            world.upload_manifest(with_parameter(issuer, issuer))
        with crash as killed:
            for each in STAGES[: STAGES.index(stage) + 1]:
                with suppress(FunctionError):
                    stack.invoke(each, {"issuer": issuer})
        assert killed.hits
        stack.remove(issuer, "keys/next")
        world.upload_manifest(plain)
        world.expire_leases(issuer)
    stack.sweep(issuer)

    assert stack.apply(with_parameter(rival, issuer), wanted.jwks)["ready"]
