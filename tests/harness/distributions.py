"""Where each distribution keeps its files, and which flags it gives the API server.

kubeadm's are its own. The others are written from their documentation and source, over its
certificates and the rest of its flags.
"""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

import yaml

if TYPE_CHECKING:
    from harness.node import Node

PKI = "/etc/kubernetes/pki"
MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml"
SIGNING, ACCEPTED = "service-account-signing-key-file", "service-account-key-file"


class Kubeadm:
    name, service = "kubeadm", ""
    init_flags: tuple[str, ...] = ()
    authority = f"{PKI}/front-proxy-ca.crt"

    def install(self, node: Node) -> None:
        """Comes after kubeadm has written the node's files."""

    def trigger(self, node: Node) -> str:
        """The server restarts when this changes."""
        return node.path(MANIFEST).read_text()

    def flags(self, node: Node) -> list[str]:
        pod = yaml.safe_load(node.path(MANIFEST).read_text())
        return list(pod["spec"]["containers"][0]["command"][1:])


class Service(Kubeadm):
    """A distribution whose API server restarts with a systemd unit."""

    copies: dict[str, str]

    def install(self, node: Node) -> None:
        for target, source in self.copies.items():
            shutil.copy(node.path(source), node.save(target, ""))

    def trigger(self, node: Node) -> str:
        return node.path("/var/lib/restarts").read_text()

    def flags(self, node: Node) -> list[str]:
        own = self.own_flags(node)
        others = [it for it in super().flags(node) if it[2:].partition("=")[0] not in own]
        return others + [f"--{name}={value}" for name, value in own.items()]

    def own_flags(self, node: Node) -> dict[str, str]:
        raise NotImplementedError


class Rancher(Service):
    def __init__(self, name: str, service: str) -> None:
        self.name, self.service, self._tls = name, service, f"/var/lib/rancher/{name}/server/tls"
        self.authority = f"{self._tls}/request-header-ca.crt"
        self.copies = {
            self.authority: f"{PKI}/front-proxy-ca.crt",
            f"{self._tls}/request-header-ca.key": f"{PKI}/front-proxy-ca.key",
            f"{self._tls}/service.key": f"{PKI}/sa.key",
            f"{self._tls}/service.current.key": f"{PKI}/sa.key",
            f"/etc/rancher/{name}/{name}.yaml": "/etc/kubernetes/admin.conf",
        }

    def own_flags(self, node: Node) -> dict[str, str]:
        flags = {SIGNING: f"{self._tls}/service.current.key", ACCEPTED: f"{self._tls}/service.key"}
        for file in sorted(node.path(f"/etc/rancher/{self.name}/config.yaml.d").glob("*.yaml")):
            added = yaml.safe_load(file.read_text())["kube-apiserver-arg+"]
            flags |= dict(flag.split("=", 1) for flag in added)
        return flags


class K0s(Service):
    name, service = "k0s", "k0scontroller"
    authority = "/var/lib/k0s/pki/ca.crt"

    def __init__(self) -> None:
        names = ("ca.crt", "ca.key", "sa.key", "sa.pub")
        self.copies = {f"/var/lib/k0s/pki/{name}": f"{PKI}/{name}" for name in names}
        self.copies["/var/lib/k0s/pki/admin.conf"] = "/etc/kubernetes/admin.conf"

    def install(self, node: Node) -> None:
        super().install(node)
        node.save("/etc/k0s/k0s.yaml", "# Ours\nspec:\n  api:\n    extraArgs:\n      v: '1'\n")

    def own_flags(self, node: Node) -> dict[str, str]:
        flags = {SIGNING: "/var/lib/k0s/pki/sa.key", ACCEPTED: "/var/lib/k0s/pki/sa.pub"}
        added = yaml.safe_load(node.path("/etc/k0s/k0s.yaml").read_text())["spec"]["api"]
        assert all(isinstance(value, str) for value in added["extraArgs"].values())
        return flags | dict(added["extraArgs"])


class Other(Service):
    name, service = "other", "api"
    init_flags = (
        *("--signing-key-file", "/etc/api/signing.key", "--key-file", "/etc/api/keys.pub"),
        *("--restart", "systemctl restart --no-block api"),
        *("--kubeconfig", "/etc/kubernetes/admin.conf"),
        *("--ca-cert", f"{PKI}/front-proxy-ca.crt", "--ca-key", f"{PKI}/front-proxy-ca.key"),
    )

    def __init__(self) -> None:
        self.copies = {
            "/etc/api/signing.key": f"{PKI}/sa.key",
            "/etc/api/keys.pub": f"{PKI}/sa.pub",
        }

    def own_flags(self, node: Node) -> dict[str, str]:
        files = {SIGNING: "/etc/api/signing.key", ACCEPTED: "/etc/api/keys.pub"}
        return files | {"service-account-max-token-expiration": "24h"}


DISTRIBUTIONS = {
    it.name: it
    for it in (Kubeadm(), Rancher("k3s", "k3s"), Rancher("rke2", "rke2-server"), K0s(), Other())
}
