"""`keywell snippet` and `keywell init`: what they print is given to the tools that must take it."""

import json
import shlex
import subprocess

import pytest
import yaml

from harness.aws import REGION
from harness.tokens import Key
from harness.tools import DEBUG, environment, find

ISSUER = "snippets"
OLD = "https://kubernetes.default.svc.cluster.local"
FLAG = "service-account-issuer"
AWKWARD = "#a:{b},'c\"&*"


@pytest.fixture(scope="module")
def status(stack, tailscale, grafana):
    identities = {
        "operator": {
            "serviceAccount": "tailscale/operator",
            "tailscale": {
                "scopes": ["auth_keys"],
                "tags": ["tag:snippets"],
                "tagOwners": {"tag:snippets": ["tag:keywell"]},
                "audience": AWKWARD,
                "parameters": {"client-id": "/lab/snippets/client-id"},
            },
        },
        "web": {"serviceAccount": "no/1e3", "aws": {}, "grafana": {}},
        "jobs": {"serviceAccount": "no/job-*", "aws": {"audience": AWKWARD}},
    }
    return stack.apply({"name": ISSUER, "identities": identities}, Key.ec().jwks)


@pytest.fixture
def snippet(stack, status):
    return lambda *arguments, code=0: stack.cli("snippet", ISSUER, *arguments, code=code).stdout


def kubeadm_issuers(directory, configuration, patch=None):
    """The issuer flags, in order, of the API server manifest that real kubeadm writes."""
    directory.mkdir()
    kubeadm, env = find("kubeadm"), environment(directory, KUBEADM_INIT_DRYRUN_DIR=str(directory))
    version = subprocess.check_output([kubeadm, "version", "-o", "short"], env=env, text=True)
    # With these given, kubeadm looks up no release and probes no container runtime.
    init = {
        "apiVersion": configuration["apiVersion"],
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
        "nodeRegistration": {"name": "node", "criSocket": f"unix://{directory}/none"},
    }
    if patch:
        (directory / "patches").mkdir()
        (directory / "patches/kube-apiserver+json.yaml").write_text(patch)
        init["patches"] = {"directory": str(directory / "patches")}
    config = directory / "kubeadm.yaml"
    pinned = configuration | {"kubernetesVersion": version.strip()}
    config.write_text(yaml.safe_dump_all([init, pinned]))
    for command in ("config validate", "init phase control-plane apiserver --dry-run"):
        arguments = [kubeadm, *command.split(), "--config", config]
        done = subprocess.run(arguments, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    [manifest] = directory.rglob("kube-apiserver.yaml")
    flags = yaml.safe_load(manifest.read_text())["spec"]["containers"][0]["command"]
    return [flag.partition("=")[2] for flag in flags if flag.startswith(f"--{FLAG}=")]


@pytest.mark.parametrize("phase", ["accept", "sign"])
def test_real_kubeadm_takes_both_forms(snippet, status, tmp_path, phase):
    wanted = [OLD, status["url"]] if phase == "accept" else [status["url"], OLD]
    text = snippet("kubeadm", "--phase", phase)
    configuration = yaml.safe_load(text)
    flags = kubeadm_issuers(tmp_path / "list", configuration)
    # Some releases sort the list, and the snippet must say so exactly when that would matter.
    assert flags in (wanted, sorted(wanted))
    assert ("kubeadm-patch" in text) == (wanted != sorted(wanted))

    patch = snippet("kubeadm-patch", "--phase", phase)
    assert f"once, to {wanted[0]}\n" in patch
    del configuration["apiServer"]["extraArgs"][1:]
    assert kubeadm_issuers(tmp_path / "patch", configuration, patch) == wanted


def k0s_issuers(config):
    api = config["spec"]["api"]
    return [api["extraArgs"][FLAG], *(flag.removeprefix(f"--{FLAG}=") for flag in api["rawArgs"])]


def k3s_issuers(config):
    return [flag.removeprefix(f"{FLAG}=") for flag in config["kube-apiserver-arg"]]


@pytest.mark.parametrize(
    ("kind", "issuers"),
    [
        ("kubeadm", lambda config: [arg["value"] for arg in config["apiServer"]["extraArgs"]]),
        ("k3s", k3s_issuers),
        ("rke2", k3s_issuers),
        ("k0s", k0s_issuers),
        ("talos", lambda config: config["cluster"]["apiServer"]["extraArgs"][FLAG]),
    ],
)
def test_every_phase_keeps_the_old_issuer(snippet, status, kind, issuers):
    old = "old: #1\nkind: Injected"

    def listed(*arguments):
        text = snippet(kind, "--current-issuer", old, *arguments)
        assert "\nkind: Injected" not in text
        return issuers(yaml.safe_load(text))

    assert listed("--phase", "accept") == [old, status["url"]]
    assert listed("--phase", "sign") == listed() == [status["url"], old]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["talos"], "--current-issuer"),
        (["k3s", "--current-issuer", OLD, "--current-issuer", OLD], "twice"),
        (["aws-pod"], "jobs, web"),
        (["aws-pod", "--identity", "wbe"], "did you mean `web`"),
        (["aws-pod", "--identity", "jobs"], "--service-account"),
        (["aws-pod", "--identity", "jobs", "--service-account", "no/other"], "does not fit"),
        (["external-secrets", "--identity", "operator"], "--store"),
        (["systemd"], "--context"),
    ],
)
def test_nothing_is_guessed(stack, status, arguments, fix):
    done = stack.cli("snippet", ISSUER, *arguments, code=2)
    assert done.stdout == ""
    assert fix in done.stderr


def test_helm_values(snippet, status):
    client_id = status["outputs"]["operator"]["tailscale"]["client-id"]
    assert yaml.safe_load(snippet("tailscale-operator")) == {
        "oauth": {"clientId": client_id, "audience": AWKWARD},
        "operatorConfig": {"defaultTags": ["tag:snippets"]},
    }


def test_a_real_api_server_accepts_the_objects(snippet, status, cluster):
    def create(resource, text):
        path = f"/api/v1/namespaces/no/{resource}?fieldValidation=Strict"
        headers = {"content-type": "application/yaml"}
        reply = cluster.request("POST", path, data=text, headers=headers)
        assert reply.status_code == 201, reply.text
        return reply.json()

    cluster.token("no/job-1")
    account = create(
        "serviceaccounts", snippet("external-secrets", "--identity", "web").split("---\n")[0]
    )
    role = status["outputs"]["web"]["aws"]["role-arn"]
    assert account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"] == role

    text = snippet("aws-pod", "--identity", "jobs", "--service-account", "no/job-1")
    pod = create("pods", text)["spec"]
    projection = pod["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]
    container = pod["containers"][0]
    folder = container["volumeMounts"][0]["mountPath"]
    assert projection["audience"] == AWKWARD
    assert {variable["name"]: variable["value"] for variable in container["env"]} == {
        "AWS_ROLE_ARN": status["outputs"]["jobs"]["aws"]["role-arn"],
        "AWS_WEB_IDENTITY_TOKEN_FILE": f"{folder}/{projection['path']}",
        "AWS_REGION": REGION,
    }


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        (["--identity", "web"], ["token"]),
        (["--identity", "operator", "--store", "ssm"], ["audience", "client_id"]),
    ],
)
def test_external_secrets_name_parameters_that_exist(stack, snippet, arguments, keys):
    *_, secret = yaml.safe_load_all(snippet("external-secrets", *arguments))
    names = {item["secretKey"]: item["remoteRef"]["key"] for item in secret["spec"]["data"]}
    assert sorted(names) == keys
    assert stack.aws.ssm.get_parameters(Names=list(names.values()))["InvalidParameters"] == []


def test_the_systemd_units_command_is_one_that_the_cli_takes(stack, snippet):
    unit = json.loads(snippet("systemd", "--context", "my home", "--json"))["snippet"]
    [line] = [line for line in unit.splitlines() if line.startswith("ExecStart=")]
    _, *arguments = shlex.split(line)
    assert {"--watch", "--context=my home", f"--stack={stack.name}"} <= set(arguments)
    # It gets as far as looking for the context.
    assert "my home" in stack.cli(*arguments, code=1).stderr


def test_inits_manifest_applies(stack, issuer, key, tailscale, vault, grafana):
    workloads = ["--aws", "apps/web", "--vault", "apps/web", "--grafana", "boards=apps/boards"]
    manifest = stack.cli("init", issuer, "-o", "-", "--tailscale-operator", *workloads).stdout
    status = stack.apply(manifest, key.jwks)
    assert set(status["outputs"]) == {"web", "boards", "tailscale-operator"}


def test_init_overwrites_only_when_told_to(tmp_path):
    def keywell(*arguments):
        command, env = [DEBUG / "keywell", *arguments], environment(tmp_path)
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    manifest = tmp_path / "home.yaml"
    assert "keywell apply home.yaml" in keywell("init", "home").stdout
    assert keywell("validate", "home.yaml").returncode == 0
    schema = tmp_path / manifest.read_text().splitlines()[0].partition("$schema=")[2]
    assert json.loads(schema.read_text()) == json.loads(keywell("schema").stdout)

    manifest.write_text("mine")
    refusal = keywell("init", "home")
    assert (refusal.returncode, manifest.read_text()) == (1, "mine")
    assert "--force" in refusal.stderr
    assert keywell("init", "home", "--force", "--aws", "a/b", "--vault", "c/b").returncode == 2
    assert manifest.read_text() == "mine"
    assert keywell("init", "home", "--force").returncode == 0
    assert yaml.safe_load(manifest.read_text())["name"] == "home"
