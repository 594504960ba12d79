"""`keywell snippet NAME pod-identity`: real kubectl applies it, and a real API server admits pods.

No kubelet runs, so the tests stand in for it: they ask for a pod's token and set its phase.
"""

import json

import pytest
import yaml

from harness.aws import ACCOUNT, REGION
from harness.servers import Cluster
from harness.waiting import until
from harness.workload import POLICY_FLAGS, whoami

ISSUER = "pods"
ROLE, AUDIENCE, SKIP = (
    f"eks.amazonaws.com/{name}" for name in ("role-arn", "audience", "skip-containers")
)
CLIENT, TENANT, AZURE_SKIP = (
    f"azure.workload.identity/{name}" for name in ("client-id", "tenant-id", "skip-containers")
)
GOOGLE, SKIP_ALL = "keywell/google-credential-file", "keywell/skip-containers"
ARN, FILE, SESSION = "AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_SESSION_NAME"
VOLUME, FOLDER = "aws-iam-token", "/var/run/secrets/eks.amazonaws.com/serviceaccount"
TOKEN = f"{FOLDER}/token"
MOUNT = {"name": VOLUME, "mountPath": FOLDER, "readOnly": True}
AZURE_FILE, GOOGLE_FILE = "AZURE_FEDERATED_TOKEN_FILE", "GOOGLE_APPLICATION_CREDENTIALS"
AZURE_VOLUME, AZURE_FOLDER = "azure-identity-token", "/var/run/secrets/azure/tokens"
GOOGLE_VOLUME, GOOGLE_FOLDER = "keywell-google", "/var/run/secrets/keywell/google"
PROVIDER = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/x"
CREDENTIALS = json.dumps({"audience": PROVIDER, "note": "$(HOME) ~/"}, separators=(",", ":"))
# By cloud: the variables' prefix, the one that names the file, and the volume.
CLOUDS = {
    "aws": ("AWS_", FILE, VOLUME),
    "entra": ("AZURE_", AZURE_FILE, AZURE_VOLUME),
    "google": ("GOOGLE_", GOOGLE_FILE, GOOGLE_VOLUME),
}
ALL = set(CLOUDS)
PODS = "/api/v1/namespaces/default/pods"
ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"

SIDECAR = """
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: sidecar}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector: {matchLabels: {sidecar: wanted}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/spec/containers/-", value: {"name": "late", "image": "i"}}]
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: sidecar}
spec: {policyName: sidecar}
"""


@pytest.fixture(scope="module")
def server(cloud, stack):
    with Cluster(cloud, stack.url(ISSUER), flags=POLICY_FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def roles(stack, server):
    identities = {name: {"serviceAccount": f"default/{name}", "aws": {}} for name in ("web", "old")}
    outputs = stack.apply({"name": ISSUER, "identities": identities}, server.jwks())["outputs"]
    return {name: outputs[name]["aws"]["role-arn"] for name in identities}


@pytest.fixture(scope="module")
def snippet(stack, roles):
    return lambda *arguments, **options: stack.cli(
        "snippet", ISSUER, "pod-identity", *arguments, **options
    )


@pytest.fixture(scope="module")
def home(server, roles, snippet):
    """The API server, with the policy in force."""
    server.kubectl("apply", "-f", "-", input=snippet().stdout)
    accounts = {
        "old": {},
        "blank": {ROLE: " "},
        "default": {ROLE: "default's", AUDIENCE: ""},
        "awkward": {ROLE: 'role/$(HOME)"$', AUDIENCE: '$(HOME)"'},
        "all": {ROLE: "role", CLIENT: "client", TENANT: "tenant", GOOGLE: CREDENTIALS},
        "entra": {CLIENT: " $(HOME) ", TENANT: "tenant", "keywell/entra-audience": "api://china"},
        "google": {GOOGLE: json.dumps(json.loads(CREDENTIALS), indent=2)},
        "halves": {ROLE: "role", CLIENT: "client", GOOGLE: CREDENTIALS.replace("iam.", "")},
        "no-client": {CLIENT: " ", TENANT: "tenant", GOOGLE: CREDENTIALS},
        "web": {ROLE: roles["web"]},
    }
    for name, annotations in accounts.items():
        metadata = {"name": name, "annotations": annotations, "labels": {"team": name}}
        server.request("POST", ACCOUNTS, json={"metadata": metadata}).raise_for_status()
    # Policies and accounts reach admission through caches.
    until(lambda: is_served(server, "web"), "the policy")
    return server


def container(name="app", env=None, **fields):
    listed = [{"name": key, "value": value} for key, value in (env or {}).items()]
    return {"name": name, "image": "i"} | ({"env": listed} if listed else {}) | fields


def admit(server, *containers, account="web", metadata=None, keep=False, **spec):
    """The pod as the API server would store it, which it does only with `keep`."""
    spec = {
        "serviceAccountName": account,
        "automountServiceAccountToken": False,
        "containers": containers or [container()],
    } | spec
    body = {"metadata": metadata or {"name": "pod"}, "spec": spec}
    reply = server.request("POST", PODS, json=body, params={} if keep else {"dryRun": "All"})
    assert reply.status_code == 201, reply.text
    return reply.json()


def variables(pod, index=0, kind="containers"):
    """A container's variables, with the pod's name filled in as the kubelet would."""
    name = {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}
    return {
        item["name"]: pod["metadata"]["name"]
        if item.get("valueFrom") == name
        else item.get("value")
        for item in pod["spec"][kind][index].get("env", [])
    }


def projection(pod, name=VOLUME):
    [volume] = [volume for volume in pod["spec"]["volumes"] if volume["name"] == name]
    sources = volume["projected"]["sources"]
    [token] = [source["serviceAccountToken"] for source in sources if "downwardAPI" not in source]
    return token


def clouds(pod, index=0, kind="containers"):
    """Those that a container has both the variable and the mount of."""
    env = variables(pod, index, kind)
    mounts = {mount["name"] for mount in pod["spec"][kind][index].get("volumeMounts", [])}
    assert all((file in env) == (volume in mounts) for _, file, volume in CLOUDS.values())
    return {cloud for cloud, (_, file, _) in CLOUDS.items() if file in env}


def is_served(server, account):
    return ARN in variables(admit(server, account=account))


def test_boto3_assumes_the_role_with_what_the_pod_is_given(cloud, home, roles, tmp_path):
    pod = admit(home, metadata={"generateName": "web-"}, keep=True)
    name, wanted, env = pod["metadata"]["name"], projection(pod), variables(pod)
    [mount] = pod["spec"]["containers"][0]["volumeMounts"]
    token = home.kubectl(
        *("create", "token", "web", f"--audience={wanted['audience']}"),
        f"--duration={wanted['expirationSeconds']}s",
        *("--bound-object-kind=Pod", f"--bound-object-name={name}"),
    ).stdout
    (tmp_path / wanted["path"]).write_text(token)
    env[FILE] = env[FILE].replace(mount["mountPath"], str(tmp_path))

    role = roles["web"].rpartition("/")[2]
    assert whoami(cloud, env) == f"arn:aws:sts::{ACCOUNT}:assumed-role/{role}/{name}"


def test_every_container_is_served_unless_skipped(home, roles):
    pod = admit(
        home,
        *map(container, ("app", "proxy", "logs")),
        initContainers=[container("setup"), container("wait")],
        metadata={"name": "pod", "annotations": {SKIP: "proxy , wait,logs, apple"}},
    )
    for kind in ("containers", "initContainers"):
        served, *skipped = pod["spec"][kind]
        assert served["volumeMounts"] == [MOUNT]
        assert variables(pod, kind=kind) == {
            ARN: roles["web"],
            FILE: TOKEN,
            SESSION: "pod",
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_STS_REGIONAL_ENDPOINTS": "regional",
        }
        assert not any("env" in other or "volumeMounts" in other for other in skipped)
    assert projection(pod)["audience"] == "sts.amazonaws.com"


def test_annotations_are_taken_literally(home):
    pod = admit(home, account="awkward")
    assert variables(pod)[ARN] == 'role/$$(HOME)"$$'
    assert projection(pod)["audience"] == '$(HOME)"'

    pod = admit(home, account=None)
    assert variables(pod)[ARN] == "default's"
    assert projection(pod)["audience"] == "sts.amazonaws.com"


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"name": "a"}, False),
        ({"name": "ab"}, True),
        ({"name": "a" * 64}, True),
        ({"name": "a" * 65}, False),
        ({"name": "a" * 65, "generateName": "a"}, False),
        ({"generateName": "a"}, True),
        ({"generateName": "a" * 200}, True),
    ],
)
def test_the_session_has_the_pods_name_where_sts_takes_it(home, metadata, named):
    pod = admit(home, metadata=metadata)
    assert ARN in variables(pod)
    assert (SESSION in variables(pod)) == named == (2 <= len(pod["metadata"]["name"]) <= 64)


@pytest.mark.parametrize(
    "own",
    [
        {ARN: "mine", SESSION: "mine", "AWS_STS_REGIONAL_ENDPOINTS": "legacy"},
        {ARN: "mine", FILE: TOKEN},
        {"AWS_REGION": "mine"},
        {"AWS_DEFAULT_REGION": "mine"},
    ],
)
def test_a_containers_own_variables_are_kept(home, own):
    pod = admit(home, container(env=own))
    [app], env = pod["spec"]["containers"], variables(pod)
    assert own.items() <= env.items()
    assert len(app["env"]) == len(env)
    assert ARN in env
    assert (env[FILE], app["volumeMounts"]) == (TOKEN, [MOUNT])
    regions = {"AWS_REGION", "AWS_DEFAULT_REGION"}
    assert regions & set(env) == (regions & set(own) or regions)


def test_a_large_and_untidy_pod_is_served(home):
    secret = {"name": "S", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    env = [secret, *({"name": f"V{number // 2}", "value": str(number)} for number in range(100))]
    untidy = {"env": env, "ports": [{"containerPort": 80}] * 2}
    pod = admit(home, *(container(f"c{number}") | untidy for number in range(50)), account="all")
    for index, served in enumerate(pod["spec"]["containers"]):
        assert served["env"][: len(env)] == env
        assert clouds(pod, index) == ALL


@pytest.mark.parametrize(
    "other",
    [
        container(env={FILE: "/my/token"}),
        container(env={FILE: ""}),
        container(env={ARN: ""}),
        container(volumeMounts=[{"name": "data", "mountPath": FOLDER}]),
        container(volumeMounts=[{"name": "data", "mountPath": f"{FOLDER}/"}]),
        container(volumeMounts=[{"name": "data", "mountPath": TOKEN}]),
        container(volumeDevices=[{"name": "data", "devicePath": FOLDER}]),
    ],
)
def test_a_container_that_cannot_have_all_of_it_gets_none(home, other):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    pod = admit(home, other, container("plain"), volumes=volumes)
    untouched = admit(home, other, volumes=volumes, account="blank")
    assert pod["spec"]["containers"][0] == untouched["spec"]["containers"][0]
    assert ARN in variables(pod, 1)
    assert len(admit(home, other, volumes=volumes)["spec"]["volumes"]) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"account": "blank"},
        {"volumes": [{"name": VOLUME, "emptyDir": {}}]},
        {
            "account": None,
            "nodeName": "node",
            "metadata": {"name": "pod", "annotations": {"kubernetes.io/config.mirror": "hash"}},
        },
    ],
)
def test_other_pods_are_left_alone(home, fields):
    spec = admit(home, **fields)["spec"]
    assert not {"env", "volumeMounts"} & set(spec["containers"][0])
    assert spec.get("volumes") == fields.get("volumes")


def test_a_pod_that_the_webhook_handled_is_not_doubled(home):
    token = {"audience": "theirs", "expirationSeconds": 86400, "path": "token"}
    volumes = [{"name": VOLUME, "projected": {"sources": [{"serviceAccountToken": token}]}}]
    handled = container(env={ARN: "theirs", FILE: TOKEN}, volumeMounts=[MOUNT])
    pod = admit(home, handled, container("late"), volumes=volumes)
    assert projection(pod) == token
    assert variables(pod) == {ARN: "theirs", FILE: TOKEN}
    assert [each["volumeMounts"] for each in pod["spec"]["containers"]] == [[MOUNT], [MOUNT]]


def test_entra_and_google_get_their_tokens_and_variables(home):
    pod = admit(home, account="entra")
    assert variables(pod) == {
        "AZURE_CLIENT_ID": "$$(HOME)",
        "AZURE_TENANT_ID": "tenant",
        AZURE_FILE: f"{AZURE_FOLDER}/azure-identity-token",
        "AZURE_AUTHORITY_HOST": "https://login.microsoftonline.com/",
    }
    assert projection(pod, AZURE_VOLUME)["audience"] == "api://china"
    assert "annotations" not in pod["metadata"]

    pod = admit(home, account="google")
    assert variables(pod) == {GOOGLE_FILE: f"{GOOGLE_FOLDER}/credentials.json"}
    assert projection(pod, GOOGLE_VOLUME)["audience"] == f"https:{PROVIDER}"

    own = {"AZURE_AUTHORITY_HOST": "mine", "AZURE_CLIENT_ID": "mine"}
    metadata = {"name": "pod", "annotations": {GOOGLE: "stale", "other": "kept"}}
    pod = admit(home, container(env=own), account="all", metadata=metadata)
    assert clouds(pod) == ALL
    assert own.items() <= variables(pod).items()
    assert len(pod["spec"]["containers"][0]["env"]) == len(variables(pod))
    assert pod["metadata"]["annotations"] == {GOOGLE: CREDENTIALS, "other": "kept"}
    assert projection(pod, AZURE_VOLUME)["audience"] == "api://AzureADTokenExchange"


def test_each_cloud_has_its_own_skips(home):
    skips = {SKIP: "a,both", AZURE_SKIP: "b ; both;a,c", SKIP_ALL: "none , setup"}
    pod = admit(
        home,
        *map(container, ("a", "b", "c", "both", "none")),
        initContainers=[container("setup"), container("wait")],
        account="all",
        metadata={"name": "pod", "annotations": skips},
    )
    served = [ALL - {"aws"}, ALL - {"entra"}, ALL, {"google"}, set()]
    assert [clouds(pod, index) for index in range(5)] == served
    assert [clouds(pod, index, "initContainers") for index in range(2)] == [set(), ALL]


def test_an_account_that_says_too_little_loses_only_that_cloud(home):
    assert clouds(admit(home, account="halves")) == {"aws"}
    assert clouds(admit(home, account="no-client")) == {"google"}


@pytest.mark.parametrize(
    ("lost", "own", "volume"),
    [
        ("aws", container(env={FILE: "/mine"}), None),
        ("aws", container(), {"name": VOLUME}),
        ("entra", container(env={AZURE_FILE: "/mine"}), None),
        ("entra", container() | {"env": [{"name": "AZURE_TENANT_ID"}]}, None),
        ("entra", container(volumeMounts=[{"name": "data", "mountPath": AZURE_FOLDER}]), None),
        ("entra", container(), {"name": AZURE_VOLUME}),
        ("google", container(env={GOOGLE_FILE: "/mine"}), None),
        ("google", container(volumeMounts=[{"name": "data", "mountPath": GOOGLE_FOLDER}]), None),
        (
            "google",
            container(),
            {
                "name": GOOGLE_VOLUME,
                "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]},
            },
        ),
    ],
)
def test_what_is_in_one_clouds_way_leaves_the_others(home, lost, own, volume):
    volumes = [volume or {"name": "data"}]
    pod = admit(home, own, volumes=volumes, account="all")
    [app], prefix = pod["spec"]["containers"], CLOUDS[lost][0]
    assert [item for item in app["env"] if item["name"].startswith(prefix)] == own.get("env", [])
    others = [CLOUDS[cloud] for cloud in sorted(ALL - {lost})]
    assert all(file in variables(pod) for _, file, _ in others)
    names = [name for _, _, name in others]
    assert [each["name"] for each in pod["spec"]["volumes"][1:]] == names
    assert [each["name"] for each in app["volumeMounts"] if each["name"] != "data"] == names
    assert ("annotations" in pod["metadata"]) == (lost != "google")


def test_a_pod_with_no_room_for_googles_annotation_still_starts(home):
    room = 256 * 1024 - len(f"big{GOOGLE}{CREDENTIALS}")
    for size, served in ((room, ALL), (room + 1, ALL - {"google"})):
        # The limit is in bytes.
        metadata = {"name": "pod", "annotations": {"big": "é" * 100 + "x" * (size - 200)}}
        assert clouds(admit(home, account="all", metadata=metadata)) == served


def test_a_pod_that_azures_webhook_handled_is_not_doubled(home):
    token = {"audience": "theirs", "expirationSeconds": 7200, "path": "azure-identity-token"}
    volumes = [{"name": AZURE_VOLUME, "projected": {"sources": [{"serviceAccountToken": token}]}}]
    mount = {"name": AZURE_VOLUME, "mountPath": AZURE_FOLDER, "readOnly": True}
    env = {"AZURE_CLIENT_ID": "theirs", "AZURE_TENANT_ID": "theirs"}
    env[AZURE_FILE] = f"{AZURE_FOLDER}/{token['path']}"
    handled = container(env=env, volumeMounts=[mount])
    pod = admit(home, handled, container("late"), volumes=volumes, account="entra")
    assert (projection(pod, AZURE_VOLUME), variables(pod)) == (token, env)
    assert [each["volumeMounts"] for each in pod["spec"]["containers"]] == [[mount], [mount]]


def test_twice_is_the_same_as_once(home, snippet):
    text = snippet().stdout
    assert next(yaml.safe_load_all(text))["spec"]["failurePolicy"] == "Ignore"
    home.kubectl("diff", "-f", "-", input=text)
    first = admit(home, account="all")
    once, annotations = first["spec"], first["metadata"]["annotations"]
    # A copy of a pod may come with its annotations or without.
    for kept in (annotations, None):
        again = admit(home, metadata={"name": "pod", "annotations": kept}, **once)
        assert (again["spec"], again["metadata"]["annotations"]) == (once, annotations)

    def with_sidecar():
        pod = admit(home, account="all", metadata={"name": "pod", "labels": {"sidecar": "wanted"}})
        return pod["spec"] if len(pod["spec"]["containers"]) == 2 else None

    home.kubectl("apply", "-f", "-", input=SIDECAR)
    [app] = once["containers"]
    assert until(with_sidecar, "a sidecar") == once | {"containers": [app, app | {"name": "late"}]}


def test_a_selector_picks_accounts_by_label(home, snippet):
    try:
        home.kubectl("apply", "-f", "-", input=snippet("--selector", "team=web").stdout)
        until(lambda: not is_served(home, "awkward"), "the selector")
        assert is_served(home, "web")
    finally:
        home.kubectl("apply", "-f", "-", input=snippet().stdout)
        until(lambda: is_served(home, "awkward"), "the selector to go")


def test_the_version_is_one_that_the_cluster_serves(snippet, server, cluster):
    text = snippet("--context", server.context, env=server.env).stdout
    assert text == snippet().stdout
    assert all(flag in text for flag in POLICY_FLAGS)

    refusal = snippet("--context", cluster.context, env=cluster.env, code=None)
    assert (bool(refusal.returncode), refusal.stdout) == (True, "")
    assert all(flag in refusal.stderr for flag in POLICY_FLAGS)

    forced = yaml.safe_load_all(snippet("--api-version", "v1").stdout)
    assert [each["apiVersion"] for each in forced] == ["admissionregistration.k8s.io/v1"] * 2


def test_doctor_names_running_pods_that_lack_their_identity(stack, home, roles):
    def start(name, *containers, phase="Running", annotations=None):
        metadata = {"name": name, "annotations": annotations}
        admit(home, *containers, account="old", metadata=metadata, keep=True)
        status = json.dumps({"status": {"phase": phase}})
        home.kubectl("patch", "pod", name, "--subresource=status", "--patch", status)

    def examine(code):
        arguments = ("doctor", ISSUER, "--context", home.context, "--json")
        checks = json.loads(stack.cli(*arguments, env=home.env, code=code).stdout)["checks"]
        [check] = [check for check in checks if check["name"] == "old/pods"]
        return check

    start("too-early")
    start("long-done", phase="Succeeded")
    home.kubectl("annotate", "serviceaccount", "old", f"{ROLE}={roles['old']}")
    until(lambda: is_served(home, "old"), "the annotation")
    start("in-time", container(), container("proxy"), annotations={SKIP: "other, proxy"})

    check = examine(code=1)
    assert not check["ok"]
    named = [name for name in ("too-early", "long-done", "in-time") if name in check["message"]]
    assert named == ["too-early"]

    home.kubectl("delete", "pod", "too-early")
    assert examine(code=0)["ok"]
