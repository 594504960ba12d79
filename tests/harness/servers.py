"""Real servers on loopback: a Kubernetes API server, Vault, and MinIO's STS."""

import base64
import json
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import requests

from harness.cloud import Cloud
from harness.tokens import Key
from harness.tools import Process, environment, find, free_port, http_session, run


class Server:
    """A context manager that stops whatever `_spawn` started."""

    def __init__(self, cloud: Cloud) -> None:
        self._authority = cloud.authority
        self._directory = Path(tempfile.mkdtemp(prefix=type(self).__name__, dir=cloud.directory))
        self._http = http_session(cloud.authority.path)
        self._port = free_port()
        self._running = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._running.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def _start(self) -> None:
        raise NotImplementedError

    def _spawn(self, program: str, arguments: list[str], health: str, **env: str) -> Process:
        process = Process(
            [find(program), *arguments],
            environment(self._directory, **env),
            self._directory / f"{program}.log",
        )
        self._running.callback(process.stop)
        process.wait_until(lambda: self._http.get(health, timeout=30).ok)
        return process

    def _start_etcd(self, url: str) -> str:
        peer = f"http://127.0.0.1:{free_port()}"
        flags = [
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        ]
        self._spawn("etcd", flags, f"{url}/health")
        return url


class KubernetesApi(Server):
    url: str

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        """Call the API as an administrator."""
        return self._http.request(method, self.url + path, timeout=60, **options)

    def token(self, service_account: str, *audiences: str) -> str:
        """A token of `namespace/name`, which is created if need be."""
        namespace, name = service_account.split("/")
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.request("POST", "/api/v1/namespaces", json={"metadata": {"name": namespace}})
        self.request("POST", accounts, json={"metadata": {"name": name}})
        spec = {"audiences": audiences, "expirationSeconds": 3600}
        reply = self.request("POST", f"{accounts}/{name}/token", json={"spec": spec})
        reply.raise_for_status()
        return str(reply.json()["status"]["token"])


class Cluster(KubernetesApi):
    """kube-apiserver and etcd. `kubeconfig` has one context, named `context`.

    `flags` are added to the API server's own. Any issuer flags among them replace `issuer`'s.
    """

    context = "home"

    def __init__(
        self, cloud: Cloud, issuer: str, key: Key | None = None, flags: Sequence[str] = ()
    ) -> None:
        super().__init__(cloud)
        self.issuer, self.key, self.flags = issuer, key or Key.rsa(), flags
        self.url = f"https://127.0.0.1:{self._port}"
        self.admin_token = secrets.token_hex()
        self.kubeconfig = self._directory / "kubeconfig"
        self.env = {"KUBECONFIG": str(self.kubeconfig)}
        self._http.headers["Authorization"] = f"Bearer {self.admin_token}"
        self._etcd = f"http://127.0.0.1:{free_port()}"

    def restart(
        self,
        key: Key | None = None,
        accept: Sequence[Key] = (),
        issuer: str | None = None,
        flags: Sequence[str] | None = None,
    ) -> None:
        """Start again, signing with `key`, and serving it together with `accept`."""
        self._api.stop()
        self.key, self.issuer = key or self.key, issuer or self.issuer
        self.flags = self.flags if flags is None else flags
        self._start_api(accept)

    def kubectl(
        self, *arguments: str | Path, input: str = "", code: int | None = 0
    ) -> subprocess.CompletedProcess[str]:
        """Run real kubectl as an administrator, and check its exit code unless `code` is None."""
        command = [find("kubectl"), f"--context={self.context}", *arguments]
        return run(command, environment(self._directory, **self.env), input, code, timeout=120)

    def jwks(self) -> bytes:
        return self.request("GET", "/openid/v1/jwks").content

    def key_source(self) -> dict[str, str]:
        """The connection for `keys.source: url`, as a service account with no role of its own."""
        token = self.token("keywell/key-reader")
        return {"url": f"{self.url}/openid/v1/jwks", "token": token, "caPem": self._authority.pem}

    def _start(self) -> None:
        self._start_etcd(self._etcd)
        (self._directory / "users.csv").write_text(f"{self.admin_token},admin,1,system:masters\n")
        self._write_kubeconfig()
        self._start_api(())

    def _start_api(self, accept: Sequence[Key]) -> None:
        (self._directory / "sa.key").write_bytes(self.key.private_pem)
        (self._directory / "sa.pub").write_bytes(
            b"".join(key.public_pem for key in (self.key, *accept))
        )
        flags = [
            f"--etcd-servers={self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--tls-cert-file={self._authority.cert_path}",
            f"--tls-private-key-file={self._authority.key_path}",
            "--token-auth-file=users.csv",
            "--authorization-mode=RBAC",
            "--service-account-signing-key-file=sa.key",
            "--service-account-key-file=sa.pub",
            *self.flags,
        ]
        if not any(flag.startswith("--service-account-issuer=") for flag in self.flags):
            flags.append(f"--service-account-issuer={self.issuer}")
        self._api = self._spawn("kube-apiserver", flags, f"{self.url}/readyz")

    def _write_kubeconfig(self) -> None:
        name, authority = self.context, base64.b64encode(self._authority.pem.encode()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": self.admin_token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        }
        self.kubeconfig.write_text(json.dumps(config))


class Vault(Server):
    """A development server. keywell reaches it through the proxy; `request` goes direct."""

    def __init__(self, cloud: Cloud) -> None:
        super().__init__(cloud)
        self.token = secrets.token_hex()
        self.address = f"http://127.0.0.1:{self._port}"
        self.url = cloud.proxy.front("vault", self.address)

    def connection(self) -> dict[str, str]:
        return {
            "party": "vault",
            "url": self.url,
            "token": self.token,
            "caPem": self._authority.pem,
        }

    def request(self, method: str, path: str, **body: Any) -> requests.Response:
        """Call `/v1/<path>` with the root token."""
        url, headers = f"{self.address}/v1/{path}", {"X-Vault-Token": self.token}
        return self._http.request(method, url, headers=headers, json=body or None, timeout=60)

    def login(self, mount: str, role: str, token: str) -> requests.Response:
        url = f"{self.address}/v1/auth/{mount}/login"
        return self._http.post(url, json={"role": role, "jwt": token}, timeout=60)

    def is_live(self, token: str) -> bool:
        return self.request("POST", "auth/token/lookup", token=token).ok

    def write(self, path: str, **body: Any) -> None:
        if not (reply := self.request("POST", path, **body)).ok:
            raise AssertionError(f"{path}: {reply.text}")

    def read(self, path: str) -> dict[str, Any]:
        return dict(self.request("GET", path).json()["data"])

    def make_mount(self, mount: str, issuer: str, **roles: dict[str, Any]) -> None:
        """A JWT mount that trusts an issuer, with these roles, as an administrator makes it."""
        self.write(f"sys/auth/{mount}", type="jwt")
        self.write(f"auth/{mount}/config", oidc_discovery_url=issuer, bound_issuer=issuer)
        plain = {"role_type": "jwt", "user_claim": "sub", "bound_audiences": ["vault"]}
        for name, fields in roles.items():
            self.write(f"auth/{mount}/role/{name}", **plain | fields)

    def _start(self) -> None:
        flags = ["server", "-dev", "-dev-no-store-token"]
        self._spawn(
            "vault",
            [*flags, f"-dev-listen-address=127.0.0.1:{self._port}"],
            f"{self.address}/v1/sys/health",
            VAULT_DEV_ROOT_TOKEN_ID=self.token,
            SSL_CERT_FILE=str(self._authority.path),
        )


class Minio(Server):
    """An STS that trusts one published issuer, and checks signatures as the emulator does not."""

    def __init__(self, cloud: Cloud, issuer: str, audience: str = "sts.amazonaws.com") -> None:
        super().__init__(cloud)
        self._issuer, self._audience = issuer, audience
        self.url = f"http://127.0.0.1:{self._port}"

    def exchange(self, token: str) -> requests.Response:
        form = {
            "Action": "AssumeRoleWithWebIdentity",
            "Version": "2011-06-15",
            "RoleArn": self._role_arn(),
            "WebIdentityToken": token,
        }
        return self._http.post(self.url, data=form, timeout=60)

    def _start(self) -> None:
        trusted = self._directory / "certs/CAs"
        trusted.mkdir(parents=True)
        shutil.copy(self._authority.path, trusted)
        self._process = self._spawn(
            "minio",
            ["server", "data", "--certs-dir=certs", f"--address=127.0.0.1:{self._port}"],
            f"{self.url}/minio/health/ready",
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_IDENTITY_OPENID_CONFIG_URL=f"{self._issuer}/.well-known/openid-configuration",
            MINIO_IDENTITY_OPENID_CLIENT_ID=self._audience,
            MINIO_IDENTITY_OPENID_ROLE_POLICY="readonly",
        )
        self._process.wait_until(self._role_arn)

    def _role_arn(self) -> str | None:
        printed = re.search(r"arn:minio:iam:\S+", self._process.log.read_text())
        return printed[0] if printed else None
