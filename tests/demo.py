"""The main job, told once on loopback. With --stay the stack keeps running to play with."""

import argparse
import re
import shlex
import shutil
import signal
import sys
import tempfile
import textwrap
from pathlib import Path

from fakes.tailscale import Tailscale
from harness.cloud import Cloud
from harness.examples import CROSSPLANE, EXAMPLES, OPERATOR
from harness.stack import Stack
from harness.sts import verifying_sts
from harness.tokens import Key
from harness.tools import DEBUG, TOOLS

SETTINGS = TOOLS / "local.env"
DAY = 24 * 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stay", action="store_true", help="keep running until Ctrl-C")
    stay = parser.parse_args().stay
    unwind_on_signals()

    step("1. Deploy template.yaml into an AWS emulator on loopback, with IAM enforced")
    with (
        tempfile.TemporaryDirectory(prefix="keywell-demo-") as scratch,
        Cloud(Path(scratch)) as cloud,
        Tailscale(cloud.authority) as tailnet,
        verifying_sts(cloud),
    ):
        stack = cloud.deploy(EnableMint="true", SweepSchedule="rate(1 minute)")
        key = Key.rsa()
        (cloud.directory / "sa.pub").write_bytes(key.public_pem)
        shutil.copy(EXAMPLES / "home.yaml", cloud.directory)

        step("2. Connect a fake tailnet, then upload the manifest and a cluster's public key")
        connect(stack, tailnet)
        keywell(stack, "apply home.yaml --keys sa.pub --yes", quiet=True)
        keywell(stack, "status home")

        step("3. Workloads read their settings from SSM, and trade their tokens")
        exchange(stack, tailnet, key)
        if stay:
            play(stack, key)
    print("\nNo workload held a secret. Everything is stopped and removed.")


def connect(stack: Stack, tailnet: Tailscale) -> None:
    client = tailnet.connection()
    keywell(
        stack,
        "connect tailscale -f home.yaml --edit-policy",
        *("--url", tailnet.url, "--client-id", client["clientId"], "--with-secret"),
        *("--ca", str(tailnet.authority.path)),
        stdin=client["clientSecret"],
        quiet=True,
    )


def exchange(stack: Stack, tailnet: Tailscale, key: Key) -> None:
    ssm = stack.parameters("home")
    client_id = ssm["identities/tailscale-operator/tailscale/client-id"]
    audience = ssm["identities/tailscale-operator/tailscale/audience"]
    role = ssm["identities/crossplane/aws/role-arn"]

    def at_tailscale(account: str) -> str | None:
        reply = tailnet.exchange(client_id, key.token(ssm["url"], account, audience))
        return f"access token for {reply.json()['tags']}" if reply.status == 200 else None

    def at_aws(account: str) -> str | None:
        form = {
            "Action": "AssumeRoleWithWebIdentity",
            "Version": "2011-06-15",
            "RoleArn": role,
            "RoleSessionName": "workload",
            "WebIdentityToken": key.token(ssm["url"], account, "sts.amazonaws.com"),
        }
        reply = stack.cloud.http.post(stack.cloud.proxy.url, form, timeout=60)
        session = re.search(r"assumed-role/([^/]+)", reply.text)
        return f"credentials of {session[1]}" if reply.ok and session else None

    for party, trade, trusted in (
        ("Tailscale", at_tailscale, OPERATOR),
        ("AWS", at_aws, CROSSPLANE),
    ):
        for account in (trusted, "default/intruder"):
            granted = trade(account)
            print(f"   {party:<10}{account:<51}{granted or 'refused'}")
            if bool(granted) != (account == trusted):
                sys.exit("that is the wrong answer: the demo failed")


def play(stack: Stack, key: Key) -> None:
    folder = stack.cloud.directory
    (folder / "token").write_text(
        key.token(stack.url("home"), CROSSPLANE, "sts.amazonaws.com", lifetime=DAY)
    )
    variables = {name: value for name, value in stack.env.items() if name.startswith("AWS_")}
    variables |= {"AWS_CONFIG_FILE": "/dev/null", "AWS_SHARED_CREDENTIALS_FILE": "/dev/null"}
    lines = [
        "unset AWS_PROFILE AWS_SESSION_TOKEN KEYWELL_STACK",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        f'export PATH={shlex.quote(str(DEBUG))}:"$PATH"',
        f"cd {shlex.quote(str(folder))}",
    ]
    try:
        SETTINGS.write_text("\n".join(lines) + "\n")
        step("The stack runs until Ctrl-C. In another terminal:")
        print(f"   . {shlex.quote(str(SETTINGS))}")
        print("   keywell status home")
        print("   keywell doctor home --token token")
        print("   keywell plan home.yaml    # after you edit it", flush=True)
        signal.pause()
    finally:
        SETTINGS.unlink()


def keywell(stack: Stack, shown: str, *more: str, stdin: str = "", quiet: bool = False) -> None:
    print(f"   $ keywell {shown}{' ...' if more else ''}", flush=True)
    output = stack.cli(*shown.split(), *more, stdin=stdin).stdout
    if not quiet:
        print(textwrap.indent(output.rstrip(), "   "))


def step(title: str) -> None:
    print(f"\n{title}", flush=True)


def unwind_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, leave)


def leave(number: int, _: object) -> None:
    """Unwind once: a second Ctrl-C must not cut the clean-up short."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


if __name__ == "__main__":
    main()
