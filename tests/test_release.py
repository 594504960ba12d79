"""The reference scenario on release binaries, which `make dist` builds."""

import platform
import tarfile
import tomllib

import pytest

from harness.examples import CROSSPLANE, OPERATOR, reference
from harness.tools import ROOT, MissingToolError

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
RELEASE = f"keywell-{VERSION}-x86_64"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["sam-build", "archive"])
def test_the_reference_scenario(cloud, tailscale, issuer, key, tmp_path, origin):
    archive = ROOT / f"dist/{RELEASE}.tar.gz"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise MissingToolError("release binaries run only on x86_64 Linux")
    if not archive.exists():
        raise MissingToolError(f"no {archive.name}: run `make dist`")

    folder = ROOT
    if origin == "archive":
        with tarfile.open(archive) as packed:
            packed.extractall(tmp_path, filter="data")
        folder = tmp_path / RELEASE
        assert not list(folder.rglob("Cargo.toml"))
    stack = cloud.deploy(origin, folder / "template.yaml", EnableMint="true")
    stack.connect("tailscale", tailscale.connection())
    url = stack.apply(reference(issuer), key.jwks)["url"]

    ssm = stack.parameters(issuer)
    token = key.token(url, OPERATOR, ssm["identities/tailscale-operator/tailscale/audience"])
    client_id = ssm["identities/tailscale-operator/tailscale/client-id"]
    assert tailscale.exchange(client_id, token).status == 200
    token = key.token(url, CROSSPLANE, "sts.amazonaws.com")
    workload = stack.aws.assume_with_token(ssm["identities/crossplane/aws/role-arn"], token)
    assert workload.s3.list_buckets()["Buckets"]
    refusal = cloud.http.post(f"{stack.outputs['MintUrl']}{issuer}/token", {"grant_type": "x"})
    assert refusal.json()["error"] == "unsupported_grant_type"
