"""Fixtures. A worker has one emulator, and one stack for most tests. Each test has its issuer."""

import itertools
import os
import re
import signal
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from fakes.grafana import Grafana
from fakes.tailscale import Tailscale
from harness.cloud import Cloud
from harness.servers import Cluster, Vault
from harness.stack import Stack
from harness.tokens import Key
from harness.tools import MissingToolError

# These start first, so that no worker is left with one of them at the end.
LONGEST = (
    *("test_template.py", "test_rotation.py", "test_secrets.py", "test_tokens.py"),
    *("test_terraform.py", "test_spokes.py", "test_selftest.py", "test_uninstall.py"),
)

_numbers = itertools.count(1)


def pytest_configure() -> None:
    """Stop the servers when the run is terminated, as on Ctrl-C."""
    # A worker is stopped with SIGINT, which a run in the background would ignore.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: item.path.name not in LONGEST)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A missing server program skips the test, except in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingToolError) and not os.getenv("CI"):
        report.outcome = "skipped"
        report.longrepr = (item.location[0], item.location[1] or 0, str(call.excinfo.value))
    return report


@pytest.fixture(scope="session")
def cloud() -> Iterator[Cloud]:
    with tempfile.TemporaryDirectory(prefix="keywell-") as scratch, Cloud(Path(scratch)) as cloud:
        yield cloud


@pytest.fixture(scope="session")
def stack(cloud: Cloud) -> Stack:
    """The shared stack. A test that breaks what all issuers use deploys its own."""
    return cloud.deploy(EnableMint="true", ExtraParameterPrefix="/lab")


@pytest.fixture
def issuer(request: pytest.FixtureRequest) -> str:
    """A name that no other test uses, and that is no part of another."""
    words = re.sub(r"[^a-z0-9]+", "-", request.node.name.lower().removeprefix("test_"))
    return f"t{next(_numbers):03}-{words[:12]}".rstrip("-")


@pytest.fixture
def key() -> Key:
    return Key.rsa()


@pytest.fixture(scope="session")
def tailscale(cloud: Cloud, stack: Stack) -> Iterator[Tailscale]:
    """A tailnet, connected to the shared stack as `tailscale`."""
    with Tailscale(cloud.authority) as fake:
        cloud.proxy.watch(fake)
        stack.connect("tailscale", fake.connection())
        yield fake


@pytest.fixture(scope="session")
def grafana(cloud: Cloud, stack: Stack) -> Iterator[Grafana]:
    """A Grafana, connected to the shared stack as `grafana`."""
    with Grafana(cloud.authority) as fake:
        cloud.proxy.watch(fake)
        stack.connect("grafana", fake.connection())
        yield fake


@pytest.fixture(scope="session")
def vault(cloud: Cloud, stack: Stack) -> Iterator[Vault]:
    """A real Vault, connected to the shared stack as `vault`."""
    with Vault(cloud) as server:
        stack.connect("vault", server.connection())
        yield server


@pytest.fixture
def cluster(cloud: Cloud, stack: Stack, issuer: str) -> Iterator[Cluster]:
    """A real API server with a new key, that issues tokens as this test's issuer."""
    with Cluster(cloud, stack.url(issuer)) as server:
        yield server
