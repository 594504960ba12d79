"""The stack itself: its schedule, alarms and failure queue, and life after it is deleted."""

import json

import pytest

from harness.examples import CROSSPLANE, reference
from harness.stack import STAGES
from harness.tools import ROOT
from harness.waiting import until


@pytest.fixture(scope="module")
def ticking(cloud):
    """Deployed before this module's other tests, which use up the wait for its first tick."""
    stack = cloud.deploy("ticking", SweepSchedule="cron(* * * * ? *)", AlarmEmail="ops@example.com")
    yield stack
    stack.aws.cloudformation.delete_stack(StackName=stack.name)


def test_mint_is_off_by_default(ticking):
    assert "MintUrl" not in ticking.outputs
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


def test_a_reinstalled_stack_finds_what_it_made(cloud, tailscale, issuer, key):
    first = cloud.deploy("again")
    first.connect("tailscale", tailscale.connection())
    before = first.apply(reference(issuer), key.jwks)

    cloudformation = cloud.aws.cloudformation
    cloud.sam("delete", "--stack-name", "again", "--no-prompts")
    assert first.served_keys(issuer) == [key.jwk]
    token = key.token(before["url"], CROSSPLANE, "sts.amazonaws.com")
    role = before["outputs"]["crossplane"]["aws"]["role-arn"]
    assert cloud.aws.assume_with_token(role, token).s3.list_buckets()["Buckets"]

    change = {"StackName": "again", "ChangeSetName": "import"}
    cloudformation.create_change_set(
        **change,
        ChangeSetType="IMPORT",
        TemplateBody=(ROOT / "docs/retained.yaml").read_text(),
        Parameters=[{"ParameterKey": "Name", "ParameterValue": "again"}],
        ResourcesToImport=[
            {
                "ResourceType": "AWS::S3::Bucket",
                "LogicalResourceId": bucket,
                "ResourceIdentifier": {"BucketName": first.outputs[bucket]},
            }
            for bucket in ("ControlBucket", "PublicBucket")
        ],
    )
    quickly = {"WaiterConfig": {"Delay": 1}}
    cloudformation.get_waiter("change_set_create_complete").wait(**change, **quickly)
    cloudformation.execute_change_set(**change)
    cloudformation.get_waiter("stack_import_complete").wait(StackName="again", **quickly)

    second = cloud.deploy("again", RoleBoundaryArn=first.outputs["RoleBoundaryArn"])
    assert second.served_keys(issuer) == [key.jwk]
    after = second.apply(reference(issuer) | {"cacheFor": "10m"})
    assert (after["uid"], after["outputs"]) == (before["uid"], before["outputs"])
    assert after["generation"] > before["generation"]
    assert len(tailscale.identities(after["url"])) == 1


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
