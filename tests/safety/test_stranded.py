"""Nothing is left trusting an issuer without keywell knowing of it, and saying so."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

from fakes.grafana import Grafana
from fakes.server import Response, Server
from fakes.tailscale import Tailscale
from harness.aws import policy
from harness.servers import Vault
from harness.stack import condition
from harness.tokens import Key
from safety.world import OTHER, PARTIES, QUICK_KMS, World, identity, manifest, writes


@pytest.fixture(scope="module")
def elsewhere(cloud, world):
    """The same stack, with a second server of each party."""
    authority = cloud.authority
    with Tailscale(authority) as tailscale, Vault(cloud) as vault, Grafana(authority) as grafana:
        cloud.proxy.watch(tailscale)
        cloud.proxy.watch(grafana)
        yield World(world.stack, tailscale, vault, grafana)


@pytest.fixture(scope="module")
def swept(deploy):
    """A stack for whole sweeps."""
    return deploy("stranded")


def start(world, issuer, key, party, connection=None):
    """An identity on a connection of its own, named after the issuer. Returns that connection."""
    connection = connection or getattr(world, party).connection()
    world.stack.connect(issuer, connection)
    web = identity(**{party: {"connection": issuer}})
    world.stack.apply(manifest(issuer, {"web": web}), key.jwks)
    return connection


def gets_in(world, issuer, key, party):
    """Like `World.accepting`, for the identity that `start` made."""
    stack = world.stack
    found = stack.parameters(f"/{stack.name}/issuers/{issuer}/identities/web/{issuer}")
    if party == "grafana":
        return world.grafana.whoami(found["token"]) is not None
    token = key.token(stack.url(issuer), "apps/web", found["audience"])
    if party == "vault":
        return world.vault.login(found["mount"], found["role"], token).ok
    return world.tailscale.exchange(found["client-id"], token).status == 200


def reason(world, issuer):
    return condition(world.status(issuer), "Registered")["reason"]


def left_behind(status):
    return {each["connection"] for each in status["leftBehind"]}


def is_destroyed(status):
    return status["lifecycle"] == "destroyed"


def try_to_destroy(world, issuer):
    """Gives a teardown all the runs that it needs, and returns the status."""
    world.stack.upload(issuer, "destroy", world.status(issuer)["uid"])
    world.stack.settle()
    world.stack.sweep(issuer)
    world.stack.sweep(issuer)
    return world.status(issuer)


@pytest.mark.parametrize("party", ["tailscale", "vault", "grafana"])
def test_a_connection_to_another_server_rewrites_nothing(world, elsewhere, issuer, key, party):
    stack, home = world.stack, start(world, issuer, key, party)
    outputs = stack.parameters(issuer)

    with world.proxy.record() as calls:
        stack.connect(issuer, getattr(elsewhere, party).connection())
        stack.sweep(issuer)
        meanwhile = reason(world, issuer), stack.parameters(issuer)
        stack.connect(issuer, home)
        stack.sweep(issuer)

    assert stack.parameters(issuer) == outputs
    assert gets_in(world, issuer, key, party)
    assert writes(call for call in calls if call.service == party) == []
    assert meanwhile == ("OtherServer", outputs)
    assert world.status(issuer)["ready"]


@pytest.mark.parametrize("party", ["tailscale", "vault"])
def test_a_teardown_waits_for_the_server_that_has_the_objects(world, elsewhere, issuer, key, party):
    """Both servers have one address, as every tailnet does, and as a rebuilt Vault would."""
    first, second = getattr(world, party), getattr(elsewhere, party)
    behind = [first]

    def relay(request):
        url, http = behind[0].url + request.target, world.stack.cloud.http
        reply = http.request(request.method, url, headers=request.headers, data=request.body)
        return Response(reply.status_code, reply.content)

    with Server(world.stack.cloud.authority, relay) as front:
        home = start(world, issuer, key, party, first.connection() | {"url": front.url})
        behind[0] = second
        world.stack.connect(issuer, second.connection() | {"url": front.url})

        assert try_to_destroy(world, issuer)["lifecycle"] == "destroying"
        assert reason(world, issuer) == "OtherServer"
        assert gets_in(world, issuer, key, party)

        behind[0] = first
        world.stack.connect(issuer, home)
        world.stack.wait(issuer, is_destroyed, timeout=20)
    assert world.inventory(issuer) == {}


def test_each_abandon_answers_one_change_of_server_that_came_before_it(
    world, elsewhere, issuer, key
):
    stack = world.stack
    start(world, issuer, key, "tailscale")
    stack.upload(issuer, f"abandon/{issuer}")
    stack.settle()

    stack.connect(issuer, elsewhere.tailscale.connection())
    stack.sweep(issuer)
    assert elsewhere.identities(issuer) == []

    stack.upload(issuer, f"abandon/{issuer}")
    status = stack.wait(issuer, timeout=20)
    assert gets_in(elsewhere, issuer, key, "tailscale")
    [stranded] = world.identities(issuer)
    assert stranded["id"] in json.dumps(status["leftBehind"])

    with Tailscale(stack.cloud.authority) as third:
        stack.connect(issuer, third.connection())
        stack.sweep(issuer)
        assert (third.identities(), reason(world, issuer)) == ([], "OtherServer")
        done = stack.cli("destroy", issuer, "--yes", "--abandon", issuer, "--timeout", "30s")

    for each in (stranded, *elsewhere.identities(issuer)):
        assert each["id"] in done.stdout + done.stderr


def test_a_connection_that_passes_to_another_party_waits_for_abandon(world, issuer, key):
    stack = world.stack
    start(world, issuer, key, "tailscale")
    stack.connect(issuer, world.grafana.connection())
    before = world.grafana.accounts(), stack.parameters(issuer)

    web = identity(grafana={"connection": issuer})
    status = stack.apply(manifest(issuer, {"web": web}), ready=False)
    stack.upload(issuer, "confirm", status["inputs"]["manifest.yaml"]["versionId"])
    stack.settle()
    assert (world.grafana.accounts(), stack.parameters(issuer)) == before
    assert reason(world, issuer) == "OtherServer"

    stack.upload(issuer, f"abandon/{issuer}")
    assert left_behind(stack.wait(issuer, timeout=20)) == {issuer}
    assert gets_in(world, issuer, key, "grafana")


@pytest.mark.parametrize("party", ["tailscale", "vault"])
def test_connect_replaces_a_server_only_with_abandon(world, elsewhere, issuer, key, party):
    stack, name = world.stack, f"shared-{party}"
    issuers = {issuer: key, f"second-{party}": Key.ec()}

    def connect(server, *flags, code=0, **changes):
        new = server.connection() | changes
        flags += ("--client-id", new["clientId"]) if party == "tailscale" else ()
        flags += ("--url", new["url"], "--name", name, "--ca", stack.cloud.authority.path)
        secret = new.get("clientSecret") or new["token"]
        return stack.cli("connect", party, "--with-secret", "-y", *flags, stdin=secret, code=code)

    def stored():
        return stack.parameters(f"/{stack.name}/connections")

    first, second = getattr(world, party), getattr(elsewhere, party)
    connect(first)
    for each, its_key in issuers.items():
        web = identity(**{party: {"connection": name}})
        stack.apply(manifest(each, {"web": web}), its_key.jwks)
    before, outputs = stored(), stack.parameters(issuer)

    refused = connect(second, code=1)
    assert stored() == before
    assert all(word in refused.stderr for word in (*issuers, "--abandon"))

    # Tailscale gets a new credential and Vault a new address, but the servers are the same.
    address = world.proxy.front("vault", first.address) if party == "vault" else first.url
    connect(first, url=address)
    stack.sweep(issuer)
    assert (world.status(issuer)["ready"], stack.parameters(issuer)) == (True, outputs)

    connect(second, "--abandon")
    for each in issuers:
        stack.sweep(each)
        assert left_behind(stack.wait(each, timeout=20)) == {name}
        assert elsewhere.trust(each).keys() == world.trust(each).keys() == {party}


@contextmanager
def create_in_flight(world):
    """Tailscale's gateway gives up on a create, which lands when the block ends."""
    pending = []

    def time_out(_, send):
        pending.append(send)
        return Response.of({"message": "timed out"}, 504)

    with world.proxy.inject("late", time_out, operation="POST /tailnet/-/keys"):
        yield
    assert pending[0]().status == 200


@pytest.mark.parametrize("how", ["left-out", "destroyed"])
def test_a_create_that_lands_late_is_found(swept, issuer, key, how):
    world, stack, other = swept, swept.stack, {"other": identity("aws", account="apps/other")}
    with create_in_flight(world):
        stack.apply(manifest(issuer, {"web": identity("tailscale")} | other), key.jwks, ready=False)
        if how == "left-out":
            stack.apply(manifest(issuer, other))
        else:
            stack.destroy(issuer)
    assert len(world.identities(issuer)) == 1

    stack.sweep()
    assert world.identities(issuer) == []


@pytest.mark.parametrize("total", [3, 0], ids=["short", "empty"])
def test_a_grafana_list_that_misses_an_account_ends_no_teardown(world, issuer, key, total):
    web = identity(grafana={"role": "Admin"})
    world.stack.apply(manifest(issuer, {"web": web}), key.jwks)
    token = world.stack.parameters(issuer)["identities/web/grafana/token"]

    listing = Response.of({"totalCount": total, "serviceAccounts": []})
    with world.proxy.answer(listing, service="grafana", target="/search"):
        status = try_to_destroy(world, issuer)

    assert not (is_destroyed(status) and world.grafana.whoami(token))
    assert is_destroyed(status) == (total == 0)
    world.stack.wait(issuer, is_destroyed, timeout=20)
    assert world.inventory(issuer) == {}


def test_a_listing_that_misses_parameters_leaves_none_behind(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    nothing = Response(200, b'{"Parameters": []}', {"content-type": "application/x-amz-json-1.1"})
    with world.proxy.answer(nothing, operation="GetParametersByPath", target=f"/issuers/{issuer}"):
        world.stack.destroy(issuer)
    assert world.inventory(issuer) == {}


def test_another_issuers_damaged_record_does_not_keep_a_provider(world, issuer, key):
    world.stack.apply(manifest(issuer, {"web": identity("aws")} | OTHER), key.jwks)
    damaged = f"x{issuer}"
    with world.stack.events_paused():
        world.put(f"state/published/{damaged}.json", "{not json")
    try:
        status = world.stack.apply(manifest(issuer, OTHER), ready=False)
    finally:
        world.erase(damaged, "state/published/")
    assert world.trust(issuer).keys() == {"tailscale"}
    assert status["ready"]


def asking(issuer, *audiences, **fields):
    return manifest(issuer, aws={"audiences": list(audiences)}, **fields)


def test_an_audience_goes_once_nothing_could_use_it(world, issuer, key):
    stack, iam, url = world.stack, world.aws.iam, world.stack.url(issuer)
    stack.apply(asking(issuer, "kept", "role", "issuer", "unused"), key.jwks)
    sharer = f"x{issuer}"
    stack.apply(asking(sharer, "issuer", keys={"source": "external", "issuer": url}))

    def make_role(name, claim, value):
        statement = {
            "Effect": "Allow",
            "Action": "sts:AssumeRoleWithWebIdentity",
            "Principal": {"Federated": world.provider_arn(issuer)},
            "Condition": {"StringEquals": {f"{url.removeprefix('https://')}:{claim}": value}},
        }
        iam.create_role(RoleName=f"{name}-{issuer}", AssumeRolePolicyDocument=policy(statement))

    def audiences_without(role):
        iam.delete_role(RoleName=f"{role}-{issuer}")
        stack.sweep(issuer)
        return world.audiences(issuer)

    make_role("one", "aud", "role")
    make_role("any", "sub", "someone")
    stack.apply(asking(issuer, "kept"))
    assert world.audiences(issuer) == ["issuer", "kept", "role", "unused"]
    assert audiences_without("any") == ["issuer", "kept", "role"]
    assert audiences_without("one") == ["issuer", "kept"]

    stack.destroy(sharer)
    stack.sweep(issuer)
    assert world.audiences(issuer) == ["kept"]


def test_someone_elses_provider_loses_only_the_audiences_that_keywell_added(world, issuer, key):
    url = world.stack.url(issuer)
    world.aws.iam.create_open_id_connect_provider(Url=url, ClientIDList=["both", "theirs"])
    world.stack.apply(asking(issuer, "both", "first", "second"), key.jwks)
    world.stack.apply(asking(issuer, "second"))
    assert world.audiences(issuer) == ["both", "second", "theirs"]
    world.stack.destroy(issuer)
    assert world.audiences(issuer) == ["both", "theirs"]


@pytest.mark.parametrize("how", ["left-out", "destroyed"])
def test_a_released_account_loses_keywells_tokens_and_keeps_peoples(world, issuer, key, how):
    stack, grafana = world.stack, world.grafana
    account = grafana.create_account(f"{issuer} by hand")
    identities = {
        "adopted": identity(grafana={"adopt": str(account["id"])}),
        "retained": identity(grafana={"deletionPolicy": "retain"}),
    }
    stack.apply(manifest(issuer, identities | OTHER), key.jwks)
    ours = [stack.parameters(issuer)[f"identities/{name}/grafana/token"] for name in identities]
    accounts = [grafana.whoami(token)["id"] for token in ours]
    theirs = [grafana.create_token(each, f"{issuer}-{each}") for each in accounts]

    if how == "left-out":
        stack.apply(manifest(issuer, OTHER))
    else:
        stack.destroy(issuer)

    assert [grafana.whoami(token) for token in ours] == [None, None]
    assert [grafana.whoami(token)["id"] for token in theirs] == accounts


def test_destroy_lists_what_still_trusts_the_issuer(world, issuer, key):
    stack, subject = world.stack, "system:serviceaccount:apps:web"
    theirs = world.tailscale.create_identity(
        issuer=stack.url(issuer), subject=subject, scopes=["dns"]
    )
    retained = {party: {"deletionPolicy": "retain"} for party in PARTIES}
    web = identity(**retained | {"tailscale": {"adopt": theirs["id"]}})
    status = stack.apply(manifest(issuer, {"web": web} | OTHER), key.jwks)
    deleted = status["outputs"]["other"]["tailscale"]["client-id"]

    printed = stack.cli("destroy", issuer, "--yes").stdout

    mount = world.mount_path(issuer).removeprefix("auth/")
    assert theirs["id"] in printed
    assert world.role_name(issuer) in printed
    assert mount in printed.replace(world.role_name(issuer), "")
    assert deleted not in printed
    # Grafana takes none of the issuer's tokens.
    assert left_behind(world.status(issuer)) == {"tailscale", "aws", "vault"}


def test_destroy_names_the_issuers_that_mint_from_it(world, issuer, key):
    stack = world.stack
    stack.apply(manifest(issuer), key.jwks)
    minters = {"minter-by-name": issuer, "minter-by-url": stack.url(issuer)}
    for name, source in minters.items():
        when = {"sub": "system:serviceaccount:apps:web"}
        rule = {"from": source, "when": when, "subject": "web", "audiences": ["vault"]}
        stack.apply(manifest(name, mint={"web": rule}, **QUICK_KMS), ready=False)

    asked = stack.cli("destroy", issuer, code=2).stderr
    printed = stack.cli("destroy", issuer, "--yes").stdout
    again = json.loads(stack.cli("destroy", issuer, "--yes", "--json").stdout)

    assert [name for name in minters if name in asked and name in printed] == list(minters)
    assert (again["lifecycle"], again["mintingIssuers"]) == ("destroyed", list(minters))
    assert world.status("minter-by-name")["mint"]["web"]["from"] == issuer


@pytest.mark.parametrize("restored", ["status/", ""], ids=["status", "bucket"])
def test_a_restored_tombstone_does_not_pass_for_a_teardown(world, issuer, key, restored):
    stack = world.stack
    stack.apply(manifest(issuer), Key.ec().jwks)
    stack.destroy(issuer)
    tombstone = world.backup(issuer, restored)
    stack.apply(manifest(issuer, {"web": identity("tailscale")}), key.jwks)
    world.erase(issuer, restored)
    with stack.events_paused():
        for name, body in tombstone.items():
            world.put(name, body)

    done = stack.cli("destroy", issuer, "--yes", "--timeout", "20s", code=None)

    stack.settle()
    is_gone = world.inventory(issuer) == {}
    assert (done.returncode == 0, "is destroyed" in done.stdout) == (is_gone, is_gone), done


@pytest.mark.parametrize("over_a_tombstone", [False, True])
def test_destroy_does_not_miss_an_issuer_that_is_starting(world, issuer, key, over_a_tombstone):
    stack = world.stack
    if over_a_tombstone:
        stack.apply(manifest(issuer), key.jwks)
        stack.destroy(issuer)
        stack.settle()
    first_write = {"operation": "PutObject", "target": f"state/keyring/{issuer}"}
    with ThreadPoolExecutor(1) as pool, world.proxy.hold(**first_write) as held:
        stack.upload(issuer, "manifest.yaml", json.dumps({"version": 1} | manifest(issuer)))
        held.wait()
        destroying = pool.submit(stack.cli, "destroy", issuer, "--yes")
        wait([destroying], timeout=3)
        held.release()
        destroying.result()

    stack.settle()
    assert stack.status(issuer)["lifecycle"] == "destroyed"


def test_an_abandonment_that_was_used_gives_up_nothing_more(world, elsewhere, issuer, key):
    stack = world.stack
    start(elsewhere, issuer, key, "tailscale")
    stack.connect(issuer, world.tailscale.connection())
    stack.upload(issuer, f"abandon/{issuer}")
    stack.settle()
    assert gets_in(world, issuer, key, "tailscale")

    typo = identity(tailscale={"connection": issuer[:-1]})
    stack.apply(manifest(issuer, {"web": typo}), ready=False)
    assert gets_in(world, issuer, key, "tailscale")

    with world.proxy.fail(403, service="tailscale", operation="DELETE /tailnet/-/keys/{id}"):
        done = stack.cli("destroy", issuer, "--yes", "--timeout", "20s", code=None)
        assert done.returncode != 0, done
        stack.cli("destroy", issuer, "--yes", "--abandon", issuer, "--timeout", "20s")


def test_a_restore_strands_no_object_whose_outputs_are_all_elsewhere(world, issuer, key):
    stack, name = world.stack, f"/safety-extra/{issuer}/token"
    stack.apply(manifest(issuer, OTHER), key.jwks)
    backup = world.backup(issuer)
    boards = identity(grafana={"parameters": {"token": name}})
    stack.apply(manifest(issuer, OTHER | {"boards": boards}))
    assert stack.parameters(issuer)["identities/boards/grafana/stored-at"] == name

    world.restore(issuer, backup)

    assert condition(world.status(issuer), "Registered")["reason"] == "RemovalHeld"
    stack.destroy(issuer)
    assert world.inventory(issuer) == {}
