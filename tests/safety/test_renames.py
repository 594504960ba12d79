"""A rename keeps the object, and what only looks like one is held."""

import pytest

from harness.terminal import write
from safety.world import OTHER, PARTIES, identity, manifest, many, writes

WEB = identity(*PARTIES)
RENAMED = {"site": WEB | {"renamedFrom": "web"}}


def outside(calls):
    """The writes that reach a party or SSM."""
    return writes(call for call in calls if call.service in ("iam", "ssm", *PARTIES))


def objects(world, issuer, name):
    """What tells an identity's objects from copies of them, going by its parameters."""
    found = world.stack.parameters(f"/{world.stack.name}/issuers/{issuer}/identities/{name}")
    role = world.aws.iam.get_role(RoleName=found["aws/role-arn"].rpartition("/")[2])["Role"]
    account = world.grafana.whoami(found.pop("grafana/token"))
    return found | {"role-id": role["RoleId"], "account": account and account["id"]}


def names(world, issuer):
    return {name.split("/")[1] for name in world.stack.parameters(issuer) if "/" in name}


def test_a_rename_keeps_every_object_and_moves_the_outputs(world, issuer, key):
    stack = world.stack
    stack.apply(manifest(issuer, {"web": WEB}), key.jwks)
    before = objects(world, issuer, "web")
    old_token = stack.parameters(issuer)["identities/web/grafana/token"]

    status = stack.apply(manifest(issuer, RENAMED))

    assert objects(world, issuer, "site") == before
    assert names(world, issuer) == status["outputs"].keys() == {"site"}
    assert world.accepting(issuer, key, "site") == set(PARTIES)
    assert world.grafana.whoami(old_token), "a workload may not have read the new one yet"
    assert status["repairs"] == []
    token = key.token(stack.url(issuer), "apps/web", before["aws/audience"])
    workload = world.aws.assume_with_token(before["aws/role-arn"], token)
    parameter = status["parameters"]["site"]["grafana"]["token"]
    workload.ssm.get_parameter(Name=parameter, WithDecryption=True)

    with world.proxy.record() as calls:
        stack.apply(manifest(issuer, {"site": WEB}))
        stack.sweep(issuer)
        world.erase(issuer, "state/", "status/", "recovery/")
        stack.wait(issuer, timeout=20)
    assert outside(calls) == []
    assert objects(world, issuer, "site") == before

    stack.destroy(issuer)
    assert world.inventory(issuer) == {}


def test_a_rename_reaches_parties_that_were_down_until_its_line_was_deleted(world, issuer, key):
    stack = world.stack
    stack.apply(manifest(issuer, {"web": WEB}), key.jwks)
    before = objects(world, issuer, "web")

    with world.proxy.fail(403, where=lambda call: call.service in ("iam", *PARTIES)):
        for identities in (RENAMED, {"site": WEB}):
            status = stack.apply(manifest(issuer, identities), ready=False)
            assert status["inputs"]["manifest.yaml"]["accepted"], status["inputs"]
    # An output may have moved already, but it is never missing under both names.
    meanwhile = world.accepting(issuer, key, "web") | world.accepting(issuer, key, "site")
    assert meanwhile == set(PARTIES)

    stack.wait(issuer, timeout=20)
    assert objects(world, issuer, "site") == before
    assert names(world, issuer) == {"site"}


def test_a_new_identity_with_the_old_name_gets_objects_of_its_own(world, issuer, key):
    stack = world.stack
    stack.apply(manifest(issuer, {"web": WEB}), key.jwks)
    before = objects(world, issuer, "web")
    stack.apply(manifest(issuer, RENAMED))

    stack.apply(manifest(issuer, {"site": WEB, "web": identity(*PARTIES, account="apps/new")}))

    assert objects(world, issuer, "site") == before
    assert objects(world, issuer, "web")["aws/role-arn"] == before["aws/role-arn"] + "-2"
    assert world.accepting(issuer, key, "site") == set(PARTIES)
    assert world.accepting(issuer, key, "web", "apps/new") == set(PARTIES)
    # A Grafana token does not depend on who presents it.
    assert world.accepting(issuer, key, "site", "apps/new") == {"grafana"}
    assert len(world.accounts(issuer)) == 2
    with world.proxy.record() as calls:
        stack.sweep(issuer)
    assert outside(calls) == []


def test_renaming_many_identities_needs_no_confirmation(world, issuer, key):
    before = world.stack.apply(manifest(issuer, many(7)), key.jwks)["outputs"]
    renamed = {f"new-{name}": each | {"renamedFrom": name} for name, each in many(7).items()}
    after = world.stack.apply(manifest(issuer, renamed))["outputs"]
    assert after == {f"new-{name}": outputs for name, outputs in before.items()}
    assert len(world.identities(issuer)) == 7


SLIPS = {
    "unsaid": {"site": identity("tailscale")} | OTHER,
    "misspelt": {"site": identity("tailscale", account="apps/site") | {"renamedFrom": "wbe"}}
    | OTHER,
    "occupied": {"other": OTHER["other"] | {"renamedFrom": "web"}},
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_rename_that_would_lose_an_object_is_held(world, issuer, key, slip):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")} | OTHER), key.jwks)
    before = world.identities(issuer), world.stack.parameters(issuer)

    status = world.stack.apply(manifest(issuer, SLIPS[slip]), ready=False)

    assert (world.identities(issuer), world.stack.parameters(issuer)) == before
    held = status["inputs"]["manifest.yaml"]
    assert held["reason"] == "RemovalHeld"
    said = "renamedFrom: web" if slip == "unsaid" else "rename"
    assert said in held["message"] + held["hint"]


def test_dropping_the_line_that_named_an_object_keeps_it(world, issuer, key):
    stack, subject = world.stack, "system:serviceaccount:apps:web"
    theirs = world.tailscale.create_identity(
        issuer=stack.url(issuer), subject=subject, scopes=["dns"]
    )
    account = world.grafana.create_account(f"{issuer} by hand")
    named = identity(
        "vault",
        aws={"roleName": f"named-{issuer}"},
        tailscale={"adopt": theirs["id"]},
        grafana={"adopt": str(account["id"])},
    )
    stack.apply(manifest(issuer, {"web": named}), key.jwks)
    before = objects(world, issuer, "web")

    stack.apply(manifest(issuer, {"web": WEB}))

    assert objects(world, issuer, "web") == before
    assert world.accepting(issuer, key) == set(PARTIES)
    stack.destroy(issuer)
    assert [found["id"] for found in world.identities(issuer)] == [theirs["id"]]
    assert [found["id"] for found in world.accounts(issuer)] == [account["id"]]


def test_validate_refuses_a_rename_that_cannot_be_meant(world, tmp_path):
    def validate(code, **sources):
        identities = {
            name: identity("tailscale", account=f"apps/{name}") | {"renamedFrom": source}
            for name, source in sources.items()
        }
        path = write(tmp_path, manifest("home", identities | OTHER))
        done = world.stack.cli("validate", path, code=code)
        return done.stdout + done.stderr

    validate(0, site="web")
    assert "renamedFrom" in validate(1, site="site")
    assert "renamedFrom" in validate(1, site="other")
    assert "renamedFrom" in validate(1, site="web", shop="web")


def test_an_old_name_that_is_used_again_while_the_party_is_down_gets_nothing(world, issuer, key):
    stack, web = world.stack, identity("tailscale")
    before = stack.apply(manifest(issuer, {"web": web}), key.jwks)["outputs"]["web"]

    with world.proxy.fail(403, service="tailscale"):
        stack.apply(manifest(issuer, {"site": web | {"renamedFrom": "web"}}), ready=False)
        newcomer = identity("tailscale", account="apps/new")
        stack.apply(manifest(issuer, {"site": web, "web": newcomer}), ready=False)
    stack.sweep(issuer)

    after = world.status(issuer)["outputs"]
    assert after["site"] == before != after["web"]
