"""These scenarios break what all issuers share, so they have stacks and parties of their own."""

from collections.abc import Iterator

import pytest

from harness.cloud import Cloud
from harness.tokens import Key
from safety.world import Deploy, World, parties


@pytest.fixture(scope="session")
def deploy(cloud: Cloud) -> Iterator[Deploy]:
    with parties(cloud) as deploy:
        yield deploy


@pytest.fixture(scope="session")
def world(deploy: Deploy) -> World:
    """For tests that run the stages over their own issuer. They may leave it broken."""
    return deploy("safety", EnableMint="true", ExtraParameterPrefix="/safety-extra")


@pytest.fixture
def key() -> Key:
    return Key.ec()
