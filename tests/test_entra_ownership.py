"""A credential's name cannot change, so only keywell's record says whether it may be deleted."""

import copy
import json
import re

import pytest

from fakes.entra_world import WEB, adopting, connected, on, written
from harness.stack import FunctionError, condition
from safety.world import World, complaints, manifest


@pytest.fixture(scope="module")
def azure(cloud):
    with connected(cloud, "azure-owned") as azure:
        yield azure


@pytest.fixture
def other(azure, issuer):
    """Keeps a manifest from removing all of its objects, which would be held."""
    return {"other": on(azure.entra.add_application(f"{issuer}-other"), "apps/other")}


@pytest.mark.slow
def test_a_foreign_credential_is_left_alone_until_it_is_adopted(azure, issuer, key, other):
    stack, parents = azure.stack, azure.parents(issuer)
    for parent in map(azure.entra.parent, parents):
        note = {} if parent.resource_id else {"description": "made by hand"}
        azure.tenant.put(parent, "By-Hand", issuer=stack.url(issuer), subject=WEB, **note)
    theirs, adopted = copy.deepcopy(azure.credentials(*parents)), {}

    for name, parent in zip(("web", "mail"), parents, strict=True):
        status = stack.apply(
            manifest(issuer, {name: on(parent)} | adopted | other), key.jwks, ready=False
        )
        assert condition(status, "Registered")["reason"] == "Foreign"
        assert azure.outputs(issuer, name) == {}
        adopted[name] = adopting(re.search(r"Entra credential (\S+) exists", complaints(status))[1])
    with azure.proxy.record() as calls:
        azure.apply(manifest(issuer, adopted | other))
    assert (azure.credentials(*parents), written(calls)) == (theirs, [])
    assert all(azure.gets_in(issuer, key, name) for name in adopted)

    moved = {name: each | {"serviceAccount": "apps/moved"} for name, each in adopted.items()}
    stack.apply(manifest(issuer, moved | other))
    assert all(azure.gets_in(issuer, key, name, "apps/moved") for name in adopted)
    stack.destroy(issuer)
    kept = [(each.name, each.description) for each in azure.credentials(*parents)]
    assert kept == [("By-Hand", None), ("By-Hand", "made by hand")]


def test_a_retained_credential_outlasts_everything(azure, issuer, key, other):
    stack, parents = azure.stack, azure.parents(issuer)
    retained = {
        name: on(parent, deletionPolicy="retain")
        for name, parent in zip(("web", "mail"), parents, strict=True)
    }
    # So `web`'s name is that of a credential to delete.
    stack.apply(manifest(issuer, retained | {"web": on(parents[0])} | other), key.jwks)
    stack.apply(manifest(issuer, retained | other))
    held = copy.deepcopy(azure.credentials(*parents))
    # A neighbour on each parent makes keywell look at it in every run.
    other |= {f"near-{n}": on(parent, "apps/near") for n, parent in enumerate(parents)}

    with azure.never_locked_out(azure.token(issuer, key), *parents):
        stack.apply(manifest(issuer, other))
        assert azure.outputs(issuer) == {}
        stack.sweep(issuer)

        back = adopting(f"{parents[1]}/{held[1].name}")
        stack.apply(manifest(issuer, other | {"mail": back}))
        assert azure.gets_in(issuer, key, "mail")
        stack.apply(manifest(issuer, other))

        left = json.dumps(azure.lose_state(issuer)["leftBehind"])
        assert [each.name for each in held if each.name not in left] == []
        stack.sweep(issuer)
    stack.destroy(issuer)
    assert azure.credentials(*parents) == held


@pytest.mark.slow
def test_a_teardown_goes_by_the_policy_in_force(azure, issuer, key):
    """And not by the one under which the credential was named."""
    stack, parents = azure.stack, azure.parents(issuer)
    for policies in (("delete", "retain"), ("retain", "delete")):
        web, mail = (on(it, deletionPolicy=p) for it, p in zip(parents, policies, strict=True))
        stack.apply(manifest(issuer, {"web": web, "mail": mail}), key.jwks)
    held = copy.deepcopy(azure.credentials(parents[0]))
    stack.destroy(issuer)
    assert azure.credentials(*parents) == held

    # The next issuer of that name has the same marker.
    stack.apply(manifest(issuer, {"near": on(parents[0], "apps/near")}), key.jwks)
    stack.destroy(issuer)
    assert azure.credentials(*parents) == held


@pytest.mark.slow
def test_a_move_to_another_connection_keeps_the_credential(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    azure.connect(issuer)

    def through(connection):
        identities = [on(parent, connection=connection) for parent in parents]
        return manifest(issuer, dict(zip(("web", "mail"), identities, strict=True)))

    stack.apply(through("entra"), key.jwks)
    with azure.never_locked_out(azure.token(issuer, key), *parents):
        stack.apply(through(issuer), ready=False)
        azure.skip_the_wait(issuer)
        stack.sweep(issuer)
    assert complaints(stack.status(issuer)) == ""
    assert all(azure.gets_in(issuer, key, name, at=issuer) for name in ("web", "mail"))
    assert (azure.outputs(issuer), stack.status(issuer)["leftBehind"]) == ({}, [])
    stack.destroy(issuer)
    assert azure.credentials(*parents) == []


@pytest.mark.parametrize("kind", [0, 1], ids=["arm", "graph"])
@pytest.mark.slow
def test_a_crash_after_the_create_leaves_no_orphan(azure, issuer, key, other, kind):
    stack, parent = azure.stack, azure.parents(issuer)[kind]
    stack.apply(manifest(issuer, other), key.jwks)

    # With no events, nothing runs again before the identity is gone.
    with stack.events_paused():
        azure.world.upload_manifest(manifest(issuer, {"web": on(parent)} | other))
        for stage in ("rotate", "publish"):
            stack.invoke(stage, {"issuer": issuer})
        with azure.proxy.kill(service="entra", write=True), pytest.raises(FunctionError):
            stack.invoke("register", {"issuer": issuer})
        assert (len(azure.credentials(parent)), azure.outputs(issuer)) == (1, {})
        azure.world.upload_manifest(manifest(issuer, other))
        azure.world.expire_leases(issuer)
        stack.sweep(issuer)
    assert (azure.credentials(parent), complaints(stack.status(issuer))) == ([], "")


@pytest.mark.slow
def test_lost_state_finds_the_same_credentials(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    identities = {"web": on(parents[0]), "mail": on(parents[1])}
    stack.apply(manifest(issuer, identities), key.jwks)
    renamed = {f"new-{name}": each | {"renamedFrom": name} for name, each in identities.items()}
    stack.apply(manifest(issuer, renamed))
    # Now neither credential of the managed identity has its identity's name.
    later = {f"new-{name}": each for name, each in identities.items()}
    later["web"] = on(parents[0], "apps/other")
    outputs = stack.apply(manifest(issuer, later))["outputs"]
    assert azure.gets_in(issuer, key, "new-web")
    assert azure.gets_in(issuer, key, "web", "apps/other")

    with azure.proxy.record() as calls:
        status = azure.lose_state(issuer)
    assert (status["outputs"], status["leftBehind"], written(calls)) == (outputs, [], [])
    stack.destroy(issuer)
    assert azure.credentials(*parents) == []


def test_a_restore_keeps_a_credential_on_a_parent_that_only_ssm_knows(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    world = World(stack, None, None, None)
    stack.apply(manifest(issuer, {"web": on(parents[0])}), key.jwks)
    backup = world.backup(issuer)
    stack.apply(manifest(issuer, {"web": on(parents[0]), "mail": on(parents[1])}))
    outputs = stack.parameters(issuer)

    world.restore(issuer, backup)
    assert "RemovalHeld" in complaints(stack.status(issuer))
    assert stack.parameters(issuer) == outputs
    assert azure.gets_in(issuer, key, "mail")
    stack.destroy(issuer)
    assert azure.credentials(*parents) == []


@pytest.mark.slow
def test_a_deleted_parent_does_not_block_a_teardown(azure, issuer, key, other):
    stack, parents = azure.stack, azure.parents(issuer)
    identities = {"web": on(parents[0]), "mail": on(parents[1])}
    stack.apply(manifest(issuer, identities | other), key.jwks)
    for parent in parents:
        azure.tenant.delete(azure.entra.parent(parent))

    stack.sweep(issuer)
    assert not stack.status(issuer)["ready"]
    assert azure.gets_in(issuer, key, "other", "apps/other")
    stack.cli("destroy", issuer, "--yes", "--timeout", "30s")
    assert (azure.entra.trust(stack.url(issuer)), stack.parameters(issuer)) == ({}, {})
    assert stack.status(issuer)["leftBehind"] == []


def test_keywells_own_application_is_no_parent(azure, issuer, key):
    stack, client_id = azure.stack, azure.connect(issuer)["clientId"]
    own = azure.entra.parent(client_id)
    # So that Entra itself would allow it.
    azure.tenant.give(own, own)
    before = copy.deepcopy(azure.credentials(client_id))

    for block in ({"application": client_id.upper()}, {"adopt": f"{client_id}/register"}):
        web = {"serviceAccount": "apps/web", "entra": block | {"connection": issuer}}
        status = stack.apply(manifest(issuer, {"web": web}), key.jwks, ready=False)
        assert "keywell itself" in complaints(status)
        assert azure.credentials(client_id) == before


@pytest.mark.slow
def test_a_connection_that_is_pointed_at_another_tenant(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    home, elsewhere = azure.connect(issuer), azure.entra.add_tenant()
    identities = [on(parent, connection=issuer) for parent in parents]
    stack.apply(manifest(issuer, dict(zip(("web", "mail"), identities, strict=True))), key.jwks)

    stranger = azure.connection(elsewhere)
    connect = (*azure.connect_command(issuer, elsewhere), "--client-id", stranger["clientId"])
    assert "--abandon" in stack.cli(*connect, "--yes", code=1).stderr

    stack.connect(issuer, stranger)
    with azure.proxy.record() as calls:
        stack.sweep(issuer)
        assert condition(stack.status(issuer), "Registered")["reason"] == "OtherServer"
        assert all(azure.gets_in(issuer, key, name, at=issuer) for name in ("web", "mail"))
        # There the application is not found, which must not be taken for its deletion.
        stack.upload(issuer, "destroy", stack.status(issuer)["uid"])
        stack.settle()
        stack.sweep(issuer)
    assert (stack.status(issuer)["lifecycle"] != "destroyed", written(calls)) == (True, [])

    stack.connect(issuer, home)
    stack.wait(issuer, lambda status: status["lifecycle"] == "destroyed", timeout=20)
    assert azure.credentials(*parents) == []
