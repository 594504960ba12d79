"""What a token buys is short-lived, goes to no stranger, and ends when its key is revoked."""

import json

import pytest
import yaml

from fakes.issuer import Issuer
from harness.stack import condition
from harness.tokens import Key, jwks
from harness.waiting import until
from harness.workload import Workload, reads_s3
from safety.world import complaints, identity, key_states, manifest, writes

EVERYTHING = {"aws", "vault", "grafana"}
# A Grafana token that a role can read is replaced twice, which takes seconds.
APART = {"web": identity("aws", "vault"), "boards": identity("grafana")}
UNLISTED, GITHUB = "https://ci.example", "https://token.actions.githubusercontent.com"


@pytest.fixture
def leaked():
    return Key.ec()


class Credentials:
    """What the holder of a key can get now."""

    def __init__(self, world, issuer, key, grafana="boards"):
        web = Workload(world.stack, issuer, key)

        def session():
            return made if reads_s3(made := web.assume_role()) else None

        self._world = world
        # A cut-off reaches a moment past the time when it is set.
        self._session = until(session, "a session that works", timeout=10, interval=0.2)
        self._vault = web.vault_token(world.vault)
        self._grafana = Workload(world.stack, issuer, key, grafana).output("grafana", "token")

    def working(self):
        works = {
            "aws": reads_s3(self._session),
            "vault": self._world.vault.is_live(self._vault),
            "grafana": self._world.grafana.whoami(self._grafana),
        }
        return {party for party, it_does in works.items() if it_does}


def revoke(world, issuer, key, *options, code=0):
    return world.stack.cli("keys", "revoke", issuer, key.kid, *options, code=code)


def validate(world, plan):
    text = yaml.safe_dump({"version": 1} | plan)
    return world.stack.cli("validate", "-", stdin=text, code=None)


def test_a_vault_token_lasts_its_ttl_or_an_hour_however_it_is_renewed(world, issuer, key):
    vault, mount = world.vault, f"theirs-{issuer}"
    world.stack.apply(manifest(issuer), key.jwks)
    vault.make_mount(mount, world.stack.url(issuer), web={})
    identities = {
        "plain": identity("vault"),
        "short": identity(vault={"ttl": "20m"}),
        "long": identity(vault={"ttl": "12h"}),
        "adopted": identity(vault={"adopt": f"{mount}/web"}),
    }
    world.stack.apply(manifest(issuer, identities))

    def minutes(name):
        first = Workload(world.stack, issuer, key, name).log_in(vault).json()["auth"]
        asked = {"token": first["client_token"], "increment": "768h"}
        renewed = vault.request("POST", "auth/token/renew", **asked).json()["auth"]
        return {round(auth["lease_duration"] / 60) for auth in (first, renewed)}

    lives = {name: minutes(name) for name in identities}
    assert lives == {"plain": {60}, "short": {20}, "long": {720}, "adopted": {60}}

    # To Vault, zero means the mount's 32 days.
    refused = validate(world, manifest(issuer, {"web": identity(vault={"ttl": "0s"})}))
    assert refused.returncode == 1
    assert "ttl" in refused.stdout + refused.stderr


def test_revoking_a_key_ends_what_it_bought_and_nothing_else(world, issuer, key, leaked):
    vault, grafana, mount = world.vault, world.grafana, f"theirs-{issuer}"
    url, bystander = world.stack.url(issuer), Key.ec()
    world.stack.apply(manifest(f"{issuer}-2", APART), bystander.jwks)
    world.stack.apply(manifest(issuer), jwks(key, leaked))
    vault.make_mount(mount, url, deploy={}, own={})
    identities = {
        "web": identity(*EVERYTHING),
        "deploy": identity(vault={"adopt": f"{mount}/deploy"}),
    }
    world.stack.apply(manifest(issuer, identities))
    stolen = Credentials(world, issuer, leaked, grafana="web")
    # Its mount's name begins with this issuer's.
    neighbours = Credentials(world, f"{issuer}-2", bystander)
    theirs = vault.login(mount, "own", key.token(url, "apps/own", "vault")).json()["auth"]
    [account] = (each for each in world.accounts(issuer) if each["name"].endswith("web"))
    persons = grafana.create_token(account["id"], f"{issuer} by hand")

    with world.proxy.record() as calls:
        done = revoke(world, issuer, leaked, "--yes", "--json")
        world.stack.settle()

    assert stolen.working() == set()
    assert Credentials(world, issuer, key, grafana="web").working() == EVERYTHING
    assert neighbours.working() == EVERYTHING
    assert vault.is_live(theirs["client_token"])
    assert grafana.whoami(persons)
    assert (world.status(issuer)["ready"], world.status(issuer)["repairs"]) == (True, [])

    # Until IAM has spread the denial, a stolen session can read the next token too.
    denied = next(c for c in calls if c.write and "TokenIssueTime" in str(c.request.form))
    issued = [c for c in calls if c.operation == "POST /serviceaccounts/{id}/tokens"]
    early = [c.response.json()["key"] for c in issued if c.started < denied.ended + 4]
    assert not any(map(grafana.whoami, early))

    assert "must sign in again" in done.stderr
    said = json.loads(done.stdout)["signInAgain"]
    assert {(each["identity"], each["connection"]) for each in said if each["ended"]} == {
        ("web", party) for party in EVERYTHING
    }


def test_it_is_ended_once_more_when_caches_have_lapsed_and_then_never(world, issuer, key, leaked):
    """Until then a verifier may still take the revoked key. The good key stands in for it."""
    world.stack.apply(manifest(issuer, APART, cacheFor="8s"), jwks(key, leaked))
    world.stack.upload(issuer, f"revoke/{leaked.kid}")
    world.stack.settle()
    meanwhile = Credentials(world, issuer, key)

    def is_ended():
        world.stack.invoke("register", {"issuer": issuer})
        return not meanwhile.working()

    until(is_ended, "what was issued meanwhile to end", timeout=25, interval=1)

    afterwards = Credentials(world, issuer, key)
    with world.proxy.record() as calls:
        world.stack.sweep(issuer)
    assert afterwards.working() == EVERYTHING
    assert writes(calls) == []
    assert world.status(issuer)["repairs"] == []


def test_only_revoking_a_key_that_was_served_ends_anything(world, issuer, key, leaked):
    stack = world.stack
    stack.apply(manifest(issuer, APART, keys={"retain": "0s"}), jwks(key, leaked))
    held = Credentials(world, issuer, leaked)

    unseen = revoke(world, issuer, Key.ec(), "--unseen", "--yes")
    stack.upload(issuer, "keys/cluster", key.jwks)
    stack.wait(issuer, lambda status: leaked.kid not in key_states(status))
    assert held.working() == EVERYTHING
    assert "sign in again" not in unseen.stdout + unseen.stderr

    # With nobody to answer, it stops at its question.
    asked = revoke(world, issuer, leaked, code=2).stderr
    assert all(words in asked for words in ("must sign in again", "web", "boards")), asked
    assert held.working() == EVERYTHING

    revoke(world, issuer, leaked, "--yes")
    stack.settle()
    assert held.working() == set()


def test_a_vault_that_denies_the_revocation_holds_up_nothing_else(world, issuer, key, leaked):
    stack, vault = world.stack, world.vault

    def allow(*paths):
        rights = '["create", "read", "update", "delete", "list", "sudo"]'
        rules = (f'path "{path}" {{ capabilities = {rights} }}' for path in paths)
        vault.write(f"sys/policies/acl/{issuer}", policy="\n".join(rules))

    allow("sys/auth*", "auth/*")
    made = vault.request("POST", "auth/token/create", policies=[issuer]).json()["auth"]
    stack.connect(issuer, vault.connection() | {"token": made["client_token"]})
    web = identity("aws", vault={"connection": issuer})
    stack.apply(manifest(issuer, {"web": web}), jwks(key, leaked))
    thief = Workload(stack, issuer, leaked)
    session, token = thief.assume_role(), thief.vault_token(vault, issuer)

    stack.upload(issuer, f"revoke/{leaked.kid}")
    status = stack.apply(manifest(issuer, {"web": web, "added": web}), ready=False)

    assert not reads_s3(session)
    assert "revoke" in complaints(status)
    assert not thief.log_in(vault, issuer).ok
    for name in ("web", "added"):
        assert Workload(stack, issuer, key, name).log_in(vault, issuer).ok

    allow("sys/auth*", "auth/*", "sys/leases/*")
    stack.wait(issuer, timeout=30)
    assert not vault.is_live(token)


def outside(url, subject, name="ci", **keys):
    deploy = {"subject": subject, "aws": {}}
    return manifest(name, {"deploy": deploy}, keys={"source": "external", "issuer": url} | keys)


def minting(url, when, **fields):
    rule = {"from": url, "when": when, "subject": "ci", "audiences": ["vault"]} | fields
    return manifest("ci", keys={"source": "kms"}, mint={"ci": rule})


@pytest.mark.parametrize(
    ("make", "open_ended", "owned"),
    [
        (outside, ["*", "account:*", "account:acme*", "*:acme:x"], ["account:acme:*", "a|b/*"]),
        (
            minting,
            [{"sub": "*"}, {"sub": "account:acme*"}, {"aud": "x"}, {"account": "acme*"}],
            [{"sub": "account:acme:*"}, {"sub": "*", "account": "acme"}],
        ),
    ],
    ids=["subject", "mint"],
)
def test_a_pattern_for_an_outside_issuer_names_its_owner(world, make, open_ended, owned):
    for pattern in open_ended:
        refused = validate(world, make(UNLISTED, pattern))
        assert refused.returncode == 1, pattern
        assert "singleTenant" in refused.stdout + refused.stderr
        assert validate(world, make(UNLISTED, pattern, singleTenant=True)).returncode == 0, pattern
    for pattern in owned:
        assert validate(world, make(UNLISTED, pattern)).returncode == 0, pattern
    assert validate(world, make(GITHUB, open_ended[0], singleTenant=True)).returncode == 1


def test_an_uploaded_pattern_with_no_owner_is_trusted_only_on_a_private_issuer(world, issuer, key):
    with Issuer(world.stack.cloud.authority, key) as site:
        status = world.stack.apply(outside(site.name, "*", issuer), ready=False)
        assert world.roles(issuer) == {}
        assert condition(status, "Accepted")["status"] == "False"

        status = world.stack.apply(outside(site.name, "*", issuer, singleTenant=True))
        role = status["outputs"]["deploy"]["aws"]["role-arn"]
        assert world.aws.assume_with_token(role, site.token(sub="anyone"))
        world.stack.destroy(issuer)
