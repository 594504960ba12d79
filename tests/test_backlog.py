"""Work that outlasts one run goes on by itself, shows its progress, and lets urgent work by."""

import json
import re

import pytest

from fakes.tailscale import Tailscale
from harness.stack import FunctionError, condition
from harness.terminal import Terminal, write
from harness.tokens import Key, jwks
from harness.waiting import until
from harness.workload import Workload, reads_s3

LONGEST_CHAIN = 9
SELF_INVOCATION = {"service": "lambda", "function": "register"}
# The backlog's parameters. `register` writes four at once.
BACKLOG = {"operation": "PutParameter", "target": "/identities/new"}


@pytest.fixture(scope="module")
def tailscale(cloud):
    with Tailscale(cloud.authority) as fake:
        cloud.proxy.watch(fake)
        yield fake


@pytest.fixture(scope="module")
def unpaced(cloud, tailscale):
    stack = cloud.create("backlog")
    stack.connect("tailscale", tailscale.connection())
    return stack


@pytest.fixture
def stack(unpaced):
    """A stack of its own, since tests shorten its runs."""
    yield unpaced
    unpaced.settle()
    unpaced.restart("register", timeout=600)
    assert failed_events(unpaced) == []


def manifest(issuer, roles=0, others=0):
    """The role `web`, and the backlog. More than 20 objects make a large job."""
    web = {"aws": {"policies": ["arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess"]}}
    grants = [{"aws": {}}] * roles + [{"tailscale": {"scopes": ["dns:read"]}}] * others
    named = {f"new{number:02}": grant for number, grant in enumerate(grants)} | {"web": web}
    identities = {name: {"serviceAccount": f"apps/{name}"} | grant for name, grant in named.items()}
    return {"version": 1, "name": issuer, "identities": json.loads(json.dumps(identities))}


def upload(stack, plan, key=None):
    if key:
        stack.upload(plan["name"], "keys/cluster", key.jwks)
    stack.upload(plan["name"], "manifest.yaml", json.dumps(plan))


def pass_on(stack, issuer):
    """With events paused, this takes an upload as far as `register`."""
    for stage in ("rotate", "publish"):
        stack.invoke(stage, {"issuer": issuer})


def progress(stack, issuer):
    return (stack.status(issuer) or {}).get("progress")


def failed_events(stack):
    """Takes them from the queue."""
    queue = {"QueueUrl": stack.outputs["FailedEventsUrl"]}
    messages = stack.aws.sqs.receive_message(**queue, MaxNumberOfMessages=10).get("Messages", [])
    for message in messages:
        stack.aws.sqs.delete_message(**queue, ReceiptHandle=message["ReceiptHandle"])
    return [json.loads(message["Body"])["requestPayload"] for message in messages]


def continuations(calls):
    invocations = [call for call in calls if call.service == "lambda" and call.function]
    return [call.request.json()["continue"] for call in invocations]


def assert_done(stack, tailscale, plan):
    """Each identity has one object and its two parameters, and nothing else is there."""
    issuer, identities = plan["name"], plan["identities"]
    status = stack.status(issuer)
    assert status["ready"], stack.explain(issuer)
    assert (status.get("progress"), status["repairs"]) == (None, [])
    roles = stack.aws.iam.list_roles(PathPrefix=f"/{stack.name}/workloads/", MaxItems=1000)["Roles"]
    ours = [role for role in roles if issuer in role["RoleName"]]
    assert len(ours) + len(tailscale.identities(status["url"])) == len(identities)
    written = [name.split("/")[0] for name in stack.parameters(f"{issuer}/identities")]
    assert sorted(written) == sorted([*identities] * 2)


def test_a_job_outlasts_its_run_within_the_quotas_and_counts_its_progress(cloud, tailscale, key):
    stack, plan = cloud.create("paced", PacePercent="100"), manifest("long", roles=12, others=14)
    stack.connect("tailscale", tailscale.connection())
    stack.restart("register", timeout=24)

    with cloud.proxy.record() as calls, cloud.proxy.like_aws(latency=False) as aws:
        upload(stack, plan, key)
        stack.settle()

    assert_done(stack, tailscale, plan)
    assert continuations(calls)[0] == {"run": 1, "issuers": ["long"]}
    assert (stack.objects("state/sweeps/"), failed_events(stack)) == ([], [])
    assert not aws.throttled
    made = [c.target for c in calls if c.operation in ("CreateRole", "PutParameter")]
    assert len(made) == len(set(made))

    writes = [call for call in calls if call.write and call.function == "register"]
    statuses = [call for call in writes if call.target.endswith("/status/long.json")]
    first_object = next(call for call in writes if call.service in ("iam", "tailscale"))
    assert writes.index(statuses[0]) < writes.index(first_object)
    told = [call.request.json() for call in statuses]
    assert [status["ready"] for status in told].index(True) == len(told) - 1
    tallies = [status["progress"] for status in told if "progress" in status]
    done = [tally["done"] for tally in tallies]
    assert done == sorted(done)
    assert len(set(done)) > 2
    assert all(tally["done"] <= tally["total"] for tally in tallies)
    assert len({tally["total"] for tally in tallies}) == 1


@pytest.mark.parametrize(
    "urgent", ["identity", "revocation", pytest.param("issuer", marks=pytest.mark.slow)]
)
def test_what_is_urgent_overtakes_a_backlog(cloud, stack, tailscale, issuer, key, urgent):
    spare, web = Key.ec(), Workload(stack, issuer, key)
    stack.apply(manifest(issuer), jwks(key, spare))
    session, plan = web.assume_role(), manifest(issuer, roles=3, others=37)
    assert reads_s3(session)
    command = {
        "identity": ("suspend", issuer, "--identity", "web", "--yes"),
        "issuer": ("suspend", issuer, "--yes"),
        "revocation": ("keys", "revoke", issuer, key.kid, "--yes"),
    }[urgent]

    with cloud.proxy.slow(2, **BACKLOG) as backlog:
        upload(stack, plan)
        backlog.wait()
        assert "may not have heard" not in stack.cli(*command).stdout
        assert not reads_s3(session)
        assert len(backlog.hits) < 80
    stack.settle()

    if urgent == "revocation":
        assert [served["kid"] for served in stack.served_keys(issuer)] == [spare.kid]
    else:
        assert web.assume_role() is None
    if urgent == "issuer":
        stack.cli("resume", issuer, "--yes")
        stack.settle()
    assert_done(stack, tailscale, plan)


@pytest.mark.slow
def test_a_suspension_at_the_end_of_a_run_goes_first_in_the_next(cloud, stack, issuer, key):
    stack.apply(manifest(issuer), key.jwks)
    stack.restart("register", timeout=22)
    release = {"operation": "DeleteObject", "target": "/leases/register/"}

    with cloud.proxy.slow(2, **BACKLOG), cloud.proxy.hold(**release) as ending:
        upload(stack, manifest(issuer, roles=3, others=37))
        ending.wait()
        with stack.events_paused():
            stack.upload(issuer, "suspend/web/late")
            pass_on(stack, issuer)
        with cloud.proxy.record() as calls:
            ending.release()
            until(lambda: Workload(stack, issuer, key).assume_role() is None, "the suspension")

    roles = [call for call in calls if call.service == "iam" and issuer in call.target]
    closing = next(index for index, call in enumerate(roles) if call.write)
    assert [str(call) for call in roles[:closing] if f"{issuer}-new" in call.target] == []


@pytest.mark.slow
@pytest.mark.parametrize("undo", ["apply", "destroy"])
def test_a_mistaken_job_can_be_called_off(cloud, stack, tailscale, issuer, key, undo):
    small = manifest(issuer)
    what = (write(cloud.directory, small), "--allow-removal") if undo == "apply" else (issuer,)

    with cloud.proxy.slow(2, **BACKLOG) as backlog:
        upload(stack, manifest(issuer, others=40), key)
        backlog.wait()
        stack.cli(undo, *what, "--yes")

    assert len(backlog.hits) < 80
    if undo == "apply":
        assert_done(stack, tailscale, small)
    else:
        assert (stack.parameters(issuer), tailscale.identities(stack.url(issuer))) == ({}, [])


@pytest.mark.slow
def test_a_revocation_in_a_backlog_tells_of_what_it_could_not_end(cloud, stack, issuer, key):
    stack.apply(manifest(issuer), jwks(key, Key.ec()))
    with cloud.proxy.slow(2, operation="CreateRole") as backlog:
        upload(stack, manifest(issuer, roles=30))
        backlog.wait()
        with cloud.proxy.fail(operation="PutRolePolicy", target=f"{issuer}-web"):
            revoked = stack.cli("keys", "revoke", issuer, key.kid, "--yes", code=None)
    assert "may not have heard" in revoked.stdout


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["delete", "retain"])
def test_a_revocation_ends_the_sessions_of_a_role_that_is_yet_to_go(
    cloud, stack, issuer, key, policy
):
    plan = manifest(issuer, roles=18, others=21)
    plan["identities"]["web"]["aws"]["deletionPolicy"] = policy
    stack.apply(plan, jwks(key, Key.ec()))
    session = Workload(stack, issuer, key).assume_role()
    plan["identities"] = {name: it for name, it in plan["identities"].items() if "aws" not in it}

    with cloud.proxy.slow(4, operation="DeleteRole") as backlog:
        stack.cli("apply", write(cloud.directory, plan), "--yes", "--allow-removal", "--no-wait")
        backlog.wait()
        assert reads_s3(session)
        told = stack.cli("keys", "revoke", issuer, key.kid, "--yes").stdout
        assert not reads_s3(session)
    assert ("no longer manages" in told) == (policy == "retain")


@pytest.mark.slow
def test_long_reads_count_as_progress(cloud, stack, issuer, key):
    stack.apply(manifest(issuer, roles=23), key.jwks)
    # 24 roles, four at once.
    with cloud.proxy.slow(3, operation="GetRole", target=issuer, times=24):
        stack.cli("suspend", issuer, "--yes", "--timeout", "12s")
    assert Workload(stack, issuer, key).assume_role() is None


@pytest.mark.slow
def test_apply_waits_as_long_as_there_is_progress(cloud, stack, tailscale, issuer, key):
    stack.restart("register", timeout=20)
    plan = manifest(issuer, others=25)
    files = (write(cloud.directory, plan), "--keys", write(cloud.directory, key.jwks))

    # 50 parameters at two a second.
    with cloud.proxy.slow(2, **BACKLOG):
        shown = stack.cli("apply", *files, "--yes", "--timeout", "15s").stderr

    assert len(set(re.findall(r"^(\d+) of \d+ changes", shown, re.MULTILINE))) > 2, shown
    assert_done(stack, tailscale, plan)


@pytest.mark.slow
def test_a_terminal_has_a_bar_and_a_standstill_ends_the_wait(cloud, stack, tailscale, issuer, key):
    plan = manifest(issuer, others=25)
    files = (write(cloud.directory, plan), "--keys", write(cloud.directory, key.jwks))

    with (
        cloud.proxy.hold(times=None, **BACKLOG),
        Terminal(stack, "apply", *files, "--yes", "--timeout", "8s") as terminal,
    ):
        assert terminal.exit_code() == 4
        tally = progress(stack, issuer)
        shown = stack.cli("status", issuer, code=4).stdout

    counted = f"{tally['done']} of {tally['total']} changes"
    assert re.search(f"█.*░.* {counted}", terminal.screen), terminal.screen
    assert f"no progress for 8s ({counted})" in terminal.screen
    assert f"at work: {counted}" in shown
    stack.wait(issuer)
    assert_done(stack, tailscale, plan)


@pytest.mark.slow
def test_a_chain_ends_and_a_sweep_takes_up_the_rest(cloud, stack, tailscale, issuer, key):
    stack.apply(manifest(issuer), key.jwks)
    stack.restart("register", timeout=8)
    plan = manifest(issuer, others=60)
    creations = {"service": "tailscale", "operation": "POST /tailnet/-/keys"}

    with (
        cloud.proxy.record() as calls,
        cloud.proxy.fail(400, **creations),
        cloud.proxy.slow(0.5, **creations),
    ):
        upload(stack, plan)
        stack.settle()

    assert [each["run"] for each in continuations(calls)] == list(range(1, LONGEST_CHAIN))
    assert "injected" in condition(stack.status(issuer), "Registered")["message"]
    stack.sweep(issuer)
    assert_done(stack, tailscale, plan)


@pytest.mark.slow
def test_a_refused_invocation_loses_nothing(cloud, stack, tailscale, issuer, key):
    stack.apply(manifest(issuer), key.jwks)
    stack.restart("register", timeout=12)
    plan = manifest(issuer, others=40)

    with stack.events_paused():
        upload(stack, plan)
        pass_on(stack, issuer)
        # The error has Lambda retry an event.
        with (
            cloud.proxy.slow(0.5, **BACKLOG),
            cloud.proxy.fail(403, **SELF_INVOCATION),
            pytest.raises(FunctionError, match="go on"),
        ):
            stack.invoke("register", {"issuer": issuer})
    assert 0 < progress(stack, issuer)["done"] < progress(stack, issuer)["total"]

    stack.sweep(issuer)
    assert_done(stack, tailscale, plan)
