"""Three real API servers move off sa.key and rotate, while workloads use their tokens."""

import sys
import tempfile
import textwrap
from pathlib import Path

from demo import step, unwind_on_signals
from harness.cloud import Cloud
from harness.control_plane import DAY, PERIOD, ControlPlane
from harness.distributions import PKI
from harness.load import IDENTITY, Load
from harness.servers import Vault
from harness.tools import MissingToolError


def main() -> None:
    unwind_on_signals()
    step("1. Start an AWS emulator with the stack, Vault, and three API servers on one etcd")
    with (
        tempfile.TemporaryDirectory(prefix="keywell-demo-") as scratch,
        Cloud(Path(scratch)) as cloud,
        Vault(cloud) as vault,
        ControlPlane(cloud.create("keywell"), "home", ("cp-1", "cp-2", "cp-3")) as cluster,
    ):
        cluster.stack.connect("vault", vault.connection())
        original = cluster.nodes[0].path(f"{PKI}/sa.pub").read_bytes()
        cluster.stack.apply({"name": "home", "cacheFor": "2s", "identities": IDENTITY}, original)
        show(cluster)
        with Load(cluster, vault) as load:
            rotate(cluster)
        print(f"\nTokens were checked {load.checks.total()} times, at each server and at Vault.")
    print("None was refused, and no node had an AWS secret. Everything is stopped and removed.")


def rotate(cluster: ControlPlane) -> None:
    step("2. On each node: keywell node init home kubeadm --old-tokens-last 30d ...")
    for node in cluster.nodes:
        cluster.init(node, "--old-tokens-last", "30d")
    cluster.settle()
    show(cluster)
    for title, seconds in (
        ("3. A day later the timers give each server a key of its own, one at a time", DAY),
        ("4. After 90 days they do so again, and sa.key goes", PERIOD),
    ):
        step(title)
        cluster.skip(seconds)
        cluster.settle()
        show(cluster)
    print("\n   $ keywell node status")
    print(textwrap.indent(cluster.nodes[0].run("keywell", "node", "status").stdout.rstrip(), "   "))


def show(cluster: ControlPlane) -> None:
    for node in cluster.nodes:
        signer, accepted = node.signer()[:8], len(node.accepted())
        print(f"   {node.name} signs with {signer}…, and accepts {accepted}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except MissingToolError as error:
        sys.exit(str(error))
