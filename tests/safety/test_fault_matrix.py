"""A fault at every outside call: each case converges with no duplicate, orphan or early trust.

By default every write is failed, has its reply lost and is followed by a kill, and so is a seeded
sample of the reads. To save time, an issuer takes several faults in a phase, one after another.

KEYWELL_FAULTS=all     every read too, and a fourth mode for writes
KEYWELL_FAULTS_EACH=1  how many faults an issuer takes in a phase; 1 isolates a failing case
KEYWELL_FAULTS_ONLY=re picks cases by the name that a failure gives them
"""

import itertools
import json
import math
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cloud import Cloud
from harness.stack import condition
from harness.tokens import Key, jwks
from harness.workload import Workload
from safety.matrix import (
    MODES,
    Case,
    CloudLife,
    Life,
    Phase,
    adding_trust,
    check_trust_follows_a_fetch,
)
from safety.world import (
    CLOUDS,
    PARTIES,
    QUICK_KMS,
    READ_SSM,
    CloudWorld,
    clouds,
    identity,
    key_states,
    manifest,
    parties,
)

EVERYTHING = os.getenv("KEYWELL_FAULTS") == "all"
ONLY = re.compile(os.getenv("KEYWELL_FAULTS_ONLY", ""))
EACH = int(os.getenv("KEYWELL_FAULTS_EACH", "8"))
SAMPLED_READS = 6
AT_ONCE = 8

pytestmark = pytest.mark.timeout(7200 if EVERYTHING else 1500)
numbers = itertools.count()


def apply(life, identities=None, **fields):
    return life.world.upload_manifest(manifest(life.issuer, identities, **fields))


def inline(action):
    return {
        "Version": "2012-10-17",
        "Statement": {"Effect": "Allow", "Action": action, "Resource": "*"},
    }


def create(life):
    tag = f"tag:{life.issuer}"
    tagged = {"tags": [tag], "tagOwners": {tag: ["tag:keywell"]}}
    role = {"inlinePolicy": inline("sns:Publish"), "tags": {"team": "a", "tier": "web"}}
    web = identity(*PARTIES, tailscale=tagged, aws=role)
    apply(life, {"web": web}, **QUICK_KMS)


def update(life, account="apps/web-*"):
    renamed = {"client-id": f"/matrix-extra/{life.issuer}/client-id"}
    web = identity(
        account=account,
        tailscale={"scopes": ["dns", "devices:routes"], "parameters": renamed},
        aws={
            "policies": [READ_SSM],
            "audience": "other",
            "inlinePolicy": inline("sqs:SendMessage"),
            "maxSessionDuration": "2h",
            "tags": {"team": "b"},
        },
        vault={"policies": ["write"], "ttl": "5m"},
        grafana={"role": "Editor"},
    )
    apply(life, {"web": web}, **QUICK_KMS)


def rotate(life):
    life.upload("rotate/now")


def rotated(status):
    return status["ready"] and "retiring" in key_states(status).values()


def destroy(life):
    keyring = life.world.stack.read(f"state/keyring/{life.issuer}.json")
    life.upload("destroy", json.loads(keyring)["uid"])


def upload_keys(life):
    life.notes["keys"] = Key.ec(), Key.ec()
    life.upload("keys/cluster", jwks(*life.notes["keys"]))
    apply(life)


def replace_keys(life):
    life.upload("keys/cluster", Key.ec().jwks)
    life.upload(f"revoke/{life.notes['keys'][0].kid}")


def expire_keys(life):
    # The same keys: replaced ones would retire first, and the calls would then depend on the clock.
    for _ in range(2):
        life.upload("keys/cluster", jwks(*life.notes["keys"]))
    life.upload("confirm", apply(life, keys={"expireAfter": "1s"}))
    time.sleep(2)


def serve(life):
    life.notes["key"] = Key.ec()
    life.upload("keys/cluster", life.notes["key"].jwks)
    # A Grafana token that a role can read is replaced twice, which takes seconds.
    apply(life, {"web": identity("tailscale", "aws", "vault"), "boards": identity("grafana")})


def suspend(life):
    workload = Workload(life.world.stack, life.issuer, life.notes["key"])
    life.notes["stolen"] = workload.assume_role(), workload.vault_token(life.world.vault)
    life.upload("suspend/drill", "a drill")


def suspended(status):
    return condition(status, "Registered")["reason"] == "Suspended" and "unclosed" not in status


def close_the_bucket(life):
    life.world.aws.s3.delete_bucket_policy(Bucket=life.world.stack.public_bucket)
    life.world.block_public_access()
    life.upload("keys/cluster", Key.ec().jwks)
    apply(life, {"web": identity("tailscale")})


def at_clouds(life, namespace="apps", parent="old"):
    """Between them, the two identities have each kind of object."""
    google, entra = life.world.google, life.world.entra
    life.workloads = {name: f"{namespace}/{name}" for name in ("web", "mail")}
    web = identity(
        account=life.workloads["web"],
        google={"serviceAccount": google.add_service_account(f"{life.issuer}-{parent}")},
        entra={"managedIdentity": life.parent(f"{parent}-identity", entra.add_managed_identity)},
    )
    application = {"application": life.parent(f"{parent}-app", entra.add_application)}
    mail = identity("google", account=life.workloads["mail"], entra=application)
    apply(life, {"web": web, "mail": mail})


def join_clouds(life):
    life.upload("keys/cluster", life.key.jwks)
    at_clouds(life)


def propagating(status):
    message = condition(status, "Registered")["message"]
    return all(f"propagates at {cloud}" in message for cloud in CLOUDS)


def of_clouds(point):
    """The calls to Google and Entra, and the writes of the record of what they hold."""
    return point.shape.split()[1] in CLOUDS or (point.write and "/registered/" in point.shape)


CREATE = Phase("create", create, pause=1.05)
DESTROY = Phase("destroy", destroy, lambda status: status["lifecycle"] == "destroyed")
JOIN = Phase("join", join_clouds)
CHANGE = Phase("change", lambda life: at_clouds(life, "other"))
MOVE = Phase("move", lambda life: at_clouds(life, "other", "new"), propagating)
PROPAGATE = Phase("propagate", lambda life: life.world.skip_propagation(life.issuer))
SUSPEND = Phase("suspend", lambda life: life.upload("suspend/drill", "a drill"), suspended)
RESUME = Phase("resume", lambda life: life.upload("resume/drill"))
LEAVE = Phase("leave", lambda life: life.upload("confirm", apply(life)))
RETURN = Phase("return", at_clouds)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """In an account of its own, since hundreds of KMS keys would slow every later test."""
    with Cloud(tmp_path_factory.mktemp("matrix")) as cloud, parties(cloud) as deploy:
        world = deploy("matrix", ExtraParameterPrefix="/matrix-extra")
        world.stack.apply(manifest("first", {"web": identity(*PARTIES)}), Key.ec().jwks)
        with world.stack.events_paused():
            yield world


@pytest.fixture(scope="module")
def cloud_world(world):
    with clouds(world.stack) as (google, entra):
        yield CloudWorld(**vars(world), google=google, entra=entra)


def new_life(world):
    return (CloudLife if isinstance(world, CloudWorld) else Life)(world, f"m{next(numbers):04}")


def record(world, phases, wanted=lambda point: True):
    """Runs the phases with no fault. Returns each one's outcome, and its cases."""
    life, outcomes, cases = new_life(world), [], []
    for phase in phases:
        life.run(phase)
        outcomes.append(life.outcome())
        points = [point for point in life.points() if wanted(point)]
        reads = [point for point in points if not point.write]
        chosen = [Case(point, mode) for point in points if point.write for mode in MODES[:3]]
        if EVERYTHING:
            chosen += [Case(point, mode) for point in reads for mode in MODES[:3]]
            chosen += [Case(point, "lose-all") for point in points if point.write]
        else:
            reads.sort(key=str)
            sample = random.Random(phase.name).sample(reads, min(SAMPLED_READS, len(reads)))
            chosen += map(Case, sample, itertools.cycle(MODES[:3]))
        cases.append([case for case in chosen if ONLY.search(f"{phase.name}: {case}")])
    return outcomes, cases


def packed(cases):
    """Groups of up to EACH cases, none with two at the same shape of call."""
    groups = [[] for _ in range(math.ceil(len(cases) / EACH))]
    for case in cases:
        free = [g for g in groups if all(other.point.shape != case.point.shape for other in g)]
        if free:
            min(free, key=len).append(case)
        else:
            groups.append([case])
    return groups


def differences(life, phase, cases, expected):
    """Runs a phase under faults, and says how the result differs from the one without."""
    try:
        life.run(phase, cases)
        found = life.outcome()
    except AssertionError as error:
        return str(error)
    return {k: found.get(k) for k in found | expected if found.get(k) != expected.get(k)}


def replay(world, phases, outcomes, cases, at_once=AT_ONCE, to_the_end=False):
    def live(row):
        life = new_life(world)
        last = max(index for index, group in enumerate(row) if group or to_the_end)
        for phase, group, expected in zip(phases[: last + 1], row, outcomes, strict=False):
            if wrong := differences(life, phase, group, expected):
                struck = "".join(f"\n  {phase.name}: {case}" for case in group if case.struck)
                return f"{life.issuer}: {wrong}, after{struck}"
        return None

    with ThreadPoolExecutor(at_once) as pool:
        rows = itertools.zip_longest(*map(packed, cases), fillvalue=[])
        assert_none(pool.map(live, rows))
        # One fault can spare a run the call that another was waiting for.
        missed = [[[c] for c in of_phase if c.point.write and not c.struck] for of_phase in cases]
        assert_none(pool.map(live, itertools.zip_longest(*missed, fillvalue=[])))
    assert_struck([case for of_phase in cases for case in of_phase])


def assert_none(failures):
    if report := "\n".join(filter(None, failures)):
        pytest.fail(report, pytrace=False)


def assert_struck(cases):
    missed = [case for case in cases if not case.struck]
    print(f"{len(cases) - len(missed)} of {len(cases)} faults struck", *missed, sep="\n  not: ")
    # A warm function skips some reads, such as logging in. A write is made in every life.
    assert [str(case) for case in missed if case.point.write] == []
    assert len(missed) <= len(cases) / 10


def test_the_check_for_early_trust_catches_each_update_that_widens(world):
    life = new_life(world)
    life.run(CREATE)
    life.run(Phase("update", update))
    calls = [call for call in life.calls if call.function == "register"]
    widening = list(adding_trust(calls))
    assert {call.operation for call in widening} == {
        "AddClientIDToOpenIDConnectProvider",
        "AttachRolePolicy",
        "PutRolePolicy",
        "UpdateAssumeRolePolicy",
        "PUT /tailnet/-/keys/{id}",
        "POST /auth/{mount}/role/{name}",
    }

    # Each in turn is the only one of them in a run that fetched nothing.
    for early in widening:
        doctored = [c for c in calls if c is early or (c.service != "public" and c not in widening)]
        with pytest.raises(AssertionError, match=re.escape(f"unchecked trust: {early}")):
            check_trust_follows_a_fetch(doctored)

    life.run(Phase("narrow", lambda life: update(life, "apps/web-1")))
    assert list(adding_trust(life.calls)) == []
    narrowing = {call.operation for call in life.calls if call.write}
    assert narrowing >= {"UpdateAssumeRolePolicy", "PUT /tailnet/-/keys/{id}"}


@pytest.mark.slow
def test_create_update_rotate_and_destroy_with_kms_keys_and_every_party(world):
    phases = [CREATE, Phase("update", update), Phase("rotate", rotate, rotated), DESTROY]
    outcomes, cases = record(world, phases)

    created, updated, turned, destroyed = outcomes
    assert created.keys() >= {"tailscale", "provider", "roles", "vault", "grafana", "documents"}
    assert (len(created["tailscale"]), created["grafana"]) == (1, [["Viewer", False, 1]])
    assert all(created[party] != updated[party] for party in ("tailscale", "roles", "vault"))
    role = updated["roles"]["web"]
    assert (role["session"], role["tags"].count("tier")) == (7200, 0)
    assert "keywell-outputs" in role["inline"]
    assert (turned["keys"], turned["paid keys"]) == (["current", "next", "retiring"], 2)
    assert not any(destroyed.values()), destroyed

    replay(world, phases, outcomes, cases)


@pytest.mark.slow
def test_uploading_replacing_and_revoking_keys(world):
    phases = [Phase("upload", upload_keys), Phase("replace", replace_keys)]
    outcomes, cases = record(world, phases, lambda point: not point.shape.startswith("register"))
    assert outcomes[1]["keys"] == ["current", "retiring", "revoked"]
    replay(world, phases, outcomes, cases)


@pytest.mark.slow
def test_expiring_the_last_key_source(world):
    idle = Phase("expire", expire_keys, lambda status: status["ready"] and not status["keys"])
    phases = [Phase("upload", upload_keys), idle]
    outcomes, (_, cases) = record(world, phases, lambda p: not p.shape.startswith("register"))
    assert (outcomes[1]["keys"], outcomes[1]["key files"]) == ([], 0)
    replay(world, phases, outcomes, [[], cases])


@pytest.mark.slow
def test_suspending_and_resuming_at_every_party(world):
    phases = [Phase("serve", serve), Phase("suspend", suspend, suspended), RESUME]
    outcomes, cases = record(world, phases)

    _, stopped, resumed = outcomes
    assert (stopped["accepting"], resumed["accepting"]) == ([], sorted(PARTIES))
    assert stopped["stolen"] == resumed["stolen"] == [False, False]
    # What a fault leaves unrecorded shows only on resuming.
    replay(world, phases, outcomes, [[], *cases[1:]], to_the_end=True)


@pytest.mark.slow
def test_a_create_that_is_cut_short_and_then_destroyed_leaves_nothing(world):
    """No later run finishes the create, so only a record or a marker can lead to its objects."""
    (_, nothing), (cases, _) = record(world, [CREATE, DESTROY], lambda point: point.write)
    cases = [case for case in cases if case.mode == "kill"]
    if not EVERYTHING:
        cases = [case for case in cases if re.search(r"Create|POST /(?!.*acl)|/token$", str(case))]

    def live(case):
        life = new_life(world)
        life.run(CREATE, [case], converge=False)
        if not world.stack.read(f"state/keyring/{life.issuer}.json"):
            world.stack.invoke("rotate", {"issuer": life.issuer})
        wrong = differences(life, DESTROY, [], nothing)
        return wrong and f"{life.issuer}: {wrong}, after create: {case}"

    with ThreadPoolExecutor(AT_ONCE) as pool:
        assert_none(pool.map(live, cases))
    assert_struck(cases)


def test_opening_the_bucket(world):
    """The bucket's settings are every issuer's, so these cases run one at a time."""
    phases = [Phase("open", close_the_bucket)]
    outcomes, cases = record(world, phases, lambda p: re.search("Policy|AccessBlock", p.shape))
    assert sum(case.point.write for case in cases[0]) >= 2 * 3 or ONLY.pattern
    replay(world, phases, outcomes, cases, at_once=1)


def test_a_life_at_google_and_entra_and_which_of_its_writes_add_trust(cloud_world):
    """With no fault: this is what the replays below are held to."""
    life = new_life(cloud_world)
    for phase, parent, holding, adds in [
        (JOIN, "old", ["old"], True),
        (CHANGE, "old", ["old"], True),
        (MOVE, "new", ["new", "old"], True),
        (PROPAGATE, "new", ["new"], False),
        (SUSPEND, None, ["new"], False),
        (RESUME, "new", ["new"], True),
        (LEAVE, None, [], False),
        (RETURN, "old", ["old"], True),
        (DESTROY, None, [], False),
    ]:
        life.run(phase)
        written = [call for call in life.calls if call.write and call.service in CLOUDS]
        assert {call.service for call in written} == set(CLOUDS), phase.name
        assert list(adding_trust(life.calls)) == (written if adds else []), phase.name

        outcome, name = life.outcome(), f"{{issuer}}-{parent}"
        web = {"google": name, "entra": f"{name}-identity"}
        mail = {"google": "itself", "entra": f"{name}-app"}
        assert outcome["admitted"] == ({"web": web, "mail": mail} if parent else {}), phase.name
        assert outcome["parents"] == [f"{it}-{of}" for it in holding for of in ("app", "identity")]
        assert ("google" in outcome) == bool(holding), phase.name


@pytest.mark.slow
def test_every_phase_at_google_and_entra(cloud_world):
    phases = [JOIN, CHANGE, MOVE, PROPAGATE, SUSPEND, RESUME, LEAVE, RETURN, DESTROY]
    outcomes, cases = record(cloud_world, phases, of_clouds)
    replay(cloud_world, phases, outcomes, cases, to_the_end=True)


@pytest.mark.slow
@pytest.mark.parametrize("phases", [[JOIN], [JOIN, MOVE]], ids=["join", "move"])
def test_what_is_cut_short_at_google_and_entra_and_then_destroyed_leaves_nothing(
    cloud_world, phases
):
    """No later run finishes the phase, so teardown must find what it left on each parent."""
    outcomes, cases = record(cloud_world, [*phases, DESTROY], lambda point: point.write)
    cases = [it for it in cases[-2] if it.mode == "kill" and it.point.shape.split()[1] in CLOUDS]

    def live(case):
        life = new_life(cloud_world)
        for phase in phases[:-1]:
            life.run(phase)
        life.run(phases[-1], [case], converge=False)
        wrong = differences(life, DESTROY, [], outcomes[-1])
        return wrong and f"{life.issuer}: {wrong}, after {phases[-1].name}: {case}"

    with ThreadPoolExecutor(AT_ONCE) as pool:
        assert_none(pool.map(live, cases))
    assert_struck(cases)
