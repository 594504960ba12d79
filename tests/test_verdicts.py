"""`validate`, `plan` and `status` call fine only what they have checked, and name real causes."""

import json
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from fakes.issuer import Issuer
from harness.aws import policy
from harness.stack import STAGES, FunctionError
from harness.terminal import write
from harness.tokens import Key
from harness.tools import DEBUG, ROOT, environment
from harness.workload import Workload
from safety.world import DISCOVERY, KEY_SET, QUICK_KMS, READ_S3, complaints
from test_doctor import Report

BALANCE = "elasticloadbalancing:CreateLoadBalancer"
READ = {"Effect": "Allow", "Action": "s3:GetObject", "Resource": "*"}


def web(issuer, **blocks):
    return {"name": issuer, "identities": {"web": {"serviceAccount": "apps/web", **blocks}}}


def said(done):
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def plain(cloud):
    """A stack with no `mint`, whose sweeps are due each day."""
    return cloud.create("plain", SweepSchedule="rate(1 day)")


class TestValidate:
    @pytest.fixture
    def validate(self, tmp_path):
        def run(*identity, top=""):
            """The identity's lines begin at line 5."""
            lines = ["version: 1", "name: home", "identities:", "  web:"]
            text = "\n".join([*lines, *(f"    {line}" for line in identity), top])
            command, env = [DEBUG / "keywell", "validate", "-", "--json"], environment(tmp_path)
            done = subprocess.run(command, env=env, input=text, capture_output=True, text=True)
            [file] = json.loads(done.stdout)["files"]
            assert done.returncode == (0 if file["valid"] else 1)
            return file

        return run

    @pytest.mark.parametrize(
        "line",
        [
            f"serviceAccount: {'a' * 63}/{'b' * 253}",
            "serviceAccount: -a/b",
            "serviceAccount: a/b-",
            "serviceAccount: Apps/web",
            "serviceAccount: a.b/web",
            "subject: system:serviceaccounts:a:b",
            "subject: system:serviceaccount:a/b",
            "subject: system:serviceaccount:a:b:c",
        ],
        ids=lambda line: line[:40],
    )
    def test_a_subject_that_no_token_could_have(self, validate, line):
        file = validate(line, "aws: {}")
        assert not file["valid"]
        assert file["findings"][0]["line"] == 5

    @pytest.mark.parametrize(
        "line",
        ["serviceAccount: a/b.c-*", "serviceAccount: a-*/*", "subject: system:serviceaccount:a:*"],
    )
    def test_a_subject_that_one_could(self, validate, line):
        assert validate(line, "aws: {}")["valid"]

    def test_a_roles_audience_counts_towards_the_hundred(self, validate):
        top = f"aws: {json.dumps({'audiences': [f'a{n}' for n in range(100)]})}"
        assert validate("serviceAccount: a/b", "aws: {audience: a0}", top=top)["valid"]
        [finding] = validate("serviceAccount: a/b", "aws: {}", top=top)["findings"]
        assert (finding["severity"], "100" in finding["message"]) == ("error", True)

    def test_a_list_of_subjects(self, validate):
        subjects = (f"- system:serviceaccount:apps:{name}" for name in "ab")
        file = validate("aws: {}", "subject:", *subjects)
        assert file["valid"] or "one subject" in json.dumps(file["findings"]), file
        assert "quotes" not in json.dumps(file["findings"])

    @pytest.mark.parametrize(
        ("statement", "word"),
        [
            ("{effect: Allow, actions: [s3:GetObject]}", "Effect"),
            ("{Effect: allow, Action: s3:GetObject, Resource: '*'}", "Allow"),
            ("{Effect: Allow, Action: s3:GetObject}", "Resource"),
            ("{Effect: Allow, Action: GetObject, Resource: '*'}", "GetObject"),
            ("{Effect: Allow, Action: s3:GetObject, Resource: my-bucket}", "my-bucket"),
            ("{Effect: Allow, Action: s3:GetObject, Resource: '*', Principal: '*'}", "Principal"),
        ],
    )
    def test_a_policy_that_iam_would_refuse(self, validate, statement, word):
        file = validate(
            "serviceAccount: a/b", "aws:", f"  inlinePolicy: {{Statement: [{statement}]}}"
        )
        assert not file["valid"]
        assert {finding["line"] for finding in file["findings"]} == {7}
        assert word in json.dumps(file["findings"])

    def test_an_issuer_with_a_port_draws_a_warning_only_for_aws(self, validate):
        top = "keys: {source: external, issuer: 'https://id.example.com:4443/v1'}"
        [finding] = validate("subject: account:acme:web", "aws: {}", top=top)["findings"]
        assert (finding["severity"], "port" in finding["message"]) == ("warning", True)
        assert validate("subject: account:acme:web", "vault: {}", top=top)["findings"] == []


class TestPolicies:
    @pytest.mark.parametrize(
        "written",
        [{"Statement": READ}, json.dumps({"Statement": READ, "Version": "2012-10-17"}, indent=2)],
        ids=["map", "text"],
    )
    def test_an_inline_policy_is_sent_in_the_usual_form(self, stack, issuer, key, written):
        with stack.cloud.proxy.record() as calls:
            stack.apply(web(issuer, aws={"inlinePolicy": written}), key.jwks)
        forms = [call.request.form for call in calls if call.operation == "PutRolePolicy"]
        [sent] = {form["PolicyDocument"] for form in forms if form["PolicyName"] == "keywell"}
        assert list(json.loads(sent).items()) == [("Version", "2012-10-17"), ("Statement", [READ])]

    def test_an_arn_in_another_letter_case_is_no_drift(self, stack, issuer, key, tmp_path):
        manifest = web(issuer, aws={"policies": [READ_S3.lower()]})
        stack.apply(manifest, key.jwks)
        held = stack.aws.iam.list_attached_role_policies(RoleName=f"{stack.name}-{issuer}-web")
        assert [each["PolicyArn"] for each in held["AttachedPolicies"]] == [READ_S3]
        with stack.cloud.proxy.record() as calls:
            stack.sweep(issuer)
        assert [str(call) for call in calls if call.write and call.service == "iam"] == []
        stack.cli("plan", write(tmp_path, manifest))

    def test_an_arn_of_another_partition_is_an_error(self, stack, issuer, key, tmp_path):
        manifest = web(issuer, aws={"policies": [READ_S3.replace("arn:aws:", "arn:aws-cn:")]})
        files = (write(tmp_path, manifest), "--keys", write(tmp_path, key.jwks))
        assert "partition" in said(stack.cli("plan", *files, code=1))
        assert "partition" in complaints(stack.apply(manifest, key.jwks, ready=False))

    @pytest.mark.parametrize("kind", ["inline", "managed"])
    def test_what_the_boundary_cuts_is_named(self, stack, issuer, key, tmp_path, kind):
        document = policy(READ, READ | {"Action": BALANCE})
        grant = {"inlinePolicy": json.loads(document)}
        if kind == "managed":
            made = stack.aws.iam.create_policy(PolicyName=issuer, PolicyDocument=document)
            grant = {"policies": [made["Policy"]["Arn"]]}
        manifest = web(issuer, aws=grant)

        plan = stack.cli(
            "plan", write(tmp_path, manifest), "--keys", write(tmp_path, key.jwks), code=3
        )
        status = stack.apply(manifest, key.jwks)
        token = Workload(stack, issuer, key).token("aws")
        report = Report(stack.cli("doctor", issuer, "--json", stdin=token), token)

        assert any("boundary" in line and BALANCE in line for line in said(plan).splitlines())
        [warning] = [warning for warning in status["warnings"] if "boundary" in warning]
        assert (BALANCE in warning, "s3:GetObject" in warning) == (True, False)
        assert BALANCE in stack.cli("status", issuer).stdout
        [check] = [check for check in report.checks if check["name"].endswith("boundary")]
        assert BALANCE in check["message"]
        assert check["hint"]

    def test_a_policy_that_the_boundary_cancels_is_not_ready(self, stack, issuer, key):
        manifest = web(issuer, aws={"inlinePolicy": {"Statement": [READ | {"Action": BALANCE}]}})
        why = complaints(stack.apply(manifest, key.jwks, ready=False))
        assert ("boundary" in why, BALANCE in why) == (True, True)
        assert BALANCE in stack.cli("status", issuer, code=4).stdout
        Report(stack.cli("doctor", issuer, "--json", code=1)).breaks_at("boundary", BALANCE)
        assert "role-arn" in stack.cli("outputs", issuer).stdout

        status = stack.apply(web(issuer, aws={"inlinePolicy": {"Statement": [READ]}}))
        assert "boundary" not in json.dumps(status["warnings"])

    def test_an_adopted_role_is_judged_with_what_it_keeps(self, stack, issuer, key, tmp_path):
        trust = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}}
        stack.aws.iam.create_role(
            RoleName=issuer,
            Path=f"/{stack.name}/workloads/",
            AssumeRolePolicyDocument=policy(trust | {"Action": "sts:AssumeRole"}),
        )
        own = policy(READ | {"Action": BALANCE})
        stack.aws.iam.put_role_policy(RoleName=issuer, PolicyName="own", PolicyDocument=own)

        def plan(code, **more):
            manifest = write(tmp_path, web(issuer, aws={"adopt": issuer, **more}))
            return stack.cli("plan", manifest, "--keys", write(tmp_path, key.jwks), code=code)

        assert f"all that the role is allowed: {BALANCE}" in plan(1).stdout
        assert f"cancels {BALANCE}" in plan(3, inlinePolicy={"Statement": READ}).stdout

    def test_a_policy_that_does_not_exist_is_found_by_plan(self, stack, issuer, key, tmp_path):
        manifest = web(issuer, aws={"policies": [f"{READ_S3}s"]})
        files = (write(tmp_path, manifest), "--keys", write(tmp_path, key.jwks))
        assert f"IAM has no policy {READ_S3}s" in stack.cli("plan", *files, code=1).stdout


class TestWhatAManifestPointsAt:
    def test_adopting_where_nothing_is_served_is_an_error(self, stack, issuer, key, tmp_path):
        manifest = {"name": issuer, "adopt": True}
        files = (write(tmp_path, manifest), "--keys", write(tmp_path, key.jwks))
        assert "`adopt" in said(stack.cli("plan", *files, code=1))
        assert "`adopt" in complaints(stack.apply(manifest, key.jwks, ready=False))
        assert stack.objects(f"{issuer}/", stack.public_bucket) == []

    def test_an_adopted_url_that_ends_in_a_slash(self, stack, issuer, key, tmp_path):
        url = f"{stack.url(issuer)}/"
        discovery = json.dumps({"issuer": url, "jwks_uri": url + KEY_SET})
        for name, body in {DISCOVERY: discovery, KEY_SET: key.jwks}.items():
            stack.aws.s3.put_object(Bucket=stack.public_bucket, Key=f"{issuer}/{name}", Body=body)
        manifest = web(issuer, aws={}) | {"adopt": True}

        status = stack.apply(manifest, key.jwks)

        assert status["providerArn"].endswith(f"/{issuer}/")
        stack.cli("plan", write(tmp_path, manifest))
        token = key.token(url, "apps/web", "sts.amazonaws.com")
        stack.aws.assume_with_token(status["outputs"]["web"]["aws"]["role-arn"], token)
        stack.cli("doctor", issuer, stdin=token)

    @pytest.mark.parametrize(
        ("where", "source", "cause"), [("stack", "prdo", "prdo"), ("plain", None, "EnableMint")]
    )
    def test_a_mint_rule_that_cannot_work(self, request, issuer, key, where, source, cause):
        stack = request.getfixturevalue(where)
        stack.apply({"name": f"{issuer}-up"}, key.jwks)
        rule = {"when": {"sub": "*:web"}, "subject": "web", "audiences": ["a"]}
        rules = {"web": rule | {"from": source or f"{issuer}-up"}}

        stack.apply({"name": issuer, "mint": rules} | QUICK_KMS, ready=False)

        assert not stack.wait(issuer, lambda it: it["ready"] or cause in complaints(it))["ready"]
        assert cause in stack.cli("status", issuer, code=4).stdout
        stack.destroy(issuer)

    def test_a_dead_rule_holds_nothing_up(self, stack, issuer, key):
        rule = {"from": "gone", "when": {"sub": "*:web"}, "subject": "web", "audiences": ["a"]}
        kept = {"kept": {"subject": "web", "aws": {}}}
        moved = {"moved": {"subject": "web", "aws": {"roleName": issuer}}}
        for identities in (kept | moved, kept):
            manifest = {"name": issuer, "mint": {"web": rule}, "identities": identities}
            stack.apply(manifest | QUICK_KMS, ready=False)

        assert "audience, sts.amazonaws.com" in json.dumps(stack.status(issuer)["warnings"])
        stack.apply(web(f"{issuer}-heir", aws={"roleName": issuer}), key.jwks)
        stack.destroy(issuer)


class TestParties:
    def test_vault_takes_an_issuer_whose_only_key_is_rs512(self, stack, vault, issuer, key):
        with Issuer(stack.cloud.authority, Key(key.private, "RS512")) as site:
            keys = {"source": "external", "issuer": site.name}
            status = stack.apply(web(issuer, vault={}) | {"keys": keys})
            outputs = status["outputs"]["web"]["vault"]
            assert vault.login(outputs["mount"], outputs["role"], site.token("vault")).ok
            stack.destroy(issuer)

    def test_grafanas_limit_in_days(self, stack, grafana, issuer, key, monkeypatch):
        monkeypatch.setattr(grafana, "token_expiration_day_limit", 10)
        status = stack.apply(web(issuer, grafana={}), key.jwks, ready=False)
        why = complaints(status)
        assert status["ready"] or re.search(r"\b14 ?d.*rotateEvery", why), why
        stack.apply(web(issuer, grafana={"rotateEvery": "4d"}))

    def test_a_repair_that_changes_a_client_id_is_announced(self, stack, tailscale, issuer, key):
        def announced():
            return sum("IssuersNotReady" in record for record in stack.logs("register"))

        status = stack.apply(web(issuer, tailscale={"scopes": ["dns"]}), key.jwks)
        old, before = status["outputs"]["web"]["tailscale"]["client-id"], announced()
        tailscale.update_identity(old, subject="edited")
        stack.sweep(issuer)
        assert announced() == before

        tailscale.delete_identity(old)
        stack.sweep(issuer)

        status = stack.wait(issuer)
        assert status["outputs"]["web"]["tailscale"]["client-id"] != old
        assert any(old in json.dumps(it) for it in status["repairs"][1:]), status["repairs"]
        name = f"{stack.name}-issuer-not-ready"
        [alarm] = stack.aws.cloudwatch.describe_alarms(AlarmNames=[name])["MetricAlarms"]
        assert (alarm["MetricName"], alarm["Statistic"]) == ("IssuersNotReady", "SampleCount")
        assert announced() - before > alarm["Threshold"]
        assert re.search(f"{issuer}: .*recent repair", stack.cli("status", code=None).stdout)


@pytest.fixture(scope="class")
def swept(plain):
    plain.apply({"name": "swept"}, Key.ec().jwks)
    plain.sweep()

    def backdate(**days):
        for stage in STAGES:
            name = f"state/sweeps/{stage}.json"
            then = datetime.now(UTC) - timedelta(days=days.get(stage, 0), minutes=1)
            record = json.loads(plain.read(name)) | {"finishedAt": f"{then:%FT%TZ}"}
            plain.aws.s3.put_object(Bucket=plain.control_bucket, Key=name, Body=json.dumps(record))

    return backdate


class TestSweeps:
    def test_status_says_when_each_stage_last_checked(self, plain, swept):
        swept(rotate=1, publish=2)
        shown = plain.cli("status", "swept").stdout
        assert all(re.search(rf"\b{days} ?d.* ago", shown) for days in (1, 2)), shown
        assert "sweeps" in Report(plain.cli("doctor", "swept", "--json")).passed()

    @pytest.mark.parametrize("stage", STAGES)
    def test_a_stage_that_has_stopped_is_not_green(self, plain, swept, stage):
        swept(**{stage: 4})
        plain.cli("status", "swept", code=4)
        plain.cli("status", "swept", "--json", code=4)
        plain.cli("status", code=4)
        Report(plain.cli("doctor", "swept", "--json", code=1)).breaks_at("sweeps", stage)

    def test_a_bucket_that_was_blocked_after_the_last_sweep(self, plain, swept):
        swept(**dict.fromkeys(STAGES, 9))
        with plain.cloud.proxy.fail(403, service="public", target="/swept/"):
            assert re.search(r"\b9 ?d.* ago", plain.cli("status", "swept", code=4).stdout)
        plain.sweep()
        plain.cli("status", "swept")

    def test_a_key_set_that_went_since_the_last_sweep(self, plain, swept):
        swept()
        plain.aws.s3.delete_object(Bucket=plain.public_bucket, Key=f"swept/{KEY_SET}")
        assert KEY_SET in complaints(
            json.loads(plain.cli("status", "swept", "--json", code=4).stdout)
        )
        plain.sweep()
        plain.cli("status", "swept")

    def test_an_issuer_that_every_sweep_fails_for(self, plain, swept):
        def fail_a_sweep():
            with (
                plain.cloud.proxy.fail(403, service="s3", target="swept.json"),
                pytest.raises(FunctionError),
            ):
                plain.invoke("publish")

        swept()
        fail_a_sweep()
        assert "did not get through 1 issuer" in plain.cli("status", "swept").stdout
        name = "state/sweeps/publish.json"
        record = json.loads(plain.read(name)) | {"failing": {"swept": "2020-01-01T00:00:00Z"}}
        plain.aws.s3.put_object(Bucket=plain.control_bucket, Key=name, Body=json.dumps(record))
        fail_a_sweep()
        assert "failed for it since 2020" in plain.cli("status", "swept", code=4).stdout
        plain.sweep()
        plain.cli("status", "swept")

    def test_a_schedule_that_sam_cuts_at_the_space(self, cloud):
        deploy = ("deploy", "--stack-name", "cut", "--no-confirm-changeset", "--no-progressbar")
        with pytest.raises(RuntimeError, match="SweepSchedule") as refusal:
            cloud.sam(*deploy, "--parameter-overrides", "Name=cut", "SweepSchedule=rate(5 minutes)")
        quoted = """'SweepSchedule="rate(5 minutes)"'"""
        assert quoted in " ".join(str(refusal.value).split())
        assert quoted in (ROOT / "docs/deploy.md").read_text()
