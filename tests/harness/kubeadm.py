"""A control plane node that real kubeadm manages, inside a directory that stands for its disk."""

import hashlib
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from harness.cloud import Cloud
from harness.servers import Cluster
from harness.tokens import Key
from harness.tools import as_root, environment, find
from harness.waiting import until

API_VERSION = "kubeadm.k8s.io/v1beta4"
FLAG = "--service-account-issuer="
PODS = "/api/v1/namespaces/kube-system/pods"
MAPS = "/api/v1/namespaces/kube-system/configmaps"


class KubeadmCluster(Cluster):
    """kubeadm writes the manifests under `root`, and this class plays the kubelet.

    The API server gets the issuer flags of kubeadm's manifest, in their order, and no others of it.
    """

    node = "one"

    def __init__(self, cloud: Cloud, domain: str) -> None:
        super().__init__(cloud, issuer="")
        self.root = self._directory / "root"
        self._domain = domain
        self._mirrored: dict[Path, str] = {}

    @property
    def issuers(self) -> list[str]:
        return [flag.removeprefix(FLAG) for flag in self.flags]

    def save(self, path: str, text: str) -> Path:
        """Write a file at an absolute path of the node."""
        file = self.root / path.removeprefix("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def run(self, command: str, code: int = 0) -> str:
        """Run a kubeadm command line on the node, and return what it printed."""
        program, *arguments = shlex.split(command)
        assert program == "kubeadm", command
        log = self._directory / "kubeadm.log"
        with log.open("w") as output:
            # Its paths are fixed, so only a chroot keeps it from those of the real machine.
            child = subprocess.Popen(
                [*as_root(), find(program), *arguments, f"--rootfs={self.root}"],
                env=environment(Path("/")),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def finished() -> bool:
            if self._mirrored:
                self._follow_manifests()
            return child.poll() is not None

        try:
            until(finished, f"`{command}`; see {log}", timeout=180)
        finally:
            child.kill()
            child.wait()
        if child.returncode != code:
            raise AssertionError(f"exit {child.returncode}, not {code}:\n{log.read_text()}")
        return log.read_text()

    def configure(self, part: dict[str, Any]) -> None:
        """Put the stock configuration in the ConfigMap kubeadm-config, with `part` added."""
        data = {"ClusterConfiguration": yaml.safe_dump(self._stock | part)}
        self._replace(MAPS, {"metadata": {"name": "kubeadm-config"}, "data": data})

    @contextmanager
    def peer(self, node: str, issuers: Sequence[str]) -> Iterator[None]:
        """Show the mirror pod of another node's API server, which does not run."""
        pod = yaml.safe_load(self._manifest.read_text())
        flags = [FLAG + issuer for issuer in issuers]
        pod["spec"]["containers"][0]["command"] = ["kube-apiserver", *flags]
        path = self._mirror(yaml.safe_dump(pod), node)
        try:
            yield
        finally:
            self.request("DELETE", f"{path}?gracePeriodSeconds=0")

    def accepts(self, token: str) -> bool:
        reply = self.request("GET", "/api", headers={"Authorization": f"Bearer {token}"})
        assert reply.status_code in (200, 401), reply.text
        return reply.ok

    @property
    def _manifest(self) -> Path:
        return self.root / "etc/kubernetes/manifests/kube-apiserver.yaml"

    def _start(self) -> None:
        self.root.mkdir()
        self._stock = {
            "apiVersion": API_VERSION,
            "kind": "ClusterConfiguration",
            # With this given, kubeadm looks up no release.
            "kubernetesVersion": self.run("kubeadm version -o short").strip(),
            "networking": {"dnsDomain": self._domain},
            "etcd": {"external": {"endpoints": [self._etcd]}},
        }
        socket = "unix:///none"
        init = {
            "apiVersion": API_VERSION,
            "kind": "InitConfiguration",
            # kubeadm refuses loopback here. The address is only written into the manifest.
            "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
            "nodeRegistration": {"name": self.node, "criSocket": socket},
        }
        self.save("/init.yaml", yaml.safe_dump_all([init, self._stock]))
        self.run("kubeadm init phase control-plane all --config /init.yaml")
        self.flags = _issuer_flags(self._manifest.read_text())
        super()._start()

        # What an upgrade reads of all that `kubeadm init` and the kubelet leave behind.
        self._save_kubeconfigs()
        kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
        instance = kubelet | {"containerRuntimeEndpoint": socket}
        self.save("/var/lib/kubelet/instance-config.yaml", yaml.safe_dump(instance))
        data = {"kubelet": yaml.safe_dump(kubelet)}
        self._replace(MAPS, {"metadata": {"name": "kubelet-config"}, "data": data})
        self._replace("/api/v1/nodes", {"metadata": {"name": self.node}})
        self.configure({})
        self._follow_manifests()

    def _save_kubeconfigs(self) -> None:
        config = yaml.safe_load(self.kubeconfig.read_text()) | {"current-context": self.context}
        self.save("/etc/kubernetes/admin.conf", yaml.safe_dump(config))
        # kubeadm takes the node's name from the kubelet's certificate.
        certificate = self._authority.issue_to_client(Key.ec(), f"CN=system:node:{self.node}")
        self.save("/kubelet.pem", certificate)
        config["users"][0]["user"] = {"client-certificate": "/kubelet.pem"}
        self.save("/etc/kubernetes/kubelet.conf", yaml.safe_dump(config))

    def _follow_manifests(self) -> None:
        for path in self._manifest.parent.glob("*.yaml"):
            try:
                text = path.read_text()
            except FileNotFoundError:  # kubeadm is swapping it
                continue
            if text == self._mirrored.get(path):
                continue
            if path == self._manifest and _issuer_flags(text) != self.flags:
                self.restart(flags=_issuer_flags(text))
            self._mirror(text, self.node)
            self._mirrored[path] = text

    def _mirror(self, manifest: str, node: str) -> str:
        pod, digest = yaml.safe_load(manifest), hashlib.sha256(manifest.encode()).hexdigest()
        pod["metadata"]["name"] += f"-{node}"
        hashes = {"kubernetes.io/config.hash": digest, "kubernetes.io/config.mirror": digest}
        pod["metadata"].setdefault("annotations", {}).update(hashes)
        pod["spec"]["nodeName"] = node
        del pod["spec"]["priority"]
        path = self._replace(PODS, pod)
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        merge = {"content-type": "application/merge-patch+json"}
        reply = self.request("PATCH", f"{path}/status", json={"status": status}, headers=merge)
        reply.raise_for_status()
        return path

    def _replace(self, collection: str, item: dict[str, Any]) -> str:
        path = f"{collection}/{item['metadata']['name']}"
        self.request("DELETE", f"{path}?gracePeriodSeconds=0")
        if not (reply := self.request("POST", collection, json=item)).ok:
            raise AssertionError(f"{path}: {reply.text}")
        return path


def _issuer_flags(manifest: str) -> list[str]:
    command = yaml.safe_load(manifest)["spec"]["containers"][0]["command"]
    return [word for word in command if word.startswith(FLAG)]
