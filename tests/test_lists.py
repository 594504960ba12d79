"""A party's block as a list, with an entry for each connection. test_spokes.py has AWS's."""

import json
import textwrap

import pytest

from fakes.tailscale import Tailscale
from harness.terminal import write
from harness.tools import DEBUG, environment, run
from harness.workload import Workload
from safety.world import manifest

HEAD = """\
version: 1
name: home
identities:
  web:
    serviceAccount: apps/web
"""

# What is said of the line that is marked, and the block.
MISTAKES = {
    "a misspelt field": (
        "`policies`",
        """
        aws:
          - policies: []
          - connection: prod
            polices: []  # here
        """,
    ),
    "a misspelt connection": ("`connection`", "vault:\n  - {}\n  - conection: lab  # here"),
    "another party's field": ("`scopes`", "vault:\n  - {}\n  - scopes: [dns]  # here"),
    "an empty list": ("empty", "aws: []  # here"),
    "an entry that is no map": ("", "aws:\n  - {}\n  - prod  # here"),
    "an entry with nothing": ("", "aws:\n  - connection: prod\n  -  # here"),
    "a list in a list": ("", "aws:\n  - {}\n  - [{connection: prod}]  # here"),
    "one connection twice": (
        "`prod`",
        "aws:\n  - connection: prod\n  - {}\n  - connection: prod  # here",
    ),
    "the default connection twice": ("`vault`", "vault:\n  - {}\n  - connection: vault  # here"),
    "a value that the party refuses": (
        "12h",
        """
        aws:
          - maxSessionDuration: 2h
          - connection: prod
            maxSessionDuration: 13h  # here
        """,
    ),
    "a missing field": (
        "scopes",
        "tailscale:\n  - scopes: [dns]\n  - connection: lab  # here",
    ),
    "a token that no role could read": (
        "stack's account",
        "aws:\n  - connection: prod\ngrafana: {}  # here",
    ),
}


def validate(block, home, code):
    text = HEAD + textwrap.indent(textwrap.dedent(block).strip(), "    ") + "\n"
    command = [DEBUG / "keywell", "validate", "-", "--json"]
    (report,) = json.loads(run(command, environment(home), text, code, timeout=60).stdout)["files"]
    return [(text.splitlines()[it["line"] - 1], it) for it in report["findings"]]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_an_entry_is_shown_at_its_line(mistake, tmp_path):
    said, block = MISTAKES[mistake]
    ((line, finding),) = validate(block, tmp_path, code=1)
    assert line.endswith("# here"), finding
    assert said in f"{finding['message']} {finding['hint']}"


def test_entries_are_judged_apart(tmp_path):
    block = """
        aws: [{roleName: web}, {connection: prod, roleName: web}]
        vault: [{}, {connection: lab}]
        grafana: [{}, {connection: ops}]
        """
    assert validate(block, tmp_path, code=0) == []


@pytest.fixture
def second(cloud, stack, issuer):
    """Another tailnet, on a connection named after the issuer."""
    with Tailscale(cloud.authority) as fake:
        cloud.proxy.watch(fake)
        stack.connect(issuer, fake.connection())
        yield fake
        if stack.status(issuer):
            stack.destroy(issuer)
    stack.aws.ssm.delete_parameter(Name=f"/{stack.name}/connections/{issuer}")


def web(issuer, tailscale):
    return manifest(issuer, {"web": {"serviceAccount": "apps/web", "tailscale": tailscale}})


def test_a_block_grows_into_a_list_and_back(stack, tailscale, second, issuer, key, tmp_path):
    here, there = {"scopes": ["dns"]}, {"connection": issuer, "scopes": ["services"]}
    url, pod = stack.apply(web(issuer, here), key.jwks)["url"], Workload(stack, issuer, key)
    (first,) = tailscale.identities(url)

    stack.cli("apply", write(tmp_path, web(issuer, [here, there])), "--yes")
    assert tailscale.identities(url) == [first]
    assert [it["scopes"] for it in second.identities(url)] == [["services"]]
    assert (pod.exchange(tailscale).status, pod.exchange(second, issuer).status) == (200, 200)

    reordered = write(tmp_path, web(issuer, [there, here]))
    with stack.cloud.proxy.record() as calls:
        stack.cli("apply", reordered, "--yes")
    assert [str(it) for it in calls if it.write and it.service == "tailscale"] == []

    stack.apply(web(issuer, here))
    assert (tailscale.identities(url), second.identities(url)) == ([first], [])
    assert not [name for name in stack.parameters(issuer) if f"/{issuer}/" in name]


def test_an_entry_goes_while_the_other_is_down(stack, tailscale, second, issuer, key):
    here, there = {"scopes": ["dns"]}, {"connection": issuer, "scopes": ["dns"]}
    url = stack.apply(web(issuer, [here, there]), key.jwks)["url"]
    host = second.url.removeprefix("https://")
    with stack.cloud.proxy.fail(403, where=lambda call: call.request.headers["host"] == host):
        assert not stack.apply(web(issuer, [there]), ready=False)["ready"]
    assert (len(tailscale.identities(url)), len(second.identities(url))) == (0, 1)


def test_commands_tell_the_entries_apart(stack, tailscale, second, issuer, key):
    tag = f"tag:{issuer}"
    operator = {"scopes": ["auth_keys"], "tags": [tag], "tagOwners": {tag: ["tag:keywell"]}}
    plan = web(issuer, [operator, operator | {"connection": issuer}])
    outputs = stack.apply(plan, key.jwks)["outputs"]["web"]
    ids = {connection: values["client-id"] for connection, values in outputs.items()}
    assert len(set(ids.values())) == 2

    snippet = ("snippet", issuer, "tailscale-operator", "--identity", "web")
    assert "--connection" in stack.cli(*snippet, code=2).stderr
    assert "/client-id" in stack.cli("outputs", issuer, "web", "client-id", code=2).stderr
    for connection, own in ids.items():
        text = stack.cli(*snippet, "--connection", connection).stdout
        assert [it for it in ids.values() if it in text] == [own]
        value = stack.cli("outputs", issuer, "web", f"{connection}/client-id")
        assert value.stdout.strip() == own
