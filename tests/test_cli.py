"""plan, apply, status, outputs, token and destroy, against the deployed stack."""

import json
from concurrent.futures import ThreadPoolExecutor

import jwt

from harness.examples import OPERATOR, reference
from harness.terminal import Terminal, write
from harness.tokens import Key
from harness.waiting import until

ROLE = {"serviceAccount": "velero/velero", "aws": {}}
FAST_KMS = {
    "cacheFor": "1s",
    "keys": {"source": "kms", "algorithm": "ES256", "publishAhead": "1s"},
}


def answer(done):
    return json.loads(done.stdout)


def test_plan_writes_nothing_and_apply_does_what_it_showed(stack, tailscale, issuer, key, tmp_path):
    manifest, keys = write(tmp_path, reference(issuer)), write(tmp_path, key.private_pem)
    stack.settle()
    with stack.cloud.proxy.record() as calls:
        plan = answer(stack.cli("plan", manifest, "--keys", keys, "--json", code=3))
    assert [c for c in calls if c.write and c.service != "lambda"] == []
    objects = " | ".join(change["object"] for change in plan["changes"])
    assert objects.index("/jwks") < objects.index("/.well-known/") < objects.index("IAM role")

    assert "--yes" in stack.cli("apply", manifest, "--keys", keys, code=2).stderr
    assert stack.objects(f"input/{issuer}/") == []

    with stack.cloud.proxy.record() as calls:
        status = answer(stack.cli("apply", manifest, "--keys", keys, "--yes", "--json"))
    assert status["ready"]
    assert json.loads(stack.read(f"input/{issuer}/keys/cluster")) == {"keys": [key.jwk]}
    assert not any(b"PRIVATE" in call.request.body for call in calls)

    client_id = stack.cli("outputs", issuer, "tailscale-operator", "client-id").stdout.strip()
    audience = stack.cli("outputs", issuer, "tailscale-operator", "audience").stdout.strip()
    assert tailscale.exchange(client_id, key.token(status["url"], OPERATOR, audience)).status == 200
    assert answer(stack.cli("outputs", issuer, "--json")) == status["outputs"]
    assert client_id in stack.cli("status", issuer).stdout
    assert status["url"] in stack.cli("status", code=None).stdout
    assert f"did you mean `{issuer}`" in stack.cli("status", issuer + "x", code=1).stderr

    assert "no changes" in stack.cli("plan", manifest, "--keys", keys).stdout
    assert answer(stack.cli("apply", manifest, "--keys", keys, "--json")) == status

    tailscale.update_identity(client_id, subject="*")
    [change] = answer(stack.cli("plan", manifest, "--json", code=3))["changes"]
    assert [(f["field"], f["from"]) for f in change["fields"]] == [("subject", "*")]
    stack.cli("apply", manifest, "--yes")
    assert tailscale.identities(status["url"])[0]["subject"] != "*"
    with stack.cloud.proxy.fail(service="tailscale", status=401):
        assert "tailscale" in stack.cli("apply", manifest, code=1).stderr.splitlines()[-2]
    stack.cli("apply", manifest)


def test_apply_asks_on_a_terminal(stack, issuer, key, tmp_path):
    arguments = ("apply", write(tmp_path, {"name": issuer}), "--keys", write(tmp_path, key.jwks))
    with Terminal(stack, *arguments) as terminal:
        terminal.answer("[y/N]", "")
        assert terminal.exit_code() == 1
    assert stack.objects(f"input/{issuer}/") == []
    with Terminal(stack, *arguments) as terminal:
        terminal.answer("[y/N]", "y")
        assert terminal.exit_code() == 0
    assert "\x1b[32m" in terminal.screen
    assert "\x1b" not in stack.cli("status", issuer).stdout


def test_apply_waits_for_its_own_upload_and_outlives_lost_events(stack, issuer, key, tmp_path):
    stack.apply({"name": issuer}, key.jwks)
    manifest = write(tmp_path, {"name": issuer, "identities": {"backup": ROLE}})
    with stack.events_paused():
        with stack.cloud.proxy.fail(function="rotate", operation="PutObject", status=403):
            late = stack.cli("apply", manifest, "--yes", "--timeout", "1s", "--json", code=4)
            broken = stack.cli("apply", manifest, "--yes", "--json", code=1)
        assert answer(late)["error"]["reason"] == "Pending"
        assert "keywell-rotate failed" in answer(broken)["error"]["message"]
        assert "backup" in answer(stack.cli("apply", manifest, "--yes", "--json"))["outputs"]


def test_apply_notices_that_its_upload_was_overwritten(stack, issuer, key, tmp_path):
    stack.apply({"name": issuer}, key.jwks)
    manifest = write(tmp_path, {"name": issuer, "cacheFor": "1m"})
    with stack.events_paused(), ThreadPoolExecutor() as pool:
        applying = pool.submit(stack.cli, "apply", manifest, "--yes", code=1)
        until(lambda: b"1m" in stack.read(f"input/{issuer}/manifest.yaml"), "the upload")
        stack.upload(issuer, "manifest.yaml", f"version: 1\nname: {issuer}\n")
        assert "someone else has overwritten manifest.yaml" in applying.result().stderr


def test_apply_says_at_once_when_waiting_cannot_help(stack, issuer, key, tmp_path):
    keyless = stack.cli("apply", write(tmp_path, {"name": issuer}), "--yes", code=4)
    assert "keys push" in keyless.stderr
    assert "pass --context or --keys" in keyless.stderr
    stack.cli("status", issuer, code=4)

    broken = {"serviceAccount": "a/b", "vault": {"connection": "absent", "policies": ["p"]}}
    manifest = write(tmp_path, {"name": issuer, "identities": {"good": ROLE, "broken": broken}})
    keys = write(tmp_path, key.jwks)
    assert "keywell connect" in stack.cli("plan", manifest, "--keys", keys, code=1).stdout
    regardless = ("apply", manifest, "--keys", keys, "--yes", "--allow-problems")
    assert "absent" in stack.cli(*regardless, code=1).stderr
    assert stack.cli("outputs", issuer, "good", "role-arn").stdout.startswith("arn:aws:iam:")
    stack.cli("outputs", issuer, "broken", code=4)

    moved = write(tmp_path, {"name": issuer, "path": "elsewhere"})
    refusal = answer(stack.cli("apply", moved, "--yes", "--json", code=1))
    assert refusal["error"]["reason"] == "UrlPinned"
    assert stack.read(f"input/{issuer}/manifest.yaml") == manifest.read_bytes()
    stack.cli("destroy", issuer, "--abandon", "absent", "--yes")


def test_a_mass_removal_needs_its_own_flag(stack, issuer, key, tmp_path):
    stack.apply({"name": issuer, "identities": {"a": ROLE, "b": ROLE}}, key.jwks)
    empty = write(tmp_path, {"name": issuer})
    assert "- delete IAM role" in stack.cli("plan", empty, code=3).stdout
    assert "--allow-removal" in stack.cli("apply", empty, "--yes", code=1).stderr
    assert stack.cli("status", issuer).stdout.count("role-arn") == 2
    assert answer(stack.cli("apply", empty, "--yes", "--allow-removal", "--json"))["outputs"] == {}


def test_no_wait_gives_the_versions_to_look_for(stack, issuer, key, tmp_path):
    files = (write(tmp_path, {"name": issuer}), "--keys", write(tmp_path, key.jwks))
    versions = answer(stack.cli("apply", *files, "--yes", "--no-wait", "--json"))["versionIds"]
    inputs = stack.wait(issuer)["inputs"]
    assert versions == {path: verdict["versionId"] for path, verdict in inputs.items()}


def test_token_and_rotation_of_a_kms_issuer(stack, issuer, key, tmp_path):
    upstream = stack.apply({"name": f"{issuer}-up"}, key.jwks)["url"]
    rule = {
        "from": f"{issuer}-up",
        "when": {"sub": "system:serviceaccount:ci:runner-*"},
        "subject": "runner",
        "audiences": ["a", "b"],
    }
    manifest = write(tmp_path, {"name": issuer, "mint": {"runners": rule}} | FAST_KMS)
    url = answer(stack.cli("apply", manifest, "--yes", "--json"))["url"]

    def token(account, *arguments, **options):
        proof = key.token(upstream, account, url)
        return stack.cli("token", issuer, "--token", "-", *arguments, stdin=proof, **options)

    mint_url = ("--mint-url", stack.outputs["MintUrl"])
    no_aws = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    minted = token("ci/runner-1", "--audience", "b", *mint_url, env=no_aws).stdout.strip()
    kid = jwt.get_unverified_header(minted)["kid"]
    signer = jwt.PyJWK(next(jwk for jwk in stack.served_keys(issuer) if jwk["kid"] == kid))
    assert jwt.decode(minted, signer, audience="b", issuer=url)["sub"] == "runner"
    refused = token("ci/other", "--audience", "b", code=1)
    assert (refused.stdout, "eyJ" in refused.stderr) == ("", False)

    keys = answer(stack.cli("keys", "rotate", issuer, "--json"))["keys"]
    assert {k["kid"]: k["state"] for k in keys}[kid] == "retiring"
    assert "leaves the key set" in stack.cli("keys", "list", issuer).stdout
    assert "cannot rotate" in stack.cli("keys", "rotate", f"{issuer}-up", code=1).stderr


def test_apply_does_not_sit_out_a_day_of_publish_ahead(stack, issuer, tmp_path):
    manifest = write(tmp_path, {"name": issuer, "keys": {"source": "kms", "algorithm": "ES256"}})
    done = stack.cli("apply", manifest, "--yes", "--timeout", "1h", code=4)
    assert "not ready" in done.stderr
    assert "starts to sign" in stack.cli("keys", "list", issuer).stdout
    stack.cli("destroy", issuer, "--yes")


def test_destroy_stops_at_a_dead_party_until_it_is_abandoned(
    stack, tailscale, issuer, key, tmp_path
):
    stack.apply(reference(issuer), key.jwks)
    stack.cli("destroy", issuer, code=2)
    with Terminal(stack, "destroy", issuer) as terminal:
        terminal.answer("to destroy it:", "y")
        assert terminal.exit_code() == 1
    assert stack.read(f"input/{issuer}/destroy") is None

    with stack.cloud.proxy.fail(service="tailscale", status=401):
        assert "--abandon" in stack.cli("destroy", issuer, "--yes", code=1).stderr
        assert stack.served_keys(issuer)
        done = stack.cli("destroy", issuer, "--abandon", "tailscale", "--yes", "--json")
    assert answer(done)["lifecycle"] == "destroyed"
    assert (stack.served_keys(issuer), stack.parameters(issuer)) == (None, {})
    assert issuer not in stack.cli("status", code=None).stdout
    stack.cli("destroy", issuer)
    late = stack.cli("keys", "push", issuer, "--keys", "-", stdin=key.jwks.decode(), code=1)
    assert ("was destroyed" in late.stderr, stack.objects(f"input/{issuer}/")) == (True, [])

    files = (write(tmp_path, {"name": issuer}), "--keys", write(tmp_path, Key.ec().jwks))
    assert answer(stack.cli("apply", *files, "--yes", "--json"))["uid"] != answer(done)["uid"]


def test_wrong_aws_settings_are_named(stack):
    absent = stack.cli("status", "--stack", "absent", "--json", code=1)
    assert answer(absent)["error"]["message"].startswith("there is no stack `absent` in ")
    no_keys = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    assert "AWS credentials" in stack.cli("status", env=no_keys, code=1).stderr


def test_a_named_profile_wins_over_keys_in_the_environment(stack, tmp_path):
    profile = b"[ops]\naws_access_key_id = test\naws_secret_access_key = test\n"
    env = {"AWS_SHARED_CREDENTIALS_FILE": str(write(tmp_path, profile))}
    assert "`typo`" in stack.cli("status", "--profile", "typo", env=env, code=1).stderr
    env["AWS_ACCESS_KEY_ID"] = "other"
    assert "error" not in stack.cli("status", "--profile", "ops", env=env, code=None).stderr
