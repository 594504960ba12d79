"""Past a limit the refusal is clear, changes nothing, and fits the function's memory."""

import json
import re
from pathlib import Path

import pytest
import yaml

from harness.tokens import Key, jwks
from safety.world import identity, manifest

KIB = 1024


def text(issuer, tail):
    return f"version: 1\nname: {issuer}\n{tail}\n"


def aliases(issuer):
    levels = [f"    l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 12)]
    policy = "\n".join(f"    {line}" for line in ["    l0: &l0 [x]", *levels])
    return text(
        issuer, f"identities:\n  web:\n    subject: s\n    aws:\n      inlinePolicy:\n{policy}"
    )


def identities(issuer, count):
    blocks = {f"a{n}": {"subject": "s", "tailscale": {"scopes": ["dns"]}} for n in range(count)}
    return json.dumps({"version": 1} | manifest(issuer, blocks))


PAST_A_LIMIT = {
    "manifest size": lambda issuer: ("manifest.yaml", text(issuer, "#" * 256 * KIB)),
    "far past manifest size": lambda _: ("manifest.yaml", b"#" * 10 * KIB * KIB),
    "nesting": lambda issuer: ("manifest.yaml", text(issuer, f"mint: {'[' * 50_000}")),
    "aliases": lambda issuer: ("manifest.yaml", aliases(issuer)),
    "identities": lambda issuer: ("manifest.yaml", identities(issuer, 501)),
    "key file size": lambda _: ("keys/more", Key.ec().public_pem + b"\n" * 64 * KIB),
    "key count": lambda _: ("keys/more", jwks(*(Key.ec() for _ in range(50)))),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_an_input_past_a_limit_is_refused(world, issuer, key, limit):
    world.stack.apply(manifest(issuer), key.jwks)
    before = world.inventory(issuer)
    name, body = PAST_A_LIMIT[limit](issuer)

    with world.proxy.record() as calls:
        version = world.stack.upload(issuer, name, body)
        world.stack.settle()

    verdict = world.status(issuer)["inputs"][name]
    assert (verdict["versionId"], verdict["accepted"]) == (version, False)
    assert re.search(r"limit|more than|at most|too (many|large|deep)", json.dumps(verdict), re.I)
    assert (world.inventory(issuer), world.served(issuer)) == (before, {key.kid})
    assert max(len(call.response.body) for call in calls if call.response) < 300 * KIB
    assert all(peak_kib(pid) < 128 * KIB for pid in {call.pid for call in calls} - {None})
    bucket = world.stack.control_bucket
    world.aws.s3.delete_object(Bucket=bucket, Key=f"input/{issuer}/{name}", VersionId=version)
    world.stack.settle()


def peak_kib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def test_inputs_at_the_limits_are_accepted(world, issuer):
    keys = [Key.ec() for _ in range(50)]
    plain = yaml.safe_dump({"version": 1} | manifest(issuer, {"web": identity("tailscale")}))
    world.stack.apply(plain.ljust(256 * KIB, "#"), jwks(*keys).ljust(64 * KIB))
    assert world.served(issuer) == {key.kid for key in keys}
