"""A Grafana token stays with its identity, and its parameter holds one that works."""

from contextlib import contextmanager, suppress

import pytest
from botocore.exceptions import ClientError

from harness.tokens import Key
from harness.workload import Workload
from safety.world import complaints, identity, manifest


def storing(parameter, role="Viewer", account="apps/web"):
    grafana = {"role": role, "parameters": {"token": parameter}}
    return identity("aws", account=account, grafana=grafana)


def pair(issuer, viewers, admins):
    viewer = storing(viewers, "Viewer", "apps/viewer")
    return manifest(issuer, {"viewer": viewer, "admin": storing(admins, "Admin", "apps/admin")})


def read(session, name):
    with suppress(ClientError):
        return session.ssm.get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]
    return None


@contextmanager
def watching(world, sessions, names):
    """Collects all that each session can read of the parameters' versions, after every write."""
    seen = {who: set() for who in sessions}
    versions = [f"{name}{version}" for name in names for version in ("", ":1", ":2")]

    def look():
        for who, session in sessions.items():
            seen[who] |= {read(session, version) for version in versions} - {None}

    def effect(_, send):
        response = send()
        look()
        return response

    look()
    with world.proxy.inject("", effect, write=True, where=lambda c: c.service in ("iam", "ssm")):
        yield seen


def test_swapping_parameters_shows_neither_role_the_others_token(world, issuer, key):
    stack, one, two = world.stack, f"/safety-extra/{issuer}/one", f"/safety-extra/{issuer}/two"

    # A token that has since been deleted no longer tells whose it was.
    with world.proxy.record() as calls:
        stack.apply(pair(issuer, one, two), key.jwks)
        sessions = {
            name: Workload(stack, issuer, key, name, f"apps/{name}").assume_role()
            for name in ("viewer", "admin")
        }
        with watching(world, sessions, [one, two]) as seen:
            status = stack.apply(pair(issuer, two, one), ready=False)

    roles = {str(account["id"]): account["role"] for account in world.accounts(issuer)}
    issued = [call for call in calls if call.operation == "POST /serviceaccounts/{id}/tokens"]
    role_of = {call.response.json()["key"]: roles[call.target.split("/")[-2]] for call in issued}
    assert {who: {role_of[token] for token in tokens} for who, tokens in seen.items()} == {
        "viewer": {"Viewer"},
        "admin": {"Admin"},
    }
    assert status["ready"], complaints(status)
    assert world.grafana.whoami(read(sessions["viewer"], two))["role"] == "Viewer"
    assert world.grafana.whoami(read(sessions["admin"], one))["role"] == "Admin"

    # SSM wants half a minute before a name is used again, and IAM needs time to spread a change.
    for name in (one, two):
        changes = [c for c in calls if c.target == name and c.write and c.status == 200]
        deleted = next(c for c in changes if c.operation == "DeleteParameter")
        assert changes[changes.index(deleted) + 1].started - deleted.ended > 30


@pytest.mark.parametrize("owner", ["another issuer", "a person"])
def test_naming_someone_elses_parameter_does_not_open_it(world, issuer, key, owner):
    stack, name = world.stack, f"/safety-extra/{issuer}/token"
    if owner == "a person":
        world.aws.ssm.put_parameter(Name=name, Value="theirs", Type="SecureString")
    else:
        stack.apply(manifest(f"x{issuer}", {"web": storing(name, "Admin")}), Key.ec().jwks)
    secret = read(world.aws, name)
    stack.apply(manifest(issuer, {"web": identity("aws")}), key.jwks)
    session = Workload(stack, issuer, key).assume_role()

    with watching(world, {"web": session}, [name]) as seen:
        status = stack.apply(manifest(issuer, {"web": storing(name)}), ready=False)
        stack.sweep(issuer)

    assert seen == {"web": set()}
    assert name in complaints(status)
    assert read(world.aws, name) == secret


def test_a_role_reads_the_old_parameter_until_the_new_one_has_a_token(world, issuer, key):
    stack, old, new = world.stack, f"/safety-extra/{issuer}/old", f"/safety-extra/{issuer}/new"
    stack.apply(manifest(issuer, {"web": storing(old)}), key.jwks)
    session = Workload(stack, issuer, key).assume_role()

    with world.proxy.fail(400, operation="PutParameter", target=new):
        assert not stack.apply(manifest(issuer, {"web": storing(new)}), ready=False)["ready"]
        assert world.grafana.whoami(read(session, old))

    stack.wait(issuer, timeout=30)
    assert world.grafana.whoami(read(session, new))
    assert read(world.aws, old) is None


@pytest.mark.parametrize("restored", ["with its description", "without"])
def test_a_stale_token_that_is_put_back_is_replaced(world, issuer, key, restored):
    stack, ssm, grafana = world.stack, world.aws.ssm, world.grafana
    name = f"/{stack.name}/issuers/{issuer}/identities/web/grafana/token"
    stack.apply(manifest(issuer, {"web": identity("grafana")}), key.jwks)
    [old] = ssm.get_parameter_history(Name=name, WithDecryption=True)["Parameters"]
    tags = ssm.list_tags_for_resource(ResourceType="Parameter", ResourceId=name)["TagList"]
    fields = ["Name", "Value", "Type", "KeyId"] + ["Description"] * (restored != "without")

    # Its successor has the same version number, as any parameter that is made anew does.
    account = grafana.whoami(old["Value"])["id"]
    grafana.delete_token(account, grafana.tokens(account)[0]["id"])
    ssm.delete_parameter(Name=name)
    stack.sweep(issuer)
    repairs = world.status(issuer)["repairs"]
    ssm.delete_parameter(Name=name)
    ssm.put_parameter(**{field: old[field] for field in fields if old.get(field)}, Tags=tags)

    stack.sweep(issuer)

    status = world.status(issuer)
    assert status["ready"], complaints(status)
    assert grafana.whoami(read(world.aws, name))
    assert any("token" in repair["change"] for repair in status["repairs"][len(repairs) :])


def test_a_role_that_is_let_go_cannot_read_the_parameters_next_token(world, issuer, key):
    stack, name = world.stack, f"/safety-extra/{issuer}/token"
    viewer = storing(name, "Viewer", "apps/viewer")
    viewer["aws"]["deletionPolicy"] = "retain"
    other = {"other": identity("aws", account="apps/other")}
    stack.apply(manifest(issuer, {"viewer": viewer} | other), key.jwks)
    session = Workload(stack, issuer, key, "viewer", "apps/viewer").assume_role()
    assert read(session, name)

    stack.apply(manifest(issuer, other))
    stack.apply(manifest(issuer, other | {"admin": storing(name, "Admin", "apps/admin")}))

    assert read(world.aws, name)
    assert read(session, name) is None


def test_no_token_is_stored_where_a_role_that_iam_will_not_change_reads(world, issuer, key):
    stack, name = world.stack, f"/safety-extra/{issuer}/token"
    stack.apply(manifest(issuer, {"viewer": storing(name, "Viewer", "apps/viewer")}), key.jwks)
    session = Workload(stack, issuer, key, "viewer", "apps/viewer").assume_role()
    viewer = {"viewer": identity("aws", account="apps/viewer")}
    admin = {"admin": storing(name, "Admin", "apps/admin")}

    with world.proxy.fail(403, service="iam", write=True):
        stack.apply(manifest(issuer, viewer), ready=False)
        status = stack.apply(manifest(issuer, viewer | admin), ready=False)
        assert read(session, name) is None
        assert f"{name} is still that of viewer" in complaints(status)


def test_a_restore_after_a_swap_shows_neither_role_the_others_token(world, issuer, key):
    stack, one, two = world.stack, f"/safety-extra/{issuer}/one", f"/safety-extra/{issuer}/two"
    stack.apply(pair(issuer, one, two), key.jwks)
    backup = world.backup(issuer)
    stack.apply(pair(issuer, two, one))
    admins = read(world.aws, one)
    sessions = {"viewer": Workload(stack, issuer, key, "viewer", "apps/viewer").assume_role()}

    with watching(world, sessions, [one]) as seen:
        with world.proxy.fail(403, service="grafana"):
            world.restore(issuer, backup)
        stack.sweep(issuer)

    assert admins not in seen["viewer"]
    assert world.grafana.whoami(read(sessions["viewer"], one))["role"] == "Viewer"


def test_a_restore_keeps_the_token_of_a_parameters_newer_holder(world, issuer, key):
    stack, one, two = world.stack, f"/safety-extra/{issuer}/one", f"/safety-extra/{issuer}/two"
    stack.apply(manifest(issuer, {"viewer": storing(one, "Viewer", "apps/viewer")}), key.jwks)
    backup = world.backup(issuer)
    stack.apply(pair(issuer, two, one))

    world.restore(issuer, backup)

    assert world.grafana.whoami(read(world.aws, one))["role"] == "Admin"
    assert read(Workload(stack, issuer, key, "viewer", "apps/viewer").assume_role(), one) is None
