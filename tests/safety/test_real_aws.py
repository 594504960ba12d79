"""Where AWS is slower, less consistent or stricter than the emulator. The proxy plays its part."""

import hashlib
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from fakes.issuer import Issuer
from harness.aws import ACCOUNT, error_code
from harness.proxy_faults import error
from harness.stack import STAGES, FunctionError, condition
from harness.tokens import Key
from safety.world import QUICK_KMS, READ_S3, complaints, identity, key_states, manifest, writes

TOKEN = "identities/web/grafana/token"


@pytest.fixture
def quiet(world):
    """With S3 events off, a stage runs exactly as often as the test invokes it."""
    with world.stack.events_paused():
        yield


@pytest.fixture
def site(cloud, key):
    with Issuer(cloud.authority, key) as site:
        yield site


def publish(world, plan, key):
    """Uploads, and runs the stages before `register`."""
    world.upload_manifest(plan)
    world.stack.upload(plan["name"], "keys/cluster", key.jwks)
    for stage in STAGES[:2]:
        world.stack.invoke(stage, {"issuer": plan["name"]})


def register(world, issuer):
    """Runs the stage once, and returns its condition."""
    world.stack.invoke("register", {"issuer": issuer})
    return condition(world.status(issuer), "Registered")


def external(name, url, **aws):
    deploy = {"subject": "repo:acme/site:main", "aws": aws}
    return manifest(name, {"deploy": deploy}, keys={"source": "external", "issuer": url})


def as_yaml(plan):
    return yaml.safe_dump({"version": 1} | plan)


def test_the_cli_uses_a_session_of_aws_login(world, issuer, key, tmp_path):
    world.stack.apply(manifest(issuer), key.jwks)
    user = f"arn:aws:iam::{ACCOUNT}:user/admin"
    given = world.aws.sts.get_session_token()["Credentials"]
    # It is far from its end, so the SDK has no cause to ask Sign-In for another.
    session = {
        "accessKeyId": given["AccessKeyId"],
        "secretAccessKey": given["SecretAccessKey"],
        "sessionToken": given["SessionToken"],
        "accountId": ACCOUNT,
        "expiresAt": "2099-01-01T00:00:00Z",
    }
    cached = {
        "accessToken": session,
        "tokenType": "aws_sigv4",
        "refreshToken": "unused",
        "clientId": "arn:aws:signin:::devtools/same-device",
        "dpopKey": Key.ec().private_pem.decode(),
    }
    (tmp_path / f"{hashlib.sha256(user.encode()).hexdigest()}.json").write_text(json.dumps(cached))
    (tmp_path / "config").write_text(f"[profile console]\nlogin_session = {user}\n")
    env = {
        "AWS_ACCESS_KEY_ID": "",
        "AWS_SECRET_ACCESS_KEY": "",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_LOGIN_CACHE_DIRECTORY": str(tmp_path),
        "AWS_ENDPOINT_URL_SIGNIN": world.proxy.url,
    }

    with world.proxy.record() as calls:
        world.stack.cli("status", issuer, "--profile", "console", env=env)
    calls = [call for call in calls if call.service != "public"]
    signed = {given["AccessKeyId"] in call.request.headers["authorization"] for call in calls}
    assert signed == {True}


@pytest.mark.usefixtures("quiet")
def test_a_reply_after_seven_seconds_is_accepted(world, issuer, key):
    publish(world, manifest(issuer, {"web": identity("aws")}), key)
    slow = {"DescribeStacks", "CreateRole"}
    fault = world.proxy.slow(7, where=lambda call: call.operation in slow)
    with fault as delayed, ThreadPoolExecutor() as pool:
        command = pool.submit(world.stack.cli, "status", issuer, code=None)
        registered = register(world, issuer)
        command.result()
    assert Counter(call.operation for call in delayed.hits) == Counter(slow)
    assert registered["status"] == "True"


@pytest.mark.usefixtures("quiet")
class TestLateSsm:
    """`apply` runs `register` again at once, when SSM may not yet show what it wrote."""

    @pytest.mark.parametrize("version", ["first", "later"])
    def test_no_stored_grafana_token_is_deleted(self, world, issuer, key, version):
        def stored():
            return world.stack.parameters(issuer)[TOKEN]

        publish(world, manifest(issuer, {"web": identity("grafana")}), key)
        if version == "later":
            register(world, issuer)
            [account] = world.accounts(issuer)
            [token] = world.grafana.tokens(account["id"])
            world.grafana.delete_token(account["id"], token["id"])

        handed_out = set()
        with world.proxy.late("ssm", target=TOKEN):
            for _ in range(3):
                register(world, issuer)
                handed_out.add(stored())
                assert all(map(world.grafana.whoami, handed_out))

        for _ in range(2):
            assert register(world, issuer)["status"] == "True"
            assert world.grafana.whoami(stored())
        with world.proxy.record() as calls:
            register(world, issuer)
        assert writes(calls) == []
        if version == "first":
            assert [account["tokens"] for account in world.accounts(issuer)] == [1]

    def test_a_parameter_that_is_not_seen_yet_is_no_repair(self, world, issuer, key):
        publish(world, manifest(issuer, {"web": identity("tailscale")}), key)
        with world.proxy.late("ssm"):
            for _ in range(2):
                assert register(world, issuer)["status"] == "True"
        assert world.status(issuer)["repairs"] == []

    def test_connect_waits_for_its_trial_connection(self, world, issuer, monkeypatch):
        federation, role = world.proxy.federation, world.stack.outputs["RegisterRoleArn"]
        monkeypatch.setattr(federation, "enabled", True)
        client_id = world.tailscale.secretless_connection(federation.issuer, role)["clientId"]
        connect = ("connect", "tailscale", "--url", world.tailscale.url, "--name", issuer)
        connect += ("--client-id", client_id, "--ca", world.stack.cloud.authority.path)

        # The write, and the two reads after it.
        with world.proxy.late("ssm", target="/connections/trial-", times=3):
            world.stack.cli(*connect)
        assert client_id in world.stack.parameters(f"/{world.stack.name}/connections")[issuer]


@pytest.mark.usefixtures("quiet")
class TestIamDeniesARoleThatItDoesNotSee:
    def test_a_role_that_stays_unseen_is_pending(self, world, issuer, key):
        publish(world, manifest(issuer, {"web": identity("aws")}), key)
        with world.proxy.late("iam", target=world.role_name(issuer)):
            assert register(world, issuer)["reason"] == "Pending"
        assert register(world, issuer)["status"] == "True"
        assert world.roles(issuer)["web"]["attached"] == [READ_S3]

    def test_only_the_denial_of_a_new_role_is_waited_out(self, world, issuer, key):
        publish(world, manifest(issuer, {"web": identity("aws")}), key)
        with world.proxy.fail(403, operation="AttachRolePolicy", times=2):
            assert register(world, issuer)["status"] == "True"

        world.aws.iam.detach_role_policy(RoleName=world.role_name(issuer), PolicyArn=READ_S3)
        with world.proxy.fail(403, operation="AttachRolePolicy") as guardrail:
            assert register(world, issuer)["reason"] == "Denied"
        assert len(guardrail.hits) == 1

    @pytest.mark.parametrize("gone", ["before-the-retry", "before-its-listing"])
    def test_a_role_that_has_just_gone_does_not_stop_a_teardown(self, world, issuer, key, gone):
        iam, role = world.aws.iam, {"RoleName": world.role_name(issuer)}
        publish(world, manifest(issuer, {"web": identity(aws={"policies": []})}), key)
        register(world, issuer)
        world.stack.upload(issuer, "destroy", world.status(issuer)["uid"])
        for stage in STAGES[:2]:
            world.stack.invoke(stage, {"issuer": issuer})

        def then_delete(_, send):
            response = send()
            for name in iam.list_role_policies(**role)["PolicyNames"]:
                iam.delete_role_policy(PolicyName=name, **role)
            iam.delete_role(**role)
            return response

        faults = {
            "before-the-retry": world.proxy.lose(operation="DeleteRole", times=1),
            "before-its-listing": world.proxy.inject("", then_delete, operation="GetRole", times=1),
        }
        with faults[gone], world.proxy.record() as calls:
            register(world, issuer)
        assert any(call.service == "iam" and call.status == 403 for call in calls)
        assert "Denied" not in complaints(world.status(issuer))
        assert world.trust(issuer) == {}


def test_apply_soon_names_an_accounts_block_on_public_access(world, issuer, key, tmp_path):
    def blocked(call, _):
        cause = "public policies are blocked by the BlockPublicPolicy block public access setting."
        return error(call, 403, message=f"not authorized to s3:PutBucketPolicy because {cause}")

    (tmp_path / "keys").write_bytes(key.jwks)
    apply = ("apply", "-", "--keys", tmp_path / "keys", "--yes", "--timeout", "90s")
    world.aws.s3.delete_bucket_policy(Bucket=world.stack.public_bucket)
    started = time.monotonic()
    with world.proxy.inject("blocked", blocked, operation="PutBucketPolicy"):
        done = world.stack.cli(*apply, stdin=as_yaml(manifest(issuer)), code=None)
        waited = time.monotonic() - started
        world.stack.settle()
    world.stack.wait(issuer)

    assert done.returncode == 4, done.stderr
    assert "aws s3control get-public-access-block" in done.stderr
    assert waited < 75


@pytest.mark.usefixtures("quiet")
class TestS3AsksForARetry:
    """A 409 says that two conditional requests met, not that this one lost."""

    CONFLICT = 409, "ConditionalRequestConflict"

    def test_each_conditional_request_is_repeated(self, world, issuer, key):
        seen = Counter()

        def every_other(call):
            seen[call.operation, call.target] += 1
            is_conditional = not {"if-match", "if-none-match"}.isdisjoint(call.request.headers)
            return is_conditional and seen[call.operation, call.target] % 2 == 1

        with world.proxy.fail(*self.CONFLICT, write=True, where=every_other) as conflicts:
            publish(world, manifest(issuer), key)
            register(world, issuer)
        assert {call.operation for call in conflicts.hits} == {"PutObject", "DeleteObject"}
        assert world.status(issuer)["ready"]
        assert [key for key in world.stack.objects("state/leases/") if issuer in key] == []

    def test_a_lease_that_stays_is_not_taken_for_released(self, world, issuer, key):
        conflict = world.proxy.fail(*self.CONFLICT, operation="DeleteObject", target="/leases/")
        with conflict, pytest.raises(FunctionError):
            publish(world, manifest(issuer), key)
        assert world.stack.read(f"state/leases/rotate/{issuer}.json")


@pytest.mark.usefixtures("quiet")
def test_iam_failing_to_reach_the_issuer_is_a_passing_fault(world, issuer, key):
    publish(world, manifest(issuer, {"web": identity("aws")}), key)
    unreachable = 400, "OpenIdIdpCommunicationError"
    with world.proxy.fail(*unreachable, operation="CreateOpenIDConnectProvider"):
        assert register(world, issuer)["reason"] == "Unavailable"


@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("stage", ["publish", "register"])
def test_a_passing_fault_does_not_leave_an_upload_to_the_next_sweep(world, issuer, key, stage):
    world.upload_manifest(manifest(issuer, {"web": identity("tailscale")}))
    world.stack.upload(issuer, "keys/cluster", key.jwks)
    world.stack.invoke("rotate", {"issuer": issuer})
    # Each outlasts its client's own attempts: four at S3, and one for a create.
    faults = {
        "publish": {"operation": "PutObject", "target": world.stack.public_bucket, "times": 4},
        "register": {"operation": "POST /tailnet/-/keys", "times": 1},
    }
    with world.proxy.fail(**faults[stage]) as fault:
        for function, record in [("publish", "keyring"), ("register", "published")]:
            written = {"s3": {"object": {"key": f"state/{record}/{issuer}.json"}}}
            world.stack.invoke(function, {"Records": [written]})
    assert len(fault.hits) == faults[stage]["times"]
    assert world.status(issuer)["ready"], complaints(world.status(issuer))


@pytest.mark.usefixtures("quiet")
def test_a_passing_fault_does_not_hide_one_that_needs_a_person(world, issuer, key):
    world.vault.request("POST", f"sys/{world.mount_path(issuer)}", type="jwt").raise_for_status()
    publish(world, manifest(issuer, {"web": identity("tailscale", "vault")}), key)
    with world.proxy.fail(operation="POST /tailnet/-/keys"):
        registered = register(world, issuer)
    assert registered["reason"] == "Foreign"
    assert "503" in registered["message"]


def test_a_kms_issuers_life_asks_about_no_other_key(world, issuer):
    """Each denial at someone else's key would be in CloudTrail, where alarms watch for them."""
    stack, before = world.stack, world.kms_keys()
    with world.proxy.record() as calls:
        stack.apply(manifest(issuer, **QUICK_KMS), ready=False)
        stack.wait(issuer)
        stack.upload(issuer, "rotate/now")
        stack.wait(issuer, lambda status: "retiring" in key_states(status).values())
        stack.destroy(issuer)
        stack.sweep(issuer)
    assert [str(call) for call in calls if call.operation == "ListKeys"] == []
    made = [state for key, state in world.kms_keys().items() if key not in before]
    assert made == ["PendingDeletion"] * 3


def test_an_https_issuer_cannot_have_its_keys_fetched_over_http(world, issuer, site):
    asked = []

    class Keys(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(site.key.jwks)

    with HTTPServer(("127.0.0.1", 0), Keys) as plain:
        threading.Thread(target=plain.serve_forever, args=(0.05,), daemon=True).start()
        site.serve_discovery(jwks_uri=f"http://127.0.0.1:{plain.server_port}/keys")
        status = world.stack.apply(external(issuer, site.name), ready=False)
        plain.shutdown()

    assert asked == []
    assert "jwks_uri" in complaints(status)
    assert world.roles(issuer) == {}


def test_the_last_of_two_stacks_deletes_the_provider_that_they_share(world, stack, issuer, site):
    maker, other, iam = world.stack, stack, world.aws.iam
    provider = {"OpenIDConnectProviderArn": maker.apply(external(issuer, site.name))["providerArn"]}
    role = other.apply(external(issuer, site.name))["outputs"]["deploy"]["aws"]["role-arn"]

    maker.destroy(issuer)
    assert world.aws.assume_with_token(role, site.token(sub="repo:acme/site:main"))
    with world.proxy.record() as calls:
        maker.sweep(issuer)
        other.sweep(issuer)
    assert writes(calls) == []

    other.destroy(issuer)
    assert error_code(iam.get_open_id_connect_provider, **provider) == "NoSuchEntity"


def test_a_policy_is_attached_although_iam_first_misses_the_new_role(world, issuer, key):
    with world.proxy.fail(404, "NoSuchEntity", operation="AttachRolePolicy", times=1) as missed:
        status = world.stack.apply(
            manifest(issuer, {"web": identity("aws")}), key.jwks, ready=False
        )
    assert missed.hits
    assert status["ready"]
