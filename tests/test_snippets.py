"""`keywell snippet` and `keywell init`: what they print is given to the tools that must take it."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from harness.aws import REGION
from harness.servers import Cluster
from harness.tokens import Key
from harness.tools import DEBUG, ROOT, environment, find

ISSUER = "snippets"
KEY = Key.rsa()
AWKWARD = "#a:{b},'c\"&*"


@pytest.fixture(scope="module")
def status(stack, tailscale, grafana):
    identities = {
        "operator": {
            "serviceAccount": "tailscale/operator",
            "tailscale": {
                "scopes": ["auth_keys"],
                "tags": ["tag:snippets"],
                "tagOwners": {
                    "tag:snippets": ["tag:keywell"],
                    "tag:snippets-db": ["tag:snippets"],
                    "tag:snippets-web": ["tag:snippets"],
                },
                "audience": AWKWARD,
                "parameters": {"client-id": "/lab/snippets/client-id"},
            },
        },
        "misnamed": {
            "serviceAccount": "tailscale/tailscale-operator",
            "tailscale": {
                "scopes": ["auth_keys"],
                "tags": ["tag:snippets-alone"],
                "tagOwners": {"tag:snippets-alone": ["tag:keywell"]},
            },
            "aws": {},
        },
        "web": {"serviceAccount": "no/1e3", "aws": {}, "grafana": {}},
        "brisk": {"serviceAccount": "no/brisk", "grafana": {"rotateEvery": "20m"}},
        "jobs": {"serviceAccount": "no/job-*", "aws": {"audience": AWKWARD}},
    }
    return stack.apply({"name": ISSUER, "identities": identities}, KEY.jwks)


@pytest.fixture(scope="module")
def cluster(cloud, status):
    with Cluster(cloud, status["url"], KEY) as server:
        yield server


@pytest.fixture
def snippet(stack, status):
    return lambda *arguments, code=0: stack.cli("snippet", ISSUER, *arguments, code=code).stdout


def commands(text):
    """The command lines in a snippet's header, word by word."""
    return [shlex.split(line) for line in re.findall(r"^#   \$ (.*)", text, re.MULTILINE)]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["aws-pod"], "jobs, misnamed, web"),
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


def test_real_helm_installs_an_operator_that_can_sign_in(
    stack, status, tailscale, cluster, tmp_path
):
    done = stack.cli("snippet", ISSUER, "tailscale-operator", "--identity", "operator")
    assert done.stderr == ""
    (tmp_path / re.search(r"Save this as ([\w.]+)", done.stdout)[1]).write_text(done.stdout)
    # Helm takes a folder of the chart's name before it asks a repository.
    shutil.copytree(ROOT / "tests/chart", tmp_path / "tailscale/tailscale-operator")
    [[helm, *arguments]] = commands(done.stdout)
    env = environment(tmp_path, HELM_KUBECONTEXT=cluster.context, **cluster.env)
    subprocess.run([find(helm), *arguments], cwd=tmp_path, env=env, check=True, timeout=120)

    [deployment] = cluster.request("GET", "/apis/apps/v1/deployments").json()["items"]
    pod = deployment["spec"]["template"]["spec"]
    variables = {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}
    assert variables == {
        "CLIENT_ID": status["outputs"]["operator"]["tailscale"]["client-id"],
        "OPERATOR_INITIAL_TAGS": "tag:snippets",
        "PROXY_TAGS": "tag:snippets-db,tag:snippets-web",
    }
    audience = pod["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]["audience"]
    assert audience == AWKWARD
    account = f"{deployment['metadata']['namespace']}/{pod['serviceAccountName']}"
    granted = tailscale.exchange(variables["CLIENT_ID"], cluster.token(account, audience))
    assert granted.status == 200, tailscale.refusals


def test_an_identity_that_does_not_fit_the_chart_draws_warnings(stack, status):
    done = stack.cli("snippet", ISSUER, "tailscale-operator", "--identity", "misnamed")
    assert "`serviceAccount: tailscale/operator`" in done.stderr
    assert "proxies get the chart's tag:k8s" in done.stderr
    assert "proxyConfig" not in yaml.safe_load(done.stdout)


def test_a_real_api_server_accepts_the_pod(snippet, status, cluster):
    cluster.token("no/job-1")
    text = snippet("aws-pod", "--identity", "jobs", "--service-account", "no/job-1")
    pod = json.loads(cluster.kubectl("create", "-f", "-", "-o", "json", input=text).stdout)["spec"]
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


def test_external_secrets_leave_the_account_to_its_owner(snippet, status):
    text = snippet("external-secrets", "--identity", "web")
    store, secret = yaml.safe_load_all(text)
    assert (store["kind"], secret["kind"]) == ("SecretStore", "ExternalSecret")
    assert store["spec"]["provider"]["aws"]["auth"]["jwt"]["serviceAccountRef"] == {"name": "1e3"}
    to_add = yaml.safe_load("\n".join(re.findall(r"^#   (.*)", text, re.MULTILINE)))
    assert to_add["annotations"] == {
        "eks.amazonaws.com/role-arn": status["outputs"]["web"]["aws"]["role-arn"],
        "eks.amazonaws.com/audience": "sts.amazonaws.com",
    }


def test_external_secrets_warn_of_a_role_that_cannot_read(stack, status):
    def warnings(identity):
        return stack.cli("snippet", ISSUER, "external-secrets", "--identity", identity).stderr

    assert "inlinePolicy" in warnings("misnamed")
    assert warnings("web") == ""


@pytest.mark.parametrize(("identity", "interval"), [("web", "10m"), ("brisk", "4m")])
def test_external_secrets_refresh_before_a_replaced_token_ends(snippet, identity, interval):
    secret = yaml.safe_load(snippet("external-secrets", "--identity", identity, "--store", "ssm"))
    assert secret["spec"]["refreshInterval"] == interval


def test_systemd_takes_the_unit(snippet, tmp_path):
    text = snippet("systemd", "--context", '100% "my" $HOME')
    install, enable = commands(text)
    unit = tmp_path / re.search(r"Save this as /([^\s,]+)", text)[1]
    program = tmp_path / install[-1].removeprefix("/")
    assert enable[-1] == unit.stem
    for path, content in ((unit, text), (program, "")):
        path.parent.mkdir(parents=True)
        path.write_text(content)
    program.chmod(0o755)

    verify = [find("systemd-analyze"), "verify", f"--root={tmp_path}", "--recursive-errors=no"]
    env = environment(tmp_path)
    done = subprocess.run([*verify, unit.name], env=env, capture_output=True, text=True)
    # A line that systemd ignores is only a warning.
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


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
