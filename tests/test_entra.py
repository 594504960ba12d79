"""Federated credentials at Entra, from `connect` to the teardown."""

import copy
import json
from unittest.mock import patch

import pytest

from fakes.entra_tenant import AUDIENCE, guid
from fakes.entra_world import WEB, connected, on, written
from harness.tokens import Key
from harness.waiting import until
from safety.world import complaints, manifest, writes


@pytest.fixture(scope="module")
def azure(cloud):
    with connected(cloud, "azure") as azure:
        yield azure


def crowd(parent, count, prefix="app", **settings):
    names = [f"{prefix}-{n}" for n in range(count)]
    return {name: on(parent, f"apps/{name}", **settings) for name in names}


def fill(azure, parent, count):
    """With credentials that are someone else's."""
    for n in range(count):
        fields = {"issuer": "https://ci.example", "subject": f"job-{n}"}
        azure.tenant.put(azure.entra.parent(parent), f"theirs-{n}", **fields)
    return copy.deepcopy(azure.credentials(parent))


def test_the_main_job(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    theirs = [each for parent in parents for each in fill(azure, parent, 4)]
    identities = crowd(parents[0], 3, connection=issuer)
    identities |= crowd(parents[1], 2, "mail", connection=issuer)
    identities["mail-1"]["entra"]["audience"] = "api://own"
    path, keys = azure.file(manifest(issuer, identities)), azure.file(key.jwks)

    def admitted():
        return [
            name for name in identities if azure.gets_in(issuer, key, name, f"apps/{name}", issuer)
        ]

    connect = (*azure.connect_command(issuer), "-f", path)
    assert stack.outputs["RegisterRoleArn"] in stack.cli(*connect, code=2).stderr
    assert "700016" in stack.cli(*connect, "--client-id", guid(), code=1).stderr
    assert issuer not in stack.parameters(f"/{stack.name}/connections")
    stack.cli(*connect, "--client-id", azure.connection()["clientId"])
    with azure.proxy.record() as calls:
        plan = stack.cli("plan", path, "--keys", keys, code=3).stdout
    assert ([name for name in identities if name not in plan], written(calls)) == ([], [])

    with azure.proxy.record() as calls:
        stack.cli("apply", path, "--keys", keys, "--yes")
        stack.settle()
    assert [call.status for call in written(calls)] == [201] * 5, "no write meets another"
    assert admitted() == list(identities)
    outputs = azure.outputs(issuer, "app-0", issuer)
    client_id = azure.entra.parent(parents[0]).client_id
    assert outputs.pop("credential").endswith(f"_{issuer}")
    assert outputs == {"client-id": client_id, "tenant-id": azure.tenant.id, "audience": AUDIENCE}
    assert azure.outputs(issuer, "mail-1", issuer)["audience"] == "api://own"
    assert azure.refusal(outputs, azure.token(issuer, key, "apps/mail-0")) == 700213
    assert azure.refusal(outputs, azure.token(issuer, Key.rsa(), "apps/app-0")) == 700027

    with azure.proxy.record() as calls:
        stack.sweep(issuer)
    assert writes(calls) == []
    stack.cli("plan", path)

    identity, application = map(azure.entra.parent, parents)
    trust = azure.entra.trust(stack.url(issuer))
    first, second, third, fourth, fifth = (
        each.name for each in azure.credentials(*parents) if each not in theirs
    )
    azure.tenant.put(identity, first, subject="intruder")
    azure.tenant.put(identity, second, issuer="https://intruder.example")
    del identity.credentials[third]
    azure.tenant.put(application, fourth, issuer="https://intruder.example", audiences=["other"])
    del application.credentials[fifth]
    assert admitted() == []
    stack.sweep(issuer)
    assert (admitted(), azure.entra.trust(stack.url(issuer))) == (list(identities), trust)
    assert len(azure.credentials(*parents)) == len(theirs) + 5
    assert len(stack.status(issuer)["repairs"]) == 5

    stack.cli("destroy", issuer, "--yes")
    assert (azure.credentials(*parents), stack.parameters(issuer)) == (theirs, {})


@pytest.mark.slow
def test_two_issuers_write_to_one_parent_at_once(azure, issuer):
    stack, parent = azure.stack, azure.entra.add_managed_identity(issuer)
    keys = {f"{issuer}-{letter}": Key.rsa() for letter in "ab"}
    first, second = keys
    with (
        patch.object(azure.tenant, "write_takes", 0.5),
        azure.proxy.record() as calls,
        azure.proxy.hold(service="entra", write=True, times=2) as held,
    ):
        for name, key in keys.items():
            stack.upload(name, "keys/cluster", key.jwks)
            azure.world.upload_manifest(manifest(name, {"web": on(parent)}))
        until(lambda: len(written(calls)) == 2, "both writes")
        held.release()
        stack.settle()
    assert 409 in [call.status for call in written(calls)]
    assert [complaints(stack.status(name)) for name in keys] == ["", ""]
    assert all(azure.gets_in(name, key) for name, key in keys.items())

    stack.destroy(first)
    assert [each.issuer for each in azure.credentials(parent)] == [stack.url(second)]


@pytest.mark.parametrize(("spacing", "count"), [(1, 2), pytest.param(4, 6, marks=pytest.mark.slow)])
def test_a_parents_rate_limit_is_waited_out(azure, issuer, key, spacing, count):
    """Azure's own is the slower one. No sweep helps."""
    parent = azure.entra.add_managed_identity(issuer)
    identities = crowd(parent, count)
    with patch.object(azure.tenant, "spacing", spacing), azure.proxy.record() as calls:
        azure.apply(manifest(issuer, identities), "--keys", azure.file(key.jwks), timeout="90s")
    assert all(azure.gets_in(issuer, key, name, f"apps/{name}") for name in identities)
    refused = [call for call in written(calls) if call.status == 429]
    assert len(refused) <= count, "it asks again only after Retry-After"


def test_the_21st_credential(azure, issuer, key):
    stack, (identity, application) = azure.stack, azure.parents(issuer)
    too_many = stack.cli("validate", azure.file(manifest(issuer, crowd(identity, 21))), code=1)
    assert "20 credentials" in too_many.stdout + too_many.stderr

    theirs = fill(azure, identity, 19)
    plan = manifest(issuer, crowd(identity, 2) | {"web": on(application)})
    planned = stack.cli("plan", azure.file(plan), "--keys", azure.file(key.jwks), code=1)
    assert "20 credentials" in planned.stdout
    with azure.proxy.record() as calls:
        assert "20 credentials" in complaints(stack.apply(plan, key.jwks, ready=False))
    assert 400 not in [call.status for call in written(calls)]
    assert azure.gets_in(issuer, key), "another parent is not held up"
    assert azure.credentials(identity)[:19] == theirs

    del azure.entra.parent(identity).credentials["theirs-0"]
    stack.wait(issuer, timeout=20)
    assert all(azure.gets_in(issuer, key, name, f"apps/{name}") for name in crowd(identity, 2))


@pytest.mark.slow
def test_two_identities_of_one_parent_swap_subjects(azure, issuer, key):
    """Entra refuses a subject that the other credential still has."""
    stack, parent = azure.stack, azure.entra.add_managed_identity(issuer)
    stack.apply(manifest(issuer, {"a": on(parent, "apps/a"), "b": on(parent, "apps/b")}), key.jwks)
    swapped = {"a": on(parent, "apps/b", audience="api://a"), "b": on(parent, "apps/a")}
    stack.apply(manifest(issuer, swapped), ready=False)
    stack.sweep(issuer)
    assert complaints(stack.status(issuer)) == ""
    assert azure.gets_in(issuer, key, "a", "apps/b")
    assert azure.gets_in(issuer, key, "b", "apps/a")


def test_a_new_parent_works_before_the_old_one_stops(azure, issuer, key):
    stack, (old, new) = azure.stack, azure.parents(issuer)
    token = azure.token(issuer, key)
    stack.apply(manifest(issuer, {"web": on(old)}), key.jwks)

    with patch.object(azure.tenant, "propagation", 300), azure.never_locked_out(token, old):
        stack.apply(manifest(issuer, {"web": on(new)}), ready=False)
        stack.sweep(issuer)
        assert azure.entra.exchange(new, token).json()["error_codes"] == [70021]

    azure.skip_the_wait(issuer)
    stack.sweep(issuer)
    assert (complaints(stack.status(issuer)), azure.credentials(old)) == ("", [])
    assert (azure.outputs(issuer)["client-id"], azure.gets_in(issuer, key)) == (new, True)


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.slow
def test_a_rename_locks_nobody_out(azure, issuer, key, declared):
    stack, parents = azure.stack, azure.parents(issuer)
    before = {"web": on(parents[0]), "mail": on(parents[1])}
    after = {
        f"new-{name}": each | ({"renamedFrom": name} if declared else {})
        for name, each in before.items()
    }
    stack.apply(manifest(issuer, before), key.jwks)
    held = copy.deepcopy(azure.credentials(*parents))

    with (
        patch.object(azure.tenant, "propagation", 300),
        azure.never_locked_out(azure.token(issuer, key), *parents),
    ):
        azure.apply(manifest(issuer, after), *([] if declared else ["--allow-removal"]))
        stack.sweep(issuer)
    assert [each.name for each in azure.credentials(*parents)] == [each.name for each in held]
    assert all(azure.gets_in(issuer, key, name) for name in after)
    assert azure.outputs(issuer) == {}
    stack.destroy(issuer)
    assert azure.credentials(*parents) == []


def test_a_suspension_hides_its_subject(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    plan = manifest(issuer, {"web": on(parents[0]), "mail": on(parents[1])})
    outputs = stack.apply(plan, key.jwks)["outputs"]
    token = azure.token(issuer, key)

    suspended = stack.cli("suspend", issuer, "--yes", "--json")
    stack.settle()
    report = json.loads(suspended.stdout)
    assert report["closed"]
    assert [each for each in report["stillExposed"] if "web/entra" in each["what"]]
    assert [azure.refusal(outputs[name]["entra"], token) for name in outputs] == [700213] * 2
    subjects = [each.subject for each in azure.credentials(*parents)]
    assert len({WEB, *subjects}) == 3
    with azure.proxy.record() as calls:
        stack.sweep(issuer)
    assert writes(calls) == []

    [reopened] = azure.credentials(parents[0])
    azure.tenant.put(azure.entra.parent(parents[0]), reopened.name, subject=WEB)
    stack.sweep(issuer)
    assert not azure.gets_in(issuer, key)
    subjects += [each.subject for each in azure.credentials(parents[0])]
    shown = [
        suspended,
        stack.cli("plan", azure.file(plan), code=None),
        stack.cli("status", issuer, code=None),
        stack.cli("doctor", issuer, "--token", "-", stdin=token, code=1),
        stack.cli("resume", issuer, "--yes"),
    ]
    assert stack.wait(issuer, timeout=20)["outputs"] == outputs
    assert all(azure.gets_in(issuer, key, name) for name in outputs)

    said = [done.stdout + done.stderr for done in shown] + stack.log_lines("register")
    for name, version in azure.world.versions(f"status/{issuer}.json"):
        found = stack.aws.s3.get_object(Bucket=stack.control_bucket, Key=name, VersionId=version)
        said.append(found["Body"].read().decode())
    assert [text for text in said if any(subject in text for subject in subjects)] == []


@pytest.mark.slow
def test_a_suspension_in_the_middle_of_a_move_closes_both_parents(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    token = azure.token(issuer, key)
    clients = [azure.entra.parent(parent).client_id for parent in parents]
    stack.apply(manifest(issuer, {"web": on(parents[0])}), key.jwks)
    stack.apply(manifest(issuer, {"web": on(parents[1])}), ready=False)
    assert [azure.entra.admits(client, token) for client in clients] == [True, True]

    stack.cli("suspend", issuer, "--identity", "web", "--yes")
    assert [azure.entra.admits(client, token) for client in clients] == [False, False]
    stack.cli("destroy", issuer, "--yes", "--timeout", "30s")
    assert azure.credentials(*parents) == []


@pytest.mark.slow
def test_a_failing_login_is_reported_once(azure, issuer, key):
    stack, (parent, _) = azure.stack, azure.parents(issuer)
    own = azure.entra.parent(azure.connect(issuer)["clientId"])
    stack.apply(manifest(issuer, {"web": on(parent, connection=issuer)}), key.jwks)

    with patch.dict(own.credentials, clear=True):
        stack.restart("register")
        stack.sweep(issuer)
        assert "70025" in complaints(stack.status(issuer))
        versions = azure.world.versions(f"status/{issuer}.json")
        with azure.proxy.record() as calls:
            stack.sweep(issuer)
        assert {call.status for call in calls if call.service == "entra"} == {401}
        assert azure.world.versions(f"status/{issuer}.json") == versions
        assert azure.gets_in(issuer, key, at=issuer)
    stack.wait(issuer, timeout=20)
