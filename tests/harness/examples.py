"""The manifests in examples/, for tests that build on them."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from fakes.entra import Entra
from fakes.google import Google
from fakes.issuer import Issuer
from harness.aws import ACCOUNT, Clients
from harness.stack import Stack
from harness.tools import ROOT

EXAMPLES = ROOT / "examples"

# The service accounts that examples/home.yaml trusts.
OPERATOR = "tailscale/operator"
CROSSPLANE = "crossplane-system/provider-terraform-bb61cbfc5270"

# The subjects of GitHub's jobs in the repository that docs/git.md names.
PULL_REQUEST = "repo:example/infra:pull_request"
MAIN = "repo:example/infra:ref:refs/heads/main"


def reference(issuer: str) -> dict[str, Any]:
    """examples/home.yaml under another name."""
    return {**yaml.safe_load((EXAMPLES / "home.yaml").read_text()), "name": issuer}


def clouds_example(google: Google, entra: Entra) -> str:
    """examples/clouds.yaml, once what it names exists. Entra chooses the client ID."""
    text = (EXAMPLES / "clouds.yaml").read_text()
    google.add_service_account("backup")
    named = yaml.safe_load(text)["identities"]["backup"]["entra"]["application"]
    return text.replace(named, entra.add_application("backup"))


def git_checkout(stack: Stack, github: Issuer, directory: Path) -> Path:
    """A copy of examples/git/ for this stack, with a stand-in for GitHub's issuer."""
    checkout = shutil.copytree(EXAMPLES / "git", directory / "git")
    host = github.name.removeprefix("https://")
    for path in checkout.rglob("*.y*ml"):
        text = path.read_text().replace("token.actions.githubusercontent.com", host)
        for before in ("Default: ", "KEYWELL_STACK: ", "role/"):
            text = text.replace(f"{before}keywell", f"{before}{stack.name}")
        path.write_text(text)
    return checkout


def job_session(stack: Stack, github: Issuer, role: str, subject: str, **claims: Any) -> Clients:
    """What a job with this `sub` gets of the role `plan` or `apply` in examples/git/roles.yaml."""
    arn = f"arn:aws:iam::{ACCOUNT}:role/{stack.name}-ci-{role}"
    return stack.aws.assume_with_token(arn, github.token(sub=subject, **claims))
