"""examples/clouds.yaml, from `apply` to a pod whose SDKs sign in at AWS, Google and Entra."""

import json

import pytest
import yaml

from harness.aws import ACCOUNT
from harness.examples import clouds_example
from harness.servers import Cluster
from harness.waiting import until
from harness.workload import POLICY_FLAGS, Pod, access_token, whoami
from safety.world import clouds

ISSUER, NAMESPACE = "clouds", "velero"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
AZURE_FILE, GOOGLE_FILE = "AZURE_FEDERATED_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS"


@pytest.fixture(scope="module")
def lab(cloud):
    return cloud.create("three-clouds")


@pytest.fixture(scope="module")
def fakes(lab):
    with clouds(lab) as fakes:
        yield fakes


@pytest.fixture(scope="module")
def home(cloud, lab, fakes, tmp_path_factory):
    """An API server, after the example's commands."""
    path = tmp_path_factory.mktemp("clouds") / "clouds.yaml"
    path.write_text(clouds_example(*fakes))
    with Cluster(cloud, lab.url(ISSUER), flags=POLICY_FLAGS) as server:
        context = ("--context", server.context)
        lab.cli("apply", path, "--yes", *context, env=server.env)
        server.kubectl("create", "namespace", NAMESPACE)
        for arguments in (("pod-identity", *context), ("service-account",)):
            text = lab.cli("snippet", ISSUER, *arguments, env=server.env).stdout
            server.kubectl("apply", "-f", "-", input=text)
        # Policies and accounts reach admission through caches.
        trial = {"json": pod("trial"), "params": {"dryRun": "All"}}
        until(lambda: GOOGLE_FILE in server.request("POST", PODS, **trial).text, "the policy")
        yield server


def pod(name, annotations=None, **env):
    listed = [{"name": key, "value": value} for key, value in env.items()]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": NAMESPACE, "annotations": annotations},
        "spec": {
            "serviceAccountName": "velero",
            "containers": [{"name": "app", "image": "i", "env": listed}],
        },
    }


def test_the_pod_signs_in_at_all_three(cloud, lab, fakes, home, tmp_path):
    _, entra = fakes
    text = yaml.safe_dump(pod("backup-1", AZURE_AUTHORITY_HOST=entra.url))
    admitted = Pod(home, text, tmp_path)
    env = admitted.env(*admitted.spec["containers"])

    assert whoami(cloud, env) == (
        f"arn:aws:sts::{ACCOUNT}:assumed-role/{lab.name}-{ISSUER}-backup/backup-1"
    )

    with cloud.proxy.record() as calls:
        google = access_token(
            cloud, "google", env, "https://www.googleapis.com/auth/cloud-platform"
        )
        azure = access_token(cloud, "entra", env, f"{entra.management_url}/.default")
    _, impersonation, grant = [
        it for it in calls if it.service in ("google", "entra") if not it.pid
    ]
    assert "/backup@acme-prod.iam.gserviceaccount.com:" in impersonation.target
    assert google == impersonation.response.json()["accessToken"]
    assert entra.parent(grant.request.form["client_id"]).name == "backup"
    assert azure == grant.response.json()["access_token"]


def test_doctor_passes_and_then_names_each_pod_that_lacks_a_cloud(lab, home):
    def start(body):
        name = body["metadata"]["name"]
        home.request("POST", PODS, json=body).raise_for_status()
        status = json.dumps({"status": {"phase": "Running"}})
        patch = ("patch", "pod", name, "--subresource=status", "--patch", status)
        home.kubectl("--namespace", NAMESPACE, *patch)

    def examine(code):
        arguments = ("doctor", ISSUER, "--context", home.context, "--json")
        return json.loads(lab.cli(*arguments, env=home.env, code=code).stdout)["checks"]

    start(pod("whole"))
    start(pod("skips-all", {"keywell/skip-containers": "other, app"}))
    start(pod("skips-entra", {"azure.workload.identity/skip-containers": "other;app"}))
    checks = examine(code=0)
    assert any("3 running pods" in it["message"] for it in checks if it["name"].endswith("/pods"))

    # Each is made while the account lacks one cloud's annotation.
    lacking = {
        "no-google": ("keywell/google-credential-file", GOOGLE_FILE),
        "no-entra": ("azure.workload.identity/tenant-id", AZURE_FILE),
    }
    account = lab.cli("snippet", ISSUER, "service-account").stdout
    trial = {"json": pod("trial"), "params": {"dryRun": "All"}}
    for name, (annotation, variable) in lacking.items():
        home.kubectl("--namespace", NAMESPACE, "annotate", "sa", "velero", f"{annotation}-")
        until(lambda it=variable: it not in home.request("POST", PODS, **trial).text, "the cache")
        start(pod(name))
        home.kubectl("apply", "-f", "-", input=account)

    failed = [check for check in examine(code=1) if not check["ok"]]
    assert all(check["name"].endswith("/pods") for check in failed), failed
    names = ("whole", "skips-all", "skips-entra", *lacking)
    for name, (_, variable) in lacking.items():
        [message] = [check["message"] for check in failed if variable in check["message"]]
        assert [each for each in names if each in message] == [name]
