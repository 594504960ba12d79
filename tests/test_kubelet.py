"""kubeadm's restart under a real kubelet, with every default. Run under `tests/isolated.sh`."""

import json
import time
from pathlib import Path

import jwt
import pytest

from harness.anywhere import NodeStack
from harness.distributions import PKI
from harness.kubelet import KubeletNode
from harness.tools import DEBUG, run

pytestmark = [pytest.mark.kubelet, pytest.mark.timeout(1800)]

UPGRADE = (
    "kubeadm upgrade node phase control-plane --etcd-upgrade=false --certificate-renewal=false"
)


def test_a_node_moves_in_survives_a_failed_restart_and_is_upgraded(cloud, stack, issuer):
    env = {name: value for name, value in stack.env.items() if "KEY" not in name}

    def keywell(*arguments, code, days=0):
        later = ["unshare", "--time", f"--boottime={days * 24 * 3600}", "--fork"]
        command = [*later, DEBUG / "keywell", "node", *arguments, "--json"]
        report = json.loads(run(command, env, "", code, timeout=900).stdout)
        stack.settle()
        return report

    def signer():
        return jwt.get_unverified_header(node.token("apps/web"))["kid"]

    with KubeletNode(cloud, stack.url(issuer)) as node:
        stack.apply({"name": issuer, "cacheFor": "1s"}, Path(f"{PKI}/sa.pub").read_bytes())
        flags = (
            NodeStack(stack, issuer, Path(f"{PKI}/front-proxy-ca.crt").read_text()).deploy().flags
        )
        original, oldest, container = signer(), node.token("apps/web"), node.container_id()

        started = time.monotonic()
        keywell("init", issuer, "kubeadm", *flags, "--no-timer", "--yes", code=0)
        print(f"one restart: {time.monotonic() - started:.0f} s")
        assert node.container_id() != container
        assert signer() == original
        keywell("rotate", code=4)
        own = keywell("rotate", code=4, days=1)["nodes"][0]["signing"]
        assert signer() == own != original
        assert node.accepts(oldest)

        # Without its CA the server starts with neither the new keys nor the old.
        keywell(
            "init",
            issuer,
            "kubeadm",
            "--restart-timeout=90s",
            "--no-timer",
            "--yes",
            code=0,
            days=1,
        )
        authority = Path(f"{PKI}/ca.crt")
        hidden = authority.rename(authority.with_suffix(".hidden"))
        assert "not come back" in keywell("rotate", code=1, days=91)["error"]["message"]
        hidden.rename(authority)
        assert "was undone" in keywell("rotate", code=1, days=91)["problems"][0]["message"]
        assert signer() == own

        node.run(UPGRADE)
        node.wait_for_server()
        assert signer() == own
        assert node.accepts(oldest)
        assert keywell("rotate", code=4, days=93)["nodes"][0]["signing"] == signer() != own
