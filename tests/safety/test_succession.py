"""An object in service goes only when it is plainly unwanted, and its successor works."""

import pytest

from harness.aws import policy
from harness.stack import condition
from harness.terminal import write
from harness.workload import Workload
from safety.world import OTHER, PARTIES, complaints, identity, manifest, many, writes

CREATE = {"service": "tailscale", "operation": "POST /tailnet/-/keys"}


def at_parties(calls):
    return writes(call for call in calls if call.service in ("iam", *PARTIES))


def in_service(world, issuer):
    return world.identities(issuer), world.trust(issuer), world.stack.parameters(issuer)


def confirm(world, status):
    version = status["inputs"]["manifest.yaml"]["versionId"]
    world.stack.upload(status["name"], "confirm", version)
    world.stack.settle()
    return world.status(status["name"])


def is_held(status):
    return status["inputs"]["manifest.yaml"].get("reason") == "RemovalHeld"


def test_a_misspelt_connection_loses_nothing(world, issuer, key):
    plan = manifest(issuer, {"web": identity(*PARTIES)})
    world.stack.apply(plan, key.jwks)
    before = in_service(world, issuer)
    typos = {party: {"connection": party[:-1]} for party in ("tailscale", "vault", "grafana")}

    status = world.stack.apply(manifest(issuer, {"web": identity("aws", **typos)}), ready=False)
    world.stack.sweep(issuer)

    assert world.accepting(issuer, key) == set(PARTIES)
    assert condition(status, "Registered")["status"] == "False"
    world.stack.apply(plan)
    assert in_service(world, issuer) == before


def test_a_typo_in_many_identities_is_held_and_harmless_even_if_confirmed(world, issuer, key):
    world.stack.apply(manifest(issuer, many(12)), key.jwks)
    before, typo = in_service(world, issuer), many(12)
    for each in typo.values():
        each["tailscale"]["connection"] = "tailscal"

    status = world.stack.apply(manifest(issuer, typo), ready=False)
    assert in_service(world, issuer) == before
    assert is_held(status)

    status = confirm(world, status)
    assert (is_held(status), status["ready"]) == (False, False)
    assert in_service(world, issuer) == before

    # Going back removes nothing that exists, so it needs no confirmation.
    world.stack.apply(manifest(issuer, many(12)))
    assert in_service(world, issuer) == before


@pytest.mark.parametrize("refused", [CREATE, {"operation": "PutParameter"}], ids=["party", "ssm"])
def test_a_move_to_another_connection_waits_for_the_new_outputs(world, issuer, key, refused):
    stack = world.stack
    stack.connect(issuer, world.tailscale.connection())
    stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    moved = manifest(issuer, {"web": identity(tailscale={"connection": issuer})})

    with world.proxy.fail(400, **refused) as fault:
        assert not stack.apply(moved, ready=False)["ready"]
    assert fault.hits
    assert world.accepting(issuer, key) == {"tailscale"}

    assert stack.invoke("register", {"issuer": issuer})["notReady"] == 0
    [successor] = world.identities(issuer)
    client_ids = {n: v for n, v in stack.parameters(issuer).items() if n.endswith("client-id")}
    assert client_ids == {f"identities/web/{issuer}/client-id": successor["id"]}


def make_adoptable(world, issuer, party):
    """What `adopt` takes, and a part of the target of each call that changes it."""
    url = world.stack.url(issuer)
    if party == "tailscale":
        made = world.tailscale.create_identity(issuer=url, subject="theirs", scopes=["dns"])
        return made["id"], made["id"]
    if party == "grafana":
        made = world.grafana.create_account(f"{issuer} by hand")
        return str(made["id"]), f"/serviceaccounts/{made['id']}"
    if party == "aws":
        name, path = f"theirs-{issuer}", f"/{world.stack.name}/workloads/"
        ec2 = {"Service": "ec2.amazonaws.com"}
        trust = policy({"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": ec2})
        world.aws.iam.create_role(RoleName=name, Path=path, AssumeRolePolicyDocument=trust)
        return name, name
    mount = f"theirs-{issuer}"
    config = {"oidc_discovery_url": url, "bound_issuer": url}
    role = {"role_type": "jwt", "user_claim": "sub", "bound_audiences": ["vault"]}
    world.vault.request("POST", f"sys/auth/{mount}", type="jwt").raise_for_status()
    world.vault.request("POST", f"auth/{mount}/config", **config).raise_for_status()
    world.vault.request("POST", f"auth/{mount}/role/app", **role).raise_for_status()
    return f"{mount}/app", mount


@pytest.mark.parametrize("party", PARTIES)
def test_an_adoption_that_the_party_refuses_keeps_what_is_in_service(world, issuer, key, party):
    stack = world.stack
    stack.apply(manifest(issuer, {"web": identity(party)}), key.jwks)
    outputs = stack.parameters(issuer)
    theirs, target = make_adoptable(world, issuer, party)
    adopting = manifest(issuer, {"web": identity(**{party: {"adopt": theirs}})})

    service = "iam" if party == "aws" else party
    with world.proxy.fail(400, service=service, target=target, write=True) as fault:
        assert not stack.apply(adopting, ready=False)["ready"]
        stack.sweep(issuer)
    assert fault.hits
    assert world.accepting(issuer, key) == {party}
    assert stack.parameters(issuer) == outputs

    stack.wait(issuer, timeout=20)
    assert world.accepting(issuer, key) == {party}
    assert stack.parameters(issuer) != outputs
    left = world.trust(issuer)
    assert not left.keys() & {"roles", "vault"}
    assert len(left.get("tailscale", []) + left.get("grafana", [])) <= 1


def test_a_confirmed_replacement_that_the_party_refuses_keeps_the_old_object(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")} | OTHER), key.jwks)
    before = in_service(world, issuer)

    with world.proxy.fail(400, **CREATE) as fault:
        replaced = manifest(issuer, {"site": identity("tailscale")} | OTHER)
        status = confirm(world, world.stack.apply(replaced, ready=False))
    assert fault.hits
    assert in_service(world, issuer) == before
    assert not status["ready"]

    world.stack.wait(issuer, timeout=20)
    assert world.accepting(issuer, key, "site") == {"tailscale"}
    assert len(world.identities(issuer)) == 2


def test_dropping_one_party_from_many_identities_is_held(world, issuer, key):
    both = {name: each | {"aws": {}} for name, each in many(8).items()}
    world.stack.apply(manifest(issuer, both), key.jwks)

    status = world.stack.apply(manifest(issuer, many(8)), ready=False)

    assert len(world.roles(issuer)) == 8
    assert is_held(status)
    assert confirm(world, status)["ready"]
    assert (len(world.roles(issuer)), len(world.identities(issuer))) == (0, 8)


def test_another_party_is_no_successor(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    status = world.stack.apply(manifest(issuer, {"web": identity("aws")}), ready=False)
    assert world.accepting(issuer, key) == {"tailscale"}
    assert is_held(status)


@pytest.mark.parametrize(
    ("party", "read"),
    [("tailscale", "GET /tailnet/-/keys/{id}"), ("vault", "GET /auth/{mount}/role/{name}")],
    ids=["tailscale", "vault"],
)
def test_a_404_for_what_the_list_shows_replaces_nothing(world, issuer, key, party, read):
    status = world.stack.apply(manifest(issuer, {"web": identity(party)}), key.jwks)
    before, outputs = in_service(world, issuer), status["outputs"]["web"][party]
    target = outputs.get("client-id") or outputs["mount"]

    with world.proxy.record() as calls:
        with world.proxy.fail(404, service=party, operation=read, target=target):
            world.stack.sweep(issuer)
            world.stack.sweep(issuer)
        said = complaints(world.status(issuer))
        world.stack.sweep(issuer)

    assert at_parties(calls) == []
    assert in_service(world, issuer) == before
    assert "Unavailable" in said
    assert world.status(issuer)["ready"]


def test_a_404_for_a_delete_is_no_proof_that_it_is_gone(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)

    with world.proxy.fail(404, service="tailscale", operation="DELETE /tailnet/-/keys/{id}"):
        world.stack.upload(issuer, "destroy", world.status(issuer)["uid"])
        world.stack.settle()
        world.stack.sweep(issuer)

    world.stack.wait(issuer, lambda status: status["lifecycle"] == "destroyed", timeout=20)
    assert world.inventory(issuer) == {}


@pytest.mark.parametrize("then", ["taken-back", "removed", "destroyed"])
def test_a_restored_bucket_keeps_what_was_added_since(world, issuer, key, then, tmp_path):
    stack, old = world.stack, manifest(issuer, OTHER)
    new = manifest(issuer, {"web": identity(*PARTIES)} | OTHER)
    stack.apply(old, key.jwks)
    backup, without = world.backup(issuer), in_service(world, issuer)
    stack.apply(new)
    before = in_service(world, issuer)

    world.restore(issuer, backup)

    assert world.accepting(issuer, key) == set(PARTIES)
    assert in_service(world, issuer) == before
    assert condition(world.status(issuer), "Registered")["reason"] == "RemovalHeld"

    if then == "taken-back":
        stack.cli("apply", write(tmp_path, new), "--yes", "--timeout", "30s")
        assert in_service(world, issuer) == before
    elif then == "removed":
        stack.cli("apply", write(tmp_path, old), "--yes", "--allow-removal", "--timeout", "30s")
        assert in_service(world, issuer) == without
    else:
        stack.cli("destroy", issuer, "--yes", "--timeout", "30s")
        assert world.inventory(issuer) == {}


def test_a_restored_bucket_keeps_an_object_that_has_moved_since(world, issuer, key):
    stack = world.stack
    stack.connect(issuer, world.tailscale.connection())
    stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    backup = world.backup(issuer)
    stack.apply(manifest(issuer, {"web": identity(tailscale={"connection": issuer})}))
    [moved] = world.identities(issuer)

    world.restore(issuer, backup)

    assert moved in world.identities(issuer)
    assert stack.parameters(issuer)[f"identities/web/{issuer}/client-id"] == moved["id"]
    assert condition(world.status(issuer), "Registered")["reason"] == "RemovalHeld"


@pytest.mark.parametrize("name", ["web", "renamed"])
def test_an_object_waits_for_its_look_alike_although_its_identity_stays(world, issuer, key, name):
    stack = world.stack
    stack.apply(manifest(issuer, {"web": identity("tailscale", "aws")}), key.jwks)
    before = world.identities(issuer)
    staying = identity("aws") | ({} if name == "web" else {"renamedFrom": "web"})
    split = manifest(issuer, {name: staying, "site": identity("tailscale")})

    with world.proxy.fail(400, **CREATE):
        confirm(world, stack.apply(split, ready=False))
        assert world.identities(issuer) == before

    stack.sweep(issuer)
    [successor] = world.identities(issuer)
    assert successor["id"] == world.status(issuer)["outputs"]["site"]["tailscale"]["client-id"]


def test_retain_counts_although_the_party_never_heard_of_it(world, issuer, key):
    stack = world.stack
    outputs = stack.apply(manifest(issuer, {"web": identity("tailscale")} | OTHER), key.jwks)
    retained = identity(tailscale={"deletionPolicy": "retain"})

    with world.proxy.fail(403, service="tailscale"):
        stack.apply(manifest(issuer, {"web": retained} | OTHER), ready=False)
        stack.apply(manifest(issuer, OTHER), ready=False)
    stack.sweep(issuer)

    client_id = outputs["outputs"]["web"]["tailscale"]["client-id"]
    assert client_id in [found["id"] for found in world.identities(issuer)]
    assert client_id in world.status(issuer)["leftBehind"][0]["object"]


def test_a_vault_mount_passes_to_a_new_connection_to_the_same_server(world, issuer, key):
    stack, vault = world.stack, world.vault
    stack.connect(issuer, vault.connection())
    old = identity("vault")
    new = identity(vault={"connection": issuer, "audience": "vault"})
    stack.apply(manifest(issuer, {"web": old, "api": old}), key.jwks)
    token = Workload(stack, issuer, key).vault_token(vault)

    half = stack.apply(manifest(issuer, {"web": new, "api": old}), ready=False)
    assert "the same Vault" in complaints(half)

    status = stack.apply(manifest(issuer, {"web": new, "api": new}))
    assert vault.is_live(token)
    assert status["outputs"]["web"].keys() == {issuer}
    assert not any("/vault/" in name for name in stack.parameters(issuer))
    stack.destroy(issuer)
    assert world.inventory(issuer) == {}


def test_an_adopted_object_moves_to_another_connection_to_its_server(world, issuer, key):
    stack = world.stack
    stack.connect(issuer, world.tailscale.connection())
    theirs = world.tailscale.create_identity(
        issuer=stack.url(issuer), subject="system:serviceaccount:apps:web", scopes=["dns"]
    )["id"]
    stack.apply(manifest(issuer, {"web": identity(tailscale={"adopt": theirs})}), key.jwks)

    moved = identity(tailscale={"adopt": theirs, "connection": issuer})
    status = stack.apply(manifest(issuer, {"web": moved}))

    assert [found["id"] for found in world.identities(issuer)] == [theirs]
    assert status["outputs"]["web"].keys() == {issuer}
    assert status["leftBehind"] == []


def test_a_restored_bucket_keeps_the_role_that_has_replaced_its_own(world, issuer, key):
    stack, old, new = world.stack, f"old-{issuer}", f"new-{issuer}"
    stack.apply(manifest(issuer, {"web": identity(aws={"roleName": old})}), key.jwks)
    backup = world.backup(issuer)
    stack.apply(manifest(issuer, {"web": identity(aws={"roleName": new})}))
    before = world.role(new)

    world.restore(issuer, backup)

    assert world.role(new) == before
    assert condition(world.status(issuer), "Registered")["reason"] == "RemovalHeld"


def test_a_vault_mount_that_passes_on_is_not_deleted_with_its_last_role(world, issuer, key):
    stack = world.stack
    stack.connect(issuer, world.vault.connection())
    stack.apply(manifest(issuer, {"web": identity("vault")} | OTHER), key.jwks)
    job = identity(account="apps/job", vault={"connection": issuer})

    with world.proxy.record() as calls:
        stack.apply(manifest(issuer, {"job": job} | OTHER))

    assert not any("sys/auth" in call.target for call in calls if call.request.method == "DELETE")
    assert world.vault.read(f"{world.mount_path(issuer)}/role/job")
