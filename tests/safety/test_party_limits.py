"""What a party asks for or refuses is met, or else named together with the way out."""

import json
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from fakes.tailscale import Tailscale
from harness.stack import condition
from harness.terminal import write
from harness.tokens import Key, jwks
from harness.tools import find
from harness.workload import Workload
from safety.world import complaints, identity, manifest


def test_a_partys_algorithms_are_checked_when_nothing_else_changes(world, issuer, key):
    stack, rsa = world.stack, Key.rsa()

    def connect(*algorithms):
        stack.connect(issuer, world.vault.connection() | {"algorithms": algorithms})

    def is_refused():
        stack.settle()
        stack.sweep(issuer)
        return "UnsupportedAlgorithm" in complaints(world.status(issuer))

    connect("ES256")
    stack.apply(manifest(issuer, {"web": identity(vault={"connection": issuer})}), key.jwks)

    stack.upload(issuer, "keys/cluster", jwks(key, rsa))
    assert is_refused()
    assert Workload(stack, issuer, key).log_in(world.vault, issuer).ok

    # A key that is only retiring signs nothing.
    connect("RS256")
    stack.upload(issuer, "keys/cluster", rsa.jwks)
    assert not is_refused()

    connect("ES256")
    assert is_refused()


@pytest.fixture
def tailnet(world):
    """One of its own, since these tests replace or spoil the policy."""
    with Tailscale(world.stack.cloud.authority) as fake:
        yield fake


def tagged(issuer):
    owners = {"tag:operator": ["tag:keywell"], "tag:k8s": ["tag:operator"]}
    common = {"connection": issuer, "scopes": ["auth_keys"]}
    identities = {
        "web": identity(tailscale=common | {"tags": ["tag:operator"], "tagOwners": owners}),
        "ci": identity(tailscale=common | {"tags": ["tag:ci"]}),
    }
    return manifest(issuer, identities)


def connect_tailnet(world, tailnet, file, credential=None, *options, code=0):
    arguments = ["connect", "tailscale", "-f", file, "--url", tailnet.url, "--with-secret"]
    if credential is None:
        return world.stack.cli(*arguments, "--print-setup", *options)
    arguments += ["--client-id", credential["clientId"]]
    return world.stack.cli(*arguments, stdin=credential["clientSecret"], code=code)


def test_the_printed_tailscale_setup_can_grant_every_tag(world, tailnet, issuer, key, tmp_path):
    file = write(tmp_path, tagged(issuer))
    printed = connect_tailnet(world, tailnet, file).stdout
    entries = re.findall(r'^\s*"tag:.*$', printed, re.MULTILINE)
    tailnet.policy = '{"tagOwners": {' + "\n".join(entries) + "}}"
    setup = json.loads(connect_tailnet(world, tailnet, file, None, "--json").stdout)
    credential = tailnet.connection(scopes=setup["scopes"], tags=setup["tags"])

    connect_tailnet(world, tailnet, file, credential)
    world.stack.apply(tagged(issuer), key.jwks)

    reply = Workload(world.stack, issuer, key, "ci").exchange(tailnet, issuer).json()
    assert (reply["tags"], setup["tags"]) == ("tag:ci", ["tag:keywell"])
    world.stack.destroy(issuer)


def test_a_credential_that_only_holds_a_tag_among_others_is_refused(
    world, tailnet, issuer, tmp_path
):
    credential = tailnet.connection(tags=["tag:ci", "tag:keywell"])
    refused = connect_tailnet(world, tailnet, write(tmp_path, tagged(issuer)), credential, code=1)
    assert "tag:ci" in refused.stderr
    assert issuer not in world.stack.parameters(f"/{world.stack.name}/connections")


def test_a_refused_tailnet_policy_is_reported_with_its_details(world, tailnet, issuer, key):
    tailnet.failing_tests = {"ann@example.com": ['address "db:22": want: Drop, got: Accept']}
    world.stack.connect(issuer, tailnet.connection())
    web = tagged(issuer)["identities"]["web"]

    status = world.stack.apply(manifest(issuer, {"web": web}), key.jwks, ready=False)

    assert "want: Drop, got: Accept" in complaints(status)
    world.stack.destroy(issuer)


def test_adding_a_retained_grafana_identity_again_says_what_to_adopt(world, issuer, key):
    def plan(**settings):
        web = {"web": identity(grafana=settings)} if settings else {}
        return manifest(issuer, web | {"other": identity("tailscale")})

    world.stack.apply(plan(deletionPolicy="retain"), key.jwks)
    [account] = world.accounts(issuer)
    world.stack.apply(plan())

    status = world.stack.apply(plan(deletionPolicy="retain"), ready=False)

    assert f'adopt: "{account["id"]}"' in complaints(status)
    world.stack.apply(plan(adopt=str(account["id"])))
    token = Workload(world.stack, issuer, key).output("grafana", "token")
    assert world.grafana.whoami(token)["id"] == account["id"]


def test_a_grafana_that_caps_a_tokens_life_points_to_rotate_every(world, issuer, key, monkeypatch):
    monkeypatch.setattr(world.grafana, "max_seconds_to_live", 7 * 24 * 3600)

    plan = manifest(issuer, {"web": identity("grafana")})
    said = complaints(world.stack.apply(plan, key.jwks, ready=False))

    assert "rotateEvery" in said
    assert re.search(r"\b(14 ?d|336 ?h|2 ?w)", said), said
    world.stack.apply(manifest(issuer, {"web": identity(grafana={"rotateEvery": "3d"})}))


def with_an_adopted_role(world, issuer, *keys):
    """Publishes the issuer, and returns a manifest with a role of keywell's and one of others."""
    mount = f"theirs/{issuer}"
    world.stack.apply(manifest(issuer), jwks(*keys))
    world.vault.make_mount(mount, world.stack.url(issuer), deploy={}, own={})
    identities = {
        "web": identity(vault={"connection": issuer}),
        "deploy": identity(vault={"connection": issuer, "adopt": f"{mount}/deploy"}),
    }
    return manifest(issuer, identities)


def run_vault_setup(world, *connect):
    stack = world.stack
    script = stack.cli(*connect, "--print-setup").stdout
    path = f"{Path(find('vault')).parent}:{stack.env['PATH']}"
    env = stack.env | {"PATH": path, "VAULT_TOKEN": world.vault.token}
    return subprocess.check_output(["sh", "-ec", script], env=env, text=True, timeout=120)


def test_the_printed_vault_policy_is_enough_to_adopt_and_to_revoke(
    world, issuer, key, tmp_path, monkeypatch
):
    monkeypatch.setattr(world.proxy.federation, "enabled", True)
    stack, vault, leaked = world.stack, world.vault, Key.ec()
    plan = with_an_adopted_role(world, issuer, key, leaked)
    connect = ("connect", "vault", "-f", write(tmp_path, plan), "--url", vault.url)
    connect += ("--mount", issuer, "--ca", stack.cloud.authority.path)
    run_vault_setup(world, *connect)
    stack.cli(*connect)

    stack.apply(plan)
    thieves = [Workload(stack, issuer, leaked, name) for name in ("web", "deploy")]
    stolen, _ = (thief.vault_token(vault, issuer) for thief in thieves)
    stack.cli("keys", "revoke", issuer, leaked.kid, "--yes", "--timeout", "30s")
    stack.settle()

    assert world.status(issuer)["ready"], complaints(world.status(issuer))
    assert not vault.is_live(stolen)
    assert not any(thief.log_in(vault, issuer).ok for thief in thieves)
    assert Workload(stack, issuer, key, "deploy").log_in(vault, issuer).ok

    holder = vault.request("POST", "auth/token/create", policies=[stack.name]).json()["auth"]
    theirs = [f"auth/theirs/{issuer}/role/own", f"sys/leases/revoke-prefix/auth/theirs/{issuer}"]
    asked = {"token": holder["client_token"], "paths": theirs}
    rights = vault.request("POST", "sys/capabilities", **asked).json()
    assert [rights[path] for path in theirs] == [["deny"], ["deny"]]
    stack.destroy(issuer)


def test_an_adopted_role_that_vault_hides_fails_only_its_identity(world, issuer, key):
    stack, vault = world.stack, world.vault
    plan = with_an_adopted_role(world, issuer, key)
    printed = run_vault_setup(world, "connect", "vault", "--url", vault.url, "--with-secret")
    stack.connect(issuer, vault.connection() | {"token": re.search(r"hvs\.\S+", printed)[0]})

    status = stack.apply(plan, ready=False)

    assert list(status["outputs"]) == ["web"], complaints(status)
    assert Workload(stack, issuer, key).log_in(vault, issuer).ok
    assert condition(status, "Registered")["reason"] == "Denied"
    assert "deploy" in complaints(status)


def test_a_vault_standby_that_lags_is_asked_again(world, issuer, key):
    """Only Vault Enterprise has such standbys, so the proxy answers for one."""
    asked = Counter()

    def is_first(call):
        asked[call.write] += 1
        return asked[call.write] == 1

    world.stack.apply(manifest(issuer), key.jwks)
    with world.proxy.fail(412, service="vault", where=is_first) as fault:
        world.stack.apply(manifest(issuer, {"web": identity("vault")}))

    assert len(fault.hits) == 2
    assert Workload(world.stack, issuer, key).log_in(world.vault).ok
