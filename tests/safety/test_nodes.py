"""Three real API servers rotate their keys under load, with real Vault verifying from outside."""

import itertools
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.control_plane import DAY, HOUR, PERIOD, ControlPlane
from harness.distributions import MANIFEST, PKI
from harness.load import IDENTITY, Load
from harness.stack import condition
from harness.tokens import Key
from harness.tools import ROOT, find
from harness.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SECRETS = "/api/v1/namespaces/default/secrets"
KUBEADM = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"


@pytest.fixture
def three(stack, vault, issuer):
    with ControlPlane(stack, issuer, ("one", "two", "three")) as cluster:
        original = cluster.nodes[0].path(f"{PKI}/sa.pub").read_bytes()
        stack.apply({"name": issuer, "cacheFor": "2s", "identities": IDENTITY}, original)
        yield cluster
        assert cluster.overlaps == []


def rotate(cluster):
    before = cluster.signers()
    cluster.skip(PERIOD)
    cluster.settle()
    assert not set(before) & set(cluster.signers())


def said(node, code):
    return " ".join(problem["message"] for problem in node.keywell("status", code=code)["problems"])


def test_no_token_is_refused_through_five_rotations_and_their_faults(cloud, stack, vault, three):
    one, two, last = three.nodes
    original, oldest = one.signer(), one.token(seconds=10 * 365 * DAY)
    with Load(three, vault) as load:
        for node in (one, two):
            three.init(node, "--restart-timeout", "45s")
        three.skip(DAY)
        three.settle()
        assert "three to be enrolled" in said(one, 4)
        assert one.starts == 1
        three.move_in("--restart-timeout", "45s")
        assert len({original, *three.signers()}) == 4
        assert f"input/{three.issuer}/keys/cluster" not in stack.objects(f"input/{three.issuer}/")

        starts = sum(node.starts for node in three.nodes)
        rotate(three)
        rotate(three)
        assert 6 <= sum(node.starts for node in three.nodes) - starts <= 8

        signers = three.signers()
        three.skip(PERIOD)
        with cloud.proxy.fail(service="rolesanywhere"):
            three.settle()
            assert three.signers() == signers
            assert "cannot sign in" in said(one, 4)
        last.stop()
        three.skip(10 * DAY)
        three.settle()
        assert three.signers() == signers[:2]
        assert "the node three" in said(one, 4)
        assert condition(stack.status(three.issuer), "KeysReady")["reason"] == "Overdue"
        last.start()
        last.wait()
        three.settle()
        assert not set(signers) & set(three.signers())
        assert stack.wait(three.issuer)

        # The server exits at its start. A day later it is ready, but with a key too many.
        stranger = one.save("/etc/stranger.pub", Key.rsa().public_pem.decode())
        signers = three.signers()
        three.skip(PERIOD)
        one.sabotage = ["--service-account-key-file=/etc/none"]
        assert "was undone: after 45s" in one.fire().stdout
        three.skip(DAY)
        one.sabotage = [f"--service-account-key-file={stranger}"]
        assert "accepts 1 key that it should not" in one.fire().stdout
        assert three.signers() == signers
        assert "was undone" in said(one, 1)
        three.skip(DAY)
        three.settle()
        assert not set(signers) & set(three.signers())

        rotate(three)
        assert all(node.accepts(oldest) for node in three.nodes)
    assert max(len(node.accepted()) for node in three.nodes) <= 13
    assert len(load.outlived) >= 15
    assert min(load.checks.values()) > 100, load.checks
    print(dict(load.checks))


def test_a_kill_at_each_write_loses_nothing(cloud, vault, three, tmp_path):
    shim = tmp_path / "kill.so"
    source = ROOT / "tests/harness/kill_at_sync.c"
    subprocess.run([find("cc"), "-shared", "-fPIC", "-o", shim, source], check=True)
    three.move_in()
    with Load(three, vault):
        for number, node in enumerate(itertools.cycle(three.nodes), 1):
            if node is three.nodes[0]:
                three.settle()
                three.skip(PERIOD)
            old = node.signer()
            killed = node.fire("env", f"LD_PRELOAD={shim}", f"KILL_AT_SYNC={number}")
            assert node.fire().returncode == 4
            assert node.signer() != old, number
            if killed.returncode == 4:
                break
            assert killed.stdout == ""
            assert "error" not in killed.stderr
        assert number > 14
        three.settle()

        # Its last write, to the bucket, either lands or does not.
        node = three.nodes[0]
        for lands in (True, False):
            three.skip(PERIOD)
            with (
                cloud.proxy.hold(reply=lands, write=True, target=f"keys/{node.name}") as hold,
                ThreadPoolExecutor() as pool,
            ):
                run = pool.submit(node.fire, "sh", "-c", 'echo $$ >pid && exec "$@"', "sh")
                hold.wait()
                os.kill(int(node.path("/pid").read_text()), signal.SIGKILL)
                assert run.result().stdout == ""
            three.settle()
        rotate(three)


def test_a_cluster_grows_shrinks_is_upgraded_and_goes_back(stack, vault, three):
    one, two, last = three.nodes
    original, before = one.signer(), one.request("GET", KUBEADM).json()["data"]
    with Load(three, vault):
        three.move_in()

        secret = {"name": "ci", "annotations": {"kubernetes.io/service-account.name": "web"}}
        kind = "kubernetes.io/service-account-token"
        one.request("POST", SECRETS, json={"metadata": secret, "type": kind}).raise_for_status()
        three.skip(3 * DAY)
        three.settle()
        assert "default/ci" in said(two, 4)
        assert "default/ci" in doctor(three, 4)["original key"]
        one.request("DELETE", f"{SECRETS}/ci")
        three.settle()
        assert "before the cap" in said(two, 4)
        assert (
            "publish their own keys" in from_afar(three, "keys", "push", code=1)["error"]["message"]
        )
        two.keywell("rotate", "--drop-original", "--yes", code=4)
        three.settle()
        assert all(original not in node.accepted() for node in three.nodes)
        assert said(two, 0) == ""
        assert "no node signs" in doctor(three, 0)["original key"]

        signer, starts = two.signer(), two.starts
        three.write_manifest(two)
        until(lambda: two.starts > starts and two.is_ready(), "the upgraded server")
        assert two.signer() == signer
        assert said(two, 0) == ""

        assert (
            "still answers" in one.keywell("leave", "--node", "three", code=1)["error"]["message"]
        )
        last.wipe()
        three.nodes.remove(last)
        one.keywell("leave", "--node", "three", "--yes")
        assert set(stack.wait(three.issuer)["due"]) == {"one", "two"}

        new = three.add("four")
        three.init(new, "--join", "--timeout", "0s", "--publish-ahead", "15m", code=4)
        three.settle()
        assert not new.path(f"{PKI}/keywell").exists()
        three.init(new, "--join", "--timeout", "0s", code=4)
        three.skip(HOUR // 4)
        three.init(new, "--join")
        three.write_manifest(new)
        new.start()
        new.wait()
        three.settle()
        rotate(three)

        for node in three.nodes:
            node.keywell("leave", "--yes", code=4)
        for _ in range(3):
            three.settle()
            three.skip(3 * DAY)
        three.settle()
    assert [node.accepted() for node in three.nodes] == [{original}] * 3
    assert not any(
        node.has_timer or "pki/keywell" in node.path(MANIFEST).read_text() for node in three.nodes
    )
    assert one.request("GET", KUBEADM).json()["data"] == before
    assert stack.objects(f"input/{three.issuer}/keys/") == [f"input/{three.issuer}/keys/cluster"]


def test_a_leaked_key_is_dropped_and_revoked_and_a_strangers_is_named(stack, vault, three):
    one, two, _ = three.nodes
    three.move_in()
    login = stack.status(three.issuer)["outputs"]["web"]["vault"]

    def sign_in(token):
        return vault.login(login["mount"], login["role"], token)

    stolen, sound = (it.token(stack.url(three.issuer), login["audience"]) for it in (one, two))
    leaked, session = one.signer(), sign_in(stolen).json()["auth"]["client_token"]
    one.keywell("rotate", "--now", "--dry-run", code=4)
    assert one.signer() == leaked
    assert leaked in three.published()

    report = one.keywell("rotate", "--now", "--yes", code=4)
    assert "three, two to drop a leaked key" in json.dumps(report["problems"])
    assert leaked not in three.published()
    assert not one.accepts(stolen)
    assert not sign_in(stolen).ok
    assert not vault.is_live(session)
    three.settle()
    for node in three.nodes:
        assert not node.accepts(stolen)
        assert node.accepts(sound)
        assert node.accepts(one.token())
    assert sign_in(one.token(login["audience"])).ok

    stranger = Key.rsa()
    stack.upload(three.issuer, "keys/two", stranger.jwks)
    assert stranger.kid in three.published()
    for node in three.nodes:
        problem = node.keywell("rotate", code=1)["problems"][0]
        assert problem["reason"] == "Foreign"
        assert stranger.kid not in node.accepted()
    _, *revocation = problem["hint"].split("`")[1].split()
    stack.cli(*revocation, "--yes")
    three.settle()

    three.sign_in.deploy(Enabled="false")
    assert "cannot sign in" in said(one, 1)


def from_afar(cluster, *command, code):
    """A command with the issuer and the cluster's context, on an administrator's own machine."""
    env = {"KUBECONFIG": str(cluster.nodes[0].path("/etc/kubernetes/admin.conf"))}
    line = (*command, cluster.issuer, "--context", "kubernetes-super-admin@kubernetes", "--json")
    return json.loads(cluster.stack.cli(*line, env=env, code=code).stdout)


def doctor(cluster, code):
    cluster.stack.sweep()
    return {it["name"]: it["message"] for it in from_afar(cluster, "doctor", code=code)["checks"]}
