"""`keywell keys`, against the deployed stack and real API servers."""

import json
import os
import signal
from datetime import UTC, datetime

import pytest

from harness.examples import reference
from harness.servers import Cluster
from harness.terminal import write
from harness.tokens import Key, jwks
from harness.tools import DEBUG, Process
from harness.waiting import until


def states(done):
    return {key["fingerprint"]: key["state"] for key in json.loads(done.stdout)["keys"]}


def served(stack, issuer):
    return {jwk["kid"] for jwk in stack.served_keys(issuer)}


def as_user(cluster, directory, token):
    """An environment whose kubeconfig holds another credential."""
    config = cluster.kubeconfig.read_text().replace(cluster.admin_token, token)
    return {"KUBECONFIG": str(write(directory, config.encode()))}


def test_a_source_follows_its_cluster_and_no_other(stack, tailscale, issuer, cluster, tmp_path):
    manifest = write(tmp_path, reference(issuer))
    stack.cli("apply", manifest, "--yes", env=cluster.env, code=4)
    assert stack.objects(f"input/{issuer}/keys/") == [], "the current context is never used"
    stack.cli("apply", manifest, "--context", "home", "--yes", env=cluster.env)
    outputs, first = stack.status(issuer)["outputs"], cluster.key

    push = ("keys", "push", issuer, "--context", "home")
    assert "did you mean `home`" in stack.cli(*push[:-1], "hoem", env=cluster.env, code=1).stderr
    assert "(401)" in stack.cli(*push, env=as_user(cluster, tmp_path, "wrong"), code=1).stderr
    reader = as_user(cluster, tmp_path, cluster.token("keywell/reader"))

    # The watcher is a service account with no role, and outlives the API server's restart.
    command = [DEBUG / "keywell", *push, "--watch", "--interval", "1s"]
    watcher = Process(command, stack.env | reader, tmp_path / "watch.log")
    try:
        until(lambda: first.kid in watcher.log.read_text(), "the watcher's first push")
        second = Key.ec()
        cluster.restart(second, accept=[first])
        until(lambda: served(stack, issuer) == {first.kid, second.kid}, "the new key")
        os.kill(watcher.pid, signal.SIGTERM)
        until(lambda: watcher.log.read_text().endswith("Stopped.\n"), "the watcher to stop")
    finally:
        watcher.stop()

    binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
    cluster.request("DELETE", f"{binding}/system:service-account-issuer-discovery")
    reader = as_user(cluster, tmp_path, cluster.token("keywell/reader"))
    refusal = until(lambda: stack.cli(*push, env=reader, code=None).stderr.count("(403)"), "403")
    assert refusal == 1

    with Cluster(stack.cloud, stack.url(issuer)) as rebuilt:
        for more in ((), ("--watch",)):
            assert "--replace" in stack.cli(*push, *more, env=rebuilt.env, code=1).stderr
        assert rebuilt.key.kid not in served(stack, issuer)
        done = stack.cli(*push, "--replace", "--json", env=rebuilt.env)
    assert states(done) == {
        first.kid: "retiring",
        second.kid: "retiring",
        rebuilt.key.kid: "current",
    }
    assert stack.status(issuer)["outputs"] == outputs
    assert "--replace" in stack.cli(*push, env=cluster.env, code=1).stderr


def test_push_waits_for_caches_and_retire_keeps_the_last_source(stack, issuer, key):
    stack.apply({"name": issuer, "cacheFor": "2s"}, key.jwks)
    new = Key.ec()
    push = ("keys", "push", issuer, "--keys", "-", "--source", "next", "--wait", "--json")
    done = stack.cli(*push, stdin=new.private_pem.decode())
    pushed = next(k for k in json.loads(done.stdout)["keys"] if k["kid"] == new.kid)
    assert datetime.fromisoformat(pushed["trustedAt"]) <= datetime.now(UTC)
    assert json.loads(stack.read(f"input/{issuer}/keys/next")) == {"keys": [new.jwk]}

    retire = ("keys", "retire", issuer, "--yes", "--json")
    assert "did you mean `cluster`" in stack.cli(*retire, "clustr", code=1).stderr
    assert states(stack.cli(*retire, "cluster")) == {key.kid: "retiring", new.kid: "current"}
    assert "the last keys" in stack.cli(*retire, "next", code=1).stderr
    assert served(stack, issuer) == {key.kid, new.kid}


def test_a_push_that_would_be_refused_uploads_nothing(stack, issuer, key):
    other = Key.ec()
    stack.apply({"name": issuer}, key.jwks)
    stack.apply({"name": f"{issuer}-b"}, other.jwks)
    too_many = jwks(*(Key.ec() for _ in range(50)))
    for keys, reason in ((other.jwks, "Claimed"), (too_many, "LimitExceeded")):
        push = ("keys", "push", issuer, "--keys", "-", "--source", "more", "--json")
        done = stack.cli(*push, stdin=keys.decode(), code=1)
        assert json.loads(done.stdout)["error"]["reason"] == reason
    assert stack.objects(f"input/{issuer}/keys/") == [f"input/{issuer}/keys/cluster"]


@pytest.fixture
def hyphen_key():
    return next(key for key in iter(Key.ec, None) if key.kid.startswith("-"))


def test_revoke_returns_once_the_key_is_not_served(stack, issuer, key, hyphen_key):
    role = {"serviceAccount": "a/b", "aws": {}}
    stack.apply({"name": issuer, "identities": {"a": role}}, jwks(key, hyphen_key))
    revoke = ("keys", "revoke", issuer, "--yes")
    assert "--unseen" in stack.cli(*revoke, Key.ec().kid, code=1).stderr

    warning = stack.cli(*revoke, hyphen_key.kid).stderr
    assert served(stack, issuer) == {key.kid}
    assert ("a/aws" in warning, "vault" in warning) == (True, False)

    push = ("keys", "push", issuer, "--keys", "-")
    assert "is revoked" in stack.cli(*push, stdin=jwks(hyphen_key, key).decode()).stderr
    assert "no other key" in stack.cli(*revoke, key.kid).stderr
    assert served(stack, issuer) == set()
    assert "revoked" in stack.cli(*push, stdin=key.jwks.decode(), code=1).stderr


def test_push_needs_no_right_to_invoke_a_function(stack, issuer, key):
    stack.apply({"name": issuer}, key.jwks)
    new, push = Key.ec(), ("keys", "push", issuer, "--keys", "-")
    with stack.cloud.proxy.fail(service="lambda", status=403) as denial:
        stack.cli(*push, stdin=jwks(key, new).decode())
    assert denial.hits
    assert served(stack, issuer) == {key.kid, new.kid}
