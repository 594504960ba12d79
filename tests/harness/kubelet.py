"""A one-node cluster from real `kubeadm init`, whose static pods a real kubelet runs."""

import base64
import os
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import requests
import yaml

from harness.cloud import Cloud
from harness.containerd import SOCKET, Containerd
from harness.kubeadm import API_VERSION
from harness.servers import KubernetesApi
from harness.tools import MissingToolError, environment, find, run
from harness.waiting import until

ADDRESS = "192.0.2.1"  # tests/isolated.sh puts it on lo, since kubeadm refuses loopback
COMPONENTS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
PROGRAMS = (*COMPONENTS, "kubeadm", "kubelet", "etcd", "containerd", "ctr", "runc")
# Each node finds these empty.
FOLDERS = (
    *("/etc/kubernetes", "/run/containerd", "/var/log"),
    *("/var/lib/containerd", "/var/lib/keywell", "/var/lib/kubelet"),
)


class KubeletNode(KubernetesApi):
    """A control plane node at kubeadm's real paths, one at a time, under `tests/isolated.sh`.

    etcd is a plain process: the packaged one is too old for kubeadm's manifest.
    """

    url = f"https://{ADDRESS}:6443"
    kubeconfig = Path("/etc/kubernetes/admin.conf")
    manifest = Path("/etc/kubernetes/manifests/kube-apiserver.yaml")

    def __init__(self, cloud: Cloud, issuer_url: str) -> None:
        _require_isolation()
        for program in PROGRAMS:
            find(program)
        super().__init__(cloud)
        self.issuer, self.name = issuer_url, socket.gethostname()
        self.env = {"KUBECONFIG": str(self.kubeconfig)}
        # A kept connection could lead to a server that is stopping.
        self._http.headers["Connection"] = "close"

    def accepts(self, token: str) -> bool:
        """Ask by a TokenReview: with `request`, the client certificate would win over a token."""
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        reply = self.request("POST", path, json={"spec": {"token": token}})
        reply.raise_for_status()
        return bool(reply.json()["status"].get("authenticated"))

    def run(self, command: str, code: int = 0) -> str:
        """Run a kubeadm command line on the node, and return what it printed."""
        program, *arguments = shlex.split(command)
        assert program == "kubeadm", command
        done = run([find(program), *arguments], self._kubeadm_env, "", code, timeout=400)
        return done.stdout + done.stderr

    def container_id(self) -> str | None:
        """The API server's running container, if any. The runtime knows even while it is down."""
        return next(iter(self._runtime.running("kube-apiserver")), None)

    def wait_for_server(self, replacing: str | None = None) -> str:
        """Wait for a ready API server in a container other than `replacing`, and return its ID."""

        def ready() -> str | None:
            container = self.container_id()
            return container if container != replacing and self._answers("/readyz") else None

        try:
            return until(ready, "the API server", timeout=180, interval=0.5)
        except TimeoutError as error:
            error.add_note(self.logs())
            raise

    def logs(self) -> str:
        """The ends of the kubelet's and the API server's logs, which go with the namespaces."""
        servers = sorted(Path("/var/log/pods").glob("*/kube-apiserver/*.log"))
        files = [*self._directory.glob("kubelet.log"), *servers]
        return "\n".join(f"{file}:\n{file.read_text()[-3000:]}" for file in files)

    @property
    def _kubeadm_env(self) -> dict[str, str]:
        # Without systemctl on its PATH, kubeadm leaves the kubelet to this class.
        return environment(self._directory, PATH=str(self._directory / "bin"))

    def _start(self) -> None:
        for folder in FOLDERS:
            Path(folder).mkdir(exist_ok=True)
            # Unless its folder is shared, the kubelet stacks a mount of its own on it.
            mount = ["mount", "--make-shared", "--types=tmpfs", "--options=mode=755", "tmpfs"]
            subprocess.run([*mount, folder], check=True)
            self._running.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        (self._directory / "bin").mkdir()
        for program in ("kubelet", "cp"):
            (self._directory / "bin" / program).symlink_to(find(program))

        config = self._directory / "kubeadm.yaml"
        etcd = self._start_etcd(f"http://127.0.0.1:{self._port}")
        config.write_text(yaml.safe_dump_all(self._configuration(etcd)))
        images = self.run(f"kubeadm config images list --config {config}").split()
        runtime = Containerd(self._directory, images, COMPONENTS)
        self._runtime = self._running.enter_context(runtime)
        self._init(config)

        self._use_admin_certificate()
        self.wait_for_server()
        pods = [f"pods/{component}-{self.name}" for component in COMPONENTS]
        for item in ("serviceaccounts/default", *pods):
            path = f"/api/v1/namespaces/kube-system/{item}"
            until(partial(self._answers, path), path)

    def _configuration(self, etcd: str) -> list[dict[str, Any]]:
        init = {
            "apiVersion": API_VERSION,
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": ADDRESS},
            "nodeRegistration": {
                "criSocket": f"unix://{SOCKET}",
                "kubeletExtraArgs": [{"name": "node-ip", "value": ADDRESS}],
                # They object to etcd's age, and to a machine that forwards no packets.
                "ignorePreflightErrors": ["all"],
            },
            "skipPhases": ["addon"],
        }
        cluster = {
            "apiVersion": API_VERSION,
            "kind": "ClusterConfiguration",
            # With this given, kubeadm looks up no release.
            "kubernetesVersion": self.run("kubeadm version -o short").strip(),
            "etcd": {"external": {"endpoints": [etcd]}},
            "apiServer": {"extraArgs": [{"name": "service-account-issuer", "value": self.issuer}]},
        }
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
        }
        return [init, cluster, kubelet]

    def _init(self, config: Path) -> None:
        """Run `kubeadm init`, and start the kubelet midway as its systemd unit would."""
        with ThreadPoolExecutor() as pool:
            init = pool.submit(self.run, f"kubeadm init --config {config}")
            settings = Path("/var/lib/kubelet/config.yaml")
            until(lambda: init.done() or settings.exists(), "the kubelet's settings")
            if not init.done():
                variable = Path("/var/lib/kubelet/kubeadm-flags.env").read_text()
                flags = variable.split('"')[1].split()
                flags += [f"--config={settings}", "--kubeconfig=/etc/kubernetes/kubelet.conf"]
                self._spawn("kubelet", flags, "http://127.0.0.1:10248/healthz")
            if error := init.exception():
                error.add_note(self.logs())
                raise error

    def _use_admin_certificate(self) -> None:
        user = yaml.safe_load(self.kubeconfig.read_text())["users"][0]["user"]
        parts = [base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key")]
        (self._directory / "admin.pem").write_bytes(b"".join(parts))
        self._http.cert = str(self._directory / "admin.pem")
        self._http.verify = "/etc/kubernetes/pki/ca.crt"

    def _answers(self, path: str) -> bool:
        try:
            return self.request("GET", path).ok
        except requests.RequestException:
            return False


def _require_isolation() -> None:
    """A kubelet takes over the machine that it sees, so it must see none but its own."""
    record = Path("/run/isolated")
    recorded = record.read_text().split() if record.exists() else []
    kinds = ("cgroup", "ipc", "mnt", "net", "pid", "uts")
    if not recorded or recorded != [str(Path("/proc/self/ns", kind).readlink()) for kind in kinds]:
        raise MissingToolError("a kubelet needs namespaces: run as root under tests/isolated.sh")
    if os.geteuid() != 0:
        raise MissingToolError("a kubelet needs root")
    if Path("/sys/fs/cgroup/cgroup.controllers").exists():
        raise MissingToolError("a kubelet needs cgroup v1: tests/isolated.sh delegates no v2")
