"""Whole sweeps, and what an operator sees of them: metrics, alarms and security events."""

import json
from contextlib import suppress

import pytest

from harness.stack import STAGES, FunctionError
from harness.tokens import Key
from harness.tools import ROOT
from safety.world import PARTIES, QUICK_KMS, identity, key_states, manifest, writes


@pytest.fixture(scope="module")
def world(deploy):
    """A stack whose sweeps meet only these issuers: uploaded keys, KMS keys and a tombstone."""
    world = deploy("watched")
    # The first sweep moves the connections under the stack's key.
    world.stack.invoke("register")
    world.stack.apply(manifest("ops-signer", **QUICK_KMS), ready=False)
    world.stack.apply(manifest("ops-home", {"web": identity(*PARTIES)}), Key.ec().jwks)
    world.stack.apply(manifest("ops-gone"), Key.ec().jwks)
    world.stack.destroy("ops-gone")
    world.stack.wait("ops-signer")
    world.stack.sweep("ops-signer")
    return world


@pytest.fixture
def alarms(world):
    found = world.aws.cloudwatch.describe_alarms(AlarmNamePrefix="watched-")["MetricAlarms"]
    return {alarm["MetricName"]: alarm for alarm in found}


def samples(world, alarm):
    """The values that CloudWatch would extract from the logs for the alarm's metric."""
    wanted = {dimension["Name"]: dimension["Value"] for dimension in alarm["Dimensions"]}
    values = []
    for record in (record for stage in STAGES for record in world.stack.logs(stage)):
        for directive in record.get("_aws", {}).get("CloudWatchMetrics", []):
            assert directive["Dimensions"] == [["Stack"]], "each dimension is a billed metric"
            assert record["_aws"]["Timestamp"] > 1e12, "milliseconds"
            named = alarm["MetricName"] in [metric["Name"] for metric in directive["Metrics"]]
            mine = (directive["Namespace"], {"Stack": record["Stack"]}) == (
                alarm["Namespace"],
                wanted,
            )
            if named and mine:
                values.append(record[alarm["MetricName"]])
    return values


def sweep_writes(world):
    with world.proxy.record() as calls:
        replies = world.stack.sweep()
    assert [reply["changed"] for reply in replies.values()] == [0, 0, 0], writes(calls)
    return [line.split()[3].split("/", 2)[2] for line in writes(calls)]


def test_an_idle_sweep_writes_only_its_sweep_record(world):
    assert sweep_writes(world) == [f"state/sweeps/{stage}.json" for stage in STAGES]


def test_a_failure_that_persists_is_written_once(world):
    world.stack.upload("ops-invalid", "manifest.yaml", "version: 1\nname: [")
    refused = identity(tailscale={"scopes": ["users"]}, vault={"connection": "nowhere"})
    world.stack.apply(manifest("ops-refused", {"web": refused}), Key.ec().jwks, ready=False)
    statuses = [world.stack.read(f"status/ops-{name}.json") for name in ("invalid", "refused")]

    with world.proxy.record() as calls:
        world.stack.sweep()

    records = [line for line in writes(calls) if "s3 PutObject" in line and "/leases/" not in line]
    assert [line for line in records if "/sweeps/" not in line] == []
    assert statuses == [world.stack.read(f"status/ops-{n}.json") for n in ("invalid", "refused")]
    for name in ("ops-invalid", "ops-refused"):
        world.stack.apply(manifest(name, {"web": identity("tailscale")}), Key.ec().jwks)


def test_an_issuer_that_is_not_ready_feeds_its_alarm(world, alarms, issuer, key):
    alarm = alarms["IssuersNotReady"]
    before = samples(world, alarm)
    world.stack.sweep()
    assert samples(world, alarm) == before

    world.stack.apply(manifest(issuer), ready=False)
    assert world.stack.sweep()["register"]["notReady"] == 1
    assert samples(world, alarm) == [*before, 1]
    world.stack.apply(manifest(issuer), key.jwks)


def test_a_scheduled_sweep_that_lambda_retries_feeds_the_alarm_once(world, alarms):
    alarm = alarms["IssuersNotReady"]
    before = samples(world, alarm)
    event = json.loads((ROOT / "events/stage-schedule.json").read_text())
    with world.proxy.fail(403, function="register", target="state/published/ops-home"):
        for event_id, attempts, expected in [("first", 3, [1]), ("second", 1, [1, 1])]:
            for _ in range(attempts):
                with pytest.raises(FunctionError):
                    world.stack.invoke("register", event | {"id": event_id})
            assert samples(world, alarm) == before + expected


def test_waiting_for_a_first_kms_key_feeds_no_alarm_but_losing_the_signer_does(
    world, alarms, issuer
):
    stack, alarm = world.stack, alarms["IssuersNotReady"]
    before = samples(world, alarm)
    patient = QUICK_KMS | {"keys": QUICK_KMS["keys"] | {"publishAhead": "24h"}}
    new, established = issuer, f"x{issuer}"
    stack.apply(manifest(established, **QUICK_KMS), ready=False)
    assert not stack.apply(manifest(new, **patient), ready=False)["ready"]
    stack.wait(established)
    try:
        assert [reply["notReady"] for reply in stack.sweep().values()] == [0, 0, 0]
        assert samples(world, alarm) == before

        for fingerprint in key_states(stack.apply(manifest(established, **patient))):
            stack.upload(established, f"revoke/{fingerprint}")
        stack.settle()
        assert stack.sweep()["register"]["notReady"] == 1
        assert samples(world, alarm) == [*before, 1]
    finally:
        stack.destroy(established)


@pytest.mark.parametrize("stage", ["rotate", "publish"])
def test_a_stage_that_stops_sweeping_feeds_its_alarm(world, alarms, stage):
    alarm, name = alarms["SweepLagSeconds"], f"state/sweeps/{stage}.json"
    world.stack.sweep()
    assert samples(world, alarm)[-1] < alarm["Threshold"]

    record = json.loads(world.stack.read(name))
    dated = [field for field, value in record.items() if str(value).endswith("Z")]
    world.put(name, json.dumps(record | dict.fromkeys(dated, "2020-01-01T00:00:00Z")))
    world.stack.invoke("register")

    assert samples(world, alarm)[-1] > alarm["Threshold"]
    assert alarm["TreatMissingData"] == "breaching", "register's own silence"


def test_each_new_key_is_one_security_event(world, issuer, key):
    added = Key.ec()
    world.stack.apply(manifest(issuer), key.jwks)
    world.stack.upload(issuer, "keys/again", key.public_pem)
    world.stack.upload(issuer, "keys/next", added.jwks)
    world.stack.sweep(issuer)

    events = [line for line in world.stack.log_lines("rotate") if '"key_added"' in line]
    assert [(key.kid in e, added.kid in e) for e in events if issuer in e] == [
        (True, False),
        (False, True),
    ]
    for kms_key in world.status("ops-signer")["keys"]:
        assert sum(kms_key["fingerprint"] in event for event in events) == 1


def test_the_last_part_of_a_sweep_fails_again_when_lambda_retries_it(world):
    last_part = {"continue": {"run": 1, "sweep": 1}}
    with world.proxy.fail(403, operation="GetObject", target="/state/keyring/ops-home.json"):
        for event in (None, last_part):
            with pytest.raises(FunctionError, match="ops-home"):
                world.stack.invoke("publish", event)
    world.stack.invoke("publish", last_part)


def test_an_issuer_with_damaged_state_does_not_stop_the_sweep(world, issuer, key):
    name = "state/keyring/a-damaged.json"
    with world.stack.events_paused():
        world.put(name, "{")
        world.stack.upload("a-damaged", "manifest.yaml", "version: 1\nname: a-damaged\n")
        world.stack.upload(issuer, "keys/cluster", key.jwks)
        world.stack.upload(issuer, "manifest.yaml", f"version: 1\nname: {issuer}\n")
        for stage in STAGES:
            with suppress(FunctionError):
                world.stack.invoke(stage)
    assert world.status(issuer)["ready"]


def test_no_credential_reaches_a_log_or_the_control_bucket(world):
    with world.proxy.record() as calls, world.proxy.fail(400, service="vault"):
        world.stack.sweep("ops-home")
    connections = world.stack.parameters("/watched/connections").values()
    stored = [json.loads(connection) for connection in connections]
    secrets = {found.get("token") or found["clientSecret"] for found in stored}
    secrets.add(world.stack.parameters("ops-home")["identities/web/grafana/token"])
    sent = (call.request.headers for call in calls if call.service == "tailscale")
    secrets |= {
        headers["authorization"].split()[1] for headers in sent if "authorization" in headers
    }

    seen = [line for stage in STAGES for line in world.stack.log_lines(stage)]
    seen += [world.stack.read(name).decode() for name in world.stack.objects()]
    assert len(secrets) >= 5
    assert not [secret for secret in secrets if secret in "\n".join(seen)]
