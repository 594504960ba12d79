"""The stack itself: its schedule, alarms, refusals and upgrade."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.aws import error_code, policy
from harness.minting import exchange
from harness.stack import STAGES
from harness.tokens import Key, jwks
from harness.tools import ROOT
from harness.waiting import until


@pytest.fixture(scope="module")
def ticking(cloud):
    """A stack that sweeps by itself, every minute."""
    stack = cloud.deploy("ticking", SweepSchedule="cron(* * * * ? *)", AlarmEmail="ops@example.com")
    yield stack
    stack.aws.cloudformation.delete_stack(StackName=stack.name)


@pytest.fixture(scope="module")
def small(cloud):
    """A stack with mint, upgraded from the format 1 release in an account with a quota of 10."""
    with cloud.account(concurrency=10):
        old = cloud.deploy("small", cloud.old_template, EnableMint="true")
        before = resources(old)
        stack = cloud.deploy("small", EnableMint="true")
    stack.old_outputs, stack.old_resources = old.outputs, before
    stack.blocks_as_deployed = stack.blocks()
    return stack


def resources(stack):
    """Each resource's ID. A role has one besides its name."""
    return {
        each["LogicalResourceId"]: stack.aws.iam.get_role(RoleName=name)["Role"]["RoleId"]
        if each["ResourceType"] == "AWS::IAM::Role"
        else name
        for each in stack.resources().values()
        for name in [each["PhysicalResourceId"]]
    }


def kms_keys(stack):
    """The state of each key that the stack has made, by ARN."""
    kms = stack.aws.kms
    return {
        arn: kms.describe_key(KeyId=arn)["KeyMetadata"]["KeyState"]
        for arn in kms.get_paginator("list_keys").paginate().search("Keys[].KeyArn")
        if stack.name in [tag["TagValue"] for tag in kms.list_resource_tags(KeyId=arn)["Tags"]]
    }


def cap(stack):
    reply = stack.aws.lambda_.get_function_concurrency(FunctionName=stack.outputs["MintFunction"])
    return reply.get("ReservedConcurrentExecutions")


def brakes(stack, status="RUNNING"):
    client = stack.aws.client("stepfunctions")
    machine = resources(stack)["MintBrake"]
    return client.list_executions(stateMachineArn=machine, statusFilter=status)["executions"]


def test_an_upgrade_replaces_nothing(small):
    assert resources(small).items() >= small.old_resources.items()
    assert small.outputs.items() >= small.old_outputs.items()
    assert len(small.blocks(small.control_bucket)) == 4


def test_no_nested_stack_needs_another_capability():
    """A transform in one would need CAPABILITY_AUTO_EXPAND."""
    nested = re.findall(r"TemplateURL: (.+)", (ROOT / "template.yaml").read_text())
    assert {ROOT / path for path in nested} == set(ROOT.glob("templates/*"))
    assert [path for path in nested if "Transform" in (ROOT / path).read_text()] == []


def test_the_mint_url_is_in_ssm_for_workloads(small):
    reader = {"Effect": "Allow", "Action": "ssm:GetParameter", "Resource": "*"}
    web = {"serviceAccount": "apps/web", "aws": {"inlinePolicy": policy(reader)}}
    key = Key.rsa()
    status = small.apply({"name": "reader", "identities": {"web": web}}, key.jwks)
    token = key.token(status["url"], "apps/web", "sts.amazonaws.com")
    workload = small.aws.assume_with_token(status["outputs"]["web"]["aws"]["role-arn"], token)
    found = workload.ssm.get_parameter(Name="/small/mint-url")["Parameter"]
    assert found["Value"] == small.outputs["MintUrl"]


def test_a_busy_mint_makes_way_for_a_revocation(cloud, small):
    leaked, kept = Key.ec(), Key.ec()
    status = small.apply({"name": "crowded"}, jwks(leaked, kept))
    token, done = kept.token(status["url"], "apps/web", "mint"), threading.Event()

    def call_mint(number):
        while not done.is_set():
            exchange(small, f"absent-{number}-{time.monotonic_ns() % 10**9}", token)
            done.wait(0.05)

    with (
        cloud.account(concurrency=10, haste=10),
        ThreadPoolExecutor(13) as callers,
        cloud.proxy.hold(function="mint", times=None) as slow,
    ):
        try:
            calls = [callers.submit(call_mint, number) for number in range(12)]
            rotate = {"FunctionName": "small-rotate", "Payload": '{"issuer": "absent"}'}
            until(lambda: len({call.pid for call in slow.hits}) >= 10, "mint to fill the quota")
            assert error_code(small.aws.lambda_.invoke, **rotate) == "TooManyRequestsException"

            revoke = callers.submit(
                small.cli, "keys", "revoke", "--yes", "--", "crowded", leaked.kid
            )
            until(lambda: cap(small) == 0, "mint to be stopped", timeout=10)
            assert exchange(small, "crowded", token).status_code == 429
            slow.release()
            revoke.result()
            assert small.served_keys("crowded") == [kept.jwk]
        finally:
            done.set()
    assert [call.exception() for call in calls] == [None] * 12
    until(lambda: cap(small) is None, "the cap to be lifted")
    assert exchange(small, "crowded", token).status_code == 400


def test_each_revocation_or_suspension_caps_mint_and_the_last_lifts_the_cap(cloud, small):
    until(lambda: not brakes(small), "earlier revocations to pass")
    before = len(brakes(small, "SUCCEEDED"))
    small.apply({"name": "twice"}, Key.ec().jwks)
    assert (brakes(small), cap(small)) == ([], None)

    # An execution lasts four seconds. The second starts halfway through the first.
    with cloud.account(haste=15):
        small.upload("twice", f"revoke/{'a' * 43}")
        assert until(lambda: cap(small), "a cap") == 10
        time.sleep(2)
        small.upload("stopped", "suspend/1")
        until(lambda: len(brakes(small, "SUCCEEDED")) > before, "the first to end")
        assert until(lambda: cap(small), "the second to cap mint again", timeout=2) == 10
    until(lambda: len(brakes(small, "SUCCEEDED")) == before + 2, "the second to end")
    assert cap(small) is None


def test_a_self_tests_revocation_leaves_mint_alone(small):
    until(lambda: not brakes(small), "earlier revocations to pass")
    before = brakes(small, "SUCCEEDED")
    small.upload("keywell-selftest", f"revoke/{'b' * 43}")
    (ended,) = until(
        lambda: [each for each in brakes(small, "SUCCEEDED") if each not in before], "its end"
    )
    history = small.aws.client("stepfunctions").get_execution_history
    assert "TaskScheduled" not in str(history(executionArn=ended["executionArn"])["events"])


def test_the_cap_is_lifted_after_lambda_has_refused_to(cloud, small):
    iam, role = small.aws.iam, small.resources()["MintBrakeRole"]
    outage = {"RoleName": role["PhysicalResourceId"], "PolicyName": "outage"}
    with cloud.account(haste=15):
        small.upload("twice", f"revoke/{'c' * 43}")
        until(lambda: cap(small), "a cap", interval=0.02)
        deny = {"Effect": "Deny", "Action": "*", "Resource": "*"}
        iam.put_role_policy(**outage, PolicyDocument=policy(deny))
    (execution,) = brakes(small)
    history = small.aws.client("stepfunctions").get_execution_history

    def tried_to_lift():
        events = history(executionArn=execution["executionArn"], maxResults=1000)["events"]
        return "deleteFunctionConcurrency" in str(events) and events[-1]["type"] == "TaskFailed"

    until(tried_to_lift, "the lift to fail")
    assert cap(small) == 10
    iam.delete_role_policy(**outage)
    until(lambda: cap(small) is None, "the cap to be lifted")


@pytest.mark.parametrize("change", [{"Name": "renamed"}, {"ExistingBucket": "other"}], ids=str)
def test_a_new_name_or_bucket_is_refused(cloud, small, change):
    before = resources(small)
    with pytest.raises(RuntimeError, match="FixedParameters"):
        cloud.deploy("small", EnableMint="true", **change)
    assert resources(small) == before
    buckets = small.aws.s3.list_buckets()["Buckets"]
    assert not [bucket for bucket in buckets if bucket["Name"].startswith("renamed-")]


def test_the_public_bucket_is_as_its_parameters_say(cloud, small):
    small.apply({"name": "open"}, Key.ec().jwks)
    assert small.blocks() == small.blocks_as_deployed

    small.aws.s3.put_object(Bucket=small.public_bucket, Key="x")
    assert cloud.http.get(small.url("x")).status_code == 403
    cloud.deploy("small", EnableMint="true", ManagePublicAccess="false")
    assert len(small.blocks()) == 4
    assert small.served_keys("open") is None


def test_a_stack_deploys_where_public_access_settings_are_forbidden(cloud):
    parameters = {"SetPublicAccessBlock": "false", "EnableMint": "true", "MintConcurrency": "25"}
    with cloud.account(may_set_public_access=False):
        with pytest.raises(RuntimeError, match="needs ManagePublicAccess=false"):
            cloud.deploy("governed", **parameters)
        stack = cloud.deploy("governed", **parameters, ManagePublicAccess="false")
    assert [len(stack.blocks(b)) for b in (stack.control_bucket, stack.public_bucket)] == [4, 4]
    assert cap(stack) == 25
    assert "MintBrake" not in resources(stack)


def test_code_for_another_architecture_is_refused(cloud):
    cloud.deploy("graviton", cloud.old_template, Architecture="arm64")
    with pytest.raises(RuntimeError, match="Architecture"):
        cloud.deploy("graviton")


def test_mint_is_refused_in_a_region_without_function_urls(cloud):
    with pytest.raises(RuntimeError, match="function URLs"):
        cloud.sam(
            *("deploy", "--stack-name", "zurich", "--region", "eu-central-2"),
            *("--no-confirm-changeset", "--parameter-overrides", "Name=zurich", "EnableMint=true"),
        )


def test_mint_is_off_by_default(ticking):
    assert "MintUrl" not in ticking.outputs
    assert error_code(ticking.aws.ssm.get_parameter, Name="/ticking/mint-url")
    functions = ticking.aws.lambda_.get_paginator("list_functions").paginate()
    ours = set(functions.search("Functions[?starts_with(FunctionName, 'ticking-')].FunctionName"))
    assert ours == {f"ticking-{stage}" for stage in STAGES}


def test_an_event_that_keeps_failing_reaches_the_queue(ticking):
    event = {"not": "understood"}
    ticking.aws.lambda_.invoke(
        FunctionName=ticking.outputs["PublishFunction"],
        InvocationType="Event",
        Payload=json.dumps(event),
    )
    queue = ticking.outputs["FailedEventsUrl"]
    (message,) = until(
        lambda: ticking.aws.sqs.receive_message(QueueUrl=queue).get("Messages"), "a failed event"
    )
    assert json.loads(message["Body"])["requestPayload"] == event


def test_the_schedule_sweeps_every_stage(ticking, key):
    with ticking.events_paused():
        ticking.upload("unnoticed", "keys/cluster", key.jwks)
        ticking.upload("unnoticed", "manifest.yaml", "version: 1\nname: unnoticed\n")
    until(lambda: ticking.status("unnoticed"), "the schedule", timeout=150, interval=0.5)
    expected = {f"state/sweeps/{stage}.json" for stage in STAGES}
    until(lambda: set(ticking.objects("state/sweeps/")) == expected, "a sweep of each stage")


def test_each_alarm_watches_a_metric_that_is_emitted(ticking, key):
    ticking.upload("careless", "keys/cluster", key.private_pem)
    ticking.settle()
    ticking.sweep()
    emitted = {
        (group["Namespace"], metric["Name"], *((name, record[name]) for name in dimensions))
        for stage in STAGES
        for record in ticking.logs(stage)
        for group in record.get("_aws", {}).get("CloudWatchMetrics", [])
        for metric in group["Metrics"]
        for dimensions in group["Dimensions"]
    }
    queue = ("QueueName", ticking.outputs["FailedEventsUrl"].rpartition("/")[2])
    emitted.add(("AWS/SQS", "ApproximateNumberOfMessagesVisible", queue))

    alarms = ticking.aws.cloudwatch.describe_alarms(AlarmNamePrefix="ticking-")["MetricAlarms"]
    watched = {
        (a["Namespace"], a["MetricName"], *((d["Name"], d["Value"]) for d in a["Dimensions"]))
        for a in alarms
    }
    assert watched == emitted
    assert [alarm["AlarmActions"] for alarm in alarms] == [[ticking.outputs["AlarmTopicArn"]]] * 4


def test_a_stack_with_no_secret_has_no_kms_key(ticking, key):
    ticking.connect("vault", {"party": "vault", "url": ticking.cloud.proxy.url})
    ticking.connect("cluster", {"url": ticking.cloud.proxy.url}, kind="key-sources")
    app = {"serviceAccount": "apps/web", "aws": {}}
    ticking.apply({"name": "frugal", "identities": {"web": app}}, key.jwks)
    ticking.sweep()
    assert kms_keys(ticking) == {}
